"""Runs code that may block forever: aside from the event loop, or with a deadline where there is no loop."""

import asyncio
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


async def in_daemon_thread(function: Callable[[], T], name: str) -> T:
    """Like `asyncio.to_thread`, but a hung call neither fills a pool nor keeps the process from exiting."""
    loop = asyncio.get_running_loop()
    done = asyncio.Event()
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> Any:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    await done.wait()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


class Overdue(BaseException):
    """No `Exception`, so that the code which it interrupts does not handle it."""


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Raises `Overdue` when the time is up.

    The main thread is interrupted, since some modules can be imported only there. That cannot end a call into a C
    library. Any other thread leaves the function to a thread of its own.
    """
    if threading.current_thread() is threading.main_thread():
        return _interrupted(seconds, function)
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="kubeplug-load", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise Overdue
    return outcome.result()


def _interrupted(seconds: float, function: Callable[[], T]) -> T:
    def interrupt(*_: object) -> None:
        raise Overdue

    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return function()
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        if signal.getsignal(signal.SIGALRM) is interrupt:
            signal.signal(signal.SIGALRM, handler)
