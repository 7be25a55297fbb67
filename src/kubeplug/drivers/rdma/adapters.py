"""Finds the node's RDMA adapters, and tells which of them a selector means."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kubeplug.drivers.net import without_representors
from kubeplug.drivers.rdma.options import Selector, pci_id
from kubeplug.linux import NetInterface, PciFunction, RdmaDevice, Sysfs

CONNECTION_MANAGER = "/dev/infiniband/rdma_cm"

_NEEDED = {"uverbs": "ib_uverbs", "umad": "ib_umad", "rdma_cm": "rdma_ucm"}
"""The kinds of node without which an adapter is not offered, each with the kernel module that makes it."""
_NETWORK_CONTROLLER = "02"


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """A PCI function with its RDMA devices, or one device that the kernel makes in software on an interface."""

    devices: Sequence[RdmaDevice]
    function: PciFunction | None
    """For a software device, that of its interface."""
    is_software: bool
    interfaces: Sequence[NetInterface]
    link_types: dict[str, str]
    """By the interface's name. Representors come last."""
    nodes: Sequence[str]

    def __str__(self) -> str:
        places = [*self.link_types] if self.is_software else [self.name, *self.link_types]
        return f"{' and '.join(device.name for device in self.devices)} ({', '.join(places[:3])})"

    @property
    def name(self) -> str:
        """An address if it has one, since the numbers in RDMA's names follow the order of probing."""
        return self.function.address if self.function and not self.is_software else self.devices[0].name

    @property
    def hardware(self) -> str:
        return self.function.hardware if self.function and not self.is_software else f"rdma/{self.name}"

    @property
    def problem(self) -> str | None:
        """Why it cannot be offered."""
        if self.function and not self.is_software and not self.function.matches(pci_class=_NETWORK_CONTROLLER):
            return f"its PCI class is {self.function.pci_class}, which is no network controller's"
        kinds = {os.path.basename(node).rstrip("0123456789") for node in self.nodes}
        if missing := [kind for kind in _NEEDED if kind not in kinds]:
            modules = " ".join(_NEEDED[kind] for kind in missing)
            return f"it has no {' or '.join(missing)} node in /dev/infiniband; run `modprobe -a {modules}` on the host"
        return None

    def meets(self, selector: Selector) -> bool:
        function, names = self.function, {name.strip() for name in selector.if_names}
        link_types = {link_type.strip().lower() for link_type in selector.link_types}
        if selector.vendors and not (function and function.vendor in map(pci_id, selector.vendors)):
            return False
        if selector.device_ids and not (function and function.device in map(pci_id, selector.device_ids)):
            return False
        if selector.drivers and not any(function and function.matches(driver=d.strip()) for d in selector.drivers):
            return False
        return not (names or link_types) or any(
            (not names or name in names) and (not link_types or link_type in link_types)
            for name, link_type in self.link_types.items()
        )


def find_adapters(sysfs: Sysfs) -> Iterator[Adapter]:
    """Leaves out a function's sub-functions, which `sriov` gives to one pod each."""
    by_function: defaultdict[PciFunction, list[RdmaDevice]] = defaultdict(list)
    in_software = []
    for device in sysfs.rdma_devices():
        if not isinstance(owner := device.owner, PciFunction):
            in_software.append(device)
        elif _is_directly_under(owner, device):
            by_function[owner].append(device)
    common = [CONNECTION_MANAGER] if (by_function or in_software) and sysfs.file(CONNECTION_MANAGER) else []

    for devices in *by_function.values(), *([device] for device in in_software):
        with sysfs.unreadable:
            yield _adapter(devices, [*(node for device in devices for node in device.nodes), *common])


def renewed(adapter: Adapter, sysfs: Sysfs) -> Adapter | None:
    """Reads an adapter's interfaces and ports again. Returns None if one of its RDMA devices has gone."""
    paths = [device.path for device in adapter.devices]
    devices = [device for device in sysfs.rdma_devices() if device.path in paths]
    return _adapter(devices, adapter.nodes) if len(devices) == len(paths) else None


def _adapter(devices: Sequence[RdmaDevice], nodes: Sequence[str]) -> Adapter:
    if isinstance(function := devices[0].owner, PciFunction):
        interfaces = [each for each in function.net_interfaces if _is_directly_under(function, each)]
        ports = without_representors(interfaces)
        link_types = {each.name: each.link_type for each in (*ports, *interfaces)}
        return Adapter(
            devices=devices, function=function, is_software=False, interfaces=ports, link_types=link_types, nodes=nodes
        )
    interfaces = devices[0].net_interfaces
    card = interfaces[0].owner if interfaces else None
    return Adapter(
        devices=devices,
        function=card if isinstance(card, PciFunction) else None,
        is_software=True,
        interfaces=interfaces,
        link_types={parent: "ether"} if (parent := devices[0].read("parent")) else {},
        nodes=nodes,
    )


def _is_directly_under(function: PciFunction, entry: RdmaDevice | NetInterface) -> bool:
    return entry.path.rsplit("/", 2)[0] == function.path
