"""What DRA selectors can ask of a GPU. The names are those of NVIDIA's DRA driver, where it has one."""

import re

from kubeplug import Version
from kubeplug.drivers.nvidia.devices import Unit


def attributes(unit: Unit) -> dict[str, str | int]:
    gpu = unit.gpu
    values = {
        "type": "mig" if unit.mig else "gpu",
        "uuid": unit.uuid,
        "parentUUID": gpu.uuid if unit.mig else None,
        "profile": unit.mig.profile if unit.mig else None,
        "productName": gpu.product and gpu.product.encode()[:64].decode(errors="ignore"),
        "architecture": gpu.architecture,
        "cudaComputeCapability": _version(str(gpu.compute_capability)),
        "driverVersion": _version(gpu.driver_version or ""),
        "pciDeviceID": f"{gpu.pci_id & 0xFFFF:04x}:{gpu.pci_id >> 16:04x}" if gpu.pci_id else None,
        "numaNode": gpu.numa_node,
        "resource.kubernetes.io/pciBusID": gpu.pci_address,
        "resource.kubernetes.io/pcieRoot": gpu.pcie_root,
    }
    return {name: value for name, value in values.items() if value is not None}


def capacity(unit: Unit) -> dict[str, str]:
    memory = (unit.mig or unit.gpu).memory
    return {"memory": f"{memory // 2**20}Mi"} if memory else {}


def _version(text: str) -> Version | None:
    """A semantic version has three parts and no leading zeros; `550.163.01` and `535.98` do not."""
    numbers = [int(part) for part in re.findall(r"\d+", text)]
    return Version(".".join(map(str, [*numbers, 0, 0][:3]))) if numbers else None
