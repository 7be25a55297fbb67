"""A node with the plugin on it, which scenarios share for as long as both are sound.

One instance of the plugin runs at a time, except where a scenario asks for two: it may own a port, or hardware.
"""

import asyncio
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

from kubeplug.check.process import Process, run_process
from kubeplug.check.scenario import Fail, Skip, some
from kubeplug.check.settings import GENERATED_CDI, STATIC_CDI, CheckSettings
from kubeplug.cluster.api import Cluster
from kubeplug.node import Node, WaitTimeout
from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
from kubeplug.node.kubelet.dramanager.endpoint import DraEndpoint
from kubeplug.node.kubelet.pluginmanager import PluginInfo
from kubeplug.node.readiness import device_plugin_problem, listing_endpoint
from kubeplug.node.runtime.cdi import CdiError, resolve_cdi
from kubeplug.wire.dra_methods import PLUGIN_TYPE

_BETWEEN_STARTS = 1.2  # No kubelet starts two within a second, so a plugin may put the time in a file's name.


@dataclass(frozen=True)
class Environment:
    """What stays the same from one node to the next, so the plugin's command does too."""

    root: Path
    node_name: str
    kubeconfig: Path
    cluster: Cluster | None = None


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
        node = Node(root, kubelet_version=version, cluster=cluster, node_name=name)
        if self.settings.standard_paths:
            node.layout.static_cdi.mkdir(parents=True, exist_ok=True)
            node.layout.boot_id.write_text(f"{uuid4()}\n")
            with suppress(OSError):
                shutil.copytree(STATIC_CDI, node.layout.static_cdi, dirs_exist_ok=True)
        self.node = await self._stack.enter_async_context(node)
        self.needs_reset, self._next_launch = False, 0.0

    async def launch(self) -> Process:
        """Starts an instance, which becomes `process`. An earlier one is left as it is."""
        await asyncio.sleep(self._next_launch - time.monotonic())
        self._next_launch = time.monotonic() + _BETWEEN_STARTS
        launch = self.settings.launch(self.node.layout, self.environment.node_name, self.environment.kubeconfig)
        self.note("starting the plugin")
        self.process = await self._stack.enter_async_context(run_process(launch, self._note_end))
        self._instances.append(self.process)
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
        if self.needs_reset or self.process.ended or self.missing():
            await self.reset()
            await self.launch()
            await self.wait(lambda: self.process.ended or not self.missing(), self.timeouts.start)
            if self.process.ended or self.missing():
                self._starts_again = False
                raise Fail(f"it started once, but not again on a new node: {self.trouble()}")

    def note(self, text: str) -> None:
        self.node.timeline.note("check", text)

    async def wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        try:
            await self.node.wait_for(condition, self.timeouts.wait if seconds is None else seconds)
        except WaitTimeout:
            return False
        return True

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

    def locate(self, path: str | Path) -> Path:
        return self.settings.locate(path, self.node.layout)

    def unresolved(self, cdi_names: Iterable[str]) -> list[str]:
        """Says why a runtime would refuse these CDI names, if it would."""
        layout = self.node.layout
        directories = dict.fromkeys(
            [self.locate(STATIC_CDI), self.locate(GENERATED_CDI), layout.static_cdi, layout.cdi]
        )
        try:
            resolve_cdi(sorted(cdi_names), *directories)
        except CdiError as error:
            return [str(error)]
        return []
