"""A node with the plugin on it, which scenarios share for as long as both are sound.

One instance of the plugin runs at a time, except where a scenario asks for two: it may own a port, or hardware.
"""

import asyncio
import shutil
import time
from collections.abc import Callable, Collection, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID, uuid4

from kubeplug.check.clock import Clock
from kubeplug.check.process import Process, run_process
from kubeplug.check.runtime import Runtime
from kubeplug.check.scenario import Fail, Skip, some
from kubeplug.check.settings import STATIC_CDI, CheckSettings
from kubeplug.cluster.api import Cluster
from kubeplug.node import Call, Node
from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
from kubeplug.node.kubelet.dramanager.endpoint import DraEndpoint
from kubeplug.node.kubelet.pluginmanager import PluginInfo
from kubeplug.node.layout import Layout
from kubeplug.node.readiness import device_plugin_problem, listing_endpoint
from kubeplug.system.tasks import first_of
from kubeplug.wire.dra_methods import PLUGIN_TYPE
from kubeplug.wire.rpc import Reply, Request, RpcError, Status, Unary

T = TypeVar("T")

_BETWEEN_STARTS = 1.2  # No kubelet starts two within a second, so a plugin may put the time in a file's name.


@dataclass(frozen=True)
class Environment:
    """What stays the same from one node to the next, so the plugin's command does too."""

    root: Path
    node_name: str
    kubeconfig: Path
    cluster: Cluster | None = None
    server_pids: Collection[int] = ()
    """Of an API server that the checker has started."""


