"""Task lifetimes: when one of these returns, its tasks are gone."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")


async def finish(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Waits for all of `tasks`, and holds back the caller's own cancellation until then."""
    interruption = None
    while pending := [task for task in tasks if not task.done()]:
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError as cancelled:
            interruption = cancelled
    if interruption:
        raise interruption


async def to_the_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs it to its end even if the caller is cancelled. That cancellation is raised afterwards."""
    await finish([task := asyncio.create_task(coroutine)])
    return task.result()


async def stop(*tasks: asyncio.Future[Any]) -> None:
    """Cancels `tasks`, waits for them, and discards their outcomes."""
    for task in tasks:
        task.cancel()
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await finish(tasks)


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Returns the outcome of whichever ends first; ties go to the earlier argument. The rest are stopped."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await stop(*tasks)


Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]


@asynccontextmanager
async def background(*coroutines: Coroutine[Any, Any, Any]) -> AsyncIterator[Spawn]:
    """Runs tasks for as long as the block, and gives a function that starts more.

    A task that fails interrupts the block. A lone exception is raised as it is, not in a group.
    """
    running: set[asyncio.Task[Any]] = set()

    def spawn(coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        try:
            task = group.create_task(coroutine)
        except RuntimeError:  # The block is ending. An error would take the place of its caller's cancellation.
            coroutine.close()
            (task := asyncio.create_task(forever())).cancel()
        running.add(task)
        task.add_done_callback(running.discard)
        return task

    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                spawn(coroutine)
            yield spawn
            for task in running:
                task.cancel()
        return
    except BaseExceptionGroup as failures:
        if len(failures.exceptions) > 1:
            raise
        failure = failures.exceptions[0]
    raise failure


@asynccontextmanager
async def move_on_after(seconds: float | None) -> AsyncIterator[None]:
    """Leaves the block without an error when the time is up. None means no limit."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            yield


async def forever() -> NoReturn:
    """Waits until it is cancelled."""
    while True:
        await asyncio.Event().wait()


class OpenBlock(Generic[T]):
    """An `async with` block that one task may enter and another leave. It runs in a task of its own."""

    def __init__(self, value: T, task: asyncio.Task[None], leave: asyncio.Event) -> None:
        self.value = value
        self.task = task
        self._leave = leave

    async def release(self) -> None:
        """Leaves the block, and raises what failed inside it."""
        self._leave.set()
        await finish([self.task])
        self.task.result()


async def hold(block: AbstractAsyncContextManager[T], spawn: Spawn = asyncio.create_task) -> OpenBlock[T]:
    """Enters a block. A failure to is raised here. A later one fails the task, and so reaches `spawn`'s group."""
    entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    leave = asyncio.Event()

    async def stay() -> None:
        try:
            async with block as value:
                entered.set_result(value)
                await leave.wait()
        except Exception as error:
            if entered.done():
                raise
            entered.set_exception(error)

    task = spawn(stay())
    task.add_done_callback(lambda _: entered.cancel())
    try:
        await asyncio.wait([entered])
    except asyncio.CancelledError:
        await stop(task, entered)
        raise
    if entered.cancelled() or entered.exception():
        await finish([task])
    return OpenBlock(entered.result(), task, leave)
