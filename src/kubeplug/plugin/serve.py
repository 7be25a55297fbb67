"""Serves drivers to a kubelet: the whole of `kubeplug run`, as a block."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from kubeplug.driver import Api, Driver, api_problem
from kubeplug.errors import ConfigError
from kubeplug.plugin import counters
from kubeplug.plugin.deviceplugin.plugin import DevicePlugin, serve_device_plugin
from kubeplug.plugin.inventory.inventory import Inventory, run_inventory
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.state import State
from kubeplug.system.lifetime import Held, hold
from kubeplug.system.tasks import Spawn, background

if TYPE_CHECKING:  # A process that serves only device plugins loads none of this.
    from kubeplug.cluster.api import Cluster
    from kubeplug.plugin.dra.plugin import DraPlugin

T = TypeVar("T")

_SUCCESSOR_PATIENCE = 2.0


@dataclass(eq=False)
class _Served:
    driver: Driver
    api: Api
    inventory: Held[Inventory]
    dra: "Held[DraPlugin] | None" = None


class Serving:
    """Made by `serve_drivers`."""

    def __init__(
        self,
        paths: KubeletPaths,
        node_name: str | None,
        connect: Callable[[], Awaitable["Cluster"]],
        inventory_tasks: Spawn,
        socket_tasks: Spawn,
    ) -> None:
        self._paths = paths
        self._node_name = node_name
        self._connect = connect
        self._inventory_tasks = inventory_tasks
        self._socket_tasks = socket_tasks
        self._served: list[_Served] = []
        self._device_plugin: DevicePlugin | None = None

    @property
    def inventories(self) -> Sequence[Inventory]:
        return [served.inventory.value for served in self._served]

    @property
    def dra(self) -> Sequence["DraPlugin"]:
        return [served.dra.value for served in self._served if served.dra]

    def states(self) -> dict[str, State]:
        """How each device plugin's resource, and each DRA driver, stands with the kubelet."""
        registrations = self._device_plugin.registrations if self._device_plugin else {}
        states = {name: registration.state.value for name, registration in registrations.items()}
        return states | {plugin.name: plugin.state for plugin in self.dra}

    def describe(self) -> str:
        return "serving " + ", ".join(f"{served.driver.name} ({served.api})" for served in self._served)

    async def discovered(self) -> None:
        """Waits for every driver's first discovery. It waits for neither a kubelet nor an API server."""
        for inventory in self.inventories:
            await inventory.first_snapshot()

    async def update(self, drivers: Sequence[tuple[Driver, Api]]) -> None:
        """Serves exactly `drivers` from now on, or raises and changes nothing.

        A new instance of a driver that is being served takes over its sockets, so nothing registers again.
        """
        _check(drivers)
        for driver, api in drivers:
            driver.state_directory = self._paths.state_directory(driver.name, api)
        kept, removed = _match(drivers, self._served)
        async with AsyncExitStack() as undo:
            wanted = [old or await self._start(*new, undo) for new, old in zip(drivers, kept, strict=True)]
            plain = [served.inventory.value for served in wanted if served.api is Api.DEVICE_PLUGIN]
            if plain and self._device_plugin is None:
                self._device_plugin = (await hold(serve_device_plugin([], self._paths), self._socket_tasks)).value
            undo.pop_all()
        with suppress(TimeoutError):  # A resource may be moving from one driver to another.
            async with asyncio.timeout(_SUCCESSOR_PATIENCE):
                for served in wanted if removed else ():
                    await served.inventory.value.first_snapshot()
        for served, (driver, _) in zip(wanted, drivers, strict=True):
            if served.driver is not driver:
                served.driver = driver
                served.inventory.value.replace_driver(driver)
        self._served = wanted
        if self._device_plugin:
            self._device_plugin.serve(plain)
        for served in removed:
            if served.dra:
                if all(plugin.name != served.driver.name for plugin in self.dra):
                    served.dra.value.warn_of_stranded_pods()
                await served.dra.release()
            await served.inventory.release()

    async def _start(self, driver: Driver, api: Api, undo: AsyncExitStack) -> _Served:
        served = _Served(driver, api, await _hold_undoably(run_inventory(driver), self._inventory_tasks, undo))
        if api is Api.DRA:
            from kubeplug.plugin.dra.plugin import serve_dra

            node = _node_name(self._node_name)
            serving = serve_dra(served.inventory.value, self._paths, await self._connect(), node)
            served.dra = await _hold_undoably(serving, self._socket_tasks, undo)
        return served


async def _hold_undoably(block: AbstractAsyncContextManager[T], spawn: Spawn, undo: AsyncExitStack) -> Held[T]:
    held = await hold(block, spawn)
    undo.push_async_callback(held.release)
    return held


def _match(
    drivers: Sequence[tuple[Driver, Api]], running: Sequence[_Served]
) -> tuple[list[_Served | None], list[_Served]]:
    """For each of `drivers`, what it continues, if anything; and what is left over."""
    kept = [next((old for old in running if old.driver is driver and old.api is api), None) for driver, api in drivers]
    left = [old for old in running if old not in kept]
    for index, (driver, api) in enumerate(drivers):
        alike = (
            old for old in left if (type(old.driver), old.driver.name, old.api) == (type(driver), driver.name, api)
        )
        if kept[index] is None and (predecessor := next(alike, None)):
            kept[index] = predecessor
            left.remove(predecessor)
    return kept, left


@asynccontextmanager
async def serve_drivers(
    drivers: Iterable[tuple[Driver, Api]],
    paths: KubeletPaths,
    *,
    node_name: str | None = None,
    kubeconfig: Path | None = None,
    cluster: "Cluster | None" = None,
) -> AsyncIterator[Serving]:
    """Entering waits for neither the drivers nor the kubelet. Leaving removes the sockets first.

    DRA uses `cluster`, or else connects with `kubeconfig` or the pod's service account.
    """

    async def connect_once() -> "Cluster":
        nonlocal cluster
        if cluster is None:
            from kubeplug.cluster.http import connect

            cluster = await connections.enter_async_context(connect(kubeconfig, counters.API_REQUESTS))
        return cluster

    async with AsyncExitStack() as connections, background() as inventory_tasks, background() as socket_tasks:
        serving = Serving(paths, node_name, connect_once, inventory_tasks, socket_tasks)
        await serving.update(list(drivers))
        yield serving


def _check(drivers: Sequence[tuple[Driver, Api]]) -> None:
    names = [driver.name for driver, api in drivers if api is Api.DRA]
    for driver, api in drivers:
        if problem := api_problem(driver, api):
            raise ConfigError(problem)
        if names.count(driver.name) > 1:
            raise ConfigError(f"two drivers are named {driver.name}, and DRA allows one; merge their entries")


def _node_name(given: str | None) -> str:
    """Trimmed and in lower case, as the kubelet makes its own."""
    name = (given or socket.gethostname()).strip().lower()
    if len(name) > 253 or not all(re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", part) for part in name.split(".")):
        raise ConfigError(f"{name!r} is not a Node's name; set --node-name to what 'kubectl get nodes' shows")
    return name
