"""`kubeplug run --api dra` at the usual size and at ten times that. Needs root.

It starts the lab's real cluster, and serves 1,000 and then 10,000 simulated devices. Publishing runs from the start of
the process until it logs that every slice is written. This process then makes 25 or 250 NodePrepareResources calls at
once, each for a claim that is allocated and reserved on the real API server, and unprepares them likewise. Health runs
from writing the overrides file until a report on this process's health stream shows it, so it includes the driver's
own look at the file. It is timed at rest, and from the first answer of such a burst of prepares.
The kubelet, the scheduler and the API server share the machine, so CPU time is the steadier measure.
"""

import argparse
import asyncio
import json
import time
from collections import defaultdict
from contextlib import contextmanager, redirect_stdout

from benchmarks.dra import REST, allocated_claims, cpu_milliseconds, plugin_socket
from benchmarks.report import print_comparison
from benchmarks.usage import resident_mib
from kubeplug.system.latest import Latest
from kubeplug.system.tasks import background
from kubeplug.wire import dra_methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import dra_pb2, drahealth_pb2
from tests.cluster import claims
from tests.cluster.harness import Cluster

SIZES = {"usual": (1000, 25), "ten times": (10_000, 250)}
"""Devices, and claims at once."""


class Trial:
    def __init__(self, pid, overrides, devices):
        self.results = defaultdict(list)
        self._pid, self._overrides = pid, overrides
        self._watched = f"gpu-{devices - 1}"  # No claim holds it, and it is the last to be reported.
        self._sick = Latest(None)

    async def run(self, socket, allocated, rounds):
        async with dial(socket) as self._plugin, background() as spawn:
            watch = dra_methods.WATCH_HEALTH["v1.DRAResourceHealth"]
            spawn(self._plugin.stream(watch, drahealth_pb2.Empty(), self._note_health))
            await self._sick.until(lambda sick: sick is False)
            for _ in range(rounds):
                await asyncio.sleep(REST)
                with self._timing("prepare all"):
                    await asyncio.gather(*self._calls(dra_methods.PREPARE, allocated))
                with self._timing("unprepare all"):
                    await asyncio.gather(*self._calls(dra_methods.UNPREPARE, allocated))
                await self._change_health("health at rest, ms")
                await asyncio.sleep(REST)
                calls = list(map(spawn, self._calls(dra_methods.PREPARE, allocated)))
                await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
                await self._change_health("health during the prepares, ms")
                self.results["prepares that it overtook"].append(sum(not call.done() for call in calls))
                await asyncio.wait(calls)
                await asyncio.gather(*self._calls(dra_methods.UNPREPARE, allocated))

    def _calls(self, methods, allocated):
        async def call(claim):
            reply = await self._plugin.call(methods["v1.DRAPlugin"], dra_pb2.Claims(claims=[claim]))
            assert not reply.claims[claim.uid].error, reply

        return map(call, allocated)

    def _note_health(self, report):
        if (last := report.devices[-1]).device.device_name == self._watched:
            self._sick.set(last.health == drahealth_pb2.UNHEALTHY)

    async def _change_health(self, measure):
        sick, started = self._sick.value, time.perf_counter()
        self._overrides.write_text("" if sick else f"health.example.com/{self._watched}=Unhealthy")
        await self._sick.changed_from(sick)
        self.results[measure].append((time.perf_counter() - started) * 1000)

    @contextmanager
    def _timing(self, measure):
        started, cpu = time.perf_counter(), cpu_milliseconds(self._pid)
        yield
        self.results[f"{measure}, ms"].append((time.perf_counter() - started) * 1000)
        self.results[f"{measure}, CPU ms"].append(cpu_milliseconds(self._pid) - cpu)


def measure(cluster, devices, at_once, rounds, env=None):
    (overrides := cluster.directory / f"overrides-{devices}").unlink(missing_ok=True)
    driver = {"use": "simulated", "options": {"count": devices, "overrides": str(overrides)}}
    started = time.perf_counter()
    with cluster.kubeplug("run", "--api", "dra", "--driver", json.dumps(driver), env=env) as plugin:
        try:
            cluster.wait(lambda: "published" in plugin.log, lambda: plugin.log)
            results = {
                "start and publish, ms": [(time.perf_counter() - started) * 1000],
                "start and publish, CPU ms": [cpu_milliseconds(plugin.pid)],
                "resident after that, MiB": [resident_mib(plugin.pid)],
            }
            trial = Trial(plugin.pid, overrides, devices)
            asyncio.run(trial.run(plugin_socket(cluster), allocated_claims(cluster, at_once), rounds))
            return results | trial.results | {"resident at the peak, MiB": [resident_mib(plugin.pid, "VmHWM")]}
        finally:
            claims.clean_up(cluster, plugin)


def turn(revision, run):
    return {
        f"{name}: {key}": samples
        for name, size in list(SIZES.items())[: 1 if run.quick else None]
        for key, samples in measure(run.cluster, *size, 1, revision.env).items()
        if key != "prepares that it overtook"  # More is better.
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args(arguments).rounds
    with Cluster.started() as cluster, redirect_stdout(None):
        results = {name: measure(cluster, *size, rounds) for name, size in SIZES.items()}
    print_comparison(results)


if __name__ == "__main__":
    main()
