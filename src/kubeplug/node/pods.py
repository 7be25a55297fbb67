"""What a pod asks for, what it has got, and why it cannot run. Plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Any

from kubeplug.errors import KubeplugError
from kubeplug.model.device import Health
from kubeplug.model.edits import Edits
from kubeplug.model.frozen import EMPTY
from kubeplug.model.text import name_some
from kubeplug.scheduling.claims import Constraint, Request
from kubeplug.scheduling.claims import OpaqueConfig as OpaqueConfig
from kubeplug.scheduling.taints import EVICTED

DEFAULT_NAMESPACE = "default"
UNNAMED = ""
"""A pod's name for the claim that the node is to name."""


class Role(StrEnum):
    APP = "app"
    INIT = "init"
    SIDECAR = "sidecar"
    """An init container with `restartPolicy: Always`."""


class Phase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    FAILED = "Failed"
    TERMINATING = "Terminating"
    """Deleted, but its claims are not unprepared yet."""


class Rejection(KubeplugError):
    """The kubelet will not run a pod, or cannot start it now. `reason` is Kubernetes' word for why."""

    def __init__(self, message: str, reason: str = "UnexpectedAdmissionError") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class ClaimSpec:
    requests: Sequence[Request]
    classes: Mapping[str, str] = EMPTY
    """By request, a DeviceClass that is known only by its name."""
    config: Sequence[OpaqueConfig] = ()
    constraints: Sequence[Constraint] = ()


@dataclass(frozen=True)
class PodClaim:
    """An entry of `spec.resourceClaims`."""

    name: str
    claim_name: str = ""
    """The ResourceClaim's. Without it, the pod gets a claim of its own, as from a template."""
    spec: ClaimSpec | None = None
    """Has the node create the claim, and delete it after its last pod."""
    template: str = ""
    """The ResourceClaimTemplate's name."""
    place: str = field(default="", compare=False)
    """Its file and line."""


@dataclass(frozen=True)
class ClaimUse:
    """An entry of a container's `resources.claims`."""

    name: str
    request: str = ""

    def __str__(self) -> str:
        return f"claim:{self.name}/{self.request}".rstrip("/")


def request_problem(claim: PodClaim, use: ClaimUse) -> str | None:
    requests = list(dict.fromkeys(each.name.partition("/")[0] for each in claim.spec.requests)) if claim.spec else []
    if use.request and requests and use.request not in requests:
        return f"the claim has no request {use.request!r}; it has {name_some(requests)}"
    return None


@dataclass(frozen=True)
class ContainerSpec:
    name: str
    limits: Mapping[str, int] = EMPTY
    """Extended resources only."""
    role: Role = Role.APP
    claims: Sequence[ClaimUse] = ()
    dra_limits: Sequence[str] = ()
    """The resources that the node has moved from `limits` into a claim."""
    dra_requests: Mapping[str, str] = EMPTY
    """The requests of that claim that it gets, each with its resource."""


@dataclass(frozen=True)
class PodSpec:
    containers: Sequence[ContainerSpec]
    """Init containers and sidecars start first, in this order."""
    _: KW_ONLY
    name: str = ""
    namespace: str = DEFAULT_NAMESPACE
    uid: str = ""
    claims: Sequence[PodClaim] = ()
    bound: bool = False
    """As with `spec.nodeName`: it reaches the kubelet even if it asks for a resource that the node lacks."""
    group: str = ""
    """Its PodGroup."""

    @property
    def key(self) -> str:
        return pod_key(self.name, self.namespace)


def pod_key(name: str, namespace: str) -> str:
    """How a pod is named to a node: `NAME`, or `NAMESPACE/NAME` outside the default namespace."""
    return name if namespace == DEFAULT_NAMESPACE else f"{namespace}/{name}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ClaimedDevice:
    """One entry of a DRA driver's answer, as one container uses it."""

    use: ClaimUse
    driver: str
    pool: str
    name: str
    cdi_ids: tuple[str, ...]
    in_status: bool
    granted: bool
    """False if it belongs to a request that the container does not use."""

    @property
    def status_id(self) -> str:
        return self.cdi_ids[0] if self.cdi_ids else f"{self.driver}/{self.pool}/{self.name}"


@dataclass(frozen=True, slots=True)
class HeldDevice:
    resource: str
    """Under DRA, `claim:NAME` or `claim:NAME/REQUEST`."""
    id: str
    """Under DRA, its name in the ResourceSlice."""
    health: Health
    """As the kubelet reports it in the pod's status."""
    message: str = ""
    status_ids: tuple[str, ...] = ()
    """What the pod's status calls it, if anything."""


@dataclass(frozen=True, kw_only=True)
class Container:
    name: str
    role: Role
    state: str
    """`waiting`, `running` or `terminated`."""
    restarts: int
    devices: Sequence[HeldDevice]
    edits: Edits
    """What the runtime was given at the container's last start."""
    others_in_status: Sequence[HeldDevice] = ()
    """Devices of its claims' other requests, which some releases show although it does not get them."""

    @property
    def device_ids(self) -> list[str]:
        return [device.id for device in self.devices]

    @property
    def health(self) -> dict[str, Health]:
        return {device.id: device.health for device in self.devices}

    @property
    def health_messages(self) -> dict[str, str]:
        return {device.id: device.message for device in self.devices if device.message}

    @property
    def allocated_resources_status(self) -> list[dict[str, Any]]:
        """The field of that name in Kubernetes, which leaves out init containers and sidecars."""
        by_resource: dict[str, dict[str, dict[str, str]]] = {}
        for device in (*self.devices, *self.others_in_status) if self.role is Role.APP else ():
            for name in device.status_ids:
                entry = {"resourceID": name, "health": device.health}
                entry |= {"message": device.message} if device.message else {}
                by_resource.setdefault(device.resource, {}).setdefault(name, entry)
        return [{"name": name, "resources": list(entries.values())} for name, entries in by_resource.items()]


@dataclass(frozen=True, kw_only=True)
class Pod:
    """A pod at one moment. `edits`, `device_ids` and the health are those of its first app container."""

    name: str
    namespace: str
    uid: str
    phase: Phase
    reason: str
    message: str
    containers: Sequence[Container]

    @property
    def key(self) -> str:
        return pod_key(self.name, self.namespace)

    def container(self, name: str | None = None) -> Container:
        for container in self.containers:
            if container.name == name or (name is None and container.role is Role.APP):
                return container
        names = ", ".join(container.name for container in self.containers)
        raise KubeplugError(f"the pod {self.key} has no container {name!r}; it has {names}")

    @property
    def edits(self) -> Edits:
        return self.container().edits

    @property
    def device_ids(self) -> list[str]:
        return self.container().device_ids

    @property
    def health(self) -> dict[str, Health]:
        return self.container().health

    @property
    def health_messages(self) -> dict[str, str]:
        return self.container().health_messages


_VERDICTS = {Phase.FAILED: "was rejected", Phase.TERMINATING: "cannot end"}


class PodError(KubeplugError):
    """A pod was rejected or evicted, or cannot start or end. Unless it was evicted, it stays on the node."""

    def __init__(self, pod: Pod) -> None:
        verdict = "was evicted" if pod.reason == EVICTED else _VERDICTS.get(pod.phase, "cannot start")
        super().__init__(f"the pod {pod.key} {verdict} ({pod.reason}): {pod.message}")
        self.pod = pod
