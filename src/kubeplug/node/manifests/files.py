"""Reads a file of manifests: Pods, and the objects that they need."""

from collections.abc import Sequence

from kubeplug.config.document import MAX_VALUES, YamlNode, parse_documents
from kubeplug.errors import ConfigError
from kubeplug.model.names import DNS_LABEL, DNS_SUBDOMAIN
from kubeplug.model.text import printable
from kubeplug.node.manifests.claims import read_claim, read_class
from kubeplug.node.manifests.pod import read_manifest
from kubeplug.node.manifests.sections import Section
from kubeplug.node.manifests.taint_rules import read_taint_rule
from kubeplug.node.manifests.workloads import MOST_PODS, WORKLOADS, read_pod_group, read_workload
from kubeplug.node.objects import CLAIM, TEMPLATE, Manifests, NamedClaim, NamedClass
from kubeplug.node.pods import DEFAULT_NAMESPACE, ClaimSpec, PodSpec

_MOST_DOCUMENTS = 64
_MOST_CLAIMS = 1024  # Each use of a template copies it.
_OF_THE_CLUSTER = ("Namespace", "DeviceClass", "DeviceTaintRule")
_OF_A_NAMESPACE = (CLAIM, TEMPLATE, "PodGroup")
_KINDS = ("Pod", *_OF_A_NAMESPACE, *_OF_THE_CLUSTER, *WORKLOADS)
_WITHOUT_BEARING = (
    *("ConfigMap", "Secret", "Service", "Ingress", "NetworkPolicy", "PersistentVolume", "PersistentVolumeClaim"),
    *("ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding", "PodDisruptionBudget"),
)
"""Passed over. Any other kind may make pods or change them, so it is refused."""

_Found = dict[str, dict[tuple[str, str], Section]]
"""By kind, and then by namespace and name. The namespace is empty where none is written."""


def parse_manifests(content: bytes, source: str) -> Manifests:
    """Reads a YAML or JSON file."""
    documents = _within_limits(content, source := printable(source))
    return read_manifests([each for each in documents if each.value is not None] or [YamlNode(None, source)])


def _within_limits(content: bytes, source: str) -> list[YamlNode]:
    documents: list[YamlNode] = []
    values = 0
    for document in parse_documents(content, source):
        if len(documents) == _MOST_DOCUMENTS:
            raise ConfigError(f"{source}: more than the limit of {_MOST_DOCUMENTS} documents; split the file")
        if (values := values + _size(document)) > MAX_VALUES:
            raise document.error("", f"the documents have more than the limit of {MAX_VALUES:,} values; use fewer")
        documents.append(document)
    return documents


def _size(node: YamlNode) -> int:
    return 1 + sum(map(_size, node.value if isinstance(node.value, list) else node.entries.values()))


def read_manifests(documents: Sequence[YamlNode]) -> Manifests:
    """Reads documents in any order. A List stands for its items."""
    found, with_pods = _sort([item for document in documents for item in _items(document)])
    claims = {
        (kind, *key): read_claim(_claim_section(kind, top))
        for kind in (CLAIM, TEMPLATE)
        for key, top in found[kind].items()
    }

    def find_claim(kind: str, namespace: str, name: str) -> ClaimSpec | None:
        """As under `kubectl --namespace`, an object without a namespace is in that of the others."""
        anywhere = (spec for key, spec in claims.items() if key[::2] == (kind, name) and not (namespace and key[1]))
        return claims.get((kind, namespace or DEFAULT_NAMESPACE, name)) or next(anywhere, None)

    pods: list[PodSpec] = []
    for kind, document in with_pods:
        pods += read_workload(document, find_claim) if kind in WORKLOADS else [read_manifest(document, find_claim)]
        _check_totals(pods, document)
    return Manifests(
        pods=tuple(pods),
        namespaces={name: _labels(top) for (_, name), top in found["Namespace"].items()},
        claims=tuple(
            NamedClaim(kind, namespace or DEFAULT_NAMESPACE, name, spec)
            for (kind, namespace, name), spec in claims.items()
        ),
        classes=tuple(
            NamedClass(name, *read_class(top.section("spec"))) for (_, name), top in found["DeviceClass"].items()
        ),
        groups=tuple(read_pod_group(top, *key) for key, top in found["PodGroup"].items()),
        taint_rules={name: read_taint_rule(top) for (_, name), top in found["DeviceTaintRule"].items()},
    )


def _items(document: YamlNode) -> list[YamlNode]:
    top = Section(document, "")
    return [item.node for item in top.items("items")] if top.text("kind") == "List" else [document]


def _sort(documents: Sequence[YamlNode]) -> tuple[_Found, list[tuple[str, YamlNode]]]:
    """Returns the named objects, and apart from them those that make pods, in order."""
    found: _Found = {kind: {} for kind in (*_OF_THE_CLUSTER, *_OF_A_NAMESPACE)}
    with_pods = []
    for document in documents:
        if (kind := Section(document, "").text("kind") or "Pod") in _WITHOUT_BEARING:
            continue
        if kind not in _KINDS:
            problem = f"expected Pod, found {kind[:80]!r}; this node also takes {', '.join(_KINDS[1:])}"
            raise Section(document, "").error("kind", problem)
        if kind not in found:
            with_pods.append((kind, document))
            continue
        top = Section(document, "", ("apiVersion", "kind", "metadata", "spec"))
        metadata = top.section("metadata", ("name", "namespace", "labels"))
        name = metadata.required("name", DNS_LABEL if kind == "Namespace" else DNS_SUBDOMAIN)
        namespace = metadata.name("namespace", DNS_LABEL) if kind in _OF_A_NAMESPACE else ""
        twins = {namespace or DEFAULT_NAMESPACE, "" if namespace == DEFAULT_NAMESPACE else namespace}
        if any((each, name) in found[kind] for each in twins):
            raise top.error("metadata", f"the {kind} {name} is there twice; rename one")
        found[kind][namespace, name] = top
    return found, with_pods


def _check_totals(pods: Sequence[PodSpec], last: YamlNode) -> None:
    top = Section(last, "")
    top.limit("spec", len(pods), MOST_PODS, "pods in a file")
    top.limit("spec", sum(len(pod.claims) for pod in pods), _MOST_CLAIMS, "claims in all of a file's pods")
    keys = [pod.key for pod in pods if pod.name]
    if len(set(keys)) < len(keys):
        twice = next(key for key in keys if keys.count(key) > 1)
        raise top.error("metadata", f"the Pod {twice} is there twice; rename one")


def _claim_section(kind: str, top: Section) -> Section:
    spec = top.section("spec")
    return spec if kind == CLAIM else spec.only(("metadata", "spec")).section("spec")


def _labels(top: Section) -> dict[str, str]:
    return {**top.section("metadata").read("labels", dict[str, str], {})}
