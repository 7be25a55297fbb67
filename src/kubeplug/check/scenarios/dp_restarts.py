"""A device plugin through every restart: the kubelet's, the machine's and its own."""

import asyncio
import socket
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kubeplug.check.harness import Harness
from kubeplug.check.recovery import (
    SETTLE,
    Recovery,
    judge_recovery,
    reboot_without_admission,
    restart_kubelet,
    start_again,
    start_again_or_reset,
    stop_in_order,
    wait_for_recovery,
)
from kubeplug.check.scenario import Fail, Skip, Suite, Warn, duration, judge, some
from kubeplug.check.scenarios.dp_allocation import allocate_again, spread
from kubeplug.check.scenarios.dp_answers import contents_by_id
from kubeplug.check.sharing import Contents, swaps
from kubeplug.node import Phase

SUITE = Suite[Harness]()

# They put the next restart before, inside and just after a quick plugin's registration.
_BURST_PAUSES = (0, 0.001, 0.1, 0.003, 0.03, 0, 0.01, 0.002)
_ALLOCATION = {"dp.allocate-one", "dp.allocate-repeated", "dp.distinct-devices"}
_UNANSWERED = (Phase.PENDING, "")


def _sockets(harness: Harness) -> list[Path]:
    return [endpoint.path for name in harness.resources if (endpoint := harness.endpoint(name)) and endpoint.path]


async def _judge_return(harness: Harness, recovery: Recovery) -> str:
    await allocate_again(harness, " after the devices were back")
    return judge_recovery(harness, recovery)


@SUITE.add(
    "dp.kubelet-restart",
    why="A starting kubelet deletes every plugin's socket, and has no devices until the plugin registers again.",
    fix="Watch the directory for a new kubelet.sock, then listen on a new socket and register again.",
)
async def kubelet_restart(harness: Harness) -> str:
    recovery = await wait_for_recovery(harness, await restart_kubelet(harness))
    harness.findings["kubelet restart"] = recovery
    return await _judge_return(harness, recovery)


@SUITE.add(
    "dp.restart-burst",
    why="A crash-looping kubelet restarts in the middle of a registration, and one missed restart loses the devices.",
    fix="Watch before registering, retry a Register that fails, and never give up or ignore a restart.",
    needs=["dp.kubelet-restart"],
)
async def restart_burst(harness: Harness) -> str:
    for pause in _BURST_PAUSES:
        await restart_kubelet(harness)
        await asyncio.sleep(pause)
    # On a busy machine the plugin may see the whole burst as one restart, so one more follows its return.
    recoveries = [await wait_for_recovery(harness, await restart_kubelet(harness)) for _ in range(2)]
    return await _judge_return(harness, max(recoveries, key=lambda one: (bool(one.exited), one.seconds)))


@SUITE.add(
    "dp.stream-dropped",
    why="The kubelet can end ListAndWatch without touching any file, and never opens it again.",
    fix="Register again whenever the kubelet's stream ends.",
)
async def stream_dropped(harness: Harness) -> str:
    since = time.monotonic()
    for name in harness.resources:
        harness.node.endpoint(name).drop()
    return await _judge_return(harness, await wait_for_recovery(harness, since))


@SUITE.add(
    "dp.socket-deleted",
    why="A deleted socket is the kubelet's documented sign to register again, and nothing can reach the plugin anew.",
    fix="Watch the plugin's own socket, and when it is gone, listen and register again.",
)
async def socket_deleted(harness: Harness) -> str:
    since, timeout = time.monotonic(), harness.timeouts.wait / 2
    for path in _sockets(harness):
        harness.note(f"deleting {path.name}")
        path.unlink(missing_ok=True)
    if not await harness.wait(
        lambda: harness.process.ended or harness.missing() or not harness.missing(since), timeout
    ):
        harness.needs_reset = True
        raise Warn(f"not noticed in {timeout:g} s; the devices stay for as long as the open stream does")
    return await _judge_return(harness, await wait_for_recovery(harness, since))


@SUITE.add(
    "dp.overlapping-upgrade",
    why="In a rolling update with maxSurge, the old instance's end can take the new one's socket or connection along.",
    fix="Use a new socket name for each registration, delete only your own, and register again when the stream ends.",
)
async def overlapping_upgrade(harness: Harness) -> str:
    old, new = harness.process, await harness.launch()
    await harness.wait_for_start(lambda: not harness.missing(new.started_at))
    await harness.wait(lambda: new.ended, SETTLE)
    if new.ended:
        harness.needs_reset = True
        words = "".join(f": {some([line])}" for line in new.output.lines(1))
        raise Skip(f"a second instance cannot run beside the first, as with a fixed port; it {new.fate}{words}")
    await harness.terminate(old)
    recovery = await wait_for_recovery(harness, time.monotonic(), anew=False)
    if gone := [path.name for path in _sockets(harness) if not path.exists()]:
        harness.needs_reset = True
        if await harness.wait(harness.missing, harness.timeouts.slow):  # It may yet notice, and close its server.
            return await _judge_return(harness, await wait_for_recovery(harness, time.monotonic(), anew=False))
        raise Warn(f"the old instance deleted {some(gone)}, on which the new one serves")
    return await _judge_return(harness, replace(recovery, startup_time=harness.startup))


