"""A DRA driver through every restart: the kubelet's, the machine's and its own."""

import time
from contextlib import aclosing, suppress

from kubeplug.check.harness import Harness
from kubeplug.check.recovery import (
    Recovery,
    judge_recovery,
    restart_kubelet,
    restart_plugin,
    start_again,
    start_again_or_reset,
    stop_in_order,
    wait_for_recovery,
)
from kubeplug.check.scenario import Fail, Skip, Suite, judge, some
from kubeplug.check.scenarios.dra_claims import (
    NEEDS_DEVICES,
    NEEDS_PREPARE,
    DriverClaims,
    book_twice,
    for_each_driver,
    published,
)
from kubeplug.cluster.api import RESOURCE_SLICES, slices_of

SUITE = Suite[Harness]()

_NEEDS_CDI = [*NEEDS_PREPARE, "dra.cdi-names", "dra.sigkill"]
_SLICES_IN_DOUBT = "dra.slices-wiped has already waited for them"


async def _devices(harness: Harness) -> set[tuple[str, str, str]]:
    return {device.key for driver in harness.drivers for device in await published(harness, driver)}


async def _wipe(harness: Harness) -> None:
    harness.note("deleting the node's ResourceSlices")
    await harness.node.cluster.delete_all(RESOURCE_SLICES, fields=slices_of(harness.node.node_name))
    await harness.node.slices.refresh()


async def _slices_back(harness: Harness, count: int, since: float) -> float:
    """Waits until `count` devices are published, and returns the seconds from `since`."""
    node, limit, harness.recovery = harness.node, harness.timeouts.slices, None
    await harness.wait(lambda: len(node.published) >= count or harness.process.ended, limit)
    if (found := len(node.published)) < count:
        when = (
            f"and it {harness.process.fate}" if harness.process.ended else f"{limit:g} s after the slices were deleted"
        )
        raise Fail(f"{found:,} of {count:,} devices are published {when}")
    harness.recovery = time.monotonic() - since
    return harness.clock.since(since)


async def _prepare_again(harness: Harness) -> None:
    """A driver that is registered again is back only if a pod can have its devices."""
    for driver in () if harness.failed.intersection(NEEDS_PREPARE) else harness.drivers:
        with suppress(Skip):
            async with aclosing(DriverClaims(harness, driver)) as claims:
                await claims.try_one(" after the restart")


@SUITE.add(
    "dra.slices-wiped",
    why="The kubelet deletes a node's ResourceSlices, and no pod is scheduled for their devices until they return.",
    fix="Watch your own slices, and create one that is deleted again at once, even just after writing it.",
    needs=NEEDS_DEVICES,
)
async def slices_wiped(harness: Harness) -> str:
    count = len(await _devices(harness))
    harness.findings[_SLICES_IN_DOUBT] = True
    for _ in range(2):  # The second wipe meets slices that have only just been written.
        since = time.monotonic()
        await _wipe(harness)
        judge_recovery(harness, Recovery(await _slices_back(harness, count, since)))
    del harness.findings[_SLICES_IN_DOUBT]
    return "the slices came back, twice"


@SUITE.add(
    "dra.kubelet-restart",
    why="A starting kubelet deletes the slices, and registers only the drivers whose sockets still answer.",
    fix="Keep both sockets open after the first registration, and publish the slices again.",
    needs=["dra.endpoint"],
)
async def kubelet_restart(harness: Harness) -> str:
    count = 0
    if _SLICES_IN_DOUBT not in harness.findings and not harness.failed.intersection(NEEDS_DEVICES):
        with suppress(Skip):
            count = len(await _devices(harness))
    recovery = await wait_for_recovery(harness, since := await restart_kubelet(harness))
    if not count:
        harness.needs_reset = True
        judge_recovery(harness, recovery)
        raise Skip("it registered again, but its slices were missing or slow before, and were not waited for")
    await harness.node.slices.refresh()
    if len(harness.node.published) < count:
        recovery = Recovery(await _slices_back(harness, count, since), recovery.exited)
    await _prepare_again(harness)
    judge_recovery(harness, recovery)
    return "registered again, and the slices came back"


