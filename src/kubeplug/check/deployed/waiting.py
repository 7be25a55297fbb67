"""Looks at the API server again and again. A few objects for a few minutes need no watch, nor the right to one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from kubeplug.cluster import api
from kubeplug.cluster.api import Browser, Kind, Object

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0


async def poll(look: Callable[[], Awaitable[T]], seconds: float) -> T | None:
    """The first true thing that `look` gives, or None. An API server that is away raises only at the last look."""
    clock = asyncio.get_running_loop().time
    began = clock()
    while True:
        is_last = clock() - began >= seconds
        try:
            if found := await look():
                return found
        except api.Unavailable:
            if is_last:
                raise
        if is_last:
            return None
        await asyncio.sleep(min(_LONGEST_PAUSE, _FIRST_PAUSE + (clock() - began) / 20))


async def find(browser: Browser, kind: Kind, name: str, namespace: str | None = None) -> Object | None:
    try:
        return await browser.get(kind, name, namespace=namespace)
    except api.NotFound:
        return None
