"""What a device plugin holds on to, over many restarts of the kubelet."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise

from kubeplug.check.harness import Harness
from kubeplug.check.process import ProcessUsage
from kubeplug.check.recovery import SETTLE, restart_kubelet
from kubeplug.check.scenario import Fail, Skip, Suite, Warn

SUITE = Suite[Harness]()

_ROUND = 15
_ROUNDS = 3  # The first one only warms up pools and heaps.
_NEEDS = ["dp.kubelet-restart"]
_ALLOWED = {"descriptors": 0.4, "threads": 0.4, "memory": 256 * 1024}
"""Growth for each restart."""


def _leaks(usages: Sequence[ProcessUsage], measure: str) -> bool:
    """A leak grows in every round. A pool or a heap levels off."""
    values = [getattr(usage, measure) for usage in usages]
    return all(after - before > _ALLOWED[measure] * _ROUND for before, after in pairwise(values))


async def _soak(harness: Harness) -> Sequence[ProcessUsage]:
    """The usage after each round. It runs once for all three scenarios."""
    if _soak not in harness.findings:
        try:
            harness.findings[_soak] = await _measure(harness)
        except (Fail, Skip) as verdict:
            harness.findings[_soak], harness.needs_reset = str(verdict), True
            raise
    if isinstance(found := harness.findings[_soak], str):
        raise Skip(found)
    return list(found)


async def _measure(harness: Harness) -> list[ProcessUsage]:
    longest_round = harness.timeouts.wait / 2
    too_slow = Skip(f"it recovers too slowly for {_ROUND} restarts in {longest_round:g} s")
    if (known := harness.findings.get("kubelet restart")) and known.seconds > harness.timeouts.slow / 2:
        raise too_slow

    async def one_round() -> ProcessUsage:
        began = time.monotonic()
        for _ in range(_ROUND):
            await _restart(harness)
            if harness.clock.has_passed(longest_round, began):
                raise too_slow
        await harness.clock.sleep(SETTLE)
        try:
            return harness.process.usage()
        except PermissionError:
            raise Skip("this user may not look at the plugin in /proc") from None

    usages = [await one_round() for _ in range(_ROUNDS)]
    if any(_leaks(usages, measure) for measure in _ALLOWED):
        # Old handlers may only be waiting for a timeout, after which their threads and memory are used again.
        await harness.clock.sleep(harness.timeouts.slow * 3)
        usages.append(await one_round())
    return usages


async def _restart(harness: Harness) -> None:
    since = await restart_kubelet(harness)
    if not await harness.wait(lambda: harness.process.ended or not harness.missing(since)):
        raise Fail(f"not back {harness.timeouts.wait:g} s after one of many restarts: {harness.trouble(since)}")
    if harness.process.ended:
        raise Skip(f"it {harness.process.fate} at a restart, so no process lives long enough to be measured")


async def _judge(harness: Harness, measure: str, show: Callable[[int], str] = str) -> str:
    usages = await _soak(harness)
    text = f"{', '.join(show(getattr(usage, measure)) for usage in usages)}, after every {_ROUND} restarts"
    if _leaks(usages, measure):
        raise Warn(text)
    return text


@SUITE.add(
    "dp.leak-descriptors",
    why="A plugin that keeps a descriptor at every restart ends up unable to open its socket.",
    fix="Close the listener, the watcher and the connection to kubelet.sock before registering again.",
    needs=_NEEDS,
)
async def leak_descriptors(harness: Harness) -> str:
    return await _judge(harness, "descriptors")


@SUITE.add(
    "dp.leak-threads",
    why="Stream handlers that outlive their kubelet pile up, and can swallow the health updates of the live one.",
    fix="End a ListAndWatch handler when its stream is cancelled, and stop the old server's workers.",
    needs=_NEEDS,
)
async def leak_threads(harness: Harness) -> str:
    return await _judge(harness, "threads")


@SUITE.add(
    "dp.leak-memory",
    why="A plugin's memory limit is small, and one that grows at every restart is killed by it.",
    fix="Let go of the old server, its streams and its device lists before registering again.",
    needs=_NEEDS,
)
async def leak_memory(harness: Harness) -> str:
    return await _judge(harness, "memory", lambda size: f"{size / 2**20:.1f} MiB")
