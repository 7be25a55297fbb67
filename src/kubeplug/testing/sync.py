"""The embedded node for plain test functions: every method blocks until it is done."""

import functools
import inspect
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from kubeplug.cluster.api import RESOURCE_CLAIMS, Object
from kubeplug.driver import Api, Driver, api_problem
from kubeplug.errors import KubeplugError
from kubeplug.model.device import Health
from kubeplug.model.grant import Claim
from kubeplug.model.labels import join_labels
from kubeplug.node import Node, Pod
from kubeplug.node.layout import short_temporary_directory
from kubeplug.node.node import TIMEOUT
from kubeplug.node.readiness import is_driver_ready, listing_endpoint
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import Serving, serve_drivers
from kubeplug.plugin.state import Phase
from kubeplug.scheduling.claims import is_reserved_for
from kubeplug.system.tasks import OpenBlock, hold, move_on_after
from kubeplug.testing.loop import LoopThread
from kubeplug.testing.stub import Devices, StubPlugin

if TYPE_CHECKING:
    from kubeplug.plugin.dra.plugin import DraPlugin

T = TypeVar("T")
P = ParamSpec("P")

_LONGEST_ROOT = 35  # Leaves room for a plugin's socket name within Linux's 107 bytes.


class ServedDriver:
    """Made by `SyncNode.serve`."""

    def __init__(self, loop: LoopThread, held: OpenBlock[Serving]) -> None:
        self._loop, self._held = loop, held

    def rescan(self) -> None:
        """Makes the driver discover again now. Wait for the effect on the node."""
        self._loop.get(self._held.value.inventories[0].rescan)

    def stop(self) -> None:
        self._loop.run(self._held.release)

    def _dra(self) -> "Sequence[DraPlugin]":
        return () if self._held.task.done() else self._held.value.dra

    def _is_listed(self, node: Node) -> bool:
        return self._held.task.done() or _has_caught_up(self._held.value, node)


