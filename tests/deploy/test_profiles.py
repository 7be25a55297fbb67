"""The chart's profiles, and the hook that validates each one's config. These need the lab's helm."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from tests.deploy.chart import CHART, ENVIRONMENT, HELM, Rendered, refusal
from tests.support.processes import KUBEPLUG

pytestmark = pytest.mark.cluster

MIXED = """
config: {api: dra, domain: a.test, devices: [{name: gpu, groups: [{paths: [/dev/null]}]}]}
restartOnConfigChange: true
tolerations: [{operator: Exists}, {key: top}]
podMonitor: {enabled: true}
profiles:
  edge: {config: {api: device-plugin}, restartOnConfigChange: false, tolerations: []}
  gpu:
    nodeSelector: {kind: gpu}
    image: {tag: other}
    config: {devices: null, drivers: [nvidia, {use: simulated, options: {resource: a.test/gpu}}]}
  plain: {}
  removed: null
"""
DRIVER = "import kubeplug\nclass A(kubeplug.Driver):\n  name = 'a.test'\n  def discover(self): return []\n"
MOUNTED = {"volumeMounts": [{"name": "code", "mountPath": "/code"}]}
BAD_COUNT = {"use": "simulated", "options": {"count": "many"}}


def test_each_profile_is_laid_over_the_top_level_and_over_no_other():
    edge, gpu, plain = (Rendered(MIXED, "-n=ns", name=f"kubeplug-{name}") for name in ("edge", "gpu", "plain"))
    top = yaml.safe_load(MIXED)["config"]
    assert (yaml.safe_load(plain.config), yaml.safe_load(edge.config)) == (top, top | {"api": "device-plugin"})
    assert set(yaml.safe_load(gpu.config)) == {"api", "domain", "drivers"}
    assert gpu.pod["nodeSelector"] == plain.pod["nodeSelector"] | {"kind": "gpu"}
    assert (gpu.container["image"], gpu.env["KUBEPLUG_PROFILE"]) == ("localhost/kubeplug:other", "ns.kubeplug/gpu")
    assert gpu.pod["volumes"][0]["configMap"] == {"name": "kubeplug-gpu"}
    assert ("annotations" in edge.template["metadata"], "tolerations" in edge.pod) == (False, False)
    assert [each.container["securityContext"]["privileged"] for each in (edge, gpu, plain)] == [False, True, False]
    assert [each.pod["automountServiceAccountToken"] for each in (edge, gpu, plain)] == [False, True, True]


def test_shared_objects_are_made_once_from_the_union():
    chart = Rendered(MIXED, name="kubeplug-gpu")
    assert chart.names("DaemonSet") == chart.names("ConfigMap") == ["kubeplug-edge", "kubeplug-gpu", "kubeplug-plain"]
    assert [len(chart.all(kind)) for kind in ("ServiceAccount", "ClusterRole")] == [1, 1]
    policies = chart.names("ValidatingAdmissionPolicy")
    assert policies == [policies[0], f"{policies[0]}.claims"]  # The simulated driver writes claims' status.
    assert chart.names("DeviceClass") == ["gpu.a.test", "gpu.nvidia.com", "mig.nvidia.com"]
    expression = chart.named["DeviceClass", "gpu.a.test"]["spec"]["selectors"][0]["cel"]["expression"]
    assert [f'"{driver}"' in expression for driver in ("host.a.test", "gpu.example.com")] == [True, True]

    labels = [item["spec"]["template"]["metadata"]["labels"] for item in chart.all("DaemonSet")]
    labels += [item["metadata"]["labels"] for item in chart.hooks]

    def selected(item):
        return sum(item["spec"]["selector"]["matchLabels"].items() <= each.items() for each in labels)

    assert [selected(item) for item in (*chart.all("DaemonSet"), chart.one("PodMonitor"))] == [1, 1, 1, 3]


def test_former_drivers_hold_for_each_profile_unless_it_has_its_own():
    chart = Rendered(
        "{dra: {formerDrivers: [host.old.test]}, profiles: {a: {}, b: {}, c: {dra: {formerDrivers: []}}}}",
        name="kubeplug-a",
    )
    annotations = [item["metadata"].get("annotations") for item in chart.all("DaemonSet")]
    assert annotations == [{"kubeplug/dra-drivers": "host.old.test"}] * 2 + [None]


def test_releases_with_no_profile_keep_their_last_good_configs_apart():
    owners = [Rendered("", f"-n={namespace}").env.get("KUBEPLUG_PROFILE") for namespace in ("a", "b")]
    assert owners == ["a.kubeplug/", "b.kubeplug/"]


def test_keys_that_would_silently_replace_a_text_config_with_fuse_and_tun_are_refused():
    values = {"config": "drivers: [simulated]", "profiles": {"a": {"config": {"api": "dra"}}}}
    assert "profiles.a.config: these keys cannot be merged" in refusal(values)
    values["profiles"]["a"]["config"]["drivers"] = ["nvidia"]
    assert "nvidia" in Rendered(values, name="kubeplug-a").config


@pytest.mark.parametrize(
    ("profiles", "outranked"),
    [
        ({"default": {}, "gpu": {"nodeSelector": {"kind": "gpu"}}}, ["gpu"]),
        ({"zz": {}, "gpu": {"nodeSelector": {"kind": "gpu"}}}, []),
        ({"a": {"nodeSelector": {"kind": "a"}}, "b": {"nodeSelector": {"kind": "b"}}}, []),
        ({"a": {"nodeSelector": {"flag": ""}}, "b": {}}, []),
        ({"a": {"affinity": {"nodeAffinity": {}}}, "b": {}}, []),
        ({"a": {"tolerations": []}, "b": {}}, []),
    ],
)
def test_the_notes_warn_of_a_profile_that_can_serve_nowhere(profiles, outranked):
    command = HELM, "install", "kubeplug", CHART, "--dry-run=client", "--values=-"
    text = json.dumps({"profiles": profiles})
    result = subprocess.run(command, input=text, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert re.findall(r"the profile (\w+) will serve nowhere", result.stdout) == outranked


def test_each_profiles_hook_has_its_image_and_config_and_nothing_of_the_node():
    chart = Rendered(MIXED, name="kubeplug-gpu")
    assert len(chart.hooks) == 6
    pod = chart.named["Pod", "kubeplug-gpu-validate"]["spec"]
    (container,) = pod["containers"]
    assert chart.named["ConfigMap", pod["volumes"][0]["configMap"]["name"]]["data"] == {"config.yaml": chart.config}
    assert (container["image"], container["env"]) == (chart.container["image"], chart.container["env"])
    assert (container["securityContext"]["runAsNonRoot"], pod["automountServiceAccountToken"]) == (True, False)
    assert "hostPath" not in str(pod)
    assert "kind" not in pod["nodeSelector"], "a profile may have no node yet"
    assert [each["key"] for each in pod["tolerations"]][2:] == ["top"], "one with no key tolerates a dead node"


@pytest.mark.parametrize("values", ["validation: {enabled: false}", "env: [{name: KUBEPLUG_CONFIG, value: /own.yaml}]"])
def test_no_hook(values):
    assert Rendered(values).hooks == []


@pytest.mark.parametrize(
    ("drivers", "others", "status", "text"),
    [
        (["simulated", "nvidia"], {}, 0, "valid"),
        ([BAD_COUNT], {}, 2, "options.count"),
        (["simulted"], {}, 2, "no driver of that name"),
        (["simulated"], {"env": [{"name": "KUBEPLUG_API", "value": "cdi"}]}, 2, "cdi"),
        (["a.py:A"], {"files": {"a.py": DRIVER}}, 0, "a.test"),
        (["a.py:A"], {"files": {"a.py": "def"}, **MOUNTED}, 2, "SyntaxError"),
        (["/host/absent/a.py:A"], {}, 0, "warning: cannot load"),
        (["absent:A", "absent"], MOUNTED, 0, "warning: cannot load"),
        (["absent:A"], {"env": [{"name": "PYTHONPATH", "value": "/host/absent"}]}, 0, "warning: cannot load"),
        (["absent:A", BAD_COUNT], MOUNTED, 2, "options.count"),
    ],
)
def test_what_the_hooks_command_says(drivers, others, status, text, tmp_path):
    chart = Rendered({"config": {"drivers": drivers}, **others})
    (container,) = chart.named["Pod", "kubeplug-validate"]["spec"]["containers"]
    for name, content in chart.named["ConfigMap", "kubeplug.validate"]["data"].items():
        (tmp_path / name).write_text(content)
    env = {each["name"]: each["value"].replace("/etc/kubeplug", str(tmp_path)) for each in container["env"]}
    command = [sys.executable, *container["command"][1:]] if "command" in container else [*KUBEPLUG, *container["args"]]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)
    assert (result.returncode, text in " ".join((result.stdout + result.stderr).split())) == (status, True), result
