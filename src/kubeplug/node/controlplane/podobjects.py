"""Names a pod's claims, and keeps its Pod object on the API server, where drivers read it during a prepare."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from kubeplug.cluster.api import NAMESPACES, PODS, Cluster, Conflict, NotFound, Object
from kubeplug.model.dra_names import dns_label
from kubeplug.node.controlplane.extended import limit_requests
from kubeplug.node.pods import UNNAMED, ClaimSpec, ClaimUse, ContainerSpec, PodClaim, PodSpec, Role
from kubeplug.scheduling.claims import Request

_IMAGE = "registry.invalid/never-pulled"


def with_named_claims(pod: PodSpec, selector: Callable[[str], Request | None], *, reuse: bool) -> PodSpec:
    """Gives each claim its name, and turns limits into a claim where `selector` has a DRA request for them.

    With `reuse`, init containers get the devices of later containers.
    """
    own = dns_label(f"{pod.name}-devices")  # In the pod as on the API server, which health needs on 1.34.
    asked = dict.fromkeys(resource for each in pod.containers for resource, count in each.limits.items() if count)
    served = {resource: request for resource in asked if (request := selector(resource))}
    of_limits = (each for name in served for each in limit_requests(pod.containers, name, reuse=reuse))
    by_name = {f"request-{number}": limit for number, limit in enumerate(of_limits)}
    requests = [replace(served[limit.resource], name=name, count=limit.count) for name, limit in by_name.items()]
    containers = []
    for container in pod.containers:
        moved = {name: limit.resource for name, limit in by_name.items() if container.name in limit.containers}
        uses = [replace(use, name=use.name or own) for use in container.claims]
        has_all = len(pod.containers) == 1 and moved and not uses
        uses += [ClaimUse(own)] if has_all else [ClaimUse(own, name) for name in moved]
        limits = {resource: count for resource, count in container.limits.items() if resource not in moved.values()}
        dra_limits = tuple(dict.fromkeys(moved.values()))
        containers.append(
            replace(container, limits=limits, claims=tuple(uses), dra_limits=dra_limits, dra_requests=moved)
        )
    claims = [*pod.claims, *([PodClaim(UNNAMED, spec=ClaimSpec(tuple(requests)))] if requests else [])]

    def named(claim: PodClaim) -> PodClaim:
        if claim.name == UNNAMED:
            return replace(claim, name=own, claim_name=own)
        return replace(claim, claim_name=claim.claim_name or dns_label(f"{pod.name}-{claim.name}-{pod.uid[:5]}"))

    return replace(pod, containers=tuple(containers), claims=tuple(map(named, claims)))


def pod_object(submitted: PodSpec, named: PodSpec, node_name: str) -> Object:
    """The Pod as Kubernetes has it once it is bound. `named` is `submitted` after `with_named_claims`."""
    spec: Object = {"nodeName": node_name, "terminationGracePeriodSeconds": 0}  # Or it would wait for a real kubelet.
    status: Object = {}
    for before, claim in zip(submitted.claims, named.claims, strict=False):
        entry = {"name": claim.name, "resourceClaimName": claim.claim_name}
        if not before.claim_name:
            status.setdefault("resourceClaimStatuses", []).append(entry)
            entry = {"name": claim.name, "resourceClaimTemplateName": claim.template or claim.name}
        spec.setdefault("resourceClaims", []).append(entry)
    for asked, container in zip(submitted.containers, named.containers, strict=True):
        key = "containers" if container.role == Role.APP else "initContainers"
        spec.setdefault(key, []).append(_container(asked, container))
    if mappings := [
        {"containerName": container.name, "resourceName": resource, "requestName": request}
        for container in named.containers
        for request, resource in container.dra_requests.items()
    ]:
        name = named.claims[-1].claim_name
        status["extendedResourceClaimStatus"] = {"resourceClaimName": name, "requestMappings": mappings}
    metadata = {"name": named.name, "namespace": named.namespace, "uid": named.uid}
    return {"metadata": metadata, "spec": spec, "status": status}


def _container(submitted: ContainerSpec, named: ContainerSpec) -> Object:
    resources: Object = {}
    if limits := {resource: str(count) for resource, count in submitted.limits.items()}:
        resources |= {"limits": limits, "requests": limits}
    if uses := named.claims[: len(submitted.claims)]:
        resources["claims"] = [{"name": use.name} | ({"request": use.request} if use.request else {}) for use in uses]
    sidecar = {"restartPolicy": "Always"} if named.role == Role.SIDECAR else {}
    return {"name": named.name, "image": _IMAGE, "resources": resources, **sidecar}


def generated_claim_metadata(pod: Object, claim_name: str) -> Object:
    """The owner and annotation of a claim that was made for this Pod alone. Empty for any other claim."""
    annotations = {}
    for entry in pod["status"].get("resourceClaimStatuses", ()):
        if entry["resourceClaimName"] == claim_name:
            annotations["resource.kubernetes.io/pod-claim-name"] = entry["name"]
    if pod["status"].get("extendedResourceClaimStatus", {}).get("resourceClaimName") == claim_name:
        annotations["resource.kubernetes.io/extended-resource-claim"] = "true"
    owner = {"apiVersion": "v1", "kind": "Pod", "controller": True, "blockOwnerDeletion": True}
    owner |= {"name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}
    return {"annotations": annotations, "ownerReferences": [owner]} if annotations else {}


async def create_namespace(cluster: Cluster, name: str, labels: Mapping[str, str]) -> None:
    """Adds the labels if it exists. It is never deleted, since that would take a controller manager to finish."""
    try:
        await cluster.create(NAMESPACES, {"metadata": {"name": name, "labels": dict(labels)}})
    except Conflict:
        if labels:
            await cluster.patch(NAMESPACES, name, {"metadata": {"labels": dict(labels)}})


async def create_pod(cluster: Cluster, pod: Object) -> Object:
    """Returns `pod` with the UID that the server gave it. Replaces one that an earlier run of this node left."""
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    with suppress(NotFound):
        earlier = await cluster.get(PODS, name, namespace=namespace)
        if earlier["spec"].get("nodeName") == pod["spec"]["nodeName"]:
            await delete_pod(cluster, earlier)
    stored = await cluster.create(PODS, pod)
    while pod["status"]:  # A create drops the status.
        with suppress(Conflict):
            await cluster.update_status(PODS, stored | {"status": stored.get("status", {}) | pod["status"]})
            break
        stored = await cluster.get(PODS, name, namespace=namespace)
    return pod | {"metadata": stored["metadata"]}


async def delete_pod(cluster: Cluster, pod: Object) -> None:
    """Deletes the Pod, unless it is gone or another has taken its name."""
    metadata = pod["metadata"]
    with suppress(NotFound, Conflict):
        preconditions = {"uid": metadata["uid"]}
        await cluster.delete(PODS, metadata["name"], namespace=metadata["namespace"], preconditions=preconditions)
