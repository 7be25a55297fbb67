"""The `amd` driver on real Kubernetes, with a made-up machine as its host root."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.cluster import claims
from tests.drivers.amd.findings import GPU
from tests.drivers.amd.machines import MI210, MI300X, AmdMachine

OURS = 'device.attributes["gpu.amd.com"]'
NODES = "null", "full", "zero", "random", "urandom"
FORMER_PLUGIN = """
import asyncio, pathlib, sys
from kubeplug import DeviceNode, Edits
from kubeplug.testing import StubPlugin

async def main(resource, id, *nodes):
    edits = Edits(nodes=[DeviceNode(*node.split("=")) for node in nodes])
    async with StubPlugin(pathlib.Path("/var/lib/kubelet"), resource, [id], respond=lambda _: edits):
        await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""
RESOLVING = """
from dataclasses import replace
from kubeplug import linux
from kubeplug.drivers.amd import Amd

class Resolving(Amd):  # A device plugin leaves links to the runtime, which does not see the made-up machine.
    async def prepare(self, grant):
        edits = await super().prepare(grant)
        nodes = [replace(node, host_path=linux.resolve(node.host_path, self.host_root)) for node in edits.nodes]
        return replace(edits, nodes=nodes)
"""


def stand_for(host, real_names):
    """The runtime looks in the node's own /dev, so nodes become links to ones that every machine has."""
    for path, name in real_names.items():
        host.machine.touch(f"/dev/{name}")
        host.machine.link(path, f"/dev/{name}")


def arguments(host, use="amd", **options):
    path = Path(host.root, "config.json")
    path.write_text(json.dumps({"drivers": [{"use": use, "options": {"pulse": 1} | options}]}))
    return "--config", path, "--host-root", host.root


def minor_of(name):
    return f"{os.minor(os.stat(f'/dev/{name}').st_rdev):x}"


def minors_in(cluster, pod, *paths):
    """Opens each node in the pod first."""
    result = cluster.in_pod(pod, "; ".join(f": <{path} && stat -c %T {path}" for path in paths))
    return result.stdout.split() or result.stderr


@pytest.fixture
def host(machine):
    return AmdMachine(machine)


def test_a_former_plugins_pod_keeps_its_card_while_others_share_the_next(cluster, host):
    held, other = host.add(MI210), host.add(MI210)
    stand_for(host, dict(zip(["/dev/kfd", *held.nodes(), *other.nodes()], NODES, strict=True)))
    former = [f"/dev/{name}={path}" for path, name in zip(["/dev/kfd", *held.nodes()], NODES, strict=False)]
    with cluster.start(sys.executable, "-c", FORMER_PLUGIN, GPU, held.address, *former):
        cluster.wait_for_resource(GPU, 1)
        cluster.run_pod("former", {GPU: 1}, {"command": ["sh", "-c", "until [ -e /dev/end ]; do sleep 0.1; done"]})

    sharing = {"timeSlicing": {"resources": [{"name": GPU, "replicas": 3, "devices": ["0x740f"]}]}}
    use = f"{host.machine.write('/resolving.py', RESOLVING)}:Resolving"
    with cluster.kubeplug("run", *arguments(host, use, sharing=sharing, nonRoot=True, firstRenderNode=True)):
        cluster.wait_for_resource(GPU, 7, allocatable=3)  # The scheduler counts the former pod among these.
        cluster.in_pod("former", "touch /dev/end")
        for pod in "a", "b":
            cluster.create_pod(pod, {GPU: 1}, {"securityContext": {"runAsUser": 1000}})
        for pod in "a", "b":
            cluster.wait_for_running(pod)
            assert minors_in(cluster, pod, "/dev/kfd", "/dev/dri/renderD128") == [minor_of("null"), minor_of("urandom")]
        cluster.wait_for_running("former", restarts=1)
        assert minors_in(cluster, "former", "/dev/dri/renderD128") == [minor_of("zero")]

        host.count_errors(other, 1)
        cluster.wait(lambda: list(cluster.device_health("a").values()) == ["Unhealthy"])
        host.count_errors(other, 0)
        cluster.delete_pods()
        cluster.wait_for_resource(GPU, 6)


def test_a_claim_for_amds_dra_driver_gets_two_partitions_of_one_card(cluster, host):
    host.add(MI210)
    card = host.add(MI300X, mode=("DPX", "NPS1"))
    stand_for(host, dict(zip(["/dev/kfd", *card.nodes(), *card.nodes(card.ids[1])], NODES, strict=True)))
    wanted = (
        f'{OURS}.type == "amdgpu-partition" && {OURS}.driverVersion.isGreaterThan(semver("6.0.0"))'
        ' && device.capacity["gpu.amd.com"].memory.compareTo(quantity("96Gi")) == 0'
    )
    parameters = {"apiVersion": "gpu.resource.amd.com/v1alpha1", "kind": "GpuConfig"}
    devices = {
        "requests": [claims.request(GPU, name, cel=wanted) for name in ("p0", "p1")],
        "constraints": [{"matchAttribute": "gpu.amd.com/deviceID"}],
        "config": [{"opaque": {"driver": "gpu.amd.com", "parameters": parameters}}],
    }
    with claims.serving(cluster, *arguments(host)):
        cluster.api("POST", claims.claim_path(cluster), {"metadata": {"name": "two"}, "spec": {"devices": devices}})
        claims.run_pod(cluster, "app", "two")
        assert sorted(claims.allocated(cluster, "two")) == ["gpu-1-129", "gpu-2-130"]
        nodes = "/dev/kfd", "/dev/dri/renderD129", "/dev/dri/renderD130"
        assert minors_in(cluster, "app", *nodes) == [minor_of(name) for name in ("null", "zero", "urandom")]

        host.partition(card, "QPX")
        cluster.wait(lambda: claims.published(cluster)["gpu-1-129"]["capacity"]["memory"]["value"] == "48Gi")
        assert not {"gpu-3-131", "gpu-4-132"} & claims.published(cluster).keys()
        cluster.delete_pods()
        cluster.wait(lambda: len(claims.published(cluster)) == 5, lambda: claims.published(cluster))
