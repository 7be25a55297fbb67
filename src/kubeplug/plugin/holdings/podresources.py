"""Follows the kubelet's PodResources API, once for the whole process: which devices do its pods hold?"""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NoReturn

from kubeplug.errors import ConfigError
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.timers import Timers
from kubeplug.system.files import PinnedFile
from kubeplug.system.latest import Latest
from kubeplug.system.ratelimit import Backoff, SingleFlight
from kubeplug.system.tasks import move_on_after
from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import podresources_pb2 as pb
from kubeplug.wire.rpc import Reply, RpcError, Status, Unary

log = logging.getLogger(__name__)

_COALESCING_TIME = 0.05  # Lets the lists go first, and keeps us far below the API's 100 calls a second.
_KUBELET_CHECKPOINT = "kubelet_internal_checkpoint"


@dataclass(frozen=True)
class Holdings:
    replicas: Mapping[str, Set[str]] = field(default_factory=dict)
    """Held through device plugins: IDs by resource."""
    claimed: Mapping[str, Set[str]] = field(default_factory=dict)
    """Held through DRA: device names by driver."""

    def __or__(self, other: "Holdings") -> "Holdings":
        return Holdings(_union(self.replicas, other.replicas), _union(self.claimed, other.claimed))


def _union(first: Mapping[str, Set[str]], second: Mapping[str, Set[str]]) -> dict[str, Set[str]]:
    return {key: {*first.get(key, ()), *second.get(key, ())} for key in {*first, *second}}


@dataclass(frozen=True, eq=False)
class Follower:
    on_poll: Callable[[], None]
    interval: Callable[[], float | None]
    """Within how many seconds it needs the next poll. None means only when prompted."""


class PodResources:
    """Asks when prompted, and as often as its most demanding follower needs; with no need, never.

    Kubelet quirk, in all releases: it serves this API before it knows its pods (`UpdateAllocatedDevices` in
    pkg/kubelet/cm/devicemanager/manager.go waits for `sourcesReady`, and List does not). So for
    `Timers.kubelet_warm_up` after a restart, its answers only add to what we know.
    """

    def __init__(self, paths: KubeletPaths, timers: Timers) -> None:
        self.socket = paths.pod_resources_socket
        self.held = Latest(Holdings())
        """While the kubelet is away, its last answer stands."""
        self.error: RpcError | None = None
        """Why the last question got no answer."""
        self.has_answered = False
        self.is_complete = False
        """Whether the last question was answered by a kubelet that knows all its pods."""
        self.questions = 0
        """How many have been begun, and in `answered`, the number of the last that has ended."""
        self.answered = Latest(0)
        self.list_pods = SingleFlight(self._list_pods)
        """Asks now, and updates the above. Raises `RpcError`."""
        self._plugin_directory = paths.plugin_directory
        self._timers = timers
        self._followers: list[Follower] = []
        self._wanted = asyncio.Event()
        self._kubelet: PinnedFile | None = None
        self._warm_at = 0.0
        self._warned = False

    @property
    def is_lost(self) -> bool:
        """Whether the kubelet has answered before, and is away now."""
        return self.has_answered and self.error is not None and self.error.status is Status.UNAVAILABLE

    @contextmanager
    def followed_by(self, follower: Follower) -> Iterator[None]:
        self._followers.append(follower)
        self.prompt()
        try:
            yield
        finally:
            self._followers.remove(follower)

    def prompt(self) -> None:
        """Has `run` poll soon, and so also look at the followers' intervals again."""
        self._wanted.set()

    async def run(self) -> NoReturn:
        backoff = Backoff(0.5, 3600)
        try:
            await self._wanted.wait()
            while True:
                self._wanted.clear()
                await self.refresh()
                for follower in self._followers:
                    follower.on_poll()
                delays = [delay for follower in self._followers if (delay := follower.interval())]
                if not delays and self.error and os.path.isdir(self.socket.parent):
                    delays = [backoff.next()]  # The kubelet opens this socket a little after its others.
                async with move_on_after(min(delays, default=None)):
                    await self._wanted.wait()
                    backoff.reset()
                    await asyncio.sleep(_COALESCING_TIME)
        finally:
            if self._kubelet:
                self._kubelet.close()

    async def refresh(self) -> None:
        """Brings `held` up to date, if the kubelet answers."""
        with suppress(RpcError):
            await self.list_pods()

    async def refresh_device_plugin_grants(self) -> None:
        """Like `refresh`, for a caller that the kubelet has just called. It skips the question where it can."""
        if not self._no_device_plugin_has_granted():
            await self.refresh()
        if not self.has_answered and not self._warned:
            self._warned = True
            log.warning(
                "cannot tell which devices pods hold through a device plugin (%s); make %s visible to kubeplug",
                self.error,
                self.socket.parent,
            )

    def _no_device_plugin_has_granted(self) -> bool:
        """Whether that is sure without asking: the kubelet checkpoints every grant beside its socket."""
        try:
            names = os.listdir(self._plugin_directory)
        except OSError:
            return False
        known_empty = self.has_answered and not self.held.value.replicas
        return known_empty and methods.KUBELET_SOCKET in names and _KUBELET_CHECKPOINT not in names

    async def allocatable_resources(self) -> Set[str]:
        """Returns the resources of which the kubelet counts at least one device as healthy. Raises `RpcError`."""
        reply = await self._call(methods.GET_ALLOCATABLE_RESOURCES)
        return {devices.resource_name for devices in reply.devices if devices.device_ids}

    async def _list_pods(self) -> pb.ListResponse:
        self.questions += 1
        try:
            reply = await self._call(methods.LIST_POD_RESOURCES)
        except RpcError as error:
            self.error, self.is_complete = error, False
            self.answered.set(self.questions)
            raise
        self.error, self.has_answered, self.is_complete = None, True, self._is_warm()
        self.held.set(_holdings(reply) if self.is_complete else self.held.value | _holdings(reply))
        self.answered.set(self.questions)
        return reply

    def _is_warm(self) -> bool:
        """Whether the kubelet's warm-up is over. A new socket shows that it has restarted."""
        now = asyncio.get_running_loop().time()
        if self._kubelet and not self._kubelet.in_place:
            self._kubelet.close()
            self._kubelet, self._warm_at = None, now + self._timers.kubelet_warm_up
        with suppress(OSError):
            self._kubelet = self._kubelet or PinnedFile(self.socket)
        return self._kubelet is not None and now >= self._warm_at

    async def _call(self, method: Unary[pb.Empty, Reply]) -> Reply:
        try:
            async with dial(self.socket) as kubelet:
                return await kubelet.call(method, pb.Empty(), self._timers.pod_resources_call)
        except ConfigError as error:
            raise RpcError(Status.UNAVAILABLE, str(error)) from error


def _holdings(reply: pb.ListResponse) -> Holdings:
    replicas: defaultdict[str, set[str]] = defaultdict(set)
    claimed: defaultdict[str, set[str]] = defaultdict(set)
    for pod in reply.pods:
        for container in pod.containers:
            for devices in container.devices:
                replicas[devices.resource_name].update(devices.device_ids)
            for claim in container.dynamic_resources:
                for device in claim.claim_resources:
                    claimed[device.driver_name].add(device.device_name)
    return Holdings(dict(replicas), dict(claimed))
