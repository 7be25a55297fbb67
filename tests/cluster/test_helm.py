"""The image and the chart, as an operator uses them."""

import importlib.util
import json
import os
import re
import shutil
import stat
import subprocess
from importlib.metadata import distributions
from pathlib import Path

import pytest

from tests.cluster import claims, policies
from tests.cluster.harness import NODE
from tests.cluster.release import CHART, IMAGE, NAMESPACE, Release, applied, installed, load_image
from tests.cluster.test_nvidia import choose_config
from tests.deploy.chart import parent_chart
from tests.deploy.image import DEPLOY
from tests.drivers.nvidia import standin
from tests.drivers.nvidia.mps_standin import Mps
from tests.plugin.dra import classy
from tests.support.processes import KUBEPLUG
from tests.support.revisions import install
from tests.upgrade.test_upgrade import RELEASE

FUSE, GPU = "helm.test/fuse", "helm.test/gpu"
FINDS_SHARED_MEMORY = "import os; print(os.stat('/dev/shm/mine'))"
OPENS_FUSE = "exec 3<>/dev/fuse"
_NOWHERE = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "helm.test/nowhere", "operator": "Exists"}]}]}
NO_PODS = {
    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": _NOWHERE}},
    "validation": {"enabled": False},
}


@pytest.fixture(scope="module", autouse=True)
def image_files(shared_cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("image")
    load_image(shared_cluster, directory)
    return directory / "root"


@pytest.fixture(scope="module")
def released(shared_cluster, image_files, tmp_path_factory):
    """The tree of 0.1.0, with the one dependency of it that today's image lacks. That image gets its tag too."""
    shared_cluster.lab(
        "exec", "ctr", "--namespace=k8s.io", "images", "tag", "--force", IMAGE, "localhost/kubeplug:0.1.0"
    )
    tree = install(RELEASE, tmp_path_factory.mktemp("released")).tree
    shutil.copytree(Path(importlib.util.find_spec("lightkube").origin).parent, tree / "src/lightkube")
    return tree


@pytest.fixture(autouse=True)
def _no_leftovers(cluster):
    before = plugin_files(cluster)
    yield
    for kind in "namespaces/default/resourceclaims", "resourceslices":
        cluster.api("DELETE", claims.dra_path(cluster, kind))
    assert plugin_files(cluster) <= before


def plugin_files(cluster):
    root = cluster.kubelet_root
    found = [path for name in ("device-plugins", "plugins_registry", "plugins") for path in (root / name).rglob("*")]
    account = root / "device-plugins/.kubeplug"  # It stays, as pods may outlive kubeplug.
    return {path for path in found if path.is_socket() or (path.name == ".kubeplug" and path != account)}


def values(api, gpus, **others):
    config = {
        "api": api,
        "domain": "helm.test",
        "devices": [{"name": "fuse", "groups": [{"count": 4, "paths": ["/dev/fuse"]}]}],
        "drivers": [{"use": "simulated", "options": {"count": gpus, "resource": GPU}}],
    }
    return {"config": config, "validation": {"enabled": False}, **others}  # The hook takes seconds.


def run_workload(cluster, api, name):
    """With fuse and a GPU. Returns the container's ID and the GPU's name."""
    if api == "dra":
        claims.create_claim(cluster, name, claims.request(FUSE, "fuse"), claims.request(GPU, "gpu"))
        status = claims.run_pod(cluster, name, name)
    else:
        status = cluster.run_pod(name, {FUSE: 1, GPU: 1})
    seen = cluster.in_pod(name, f"{OPENS_FUSE} && env")
    assert seen.returncode == 0, seen.stderr
    (gpu,) = re.findall(r"^GPU_DEVICE_\d=(.*)$", seen.stdout, re.MULTILINE)
    return status["containerID"], gpu


def wait_for_gpus(cluster, api, count):
    if api == "dra":
        cluster.wait(lambda: sum(name.startswith("gpu-") for name in claims.published(cluster)) == count)
    else:
        cluster.wait_for_resource(GPU, count)


def wait_for_health(cluster, pod, gpu, health):
    def shown():
        return [value for device, value in cluster.device_health(pod).items() if device.endswith(gpu)] == [health]

    cluster.wait(shown, lambda: str(cluster.device_health(pod)))


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_install_health_reload_upgrade_and_uninstall(cluster, api):
    before = plugin_files(cluster)
    with installed(cluster, values(api, gpus=2)) as release:
        first = release.settled()
        assert plugin_files(cluster) - before
        container, gpu = run_workload(cluster, api, "old")

        # The annotation also makes the kubelet refresh the ConfigMap, which otherwise takes up to a minute.
        assert release.apply("upgrade", values(api, gpus=3))["metadata"]["uid"] == first["metadata"]["uid"]
        for health in "Unhealthy", "Healthy":
            release.on_pod("annotate", "--overwrite", f"health.example.com/{gpu}={health}")
            wait_for_health(cluster, "old", gpu, health)
        wait_for_gpus(cluster, api, 3)
        if api == "dra":
            cluster.wait(lambda: "DeviceUnhealthy" in json.dumps(cluster.api("GET", "/api/v1/events")))
            check_that_the_node_keeps_to_its_own_slices(cluster, first)
        # A missing mount or permission would show here.
        complaints = re.findall(r" (?:WARNING|ERROR) .*", release.on_pod("logs"))
        assert [line for line in complaints if "now Unhealthy" not in line] == []
        assert release.settled()["status"]["containerStatuses"][0]["restartCount"] == 0

        second = release.apply("upgrade", values(api, gpus=4, restartOnConfigChange=True))
        assert second["metadata"]["uid"] != first["metadata"]["uid"]
        assert "another instance" in release.on_pod("logs"), "the two pods must overlap"
        wait_for_gpus(cluster, api, 4)
        assert run_workload(cluster, api, "new")[1] != gpu
        assert cluster.wait_for_running("old")["containerID"] == container
        assert cluster.in_pod("old", OPENS_FUSE).returncode == 0
        wait_for_health(cluster, "old", gpu, "Healthy")
    assert plugin_files(cluster) <= before


@pytest.mark.parametrize(
    ("first", "directories"),
    [({"domain": "old.test"}, {"host.old.test"}), ({"drivers": ["nvidia", "a:A"]}, {"plugins"})],
)
@pytest.mark.parametrize("annotated", [True, False], ids=["annotated", "as 0.1.0 made it"])
def test_upgrades_carry_former_dra_drivers_over_until_they_are_dropped(cluster, first, directories, annotated):
    release = Release(cluster)

    def upgrade(config, **dra):
        """Returns the drivers' directories, and whether the pods have a token, a role and privilege. None runs."""
        text = json.dumps({"config": config, "dra": dra, **NO_PODS})
        release.helm("upgrade", "--install", "kubeplug", CHART, "--values=-", stdin=text)
        pod = cluster.api("GET", f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/kubeplug")["spec"]["template"][
            "spec"
        ]
        paths = [
            each["hostPath"]["path"] for each in pod["volumes"] if re.fullmatch(r"claims-.*|plugins", each["name"])
        ]
        role = cluster.kubectl("get", "clusterrole", f"kubeplug.{NAMESPACE}", "--ignore-not-found")
        privileged = pod["containers"][0]["securityContext"]["privileged"]
        return {path.rpartition("/")[2] for path in paths}, pod["automountServiceAccountToken"], bool(role), privileged

    with release.lifetime(lambda: release.helm("uninstall", "kubeplug", "--ignore-not-found")):
        needs = upgrade(first | {"api": "dra"})
        assert needs == (directories, True, True, "drivers" in first)
        if not annotated:
            cluster.kubectl("-n", NAMESPACE, "annotate", "daemonset/kubeplug", "kubeplug/dra-drivers-")
        assert upgrade({}) == upgrade({"domain": "new.test"}) == needs
        assert upgrade({}, formerDrivers=[]) == upgrade({}) == (set(), False, False, False)


def running_the_code_of(released):
    return {
        "volumes": [{"name": "code", "hostPath": {"path": str(released / "src")}}],
        "volumeMounts": [{"name": "code", "mountPath": "/code"}],
        "env": [{"name": "PYTHONPATH", "value": "/code"}],
    }


def test_from_0_1_0_past_a_bad_config_to_the_device_plugin_with_claims_held(cluster, released):
    old_code = running_the_code_of(released)
    config = values("dra", gpus=2)["config"]
    with installed(cluster, {"config": config, **old_code}, released / "deploy/helm/kubeplug") as release:
        assert "status" not in release.kubeplug("kubeplug", "--help").split(), "the pod must run the old code"
        container, gpu = run_workload(cluster, "dra", "old")
        uid = release.daemon_sets()["kubeplug"]["metadata"]["uid"]

        # That flag also leaves out the defaults of every value that is new.
        release.apply("upgrade", {key: [] for key in old_code}, "--reuse-values")
        assert release.daemon_sets()["kubeplug"]["metadata"]["uid"] == uid
        assert release.settled()["spec"]["containers"][0]["image"] == IMAGE
        assert cluster.wait_for_running("old")["containerID"] == container
        assert "default/old" in release.kubeplug("kubeplug", "status")
        assert run_workload(cluster, "dra", "new")[1] != gpu

        check_that_a_bad_config_changes_nothing(cluster, release)

        release.helm("upgrade", "kubeplug", CHART, "--reuse-values", "--set=config.api=device-plugin")
        (pod,) = release.pods()
        release.on_pod("annotate", "helm.test/refresh=now")
        cluster.wait_for_resource(GPU, 2, allocatable=0)
        cluster.delete_pods("old")
        cluster.wait_for_resource(GPU, 2, allocatable=1)
        assert run_workload(cluster, "device-plugin", "last")[1] == gpu
        assert release.settled()["metadata"]["uid"] == pod["metadata"]["uid"]


def check_that_a_bad_config_changes_nothing(cluster, release):
    def objects():
        kinds = "daemonset/kubeplug", "configmap/kubeplug"
        return cluster.kubectl("-n", NAMESPACE, "get", *kinds, "-ojsonpath={.items[*].metadata.generation}{..data}")

    before = objects()
    bad = "--set-json", 'config.drivers=[{"use": "simulated", "options": {"count": "many"}}]', "--set=logLevel=debug"
    result = release.try_helm("upgrade", "kubeplug", CHART, "--reuse-values", *bad)
    assert result.returncode != 0
    assert "options.count" in result.stdout + result.stderr
    assert "options.count" in cluster.kubectl("-n", NAMESPACE, "logs", "kubeplug-validate")
    assert objects() == before


def test_from_0_1_0s_device_plugin_to_two_profiles_on_one_node_with_status_and_a_cordon(cluster, released):
    resource = "helm.test/card"

    def config(count):
        return {"config": {"drivers": [{"use": "simulated", "options": {"count": count, "resource": resource}}]}}

    def status(profile):
        return json.loads(release.kubeplug(f"kubeplug-{profile}", "status", "-o", "json"))

    def ready_profiles():
        ready = [pod for pod in release.pods() if pod["status"].get("containerStatuses", [{}])[0].get("ready")]
        return [pod["metadata"]["labels"].get("kubeplug/profile") for pod in ready]

    old_chart = released / "deploy/helm/kubeplug"
    with installed(cluster, config(1) | running_the_code_of(released), old_chart) as release:
        container = cluster.run_pod("holder", {resource: 1})["containerID"]
        release.apply("upgrade", config(1) | {"validation": {"enabled": False}})
        assert "default/holder" in release.kubeplug("kubeplug", "status")

        settings = {"profiles": {"a": config(2), "b": config(3)}, "events": {"enabled": True}}
        release.helm("upgrade", "kubeplug", CHART, "--values=-", stdin=json.dumps(settings))
        cluster.wait(lambda: ready_profiles() == ["a", "b"], release.explain)
        cluster.wait_for_resource(resource, 2)
        report = status("b")
        assert "only a is served" in str(report["notes"])
        assert [device["state"] for device in report["devices"]] == ["held", "free"]

        release.kubeplug("kubeplug-a", "cordon", "gpu-1", "--reason=flaky")
        cluster.wait_for_resource(resource, 2, allocatable=1)
        cluster.wait(lambda: "DeviceCordoned" in json.dumps(cluster.api("GET", "/api/v1/events")), release.explain)
        release.kubeplug("kubeplug-a", "uncordon", "gpu-1")
        cluster.wait_for_resource(resource, 2)
        assert cluster.wait_for_running("holder")["containerID"] == container


def test_a_profile_gets_the_former_drivers_of_the_nodes_that_it_takes_over(cluster):
    release = Release(cluster)

    def upgrade(**settings):
        release.helm("upgrade", "--install", "kubeplug", CHART, "--values=-", stdin=json.dumps(settings | NO_PODS))
        annotations = {name: item["metadata"]["annotations"] for name, item in release.daemon_sets().items()}
        return {name: found.get("kubeplug/dra-drivers") for name, found in annotations.items()}

    away = {"nodeSelector": {"helm.test/nowhere": "true"}}
    with release.lifetime(lambda: release.helm("uninstall", "kubeplug", "--ignore-not-found")):
        upgrade(config={"api": "dra"})
        assert upgrade(profiles={"a": {}, "b": away}) == {"kubeplug-a": "host.devic.es", "kubeplug-b": None}
        assert upgrade(profiles={"a": away, "b": {}}) == {"kubeplug-a": "host.devic.es", "kubeplug-b": "host.devic.es"}
        assert upgrade(nameOverride="other") == {"kubeplug-other": "host.devic.es"}


def test_a_second_release_uses_the_first_ones_device_class(cluster):
    release = Release(cluster)

    def upgrade(name, **config):
        text = json.dumps({"config": {"api": "dra", **config}, **NO_PODS})
        return release.try_helm("upgrade", "--install", name, CHART, "--values=-", stdin=text).stderr

    def owner():
        found = cluster.api("GET", claims.dra_path(cluster, "deviceclasses/fuse.devic.es"))
        return found["metadata"]["annotations"]["meta.helm.sh/release-name"]

    with release.lifetime(lambda: release.helm("uninstall", "first", "second", "--ignore-not-found")):
        assert (upgrade("first"), upgrade("second"), upgrade("first"), owner()) == ("", "", "", "first")
        other_driver = [{"use": "simulated", "options": {"resource": "devic.es/fuse"}}]
        assert "belongs to the release first in kube-system" in upgrade("second", drivers=other_driver)
        release.helm("uninstall", "first")
        assert (upgrade("second"), owner()) == ("", "second")


def test_an_alias_that_0_1_0_installed_keeps_its_names_beside_a_new_one(cluster, released, tmp_path):
    release = Release(cluster)
    old = parent_chart(tmp_path / "old", "usb", chart=released / "deploy/helm/kubeplug")
    new = parent_chart(tmp_path / "new", "usb", "gpu")
    with release.lifetime(lambda: release.helm("uninstall", "edge", "--ignore-not-found")):
        release.helm("install", "edge", old, "--values=-", stdin=json.dumps({"usb": {"affinity": NO_PODS["affinity"]}}))
        release.helm("upgrade", "edge", new, "--values=-", stdin=json.dumps({"usb": NO_PODS, "gpu": NO_PODS}))
        assert set(release.daemon_sets()) == {"edge-kubeplug", "edge-gpu"}


def check_that_the_node_keeps_to_its_own_slices(cluster, pod):
    binding = "--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"
    bound, unbound = (cluster.kubectl("-n", NAMESPACE, "create", "token", "kubeplug", *more) for more in (binding, ()))

    def refusal(token, verb, node):
        place = {"nodeName": node} if node else {"allNodes": True}
        spec = {"driver": "other.test", "pool": {"name": "other", "resourceSliceCount": 1}, **place}
        body = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "other"}}
        if verb == "delete":
            cluster.api("POST", claims.dra_path(cluster, "resourceslices"), body | {"spec": spec})
        words = "kubectl", f"--token={token.strip()}", verb, "--dry-run=server", "-f-"
        return cluster.lab("exec", *words, stdin=json.dumps(body | {"spec": spec}), check=False).stderr

    assert refusal(bound, "create", NODE) == ""
    assert "only with the token of a pod on a node" in refusal(unbound, "create", NODE)
    for verb, node in ("create", "elsewhere"), ("create", None), ("delete", "elsewhere"):
        assert "may change only the ResourceSlices of that node" in refusal(bound, verb, node)


