"""An event loop on a thread of its own, for tests that are not async."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kubeplug.errors import KubeplugError

T = TypeVar("T")

_CANCEL_TIMEOUT = 5.0


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kubeplug-node", daemon=True)
        self._thread.start()

    def get(self, function: Callable[[], T]) -> T:
        """Calls a plain function on the loop."""
        __tracebackhide__ = True
        if threading.current_thread() is self._thread:  # A condition of `wait_for`.
            return function()

        async def call() -> T:
            return function()

        return self.run(call)

    def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Awaits a function's result on the loop."""
        __tracebackhide__ = True
        if threading.current_thread() is self._thread:
            raise RuntimeError("a condition or an async hook may read the node, but cannot wait for it")
        if self._loop.is_closed():
            raise RuntimeError("the node has been closed; use it inside its test or its `with` block")

        async def call() -> T:
            return await function()

        future: Future[T] = asyncio.run_coroutine_threadsafe(call(), self._loop)
        try:
            return future.result()
        except KubeplugError as error:
            raise error.with_traceback(None) from None  # The message says it all, and the frames are asyncio's.
        finally:
            future.cancel()  # After Ctrl-C, or a test's timeout.

    def close(self) -> list[str]:
        """Ends the loop, and describes each task that was still on it."""
        try:
            return self.run(self._cancel_leaked_tasks)
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _cancel_leaked_tasks(self) -> list[str]:
        await self._loop.shutdown_asyncgens()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        if tasks:  # One that has just been cancelled is no leak.
            _, tasks = await asyncio.wait(tasks, timeout=_CANCEL_TIMEOUT if all(t.cancelling() for t in tasks) else 0)
        leaks = sorted(map(_describe, tasks))
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_CANCEL_TIMEOUT)
        await self._loop.shutdown_default_executor()
        return leaks


def _describe(task: asyncio.Task[Any]) -> str:
    coroutine = task.get_coro()
    if inspect.iscoroutine(coroutine) and (frame := coroutine.cr_frame):
        return f"{coroutine.__qualname__}() at {frame.f_code.co_filename}:{frame.f_lineno}"
    return repr(task)
