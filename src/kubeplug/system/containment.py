"""Keeps an exception that nobody expected to the device, claim, resource or driver that met it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from kubeplug.errors import KubeplugError, describe
from kubeplug.system.ratelimit import Backoff

log = logging.getLogger(__name__)

_LONGEST_RETRY = 10.0

_logged: dict[str, str] = {}
"""By subject, the failure that was last logged, until that works again."""


@contextmanager
def contained(subject: str) -> Iterator[None]:
    """Logs an exception from the block, unless it is a repeat, and goes on after the block."""
    try:
        yield
    except Exception as error:
        if _logged.get(subject) != (problem := describe(error)):
            is_bug = not isinstance(error, KubeplugError | OSError)
            log.error("%s failed: %s", subject, problem, exc_info=error if is_bug else None)
        _logged[subject] = problem
    else:
        _logged.pop(subject, None)


async def keep_trying(subject: str, work: Callable[..., Awaitable[object]], *arguments: object) -> None:
    """Runs `work` until it returns. After an exception it starts again, with a delay that grows."""
    clock, backoff = asyncio.get_running_loop().time, Backoff(0.05, _LONGEST_RETRY)
    try:
        while True:
            started = clock()
            with contained(subject):
                await work(*arguments)
                return
            if clock() - started > _LONGEST_RETRY:
                backoff.reset()
            await asyncio.sleep(backoff.next())
    finally:
        _logged.pop(subject, None)
