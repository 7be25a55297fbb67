"""The embedded node for plain test functions: every method blocks until it is done."""

import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

from kubeplug.cluster.api import Object
from kubeplug.driver import Api, Driver, api_problem
from kubeplug.errors import KubeplugError
from kubeplug.model.grant import Claim
from kubeplug.node import Call, Event, Node, Pod, Request
from kubeplug.node.manifests.pod_like import PodLike
from kubeplug.node.node import TIMEOUT
from kubeplug.node.pods import DEFAULT_NAMESPACE
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import Serving, serve_drivers
from kubeplug.system.lifetime import Held, hold
from kubeplug.testing.loop import LoopThread
from kubeplug.testing.readiness import is_listed
from kubeplug.testing.stub import Devices, StubPlugin

T = TypeVar("T")

_LONGEST_TEMPORARY_DIRECTORY = 24  # Leaves room for a plugin's socket name within Linux's 107 bytes.


class ServedDriver:
    """Made by `SyncNode.serve`."""

    def __init__(self, loop: LoopThread, held: Held[Serving]) -> None:
        self._loop, self._held = loop, held

    def rescan(self) -> None:
        """Makes the driver discover again now. Wait for the effect on the node."""
        self._loop.get(self._held.value.inventories[0].rescan)

    def stop(self) -> None:
        self._loop.run(self._held.release)

    def _is_listed(self, node: Node) -> bool:
        return self._held.task.done() or is_listed(self._held.value, node)


