"""Keeps work that events prompt to a share of the CPU, however many events there are."""

import asyncio
import threading
import time

from kubeplug.system.ratelimit import TokenBucket

SHARE = 0.1
"""Of one core, for each watch and for each driver's discovery."""

_FREE_SECONDS = 0.5
_FREE_RUNS = 10  # On a large node one run is long, and a few in a row are still no flood.
_BUSY_SECONDS = 0.05
_URGENT_FOR = 0.05
_LONGEST_GIVING_WAY = 1.0

_urgent_until = 0.0
_delegated = threading.local()


def cpu_time() -> float:
    """Returns the CPU time of this thread, with that of the threads that have worked for it."""
    seconds: float = getattr(_delegated, "seconds", 0.0)
    return time.thread_time() + seconds


def charge_this_thread(cpu_seconds: float) -> None:
    _delegated.seconds = getattr(_delegated, "seconds", 0.0) + cpu_seconds


def go_first() -> None:
    """Holds busy work back for a moment. Each step of a registration calls it, as pods fail while one lasts."""
    global _urgent_until  # noqa: PLW0603
    _urgent_until = asyncio.get_running_loop().time() + _URGENT_FOR


class Pace:
    """Lets a burst of runs go at once, and then makes each wait in proportion to the CPU time of the last."""

    def __init__(self) -> None:
        self._clock = asyncio.get_running_loop().time
        self._cpu = TokenBucket(1, 1 / SHARE)
        """A token is a second of CPU. How much debt goes free depends on the run, so `charge` allows for it."""
        self._due = 0.0

    def charge(self, cpu_seconds: float) -> None:
        now, price = self._clock(), cpu_seconds / SHARE
        self._cpu.take(cpu_seconds)
        credit = max(_FREE_SECONDS / SHARE, _FREE_RUNS * price)
        self._due = min(now + self._cpu.delay() - credit, max(self._due, now) + price)

    async def rest(self) -> None:
        """Waits until the next run may start. Work that is seldom prompted never waits."""
        if (wait := self._due - self._clock()) > 0:
            await asyncio.sleep(wait)
        if self._cpu.delay() > _BUSY_SECONDS / SHARE:
            latest = self._clock() + _LONGEST_GIVING_WAY
            while (wait := min(_urgent_until, latest) - self._clock()) > 0:
                await asyncio.sleep(wait)
