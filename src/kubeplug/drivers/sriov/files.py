"""The files that others read on the host: device information for Multus, and CDI specs for the runtime."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kubeplug import Device, Edits, KubeplugError, linux, make_directories, read_regular_file, write_atomically
from kubeplug.drivers.sriov.grants import info_of

DEVICE_INFO_DIRECTORY = "/var/run/k8s.cni.cncf.io/devinfo/dp"
CDI_DIRECTORY = "/var/run/cdi"

_CDI_CLASSES = {"netDevice": "net-pci", "accelerator": "net-accel", "auxNetDevice": "net-sf"}


def write_device_info(device: Device, root: Path) -> None:
    """Writes it as the Network Plumbing Working Group's specification has it. Only a `netDevice` has one."""
    facts = device.attributes
    if facts["deviceType"] != "netDevice":
        return
    if "vdpaType" in facts:
        kind, path = "vdpa", info_of(device)["vdpa"].get("mount")
        fields = {"parent-device": facts["vdpaDevice"], "driver": facts["vdpaType"], "path": path}
        fields["pci-address"] = device.id
    else:
        kind, fields = "pci", {"pci-address": device.id, "rdma-device": facts.get("rdmaDevice")}
    content = {"type": kind, "version": "1.1.0", kind: {key: value for key, value in fields.items() if value}}
    _write(DEVICE_INFO_DIRECTORY, f"{device.resource.replace('/', '-')}-{device.id}-device.json", content, 0o444, root)


def _cdi_kind(device: Device) -> str:
    return f"{device.resource.partition('/')[0]}/{_CDI_CLASSES[str(device.attributes['deviceType'])]}"


def write_cdi_specs(devices: Iterable[Device], root: Path) -> None:
    """Writes one spec for each kind. CDI has no place for a device without nodes."""
    entries: dict[str, list[object]] = {}
    for device in devices:
        if nodes := [
            {"path": node.container_path, "hostPath": node.host_path, "permissions": node.permissions}
            for node in device.edits.nodes
        ]:
            entry = {"name": device.id, "containerEdits": {"deviceNodes": nodes}}
            entries.setdefault(_cdi_kind(device), []).append(entry)
    for kind, listed in entries.items():
        spec = {"cdiVersion": "0.5.0", "kind": kind, "devices": listed}
        _write(CDI_DIRECTORY, f"sriov-kubeplug-{kind.replace('/', '-')}.json", spec, 0o644, root)


def through_cdi(edits: Edits, devices: Iterable[Device]) -> Edits:
    names = [f"{_cdi_kind(device)}={device.id}" for device in devices if device.edits.nodes]
    return replace(edits, nodes=(), cdi_devices=names)


def _write(directory: str, name: str, content: object, mode: int, root: Path) -> None:
    data = json.dumps(content, separators=(",", ":")).encode()
    try:
        path = Path(linux.locate(directory, root), name)
        if linux.unless_absent(read_regular_file, str(path)) != data:
            make_directories(path.parent)
            write_atomically(path, data, mode=mode, durable=False)
    except OSError as error:
        raise KubeplugError(
            f"cannot write {directory}/{name} ({error.strerror}); make that directory of the host writable for kubeplug"
        ) from error
