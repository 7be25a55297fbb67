"""What a node shows, and waiting for that to change."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from kubeplug.errors import KubeplugError
from kubeplug.node.context import Context
from kubeplug.node.controlplane.allocation import PublishedDevice
from kubeplug.node.controlplane.controller import ControlPlane
from kubeplug.node.controlplane.slices import resource_of
from kubeplug.node.failures import WaitTimeout
from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
from kubeplug.node.kubelet.dramanager.endpoint import DraEndpoint
from kubeplug.node.kubelet.kubelet import Kubelet
from kubeplug.node.pods import DEFAULT_NAMESPACE, Pod
from kubeplug.node.runtime.containers import PodRecord
from kubeplug.node.timeline import KEPT, Call, Event
from kubeplug.system.lifetime import Held

T = TypeVar("T")

TIMEOUT = 20.0
_STREAMS = "ListAndWatch", "NodeWatchResources"
_RECHECK = 0.05  # A condition may also depend on things that the node knows nothing of.


class NodeView:
    """The half of `Node` that changes nothing."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.timeline, self.slices = context.timeline, context.slices
        self.kubelet_running = False
        self._held: Held[Kubelet] | None = None
        self._control: Held[ControlPlane] | None = None
        self._pods: dict[str, PodRecord] = {}
        self._registrations: deque[Endpoint] = deque(maxlen=KEPT // 4)
        self._dra_registrations: deque[DraEndpoint] = deque(maxlen=KEPT // 4)

    # What there is. While the kubelet is stopped, these stay as it last reported them.

    @property
    def kubelet(self) -> Kubelet:
        """The parts of the present kubelet, for kubeplug's own tools."""
        if self._held is None:
            raise KubeplugError("the node has not started; use it in an `async with` block")
        return self._held.value

    @property
    def capacity(self) -> dict[str, int]:
        """A resource that was once here stays, with 0."""
        return {
            name: self.slices.capacity[name] if self.is_dra(name) else self._stock(name)[0]
            for name in self._resources()
        }

    @property
    def allocatable(self) -> dict[str, int]:
        """The healthy devices, held or not. Under DRA, those that are published with no taint."""
        return {
            name: self.slices.allocatable[name] if self.is_dra(name) else self._stock(name)[1]
            for name in self._resources()
        }

    def is_dra(self, resource: str) -> bool:
        """As for the scheduler, a device plugin with healthy devices comes first."""
        return bool(self.slices.capacity[resource]) and not self._stock(resource)[1]

    def _stock(self, resource: str) -> tuple[int, int]:
        stock = self.kubelet.devices.ledger.stocks.get(resource)
        return (stock.capacity, len(stock.healthy)) if stock else (0, 0)

    def _resources(self) -> list[str]:
        return sorted({*self._context.resources, *self.slices.capacity})

    @property
    def pods(self) -> list[Pod]:
        return [self.pod(key) for key in self._pods]

    def pod(self, pod: Pod | str) -> Pod:
        """The pod as it is now. Outside the default namespace, its name is `NAMESPACE/NAME`."""
        return self._record(pod).snapshot(self.kubelet.devices.ledger, self.kubelet.drivers.health)

    def _record(self, pod: Pod | str) -> PodRecord:
        key = pod.key if isinstance(pod, Pod) else pod.removeprefix(f"{DEFAULT_NAMESPACE}/")
        if key not in self._pods:
            raise KubeplugError(f"there is no pod {key!r}; the node has {', '.join(self._pods) or 'none'}")
        return self._pods[key]

    @property
    def events(self) -> Sequence[Event]:
        return list(self.timeline.events)

    @property
    def calls(self) -> Sequence[Call]:
        return list(self.timeline.calls)

    @property
    def registrations(self) -> Sequence[Endpoint]:
        """Every device plugin's attempt, refused ones too, oldest first and across restarts."""
        return list(self._registrations)

    def endpoint(self, resource: str) -> Endpoint:
        """The connection that gets this resource's calls."""
        return self.kubelet.devices.usable_endpoint(resource)

    # DRA.

    @property
    def dra_registrations(self) -> Sequence[DraEndpoint]:
        """Every accepted one, oldest first and across restarts."""
        return list(self._dra_registrations)

    def dra_endpoint(self, driver: str) -> DraEndpoint:
        """The connection that gets this driver's calls."""
        return self.kubelet.drivers.endpoint(driver)

    @property
    def published(self) -> Sequence[PublishedDevice]:
        return self.slices.devices

    @property
    def allocated(self) -> set[tuple[str, str, str]]:
        """The driver, pool and name of each device that is reserved for one of the node's pods."""
        return {device for record in self._pods.values() for device in record.allocated}

    # Waiting.

    async def wait_for(self, condition: Callable[[], T], timeout: float | None = TIMEOUT, what: str = "") -> T:
        """Returns the first true value of `condition()`, which is tried after every change."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (result := condition()):
            for held in self._held, self._control:
                if held and held.task.done():
                    held.task.result()  # A crash of ours must not look like a slow plugin.
            if deadline is not None and time.monotonic() >= deadline:
                raise WaitTimeout(f"waited {timeout:g} s for {what or 'a condition'}\n{self._diagnosis()}")
            await self.timeline.changes.changed_from(self.timeline.changes.value, _RECHECK)
        return result

    async def wait_for_allocatable(
        self, resource: str, count: int | None = None, timeout: float | None = TIMEOUT
    ) -> None:
        """Waits for exactly `count` healthy devices, or by default for at least one, and for their DRA drivers."""

        def reached() -> bool:
            now = self.allocatable.get(resource, 0)
            drivers = {device.driver for device in self.published if resource_of(device) == resource}
            return (now > 0 if count is None else now == count) and all(map(self.kubelet.drivers.endpoints, drivers))

        await self.wait_for(reached, timeout, f"{'any' if count is None else count} of {resource} to be allocatable")

    def _diagnosis(self) -> str:
        now = time.monotonic()
        hanging = [call for call in self.calls if call.seconds is None and call.method not in _STREAMS]
        return "\n".join(
            [
                *(() if self.kubelet_running else ["the kubelet is stopped"]),
                f"capacity {self.capacity}, allocatable {self.allocatable}",
                *(f"{call.subject}: {call.method} has had no answer for {now - call.time:.1f} s" for call in hanging),
                "last events:",
                *(f"  {now - event.time:6.2f} s ago  {event}" for event in self.events[-10:]),
            ]
        )
