"""Finds AMD's cards and their partitions in sysfs, and says why any is left out."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kubeplug import Note, linux, name_some
from kubeplug.drivers.amd import kfd, models
from kubeplug.drivers.amd.kfd import KfdNode, Topology
from kubeplug.drivers.amd.models import ProductNames

VENDOR = "1002"

_GPU_CLASSES = "03", "12"  # Displays and accelerators, and not a card's audio or its bridges.
_MINOR = re.compile(r"(card|renderD)([0-9]+)")
_FIRMWARE = {name: name.lower() for name in ("VCE", "UVD", "MC", "ME", "PFP", "CE", "RLC", "MEC", "SMC")} | {
    "SDMA0": "sdma"
}


@dataclass(frozen=True, slots=True)
class Gpu:
    """A whole card, or one of its partitions."""

    id: str
    """The card's address for itself and its first partition, and else the name of a platform device."""
    card_minor: int
    render_minor: int
    kfd: KfdNode | None
    hardware: tuple[str, ...]

    @property
    def nodes(self) -> tuple[str, str]:
        return f"/dev/dri/card{self.card_minor}", f"/dev/dri/renderD{self.render_minor}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Card:
    address: str
    device_id: str
    product_name: str
    """As AMD's labels spell it."""
    family: str
    gfx_target: str
    numa_node: int | None
    standard_attributes: Mapping[str, str | int]
    mode: str
    """Such as `cpx_nps4`, or "" for a card that has none."""
    is_partitioned: bool
    can_partition_compute: bool
    can_partition_memory: bool
    driver_version: str
    driver_src_version: str
    firmware: Mapping[str, int]
    gpus: Sequence[Gpu]


class _NotOffered(Exception):
    """Says why a card is left out."""