def test_the_plain_manifest_serves_fuse_and_tun_unprivileged_and_through_a_kubelet_restart(cluster):
    with applied(cluster, (DEPLOY / "kubeplug.yaml").read_text()) as release:
        listed = json.loads(release.on_pod("exec", "--", "kubeplug", "devices", "-o", "json"))
        assert [device["resource"] for device in listed["devices"]] == ["devic.es/fuse", "devic.es/tun"]
        mounts = release.on_pod("exec", "--", "python3", "-c", _WHAT_THE_POD_CAN_DO)
        assert json.loads(mounts) == {"writable": ["/tmp"], "opens fuse": False, "has a token": False}

        cluster.restart_kubelet()
        cluster.run_pod("app", {"devic.es/fuse": 1, "devic.es/tun": 1})
        assert cluster.in_pod("app", f"{OPENS_FUSE} 4<>/dev/net/tun").returncode == 0
        assert release.settled()["status"]["containerStatuses"][0]["restartCount"] == 0


_WHAT_THE_POD_CAN_DO = """
import json, os
try:
    opens = bool(open("/host/dev/fuse", "rb"))
except PermissionError:
    opens = False
places = "/", "/tmp", "/host/dev", "/host/dev/shm", "/host/sys", "/host/sys/fs/cgroup", "/var/lib/kubelet/pod-resources"
writable = [place for place in places if os.access(place, os.W_OK)]
print(json.dumps({"writable": writable, "opens fuse": opens, "has a token": os.path.exists("/run/secrets")}))
"""


