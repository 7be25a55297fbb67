import pytest

from kubeplug import ConfigError
from kubeplug.cluster.api import DEVICE_TAINT_RULES, RESOURCE_CLAIMS, RESOURCE_SLICES
from kubeplug.node import Node, PodError, Request
from tests.node.dra.manifests import TAINT, claim, pod, rule
from tests.support.clock import HOUR, pass_time

CLASS = "stub.example.com"


def tolerant(name, *seconds):
    tolerations = [{"key": TAINT, "effect": "NoExecute", "tolerationSeconds": each} for each in seconds]
    return [claim(name, CLASS, tolerations=tolerations), pod(name, claim=name)]


async def names_after(node, seconds):
    await pass_time(seconds)
    return [each.name for each in node.pods]


@pytest.fixture
async def node(rig):
    node = await rig.start(health_reopen=5)
    node.stub = await rig.stub(serves_health=False)
    return node


async def test_a_pod_goes_when_its_shortest_toleration_has_run_out(node):
    await node.admit([*tolerant("brief", 900, 300), *tolerant("always", 300, None)])
    await pass_time(HOUR)
    await node.apply(rule("all"))
    assert await names_after(node, 200) == ["brief", "always"]
    await node.apply(rule("all"))
    assert await names_after(node, 90) == ["brief", "always"]
    assert await names_after(node, 20) == ["always"]
    assert await names_after(node, HOUR) == ["always"]
    assert node.stub.verbs().count("unprepare") == 1
    assert any("from the rule all, which the request one tolerates for 300 s" in each.message for each in node.events)


async def test_a_taint_that_goes_in_time_evicts_nobody_and_the_next_starts_afresh(node):
    await node.admit(tolerant("p", 300))
    for _ in range(2):
        await node.apply(rule("all"))
        assert await names_after(node, 200) == ["p"]
        await node.remove(rule("all"))
    assert await names_after(node, HOUR) == ["p"]


async def test_the_time_runs_from_the_taint_and_not_from_the_pod(node):
    old = rule("old")
    old["spec"]["taint"]["timeAdded"] = "2020-01-01T00:00:00Z"
    with pytest.raises(PodError, match="p was evicted"):
        await node.admit([old, *tolerant("p", 300)])
    assert node.pods == node.stub.calls == []


async def test_another_change_of_the_slice_does_not_start_the_time_again(node):
    await node.admit(tolerant("p", 300))
    taints = [{"key": TAINT, "effect": "NoExecute"}]
    await node.cluster.patch(RESOURCE_SLICES, CLASS, {"spec": {"devices": [{"name": "a", "taints": taints}]}})
    assert await names_after(node, 200) == ["p"]
    await node.cluster.patch(RESOURCE_SLICES, CLASS, {"spec": {"pool": {"generation": 2}}})
    assert await names_after(node, 110) == []


async def test_all_pods_of_a_shared_claim_go_even_if_the_kubelet_is_away(node):
    await node.admit([claim("c", CLASS), pod("a", claim="c"), pod("b", claim="c")])
    await node.stop_kubelet()
    await node.cluster.create(DEVICE_TAINT_RULES, rule("from-kubectl", device="a"))
    await node.wait_for(lambda: {each.phase for each in node.pods} == {"Terminating"})
    await node.start_kubelet()
    await node.wait_for(lambda: not node.pods)
    assert node.cluster.objects(RESOURCE_CLAIMS) == []


async def test_rules_that_do_not_apply_and_a_tolerated_key_evict_nobody(node):
    await node.admit(Request(tolerations=["other"]), "p")
    unselected, tolerated = rule("no-selector"), rule("tolerated")
    del unselected["spec"]["deviceSelector"]
    tolerated["spec"]["taint"]["key"] = "other"
    await node.apply([unselected, tolerated, rule("b", device="b"), rule("soft", "NoSchedule"), rule("off", "None")])
    assert await names_after(node, HOUR) == ["p"]


async def test_a_tainted_device_is_not_allocatable_until_its_rule_goes(node):
    await node.apply(soft := rule("b", "NoSchedule", device="b"))
    assert (node.capacity, node.allocatable) == ({CLASS: 2}, {CLASS: 1})
    await node.remove(soft)
    assert node.allocatable == {CLASS: 2}


async def test_a_node_takes_its_rules_with_it(root):
    async with Node(root) as node:
        await node.apply(rule("all"))
        assert len(node.cluster.objects(DEVICE_TAINT_RULES)) == 1
    assert node.cluster.objects(DEVICE_TAINT_RULES) == []


async def test_a_release_without_taints_refuses_a_rule(rig):
    with pytest.raises(ConfigError, match=r"1\.32 has no DeviceTaintRule"):
        await (await rig.start("1.32")).apply(rule("all"))


async def test_a_toleration_that_names_no_effect_is_told_what_it_lacks(node):
    await node.apply(rule("all"))
    with pytest.raises(PodError, match="which the request one tolerates only for scheduling; add effect: NoExecute"):
        await node.admit([claim("c", CLASS, tolerations=[{"operator": "Exists"}]), pod("p", claim="c")])
