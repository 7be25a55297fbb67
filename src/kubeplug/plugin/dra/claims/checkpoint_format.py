"""What the checkpoint stores about a claim.

The types are its own, so that a change of the driver API is no change of the format. Other releases, older ones too,
read these files, so fields are only ever added, and with a default.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from kubeplug.model.device import CounterSet, Device, Version
from kubeplug.model.edits import Edits, HookName
from kubeplug.model.grant import Claim
from kubeplug.plugin.dra.pool import MOST_ENTRIES, PoolDevice
from kubeplug.plugin.holdings.offers import Offer

T = TypeVar("T")

FORMAT = 1
WHOLE_CLAIM = "*"
"""Stands where a request's name would, and cannot be one."""

_MOST_STORED_REPLICA_IDS = 16


def recast(value: object, kind: type[T]) -> T:
    """Converts between a type of the driver API and its stored counterpart, by the fields' names."""
    return msgspec.convert(msgspec.to_builtins(value, enc_hook=_plain), kind)


def _plain(value: object) -> object:
    """Drivers may use subclasses, such as `Version` and their own enums."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise NotImplementedError(f"cannot store {value!r}")


class _Node(Struct):
    host_path: str
    container_path: str
    permissions: str
    uid: int | None
    gid: int | None
    file_mode: int | None


class _Mount(Struct, omit_defaults=True):
    host_path: str
    container_path: str
    read_only: bool
    options: list[str] = []


class _Hook(Struct, omit_defaults=True):
    name: HookName
    path: str
    args: list[str] = []
    env: dict[str, str] = {}
    timeout: int | None = None


class StoredEdits(Struct, omit_defaults=True):
    nodes: list[_Node] = []
    mounts: list[_Mount] = []
    env: dict[str, str] = {}
    cdi_devices: list[str] = []
    groups: list[int] = []
    hooks: list[_Hook] = []


class _Capacity(Struct, omit_defaults=True):
    value: int | str
    default: int | str | None = None
    valid_values: list[int | str] = []
    minimum: int | str | None = None
    maximum: int | str | None = None
    step: int | str | None = None


class _Taint(Struct):
    key: str
    value: str = ""
    effect: Literal["NoSchedule", "NoExecute", "None"] = "NoSchedule"


class _Device(Struct, omit_defaults=True):
    id: str
    resource: str
    edits: StoredEdits = msgspec.field(default_factory=StoredEdits)
    health: Literal["Healthy", "Unhealthy", "Unknown"] = "Healthy"
    message: str = ""
    numa_nodes: list[int] = []
    replicas: int | list[str] = 1
    attributes: dict[str, str | int | bool] = {}
    capacity: dict[str, int | str | _Capacity] = {}
    shareable: bool = False
    counters: dict[str, dict[str, int | str]] = {}
    taints: list[_Taint] = []
    health_timeout: float | None = None
    hardware: list[str] = []
    hotplug: bool = False
    watches: bool = False


class StoredDevice(Struct, omit_defaults=True, dict=True):
    """A device as it was when it was granted."""

    device: _Device
    replica_id: str
    versions: list[str] = []
    """The attributes that are a `Version`, which JSON cannot tell from a string."""
    hardware: list[str] = []
    """All that it has occupied since, by the device's own names or the default ones. Empty from release 0.1.0."""
    common_nodes: list[str] = []
    replica_index: int | None = None
    """Where a long list of replica IDs had this one. Of such a list, only the length is stored."""

    @classmethod
    def of(cls, entry: PoolDevice, offer: Offer) -> "StoredDevice":
        device, index = entry.device, None
        if not isinstance(device.replicas, int) and device.replica_count > _MOST_STORED_REPLICA_IDS:
            device, index = replace(device, replicas=device.replica_count), device.replica_ids.index(entry.replica_id)
        versions = [name for name, value in device.attributes.items() if isinstance(value, Version)]
        return cls(
            recast(device, _Device), entry.replica_id, versions, list(offer.hardware), list(offer.common_nodes), index
        )

    @cached_property
    def restored(self) -> Device:
        device = recast(self.device, Device)
        attributes = {name: Version(v) if name in self.versions else v for name, v in device.attributes.items()}
        return replace(device, attributes=attributes)


class StoredCounterSet(Struct):
    name: str
    counters: dict[str, int | str]


class AllocatedDevice(Struct, frozen=True, omit_defaults=True):
    """One result of an allocation."""

    name: str
    share_id: str | None = None
    consumed: dict[str, str] = {}


class AllocatedRequest(Struct, frozen=True, omit_defaults=True):
    """One request's part of an allocation."""

    name: str
    """Without its subrequest, as pods name it."""
    results: list[AllocatedDevice]
    admin_access: bool = False
    parameters: Any = None
    parameters_source: str = "claim"


class ClaimRecord(Struct, frozen=True):
    """Says that the claim holds its devices. It is on disk before any hook runs, and until all have been undone."""

    version: int
    claim: Claim
    requests: list[AllocatedRequest]
    devices: dict[str, StoredDevice]
    counter_sets: list[StoredCounterSet] = []
    pod: str = ""
    """The name of the pod that it was prepared for."""
    state: dict[str, Any] = {}
    """By request: the last `Prepared.state`. It is here and not in the result, since it must outlast a reboot."""

    def __post_init__(self) -> None:
        if any(result.name not in self.devices for request in self.requests for result in request.results):
            raise ValueError("a request names a device that is not stored")

    def entries(self, *, admin_access: bool) -> Iterator[PoolDevice]:
        """Yields what the claim holds and, with `admin_access`, also what it only looks at."""
        for request in self.requests:
            for result in request.results if admin_access or not request.admin_access else ():
                stored = self.devices[result.name]
                yield PoolDevice(result.name, stored.restored, stored.replica_id)

    def restored_counter_sets(self) -> list[CounterSet]:
        return [CounterSet(stored.name, stored.counters) for stored in self.counter_sets]

    def restored_device(self, name: str) -> Device:
        """Returns a device for `release`, with the claim's own replica IDs where they were in its list."""
        device = self.devices[name].restored
        if self.devices[name].replica_index is None or device.replica_count > MOST_ENTRIES:
            return device  # Only damage makes such a count, and a list that long could fill the memory.
        own = {stored.replica_index: stored.replica_id for stored in self.devices.values() if stored.restored == device}
        return replace(device, replicas=[own.get(index, id) for index, id in enumerate(device.replica_ids)])


class PrepareResult(Struct, frozen=True, omit_defaults=True, dict=True):
    """What `prepare` returned in one boot. Losing it only means that the hook runs again."""

    version: int
    boot_id: str
    edits: dict[str, StoredEdits]
    """By request. It is empty while the claim is being released."""
    joined: dict[str, dict[str, str]] = {}
    """By request or `WHOLE_CLAIM`: variables that also list what the same containers get from its other requests."""
    tails: dict[str, list[str]] = {}
    """By the same keys: the CDI entries that follow its own, and join the variables with other claims'."""
    extra_entries: dict[str, dict[str, str]] = {}
    """The variables of each such entry that is no device's. The kubelet may name one until the claim is released."""
    moved_at: float = 0
    """The time of day at which its nodes last changed, to compare with a container's start."""
    has_conflict: bool = False
    """Whether the requests cannot all be in one container."""
    status: dict[str, dict[str, Any]] = {}
    """By request: `Prepared.status`."""

    @cached_property
    def restored(self) -> dict[str, Edits]:
        return {request: recast(edits, Edits) for request, edits in self.edits.items()}
