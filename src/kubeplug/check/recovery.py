"""Waiting for a plugin to come back, and judging how it did."""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kubeplug.check.harness import Bench
from kubeplug.check.scenario import Fail, Warn, duration, judge

SETTLE = 0.2
"""A plugin counts as back once it has stayed for this long: the end of an old stream can undo a registration."""


@dataclass(frozen=True)
class Comeback:
    seconds: float
    exited: str = ""
    """How the process ended, if it had to be started again."""
    allowance: float = 0.0
    """Time that does not count as slow."""


async def come_back(bench: Bench, since: float, *, anew: bool = True, seconds: float | None = None) -> Comeback:
    """A plugin that exits is started again once, as its pod would be. With `anew`, old connections do not count."""
    registered_after, exited = since if anew else 0.0, ""
    # A plugin that has already stayed away for a whole wait is not one that merely retries slowly.
    limit = seconds or bench.limits.wait / (2 if "dp.kubelet-restart" in bench.failed else 1)
    deadline, extended = time.monotonic() + limit, False

    def gone() -> bool:
        return bench.process.ended or bool(bench.missing(registered_after))

    while True:
        await bench.wait(lambda: bench.process.ended or not gone(), deadline - time.monotonic())
        back_at = time.monotonic()
        if not gone() and not await bench.wait(gone, SETTLE):
            bench.recovery = back_at - since
            return Comeback(bench.recovery, exited)
        if bench.process.ended:
            if exited:
                raise Fail(f"it {exited}, and {bench.process.fate} when it was started again")
            exited, limit = bench.process.fate, bench.limits.start
            await bench.launch()
            deadline = time.monotonic() + limit
        elif time.monotonic() >= deadline and not extended and bench.dialling():
            # The plugin can only try again once the kubelet has given up on a socket that it wiped.
            await bench.wait(lambda: not bench.dialling(), bench.node.timers.dial)
            extended, deadline = True, time.monotonic() + bench.limits.slow
            limit = round(deadline - since)
        elif time.monotonic() >= deadline:
            raise Fail(f"not back after {limit:g} s: {bench.trouble(registered_after)}")


def judge_comeback(bench: Bench, comeback: Comeback) -> str:
    if comeback.exited:
        raise Warn(f"it {comeback.exited} and had to be started again, which the kubelet delays by up to 5 minutes")
    if comeback.seconds > bench.limits.slow + comeback.allowance:
        raise Warn(f"back only after {duration(comeback.seconds)}; pods that arrive meanwhile are rejected or wait")
    return "the devices came back" if any(bench.resources.values()) else "registered again"


async def start_again(bench: Bench) -> Comeback:
    """After the process has ended, with whatever it left on the node."""
    await bench.launch()
    comeback = await come_back(bench, bench.process.started_at, seconds=bench.limits.start)
    return replace(comeback, allowance=bench.startup * 2)


async def start_again_somehow(bench: Bench) -> None:
    """On the same node, where the plugin may have kept what it needs. Failing that, on a new one."""
    if not bench.failed & {"dp.sigkill", "dra.sigkill"}:
        with suppress(Fail):
            await start_again(bench)
    await bench.ready()
    bench.recovery = None


async def restart_kubelet(bench: Bench) -> float:
    """Returns when the new one started."""
    await bench.node.stop_kubelet()
    await bench.node.start_kubelet()
    return bench.node.kubelet_started_at


async def stop_in_order(bench: Bench, sockets: Sequence[Path]) -> str:
    process, since = bench.process, time.monotonic()
    bench.spoiled = True
    if not await bench.terminate(process):
        raise Warn(f"still running {bench.limits.wait:g} s after SIGTERM")
    seconds = time.monotonic() - since
    problems = [f"it left {path.name} behind" for path in sockets if path.exists()]
    if process.status not in (0, -signal.SIGTERM, 128 + signal.SIGTERM):
        problems.insert(0, f"it {process.fate}")
    if seconds > bench.limits.wait / 2:
        problems.append(f"it took {duration(seconds)} to end")
    judge(warnings=problems)
    return f"ended in {duration(seconds)}, and left no socket"
