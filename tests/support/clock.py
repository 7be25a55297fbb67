"""Lets hours pass on the running event loop in a moment."""

import asyncio
import threading
import time
from unittest.mock import patch

HOUR = 3600


class _Time:
    """Stands in for the module `time` where event loops read it. It only ever gets further ahead."""

    ahead = 0.0
    get_clock_info = staticmethod(time.get_clock_info)

    def monotonic(self):
        return time.monotonic() + self.ahead


_time = asyncio.base_events.time = _Time()


async def pass_time(seconds):
    """Returns once `seconds` have passed on the loop's clock, which jumps to the next timer whenever all is idle.

    Idle means that no descriptor is ready and no hook is on a thread, so every peer must run on this loop.
    """
    loop = asyncio.get_running_loop()
    select = loop._selector.select

    def select_or_jump(timeout):
        if any(thread.name.startswith("kubeplug-") for thread in threading.enumerate()):
            return select(timeout if timeout == 0 else 0.001)
        if not (ready := select(0)):
            _time.ahead += timeout
        return ready

    with patch.object(loop._selector, "select", select_or_jump):
        await asyncio.sleep(seconds)
