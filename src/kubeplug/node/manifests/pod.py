"""Reads a Pod from its manifest."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from kubeplug.config.convert import Unread
from kubeplug.config.document import YamlNode, join
from kubeplug.model.names import DNS_LABEL, DNS_SUBDOMAIN
from kubeplug.model.text import name_some
from kubeplug.node.manifests.sections import Section
from kubeplug.node.objects import CLAIM, TEMPLATE
from kubeplug.node.pods import (
    DEFAULT_NAMESPACE,
    ClaimSpec,
    ClaimUse,
    ContainerSpec,
    PodClaim,
    PodSpec,
    Role,
    request_problem,
)

_UID = re.compile(r"[-A-Za-z0-9]{1,64}")
_MOST_CONTAINERS = 1000
# Since each use of a template copies it.
_MOST_CLAIMS = 256
_MOST_REQUESTS = 1024

FindClaim = Callable[[str, str, str], ClaimSpec | None]
"""From a kind, a pod's namespace as written, and a name, the claim or template in the same file."""


def read_manifest(document: YamlNode, find_claim: FindClaim = lambda *_: None) -> PodSpec:
    top = Section(document, "", ("apiVersion", "kind", "metadata", "spec"), misplaced=("containers",))
    if not top.text("kind") and top.text("apiVersion").startswith("resource.k8s.io/"):
        raise top.error("kind", "missing; add it, as in 'kind: ResourceClaim'")
    for key, expected in ("kind", "Pod"), ("apiVersion", "v1"):
        if (found := top.text(key) or expected) != expected:
            raise top.error(key, f"expected {expected}, found {found[:80]!r}; if it is no Pod, give its kind")
    metadata = top.section("metadata", ("name", "namespace", "uid"))
    pod = read_pod_spec(top, metadata.name("namespace", DNS_LABEL), find_claim)
    return replace(pod, name=metadata.name("name", DNS_SUBDOMAIN), uid=metadata.name("uid", _UID))


def read_pod_spec(holder: Section, namespace: str, find_claim: FindClaim) -> PodSpec:
    """Reads the `spec` of a Pod, or of a template for pods."""
    keys = "containers", "initContainers", "nodeName", "resourceClaims", "resources", "schedulingGroup"
    spec = holder.section("spec", keys)
    claims = tuple(
        replace(
            each, spec=find_claim(TEMPLATE if each.template else CLAIM, namespace, each.template or each.claim_name)
        )
        for each in read_claim_entries(spec)
    )
    requests = sum(len(claim.spec.requests) for claim in claims if claim.spec)
    spec.limit("resourceClaims", requests, _MOST_REQUESTS, "requests in all claims")
    if spec.section("resources").section("limits").counts():
        raise spec.error("resources", "devices belong to a container; indent this under one")
    if not spec.items("containers", _MOST_CONTAINERS):
        raise spec.error("containers", "missing or empty; a pod needs at least one container")
    containers: dict[str, ContainerSpec] = {}
    for key in "initContainers", "containers":
        for item in spec.items(key, _MOST_CONTAINERS):
            container = _container(item, claims, init=key == "initContainers")
            if containers.setdefault(container.name, container) is not container:
                raise item.node.error(join(item.path, "name"), f"{container.name!r} is used twice; rename one")
    return PodSpec(
        tuple(containers.values()),
        namespace=namespace or DEFAULT_NAMESPACE,
        claims=claims,
        bound=bool(spec.text("nodeName")),
        group=spec.section("schedulingGroup", ("podGroupName",), only=True).name("podGroupName", DNS_SUBDOMAIN),
    )


def read_claim_entries(spec: Section) -> tuple[PodClaim, ...]:
    """Reads the `resourceClaims` of a Pod or of a PodGroup."""
    claims: dict[str, PodClaim] = {}
    keys = "name", "resourceClaimName", "resourceClaimTemplateName"
    for entry in spec.sections("resourceClaims", keys, only=True, most=_MOST_CLAIMS):
        name = entry.required("name", DNS_LABEL)
        claim_name, template = (entry.name(key, DNS_SUBDOMAIN) for key in keys[1:])
        if name in claims:
            raise entry.error("name", f"{name!r} is used twice; rename one")
        if bool(claim_name) == bool(template):
            raise entry.error(keys[1], f"give either this or {keys[2]}")
        claims[name] = PodClaim(name, claim_name, template=template, place=entry.place(keys[2]))
    return tuple(claims.values())


def _container(item: Unread, claims: Sequence[PodClaim], *, init: bool) -> ContainerSpec:
    keys = ("name", "resources", "restartPolicy", "restartPolicyRules")
    container = Section(item.node, item.path, keys, misplaced=("limits", "requests"))
    if not (name := container.name("name", DNS_LABEL)):
        raise container.error("name", "missing; give the container a name")
    resources = container.section("resources")
    for key in sorted(resources.entries.keys() - {"limits", "requests", "claims"}):
        raise resources.error(key, "unknown key; the keys here are limits, requests and claims. Check its indentation")
    uses = tuple(_use(entry, claims) for entry in resources.sections("claims", ("name", "request"), only=True))
    limits, requests = resources.section("limits").counts(), resources.section("requests")
    for resource, count in requests.counts().items():
        if limits.get(resource) != count:
            raise requests.error(resource, f"a device's request must equal its limit; set limits to {count} as well")
    if (policy := container.text("restartPolicy")) not in ("", "Always", "OnFailure", "Never"):
        raise container.error("restartPolicy", f"expected Always, OnFailure or Never, found {policy[:80]!r}")
    role = Role.APP if not init else Role.SIDECAR if policy == "Always" else Role.INIT
    return ContainerSpec(name, limits, role, uses)


def _use(entry: Section, claims: Sequence[PodClaim]) -> ClaimUse:
    use = ClaimUse(entry.text("name"), entry.name("request", DNS_LABEL))
    if (claim := next((claim for claim in claims if claim.name == use.name), None)) is None:
        known = name_some([claim.name for claim in claims]) or "none"
        raise entry.error("name", f"{use.name[:80]!r} is not in spec.resourceClaims, which has {known}")
    if problem := request_problem(claim, use):
        raise entry.error("request", problem)
    return use
