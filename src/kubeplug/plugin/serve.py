"""Serves drivers to a kubelet: the whole of `kubeplug run`, as a block."""

import asyncio
import socket
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from kubeplug.driver import Api, Driver, api_problem, give_state_directory
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.names import DNS_SUBDOMAIN
from kubeplug.plugin import counters
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.deviceplugin.plugin import DevicePlugin, serve_device_plugin
from kubeplug.plugin.deviceplugin.registration import check_plugin_directory
from kubeplug.plugin.holdings.account import Account
from kubeplug.plugin.holdings.podresources import PodResources
from kubeplug.plugin.inventory.discovery import Discovery
from kubeplug.plugin.inventory.inventory import Inventory, run_inventory
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.retirement import Retirement
from kubeplug.plugin.state import Phase, State
from kubeplug.plugin.timers import Timers
from kubeplug.system.containment import keep_trying
from kubeplug.system.latest import Latest
from kubeplug.system.tasks import OpenBlock, Spawn, background, hold, move_on_after

if TYPE_CHECKING:  # A process that serves only device plugins loads none of this.
    from kubeplug.cluster.api import Cluster
    from kubeplug.plugin.dra.plugin import DraPlugin
    from kubeplug.plugin.labels.publisher import LabelPublisher, Target

T = TypeVar("T")


@dataclass(eq=False)
class _Served:
    driver: Driver
    api: Api
    inventory: OpenBlock[Inventory]
    dra: "OpenBlock[DraPlugin] | None" = None


