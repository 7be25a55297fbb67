"""What the chart renders. These need the lab's helm, but start no cluster."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import yaml

from kubeplug.cli.run import run as run_command
from kubeplug.config.drivers import load_drivers
from kubeplug.config.settings import Flags, load_settings
from kubeplug.plugin.paths import KubeletPaths
from tests.deploy.chart import CHART, ENVIRONMENT, HELM, Rendered, parent_chart, refusal
from tests.deploy.image import DEPLOY, REPOSITORY, run
from tests.support.processes import KUBEPLUG

pytestmark = pytest.mark.cluster

KUBELET = "/var/lib/kubelet"
NULL = "groups: [{paths: [/dev/null]}]"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "config.yaml").write_text(text)
        return tmp_path / "config.yaml"

    return save


def test_the_plain_manifest_is_current():
    fresh, kept = run(DEPLOY / "render", env=ENVIRONMENT), (DEPLOY / "kubeplug.yaml").read_text()
    assert list(yaml.safe_load_all(kept)) == list(yaml.safe_load_all(fresh)), "deploy/render >deploy/kubeplug.yaml"


def test_the_chart_lints_and_has_the_packages_version():
    run(HELM, "lint", "--strict", "--kube-version=1.34.0", CHART, "--set=config.api=dra", env=ENVIRONMENT)
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_a_device_plugin_gets_no_access_to_the_api_and_one_writable_directory():
    chart = Rendered()
    assert chart.kinds == {"ServiceAccount", "ConfigMap", "DaemonSet"}
    assert chart.pod["automountServiceAccountToken"] is False
    assert list(chart.host_mounts(writable=True).values()) == [f"{KUBELET}/device-plugins"]
    assert list(chart.host_mounts(writable=False).values()) == [f"{KUBELET}/pod-resources", "/dev", "/sys"]
    assert chart.container["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_the_api_alone_switches_the_default_devices_to_dra():
    chart = Rendered("", "--set=config.api=dra")
    assert [item["metadata"]["name"] for item in chart.all("DeviceClass")] == ["fuse.devic.es", "tun.devic.es"]
    assert {"ClusterRole", "Role", "ValidatingAdmissionPolicyBinding"} < chart.kinds
    writable = f"{KUBELET}/plugins_registry", f"{KUBELET}/plugins/host.devic.es", "/var/run/cdi"
    assert chart.host_mounts(writable=True) == {path: path for path in (*writable, f"{KUBELET}/device-plugins")}
    assert chart.env["KUBEPLUG_PLUGIN_DIRECTORY"] == f"{KUBELET}/device-plugins"


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"domain": "old.test"}, "host.old.test"),
        ({"drivers": ["nvidia"]}, "gpu.nvidia.com"),
        ({"drivers": ["simulated"]}, "gpu.example.com"),
        ({"drivers": ["a:A"]}, "*"),
    ],
)
def test_a_former_driver_keeps_the_pod_and_its_permissions_and_gets_no_class(config, name):
    extra = [{"driver": name.replace("*", "a.test"), "resource": "b.test/c"}]
    before = Rendered({"config": config | {"api": "dra"}, "dra": {"extraResources": extra}})
    after = Rendered({"config": config, "dra": {"extraResources": extra, "formerDrivers": [name]}})
    assert after.objects != before.objects
    for kind in before.kinds - {"ConfigMap", "DeviceClass"}:
        assert after.all(kind) == before.all(kind)
    assert before.kinds - after.kinds == {"DeviceClass"}


def test_a_removed_driver_keeps_the_mounts_and_privilege_of_its_kind_beside_the_present_one():
    dra = {
        "formerDrivers": ["gpu.nvidia.com", "gpu.example.com"],
        "extraResources": [{"driver": "gpu.nvidia.com", "resource": "nvidia.com/mig-1g.5gb"}],
    }
    chart = Rendered({"config": {"api": "dra", "drivers": ["simulated"]}, "dra": dra})
    assert chart.pod == Rendered("config: {api: dra, drivers: [nvidia, simulated]}").pod
    assert chart.one("DeviceClass")["metadata"]["name"] == "gpu.example.com"
    chart = Rendered("{config: {drivers: [simulated]}, dra: {formerDrivers: [a.test]}}")
    assert f"{KUBELET}/plugins/a.test" in chart.host_mounts(writable=True)
    assert "/host/dev" in chart.host_mounts(writable=False)


def test_a_config_with_a_driver_gets_neither_the_default_devices_nor_the_nodes_dev():
    chart = Rendered("config: {drivers: [simulated]}")
    assert "fuse" not in chart.config
    assert list(chart.host_mounts(writable=False).values()) == [f"{KUBELET}/pod-resources"]


def test_a_moved_kubelet_root_keeps_its_path_in_the_pod_and_leaves_the_plugin_directory():
    root = "/var/snap/microk8s/common/var/lib/kubelet"
    chart = Rendered(f"{{kubeletRoot: {root}/, config: {{drivers: [simulated, {{use: 'a:A', api: dra}}]}}}}")
    writable = f"{KUBELET}/device-plugins", f"{root}/plugins_registry", f"{root}/plugins", "/var/run/cdi"
    assert chart.host_mounts(writable=True) == {path: path for path in writable}
    assert chart.env["KUBEPLUG_KUBELET_ROOT"] == root


def test_run_reads_every_variable_that_the_chart_sets():
    profile = "{logLevel: debug, events: {enabled: true}, config: {drivers: [nvidia, {use: simulated, api: dra}]}}"
    chart = Rendered(f"profiles: {{a: {profile}}}", name="kubeplug-a")
    assert chart.env["KUBEPLUG_KEEP_LAST_GOOD_CONFIG"] == "true"
    assert set(chart.env) <= {name for option in run_command.params for name in option.envvar or ()}


@pytest.mark.parametrize(
    ("values", "privileged"),
    [
        ("config: {drivers: [{use: nvidia}]}", True),
        ("config: {version: v1}", True),
        ("{privileged: false, config: {drivers: nvidia}}", False),
        ("config: {drivers: ['fpga:Fpga']}", False),
        ("config: {api: dra, drivers: intel}", True),
        ("config: {drivers: [intel, {use: intel-npu, api: dra}]}", False),
        ("privileged: true", True),
        ("securityContext: {privileged: true}", True),
    ],
)
def test_privilege(values, privileged):
    context = Rendered(values).container["securityContext"]
    assert context["privileged"] is privileged
    assert ("allowPrivilegeEscalation" in context) is not privileged, "the API server refuses the two together"
    assert context["readOnlyRootFilesystem"]


@pytest.mark.parametrize(
    ("config", "more"),
    [
        (f"{{api: dra, domain: {'long-' * 11}a.example.com, devices: [{{name: My_Stick.2, {NULL}}}]}}", ()),
        (f"API: DRA\nDevice:\n  Name: ' one '\n  {NULL}\ndrivers: simulated", ()),
        (f"{{devices: [{{name: a, {NULL}}}, {{name: a}}], drivers: [simulated, {{use: host, api: dra}}]}}", ()),
        (
            f"{{api: dra, domain: b.test, drivers: [{{use: host, options: {{devices: [{{name: gpu, {NULL}}}]}}}},"
            " {use: simulated, options: {resource: b.test/gpu}}]}",
            (),
        ),
        (
            "{api: dra, drivers: [{use: nvidia, options: {flags: {failOnInitError: false}, sharing: {timeSlicing:"
            " {renameByDefault: true, resources: [{name: gpu, replicas: 2}]}}}}]}",
            ("--resource=nvidia.com/gpu", "--resource=nvidia.com/gpu.shared"),
        ),
        ("{api: dra, drivers: [intel, intel-npu, amd, rdma]}", ()),
        ("{api: dra, drivers: [{use: amd, options: {resource_naming_strategy: mixed}}]}", ()),
        (
            "{api: dra, drivers: [{use: intel, options: {sharing: {timeSlicing: {resources: [{name: xe, replicas: 1,"
            " devices: ['0xe20b'], rename: b580}]}}}}]}",
            (),
        ),
        (
            "{api: dra, drivers: [{use: sriov, options: {ResourceList: [{resourceName: a, selectors: {}},"
            " {resourceName: B_2, resourcePrefix: b.test, selectors: {}}]}},"
            " {use: rdma, options: {configList: [{resourceName: c, rdmaHcaMax: 1, devices: [ib0]}]}}]}",
            (),
        ),
    ],
)
@pytest.mark.parametrize("form", [str, yaml.safe_load])
def test_the_device_classes_are_those_of_kubeplug_classes(config, more, form, saved, tmp_path):
    chart = Rendered({"config": form(config)})
    command = "classes", "-c", saved(chart.config), "--host-root", tmp_path, "-ojson", *more
    for item in chart.all("DeviceClass"):
        del item["metadata"]["labels"]
    printed = json.loads(run(*KUBEPLUG, *command))["items"]
    assert sorted(chart.all("DeviceClass"), key=_name) == sorted(printed, key=_name)


def _name(item):
    return item["metadata"]["name"]


@pytest.mark.parametrize(
    "config",
    [
        "version: v1",
        "flags: {migStrategy: mixed}",
        "exclude: 0",
        "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}",
        f"{{flags: {{}}, device: {{name: a, {NULL}}}}}",
        f"{{devices: [{{name: a, {NULL}}}], drivers: [{{use: host, api: dra}}, host]}}",
        "{API: DRA, Drivers: [nvidia, {Use: ' simulated ', Api: Device-Plugin}]}",
    ],
)
@pytest.mark.parametrize("form", [str, yaml.safe_load])
def test_the_pod_is_made_for_the_drivers_and_apis_that_kubeplug_loads(config, form, saved):
    chart = Rendered({"config": form(config)})
    entries = load_settings(Flags(config=saved(chart.config))).drivers
    uses, apis = {entry.use for entry in entries}, {entry.api for entry in entries}
    volumes = {volume["name"] for volume in chart.pod["volumes"]}
    assert ("ClusterRole" in chart.kinds, "device-plugins" in volumes) == ("dra" in apis, True)
    assert ("nvidia-state" in volumes, "podinfo" in volumes) == ("nvidia" in uses, "simulated" in uses)


def test_classes_for_an_older_cluster_and_for_resources_that_the_config_does_not_name():
    values = "{config: {api: dra, drivers: 'a:A'}, dra: {extraResources: [{driver: a.test, resource: b.test/c}]}}"
    older = "--kube-version=1.32.3", "--api-versions=resource.k8s.io/v1beta1/DeviceClass"
    item = Rendered(values, *older).one("DeviceClass")
    assert (item["apiVersion"], item["metadata"]["name"]) == ("resource.k8s.io/v1beta1", "c.b.test")
    assert list(item["spec"]) == ["selectors"]


@pytest.mark.parametrize("vendor", ["0403", "1e10", "6001", "0x10c4"])
def test_an_id_that_helm_takes_for_a_number_is_refused_and_arrives_whole_in_quotes_or_in_a_file(vendor, saved):
    config = "devices: [{name: a, groups: [{usb: [{vendor: %s}]}]}]"
    message = refusal(f"config: {{{config % vendor}}}")
    assert "config.devices[0].groups[0].usb[0].vendor" in message
    assert "put it in quotes" in message
    quoted, whole = Rendered(f"config: {{{config % repr(vendor)}}}"), f"--set-file=config={saved(config % vendor)}"
    for chart in quoted, Rendered("", whole):
        ((driver, _),) = load_drivers(load_settings(Flags(config=saved(chart.config)))).drivers
        assert driver.options.devices[0].groups[0].usb[0].vendor == vendor


@pytest.mark.parametrize("text", ["  drivers: [simulated] # {{ .Values }}\r\n", "\ufeffdrivers:\n- simulated\n\n\n"])
def test_a_config_given_as_text_arrives_unchanged(text):
    assert Rendered({"config": text}).config == text


def test_a_path_that_the_pod_could_not_see_is_refused_until_it_is_mounted():
    config = "config: {devices: [{name: a, groups: [{paths: [{path: /devices/x/*.bin, type: Mount}]}]}]}"
    assert "add a directory that holds it to hostPaths" in refusal(config)
    assert (
        Rendered(f"{config}\nhostPaths: [/devices/x/]").host_mounts(writable=False)["/host/devices/x"] == "/devices/x"
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("config: {api: cdi}", "use device-plugin or dra"),
        ("config: {devices: []}", "nothing to serve"),
        ("config: 'devices: ['", "not a YAML mapping"),
        ("config: {version: v1, api: dra}", "NVIDIA's format"),
        ("config: {drivers: [{options: {}}]}", "has no `use`"),
        ("kubeletroot: /data", "kubeletroot"),
        ("kubeletRoot: data", "kubeletRoot"),
        ("dra: {formerDrivers: [../pods]}", "formerDrivers"),
        ("files: {config.yaml: x}", "config.yaml"),
        ("nameOverride: A_b", "nameOverride"),
        ("profiles: {GPU_nodes: {}}", '"GPU_nodes" cannot name a DaemonSet; use at most 63 lower-case'),
        ("profiles: {a.b: {}}", '"a.b" cannot name'),
        (f"profiles: {{{'a' * 64}: {{}}}}", "cannot name"),
        ("profiles: {a: {nodeselector: {}}}", "nodeselector"),
        ("profiles: {a: {dra: {readPods: false}}}", "readPods"),
        ("profiles: {a: {kubeletRoot: data}}", "kubeletRoot"),
        ("profiles: {a: {}, b: {config: {api: cdi}}}", "profiles.b.config: api is"),
        ("profiles: {a: {config: {devices: [{name: 1}]}}}", "profiles.a.config.devices[0].name"),
    ],
)
def test_bad_values_are_named(values, message):
    assert message in refusal(values)


@pytest.mark.parametrize(
    ("change", "others", "replaced"),
    [
        ("config: {domain: a.test}", "", False),
        ("config: {domain: a.test}", "restartOnConfigChange: true", True),
        ("files: {a.py: ''}", "", True),
    ],
)
def test_which_changes_replace_the_pods(change, others, replaced):
    assert (Rendered(f"{others}\n{change}").template != Rendered(others).template) is replaced


def test_the_monitor_finds_the_pods_and_the_rules_are_the_files():
    chart = Rendered("{podMonitor: {enabled: true, labels: {release: a}}, prometheusRule: {enabled: true}}")
    monitor = chart.one("PodMonitor")
    assert monitor["metadata"]["labels"]["release"] == "a"
    assert monitor["spec"]["selector"]["matchLabels"] == chart.template["metadata"]["labels"]
    assert chart.template["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "kubeplug"
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == chart.container["ports"][0]["name"]
    assert chart.one("PrometheusRule")["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())


def test_events_give_a_device_plugin_a_token_and_one_right():
    chart = Rendered("events: {enabled: true}")
    assert chart.kinds - Rendered().kinds == {"Role", "RoleBinding"}
    assert chart.one("Role")["rules"] == [{"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}]
    assert chart.pod["automountServiceAccountToken"] is True
    assert (chart.env["KUBEPLUG_EVENTS"], "KUBEPLUG_NODE_NAME" in chart.env) == ("true", True)


def test_the_dashboard_is_the_file_under_the_sidecars_label():
    item = Rendered("grafanaDashboard: {enabled: true}").named["ConfigMap", "kubeplug.dashboard"]
    assert item["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert item["data"] == {"kubeplug.json": (CHART / "files/dashboard.json").read_text()}


@pytest.mark.parametrize(
    ("values", "name", "label"),
    [("nameOverride: usb", "kubeplug-usb", "usb"), ("fullnameOverride: usb", "usb", "kubeplug")],
)
def test_name_overrides(values, name, label):
    chart = Rendered(f"{values}\npodMonitor: {{enabled: true}}", "--set=config.api=dra", name=name)
    assert chart.template["metadata"]["labels"]["app.kubernetes.io/name"] == label
    assert chart.pod["serviceAccountName"] == chart.one("ClusterRoleBinding")["subjects"][0]["name"] == name
    (endpoint,) = chart.one("PodMonitor")["spec"]["podMetricsEndpoints"]
    assert {"action": "replace", "replacement": "kubeplug", "targetLabel": "job"} in endpoint["relabelings"]


def test_two_aliases_share_no_name_no_selector_and_no_device_class(tmp_path):
    parent, dra = parent_chart(tmp_path, "plug", "myGPU_s"), {"config": {"api": "dra"}}
    chart = Rendered({"plug": dra, "myGPU_s": dra}, name="kubeplug-plug", chart=parent)
    assert chart.names("DaemonSet") == ["kubeplug-mygpu-s", "kubeplug-plug"]
    assert len({str(item["spec"]["selector"]) for item in chart.all("DaemonSet")}) == 2
    assert chart.names("DeviceClass") == ["fuse.devic.es", "tun.devic.es"]
    other = {"config": {"api": "dra", "drivers": [{"use": "simulated", "options": {"resource": "devic.es/tun"}}]}}
    assert "to dra.extraResources there" in refusal({"plug": dra, "myGPU_s": other}, chart=parent)


@pytest.mark.parametrize(
    ("values", "kubernetes", "namespace", "made"),
    [
        ("", "v1.34.1-gke.1000", "devices", True),
        ("", "v1.34.1-gke.1000", "kube-system", False),
        ("", "v1.34.1", "devices", False),
        ("priorityQuota: true", "v1.34.1", "devices", True),
        ("priorityQuota: false", "v1.34.1-gke.1000", "devices", False),
        ("priorityClassName: own", "v1.34.1-gke.1000", "devices", False),
    ],
)
def test_a_quota_admits_the_priority_class_where_gke_needs_one(values, kubernetes, namespace, made):
    quotas = Rendered(values, f"--kube-version={kubernetes}", f"--namespace={namespace}").all("ResourceQuota")
    classes = [quota["spec"]["scopeSelector"]["matchExpressions"][0]["values"] for quota in quotas]
    assert classes == [["system-node-critical"]] * made


@pytest.mark.parametrize(
    ("distribution", "root"),
    [
        ("k3s", KUBELET),
        ("k0s", "/var/lib/k0s/kubelet"),
        ("microk8s", "/var/snap/microk8s/common/var/lib/kubelet"),
        ("talos", KUBELET),
    ],
)
def test_a_distributions_values_mount_each_directory_where_kubeplug_looks_for_it(distribution, root):
    chart = Rendered("config: {api: dra}", f"--values={DEPLOY}/helm/values/{distribution}.yaml")
    given = (Path(chart.env[f"KUBEPLUG_{name}"]) for name in ("PLUGIN_DIRECTORY", "KUBELET_ROOT", "CDI_DIR"))
    paths = KubeletPaths.inferred(*given)
    on_node = {
        paths.plugin_directory: f"{KUBELET}/device-plugins",
        paths.registry: f"{root}/plugins_registry",
        paths.plugin_data("host.devic.es"): f"{root}/plugins/host.devic.es",
        paths.cdi_directory: "/var/run/cdi",
    }
    assert chart.host_mounts(writable=True) == {str(ours): theirs for ours, theirs in on_node.items()}
    assert chart.host_mounts(writable=False)[str(paths.pod_resources_socket.parent)] == f"{root}/pod-resources"


def test_the_manuals_values_render_and_their_devices_load(saved):
    examples = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/deploying.md").read_text(), re.DOTALL)
    zigbee, fpga = map(Rendered, examples[:2])
    assert Rendered(examples[2], name="kubeplug-gpu").names("DaemonSet") == ["kubeplug-edge", "kubeplug-gpu"]
    ((driver, _),) = load_drivers(load_settings(Flags(config=saved(zigbee.config)))).drivers
    assert list(driver.resources) == ["example.com/zigbee"]
    assert fpga.one("DeviceClass")["metadata"]["name"] == "fpga.example.com"
