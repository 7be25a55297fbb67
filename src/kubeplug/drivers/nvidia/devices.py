"""Decides which GPUs and MIG devices are offered, as which resources and with which attributes. No I/O."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from kubeplug import Version
from kubeplug.drivers.nvidia.hardware import Gpu, MigDevice
from kubeplug.drivers.nvidia.options import NvidiaOptions, TimeSlicing

_WHOLE = "nvidia.com/gpu"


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
        return [f"{whole}/{self.mig.uuid}" for whole in wholes] if self.mig else wholes

    @property
    def names(self) -> set[str]:
        """What a config file may call it. A MIG device also goes by the names of its GPU."""
        of_gpu = {str(self.gpu.index), self.gpu.uuid.lower(), self.gpu.pci_address or ""}
        return of_gpu | {self.index, self.uuid.lower()}


@dataclass
class Offer:
    devices: list[GpuDevice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    conflict: str | None = None
    """Why the MIG strategy does not fit this node."""


def plan_offer(gpus: Sequence[Gpu], options: NvidiaOptions) -> Offer:
    offer, strategy, excluded = Offer(), options.flags.mig_strategy, set(options.exclude)
    candidates = [device for gpu in gpus for device in _devices_of(gpu, strategy)]
    for name in options.exclude:
        if not any(name in device.names for device in candidates):
            offer.notes.append(f"exclude: {name} matches no device on offer")
    for device in candidates:
        if device.names & excluded:
            offer.notes.append(f"GPU {device.index} ({device.uuid}) is left out by `exclude`")
        elif strategy != "none" and device.gpu.mig_enabled and not device.mig:
            offer.notes.append(
                f"GPU {device.index} is in MIG mode but has no MIG devices; create some with nvidia-smi mig"
            )
        elif strategy == "mixed" and device.mig and "c." in device.mig.profile:
            offer.notes.append(f"GPU {device.index} is left out: migStrategy mixed offers only whole GPU instances")
        else:
            offer.devices.append(device)
    if strategy == "single":
        offer.conflict = _single_conflict([device for device in candidates if not device.names & excluded])
    if options.sharing.time_slicing:
        _share(offer, options.sharing.time_slicing)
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


def _share(offer: Offer, sharing: TimeSlicing) -> None:
    """Applies time-slicing to `offer`. Each entry takes from the devices that the earlier ones have left."""
    shared: dict[str, GpuDevice] = {}
    for number, entry in enumerate(sharing.resources):
        place = f"sharing.timeSlicing.resources[{number}]"
        free = [device for device in offer.devices if device.resource == entry.name and device.uuid not in shared]
        if not free:
            offer.notes.append(f"{place}: this node has no {entry.name} left to share")
        elif isinstance(entry.devices, int):
            if len(free) < entry.devices:
                offer.notes.append(f"{place}: asks for {entry.devices} devices, and gets the {len(free)} that are left")
            free = free[: entry.devices]
        elif isinstance(entry.devices, tuple):
            for name in entry.devices:
                if not any(name in device.names for device in free):
                    offer.notes.append(f"{place}: {name} matches no {entry.name} that is left to share")
            free = [device for device in free if not device.names.isdisjoint(entry.devices)]
        for device in free:
            shared[device.uuid] = replace(device, resource=sharing.resource_of(entry), replicas=entry.replicas)
    offer.devices = [shared.get(device.uuid, device) for device in offer.devices]


def attributes(device: GpuDevice) -> dict[str, str | int]:
    """Returns what DRA selectors can ask about, by the names of NVIDIA's DRA driver where it has one."""
    gpu = device.gpu
    values = {
        "type": "mig" if device.mig else "gpu",
        "uuid": device.uuid,
        "parentUUID": gpu.uuid if device.mig else None,
        "profile": device.mig.profile if device.mig else None,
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


def capacity(device: GpuDevice) -> dict[str, str]:
    memory = (device.mig or device.gpu).memory
    return {"memory": f"{memory // 2**20}Mi"} if memory else {}


def _version(text: str) -> Version | None:
    """Makes a semantic version, with three parts and no leading zeros, of one such as `550.163.01` or `535.98`."""
    numbers = [int(part) for part in re.findall(r"\d+", text)]
    return Version(".".join(map(str, [*numbers, 0, 0][:3]))) if numbers else None
