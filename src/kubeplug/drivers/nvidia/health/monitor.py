"""Gathers what the watching threads report into the GPUs' current state. Lives on the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

from msgspec.structs import replace

from kubeplug import Health
from kubeplug.drivers.nvidia.hardware import Gpu, Xid
from kubeplug.drivers.nvidia.health.policy import HealthPolicy, History
from kubeplug.drivers.nvidia.health.records import SAVE_DELAY, FaultRecords
from kubeplug.drivers.nvidia.health.watchers import NvmlThreads, Reading
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.options import HealthOptions

log = logging.getLogger(__name__)

_FIRST_READING_TIMEOUT = 3.0
_TOPOLOGY_TIMEOUT = 0.5


@dataclass(frozen=True)
class GpuStatus:
    """How the GPU at one index stands. It has no history if it has never told us its UUID."""

    index: int
    history: History | None
    reading: Reading
    policy: HealthPolicy

    @property
    def probe_problem(self) -> str | None:
        """What the last reading shows, Xids aside."""
        if self.reading.gpu is None:
            return f"NVML reports: {self.reading.error}" if self.reading.error else "it does not answer NVML"
        return self.reading.condition.problem

    @property
    def hardware(self) -> object:
        """All of it that bears on more than its devices' health: on what is offered, the labels and the notes."""
        known = (self.history.gpu, self.history.first_seen) if self.history else self.probe_problem
        return self.index, known, self.reading.gpu is None, self.reading.lacks_events

    def health(self, gpu_instance: int | None = None) -> tuple[Health, str]:
        xids = self.history.xid_problem(gpu_instance, self.policy) if self.history else None
        if not (problems := "; ".join(filter(None, (xids, self.probe_problem)))):
            return Health.HEALTHY, ""
        merely_silent = not (xids or self.reading.gpu or self.reading.error)
        return Health.UNKNOWN if merely_silent else Health.UNHEALTHY, f"GPU {self.index}: {problems}"


