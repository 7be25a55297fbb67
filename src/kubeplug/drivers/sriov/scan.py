"""Gives each function to the first resource that selects it, and says what is left out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from kubeplug import Device, Edits, Health, Note, name_some
from kubeplug.drivers.attributes import LONGEST_ATTRIBUTE
from kubeplug.drivers.sriov.functions import Function, View
from kubeplug.drivers.sriov.grants import UnusableError, access_to, variables
from kubeplug.drivers.sriov.links import Links, Verdict
from kubeplug.drivers.sriov.memory import Seen
from kubeplug.drivers.sriov.options import DeviceType, Resource, Selector
from kubeplug.drivers.sriov.selection import Matcher, Progress

_NO_ROUTES = (
    "the host's routes cannot be seen, so no PF is offered, since any could have the node's default route; "
    "mount the host's /proc/1/net and /sys under --host-root"
)
_MAY_BE_UPLINK = (
    "the node has routes through it, and from outside the host's network a default route's second hop, or one in "
    "another IPv4 table, cannot be seen; if it is an uplink, narrow the selectors or run kubeplug with hostNetwork"
)
_KINDS = {"netDevice": "PCI network function", "accelerator": "PCI accelerator", "auxNetDevice": "subfunction"}
_NO_VERDICT = Verdict()


@dataclass(frozen=True)
class Pool:
    """A resource with its full name."""

    name: str
    resource: Resource
    matchers: Sequence[Matcher]

    @property
    def is_named_for_multus(self) -> bool:
        """Whether the name fits in an attribute."""
        return len(self.name) <= LONGEST_ATTRIBUTE


@dataclass(slots=True)
class Placement:
    """What a scan has made of one function. A later scan keeps it if no event has touched its family."""

    type: DeviceType
    address: str
    """Of the PCI function that it is, or is on."""
    family: str = ""
    device: Device | None = None
    remarks: list[tuple[str, str]] = field(default_factory=list)
    """A resource, and what is to be said there, with `%s` for the functions of which it is true."""
    progress: dict[str, list[Progress]] = field(default_factory=dict)
    """Through each selector of the resources that have no device."""
    to_remember: Seen | None = None
    link: Verdict = _NO_VERDICT
    neighbours: Sequence[str] = ()


class Scan:
    def __init__(self, pools: Sequence[Pool], view: View, links: Links, earlier: Mapping[str, Placement]) -> None:
        self.links = links
        self.placements = dict(earlier)
        """By the function's ID."""
        self.needs: object = None
        """The view's, at this scan."""
        self._pools, self._view = pools, view

    def place(self, only: Set[str] | None = None) -> None:
        """Places every function, or again those with these IDs. Raises `LookupError` if that takes the others too."""
        view, unreadable = self._view, self._view.sysfs.unreadable
        functions = list(view.functions({pool.resource.device_type for pool in self._pools}, only))
        if only is not None and len(functions) < len(only):
            raise LookupError("a function has gone")
        for function in functions:
            placement = self.placements[function.id] = Placement(function.type, function.pci.address)
            with unreadable:  # So one that an earlier resource cannot read does not go to a later one.
                placement.family = function.family
                self._place(function, placement)
                if function.type == "netDevice" and not function.parent:
                    self.links.observe(function)
        for pool in self._empty_pools():
            for function in functions:
                with unreadable:
                    if function.type == pool.resource.device_type:
                        progress = [matcher.progress(function) for matcher in pool.matchers]
                        self.placements[function.id].progress[pool.name] = progress
            if only is not None and any(pool.name not in each.progress for each in self._alike(pool)):
                raise LookupError(f"{pool.name} has lost its last device")
        if any(placement.type != "accelerator" for placement in self.placements.values()):
            with unreadable:
                self.needs = view.needs or _NO_ROUTES

    def notes(self) -> Iterator[Note]:
        """Reads nothing."""
        remarks: dict[str, defaultdict[str, list[str]]] = {pool.name: defaultdict(list) for pool in self._pools}
        for id, placement in self.placements.items():
            for resource, text in placement.remarks:
                remarks[resource][text].append(id)
        empty = {pool.name for pool in self._empty_pools()}
        for pool in self._pools:
            texts = [text.replace("%s", name_some(ids), 1) for text, ids in remarks[pool.name].items()]
            texts += self._why_empty(pool) if pool.name in empty else ()
            texts += (remark for matcher in pool.matchers for remark in matcher.remarks)
            yield from (Note(f"{pool.name}: {text}", resource=pool.name) for text in dict.fromkeys(texts))
        if self.needs is _NO_ROUTES:
            yield Note(_NO_ROUTES)

    def _empty_pools(self) -> list[Pool]:
        served = {each.device.resource for each in self.placements.values() if each.device}
        return [pool for pool in self._pools if pool.name not in served]

    def _alike(self, pool: Pool) -> list[Placement]:
        return [each for each in self.placements.values() if each.type == pool.resource.device_type]

    def _why_empty(self, pool: Pool) -> list[str]:
        if not (alike := self._alike(pool)):
            return [f"this node has no {_KINDS[pool.resource.device_type]}"]
        if not all(pool.name in each.progress for each in alike):  # The one that could not be read may match.
            return []
        by_matcher = zip(*(each.progress[pool.name] for each in alike), strict=True)
        return [text for matcher, each in zip(pool.matchers, by_matcher, strict=True) for text in matcher.explain(each)]

    def _place(self, function: Function, placement: Placement) -> None:
        def leave_out(pool: Pool, reason: str) -> None:
            placement.remarks.append((pool.name, f"left out %s: {reason}"))

        pools = [pool for pool in self._pools if pool.resource.device_type == function.type]
        if not function.pci.driver:
            for pool in pools:
                if any(matcher.might_match(function) for matcher in pool.matchers):
                    leave_out(pool, "no driver is bound")
            return
        if function.type != "accelerator":
            placement.to_remember = function.to_remember
        owner = device = None
        for pool in pools:
            if not (matcher := next((each for each in pool.matchers if each.matches(function)), None)):
                continue
            if reason := _reason_to_keep(function):
                leave_out(pool, reason)
            elif owner:
                leave_out(pool, f"{owner.name} comes first in the list")
            else:
                owner = pool
                try:
                    device = self._device(function, pool, matcher.selector, placement)
                except UnusableError as error:
                    leave_out(pool, str(error))
        placement.device = device

    def _device(self, function: Function, pool: Pool, selector: Selector, placement: Placement) -> Device:
        resource = pool.resource
        access = access_to(function, resource, selector)
        placement.neighbours = access.neighbours
        if resource.link_health and function.type != "accelerator":
            placement.link = self.links.judge(function)
            if (parent := function.parent) and not parent.interfaces and not parent.rdma_devices:
                access.warnings.append(f"health does not follow the link, as the PF {parent.id} shows no interface")
        if function.may_be_uplink:
            access.warnings.append(_MAY_BE_UPLINK)
        placement.remarks += [(pool.name, f"%s: {warning}") for warning in access.warnings]
        problem = placement.link.problem or access.problem
        numa_node = None if resource.exclude_topology else function.pci.numa_node
        return Device(
            id=function.id,
            resource=pool.name,
            edits=Edits(nodes=access.nodes, env=variables(pool.name, function.id, access.info)),
            health=Health.UNHEALTHY if problem else Health.HEALTHY,
            message=problem,
            numa_nodes=() if numa_node is None else (numa_node,),
            hardware=access.hardware,
            attributes=_attributes(function, pool, selector),
        )


