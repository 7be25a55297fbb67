"""What a process costs, from /proc."""

import asyncio
import time
from pathlib import Path

from tests.support.processes import thread_files


def _fields(status):
    return dict(line.split(":", 1) for line in status.splitlines())


def resident_mib(pid, field="VmRSS"):
    return int(_fields(Path(f"/proc/{pid}/status").read_text())[field].split()[0]) / 1024


def context_switches(pid):
    """Of all live threads, voluntary or not."""
    threads = [_fields(status) for status in thread_files(pid, "status")]
    return sum(int(thread[f"{kind}_ctxt_switches"]) for thread in threads for kind in ("voluntary", "nonvoluntary"))


def cpu_seconds(pid):
    """Of all threads, also those that have ended, to the nanosecond."""
    return time.clock_gettime(~pid << 3 | 2)  # clock_getcpuclockid(3), which Python lacks.


async def cost_at_rest(pid, seconds):
    await asyncio.sleep(1)
    before = context_switches(pid)
    await asyncio.sleep(seconds)
    return {
        f"context switches in {seconds} idle s": [context_switches(pid) - before],
        "resident memory, MiB": [resident_mib(pid)],
    }
