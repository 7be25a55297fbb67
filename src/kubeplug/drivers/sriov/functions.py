"""One scan's view of the functions that a resource could have: PCI functions, and subfunctions of those."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from kubeplug.drivers.net import Routes, Uplink, find_routes, without_representors
from kubeplug.drivers.sriov.memory import Rdma, Seen
from kubeplug.drivers.sriov.options import DeviceType
from kubeplug.linux import Entry, NetInterface, PciFunction, RdmaDevice, Sysfs, as_text

_PCI_CLASSES: dict[DeviceType, str] = {"netDevice": "02", "accelerator": "12"}
_LINK_TYPES = {"0200": "ether", "0207": "infiniband"}
_SUBFUNCTION = re.compile(r"/([^/.]+\.sf\.[0-9]+)/")
_VDPA_TYPES = {"virtio_vdpa": "virtio", "vhost_vdpa": "vhost"}


@dataclass(frozen=True)
class Vdpa:
    name: str
    type: str
    node: str | None


class Function:
    """What selectors ask of a function. Each fact is read when first needed."""

    def __init__(self, view: "View", pci: PciFunction, subfunction: Entry | None = None) -> None:
        self.view, self.pci, self.subfunction = view, pci, subfunction
        self.id = (subfunction or pci).name
        is_accelerator = pci.pci_class.startswith(_PCI_CLASSES["accelerator"])
        self.type: DeviceType = "auxNetDevice" if subfunction else "accelerator" if is_accelerator else "netDevice"

    @cached_property
    def parent(self) -> "Function | None":
        """A VF's PF, or a subfunction's PCI function. Within a VM, a VF has none."""
        pci = self.pci if self.subfunction else self.pci.physical_function
        return self.view.function(pci) if pci else None

    @property
    def hardware(self) -> list[str]:
        """Its lineage makes it a part of its parent for this driver alone: `rdma` may share a PF beside its VFs."""
        return [self._lineage] if self.subfunction else [self.pci.hardware, self._lineage]

    @property
    def _lineage(self) -> str:
        return f"{self.parent._lineage if self.parent else 'sriov'}/{self.id}"

    @property
    def family(self) -> str:
        """The address of the PF that it is, or is a part of."""
        return self.parent.family if self.parent else self.id

    @cached_property
    def index(self) -> int | None:
        if self.subfunction:
            return int(number) if (number := self.subfunction.read("sfnum")).isdecimal() else None
        return self.parent.indexes.get(self.id) if self.parent else None

    @cached_property
    def indexes(self) -> dict[str, int]:
        """Of its VFs, by their addresses."""
        return {function.name: index for index, function in self.pci.virtual_functions.items()}

    @cached_property
    def interfaces(self) -> list[NetInterface]:
        return without_representors([entry for entry in self._own("net") if isinstance(entry, NetInterface)])

    @property
    def pf_name(self) -> str:
        return as_text(self.parent.interfaces[0].name) if self.parent and self.parent.interfaces else ""

    @property
    def link_type(self) -> str:
        if self.interfaces:
            return self.interfaces[0].link_type
        if self._before:
            return self._before.link_type
        if self.parent:
            return self.parent.link_type
        # The directory stays when its interface moves into a pod.
        return _LINK_TYPES.get(self.pci.pci_class[:4], "") if self.pci.child("net") else ""

    @cached_property
    def rdma_devices(self) -> list[RdmaDevice]:
        return [entry for entry in self._own("infiniband") if isinstance(entry, RdmaDevice)]

    @cached_property
    def rdma(self) -> Rdma | None:
        if devices := self.rdma_devices:
            names = tuple(as_text(device.name) for device in devices)
            return Rdma(names, tuple(node for device in devices for node in device.nodes))
        # In RDMA's exclusive mode the device moves into the pod, but what it is opened by stays listed.
        if verbs := self._own("infiniband_verbs"):
            nodes = (entry.node for entry in (*verbs, *self._own("infiniband_mad")))
            present = tuple(node for node in nodes if node and self.view.sysfs.file(node))
            return Rdma(tuple(entry.read("ibdev") for entry in verbs), present)
        return self._before.rdma if self._before and not self.interfaces else None

    @property
    def is_infiniband(self) -> bool:
        """Also with no interface, as without the module ib_ipoib."""
        layers = (device.read("ports/1/link_layer") for device in self.rdma_devices)
        return self.link_type == "infiniband" or "InfiniBand" in layers

    @property
    def pkey(self) -> str:
        """InfiniBand's default partition key."""
        if self.rdma_devices:
            return self.rdma_devices[0].read("ports/1/pkeys/0") if self.is_infiniband else ""
        return self._before.pkey if self._before and self.rdma else ""

    @cached_property
    def vdpa(self) -> Vdpa | None:
        if not (entry := self.view.vdpa_devices.get(self.id)):
            return None
        nodes = [f"/dev/{name}" for name in entry.names() if name.startswith("vhost-vdpa-")]
        return Vdpa(as_text(entry.name), _VDPA_TYPES.get(entry.driver, ""), nodes[0] if nodes else None)

    @property
    def may_be_uplink(self) -> bool:
        """Whether it is a whole NIC with routes, of which a default one could be out of sight."""
        if self.parent or not self.interfaces or not (routes := self.view.routes):
            return False
        return any(_function_id(interface) == self.id for interface in routes.possible_uplinks)

    @property
    def to_remember(self) -> Seen | None:
        """None where its parent tells all that a move would hide."""
        if not self.interfaces:
            return self._before
        if self.parent and not self.rdma and self.parent.link_type == self.link_type:
            return None
        return Seen(self._identity, self.link_type, self.pkey, self.rdma)

    @property
    def _identity(self) -> str:
        return f"{self.pci.vendor}:{self.pci.device} {self.pci.driver}"

    @cached_property
    def _before(self) -> Seen | None:
        seen = self.view.remembered.get(self.id)
        return seen if seen and seen.identity == self._identity else None

    def _own(self, class_name: str) -> list[Entry]:
        return self.view.class_devices(class_name).get(self.id, [])


