import asyncio
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from kubeplug.check.clock import Clock
from kubeplug.system.tasks import background

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="this kernel counts no waits")

COMPUTE = "end = time.process_time() + 0.1\nwhile time.process_time() < end: pass"
POLL = "end = time.monotonic() + 1\nwhile time.monotonic() < end: time.sleep(0.02)"


@contextmanager
def on_one_cpu(script):
    """Gives a program that is ready, and runs the script when a line comes."""
    prelude = (
        f"import os, time\nos.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\nprint(flush=True)\ninput()\n"
    )
    command = sys.executable, "-ISc", f"{prelude}{script}\nprint(flush=True)\ninput()"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


async def seconds_beside_a_busy_program(script):
    """On the clock, and on the wall."""
    with on_one_cpu("while True: pass") as busy, on_one_cpu(f"os.nice(8)\n{script}") as plugin:
        clock = Clock(lambda: [plugin.pid], lambda: None)
        clock.notice_new_process()
        async with background(clock.run()):
            start = time.monotonic()
            for process in busy, plugin:
                process.stdin.write(b"\n")
            await asyncio.to_thread(plugin.stdout.readline)
            return clock.since(start), time.monotonic() - start


async def test_waiting_for_a_cpu_does_not_count_and_computing_does():
    counted, wall = await seconds_beside_a_busy_program(COMPUTE)
    assert 0.09 < counted < wall / 2


async def test_a_plugin_whose_turns_are_cut_short_still_computes():
    yielding = "end = time.process_time() + 0.005\nwhile time.process_time() < end: os.sched_yield()"
    counted, wall = await seconds_beside_a_busy_program(yielding)
    assert counted < wall / 2


async def test_a_busy_machine_does_not_excuse_a_plugin_that_sleeps():
    counted, wall = await seconds_beside_a_busy_program(POLL)
    assert 0.6 < counted <= wall
