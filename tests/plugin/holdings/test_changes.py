"""A pod holds a device, its ID changes, and a second pod asks. These run on the embedded node, on a virtual clock."""

import asyncio
import shutil
import socket
from contextlib import AsyncExitStack

import pytest

from kubeplug import Api, DeviceNode, Edits
from kubeplug.cluster.api import RESOURCE_SLICES
from kubeplug.drivers.simulated import Simulated
from kubeplug.node import Phase, PodError
from kubeplug.plugin.dra.kubelet_claims import KubeletClaims
from kubeplug.plugin.holdings.cordons import Cordon
from kubeplug.plugin.holdings.podresources import PodResources
from kubeplug.plugin.paths import KubeletPaths
from tests.plugin.dra.rig import Hooked
from tests.support.clock import HOUR, pass_time
from tests.support.drivers import RESOURCE, Scripted, card, gpus

DP, DRA = Api.DEVICE_PLUGIN, Api.DRA
OTHER = "example.com/other"


def port(id, *numbers, resource=RESOURCE, **fields):
    return card(id, resource, edits=Edits(nodes=[DeviceNode(f"/dev/port{n}") for n in numbers]), **fields)


def named(name, *devices, kind=Scripted):
    driver = kind(*devices)
    driver.name = name
    return driver


def free(node, resource=RESOURCE):
    """How many more pods the node's own allocators would admit."""
    listed = node.kubelet.devices.state.free_count(resource)
    published = [each.key for each in node.published if each.body["attributes"]["resource"]["string"] == resource]
    tainted = {each.key for each in node.published if each.body.get("taints")}
    return listed + len(set(published) - node.allocated - tainted)


