"""--disruptive: which plugins fail, what it refuses to do, and that it leaves nothing."""

import asyncio
import signal

import pytest

from kubeplug.check.deployed.workspace import namespace_for
from kubeplug.cluster import api
from tests.check.deployed.world import plugin_pod
from tests.fleet.objects import DRIVER, GPU, device_class, held, made, pod, with_more

ALL = "--disruptive", "--plugin-pod", "system/vendor"
PROBES = "--disruptive", "--skip", "deployed.restart*"
NAMESPACE = namespace_for("a")


def later(seconds, action):
    asyncio.get_running_loop().call_later(seconds, action)


def failures(told):
    return {id: text for id, text in told.items() if text.startswith("fail")}


@pytest.mark.parametrize("dra", [False, True])
@pytest.mark.parametrize("count", [1, 2, 8])
def test_a_sound_plugin_passes_with_two_devices_at_most(world, check, dra, count):
    world.serve(dra, count)
    world.faults = {"late-account", "registers-late"} if count > 1 else set()
    told = check(*ALL)
    skipped = {id for id, text in told.items() if text.startswith("skip")} - {"capacity", "slices", "classes"}
    assert skipped == ({"exclusive"} if count == 1 else set())
    assert (world.most_held, world.is_restarted, world.made_by_checker()) == (min(count, 2), True, [])


@pytest.mark.parametrize(
    ("fault", "dra", "id", "expected"),
    [
        ("needs-parameters", True, "allocate", "FailedPrepareDynamicResources: no mode is given"),
        ("crashes", False, "restart", "is not ready (CrashLoopBackOff)"),
        ("comes-back-short", False, "restart", "the node has 1 of its 2 devices in service"),
        ("never-registers", False, "restart", "UnexpectedAdmissionError: Allocate failed"),
        ("kills-holder", False, "restart-holder", "has stopped: exit code 137"),
        ("evicts-holder", True, "restart-holder", "was evicted: NoExecute taint"),
        ("unstable-ids", False, "restart-holder", "both got /dev/gpu0 (c 195:0)"),
        ("renames", True, "restart-holder", "gpu-0, which kubeplug-probe-1 holds, is no longer in the ResourceSlices"),
    ],
)
def test_a_fault_fails_its_scenario(world, check, fault, dra, id, expected):
    world.serve(dra)
    world.faults = {fault}
    found = failures(check(*ALL, status=1))
    assert list(found) == [id]
    assert expected in found[id]
    assert world.most_held <= 2
    assert world.made_by_checker() == []


@pytest.mark.parametrize(
    ("fault", "expected"), [("keeps-books", "Allocate failed"), ("loses-freed", "now has 1 of its 2 devices")]
)
def test_a_freed_device_that_does_not_come_back(world, check, fault, expected):
    world.serve()
    world.faults = {fault}
    assert expected in failures(check(*PROBES, status=1))["release"]
    assert not world.is_restarted


def test_a_device_that_is_reset_after_its_pod_is_waited_for(world, check):
    world.serve()
    world.faults = {"loses-freed"}

    def mend():
        world.faults, world.count, world.node["status"]["allocatable"][GPU] = set(), 2, "2"

    world.before_write = lambda *write: write == ("create", api.PODS, "kubeplug-probe-3") and later(90, mend)
    assert check(*PROBES)["release"] == "pass: a pod ended, and its device went to a later one"


def test_a_pod_that_gets_nothing_fails(world, check):
    world.serve()
    world.faults, world.node_of = {"gives-nothing"}, lambda _: ""
    assert "no device node, mount, variable or interface" in failures(check(*ALL, status=1))["allocate"]
    assert not world.is_restarted


