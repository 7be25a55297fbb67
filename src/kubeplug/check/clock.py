"""Time as it would have passed on an idle machine, by which every limit and every slow verdict is measured.

The kernel counts for each thread how long it ran, and how long it was ready and had to wait for a CPU. The clock
stands still during the waits that hold the plugin up: all of them while the node and the plugin talk, and otherwise
those of threads that compute. A thread that only wakes to poll holds nothing up, since timers run on without it.
"""

import asyncio
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from threading import get_native_id
from typing import NoReturn

from kubeplug.check.keeper import read_stat

_TICK = 0.1
_FRESH = 0.005
_RESCAN = 0.25  # Finding a process's descendants reads all of /proc.
_SLOWEST = 0.02  # So that every wait ends.
_LONG_TURN, _MUCH_WORK = 0.0005, 0.005  # Either shows that a thread computes.


@dataclass(frozen=True)
class _Spent:
    """By one thread, in seconds."""

    running: float = 0.0
    waiting: float = 0.0
    turns: int = 0
    sleeps: int = 0
    computing: bool = True


class Clock:
    """It takes moments of `time.monotonic`, as the node's timeline has them. Keep `run` in the background."""

    def __init__(
        self, plugins: Callable[[], Iterable[int]], news: Callable[[], object], servers: Collection[int] = ()
    ) -> None:
        """`plugins` finds the IDs of the plugin's processes, and `servers` are those of what it calls.

        The value of `news` changes whenever something happens on the node.
        """
        self._find_plugins, self._news, self._servers = plugins, news, servers
        self._last_news: object = None
        self._plugins: list[int] = []
        self._found_at = 0.0
        self._totals: dict[str, _Spent] = {}
        self._checker = f"{os.getpid()}/task/{get_native_id()}"
        self._spent(self._checker, 0)
        self._moments, self._readings = [time.monotonic()], [0.0]

    async def run(self) -> NoReturn:
        while True:
            self._sample()
            await asyncio.sleep(_TICK)

    def notice_new_process(self) -> None:
        self._found_at = 0.0
        self._sample()

    def between(self, start: float, end: float) -> float:
        return self._reading(end) - self._reading(start)

    def since(self, start: float) -> float:
        return self.between(start, time.monotonic())

    def has_passed(self, seconds: float, start: float) -> bool:
        return time.monotonic() - start >= seconds and self.since(start) >= seconds

    async def sleep(self, seconds: float) -> None:
        start = time.monotonic()
        while (left := seconds - self.since(start)) > 0:
            await asyncio.sleep(max(left, _FRESH))

    def _reading(self, moment: float) -> float:
        if moment > self._moments[-1] + _FRESH:
            self._sample()
        before = max(bisect_right(self._moments, moment) - 1, 0)
        if before == len(self._moments) - 1:
            return self._readings[before]
        (start, end), (low, high) = self._moments[before : before + 2], self._readings[before : before + 2]
        return low + (high - low) * (moment - start) / (end - start)

    def _sample(self) -> None:
        now = time.monotonic()
        if not (elapsed := now - self._moments[-1]):
            return
        if now - self._found_at > _RESCAN:
            self._plugins, self._found_at = list(self._find_plugins()), now
        talking = self._last_news != (news := self._news())
        self._last_news = news

        def waits(threads: Iterable[_Spent]) -> list[float]:
            return [spent.waiting for spent in threads if talking or spent.computing]

        checker = self._spent(self._checker, elapsed)
        plugin = [spent for pid in self._plugins for spent in self._spent_by_threads(pid, elapsed)]
        lost = sum(waits(plugin)) + (checker.running + checker.waiting if talking else 0)
        for pid in self._servers:  # Most of a server's threads are busy with something else.
            lost += max(waits(self._spent_by_threads(pid, elapsed)), default=0)
        computed = min(sum(spent.running for spent in plugin), elapsed)
        self._moments.append(now)
        self._readings.append(self._readings[-1] + max(elapsed - lost, computed, elapsed * _SLOWEST))

    def _spent_by_threads(self, pid: int, elapsed: float) -> list[_Spent]:
        with suppress(OSError):
            return [self._spent(f"{pid}/task/{thread}", elapsed) for thread in os.listdir(f"/proc/{pid}/task")]
        return []

    def _spent(self, thread: str, elapsed: float) -> _Spent:
        """Since the last sample. Nothing if the thread has ended, or if the kernel keeps no such figures."""
        before = self._totals.get(thread, _Spent())
        try:
            with open(f"/proc/{thread}/schedstat", "rb", buffering=0) as file:
                running_ns, waiting_ns, turns = map(int, file.read(128).split()[:3])
            running, waiting = running_ns / 1e9, waiting_ns / 1e9
            if running == before.running and read_stat(thread)[0] == b"R":  # A wait is only counted at its end.
                waiting = before.waiting + elapsed
            sleeps = before.sleeps if running == before.running else _sleeps(thread)
        except (OSError, ValueError):
            return _Spent()
        ran, waiting = running - before.running, max(waiting, before.waiting)
        ran_long = ran > min(_MUCH_WORK, _LONG_TURN * (turns - before.turns))
        # Other programs may cut every turn short, but a thread that polls would have gone back to sleep.
        computing = (ran_long or sleeps == before.sleeps) if ran else before.computing
        self._totals[thread] = _Spent(running, waiting, turns, sleeps, computing)
        return _Spent(ran, waiting - before.waiting, turns - before.turns, sleeps - before.sleeps, computing)


def _sleeps(thread: str) -> int:
    """Returns how often it has given up the CPU of its own accord. Raises `OSError` or `ValueError`."""
    with open(f"/proc/{thread}/status", "rb") as file:
        return int(file.read().partition(b"\nvoluntary_ctxt_switches:")[2].partition(b"\n")[0])
