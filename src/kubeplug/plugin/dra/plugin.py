"""One driver, served through DRA: ties discovery, the claims, the slices and the socket together."""

import asyncio
import logging
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kubeplug.cluster.api import Cluster
from kubeplug.driver import Api
from kubeplug.errors import ConfigError, KubeplugError, describe
from kubeplug.model.grant import Claim
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.dra import quirks
from kubeplug.plugin.dra.claims.checkpoint import Checkpoint
from kubeplug.plugin.dra.claims.following import SpecKeeper
from kubeplug.plugin.dra.claims.preparer import Preparer
from kubeplug.plugin.dra.kubelet_claims import KubeletClaims
from kubeplug.plugin.dra.leader import Leadership
from kubeplug.plugin.dra.memory import DriverMemory
from kubeplug.plugin.dra.pool import Catalog, Pool, build_catalog, with_cordons, with_vanished, with_withheld
from kubeplug.plugin.dra.registration import DraRegistration
from kubeplug.plugin.dra.service import DraService
from kubeplug.plugin.dra.slices.publisher import Publisher
from kubeplug.plugin.holdings.availability import why_withheld
from kubeplug.plugin.holdings.offers import Offer
from kubeplug.plugin.holdings.podresources import Follower
from kubeplug.plugin.inventory.changelog import fresh
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.inventory.tracked import MappedValues
from kubeplug.plugin.logs import DriverLog, claim_text
from kubeplug.plugin.state import Phase, State
from kubeplug.system.containment import contained, keep_trying
from kubeplug.system.files import (
    is_dead_mount,
    make_directories,
)
from kubeplug.system.latest import Latest, Signal
from kubeplug.system.tasks import Spawn, background

log = logging.getLogger(__name__)


