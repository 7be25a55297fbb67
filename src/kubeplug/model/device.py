"""What a driver's `discover` and `changes` yield."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Literal, final

from kubeplug.model.edits import Edits
from kubeplug.model.frozen import EMPTY, assign, freeze_mapping, freeze_path, freeze_sequence

Quantity = int | str
"""A number, or a Kubernetes quantity such as `"80Gi"`."""

_NO_EDITS = Edits()


class Health(StrEnum):
    HEALTHY = "Healthy"
    UNHEALTHY = "Unhealthy"
    UNKNOWN = "Unknown"
    """Device plugins have no such state, so they list the device as unhealthy."""


class Version(str):
    """An attribute that selectors compare as a semantic version: `Version("1.2.0")`."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Capacity:
    """An amount, with the rules for how much of it one claim on a shareable device takes."""

    value: Quantity
    _: KW_ONLY
    default: Quantity | None = None
    valid_values: Sequence[Quantity] = ()
    minimum: Quantity | None = None
    maximum: Quantity | None = None
    step: Quantity | None = None

    def __post_init__(self) -> None:
        assign(self, valid_values=freeze_sequence(self.valid_values))


@dataclass(frozen=True, slots=True)
class Taint:
    """Keeps claims that do not tolerate it away from a device. A device plugin lists it as Unhealthy."""

    key: str
    value: str = ""
    effect: Literal["NoSchedule", "NoExecute", "None"] = "NoSchedule"


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class Device:
    """One thing that a pod can be given. A bad value leaves this device out, with a note, and no other."""

    id: str
    """Names the same hardware after every restart, since the kubelet stores it."""
    resource: str
    """What pods ask for, such as `example.com/fpga`."""
    edits: Edits = _NO_EDITS
    health: Health = Health.HEALTHY
    message: str = ""
    """Why the device has this health."""
    numa_nodes: Sequence[int] = ()
    """-1, which sysfs reports on a machine with one node, means none."""
    replicas: int | Sequence[str] = 1
    """How many containers may hold it at once: a count, or the replicas' own IDs."""
    attributes: Mapping[str, str | int | bool] = EMPTY
    capacity: Mapping[str, Quantity | Capacity] = EMPTY
    shareable: bool = False
    """DRA: several claims may hold it, each consuming some of its capacity."""
    counters: Mapping[str, Mapping[str, Quantity]] = EMPTY
    """DRA: what it takes from each `CounterSet` while it is allocated."""
    taints: Sequence[Taint] = ()
    health_timeout: float | None = None
    """DRA: seconds for which the kubelet trusts a report of its health."""
    hardware: Sequence[str] = ()
    """The physical things that it occupies, by names that outlast any config: a UUID, a PCI address, a node.

    `a/b` is a part of `a`. Leave out what all devices share, such as `/dev/kfd`. The default is its own nodes, or else
    its `id`. While a pod holds hardware under an ID that is gone, what overlaps that hardware is withheld.
    """
    hotplug: bool = False
    """Device plugin: its nodes may come back under other names, so containers get links that follow them."""
    watches: bool = False
    """Its nodes are those of other devices, which a pod only monitors through it, and so does not hold."""

    def __post_init__(self) -> None:
        assign(
            self,
            numa_nodes=tuple(node for node in freeze_sequence(self.numa_nodes) if node not in (-1, None)),
            replicas=self.replicas if isinstance(self.replicas, int | str) else freeze_sequence(self.replicas),
            attributes=freeze_mapping(self.attributes),
            capacity=freeze_mapping(self.capacity),
            counters=freeze_mapping(self.counters),
            taints=freeze_sequence(self.taints),
            hardware=tuple(map(freeze_path, freeze_sequence(self.hardware))) if self.hardware else (),
        )
        if type(self.health) is not Health and self.health in tuple(Health):
            assign(self, health=Health(self.health))

    @property
    def replica_count(self) -> int:
        return self.replicas if isinstance(self.replicas, int) else len(self.replicas)

    @property
    def replica_ids(self) -> Sequence[str]:
        """The IDs that a device plugin lists: `id` itself, or `<id>::<n>` for a count above one."""
        if not isinstance(self.replicas, int):
            return self.replicas
        if self.replicas == 1:
            return (self.id,)
        return tuple(f"{self.id}::{number}" for number in range(self.replicas))


@dataclass(frozen=True, slots=True)
class CounterSet:
    """DRA: amounts that overlapping devices, such as a GPU's partitions, draw on."""

    name: str
    counters: Mapping[str, Quantity]

    def __post_init__(self) -> None:
        assign(self, counters=freeze_mapping(self.counters))


@dataclass(frozen=True, slots=True)
class Note:
    """Tells the operator why a device is missing. `kubeplug devices` and the log show it."""

    text: str
    _: KW_ONLY
    resource: str | None = None
    """The resource that it would belong to. A pod that holds it then sees it Unhealthy even after our restart."""
    incomplete: bool = False
    """Whether it tells of something that could not be read, so that a device which is missing may yet be there.

    Such devices of `resource`, or else of the driver, are then kept as if `discover` had raised. No others are.
    """


@dataclass(frozen=True, slots=True)
class Label:
    """A label of the Node, for as long as `discover` yields it. A value that Kubernetes would refuse is made valid."""

    name: str
    """With a domain, as in `example.com/npu.present`."""
    value: str | int | bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Update:
    """What `changes` yields to change some devices, with no call of `discover`. The next discovery must agree."""

    devices: Sequence[Device] = ()
    """Each is added, or replaces the one with its resource and ID."""
    gone: Sequence[tuple[str, str]] = ()
    """Pairs of a resource and an ID."""
    notes: Sequence[Note] | None = None
    """Replaces all of the driver's notes. None leaves them as they are. Only a discovery can be `incomplete`."""
    offered: bool = False
    """Whether the devices are as `SharingOptions.offer` gave them. If not, sharing or excluding prompts a discovery."""
    source: object = field(default=None, compare=False, repr=False)
    """The `Updater` that made it. Unless that is an attribute of the driver, the update only prompts a discovery."""

    def __post_init__(self) -> None:
        assign(self, devices=freeze_sequence(self.devices), gone=freeze_sequence(self.gone))
        if self.notes is not None:
            assign(self, notes=freeze_sequence(self.notes))
