"""Decides what of a machine's hardware to suggest. Disks, keyboards and the node's own NICs never are."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kubeplug.cli.suggest.accelerators import accelerators, built_in_driver
from kubeplug.cli.suggest.text import Quoted, Suggestion
from kubeplug.drivers.host.usb_names import is_factory_serial
from kubeplug.linux import PciFunction, Sysfs, UsbDevice
from kubeplug.model.device import Note

_SHARED_NODES = {
    "kvm": ("/dev/kvm", "Virtual machines"),
    "fuse": ("/dev/fuse", "FUSE file systems; mounting one also needs the capability SYS_ADMIN"),
    "tun": ("/dev/net/tun", "VPNs; making an interface also needs the capability NET_ADMIN"),
}
_CORAL = ("1a6e", "089a"), ("18d1", "9302")  # Before and after its firmware is loaded.
_RADIOS = {("0bda", "2832"), ("0bda", "2838")}
_STICKS = {"zigbee": "zigbee|conbee|skyconnect|zbt-|slzb", "zwave": "z-?wave|z-?stick|zwa-"}
_PLAIN = re.compile(r"[\w.:/-]+", re.ASCII)


class _Names:
    """Numbers the resources of one kind from the second on: `camera`, `camera-2`."""

    def __init__(self) -> None:
        self._taken = Counter[str]()

    def next(self, kind: str) -> str:
        self._taken[kind] += 1
        return kind if self._taken[kind] == 1 else f"{kind}-{self._taken[kind]}"


def survey(sysfs: Sysfs) -> Iterator[Suggestion | Note]:
    names = _Names()
    with sysfs.unreadable:
        yield from accelerators(sysfs)
    for part in _networks, _other_nodes, _usb, _shared_nodes:
        with sysfs.unreadable:
            yield from part(sysfs, names)


def _device(name: str, about: str, *groups: Mapping[str, object]) -> Suggestion:
    return Suggestion("devices", [about, f"Pods ask for devic.es/{name}"], {"name": name, "groups": list(groups)})


def _networks(sysfs: Sysfs, names: _Names) -> Iterator[Suggestion]:
    """Only virtual functions, which exist because somebody made them to be given away, and shared RDMA."""
    comments, resources = [], []
    for function in sysfs.pci_functions(pci_class="02"):
        with sysfs.unreadable:
            for which, selector in _pools_of(function):
                name = names.next("sriov").replace("-", "_")
                comments.append(f"{which} of {function}: pods ask for intel.com/{name}, through Multus")
                selectors = {"rootDevices": [Quoted(function.address)]} | selector
                resources.append({"resourceName": name, "selectors": selectors})
    if resources:
        yield Suggestion("drivers", comments, {"use": "sriov", "options": {"resourceList": resources}})
    devices = [each for each in sysfs.rdma_devices() if not _is_virtual_function(each.owner)]
    if interfaces := [Quoted(interface.name) for device in devices for interface in device.net_interfaces]:
        shared = {"resourceName": "shared", "rdmaHcaMax": 64, "selectors": {"ifNames": interfaces}}
        about = f"RDMA on {', '.join(interfaces)}: pods ask for rdma/shared"
        yield Suggestion("drivers", [about], {"use": "rdma", "options": {"configList": [shared]}})


def _pools_of(function: PciFunction) -> list[tuple[str, dict[str, list[Quoted]]]]:
    """Its VFs are one pool, or one for each of their drivers: a pod needs either an interface or a VFIO node."""
    counts = Counter(each.driver for each in function.virtual_functions.values())
    if len(drivers := sorted(counts.keys() - {""})) > 1:
        return [(f"{counts[driver]} {driver} VFs", {"drivers": [Quoted(driver)]}) for driver in drivers]
    return [(f"{counts.total()} VFs", {})] if counts else []


def _is_virtual_function(owner: object) -> bool:
    return isinstance(owner, PciFunction) and owner.physical_function is not None


def _other_nodes(sysfs: Sysfs, names: _Names) -> Iterator[Suggestion]:
    """The GPUs and NPUs that have no driver of ours, as on a Raspberry Pi or a Rockchip board."""
    for class_name, prefix, kind, count in (
        ("drm", "renderD", "render", 4),
        ("accel", "accel", "accel", 1),
        ("apex", "apex_", "coral-pcie", 1),
        ("hailo_chardev", "hailo", "hailo", 1),
    ):
        for entry in sysfs.class_devices(class_name):
            with sysfs.unreadable:
                if not (entry.name.startswith(prefix) and (node := entry.node) and _PLAIN.fullmatch(node)):
                    continue
                owner, device = entry.owner, entry.child("device")
                is_ours = (isinstance(owner, PciFunction) and built_in_driver(owner)) or "/amdgpu_xcp" in entry.path
                if is_ours or not sysfs.file(node):
                    continue
                about = f"{node}, on {device.driver}" if device and device.driver else node
                yield _device(names.next(kind), about, {"count": count, "paths": [node]})


class _Stick(NamedTuple):
    device: UsbDevice
    kind: str
    node: str
    serial: str
    label: str


def _label(device: UsbDevice) -> str:
    return f"{device.read('manufacturer')} {device.read('product')}".strip() or "USB device"


def _usb_kind(device: UsbDevice) -> tuple[str, str] | None:
    """Returns the stem of its resource's name, and the kind of node that programs open."""
    if (device.vendor, device.product) in _RADIOS:
        return "rtl-sdr", "usb"
    if device.nodes("video4linux"):
        return "camera", "video"
    if device.nodes("tty"):
        kinds = (kind for kind, pattern in _STICKS.items() if re.search(pattern, _label(device), re.IGNORECASE))
        return next(kinds, "serial-port"), "tty"
    return None


