"""Each cause, told apart from the others."""

import json

import pytest

from kubeplug.model.dra_names import dns_label
from tests.fleet.objects import (
    DRIVER,
    GPU,
    cel,
    claim,
    container,
    device,
    device_class,
    devices,
    event,
    exactly,
    held,
    made,
    node,
    plugin,
    pod,
    told,
    waiting,
    with_more,
)
from tests.support.cel import with_cel, without_cel

ONE = {GPU: 1}
APP, CLAIMING = pod(limits=ONE), pod(claim="mine")
DRA = [node(total=None), device_class()]
MODEL = f'device.attributes["{DRIVER}"].model'
NO_CLAIMS = "0/1 nodes are available: 1 cannot allocate all claims."
FROM_TEMPLATE = {"resourceClaimTemplateName": "each"}
TAINT = {"key": "team", "value": "ml", "effect": "NoSchedule"}
ZONE = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["east"]}]}]}
AFFINITY = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": ZONE}}
MEMORY = {"memory": {"value": "40Gi"}}
PART = {"consumesCounters": [{"counterSet": "card", "counters": MEMORY}]}
CARD = [{"name": "card", "counters": MEMORY}]
SHARED = [*DRA, devices(device(allowMultipleAllocations=True)), held(shareID="x", consumedCapacity={"memory": "30Gi"})]
NO_HEALTHY = f"Allocate failed due to no healthy devices present; cannot allocate unhealthy devices {GPU}"
SICK = {"allocatedResourcesStatus": [{"resources": [{"resourceID": "gpu-0", "health": "Unhealthy"}]}]}


def template(name="each", **fields):
    return made("ResourceClaimTemplate", name, "default", spec={"spec": claim(exactly(**fields))["spec"]})


def rejected(message, reason="UnexpectedAdmissionError"):
    return pod(limits=ONE, on="a", status={"phase": "Failed", "reason": reason, "message": message})


def unprepared(message, state="ContainerCreating"):
    failure = event("FailedPrepareDynamicResources", message, about="app", kind="Pod")
    return [*DRA, pod(claim="mine", on="a", status=waiting(state)), held(by="app", claim_name="mine"), failure]


def ended(reason, message=""):
    return {"containerStatuses": [{"name": "app", "state": {"terminated": {"reason": reason, "message": message}}}]}


def taint_rule(selector):
    return made("DeviceTaintRule", "drain", spec={"deviceSelector": selector, "taint": TAINT})


def asking(**fields):
    return [pod(claim="mine", said=NO_CLAIMS if fields.pop("refused", False) else None), claim(exactly(**fields))]


def two_alike(attribute):
    body = claim(exactly(count=2))
    body["spec"]["devices"]["constraints"] = [{"matchAttribute": f"{DRIVER}/{attribute}"}]
    return body


