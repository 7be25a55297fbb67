"""The `nvidia` driver."""

import logging
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

from kubeplug import (
    Api,
    Choice,
    Device,
    DeviceClass,
    Driver,
    Edits,
    Grant,
    Health,
    KubeplugError,
    Label,
    Note,
    Prepared,
    Update,
    Updater,
    in_daemon_thread,
    linux,
)
from kubeplug.drivers.nvidia import edits, intervals, preference
from kubeplug.drivers.nvidia.capacity import capacity, is_shareable
from kubeplug.drivers.nvidia.cdi.toolkit import ContainerToolkit
from kubeplug.drivers.nvidia.devices import GpuDevice, Offer, attributes, plan_offer
from kubeplug.drivers.nvidia.environment import with_environment
from kubeplug.drivers.nvidia.health.policy import HealthPolicy
from kubeplug.drivers.nvidia.installation import presence
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.labels.labeller import Labeller
from kubeplug.drivers.nvidia.mps.replicas import MpsReplicas
from kubeplug.drivers.nvidia.options import ConsumableShares, NvidiaOptions
from kubeplug.drivers.nvidia.parameters import NvidiaParameters
from kubeplug.drivers.nvidia.readiness import Readiness

if TYPE_CHECKING:
    from kubeplug.drivers.nvidia.health.monitor import GpuStatus

log = logging.getLogger(__name__)