class SyncStub:
    """Made by `SyncNode.stub`. Its methods are those of `StubPlugin`."""

    def __init__(self, loop: LoopThread, stub: StubPlugin) -> None:
        self._loop, self._stub = loop, stub

    def requests(self, method: str) -> list[Any]:
        return self._loop.get(lambda: self._stub.requests(method))

    def set_devices(self, devices: Devices) -> None:
        self._loop.get(lambda: self._stub.set_devices(devices))

    def set_health(self, id: str, health: str) -> None:
        self._loop.get(lambda: self._stub.set_health(id, health))

    def hang(self, method: str) -> None:
        self._loop.get(lambda: self._stub.hang(method))

    def fail(self, method: str, message: str = "scripted failure") -> None:
        self._loop.get(lambda: self._stub.fail(method, message))

    def heal(self, method: str) -> None:
        self._loop.get(lambda: self._stub.heal(method))

    def end_streams(self) -> None:
        self._loop.get(self._stub.end_streams)

    def start(self) -> None:
        self._loop.run(self._stub.start)

    def stop(self) -> None:
        self._loop.run(self._stub.stop)

    def vanish(self) -> None:
        self._loop.run(self._stub.vanish)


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
        short_enough = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_DIRECTORY
        with ExitStack() as stack:
            directory = tempfile.TemporaryDirectory(prefix="kp", dir=None if short_enough else "/tmp")
            self.root = Path(stack.enter_context(directory))
            self._node = Node(self.root, **self._settings)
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

    @property
    def plugin_directory(self) -> Path:
        """For a plugin in another process."""
        return self._node.layout.device_plugins

    @property
    def capacity(self) -> dict[str, int]:
        return self._loop.get(lambda: self._node.capacity)

    @property
    def allocatable(self) -> dict[str, int]:
        return self._loop.get(lambda: self._node.allocatable)

    @property
    def pods(self) -> list[Pod]:
        return self._loop.get(lambda: self._node.pods)

    @property
    def events(self) -> Sequence[Event]:
        return self._loop.get(lambda: self._node.events)

    @property
    def calls(self) -> Sequence[Call]:
        return self._loop.get(lambda: self._node.calls)

    @property
    def slices(self) -> Sequence[Object]:
        """The node's ResourceSlices, as in resource.k8s.io/v1."""
        return self._loop.get(lambda: self._node.slices.objects)

    def pod(self, pod: Pod | str) -> Pod:
        return self._loop.get(lambda: self._node.pod(pod))

    def recent_events(self) -> str:
        # Not by way of the loop, which the failing test may have blocked.
        events, now = self._node.timeline.events.copy(), time.monotonic()
        return "\n".join(f"{now - event.time:7.3f} s ago  {event}" for event in list(events)[-40:])

    def serve(self, driver: Driver | type[Driver], api: Api | str | None = None) -> ServedDriver:
        """Returns once the node has the driver's devices, or at once if the kubelet is stopped.

        By default it is a device plugin, unless it supports only DRA.
        """
        __tracebackhide__ = True
        instance = driver() if isinstance(driver, type) else driver
        chosen = Api(api) if api else Api.DRA if api_problem(instance, Api.DEVICE_PLUGIN) else Api.DEVICE_PLUGIN
        node, paths = self._node, KubeletPaths.under(self.root)
        block = serve_drivers([(instance, chosen)], paths, node_name=node.node_name, cluster=node.cluster)
        held = self._run(lambda: hold(block))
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
        self._run(lambda: self._running.enter_async_context(stub))
        self.wait_for(
            lambda: any(endpoint.lists for endpoint in self._node.registrations if endpoint.path == stub.socket),
            what=f"the list of {resource}",
        )
        return SyncStub(self._loop, stub)

    def wait_for(self, condition: Callable[[], T], timeout: float | None = None, what: str = "") -> T:
        __tracebackhide__ = True
        return self._run(lambda: self._node.wait_for(condition, self.timeout if timeout is None else timeout, what))

    def wait_for_allocatable(self, resource: str, count: int | None = None) -> None:
        __tracebackhide__ = True
        self._run(lambda: self._node.wait_for_allocatable(resource, count, self.timeout))

    def wait_for_health(self, pod: Pod | str, health: str) -> None:
        """Waits until the pod's status shows `health` for one of its devices, or `Healthy` for all."""
        __tracebackhide__ = True

        def reached() -> bool:
            shown = {device.health for container in self.pod(pod).containers for device in container.devices}
            return shown == {health} if health == "Healthy" else health in shown

        self.wait_for(reached, what=f"the pod's devices to be {health}")

    def admit(self, pod: PodLike, name: str | None = None) -> Pod:
        __tracebackhide__ = True
        return self._run(lambda: self._node.admit(pod, name, self.timeout))

    def submit(self, pod: PodLike, name: str | None = None) -> Pod:
        return self._loop.get(lambda: self._node.submit(pod, name))

    def restart_container(self, pod: Pod | str, container: str | None = None) -> Pod:
        __tracebackhide__ = True
        return self._run(lambda: self._node.restart_container(pod, container, self.timeout))

    def delete(self, pod: Pod | str, *, force: bool = False) -> None:
        __tracebackhide__ = True
        self._run(lambda: self._node.delete(pod, self.timeout, force=force))

    def create_claim(self, name: str, *requests: Request, namespace: str = DEFAULT_NAMESPACE) -> Claim:
        """For pods to share: `admit(claim)`."""
        __tracebackhide__ = True
        return self._run(lambda: self._node.create_claim(name, *requests, namespace=namespace))

    def delete_claim(self, claim: Claim) -> None:
        self._run(lambda: self._node.delete_claim(claim))

    def restart(self) -> None:
        """Restarts the kubelet, and waits until the drivers of `serve` are back."""
        __tracebackhide__ = True
        self._run(lambda: self._node.restart(self.timeout))
        self._wait_for_drivers()

    def reboot(self, admission_delay: float | None = None) -> None:
        __tracebackhide__ = True
        self._run(lambda: self._node.reboot(admission_delay, self.timeout))
        self._wait_for_drivers()
        self._run(lambda: self._node.wait_for_pods(self.timeout))  # A DRA driver's return gives its pods another try.

    def stop_kubelet(self) -> None:
        self._run(self._node.stop_kubelet)

    def start_kubelet(self) -> None:
        self._run(self._node.start_kubelet)
        self._wait_for_drivers()

    def _wait_for_drivers(self) -> None:
        __tracebackhide__ = True
        if self._node.kubelet_running:
            self.wait_for(lambda: all(each._is_listed(self._node) for each in self._served), what="the drivers' lists")

    def _run(self, function: Callable[[], Awaitable[T]]) -> T:
        __tracebackhide__ = True
        try:
            return self._loop.run(function)
        except KubeplugError as error:
            raise error.with_traceback(None) from None  # The message says it all, and the frames are asyncio's.
