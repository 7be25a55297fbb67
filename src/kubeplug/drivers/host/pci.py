"""Turns `pci` groups into units: an IOMMU group under VFIO, or else one function. It never binds a driver."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kubeplug import DeviceNode, Note, name_some
from kubeplug.drivers.host.diagnosis import MOST_NAMED, difference, explain_hardware
from kubeplug.drivers.host.facts import attributes_of, is_bridge
from kubeplug.drivers.host.options import Group, PciSelector
from kubeplug.drivers.host.units import Member, Unit, group_edits, numbered_apart, selected_nodes
from kubeplug.drivers.host.view import View
from kubeplug.linux import PciFunction

OWN_NODES = ("drm", "accel", "infiniband")

_VFIO_CONTAINER = "/dev/vfio/vfio"
_RDMA_MANAGER = "/dev/infiniband/rdma_cm"


@dataclass(frozen=True)
class _Match:
    function: PciFunction
    selector: PciSelector
    group: Group


def find_pci_units(
    resource: str, groups: Iterable[Group], view: View, iommu_owners: dict[int, str]
) -> Iterator[Unit | Note]:
    """Yields the units of all of a resource's groups together, since their matches may share an IOMMU group.

    `iommu_owners` records the resource that has each IOMMU group, so that no group goes to two pods.
    """
    matches: dict[str, _Match] = {}
    unbound: dict[str, PciFunction] = {}
    for group in groups:
        for selector in group.pci:
            criteria = selector.criteria
            identity = {key: value for key, value in criteria.items() if key != "driver"} or criteria
            alike = view.matching(view.pci, identity)
            if not (found := view.matching(alike, criteria)):
                with view.unreadable:
                    yield Note(explain_hardware("PCI", criteria, view.pci))
            else:
                unbound |= {function.name: function for function in alike}
            for function in found:
                matches.setdefault(function.name, _Match(function, selector, group))
    if left_out := [function for name, function in unbound.items() if name not in matches]:
        with view.unreadable:
            reasons = [f"{function} is left out: {difference(function, ['driver'])}" for function in left_out]
            yield Note(name_some(reasons, MOST_NAMED, "; "))
    by_iommu_group = defaultdict(list)
    for _, match in sorted(matches.items()):
        with view.unreadable:
            if not match.function.is_vfio:
                yield _function_unit(match, view)
            elif (number := match.function.iommu_group) is None:
                yield Note(f"{match.function} is withheld: it has no IOMMU group; check that the IOMMU is on")
            else:
                by_iommu_group[number].append(match)
    for number, members in by_iommu_group.items():
        with view.unreadable:
            if (owner := iommu_owners.setdefault(number, resource)) != resource:
                yield Note(f"{members[0].function} is withheld: its IOMMU group {number} already belongs to {owner}")
            else:
                yield from _vfio_unit(resource, number, members, view)


def _name(function: PciFunction) -> str:
    return "pci-" + re.sub("[:.]", "-", function.name)


def _numa_nodes(function: PciFunction) -> list[int]:
    return [] if function.numa_node is None else [function.numa_node]


def _function_unit(match: _Match, view: View) -> Unit | Note:
    function, selector = match.function, match.selector
    by_kind = {kind: view.nodes(function, kind) for kind in selector.node or OWN_NODES}
    present = {kind: paths for kind, paths in by_kind.items() if paths}
    if not present or (selector.node and present != by_kind):
        lacking = " or ".join(kind for kind in by_kind if kind not in present)
        return Note(f"{function} has no {lacking} node, and {difference(function, ['driver'])}; {_advice(function)}")
    nodes = selected_nodes(selector, present.values())
    if "infiniband" in present and view.sysfs.file(_RDMA_MANAGER):
        nodes.append(DeviceNode(_RDMA_MANAGER, permissions=selector.permissions))
    return Unit(
        identity=_name(function),
        edits=group_edits(match.group, numbered_apart(nodes)),
        count=match.group.count or 1,
        group=match.group,
        members=[Member(node.host_path, [function.hardware]) for node in nodes],
        attributes=attributes_of(function),
        numa_nodes=_numa_nodes(function),
    )


def _advice(function: PciFunction) -> str:
    if not function.driver:
        return "load its kernel driver, or bind it to vfio-pci"
    if function.pci_class.startswith("02"):
        return "to give pods its network interface, use the sriov driver; for DPDK or a VM, bind it to vfio-pci"
    return "check that this driver has started it, or bind it to vfio-pci"


def _missing_vfio_node(function: PciFunction, view: View) -> str:
    exists, group = view.sysfs.file, function.iommu_group
    if exists(f"/dev/vfio/{group}") or exists(f"/dev/vfio/noiommu-{group}"):
        return _VFIO_CONTAINER
    has_own = any(exists(f"/dev/vfio/devices/{name}") for name in function.names("vfio-dev"))
    return "/dev/iommu" if has_own else f"/dev/vfio/{group}"


def _vfio_unit(resource: str, number: int, matches: Sequence[_Match], view: View) -> Iterator[Unit | Note]:
    first = matches[0]
    members = view.sysfs.iommu_group(number)
    withheld = f"{first.function} is withheld"
    if blockers := [member for member in members if member.blocks_vfio]:
        bound = name_some([f"{member.name} is bound to {member.driver}" for member in blockers], MOST_NAMED)
        yield Note(f"{withheld}: VFIO cannot open IOMMU group {number} while {bound}; bind that to vfio-pci too")
        return
    if not (paths := first.function.vfio_nodes):
        missing = _missing_vfio_node(first.function, view)
        yield Note(f"{withheld}: there is no {missing}; check that the IOMMU is on and the host's /dev is mounted")
        return
    control, *own = paths
    if control != _VFIO_CONTAINER:  # With no node for the group, each function has its own.
        own = [node for member in members for node in member.vfio_nodes[1:]] or own
    elif "noiommu" in own[0]:
        yield Note(
            f"{first.function} has no IOMMU, so a container that holds it can read and write all of the host's memory; "
            "turn the IOMMU on, or give it only to pods that you trust"
        )
    if first.group.count > 1:
        yield Note("count is taken as 1 for VFIO, since one process at a time can open an IOMMU group")
    addresses = ",".join(match.function.name for match in matches)
    nodes = [DeviceNode(path, permissions=first.selector.permissions) for path in (control, *own)]
    hardware = [member.hardware for member in members or [first.function]]
    variable = "PCI_RESOURCE_" + re.sub("[./]", "_", resource).upper()  # As KubeVirt spells it.
    yield Unit(
        # Group numbers can change at a reboot, and what matches changes with each bind. The members do not.
        identity=_name(next((member for member in members if not is_bridge(member)), first.function)),
        edits=group_edits(first.group, nodes, env={variable: addresses}),
        count=1,
        group=first.group,
        members=[Member(control, ()), *(Member(node, hardware) for node in own)],
        attributes=attributes_of(first.function) | {"functions": len(matches)},
        numa_nodes=_numa_nodes(first.function),
    )