T4 = device("gpu-1", attributes={"model": {"string": "T4"}})
TWO_MODELS = devices(device(), T4)
CASES = {
    "a slip": ([node(), pod(limits={"example.com/gpus": 1})], "misspelt", f"Did you mean {GPU}?"),
    "another domain": (
        [node(resource="devic.es/fuse"), pod(limits={"squat.ai/fuse": 1})],
        "misspelt",
        "devic.es/fuse?",
    ),
    "another vendor's": ([node(), pod(limits={"amd.com/gpu": 1})], "no-node-has-it", f"cluster has {GPU}"),
    "a suffix": ([node(resource=f"{GPU}.shared"), APP], "misspelt", f"mean {GPU}.shared?"),
    "renamed": (
        [with_more(node("a", 0), f"{GPU}.shared", 1, 1), plugin("a"), APP],
        "no-node-has-it",
        f"as {GPU}.shared",
    ),
    "only the domain alike": ([node(), pod(limits={"example.com/fpga": 1})], "no-node-has-it", f"cluster has {GPU}"),
    "a slip in a class": ([*DRA, CLAIMING, claim(exactly("gpu.exmaple.com"))], "misspelt", f"mean {DRIVER}?"),
    "no class": ([*DRA, CLAIMING, claim(exactly("nic.vendor.io"))], "no-class", "kubeplug classes"),
    "a slip in a claim": ([*DRA, pod(claim="mien"), claim()], "misspelt", "Did you mean mine?"),
    "no claim": ([*DRA, CLAIMING], "no-claim", "no ResourceClaim mine"),
    "a slip in a template": ([*DRA, pod(claim=FROM_TEMPLATE), template("eachh")], "misspelt", "mean eachh?"),
    "a template with no claim yet": (
        [*DRA, devices(device()), pod(claim=FROM_TEMPLATE), template(count=2)],
        "no-claim too-few",
        "has more than 1",
    ),
    "a template's claim": (
        [
            *(*DRA, devices(device()), held(), claim(name="app-x")),
            pod(claim=FROM_TEMPLATE, status={"resourceClaimStatuses": [{"name": "own", "resourceClaimName": "app-x"}]}),
        ],
        "all-held",
        "default/other",
    ),
    "held": (
        [node(), APP, pod("x", {GPU: 2}, on="a", namespace="ml"), pod("y", ONE, on="a", status={"phase": "Failed"})],
        "all-held",
        "a: 2 of 2 held by ml/x (2)",
    ),
    "held by an init container": (
        [node(), APP, pod("x", ONE, on="a", initContainers=[container({GPU: 2})])],
        "all-held",
        "default/x (2)",
    ),
    "a sidecar adds": (
        [node(), pod(limits={GPU: 2}, initContainers=[container(ONE, restartPolicy="Always")])],
        "too-few",
        "needs 3",
    ),
    "unhealthy": (
        [node("a", 2, 0), APP, told("DeviceUnhealthy", "g0 (Xid 79, fell off), g1 and 3 more")],
        "unhealthy",
        "g0 is unhealthy: Xid 79, fell off; g1 is unhealthy",
    ),
    "cordoned after it healed": (
        [node("a", 1, 0), APP, told("DeviceUnhealthy", "g0"), told("DeviceCordoned", "g0 (fan)")],
        "cordoned",
        "kubeplug uncordon",
    ),
    "withheld": (
        [node("a", 1, 0), APP, told("DeviceWithheld", "g0 (waits for x/a (1 of p), x/b (2 of p))")],
        "withheld",
        "g0 is withheld: waits for x/a (1 of p), x/b (2 of p) What",
    ),
    "out, with old news": (
        [node("a", 1, 0), APP, told("DeviceUnhealthy", "g0"), told("DeviceHealthy", "g0")],
        "unavailable",
        "1 of 1 out",
    ),
    "news of another vendor's device": (
        [
            with_more(node("a", 1, 0), "devic.es/tty", 1, 0),
            plugin("a"),
            APP,
            told("DeviceCordoned", "t", "devic.es/tty", source="host.devic.es"),
        ],
        "unavailable",
        "1 of 1 out: unavailable",
    ),
    "news of one of two resources": (
        [with_more(node("a", 1, 0), "example.com/tty", 1, 0), APP, told("DeviceCordoned", "t", "example.com/tty")],
        "unavailable",
        "1 of 1 out: unavailable",
    ),
    "news of two resources at once": (
        [node("a", 1, 0), APP, told("DeviceCordoned", "t, u", f"{GPU} example.com/tty")],
        "cordoned",
        "t (perhaps of another kind) is cordoned",
    ),
    "the loss of another resource's device": (
        [
            with_more(node("a", 1), "example.com/tty", 0, 0),
            APP,
            pod("x", ONE, on="a"),
            told("DeviceLost", "t", "example.com/tty"),
        ],
        "all-held",
        "default/x",
    ),
    "too few since a loss": ([node("a", 1), pod(limits={GPU: 2}), told("DeviceLost", "g1")], "lost", "g1 is lost"),
    "more out than Events tell of": (
        [node("a", 4, 0), APP, told("DeviceCordoned", "g0")],
        "cordoned",
        "the rest are replicas, or the plugin has stopped",
    ),
    "a plugin's pod that has just been deleted": (
        [node("a", 2, 0), node("b", 1), plugin("b"), pod("x", ONE, on="b"), APP],
        "plugin-not-running all-held",
        "no pod of the DaemonSet system/vendor-plugin",
    ),
    "a surge update": (
        [node("a", 1, 0), APP, plugin("a"), plugin("a", "ContainerCreating"), told("DeviceUnhealthy", "g0")],
        "unhealthy",
        "g0",
    ),
    "sick, beside some crashing plugin": (
        [node("a", 1, 0), APP, plugin("a"), plugin("a", "Error", "nic"), told("DeviceUnhealthy", "g0")],
        "unhealthy plugin-not-running",
        "g0",
    ),
    "one out and one held": ([node("a", 2, 1), APP, pod("x", ONE, on="a")], "unavailable all-held", "default/x"),
    "a crashing plugin": (
        [node("a", 2, 0), APP, plugin("a", "CrashLoopBackOff")],
        "plugin-not-running",
        "system/vendor-plugin-a is in CrashLoopBackOff",
    ),
    "a crashing plugin of something else": (
        [node("a", 2, 0), node("b", None), APP, plugin("a", "Error", "nic"), plugin("b", None, "nic")],
        "unavailable",
        "a: 2 of 2 out",
    ),
    "a plugin long gone": ([node("a", 0), APP], "plugin-not-running", "capacity is 0 on a"),
    "a plugin that finds none": ([node("a", 0), plugin("a"), APP], "no-node-has-it", "vendor-plugin-a runs"),
    "nodes without the hardware": ([node("a", 1), node("b", 0), APP, pod("x", ONE, on="a")], "all-held", "default/x"),
    "unplugged": ([node("a", 0), plugin("a"), APP, told("DeviceLost", "g0")], "lost", "a: g0 is lost"),
    "a near miss, and a plugin down": (
        [node(), plugin("a", "Error"), pod(limits={"example.com/gpus": 1})],
        "misspelt plugin-not-running",
        "vendor-plugin-a",
    ),
    "a plugin that never ran": ([node("a", None), APP, plugin("a", "ErrImagePull")], "plugin-not-running", "ErrImage"),
    "no plugin on the chosen node": (
        [node(), plugin("a"), node("b", None, labels={"x": "y"}), pod(limits=ONE, nodeSelector={"x": "y"})],
        "plugin-not-running not-devices",
        "b: no pod of the DaemonSet system/vendor-plugin",
    ),
    "a selector": ([node(), pod(limits=ONE, nodeSelector={"x": "y"})], "not-devices", "nodeSelector wants x=y"),
    "affinity": ([node(labels={"zone": "west"}), pod(limits=ONE, affinity=AFFINITY)], "not-devices", "affinity"),
    "a taint": ([node(taints=[TAINT]), APP], "not-devices", "taint team=ml:NoSchedule"),
    "a cordoned node": ([node(unschedulable=True), APP], "not-devices", "kubectl uncordon a"),
    "memory": (
        [
            node(taints=[TAINT], labels={"zone": "east"}),
            pod(limits=ONE, tolerations=[TAINT], affinity=AFFINITY, said="1 Insufficient memory. preemption: no"),
        ],
        "not-devices",
        "The scheduler says: 1 Insufficient memory. Its devices are free on a. What keeps it waiting is not",
    ),
    "a gate": ([node(), pod(limits=ONE, schedulingGates=[{"name": "queue"}])], "not-devices", "gate queue"),
    "apart": (
        [node(), node("b", resource="x.io/nic"), pod(limits=ONE | {"x.io/nic": 1})],
        "not-on-one-node",
        "x.io/nic",
    ),
    "DRA, no driver": ([*DRA, *asking()], "plugin-not-running", f"ResourceSlice of the driver {DRIVER}"),
    "DRA, no device": ([*DRA, devices(), *asking()], "no-node-has-it", "The class selects"),
    "DRA, held": ([*DRA, devices(device()), held(), *asking()], "all-held", "a: 1 of 1 held by default/other"),
    "DRA, all": (
        [*DRA, devices(device(), device("gpu-1")), held(), *asking(allocationMode="All")],
        "all-held",
        "needs all",
    ),
    "DRA, two requests": ([*DRA, devices(device()), CLAIMING, claim(exactly(), exactly())], "too-few", "needs 2"),
    "DRA, only watched": ([*DRA, devices(device()), held(adminAccess=True), *asking()], "not-devices", "scheduler"),
    "DRA, an old generation": (
        [*DRA, devices(device("old")), devices(device(), generation=2), held(), *asking()],
        "all-held",
        "1 of 1",
    ),
    "DRA, half a pool": ([*DRA, devices(device(), of=2), *asking()], "unavailable", "1 of its 2 ResourceSlices"),
    "DRA, sick": (
        [*DRA, devices(device(taint=f"{DRIVER}/health")), told("DeviceUnhealthy", "gpu-0 (hot)"), *asking()],
        "unhealthy",
        "1 of 1 out: gpu-0 is unhealthy: hot",
    ),
    "DRA, cordoned": ([*DRA, devices(device(taint=f"{DRIVER}/cordoned")), *asking()], "cordoned", "gpu-0"),
    "DRA, a vendor's taint": ([*DRA, devices(device(taint="v.io/ecc")), *asking()], "tainted", "v.io/ecc"),
    "DRA, tolerated": (
        [*DRA, devices(device(taint="v.io/ecc")), *asking(tolerations=[{"operator": "Exists"}])],
        "not-devices",
        "scheduler",
    ),
    "DRA, withheld": ([*DRA, devices(), told("DeviceWithheld", "gpu-0 (x/a)"), *asking()], "withheld", "x/a"),
    "DRA, sick and withdrawn": (
        [*DRA, devices(), told("DeviceUnhealthy", "gpu-0"), *asking()],
        "unhealthy",
        "gpu-0 is",
    ),
    "DRA, withdrawn, of some class": (
        [*DRA, device_class("nic"), devices(), told("DeviceCordoned", "gpu-0"), *asking()],
        "cordoned",
        "gpu-0 (perhaps of another kind) is",
    ),
    "DRA, old news of a driver that has stopped": (
        [*DRA, told("DeviceUnhealthy", "gpu-0"), *asking()],
        "plugin-not-running",
        "ResourceSlice",
    ),
    "DRA, stopped on one node": (
        [*DRA, node("b", None), held(), devices(device(taint="t"), on="b"), *asking()],
        "tainted plugin-not-running",
        "a: claims hold its devices",
    ),
    "DRA, the reason of a replica": (
        [
            *(*DRA, *asking(), told("DeviceCordoned", "usb-A1 (flaky)")),
            devices(device("x", f"{DRIVER}/cordoned", attributes={"parent": {"string": dns_label("usb-A1")}})),
        ],
        "cordoned",
        "1 of 1 out: usb-A1 is cordoned: flaky",
    ),
    "DRA, a new ID": (
        [
            *(*DRA, devices(device(taint=f"{DRIVER}/health")), held(), *asking()),
            *(told("DeviceLost", "gpu-0"), told("DeviceWithheld", "new (it waits for x/a (gpu-0 of p))")),
        ],
        "withheld all-held",
        "gpu-0 is withheld: it is the earlier ID",
    ),
    "DRA, a new ID whose wait is over": (
        [
            *(*DRA, devices(device("new")), held("new"), *asking(), told("DeviceLost", "gpu-0")),
            *(told("DeviceWithheld", "new (it waits for x/a (gpu-0 of p))"), told("DeviceHealthy", "new")),
        ],
        "all-held",
        "1 of 1",
    ),
    "DRA, held and withdrawn, with no Event": (
        [*DRA, device_class("nic"), devices(), held(), *asking()],
        "unavailable all-held",
        "gpu-0 is unavailable: a claim holds it",
    ),
    "DRA, the same of another class": (
        [*DRA, device_class("nic"), devices(), held(), CLAIMING, claim(exactly("nic"))],
        "no-node-has-it",
        "class nic",
    ),
    "running on a device that has left, with no Event": (
        [*DRA, devices(), pod(claim="mine", on="a"), held(claim_name="mine")],
        "unavailable",
        "left the ResourceSlices",
    ),
    "DRA, an administrator's taint": (
        [*DRA, devices(device()), taint_rule({"pool": "a"}), taint_rule(None), *asking()],
        "tainted",
        "gpu-0 is tainted: team=ml, by the DeviceTaintRule drain What",
    ),
    "DRA, a rule for others": (
        [*DRA, devices(device()), taint_rule({"pool": "b"}), *asking()],
        "not-devices",
        "scheduler",
    ),
    "DRA, an attribute that only some have": (
        [*DRA, devices(device()), pod(claim="mine", said="selector #0: CEL runtime error: no such key"), claim()],
        "no-match",
        "has()",
    ),
    "DRA, another model": (
        [*DRA, devices(device()), *asking(selectors=cel(f"{MODEL} == 'H100'"))],
        "no-match",
        "The devices have model: A100.",
    ),
    "DRA, a slip in an attribute": (
        [*DRA, devices(device()), *asking(selectors=cel(f"{MODEL}l == 'A100'"))],
        "no-match",
        "Did you mean model?",
    ),
    "DRA, a pattern": with_cel(
        [*DRA, devices(device()), *asking(selectors=cel(f"has({MODEL})", f"{MODEL}.matches('H.*')"))],
        "no-match",
        f"`{MODEL}.matches('H.*')` rules out 1 device: a/gpu-0.",
    ),
    "DRA, a function that only Kubernetes has": with_cel(
        [*DRA, devices(device()), *asking(selectors=cel(f"isIP({MODEL})"), refused=True)],
        "unknown",
        "lacks Kubernetes' function isIP",
    ),
    "DRA, too few after a selector": (
        [*DRA, TWO_MODELS, *asking(count=2, selectors=cel(f"{MODEL} != 'T4'"))],
        "too-few",
        "!= 'T4'` rules out 1 device: a/gpu-1.",
    ),
    "DRA, a selector that fails before it matches": (
        [*DRA, devices(device(attributes={}), device("gpu-1")), *asking(selectors=cel(f"{MODEL} == 'A100'"))],
        "no-match",
        "fails on the device gpu-0: no such key: model",
    ),
    "DRA, a constraint": (
        [*DRA, TWO_MODELS, CLAIMING, two_alike("model")],
        "constraint",
        f"the constraint matchAttribute {DRIVER}/model cannot be met. a: the claim mine: ",
    ),
    "DRA, a slip in a constraint": ([*DRA, TWO_MODELS, CLAIMING, two_alike("modle")], "constraint", "mean model?"),
    "DRA, a constraint that a held device would meet": (
        [*DRA, devices(device(), T4, device("gpu-2")), held(), CLAIMING, two_alike("model")],
        "constraint",
        "of 2 free devices, at most 1 share a value",
    ),
    "DRA, a constraint that another node meets": (
        [
            *(*DRA, TWO_MODELS, node("b", None), devices(device(), device("gpu-1"), on="b")),
            *(pod(claim="mine", said=NO_CLAIMS), two_alike("model")),
        ],
        "unknown",
        "look free on b, but",
    ),
    "DRA, parts that overlap each other": (
        [*DRA, devices(device(**PART), device("part", **PART), sharedCounters=CARD), *asking(count=2)],
        "not-together",
        "finds 2 free, but too few of them can be had together",
    ),
    "DRA, shares that add up": (
        [*SHARED, CLAIMING, claim(*(exactly(capacity={"requests": {"memory": "6Gi"}}) | {"name": n} for n in "xy"))],
        "not-together",
        "beside request 'x'",
    ),
    "DRA, overlap": (
        [
            *DRA,
            devices(device(**PART), device("part", attributes={}, **PART), sharedCounters=CARD),
            *(held("part"), *asking(selectors=cel(f"has({MODEL})"))),
        ],
        "all-held",
        "default/other",
    ),
    "DRA, a share too large": ([*SHARED, *asking(capacity={"requests": {"memory": "11Gi"}})], "all-held", "other"),
    "DRA, a share": ([*SHARED, *asking(capacity={"requests": {"memory": "10Gi"}})], "not-devices", "scheduler"),
    "DRA, a second choice": (
        [
            *(*DRA, devices(device()), CLAIMING),
            claim({"name": "one", "firstAvailable": [exactly(count=n)["exactly"] | {"name": f"n{n}"} for n in (2, 1)]}),
        ],
        "not-devices",
        "scheduler",
    ),
    "DRA, on the network": ([*DRA, devices(device(taint="t"), on=None, allNodes=True), *asking()], "tainted", "a: 1"),
    "DRA, allocated elsewhere": (
        [node(unschedulable=True), node("b"), CLAIMING, held(claim_name="mine")],
        "not-devices",
        "b: the claim mine already has its devices on another node",
    ),
    "a resource that DRA backs": (
        [node(total=None), device_class(extendedResourceName=GPU), devices(device()), held(), APP],
        "all-held",
        "default/other",
    ),
    "a class as a resource": (
        [*DRA, devices(device()), held(), pod(limits={f"deviceclass.resource.kubernetes.io/{DRIVER}": 1})],
        "all-held",
        "default/other",
    ),
    "a resource that moved to DRA": ([*DRA, devices(device()), APP], "no-node-has-it", "served through DRA"),
    "Allocate failed": ([node(), rejected("Allocate failed due to rpc error: no fw")], "prepare-failed", "no fw"),
    "a reboot": (
        [node(), rejected(NO_HEALTHY), event("Rebooted", "Node a has been rebooted")],
        "admission-after-reboot",
        "2 of 2 free",
    ),
    "past the scheduler": (
        [node(total=1), rejected("not enough", f"OutOf{GPU}"), pod("x", ONE, on="a")],
        "admission-failed",
        "held by default/x",
    ),
    "prepare failed": (unprepared("rpc error: code = Unknown desc = no fw"), "prepare-failed", "no fw"),
    "the driver is away": (unprepared(f"DRA driver {DRIVER} is not registered"), "plugin-not-running", "on a"),
    "prepared since": (unprepared("no fw", "ImagePullBackOff"), "not-devices", "app: ImagePullBackOff"),
    "prepared since, and pulling": (
        [*unprepared("no fw"), event("Pulling", "", about="app", kind="Pod")],
        "not-devices",
        "not running",
    ),
    "not prepared after a reboot": (
        [pod(claim="mine", on="a", status=ended("Unknown")), *unprepared("driver is not registered")],
        "plugin-not-running",
        "on a",
    ),
    "a program that speaks of CDI": (
        [node(), pod(limits=ONE, on="a", status=ended("Error", "no CDI here"))],
        "not-devices",
        "no CDI here",
    ),
    "running on a withdrawn device": (
        [*DRA, devices(), told("DeviceLost", "gpu-0"), pod(claim="mine", on="a"), held(claim_name="mine")],
        "lost",
        "gpu-0 is lost",
    ),
    "CDI is off": (
        [node(), pod(limits=ONE, on="a", status=waiting("CreateContainerError", "unresolvable CDI devices"))],
        "prepare-failed",
        "unresolvable",
    ),
    "fine": ([node(), pod(limits=ONE, on="a")], "none", f"It has 1 of {GPU}."),
    "running on a sick device": (
        [node(), pod(limits=ONE, on="a", status={"containerStatuses": [SICK]})],
        "unhealthy",
        "gpu-0",
    ),
    "terminating": (
        [
            node(),
            plugin("a", "Error"),
            pod(limits=ONE, on="a") | made("Pod", "app", "default", {"deletionTimestamp": "1"}),
        ],
        "none",
        "is in Error",
    ),
    "asks for none": ([node(), pod(on="a")], "not-asked", "resources.limits"),
    "a claim that nothing uses": (
        [node(), pod(on="a", resourceClaims=[{"name": "own", "resourceClaimName": "mine"}]), held(claim_name="mine")],
        "not-asked",
        "resources.claims",
    ),
}


