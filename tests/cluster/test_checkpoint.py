"""The embedded node and the real kubelet read each other's checkpoints."""

import asyncio
import json
import shutil

from kubeplug import DeviceNode, Edits
from kubeplug.node import Node, Role
from kubeplug.node.layout import Layout
from kubeplug.testing import StubDevice, StubPlugin
from tests.support.sides import Real, manifest

RICH, BARE, EMPTY = "checkpoint.test/rich", "checkpoint.test/bare", "checkpoint.test/empty"
POD = manifest("stored", [("first", {RICH: 1, BARE: 1}, Role.APP), ("second", {RICH: 2}, Role.APP)])


def plugins(root, tag):
    """Several NUMA nodes that sort differently as text, an empty answer, an empty list and awkward IDs."""
    devices = [
        StubDevice(f"{tag} <é>", numa_nodes=[2, 10]),
        StubDevice(f"{tag}-1", numa_nodes=[10]),
        StubDevice(f"{tag}-2"),
    ]
    edits = Edits(env={"A": tag, "B": "é"}, nodes=[DeviceNode("/dev/null", "/dev/stored")])
    return [
        StubPlugin(root, RICH, devices, respond=lambda ids: edits),
        StubPlugin(root, BARE, [f"{tag}-bare"], respond=lambda ids: Edits()),
        StubPlugin(root, EMPTY, []),
    ]


def held_by(pod):
    return {container.name: set(container.device_ids) for container in pod.containers}


async def held_on(side):
    return {name: {entry[0] for entry in entries} for name, entries in (await side.holdings("stored")).items()}


async def test_each_accepts_the_checkpoint_of_the_other(cluster, root):
    real, checkpoint = Real(cluster), Layout(cluster.kubelet_root).checkpoint
    rich, bare, empty = plugins(real.root, "real")
    async with rich, bare, empty:
        for resource, count in (RICH, 3), (BARE, 1), (EMPTY, 0):
            await asyncio.to_thread(cluster.wait_for_resource, resource, count)
        await real.submit(POD)
        assert await real.until(lambda: real.verdict("stored")) == "Running"
        theirs = await held_on(real)
        same_pod = POD | {"metadata": {"name": "stored", "uid": cluster.pod("stored")["metadata"]["uid"]}}
        cluster.lab("stop-kubelet")
    try:
        assert RICH in json.loads(checkpoint.read_text())["Data"]["RegisteredDevices"]
        async with Node(root) as node:
            await node.stop_kubelet()
            shutil.copy(checkpoint, node.layout.checkpoint)
            node.submit(same_pod)
            await node.start_kubelet(admission_delay=2)
            async with plugins(root, "real")[0] as rich, plugins(root, "real")[1]:
                await node.wait_for_pods()
            assert held_by(node.pod("stored")) == theirs
            assert node.pod("stored").edits.env == {"A": "real", "B": "é"}
            assert rich.requests("Allocate") == []

            await node.delete("stored")
            rich, bare, empty = plugins(root, "ours")
            async with rich, bare, empty:
                await node.wait_for_allocatable(RICH, 3)
                await node.wait_for_allocatable(BARE, 1)
                ours = held_by(await node.admit(same_pod))
                await node.stop_kubelet()
                shutil.copy(node.layout.checkpoint, checkpoint)
    finally:
        cluster.lab("start-kubelet")

    assert ours != theirs
    assert await real.until(lambda: held_on(real), ours.__eq__) == ours
