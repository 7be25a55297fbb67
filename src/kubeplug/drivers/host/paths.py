"""Turns a `paths` group into units, with generic-device-plugin's pairing."""

from collections.abc import Iterator, Sequence

from kubeplug import DeviceNode, Mount, Note
from kubeplug.drivers.host.diagnosis import explain_path
from kubeplug.drivers.host.globs import expand_glob
from kubeplug.drivers.host.options import Group, PathSelector
from kubeplug.drivers.host.sysfs import Sysfs, attributes
from kubeplug.drivers.host.units import Unit, container_path, first_at_each_path, group_edits


def find_path_units(group: Group, sysfs: Sysfs) -> Iterator[Unit | Note]:
    """Yields units, of which the i-th has the i-th match of every path. A match is used up to `limit` times."""
    matched = [(selector, expand_glob(selector.path, sysfs.root)) for selector in group.paths]
    missing = [selector for selector, matches in matched if not matches and not selector.optional]
    present = [(selector, matches) for selector, matches in matched if matches]
    if missing or not present:
        for selector in missing or group.paths:
            yield Note(explain_path(selector.path, sysfs.root))
        return
    wanted = max(len(matches) for _, matches in present)
    scarcest, possible = min(
        ((selector, len(matches) * (selector.limit or 1)) for selector, matches in present),
        key=lambda pair: pair[1],
    )
    if possible < wanted:
        yield Note(f"{scarcest.path} is enough for {possible} of {wanted} devices; raise its limit to share it")
    for index in range(min(wanted, possible)):
        yield from _unit(group, [(selector, matches[index % len(matches)]) for selector, matches in present], sysfs)


def _unit(group: Group, members: Sequence[tuple[PathSelector, str]], sysfs: Sysfs) -> Iterator[Unit | Note]:
    nodes, mounts = [], []
    shown: dict[tuple[str, str], str] = {}
    for selector, host_path in members:
        inside = container_path(host_path, selector.mount_path)
        if (first := shown.setdefault((selector.type, inside), host_path)) != host_path:
            yield Note(f"{first} hides {host_path} at {inside}; give each its own mountPath")
        if selector.type == "Mount":
            mounts.append(Mount(host_path, inside, selector.read_only))
        else:
            nodes.append(DeviceNode(host_path, inside, selector.permissions))
    first_path = members[0][1]
    hardware = sysfs.behind(first_path)
    yield Unit(
        identity="".join(path for _, path in members),
        hashed=True,
        edits=group_edits(group, first_at_each_path(nodes), first_at_each_path(mounts)),
        count=group.count or 1,
        attributes=attributes({"path": first_path}) | (hardware.attributes if hardware else {}),
    )