class CardFinder:
    """Belongs to one scan."""

    def __init__(self, sysfs: linux.Sysfs, topology: Topology, names: ProductNames, *, firmware: bool) -> None:
        self._sysfs, self._topology, self._names, self._wants_firmware = sysfs, topology, names, firmware
        self._minors: defaultdict[str, dict[str, int]] = defaultdict(dict)
        """By the name of a PCI function or a platform device, its `card` and its `renderD`."""
        for entry in sysfs.class_devices("drm"):
            if minor := _MINOR.fullmatch(entry.name):
                self._minors[os.path.basename(os.path.dirname(os.path.dirname(entry.path)))][minor[1]] = int(minor[2])

    def find(self, functions: Sequence[linux.PciFunction]) -> Iterator[Card | Note]:
        for function in functions:
            unreadable = linux.Unreadable()
            try:
                with unreadable:
                    yield (card := self._card(function))
                    yield from self._missing_partitions(card)
            except _NotOffered as reason:
                yield Note(f"{function.address} is left out: {reason}")
            for problem in unreadable.take():
                yield Note(f"{function.address} is left out: {problem}", incomplete=True)
        if errors := self._topology.unreadable.errors:
            is_hidden = any(isinstance(error, PermissionError) for error in errors)
            advice = "; the kernel shows KFD's nodes only to a privileged container" if is_hidden else ""
            problems = name_some(self._topology.unreadable.take(), most=1)
            yield Note(f"{problems}{advice}", incomplete=True)

    def _card(self, function: linux.PciFunction) -> Card:
        self._require_usable(function)
        is_partitioned = function.read("current_compute_partition").lower() not in ("", "spx")
        whole = self._gpu(function.address, (function.hardware,))
        target = whole.kfd.gfx_target_version if whole.kfd else 0
        return Card(
            address=function.address,
            device_id=function.device,
            product_name=self._names.of(function).replace(" ", "_").replace("(", "").replace(")", ""),
            family=models.family(function, target),
            gfx_target=models.gfx_target(target),
            numa_node=function.numa_node,
            standard_attributes=function.standard_attributes,
            mode=mode_of(function),
            is_partitioned=is_partitioned,
            can_partition_compute=bool(function.read("available_compute_partition")),
            can_partition_memory=bool(function.read("available_memory_partition")),
            driver_version=function.read("driver/module/version"),
            driver_src_version=function.read("driver/module/srcversion"),
            firmware=_firmware(function) if self._wants_firmware else {},
            gpus=list(self._partitions(function, whole.kfd)) if is_partitioned else [whole],
        )

    def _missing_partitions(self, card: Card) -> Iterator[Note]:
        if card.is_partitioned and (first := card.gpus[0].kfd):
            listed = {minor for minor, node in self._topology.gpus.items() if node.slot == first.slot}
            for minor in sorted(listed - {minors.get("renderD") for minors in self._minors.values()}):
                yield Note(f"a partition of {card.address} is left out: amdgpu has made no renderD{minor} for it yet")

    def _require_usable(self, function: linux.PciFunction) -> None:
        if not function.driver:
            raise _NotOffered("no kernel driver has it; load amdgpu, or see dmesg for why that failed")
        if function.driver != "amdgpu":
            raise _NotOffered(f"its kernel driver is {function.driver}, not amdgpu")
        if not self._sysfs.entry("/sys/class/kfd") or not self._sysfs.file(kfd.CONTROL_NODE):
            raise _NotOffered(f"there is no {kfd.CONTROL_NODE}, which every container gets; it needs CONFIG_HSA_AMD")
        has_numa = bool(function.read("numa_node") or self._sysfs.entry("/sys/devices/system/node"))
        if has_numa and function.numa_node is None and function.read("numa_node") != "-1":
            raise _NotOffered("its numa_node in sysfs has no number")

    def _gpu(self, id: str, hardware: tuple[str, ...]) -> Gpu:
        minors = self._minors[id]
        if missing := [kind for kind in ("card", "renderD") if kind not in minors]:
            raise _NotOffered(f"amdgpu has made no {missing[0]} node for {id} yet")
        gpu = Gpu(id, minors["card"], minors["renderD"], self._topology.gpus.get(minors["renderD"]), hardware)
        if missing := [node for node in gpu.nodes if not self._sysfs.file(node)]:
            raise _NotOffered(f"{missing[0]} is missing")
        return gpu

    def _partitions(self, function: linux.PciFunction, first: KfdNode | None) -> Iterator[Gpu]:
        """Each is the compute dies that it covers, so that those of two modes overlap where they really do.

        The kernel makes a platform device for every partition that a card could have, and KFD lists those in use.
        """
        if not first:
            if errors := self._topology.unreadable.errors:
                raise OSError(errors[0].errno, "it is partitioned, and KFD's list of partitions cannot be read")
            raise _NotOffered("it is partitioned, but KFD does not list its first partition yet")
        ids = {minors.get("renderD"): id for id, minors in self._minors.items() if id.startswith("amdgpu_xcp")}
        ids[first.render_minor] = function.address
        for node in sorted(self._topology.gpus.values(), key=lambda node: node.render_minor):
            if node.slot == first.slot and (id := ids.get(node.render_minor)):
                start = (node.function ^ first.function) * node.xcc_count
                yield self._gpu(id, tuple(f"{function.hardware}/xcc{start + n}" for n in range(node.xcc_count)))


def gpu_functions(sysfs: linux.Sysfs) -> list[linux.PciFunction]:
    found = []
    for function in sysfs.pci_functions():
        with sysfs.unreadable:
            if function.driver == "amdgpu" or (
                function.vendor == VENDOR and function.pci_class.startswith(_GPU_CLASSES)
            ):
                found.append(function)
    return found


def mode_of(function: linux.PciFunction) -> str:
    compute, memory = (function.read(f"current_{kind}_partition").lower() for kind in ("compute", "memory"))
    return f"{compute}_{memory}" if compute and memory else ""


def _firmware(function: linux.PciFunction) -> dict[str, int]:
    versions = {name: function.read(f"fw_version/{stem}_fw_version") for name, stem in _FIRMWARE.items()}
    return {name: int(text, 16) for name, text in versions.items() if re.fullmatch("0x[0-9a-f]{1,8}", text)}
