"""Waiting for a plugin to come back, and judging how it did."""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kubeplug.check.harness import Harness
from kubeplug.check.scenario import Fail, Warn, duration, judge
from kubeplug.node import WaitTimeout

_NEVER = 1e9

SETTLE = 0.2
"""A plugin counts as back once it has stayed for this long: the end of an old stream can undo a registration."""


@dataclass(frozen=True)
class Recovery:
    seconds: float
    """On the harness's clock."""
    exited: str = ""
    """How the process ended, if it had to be started again."""
    startup_time: float = 0.0
    """Time that does not count as slow."""


async def wait_for_recovery(
    harness: Harness, since: float, *, anew: bool = True, seconds: float | None = None
) -> Recovery:
    """Waits until the plugin serves as at first. With `anew`, connections from before `since` do not count.

    A plugin that exits is started again once, as its pod would be.
    """
    registered_after, exited = since if anew else 0.0, ""
    # A plugin that has already stayed away for a whole wait is not one that merely retries slowly.
    limit = seconds or harness.timeouts.wait / (2 if "dp.kubelet-restart" in harness.failed else 1)
    clock, began, allowed, extended = harness.clock, time.monotonic(), limit, False

    def gone() -> bool:
        return harness.process.ended or bool(harness.missing(registered_after))

    while True:
        await harness.wait(lambda: harness.process.ended or not gone(), allowed - clock.since(began))
        back_at = time.monotonic()
        if not gone() and not await harness.wait(gone, SETTLE):
            harness.recovery = back_at - since
            return Recovery(clock.between(since, back_at), exited)
        if harness.process.ended:
            if exited:
                raise Fail(f"it {exited}, and {harness.process.fate} when it was started again")
            exited, limit = harness.process.fate, harness.timeouts.start
            await harness.launch()
            began, allowed = time.monotonic(), limit
        elif clock.has_passed(allowed, began) and not extended and harness.dialling():
            # The plugin can only try again once the kubelet has given up on a socket that it wiped.
            await harness.wait(lambda: not harness.dialling(), harness.node.timers.dial)
            extended, began, allowed = True, time.monotonic(), harness.timeouts.slow
            limit = round(clock.since(since) + allowed)
        elif clock.has_passed(allowed, began):
            raise Fail(f"not back after {limit:g} s: {harness.trouble(registered_after)}")


def judge_recovery(harness: Harness, recovery: Recovery) -> str:
    if recovery.exited:
        raise Warn(f"it {recovery.exited} and had to be started again, which the kubelet delays by up to 5 minutes")
    if recovery.seconds > harness.timeouts.slow + recovery.startup_time:
        raise Warn(f"back only after {duration(recovery.seconds)}; pods that arrive meanwhile are rejected or wait")
    return "the devices came back" if any(harness.resources.values()) else "registered again"


async def start_again(harness: Harness) -> Recovery:
    """Starts the plugin again on the same node, with whatever the ended process left there."""
    await harness.launch()
    recovery = await wait_for_recovery(harness, harness.process.started_at, seconds=harness.timeouts.start)
    return replace(recovery, startup_time=harness.startup * 2)


async def start_again_or_reset(harness: Harness) -> None:
    """Starts the plugin again on the same node, where it may have kept its state, or failing that on a new one."""
    if not harness.failed & {"dp.sigkill", "dra.sigkill"}:
        with suppress(Fail):
            await start_again(harness)
    harness.needs_reset |= harness.process.ended or bool(harness.missing())
    await harness.ensure_serving()
    harness.recovery = None


async def restart_plugin(harness: Harness) -> None:
    """As in an update of its DaemonSet."""
    await harness.terminate(harness.process)
    await start_again(harness)
    harness.recovery = None


async def reboot_with_plugin(harness: Harness) -> None:
    """Pods are admitted again only once the plugin is back, since that race has a scenario of its own."""
    await harness.kill()
    await reboot_without_admission(harness)
    await start_again(harness)
    harness.recovery = None
    harness.node.kubelet.workers.resume(0)


async def reboot_without_admission(harness: Harness) -> None:
    """The node would time its admission by the wall clock, so the caller begins it, with `workers.resume`."""
    with suppress(WaitTimeout):
        await harness.node.reboot(admission_delay=_NEVER, timeout=0)
    await harness.wait_for_wipe()


async def restart_kubelet(harness: Harness) -> float:
    """Restarts the kubelet, and returns the time at which the new one started."""
    await harness.node.stop_kubelet()
    await harness.node.start_kubelet()
    await harness.wait_for_wipe()
    return harness.node.kubelet_started_at


async def stop_in_order(harness: Harness, sockets: Sequence[Path]) -> str:
    process, since = harness.process, time.monotonic()
    harness.needs_reset = True
    if not await harness.terminate(process):
        raise Warn(f"still running {harness.timeouts.wait:g} s after SIGTERM")
    if process.lacked_handler:
        raise Warn(
            "its first process has no handler for SIGTERM, so in a container it ignores the signal, and is killed "
            "at the end of the grace period; a shell script must start the plugin with `exec`"
        )
    seconds = harness.clock.since(since)
    problems = [f"it left {path.name} behind" for path in sockets if path.exists()]
    if process.status not in (0, -signal.SIGTERM, 128 + signal.SIGTERM):
        problems.insert(0, f"it {process.fate}")
    if seconds > harness.timeouts.wait / 2:
        problems.append(f"it took {duration(seconds)} to end")
    judge(warnings=problems)
    return f"ended in {duration(seconds)}, and left no socket"