@SUITE.add(
    "dp.sigkill",
    why="After kill -9 or the OOM killer the old socket is still there, and binding to its name fails.",
    fix="Delete a stale socket before listening, or use a new name each time, and hold no lock that outlives you.",
)
async def sigkill(harness: Harness) -> str:
    await harness.kill()
    return await _judge_return(harness, await start_again(harness))


@SUITE.add(
    "dp.stable-ids",
    why="The kubelet remembers IDs, so after a change it hands out a held device again, and fails pods at a reboot.",
    fix="Make IDs from the hardware, such as a serial number or a port, never from chance, the time or its order.",
)
async def stable_ids(harness: Harness) -> str:
    def listed() -> set[tuple[str, str]]:
        resources = harness.node.kubelet.devices.state.resources
        return {(name, id) for name in harness.resources for id in resources[name].listed_health}

    if not (before := listed()):
        raise Skip("no device was listed")
    given = await _sample_contents(harness)
    await harness.kill()
    await start_again_or_reset(harness)
    judge(failures=[f"{name} no longer has {id!r}" for name, id in sorted(before - listed())])
    now = await _sample_contents(harness)
    judge(failures=[f"{name}: {swap}" for name in given for swap in swaps(given[name], now.get(name, {}))])
    return "the same IDs from a new process"


async def _sample_contents(harness: Harness) -> dict[str, dict[str, Contents]]:
    found = {}
    for name in harness.resources:
        if not (_ALLOCATION & harness.failed or harness.settings.is_shared(name)):
            with suppress(Fail):  # Other scenarios judge that.
                found[name] = await contents_by_id(harness, name, spread(sorted(harness.healthy(name)), 16))
    return found


@SUITE.add(
    "dp.sigterm",
    why="A plugin that ignores SIGTERM holds up every update for the pod's grace period, and dead sockets pile up.",
    fix="On SIGTERM, stop serving without waiting for ListAndWatch to end, delete the socket and exit with 0.",
)
async def sigterm(harness: Harness) -> str:
    return await stop_in_order(harness, _sockets(harness))


@SUITE.add(
    "dp.start-before-kubelet",
    why="At boot a plugin can start before the kubelet's socket exists or accepts.",
    fix="Wait for kubelet.sock, and retry Register until it succeeds.",
)
async def start_before_kubelet(harness: Harness) -> str:
    await harness.reset()
    await harness.node.stop_kubelet()
    harness.node.layout.kubelet_socket.unlink(missing_ok=True)
    process = await harness.launch()
    await harness.wait_for_start()
    harness.note("kubelet.sock exists, and refuses connections")
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.bind(str(harness.node.layout.kubelet_socket))
    await harness.wait(lambda: process.ended, SETTLE)
    await harness.node.start_kubelet()
    recovery = await wait_for_recovery(harness, harness.node.kubelet_started_at)
    return await _judge_return(harness, replace(recovery, startup_time=harness.startup))


@SUITE.add(
    "dp.reboot",
    why="After a reboot the kubelet admits pods 0.9 s after it starts, and fails for good those with no device yet.",
    fix="Register as soon as kubelet.sock appears, and run before the kubelet as a host service, or move to DRA.",
    needs=["dp.allocate-one"],
)
async def reboot(harness: Harness) -> str:
    node = harness.node
    for name in harness.healthy_by_resource():
        node.submit({name: 1})
    harness.needs_reset = True
    timeout = (
        harness.timeouts.slow if {"dp.preferred-allocation", "dp.pre-start"} & harness.failed else harness.timeouts.wait
    )
    await harness.wait(lambda: all(pod.phase is not Phase.PENDING or pod.reason for pod in node.pods), timeout)
    # A pod that is admitted and cannot start is at the same risk as one that runs.
    if refused := [pod for pod in node.pods if pod.phase is Phase.FAILED or (pod.phase, pod.reason) == _UNANSWERED]:
        raise Skip(f"no pod was admitted before the reboot: {some(pod.message or 'no answer' for pod in refused)}")
    await reboot_without_admission(harness)
    left = node.timers.admission_delay - harness.clock.since(node.kubelet_started_at)
    await harness.clock.sleep(left)  # All of it, as a plugin may list its devices and then register again.
    node.kubelet.workers.resume(0)
    # A hanging PreStartContainer comes after admission.
    await harness.wait(lambda: all(pod.phase is not Phase.PENDING for pod in node.pods), harness.timeouts.slow)
    if failed := [pod for pod in node.pods if pod.phase is Phase.FAILED]:
        raise Fail(f"the pod failed with {failed[0].reason}: {some(pod.message for pod in failed)}")
    if listed := [one.lists[0].time for name in harness.resources if (one := harness.endpoint(name))]:
        harness.recovery = max(listed) - node.kubelet_started_at
    return f"listed within the {duration(node.timers.admission_delay)} before admission"
