"""What the chart gives a driver for its labels, classes, status and CDI specs. These need the lab's helm."""

import json

import pytest
import yaml

from kubeplug.cli.run import run as run_command
from kubeplug.plugin.labels.node import annotation_name
from tests.deploy.chart import Rendered, parent_chart, refusal
from tests.deploy.image import run
from tests.plugin.dra import classy
from tests.support.processes import KUBEPLUG

pytestmark = pytest.mark.cluster

OWN = {"config": {"api": "dra", "drivers": ["classy.py:Classy"]}}
NFD = "/etc/kubernetes/node-feature-discovery/features.d"


@pytest.fixture(scope="module")
def printed():
    return run(*KUBEPLUG, "classes", "--driver", f"{classy.__file__}:Classy")


def rights(chart):
    rules = [rule for role in chart.all("ClusterRole") for rule in role["rules"]]
    return {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}


def specs(objects):
    return {each["metadata"]["name"]: each["spec"] for each in objects}


def test_a_feature_file_takes_one_mount_and_no_right():
    plain, chart = Rendered(), Rendered("nodeLabels: {featureFile: true}")
    assert (chart.kinds, chart.pod["automountServiceAccountToken"]) == (plain.kinds, False)
    assert chart.host_mounts(writable=True) == plain.host_mounts(writable=True) | {"/features.d": NFD}
    assert chart.env["KUBEPLUG_LABEL_FILE"] == "/features.d/default.kubeplug"


@pytest.mark.parametrize("namespace", ["a", "n" * 54, "n" * 55])
def test_labelling_the_node_takes_rights_on_nodes_alone_and_always_has_its_policy(namespace):
    chart = Rendered("{nodeLabels: {onNode: true}, dra: {admissionPolicy: false}}", f"--namespace={namespace}")
    assert {resource for resource, _ in rights(chart)} == {"nodes"}
    assert chart.pod["automountServiceAccountToken"] is True
    annotation = annotation_name(chart.env["KUBEPLUG_PROFILE"].rpartition("/")[0])
    assert f'"{annotation}"' in str(chart.one("ValidatingAdmissionPolicy")["spec"]["variables"])


def test_run_reads_the_variables_of_these_values():
    chart = Rendered(OWN | {"nodeLabels": {"featureFile": True, "onNode": True}, "dra": {"deviceMetadata": True}})
    assert {"KUBEPLUG_DEVICE_METADATA", "KUBEPLUG_LABEL_NODE"} < set(chart.env)
    assert set(chart.env) <= {name for option in run_command.params for name in option.envvar or ()}


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ("config: {api: dra, drivers: [nvidia, intel]}", None),
        ("config: {api: dra, drivers: [simulated]}", ["gpu.example.com"]),
        ("{config: {drivers: 'a:A'}, dra: {deviceStatus: true}}", None),
        ("{config: {api: dra, drivers: 'a:A'}, dra: {deviceStatus: false}}", None),
        ("config: {api: dra, drivers: 'a:A'}", []),
        ("dra: {formerDrivers: [a.test]}", ["a.test"]),
        ("{config: {api: dra}, dra: {deviceStatus: true}}", ["host.devic.es"]),
    ],
)
def test_the_right_to_a_claims_status_comes_with_its_policy_and_only_where_it_may_be_needed(values, names):
    chart = Rendered(values)
    wanted = {("resourceclaims/status", verb) for verb in ("patch", "update")}
    wanted |= {("resourceclaims/driver", f"associated-node:{verb}") for verb in ("patch", "update")}
    assert {right for right in rights(chart) if "/" in right[0]} == (set() if names is None else wanted)
    assert ("kubeplug.default.claims" in chart.names("ValidatingAdmissionPolicyBinding")) == (names is not None)
    if names is not None:
        assert chart.one("ClusterRole")["rules"][-1].get("resourceNames", []) == names


@pytest.mark.parametrize(
    ("group", "more", "mounted"),
    [
        ("uid: 0", "", True),
        ("Mode: '0660'", "", True),
        ("supplemental-groups: 20", "", True),
        ("gid: null, supplementalGroups: []", "", False),
        ("count: 1", "mountCdiDirectory: true", True),
    ],
)
def test_a_device_plugin_gets_the_cdi_directory_only_if_it_needs_it(group, more, mounted):
    chart = Rendered(f"config: {{devices: [{{name: a, groups: [{{paths: [/dev/null], {group}}}]}}]}}\n{more}")
    assert ("/var/run/cdi" in chart.host_mounts(writable=True), "KUBEPLUG_CDI_DIR" in chart.env) == (mounted, mounted)
    assert "ClusterRole" not in chart.kinds


