"""Objects as an API server would show them."""

import itertools

GPU, DRIVER = "example.com/gpu", "gpu.example.com"
_versions = itertools.count(1)


def made(kind, name, namespace=None, metadata=None, **rest):
    own = {"name": name, "uid": f"uid-{name}", "creationTimestamp": "2030-01-01T00:00:00Z"}
    own |= {"resourceVersion": str(next(_versions))} | ({"namespace": namespace} if namespace else {})
    return {"kind": kind, "metadata": own | (metadata or {}), **rest}


def node(name="a", total=2, usable=None, *, resource=GPU, labels=None, **spec):
    counts = {"capacity": total, "allocatable": total if usable is None else usable}
    status = {key: {"cpu": "4"} | ({} if total is None else {resource: str(n)}) for key, n in counts.items()}
    return made("Node", name, metadata={"labels": labels or {}}, spec=spec, status=status)


def container(limits=None, name="app", **more):
    return {"name": name, "resources": {"limits": {key: str(n) for key, n in (limits or {}).items()}}, **more}


def pod(name="app", limits=None, *, on=None, namespace="default", status=None, said=None, claim=None, **spec):
    spec = {"containers": [container(limits)]} | ({"nodeName": on} if on else {}) | spec
    if claim:
        spec["resourceClaims"] = [{"name": "own"} | ({"resourceClaimName": claim} if isinstance(claim, str) else claim)]
        spec["containers"][0]["resources"]["claims"] = [{"name": "own"}]
    conditions = [{"type": "PodScheduled", "status": "False", "message": said}] if said else []
    status = {"phase": "Running" if on else "Pending", "conditions": conditions} | (status or {})
    return made("Pod", name, namespace, spec=spec, status=status)


def waiting(reason, message=""):
    state = {"waiting": {"reason": reason, "message": message}}
    return {"phase": "Pending", "containerStatuses": [{"name": "app", "state": state}]}


def through_dra(resource):
    return {"extendedResourceClaimStatus": {"requestMappings": [{"resourceName": resource}]}}


def plugin(on, trouble=None, owner="vendor-plugin"):
    volumes = [{"name": "sockets", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}]
    body = pod(f"{owner}-{on}", on=on, namespace="system", status=trouble and waiting(trouble), volumes=volumes)
    body["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": owner}]
    return body


def event(reason, message, *, about="a", kind="Node", source=DRIVER):
    subject = {"kind": kind, "name": about, "uid": f"uid-{about}"}
    fields = {"reason": reason, "message": message, "source": {"component": source}, "involvedObject": subject}
    return made("Event", f"event-{-next(_versions)}", "default", lastTimestamp="2030-01-01T01:00:00Z", **fields)


def with_more(body, resource, total, usable):
    body["status"]["capacity"][resource], body["status"]["allocatable"][resource] = str(total), str(usable)
    return body


def told(reason, devices, of=GPU, **more):
    body = event(reason, f"{DRIVER}: now so: {devices}", **more)
    body["metadata"]["annotations"] = {"kubeplug/resources": of}
    return body


def cel(*expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def device_class(name=DRIVER, **spec):
    return made("DeviceClass", name, spec={"selectors": cel(f'device.driver == "{DRIVER}"')} | spec)


def device(name="gpu-0", taint=None, **more):
    taints = [{"key": taint, "effect": "NoSchedule"}] if taint else []
    facts = {"attributes": {"model": {"string": "A100"}}, "capacity": {"memory": {"value": "40Gi"}}}
    return {"name": name, "taints": taints} | facts | more


def devices(*bodies, on="a", generation=1, of=1, **spec):
    pool = {"name": on or "shared", "generation": generation, "resourceSliceCount": of}
    spec |= {"driver": DRIVER, "pool": pool, "devices": list(bodies)} | ({"nodeName": on} if on else {})
    return made("ResourceSlice", f"slice-{next(_versions)}", spec=spec)


def exactly(class_name=DRIVER, **fields):
    return {"name": "one", "exactly": {"deviceClassName": class_name, **fields}}


def claim(*requests, name="mine"):
    return made("ResourceClaim", name, "default", spec={"devices": {"requests": list(requests or [exactly()])}})


def held(name="gpu-0", by="other", claim_name=None, **result):
    results = [{"request": "one", "driver": DRIVER, "pool": "a", "device": name, **result}]
    pinned = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}]}
    status = {"allocation": {"devices": {"results": results}, "nodeSelector": pinned}, "reservedFor": [{"name": by}]}
    return claim(name=claim_name or f"of-{by}") | {"status": status}
