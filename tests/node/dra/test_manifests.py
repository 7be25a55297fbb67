"""Files of Pods and what they need, with the simulated driver."""

import json

import pytest
import yaml

from kubeplug import ConfigError, KubeplugError
from kubeplug.cluster.api import NAMESPACES, PODS, RESOURCE_CLAIMS
from kubeplug.drivers.simulated import Simulated
from kubeplug.node import ContainerSpec, PodSpec, Role
from kubeplug.node.manifests.files import parse_manifests
from kubeplug.testing import PodError
from tests.node.dra.manifests import claim, device_class, document, in_namespace, pod, rule, template

GPU, CLASS = "example.com/gpu", "gpu.example.com"


@pytest.fixture
def gpus(node):
    node.serve(Simulated(count=4), "dra")
    return node


def stored(node, kind):
    return node._node.cluster.objects(kind)


def numbers(pods):
    """Each pod's GPUs, or its phase if it does not run."""
    return ["".join(name[4:] for name in each.device_ids) if each.phase == "Running" else each.phase for each in pods]


def deployment(name, replicas, **spec):
    template = {"spec": pod("", template="t")["spec"] | spec}
    return document("Deployment", name, {"replicas": replicas, "template": template}, "apps/v1")


def group(name, min_count, shares=True):
    spec = {"schedulingPolicy": {"gang": {"minCount": min_count}}}
    claims = [{"name": "mine", "resourceClaimTemplateName": "t"}] if shares else []
    return document("PodGroup", name, spec | {"resourceClaims": claims}, "scheduling.k8s.io/v1alpha2")


def members(name, replicas, of=None):
    return deployment(name, replicas, schedulingGroup={"podGroupName": of or name})


@pytest.mark.parametrize("form", ["dicts", "text", "path", "name", "list"])
def test_pods_share_a_claim_and_each_get_their_own_from_a_template(gpus, tmp_path, form):
    documents = [claim("c", CLASS), *(pod(name, claim="c") for name in "ab"), template("t", CLASS), deployment("d", 2)]
    (file := tmp_path / "all.yaml").write_text(text := yaml.safe_dump_all(documents))
    as_list = {"kind": "List", "items": documents}
    given = {"dicts": documents, "text": text, "path": file, "name": str(file), "list": as_list}[form]
    pods = gpus.apply(given)
    assert ([each.name for each in pods], numbers(pods)) == (["a", "b", "d-0", "d-1"], ["0", "0", "1", "2"])
    gpus.remove(given)
    assert gpus.pods == stored(gpus, RESOURCE_CLAIMS) == []
    with pytest.raises(ConfigError, match="put the ResourceClaimTemplate t in the same file"):
        gpus.apply(pod("e", template="t"))


def test_admit_requires_that_all_pods_run(gpus):
    assert gpus.admit([template("t", CLASS), deployment("d", 3)]).name == "d-0"
    with pytest.raises(PodError, match="e-1 cannot start"):
        gpus.admit(deployment("e", 2))
    with pytest.raises(ConfigError, match="a name is for one"):
        gpus.admit(deployment("f", 2), "f")
    with pytest.raises(ConfigError, match="0 Pods"):
        gpus.admit(template("t", CLASS))


def test_a_file_with_one_refused_pod_changes_nothing(gpus):
    gpus.apply([template("t", CLASS), pod("a", template="t")])
    for bad in pod("a", template="t"), pod("c", limits={"example.com/none": 1}), pod("c", template="none"):
        with pytest.raises(KubeplugError):
            gpus.apply([template("t", CLASS, count=2), rule("all"), pod("b", template="t"), bad])
    assert numbers([*gpus.pods, gpus.admit(pod("b", template="t"))]) == ["0", "1"]


def test_a_pod_waits_for_a_claim_of_a_later_file(gpus):
    assert numbers(gpus.apply(pod("a", claim="c"))) == ["Pending"]
    gpus.apply(claim("c", CLASS))
    gpus.wait_for(lambda: numbers(gpus.pods) == ["0"], 5)


def test_namespaces_keep_names_apart_and_take_their_pods_along(gpus):
    red = in_namespace("red", template("t", CLASS), pod("p", template="t"), labels={"team": "red"})
    blue = in_namespace("blue", template("t", CLASS, count=2), pod("p", template="t"))
    assert numbers(gpus.apply([*red, *blue])) == ["0", "12"]
    assert [each["metadata"]["labels"] for each in stored(gpus, NAMESPACES)] == [{}, {"team": "red"}]
    gpus.remove(red[0])
    assert [each.key for each in gpus.pods] == ["blue/p"]
    with pytest.raises(ConfigError, match="is in the namespace blue; put it in the pod's, red"):
        gpus.apply(red[2])