@pytest.mark.parametrize(
    ("node", "labels", "words", "expected"),
    [
        ("195, 0 Jan  1 00:00 /dev/gpu0", {}, [], "fail: kubeplug-probe-1 and kubeplug-probe-2 both got /dev/gpu0"),
        ("195, 0 Jan  1 00:00 /dev/gpu", {}, [], "fail"),
        ("", {}, [], "fail: kubeplug-probe-1 and kubeplug-probe-2 both got ID=*"),
        ("195, 0 Jan  1 00:00 /dev/gpu0", {f"{GPU}.replicas": "1"}, [], "fail"),
        ("195, 0 Jan  1 00:00 /dev/gpu0", {f"{GPU}.replicas": "4"}, [], "pass"),
        ("195, 0 Jan  1 00:00 /dev/gpu0", {}, ["--shared", "example.com/*"], "pass"),
        ("195, 0 Jan  1 00:00 /dev/gpu0", {}, ["--shared", "a.test/b,example.com/*"], "pass"),
        ("10, 229 Jan  1 00:00 /dev/fuse", {}, ["--exclusive", GPU], "fail"),
        ("116, 1 Jan  1 00:00 /dev/snd/seq", {}, [], "pass"),
        ("10, 229 Jan  1 00:00 /dev/fuse", {}, [], "pass"),
    ],
)
def test_the_same_device_twice_fails_unless_it_is_shared(world, check, node, labels, words, expected):
    world.serve(labels=labels)
    world.node_of = lambda _: node
    assert check(*ALL, *words, status=int(expected != "pass"))["exclusive"].startswith(expected)


def test_among_very_many_the_same_device_only_warns(world, check, run):
    world.serve(count=110)
    world.node_of = lambda _: "81, 0 Jan  1 00:00 /dev/video0"
    assert check(*ALL)["exclusive"].startswith("warn")
    assert check(*PROBES, "--exclusive", GPU, status=1)["exclusive"].startswith("fail")
    assert "does not match example.com/gpu" in run(*PROBES, "--shared", "other.test/*", status=2).output


def test_a_pod_that_does_not_end_is_reported_and_never_forced(world, check):
    world.serve(dra=True)
    world.faults = {"forgets-claims"}
    found = failures(check(*ALL, status=1))
    assert "as when NodeUnprepareResources fails" in found["restart-release"]
    assert f"kubeplug-probe-1 in the namespace {NAMESPACE}" in found["clean-up"]
    assert world.writes.count(("delete", "Pod", "kubeplug-probe-1")) == 1


def test_parameters_reach_each_claim_with_their_types(world, check, tmp_path):
    world.serve(dra=True)
    world.faults, seen = {"needs-parameters"}, []
    world.before_write = lambda *_: seen.extend(
        each["spec"]["devices"]["config"] for each in world.all(api.RESOURCE_CLAIMS)
    )
    (tmp_path / "p.yaml").write_text("kind: Mode\nids: [1, '2', 0.5]\nfast: true\nnone:\n")
    check(*ALL, "--parameters", tmp_path / "p.yaml")
    parameters = {"kind": "Mode", "ids": [1, "2", 0.5], "fast": True, "none": None}
    assert seen[0] == seen[-1] == [{"opaque": {"driver": DRIVER, "parameters": parameters}}]


def test_a_device_plugin_takes_no_parameters(world, run):
    world.serve()
    assert "takes no parameters" in run(*ALL, "--parameters", "{a: 1}", status=2).output


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("no-image", "no such host. Pass --image with one that the node has"),
        ("no-image", "the node has mirror.test/busybox:1"),
        ("no-find", "lacks one of sh, env, find"),
        ("policy", "denied by the policy 'only-our-registry'"),
        ("answer-lost", "no usable answer"),
    ],
)
def test_a_cluster_that_runs_no_probe_is_not_the_plugins_fault_and_no_success(world, check, fault, expected):
    world.serve()
    world.node["status"]["images"] = [{"names": ["mirror.test/pause:3"]}, {"names": ["mirror.test/busybox:1"]}]
    world.faults = {fault}
    told = check(*ALL, status=1)
    assert expected in told["inconclusive"]
    assert (failures(told), world.most_held, world.is_restarted, world.made_by_checker()) == ({}, 0, False, [])


