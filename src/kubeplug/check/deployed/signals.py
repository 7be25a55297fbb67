"""Turns SIGINT, SIGTERM and SIGHUP into a cancellation, after which the clean-up may take as long as it needs."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any


def run_until_interrupted(work: Coroutine[Any, Any, None], tell: Callable[[], None]) -> None:
    """Only a second SIGINT kills: a closing terminal and a process group's end often send their signal twice."""

    async def supervise() -> None:
        loop = asyncio.get_running_loop()
        task, received = loop.create_task(work), []

        def interrupt(number: signal.Signals) -> None:
            if number is signal.SIGINT:
                signal.signal(number, signal.SIG_DFL)
            received.append(number)
            if len(received) == 1:
                task.cancel()
                tell()

        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # As under nohup.
                loop.add_signal_handler(number, interrupt, number)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    asyncio.run(supervise())
