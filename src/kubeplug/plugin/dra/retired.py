"""Sees the claims of a DRA driver that this instance does not serve to their end. Without it, their pods cannot end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Set
from contextlib import AsyncExitStack, suppress
from typing import Any, NoReturn, cast

from kubeplug.cluster import api
from kubeplug.cluster.api import RESOURCE_SLICES, Cluster
from kubeplug.driver import Api, Driver, give_state_directory
from kubeplug.errors import KubeplugError
from kubeplug.model.text import name_some
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.dra.claims.checkpoint import Checkpoint
from kubeplug.plugin.dra.kubelet_claims import KubeletClaims
from kubeplug.plugin.dra.memory import DriverMemory
from kubeplug.plugin.dra.plugin import DraPlugin, serve_dra
from kubeplug.plugin.inventory.inventory import Inventory, run_inventory
from kubeplug.plugin.logs import DriverLog, claim_text
from kubeplug.system.latest import Signal
from kubeplug.system.locks import is_locked
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import background, first_of, move_on_after
from kubeplug.system.threads import in_daemon_thread

log = logging.getLogger(__name__)

_LOOKS_AFTER_AN_EVENT = 8


class _Absent(Driver):
    """Stands for a driver that cannot be made again. It has no hooks."""

    async def discover(self) -> list[Any]:
        return []


class _NoCluster:
    """Stands for an API server that we have no credentials for. An unprepare needs none."""

    def __getattr__(self, _: str) -> Callable[..., Awaitable[NoReturn]]:
        async def refuse(*_: object, **__: object) -> NoReturn:
            raise api.Unavailable("there are no credentials for the API server; set --kubeconfig")

        return refuse


class RetiredDriver:
    """While another instance holds the driver's lock, this only counts its claims. Else it answers the kubelet too."""

    def __init__(self, name: str, context: PluginContext, locks_changed: Signal) -> None:
        self.name = name
        self.checkpoint = Checkpoint(context.paths, name)
        self.inventory: Inventory | None = None
        """A running instance of the driver, if there is one at hand."""
        self.asked_for: Set[str] = frozenset()
        """Claims that the kubelet will want unprepared, though their prepare has left no record."""
        self._context = context
        self._kubelet_claims = KubeletClaims(context.paths, name)
        self._locks_changed = locks_changed
        self._log = DriverLog(log, name)

    async def run(
        self, connect: Callable[[], Awaitable[tuple[Cluster, str]]], stand_in: Callable[[], Inventory | None]
    ) -> None:
        """Returns when no claim is left, and nobody else serves the driver."""
        is_deregistered = False
        while True:
            await self._until_locked(False)
            self._context.account.refresh()
            self.checkpoint.read()
            if self.checkpoint.is_empty and not self.asked_for and not self._kubelet_claims.unanswered():
                if is_deregistered:
                    self._kubelet_claims.end()
                    return
                is_deregistered = await self._wait_for_deregistration()
                continue
            is_deregistered = False
            try:
                await self._answer(connect, stand_in)
            except KubeplugError as error:
                self._log.error(f"the pods of its claims cannot end: {error}")
                await asyncio.sleep(self._context.timers.forgotten_claims)

    async def _wait_for_deregistration(self) -> bool:
        """Returns False if another instance takes over. The kubelet records claims until it misses the socket."""
        async with move_on_after(self._context.timers.deregistration):
            await self._until_locked(True)
            return False
        return True

    async def delete_slices(self, cluster: Cluster, node: str, delay: float = 0) -> None:
        """Keeps the scheduler from allocating more. The kubelet deletes no slices of a driver that is registered."""
        await asyncio.sleep(delay)
        backoff = Backoff(0.5, 60.0)
        while not (locked := is_locked(self._context.paths.publisher_lock(self.name))):
            try:
                if self._kubelet_claims.has_successor():
                    return
                if locked is not None:  # Else they may be those of an instance that runs.
                    for found in (await cluster.list(RESOURCE_SLICES, fields=api.slices_of(node, self.name))).items:
                        with suppress(api.NotFound):
                            await cluster.delete(RESOURCE_SLICES, found["metadata"]["name"])
                    return
            except (api.ApiError, OSError) as error:
                if not backoff.attempts:
                    self._log.warning(f"its ResourceSlices stay, so new pods may be sent here in vain: {error}")
            await asyncio.sleep(backoff.next())

    async def _answer(
        self, connect: Callable[[], Awaitable[tuple[Cluster, str]]], stand_in: Callable[[], Inventory | None]
    ) -> None:
        async with AsyncExitStack() as stack:
            inventory = self.inventory or await self._recreate(stack, stand_in())
            cluster, node = await connect()
            serving = serve_dra(self.name, inventory, self._context, cluster, node, is_retired=True)
            plugin = await stack.enter_async_context(serving)
            plugin.preparer.asked_for |= self.asked_for
            plugin.start()
            names = name_some([claim_text(record.claim) for record in self.checkpoint.records()])
            self._log.info(f"it is no longer served through DRA, but answers until its claims are released: {names}")
            # If we serve it as a device plugin, nobody is restarting. And while that has nothing allocatable, a
            # scheduler with DRAExtendedResource serves a pod's limits from these slices, which we would never prepare.
            delay = 0 if stand_in() else self._context.timers.retired_slices
            async with background(self.delete_slices(cluster, node, delay)):
                await first_of(self._until_locked(True), self._until_released(plugin))
            self.asked_for = frozenset()
            async with move_on_after(self._context.timers.successor):
                await self.delete_slices(cluster, node)

    async def _recreate(self, stack: AsyncExitStack, stand_in: Inventory | None) -> Inventory:
        paths = self._context.paths
        try:
            driver = await in_daemon_thread(DriverMemory(paths, self.name).recreate_driver, "kubeplug-retired")
        except KubeplugError as error:
            if stand_in:
                return stand_in
            self._log.warning(f"its claims will be released without the driver's release hook, if it has one: {error}")
            driver = _Absent()
            driver.name = self.name
        give_state_directory(driver, paths.state_directory(self.name, Api.DRA))
        driver.served_through = Api.DRA
        return await stack.enter_async_context(run_inventory(driver, self._context.timers))

    async def _until_released(self, plugin: DraPlugin) -> None:
        while not self.checkpoint.is_empty or plugin.preparer.asked_for:
            await plugin.service.call_ended.changed_from(
                plugin.service.call_ended.value, self._context.timers.pod_resources_poll
            )
            self.checkpoint.has_news()
        backoff = Backoff(0.01, self._context.timers.pod_resources_poll)
        while self._kubelet_claims.any() and not self._kubelet_claims.has_successor():
            await asyncio.sleep(backoff.next())
        self._log.info("its last claim is released")

    async def _until_locked(self, wanted: bool) -> None:
        """Waits until another instance has taken the lock, or given it up. The kernel tells of that a moment early."""
        backoff = Backoff(0.01, 1.0)
        while (locked := is_locked(self._context.paths.publisher_lock(self.name))) != wanted:
            pause = backoff.next() if locked is None or backoff.attempts < _LOOKS_AFTER_AN_EVENT else None
            if await self._locks_changed.changed_from(self._locks_changed.value, pause):
                backoff.reset()


def no_cluster() -> Cluster:
    return cast(Cluster, _NoCluster())
