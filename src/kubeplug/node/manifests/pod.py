"""Reads a Pod."""

import re
from collections.abc import Sequence
from itertools import pairwise

from kubeplug.config.convert import Unread, error_at
from kubeplug.config.document import MAX_BYTES, YamlNode, parse_document
from kubeplug.config.keys import join
from kubeplug.errors import ConfigError
from kubeplug.node.manifests.claims import Companions
from kubeplug.node.manifests.sections import LABEL, SUBDOMAIN, Section
from kubeplug.node.pods import DEFAULT_NAMESPACE, ClaimUse, ContainerSpec, PodClaim, PodSpec, Role

_UID = re.compile(r"[-A-Za-z0-9]{1,64}")
_MOST_DOCUMENTS = 64
_SEPARATOR = re.compile(rb"^---(?=\s|\Z)", re.MULTILINE)


def parse_documents(content: bytes, source: str) -> list[YamlNode]:
    """The documents of a YAML file, or the items of a List, with their lines in the whole file."""
    starts = [found.start() for found in _SEPARATOR.finditer(content)] if len(content) <= MAX_BYTES else []
    if len(starts) > _MOST_DOCUMENTS:
        raise ConfigError(f"{source}: more than the limit of {_MOST_DOCUMENTS} documents; give one Pod and its claims")
    documents = [
        parse_document(b"\n" * content.count(b"\n", 0, start) + content[start:end], source)
        for start, end in pairwise([0, *starts, len(content)])
    ]
    found = [document for document in documents if document.value is not None] or documents[:1]
    if len(found) == 1 and (top := Section(found[0], "")).text("kind") == "List":
        return [item.node for item in top.items("items")] or found
    return found


def read_manifests(documents: Sequence[YamlNode]) -> PodSpec:
    """One Pod, with the ResourceClaims, templates and DeviceClasses that it needs."""
    companions = Companions()
    pods = [document for document in documents if not companions.add(document)]
    specs = [read_manifest(pod, companions) for pod in pods]
    if len(specs) != 1:
        place = pods[1].place if pods else documents[0].source
        raise ConfigError(f"{place}: there are {len(specs)} Pods; give the manifest of one")
    return specs[0]


def read_manifest(document: YamlNode, companions: Companions | None = None) -> PodSpec:
    top = Section(document, "", ("apiVersion", "kind", "metadata", "spec"), misplaced=("containers",))
    for key, expected in ("kind", "Pod"), ("apiVersion", "v1"):
        if (found := top.text(key) or expected) != expected:
            raise top.error(key, f"expected {expected}, found {found!r}; give the manifest of one Pod")
    metadata = top.section("metadata", ("name", "namespace", "uid"))
    spec = top.section("spec", ("containers", "initContainers", "nodeName", "resourceClaims", "resources"))
    claims = (companions or Companions()).pod_claims(spec)
    if spec.section("resources").section("limits").counts():
        raise spec.error("resources", "devices belong to a container; indent this under one")
    if not spec.items("containers"):
        raise spec.error("containers", "missing or empty; a pod needs at least one container")
    containers: dict[str, ContainerSpec] = {}
    for key in "initContainers", "containers":
        for item in spec.items(key):
            container = _container(item, claims, init=key == "initContainers")
            if containers.setdefault(container.name, container) is not container:
                raise error_at(item.node, join(item.path, "name"), f"{container.name!r} is used twice; rename one")
    return PodSpec(
        tuple(containers.values()),
        name=metadata.name("name", SUBDOMAIN),
        namespace=metadata.name("namespace", LABEL) or DEFAULT_NAMESPACE,
        uid=metadata.name("uid", _UID),
        claims=claims,
        bound=bool(spec.text("nodeName")),
    )


def _container(item: Unread, claims: Sequence[PodClaim], *, init: bool) -> ContainerSpec:
    keys = ("name", "resources", "restartPolicy", "restartPolicyRules")
    container = Section(item.node, item.path, keys, misplaced=("limits", "requests"))
    if not (name := container.name("name", LABEL)):
        raise container.error("name", "missing; give the container a name")
    resources = container.section("resources")
    for key in resources.entries.keys() - {"limits", "requests", "claims"}:
        raise resources.error(key, "unknown key; the keys here are limits, requests and claims. Check its indentation")
    uses = tuple(_use(entry, claims) for entry in resources.sections("claims", ("name", "request"), only=True))
    limits, requests = resources.section("limits").counts(), resources.section("requests")
    for resource, count in requests.counts().items():
        if limits.get(resource) != count:
            raise requests.error(resource, f"a device's request must equal its limit; set limits to {count} as well")
    if (policy := container.text("restartPolicy")) not in ("", "Always", "OnFailure", "Never"):
        raise container.error("restartPolicy", f"expected Always, OnFailure or Never, found {policy!r}")
    role = Role.APP if not init else Role.SIDECAR if policy == "Always" else Role.INIT
    return ContainerSpec(name, limits, role, uses)


def _use(entry: Section, claims: Sequence[PodClaim]) -> ClaimUse:
    use = ClaimUse(entry.text("name"), entry.name("request", LABEL))
    if (claim := next((claim for claim in claims if claim.name == use.name), None)) is None:
        known = ", ".join(claim.name for claim in claims) or "none"
        raise entry.error("name", f"{use.name!r} is not in spec.resourceClaims, which has {known}")
    requests = dict.fromkeys(each.name.partition("/")[0] for each in claim.spec.requests) if claim.spec else None
    if use.request and requests and use.request not in requests:
        raise entry.error("request", f"the claim has no request {use.request!r}; it has {', '.join(requests)}")
    return use
