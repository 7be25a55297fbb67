"""What a file of manifests holds. Plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kubeplug.cluster.api import Object
from kubeplug.model.frozen import EMPTY
from kubeplug.node.pods import ClaimSpec, PodClaim, PodSpec
from kubeplug.scheduling.claims import Request

CLAIM, TEMPLATE = "ResourceClaim", "ResourceClaimTemplate"


@dataclass(frozen=True)
class NamedClaim:
    """A ResourceClaim or a ResourceClaimTemplate."""

    kind: str
    namespace: str
    name: str
    spec: ClaimSpec


@dataclass(frozen=True)
class NamedClass:
    name: str
    selector: Request
    extended_resource: str | None = None


@dataclass(frozen=True)
class PodGroup:
    namespace: str
    name: str
    min_count: int = 0
    """How many of its pods must fit before any is scheduled."""
    claims: Sequence[PodClaim] = ()


@dataclass(frozen=True, kw_only=True)
class Manifests:
    pods: Sequence[PodSpec] = ()
    """With those of Deployments and their like."""
    namespaces: Mapping[str, Mapping[str, str]] = EMPTY
    """Each one's labels."""
    claims: Sequence[NamedClaim] = ()
    classes: Sequence[NamedClass] = ()
    groups: Sequence[PodGroup] = ()
    taint_rules: Mapping[str, Object] = EMPTY
    """Each DeviceTaintRule's `spec`."""
