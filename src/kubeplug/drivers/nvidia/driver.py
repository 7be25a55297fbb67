"""The `nvidia` driver."""

import logging
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import lru_cache
from threading import Timer
from typing import Any, Self

from kubeplug import Choice, Device, Driver, Edits, Grant, Health, KubeplugError, Note
from kubeplug.drivers.nvidia import edits, preference
from kubeplug.drivers.nvidia.cdi import Toolkit
from kubeplug.drivers.nvidia.devices import Unit, attributes, capacity, plan_units
from kubeplug.drivers.nvidia.environment import with_environment
from kubeplug.drivers.nvidia.files import Host
from kubeplug.drivers.nvidia.health import Policy
from kubeplug.drivers.nvidia.monitor import Monitor, Status
from kubeplug.drivers.nvidia.options import NvidiaOptions

log = logging.getLogger(__name__)

_SPEC_DELAY = 0.3  # Lets a burst of changes end, and `kubeplug devices` exit without writing a spec.


class Nvidia(Driver):
    name = "gpu.nvidia.com"
    Options = NvidiaOptions
    options: NvidiaOptions

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.options = with_environment(self.options, os.environ)
        if self.options.resources:
            log.warning("resources: ignored, as by NVIDIA's plugin; use sharing.timeSlicing.resources[].rename")
        self._policy = Policy.read(self.options.health, os.environ)
        self._host = Host(self.host_root, self.options.flags)
        self._toolkit = Toolkit(self._host, self.options.cdi_directories, os.environ)
        self._units: dict[str, Unit] = {}
        self._listed: set[str] = set()
        self._spec_writer: Timer | None = None

    async def __aenter__(self) -> Self:
        self._monitor = Monitor(self._host, self.options.health, self._policy, self.state_directory)
        self._monitor.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._monitor.stop()
        if self._spec_writer:
            self._spec_writer.cancel()

    async def changes(self) -> AsyncIterator[None]:
        while await self._monitor.changed.wait():
            self._monitor.changed.clear()
            yield

    async def discover(self) -> AsyncIterator[Device | Note]:
        """Calls no NVML, so an Xid is published at once whatever the other GPUs are doing."""
        statuses = await self._monitor.statuses()
        if self._monitor.nvml_error and not statuses:
            if self.options.flags.fail_on_init_error:
                raise KubeplugError(self._why_waiting())
            yield Note(self._why_waiting())
        plan = plan_units([status.history.gpu for status in statuses if status.history], self.options)
        # A pod may be admitted between this discovery and its publication, so earlier units stay known.
        self._units = self._units | {unit.uuid: unit for unit in plan.units}
        by_uuid = {status.history.gpu.uuid: status for status in statuses if status.history}
        for unit in plan.units:
            health, message = by_uuid[unit.gpu.uuid].health(unit.mig.gpu_instance if unit.mig else None)
            if plan.conflict:
                health, message = Health.UNHEALTHY, message or plan.conflict
            yield _device(unit, self._host, health, message)
        offered = {unit.uuid for unit in plan.units}
        # A discovery that fails leaves the devices that it does not mention as they were.
        self._listed = self._listed | offered if plan.conflict else offered
        for uuid in sorted(self._listed - offered):
            yield _device(self._units[uuid], self._host, Health.UNHEALTHY, plan.conflict)
        for note in (*self._notes(statuses), *plan.notes) if statuses else ():
            yield Note(note)
        if plan.conflict:
            raise KubeplugError(plan.conflict)
        if self.options.flags.plugin.uses_cdi:
            self._provide_spec([unit for unit in plan.units if by_uuid[unit.gpu.uuid].reading.gpu])

    def _provide_spec(self, units: Sequence[Unit]) -> None:
        if self._spec_writer:
            self._spec_writer.cancel()
        if units and not self._toolkit.problem():
            self._spec_writer = Timer(_SPEC_DELAY, self._toolkit.provide, [units])
            self._spec_writer.daemon = True
            self._spec_writer.start()

    def _notes(self, statuses: Sequence[Status]) -> Iterator[str]:
        for status in statuses:
            if not status.history:
                yield f"GPU {status.index} is left out, since its UUID is unknown: {status.trouble}"
            elif status.reading.lacks_events:
                yield f"GPU {status.index} does not report Xids, so only probes check its health"
        if self.options.flags.plugin.uses_cdi and (problem := self._toolkit.problem()):
            yield problem

    def _why_waiting(self) -> str:
        if self._host.is_tegra:
            advice = "kubeplug does not support Tegra, so use NVIDIA's plugin on this node"
        else:
            advice = "waiting for the NVIDIA driver. If it is not installed under /, set flags.nvidiaDriverRoot"
        return f"NVML cannot start ({self._monitor.nvml_error}); {advice}"

    def prepare(self, grant: Grant) -> Edits:
        if gone := [device.id for device in grant.devices if device.id not in self._units]:
            raise KubeplugError(f"{gone[0]} is no longer offered since the config was reloaded; see kubeplug's log")
        units = [self._units[device.id] for device in grant.devices]
        sharing, count = self.options.sharing.time_slicing, len(grant.replica_ids)
        if (
            sharing
            and sharing.fail_requests_greater_than_one
            and count > 1
            and any(unit.replicas > 1 for unit in units)
        ):
            raise KubeplugError(
                f"{count} of the shared {units[0].resource} were requested, but failRequestsGreaterThanOne allows "
                "only 1; more replicas would bring no more compute, so request 1"
            )
        reply = edits.for_claim if grant.claim else edits.for_container
        return reply(units, self._host, self._toolkit)

    async def prefer(self, choice: Choice) -> list[str]:
        units = [self._units[device.id] for device in choice.available.values()]
        if any(unit.mig or unit.replicas > 1 for unit in units):
            is_packed = self.options.flags.plugin.shared_devices_allocation_policy == "packed"
            return preference.packed(choice) if is_packed else []  # Spreading is the default.
        scores = preference.link_scores([unit.gpu for unit in units], await self._monitor.pcie_levels())
        required = [place for place, unit in enumerate(units) if unit.uuid in choice.required]
        return [units[place].uuid for place in preference.best_connected(scores, required, choice.size)]


@lru_cache(maxsize=1024)
def _device(unit: Unit, host: Host, health: Health, message: str) -> Device:
    """Cached, since an Xid must reach the kubelet at once, and changes few devices."""
    return Device(
        id=unit.uuid,
        resource=unit.resource,
        replicas=unit.replicas,
        edits=edits.own_edits(unit, host),
        health=health,
        message=message,
        numa_nodes=() if unit.gpu.numa_node is None else [unit.gpu.numa_node],
        attributes=attributes(unit),
        capacity=capacity(unit),
    )
