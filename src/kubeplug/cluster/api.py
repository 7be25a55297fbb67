"""What we ask of an API server, for any kind of object.

Objects are plain JSON, in the shape of their kind's newest version, whichever version the server speaks.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from kubeplug.errors import KubeplugError

Object = dict[str, Any]
Fields = Mapping[str, str]
"""A field selector, such as `{"spec.nodeName": "worker-1"}`."""


@dataclass(frozen=True)
class Kind:
    name: str
    plural: str
    group: str = ""
    versions: tuple[str, ...] = ("v1",)
    """Newest first."""
    namespaced: bool = False

    def api_version(self, version: str | None = None) -> str:
        return f"{self.group}/{version or self.versions[0]}".lstrip("/")

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}".rstrip(".")


_DRA = "resource.k8s.io", ("v1", "v1beta2", "v1beta1")

NODES = Kind("Node", "nodes")
NAMESPACES = Kind("Namespace", "namespaces")
PODS = Kind("Pod", "pods", namespaced=True)
EVENTS = Kind("Event", "events", namespaced=True)
DEVICE_CLASSES = Kind("DeviceClass", "deviceclasses", *_DRA)
RESOURCE_SLICES = Kind("ResourceSlice", "resourceslices", *_DRA)
RESOURCE_CLAIMS = Kind("ResourceClaim", "resourceclaims", *_DRA, namespaced=True)
RESOURCE_CLAIM_TEMPLATES = Kind("ResourceClaimTemplate", "resourceclaimtemplates", *_DRA, namespaced=True)
DEVICE_TAINT_RULES = Kind("DeviceTaintRule", "devicetaintrules", _DRA[0], ("v1", "v1beta2", "v1alpha3"))
DAEMON_SETS = Kind("DaemonSet", "daemonsets", "apps", namespaced=True)
PRIORITY_CLASSES = Kind("PriorityClass", "priorityclasses", "scheduling.k8s.io")
ACCESS_REVIEWS = Kind("SelfSubjectAccessReview", "selfsubjectaccessreviews", "authorization.k8s.io")


class ApiError(KubeplugError):
    """A request failed. The text names the verb and the resource."""


class Unavailable(ApiError):
    """No answer, or one that says to come back later. A write may or may not have happened."""

    retry_after: int | None = None
    """The seconds that a busy server has asked us to wait."""


class Forbidden(ApiError):
    """The credentials are not accepted, or the server does not permit the request."""

    def __init__(self, message: str, rule: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.rule = rule
        """The permission that is missing. Empty if something else refuses, such as an admission policy."""
        self.reason = reason
        """The server's own words. Empty if the credentials are at fault."""


class NotServed(ApiError):
    """The server has no version of the kind that we speak, or not in the encoding that we ask for."""


class NotFound(ApiError):
    pass


class Conflict(ApiError):
    """The name is taken, or the object is no longer the one that was read."""


class Expired(ApiError):
    """The server has forgotten the version that a watch starts from. List again."""

    continuation: str = ""
    """For a list in pages, a token for the rest of it as it is now."""


class Invalid(ApiError):
    def __init__(self, message: str, causes: Sequence[tuple[str, str]] = ()) -> None:
        super().__init__(message)
        self.causes = causes
        """Each bad field's path, such as `spec.devices[3].name`, with what is wrong."""


@dataclass(frozen=True)
class Listing:
    items: Sequence[Object]
    version: str


@dataclass(frozen=True)
class Change:
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK"]
    object: Object
    """A bookmark's has only `metadata.resourceVersion`."""


class Cluster(Protocol):
    """Every failure is an `ApiError`. A short Retry-After is waited out. The caller owns the objects it gets."""

    async def get(self, kind: Kind, name: str, *, namespace: str | None = None) -> Object: ...

    async def list(self, kind: Kind, *, namespace: str | None = None, fields: Fields | None = None) -> Listing:
        """Without a namespace, from all of them."""

    def watch(
        self, kind: Kind, version: str, *, namespace: str | None = None, fields: Fields | None = None
    ) -> AsyncGenerator[Change, None]:
        """The changes after `version`. It may end at any time; start another from the last version seen."""

    async def create(self, kind: Kind, body: Object, *, dry_run: bool = False) -> Object:
        """Returns what was stored, which lacks the fields of features that are off."""

    async def update(self, kind: Kind, body: Object) -> Object:
        """Replaces all but the status, provided that `metadata.resourceVersion` is still current."""

    async def update_status(self, kind: Kind, body: Object) -> Object: ...

    async def patch(
        self,
        kind: Kind,
        name: str,
        change: Object | Sequence[Object],
        *,
        namespace: str | None = None,
        subresource: str = "",
    ) -> Object:
        """Applies a merge patch, or a list as a JSON patch. It conflicts if it sets a stale `resourceVersion`.

        A patch is not converted, so it may name only fields that all versions of the kind have alike.
        """

    async def get_protobuf(self, kind: Kind, name: str, *, namespace: str | None = None) -> bytes:
        """The object in the server's own version, not converted. Raises `NotServed` if it cannot be had so."""

    async def update_status_protobuf(
        self, kind: Kind, name: str, content: bytes, *, namespace: str | None = None
    ) -> Object:
        """As `update_status`, for what `get_protobuf` gave. Unlike JSON, it keeps the bytes of embedded JSON."""

    async def delete(
        self, kind: Kind, name: str, *, namespace: str | None = None, preconditions: Mapping[str, str] | None = None
    ) -> None:
        """`preconditions` may give the `uid` and the `resourceVersion` that the object must have."""

    async def delete_all(self, kind: Kind, *, namespace: str | None = None, fields: Fields | None = None) -> None: ...


class Browser(Protocol):
    """Reads a cluster of any size, with a person's credentials. Every failure is an `ApiError`."""

    async def get(self, kind: Kind, name: str, *, namespace: str | None = None) -> Object: ...

    def each(self, kind: Kind, *, namespace: str | None = None, fields: Fields | None = None) -> AsyncIterator[Object]:
        """Lists in pages, so that only one page is in memory. It outlasts a busy server and an expired token."""


class Operator(Browser, Protocol):
    """What a person may also do, to try something out. `create` and `delete` are as for `Cluster`."""

    async def create(self, kind: Kind, body: Object) -> Object: ...

    async def delete(
        self, kind: Kind, name: str, *, namespace: str | None = None, preconditions: Mapping[str, str] | None = None
    ) -> None: ...

    async def log(self, pod: str, *, namespace: str, container: str, last_lines: int | None = None) -> str:
        """At most 1 MiB of what a container has printed."""


def slices_of(node: str, driver: str | None = None) -> Fields:
    """Selects a node's ResourceSlices, or one driver's among them."""
    return {"spec.nodeName": node} | ({"spec.driver": driver} if driver else {})


async def get_node(cluster: Cluster, name: str) -> Object:
    """Returns the Node that we run on. Raises `KubeplugError`."""
    try:
        return await cluster.get(NODES, name)
    except NotFound:
        raise KubeplugError(
            f"there is no Node {name!r}; if the kubelet has joined the cluster, set --node-name to its name"
        ) from None