@pytest.mark.parametrize("dra", [False, True])
def test_with_no_free_device_nothing_is_made_and_it_is_no_success(world, check, dra):
    world.serve(dra, count=1)
    world.objects.append(held(by="job") if dra else pod("job", {GPU: 1}, on="a"))
    assert "is free: held by default/job" in check(*ALL, status=1)["inconclusive"]
    assert world.writes == []


def test_an_accepted_failure_that_leaves_nothing_to_try_is_no_success(world, check):
    world.serve(dra=True)
    world.faults = {"needs-parameters"}
    assert "deployed.restart was not tried" in check(*ALL, "--accept", "deployed.*", status=1)["inconclusive"]


def test_what_other_pods_do_is_not_the_plugins_fault(world, check):
    world.serve()
    world.count = 1  # Another pod has been quicker.
    told = check(*ALL)
    assert told["exclusive"] == "skip: kubeplug-probe-2 is not scheduled: no room"
    assert told["release"].startswith("pass")
    world.count, world.faults = 2, {"preempted"}
    assert "gave way to another pod" in check(*ALL, "--only", "deployed.restart-holder", status=1)["inconclusive"]


def owned_by(world, **owner):
    world.plugin["metadata"]["ownerReferences"][0].update(owner)


def tainted(world, key, effect="NoSchedule"):
    world.node["spec"]["taints"] = [{"key": key, "effect": effect}]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda w: w.plugin["metadata"].pop("ownerReferences"), "nothing would make it again"),
        (lambda w: owned_by(w, kind="Node", apiVersion="v1"), "it is a static pod"),
        (lambda w: owned_by(w, kind="ReplicaSet"), "it belongs to a ReplicaSet"),
        (lambda w: owned_by(w, uid="a-former-one"), "its DaemonSet is gone"),
        (lambda w: w.objects.remove(w.daemon_set), "its DaemonSet is gone"),
        (lambda w: w.daemon_set["metadata"].update(deletionTimestamp="now"), "its DaemonSet is gone"),
        (lambda w: w.plugin["metadata"]["labels"].clear(), "a restart would be an update"),
        (lambda w: w.objects.append(plugin_pod("vendor-new")), "several pods"),
        (lambda w: w.plugin["spec"].update(volumes=[]), "is no plugin"),
        (lambda w: w.plugin["spec"].update(nodeName="b"), "a has no pod that is"),
        (lambda w: w.plugin["status"].update(conditions=[]), "it is not ready now"),
        (lambda w: tainted(w, "gpus"), "a new one would not be put on the node"),
        (lambda w: w.daemon_set["spec"]["template"]["spec"].update(nodeSelector={"a": "b"}), "nodeSelector wants a=b"),
        (lambda w: tainted(w, "gpus", "NoExecute"), "pass --tolerate gpus"),
        (lambda w: w.node["spec"].update(unschedulable=True), "pass --tolerate node.kubernetes.io/unschedulable"),
        (
            lambda w: with_more(w.node, "a.test/b", 1, 1),
            "choose one of --resource example.com/gpu, --resource a.test/b",
        ),
        (lambda w: w.objects.append(made("Namespace", NAMESPACE)), "is not the checker's"),
    ],
)
def test_what_is_not_safe_is_refused_before_any_change(world, run, change, expected):
    world.serve()
    change(world)
    assert expected in run("--disruptive", "--plugin-pod", "system/vendor-0", status=2).output
    assert world.writes == []


def test_the_pod_is_never_guessed(world, run):
    world.serve()
    assert "these look like plugins there: system/vendor" in run("--disruptive", status=2).output


def test_a_class_is_not_guessed(world, run):
    world.serve(dra=True)
    world.objects.append(device_class("vfio"))
    assert f"the class {DRIVER} of" in run(*ALL, "--dry-run").stdout
    world.objects[-2] = device_class("plain")
    assert "which class probe pods are to ask for: plain, vfio" in run(*ALL, status=2).output
    assert "the class vfio of" in run(*ALL, "--class", "vfio", "--dry-run").stdout
    assert world.writes == []


