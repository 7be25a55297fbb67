"""A device plugin through every restart: the kubelet's, the machine's and its own."""

import asyncio
import socket
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kubeplug.check.harness import Bench
from kubeplug.check.recovery import (
    SETTLE,
    come_back,
    judge_comeback,
    restart_kubelet,
    start_again,
    start_again_somehow,
    stop_in_order,
)
from kubeplug.check.scenario import Fail, Skip, Suite, Warn, duration, judge, some
from kubeplug.check.scenarios.dp_allocation import allocate
from kubeplug.node import Phase, WaitTimeout

SUITE = Suite()

# They put the next restart before, inside and just after a quick plugin's registration.
_BURST_PAUSES = (0, 0.001, 0.1, 0.003, 0.03, 0, 0.01, 0.002)
_UNANSWERED = (Phase.PENDING, "")


def _sockets(bench: Bench) -> list[Path]:
    return [endpoint.path for name in bench.resources if (endpoint := bench.endpoint(name)) and endpoint.path]


@SUITE.add(
    "dp.kubelet-restart",
    why="A starting kubelet deletes every plugin's socket, and has no devices until the plugin registers again.",
    fix="Watch the directory for a new kubelet.sock, then listen on a new socket and register again.",
)
async def kubelet_restart(bench: Bench) -> str:
    comeback = await come_back(bench, await restart_kubelet(bench))
    bench.findings["kubelet restart"] = comeback
    for name in () if {"dp.allocate-one", "dp.allocate-repeated"} & bench.failed else bench.resources:
        if ids := bench.healthy(name)[:1]:
            await allocate(bench, name, ids, " after the restart")
    return judge_comeback(bench, comeback)


@SUITE.add(
    "dp.restart-burst",
    why="A crash-looping kubelet restarts in the middle of a registration, and one missed restart loses the devices.",
    fix="Watch before registering, retry a Register that fails, and never give up or ignore a restart.",
    needs=["dp.kubelet-restart"],
)
async def restart_burst(bench: Bench) -> str:
    for pause in _BURST_PAUSES:
        await restart_kubelet(bench)
        await asyncio.sleep(pause)
    return judge_comeback(bench, await come_back(bench, await restart_kubelet(bench)))


@SUITE.add(
    "dp.stream-dropped",
    why="The kubelet can end ListAndWatch without touching any file, and never opens it again.",
    fix="Register again whenever the kubelet's stream ends.",
)
async def stream_dropped(bench: Bench) -> str:
    since = time.monotonic()
    for name in bench.resources:
        bench.node.endpoint(name).drop()
    return judge_comeback(bench, await come_back(bench, since))


@SUITE.add(
    "dp.socket-deleted",
    why="A deleted socket is the kubelet's documented sign to register again, and nothing can reach the plugin anew.",
    fix="Watch the plugin's own socket, and when it is gone, listen and register again.",
)
async def socket_deleted(bench: Bench) -> str:
    since, patience = time.monotonic(), bench.limits.wait / 2
    for path in _sockets(bench):
        bench.note(f"deleting {path.name}")
        path.unlink(missing_ok=True)
    if not await bench.wait(lambda: bench.process.ended or bench.missing() or not bench.missing(since), patience):
        bench.spoiled = True
        raise Warn(f"not noticed in {patience:g} s; the devices stay for as long as the open stream does")
    return judge_comeback(bench, await come_back(bench, since))


@SUITE.add(
    "dp.overlapping-upgrade",
    why="In a rolling update with maxSurge, the old instance's end can take the new one's socket or connection along.",
    fix="Use a new socket name for each registration, delete only your own, and register again when the stream ends.",
)
async def overlapping_upgrade(bench: Bench) -> str:
    old, new = bench.process, await bench.launch()
    await bench.let_start(lambda: not bench.missing(new.started_at))
    await bench.wait(lambda: new.ended, SETTLE)
    if new.ended:
        bench.spoiled = True
        words = "".join(f": {some([line])}" for line in new.output.lines(1))
        raise Skip(f"a second instance cannot run beside the first, as with a fixed port; it {new.fate}{words}")
    await bench.terminate(old)
    comeback = await come_back(bench, time.monotonic(), anew=False)
    if gone := [path.name for path in _sockets(bench) if not path.exists()]:
        bench.spoiled = True
        if await bench.wait(bench.missing, bench.limits.slow):  # It may yet notice, and close its server.
            return judge_comeback(bench, await come_back(bench, time.monotonic(), anew=False))
        raise Warn(f"the old instance deleted {some(gone)}, on which the new one serves")
    return judge_comeback(bench, replace(comeback, allowance=bench.startup))


