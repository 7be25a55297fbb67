"""A DRA driver through every restart: the kubelet's, the machine's and its own."""

import time
from contextlib import suppress

from kubeplug.check.harness import Bench
from kubeplug.check.recovery import (
    Comeback,
    come_back,
    judge_comeback,
    restart_kubelet,
    start_again,
    start_again_somehow,
    stop_in_order,
)
from kubeplug.check.scenario import Fail, Skip, Suite, judge, some
from kubeplug.check.scenarios.dra_claims import NEEDS_DEVICES, NEEDS_PREPARE, Claims, for_each_driver, published
from kubeplug.cluster.api import RESOURCE_SLICES, slices_of

SUITE = Suite()

_NEEDS_CDI = [*NEEDS_PREPARE, "dra.cdi-names", "dra.sigkill"]
_SLICES_IN_DOUBT = "dra.slices-wiped has already waited for them"


async def _devices(bench: Bench) -> set[tuple[str, str, str]]:
    return {device.key for driver in bench.drivers for device in await published(bench, driver)}


async def _wipe(bench: Bench) -> None:
    bench.note("deleting the node's ResourceSlices")
    await bench.node.cluster.delete_all(RESOURCE_SLICES, fields=slices_of(bench.node.node_name))
    await bench.node.slices.refresh()


async def _slices_back(bench: Bench, count: int, since: float) -> float:
    """Seconds from `since`."""
    node, limit, bench.recovery = bench.node, bench.limits.slices, None
    await bench.wait(lambda: len(node.published) >= count or bench.process.ended, limit)
    if (found := len(node.published)) < count:
        when = f"and it {bench.process.fate}" if bench.process.ended else f"{limit:g} s after the slices were deleted"
        raise Fail(f"{found:,} of {count:,} devices are published {when}")
    bench.recovery = time.monotonic() - since
    return bench.recovery


@SUITE.add(
    "dra.slices-wiped",
    why="The kubelet deletes a node's ResourceSlices, and no pod is scheduled for their devices until they return.",
    fix="Watch your own slices, and create one that is deleted again at once, even just after writing it.",
    needs=NEEDS_DEVICES,
)
async def slices_wiped(bench: Bench) -> str:
    count = len(await _devices(bench))
    bench.findings[_SLICES_IN_DOUBT] = True
    for _ in range(2):  # The second wipe meets slices that have only just been written.
        since = time.monotonic()
        await _wipe(bench)
        judge_comeback(bench, Comeback(await _slices_back(bench, count, since)))
    del bench.findings[_SLICES_IN_DOUBT]
    return "the slices came back, twice"


@SUITE.add(
    "dra.kubelet-restart",
    why="A starting kubelet deletes the slices, and registers only the drivers whose sockets still answer.",
    fix="Keep both sockets open after the first registration, and publish the slices again.",
    needs=["dra.endpoint"],
)
async def kubelet_restart(bench: Bench) -> str:
    count = 0
    if _SLICES_IN_DOUBT not in bench.findings and not bench.failed.intersection(NEEDS_DEVICES):
        with suppress(Skip):
            count = len(await _devices(bench))
    comeback = await come_back(bench, since := await restart_kubelet(bench))
    if not count:
        bench.spoiled = True
        judge_comeback(bench, comeback)
        raise Skip("it registered again, but its slices were missing or slow before, and were not waited for")
    await bench.node.slices.refresh()
    if len(bench.node.published) < count:
        comeback = Comeback(await _slices_back(bench, count, since), comeback.exited)
    judge_comeback(bench, comeback)
    return "registered again, and the slices came back"


@SUITE.add(
    "dra.sigkill",
    why="After kill -9 or the OOM killer the old sockets are still there, and pods can neither start nor end.",
    fix="Delete stale sockets before listening, and write checkpoints atomically.",
    needs=["dra.endpoint"],
)
async def sigkill(bench: Bench) -> str:
    await bench.kill()
    comeback = await start_again(bench)
    judge(failures=await bench.unreachable_drivers())
    return judge_comeback(bench, comeback)


@SUITE.add(
    "dra.cdi-after-restart",
    why="The kubelet restarts a container with the CDI IDs that it has stored, and asks the driver nothing.",
    fix="Keep the specs of prepared claims when the driver starts or stops, and record those claims on disk.",
    needs=_NEEDS_CDI,
)
@for_each_driver
async def cdi_after_restart(bench: Bench, claims: Claims) -> str:
    ids = await claims.cdi_ids(claim := await claims.allocated())
    await bench.terminate(bench.process)
    await start_again(bench)
    await bench.wait(lambda: not bench.unresolved(ids), bench.limits.slow)
    judge(failures=bench.unresolved(ids))
    judge(failures=bench.unresolved((await claims.prepare(claim, " after the restart")).cdi_ids))
    await claims.unprepare(claim, " after the restart")
    return "the names still resolve, and the claim can be unprepared"


@SUITE.add(
    "dra.cdi-after-erase",
    why="A reboot erases /var/run/cdi and keeps the driver's checkpoint, so a replayed answer names nothing.",
    fix="Write the claim's CDI spec at every prepare, also when the answer comes from the checkpoint.",
    needs=_NEEDS_CDI,
)
@for_each_driver
async def cdi_after_erase(bench: Bench, claims: Claims) -> str:
    ids = await claims.cdi_ids(claim := await claims.allocated())
    await bench.kill()
    await bench.node.reboot()
    await start_again(bench)
    # Up to 1.36 the kubelet adds the new answer to the one that it has stored.
    again = await claims.prepare(claim, " after the reboot")
    hint = "" if bench.settings.standard_paths else " (only --standard-paths also changes the boot ID)"
    judge(failures=[problem + hint for problem in bench.unresolved([*ids, *again.cdi_ids])])
    return "the names resolve after the next prepare"


@SUITE.add(
    "dra.stable-names",
    why="An allocated claim names its pool and device for good, so after a change it can never be prepared.",
    fix="Make names from the node and the hardware, never from chance, the time or the order of discovery.",
    needs=NEEDS_DEVICES,
)
async def stable_names(bench: Bench) -> str:
    before = await _devices(bench)
    await bench.kill()
    await _wipe(bench)
    await start_again_somehow(bench)
    await bench.wait(lambda: len(bench.node.published) >= len(before), bench.limits.slices)
    gone = before - {device.key for device in bench.node.published}
    judge(failures=[f"{some(f'{pool}/{name}' for _, pool, name in sorted(gone))} did not return"] if gone else [])
    return "the same names from a new process"


@SUITE.add(
    "dra.sigterm",
    why="A driver that ignores SIGTERM holds up every update, and the kubelet keeps dialling a dead socket.",
    fix="On SIGTERM, delete the registration socket, stop without waiting for the health stream, and exit with 0.",
)
async def sigterm(bench: Bench) -> str:
    return await stop_in_order(bench, list(bench.node.kubelet.plugins.actual))
