"""One driver, served through DRA: ties discovery, the claims, the slices and the socket together."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from kubeplug.cluster.api import Cluster
from kubeplug.errors import ConfigError, KubeplugError, describe
from kubeplug.model.text import name_some
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.dra import quirks
from kubeplug.plugin.dra.claims.preparer import Preparer
from kubeplug.plugin.dra.health import report_events
from kubeplug.plugin.dra.leader import Leadership
from kubeplug.plugin.dra.pool import Catalog, Pool, build_catalog, held_through_device_plugin, with_vanished
from kubeplug.plugin.dra.registration import DraRegistration
from kubeplug.plugin.dra.service import DraService
from kubeplug.plugin.dra.slices.publisher import Publisher
from kubeplug.plugin.holdings.podresources import Follower
from kubeplug.plugin.inventory.changelog import fresh
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.inventory.snapshot import Snapshot
from kubeplug.plugin.logs import DriverLog, claim_text
from kubeplug.plugin.state import Phase, State
from kubeplug.system.files import is_dead_mount
from kubeplug.system.latest import Latest
from kubeplug.system.tasks import Spawn, background

log = logging.getLogger(__name__)


class DraPlugin:
    """Made by `serve_dra`. Every instance answers the kubelet, and the one that holds the lock publishes."""

    def __init__(self, inventory: Inventory, context: PluginContext, cluster: Cluster, node: str) -> None:
        paths, timers = context.paths, context.timers
        self.inventory = inventory
        self.name = name = inventory.driver.name
        self.pool = Latest(Pool(Catalog()))
        self._log = DriverLog(log, name)
        self._context = context
        self._cluster = cluster
        self._node = node
        self._built: tuple[Snapshot | None, Catalog] = None, Catalog()
        self._checkpoint_problem: str | None = None
        self._standing_by = self._registering = False
        self._leadership = Leadership(name, paths.publisher_lock(name))
        self._preparer = Preparer(inventory, self._catalog, context, cluster, node)
        self._checkpoint = self._preparer.checkpoint
        repeats = quirks.RepeatedPrepares(cluster, node, context.pod_resources)
        self._service = DraService(name, node, self._preparer, repeats, self.pool, timers)
        self._registration = DraRegistration(name, paths.registry, self._service, timers)
        self._publisher = Publisher(cluster, name, node, self.pool, self._registration.registrations, timers)
        self._preparer.cdi.check()
        for needed in paths.registry, self._checkpoint.directory:
            _require_writable(needed)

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

    def warn_of_stranded_pods(self) -> None:
        """Names the claims that are left, for when no instance will serve this driver any more."""
        self._update_pool()
        if names := [claim_text(record.claim) for record in self._checkpoint.records()]:
            fix = "serve it through DRA again until they have"
            self._log.warning(f"it is no longer served, so the pods of {name_some(names)} cannot end; {fix}")

    def _restore_specs(self) -> None:
        try:
            self._checkpoint.read()
        except OSError as error:
            fix = "run as the user that wrote it"
            raise KubeplugError(f"cannot read the checkpoint {error.filename}: {error.strerror}; {fix}") from error
        self._preparer.restore_specs()

    async def _run(self, spawn: Spawn) -> None:
        pod_resources = self._context.pod_resources
        # The kubelet calls the newest instance, so one that has not yet found its devices must not register.
        await self.inventory.first_snapshot()
        await pod_resources.refresh()
        self._update_pool()
        spawn(self.inventory.snapshot.on_change(self._update_pool))
        spawn(pod_resources.held.on_change(self._update_pool))
        spawn(self._service.call_ended.on_change(self._on_call_ended))
        spawn(self._registration.registrations.on_change(pod_resources.prompt))
        with pod_resources.followed_by(Follower(self._on_poll, self._poll_interval)):
            while True:
                if not self._leadership.try_take():
                    await self._stand_by(spawn)
                self._registration.remove_dead_sockets()
                self._register(spawn)
                events = report_events(self._cluster, self.name, self._node, self.pool, self._context.timers)
                async with background(self._publish(), events):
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
        self._update_pool()
        spawn(quirks.resend_health_after_hand_over(self._service.resend_health.fire))

    def _register(self, spawn: Spawn) -> None:
        if not self._registering:
            self._registering = True
            spawn(self._registration.run())

    async def _register_beside_the_other(self, spawn: Spawn) -> None:
        # The kubelet would send its calls here, though the other instance may well work.
        await self.inventory.snapshot.until(lambda snapshot: not snapshot.failure)
        if await quirks.keeps_two_endpoints(self._cluster, self._node):
            self._register(spawn)

    def _on_call_ended(self) -> None:
        catalog = self.pool.value.catalog
        if catalog.counter_sets or catalog is not self._catalog():  # Only partitions and vanished devices care.
            self._update_pool()

    def _on_poll(self) -> None:
        """Looks at what announces no change: deleted specs, and another instance's claims and death."""
        self._update_pool()
        self._preparer.restore_specs(only_missing=True)
        if self._registration.registrations.value:
            self._registration.remove_dead_sockets()

    def _poll_interval(self) -> float:
        timers, hurry = self._context.timers, self.pool.value.withheld or self._context.pod_resources.is_lost
        return timers.pod_resources_hurry if hurry else timers.pod_resources_poll

    def _catalog(self) -> Catalog:
        snapshot, (built_from, catalog) = self.inventory.snapshot.value, self._built
        if snapshot is not built_from:
            self._built = snapshot, build_catalog(snapshot, self.name, catalog)
            for rejection in fresh(catalog.rejections, self._built[1].rejections):
                self._log.error(rejection)
        return self._built[1]

    def _update_pool(self) -> None:
        try:
            self._checkpoint.read()
            self._checkpoint_problem = None
        except OSError as error:
            if (problem := f"cannot read the checkpoint: {describe(error)}") != self._checkpoint_problem:
                self._log.error(problem)
            self._checkpoint_problem = problem
        records, old, pod_resources = self._checkpoint.records(), self.pool.value, self._context.pod_resources
        held = (entry for record in records for entry in record.entries(admin_access=False))
        watched = (entry for record in records for entry in record.entries(admin_access=True))
        catalog = with_vanished(self._catalog(), watched, (s for r in records for s in r.restored_counter_sets()))
        taken = held_through_device_plugin(catalog.entries.values(), pod_resources.held.value.replicas)
        withheld = frozenset(entry.name for entry in taken)
        if names := sorted(withheld - old.withheld):
            self._log.warning(f"withholding {name_some(names)}: held by pods through the device plugin API")
            pod_resources.prompt()
        if names := sorted(old.withheld - withheld):
            self._log.info(f"no longer withholding {name_some(names)}")
        # Only these change the slices by being held, so other claims cause no work for the publisher.
        partitions = frozenset(entry.name for entry in held if entry.device.counters)
        self.pool.set(Pool(catalog, partitions, withheld))


@asynccontextmanager
async def serve_dra(
    inventory: Inventory, context: PluginContext, cluster: Cluster, node: str
) -> AsyncIterator[DraPlugin]:
    """Serves a driver for a block. Leaving keeps the slices, the checkpoint and the CDI specs, which pods need."""
    plugin = DraPlugin(inventory, context, cluster, node)
    try:
        plugin._restore_specs()
        async with background() as spawn:
            spawn(plugin._run(spawn))
            yield plugin
    finally:
        plugin._leadership.release()
        plugin._checkpoint.close()


def _require_writable(directory: Path) -> None:
    try:
        directory.mkdir(mode=0o750, parents=True, exist_ok=True)
        problem = None if os.access(directory, os.R_OK | os.W_OK | os.X_OK) else "it is not writable"
    except OSError as error:
        problem = error.strerror
    if problem:
        raise ConfigError(
            f"cannot use {directory}: {problem}; run as root with it mounted writable, or correct --kubelet-root"
        )