def test_a_manifest_written_for_generic_device_plugin_works_with_our_image(cluster, tmp_path):
    # A node that no earlier pod has had: without pod-resources, kubeplug cannot tell that such a pod has ended.
    os.mknod(tun := tmp_path / "tun", stat.S_IFCHR | 0o666, os.stat("/dev/net/tun").st_rdev)
    directories = {"plugins": "/var/lib/kubelet/device-plugins", "dev": str(tmp_path)}
    container = {
        "name": "plugin",
        "image": IMAGE,
        "args": [
            "--domain",
            "swap.test",
            "--device",
            f"name: tun\ngroups:\n- count: 2\n  paths:\n  - path: {tun}",
        ],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8080}, "periodSeconds": 1},
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in directories.items()],
    }
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in directories.items()]
    labels = {"app": "generic-device-plugin"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container], "volumes": volumes}}
    manifest = {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "kubeplug", "namespace": NAMESPACE},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }
    with applied(cluster, json.dumps(manifest)) as release:
        cluster.wait_for_resource("swap.test/tun", 2)
        assert 'generic_device_plugin_devices{resource="swap.test/tun"} 2' in release.get("/metrics")


_USES_THE_NODES_FILES = """
import pathlib, sys
from kubeplug import linux
for directory in "/var/run/k8s.cni.cncf.io/devinfo/dp", "/run/cdi":
    pathlib.Path(linux.locate(directory, pathlib.Path("/host")), sys.argv[1]).touch()
print(open("/host/proc/1/net/route").read(), end="")
"""


