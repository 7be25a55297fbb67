"""Claims reach the allocator whole: from Python, from a manifest, and from the API server."""

import pytest

from kubeplug import Device, Driver, Version
from kubeplug.cluster.api import DEVICE_CLASSES, RESOURCE_CLAIMS, RESOURCE_SLICES
from kubeplug.config.document import document_from_data
from kubeplug.errors import ConfigError
from kubeplug.node.controlplane.apiserver import MemoryCluster
from kubeplug.node.controlplane.scheduler import Scheduler
from kubeplug.node.manifests.claims import read_claim
from kubeplug.node.manifests.sections import Section
from kubeplug.scheduling.claims import OpaqueConfig, results_of
from kubeplug.testing import Constraint, PodError, Request
from tests.scheduling.cases import CLASSES, DRIVER, OWN, cel, generated
from tests.support.cel import needs_cel, with_cel, without_cel

NUMA = f"{DRIVER}/numa"


class Cards(Driver):
    name = DRIVER

    def discover(self):
        for index, numa in enumerate([0, 1, 1, 0]):
            attributes = {"index": index, "numa": numa, "firmware": Version(f"1.{index}.0")}
            yield Device(id=f"card-{index}", resource="example.com/card", attributes=attributes)


def manifests(*requests, **more):
    spec = {"devices": {"requests": list(requests), **more}}
    pod = {
        "resourceClaims": [{"name": "own", "resourceClaimTemplateName": "t"}],
        "containers": [{"name": "app", "resources": {"claims": [{"name": "own"}]}}],
    }
    return [{"kind": "ResourceClaimTemplate", "metadata": {"name": "t"}, "spec": {"spec": spec}}, {"spec": pod}]


def asking(*expressions, name="card", **more):
    return {"name": name, "deviceClassName": "card.example.com", "selectors": cel(*expressions), **more}


@needs_cel
def test_selectors_constraints_and_all_decide_a_pods_devices(node):
    node.serve(Cards, "dra")
    newer = asking(f"{OWN}.firmware.isGreaterThan(semver('1.0.0'))", count=2)
    assert node.admit(manifests(newer, constraints=[{"matchAttribute": NUMA}])).device_ids == ["card-1", "card-2"]
    with pytest.raises(PodError, match=f"the constraint distinctAttribute {NUMA} cannot be met"):
        node.admit([Request(count=2), Constraint(distinct_attribute=NUMA)])
    assert node.admit(manifests(asking(f"{OWN}.numa != 1", allocationMode="All"))).device_ids == ["card-0", "card-3"]


@pytest.mark.parametrize("has_extra", [True, False])
def test_a_selector_that_fails_keeps_the_pod_pending(node, monkeypatch, has_extra):
    if not has_extra:
        without_cel(monkeypatch)
    node.serve(Cards, "dra")
    with pytest.raises(PodError, match="no such overload"):
        node.admit(manifests(asking(f"{OWN}.firmware == '1.0.0'")))
    choices = [asking(f"{OWN}.nuna == 1", name="near"), asking(name="any")]
    with pytest.raises(PodError, match=r"request 'card/near'.*no such key: nuna"):
        node.admit(manifests({"name": "card", "firstAvailable": choices}))
    assert node.admit(manifests(asking(f"{OWN}.index == 2"))).device_ids == ["card-2"]


@pytest.mark.parametrize(
    ("asked", "finds"),
    [
        (Request(capacity={"memroy": 1}), "4 without the capacity memroy"),
        (Request(attributes={"numa": True}), "no device that matches"),
        with_cel(Request(device_class="k", class_selectors=["false"]), "no device of the class k"),
    ],
)
def test_a_pending_pod_says_why_no_device_will_do(node, asked, finds):
    node.serve(Cards, "dra")
    node.apply({"kind": "DeviceClass", "metadata": {"name": "k"}})
    with pytest.raises(PodError, match=f"needs 1, and finds {finds}$"):
        node.admit(asked)


def test_without_the_extra_another_selector_names_it(node, monkeypatch):
    without_cel(monkeypatch)
    with pytest.raises(ConfigError, match=r"selectors\[0\].cel.expression: .*kubeplug\[cel\]"):
        node.admit(manifests(asking(f"{OWN}.index >= 2")))