@SUITE.add(
    "dra.sigkill",
    why="After kill -9 or the OOM killer the old sockets are still there, and pods can neither start nor end.",
    fix="Delete stale sockets before listening, and write checkpoints atomically.",
    needs=["dra.endpoint"],
)
async def sigkill(harness: Harness) -> str:
    await harness.kill()
    recovery = await start_again(harness)
    judge(failures=await harness.unreachable_drivers())
    await _prepare_again(harness)
    return judge_recovery(harness, recovery)


@SUITE.add(
    "dra.double-booking-restart",
    why="A driver that forgets its prepared claims when it restarts hands out a device that a container still uses.",
    fix="Record prepared claims on disk before answering, and read them at the start.",
    needs=[*NEEDS_PREPARE, "dra.double-booking", "dra.sigkill"],
)
@for_each_driver
async def double_booking_restart(harness: Harness, claims: DriverClaims) -> str:
    return await book_twice(harness, claims, restart_plugin)


@SUITE.add(
    "dra.cdi-after-restart",
    why="The kubelet restarts a container with the CDI IDs that it has stored, and asks the driver nothing.",
    fix="Keep the specs of prepared claims when the driver starts or stops, and record those claims on disk.",
    needs=_NEEDS_CDI,
)
@for_each_driver
async def cdi_after_restart(harness: Harness, claims: DriverClaims) -> str:
    ids = await claims.cdi_ids(claim := await claims.allocated())
    await harness.terminate(harness.process)
    await start_again(harness)
    await harness.wait(lambda: not harness.runtime.unresolved(ids), harness.timeouts.slow)
    judge(failures=harness.runtime.unresolved(ids))
    judge(failures=harness.runtime.unresolved((await claims.prepare(claim, " after the restart")).cdi_ids))
    await claims.unprepare(claim, " after the restart")
    return "the names still resolve, and the claim can be unprepared"


@SUITE.add(
    "dra.cdi-after-erase",
    why="A reboot erases /var/run/cdi and keeps the driver's checkpoint, so a replayed answer names nothing.",
    fix="Write the claim's CDI spec at every prepare, also when the answer comes from the checkpoint.",
    needs=_NEEDS_CDI,
)
@for_each_driver
async def cdi_after_erase(harness: Harness, claims: DriverClaims) -> str:
    ids = await claims.cdi_ids(claim := await claims.allocated())
    await harness.kill()
    await harness.node.reboot()
    await harness.wait_for_wipe()
    await start_again(harness)
    # Up to 1.36 the kubelet adds the new answer to the one that it has stored.
    again = await claims.prepare(claim, " after the reboot")
    hint = "" if harness.settings.standard_paths else " (only --standard-paths also changes the boot ID)"
    judge(failures=[problem + hint for problem in harness.runtime.unresolved([*ids, *again.cdi_ids])])
    return "the names resolve after the next prepare"


@SUITE.add(
    "dra.stable-names",
    why="An allocated claim names its pool and device for good, so after a change it can never be prepared.",
    fix="Make names from the node and the hardware, never from chance, the time or the order of discovery.",
    needs=NEEDS_DEVICES,
)
async def stable_names(harness: Harness) -> str:
    before = await _devices(harness)
    await harness.kill()
    await _wipe(harness)
    await start_again_or_reset(harness)
    await harness.wait(lambda: len(harness.node.published) >= len(before), harness.timeouts.slices)
    gone = before - {device.key for device in harness.node.published}
    judge(failures=[f"{some(f'{pool}/{name}' for _, pool, name in sorted(gone))} did not return"] if gone else [])
    return "the same names from a new process"


@SUITE.add(
    "dra.sigterm",
    why="A driver that ignores SIGTERM holds up every update, and the kubelet keeps dialling a dead socket.",
    fix="On SIGTERM, delete the registration socket, stop without waiting for the health stream, and exit with 0.",
)
async def sigterm(harness: Harness) -> str:
    return await stop_in_order(harness, list(harness.node.kubelet.plugins.actual))