def _usb(sysfs: Sysfs, names: _Names) -> Iterator[Suggestion]:
    found: list[_Stick] = []
    has_coral = False
    for device in sysfs.usb_devices():
        with sysfs.unreadable:
            has_coral |= (device.vendor, device.product) in _CORAL
            if device.vendor and device.product and (usable := _usb_kind(device)):
                found.append(_Stick(device, *usable, device.serial, _label(device)))
    if has_coral:
        both = [{"vendor": Quoted(vendor), "product": Quoted(product)} for vendor, product in _CORAL]
        yield _device("coral", "A Coral accelerator, before and after its firmware", {"each": True, "usb": both})
    for stick in found:
        name, selector = names.next(stick.kind), _usb_selector(stick, found)
        if stick.node != "usb":  # The host's name for a node changes with the order of plugging.
            path = "/dev/video0" if stick.node == "video" else f"/dev/{name}"
            selector |= {"node": stick.node, "mountPath": path}
        yield _device(name, f"{stick.label} ({stick.device})", {"each": True, "usb": [selector]})


def _usb_selector(stick: _Stick, all_found: Sequence[_Stick]) -> dict[str, str]:
    """Selects this one device: by its serial, which follows it to any port, if that tells it from its like."""
    device = stick.device
    selector: dict[str, str] = {"vendor": Quoted(device.vendor), "product": Quoted(device.product)}
    model = device.vendor, device.product
    alike = [each.serial for each in all_found if (each.device.vendor, each.device.product) == model]
    if _PLAIN.fullmatch(stick.serial) and not is_factory_serial(stick.serial) and alike.count(stick.serial) == 1:
        return selector | {"serial": Quoted(stick.serial)}
    return selector | {"port": Quoted(device.port)} if len(alike) > 1 else selector


def _shared_nodes(sysfs: Sysfs, names: _Names) -> Iterator[Suggestion]:
    for name, (path, about) in _SHARED_NODES.items():
        if sysfs.file(path):
            yield _device(name, about, {"count": 100, "paths": [path]})
