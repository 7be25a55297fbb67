"""Gives devices to containers: picks them, calls `Allocate`, and merges the plugins' answers."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TypeVar

from kubeplug.model.edits import DeviceNode, Edits, Mount
from kubeplug.node.context import Context
from kubeplug.node.kubelet.devicemanager.checkpoint import Allocation
from kubeplug.node.kubelet.devicemanager.manager import DeviceManager
from kubeplug.node.kubelet.devicemanager.topology import MOST_NUMA_NODES, Nodes, TopologyPolicy, choose_nodes, hints_for
from kubeplug.node.pods import ContainerSpec, PodSpec, Rejection, Role
from kubeplug.wire import methods
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.rpc import RpcError


@dataclass(frozen=True)
class Pick:
    size: int
    settled: Sequence[str]
    candidates: Sequence[str] = ()
    """What the rest is chosen from, best first. Empty if there is nothing left to choose."""

    def complete(self, preferred: Iterable[str] = ()) -> list[str]:
        """Returns the final IDs. Preferred ones that are no candidates are ignored, and too few are topped up."""
        allowed = set(self.candidates)
        ranked = [*self.settled, *(name for name in preferred if name in allowed), *self.candidates]
        return list(dict.fromkeys(ranked))[: self.size]


_Pools = defaultdict[str, list[str]]
"""By resource, the devices of a pod's finished init containers."""

T = TypeVar("T")


def plan_pick(
    size: int,
    reusable: Sequence[str],
    free: Sequence[str],
    numa_nodes: Mapping[str, Sequence[int]],
    hinted: Set[int] | None,
) -> Pick:
    """Narrows down the choice, from enough `reusable` and `free` devices.

    Where the kubelet's pick is arbitrary, ours follows the plugin's list.
    """
    if (needed := size - len(reusable)) <= 0:
        return Pick(size, reusable[:size])
    if hinted is None:
        return Pick(size, reusable, free)
    aligned = [name for name in free if not hinted.isdisjoint(numa_nodes.get(name, ()))]
    if len(aligned) > needed:
        return Pick(size, reusable, aligned)
    if len(aligned) == needed:
        return Pick(size, [*reusable, *aligned])
    unaligned = [name for name in free if name in numa_nodes and hinted.isdisjoint(numa_nodes[name])]
    return Pick(size, [*reusable, *aligned], [*unaligned, *(name for name in free if name not in numa_nodes)])