def test_a_template_with_no_namespace_serves_the_pods_of_its_file(gpus):
    assert numbers(gpus.apply([template("t", CLASS), in_namespace("red", pod("p", template="t"))[1]])) == ["0"]


def test_admin_access_needs_the_namespaces_label(gpus):
    watcher = claim("c", CLASS, adminAccess=True, allocationMode="All"), pod("watcher", claim="c")
    gpus.admit(GPU)
    with pytest.raises(ConfigError, match="give the Namespace ops the label"):
        gpus.admit(in_namespace("ops", *watcher))
    started = gpus.admit(in_namespace("ops", *watcher, labels={"resource.kubernetes.io/admin-access": "true"}))
    assert (numbers([started]), started.edits.env["DRA_ADMIN_ACCESS"]) == (["0123"], "true")


def test_limits_ask_for_a_class_by_either_of_its_names(gpus):
    config = [{"opaque": {"driver": CLASS, "parameters": {"sharing": {"strategy": "SpacePartitioning"}}}}]
    gpus.apply(split := device_class("split", CLASS, extendedResourceName="example.com/split", config=config))
    for index, resource in enumerate(["example.com/split", "deviceclass.resource.kubernetes.io/split"]):
        assert gpus.admit({resource: 1}).edits.env[f"GPU_DEVICE_{index}_PARTITION_COUNT"] == "1"
    assert gpus.admit({f"deviceclass.resource.kubernetes.io/{CLASS}": 1}).device_ids == ["gpu-2"]
    gpus.remove(split)
    with pytest.raises(KubeplugError, match=r"no plugin has listed example\.com/split"):
        gpus.admit("example.com/split")
    with pytest.raises(PodError, match="class split"):
        gpus.admit("deviceclass.resource.kubernetes.io/split")


def test_a_device_plugin_comes_before_a_class_while_it_has_healthy_devices(gpus):
    stub = gpus.stub("example.com/both", ["old"])
    gpus.apply(device_class("both", CLASS, extendedResourceName="example.com/both"))
    assert gpus.admit("example.com/both").device_ids == ["old"]
    stub.set_health("old", "Unhealthy")
    gpus.wait_for_allocatable("example.com/both", 0)
    assert gpus.admit("example.com/both").device_ids == ["gpu-0"]


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("init:1 app:1", "0 0"),
        ("init:1 app:2", "01 01"),
        ("init:3 init:2 app:1", "012 012 2"),
        ("init:1 sidecar:1 init:2 app:1", "1 1 02 2"),
        pytest.param("init:1 app:1", "0 1", marks=pytest.mark.kubeplug(kubelet_version="1.34")),
    ],
)
def test_init_containers_borrow_the_devices_of_later_containers(gpus, asked, expected):
    pairs = [word.split(":") for word in asked.split()]
    containers = [ContainerSpec(f"c{n}", {GPU: int(count)}, Role(role)) for n, (role, count) in enumerate(pairs)]
    started = gpus.admit(PodSpec(containers))
    assert " ".join("".join(name[4:] for name in each.device_ids) for each in started.containers) == expected
    mappings = stored(gpus, PODS)[0]["status"]["extendedResourceClaimStatus"]["requestMappings"]
    assert {each["containerName"] for each in mappings} == {each.name for each in containers}


def test_the_pods_of_a_group_share_its_claim(gpus):
    pods = gpus.apply([template("t", CLASS), group("a", 2), members("a", 2), group("b", 2), members("b", 3)])
    assert numbers(pods) == ["0", "0", "1", "1", "1"]


def test_a_gang_waits_for_its_members(gpus):
    (first,) = gpus.apply([template("t", CLASS), group("g", 2), members("a", 1, "g")])
    assert "starts with 2 pods at once, and has 1" in first.message
    gpus.apply(members("b", 1, "g"))
    gpus.wait_for(lambda: numbers(gpus.pods) == ["0", "0"], 5)


