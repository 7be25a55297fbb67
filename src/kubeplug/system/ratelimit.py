"""Limits on how often work runs, and on how much of it runs at once."""

import asyncio
import random
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Backoff:
    """Delays between attempts. They double from `first` to `longest`, less up to a quarter so that peers drift."""

    def __init__(self, first: float, longest: float) -> None:
        self.attempts = 0
        self._first = self._delay = min(first, longest)
        self._longest = longest

    def next(self) -> float:
        self.attempts += 1
        delay, self._delay = self._delay, min(self._delay * 2, self._longest)
        return delay * random.uniform(0.75, 1.0)

    def reset(self) -> None:
        self.attempts, self._delay = 0, self._first


class TokenBucket:
    """Allows `burst` actions at once, and then one each `interval` seconds."""

    def __init__(self, burst: int, interval: float) -> None:
        self._credit = (burst - 1) * interval
        self._interval = interval
        self._paid_until = 0.0

    def delay(self) -> float:
        """Returns the seconds until there is a token."""
        return max(0.0, self._paid_until - self._credit - asyncio.get_running_loop().time())

    def take(self, tokens: float = 1) -> None:
        """Takes tokens without waiting for them, so the bucket may go into debt."""
        self._paid_until = max(self._paid_until, asyncio.get_running_loop().time()) + tokens * self._interval


class ConcurrencyLimiter:
    """Lets `limit` tasks in at once, in order, so that a burst of work does not fill the event loop.

    A task that stays for longer than `slow_after` seconds stops counting, so it holds up nobody.
    """

    def __init__(self, limit: int, slow_after: float) -> None:
        self._free = limit
        self._queues: tuple[deque[asyncio.Future[None]], ...] = deque(), deque()
        self._slow_after = slow_after

    @asynccontextmanager
    async def slot(self, *, first: bool = False) -> AsyncIterator[None]:
        """One that is `first` overtakes those that are not, even if they came in the same pass of the loop."""

        def free() -> None:
            if not (timer and timer.cancelled()):
                self._free += 1
                self._admit()
            if timer:
                timer.cancel()

        loop, timer = asyncio.get_running_loop(), None
        self._queues[not first].append(admitted := loop.create_future())
        loop.call_soon(self._admit)  # Not at once, or work that never waits would all run in one pass of the loop.
        try:
            await admitted
            timer = loop.call_later(self._slow_after, free)
            yield
        finally:
            if admitted.done() and not admitted.cancelled():
                free()

    def _admit(self) -> None:
        for queue in self._queues:
            while queue and self._free:
                if not (waiting := queue.popleft()).done():
                    self._free -= 1
                    waiting.set_result(None)


class SingleFlight(Generic[T]):
    """Runs one call at a time, and shares its result among all who asked before it began.

    So no answer is older than its question. A failure is shared in the same way, or each would wait out a time-out.
    """

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self._function = function
        self._lock = asyncio.Lock()
        self._begun = self._answered = 0
        self._outcome: tuple[T] | Exception

    async def __call__(self) -> T:
        too_early = self._begun
        async with self._lock:
            if self._answered <= too_early:
                self._begun += 1
                try:
                    self._outcome = (await self._function(),)
                except Exception as error:
                    self._outcome = error
                self._answered = self._begun
            if isinstance(self._outcome, Exception):
                raise self._outcome
            return self._outcome[0]