@pytest.mark.parametrize(("objects", "causes", "text"), CASES.values(), ids=CASES)
def test_the_cause_is_told_apart_and_ends_with_what_would_help(server, run, objects, causes, text):
    server.objects = objects
    printed = run("why", "app")
    findings = json.loads(run("why", "app", "-o", "json"))["findings"]
    assert [finding["cause"] for finding in findings] == causes.split(), printed
    assert text in " ".join(printed.split())
    assert " ".join(printed.split()).endswith(f"What would help: {findings[-1]['help']}")


@pytest.mark.parametrize(
    ("refused", "cause"), [("all pods", "unknown"), ("nodes", "unknown"), ("events", "all-held")], ids=str
)
def test_it_says_which_right_is_missing_and_claims_no_more_than_it_read(server, run, refused, cause):
    server.objects = [
        node(total=1),
        pod(limits=ONE, said=f"1 Insufficient {GPU}."),
        pod("x", ONE, on="a", namespace="b"),
    ]
    server.refusals = {refused: 403}
    answer = json.loads(run("why", "app", "-o", "json"))
    assert [finding["cause"] for finding in answer["findings"]] == [cause]
    assert [f"you may not list {refused.split()[-1]}" in note for note in answer["notes"]] == [True]


def test_without_the_extra_it_judges_what_it_can_and_names_the_extra(server, run, monkeypatch):
    without_cel(monkeypatch)
    server.objects = [*DRA, devices(device()), *asking(selectors=cel(f"{MODEL}.matches('H.*')"), refused=True)]
    assert "counted as a match. Install kubeplug[cel]" in " ".join(run("why", "app").split())
    server.objects = [*DRA, TWO_MODELS, CLAIMING, two_alike("model")]
    assert "the constraint matchAttribute" in " ".join(run("why", "app").split())


