"""Follows the kubelet's PodResources API, once for the whole process: which devices do its pods hold?"""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from kubeplug.driver import Api
from kubeplug.errors import ConfigError
from kubeplug.plugin.holdings import kubelet_checkpoint
from kubeplug.plugin.holdings.availability import Key
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.timers import Timers
from kubeplug.system.containment import contained
from kubeplug.system.files import PinnedFile
from kubeplug.system.latest import Signal
from kubeplug.system.ratelimit import Backoff, SingleFlight
from kubeplug.system.tasks import move_on_after
from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import podresources_pb2 as pb
from kubeplug.wire.rpc import Reply, RpcError, Status, Unary

log = logging.getLogger(__name__)

_COALESCING_TIME = 0.05  # Lets the lists go first, and keeps us far below the API's 100 calls a second.


@dataclass(frozen=True, eq=False)
class Follower:
    on_poll: Callable[[], None]
    interval: Callable[[], float | None]
    """Within how many seconds it needs the next poll. None means only when prompted."""
    name: str = "the account"


class PodResources:
    """Asks when prompted, and as often as its most demanding follower needs; with no need, never.

    Kubelet quirk, in all releases: it serves this API before it knows its pods (`UpdateAllocatedDevices` in
    pkg/kubelet/cm/devicemanager/manager.go waits for `sourcesReady`, and List does not). So for
    `Timers.kubelet_warm_up` after a restart, its answers are not complete.
    """

    def __init__(self, paths: KubeletPaths, timers: Timers) -> None:
        self.socket = paths.pod_resources_socket
        self.pods: Mapping[Key, str] = {}
        """The last answer: who holds each ID, as `namespace/name`."""
        self.on_answer: Callable[[], None] = lambda: None
        self.restarts = 0
        """How often the kubelet is known to have restarted."""
        self.error: RpcError | None = None
        """Why the last question got no answer."""
        self.has_answered = False
        self.is_complete = False
        """Whether the last question was answered by a kubelet that knows all its pods."""
        self.asked_at = 0.0
        """When the last question that got an answer began."""
        self.asked = Signal()
        """Counts the questions that have ended, one way or another."""
        self.list_pods = SingleFlight(self._list_pods)
        """Asks now, and updates the above. Raises `RpcError`."""
        self._plugin_directory = paths.plugin_directory
        self._timers = timers
        self._followers: list[Follower] = []
        self._wanted = asyncio.Event()
        self._pause = 0.0
        """How long `run` is waiting for, or 0 while it polls."""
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

    def prompt_if_needed_sooner(self) -> None:
        """Prompts if a follower's interval has become shorter than the one that `run` is waiting for."""
        if min(self._intervals(), default=math.inf) < self._pause:
            self.prompt()

    def _intervals(self) -> list[float]:
        return [interval for follower in self._followers if (interval := follower.interval())]

    async def run(self) -> NoReturn:
        backoff = Backoff(0.5, 3600)
        try:
            if not self.asked.value:
                await self._wanted.wait()
            while True:
                self._wanted.clear()
                self._pause = 0
                await self.refresh()
                for follower in self._followers:
                    with contained(f"{follower.name}: taking in the kubelet's pods"):
                        follower.on_poll()
                delays = self._intervals()
                if not delays and self.error and os.path.isdir(self.socket.parent):
                    delays = [backoff.next()]  # The kubelet opens this socket a little after its others.
                self._pause = min(delays, default=math.inf)
                async with move_on_after(min(delays, default=None)):
                    await self._wanted.wait()
                    backoff.reset()
                    await asyncio.sleep(_COALESCING_TIME)
        finally:
            if self._kubelet:
                self._kubelet.close()
            self._kubelet = None

    async def refresh(self) -> None:
        """Asks now, and waits for the answer if there is one."""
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
        known_empty = self.has_answered and all(api is Api.DRA for api, _, _ in self.pods)
        return known_empty and methods.KUBELET_SOCKET in names and kubelet_checkpoint.FILE_NAME not in names

    async def allocatable_resources(self) -> Set[str]:
        """Returns the resources of which the kubelet counts at least one device as healthy. Raises `RpcError`."""
        reply = await self._call(methods.GET_ALLOCATABLE_RESOURCES)
        return {devices.resource_name for devices in reply.devices if devices.device_ids}

    async def _list_pods(self) -> pb.ListResponse:
        began = asyncio.get_running_loop().time()
        try:
            reply = await self._call(methods.LIST_POD_RESOURCES)
        except RpcError as error:
            self.error, self.is_complete = error, False
            self.asked.fire()
            raise
        self.error, self.has_answered, self.is_complete = None, True, self._is_warm()
        self.pods = {key: f"{first.namespace}/{first.pod}" for key, (first, *_) in containers_by_id(reply).items()}
        self.asked_at = began
        self.on_answer()
        self.asked.fire()
        return reply

    def _is_warm(self) -> bool:
        """Whether the kubelet's warm-up is over. A new socket shows that it has restarted."""
        now = asyncio.get_running_loop().time()
        if self._kubelet and not self._kubelet.in_place:
            self._kubelet.close()
            self.restarts += 1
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


class Container(NamedTuple):
    namespace: str
    pod: str
    container: str


def containers_by_id(reply: pb.ListResponse) -> dict[Key, list[Container]]:
    containers: dict[Key, list[Container]] = {}
    for pod in reply.pods:
        for each in pod.containers:
            keys = [(Api.DEVICE_PLUGIN, found.resource_name, id) for found in each.devices for id in found.device_ids]
            keys += [(Api.DRA, d.driver_name, d.device_name) for c in each.dynamic_resources for d in c.claim_resources]
            for key in keys:
                containers.setdefault(key, []).append(Container(pod.namespace, pod.name, each.name))
    return containers