def _reason_to_keep(function: Function) -> str | None:
    """Why the node keeps a function for itself."""
    is_physical = not function.parent
    if is_physical and function.indexes:
        return "a PF that has VFs stays with the node"
    return None if function.type == "accelerator" else function.view.need_of(function.id, is_physical)


def _attributes(function: Function, pool: Pool, selector: Selector) -> dict[str, str | int]:
    """None of them changes when the interface moves into a pod, so that a pod's start rewrites no slice."""
    pci, is_network = function.pci, function.type != "accelerator"
    rdma, vdpa = function.rdma if selector.is_rdma else None, function.vdpa if selector.vdpa_type else None
    values: dict[str, str | int | None] = {
        **pci.standard_attributes,
        "k8s.cni.cncf.io/deviceID": function.id if is_network else None,
        "k8s.cni.cncf.io/resourceName": pool.name if is_network and pool.is_named_for_multus else None,
        "deviceType": function.type,
        "vendor": pci.vendor,
        "device": pci.device,
        "driver": pci.driver,
        "rootDevice": function.parent.id if function.parent else None,
        "pfName": function.pf_name,
        "vfIndex": function.index,
        "linkType": function.link_type,
        "isRdma": bool(rdma),
        "rdmaDevice": ",".join(rdma.names) if rdma else None,
        "vdpaType": vdpa.type if vdpa else None,
        "vdpaDevice": vdpa.name if vdpa else None,
    }
    if function.subfunction:
        del values["resource.kubernetes.io/pciBusID"]
    if pool.resource.exclude_topology:
        values["resource.kubernetes.io/numaNode"] = None
    return {name: value for name, value in values.items() if value is not None and value != ""}
