"""What DRA nodes ask of the API server, and what that makes for 5,000 of them. Needs root.

It starts the lab's real cluster. One node is the real `kubeplug run --api dra`, whose requests are read from its
metrics. The others are real publishers in this process, each with a Node, 8 devices and a TLS connection of its own.
They start over ten seconds, as in a rollout, and rest. Then all their connections are cut at once, as when one of
several API servers dies, and then the API server is killed and started again.

A request is timed when it is sent. Those that find no server are left out of the peak, which is the busiest second,
and are counted as attempts. Nodes know nothing of each other, so the last column only multiplies; that overstates a
peak, which in a small fleet is partly chance. At rest, a node only renews its watch, every 450 s on average.
"""

import argparse
import asyncio
import logging
import os
import socket
import time
from bisect import bisect_left
from contextlib import AsyncExitStack, closing, redirect_stdout, suppress
from http.client import HTTPConnection

from benchmarks.report import print_comparison
from kubeplug.cluster.api import NODES
from kubeplug.cluster.http import connect
from kubeplug.drivers.simulated import Simulated
from kubeplug.plugin.dra.pool import Pool, build_catalog
from kubeplug.plugin.dra.slices.publisher import Publisher
from kubeplug.plugin.inventory.snapshot import Snapshot
from kubeplug.plugin.timers import Timers
from kubeplug.system.latest import Latest, Signal
from kubeplug.system.tasks import background
from tests.cluster import claims
from tests.cluster.harness import Cluster
from tests.cluster.network import in_network_of
from tests.support.monitored import parse_metrics
from tests.support.waiting import eventually

LARGE_CLUSTER = 5000
ROLLOUT_SECONDS, REST_SECONDS = 10, 5
API_PORT, METRICS_PORT = 443, 9180


class Fleet:
    def __init__(self):
        self.sent, self.answered = [], []
        self.watching = set()

    async def join(self, name, kubeconfig, pool, stack):
        async def on_request(request):
            request.extensions["sent_at"] = time.monotonic()
            self.sent.append(time.monotonic())

        async def on_response(response):
            self.answered.append(response.request.extensions["sent_at"])
            if response.is_success and "watch" in response.request.url.params:
                self.watching.add(name)

        cluster = await stack.enter_async_context(connect(kubeconfig))
        await cluster.create(NODES, {"metadata": {"name": name}})
        stack.push_async_callback(cluster.delete, NODES, name)
        cluster._client.event_hooks = {"request": [on_request], "response": [on_response]}
        return Publisher(cluster, Simulated.name, name, Latest(pool), Signal(), Timers())

    async def observe(self, cause, nodes):
        """Returns the attempts, the requests that were answered, their peak, and the seconds until all watch again."""
        self.sent.clear()
        self.answered.clear()
        await cause
        ended = time.monotonic()
        await eventually(lambda: len(self.watching) == nodes, 120)
        times = sorted(self.answered)
        peak = max((bisect_left(times, start + 1) - index for index, start in enumerate(times)), default=0)
        return len(self.sent), len(times), peak, time.monotonic() - ended


def requests_of_the_real_node():
    with closing(HTTPConnection("127.0.0.1", METRICS_PORT)) as connection:
        connection.request("GET", "/metrics")
        metrics = parse_metrics(connection.getresponse().read().decode())
    return sum(count for key, count in metrics.items() if key[0].startswith("kubeplug_api_") and "ok" in key)


def cut_connections():
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor))) as found:
                    if found.family != socket.AF_UNIX and found.getpeername()[1] == API_PORT:
                        found.shutdown(socket.SHUT_RDWR)


async def measure(cluster, nodes):
    devices = tuple(Simulated().discover())
    pool, fleet = Pool(build_catalog(Snapshot(devices=devices), Simulated.name)), Fleet()

    async def roll_out():
        for publisher in publishers:
            spawn(publisher.run())
            await asyncio.sleep(ROLLOUT_SECONDS / nodes)

    async def cut():
        fleet.watching.clear()
        cut_connections()

    async def restart():
        fleet.watching.clear()
        for step in "stop-apiserver", "start-apiserver":
            await asyncio.to_thread(cluster.lab, step)

    async with AsyncExitStack() as stack:
        kubeconfig = cluster.directory / "kubeconfig"
        publishers = [await fleet.join(f"fleet-{index}", kubeconfig, pool, stack) for index in range(nodes)]
        spawn = await stack.enter_async_context(background())
        seen = {"start": await fleet.observe(roll_out(), nodes)}
        real = {"start": (at_start := requests_of_the_real_node())}
        seen["rest"] = await fleet.observe(asyncio.sleep(REST_SECONDS), nodes)
        real["rest"] = (at_rest := requests_of_the_real_node()) - at_start
        seen["cut"] = await fleet.observe(cut(), nodes)
        await asyncio.sleep(2)  # A watch that has lasted resets the backoff.
        seen["restart"] = await fleet.observe(restart(), nodes)
        await eventually(lambda: requests_of_the_real_node() >= at_rest + 2, 60)
        real["restart"] = requests_of_the_real_node() - at_rest
    return real, seen


def tabulate(real, seen, nodes):
    titles = {
        "start": "at start",
        "rest": f"in {REST_SECONDS} s at rest",
        "cut": "after a cut",
        "restart": "after a restart",
    }
    counts, waits = {}, {}
    for phase, (attempts, answered, peak, seconds) in seen.items():
        counts[f"requests {titles[phase]}"] = answered
        if phase == "restart":
            counts["attempts that found no server"] = attempts - answered
        if phase in ("cut", "restart"):
            counts[f"peak requests a second {titles[phase]}"] = peak
            waits[f"all watch again {titles[phase]}, s"] = [seconds]
    print_comparison({"one real node": {f"requests {titles[phase]}": [count] for phase, count in real.items()}})
    print()
    print_comparison(
        {
            f"{size:,} nodes": {name: [count * size / nodes] for name, count in counts.items()} | waits
            for size in (nodes, LARGE_CLUSTER)
        }
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=300)
    nodes = parser.parse_args(arguments).nodes
    logging.disable()
    listen = {"KUBEPLUG_LISTEN": f"127.0.0.1:{METRICS_PORT}"}
    with (
        Cluster.started() as cluster,
        redirect_stdout(None),
        claims.serving(cluster, "--driver", "simulated", env=listen),
    ):
        real, seen = in_network_of(cluster, lambda: asyncio.run(measure(cluster, nodes)))
    tabulate(real, seen, nodes)


if __name__ == "__main__":
    main()
