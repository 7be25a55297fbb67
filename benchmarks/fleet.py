"""`status --cluster` and `why` on 5,000 nodes and 20,000 pods, against a private etcd and kube-apiserver.

Every node has 4 GPUs, a plugin's pod, and three pods that hold them all. With --dra they are ResourceSlices and claims,
one claim a pod. Nodes and pods have the status that a kubelet writes, and all objects their managedFields.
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

import msgspec

from benchmarks.report import number, print_table
from kubeplug.cluster import api
from kubeplug.cluster.http import connect
from kubeplug.node.api_server import private_api_server

GPU, DRIVER = "example.com/gpu", "gpu.example.com"
SHARES = ["gpu-0", "gpu-1"], ["gpu-2"], ["gpu-3"]
GPUS = [gpu for share in SHARES for gpu in share]
WRITERS = 16
TIME, IMAGE = "2025-01-01T00:00:00Z", "registry.example.com/team/image"


def conditions(names, **more):
    return [{"type": name, "status": "True", "lastTransitionTime": TIME, **more} for name in names.split()]


def metadata(name, labels):
    return {
        "name": name,
        "labels": {f"example.com/label-{index}": "value" for index in range(labels)},
        "annotations": {f"example.com/note-{index}": "x" * 60 for index in range(5)},
    }


def node(name, dra):
    counts = {"cpu": "64", "memory": "512Gi", "pods": "110"} | ({} if dra else {GPU: str(len(GPUS))})
    images = [
        [f"{IMAGE}-{index}@sha256:{index:064}", f"{IMAGE}-{index}:1"] for index in range(50)
    ]  # The kubelet's most.
    facts = "machineID systemUUID bootID kernelVersion osImage containerRuntimeVersion kubeletVersion architecture"
    status = {
        "capacity": counts,
        "allocatable": counts,
        "conditions": conditions("A B C Ready", lastHeartbeatTime=TIME, reason="KubeletSaysSo", message="x" * 40),
        "nodeInfo": dict.fromkeys(facts.split(), "x" * 30),
        "images": [{"names": names, "sizeBytes": 10**9} for names in images],
    }
    return {"metadata": metadata(name, 25), "status": status}


def pod(name, node_name, count, dra):
    """With a `count` of 0, the plugin's."""
    resources = {"limits": {"cpu": "1", "memory": "1Gi"} | ({GPU: str(count)} if count and not dra else {})}
    claims = [{"name": "gpu", "resourceClaimName": name}] if count and dra else []
    volumes = [{"name": f"volume-{index}", "configMap": {"name": "settings"}} for index in range(2)]
    volumes += [] if count else [{"name": "sockets", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}]
    container = {
        "name": "app",
        "image": f"{IMAGE}:1",
        "env": [{"name": f"VARIABLE_{index}", "value": "x" * 40} for index in range(15)],
        "resources": resources | {"claims": [{"name": "gpu"} for _ in claims]},
        "volumeMounts": [{"name": volume["name"], "mountPath": f"/{volume['name']}"} for volume in volumes],
        "readinessProbe": {"httpGet": {"path": "/readyz", "port": 8080}},
    }
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet" if count else "DaemonSet", "name": "owner", "uid": "uid"}
    spec = {"containers": [container], "nodeName": node_name, "resourceClaims": claims, "volumes": volumes}
    spec["tolerations"] = [{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}]  # No controller lifts it.
    return {"metadata": metadata(name, 6) | {"namespace": "default", "ownerReferences": [owner]}, "spec": spec}


async def add_running_pod(cluster, body):
    container = {"name": "app", "image": f"{IMAGE}:1", "imageID": f"{IMAGE}@sha256:{0:064}", "ready": True}
    container |= {"containerID": f"containerd://{0:064}", "state": {"running": {"startedAt": TIME}}}
    status = {"phase": "Running", "hostIP": "192.0.2.1", "podIP": "198.51.100.1", "containerStatuses": [container]}
    status["conditions"] = conditions("PodReadyToStartContainers Initialized Ready ContainersReady PodScheduled")
    created = await cluster.create(api.PODS, body)
    await cluster.update_status(api.PODS, created | {"status": created["status"] | status})


async def add_claim(cluster, name, count, results=()):
    spec = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER, "count": count}}]}}
    body = await cluster.create(api.RESOURCE_CLAIMS, {"metadata": {"name": name, "namespace": "default"}, "spec": spec})
    if results:
        pinned = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [results[0]["pool"]]}]}
        allocation = {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [pinned]}}
        status = {"allocation": allocation, "reservedFor": [{"resource": "pods", "name": name, "uid": name}]}
        await cluster.update_status(api.RESOURCE_CLAIMS, body | {"status": status})


async def add_nodes(cluster, names, dra):
    for name in names:
        await cluster.create(api.NODES, node(name, dra))
        await add_running_pod(cluster, pod(f"{name}-plugin", name, 0, dra))
        for share in SHARES:
            await add_running_pod(cluster, pod(holder := f"{name}-{share[0]}", name, len(share), dra))
            if dra:
                results = [{"request": "gpu", "driver": DRIVER, "pool": name, "device": gpu} for gpu in share]
                await add_claim(cluster, holder, len(share), results)
        if dra:
            devices = [
                {"name": gpu, "attributes": {f"fact{index}": {"string": f"{name}-{gpu}"} for index in range(8)}}
                for gpu in GPUS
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
        await cluster.create(api.PODS, pod("waiting", "", 1, dra))
        if dra:
            selectors = [{"cel": {"expression": f"device.driver == {json.dumps(DRIVER)}"}}]
            await cluster.create(api.DEVICE_CLASSES, {"metadata": {"name": DRIVER}, "spec": {"selectors": selectors}})
            await add_claim(cluster, "waiting", 1)
        rows = [["command", "seconds", "CPU seconds", "peak MiB"]]
        expected = {"status --cluster": f"{nodes:,} nodes", "why waiting": f"and {nodes - 5:,} more nodes"}
        for command, text in [*expected.items()] * 3:
            printed, figures = await asyncio.to_thread(measure, *command.split(), "--kubeconfig", kubeconfig)
            assert text in printed, printed[-1000:]
            rows.append([command, *map(number, figures)])
        samples = (
            await cluster.get(api.NODES, "node-0"),
            await cluster.get(api.PODS, "node-0-gpu-0", namespace="default"),
        )
        node_kib, pod_kib = (len(msgspec.json.encode(body)) / 1024 for body in samples)
        pods, load = nodes * (len(SHARES) + 1), os.getloadavg()[0]
        print(f"{nodes:,} nodes of {node_kib:.1f} KiB, {pods:,} pods of {pod_kib:.1f} KiB, load {load:.1f}")
        print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--dra", action="store_true")
    asyncio.run(main(**vars(parser.parse_args())))