@overload
def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]: ...
@overload
def _blocking(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]: ...
def _blocking(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method that runs `method` of `self._target` on the loop. A `timeout` defaults to `self.timeout`."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        bound = signature.bind(self._target, *arguments, **keywords)
        if "timeout" in signature.parameters:
            bound.arguments.setdefault("timeout", self.timeout)
        run = self._loop.run if inspect.iscoroutinefunction(method) else self._loop.get
        return run(lambda: method(*bound.args, **bound.kwargs))

    return call


class _FromNode(Generic[T]):
    """A property of `SyncNode` that is read on the loop."""

    def __init__(self, read: Callable[[Node], T]) -> None:
        self._read = read

    def __get__(self, node: "SyncNode", _owner: object = None) -> T:
        return self if node is None else node._loop.get(lambda: self._read(node._node))


class SyncStub:
    """Made by `SyncNode.stub`. Its methods are those of `StubPlugin`."""

    def __init__(self, loop: LoopThread, stub: StubPlugin) -> None:
        self._loop, self._target = loop, stub

    requests = _blocking(StubPlugin.requests)
    set_devices = _blocking(StubPlugin.set_devices)
    set_health = _blocking(StubPlugin.set_health)
    hang = _blocking(StubPlugin.hang)
    fail = _blocking(StubPlugin.fail)
    heal = _blocking(StubPlugin.heal)
    end_streams = _blocking(StubPlugin.end_streams)
    start = _blocking(StubPlugin.start)
    stop = _blocking(StubPlugin.stop)
    vanish = _blocking(StubPlugin.vanish)


class SyncNode:
    """What the `node` fixture gives. Outside pytest, use it in a `with` block. `settings` are those of `Node`."""

    root: Path

    def __init__(self, **settings: Any) -> None:
        self.timeout = TIMEOUT
        """Seconds after which any wait fails."""
        self._settings = settings
        self._served: list[ServedDriver] = []
        self._running = AsyncExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.root = Path(stack.enter_context(short_temporary_directory("kp", _LONGEST_ROOT)))
            self._node = self._target = Node(self.root, **self._settings)
            self._loop = LoopThread()
            stack.callback(self._close_loop)
            self._loop.run(lambda: self._running.enter_async_context(self._node))
            stack.callback(self._loop.run, self._running.aclose)
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        __tracebackhide__ = True
        self._closing.close()

    def _close_loop(self) -> None:
        if leaks := self._loop.close():
            advice = "cancel and await them in the driver's __aexit__"
            raise AssertionError("\n  ".join([f"tasks were left running; {advice}:", *leaks]))

    capacity = _FromNode(lambda node: node.capacity)
    allocatable = _FromNode(lambda node: node.allocatable)
    pods = _FromNode(lambda node: node.pods)
    events = _FromNode(lambda node: node.events)
    calls = _FromNode(lambda node: node.calls)
    slices = _FromNode(lambda node: node.slices.objects)
    """The node's ResourceSlices, as in resource.k8s.io/v1."""

    pod = _blocking(Node.pod)
    admit = _blocking(Node.admit)
    submit = _blocking(Node.submit)
    apply = _blocking(Node.apply)
    remove = _blocking(Node.remove)
    restart_container = _blocking(Node.restart_container)
    delete = _blocking(Node.delete)
    create_claim = _blocking(Node.create_claim)
    delete_claim = _blocking(Node.delete_claim)
    stop_kubelet = _blocking(Node.stop_kubelet)
    wait_for_allocatable = _blocking(Node.wait_for_allocatable)

    @property
    def plugin_directory(self) -> Path:
        """Where a device plugin in another process registers."""
        return self._node.layout.device_plugins

    @property
    def labels(self) -> dict[str, str]:
        """What the drivers of `serve` would have the Node labelled with."""
        running = [each._held.value.inventories[0] for each in self._served if not each._held.task.done()]
        return join_labels((each.driver.name, each.snapshot.value.labels) for each in running).labels

    def recent_events(self) -> str:
        # Not by way of the loop, which the failing test may have blocked.
        events, now = self._node.timeline.events.copy(), time.monotonic()
        return "\n".join(f"{now - event.time:7.3f} s ago  {event}" for event in list(events)[-40:])

    def serve(
        self, driver: Driver | type[Driver], api: Api | str | None = None, *, device_metadata: bool = False
    ) -> ServedDriver:
        """Returns once the node has the driver's devices, or at once if the kubelet is stopped.

        By default it is a device plugin, unless it supports only DRA.
        """
        __tracebackhide__ = True
        instance = driver() if isinstance(driver, type) else driver
        chosen = Api(api) if api else Api.DRA if api_problem(instance, Api.DEVICE_PLUGIN) else Api.DEVICE_PLUGIN
        node, paths = self._node, KubeletPaths.under(self.root)
        if chosen is Api.DRA:
            from kubeplug.plugin.dra.declared import declared_classes

            classes = self._loop.run(lambda: declared_classes(instance)) or ()
            self._loop.get(lambda: node.add_classes(instance.name, classes))
        block = serve_drivers(
            [(instance, chosen)], paths, node_name=node.node_name, cluster=node.cluster, device_metadata=device_metadata
        )
        held = self._loop.run(lambda: hold(block))
        self._running.push_async_callback(held.release)
        self._served.append(served := ServedDriver(self._loop, held))
        self._wait_for_drivers()
        snapshot = held.value.inventories[0].snapshot.value
        if not snapshot.devices and (problem := snapshot.failure or "; ".join(snapshot.rejections)):
            raise KubeplugError(f"{instance.name} offers no device: {problem}")
        return served

    def stub(self, resource: str = "example.com/stub", devices: Devices = 2, **script: Any) -> SyncStub:
        """Starts a `StubPlugin`, and returns once the node has its list."""
        __tracebackhide__ = True
        stub = StubPlugin(self.root, resource, devices, **script)
        self._loop.run(lambda: self._running.enter_async_context(stub))
        self.wait_for(
            lambda: any(endpoint.lists for endpoint in self._node.registrations if endpoint.path == stub.socket),
            what=f"the list of {resource}",
        )
        return SyncStub(self._loop, stub)

    def wait_for(self, condition: Callable[[], T], timeout: float | None = None, what: str = "") -> T:
        __tracebackhide__ = True
        return self._loop.run(
            lambda: self._node.wait_for(condition, self.timeout if timeout is None else timeout, what)
        )

    def wait_for_health(self, pod: Pod | str, health: str) -> None:
        """Waits until the pod's status shows `health` for one of its devices, or `Healthy` for all."""
        __tracebackhide__ = True

        def reached() -> bool:
            shown = {device.health for container in self.pod(pod).containers for device in container.devices}
            return shown == {health} if health == "Healthy" else health in shown

        self.wait_for(reached, what=f"the pod's devices to be {health}")

    def device_status(self, holder: Pod | Claim) -> list[Object]:
        """Returns `status.devices` of a claim, or of all of a pod's, once the drivers of `serve` have written it."""
        __tracebackhide__ = True

        async def read() -> list[Object]:
            async with move_on_after(self.timeout):
                for plugin in (each for served in self._served for each in served._dra()):
                    await plugin.preparer.status_due.until(lambda due: not due)
            claims = (await self._node.cluster.list(RESOURCE_CLAIMS, namespace=holder.namespace)).items
            own = (c for c in claims if c["metadata"]["uid"] == holder.uid or is_reserved_for(c, holder.uid))
            return [entry for claim in own for entry in claim.get("status", {}).get("devices", ())]

        return self._loop.run(read)

    def restart(self) -> None:
        """Restarts the kubelet, and waits until the drivers of `serve` are back."""
        __tracebackhide__ = True
        self._loop.run(lambda: self._node.restart(self.timeout))
        self._wait_for_drivers()

    def reboot(self, admission_delay: float | None = None) -> None:
        __tracebackhide__ = True
        self._loop.run(lambda: self._node.reboot(admission_delay, self.timeout))
        self._wait_for_drivers()
        self._loop.run(
            lambda: self._node.wait_for_pods(self.timeout)
        )  # A DRA driver's return gives its pods another try.

    def start_kubelet(self) -> None:
        self._loop.run(self._node.start_kubelet)
        self._wait_for_drivers()

    def _wait_for_drivers(self) -> None:
        __tracebackhide__ = True
        if self._node.kubelet_running:
            self.wait_for(lambda: all(each._is_listed(self._node) for each in self._served), what="the drivers' lists")


def _has_caught_up(serving: Serving, node: Node) -> bool:
    """Whether the node has what the one driver of `serving` has discovered."""
    snapshot, states = serving.inventories[0].snapshot.value, serving.states()
    if not snapshot.attempted:
        return False
    if serving.dra:
        return _is_published(serving.dra[0], node)
    return all(
        resource in states and states[resource].phase is not Phase.WAITING and listing_endpoint(node, resource)
        for resource in {device.resource for device in snapshot.devices}
    )


def _is_published(plugin: "DraPlugin", node: Node) -> bool:
    if plugin.state.phase is Phase.STANDBY:
        return True
    pool = plugin.pool.value
    published = {device.key[2] for device in node.published if device.driver == plugin.name}
    expected = {
        name
        for name, entry in pool.catalog.entries.items()
        if entry.device.health is Health.HEALTHY and not entry.device.counters and name not in pool.withheld
    }
    return (
        plugin.state.phase is Phase.REGISTERED
        and is_driver_ready(node, plugin.name)
        and any(found["spec"]["driver"] == plugin.name for found in node.slices.objects)
        and node.slices.complete
        and expected <= published <= pool.catalog.entries.keys()
    )
