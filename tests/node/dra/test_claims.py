import msgspec
import pytest

from kubeplug.cli.node.report import status_report
from kubeplug.cluster.api import NODES, RESOURCE_CLAIMS
from kubeplug.errors import KubeplugError
from kubeplug.node import Node, PodError, Request, Unschedulable
from kubeplug.node.kubelet.dramanager.checkpoint import decode
from kubeplug.testing import StubPlugin

NAME = "stub.example.com"
pytestmark = pytest.mark.racy


def stored(node):
    return decode(node.layout.dra_checkpoint.read_bytes())


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (lambda reply: reply.claims.clear(), "left the claim app-devices out"),
        (lambda reply: reply.claims["stranger"], "the UID 'stranger', which it was not asked"),
    ],
)
async def test_a_faulty_answer_keeps_the_pod_pending_until_the_next_sync(rig, tamper, complaint):
    node = await rig.start(pod_resync=0.01)
    stub = await rig.stub()
    stub.tamper = tamper
    with pytest.raises(PodError, match=complaint) as failure:
        await node.admit(Request(), "app")
    assert (failure.value.pod.phase, failure.value.pod.reason) == ("Pending", "FailedPrepareDynamicResources")
    stub.tamper = lambda reply: None
    await node.wait_for(lambda: node.pod("app").phase == "Running")


async def test_a_claim_is_on_disk_before_its_prepare_which_has_a_deadline(rig):
    node = await rig.start(prepare=0.05)
    stub = await rig.stub()
    stub.errors["prepare"] = "hang"
    with pytest.raises(PodError, match="no answer in"):
        await node.admit(Request())
    assert [(claim.ClaimName, list(claim.PodUIDs)) for claim in stored(node)] == [("pod-1-devices", [node.pods[0].uid])]


async def test_a_pod_can_be_deleted_in_the_middle_of_its_prepare(rig):
    node = await rig.start()
    stub = await rig.stub()
    stub.errors["prepare"] = "hang"
    pod = node.submit(Request())
    await node.wait_for(stub.verbs)
    await node.delete(pod)
    assert (stub.verbs(), stored(node), node.cluster.objects(RESOURCE_CLAIMS)) == (["prepare", "unprepare"], [], [])


async def test_a_pod_cannot_end_until_it_is_unprepared_even_across_a_restart(rig):
    node = await rig.start()
    stub = await rig.stub()
    pod = await node.admit(Request())
    stub.errors["unprepare"] = "busy"
    with pytest.raises(PodError, match=r"cannot end .* busy"):
        await node.delete(pod)
    await node.restart()
    assert node.pod(pod).phase == "Terminating"
    stub.errors.clear()
    await node.wait_for(lambda: not node.pods)
    assert stored(node) == []


async def test_a_pod_that_is_deleted_while_the_kubelet_is_stopped_ends_after_its_start(rig):
    node = await rig.start()
    stub = await rig.stub()
    pod = await node.admit(Request())
    await node.stop_kubelet()
    with pytest.raises(PodError, match="kubelet is stopped"):
        await node.delete(pod)
    await node.start_kubelet()
    await node.wait_for(lambda: not node.pods)
    assert stub.verbs() == ["prepare", "unprepare"]


async def test_the_claim_of_a_pod_that_was_deleted_by_force_is_unprepared_later(rig):
    node = await rig.start()
    first = await rig.stub()
    pod = await node.admit(Request())
    await first.stop()
    await node.delete(pod, force=True)
    assert (node.pods, len(stored(node))) == ([], 1)
    second = await rig.stub(publish=False)
    await node.wait_for(lambda: not stored(node))
    assert second.verbs() == ["unprepare"]


async def test_force_still_unprepares_if_the_driver_is_there(rig):
    node = await rig.start()
    stub = await rig.stub()
    await node.delete(await node.admit(Request()), force=True)
    await node.wait_for(lambda: not stored(node))
    assert stub.verbs() == ["prepare", "unprepare"]


