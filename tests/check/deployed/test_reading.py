"""What is judged without --disruptive, and the command's errors."""

import json
from xml.etree import ElementTree

import pytest

from tests.fleet.objects import DRIVER, GPU, cel, device, device_class, devices, node, pod, waiting, with_more
from tests.support.cel import with_cel, without_cel

H100 = cel(f'device.driver == "{DRIVER}" && device.attributes["{DRIVER}"].model == "H100"')
LISTED = cel(
    f'device.driver == "{DRIVER}" && ["A", "B"].exists(x, x + "100" == device.attributes[device.driver].model)'
)
SLIP = cel('device.attributes["nic.test"].speed == 100')
NO_NODE = node(total=None)


@pytest.mark.parametrize("dra", [False, True])
def test_a_sound_plugin_passes_and_nothing_is_written(world, check, dra):
    world.serve(dra)
    told = check("--plugin-pod", "system/vendor")
    passed = [id for id, text in told.items() if text.startswith("pass")]
    assert passed == (["plugin", "slices", "classes"] if dra else ["plugin", "capacity"])
    assert world.writes == []


@pytest.mark.parametrize(
    ("bodies", "words", "id", "expected"),
    [
        ([NO_NODE], [], "capacity", "fail: a has no extended resource and no ResourceSlice"),
        ([node(total=0)], [], "capacity", "fail: example.com/gpu has a capacity of 0"),
        ([with_more(node(), "old.test/gone", 0, 0)], [], "capacity", "warn: old.test/gone has a capacity of 0"),
        ([with_more(node(), "old.test/gone", 0, 0)], ["--resource", "old.test/gone"], "capacity", "fail: old.test"),
        ([with_more(node(), "old.test/gone", 0, 0)], ["--resource", GPU], "capacity", "pass: allocatable: 2 of"),
        ([node()], ["--resource", "example.com/gpus"], "capacity", "fail: a has no example.com/gpus (did you mean"),
        ([node(usable=0)], [], "capacity", "fail: none of the 2"),
        ([node(usable=1)], [], "capacity", "warn: 1 of the 2"),
        ([node(), pod(limits={GPU: 3}, on="a")], [], "capacity", "warn: pods hold 3"),
        ([node()], ["--plugin-pod", "system/vendor"], "plugin", "fail: a has no pod that is"),
        (
            [node(), pod(on="a", status=waiting("CrashLoopBackOff"))],
            ["--plugin-pod", "default/app"],
            "plugin",
            "fail: the pod default/app is not ready (CrashLoopBackOff)",
        ),
        ([NO_NODE, devices(device(), on="b")], ["--driver", DRIVER], "slices", "fail: no ResourceSlice of"),
    ],
)
def test_what_the_node_says(world, check, bodies, words, id, expected):
    world.objects += bodies
    assert check(*words, status=int(expected.startswith("fail")))[id].startswith(expected)


FAR = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "rack", "operator": "Exists"}]}]}
COUNTING = device(consumesCounters=[{"counterSet": "gpu", "counters": {"memory": {"value": "1"}}}])


@pytest.mark.parametrize(
    ("slices", "expected"),
    [
        ([devices()], "fail: the ResourceSlices of gpu.example.com have no device"),
        ([devices(device(), of=2)], "fail: the pool a of gpu.example.com has 1 ResourceSlice, and says that it has 2"),
        ([devices(device(), of=2), devices(device(), of=2)], "fail: the pool a of gpu.example.com lists gpu-0 twice"),
        ([devices(COUNTING)], "fail: devices of the pool a of gpu.example.com consume counters that it lacks"),
        ([devices(device(taint="hot"))], "fail: every device"),
        ([devices(device(), device("gpu-1", "hot"))], "warn: gpu.example.com has tainted devices: gpu-1"),
        ([devices(device()), devices(device(), generation=2)], "warn: gpu.example.com has left 1 ResourceSlice"),
        ([devices(device(), on=None, allNodes=True)], "pass: 1 device of"),
        ([devices(device(), on=None, nodeSelector=FAR)], "fail: no ResourceSlice"),
        ([devices(device(nodeName="a"), device("gpu-1", nodeName="b"), on=None)], "pass: 1 device of"),
    ],
)
def test_slices(world, check, slices, expected):
    world.objects += [NO_NODE, device_class(), *slices]
    assert check("--driver", DRIVER, status=int(expected.startswith("fail")))["slices"].startswith(expected)


def test_a_pool_that_is_being_written_is_waited_for(world, check):
    world.objects += [NO_NODE, device_class(), devices(device(), of=2)]
    get, looks = world.get, []

    async def get_later(kind, *arguments, **keywords):
        looks.append(kind.name)
        if looks.count("Node") == 3:
            world.objects.append(devices(device("gpu-1"), of=2))
        return await get(kind, *arguments, **keywords)

    world.get = get_later
    assert check()["slices"] == "pass: 2 devices of gpu.example.com"


OTHER_MODEL = device("gpu-1", attributes={"model": {"string": "H100"}})


