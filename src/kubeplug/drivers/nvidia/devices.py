"""Decides which GPUs and MIG devices are offered, as which resources and with which attributes. No I/O."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from kubeplug import Device, Note, Version
from kubeplug.drivers.attributes import cut_to_fit
from kubeplug.drivers.nvidia.hardware import Gpu, MigDevice
from kubeplug.drivers.nvidia.options import NvidiaOptions

_WHOLE = "nvidia.com/gpu"


class IntegratedGpu(Gpu, frozen=True, kw_only=True):
    """A Tegra's GPU that NVML has told of. Configs and older pods know it by NVML's names."""

    nvml_uuid: str
    nvml_index: int


@dataclass(frozen=True)
class GpuDevice:
    """A whole GPU, or one of its MIG devices."""

    gpu: Gpu
    mig: MigDevice | None = None
    resource: str = _WHOLE
    replicas: int = 1

    @property
    def uuid(self) -> str:
        return (self.mig or self.gpu).uuid

    @property
    def index(self) -> str:
        return f"{self.gpu.index}:{self.mig.index}" if self.mig else str(self.gpu.index)

    @property
    def hardware(self) -> list[str]:
        """Its GPU's UUID, and its address as the host driver names it. A MIG device is a part of each."""
        wholes = [self.gpu.uuid, *([f"pci/{self.gpu.pci_address}"] if self.gpu.pci_address else [])]
        if isinstance(self.gpu, IntegratedGpu):
            wholes.append(self.gpu.nvml_uuid)
        return [f"{whole}/{self.mig.uuid}" for whole in wholes] if self.mig else wholes

    @property
    def names(self) -> set[str]:
        """What a config file may call it. A MIG device also goes by the names of its GPU."""
        if isinstance(self.gpu, IntegratedGpu):  # Its own index, 0, may be a discrete GPU's in NVML.
            return {str(self.gpu.nvml_index), self.gpu.nvml_uuid.lower(), self.gpu.pci_address or ""}
        of_gpu = {str(self.gpu.index), self.gpu.uuid.lower(), self.gpu.pci_address or ""}
        return of_gpu | {self.index, self.uuid.lower()}


@dataclass
class Offer:
    strategy: str = "none"
    """The MIG strategy in effect."""
    devices: list[GpuDevice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    conflict: str | None = None
    """Why the MIG strategy does not fit this node."""


def plan_offer(gpus: Sequence[Gpu], options: NvidiaOptions, *, for_claims: bool = False) -> Offer:
    strategy = options.flags.claims_mig_strategy if for_claims else options.flags.mig_strategy
    offer, usable = Offer(strategy), []
    offer.notes += [f"GPU {gpu.index} is left out: it only drives a display" for gpu in gpus if gpu.is_display_adapter]
    candidates = [device for gpu in gpus if not gpu.is_display_adapter for device in _devices_of(gpu, strategy)]
    for device in candidates:
        if options.excludes(device.names):
            usable.append(device)  # It gets the note for that, and no other.
        elif strategy != "none" and device.gpu.mig_enabled and not device.mig:
            offer.notes.append(
                f"GPU {device.index} is in MIG mode but has no MIG devices; create some with nvidia-smi mig"
            )
        elif strategy == "mixed" and device.mig and "c." in device.mig.profile:
            offer.notes.append(f"GPU {device.index} is left out: migStrategy mixed offers only whole GPU instances")
        else:
            usable.append(device)
    if strategy == "single":
        offer.conflict = _single_conflict([device for device in candidates if not options.excludes(device.names)])
    if options.exclude or options.sharing.in_use:
        _apply_sharing(offer, usable, options)
    else:
        offer.devices = usable
    return offer


def _devices_of(gpu: Gpu, strategy: str) -> Iterator[GpuDevice]:
    if strategy == "none" or not gpu.mig_devices:
        yield GpuDevice(gpu)
        return
    for mig in gpu.mig_devices:
        yield GpuDevice(gpu, mig, _WHOLE if strategy == "single" else f"nvidia.com/mig-{mig.profile.replace('+', '.')}")


def _single_conflict(devices: Sequence[GpuDevice]) -> str | None:
    empty = "in MIG mode with no MIG devices"
    kinds: dict[str, str] = {}
    for device in devices:
        if device.gpu.mig_enabled is not None:
            kind = device.mig.profile if device.mig else empty if device.gpu.mig_enabled else "whole"
            kinds.setdefault(kind, device.index)
    if len(kinds) < 2 and empty not in kinds:
        return None
    found = " and ".join(f"GPU {index} is {kind}" for kind, index in kinds.items())
    return f"migStrategy single needs devices that are all alike, but {found}; make them alike, or use mixed"


def _apply_sharing(offer: Offer, devices: Sequence[GpuDevice], options: NvidiaOptions) -> None:
    by_uuid = {device.uuid: device for device in devices}
    plain = [Device(id=device.uuid, resource=device.resource) for device in devices]
    for found in options.offer(plain, names=lambda device: by_uuid[device.id].names):
        if isinstance(found, Note):
            offer.notes.append(found.text)
        else:
            offer.devices.append(replace(by_uuid[found.id], resource=found.resource, replicas=found.replica_count))


def attributes(device: GpuDevice) -> dict[str, str | int]:
    """Returns what DRA selectors can ask about, by the names of NVIDIA's DRA driver where it has one."""
    gpu = device.gpu
    values = {
        "type": "mig" if device.mig else "gpu",
        "uuid": device.uuid,
        "parentUUID": gpu.uuid if device.mig else None,
        "profile": device.mig.profile if device.mig else None,
        "productName": gpu.product and cut_to_fit(gpu.product),
        "brand": gpu.brand,
        "architecture": gpu.architecture,
        "cudaComputeCapability": _version(str(gpu.compute_capability)),
        "driverVersion": _version(gpu.driver_version or ""),
        "cudaDriverVersion": _version(str(gpu.cuda_driver_version)),
        "addressingMode": gpu.addressing_mode,
        "pciDeviceID": f"{gpu.pci_id & 0xFFFF:04x}:{gpu.pci_id >> 16:04x}" if gpu.pci_id else None,
        "numaNode": gpu.numa_node,
        "resource.kubernetes.io/pciBusID": gpu.pci_address,
        "resource.kubernetes.io/pcieRoot": gpu.pcie_root,
        "resource.kubernetes.io/numaNode": gpu.numa_node,
    }
    return {name: value for name, value in values.items() if value is not None}


def _version(text: str) -> Version | None:
    """Makes a semantic version, with three parts and no leading zeros, of one such as `550.163.01` or `535.98`."""
    numbers = [int(part) for part in re.findall(r"\d+", text)]
    return Version(".".join(map(str, [*numbers, 0, 0][:3]))) if numbers else None