class DraPlugin:
    """Made by `serve_dra`. Every instance answers the kubelet, and the one that holds the lock publishes.

    A retired one only sees its claims to their end: it offers nothing, takes no lock and publishes nothing.
    """

    def __init__(
        self,
        inventory: Inventory,
        checkpoint: Checkpoint,
        context: PluginContext,
        cluster: Cluster,
        node: str,
        *,
        is_retired: bool,
    ) -> None:
        paths, timers = context.paths, context.timers
        self.inventory = inventory
        self.name = name = checkpoint.driver
        self.pool = Latest(Pool(Catalog()))
        self.preparer = Preparer(inventory, checkpoint, self._catalog, context, cluster, node)
        self.preparer.is_retired = is_retired
        self._log = DriverLog(log, name)
        self._context = context
        self._account = context.account
        self._cluster = cluster
        self._node = node
        self._checkpoint = checkpoint
        self._memory = DriverMemory(paths, name)
        self._built = Catalog()
        self._checkpoint_problem: str | None = None
        self._standing_by = self._registering = False
        self._may_start = asyncio.Event()
        self._specs_due = Signal()
        self._leadership = Leadership(name, paths.publisher_lock(name))
        self._specs = SpecKeeper(self.preparer, inventory, self._catalog, context.account)
        repeats = quirks.RepeatedPrepares(cluster, node, context.pod_resources)
        self.service = DraService(name, node, self.preparer, repeats, self.pool, timers)
        self._registration = DraRegistration(name, paths.registry, self.service, timers)
        self._publisher = Publisher(cluster, name, node, self.pool, self._registration.registrations, timers)
        if not is_retired:
            self.preparer.cdi.check()
        for needed in paths.registry, checkpoint.directory:
            _require_writable(needed)
        if not is_retired:
            KubeletClaims(paths, name).begin()

    @property
    def state(self) -> State:
        paths = self._context.paths
        for directory in filter(is_dead_mount, (paths.registry, paths.plugin_data(self.name), paths.cdi_directory)):
            detail = f"the host has deleted {directory}, which we have mounted; restart this container"
            return State(Phase.WAITING, detail, needs_restart=True)
        if problem := self._leadership.problem or self._checkpoint_problem or self._checkpoint.unknown_holdings:
            return State(Phase.WAITING, problem)
        state = self._registration.state.value
        if self._standing_by and (state.ready or not self._registering):
            return State(Phase.STANDBY, "standing by: another instance publishes, and we take over when it ends")
        if state.ready and self._context.pod_resources.is_lost:
            return State(Phase.WAITING, "the kubelet does not answer; it finds our socket again when it is back")
        if state.ready and self._publisher.problem:
            return State(Phase.WAITING, self._publisher.problem)
        return state

    def moved_at(self, claim: Claim) -> float:
        """Returns the time of day at which the claim's nodes last changed, or 0."""
        return math.inf if self._specs.is_broken(claim.uid) else self._checkpoint.result(claim.uid).moved_at

    def start(self) -> None:
        """Lets it offer its devices. A reload first withdraws what it replaces, or both would be on offer."""
        self._may_start.set()

    def withdraw(self) -> None:
        """Takes no new claim from now on, and no longer counts as offering anything."""
        self.preparer.is_retired = True
        self._account.withdraw(Api.DRA, self.name)

    async def _restore_specs(self) -> None:
        try:
            self._checkpoint.read()
        except PermissionError as error:
            fix = "run as the user that wrote it"
            raise KubeplugError(f"cannot read the checkpoint {error.filename}: {error.strerror}; {fix}") from error
        except OSError:  # `_update_pool` reports it, and tries again.
            return
        await self._specs.restore_missing()

    def _keep_trying(
        self, what: str, work: Callable[..., Awaitable[object]], *arguments: object
    ) -> Coroutine[Any, Any, None]:
        return keep_trying(f"{self.name}: {what}", work, *arguments)

    async def _run(self, spawn: Spawn) -> None:
        pod_resources, account, keep = self._context.pod_resources, self._account, self._keep_trying
        await self._may_start.wait()
        await keep("building its pool", self._build_first_pool)
        spawn(keep("taking in a discovery", self.inventory.discovered.on_change, self._on_discovery))
        spawn(keep("updating its pool", account.changed.on_change, self._update_pool))
        spawn(keep("taking in a call's end", self.service.call_ended.on_change, self._on_call_ended))
        spawn(self._registration.registrations.on_change(pod_resources.prompt))
        spawn(account.offered.on_change(self._specs_due.fire))
        spawn(keep("keeping its CDI specs", self._keep_specs))
        spawn(keep("releasing forgotten claims", self._release_forgotten_claims))
        spawn(keep("writing its claims' status", self._write_status))
        with pod_resources.followed_by(Follower(self._on_poll, self._poll_interval, self.name)):
            await keep("publishing", self._lead, spawn)
            await keep("registering", self._registration.run)

    async def _build_first_pool(self) -> None:
        # The kubelet calls the newest instance, so one that has not yet found its devices must not register.
        await self.inventory.first_snapshot()
        await self._context.pod_resources.refresh()
        self._on_discovery()

    async def _lead(self, spawn: Spawn) -> None:
        while not self.preparer.is_retired:
            if not self._leadership.try_take():
                await self._stand_by(spawn)
            self._standing_by = False
            self._registration.remove_dead_sockets()
            self._register(spawn)
            async with background(self._publish()):
                await self._leadership.lost()

    async def _publish(self) -> None:
        await self._registration.registrations.until(bool)  # See "A pod that comes before its driver" in `quirks`.
        await self._publisher.run()

    async def _stand_by(self, spawn: Spawn) -> None:
        self._standing_by = True
        if self._leadership.problem:
            self._register(spawn)  # Pods can still end, and their health can be reported.
        else:
            self._log.info("another instance publishes the slices; we take over when it ends")
        async with background(self._register_beside_the_other(spawn)):
            await self._leadership.taken()
        self._standing_by = False
        self._log.info("no other instance publishes now; taking over")
        self._on_discovery()
        spawn(quirks.resend_health_after_hand_over(self.service.resend_health.fire))

    def _register(self, spawn: Spawn) -> None:
        if not self._registering:
            self._registering = True
            spawn(self._keep_trying("registering", self._registration.run))

    async def _register_beside_the_other(self, spawn: Spawn) -> None:
        # The kubelet would send its calls here, though the other instance may well work.
        await self.inventory.snapshot.until(lambda snapshot: not snapshot.failure)
        if await quirks.keeps_two_endpoints(self._cluster, self._node):
            self._register(spawn)

    async def _keep_specs(self) -> None:
        async for _ in self._specs_due.follow():
            if not self._standing_by:  # Two instances with different configs would undo each other's work.
                await self._specs.follow()

    async def _write_status(self) -> None:
        for record in self._checkpoint.records():  # An earlier process may not have got to it.
            if self._checkpoint.result(record.claim.uid).status:
                self.preparer.check_status(record.claim)
        await self.preparer.status_due.until(bool)
        from kubeplug.plugin.dra.claims.status import StatusWriter

        await StatusWriter(self._checkpoint, self._cluster, self._node).run(self.preparer.status_due)

    async def _release_forgotten_claims(self) -> None:
        """Releases orphans that the kubelet has forgotten. What they withhold would never be prepared, and so ask."""
        while True:
            with contained(f"{self.name}: looking for leftover directories"):
                await self.preparer.remove_leftovers()
            await asyncio.sleep(self._context.timers.forgotten_claims)
            waited_for = {holding.claim for holding in self._account.waited_for()}
            for record in self._checkpoint.records():
                if self.preparer.is_retired or record.claim in waited_for:
                    with (
                        contained(f"{self.name}: releasing {claim_text(record.claim)}"),
                        suppress(KubeplugError, OSError),
                    ):
                        if await self.preparer.release_if_forgotten(record.claim):
                            self.service.call_ended.fire()

    def _on_discovery(self) -> None:
        self._catalog()
        self._account.doubt_links()
        self._account.refresh()
        self._update_pool()
        self._specs_due.fire()

    def _on_call_ended(self) -> None:
        if self._account.has_orphans:
            self._account.review()
        catalog = self.pool.value.catalog
        if catalog.counter_sets or catalog is not self._catalog():  # Only partitions and vanished devices care.
            self._update_pool()

    def _on_poll(self) -> None:
        """Looks at what announces no change: deleted specs, and another instance's claims and death."""
        self._update_pool()
        self._specs_due.fire()
        if self._registration.registrations.value:
            self._registration.remove_dead_sockets()

    def _poll_interval(self) -> float:
        timers = self._context.timers
        return timers.pod_resources_hurry if self._context.pod_resources.is_lost else timers.pod_resources_poll

    def _catalog(self) -> Catalog:
        """Returns the catalog of the latest snapshot, of which it tells the account when it builds it."""
        snapshot, old = self.inventory.snapshot.value, self._built
        is_offering = not self.preparer.is_retired
        if is_offering:
            changed = snapshot.by_key.changed_since(old.snapshot.by_key)
            self._memory.remember(self.inventory.driver, (key[0] for key in changed if key in snapshot.by_key))
        if snapshot is old.snapshot:
            return old
        catalog = build_catalog(snapshot, self.name, old, self._memory.resources)
        if not is_offering and not catalog.entries:  # It may be a stand-in, which cannot tell that a device is gone.
            catalog = replace(catalog, failure=catalog.failure or "the config no longer has this driver")
        self._built = catalog
        if is_offering:
            for rejection in fresh(old.rejections, catalog.rejections):
                self._log.error(rejection)
            offers = MappedValues(catalog.entries, lambda entry: Offer(entry.device, self.inventory))
            replica_ids = MappedValues(catalog.entries, lambda entry: entry.replica_id)
            self._account.offer(Api.DRA, self.name, offers, replica_ids, catalog.entries.touched_since(old.entries))
        return catalog

    def _update_pool(self) -> None:
        try:
            self._checkpoint.read()
            self._checkpoint_problem = None
        except OSError as error:
            if (problem := f"cannot read the checkpoint: {describe(error)}") != self._checkpoint_problem:
                self._log.error(problem)
            self._checkpoint_problem = problem
        records, found = self._checkpoint.records(), self._catalog()
        if self._account.is_outdated:
            self._account.review()
        held = (entry for record in records for entry in record.entries(admin_access=False))
        watched = (entry for record in records for entry in record.entries(admin_access=True))
        reasons = {
            name: why_withheld(each) for name, each in self._account.withheld.get((Api.DRA, self.name), {}).items()
        }
        catalog = with_vanished(found, watched, (s for r in records for s in r.restored_counter_sets()))
        catalog = with_cordons(catalog, self._account.cordoned.get((Api.DRA, self.name), ()), self.name)
        catalog, old = with_withheld(catalog, reasons), self.pool.value.catalog
        if catalog is not found and (catalog.entries, catalog.counter_sets) == (old.entries, old.counter_sets):
            catalog = old  # Or each poll would count as a change.
        # Only these change the slices by being held, so other claims cause no work for the publisher.
        partitions = frozenset(entry.name for entry in held if entry.device.counters)
        self.pool.set(Pool(catalog, partitions, frozenset(reasons)))


@asynccontextmanager
async def serve_dra(
    name: str, inventory: Inventory, context: PluginContext, cluster: Cluster, node: str, *, is_retired: bool = False
) -> AsyncIterator[DraPlugin]:
    """Serves a driver for a block, from `start`. Leaving keeps the slices, the checkpoint and the CDI specs."""
    with closing(Checkpoint(context.paths, name)) as checkpoint, context.account.counting(checkpoint):
        plugin = DraPlugin(inventory, checkpoint, context, cluster, node, is_retired=is_retired)
        try:
            await plugin._restore_specs()
            async with background() as spawn:
                spawn(plugin._run(spawn))
                yield plugin
        finally:
            plugin._leadership.release()


def _require_writable(directory: Path) -> None:
    try:
        make_directories(directory, 0o750)
        problem = None if os.access(directory, os.R_OK | os.W_OK | os.X_OK) else "it is not writable"
    except OSError as error:
        problem = error.strerror
    if problem:
        raise ConfigError(
            f"cannot use {directory}: {problem}; run as root with it mounted writable, or correct --kubelet-root"
        )
