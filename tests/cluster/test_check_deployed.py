"""`check --deployed`, on plugins that run as DaemonSets, and with no more rights than the manual lists."""

import json
import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from kubeplug.check.deployed.workspace import namespace_for
from tests.cluster import claims
from tests.cluster.harness import IMAGE, NODE
from tests.support.processes import KUBEPLUG

REPOSITORY = Path(__file__).parents[2]
DAEMON_SETS = "/apis/apps/v1/namespaces/kube-system/daemonsets"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
NAMESPACE = namespace_for(NODE)
PROBES = f"/api/v1/namespaces/{NAMESPACE}/pods"
DISRUPTIVE = "--disruptive", "--image", IMAGE
# The faulty plugin's test has these two, and the steps after a restart compare and free devices too.
RESTART = "--plugin-pod", "kube-system/deployed", "--skip", "deployed.exclusive,deployed.release"


@pytest.fixture(scope="module")
def command(shared_cluster, tmp_path_factory):
    """As the user `checker`."""
    cluster, path = shared_cluster, tmp_path_factory.mktemp("deployed") / "kubeconfig"
    (role,) = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/check-deployed.md").read_text(), re.DOTALL)
    binding = {
        "metadata": {"name": "kubeplug-check"},
        "roleRef": {"kind": "ClusterRole", "name": "kubeplug-check"},
        "subjects": [{"kind": "User", "name": "checker"}],
    }
    cluster.api("POST", f"{RBAC}/clusterroles", yaml.safe_load(role))
    cluster.api("POST", f"{RBAC}/clusterrolebindings", binding)
    config = json.loads((cluster.directory / "kubeconfig").read_text())
    config["users"] = [{"name": "checker", "user": config["users"][0]["user"] | {"as": "checker"}}]
    config["contexts"][0]["context"]["user"] = "checker"
    path.write_text(json.dumps(config))
    yield *KUBEPLUG, "check", "--deployed", "--kubeconfig", path, "--context", "lab", "--node", NODE
    for kind in "clusterroles", "clusterrolebindings":
        cluster.api("DELETE", f"{RBAC}/{kind}/kubeplug-check")


def check(cluster, command, *words, status):
    finished = cluster.lab("exec", *command, "-o", "json", *words, check=False)
    print(finished.stderr, finished.stdout)
    assert finished.returncode == status
    assert_nothing_is_left(cluster)
    return {each["id"].removeprefix("deployed."): each for each in json.loads(finished.stdout)["scenarios"]}


def results(report, result):
    return [id for id, each in report.items() if each["result"] == result]


def assert_nothing_is_left(cluster):
    assert cluster.api("GET", f"/api/v1/namespaces/{NAMESPACE}") is None
    assert cluster.api("GET", f"/apis/scheduling.k8s.io/v1/priorityclasses/{NAMESPACE}") is None


def plugin_pods(cluster):
    return cluster.api("GET", "/api/v1/namespaces/kube-system/pods?labelSelector=app=deployed")["items"]


@contextmanager
def deployed(cluster, *arguments):
    """This checkout's kubeplug, in a container that borrows the machine's Python."""
    borrowed = {"/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix, str(REPOSITORY), str(cluster.directory / "pki")}
    paths = [*filter(os.path.exists, borrowed), str(cluster.directory / "kubeconfig")]
    own = {"/var/lib/kubelet", "/var/run/cdi"}
    mounts = dict(enumerate(sorted([*paths, *own])))
    container = {
        "name": "plugin",
        "image": IMAGE,
        "command": [*KUBEPLUG, "run", *map(str, arguments)],
        "env": [
            {"name": "NODE_NAME", "value": NODE},
            {"name": "KUBECONFIG", "value": str(cluster.directory / "kubeconfig")},
        ],
        "volumeMounts": [
            {"name": f"v{n}", "mountPath": path, "readOnly": path not in own} for n, path in mounts.items()
        ],
    }
    spec = {
        "containers": [container],
        "volumes": [
            {"name": f"v{n}", "hostPath": {"path": path, "type": "DirectoryOrCreate" * (path in own)}}
            for n, path in mounts.items()
        ],
        "hostNetwork": True,
        "tolerations": [{"operator": "Exists"}],
    }
    labels = {"app": "deployed"}
    daemon_set = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}
    cluster.api("POST", DAEMON_SETS, {"metadata": {"name": "deployed"}, "spec": daemon_set})
    try:
        cluster.wait(lambda: any(pod["status"]["phase"] == "Running" for pod in plugin_pods(cluster)))
        yield plugin_pods(cluster)[0]["metadata"]["uid"]
    finally:
        cluster.api("DELETE", f"{DAEMON_SETS}/deployed")
        cluster.wait(lambda: not plugin_pods(cluster))


