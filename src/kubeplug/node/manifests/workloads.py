"""Reads Deployments and their like as the pods that they would first make, and reads PodGroups."""

from dataclasses import replace

from kubeplug.config.document import YamlNode
from kubeplug.model.dra_names import dns_label
from kubeplug.model.names import DNS_LABEL, DNS_SUBDOMAIN
from kubeplug.node.manifests.pod import FindClaim, read_claim_entries, read_pod_spec
from kubeplug.node.manifests.sections import Section
from kubeplug.node.objects import PodGroup
from kubeplug.node.pods import DEFAULT_NAMESPACE, PodSpec

MOST_PODS = 256
WORKLOADS = {
    "Deployment": ("replicas",),
    "ReplicaSet": ("replicas",),
    "StatefulSet": ("replicas",),
    "DaemonSet": (),
    "Job": ("parallelism", "completions"),
}
"""By kind, the key for its number of pods, and then any that may lower it."""


def read_workload(document: YamlNode, find_claim: FindClaim) -> list[PodSpec]:
    """The pods are named NAME-0, NAME-1 and so on."""
    top = Section(document, "", ("apiVersion", "kind", "metadata", "spec"))
    metadata, keys = top.section("metadata", ("name", "namespace")), WORKLOADS[top.text("kind")]
    name, spec = metadata.required("name", DNS_SUBDOMAIN), top.section("spec", ("template", *keys))
    count = 1
    for key in keys:
        is_first = key == keys[0]
        if (number := spec.read(key, int, count)) < 0:
            raise spec.error(key, f"expected 0 or more, found {number}")
        count = number if is_first else min(count, number)
        spec.limit(key, count, MOST_PODS, "pods in a file")
    pod = read_pod_spec(
        spec.section("template", ("metadata", "spec")), metadata.name("namespace", DNS_LABEL), find_claim
    )
    return [replace(pod, name=dns_label(f"{name}-{number}")) for number in range(count)]


def read_pod_group(top: Section, namespace: str, name: str) -> PodGroup:
    spec = top.section("spec", ("schedulingPolicy", "resourceClaims"))
    policy = spec.section("schedulingPolicy", ("basic", "gang"), only=True)
    gang = policy.section("gang", ("minCount",), only=True)
    if (min_count := gang.read("minCount", int, 0)) < 1 and "gang" in policy.entries:
        raise gang.error("minCount", "expected 1 or more; say how many pods must start together")
    return PodGroup(namespace or DEFAULT_NAMESPACE, name, min_count, read_claim_entries(spec))