class Allocator:
    def __init__(self, context: Context, manager: DeviceManager) -> None:
        self._context, self._manager, self._devices = context, manager, manager.state
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def admit(self, pod: PodSpec, running: Collection[str]) -> None:
        """Allocates for each container, or raises `Rejection`. `running` are those that ran at the kubelet's start."""
        pools: _Pools = defaultdict(list)
        for container in pod.containers:
            await self._allocate(pod, container, pools, running=container.name in running)

    def is_held_up(self, pod: PodSpec) -> bool:
        """Whether a plugin that it needs has yet to answer for another pod."""
        return any(self._locks[name].locked() for container in pod.containers for name, _ in self._limits(container))

    async def start(self, pod: PodSpec, container: ContainerSpec) -> Edits:
        """Calls `PreStartContainer` and returns the container's edits. `Allocate` is not called again."""
        wanted = [resource for resource, count in self._limits(container) if count]
        try:
            for resource in container.dra_limits if self._context.release.pre_starts_dra_limits else ():
                if self._devices.manages(resource) and self._requires_pre_start(resource):
                    raise Rejection(f"the plugin for {resource} requires PreStartContainer, and DRA gave the devices")
            if any(resource not in self._devices.held(pod.uid, container.name) for resource in wanted):
                await self._allocate(pod, container, defaultdict(list), running=False)
            held = self._devices.held(pod.uid, container.name)
            for resource in wanted:
                await self._pre_start(held[resource])
        except (RpcError, Rejection) as error:
            raise Rejection(f"{container.name}: {error}", "CreateContainerConfigError") from error
        edits, warnings = merge_responses([held[resource].response for resource in sorted(held)])
        for warning in warnings:
            self._context.timeline.warn(f"pod/{pod.key}", f"{container.name}: {warning}")
        return edits

    def _limits(self, container: ContainerSpec) -> list[tuple[str, int]]:
        return [(name, count) for name, count in sorted(container.limits.items()) if self._devices.manages(name)]

    async def _allocate(self, pod: PodSpec, container: ContainerSpec, pools: _Pools, *, running: bool) -> None:
        hinted = None if running else self._align(pod, container, pools)
        for resource, count in self._limits(container):
            async with self._locks[resource]:
                stored = self._devices.held(pod.uid, container.name).get(resource)
                try:
                    if self._needs_devices(resource, count, stored, running=running):
                        await self._grant(pod, container, resource, self._plan(resource, count, pools, hinted))
                except (RpcError, Rejection) as error:
                    raise Rejection(f"cannot give {resource} to {container.name}: {error}") from error
            if allocation := self._devices.held(pod.uid, container.name).get(resource):
                taken = dict.fromkeys(allocation.ids)
                others = [name for name in pools[resource] if name not in taken]
                pools[resource] = [*taken, *others] if container.role == Role.INIT else others

    def _needs_devices(self, resource: str, count: int, stored: Allocation | None, *, running: bool) -> bool:
        if stored and len(stored.ids) != count:
            raise Rejection(f"it asks for {count}, and the checkpoint says that it holds {len(stored.ids)}")
        if running:
            return False
        if (devices := self._devices.resources.get(resource)) is None:
            raise Rejection("its plugin has been gone for longer than the grace period")
        if not devices.healthy:
            raise Rejection("no device is healthy, or the plugin is not connected")
        if stored and (lost := [name for name in stored.ids if name not in devices.healthy]):
            raise Rejection(f"what it held is not listed as healthy now: {', '.join(lost)}")
        return count > 0 and stored is None

    def _plan(self, resource: str, count: int, pools: _Pools, hinted: Nodes | None) -> Pick:
        free = self._devices.free(resource)
        if len(free) < (needed := count - len(pools[resource])):
            raise Rejection(f"too few devices: {needed:,} needed, {len(free):,} free")
        return plan_pick(count, pools[resource], free, self._devices.resources[resource].numa_nodes, hinted)

    async def _grant(self, pod: PodSpec, container: ContainerSpec, resource: str, pick: Pick) -> None:
        devices = self._devices.resources[resource]
        ids = pick.complete(await self._ask_preference(resource, pick))
        request = pb.IdsByContainer(containers=[pb.DeviceIds(ids=ids)])
        reply = await self._manager.usable_endpoint(resource).call(methods.ALLOCATE, request)
        if not reply.containers:
            raise Rejection("the answer to Allocate has no container in it")
        self._devices.add(Allocation(pod.uid, container.name, resource, devices.by_numa_node(ids), reply.containers[0]))
        self._manager.checkpoint.granted()

    async def _ask_preference(self, resource: str, pick: Pick) -> Sequence[str]:
        endpoint = self._manager.usable_endpoint(resource)
        if not (pick.candidates and endpoint.options.get_preferred_allocation_available):
            return ()
        question = pb.PreferenceRequest.Container(
            available_ids=[*pick.settled, *pick.candidates], must_include_ids=pick.settled, size=pick.size
        )
        reply = await endpoint.call(methods.GET_PREFERRED_ALLOCATION, pb.PreferenceRequest(containers=[question]))
        return list(reply.containers[0].ids) if reply.containers else ()

    def _requires_pre_start(self, resource: str) -> bool:
        """Raises `Rejection`, in the kubelet's words, once the plugin has been gone for the grace period."""
        if resource not in self._manager.serving:
            raise Rejection(f"endpoint not found in cache for a registered resource: {resource}")
        known = self._manager.serving[resource]
        return known is not None and known.options.pre_start_required

    async def _pre_start(self, allocation: Allocation) -> None:
        if self._requires_pre_start(allocation.resource):
            endpoint, timeout = self._manager.usable_endpoint(allocation.resource), self._context.timers.pre_start
            await endpoint.call(methods.PRE_START_CONTAINER, pb.DeviceIds(ids=allocation.ids), timeout)

    def _align(self, pod: PodSpec, container: ContainerSpec, pools: _Pools) -> Nodes | None:
        if self._context.topology_policy is TopologyPolicy.NONE:
            return None
        resources = self._devices.resources
        # There is no hardware to ask, so the machine has the NUMA nodes that its devices name.
        named = {node for devices in resources.values() for nodes in devices.numa_nodes.values() for node in nodes}
        machine = frozenset(sorted(named)[:MOST_NUMA_NODES])
        hints = []
        for resource, count in self._limits(container):
            if resource in resources and (numa_nodes := resources[resource].numa_nodes):
                stored = self._devices.held(pod.uid, container.name).get(resource)
                free, reusable = (stored.ids, []) if stored else (self._devices.free(resource), pools[resource])
                hints.append(hints_for(machine, numa_nodes, free, reusable, count))
        return choose_nodes(self._context.topology_policy, machine, hints)


def merge_responses(responses: Sequence[pb.ContainerEdits]) -> tuple[Edits, list[str]]:
    """Merges the answers as the kubelet does: the first value wins. Also says what was lost or is missing."""
    warnings = [line for response in responses for line in _empty_paths(response)]

    def first(kind: str, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
        kept: dict[str, T] = {}
        for key, value in pairs:
            if kept.setdefault(key, value) != value:
                warnings.append(f"the {kind} {key} is set twice: {kept[key]!r} is kept, and {value!r} is dropped")
        return kept

    nodes = (
        (node.container_path, DeviceNode(node.host_path, node.container_path, node.permissions))
        for response in responses
        for node in response.devices
    )
    mounts = (
        (mount.container_path, Mount(mount.host_path, mount.container_path, mount.read_only))
        for response in responses
        for mount in response.mounts
    )
    edits = Edits(
        nodes=list(first("device", nodes).values()),
        mounts=list(first("mount", mounts).values()),
        env=first("variable", (pair for response in responses for pair in sorted(response.envs.items()))),
        annotations=first(
            "annotation", (pair for response in responses for pair in sorted(response.annotations.items()))
        ),
        cdi_devices=list(dict.fromkeys(device.name for response in responses for device in response.cdi_devices)),
    )
    return edits, warnings


def _empty_paths(response: pb.ContainerEdits) -> Iterator[str]:
    for kind, entries in ("device", response.devices), ("mount", response.mounts):
        for entry in entries:
            for field in "host_path", "container_path":
                if not getattr(entry, field):
                    name = entry.host_path or entry.container_path or "''"
                    yield f"the {kind} {name} has no {field}, which a real kubelet does not fill in"
