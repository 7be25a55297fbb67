"""Gathers what several sources report while their reader is busy."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterable
from typing import Generic, TypeVar

from kubeplug.system.tasks import stop

T = TypeVar("T", bound=Hashable)

_MOST_ITEMS = 1000


class Batches(Generic[T]):
    """A batch is a set, or None for "anything", which is also what too many items become. It lives on the loop."""

    def __init__(self) -> None:
        self._items: set[T] | None = set()
        self._is_due = asyncio.Event()

    def add(self, items: Iterable[T] | None = ()) -> None:
        """Makes a batch due, even with no item."""
        if items is not None and self._items is not None:
            self._items.update(items)
        if items is None or (self._items and len(self._items) > _MOST_ITEMS):
            self._items = None
        self._is_due.set()

    async def of(self, *sources: AsyncIterator[Iterable[T] | None]) -> AsyncGenerator[set[T] | None, None]:
        """Yields the batches until a source ends, and raises what that has raised. It closes the sources."""
        relays = [asyncio.create_task(self._relay(source)) for source in sources]
        try:
            while await self._is_due.wait():
                if ended := [relay for relay in relays if relay.done()]:
                    ended[0].result()
                    if self._items != set():
                        yield self._items
                    return
                self._is_due.clear()
                items, self._items = self._items, set()
                yield items
        finally:
            await stop(*relays)

    async def _relay(self, source: AsyncIterator[Iterable[T] | None]) -> None:
        try:
            async for items in source:
                self.add(items)
                await asyncio.sleep(0)
        finally:
            if isinstance(source, AsyncGenerator):
                await source.aclose()
            self._is_due.set()
