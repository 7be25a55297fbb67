from pathlib import Path

import pytest
import yaml

from kubeplug.errors import ConfigError
from kubeplug.node import Request
from kubeplug.node.manifests.files import parse_manifests
from kubeplug.node.manifests.pod_like import pod_manifests
from tests.support.cel import with_cel
from tests.support.manifests import parse_pod

MANIFEST = """\
# A comment, then a separator.
---
kind: ResourceClaimTemplate
metadata: {name: one}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.example.com, count: 2}
---
kind: Pod
spec:
  resourceClaims: [{name: mine, resourceClaimTemplateName: one}]
  containers: [{name: app, resources: {claims: [{name: mine, request: gpu}]}}]
---
"""
EXACTLY = "exactly: {deviceClassName: gpu.example.com, count: 2}"


def read(text):
    return parse_pod(text.encode(), "pod.yaml")


def selecting(expression):
    return f"exactly: {{deviceClassName: c, selectors: [{{cel: {{expression: {expression!r}}}}}]}}"


def constrained(entry):
    return "      requests:", f"      constraints: [{entry}]\n      requests:"


def test_the_older_api_and_windows_line_ends_mean_the_same():
    older = MANIFEST.replace(EXACTLY, "deviceClassName: gpu.example.com\n          count: 2")
    assert read(older) == read(MANIFEST) == read(MANIFEST.replace("\n", "\r\n"))


def test_a_file_in_utf_16_is_split_into_its_documents():
    assert parse_pod(MANIFEST.encode("utf-16"), "pod.yaml") == read(MANIFEST)


def test_a_switch_in_a_manifest_from_python_stays_a_switch():
    template, pod = filter(None, yaml.safe_load_all(MANIFEST))
    template["spec"]["spec"]["devices"]["config"] = [{"opaque": {"driver": "a.b", "parameters": {"fast": True}}}]
    assert pod_manifests([template, pod]).pods[0].claims[0].spec.config[0].parameters == {"fast": True}


def test_the_example_has_its_selector_and_its_parameters():
    (claim,) = read((Path(__file__).parents[2] / "examples/simulated-gpus/pod.yaml").read_text()).claims
    assert claim.spec.requests[0].selectors[0].endswith(".index == 3")
    assert claim.spec.config[0].parameters["sharing"]["timeSlicingConfig"] == {"interval": "Long"}


def test_a_class_in_the_file_selects_and_configures():
    device_class = """
kind: DeviceClass
metadata: {name: gpu.example.com}
spec:
  selectors: [{cel: {expression: "device.driver == 'd.io' && device.attributes['d.io']['big'] == true"}}]
  config: [{opaque: {driver: d.io, parameters: {n: 1, s: "1"}}}]
"""
    (found,) = parse_manifests((MANIFEST + device_class).encode(), "pod.yaml").classes
    assert (found.name, len((request := found.selector).class_selectors)) == ("gpu.example.com", 1)
    assert request.class_config[0].parameters == {"n": 1, "s": "1"}


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("count: 2", "count: 0", r"pod.yaml:10: .*exactly.count: expected 1 or more"),
        ("count: 2", "cuont: 2", "cuont"),
        ("count: 2", "count: 2, allocationMode: All", "leave out one"),
        ("count: 2", "capacity: {requests: {memory: lots}}", "not a quantity"),
        ("count: 2", "allocationMode: all", "expected ExactCount or All"),
        ("count: 2", "tolerations: [{key: a, operator: exists}]", r"tolerations\[0\].operator: expected Equal or"),
        ("count: 2", "tolerations: [{operator: Exists, value: a}]", "takes none"),
        ("count: 2", "tolerations: [{key: a, effect: PreferNoSchedule}]", "expected NoSchedule or NoExecute"),
        (*constrained("{matchAttribute: numa}"), r"pod.yaml:8: .*matchAttribute: 'numa' is not an attribute with its"),
        (*constrained("{matchAtribute: a.io/b}"), "did you mean 'matchAttribute'"),
        (*constrained("{matchAttribute: a.io/b, distinctAttribute: a.io/c}"), "give either"),
        (*constrained("{matchAttribute: a.io/b, requests: [gpu/big]}"), "no request 'gpu/big'; it has gpu"),
        with_cel(
            EXACTLY, selecting("device.driver = 1"), r"pod.yaml:10: .*expression: compilation failed: line 1, column 15"
        ),
        (EXACTLY, selecting(" "), "missing or empty"),
        (EXACTLY, "firstAvailable: [{name: a, deviceClassName: c, adminAccess: true}]", "a subrequest cannot"),
        (EXACTLY, f"{EXACTLY}\n        - {{name: gpu, deviceClassName: c}}", "two requests are named 'gpu'"),
        ("TemplateName: one", "TemplateName: two", r"pod.yaml:14: .*put the ResourceClaimTemplate two in"),
        (", resourceClaimTemplateName: one", "", "give either"),
        ("{name: mine, request", "{name: yours, request", "'yours' is not in spec.resourceClaims, which has mine"),
        ("request: gpu", "request: tpu", "no request 'tpu'; it has gpu"),
        ("kind: ResourceClaimTemplate", "apiVersion: resource.k8s.io/v1", "pod.yaml:3: kind: missing"),
        ("kind: Pod", "kind: CronJob", "expected Pod"),
        ("# A comment", "---\n" * 100, "limit of 64 documents"),
    ],
)
def test_a_mistake_or_what_the_node_cannot_do_is_named(old, new, complaint):
    with pytest.raises(ConfigError, match=complaint):
        pod_manifests(read(MANIFEST.replace(old, new)))


@pytest.mark.parametrize(
    ("requests", "complaint"),
    [([Request(), Request()], "its own name"), (Request(count=0), "1 or more"), (Request(name="A"), "valid name")],
)
def test_bad_requests_are_named(requests, complaint):
    with pytest.raises(ConfigError, match=complaint):
        pod_manifests(requests)
