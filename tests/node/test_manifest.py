import pytest

from kubeplug import ConfigError
from kubeplug.config.document import parse_document
from kubeplug.node import ContainerSpec, PodSpec, Role
from kubeplug.node.manifests.pod import read_manifest
from kubeplug.node.manifests.pod_like import pod_manifests

MANIFEST = """\
apiVersion: v1
kind: Pod
metadata:
  name: train
  namespace: team
  labels: {app: train}
spec:
  restartPolicy: Never
  containers:
    - name: app
      image: busybox
      resizePolicy: []
      resources:
        requests: {cpu: 100m, example.com/gpu: "2"}
        limits: {memory: 1Gi, example.com/gpu: 2}
  initContainers:
    - {name: flash, resources: {limits: {example.com/gpu: 1k}}}
    - {name: log, restartPolicy: Always, resources: }
"""


def read(text):
    return read_manifest(parse_document(text.encode(), "pod.yaml"))


@pytest.mark.parametrize("text", [MANIFEST, "\ufeff---\r\n" + MANIFEST.replace("\n", "\r\n")])
def test_an_ordinary_manifest(text):
    containers = (
        ContainerSpec("flash", {"example.com/gpu": 1000}, Role.INIT),
        ContainerSpec("log", {}, Role.SIDECAR),
        ContainerSpec("app", {"example.com/gpu": 2}),
    )
    assert read(text) == PodSpec(containers, name="train", namespace="team")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("kind: Pod", "kind: Deployment", "pod.yaml:2: kind: expected Pod"),
        ("name: train", "name: My_Pod", "pod.yaml:4: metadata.name: 'My_Pod' is not a valid name"),
        ("  containers:", "  container:", "spec.container: unknown key; did you mean 'containers'"),
        ("  containers:", "  volumes:", "spec.containers: missing or empty"),
        ("- name: app\n      image", "- image", "spec.containers[0].name: missing"),
        ("name: flash", "name: app", "spec.containers[0].name: 'app' is used twice"),
        ("      resources:", "      resource:", "did you mean 'resources'"),
        ("        limits: {mem", "      limits: {mem", "spec.containers[0].limits: does not belong here"),
        ("        limits: {mem", "        limit: {mem", "pod.yaml:15: spec.containers[0].resources.limit: unknown key"),
        ("gpu: 2}", "gpu: 1.5}", "resources.limits.example.com/gpu: expected a whole number of devices, found '1.5'"),
        ("gpu: 2}", "gpu: -1}", "expected a whole number"),
        ("gpu: 2}", "gpu: }", "expected a whole number"),
        ("gpu: 2}", "gpu: [2]}", "expected a single value, found a list"),
        ("gpu: 2}", "gpu: 3}", "resources.requests.example.com/gpu: a device's request must equal its limit"),
        ("example.com/gpu: 2}", "gpu: 2}", "limits.gpu: 'gpu' is not a valid resource name: it has no domain"),
        ("- name: app\n", "  name: app\n", "spec.containers: expected a list; start each item with '-'"),
        ("example.com/gpu: 1k", "deviceclass.resource.kubernetes.io/GPU: 1", "expected a DeviceClass's name"),
        ("Always", "always", "spec.initContainers[1].restartPolicy: expected Always"),
        ("  restartPolicy: Never", "  resources: {limits: {example.com/gpu: 1}}", "spec.resources: devices belong"),
    ],
)
def test_a_bad_manifest_names_its_field(old, new, message):
    with pytest.raises(ConfigError) as caught:
        read(MANIFEST.replace(old, new))
    assert message in str(caught.value)


def test_the_shorthands_agree():
    manifest = {"spec": {"containers": [{"name": "app", "resources": {"limits": {"a.b/c": 1}}}]}}
    assert len({repr(list(pod_manifests(pod).pods[0].containers)) for pod in ("a.b/c", {"a.b/c": "1"}, manifest)}) == 1


@pytest.mark.parametrize("pod", [{"a.b/c": True}, 7, PodSpec([]), PodSpec([ContainerSpec("app", {"a.b/c": -1})])])
def test_bad_pods_from_python_are_refused(pod):
    with pytest.raises(ConfigError):
        pod_manifests(pod)