class Nvidia(Driver[NvidiaOptions, NvidiaParameters]):
    name = "gpu.nvidia.com"
    apis = (Api.DEVICE_PLUGIN, Api.DRA)  # Only a claim has anything to release.
    keeps_resource_classes = True  # Only a node can tell its MIG profiles.
    reboot_releases = True

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.options = with_environment(self.options, os.environ)
        if self.options.resources:
            log.warning("resources: ignored, as by NVIDIA's plugin; use sharing.timeSlicing.resources[].rename")
        self._policy = HealthPolicy.read(self.options.health, os.environ)
        self._host = HostFiles(self.host_root, self.options.flags)
        self._toolkit = ContainerToolkit(self._host, self.options, os.environ)
        self._labeller = Labeller(self._host, self.options, os.environ)
        self._mps = MpsReplicas(self._host, self.options)
        self._known: dict[str, GpuDevice] = {}
        self._listed: set[str] = set()
        self._updater = Updater()
        self._offer = Offer()
        self._statuses: Sequence[GpuStatus] | None = None
        """Those from which the listed devices were made. None if they depend on more that has changed."""

    async def __aenter__(self) -> Self:
        await self._start_unless_idle()
        return self

    async def _start_unless_idle(self) -> None:
        """Once started it stays so, since a GPU that leaves the bus is a fault."""
        why_idle = await in_daemon_thread(lambda: presence.why_idle(self._host), "kubeplug-nvidia-presence")
        if not why_idle:
            self._start()
        self._why_idle = why_idle

    def _start(self) -> None:
        # It loads NVIDIA's binding, which checking a config and an idle node do not need.
        from kubeplug.drivers.nvidia.tegra import PlatformMonitor

        self._monitor = PlatformMonitor(self._host, self.options, self._policy, self.state_directory)
        self._is_listing = self.state_directory is None  # As in `kubeplug devices`, which must write nothing.
        self._checker = (
            ContainerToolkit(self._host, self.options, os.environ, writes=False) if self._is_listing else self._toolkit
        )
        self._readiness = Readiness(self._host, self._checker, self._on_other_news, for_claims=self._serves_claims)
        self._monitor.start()
        self._mps.start(self._on_other_news, self.state_directory)

    async def __aexit__(self, *exc_info: object) -> None:
        if not self._why_idle:
            self._monitor.stop()
            await self._mps.stop()
            await self._readiness.stop()

    @property
    def _serves_claims(self) -> bool:
        return self.served_through is Api.DRA

    def changes(self) -> AsyncIterator[Update | None]:
        return self._updater.changes(self._rescan, self._news())

    async def _news(self) -> AsyncIterator[list[object] | None]:
        if self._why_idle:
            async with aclosing(linux.changes(self.host_root, subsystems=["pci"], paths=presence.NODES)) as hints:
                while self._why_idle:
                    await anext(hints)
                    await self._start_unless_idle()
                    yield None
        while await self._monitor.changed.wait():
            self._monitor.changed.clear()
            yield [self._monitor]

    def _on_other_news(self) -> None:
        """Prompts a discovery, since what MPS or the toolkit reports can concern any device."""
        self._statuses = None
        self._monitor.changed.set()

    async def _rescan(self, _: object) -> dict[str, list[Device]] | None:
        """Lists the GPUs whose health alone has changed."""
        statuses = await self._monitor.statuses()
        before, self._statuses = self._statuses, statuses
        if not statuses or before is None or [each.hardware for each in before] != [each.hardware for each in statuses]:
            return None
        changed = {
            new.history.gpu.uuid: new for old, new in zip(before, statuses, strict=True) if new.history and new != old
        }
        return {
            uuid: [self._judged(device, status) for device in self._offer.devices if device.gpu.uuid == uuid]
            for uuid, status in changed.items()
        }

    async def discover(self) -> AsyncIterator[Device | Label | Note]:
        """Lists what the monitor knows. It calls no NVML, so a GPU that hangs cannot hold back another's Xid."""
        async for finding in self._updater.discover_on_loop(self._findings()):
            yield finding

    async def _findings(self) -> AsyncIterator[tuple[str, Device | Label | Note]]:
        """Yields each with its GPU's UUID, or with ""."""
        if self._why_idle:
            yield "", Note(self._why_idle)
            return
        statuses = self._statuses = await self._monitor.statuses()
        if self._monitor.nvml_error and not statuses:
            if self.options.flags.fail_on_init_error:
                raise KubeplugError(self._why_waiting())
            yield "", Note(self._why_waiting())
        gpus = [status.history.gpu for status in statuses if status.history]
        offer = self._offer = plan_offer(gpus, self.options, for_claims=self._serves_claims)
        # A pod may be admitted between this discovery and its publication, so earlier devices stay known.
        self._known = self._known | {device.uuid: device for device in offer.devices}
        if statuses:
            await self._mps.offer(offer.devices)
        by_uuid = {status.history.gpu.uuid: status for status in statuses if status.history}
        sound = [device for device in offer.devices if by_uuid[device.gpu.uuid].reading.gpu]
        await self._readiness.follow(sound, are_all_sound=all(status.reading.gpu for status in statuses))
        for device in offer.devices:
            yield device.gpu.uuid, self._judged(device, by_uuid[device.gpu.uuid])
        offered = {device.uuid for device in offer.devices}
        # A discovery that fails leaves the devices that it does not mention as they were.
        self._listed = self._listed | offered if offer.conflict else offered
        for uuid in sorted(self._listed - offered):
            yield "", _listed_device(self._known[uuid], self._host, self._shares, Health.UNHEALTHY, offer.conflict)
        for label in self._labeller.labels(self._monitor.last_known(), for_claims=self._serves_claims):
            yield "", label
        for note in (*self._notes(statuses), *offer.notes) if statuses else ():
            yield "", Note(note)
        if offer.conflict:
            raise KubeplugError(offer.conflict)

    @property
    def _shares(self) -> ConsumableShares:
        return self.options.consumable_shares if self._serves_claims else "disabled"

    def _judged(self, device: GpuDevice, status: "GpuStatus") -> Device:
        health, message = status.health(device.mig.gpu_instance if device.mig else None)
        if not message and (message := self._mps.problem(device) or ""):
            health = Health.UNHEALTHY
        if self._offer.conflict:
            health, message = Health.UNHEALTHY, message or self._offer.conflict
        listed = _listed_device(device, self._host, self._shares, *self._readiness.health(device.uuid, health, message))
        return replace(listed, edits=self._preview(device)) if self._is_listing else listed

    def _preview(self, device: GpuDevice) -> Edits:
        """Returns what a container with only this device would get, which is nothing if the grant would fail."""
        reply = edits.for_claim if self._serves_claims else edits.for_container
        with suppress(KubeplugError):
            return reply([device], self._host, self._checker) | self._mps.edits([device])
        return Edits()

    def _notes(self, statuses: Sequence["GpuStatus"]) -> Iterator[str]:
        for status in statuses:
            if not status.history:
                yield f"GPU {status.index} is left out, since its UUID is unknown: {status.probe_problem}"
            elif status.reading.lacks_events:
                yield f"GPU {status.index} does not report Xids, so only probes check its health"
        yield from self._monitor.notes
        yield from self._readiness.verdict.notes

    def _why_waiting(self) -> str:
        if presence.has_tegra_files(self._host):
            advice = "if this release of it does not support Tegra, set flags.deviceDiscoveryStrategy to tegra"
        else:
            advice = "waiting for the NVIDIA driver. If it is not installed under /, set flags.nvidiaDriverRoot"
        return f"NVML cannot start ({self._monitor.nvml_error}); {advice}"

    def classes(self) -> Iterator[DeviceClass]:
        """NVIDIA's two. The first goes by resource and not by `type`, so that a replica is never booked as a GPU."""
        yield DeviceClass("gpu.nvidia.com", resource="nvidia.com/gpu", extended_resource="nvidia.com/gpu")
        yield DeviceClass("mig.nvidia.com", attributes={"type": "mig"})

    def prepare(self, grant: Grant[NvidiaParameters]) -> Edits | Prepared:
        if gone := [granted.id for granted in grant.devices if granted.id not in self._known]:
            raise KubeplugError(f"{gone[0]} is no longer offered since the config was reloaded; see kubeplug's log")
        devices = [self._known[granted.id] for granted in grant.devices]
        self.options.require_allowed(grant)
        reply = edits.for_claim if grant.claim else edits.for_container
        with self._readiness.granting():
            granted = reply(devices, self._host, self._toolkit) | self._mps.edits(devices)
        state = intervals.set_interval(grant, self._host)
        return Prepared(granted, state=state) if state else granted

    def release(self, grant: Grant[NvidiaParameters]) -> None:
        intervals.restore_intervals(grant, self._host)

    async def prefer(self, choice: Choice) -> list[str]:
        devices = [self._known[available.id] for available in choice.available.values()]
        if any(device.mig or device.replicas > 1 for device in devices):
            is_packed = self.options.flags.plugin.shared_devices_allocation_policy == "packed"
            return preference.packed(choice) if is_packed else []  # Spreading is the default.
        scores = preference.link_scores([device.gpu for device in devices], await self._monitor.pcie_levels())
        required = [place for place, device in enumerate(devices) if device.uuid in choice.required]
        return [devices[place].uuid for place in preference.best_connected(scores, required, choice.size)]


@lru_cache(maxsize=1024)
def _listed_device(
    device: GpuDevice, host: HostFiles, shares: ConsumableShares, health: Health, message: str
) -> Device:
    """Builds what `discover` yields. It is cached, since an Xid must reach the kubelet at once."""
    return Device(
        id=device.uuid,
        resource=device.resource,
        replicas=device.replicas,
        edits=edits.listed_edits(device, host),
        health=health,
        message=message,
        numa_nodes=() if device.gpu.numa_node is None else [device.gpu.numa_node],
        attributes=attributes(device),
        capacity=capacity(device, shares),
        shareable=is_shareable(device, shares),
        hardware=device.hardware,
    )