class Monitor:
    def __init__(
        self, host: HostFiles, options: HealthOptions, policy: HealthPolicy, state_directory: Path | None
    ) -> None:
        self.changed = asyncio.Event()
        self.nvml_error: str | None = None
        self._options, self._policy = options, policy
        self._loop = asyncio.get_running_loop()
        self._threads = NvmlThreads(host, options.probe_interval, policy)
        directory = options.state_directory or host.locate("/run/kubeplug/nvidia")
        # Only a driver that is served has a state directory. One that is merely listed leaves no trace.
        self._records = FaultRecords(directory, state_directory, writes=state_directory is not None)
        self._histories = self._records.load()
        self._has_predecessor = bool(self._histories)
        self._has_taken_over = False
        self._readings: dict[int, Reading] = {}
        self._deadlines: dict[int, float] = {}
        """When each GPU's next reading is overdue. Its thread moves that on."""
        self._deadline_timer: asyncio.TimerHandle | None = None
        self._all_read = asyncio.Event()
        self._levels: dict[frozenset[str], int] = {}
        self._measured: dict[int, str] = {}
        self._has_levels = asyncio.Event()

    def start(self) -> None:
        self._spawn("count", self._threads.count_gpus, self._on_loop(self._on_count))

    def stop(self) -> None:
        """Asks the threads to end, and does not wait for them: nothing can interrupt a call of NVML."""
        self._threads.stopping.set()
        if self._deadline_timer:
            self._deadline_timer.cancel()
        self._records.flush()

    async def statuses(self) -> list[GpuStatus]:
        """Returns each GPU's status, once each has been probed or is overdue, so that the first list is complete."""
        await self._all_read.wait()
        if not self._has_taken_over:
            await self._take_over()
        return [
            GpuStatus(index, self._history_at(index), reading, self._policy)
            for index, reading in sorted(self._readings.items())
        ]

    def last_known(self) -> list[History]:
        """Returns the GPUs that `statuses` has, or while NVML cannot start, those last seen since the boot."""
        if self.nvml_error and not self._readings:
            return list({history.gpu.index: history for history in self._histories.values()}.values())
        return [history for index in sorted(self._readings) if (history := self._history_at(index))]

    async def pcie_levels(self) -> Mapping[frozenset[str], int]:
        """Returns NVML's topology level for each pair of UUIDs, as far as it is known."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_TOPOLOGY_TIMEOUT):
                await self._has_levels.wait()
        self._has_levels.set()  # Only one caller pays for a measurement that hangs.
        return self._levels

    async def _take_over(self) -> None:
        """Adds what an earlier instance heard just before we listened, and leaves records for a later one."""
        if self._has_predecessor:
            await asyncio.sleep(SAVE_DELAY)
        for history in list(self._histories.values()):
            self._set_history(self._records.catch_up(history))
        self._records.flush()
        self._has_taken_over = True

    def _history_at(self, index: int) -> History | None:
        """Returns the history of the GPU at `index`, or of the last one there if it does not tell its UUID."""
        if uuid := self._readings[index].uuid:
            return self._histories[uuid]
        elsewhere = {reading.uuid for reading in self._readings.values()}
        earlier = (known for uuid, known in reversed(self._histories.items()) if uuid not in elsewhere)
        return next((known for known in earlier if known.gpu.index == index), None)

    def _history_of(self, index: int, uuid: str) -> History:
        return self._histories.get(uuid) or History(Gpu(uuid=uuid, index=index))

    def _spawn(self, name: str, target: Callable[..., None], *arguments: object) -> None:
        Thread(target=target, args=arguments, name=f"kubeplug-nvml-{name}", daemon=True).start()

    def _on_loop(self, handler: Callable[..., None]) -> Callable[..., None]:
        def deliver(*arguments: Any) -> None:
            if not self._threads.stopping.is_set():
                handler(*arguments)

        return partial(self._post, deliver)

    def _post(self, handler: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(handler, *arguments)

    def _on_count(self, outcome: int | str) -> None:
        count, error = (outcome, None) if isinstance(outcome, int) else (0, outcome)
        if error != self.nvml_error:
            self.nvml_error = error
            self.changed.set()
        for index in range(len(self._deadlines), count):
            self._deadlines[index] = time.monotonic() + min(_FIRST_READING_TIMEOUT, self._options.probe_timeout)
            report, report_xid = partial(self._report, index), partial(self._post, self._on_xid, index)
            self._spawn(str(index), self._threads.watch_gpu, index, report, report_xid)
        self._check_deadlines()
        self._check_all_read()

    def _check_deadlines(self) -> None:
        """Marks each overdue GPU as not answering, and sets one timer for the next deadline."""
        if self._deadline_timer:
            self._deadline_timer.cancel()
        now, waits = time.monotonic(), []
        for index, due in self._deadlines.items():
            if due > now:
                waits.append(due - now)
            else:
                self._set_reading(index, Reading())
        self._deadline_timer = self._loop.call_later(min(waits), self._check_deadlines) if waits else None

    def _report(self, index: int, reading: Reading) -> None:
        """Takes a reading on the GPU's thread. It wakes the loop only for a change, or for a fault to look at."""
        self._deadlines[index] = time.monotonic() + self._options.probe_interval + self._options.probe_timeout
        history = self._histories.get(reading.uuid or "")
        has_faults = history and (history.faults or self._records.missed_faults(history.gpu.uuid))
        if has_faults or self._readings.get(index) != reading:
            self._on_loop(self._on_reading)(index, reading)

    def _on_reading(self, index: int, reading: Reading) -> None:
        if reading.uuid:
            history = self._records.catch_up(self._history_of(index, reading.uuid))
            if reading.gpu:
                history = replace(history, gpu=reading.gpu, first_seen=history.first_seen or int(time.time()))
                history = history.after_probe(reading.condition, reading.started, self._policy)
            self._set_history(history)
        self._set_reading(index, reading)
        self._check_deadlines()

    def _set_reading(self, index: int, reading: Reading) -> None:
        if self._readings.get(index) != reading:
            self._readings[index] = reading
            self.changed.set()
            self._check_all_read()

    def _on_xid(self, index: int, uuid: str, xid: Xid) -> None:
        """Records an Xid, even after `stop`: the next instance may not have been listening yet."""
        if self._policy.counts(xid.code):
            self._set_history(self._history_of(index, uuid).after_xid(xid, time.monotonic()))
        else:
            log.debug("%s: ignoring Xid %d", uuid, xid.code)

    def _set_history(self, history: History) -> None:
        earlier = self._histories.pop(history.gpu.uuid, None)  # The order says who had an index last.
        self._histories[history.gpu.uuid] = history
        if earlier != history:
            self._records.save_soon(history)
            self.changed.set()

    def _check_all_read(self) -> None:
        if len(self._readings) < len(self._deadlines):
            self._all_read.clear()
            return
        self._all_read.set()
        answering = {index: reading.gpu.uuid for index, reading in self._readings.items() if reading.gpu}
        if answering != self._measured:
            self._measured = answering
            self._spawn("pairs", self._threads.measure_pairs, sorted(answering), self._on_loop(self._add_levels))

    def _add_levels(self, levels: dict[frozenset[str], int]) -> None:
        self._levels |= levels
        self._has_levels.set()