class Serving:
    """Made by `serve_drivers`."""

    def __init__(
        self,
        context: PluginContext,
        node_name: str | None,
        connect: Callable[[], Awaitable["Cluster"]],
        device_plugin: DevicePlugin,
        inventory_tasks: Spawn,
        socket_tasks: Spawn,
    ) -> None:
        self._context = context
        self._node_name = node_name
        self._connect = connect
        self._inventory_tasks = inventory_tasks
        self._socket_tasks = socket_tasks
        self._served: list[_Served] = []
        self._device_plugin = device_plugin
        self._retirement = Retirement(
            context, connect, partial(own_node_name, node_name), lambda: self.inventories, socket_tasks
        )
        self.cluster: Cluster | None = None
        """Our connection, where Events are written."""
        self.config_problem: Latest[str | None] = Latest(None)
        """Why the config on disk is not the one in use."""
        self.has_unloaded = Latest(False)
        """Whether the config has a driver whose code did not load. Its labels are then not withdrawn."""
        self._inventories: Latest[Sequence[Inventory]] = Latest([])
        self._labellers: list[LabelPublisher] = []
        self.pod_resources = context.pod_resources
        self.account = context.account
        self.account.is_settled = lambda: (
            bool(self._served) and all(each.snapshot.value.attempted for each in self.inventories)
        )

    @property
    def inventories(self) -> Sequence[Inventory]:
        return self._inventories.value

    @property
    def dra(self) -> Sequence["DraPlugin"]:
        return [served.dra.value for served in self._served if served.dra]

    def states(self) -> dict[str, State]:
        """How each device plugin's resource, and each DRA driver, stands with the kubelet."""
        registrations = self._device_plugin.registrations.items()
        states = {name: each.state.value for name, each in registrations if not each.is_placeholder}
        return states | {plugin.name: plugin.state for plugin in self.dra}

    @property
    def retired(self) -> Collection[str]:
        """The DRA drivers that are not in the config, and have claims or another instance on this node."""
        return self._retirement.names

    async def report_events(self) -> None:
        """Connects to the API server, if that is not done yet, and writes Events from now on. Raises `ConfigError`."""
        from kubeplug.plugin.events import EventReporter

        def is_standby(plugin: str) -> bool:
            return (state := self.states().get(plugin)) is not None and state.phase is Phase.STANDBY

        node, cluster = own_node_name(self._node_name), await self._connect()
        if self.cluster is None:
            self.cluster = cluster
            reporter = EventReporter(self._context, self.cluster, node, self.config_problem, is_standby)
            self._socket_tasks(keep_trying("writing Events", reporter.run))

    @asynccontextmanager
    async def publishing_labels(
        self, *, file: Path | None = None, on_node: bool = False, release: str = ""
    ) -> AsyncIterator[None]:
        """Keeps the drivers' labels in a feature file, on the Node, or both, for a block. Raises `ConfigError`."""
        from kubeplug.plugin.labels.feature_file import FeatureFile
        from kubeplug.plugin.labels.publisher import LabelPublisher

        targets: list[Target] = [FeatureFile(file)] if file else []
        if on_node:
            from kubeplug.plugin.labels.node import NodeLabels

            targets.append(NodeLabels(await self._connect(), own_node_name(self._node_name), release or "default"))
        self._labellers = [
            LabelPublisher(target, self._inventories, self.has_unloaded, self._context.paths, self._context.timers)
            for target in targets
        ]
        async with background(*(keep_trying("publishing labels", each.run) for each in self._labellers)):
            yield

    def label_notes(self) -> list[str]:
        return list(dict.fromkeys(note for each in self._labellers for note in each.notes))

    def rejections(self) -> list[str]:
        """Says why each API leaves devices out."""
        of_dra = (f"{plugin.name}: {text}" for plugin in self.dra for text in plugin.pool.value.catalog.rejections)
        return [*(text for texts in self._device_plugin.rejections.values() for text in texts), *of_dra]

    def left_out(self) -> dict[str, tuple[int, int]]:
        """By resource, how many of the devices that were found the API cannot serve, and how many were found."""
        found, left_out = Counter[str](), Counter[str]()
        for served in self._served:
            has_rejections = (
                served.dra.value.pool.value.catalog.rejections
                if served.dra
                else any(self._device_plugin.rejections.values())
            )
            for device in served.inventory.value.snapshot.value.devices if has_rejections else ():
                found[device.resource] += 1
                left_out[device.resource] += not self.account.is_offered(device)
        return {resource: (count, found[resource]) for resource, count in left_out.items() if count}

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
        check_drivers(drivers)
        kept, removed = _match(drivers, self._served)
        wanted: list[_Served] = []
        successors: dict[_Served, Discovery] = {}
        async with AsyncExitStack() as undo:
            # Set the new instances up beside the old ones.
            for (driver, api), old in zip(drivers, kept, strict=True):
                give_state_directory(driver, self._context.paths.state_directory(driver.name, api))
                driver.served_through = api
                if old is None:
                    running = run_inventory(driver, self._context.timers)
                    wanted.append(_Served(driver, api, await _hold_undoably(running, self._inventory_tasks, undo)))
                    continue
                wanted.append(old)
                if old.driver is not driver:
                    successors[old] = old.inventory.value.start_instance(driver)
                    undo.callback(old.inventory.value.discard, successors[old])

            # Refuse the change if it would trade an instance that works for one that does not.
            for served in wanted:
                if served in successors:
                    await _require_no_worse(successors[served], [served])
                elif served not in self._served:
                    alike = [old for old in removed if type(old.driver) is type(served.driver)]
                    await _require_no_worse(served.inventory.value.current, alike)

            for served in wanted:
                await self._open_sockets(served, undo)
            undo.pop_all()

        # Nothing fails from here on.
        async with move_on_after(self._context.timers.successor):  # A resource may be moving between drivers.
            for served in wanted if removed else ():
                await served.inventory.value.first_snapshot()
        for served, successor in successors.items():
            served.driver = successor.driver
            served.inventory.value.hand_over(successor)
        self._served = wanted
        self._inventories.set([served.inventory.value for served in wanted])
        retiring = [(served.dra, served.inventory) for served in removed if served.dra]
        for plugin, _ in retiring:
            plugin.value.withdraw()
        self._device_plugin.serve([served.inventory.value for served in wanted if served.api is Api.DEVICE_PLUGIN])
        names = {served.driver.name for served in wanted if served.api is Api.DRA}
        self._retirement.serve_all_but(names | {plugin.value.name for plugin, _ in retiring})
        for started in self.dra:
            started.start()
        for served in removed:
            if served.dra and served.driver.name not in names:
                await self._retirement.retire(served.dra, served.inventory)
                continue
            if served.dra:
                await served.dra.release()
            await served.inventory.release()
        self._retirement.serve_all_but(names)

    async def _open_sockets(self, served: _Served, undo: AsyncExitStack) -> None:
        if served.api is Api.DEVICE_PLUGIN:
            check_plugin_directory(self._context.paths.plugin_directory)
        elif served.dra is None:
            from kubeplug.plugin.dra.plugin import serve_dra

            node = own_node_name(self._node_name)
            serving = serve_dra(served.driver.name, served.inventory.value, self._context, await self._connect(), node)
            served.dra = await _hold_undoably(serving, self._socket_tasks, undo)
            await self.report_events()