@pytest.mark.parametrize(
    ("pod", "complaint"),
    [
        with_cel([Request(selectors=["1 +"])], "the selector `1 \\+`: compilation failed"),
        ([Request(selectors="true")], "selectors: Expected `array`"),
        ([Request(allocation_mode="all")], "allocation_mode"),
        ([Request(allocation_mode="All", count=2)], "leave out one"),
        ([Request(tolerations=[{"efect": "NoExecute"}])], "efect: unknown key"),
        ([Request(tolerations=[""])], "key: not a taint's key"),
        ([Request(tolerations=["a.io/b:NoSchedule"])], "key: not a taint's key"),
        ([Request(tolerations=[{"key": "a", "value": "a b"}])], "value: expected a label's value"),
        ([Request(), Constraint(match_attribute="numa")], "with its domain"),
        ([Request(), Constraint(match_attribute=NUMA, requests="device")], "Expected `array`"),
        ([Request(), Constraint(match_attribute=NUMA, requests=["gpu"])], "no request 'gpu'; it has device"),
        ([Constraint(match_attribute=NUMA)], "add a Request"),
    ],
    ids=range(12),
)
def test_a_mistake_in_python_is_named(node, pod, complaint):
    with pytest.raises(ConfigError, match=complaint):
        node.admit(pod)


@needs_cel
def test_a_manifest_reads_as_the_stored_claim_does():
    def essence(claim):
        fields = "name", "selectors", "count", "allocation_mode", "capacity", "admin_access"
        requests = [([getattr(each, field) for field in fields], list(each.tolerations)) for each in claim.requests]
        return requests, list(map(str, claim.constraints))

    for case in (generated(seed, everything=True) for seed in range(40)):
        for spec, stored in zip(case.claims, case.read_claims(), strict=True):
            assert essence(read_claim(Section(document_from_data(spec, "claim"), ""))) == essence(stored)


async def test_a_claim_that_another_client_made_is_allocated_by_the_servers_classes():
    cluster, case = MemoryCluster(), generated(0)
    for name, spec in CLASSES.items():
        await cluster.create(DEVICE_CLASSES, {"metadata": {"name": name}, "spec": spec})
    for each in case.slice_objects():
        await cluster.create(RESOURCE_SLICES, each)
    request = {
        "deviceClassName": f"any.{DRIVER}",
        "selectors": cel(f"{OWN}.index > 1"),
        "tolerations": [{"operator": "Exists"}],
    }
    spec = {"devices": {"requests": [{"name": "a", "exactly": request}]}}
    await cluster.create(RESOURCE_CLAIMS, {"metadata": {"name": "c", "namespace": "default"}, "spec": spec})
    (result,) = results_of(await Scheduler(cluster, case.name).allocate("c"))
    assert (result["device"], result["tolerations"]) == ("d2", [{"operator": "Exists"}])


async def test_an_allocation_has_the_configuration_of_the_requests_that_were_granted():
    cluster, case = MemoryCluster(), generated(0)
    for each in case.slice_objects():
        await cluster.create(RESOURCE_SLICES, each)
    of_class = {"class_config": [OpaqueConfig(DRIVER, {"from": "class"})]}
    requests = [Request(name="a", **of_class), Request(name="b/none", device="x"), Request(name="b/some", **of_class)]
    config = [OpaqueConfig(DRIVER, {"for": name}, [name]) for name in ("b/none", "b")]
    scheduler = Scheduler(cluster, case.name)
    await scheduler.create_claim("c", requests, config=config)
    entries = (await scheduler.allocate("c"))["status"]["allocation"]["devices"]["config"]
    found = [(each["source"], each["requests"], each["opaque"]["parameters"]) for each in entries]
    assert found == [("FromClass", ["a", "b/some"], {"from": "class"}), ("FromClaim", ["b"], {"for": "b"})]


def test_a_mistake_in_another_kind_of_object_is_not_put_down_to_a_pod(node):
    with pytest.raises(ConfigError, match=r"^manifests: spec.selectors"):
        node.apply({"kind": "DeviceClass", "metadata": {"name": "k"}, "spec": {"selectors": "x"}})
