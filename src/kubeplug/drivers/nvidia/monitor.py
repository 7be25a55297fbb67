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
from kubeplug.drivers.nvidia.files import Host
from kubeplug.drivers.nvidia.hardware import Gpu, Xid
from kubeplug.drivers.nvidia.health import History, Policy
from kubeplug.drivers.nvidia.options import HealthOptions
from kubeplug.drivers.nvidia.records import SAVE_DELAY, Records
from kubeplug.drivers.nvidia.watchers import Reading, Watchers

log = logging.getLogger(__name__)

_FIRST_READING_PATIENCE = 3.0
_TOPOLOGY_PATIENCE = 0.5


@dataclass(frozen=True)
class Status:
    """How the GPU at one index stands. It has no history if it has never told us its UUID."""

    index: int
    history: History | None
    reading: Reading
    policy: Policy

    @property
    def trouble(self) -> str | None:
        """What the last reading shows, Xids aside."""
        if self.reading.gpu is None:
            return f"NVML reports: {self.reading.error}" if self.reading.error else "it does not answer NVML"
        return self.reading.condition.problem

    def health(self, gpu_instance: int | None = None) -> tuple[Health, str]:
        xids = self.history.xid_problem(gpu_instance, self.policy) if self.history else None
        if not (problems := "; ".join(filter(None, (xids, self.trouble)))):
            return Health.HEALTHY, ""
        merely_silent = not (xids or self.reading.gpu or self.reading.error)
        return Health.UNKNOWN if merely_silent else Health.UNHEALTHY, f"GPU {self.index}: {problems}"