@contextmanager
def tainted(cluster):
    cluster.api("PATCH", f"/api/v1/nodes/{NODE}", {"spec": {"taints": [{"key": "gpus", "effect": "NoSchedule"}]}})
    try:
        yield
    finally:
        cluster.api("PATCH", f"/api/v1/nodes/{NODE}", {"spec": {"taints": None}})


def test_a_device_plugin_on_a_tainted_node(cluster, command):
    resource = "deployed.test/gpu"
    options = "--driver", f"{{use: simulated, options: {{count: 2, resource: {resource}}}}}"
    with deployed(cluster, *options) as first_pod, tainted(cluster):
        cluster.wait_for_resource(resource, 2)
        report = check(cluster, command, *DISRUPTIVE, *RESTART, "--skip", "*-release", "--resource", resource, status=0)
        assert results(report, "skip") == ["slices", "classes", "exclusive", "release", "restart-release"]
        assert len(results(report, "pass")) == 7
        assert "no later pod got its device" in report["restart-holder"]["detail"]
        assert "GPU_DEVICE_" in report["allocate"]["detail"]
        assert [pod["metadata"]["uid"] != first_pod for pod in plugin_pods(cluster)] == [True]


def test_a_dra_driver_whose_claims_have_parameters(cluster, command, tmp_path):
    options = "--driver", "{use: simulated, options: {count: 2}}"
    (tmp_path / "parameters.yaml").write_text("sharing: {strategy: TimeSlicing, timeSlicingConfig: {interval: Long}}")
    claims.apply_classes(cluster, *options)
    try:
        with deployed(cluster, "--api", "dra", *options):
            cluster.wait(lambda: claims.published(cluster))
            words = "--driver", "gpu.example.com", "--parameters", tmp_path / "parameters.yaml"
            report = check(cluster, command, *DISRUPTIVE, *RESTART, *words, status=0)
    finally:
        for kind in "resourceslices", "deviceclasses":
            cluster.api("DELETE", claims.dra_path(cluster, kind))
    assert results(report, "skip") == ["capacity", "exclusive", "release"]
    assert len(results(report, "pass")) == 9
    assert "Long" in report["allocate"]["detail"]


def test_a_faulty_plugin_under_pod_security(cluster, command, tmp_path):
    words = *DISRUPTIVE, "--skip", "deployed.restart*", "--resource", "twins.test/card", "--junit", tmp_path / "xml"
    with cluster.kubeplug("run", "--driver", f"{REPOSITORY}/tests/check/deployed/twins.py:Twins") as plugin:
        cluster.wait_for_resource("twins.test/card", 2)
        with cluster.start(*command, *words) as checker:
            pod, *_ = cluster.wait(lambda: cluster.api("GET", PROBES)["items"], lambda: checker.log)
            assert_is_restricted(cluster, pod)
            cluster.wait(lambda: not checker.running, lambda: checker.log)
            assert checker.wait() == 1
        plugin.terminate()
    assert_nothing_is_left(cluster)
    failed = ElementTree.parse(tmp_path / "xml").findall(".//failure/..")
    messages = {case.get("name"): case.find("failure").get("message") for case in failed}
    assert list(messages) == ["deployed.exclusive", "deployed.release"]
    assert "both got /dev/card (c 1:7)" in messages["deployed.exclusive"]
    assert "is already taken" in messages["deployed.release"]


def assert_is_restricted(cluster, pod):
    """Pod Security's own verdict. It also holds for the probes that are still to come."""
    path = f"/api/v1/namespaces/{NAMESPACE}"
    cluster.api("PATCH", path, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}})
    cluster.api("POST", f"{PROBES}?dryRun=All", {"metadata": {"name": "again"}, "spec": pod["spec"]})
    body = {"metadata": {"name": "again"}, "spec": pod["spec"] | {"securityContext": {}}}
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        cluster.api("POST", f"{PROBES}?dryRun=All", body)
