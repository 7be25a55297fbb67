import pytest

from kubeplug.cluster.api import NODES, RESOURCE_SLICES
from kubeplug.errors import ConfigError
from kubeplug.node import Node, Request, WaitTimeout
from kubeplug.node.controlplane.apiserver import MemoryCluster
from tests.node.dra.stub import BETA, HEALTH_ALPHA, HEALTH_V1, V1

NAME = "stub.example.com"
pytestmark = pytest.mark.racy


async def stays_false(node, condition):
    with pytest.raises(WaitTimeout):
        await node.wait_for(condition, 0.1)


@pytest.mark.parametrize(
    ("release", "advertised", "service", "health"),
    [
        ("1.32", [V1, BETA, HEALTH_ALPHA], BETA, None),
        ("1.33", [V1, BETA], BETA, None),
        ("1.34", [V1, BETA], V1, HEALTH_ALPHA),
        ("1.36", [BETA, V1, HEALTH_V1], BETA, HEALTH_ALPHA),
        ("1.37", [V1, HEALTH_ALPHA, HEALTH_V1], V1, HEALTH_V1),
        ("1.37", [V1, HEALTH_ALPHA], V1, HEALTH_ALPHA),
        ("1.37", [V1], V1, None),
    ],
)
async def test_the_versions_depend_on_the_release(rig, release, advertised, service, health):
    node = await rig.start(release)
    stub = await rig.stub(versions=advertised)
    await node.admit(Request())
    await node.wait_for(lambda: stub.streams or not health)
    assert (stub.calls[0][1], stub.streams) == (service, [health] if health else [])
    get_info = node.dra_endpoint(NAME).get_info
    assert (get_info.reply.supported_versions, get_info.seconds > 0) == (advertised, True)


@pytest.mark.parametrize(("release", "advertised"), [("1.37", []), ("1.34", ["1.0.0"]), ("1.33", [V1])])
async def test_a_driver_with_no_common_version_is_told(rig, release, advertised):
    await rig.start(release)
    status = (await rig.stub(versions=advertised)).statuses[0]
    assert (status.plugin_registered, BETA in status.error) == (False, True)


async def test_calls_go_to_the_newest_endpoint_that_is_connected(rig):
    node = await rig.start()
    old, new = await rig.stub(), await rig.stub(publish=False)
    pod = await node.admit(Request())
    await new.disconnect()
    await node.wait_for(lambda: not node.dra_registrations[-1].connected)
    await node.delete(pod)
    await new.connect()
    await node.wait_for(lambda: node.dra_registrations[-1].connected)
    await node.admit(Request())
    assert (old.verbs(), new.verbs()) == (["unprepare"], ["prepare", "prepare"])


async def test_an_endpoint_cannot_be_registered_twice(rig):
    await rig.start()
    await rig.stub(endpoint="same")
    second = await rig.stub(endpoint="same", serving=False, publish=False)
    assert "already registered" in second.statuses[0].error


@pytest.mark.parametrize(("release", "left"), [("1.32", 0), ("1.33", 1)])
async def test_only_the_oldest_release_forgets_both_instances_when_one_ends(rig, release, left):
    node = await rig.start(release)
    old = await rig.stub(versions=[BETA])
    await rig.stub(versions=[BETA], publish=False)
    await old.stop()
    await node.wait_for(lambda: len(node.kubelet.plugins.actual) == 1)
    assert len(node.kubelet.drivers.endpoints()) == left


async def test_a_start_wipes_this_nodes_slices_once_the_api_server_answers(rig):
    node = await rig.start()
    stub = await rig.stub()
    elsewhere = stub.slice("other") | {"metadata": {"name": "other"}}
    await node.cluster.create(RESOURCE_SLICES, elsewhere)
    node.cluster.stop()
    await node.restart()
    node.cluster.start()
    await node.wait_for(lambda: node.capacity == {NAME: 0})
    assert [found["spec"]["nodeName"] for found in node.cluster.objects(RESOURCE_SLICES)] == ["other"]


