"""The account on the disk: its format, damage, a full disk, and the grants of other programs."""

import base64
import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from kubeplug import Api, DeviceNode, Edits
from kubeplug.model.dra_names import dns_label
from kubeplug.plugin.holdings import journal
from kubeplug.plugin.holdings.availability import Holding
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from kubeplug.plugin.timers import Timers
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.rpc import RpcError
from tests.support.clock import HOUR
from tests.support.drivers import RESOURCE, Scripted, card
from tests.support.kubelet import Kubelet
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy

OTHER = "example.com/other"
NUL_IN_A_PATH = (
    b'{"version":1}\n{"resource":"example.com/card","id":"a","driver":"d","device":"a","hardware":["stick"],'
    b'"exclusive":true,"boot_id":"","nodes":[["/dev/\\u0000","/dev/x"]]}\n'
)
QUICK = Timers(pod_resources_hurry=0.02, pod_resources_poll=0.02, grant=0.02, kubelet_checkpoint=0.2)


@pytest.fixture
async def kubelet(root):
    async with Kubelet(root) as kubelet:
        yield await kubelet.start(pod_resources=True)


@pytest.fixture
def served(root):
    return lambda *devices: serve_drivers(
        [(Scripted(*devices), Api.DEVICE_PLUGIN)], KubeletPaths.under(root), timers=QUICK
    )


@pytest.fixture
def file(kubelet):
    return kubelet.directory / f".kubeplug/holdings/{dns_label(RESOURCE)}.jsonl"


def port(id, number, resource=RESOURCE, **fields):
    return card(id, resource, edits=Edits(nodes=[DeviceNode(f"/dev/port{number}")]), **fields)


async def grant(kubelet, served, device):
    async with served(device):
        plugin = await kubelet.plugin(RESOURCE)
        kubelet.held = {RESOURCE: [device.id]}
        await plugin.allocate(device.id)


def write_checkpoint(kubelet, resource, id, *nodes):
    reply = pb.ContainerEdits(devices=[pb.DeviceSpec(host_path=path, container_path=path) for path in nodes])
    encoded = base64.b64encode(reply.SerializeToString()).decode()
    entry = {"PodUID": "u1", "ResourceName": resource, "DeviceIDs": {"-1": [id]}, "AllocResp": encoded}
    (kubelet.directory / "kubelet_internal_checkpoint").write_text(json.dumps({"Data": {"PodDeviceEntries": [entry]}}))


async def test_format_1_opens_even_with_fields_that_we_do_not_know(kubelet, served, file):
    shutil.copytree(Path(__file__).with_name("format-1"), file.parent)
    kubelet.held = {RESOURCE: ["old::1"]}
    async with served(card("new", hardware=["stick/0"], replicas=3), card("free")):
        health = {"old::1": "Unhealthy", "new::0": "Healthy", "new::1": "Healthy", "new::2": "Unhealthy"}
        await kubelet.plugin(RESOURCE, health=health | {"free": "Healthy"})


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b'{"version":1}\n{"resource":"exam', b"[]\n", NUL_IN_A_PATH])
async def test_a_damaged_file_withholds_its_own_resource_until_the_pod_ends(kubelet, served, file, damage, caplog):
    await grant(kubelet, served, card("a", hardware=["stick"]))
    file.write_bytes(damage)
    async with served(card("b", hardware=["stick"]), card("x", OTHER)):
        await kubelet.plugin(RESOURCE, health={"a": "Unhealthy", "b": "Unhealthy"})
        await kubelet.plugin(OTHER, health={"x": "Healthy"})
        kubelet.held = {}
        await kubelet.plugin(RESOURCE, health={"b": "Healthy"})
    assert Path(f"{file}.damaged").read_bytes() == damage
    assert caplog.text.count(f"{file} is damaged") == 1


async def test_a_damaged_file_takes_nothing_from_pods_whose_devices_are_as_they_were(kubelet, served, file):
    await grant(kubelet, served, card("a"))
    file.write_bytes(b"?")
    async with served(card("a"), card("b")):
        await kubelet.plugin(RESOURCE, health={"a": "Healthy", "b": "Healthy"})


async def test_a_newer_file_is_left_alone_and_still_counts(kubelet, served, file, caplog):
    await grant(kubelet, served, card("a", hardware=["stick"]))
    file.write_text(content := file.read_text().replace('"version":1', '"version":2'))
    async with served(card("b", hardware=["stick"]), card("c")):
        plugin = await kubelet.plugin(RESOURCE, health={"a": "Unhealthy", "b": "Unhealthy", "c": "Healthy"})
        kubelet.held = {RESOURCE: ["c"]}
        await plugin.allocate("c")
        await kubelet.plugin(RESOURCE, health={"b": "Healthy", "c": "Healthy"})
    assert file.read_text() == content
    assert "a newer kubeplug wrote" in caplog.text