def test_one_release_for_a_mixed_fleet_is_ready_on_a_node_with_none_of_the_hardware(cluster):
    sriov = {"use": "sriov", "options": {"resourceList": [{"resourceName": "vf", "selectors": {"vendors": ["15b3"]}}]}}
    drivers, quick = ["intel", "intel-npu", "rdma", sriov], {"validation": {"enabled": False}}

    def uses_the_nodes_files(name):
        routes = release.on_pod("exec", "--", "python3", "-c", _USES_THE_NODES_FILES, name)
        assert routes == cluster.lab("exec", "cat", "/proc/net/route").stdout
        cluster.lab("exec", "rm", f"/run/k8s.cni.cncf.io/devinfo/dp/{name}", f"/run/cdi/{name}")

    with installed(cluster, {"config": {"drivers": drivers}, **quick}) as release:
        uses_the_nodes_files("unprivileged")
        release.apply("upgrade", {"config": {"drivers": [*drivers, "amd", "nvidia"]}, **quick})
        uses_the_nodes_files("beside-nvidia")
        assert "this node has no NVIDIA GPU" in release.on_pod("exec", "--", "kubeplug", "status", "-o", "json")


def test_the_nvidia_driver_loads_the_nodes_own_nvml_beside_a_driver_from_a_file(cluster, tmp_path):
    machine = standin.Machine(tmp_path / "driver", standin.build(tmp_path)).add_gpus(2)
    code = "import kubeplug\nclass Own(kubeplug.Driver):\n  name = 'helm.test'\n  def discover(self):\n"
    code += "    yield kubeplug.Device(id='a', resource='helm.test/own', edits=kubeplug.Edits(env={'A': 'a'}))\n"
    nvidia = {"use": "nvidia", "options": {"flags": {"nvidiaDriverRoot": str(machine.root)}}}
    settings = {
        "config": {"drivers": [nvidia, {"use": "own.py:Own", "api": "dra"}]},
        "files": {"own.py": code},
        "env": [{"name": name, "value": f"/host{path}"} for name, path in machine.environment.items()],
    }
    with installed(cluster, settings):
        cluster.wait_for_resource("nvidia.com/gpu", 2)
        assert "a" in claims.published(cluster)
        assert len(cluster.lab("exec", "ls", "/run/kubeplug/nvidia").stdout.split()) == 2
    state = cluster.kubelet_root / "device-plugins/.kubeplug/state/gpu.nvidia.com"
    kept = {path for path in state.rglob("*") if not path.is_dir()}
    shutil.rmtree(state)
    assert kept == {state / f"faults/{uuid}.json" for uuid in machine.uuids}


