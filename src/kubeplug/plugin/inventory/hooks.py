"""Calls a driver's code so that it can block, hang or raise without harm to anything else."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Collection, Coroutine, Iterator
from typing import Any
from weakref import WeakSet

from kubeplug.errors import KubeplugError, describe, origin
from kubeplug.plugin import counters
from kubeplug.system.threads import in_daemon_thread

log = logging.getLogger(__name__)

_CANCELLATION_PATIENCE = 2.0

_abandoned: WeakSet[asyncio.Task[Any]] = WeakSet()


class HookError(KubeplugError):
    """The driver's code raised `__cause__`."""


async def abandon(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancels tasks that run a driver's code, which may ignore that, so the wait for them is bounded."""
    for task in tasks:
        _abandoned.add(task)
        task.cancel()
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
    if pending := [task for task in tasks if not task.done()]:
        await asyncio.wait(pending, timeout=_CANCELLATION_PATIENCE)


async def guarded(owner: object, name: str, work: Coroutine[Any, Any, Any]) -> Any:
    """Turns whatever `work` raises, `SystemExit` included, into a `HookError`. Only `abandon` cancels it."""
    try:
        return await work
    except GeneratorExit:
        raise
    except BaseException as error:
        # Not Task.cancelling(): up to Python 3.12, a failure in the driver's own TaskGroup sets that too.
        if asyncio.current_task() in _abandoned:
            raise asyncio.CancelledError from error
        log.debug("%s raised", name, exc_info=error)
        counters.HOOK_FAILURES[str(getattr(owner, "name", "")), name] += 1
        raise HookError(f"{name} failed: {describe(error)}{origin(error)}") from error


async def invoke(hook: Callable[..., Any], *arguments: object) -> Any:
    """Calls a `def` on a thread or an `async def` here. An iterator that it returns is read into a list."""

    def settled(result: Any) -> Any:
        return list(result) if isinstance(result, Iterator) else result

    if is_async(hook):
        result = hook(*arguments)
    else:
        result = await in_daemon_thread(lambda: settled(hook(*arguments)), "kubeplug-hook")
    if inspect.isasyncgen(result):
        return [item async for item in result]
    return settled(await result) if inspect.isawaitable(result) else result


async def call_hook(hook: Callable[..., Any], *arguments: object, name: str | None = None) -> Any:
    """For use inside `DeviceCalls.run`."""
    return await guarded(getattr(hook, "__self__", None), name or hook.__name__, invoke(hook, *arguments))


def is_async(hook: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook)