async def test_a_full_disk_fails_no_pod_forgets_no_grant_and_is_made_up_for(kubelet, served, file, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(journal, "write_atomically", full)
    async with served(card("a", hardware=["stick"])) as serving:
        plugin = await kubelet.plugin(RESOURCE)
        await plugin.allocate("a")
        kubelet.held = {RESOURCE: ["a"]}
        serving.inventories[0].driver.set(card("b", hardware=["stick"]))
        await kubelet.plugin(RESOURCE, health={"a": "Unhealthy", "b": "Unhealthy"})
        assert "No space left" in serving.account.problem
        monkeypatch.undo()
        await eventually(file.exists)
        assert serving.account.problem is None
    assert caplog.text.count("No space left") == 1


def test_another_instances_grant_is_news_even_if_our_own_write_came_upon_it_first(tmp_path):
    def holding(id):
        return Holding(api=Api.DEVICE_PLUGIN, plugin=RESOURCE, resource=RESOURCE, id=id)

    ours, theirs = journal.Journal(tmp_path / "holdings"), journal.Journal(tmp_path / "holdings")
    theirs.add([holding("a")])
    ours.add([holding("b")])
    assert [ours.read(), ours.read()] == [True, False]
    assert [each.id for each in ours] == ["a", "b"]


async def test_holdings_stay_while_pod_resources_is_away(kubelet, served, file):
    await grant(kubelet, served, port("a", 0))
    await kubelet.restart()
    async with served(port("b", 0)) as serving:
        plugin = await kubelet.plugin(RESOURCE, health={"a": "Unhealthy", "b": "Unhealthy"})
        with pytest.raises(RpcError, match="it waits for the end of"):
            await plugin.allocate("b")
        file.unlink()  # As the manual says to.
        await kubelet.plugin(RESOURCE, health={"b": "Healthy"})
        assert serving.account.holdings() == []


async def test_an_allocate_asks_again_before_it_refuses_what_its_list_withholds(kubelet, root):
    kubelet.held = {OTHER: ["a"]}
    seldom = Timers(pod_resources_hurry=HOUR, pod_resources_poll=HOUR)
    async with serve_drivers([(Scripted(card("a")), Api.DEVICE_PLUGIN)], KubeletPaths.under(root), timers=seldom):
        plugin = await kubelet.plugin(RESOURCE, health={"a": "Unhealthy"})
        with pytest.raises(RpcError, match="it waits for the end of"):
            await plugin.allocate("a")
        kubelet.held = {}
        await plugin.allocate("a")
        await kubelet.plugin(RESOURCE, health={"a": "Healthy"})


@pytest.mark.parametrize("resource", [RESOURCE, "squat.ai/serial"])
async def test_a_pod_that_another_program_admitted_counts(kubelet, served, resource, caplog):
    write_checkpoint(kubelet, resource, "5ba9" * 10, "/dev/port0", "/dev/kfd")
    kubelet.held = {resource: ["5ba9" * 10]}
    async with served(port("a", 0), port("b", 1)):
        plugin = await kubelet.plugin(RESOURCE)
        assert [plugin.health[id] for id in "ab"] == ["Unhealthy", "Healthy"]
        kubelet.held = {}  # The checkpoint keeps it, as the kubelet's does.
        await kubelet.plugin(RESOURCE, health={"a": "Healthy", "b": "Healthy"})
    assert "waiting for the end of the pod default/holder" in caplog.text


async def test_a_grant_is_traced_when_the_checkpoint_has_it_only_after_pod_resources(kubelet, served):
    kubelet.held = {"squat.ai/serial": ["x"]}
    async with served(port("a", 0)) as serving:
        plugin = await kubelet.plugin(RESOURCE, health={"a": "Healthy"})
        await eventually(serving.account.holdings)
        write_checkpoint(kubelet, "squat.ai/serial", "x", "/dev/port0")
        with pytest.raises(RpcError, match="it waits for the end of the pod default/holder"):
            await plugin.allocate("a")


async def test_an_ended_pod_in_a_checkpoint_that_is_never_written_again_is_given_up(kubelet, served):
    write_checkpoint(kubelet, "squat.ai/serial", "x", "/dev/port0")
    async with served(port("a", 0)):
        plugin = await kubelet.plugin(RESOURCE, health={"a": "Healthy"})
    assert plugin.lists[0].devices[0].health == "Unhealthy"


@pytest.mark.parametrize(("held", "replicas", "healthy"), [("gpu::3", 1, 0), ("gpu", 3, 0), ("gpu::3", 3, 2)])
async def test_a_grant_with_no_nodes_is_traced_by_its_id(kubelet, served, held, replicas, healthy):
    kubelet.held = {"example.com/renamed": [held]}
    async with served(card("gpu", replicas=replicas)):
        assert list((await kubelet.plugin(RESOURCE)).health.values()).count("Healthy") == healthy


async def test_where_nothing_tells_what_a_pod_holds_the_log_says_so(kubelet, served, caplog):
    kubelet.held = {RESOURCE: ["mystery"], "vendor.com/else": ["a"]}
    async with served(card("a")):
        await kubelet.plugin(RESOURCE, health={"a": "Healthy", "mystery": "Unhealthy"})
        await eventually(lambda: "nothing tells which hardware" in caplog.text)
    assert caplog.text.count("nothing tells which hardware") == 1