def test_a_drivers_own_classes_labels_and_status_through_an_upgrade_and_an_uninstall(cluster, tmp_path):
    def settings(mode, classes_of):
        entry = {"use": f"{classy.__file__}:Classy", "options": {"mode": classes_of}}
        printed = subprocess.check_output([*KUBEPLUG, "classes", "--driver", json.dumps(entry)], text=True)
        return {
            "config": {"api": "dra", "drivers": [{"use": "classy.py:Classy", "options": {"mode": mode}}]},
            "files": {"classy.py": Path(classy.__file__).read_text()},
            "dra": {"classes": printed},
            "nodeLabels": {"onNode": True, "featureFile": True, "featureDirectory": str(file.parent)},
            "restartOnConfigChange": True,
        }

    def label():
        return cluster.api("GET", f"/api/v1/nodes/{NODE}")["metadata"]["labels"].get("classy.test/mode")

    def classes():
        found = cluster.api("GET", claims.dra_path(cluster, "deviceclasses"))["items"]
        return {item["metadata"]["name"]: item["spec"] for item in found if "classy" in item["metadata"]["name"]}

    file = tmp_path / "features.d/kube-system.kubeplug"
    with installed(cluster, settings("fast", "fast") | {"validation": {"enabled": False}}) as release:
        cluster.wait(lambda: label() == "fast", release.explain)
        requests = {"whole": (classy.NAME, 2), "slice": ("slice.classy.test", 1), "bare": ("unlike.classy.test", 1)}
        claims.create_claim(
            cluster,
            "app",
            *({"name": name, "exactly": {"deviceClassName": of, "count": n}} for name, (of, n) in requests.items()),
        )
        uses = {"resources": {"claims": [{"name": "app", "request": "slice"}]}}
        references = [{"name": "app", "resourceClaimName": "app"}]
        cluster.run_pod("app", container=uses, resourceClaims=references, nodeSelector={"classy.test/mode": "fast"})
        assert claims.allocated(cluster, "app")[2:] == ["part", "bare"]
        assert claims.environment(cluster, "app").items() >= {"IDS": "part", "MODE": "class-fast"}.items()
        cluster.wait(lambda: "devices" in cluster.api("GET", claims.claim_path(cluster, "app"))["status"])

        token = policies.token_of(cluster, release.settled())
        policies.check_that_it_keeps_to_its_own_labels(cluster, token)
        policies.check_that_it_keeps_to_its_own_device_status(cluster, token, "app", classy.NAME)
        cluster.delete_pods()
        spaced = [{"opaque": {"driver": "other.test", "parameters": {"a": 1}}}]  # So its status needs an update.
        request = {"name": "slice", "exactly": {"deviceClassName": "slice.classy.test"}}
        claims.create_claim(cluster, "spaced", request, config=spaced)
        claims.run_pod(cluster, "spaced", "spaced")
        cluster.wait(lambda: "devices" in cluster.api("GET", claims.claim_path(cluster, "spaced"))["status"])
        cluster.delete_pods()
        assert re.findall(r" (?:WARNING|ERROR) .*", release.on_pod("logs")) == []

        with pytest.raises(AssertionError, match="UPGRADE FAILED"):
            release.apply("upgrade", settings("slow", "fast"))
        assert "declare as slice.classy.test" in cluster.kubectl(
            "-n", NAMESPACE, "logs", "kubeplug-validate", "-cclasses"
        )
        release.apply("upgrade", settings("slow", "slow"))
        assert classes()["slice.classy.test"]["config"][0]["opaque"]["parameters"] == {"mode": "class-slow"}
        cluster.wait(lambda: label() == "slow" and file.read_text().endswith("mode=slow\n"), release.explain)

    assert (classes(), label(), file.exists()) == ({}, "slow", True)
    manual = re.findall(r"```sh\n(kubectl label .*?)```", (DEPLOY.parent / "docs/labels.md").read_text(), re.DOTALL)
    cluster.lab("exec", "env", f"node={NODE}", "sh", "-ec", *manual)
    assert label() is None