@pytest.mark.parametrize("change", ["taint", "namesake"])
def test_the_pod_is_judged_again_just_before_its_deletion(world, check, change):
    world.serve()

    def meanwhile(*_):
        if change == "taint":
            tainted(world, "gpus")
        elif world.plugin in world.objects:
            world.objects[world.objects.index(world.plugin)] = other = plugin_pod()
            other["metadata"]["uid"] = "another"

    world.before_write = meanwhile
    assert "deployed.restart was not tried" in check(*ALL, status=1)["inconclusive"]
    assert "vendor-0" in [each["metadata"]["name"] for each in world.all(api.PODS)]


def test_all_missing_rights_are_named_first(world, run):
    world.serve(dra=True)
    world.denied = {("delete", "namespaces"), ("get", "pods/log"), ("create", "resourceclaims"), ("get", "daemonsets")}
    assert [line.strip() for line in run(*ALL, status=2).output.splitlines()[1:]] == [
        f"get pods/log in the namespace {NAMESPACE}",
        "delete namespaces",
        f"create resourceclaims.resource.k8s.io in the namespace {NAMESPACE}",
        "get daemonsets.apps in the namespace system",
    ]
    assert world.writes == []


def test_the_plan_names_what_is_at_stake(world, run):
    world.serve(count=8)
    world.objects.append(pod("job", {GPU: 1}, on="a"))
    tainted(world, "gpus", "NoExecute")
    world.plugin["spec"]["tolerations"] = [{"operator": "Exists"}]
    plan = run(*ALL, "--tolerate", "gpus=yes:NoExecute", "--dry-run").stdout
    for text in (
        "at most 2 devices at a time, of the 7",
        "gpus:NoExecute",
        "delete the pod system/vendor-0",
        "default/job",
    ):
        assert text in plan
    assert world.writes == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("moment", [("create", NAMESPACE), ("create", "kubeplug-probe-2"), ("delete", NAMESPACE)])
def test_an_interrupted_run_leaves_nothing(world, run, number, moment):
    world.serve(dra=True)
    moments = [moment]

    def interrupt(verb, _, name):
        is_repeated = number != signal.SIGINT and not moments and verb == "delete"
        if (verb, name) in moments or is_repeated:
            moments.clear()
            signal.raise_signal(number)

    world.before_write = interrupt
    former = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert "interrupted after" in run(*ALL, status=130).stdout
    finally:
        signal.signal(signal.SIGHUP, former)
    assert world.made_by_checker() == []


def test_what_a_lost_run_has_left_is_found_and_removed(world, run, check):
    def lose_a_run():
        world.before_write = lambda verb, kind, name: verb == "delete" and world.faults.add("away")
        assert "--clean-up --context c --node a" in check(*PROBES, status=1)["clean-up"]
        world.faults, world.before_write = set(), lambda *_: None

    world.serve()
    lose_a_run()
    assert f"leave the namespace {NAMESPACE}" in run().stderr
    assert "wait for that check, or if it was killed, run: kubeplug check" in run(*ALL, status=2).output
    assert "Removed" in run("--clean-up").stdout
    assert world.made_by_checker() == []
    assert "No check has left anything" in run("--clean-up").stdout

    lose_a_run()
    for probe in world.all(api.PODS)[1:]:
        probe["status"] = {"phase": "Failed", "reason": "DeadlineExceeded"}
    assert f"remove the namespace {NAMESPACE}" in run(*ALL).stderr
    assert world.made_by_checker() == []


def test_the_loser_of_a_race_leaves_the_winners_namespace(world, check):
    world.serve()
    metadata = {
        "labels": {"app.kubernetes.io/managed-by": "kubeplug-check"},
        "annotations": {"check.kubeplug/run": "1"},
    }
    world.before_write = lambda *_: world.objects.append(made("Namespace", NAMESPACE, metadata=metadata))
    assert "another check of this node has just begun" in check(*ALL, status=1)["inconclusive"]
    assert world.writes == [("create", "Namespace", NAMESPACE)]
