"""Kubernetes' formats, as far as we read them ourselves: quantities, manifests, CDI specs and CEL selectors."""

import json
import os
from contextlib import suppress

import msgspec
import yaml

from kubeplug.cli.node.control import Admit
from kubeplug.fleet.objects import DeviceSummary
from kubeplug.fleet.selectors import attributes_named, drivers_named, selects
from kubeplug.model.quantity import canonical_quantity, parse_quantity
from kubeplug.node.controlplane.applied import AppliedObjects
from kubeplug.node.manifests.files import parse_manifests
from kubeplug.node.manifests.pod_like import pod_manifests
from kubeplug.node.runtime.cdi import resolve_cdi
from kubeplug.scheduling import selectors as cel
from kubeplug.scheduling.allocator import allocate
from kubeplug.scheduling.claims import Unschedulable
from kubeplug.scheduling.devices import published_devices
from kubeplug.scheduling.selectors import basic
from tests.cluster_api.contract import DRIVER, a_slice
from tests.fuzz.parser import files, parser, written

_DEVICE = {
    "name": "a",
    "attributes": {
        "model": {"string": "A"},
        "index": {"int": 2},
        "k8s.io/on": {"bool": True},
        "v": {"version": "1.0.0"},
    },
    "allowMultipleAllocations": True,
    "capacity": {
        "memory": {"value": "8Gi", "requestPolicy": {"default": "1Gi", "validRange": {"min": "1Gi", "step": "1Gi"}}}
    },
}
_PODS = [
    """
kind: Pod
metadata: {name: a, namespace: b, uid: c}
spec:
  nodeName: n
  initContainers: [{name: side, restartPolicy: Always, resources: {limits: {example.com/a: 1, cpu: 100m}}}]
  containers: [{name: app, resources: {limits: {example.com/a: 2}, requests: {example.com/a: 2}}}]
""",
    f"""
kind: List
items:
- kind: DeviceClass
  metadata: {{name: a}}
  spec:
    selectors: [{{cel: {{expression: 'device.driver == "{DRIVER}" && device.attributes["{DRIVER}"].index == 2'}}}}]
    config: [{{opaque: {{driver: {DRIVER}, parameters: {{a: [1, true, b]}}}}}}]
- kind: ResourceClaim
  metadata: {{name: c}}
  spec:
    devices:
      requests:
      - {{name: a, exactly: {{deviceClassName: a, capacity: {{requests: {{memory: 2Gi}}}}, tolerations: [{{key: k}}]}}}}
      - {{name: two, firstAvailable: [{{name: many, deviceClassName: a, count: 2}}, {{name: few, deviceClassName: b}}]}}
      constraints: [{{matchAttribute: {DRIVER}/index, requests: [a, two/few]}}]
      config: [{{requests: [a], opaque: {{driver: {DRIVER}, parameters: {{a: 1}}}}}}]
- kind: Pod
  spec:
    resourceClaims: [{{name: c, resourceClaimName: c}}]
    containers: [{{name: app, resources: {{claims: [{{name: c, request: a}}]}}}}]
""",
]
_EDITS = {
    "env": ["A=b"],
    "deviceNodes": [{"path": "/dev/a", "hostPath": "/dev/b", "permissions": "rw", "uid": 1, "fileMode": 432}],
    "mounts": [{"hostPath": "/a", "containerPath": "/b", "options": ["ro"], "type": "bind"}],
    "hooks": [{"hookName": "createContainer", "path": "/bin/a", "args": ["a"]}],
    "additionalGids": [44],
}
_SPEC = {
    "cdiVersion": "0.7.0",
    "kind": "example.com/ab",
    "devices": [{"name": "a", "containerEdits": _EDITS}, {"name": "0", "containerEdits": {"env": ["B=c"]}}],
    "containerEdits": {"env": ["C=d"], "intelRdt": {"closID": "a"}},
}
_CDI_WORDS = ["annotations", "netDevices", "schemata", "major", "gid", "timeout", "0.3.0", "1.1.0", "none"]
_OWN = f'device.attributes["{DRIVER}"]'
_SELECTORS = [
    f"device.driver == '{DRIVER}' && {_OWN}.index >= 2 // both",
    f"!has({_OWN}.other) && ({_OWN}['index'] in [-1, 2] || !device.attributes['k8s.io'].on)",
    f"{_OWN}.model.lowerAscii().startsWith('a') && 'model' in {_OWN} && device.allowMultipleAllocations != false",
    f"device.capacity['{DRIVER}'].memory.compareTo(quantity('4Gi')) > 0 || {_OWN}.v.isLessThan(semver('2.0.0'))",
]


@parser("scalars.quantity", ["80Gi", "100m", "1e3", "+1.5E-2", ".5k", "7Ei"], refusal=ValueError)
def quantity(content, _):
    value = parse_quantity(text := os.fsdecode(content))
    with suppress(ValueError):
        if parse_quantity(canonical_quantity(text)) == value:
            return True
    raise AssertionError("its canonical form is another quantity")


@parser(
    "manifests.pod",
    [*_PODS, *files("examples/simulated-gpus/pod.yaml")],
    words=[
        "adminAccess",
        "allocationMode",
        "All",
        "constraints",
        "Namespace",
        "Deployment",
        "PodGroup",
        "DeviceTaintRule",
        "restartPolicyRules",
    ],
)
def manifest(content, _):
    """Follows `kubeplug node admit`: to the node's socket, and on to its scheduler."""
    sent = msgspec.json.encode(Admit(manifests=pod_manifests(parse_manifests(content, "input"))))
    manifests = pod_manifests(msgspec.json.decode(sent, type=Admit).manifests)
    pods = list(map(AppliedObjects().plus(manifests).resolve, manifests.pods))
    for claim in (claim for pod in pods[:1] for claim in pod.claims):
        with suppress(Unschedulable):
            if spec := claim.spec:
                allocate(spec.requests, published_devices([a_slice("n", _DEVICE)]), (), spec.constraints)
    return manifests


@parser("cdi.json", [json.dumps(_SPEC)], words=_CDI_WORDS)
def cdi_json(content, directory):
    return resolve_cdi(["example.com/ab=a", "example.com/ab=0"], written(directory / "a.json", content).parent)


@parser("cdi.yaml", [yaml.safe_dump(_SPEC)], words=_CDI_WORDS)
def cdi_yaml(content, directory):
    return resolve_cdi(["example.com/ab=a", "example.com/ab=0"], written(directory / "a.yaml", content).parent)


@parser("selectors.cel", _SELECTORS, refusal=())
def selector(content, _):
    selectors = [content.decode(errors="replace")]
    drivers_named(selectors), attributes_named(selectors)
    with suppress(cel.SelectorError):
        basic.check(selectors[0])
    with suppress(cel.SelectorError):
        basic.first_unmet(selectors, published_devices([a_slice("n", _DEVICE)])[0])
    verdict = selects(selectors, DeviceSummary.of(DRIVER, "pool", _DEVICE))
    assert verdict is None or isinstance(verdict, bool)
    return verdict is not None