class Monitor:
    def __init__(self, host: Host, options: HealthOptions, policy: Policy, state_directory: Path | None) -> None:
        self.changed = asyncio.Event()
        self.nvml_error: str | None = None
        self._options, self._policy = options, policy
        self._loop = asyncio.get_running_loop()
        self._watchers = Watchers(host, options.probe_interval, policy)
        self._records = Records(options.state_directory or host.locate("/run/kubeplug/nvidia"), state_directory)
        self._histories = self._records.load()
        self._has_predecessor = bool(self._histories)
        self._has_taken_over = False
        self._readings: dict[int, Reading] = {}
        self._due: dict[int, float] = {}
        """When each GPU's next reading is overdue. Its thread moves that on."""
        self._deadline: asyncio.TimerHandle | None = None
        self._settled = asyncio.Event()
        self._levels: dict[frozenset[str], int] = {}
        self._measured: dict[int, str] = {}
        self._has_levels = asyncio.Event()

    def start(self) -> None:
        self._spawn("count", self._watchers.count_gpus, self._on_loop(self._counted))

    def stop(self) -> None:
        """Nothing can interrupt a call of NVML, so the threads end by themselves, or with the process."""
        self._watchers.stopping.set()
        if self._deadline:
            self._deadline.cancel()
        self._records.flush()

    async def statuses(self) -> list[Status]:
        """Waits until each GPU has been probed once or is overdue, so that the first list is whole and true."""
        await self._settled.wait()
        if not self._has_taken_over:
            await self._take_over()
        return [
            Status(index, self._history_at(index), reading, self._policy)
            for index, reading in sorted(self._readings.items())
        ]

    async def pcie_levels(self) -> Mapping[frozenset[str], int]:
        """NVML's topology level for each pair of UUIDs, as far as it is known."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_TOPOLOGY_PATIENCE):
                await self._has_levels.wait()
        self._has_levels.set()  # Only one caller pays for a measurement that hangs.
        return self._levels

    async def _take_over(self) -> None:
        """Adds what an earlier instance heard just before we listened, and leaves records for a later one."""
        if self._has_predecessor:
            await asyncio.sleep(SAVE_DELAY)
        for history in list(self._histories.values()):
            self._remember(self._records.catch_up(history))
        self._records.flush()
        self._has_taken_over = True

    def _history_at(self, index: int) -> History | None:
        if uuid := self._readings[index].uuid:
            return self._histories[uuid]
        elsewhere = {reading.uuid for reading in self._readings.values()}
        earlier = (known for uuid, known in reversed(self._histories.items()) if uuid not in elsewhere)
        return next((known for known in earlier if known.gpu.index == index), None)

    def _history_of(self, index: int, uuid: str) -> History:
        return self._histories.get(uuid) or History(Gpu(uuid=uuid, index=index))

    def _spawn(self, name: str, life: Callable[..., None], *arguments: object) -> None:
        Thread(target=life, args=arguments, name=f"kubeplug-nvml-{name}", daemon=True).start()

    def _on_loop(self, handler: Callable[..., None]) -> Callable[..., None]:
        def deliver(*arguments: Any) -> None:
            if not self._watchers.stopping.is_set():
                handler(*arguments)

        return partial(self._post, deliver)

    def _post(self, handler: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(handler, *arguments)

    def _counted(self, outcome: int | str) -> None:
        count, error = (outcome, None) if isinstance(outcome, int) else (0, outcome)
        if error != self.nvml_error:
            self.nvml_error = error
            self.changed.set()
        for index in range(len(self._due), count):
            self._due[index] = time.monotonic() + min(_FIRST_READING_PATIENCE, self._options.probe_timeout)
            report, alarm = partial(self._report, index), partial(self._post, self._alarmed, index)
            self._spawn(str(index), self._watchers.watch_gpu, index, report, alarm)
        self._check_deadlines()
        self._settle()

    def _check_deadlines(self) -> None:
        """One timer serves all GPUs."""
        if self._deadline:
            self._deadline.cancel()
        now, waits = time.monotonic(), []
        for index, due in self._due.items():
            if due > now:
                waits.append(due - now)
            else:
                self._show(index, Reading())
        self._deadline = self._loop.call_later(min(waits), self._check_deadlines) if waits else None

    def _report(self, index: int, reading: Reading) -> None:
        """Runs on the GPU's thread, and wakes the loop only if there is news, or a fault that may be over."""
        self._due[index] = time.monotonic() + self._options.probe_interval + self._options.probe_timeout
        history = self._histories.get(reading.uuid or "")
        has_faults = history and (history.faults or self._records.missed_faults(history.gpu.uuid))
        if has_faults or self._readings.get(index) != reading:
            self._on_loop(self._read)(index, reading)

    def _read(self, index: int, reading: Reading) -> None:
        if reading.uuid:
            history = self._records.catch_up(self._history_of(index, reading.uuid))
            if reading.gpu:
                history = replace(history, gpu=reading.gpu)
                history = history.after_probe(reading.condition, reading.started, self._policy)
            self._remember(history)
        self._show(index, reading)
        self._check_deadlines()

    def _show(self, index: int, reading: Reading) -> None:
        if self._readings.get(index) != reading:
            self._readings[index] = reading
            self.changed.set()
            self._settle()

    def _alarmed(self, index: int, uuid: str, xid: Xid) -> None:
        """Records an Xid, even after `stop`: the next instance may not have been listening yet."""
        if self._policy.counts(xid.code):
            self._remember(self._history_of(index, uuid).after_xid(xid, time.monotonic()))
        else:
            log.debug("%s: ignoring Xid %d", uuid, xid.code)

    def _remember(self, history: History) -> None:
        earlier = self._histories.pop(history.gpu.uuid, None)  # The order says who had an index last.
        self._histories[history.gpu.uuid] = history
        if earlier != history:
            self._records.save_soon(history)
            self.changed.set()

    def _settle(self) -> None:
        if len(self._readings) < len(self._due):
            self._settled.clear()
            return
        self._settled.set()
        answering = {index: reading.gpu.uuid for index, reading in self._readings.items() if reading.gpu}
        if answering != self._measured:
            self._measured = answering
            self._spawn("pairs", self._watchers.measure_pairs, sorted(answering), self._on_loop(self._add_levels))

    def _add_levels(self, levels: dict[frozenset[str], int]) -> None:
        self._levels |= levels
        self._has_levels.set()
