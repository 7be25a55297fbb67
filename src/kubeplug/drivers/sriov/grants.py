"""What a container gets with a function: its nodes, and the plugin's two variables."""

import json
from dataclasses import dataclass, field

from kubeplug import Device, DeviceNode, name_some
from kubeplug.drivers.sriov.functions import Function
from kubeplug.drivers.sriov.options import Resource, Selector

Info = dict[str, dict[str, str]]
"""A device's part of the variable that ends in `_INFO`: section, then key."""

_RDMA_MANAGER = "/dev/infiniband/rdma_cm"
_VHOST_NODES = {"net-mount": "/dev/vhost-net", "tun-mount": "/dev/net/tun"}
_MOUNT_DEV = "and that the host's /dev is mounted"


class UnusableError(Exception):
    """Says what a function lacks, without which a pod could do nothing with it."""


@dataclass
class Access:
    """How a pod reaches one function."""

    info: Info
    hardware: list[str]
    nodes: list[DeviceNode] = field(default_factory=list)
    problem: str = ""
    """Why it is unhealthy."""
    warnings: list[str] = field(default_factory=list)
    neighbours: list[str] = field(default_factory=list)
    """The other functions of its IOMMU group, whose drivers bear on it."""


def access_to(function: Function, resource: Resource, selector: Selector) -> Access:
    access = Access({"generic": {"deviceID": function.id}}, function.hardware)
    if not function.subfunction:
        # In a rebind, a scan can see the old interface and then the new driver.
        if "vfio" in function.pci.driver or (not function.interfaces and function.pci.is_vfio):
            _add_vfio(access, function)
        elif "uio" in function.pci.driver:
            _add_uio(access, function)
    if selector.is_rdma:
        _add_rdma(access, function)
    if selector.vdpa_type:
        _add_vdpa(access, function)
    if selector.need_vhost_net:
        _add_vhost_net(access, function)
    if (given := resource.additional_info) is not None:
        # The plugin looks for a subfunction's under the address of its parent.
        maps = (given.get(key) or {} for key in ("*", function.pci.address, function.id))
        access.info["extra"] = {key: value or "" for each in maps for key, value in each.items()}
    return access


def _add_vfio(access: Access, function: Function) -> None:
    pci = function.pci
    if (group := pci.iommu_group) is None or not (paths := pci.vfio_nodes):
        raise UnusableError(f"there is no VFIO node for it; check that the IOMMU is on, {_MOUNT_DEV}")
    control, own = paths
    inside = own.replace("noiommu-", "")
    access.nodes += [DeviceNode(control), DeviceNode(own, inside)]
    access.info["vfio"] = {"mount": control, "dev-mount": inside}
    if inside != own:
        access.warnings.append(
            "with no IOMMU, a container that holds it can read and write all of the host's memory; "
            "turn the IOMMU on, or give it only to pods that you trust"
        )
    others = [member for member in function.view.iommu_group(group) if member.name != pci.name]
    access.neighbours = [member.name for member in others]
    if blockers := [member for member in others if member.blocks_vfio]:
        bound = name_some([f"{member.name} is bound to {member.driver}" for member in blockers])
        need = next(filter(None, (function.view.need_of(member.name, is_physical=False) for member in blockers)), None)
        advice = f"that must stay with the node: {need}" if need else "bind that to vfio-pci too"
        access.problem = f"VFIO cannot open IOMMU group {group} while {bound}; {advice}"
    elif sharing := [member.hardware for member in others if member.is_vfio]:
        access.hardware += sharing
        access.warnings.append(f"only one pod at a time can open IOMMU group {group}, which has several functions")


def _add_uio(access: Access, function: Function) -> None:
    nodes = [f"/dev/{name}" for name in function.pci.names("uio")]
    if not nodes or not function.view.sysfs.file(nodes[0]):
        raise UnusableError(f"there is no UIO node for it; check the kernel's log, {_MOUNT_DEV}")
    access.nodes.append(DeviceNode(nodes[0]))
    access.info["uio"] = {"mount": nodes[0]}


def _add_rdma(access: Access, function: Function) -> None:
    assert function.rdma
    nodes = [*function.rdma.nodes, *([_RDMA_MANAGER] if function.view.sysfs.file(_RDMA_MANAGER) else [])]
    access.nodes += map(DeviceNode, nodes)
    paths = {kind: node for node in nodes for kind in ("uverbs", "umad", "issm", "rdma_cm") if kind in node}
    access.info["rdma"] = paths | {"rdma_dev": function.rdma.names[0]}
    if "uverbs" not in paths:
        access.warnings.append(f"pods get no uverbs node; check that ib_uverbs is loaded, {_MOUNT_DEV}")


def _add_vdpa(access: Access, function: Function) -> None:
    assert function.vdpa
    access.info["vdpa"] = {}
    if function.vdpa.type == "vhost":
        if not (node := function.vdpa.node) or not function.view.sysfs.file(node):
            raise UnusableError(f"there is no vhost-vdpa node for it; check the kernel's log, {_MOUNT_DEV}")
        access.nodes.append(DeviceNode(node))
        access.info["vdpa"] = {"mount": node}


def _add_vhost_net(access: Access, function: Function) -> None:
    if missing := [path for path in _VHOST_NODES.values() if not function.view.sysfs.file(path)]:
        access.warnings.append(f"needVhostNet adds nothing, as there is no {missing[0]}; load vhost_net and tun")
    else:
        access.nodes += map(DeviceNode, _VHOST_NODES.values())
        access.info["vhost"] = _VHOST_NODES


def _variable(resource: str) -> str:
    return f"PCIDEVICE_{resource}".replace("/", "_").replace(".", "_").upper()


_encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def variables(resource: str, id: str, info: Info) -> dict[str, str]:
    """Returns one device's. A container gets its devices' IDs as one list, and their objects as one object."""
    name = _variable(resource)
    return {name: id, f"{name}_INFO": _encode({id: info})}


def info_of(device: Device) -> Info:
    info: Info = json.loads(device.edits.env[f"{_variable(device.resource)}_INFO"])[device.id]
    return info
