"""Small manifests that both the embedded node and Kubernetes from 1.34 take."""

from kubeplug.node import Role
from tests.support import sides

TAINT = "parity.test/repair"


def document(kind, name, spec, api="resource.k8s.io/v1"):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec}


def claim(name, class_name, **request):
    requests = [{"name": "one", "exactly": {"deviceClassName": class_name, **request}}]
    return document("ResourceClaim", name, {"devices": {"requests": requests}})


def template(name, class_name, **request):
    return document("ResourceClaimTemplate", name, {"spec": claim(name, class_name, **request)["spec"]})


def device_class(name, driver, **spec):
    selectors = [{"cel": {"expression": f'device.driver == "{driver}"'}}]
    return document("DeviceClass", name, {"selectors": selectors} | spec)


def rule(name, effect="NoExecute", **selector):
    spec = {"deviceSelector": selector, "taint": {"key": TAINT, "effect": effect}}
    return document("DeviceTaintRule", name, spec, "resource.k8s.io/v1alpha3")


def pod(name, *, claim=None, template=None, limits=None, roles=None):
    """Each container uses the claim, the template or the limits."""
    containers = [(each, limits or {}, role) for each, role in (roles or {"app": Role.APP}).items()]
    spec = sides.manifest(name, containers)["spec"] | {"terminationGracePeriodSeconds": 1}
    del spec["nodeName"]
    if claim or template:
        source = {"resourceClaimName": claim} if claim else {"resourceClaimTemplateName": template}
        spec["resourceClaims"] = [{"name": "mine"} | source]
        for container in *spec["initContainers"], *spec["containers"]:
            container["resources"]["claims"] = [{"name": "mine"}]
    return document("Pod", name, spec, "v1")


def in_namespace(name, *documents, labels=None):
    """The Namespace, and copies of the documents in it."""
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels or {}}}
    return [namespace, *(each | {"metadata": each["metadata"] | {"namespace": name}} for each in documents)]
