"""The `intel` driver."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from kubeplug import Api, Choice, Device, DeviceClass, Driver, Edits, Grant, Label, Note, Update, Updater, linux
from kubeplug.drivers.drm import CardWatch, cards_with_news
from kubeplug.drivers.intel import former_specs, health, preference
from kubeplug.drivers.intel.cards import VENDOR, without_vendor
from kubeplug.drivers.intel.memory import MemorySizes
from kubeplug.drivers.intel.options import GPU_DOMAIN, KERNEL_DRIVERS, GpuOptions
from kubeplug.drivers.intel.survey import BY_PATH, Examined, Survey


class Intel(Driver[GpuOptions]):
    name = GPU_DOMAIN
    keeps_resource_classes = True  # For those that `rename` makes.

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._memory = MemorySizes(self.options.root(self.host_root))
        self._updater = Updater()
        self._examined: Mapping[str, Examined] = {}

    @property
    def resources(self) -> list[str]:
        return self.options.resources  # Monitors have no class.

    @cached_property
    def _watch(self) -> CardWatch:
        limits = partial(health.temperature_limits, self.options)
        return CardWatch(self.options.root(self.host_root), self.state_directory, limits)

    def changes(self) -> AsyncIterator[Update | None]:
        paths = ["/dev/dri/*", f"{BY_PATH}/*", "/dev/mei*", "/dev/vfio/*"]
        return self._updater.changes(self._rescan, self._watch.changes(subsystems=["pci", "mei", "vfio"], paths=paths))

    def discover(self) -> list[Device | Label | Note]:
        return list(self._updater.discover(self._scan()))

    def _scan(self) -> Iterator[tuple[str, list[Device | Label | Note]]]:
        half_built: list[Device | Label | Note] = []

        def find(sysfs: linux.Sysfs) -> Iterator[Device | Label | Note]:
            half_built[:] = without_vendor(sysfs, KERNEL_DRIVERS)
            return self._survey(sysfs, {}, sysfs.pci_functions(vendor=VENDOR))

        findings = linux.scan(self.options.root(self.host_root), find)
        devices = [found for found in findings if isinstance(found, Device)]
        # A temperature sends no uevent, and a new card does.
        self.rescan_interval = None if not devices else 5.0 if self.options.health_management else 10.0
        may_write = self.options.restore_cdi_specs and self.state_directory  # Not where nothing is served.
        of_specs = self._restore_specs(devices) if may_write else []
        yield "half built", half_built
        yield "cards", findings
        yield "specs", [*of_specs]
        if not (half_built or findings or of_specs):
            yield "none", [Note("this node has no Intel GPU")]

    def _rescan(self, changes: set[linux.Change]) -> dict[str, list[Device | Label | Note]] | None:
        """Examines only the cards that the kernel has spoken of."""

        def find(sysfs: linux.Sysfs) -> Iterator[Device | Label | Note]:
            return self._survey(sysfs, self._examined, filter(None, map(sysfs.pci_function, addresses or ())))

        if (addresses := cards_with_news(changes, self._examined)) is None:
            return None
        return {"cards": linux.scan(self.options.root(self.host_root), find)}

    def _survey(
        self, sysfs: linux.Sysfs, known: Mapping[str, Examined], functions: Iterable[linux.PciFunction]
    ) -> Iterator[Device | Label | Note]:
        survey = Survey(sysfs, self.options, self._watch, self._memory, for_claims=self.served_through is Api.DRA)
        survey.examined.update(known)
        survey.examine(functions)
        self._examined = survey.examined
        return survey.findings()

    def _restore_specs(self, devices: list[Device]) -> list[Note]:
        """Also under DRA, since such a pod may outlast the move to it."""
        nodes = {node.host_path for device in devices for node in device.edits.nodes}
        try:
            former_specs.restore_specs(nodes, self.host_root)
        except OSError as error:
            return [
                Note(
                    f"cannot write to the host's {former_specs.DIRECTORY} ({error.strerror}), so after a reboot "
                    "the pods that Intel's plugin admitted cannot start; mount it, or set `restoreCdiSpecs: false`"
                )
            ]
        return []

    def classes(self) -> Iterator[DeviceClass]:
        """Intel's two, which never overlap here since no card is rebound, and those for the plugin's resources."""
        yield DeviceClass(GPU_DOMAIN, attributes={"vfio": False}, extended_resource="intel.com/gpu")
        yield DeviceClass("gpu-vfio.intel.com", attributes={"vfio": True})
        for name in KERNEL_DRIVERS:
            yield DeviceClass(
                f"{name}.{GPU_DOMAIN}", resource=f"{GPU_DOMAIN}/{name}", extended_resource=f"{GPU_DOMAIN}/{name}"
            )

    async def prepare(self, grant: Grant) -> Edits:
        self.options.require_allowed(grant)
        edits = grant.edits
        if grant.claim:  # MEI can flash the card, so it is for admin access alone.
            mei = f"{self.options.prefix}/dev/mei"
            edits = replace(edits, nodes=[node for node in edits.nodes if not node.host_path.startswith(mei)])
        return self.options.adapt(edits)

    async def prefer(self, choice: Choice) -> list[str]:
        policy = {"balanced": preference.balanced, "packed": preference.packed}.get(self.options.allocation_policy)
        return policy(choice) if policy else []  # Intel's `none` spreads over the cards, as the default does.
