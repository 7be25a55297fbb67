"""Finds the DRA drivers that have claims on this node but are not in the config, and sees them to their end.

A process that finds none loads nothing of DRA.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import ExitStack, closing, suppress
from glob import escape
from typing import TYPE_CHECKING

from kubeplug.errors import ConfigError
from kubeplug.model.text import is_utf8
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.system.containment import keep_trying
from kubeplug.system.files import (
    list_directory,
)
from kubeplug.system.latest import Signal
from kubeplug.system.tasks import OpenBlock, Spawn, move_on_after
from kubeplug.system.watch import on_change

if TYPE_CHECKING:
    from kubeplug.cluster.api import Cluster
    from kubeplug.plugin.dra.plugin import DraPlugin
    from kubeplug.plugin.dra.retired import RetiredDriver


class Retirement:
    def __init__(
        self,
        context: PluginContext,
        connect: Callable[[], Awaitable["Cluster"]],
        node_name: Callable[[], str],
        inventories: Callable[[], Sequence[Inventory]],
        spawn: Spawn,
    ) -> None:
        self._context = context
        self._connect = connect
        self._node_name = node_name
        self._inventories = inventories
        self._spawn = spawn
        self._served: Collection[str] | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._locks_changed = Signal()

    @property
    def names(self) -> Collection[str]:
        return self._tasks.keys()

    def serve_all_but(self, served: Collection[str]) -> None:
        """Takes the names of the DRA drivers that the config has. The others' claims count once this returns."""
        if self._served is None:
            pattern = (
                f"{escape(os.fspath(self._context.paths.root))}/plugins/*/{self._context.paths.publisher_lock('').name}"
            )
            self._spawn(keep_trying("watching the DRA drivers", on_change, pattern, self._locks_changed.fire))
            self._spawn(
                keep_trying("looking for the claims of former drivers", self._locks_changed.on_change, self._look)
            )
        self._served = served
        for name in self._tasks.keys() & served:
            self._tasks.pop(name).cancel()
        self._locks_changed.fire()
        with suppress(OSError):  # The task looks again.
            self._look()

    async def retire(self, plugin: OpenBlock["DraPlugin"], inventory: OpenBlock[Inventory]) -> None:
        """Takes over a driver that a reload has removed, with its running instance, which has what `release` needs."""
        retired, closed = self._retired(plugin.value.name), asyncio.Event()
        retired.inventory = inventory.value

        self._start(retired, closed, inventory.release)
        await plugin.release()
        retired.asked_for = plugin.value.preparer.asked_for
        async with move_on_after(self._context.timers.successor):
            await retired.delete_slices(*await self._connection())
        closed.set()

    def _look(self) -> None:
        """Starts the drivers that need it. Raises `OSError` if it may have missed one."""
        paths, failures = self._context.paths, []
        with suppress(PermissionError):  # Then we cannot have written there either.
            for name in set(list_directory(paths.root / "plugins")) - self._tasks.keys() - set(self._served or ()):
                try:
                    if is_utf8(name) and self._has_claims_or_instance(name):
                        self._start(self._retired(name))
                except OSError as error:
                    failures += [] if isinstance(error, PermissionError) else [error]
        if failures:
            raise failures[0]

    def _has_claims_or_instance(self, name: str) -> bool:
        paths = self._context.paths
        files = list_directory(paths.plugin_data(name))
        claims = list_directory(paths.claims_directory(name)) if paths.devices_lock(name).name in files else ()
        markers = paths.publisher_lock(name).name, paths.served_marker(name).name
        return any(marker in files for marker in markers) or any(claim.endswith(".json") for claim in claims)

    def _retired(self, name: str) -> "RetiredDriver":
        from kubeplug.plugin.dra.retired import RetiredDriver

        return RetiredDriver(name, self._context, self._locks_changed)

    def _start(
        self,
        retired: "RetiredDriver",
        may_start: asyncio.Event | None = None,
        clean_up: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        def stand_in() -> Inventory | None:
            return next((each for each in self._inventories() if each.driver.name == retired.name), None)

        async def run() -> None:
            try:
                if may_start:
                    await may_start.wait()
                await keep_trying(f"{retired.name}: ending its claims", retired.run, self._connection, stand_in)
            finally:
                if clean_up:
                    await clean_up()

        def forget(task: asyncio.Task[None]) -> None:
            stack.close()
            if self._tasks.get(retired.name) is task:
                del self._tasks[retired.name]
            if not task.cancelled():
                self._context.account.review()

        stack = ExitStack()
        stack.enter_context(closing(retired.checkpoint))
        stack.enter_context(self._context.account.counting(retired.checkpoint))
        retired.checkpoint.has_news()
        self._context.account.is_outdated = True
        self._tasks[retired.name] = self._spawn(run())
        self._tasks[retired.name].add_done_callback(forget)

    async def _connection(self) -> tuple["Cluster", str]:
        from kubeplug.plugin.dra.retired import no_cluster

        try:
            return await self._connect(), self._node_name()
        except ConfigError:
            return no_cluster(), self._node_name()