class View:
    def __init__(self, sysfs: Sysfs, remembered: Mapping[str, Seen]) -> None:
        self.sysfs, self.remembered = sysfs, remembered
        self._functions: dict[str, Function] = {}
        self._classes: dict[str, dict[str, list[Entry]]] = {}
        self._groups: dict[int, list[PciFunction]] = {}

    def functions(self, types: Collection[DeviceType], only: Collection[str] | None = None) -> Iterator[Function]:
        """Yields all of these types, or those with the IDs in `only`, and then reads no others."""
        for type, pci_class in _PCI_CLASSES.items():
            for function in self.sysfs.pci_functions() if type in types else ():
                with self.sysfs.unreadable:
                    if (only is None or function.name in only) and function.matches(pci_class=pci_class):
                        yield self.function(function)
        if "auxNetDevice" in types:
            for entry in self.sysfs.bus_devices("auxiliary"):
                with self.sysfs.unreadable:
                    is_wanted = (only is None or entry.name in only) and _SUBFUNCTION.fullmatch(f"/{entry.name}/")
                    pci = entry.owner if is_wanted else None
                    if isinstance(pci, PciFunction) and pci.pci_class.startswith(_PCI_CLASSES["netDevice"]):
                        yield Function(self, pci, entry)

    def function(self, pci: PciFunction) -> Function:
        if pci.name not in self._functions:
            self._functions[pci.name] = Function(self, pci)
        return self._functions[pci.name]

    @cached_property
    def routes(self) -> Routes | None:
        return find_routes(self.sysfs)

    def need_of(self, id: str, is_physical: bool) -> str | None:
        """Why the node's own traffic needs a network function, or may."""
        if self.routes is None:
            return "the host's routes cannot be seen" if is_physical else None
        if is_physical and (interface := self.routes.untraced_default):
            return f"the node's default route is on {interface}, and any NIC could carry that"
        return str(self._uplinks[id]) if id in self._uplinks else None

    @property
    def needs(self) -> object:
        """Differs whenever the routes have something else to say of any function."""
        if (routes := self.routes) is None:
            return None
        uplinks = {id: str(uplink) for id, uplink in self._uplinks.items()}
        return routes.untraced_default, uplinks, {*map(_function_id, routes.possible_uplinks)}

    @cached_property
    def _uplinks(self) -> dict[str, Uplink]:
        # A PCI function takes its subfunctions along, so it counts too.
        uplinks = self.routes.uplinks if self.routes else []
        owners = [(uplink, owner) for uplink in reversed(uplinks) if (owner := uplink.interface.owner)]
        return {id: uplink for uplink, owner in owners for id in (owner.name, _function_id(uplink.interface))}

    @cached_property
    def vdpa_devices(self) -> dict[str, Entry]:
        return {_function_id(entry): entry for entry in reversed(self.sysfs.bus_devices("vdpa"))}

    def class_devices(self, class_name: str) -> Mapping[str, list[Entry]]:
        """By the ID of their function."""
        if class_name not in self._classes:
            by_function = defaultdict(list)
            for entry in self.sysfs.class_devices(class_name):
                by_function[_function_id(entry)].append(entry)
            self._classes[class_name] = by_function
        return self._classes[class_name]

    def iommu_group(self, number: int) -> list[PciFunction]:
        if number not in self._groups:
            self._groups[number] = self.sysfs.iommu_group(number)
        return self._groups[number]

    def forget(self) -> None:
        """Drops the functions, which refer back to this and would otherwise wait for the garbage collector."""
        self._functions = {}


def _function_id(entry: Entry) -> str:
    if found := _SUBFUNCTION.search(entry.path):
        return found[1]
    return owner.name if (owner := entry.owner) else ""