SPARE = port("spare", 9, resource="example.com/spare")
CHANGES = {
    "a new ID": ([port("a", 0)], [port("b", 0)]),
    "one more node": ([port("a", 0)], [port("b", 0, 1)]),
    "shared to exclusive": ([port("a", 0, replicas=2)], [port("a", 0)]),
    "exclusive to shared": ([port("a", 0)], [port("a", 0, replicas=2)]),
    "a new resource": ([port("a", 0)], [port("b", 0, resource=OTHER)]),
    "its node becomes a common one": ([port("a", 0)], [port("c", 0, 2, resource=OTHER), port("b", 0, 1)]),
    "no nodes": ([card("a", replicas=2)], [card("a", OTHER)]),
    "split into parts": ([card("a", hardware=["gpu"])], [card("p", hardware=["gpu/0"])]),
    "parts joined": ([card("p", hardware=["gpu/0"])], [card("a", hardware=["gpu"])]),
    "part of it moves to another ID": ([port("a", 0, 1)], [port("a", 0), port("b", 1, resource=OTHER)]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("how", ["reload", "restart"])
@pytest.mark.parametrize(("before", "after"), [(DP, DP), (DRA, DRA), (DP, DRA), (DRA, DP)])
async def test_held_hardware_is_withheld_until_its_pod_ends(node, served, change, how, before, after, caplog):
    old, new = CHANGES[change]
    resource = new[-1].resource
    async with AsyncExitStack() as stack:
        serving = await stack.enter_async_context(served((Scripted(*old, SPARE), before)))
        await pass_time(2)
        first = await node.admit({RESOURCE: 1}, "first")
        if how == "reload":
            await serving.update([(Scripted(*new, SPARE), after)])
        else:
            await stack.aclose()
            await stack.enter_async_context(served((Scripted(*new, SPARE), after)))
        await pass_time(45)
        assert (free(node, resource), free(node, SPARE.resource)) == (0, 1)
        assert "waiting for the end of the pod default/first" in caplog.text
        caplog.clear()
        await node.delete(first)
        await pass_time(3)
        assert free(node, resource) == new[-1].replica_count
        assert "waiting for the end" not in caplog.text, "it was offered, and then withheld again"
        await node.admit({resource: 1})


@pytest.mark.parametrize("api", Api)
async def test_a_device_that_gains_replicas_beside_the_held_one_gives_those_that_it_offers(node, served, api):
    async with served((driver := Scripted(port("a", 0)), api)):
        await pass_time(2)
        await node.admit({RESOURCE: 1})
        driver.set(port("a", 0, replicas=["a", "a-1"]))
        await pass_time(2)
        assert free(node) == 1
        await node.admit({RESOURCE: 1})


async def test_a_cordon_takes_a_device_whose_pod_ended_before_pod_resources_showed_it(node, served):
    async with served((Scripted(port("a", 0)), DP)) as serving:
        await pass_time(2)
        pod = await node.admit({RESOURCE: 1})
        node.kubelet.devices.checkpoint.flush()
        await node.delete(pod)
        await serving.account.cordons.change(add=[Cordon(RESOURCE, "a")])
        serving.account.review()
        await pass_time(10)
        assert free(node) == 0


async def test_an_answer_from_before_a_claims_release_withholds_nothing_after_it(node, served, monkeypatch, caplog):
    call, composed, delivery = PodResources._call, asyncio.Event(), asyncio.Event()

    async def late(self, method):
        reply = await call(self, method)
        composed.set()
        await delivery.wait()
        return reply

    async with served((Scripted(port("a", 0)), DRA)) as serving:
        await pass_time(2)
        first = await node.admit({RESOURCE: 1})
        await serving.update([(Scripted(port("a", 0)), DP)])
        await pass_time(45)
        monkeypatch.setattr(PodResources, "_call", late)
        await pass_time(2)
        assert composed.is_set()
        caplog.clear()
        await node.delete(first)
        await pass_time(1)
        assert free(node) == 1
        delivery.set()
        await pass_time(3)
        assert "waiting for the end" not in caplog.text


@pytest.mark.parametrize("api", Api)
async def test_sharing_loses_only_a_replica_for_each_orphan(node, served, api):
    async with served((driver := Scripted(port("a", 0, replicas=4)), api)):
        await pass_time(2)
        pods = [await node.admit({RESOURCE: 1}) for _ in range(2)]
        driver.set(port("b", 0, replicas=5))
        for left in 3, 4:
            await pass_time(3)
            assert free(node) == left
            await node.delete(pods.pop())


@pytest.mark.parametrize("api", Api)
async def test_overlap_that_the_config_asks_for_is_served_with_a_note(node, served, api, caplog):
    caplog.set_level("INFO")
    async with served((Scripted(card("a", hardware=["cam"]), card("b", OTHER, hardware=["cam/video"])), api)):
        await pass_time(2)
        await node.admit({RESOURCE: 1})
        await pass_time(2)
        await node.admit({OTHER: 1})
    assert caplog.text.count(f"{RESOURCE} and {OTHER} both offer cam/video") == 1


@pytest.mark.parametrize("api", Api)
@pytest.mark.parametrize("nodes", [[(0, 7), (1, 7), (2, 7)], [(0, 7), (1, 7)], [(7,), (7,), (7,)]], ids=str)
async def test_a_node_that_all_devices_share_is_nobodys_hardware(node, served, api, nodes):
    devices = [port(f"d{number}", *own) for number, own in enumerate(nodes)]
    async with served((driver := Scripted(*devices), api)):
        await pass_time(2)
        pod = await node.admit({RESOURCE: 1})
        assert pod.device_ids == ["d0"]
        driver.set(*devices[1:])
        await pass_time(3)
        assert free(node) == len(devices) - 1
        await node.restart_container(pod)


@pytest.mark.parametrize("event", ["a kubelet restart", "a reboot"])
async def test_a_holding_outlasts_the_kubelet(node, served, event):
    async with served((Scripted(port("a", 0)), DP)):
        await pass_time(2)
        first = await node.admit({RESOURCE: 1})
        await (node.restart() if event == "a kubelet restart" else node.reboot())
        await pass_time(60)
    assert node.pod(first).phase is Phase.RUNNING
    async with served((Scripted(port("b", 0)), DP)):
        await pass_time(60)
        assert free(node) == 0


async def test_a_pod_that_ended_while_no_instance_ran_holds_nothing(node, served, caplog):
    async with served((Scripted(port("a", 0)), DP)):
        await pass_time(2)
        first = await node.admit({RESOURCE: 1})
    await pass_time(1)
    await node.delete(first)
    async with served((Scripted(port("b", 0)), DP)):
        await pass_time(3)
        assert (free(node), node.capacity[RESOURCE]) == (1, 1)
    assert "withholding" not in caplog.text


async def test_an_init_container_holds_its_device_though_pod_resources_does_not_show_it(node, served):
    spec = {
        "initContainers": [{"name": "flash", "resources": {"limits": {RESOURCE: 1}}}],
        "containers": [{"name": "app"}],
    }
    async with served((driver := Scripted(port("a", 0)), DP)):
        await pass_time(2)
        first = await node.admit({"kind": "Pod", "spec": spec})
        await pass_time(60)
        driver.set(port("b", 0))
        await pass_time(60)
        assert free(node) == 0
        await node.delete(first)
        await pass_time(3)
        assert free(node) == 1


@pytest.mark.parametrize("api", Api)
async def test_an_orphan_that_withholds_only_later_is_followed_to_its_end(node, served, api):
    async with served((Scripted(port("a", 0)), DP)):
        await pass_time(2)
        first = await node.admit({RESOURCE: 1})
        await pass_time(2)
    shutil.rmtree(KubeletPaths.under(node.root).own_directory)  # As if another program had admitted it.
    async with served((driver := Scripted(SPARE), api)):
        await pass_time(HOUR)
        driver.set(SPARE, port("b", 0, resource=OTHER))
        await pass_time(3)
        assert free(node, OTHER) == 0
        driver.set(SPARE)
        await pass_time(HOUR)
        driver.set(SPARE, port("b", 0, resource=OTHER))
        await pass_time(3)
        assert free(node, OTHER) == 0
        await node.delete(first)
        await pass_time(3)
        assert free(node, OTHER) == 1


@pytest.mark.parametrize(("one", "two"), [(DP, DP), (DP, DRA), (DRA, DP), (DRA, DRA)])
async def test_of_two_instances_that_offer_one_device_under_two_names_only_one_grants_it(node, served, one, two):
    async with (
        served((Scripted(port("a", 0)), one)),
        served((named("new.example.com", port("a", 0, resource=OTHER)), two)),
    ):
        await pass_time(2)
        await node.admit({RESOURCE: 1}, "first")
        with pytest.raises(PodError, match=r"is withheld|no device"):
            await node.admit({OTHER: 1})


@pytest.mark.parametrize("how", ["reload", "restart"])
@pytest.mark.parametrize("change", ["removed", "renamed", "moved to the other API"])
async def test_a_pod_can_end_after_its_dra_driver_has_left_the_config(node, served, change, how):
    new = {
        "removed": (named("else.example.com", SPARE), DP),
        "renamed": (named("new.example.com", port("a", 0)), DRA),
        "moved to the other API": (Scripted(port("a", 0)), DP),
    }[change]
    async with AsyncExitStack() as stack:
        serving = await stack.enter_async_context(served((old := Hooked(port("a", 0), port("b", 1)), DRA)))
        await pass_time(2)
        first = await node.admit({RESOURCE: 1})
        if how == "reload":
            await serving.update([new])
        else:
            await stack.aclose()
            await stack.enter_async_context(served(new))
        await pass_time(120)
        assert free(node) == 0
        await node.restart()
        await pass_time(5)
        await node.restart_container(first)
        await node.delete(first)
        await pass_time(3)
        assert free(node) == (change != "removed")
        assert not list(node.root.glob(f"plugins_registry/{Scripted.name}*"))
        assert not list(node.root.glob("cdi/*"))
    assert old.calls == ["prepare a", "release a"][: 2 if how == "reload" else 1]


@pytest.mark.parametrize("how", ["reload", "restart"])
@pytest.mark.parametrize("hook", ["prepare", "release"])
async def test_a_retired_driver_answers_for_a_claim_that_another_drivers_failure_has_held_up(node, served, hook, how):
    class Failing(Scripted):
        is_mended = False

    def fail(self, grant):
        if not self.is_mended:
            raise RuntimeError("not now")

    setattr(Failing, hook, fail)
    # The kubelet calls them by name. So the one that is retired has had no call, or has released the claim already.
    failing = named("m.example.com", port("a", 0), kind=Failing)
    retired = named("z.example.com" if hook == "prepare" else "a.example.com", SPARE)
    async with AsyncExitStack() as stack:
        serving = await stack.enter_async_context(served((failing, DRA), (retired, DRA)))
        await pass_time(2)
        pod = node.submit({RESOURCE: 1, SPARE.resource: 1})
        await pass_time(2)
        if how == "reload":
            await serving.update([(failing, DRA)])
            await pass_time(2)
        if hook == "release":
            with pytest.raises(PodError, match="not now"):
                await node.delete(pod)
        if how == "restart":
            await stack.aclose()
            await stack.enter_async_context(served((failing, DRA)))
        await pass_time(2)
        failing.is_mended = True
        if hook == "prepare":
            await node.delete(pod)
        await pass_time(60)
        assert not node.pods
        assert [path.name[0] for path in node.root.glob("plugins_registry/*.sock")] == ["m"]


@pytest.mark.parametrize(("name", "stay"), [(Scripted.name, False), ("else.example.com", True)])
async def test_old_slices_go_at_once_only_if_the_driver_has_moved_to_the_other_api(node, served, name, stay):
    async with served((Scripted(port("a", 0)), DRA)):
        await pass_time(2)
        await node.admit({RESOURCE: 1})
    async with served((named(name, port("a", 0)), DP)):
        await pass_time(1)
        assert bool(node.published) == stay
        await pass_time(10)
        assert not node.published


async def test_a_retired_driver_gives_way_to_an_instance_that_serves_it(node, served):
    async with served((Scripted(port("a", 0), port("b", 1)), DRA)):
        await pass_time(2)
        await node.admit({RESOURCE: 1})
    async with served((named("else.example.com", SPARE), DP)):
        await pass_time(5)
        async with served((Scripted(port("a", 0), port("b", 1)), DRA)):
            await pass_time(60)
            assert len(list(node.root.glob("plugins_registry/*.sock"))) == 1
            await node.admit({RESOURCE: 1})


@pytest.mark.parametrize("order", [1, -1])
async def test_a_name_stays_with_its_resource_when_the_config_is_reordered(node, served, order):
    devices = [port("a", 0), port("a", 0, resource=OTHER)][::order]
    names = []
    for each in devices, devices[::-1]:
        async with served((Scripted(*each), DRA)):
            await pass_time(2)
            names.append({found.key[2]: found.body["attributes"]["resource"]["string"] for found in node.published})
    assert names[0] == names[1]
    assert names[0]["a"] == devices[0].resource


async def test_nothing_wakes_for_a_pod_whose_device_is_as_it_was(node, served):
    async with served((Scripted(port("a", 0), port("b", 1)), DP)) as serving:
        await pass_time(2)
        await node.admit({RESOURCE: 1})
        await pass_time(5)
        questions = sum(call.method == "List" for call in node.calls)
        await pass_time(HOUR)
        assert sum(call.method == "List" for call in node.calls) == questions
        assert [holding.pod for holding in serving.account.holdings()] == ["default/pod-1"]


async def test_a_stored_driver_of_format_1_is_made_again(node, served):
    async with served((Simulated(count=1), DRA)):
        await pass_time(2)
        pod = await node.admit({"example.com/gpu": 1})
    recipe = '{"use":"simulated","directory":"/","hostRoot":"/","options":{"keys":{"count":"1"}}}'
    (node.root / "plugins/gpu.example.com/driver.json").write_text(f'{{"version":1,"resources":[],"recipe":{recipe}}}')
    async with served((Scripted(SPARE), DP)):
        await pass_time(40)
        assert node.pod(pod).health == {"gpu-0": "Healthy"}


async def test_a_held_resource_stays_registered_after_a_switch_to_dra(node, served):
    async with served((Scripted(port("a", 0), port("b", 1)), DP)):
        await pass_time(2)
        old = await node.admit({RESOURCE: 1})
    async with served((Scripted(port("a", 0), port("b", 1)), DRA)):
        await pass_time(330)
        assert (await node.admit({RESOURCE: 1})).device_ids == ["b"]
        await node.restart_container(old)
        await node.delete(old)
        await pass_time(3)
        assert not list(node.root.glob("device-plugins/kp-*"))


async def test_a_reload_to_dra_leaves_no_before_start_hook_in_the_way(node, served):
    class Flashing(Scripted):
        def before_start(self, grant):
            pass

    async with served((Flashing(port("a", 0), port("b", 1)), DP)) as serving:
        await pass_time(2)
        old = await node.admit({RESOURCE: 1})
        await serving.update([(Flashing(port("a", 0), port("b", 1)), DRA)])
        await pass_time(3)
        assert (await node.admit({RESOURCE: 1})).device_ids == ["b"]
        await node.restart_container(old)


async def test_the_journal_does_not_grow_with_each_pod(node, served):
    async with served((Scripted(port("a", 0)), DP)):
        for _ in range(25):
            await pass_time(1)
            pod = await node.admit({RESOURCE: 1})
            await pass_time(1)
            await node.delete(pod)
        assert len(next(node.root.glob("device-plugins/.kubeplug/holdings/*")).read_bytes().splitlines()) < 24


async def test_a_retired_driver_leaves_the_kubelets_claims_and_the_slices_to_another_program(node, served, monkeypatch):
    kept = named("kept.example.com", SPARE)
    async with served((Scripted(port("a", 0)), DRA), (kept, DRA)) as serving:
        await pass_time(2)
        specs = [each["spec"] for each in node.cluster.objects(RESOURCE_SLICES) if each["spec"]["driver"] != kept.name]
        monkeypatch.setattr(KubeletClaims, "any", lambda self: self._marker.exists())
        await serving.update([(kept, DRA)])
        await pass_time(1)
        assert list(node.root.glob(f"plugins_registry/{Scripted.name}-*"))
        with socket.socket(socket.AF_UNIX) as successor:
            successor.bind(str(theirs := node.root / f"plugins_registry/{Scripted.name}-reg.sock"))
            await node.cluster.create(RESOURCE_SLICES, {"metadata": {"name": "theirs"}, "spec": specs[0]})
            await pass_time(15)
            assert list(node.root.glob(f"plugins_registry/{Scripted.name}-*")) == [theirs]
            assert not KubeletPaths.under(node.root).served_marker(Scripted.name).exists()
            assert free(node) == 1


async def test_a_grant_without_nodes_keeps_its_hardware_over_a_reboot_that_swaps_ids(node, served):
    async with served((Scripted(*gpus("ab")), DP)):
        await pass_time(2)
        first = await node.admit({RESOURCE: 1}, "first")
        await pass_time(2)
    async with served((Scripted(*gpus("ba")), DP)):
        await node.reboot()
        await pass_time(45)
        assert (node.pod("first").edits, free(node)) == (first.edits, 0)
        await node.delete(first)
        await pass_time(3)
        assert free(node) == 2


@pytest.mark.parametrize("hotplug", [False, True])
async def test_an_earlier_pods_entry_in_the_kubelets_checkpoint_withholds_no_free_device(node, served, hotplug):
    """As after a full disk, on which neither we nor the kubelet could store the last grant."""
    devices = [port(id, number, hotplug=hotplug) for number, id in enumerate("abc")]
    checkpoint = node.root / "device-plugins/kubelet_internal_checkpoint"
    async with served((Scripted(*devices), DP)):
        await pass_time(2)
        earlier = await node.admit({RESOURCE: 3})
        await pass_time(2)
        stale = checkpoint.read_bytes()
        await node.delete(earlier)
        await node.admit({RESOURCE: 1})
    await pass_time(2)
    shutil.rmtree(node.root / "device-plugins/.kubeplug/holdings")
    checkpoint.write_bytes(stale)
    async with served((Scripted(*devices, SPARE), DP)):
        await pass_time(2)
        await node.admit({SPARE.resource: 1})  # The kubelet writes its checkpoint again.
        await pass_time(45)
        assert free(node) == 2


async def test_each_id_of_an_unrecorded_grant_holds_only_its_own_share(node, served):
    devices = port("a", 0, replicas=2), port("b", 1, replicas=2)
    async with served((Scripted(*devices), DP)):
        await pass_time(2)
        await node.admit({RESOURCE: 3})
        await pass_time(2)
    shutil.rmtree(node.root / "device-plugins/.kubeplug/holdings")
    async with served((Scripted(*devices), DP)):
        await pass_time(45)
        assert free(node) == 1


async def test_a_retired_driver_comes_back_for_a_claim_that_the_kubelet_records_as_it_leaves(node, served, monkeypatch):
    """The kubelet notices a socket's end only within a second, and until then records claims for the driver."""
    async with served((Scripted(port("a", 0)), DRA)) as serving:
        await pass_time(2)
        await serving.update([(Scripted(port("a", 0)), DP)])
        await pass_time(1)
        assert not list(node.root.glob("plugins_registry/*"))
        with monkeypatch.context() as patch:
            patch.setattr(KubeletClaims, "any", lambda self: self._marker.exists())
            await pass_time(5)
            assert list(node.root.glob("plugins_registry/*"))
        await pass_time(30)
        assert (list(node.root.glob("plugins_registry/*")), list(serving.retired)) == ([], [])