async def _require_no_worse(new: Discovery, replaced: Sequence[_Served]) -> None:
    """Raises if the set-up of `new` fails or hangs, while one of the instances that it replaces is set up."""
    if any(old.inventory.value.current.is_set_up for old in replaced):
        await new.set_up_tried.wait()
        if new.set_up_failure:
            raise KubeplugError(f"{new.driver.name}: {new.set_up_failure}")


async def _hold_undoably(block: AbstractAsyncContextManager[T], spawn: Spawn, undo: AsyncExitStack) -> OpenBlock[T]:
    held = await hold(block, spawn)
    undo.push_async_callback(held.release)
    return held


def _match(
    drivers: Sequence[tuple[Driver, Api]], running: Sequence[_Served]
) -> tuple[list[_Served | None], list[_Served]]:
    """Pairs each of `drivers` with the running one that it continues, if any. Also returns those left over."""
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
    timers: Timers | None = None,
    device_metadata: bool = False,
) -> AsyncIterator[Serving]:
    """Serves drivers for a block. Entering waits for neither them nor the kubelet; leaving removes the sockets first.

    DRA uses `cluster`, or else connects with `kubeconfig` or the pod's service account.
    """

    async def connect_once() -> "Cluster":
        nonlocal cluster
        async with connecting:
            if cluster is None:
                from kubeplug.cluster.http import connect

                cluster = await connections.enter_async_context(connect(kubeconfig, counters.API_REQUESTS))
            return cluster

    connecting = asyncio.Lock()
    timers = timers or Timers()
    pod_resources = PodResources(paths, timers)
    context = PluginContext(paths, timers, pod_resources, Account(paths, timers, pod_resources), device_metadata)
    async with (
        AsyncExitStack() as connections,
        background(
            keep_trying("following PodResources", pod_resources.run),
            keep_trying("keeping the account", context.account.run),
        ) as inventory_tasks,
        background() as socket_tasks,
    ):
        device_plugin = (await hold(serve_device_plugin(context), socket_tasks)).value
        serving = Serving(context, node_name, connect_once, device_plugin, inventory_tasks, socket_tasks)
        await serving.update(list(drivers))
        yield serving


def check_servable(drivers: Sequence[tuple[Driver, Api]], paths: KubeletPaths, node_name: str | None) -> None:
    """Raises the `ConfigError` that `serve_drivers` would raise on every machine, and opens nothing."""
    check_drivers(drivers)
    apis = {api for _, api in drivers}
    if Api.DEVICE_PLUGIN in apis:
        check_plugin_directory(paths.plugin_directory)
    if Api.DRA in apis and node_name:
        own_node_name(node_name)


def check_drivers(drivers: Sequence[tuple[Driver, Api]]) -> None:
    names = [driver.name for driver, api in drivers if api is Api.DRA]
    for driver, api in drivers:
        if problem := api_problem(driver, api):
            raise ConfigError(problem)
        if names.count(driver.name) > 1:
            raise ConfigError(f"two drivers are named {driver.name}, and DRA allows one; merge their entries")


def own_node_name(given: str | None) -> str:
    """Returns the Node's name, trimmed and in lower case, as the kubelet makes its own."""
    name = (given or socket.gethostname()).strip().lower()
    if not DNS_SUBDOMAIN.fullmatch(name):
        raise ConfigError(f"{name!r} is not a Node's name; set --node-name to what 'kubectl get nodes' shows")
    return name