DEVICE_INFO = "k8s.cni.cncf.io/devinfo/dp"


@pytest.mark.parametrize(
    ("config", "writable", "read_only"),
    [
        ("drivers: [intel-npu, rdma]", [], []),
        ("drivers: [intel]", ["/host/run/cdi"], []),
        ("drivers: [{use: intel, options: {restoreCdiSpecs: false, non-root: yes}}]", ["/var/run/cdi"], []),
        ("drivers: [amd]", [], ["/host/var/lib/amd-metrics-exporter"]),
        ("resourceList: null", [f"/host/var/run/{DEVICE_INFO}"], ["/host/proc/1/net"]),
        ("{ConfigList: [{resourceName: a}], useCdi: true}", ["/host/run/cdi"], []),
    ],
)
def test_a_vendors_driver_gets_what_it_reads_and_writes_and_no_right(config, writable, read_only):
    plain, chart = Rendered(), Rendered({"config": config})
    assert set(chart.host_mounts(writable=True)) == {*plain.host_mounts(writable=True), *writable}
    assert set(chart.host_mounts(writable=False)) == {*plain.host_mounts(writable=False), *read_only}
    assert (chart.container["securityContext"]["privileged"], chart.kinds) == ("amd" in config, plain.kinds)


@pytest.mark.parametrize(
    "options", ["{allowIDs: 0x56a0}", "{exclude: [0x56a0]}", "{resourceList: [{selectors: {devices: [0010]}}]}"]
)
def test_an_id_in_a_list_that_helm_takes_for_a_number_is_refused(options):
    assert "put it in quotes" in refusal(f"config: {{drivers: [{{use: intel, options: {options}}}]}}")


def test_printed_classes_become_objects_of_the_release_in_any_form(printed):
    items = list(yaml.safe_load_all(printed))
    as_list = json.dumps({"kind": "List", "items": items}, ensure_ascii=False)
    for form in printed, f"\ufeff--- # Ours.\n{printed}---\n".replace("\n", "\r\n"), items, as_list:
        chart = Rendered(json.dumps(OWN | {"dra": {"classes": form}}, ensure_ascii=False))
        assert specs(chart.all("DeviceClass")) == specs(items)
    assert not any(resource == "deviceclasses" for resource, _ in rights(chart))


def test_a_given_class_takes_its_name_and_its_extended_resource_from_the_charts_own(printed):
    extra = [{"driver": classy.NAME, "resource": f"classy.test/{name}"} for name in ("npu", "whole")]
    found = specs(Rendered(OWN | {"dra": {"classes": printed, "extraResources": extra}}).all("DeviceClass"))
    assert list(found.pop("whole.classy.test")) == ["selectors"]
    assert found == specs(yaml.safe_load_all(printed))


@pytest.mark.parametrize("kubernetes", ["1.32.3", "1.34.0"])
def test_the_hooks_check_accepts_what_the_image_declares(printed, kubernetes, tmp_path):
    chart = Rendered(OWN | {"dra": {"classes": printed}}, f"--kube-version={kubernetes}")
    assert ("extendedResourceName" in str(chart.all("DeviceClass"))) == (kubernetes == "1.34.0")
    (tmp_path / ".dra.classes").write_text(chart.named["ConfigMap", "kubeplug.validate"]["data"][".dra.classes"])
    _, check = chart.named["Pod", "kubeplug-validate"]["spec"]["containers"]
    words = [word.replace("/etc/kubeplug", str(tmp_path)) for word in check["args"]]
    assert run(*KUBEPLUG, *words, "--driver", f"{classy.__file__}:Classy") == ""


def test_two_aliases_share_a_given_class_only_if_they_agree_on_it(printed, tmp_path):
    parent, values = parent_chart(tmp_path, "a", "b"), OWN | {"dra": {"classes": printed}}
    assert len(Rendered({"a": values, "b": values}, name="kubeplug-a", chart=parent).all("DeviceClass")) == 3
    other = OWN | {"dra": {"classes": printed.replace("class-fast", "class-slow")}}
    assert "differs from the one in dra.classes" in refusal({"a": values, "b": other}, chart=parent)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("classes.yaml", "--set-file dra.classes=FILE"),
        ("kind: ClusterRole\nmetadata: {name: a}\nspec: {}", "is not a DeviceClass"),
        ([{"kind": "DeviceClass", "spec": {}}], "is not a DeviceClass"),
        ([{"kind": "DeviceClass", "metadata": {"name": "a"}, "spec": {}}] * 2, "a is there twice"),
    ],
)
def test_bad_classes_are_named(classes, message):
    assert message in refusal(OWN | {"dra": {"classes": classes}})
