"""A value that tasks can follow."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class Latest(Generic[T]):
    """Holds an immutable value. A slow follower skips to the newest, so it never holds up the writer."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._replaced = asyncio.Event()

    @property
    def value(self) -> T:
        return self._value

    def set(self, value: T) -> None:
        """Wakes the followers, unless `value` equals the present one."""
        if value != self._value:
            self._value = value
            self._replaced.set()
            self._replaced = asyncio.Event()

    async def until(self, condition: Callable[[T], object]) -> T:
        while not condition(self._value):
            await self._replaced.wait()
        return self._value

    async def changed_from(self, seen: T, timeout: float | None = None) -> bool:
        """Waits until the value is no longer `seen`. False if `timeout` came first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.until(lambda value: value is not seen)
        return self._value is not seen

    def follow(self) -> AsyncIterator[T]:
        """The present value, then the newest after each change."""
        return _Follower(self)

    async def on_change(self, callback: Callable[[], object]) -> None:
        """Calls `callback` now and after each change, until it is cancelled."""
        async for _ in self.follow():
            callback()


class _Follower(AsyncIterator[T]):
    # Not a generator, which would need closing when its reader is cancelled.
    def __init__(self, source: Latest[T]) -> None:
        self._source = source
        self._seen: object = self

    async def __anext__(self) -> T:
        self._seen = value = await self._source.until(lambda value: value is not self._seen)
        return value


class Signal(Latest[int]):
    """Counts something that happens, so that a follower can wait for the next time."""

    def __init__(self) -> None:
        super().__init__(0)

    def fire(self) -> None:
        self.set(self.value + 1)