@pytest.mark.parametrize(
    ("bodies", "words", "expected"),
    [
        ([], [], "fail: no class selects a device of gpu.example.com"),
        ([device_class(selectors=H100)], [], "fail: no class selects a device"),
        ([device_class(), device_class("h", selectors=H100)], [], "warn: the class h selects no device on any node"),
        ([device_class(), device_class("h", selectors=H100), devices(OTHER_MODEL, on="b")], [], "pass: gpu.example"),
        ([device_class(), device_class("nic", selectors=cel('device.driver == "nic.test"'))], [], "pass: gpu.example"),
        ([device_class(), device_class("h", selectors=H100)], ["--class", "h"], "fail: the class h selects no device"),
        with_cel([device_class(selectors=LISTED)], [], "pass: gpu.example.com selects 1"),
        with_cel(
            [device_class(), device_class("x", selectors=[*LISTED, *SLIP])], [], "fail: the class x fails on gpu-0"
        ),
        ([device_class(), device_class("x", selectors=SLIP)], [], "warn: the class x fails on gpu-0"),
        ([device_class()], ["--class", "gpu.example.co"], "fail: there is no class gpu.example.co (did you mean"),
        (
            [device_class(selectors=H100), devices(OTHER_MODEL, on=None, allNodes=True)],
            [],
            "warn: no class selects these devices of gpu.example.com: gpu-0",
        ),
    ],
)
def test_classes(world, check, bodies, words, expected):
    world.objects += [NO_NODE, devices(device()), *bodies]
    assert check(*words, status=int(expected.startswith("fail")))["classes"].startswith(expected)


def test_without_the_extra_a_class_that_cannot_be_read_is_not_judged(world, check, monkeypatch):
    without_cel(monkeypatch)
    world.objects += [NO_NODE, devices(device()), device_class(selectors=LISTED)]
    assert check()["classes"].startswith(
        "skip: not judged, as reading the selectors of gpu.example.com takes the extra"
    )
    assert "kubeplug[cel]" in check("--class", DRIVER, status=1)["inconclusive"]


def test_what_may_not_be_read_is_named_and_no_success(world, check):
    world.serve(dra=True)
    world.denied = {("list", "deviceclasses")}
    assert check()["classes"] == "skip: you may not list deviceclasses.resource.k8s.io"
    world.denied = {("list", "resourceslices")}
    for words in (
        [],
        ["--driver", DRIVER],
        ["--driver", DRIVER, "--plugin-pod", "system/vendor"],
        ["--plugin-pod", "system/vendor"],
    ):
        assert "you may not list resourceslices" in check(*words, status=1)["inconclusive"]


def test_a_scenario_of_the_other_api_is_no_success(world, check):
    world.serve()
    assert "deployed.slices was not tried" in check("--only", "deployed.slices", status=1)["inconclusive"]


def test_the_reports(world, run, tmp_path):
    world.serve(usable=0)
    result = run("--junit", tmp_path / "junit.xml", "--plugin-pod", "system/vendor", status=1)
    assert result.stderr.startswith("On the node a of the context c (https://cluster.invalid), this will:")
    for text in "FAIL deployed.capacity", "How to fix it: See in the plugin's log", "the log of vendor-0":
        assert text in result.stdout
    assert [case.get("name") for case in ElementTree.parse(tmp_path / "junit.xml").findall(".//failure/..")] == [
        "deployed.capacity"
    ]
    assert "(1 accepted)" in run("--accept", "deployed.capacity").stdout
    listed = json.loads(run("--list", "-o", "json", place=["--deployed"]).stdout)["scenarios"]
    assert (listed[0]["id"], listed[-1]["id"]) == ("deployed.plugin", "deployed.clean-up")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--deployed --node a", "needs --context NAME, and never takes the current one"),
        ("--deployed --context= --node a", "needs --context"),
        ("--deployed --context c", "needs --node"),
        ("--deployed --context d --node a", "there is no context 'd'"),
        ("--deployed --context c --node aa", "there is no node 'aa'; did you mean a?"),
        ("--deployed --context c --node a/b", "--node: 'a/b' is not a name"),
        ("--node a -- true", "--node needs --deployed"),
        ("... -- true", "a COMMAND does not go with --deployed"),
        ("... --standard-paths", "--standard-paths does not go with --deployed"),
        ("... --image mine", "--image is for probe pods, which need --disruptive"),
        ("... --disruptive --image=", "is no image's name"),
        ("... --only deployed.restart", "allow that with --disruptive"),
        ("... --only deployed.capacity,deployed.allocate", "deployed.allocate would change the cluster"),
        ("... --only dp.reboot", "matches no scenario"),
        ("... --disruptive --skip deployed.setup", "leave no scenario to run that needs --disruptive"),
        ("... --resource gpu.example.com", "A DRA driver's name goes after --driver"),
        ("... --driver example.com/gpu", "A resource's name goes after --resource"),
        ("... --plugin-pod vendor", "as NAMESPACE/NAME"),
        ("... --plugin-pod ds/vendor", "as NAMESPACE/NAME"),
        ("... --clean-up --dry-run", "--dry-run does not go with --clean-up"),
    ],
)
def test_bad_usage(world, run, words, expected):
    world.serve()
    assert expected in run(place=words.replace("...", "--deployed --context c --node a").split(), status=2).output
    assert world.writes == []


def test_a_cluster_or_a_node_that_is_away(world, run):
    world.serve()
    world.node["status"]["conditions"] = [{"type": "Ready", "status": "Unknown"}]
    assert "a is not ready" in run(status=1).output
    world.denied = {("get", "nodes")}
    assert "you may not get nodes" in run(status=2).output
    world.faults = {"away"}
    assert "is 'c' the right context?" in run(status=1).output


def test_a_class_without_a_guard_fails_on_another_drivers_device(world, check):
    unguarded = device_class(selectors=cel(f'device.attributes["{DRIVER}"].model == "A100"'))
    nic = devices(device("nic-0"))
    nic["spec"]["driver"] = "nic.test"
    world.objects += [NO_NODE, devices(device()), nic, unguarded]
    assert check("--driver", DRIVER, status=1)["classes"].startswith(f"fail: the class {DRIVER} fails on nic-0")
