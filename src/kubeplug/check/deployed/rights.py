"""Asks the API server, before anything is changed, whether all that is planned is allowed."""

from collections.abc import Iterable
from dataclasses import dataclass

from kubeplug.cluster import api
from kubeplug.cluster.api import Kind, Operator
from kubeplug.errors import ConfigError


@dataclass(frozen=True)
class Right:
    verb: str
    kind: Kind
    namespace: str = ""
    subresource: str = ""
    name: str = ""

    def __str__(self) -> str:
        resource = "/".join(filter(None, [str(self.kind), self.subresource]))
        if self.kind.namespaced:
            resource += f" in the namespace {self.namespace}" if self.namespace else " in all namespaces"
        return f"{self.verb} {resource}"


def to_clean_up(namespace: str) -> list[Right]:
    return [
        Right("get", api.NAMESPACES, namespace, name=namespace),
        Right("delete", api.NAMESPACES, namespace, name=namespace),
        Right("get", api.PRIORITY_CLASSES, name=namespace),
        Right("delete", api.PRIORITY_CLASSES, name=namespace),
        Right("list", api.PODS, namespace),
        Right("delete", api.PODS, namespace),
    ]


def to_probe(namespace: str, *, dra: bool) -> list[Right]:
    rights = [
        Right("list", api.PODS),
        Right("create", api.NAMESPACES),
        Right("create", api.PRIORITY_CLASSES),
        Right("create", api.PODS, namespace),
        Right("get", api.PODS, namespace),
        Right("get", api.PODS, namespace, "log"),
        Right("list", api.EVENTS, namespace),
        *to_clean_up(namespace),
    ]
    if dra:
        rights += [Right("list", kind) for kind in (api.RESOURCE_SLICES, api.DEVICE_CLASSES, api.RESOURCE_CLAIMS)]
        rights += [Right(verb, api.RESOURCE_CLAIMS, namespace) for verb in ("create", "get", "delete")]
    return rights


def to_restart(namespace: str) -> list[Right]:
    return [Right("get", api.DAEMON_SETS, namespace), Right("delete", api.PODS, namespace)]


async def require(cluster: Operator, rights: Iterable[Right]) -> None:
    """Raises `ConfigError`, which names all that are missing."""
    if missing := [right for right in rights if not await _is_allowed(cluster, right)]:
        lines = "".join(f"\n  {right}" for right in missing)
        raise ConfigError(
            f"nothing was changed, since you lack these rights; ask for them, or use another --context:{lines}"
        )


async def _is_allowed(cluster: Operator, right: Right) -> bool:
    attributes = {
        "verb": right.verb,
        "group": right.kind.group,
        "resource": right.kind.plural,
        "subresource": right.subresource,
        "namespace": right.namespace,
        "name": right.name,
    }
    review = await cluster.create(api.ACCESS_REVIEWS, {"metadata": {}, "spec": {"resourceAttributes": attributes}})
    return bool(review["status"]["allowed"])
