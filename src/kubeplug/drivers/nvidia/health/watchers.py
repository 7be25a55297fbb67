"""The threads that call NVML. Each GPU has its own, so one that hangs or fails holds up no other."""

import logging
import math
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import combinations
from threading import Event

from msgspec.structs import replace

from kubeplug.drivers.nvidia import nvml
from kubeplug.drivers.nvidia.hardware import Gpu, MigChange, PciFacts, ProbeResult, Xid
from kubeplug.drivers.nvidia.health import xids
from kubeplug.drivers.nvidia.health.policy import HealthPolicy
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.pci import read_pci_facts

log = logging.getLogger(__name__)

_FIRST_RETRY = 0.05
_LONGEST_RETRY = 1.0
_MOST_XIDS_AT_ONCE = 100  # A storm must not hold a probe's result back.
_PROBE_SLOTS = 64
_MIG_SETTLES = 0.25  # A layout is made one instance at a time.


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One attempt to read the GPU at an index."""

    uuid: str | None = None
    gpu: Gpu | None = None
    condition: ProbeResult = field(default_factory=ProbeResult)
    error: str | None = None
    """Why there is no `gpu`. With neither, the attempt has not come back."""
    lacks_events: bool = False
    started: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class NvmlThreads:
    """The threads' work. Each public method is one thread's target, and ends when `stopping` is set."""

    host: HostFiles
    interval: float
    policy: HealthPolicy
    stopping: Event = field(default_factory=Event)
    _pci_facts: dict[str, PciFacts] = field(default_factory=dict)

    def count_gpus(self, report: Callable[[int | str], None]) -> None:
        """Reports the number of GPUs, or why NVML cannot tell. It goes on, as a kernel driver may load late."""
        delay = _FIRST_RETRY
        while not self.stopping.is_set():
            try:
                with nvml.session(self.host.library()):
                    reported = None
                    while not self.stopping.is_set():
                        if (count := nvml.gpu_count()) != reported:
                            report(reported := count)
                        if not count:
                            break  # NVML looks for GPUs as it starts.
                        self.stopping.wait(self.interval)
            except Exception as error:
                report(nvml.explain(error))
            self.stopping.wait(delay)
            delay = min(delay * 2, _LONGEST_RETRY)

    def watch_gpu(self, index: int, report: Callable[[Reading], None], report_xid: Callable[[str, Xid], None]) -> None:
        """Reports a reading of one GPU at each interval, and each Xid at once."""
        while not self.stopping.is_set():
            uuid = None
            try:
                with nvml.session(self.host.library()):
                    handle = nvml.Handle(index)
                    uuid = handle.uuid
                    self._follow(handle, report, report_xid)
            except Exception as error:
                report(Reading(uuid=uuid, error=nvml.explain(error)))
                self.stopping.wait(self.interval)

    def _follow(
        self, handle: nvml.Handle, report: Callable[[Reading], None], report_xid: Callable[[str, Xid], None]
    ) -> None:
        # Listening starts before the first probe, and outlasts one that fails, so no Xid can fall between two.
        with handle.events() if self.policy.counts_any else nullcontext() as next_event:
            # Threads that probe together fight for the interpreter's lock at each call, so they take turns.
            rest = self.interval * (1 - (handle.index % _PROBE_SLOTS + 1) / (2 * _PROBE_SLOTS))
            while not self.stopping.is_set():
                reading = self._read(handle, lacks_events=self.policy.counts_any and not next_event)
                sooner = math.inf
                # A GPU must not look sound for a moment if an Xid is waiting, or if its events are broken.
                for _ in range(_MOST_XIDS_AT_ONCE):
                    if not (next_event and (event := next_event(0))):
                        break
                    sooner = self._hear(handle, event, report_xid) or sooner
                report(reading)
                due, rest = time.monotonic() + rest, self.interval
                while (left := min(due, sooner) - time.monotonic()) > 0 and not self.stopping.is_set():
                    if next_event is None:
                        self.stopping.wait(left)
                    elif event := next_event(left):
                        sooner = self._hear(handle, event, report_xid) or sooner

    def _hear(self, handle: nvml.Handle, event: nvml.GpuEvent, report_xid: Callable[[str, Xid], None]) -> float | None:
        """Returns when to probe, if the event calls for that."""
        if isinstance(event, MigChange):
            return time.monotonic() + _MIG_SETTLES
        uuid, xid = event
        if self.policy.leaves_to_the_driver(xid.code) and uuid == handle.uuid and handle.needs_no_recovery():
            log.debug("%s: ignoring Xid %d, for which the driver asks nothing", uuid, xid.code)
        else:
            report_xid(uuid, xid)
        return time.monotonic() if xid.code == xids.MEMORY_RETIRED else None

    def _read(self, handle: nvml.Handle, *, lacks_events: bool) -> Reading:
        started = time.monotonic()
        try:
            gpu = self._with_pci_facts(self.host.with_topology(handle.describe()))
            condition = ProbeResult() if self.policy.ignores_probes else handle.probe()
        except Exception as error:
            return Reading(uuid=handle.uuid, error=nvml.explain(error))
        return Reading(uuid=gpu.uuid, gpu=gpu, condition=condition, lacks_events=lacks_events, started=started)

    def _with_pci_facts(self, gpu: Gpu) -> Gpu:
        """Reads them once, as they cannot change."""
        if gpu.uuid not in self._pci_facts:
            with suppress(OSError):
                self._pci_facts[gpu.uuid] = read_pci_facts(self.host.root, gpu.pci_address or "")
        return replace(gpu, pci=self._pci_facts.get(gpu.uuid, gpu.pci))

    def measure_pairs(self, indexes: Collection[int], report: Callable[[dict[frozenset[str], int]], None]) -> None:
        """Reports how far apart on PCIe the GPUs are. These calls touch two GPUs, so neither's thread makes them."""
        levels = {}
        for pair in combinations(indexes, 2):
            with suppress(nvml.NvmlError), nvml.session(self.host.library()):
                first, second = map(nvml.Handle, pair)
                if (level := first.common_ancestor(second)) is not None:
                    levels[frozenset((first.uuid, second.uuid))] = level
        report(levels)
