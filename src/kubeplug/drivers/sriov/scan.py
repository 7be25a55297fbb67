"""Gives each function to the first resource that selects it, and says what is left out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kubeplug import Device, Edits, Health, Note, name_some
from kubeplug.drivers.attributes import LONGEST_ATTRIBUTE
from kubeplug.drivers.sriov.functions import Function, View
from kubeplug.drivers.sriov.grants import UnusableError, access_to, variables
from kubeplug.drivers.sriov.links import Links
from kubeplug.drivers.sriov.memory import Seen
from kubeplug.drivers.sriov.options import Resource, Selector
from kubeplug.drivers.sriov.selection import Matcher

_NO_ROUTES = (
    "the host's routes cannot be seen, so no PF is offered, since any could have the node's default route; "
    "mount the host's /proc/1/net and /sys under --host-root"
)
_MAY_BE_UPLINK = (
    "the node has routes through it, and from outside the host's network a default route's second hop, or one in "
    "another IPv4 table, cannot be seen; if it is an uplink, narrow the selectors or run kubeplug with hostNetwork"
)
_KINDS = {"netDevice": "PCI network function", "accelerator": "PCI accelerator", "auxNetDevice": "subfunction"}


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


class Scan:
    def __init__(self, pools: Sequence[Pool], view: View, links: Links) -> None:
        self.links = links
        self.to_remember: dict[str, Seen] = {}
        self._pools, self._view = pools, view
        self._remarks: Mapping[str, defaultdict[str, list[str]]] = {pool.name: defaultdict(list) for pool in pools}
        """For each resource, what is to be said, and of which functions."""

    def findings(self) -> Iterator[Device | Note]:
        view, unreadable = self._view, self._view.sysfs.unreadable
        types = {pool.resource.device_type for pool in self._pools}
        functions, served = list(view.functions(types)), set()
        for function in functions:
            with unreadable:  # So one that an earlier resource cannot read does not go to a later one.
                if device := self._place(function):
                    served.add(device.resource)
                    yield device
                if function.type == "netDevice" and not function.parent:
                    self.links.observe(function)
        for pool in self._pools:
            texts = [text.replace("%s", name_some(ids), 1) for text, ids in self._remarks[pool.name].items()]
            if pool.name not in served:
                with unreadable:
                    texts += _why_empty(pool, functions)
            texts += (remark for matcher in pool.matchers for remark in matcher.remarks)
            yield from (Note(f"{pool.name}: {text}", resource=pool.name) for text in dict.fromkeys(texts))
        if any(function.type != "accelerator" for function in functions):
            with unreadable:
                if view.routes is None:
                    yield Note(_NO_ROUTES)
        if unreadable.errors:
            self.to_remember = {**view.remembered, **self.to_remember}
            self.links.present = self.links.before | self.links.present

    def _place(self, function: Function) -> Device | None:
        pools = [pool for pool in self._pools if pool.resource.device_type == function.type]
        if not function.pci.driver:
            for pool in pools:
                if any(matcher.might_match(function) for matcher in pool.matchers):
                    self._leave_out(pool, function, "no driver is bound")
            return None
        if function.type != "accelerator" and (seen := function.to_remember):
            self.to_remember[function.id] = seen
        owner = device = None
        for pool in pools:
            if not (matcher := next((each for each in pool.matchers if each.matches(function)), None)):
                continue
            if reason := _reason_to_keep(function):
                self._leave_out(pool, function, reason)
            elif owner:
                self._leave_out(pool, function, f"{owner.name} comes first in the list")
            else:
                owner = pool
                try:
                    device = self._device(function, pool, matcher.selector)
                except UnusableError as error:
                    self._leave_out(pool, function, str(error))
        return device

    def _leave_out(self, pool: Pool, function: Function, reason: str) -> None:
        self._remarks[pool.name][f"left out %s: {reason}"].append(function.id)

    def _device(self, function: Function, pool: Pool, selector: Selector) -> Device:
        resource = pool.resource
        access = access_to(function, resource, selector)
        problem = access.problem
        if resource.link_health and function.type != "accelerator":
            problem = self.links.problem(function) or problem
            if (parent := function.parent) and not parent.interfaces and not parent.rdma_devices:
                access.warnings.append(f"health does not follow the link, as the PF {parent.id} shows no interface")
        if function.may_be_uplink:
            access.warnings.append(_MAY_BE_UPLINK)
        for warning in access.warnings:
            self._remarks[pool.name][f"%s: {warning}"].append(function.id)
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


def _why_empty(pool: Pool, functions: Sequence[Function]) -> list[str]:
    if not (alike := [function for function in functions if function.type == pool.resource.device_type]):
        return [f"this node has no {_KINDS[pool.resource.device_type]}"]
    return [reason for matcher in pool.matchers for reason in matcher.explain(alike)]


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
