"""What the host driver's groups ask of one scan: devices by a selector's criteria, their nodes, and USB sockets."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from kubeplug.drivers.host.facts import Hardware, has, is_hub
from kubeplug.drivers.host.globs import Reach
from kubeplug.linux import Entry, PciFunction, Sysfs, UsbDevice, as_text

Found = TypeVar("Found", bound=Hardware)


@dataclass(frozen=True)
class NodeKind:
    classes: Sequence[str]
    """Under /sys/class."""
    directory: str
    """Where the kernel makes such nodes."""
    prefix: str = ""


NODE_KINDS = {
    "tty": NodeKind(["tty"], "/dev"),
    "video": NodeKind(["video4linux"], "/dev"),
    "input": NodeKind(["input"], "/dev/input"),
    "hidraw": NodeKind(["hidraw"], "/dev"),
    "sound": NodeKind(["sound"], "/dev/snd"),
    "block": NodeKind(["block"], "/dev"),
    "drm": NodeKind(["drm"], "/dev/dri"),
    "render": NodeKind(["drm"], "/dev/dri", "renderD"),
    "accel": NodeKind(["accel"], "/dev/accel"),
    "infiniband": NodeKind(["infiniband_verbs", "infiniband_mad"], "/dev/infiniband"),
}

_SUPERSPEED_ROOT_HUB = "0003"


def _root_hub(entry: Entry) -> tuple[str, str] | None:
    """Returns the controller above, and its root hub's product: it has one for each generation of USB."""
    found = re.fullmatch(r".*/devices/(.*)/usb\d+(/.*|)", entry.path, re.DOTALL)
    return (as_text(found[1]), entry.read(f"{'../' * found[2].count('/')}idProduct")) if found else None


class View:
    def __init__(self, sysfs: Sysfs) -> None:
        self.sysfs = sysfs
        self.unreadable = sysfs.unreadable
        self.reach = Reach()
        self.buses: set[str] = set()
        """`usb` or `pci`, once a path has led to such hardware."""
        self._listed: dict[str, Entry] = {}
        self._root_hubs: dict[str, tuple[str, str]] = {}

    @cached_property
    def usb(self) -> list[UsbDevice]:
        return self.sysfs.usb_devices()

    @cached_property
    def pci(self) -> list[PciFunction]:
        return self.sysfs.pci_functions()

    def matching(self, candidates: Iterable[Found], criteria: Mapping[str, str]) -> list[Found]:
        """Leaves out, and records, those that cannot be read."""
        found = []
        for hardware in candidates:
            with self.unreadable:
                for criterion, wanted in criteria.items():
                    if not has(hardware, criterion, wanted):
                        break
                else:
                    found.append(hardware)
        return found

    def nodes(self, owner: Hardware, kind: str, interface: int | None = None) -> list[str]:
        """Returns the owner's nodes that are in /dev: sysfs lists a device for a moment after it has gone."""
        return [path for path in self.listed_nodes(owner, kind, interface) if self.sysfs.file(path)]

    def listed_nodes(self, owner: Hardware, kind: str, interface: int | None = None) -> list[str]:
        if kind == "usb":
            assert isinstance(owner, UsbDevice)
            return [owner.node]
        nodes = []
        for class_name in NODE_KINDS[kind].classes:
            for entry in owner.class_devices(class_name):
                is_wanted = interface is None or entry.usb_interface == interface
                if is_wanted and entry.name.startswith(NODE_KINDS[kind].prefix) and (node := entry.node):
                    self._listed[node] = entry
                    nodes.append(node)
        return nodes

    def interface(self, node: str) -> int | None:
        """Returns the USB interface of a node that `nodes` has returned."""
        return self._listed[node].usb_interface if node in self._listed else None

    def socket(self, device: UsbDevice) -> str:
        """Where it is plugged in, without the bus number, which depends on the order in which controllers start."""
        bus, _, hops = device.name.partition("-")
        if bus not in self._root_hubs:
            if not (root_hub := _root_hub(device)):
                return device.name
            self._root_hubs[bus] = root_hub
        controller, generation = self._root_hubs[bus]
        return f"{controller} {generation} {hops}"

    def connector(self, device: UsbDevice) -> str:
        """The physical port. One for USB 3 is two sockets, which are peers, and goes by that of USB 2."""
        socket = self.socket(device)
        if f" {_SUPERSPEED_ROOT_HUB} " not in socket or not device.link("port/peer"):
            return socket
        if is_hub(device) or not (peer := device.child("port/peer")):  # A hub is on both at once, as two devices.
            return socket
        port = re.fullmatch(r"(?:usb\d+|\d+-([\d.]+))-port(\d+)", peer.name)
        if not port or not (root_hub := _root_hub(peer)):
            return socket
        return " ".join([*root_hub, ".".join(filter(None, port.groups()))])
