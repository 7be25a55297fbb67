"""The embedded node: how soon it serves, how fast it restarts, and how its cost grows.

Start: from launching `kubeplug node` until kubelet.sock accepts. Restart: from calling `Node.restart` until
allocatable is whole again, with one running pod and the `simulated` driver in the same process. Growth: stub
plugins of 100 devices each register at once, one pod is admitted for each, and the kubelet is stopped, which
writes the checkpoint. The stubs share the process, so its CPU time has their side of each call too.
"""

import argparse
import asyncio
import gc
import statistics
import tempfile
import time
from contextlib import AsyncExitStack, redirect_stdout
from pathlib import Path

from benchmarks.report import print_comparison
from kubeplug import Api
from kubeplug.drivers.simulated import Simulated
from kubeplug.node import Node
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from kubeplug.testing import StubPlugin
from kubeplug.wire.client import dial
from tests.support.processes import KUBEPLUG, Process

GPU = "example.com/gpu"
REST = 0.3  # A plugin backs off from a kubelet that keeps dropping it.


def milliseconds_since(started):
    return (time.perf_counter() - started) * 1000


async def time_start(root):
    started = time.perf_counter()
    with redirect_stdout(None), Process(*KUBEPLUG, "node", "--root", root):
        async with dial(root / "device-plugins/kubelet.sock", wait=20):
            return milliseconds_since(started)


async def time_restart(root):
    async with Node(root) as node, serve_drivers([(Simulated(), Api.DEVICE_PLUGIN)], KubeletPaths.under(root)):
        await node.wait_for_allocatable(GPU, 8)
        await node.admit(GPU)
        await asyncio.sleep(REST)
        started = time.perf_counter()
        await node.restart()
        await node.wait_for_allocatable(GPU, 8)
        return milliseconds_since(started)


async def time_growth(root, plugins):
    stubs = [StubPlugin(root, f"example.com/r{number}", 100) for number in range(plugins)]
    async with Node(root) as node, AsyncExitStack() as stack:
        started = time.process_time()
        await asyncio.gather(*map(stack.enter_async_context, stubs))
        await node.wait_for(lambda: sum(node.allocatable.values()) == plugins * 100)
        for stub in stubs:
            await node.admit(stub.resource)
        await node.stop_kubelet()
        return (time.process_time() - started) * 1000


def sample(rounds, measure, *arguments):
    def once():
        gc.collect()  # Or this round would pay for the last one's garbage.
        with tempfile.TemporaryDirectory(prefix="kp") as root:
            return asyncio.run(measure(Path(root), *arguments))

    return [once() for _ in range(rounds)]


def turn(revision, run):
    calls = {
        "process start to serving, ms": "sample(2, time_start)",
        "restart with recovery, ms": "sample(2, time_restart)",
        "1,000 devices, 10 plugins, CPU ms": "sample(3, time_growth, 10)",
    } | ({} if run.quick else {"10,000 devices, 100 plugins, CPU ms": "sample(2, time_growth, 100)"})
    return dict(zip(calls, run.evaluate(revision, "node", f"[{', '.join(calls.values())}]"), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    small, large = [], []
    for _ in range(rounds):  # In turns, so that the machine's changing speed affects both alike.
        small += sample(3, time_growth, 10)
        large += sample(1, time_growth, 100)
    results = {
        "process start to serving, ms": sample(rounds, time_start),
        "restart with recovery, ms": sample(rounds, time_restart),
        "1,000 devices, 10 plugins, CPU ms": small,
        "10,000 devices, 100 plugins, CPU ms": large,
        "cost of ten times as much": [statistics.median(large) / statistics.median(small)],
    }
    print_comparison({"embedded node": results})


if __name__ == "__main__":
    main()