def test_a_gang_takes_no_device_until_enough_fit(gpus):
    holder = gpus.admit({GPU: 2})
    pods = gpus.apply([template("t", CLASS), group("g", 3, shares=False), members("g", 3)])
    assert numbers(pods) == ["Pending"] * 3
    assert "g-2 does not fit" in pods[0].message
    gpus.delete(gpus.admit({GPU: 2}))
    gpus.delete(holder)
    gpus.wait_for(lambda: sorted(numbers(gpus.pods)) == ["0", "1", "2"], 5)


@pytest.mark.parametrize(
    ("kind", "spec", "count"),
    [
        ("Job", {}, 1),
        ("Job", {"parallelism": 3, "completions": 2}, 2),
        ("DaemonSet", {}, 1),
        ("StatefulSet", {"replicas": 0}, 0),
    ],
)
def test_a_workload_has_as_many_pods_as_it_would_start_with(kind, spec, count):
    text = yaml.safe_dump(document(kind, "w", spec | {"template": {"spec": pod("")["spec"]}}))
    assert len(parse_manifests(text.encode(), "w.yaml").pods) == count


def with_taint(**taint):
    return document("DeviceTaintRule", "r", {"taint": {"key": "a", "effect": "NoExecute"} | taint})


@pytest.mark.parametrize("written", ["2030-01-31T12:00:00Z", "2030-01-31 13:00:00+0100"])
def test_a_taints_time_is_sent_as_an_api_server_takes_it(written):
    rules = parse_manifests(yaml.safe_dump(with_taint(timeAdded=written)).encode(), "rule.yaml").taint_rules
    assert rules["r"]["taint"]["timeAdded"] == "2030-01-31T12:00:00Z"


@pytest.mark.parametrize(
    ("documents", "complaint"),
    [
        ([pod("a"), pod("a")], "the Pod a is there twice"),
        ([claim("c", CLASS), in_namespace("default", claim("c", CLASS))[1]], "the ResourceClaim c is there twice"),
        ([{"kind": "CronJob"}], "found 'CronJob'; this node also takes"),
        ([deployment("d", -1)], "spec.replicas: expected 0 or more"),
        ([deployment("d", 10**9)], "limit of 256 pods"),
        ([deployment("d", 200), deployment("e", 200)], "limit of 256 pods"),
        ([group("g", 0)], "minCount: expected 1 or more"),
        ([with_taint(effect="noexecute")], "effect: expected NoSchedule, NoExecute or None"),
        ([with_taint(key="")], "key: expected a label's key"),
        ([with_taint(value="a b")], "value: expected a label's value"),
        ([with_taint(timeAdded="2030-01-31")], "timeAdded: expected a time"),
        ([claim("c", CLASS, tolerations=[{"tolerationSeconds": 2**63}])], "does not fit in 64 bits"),
        ([rule("r", deviceClassName=CLASS)], "deviceClassName: not known to this node"),
        ([rule("r", device="")], "device: is empty"),
        ([pod("a", limits={"deviceclass.resource.kubernetes.io/": 1})], "expected a DeviceClass's name"),
    ],
)
def test_a_mistake_is_named_with_its_line(documents, complaint):
    with pytest.raises(ConfigError, match=rf"^all\.yaml:\d+: .*{complaint}"):
        parse_manifests(yaml.safe_dump_all(documents).encode(), "all.yaml")


def test_objects_that_have_no_bearing_on_devices_are_passed_over(gpus):
    others = [document(kind, "app", {}, "v1") for kind in ("ConfigMap", "Service", "ServiceAccount", "RoleBinding")]
    assert numbers(gpus.apply([*others, template("t", CLASS), deployment("app", 2)])) == ["0", "1"]
    gpus.remove([*others, deployment("app", 2)])
    assert gpus.pods == []


def test_json_on_one_line_is_a_manifest(gpus):
    assert numbers([gpus.admit(json.dumps(pod("p", limits={GPU: 1})))]) == ["0"]


def test_a_class_that_is_mended_reaches_the_pod_that_waits_and_not_the_one_that_runs(gpus):
    assert numbers(gpus.apply([device_class("k", "gpu.exmaple.com"), template("t", "k"), pod("p", template="t")])) == [
        "Pending"
    ]
    gpus.apply(device_class("k", CLASS))
    gpus.wait_for(lambda: numbers(gpus.pods) == ["0"], timeout=5)
    assert numbers(gpus.apply([device_class("k", "gone.example.com"), pod("q", template="t")])) == ["Pending"]
    assert numbers(gpus.pods) == ["0", "Pending"]