def test_the_mps_daemon_outlives_an_upgrade_that_turns_mps_off(cluster, tmp_path):
    machine = standin.Machine(tmp_path / "driver", standin.build(tmp_path)).add_gpus(1)
    mps = Mps(machine, interpreter="/usr/local/bin/python3")
    mps.root, release = tmp_path / "mps", Release(cluster)
    whole = {"version": "v1", "flags": {"nvidiaDriverRoot": str(machine.root)}}
    shared = whole | {"sharing": {"mps": {"daemon": "kubeplug", "resources": [{"name": "gpu", "replicas": 2}]}}}
    variables = {"NVML_STANDIN": f"/host{machine.root}/nvml", "SMI_STANDIN": "/tmp"}

    def upgrade(configs, **others):
        env = [{"name": name, "value": value} for name, value in variables.items()]
        settings = {"config": {"map": configs}, "mps": {"root": str(mps.root)}, "env": env} | others
        release.helm("upgrade", "--install", "kubeplug", CHART, "--values=-", stdin=json.dumps(settings))

    def pods(name):
        ours = [pod for pod in release.pods() if pod["metadata"]["labels"]["app.kubernetes.io/name"] == name]
        return {pod["metadata"]["uid"] for pod in ours}

    with release.lifetime(lambda: release.helm("uninstall", "kubeplug", "--ignore-not-found")):
        upgrade({"default": whole, "shared": shared})
        cluster.wait_for_resource("nvidia.com/gpu", 1)
        choose_config(cluster, "shared")
        cluster.wait_for_resource("nvidia.com/gpu", 2)
        cluster.run_pod("client", {"nvidia.com/gpu": 1})
        assert cluster.in_pod("client", "touch $CUDA_MPS_PIPE_DIRECTORY/9 /dev/shm/mine").returncode == 0
        assert cluster.kubectl(
            "-n", NAMESPACE, "exec", "ds/kubeplug-mps-daemon", "--", "python3", "-c", FINDS_SHARED_MEMORY
        )
        before = pods("kubeplug"), pods("kubeplug-mps"), mps.daemon()
        upgrade({"shared": whole}, podLabels={"upgraded": "yes"}, validation={"enabled": False})
        cluster.wait(lambda: pods("kubeplug").isdisjoint(before[0]), release.explain)
        cluster.wait(lambda: "MPS clients" in release.kubeplug("kubeplug", "status", "-o", "json"), release.explain)
        assert (pods("kubeplug-mps"), mps.daemon()) == before[1:]
    choose_config(cluster, None)
    assert mps.daemon() is None
    cluster.lab("exec", "umount", mps.root / "shm")
    shutil.rmtree(cluster.kubelet_root / "device-plugins/.kubeplug/state/gpu.nvidia.com")


def test_the_image_has_exactly_the_pinned_packages_and_bytecode_for_them(image_files):
    (site,) = image_files.glob("usr/local/lib/*/site-packages")
    found = {f"{package.name}=={package.version}" for package in distributions(path=[str(site)])}
    pinned = (DEPLOY / "constraints.txt").read_text().splitlines()[1:]
    unpinned = {name.lower().replace("_", "-") for name in found} - set(pinned)
    assert [name.partition("==")[0] for name in unpinned] == ["kubeplug"], "run deploy/pin"
    for source in site / "kubeplug/cli/run.py", site / "grpclib/server.py", site.parent / "asyncio/events.py":
        assert list(source.parent.glob(f"__pycache__/{source.stem}.*.pyc"))