@SUITE.add(
    "dp.sigkill",
    why="After kill -9 or the OOM killer the old socket is still there, and binding to its name fails.",
    fix="Delete a stale socket before listening, or use a new name each time, and hold no lock that outlives you.",
)
async def sigkill(bench: Bench) -> str:
    await bench.kill()
    return judge_comeback(bench, await start_again(bench))


@SUITE.add(
    "dp.stable-ids",
    why="The kubelet remembers IDs, so after a change it hands out a held device again, and fails pods at a reboot.",
    fix="Make IDs from the hardware, such as a serial number or a port, never from chance, the time or a PID.",
)
async def stable_ids(bench: Bench) -> str:
    def listed() -> set[tuple[str, str]]:
        stocks = bench.node.kubelet.devices.ledger.stocks
        return {(name, id) for name in bench.resources for id in stocks[name].listed_health}

    if not (before := listed()):
        raise Skip("no device was listed")
    await bench.kill()
    await start_again_somehow(bench)
    judge(failures=[f"{name} no longer has {id!r}" for name, id in sorted(before - listed())])
    return "the same IDs from a new process"


@SUITE.add(
    "dp.sigterm",
    why="A plugin that ignores SIGTERM holds up every update for the pod's grace period, and dead sockets pile up.",
    fix="On SIGTERM, stop serving without waiting for ListAndWatch to end, delete the socket and exit with 0.",
)
async def sigterm(bench: Bench) -> str:
    return await stop_in_order(bench, _sockets(bench))


@SUITE.add(
    "dp.start-before-kubelet",
    why="At boot a plugin can start before the kubelet's socket exists or accepts.",
    fix="Wait for kubelet.sock, and retry Register until it succeeds.",
)
async def start_before_kubelet(bench: Bench) -> str:
    await bench.reset()
    await bench.node.stop_kubelet()
    bench.node.layout.kubelet_socket.unlink(missing_ok=True)
    process = await bench.launch()
    await bench.let_start()
    bench.note("kubelet.sock exists, and refuses connections")
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.bind(str(bench.node.layout.kubelet_socket))
    await bench.wait(lambda: process.ended, SETTLE)
    await bench.node.start_kubelet()
    comeback = await come_back(bench, bench.node.kubelet_started_at)
    return judge_comeback(bench, replace(comeback, allowance=bench.startup))


@SUITE.add(
    "dp.reboot",
    why="After a reboot the kubelet admits pods 0.9 s after it starts, and fails for good those with no device yet.",
    fix="Register as soon as kubelet.sock appears, and run before the kubelet as a host service, or move to DRA.",
    needs=["dp.allocate-one"],
)
async def reboot(bench: Bench) -> str:
    node = bench.node
    for name in bench.stocked():
        node.submit({name: 1})
    bench.spoiled = True
    patience = bench.limits.slow if {"dp.preferred-allocation", "dp.pre-start"} & bench.failed else bench.limits.wait
    await bench.wait(lambda: all(pod.phase is not Phase.PENDING or pod.reason for pod in node.pods), patience)
    # A pod that is admitted and cannot start is at the same risk as one that runs.
    if refused := [pod for pod in node.pods if pod.phase is Phase.FAILED or (pod.phase, pod.reason) == _UNANSWERED]:
        raise Skip(f"no pod was admitted before the reboot: {some(pod.message or 'no answer' for pod in refused)}")
    with suppress(WaitTimeout):  # A hanging PreStartContainer comes after admission.
        await node.reboot(timeout=node.timers.admission_delay + bench.limits.slow)
    if failed := [pod for pod in node.pods if pod.phase is Phase.FAILED]:
        raise Fail(f"the pod failed with {failed[0].reason}: {some(pod.message for pod in failed)}")
    if listed := [one.lists[0].time for name in bench.resources if (one := bench.endpoint(name))]:
        bench.recovery = max(listed) - node.kubelet_started_at
    return f"listed within the {duration(node.timers.admission_delay)} before admission"
