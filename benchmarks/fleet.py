"""`status --cluster` and `why` on 5,000 nodes and 20,000 pods, against a private etcd and kube-apiserver.

Every node has 4 GPUs and every pod holds one. With --dra they are ResourceSlices and claims, one claim a pod.
It needs the two programs on PATH or in KUBEBUILDER_ASSETS, and minutes to fill the server.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.report import number, print_table
from kubeplug.cluster import api
from kubeplug.cluster.http import connect
from kubeplug.node.api_server import private_api_server

GPU, DRIVER, GPUS_A_NODE = "example.com/gpu", "gpu.example.com", 4
WRITERS = 16
CLAIM = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]}}


def node(name, dra):
    counts = {"cpu": "64", "memory": "512Gi", "pods": "110"} | ({} if dra else {GPU: str(GPUS_A_NODE)})
    images = [{"names": [f"registry.example.com/image-{index}@sha256:{index:064}"]} for index in range(20)]
    labels = {f"example.com/label-{index}": "value" for index in range(20)}
    status = {"capacity": counts, "allocatable": counts, "images": images}
    return {"metadata": {"name": name, "labels": labels}, "status": status}


def pod(name, node_name, dra):
    env = [{"name": f"VARIABLE_{index}", "value": "x" * 40} for index in range(15)]
    resources = {"claims": [{"name": "gpu"}]} if dra else {"limits": {GPU: "1"}}
    spec = {
        "containers": [{"name": "app", "image": "registry.example.com/app:1", "env": env, "resources": resources}],
        "nodeName": node_name,
        "resourceClaims": [{"name": "gpu", "resourceClaimName": name}] * dra,
        "tolerations": [{"operator": "Exists"}],
    }
    return {"metadata": {"name": name, "namespace": "default"}, "spec": spec}


async def add_claim(cluster, name, result=None):
    body = await cluster.create(
        api.RESOURCE_CLAIMS, {"metadata": {"name": name, "namespace": "default"}, "spec": CLAIM}
    )
    if result:
        users = [{"resource": "pods", "name": name, "uid": name}]
        status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": users}
        await cluster.update_status(api.RESOURCE_CLAIMS, body | {"status": status})


async def add_nodes(cluster, names, dra):
    for name in names:
        await cluster.create(api.NODES, node(name, dra))
        gpus = [f"gpu-{index}" for index in range(GPUS_A_NODE)]
        for gpu in gpus:
            await cluster.create(api.PODS, pod(f"{name}-{gpu}", name, dra))
            if dra:
                result = {"request": "gpu", "driver": DRIVER, "pool": name, "device": gpu}
                await add_claim(cluster, f"{name}-{gpu}", result)
        if dra:
            devices = [
                {"name": gpu, "attributes": {f"fact{index}": {"string": f"{name}-{gpu}"} for index in range(8)}}
                for gpu in gpus
            ]
            pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
            spec = {"driver": DRIVER, "nodeName": name, "pool": pool, "devices": devices}
            await cluster.create(api.RESOURCE_SLICES, {"metadata": {"name": name}, "spec": spec})


def measure(*words):
    """What it printed, and its seconds, CPU seconds and peak MiB."""
    with tempfile.TemporaryFile() as output:
        started = time.monotonic()
        process = subprocess.Popen([sys.executable, "-m", "kubeplug", *map(str, words)], stdout=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        assert process.returncode == 0
        output.seek(0)
        return output.read().decode(), [seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024]


async def main(nodes, dra):
    async with private_api_server() as kubeconfig, connect(kubeconfig) as cluster:
        names = (f"node-{index}" for index in range(nodes))
        await asyncio.gather(*(add_nodes(cluster, names, dra) for _ in range(WRITERS)))
        await cluster.create(api.PODS, pod("waiting", "", dra))
        if dra:
            selectors = [{"cel": {"expression": f"device.driver == {json.dumps(DRIVER)}"}}]
            await cluster.create(api.DEVICE_CLASSES, {"metadata": {"name": DRIVER}, "spec": {"selectors": selectors}})
            await add_claim(cluster, "waiting")
        rows = [["command", "seconds", "CPU seconds", "peak MiB"]]
        expected = {"status --cluster": f"{nodes:,} nodes", "why waiting": f"and {nodes - 5:,} more nodes"}
        for command, text in [*expected.items()] * 2:
            printed, figures = await asyncio.to_thread(measure, *command.split(), "--kubeconfig", kubeconfig)
            assert text in printed, printed[-1000:]
            rows.append([command, *map(number, figures)])
        print(f"{nodes:,} nodes, {nodes * GPUS_A_NODE:,} pods, load {os.getloadavg()[0]:.1f}")
        print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--dra", action="store_true")
    asyncio.run(main(**vars(parser.parse_args())))
