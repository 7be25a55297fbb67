"""The files from which Multus learns what a device is."""

import json
from pathlib import Path

from kubeplug import Device, KubeplugError, linux, make_directories, write_atomically
from kubeplug.drivers.sriov.grants import info_of

_DIRECTORY = "/var/run/k8s.cni.cncf.io/devinfo/dp"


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
    name = f"{device.resource.replace('/', '-')}-{device.id}-device.json"
    try:
        make_directories(directory := Path(linux.locate(_DIRECTORY, root)))
        data = json.dumps(content, separators=(",", ":")).encode()
        write_atomically(directory / name, data, mode=0o444, durable=False)
    except OSError as error:
        fix = "make that directory of the host writable for kubeplug"
        raise KubeplugError(f"cannot write {_DIRECTORY}/{name} ({error.strerror}); {fix}") from error
