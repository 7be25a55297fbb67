"""Decides which GPUs and MIG devices are offered, as which resources and with which attributes. No I/O."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from kubeplug import Version
from kubeplug.drivers.nvidia.hardware import Gpu, MigDevice
from kubeplug.drivers.nvidia.options import NvidiaOptions, TimeSlicing

_WHOLE = "nvidia.com/gpu"


@dataclass(frozen=True)
class Unit:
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
    def names(self) -> set[str]:
        """What a config file may call it. A GPU's names cover its MIG devices."""
        of_gpu = {str(self.gpu.index), self.gpu.uuid.lower(), self.gpu.pci_address or ""}
        return of_gpu | {self.index, self.uuid.lower()}


@dataclass
class Plan:
    units: list[Unit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    conflict: str | None = None
    """Why the MIG strategy does not fit this node."""


def plan_units(gpus: Sequence[Gpu], options: NvidiaOptions) -> Plan:
    plan, strategy, excluded = Plan(), options.flags.mig_strategy, set(options.exclude)
    candidates = [unit for gpu in gpus for unit in _units_of(gpu, strategy)]
    for name in options.exclude:
        if not any(name in unit.names for unit in candidates):
            plan.notes.append(f"exclude: {name} matches no device on offer")
    for unit in candidates:
        if unit.names & excluded:
            plan.notes.append(f"GPU {unit.index} ({unit.uuid}) is left out by `exclude`")
        elif strategy != "none" and unit.gpu.mig_enabled and not unit.mig:
            plan.notes.append(
                f"GPU {unit.index} is in MIG mode but has no MIG devices; create some with nvidia-smi mig"
            )
        elif strategy == "mixed" and unit.mig and "c." in unit.mig.profile:
            plan.notes.append(f"GPU {unit.index} is left out: migStrategy mixed offers only whole GPU instances")
        else:
            plan.units.append(unit)
    if strategy == "single":
        plan.conflict = _single_conflict([unit for unit in candidates if not unit.names & excluded])
    if options.sharing.time_slicing:
        _share(plan, options.sharing.time_slicing)
    return plan


def _units_of(gpu: Gpu, strategy: str) -> Iterator[Unit]:
    if strategy == "none" or not gpu.mig_devices:
        yield Unit(gpu)
        return
    for mig in gpu.mig_devices:
        yield Unit(gpu, mig, _WHOLE if strategy == "single" else f"nvidia.com/mig-{mig.profile.replace('+', '.')}")


def _single_conflict(units: Sequence[Unit]) -> str | None:
    empty = "in MIG mode with no MIG devices"
    kinds: dict[str, str] = {}
    for unit in units:
        if unit.gpu.mig_enabled is not None:
            kinds.setdefault(unit.mig.profile if unit.mig else empty if unit.gpu.mig_enabled else "whole", unit.index)
    if len(kinds) < 2 and empty not in kinds:
        return None
    found = " and ".join(f"GPU {index} is {kind}" for kind, index in kinds.items())
    return f"migStrategy single needs devices that are all alike, but {found}; make them alike, or use mixed"


def _share(plan: Plan, sharing: TimeSlicing) -> None:
    """Each entry takes from what the earlier ones have left. The rest stays as it is."""
    shared: dict[str, Unit] = {}
    for number, entry in enumerate(sharing.resources):
        place = f"sharing.timeSlicing.resources[{number}]"
        free = [unit for unit in plan.units if unit.resource == entry.name and unit.uuid not in shared]
        if not free:
            plan.notes.append(f"{place}: this node has no {entry.name} left to share")
        elif isinstance(entry.devices, int):
            if len(free) < entry.devices:
                plan.notes.append(f"{place}: asks for {entry.devices} devices, and gets the {len(free)} that are left")
            free = free[: entry.devices]
        elif isinstance(entry.devices, tuple):
            for name in entry.devices:
                if not any(name in unit.names for unit in free):
                    plan.notes.append(f"{place}: {name} matches no {entry.name} that is left to share")
            free = [unit for unit in free if not unit.names.isdisjoint(entry.devices)]
        for unit in free:
            shared[unit.uuid] = replace(unit, resource=sharing.resource_of(entry), replicas=entry.replicas)
    plan.units = [shared.get(unit.uuid, unit) for unit in plan.units]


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