@pytest.mark.parametrize(
    ("release", "fate", "delay", "wiped"),
    [
        ("1.32", "stop", 60, True),
        ("1.33", "stop", 60, False),
        ("1.33", "stop", 0.01, True),
        ("1.33", "disconnect", 0.01, False),
        ("1.34", "disconnect", 0.01, True),
    ],
)
async def test_a_lost_drivers_slices_are_wiped(rig, release, fate, delay, wiped):
    node = await rig.start(release, wipe_delay=delay)
    stub = await rig.stub(versions=[BETA])
    await rig.stub(name="other.example.com", versions=[BETA])
    await getattr(stub, fate)()
    if wiped:
        await node.wait_for(lambda: node.capacity == {NAME: 0, "other.example.com": 2})
    else:
        await stays_false(node, lambda: not node.capacity[NAME])


async def test_a_driver_that_returns_in_time_keeps_its_slices(rig):
    node = await rig.start(wipe_delay=60)
    await (await rig.stub()).stop()
    await node.wait_for(lambda: not node.kubelet.drivers.endpoints())
    (wipe,) = node.kubelet.drivers.wiper._pending.values()
    await rig.stub(publish=False)
    await node.wait_for(wipe.cancelled)
    assert node.capacity == {NAME: 2}


@pytest.mark.parametrize(("release", "message"), [("1.35", ""), ("1.37", "x" * 1020 + "\ufffd...")])
async def test_a_message_is_cut_by_bytes(rig, release, message):
    node = await rig.start(release)
    stub, pod = await rig.stub(), await node.admit(Request())
    stub.report(a="Unhealthy", message="x" * 1020 + "é" * 3)
    await node.wait_for(lambda: node.pod(pod).health == {"a": "Unhealthy"})
    assert node.pod(pod).container().devices[0].message == message


async def test_a_lease_runs_out_and_the_end_of_a_stream_clears_all(rig):
    node = await rig.start(health_lease=0.05)
    stub = await rig.stub()
    stub.devices = [("a", []), ("b", [])]
    pod = await node.admit(Request(count=2))
    stub.report(a="Healthy", lease=600)
    await node.wait_for(lambda: node.pod(pod).health["a"] == "Healthy")
    stub.report(b="Unhealthy")
    await node.wait_for(lambda: len(node.dra_endpoint(NAME).health_reports) == 2)
    await node.wait_for(lambda: node.pod(pod).health == {"a": "Healthy", "b": "Unknown"})
    await node.wait_for(lambda: any(event.message.endswith("in time, so Unknown: b") for event in node.events))
    stub.end_stream()
    await node.wait_for(lambda: len(stub.streams) == 2)
    assert node.pod(pod).health == {"a": "Unknown", "b": "Unknown"}


async def test_the_first_release_with_health_ignores_a_devices_own_lease(rig):
    node = await rig.start("1.34", health_lease=0.01)
    stub, pod = await rig.stub(), await node.admit(Request())
    stub.report(a="Healthy", lease=600)
    await node.wait_for(lambda: node.dra_endpoint(NAME).health_reports and node.pod(pod).health == {"a": "Unknown"})


@pytest.mark.parametrize(("release", "insists"), [("1.36", True), ("1.37", False)])
async def test_a_missing_health_service_is_asked_again_until_1_37(rig, release, insists):
    node = await rig.start(release)
    await rig.stub(serves_health=False)

    def attempts():
        return sum(call.status == "UNIMPLEMENTED" for call in node.calls)

    await node.wait_for(lambda: attempts() > insists)
    if not insists:
        await stays_false(node, lambda: attempts() > 1)


async def test_a_real_kubelets_node_is_left_alone(root):
    cluster, info = MemoryCluster(), {"nodeInfo": {"containerRuntimeVersion": "containerd://2.0"}}
    await cluster.create(NODES, {"metadata": {"name": "worker"}, "status": info})
    with pytest.raises(ConfigError, match="has a real kubelet"):
        await Node(root, cluster=cluster, node_name="worker").__aenter__()
    assert cluster.writes == 1


async def test_a_stopped_kubelet_leaves_a_dead_socket_until_the_node_ends(root):
    async with Node(root) as node:
        await node.stop_kubelet()
        assert node.layout.kubelet_socket.is_socket()
    assert not node.layout.kubelet_socket.exists()