class Harness:
    node: Node
    process: Process

    def __init__(self, settings: CheckSettings, environment: Environment) -> None:
        self.settings, self.timeouts, self.environment = settings, settings.timeouts, environment
        self.resources: dict[str, int] = {}
        """The healthy devices that the plugin listed at its first start, and so must bring back."""
        self.drivers: list[str] = []
        self.registered_early: set[str] = set()
        """Resources whose socket did not exist yet when `Register` named it."""
        self.startup = 0.0
        """Seconds that the first start took."""
        self.recovery: float | None = None
        self.needs_reset = False
        self.failed: set[str] = set()
        """The scenarios so far, so that a later one need not blame the plugin twice."""
        self.findings: dict[object, Any] = {}
        """Measurements that several scenarios judge."""
        self.last_scenario = ""
        self.lapses: list[str] = []
        """Each time that the plugin was found to have stopped serving with nothing done to it."""
        self.clock = Clock(
            lambda: [pid for one in self._instances for pid in one.pids],
            lambda: self.node.timeline.changes.value,
            environment.server_pids,
        )
        self._stack = AsyncExitStack()
        self._next_launch = 0.0
        self._instances: list[Process] = []
        self._starts_again = True
        self._dead_sockets: set[UUID] = set()

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def reset(self) -> None:
        """Replaces the node with a new one, on which no plugin runs."""
        await self.aclose()
        root = self.environment.root
        shutil.rmtree(root, ignore_errors=True)
        version, cluster, name = self.settings.kubelet_version, self.environment.cluster, self.environment.node_name
        specs = Runtime(self.settings, Layout(root)).cdi_directories
        node = Node(root, kubelet_version=version, cluster=cluster, node_name=name, cdi_directories=specs)
        if self.settings.standard_paths:
            node.layout.static_cdi.mkdir(parents=True, exist_ok=True)
            node.layout.boot_id.write_text(f"{uuid4()}\n")
            with suppress(OSError):
                shutil.copytree(STATIC_CDI, node.layout.static_cdi, dirs_exist_ok=True)
        self.node = node
        await self._stack.enter_async_context(node)
        self.needs_reset, self._next_launch = False, 0.0
        await self.wait_for_wipe()

    async def wait_for_wipe(self) -> None:
        """Waits until a new kubelet has deleted the slices, which the node itself does only for a moment."""
        await self.wait(self.node.kubelet.drivers.wiper.tried_at_start.is_set)

    async def launch(self) -> Process:
        """Starts an instance, which becomes `process`. An earlier one is left as it is."""
        await asyncio.sleep(self._next_launch - time.monotonic())
        self._next_launch = time.monotonic() + _BETWEEN_STARTS
        launch = self.settings.launch(self.node.layout, self.environment.node_name, self.environment.kubeconfig)
        self.note("starting the plugin")
        self.process = await self._stack.enter_async_context(run_process(launch, self._note_end))
        self._instances.append(self.process)
        self.clock.notice_new_process()
        return self.process

    async def wait_for_start(self, serving: Callable[[], bool] = bool) -> None:
        """Waits until a new instance serves, ends or is idle. Time alone cannot tell, as the machine may be busy."""

        def shows() -> bool:
            return self.process.ended or serving()

        await self.wait(shows, self.startup * 1.5 + 0.2)
        await self.wait(lambda: shows() or not (self.process.working or self.dialling()), self.timeouts.start)

    def _note_end(self, process: Process) -> None:
        self.note(f"the plugin {process.fate}")
        if all(instance.ended for instance in self._instances):
            self._dead_sockets |= {entry.token for entry in self.node.kubelet.plugins.actual.values()}

    async def kill(self) -> None:
        self.note("sending SIGKILL")
        self.process.kill()
        await self.node.wait_for(lambda: self.process.ended, None)

    async def terminate(self, process: Process) -> bool:
        """Sends SIGTERM and later SIGKILL, as the kubelet does. Returns whether SIGTERM was enough."""
        self.note("sending SIGTERM")
        process.terminate()
        obeyed = await self.wait(lambda: process.ended)
        process.kill()
        await self.node.wait_for(lambda: process.ended, None)
        return obeyed

    async def ensure_serving(self) -> None:
        """Makes sure that the plugin serves, on a new machine if a scenario has left this one in doubt."""
        if not self._starts_again:
            raise Skip("the plugin no longer starts")
        await self.look_for_lapse()
        if self.needs_reset:
            await self.reset()
            await self.launch()
            await self.wait(lambda: self.process.ended or not self.missing(), self.timeouts.start)
            if self.process.ended or self.missing():
                self._starts_again = False
                raise Fail(f"it started once, but not again on a new node: {self.trouble()}")

    async def look_for_lapse(self) -> None:
        """Notes it if the plugin has stopped serving by itself, which a new node would hide."""
        if self.needs_reset:
            return
        if not await self.wait(lambda: self.process.ended or not self.missing()) or self.process.ended:
            self.needs_reset = True
            self.lapses.append(f"some time after {self.last_scenario}, {self.trouble()}{self.last_words()}")

    def note(self, text: str) -> None:
        self.node.timeline.note("check", text)

    def last_words(self) -> str:
        return "".join(f"; its last line was: {line[:300]}" for line in self.process.output.lines(1))

    # Every limit is on `clock`.

    async def wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        limit, start = self.timeouts.wait if seconds is None else seconds, time.monotonic()
        met = False

        def over() -> bool:
            nonlocal met
            return (met := bool(condition())) or self.clock.has_passed(limit, start)

        await self.node.wait_for(over, None)
        return met

    async def within(self, seconds: float, method: str, call: Coroutine[Any, Any, T]) -> T:
        """Gives a gRPC call a deadline."""

        async def expire() -> T:
            await self.clock.sleep(seconds)
            raise RpcError(Status.DEADLINE_EXCEEDED, f"{method} got no answer in {seconds:g} s")

        return await first_of(call, expire())

    async def call(
        self, resource: str, method: Unary[Request, Reply], request: Request, seconds: float | None = None
    ) -> Reply:
        """Calls a device plugin."""
        answer = self.node.endpoint(resource).call(method, request)
        return await self.within(seconds or self.timeouts.wait, method.name, answer)

    def took(self, call: Call) -> float:
        return self.clock.between(call.time, call.time + (call.seconds or 0))

    # What the plugin serves now.

    def endpoint(self, resource: str) -> Endpoint | None:
        return listing_endpoint(self.node, resource)

    def dialling(self) -> bool:
        """Whether the kubelet is in the middle of a device plugin's registration."""
        return any(not (one.accepted or one.ended) for one in self.node.registrations)

    def allocatable(self) -> dict[str, int]:
        """The number of healthy devices by resource, of device plugins alone."""
        return {name: len(devices.healthy) for name, devices in self.node.kubelet.devices.state.resources.items()}

    def registered_drivers(self) -> dict[str, PluginInfo]:
        manager = self.node.kubelet.plugins
        return {
            entry.plugin.name: entry.plugin
            for path, entry in manager.actual.items()
            if entry.plugin.type == PLUGIN_TYPE
            and entry.token not in self._dead_sockets
            and path not in manager.busy
            and path not in manager.problems
        }

    def dra_endpoint(self, driver: str) -> DraEndpoint | None:
        """The running instance's endpoint. The node's own choice may still be a killed instance's."""
        plugin, endpoints = self.registered_drivers().get(driver), self.node.kubelet.drivers.endpoints(driver)
        return next((one for one in reversed(endpoints) if plugin and one.path == plugin.endpoint), None)

    async def unreachable_drivers(self) -> list[str]:
        """Waits for the drivers' endpoints, and says why any is not connected. Registration does not prove that."""

        def problems() -> list[str]:
            endpoints = {name: self.dra_endpoint(name) for name in self.drivers}
            return [
                f"{name}: {endpoint.problem if endpoint else 'it is not registered'}"
                for name, endpoint in endpoints.items()
                if not (endpoint and endpoint.connected)
            ]

        await self.wait(lambda: self.process.ended or not problems())
        return problems()

    def missing(self, since: float = 0.0) -> list[str]:
        """What is not served as at the first start. A device plugin must have registered after `since`."""
        drivers = self.registered_drivers()
        problems = (device_plugin_problem(self.node, name, count, since) for name, count in self.resources.items())
        return [*(f"{name} is not registered" for name in self.drivers if name not in drivers), *filter(None, problems)]

    def trouble(self, since: float = 0.0) -> str:
        return f"it {self.process.fate}" if self.process.ended else some(self.missing(since))

    def healthy(self, resource: str) -> list[str]:
        return list(self.node.kubelet.devices.state.listed(resource).healthy)

    def healthy_by_resource(self, least: int = 1) -> dict[str, list[str]]:
        """The healthy IDs of each resource that has at least so many. Skips the scenario if none has."""
        found = {name: ids for name in self.resources if len(ids := self.healthy(name)) >= least}
        if not found:
            raise Skip("no device is healthy" if least == 1 else f"no resource has {least} healthy devices")
        return found

    @property
    def runtime(self) -> Runtime:
        return Runtime(self.settings, self.node.layout)
