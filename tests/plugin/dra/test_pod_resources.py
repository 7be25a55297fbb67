"""What the kubelet's PodResources changes about a prepare."""

import asyncio

import pytest

from kubeplug.cluster.api import NODES
from kubeplug.wire.methods import LIST_POD_RESOURCES
from kubeplug.wire.proto import podresources_pb2
from kubeplug.wire.server import serve, unary
from tests.plugin.dra.cards import cards
from tests.plugin.dra.rig import NODE, Hooked
from tests.support.clock import pass_time
from tests.support.drivers import RESOURCE, card
from tests.support.kubelet import Kubelet
from tests.support.waiting import eventually


@pytest.mark.racy
@pytest.mark.parametrize(("version", "copies"), [("v1.34.3", 1), ("v1.35.0", 1), ("v1.37.0", 3)])
async def test_a_kubelet_that_would_list_a_device_twice_is_told_of_it_once(rig, version, copies):
    received = []

    async def list_pods(_):
        reply = podresources_pb2.ListResponse()
        use = reply.pods.add().containers.add().dynamic_resources.add(claim_namespace="default", claim_name="c")
        for device in received:
            use.claim_resources.add().cdi_devices.add(name=device.cdi_device_ids[0])
        return reply

    async def prepare(peer):
        received.extend((await peer.prepare(claim)).devices)

    await rig.cluster.delete(NODES, NODE)
    await rig.scheduler.register_node(version)
    claim = await rig.claim("c", "a")
    rig.paths.pod_resources_socket.parent.mkdir()
    async with serve(rig.paths.pod_resources_socket, [unary(LIST_POD_RESOURCES, list_pods)]):
        async with rig.run(Hooked(*cards("a"))) as peer:
            await asyncio.gather(prepare(peer), prepare(peer))
        rig.paths.boot_id_file.write_text("another boot")
        async with rig.run(Hooked(*cards("a"))) as peer:
            await prepare(peer)
    assert [device.device_name for device in received] == ["a"] * copies


async def test_the_first_grant_of_a_device_plugin_is_noticed_at_once(rig):
    async with Kubelet(rig.root) as kubelet:
        await kubelet.start(pod_resources=True)
        async with rig.run(Hooked(*cards("a"))) as peer:
            await rig.idle()
            kubelet.held = {RESOURCE: ["a"]}
            (kubelet.directory / "kubelet_internal_checkpoint").touch()
            assert "through the device plugin API" in (await peer.prepare(await rig.claim("c", "a"))).error


async def test_a_replica_held_through_the_device_plugin_is_withheld_and_refused(rig):
    async with Kubelet(rig.root) as kubelet:
        kubelet.held = {RESOURCE: ["x"], "example.com/other": ["y"]}
        await kubelet.start(pod_resources=True)
        async with rig.run(Hooked(card("r", replicas=["x", "y", "z"]))) as peer:
            await rig.until_published("y", "z")
            assert rig.cluster.writes == 2  # The Node, and one slice that never had it.
            kubelet.held = {RESOURCE: ["z"]}
            assert "through the device plugin API" in (await peer.prepare(await rig.claim("c", "z"))).error
            await rig.until_published("x", "y")
            await kubelet.stop()
            await eventually(lambda: "the kubelet does not answer" in peer.state.detail)
            kubelet.held = {}  # As a kubelet says before it has read its pods.
            await kubelet.start(pod_resources=True)
            await eventually(lambda: peer.state.ready)
            await rig.idle()
            assert list(rig.published()) == ["x", "y"]


@pytest.mark.parametrize(("held", "interval"), [([], 10), (["a"], 1)])
async def test_the_kubelet_is_asked_every_second_only_while_a_device_is_withheld(rig, held, interval):
    async def list_pods(request):
        questions.append(request)
        reply = podresources_pb2.ListResponse()
        reply.pods.add().containers.add().devices.add(resource_name=RESOURCE, device_ids=held)
        return reply

    questions = []
    rig.paths.pod_resources_socket.parent.mkdir()
    async with (
        serve(rig.paths.pod_resources_socket, [unary(LIST_POD_RESOURCES, list_pods)]),
        rig.run(Hooked(*cards("a"))),
    ):
        await pass_time(5)
        questions.clear()
        await pass_time(200)
    assert len(questions) == pytest.approx(200 / interval, rel=0.1)
