"""Which devices there are and who holds them, in memory and in the checkpoint file."""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kubeplug.errors import describe
from kubeplug.model.device import Health
from kubeplug.node.context import Context
from kubeplug.node.kubelet.devicemanager.checkpoint import (
    NO_NUMA_NODE,
    Allocation,
    CorruptCheckpoint,
    DeviceCheckpoint,
    decode,
    encode,
)
from kubeplug.system.files import read_regular_file, write_atomically
from kubeplug.wire.proto import deviceplugin_pb2 as pb


@dataclass(frozen=True)
class ResourceDevices:
    """One resource's devices. An ID that is listed as both healthy and not is counted twice."""

    healthy: Mapping[str, None] = field(default_factory=dict)
    """A set that keeps the plugin's order."""
    unhealthy: frozenset[str] = frozenset()
    listed_health: Mapping[str, str] = field(default_factory=dict)
    """The plugin's last word, which a disconnect does not change."""
    numa_nodes: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @classmethod
    def from_list(cls, devices: Iterable[pb.Device]) -> "ResourceDevices":
        rows = [(device.id, device.health, device) for device in devices]
        return cls(
            healthy={name: None for name, health, _ in rows if health == Health.HEALTHY},
            unhealthy=frozenset(name for name, health, _ in rows if health != Health.HEALTHY),
            listed_health={name: health for name, health, _ in rows},
            numa_nodes={
                name: [node.id for node in device.topology.nodes]
                for name, _, device in rows
                if device.HasField("topology") and device.topology.nodes
            },
        )

    @property
    def capacity(self) -> int:
        return len(self.healthy) + len(self.unhealthy)

    def all_unhealthy(self) -> "ResourceDevices":
        return replace(self, healthy={}, unhealthy=self.unhealthy.union(self.healthy))

    def by_numa_node(self, ids: Iterable[str]) -> dict[int, list[str]]:
        groups = defaultdict(list)
        for name in ids:
            for node in self.numa_nodes.get(name, [NO_NUMA_NODE]):
                groups[node].append(name)
        return dict(groups)


# The file holds every resource. To write it for each change, or at a fixed rate, would take quadratic time.
_SHORTEST_DELAY = 0.2
_BYTES_A_SECOND = 50_000


class DeviceState:
    """Each resource's devices and each container's allocations. It outlives every connection, and does no I/O."""

    def __init__(self, checkpoint: DeviceCheckpoint) -> None:
        # The stored IDs are not trusted: a resource has no devices until its plugin is back.
        self.resources = {resource: ResourceDevices() for resource in checkpoint.healthy}
        self._expired: dict[str, ResourceDevices] = {}
        self._by_pod: dict[str, dict[str, dict[str, Allocation]]] = {}
        self._in_use: dict[str, Counter[str]] = {}
        for allocation in checkpoint.allocations:
            self.add(allocation)

    def checkpoint(self) -> DeviceCheckpoint:
        allocations = [allocation for uid in self._by_pod for allocation in self._of_pod(uid)]
        return DeviceCheckpoint(
            allocations, {resource: list(devices.healthy) for resource, devices in self.resources.items()}
        )

    def listed(self, resource: str) -> ResourceDevices:
        """The resource's devices, which are none if no plugin has listed any."""
        return self.resources.get(resource) or ResourceDevices()

    def manages(self, resource: str) -> bool:
        return resource in self.resources or resource in self._in_use

    def expire(self, resource: str) -> None:
        if resource in self.resources:
            self._expired[resource] = self.resources.pop(resource)

    def free(self, resource: str) -> list[str]:
        in_use = self._in_use.get(resource, ())
        return [name for name in self.listed(resource).healthy if name not in in_use]

    def free_count(self, resource: str) -> int:
        healthy = self.listed(resource).healthy
        return len(healthy) - sum(name in healthy for name in self._in_use.get(resource, ()))

    def health_in_pod(self, resource: str, name: str) -> Health:
        """As in the kubelet, a device that is missing from the last list counts as healthy."""
        devices = self.resources.get(resource) or self._expired.get(resource) or ResourceDevices()
        return Health.HEALTHY if devices.listed_health.get(name, Health.HEALTHY) == Health.HEALTHY else Health.UNHEALTHY

    def held(self, pod_uid: str, container: str) -> Mapping[str, Allocation]:
        return self._by_pod.get(pod_uid, {}).get(container, {})

    def add(self, allocation: Allocation) -> None:
        held = self._by_pod.setdefault(allocation.pod_uid, {}).setdefault(allocation.container, {})
        if held.setdefault(allocation.resource, allocation) is allocation:
            self._in_use.setdefault(allocation.resource, Counter()).update(allocation.ids)

    def release(self, pod_uid: str) -> None:
        for allocation in self._of_pod(pod_uid):
            in_use = self._in_use.get(allocation.resource, Counter())
            for name in allocation.ids:
                in_use[name] -= 1
                if not in_use[name]:
                    del in_use[name]
            if not in_use:
                self._in_use.pop(allocation.resource, None)
        self._by_pod.pop(pod_uid, None)

    def release_all_but(self, pod_uids: Iterable[str]) -> None:
        for uid in self._by_pod.keys() - set(pod_uids):
            self.release(uid)

    def _of_pod(self, uid: str) -> list[Allocation]:
        return [allocation for held in self._by_pod.get(uid, {}).values() for allocation in held.values()]


class CheckpointFile:
    """Loads the `DeviceState` at the kubelet's start, and writes it soon after each change."""

    def __init__(self, context: Context) -> None:
        self._layout, self._timeline = context.layout, context.timeline
        self._scheduled: asyncio.TimerHandle | None = None
        self._delay = _SHORTEST_DELAY
        self._lacks_a_grant = False
        self.state = DeviceState(self._load())

    def changed(self) -> None:
        self._scheduled = self._scheduled or asyncio.get_running_loop().call_later(self._delay, self.flush)
        self._timeline.touch()

    def granted(self) -> None:
        self._lacks_a_grant = True
        self.changed()

    def flush_grants(self) -> None:
        """For when a plugin comes or goes. The kubelet stores a grant at once, and a successor relies on that."""
        if self._lacks_a_grant:
            self.flush()

    def flush(self) -> None:
        if self._scheduled is None:
            return
        self._scheduled.cancel()
        self._scheduled, self._lacks_a_grant = None, False
        content = encode(self.state.checkpoint())
        self._delay = max(_SHORTEST_DELAY, len(content) / _BYTES_A_SECOND)
        try:
            # Our pods do not outlive this process, so there is no need to outlive a power cut.
            write_atomically(self._layout.checkpoint, content, durable=False)
        except OSError as error:
            self._timeline.warn("kubelet", f"cannot write {self._layout.checkpoint}: {error.strerror}")

    def _load(self) -> DeviceCheckpoint:
        path = self._layout.checkpoint
        try:
            return decode(read_regular_file(path))
        except FileNotFoundError:
            pass
        except (CorruptCheckpoint, OSError) as error:
            kept = _set_aside(path, self._layout.root)
            self._timeline.warn("kubelet", f"{path} is corrupt, and now at {kept}: {describe(error)}")
        return DeviceCheckpoint([], {})


def _set_aside(path: Path, directory: Path) -> Path:
    """Moves a file to where no kubelet wipes it, and over no earlier one."""
    names = (directory / f"{path.name}.corrupt-{number}" for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
