"""Turns a `paths` group into units, with generic-device-plugin's pairing."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from kubeplug import DeviceNode, Mount, Note
from kubeplug.drivers.host.diagnosis import explain_path
from kubeplug.drivers.host.facts import Hardware, attributes, attributes_of
from kubeplug.drivers.host.globs import expand_glob, list_names
from kubeplug.drivers.host.options import Group, PathSelector
from kubeplug.drivers.host.units import Member, Unit, container_path, group_edits
from kubeplug.drivers.host.usb_names import UsbNames
from kubeplug.drivers.host.view import View
from kubeplug.linux import File, Unreadable, UsbDevice, as_text

Origin = tuple[Hardware | None, int | None]
"""The hardware that a node belongs to, and its USB interface."""

# Nodes with no hardware behind them, to which people link in order to make devices up.
_PLACEHOLDERS = frozenset(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom"))
_VFIO_GROUP = re.compile(r"/dev/vfio/(?:noiommu-)?([0-9]+)")


def find_path_units(group: Group, view: View, names: UsbNames) -> Iterator[Unit | Note]:
    """Yields units, of which the i-th has the i-th match of every path. A match is used up to `limit` times."""
    # Several paths are paired by position, so skipping an unreadable match would pair the others wrongly.
    unreadable = view.unreadable if len(group.paths) == 1 else None
    matched = [(selector, list(_matches(selector, view, unreadable))) for selector in group.paths]
    missing = [selector for selector, matches in matched if not matches and not selector.optional]
    present = [(selector, matches) for selector, matches in matched if matches]
    if missing or not present:
        for selector in missing or group.paths:
            yield Note(explain_path(selector.path, view.sysfs.root))
        return
    wanted = max(len(matches) for _, matches in present)
    scarcest, possible = min(
        ((selector, len(matches) * (selector.limit or 1)) for selector, matches in present),
        key=lambda pair: pair[1],
    )
    if possible < wanted:
        yield Note(f"{scarcest.path} is enough for {possible} of {wanted} devices; raise its limit to share it")
    for index in range(min(wanted, possible)):
        chosen = [(selector, *matches[index % len(matches)]) for selector, matches in present]
        with view.unreadable:
            yield from _unit(group, chosen, view, names)


def _matches(selector: PathSelector, view: View, unreadable: Unreadable | None) -> Iterator[tuple[str, File]]:
    for path in expand_glob(selector.path, view.sysfs.root, unreadable, view.reach):
        with nullcontext() if unreadable is None else unreadable:
            if file := view.sysfs.file(path):
                yield path, file


def _unit(
    group: Group, chosen: Sequence[tuple[PathSelector, str, File]], view: View, names: UsbNames
) -> Iterator[Unit | Note]:
    nodes, mounts = [], []
    members: list[Member] = []
    shown: dict[tuple[str, str], str] = {}
    described = attributes({"path": chosen[0][1]})
    for selector, host_path, file in chosen:
        inside = container_path(host_path, selector.mount_path)
        if first := shown.get((selector.type, inside)):
            if first != host_path:
                yield Note(f"{first} hides {host_path} at {inside}; give each its own mountPath")
            continue
        shown[selector.type, inside] = host_path
        if is_mount := selector.type == "Mount":
            mounts.append(Mount(host_path, inside, selector.read_only))
        else:
            nodes.append(DeviceNode(host_path, inside, selector.permissions))
        owner, _ = origin = _origin(file, view)
        if owner and not members and file.is_node:
            described |= attributes_of(owner)
        path = host_path if file.path in _PLACEHOLDERS else file.path
        hardware = _hardware(file, origin, view, names)
        if not hardware or file.type == stat.S_IFDIR:
            hardware = [_path_name(path), *hardware]
        port = owner.name if isinstance(owner, UsbDevice) else ""
        members.append(Member(path, hardware, port, selector.limit > 1, is_mount))
    yield Unit(
        identity="".join([path for _, path, _ in chosen]),
        hashed=True,
        edits=group_edits(group, nodes, mounts),
        count=group.count or 1,
        group=group,
        members=members,
        attributes=described,
    )


def _origin(file: File, view: View) -> Origin:
    entry = view.sysfs.entry_of(file)
    return (entry.owner, entry.usb_interface) if entry else (None, None)


def _hardware(file: File, origin: Origin, view: View, names: UsbNames) -> Sequence[str]:
    """Names the USB devices and PCI functions that a file reaches, as `usb` and `pci` groups name them."""
    owner, interface = origin
    if isinstance(owner, UsbDevice):
        view.buses.add("usb")
        return names.hardware(owner, interface)
    if owner:
        view.buses.add("pci")
        whole = owner.hardware
        is_whole = file.path.startswith(("/dev/dri/", "/dev/accel/", "/dev/vfio/devices/"))
        return [whole if is_whole else f"{whole}/{_path_name(os.path.basename(file.path))}"]
    if found := _VFIO_GROUP.fullmatch(file.path):
        view.buses.add("pci")
        return [function.hardware for function in view.sysfs.iommu_group(int(found[1]))]
    if file.type != stat.S_IFDIR or not file.path.startswith("/dev/"):
        return ()
    paths = [f"{file.path}/{name}" for name in sorted(list_names(file.path, view.sysfs.root))]
    within = [entry for path in paths if (entry := view.sysfs.file(path)) and entry.path == path]  # No links.
    return [name for entry in within for name in _hardware(entry, _origin(entry, view), view, names)]


def _path_name(path: str) -> str:
    """Makes a path a valid name of hardware: UTF-8, and more than a slash."""
    return "/." if path == "/" else as_text(path)