@pytest.mark.parametrize(("release", "entries"), [("1.36", 2), ("1.37", 1)])
async def test_the_next_sandbox_after_a_restart_prepares_a_shared_claim_again(rig, release, entries):
    node = await rig.start(release)
    stub, claim = await rig.stub(), await node.create_claim("shared")
    await node.restart_container(await node.admit(claim))
    await node.restart()
    await node.wait_for(node.kubelet.drivers.endpoints)
    assert stub.verbs() == ["prepare"]
    await node.admit(claim)
    assert len(stored(node)[0].DriverState[NAME].Devices) == entries


async def test_a_driver_that_does_not_write_its_spec_again_after_a_reboot_is_found_out(rig):
    node = await rig.start()
    await rig.stub()
    pod = await node.admit(Request())
    await node.reboot()
    await node.wait_for(lambda: node.pod(pod).reason == "CreateContainerError")
    assert f"defines {NAME}/device=a" in node.pod(pod).message


async def test_a_spec_whose_name_is_not_text_is_named_in_the_status(rig):
    node = await rig.start()
    await rig.stub()
    (node.layout.cdi / f"{NAME}.json").unlink()
    (node.layout.cdi / "caf\udce9\n.json").write_text("{")
    pod = node.submit(Request())
    await node.wait_for(lambda: node.pod(pod).reason == "CreateContainerError")
    (report,) = msgspec.json.decode(msgspec.json.encode(status_report(node)))["pods"]
    assert r"caf\udce9\n.json" in report["message"]


async def test_a_pod_waits_for_a_device_and_holds_none_meanwhile(rig):
    node = await rig.start(pod_retry=60)
    await rig.stub()
    first = await node.admit(Request())
    claims = [await node.create_claim(name) for name in "xy"]
    with pytest.raises(PodError, match=r"Unschedulable.*claim y.*1 in use.*beside.*claim x"):
        await node.admit(claims, "both")
    assert sum(bool(claim["status"]) for claim in node.cluster.objects(RESOURCE_CLAIMS)) == 1
    await node.delete(first)
    await node.wait_for(lambda: node.pod("both").phase == "Running")
    with pytest.raises(Unschedulable):
        await node.create_claim("third", allocate=True)
    with pytest.raises(PodError):
        await node.admit(Request(), "late")
    await node.delete("late")
    assert [claim["metadata"]["name"] for claim in node.cluster.objects(RESOURCE_CLAIMS)] == ["x", "y"]


async def test_one_pod_can_use_both_apis_and_a_driver_that_is_named_like_the_resource(rig):
    node = await rig.start()
    await rig.stub()
    async with StubPlugin(node.root, "example.com/old"):
        await node.wait_for_allocatable("example.com/old")
        pod = await node.admit({"example.com/old": 1, "example.com/stub": 1})
    assert [device.resource for device in pod.container().devices] == ["example.com/old", "claim:pod-1-devices"]
    assert pod.edits.env == {"A": "yes", "STUB_DEVICES": "a"}


async def test_a_node_leaves_nothing_of_its_own_on_the_api_server(root):
    async with Node(root) as node:
        await node.create_claim("left")
        assert len(node.cluster.objects(NODES)) == 1
    assert node.cluster.objects(NODES) == node.cluster.objects(RESOURCE_CLAIMS) == []


@pytest.mark.parametrize("damage", [lambda text: text[:-5], lambda text: text.replace(b"DRACheck", b"DRAcheck")])
async def test_a_corrupt_checkpoint_stops_the_kubelet_and_is_kept(rig, damage):
    node = await rig.start()
    await node.stop_kubelet()
    node.layout.dra_checkpoint.write_bytes(damaged := damage(node.layout.dra_checkpoint.read_bytes()))
    with pytest.raises(KubeplugError, match="dra_manager_state is corrupt"):
        await node.start_kubelet()
    assert node.layout.dra_checkpoint.read_bytes() == damaged


async def test_a_restarted_container_gets_the_cdi_spec_as_it_is_then(rig):
    node = await rig.start()
    stub = await rig.stub()
    pod = await node.admit(Request())
    (node.layout.cdi / f"{NAME}.json").write_text(stub.spec().replace("=yes", "=rewritten"))
    assert node.pod(pod).edits.env["A"] == "yes"
    assert (await node.restart_container(pod)).edits.env["A"] == "rewritten"
    assert stub.verbs() == ["prepare"]
