"""`kubeplug run --api dra` with 1,000 simulated devices: prepare, recovery, health and memory. Needs root.

It starts the lab's real cluster. This process calls NodePrepareResources on the plugin's socket for claims that are
allocated and reserved on the real API server, so a time covers gRPC, fetching the claim, the checkpoint and the CDI
spec; the simulated driver's hook does next to nothing. The claims stay prepared, so later calls find more on disk. The
slowest case is timed too: a release hook, for which the checkpoint is synced, on a node where PodResources must be
asked. A bare fetch of the claim, from this process, is the yardstick. Health runs from writing the overrides file until
the pod's status shows it.

Recovery is seen through a watch on the slices, and runs from the first deletion until a whole generation is back. The
slices are wiped by this process, and by a kubelet that is restarted, with 1,000 devices and with the usual 8.
"""

import argparse
import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from benchmarks.report import print_comparison
from benchmarks.usage import cpu_seconds, resident_mib
from kubeplug.wire import dra_methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import dra_pb2
from tests.cluster import claims
from tests.cluster.harness import NODE, Cluster
from tests.support.waiting import until

DEVICES = 1000
GPU, DRIVER = "example.com/gpu", "gpu.example.com"
REST = 1.2  # The publisher backs off from changes that are less than a second apart.


def milliseconds(action):
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def cpu_milliseconds(pid):
    return cpu_seconds(pid) * 1000


def plugin_socket(cluster):
    (socket,) = (cluster.kubelet_root / "plugins_registry").iterdir()
    return socket


def allocated_claims(cluster, count):
    """Reserved for a pod that is never scheduled, so that the kubelet leaves them to us."""
    cluster.create_pod("holder", schedulerName="none")
    holder = {"resource": "pods", "name": "holder", "uid": cluster.pod("holder")["metadata"]["uid"]}
    path, spec = claims.claim_path(cluster), {"devices": {"requests": [claims.request(GPU)]}}

    def allocate(index):
        cluster.api("POST", path, {"metadata": {"name": (name := f"claim-{index}")}, "spec": spec})
        result = {"request": "device", "driver": DRIVER, "pool": NODE, "device": f"gpu-{index}"}
        status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": [holder]}
        stored = cluster.api("PATCH", f"{path}/{name}/status", {"status": status})
        return dra_pb2.Claim(namespace="default", name=name, uid=stored["metadata"]["uid"])

    return list(map(allocate, range(count)))


async def time_calls(socket, methods, allocated):
    samples = []
    async with dial(socket) as plugin:
        for claim in allocated:
            started = time.perf_counter()
            reply = await plugin.call(methods["v1.DRAPlugin"], dra_pb2.Claims(claims=[claim]))
            samples.append((time.perf_counter() - started) * 1000)
            assert not reply.claims[claim.uid].error, reply
            await asyncio.sleep(0.02)  # The kubelet limits PodResources to 100 calls a second.
    return samples


def time_recovery(cluster, wipe):
    time.sleep(REST)
    with claims.watching_slices(cluster) as (old, changes), ThreadPoolExecutor(1) as thread:
        thread.submit(wipe)
        started, now = None, {found["metadata"]["uid"]: found["spec"]["pool"] for found in old}
        doomed = set(now)
        for change in changes:
            started, found = started or time.perf_counter(), change["object"]
            now[found["metadata"]["uid"]] = pool = found["spec"]["pool"]
            if change["type"] == "DELETED":
                del now[found["metadata"]["uid"]]
            if not doomed & now.keys() and list(now.values()) == [pool] * len(old):
                return (time.perf_counter() - started) * 1000
    raise AssertionError("the slices did not come back")


def measure_recovery(cluster, devices, quick):
    wipe = partial(cluster.api, "DELETE", claims.dra_path(cluster, "resourceslices"))
    causes = (
        [("a wipe", wipe, 1)] if quick else [("a wipe", wipe, 5), ("a new kubelet's wipe", cluster.restart_kubelet, 3)]
    )
    return {
        f"{devices:,} devices are back after {cause}, ms": [time_recovery(cluster, action) for _ in range(rounds)]
        for cause, action, rounds in causes
    }


def time_health(cluster, overrides, word):
    time.sleep(REST)
    overrides.write_text(f"health.example.com/{claims.allocated(cluster, 'gpu')[0]}={word}")
    return milliseconds(lambda: until(lambda: list(cluster.device_health("app").values()) == [word], 120, None, 0.02))


def measure(cluster, rounds, env, quick=False):
    """`quick` leaves out what waits for the kubelet."""
    overrides = cluster.directory / "overrides"
    driver = {"use": "simulated", "options": {"count": DEVICES, "overrides": str(overrides)}}
    with claims.serving(cluster, "--driver", json.dumps(driver), env=env) as plugin:
        socket = plugin_socket(cluster)
        results = {"resident after the start, MiB": [resident_mib(plugin.pid)]}
        allocated = allocated_claims(cluster, rounds)
        paths = [claims.claim_path(cluster, claim.name) for claim in allocated]
        results["a bare fetch of the claim, ms"] = [milliseconds(lambda p=p: cluster.api("GET", p)) for p in paths]
        before = cpu_milliseconds(plugin.pid)
        results["prepare, ms"] = asyncio.run(time_calls(socket, dra_methods.PREPARE, allocated))
        results["the plugin's CPU for each, ms"] = [(cpu_milliseconds(plugin.pid) - before) / rounds]
        results["unprepare, ms"] = asyncio.run(time_calls(socket, dra_methods.UNPREPARE, allocated))
        results |= measure_recovery(cluster, DEVICES, quick)
        if not quick:
            claims.create_claim(cluster, "gpu", claims.request(GPU))
            claims.run_pod(cluster, "app", "gpu")
            words = ["Unhealthy", "Healthy"] * 2
            results["health is in the pod's status, ms"] = [time_health(cluster, overrides, word) for word in words]
        results["resident at the peak, MiB"] = [resident_mib(plugin.pid, "VmHWM")]
    driver["use"] = f"{Path(__file__).with_name('releasing.py')}:Releasing"
    unseen = env | {"KUBEPLUG_PLUGIN_DIRECTORY": "/unmounted"}
    with claims.serving(cluster, "--driver", json.dumps(driver), env=unseen):
        socket, allocated = plugin_socket(cluster), allocated_claims(cluster, rounds)
        results["prepare in the slowest case, ms"] = asyncio.run(time_calls(socket, dra_methods.PREPARE, allocated))
        asyncio.run(time_calls(socket, dra_methods.UNPREPARE, allocated))
    if not quick:
        with claims.serving(cluster, "--driver", "simulated", env=env):
            results |= measure_recovery(cluster, 8, quick)
    return results


def turn(revision, run):
    return measure(run.cluster, 15 if run.quick else 50, revision.env, run.quick)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="claims to prepare")
    rounds = parser.parse_args(arguments).rounds
    with Cluster.started() as cluster, redirect_stdout(None):
        results = measure(cluster, rounds, {})
    print_comparison({"kubeplug": results})


if __name__ == "__main__":
    main()
