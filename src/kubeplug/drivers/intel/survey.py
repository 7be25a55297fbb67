"""One look at the node's Intel GPUs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from kubeplug import Device, DeviceNode, Edits, Label, Mount, Note, linux, name_some
from kubeplug.drivers.drm import CardWatch, sensors
from kubeplug.drivers.intel import health
from kubeplug.drivers.intel.cards import VENDOR, Card, describe, device_nodes, left_out, offer
from kubeplug.drivers.intel.labels import gpu_labels
from kubeplug.drivers.intel.memory import MemorySizes
from kubeplug.drivers.intel.models import MODELS, UNKNOWN
from kubeplug.drivers.intel.options import GPU_DOMAIN, KERNEL_DRIVERS, GpuOptions

BY_PATH = "/dev/dri/by-path"

_CARD = re.compile(r"card[0-9]+")
_NODE = re.compile(r"(card|renderD)[0-9]+")
_INTEGRATED = "0000:00:02."


@dataclass(frozen=True)
class Examined:
    """What was found of one PCI function."""

    pci_class: str
    device_id: str
    found: list[Card | Note] = field(default_factory=list)


class Survey:
    def __init__(
        self, sysfs: linux.Sysfs, options: GpuOptions, watch: CardWatch, memory: MemorySizes, *, for_claims: bool
    ) -> None:
        self.examined: dict[str, Examined] = {}
        """By address."""
        self._sysfs, self._options, self._watch, self._memory = sysfs, options, watch, memory
        self._for_claims = for_claims

    def examine(self, functions: Iterable[linux.PciFunction]) -> None:
        for function in functions:
            with self._sysfs.unreadable:
                if function.pci_class.startswith("03") or function.names("drm"):
                    examined = self.examined[function.address] = Examined(function.pci_class, function.device)
                    examined.found.extend(self._examine(function))

    def findings(self) -> Iterator[Device | Label | Note]:
        """Reads nothing more of any card."""
        found = [each for examined in self.examined.values() for each in examined.found]
        cards = [each for each in found if isinstance(each, Card)]
        kinds = [(examined.pci_class, examined.device_id) for examined in self.examined.values()]
        yield from (each for each in found if isinstance(each, Note))
        yield from offer(cards, self._options, for_claims=self._for_claims)
        if cards and self._options.health_management:
            yield Note("healthManagement: checks of memory, bus and SoC need Intel's Level Zero sidecar, so are off")
        if cards and self._options.enable_monitoring:
            yield from self._monitors([card for card in cards if not self._options.excludes(card.names)])
        with self._sysfs.unreadable:
            has_module = any(card.minor for card in cards) or any(
                self._sysfs.entry(f"/sys/module/{name}") for name in KERNEL_DRIVERS
            )
            yield from gpu_labels(kinds, has_module=has_module)

    def _examine(self, function: linux.PciFunction) -> Iterator[Card | Note]:
        # Not `class_devices`, which also has the card of a boot framebuffer.
        names = list(filter(_NODE.fullmatch, function.names("drm")))
        minor = next(filter(_CARD.fullmatch, names), "")
        resource = f"{GPU_DOMAIN}/{function.driver if minor and function.driver else KERNEL_DRIVERS[0]}"
        nodes = [node for name in names if self._sysfs.file(node := f"/dev/dri/{name}")]
        if reason := self._why_left_out(function, minor, nodes):
            # Which resource it had cannot be told from a card that has lost its driver.
            resources = [resource] if minor else self._options.usual_resources
            yield from (left_out(function, reason, minor=minor, resource=each) for each in resources)
        elif not minor:
            yield self._passed_through(function)
        else:
            yield from self._card(function, minor, resource, nodes)
            if missing := [node for name in names if (node := f"/dev/dri/{name}") not in nodes]:
                yield Note(f"{minor} ({function}) is offered without {name_some(missing)}, which is missing")

    def _why_left_out(self, function: linux.PciFunction, minor: str, nodes: Sequence[str]) -> str | None:
        if not function.device:
            return "sysfs has no device ID for it"
        if self._options.allow_ids and function.device not in self._options.allow_ids:
            return f"allowIDs does not have 0x{function.device}"
        if function.device in self._options.deny_ids:
            return f"denyIDs has 0x{function.device}"
        if not minor:
            return self._why_no_card(function)
        if not self._for_claims and (count := function.read("sriov_numvfs")) not in ("", "0"):
            return f"its {count} virtual functions are offered in its place"
        return None if nodes else "none of its nodes is in /dev/dri"

    def _why_no_card(self, function: linux.PciFunction) -> str | None:
        if not function.driver:
            return "no kernel driver has it; load i915 or xe, and see dmesg, which may ask for force_probe or firmware"
        if not function.is_vfio:
            return health.firmware_problem(function) or f"{function.driver} has given it no DRM card"
        if not self._for_claims:
            return f"{function.driver} has it; offer it under DRA, or with the host driver's `pci`"
        if not function.vfio_nodes:
            return f"{function.driver} has it, but its nodes are not in /dev/vfio"
        gpus = [member for member in self._group(function) if member.matches(vendor=VENDOR, pci_class="03")]
        if gpus and gpus[0].address != function.address:
            return f"it is in the IOMMU group of {gpus[0].address}, so goes to whoever gets that"
        return None

    def _group(self, function: linux.PciFunction) -> list[linux.PciFunction]:
        """Returns all that can be opened through the node of its IOMMU group."""
        members = [] if function.iommu_group is None else self._sysfs.iommu_group(function.iommu_group)
        return [member for member in members if member.is_vfio] or [function]

    def _card(self, function: linux.PciFunction, minor: str, resource: str, nodes: list[str]) -> Iterator[Card | Note]:
        options, mei = self._options, self._mei_nodes(function)
        problem = health.firmware_problem(function) or self._watch.problem(function)
        # For admin access, which skips `prepare`. That takes them away from any other claim.
        granted = device_nodes([*nodes, *mei] if self._for_claims else nodes, options)
        edits = Edits(nodes=granted, mounts=self._mounts(function, nodes))
        device = _as_gpu(function, describe(function, resource, edits, problem))
        if self._for_claims:
            try:
                device = _with_capacity(device, self._memory.of(function, minor, nodes[-1]))
            except OSError as error:
                device = _with_capacity(device, 0)
                if not function.address.startswith(_INTEGRATED):
                    advice = "; in a pod, kubeplug must be privileged" if isinstance(error, PermissionError) else ""
                    reason = f"{nodes[-1]} cannot be asked ({error.strerror}){advice}"
                    yield Note(f"{minor} ({function}) is published with no memory, as {reason}")
        elif parent := function.physical_function:  # A pod may hold all of that from before it had VFs.
            device = replace(device, hardware=[function.hardware, f"{parent.hardware}/{function.address}"])
        if options.health_management and not sensors(function):
            yield Note(f"healthManagement: {minor} ({function}) has no temperature sensor, so no limit applies to it")
        yield Card(device, minor, [*_model_names(function), *(node.rpartition("/")[2] for node in nodes)], mei)

    def _passed_through(self, function: linux.PciFunction) -> Card:
        own = [node for name in function.names("vfio-dev") if self._sysfs.file(node := f"/dev/vfio/devices/{name}")]
        edits = Edits(nodes=device_nodes(dict.fromkeys([*function.vfio_nodes, *own]), self._options))
        problem = None  # Its guest resets it at will.
        device = _as_gpu(function, describe(function, f"{GPU_DOMAIN}/vfio", edits, problem))
        device = replace(device, hardware=[member.hardware for member in self._group(function)])
        return Card(_with_capacity(device, 0), "", _model_names(function))

    def _mei_nodes(self, function: linux.PciFunction) -> list[str]:
        if not (self._for_claims or self._options.enable_monitoring):
            return []
        names = [name for part in function.names() if ".mei-" in part for name in function.names(f"{part}/mei")]
        return [node for name in names if self._sysfs.file(node := f"/dev/{name}")]

    @cached_property
    def _by_path(self) -> list[str] | None:
        return directory.names() if (directory := self._sysfs.entry(BY_PATH)) else None

    def _mounts(self, function: linux.PciFunction, nodes: Sequence[str]) -> list[Mount]:
        if self._options.bypath == "none" or self._by_path is None:
            return []
        paths = [BY_PATH]
        if self._options.bypath == "single":
            links = [f"{BY_PATH}/{name}" for name in self._by_path if name.startswith(f"pci-{function.address}")]
            # udev lags, and a link that dangles would keep the container from starting.
            paths = [link for link in links if (file := self._sysfs.file(link)) and file.path in (link, *nodes)]
        return [Mount(self._options.prefix + path, read_only=True) for path in paths]

    def _monitors(self, cards: Sequence[Card]) -> Iterator[Device | Note]:
        if self._for_claims:
            yield Note("enableMonitoring: under DRA, a monitor claims all GPUs with adminAccess, which has their MEI")
            return
        nodes: defaultdict[str, list[DeviceNode]] = defaultdict(list)
        for card in cards:
            device = card.device
            is_split = self._options.monitoring_mode == "split"
            resource = f"{device.resource}_monitoring" if is_split else f"{GPU_DOMAIN}/monitoring"
            nodes[resource] += [*device.edits.nodes, *device_nodes(card.management_nodes, self._options)]
        for resource, own in nodes.items():
            yield Device(id="all", resource=resource, edits=Edits(nodes=own), hardware=[resource], watches=True)


def _model_names(function: linux.PciFunction) -> list[str]:
    return MODELS[function.device].aliases if function.device in MODELS else []


def _as_gpu(function: linux.PciFunction, device: Device) -> Device:
    model = MODELS.get(function.device, UNKNOWN)
    attributes: dict[str, str | int | bool] = {
        "model": model.name,
        "family": model.family,
        "type": "vf" if function.link("physfn") else "gpu",
        "sriov": function.read("sriov_totalvfs") not in ("", "0"),
        "vfio": function.is_vfio,
    }
    if function.pcie_root:
        attributes["pciRoot"] = function.pcie_root.partition(":")[2]
    return replace(device, attributes={**attributes, **device.attributes})


def _with_capacity(device: Device, memory: int) -> Device:
    return replace(device, capacity={"memory": f"{memory // 2**20}Mi", "millicores": 1000})