def test_it_blames_no_constraint_for_nodes_that_it_had_no_time_to_try(server, run, monkeypatch):
    monkeypatch.setattr("kubeplug.fleet.trial._MOST_SECONDS", 0)
    server.objects = [*DRA, TWO_MODELS, pod(claim="mine", said=NO_CLAIMS), two_alike("model")]
    (finding,) = json.loads(run("why", "app", "-o", "json"))["findings"]
    assert (finding["cause"], "did not try this node" in finding["details"][0]) == ("unknown", True)


def test_a_cluster_without_dra_is_no_fault(server, run):
    server.objects = [node(total=1), APP, pod("x", ONE, on="a")]
    server.refusals = dict.fromkeys(["deviceclasses", "resourceslices", "resourceclaims"], 404)
    assert "held by default/x" in run("why", "app")
    assert "note" not in run("status", "--cluster")


def test_many_nodes_and_wild_text_stay_a_few_plain_lines(server, run):
    server.objects = [APP, *(node(f"n{index}", 1, 0) for index in range(9))]
    server.objects.append(told("DeviceUnhealthy", "g0 (\x1b[2J[bold]\n" + "x" * 200 + ")", about="n0"))
    printed = run("why", "app")
    assert "\\x1b[2J[bold]\\n" in "".join(printed.split())
    assert "and 3 more nodes" in printed
