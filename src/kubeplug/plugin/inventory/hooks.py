"""Calls a driver's code so that it can block, hang or raise without harm to anything else."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Hashable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

from kubeplug.errors import KubeplugError, describe, origin
from kubeplug.model.text import counted
from kubeplug.plugin import counters
from kubeplug.system.threads import in_daemon_thread

log = logging.getLogger(__name__)

_CANCELLATION_PATIENCE = 2.0

_abandoned: WeakSet[asyncio.Task[Any]] = WeakSet()
_UNCLAIMED_RESULT_LIFETIME = 600.0  # The kubelet retries a container's start at least every five minutes.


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


@dataclass(eq=False)
class _Call:
    key: Hashable
    devices: Collection[Hashable]
    task: asyncio.Task[Any]
    callers: int = 0
    ended_at: float = 0.0


class DeviceCalls:
    """Runs one call at a time for each device. A caller may give up; its call runs on and keeps its devices.

    A call with the same key joins the running one. If that succeeded after all its callers had left, the
    next one gets its result. Otherwise a hook that is slower than the kubelet's deadline could never succeed.
    """

    def __init__(self) -> None:
        self._last_call: dict[Hashable, _Call] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @classmethod
    @asynccontextmanager
    async def running(cls, patience: float = 0) -> AsyncIterator["DeviceCalls"]:
        """Leaving gives running calls `patience` seconds to end: hardware may be half flashed."""
        calls = cls()
        try:
            yield calls
        finally:
            try:
                if calls._tasks and patience:
                    log.info("waiting up to %g s for %s to end", patience, counted(len(calls._tasks), "running hook"))
                    await asyncio.wait(calls._tasks, timeout=patience)
                if busy := [str(device) for device in calls._last_call if calls.is_running(device)]:
                    log.warning("not waiting for the hooks that still run for %s", ", ".join(busy))
            finally:
                await abandon(calls._tasks)

    async def settled(self) -> None:
        """Waits for the calls that are running now."""
        if self._tasks:
            await asyncio.wait(self._tasks)

    def is_running(self, device: Hashable) -> bool:
        return device in self._last_call and not self._last_call[device].task.done()

    async def run(
        self, key: Hashable, devices: Collection[Hashable], start: Callable[[], Coroutine[Any, Any, Any]]
    ) -> Any:
        """Takes all of `devices` at once or none, so waiting for a stuck device never blocks another."""
        while (call := self._joinable(key, devices)) is None:
            if busy := {self._last_call[device].task for device in devices if self.is_running(device)}:
                await asyncio.wait(busy)
            else:
                call = self._start(key, devices, start())
                break
        call.callers += 1
        try:
            await asyncio.wait([call.task])
        finally:
            call.callers -= 1
        self._forget(call)
        return call.task.result()

    def _joinable(self, key: Hashable, devices: Collection[Hashable]) -> _Call | None:
        calls = {self._last_call.get(device) for device in devices}
        if len(calls) != 1 or (call := calls.pop()) is None or call.key != key:
            return None
        if not call.task.done():
            return call
        if call.task.cancelled() or call.task.exception():
            return None
        age = asyncio.get_running_loop().time() - call.ended_at
        return call if not call.ended_at or age < _UNCLAIMED_RESULT_LIFETIME else None

    def _start(self, key: Hashable, devices: Collection[Hashable], work: Coroutine[Any, Any, Any]) -> _Call:
        call = _Call(key, devices, asyncio.create_task(work))
        call.task.add_done_callback(partial(self._ended, call))
        self._tasks.add(call.task)
        self._last_call.update(dict.fromkeys(devices, call))
        return call

    def _ended(self, call: _Call, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        call.ended_at = task.get_loop().time()
        if task.cancelled() or task.exception():
            self._forget(call)
            if not task.cancelled() and not call.callers:
                log.error("after its caller had given up, %s", task.exception())

    def _forget(self, call: _Call) -> None:
        for device in call.devices:
            if self._last_call.get(device) is call:
                del self._last_call[device]
