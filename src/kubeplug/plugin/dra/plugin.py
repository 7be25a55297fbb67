"""One driver, served through DRA: ties discovery, the checkpoint, the slices and the socket together."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from kubeplug.cluster.api import Cluster
from kubeplug.errors import ConfigError, KubeplugError, describe
from kubeplug.model.text import name_some
from kubeplug.plugin.dra.claims.allocation import claim_text
from kubeplug.plugin.dra.claims.cdi import CdiDirectory
from kubeplug.plugin.dra.claims.checkpoint import Checkpoint
from kubeplug.plugin.dra.claims.checkpoint_format import Record
from kubeplug.plugin.dra.claims.preparer import Preparer
from kubeplug.plugin.dra.claims.specs import Specs
from kubeplug.plugin.dra.health import report_events
from kubeplug.plugin.dra.leader import Leadership
from kubeplug.plugin.dra.other_api import OtherApi
from kubeplug.plugin.dra.own_node import kubelet_release
from kubeplug.plugin.dra.pool import Catalog, build_catalog, with_vanished
from kubeplug.plugin.dra.quirks import Repeats
from kubeplug.plugin.dra.registration import Registration
from kubeplug.plugin.dra.service import Service
from kubeplug.plugin.dra.slices.layout import Pool
from kubeplug.plugin.dra.slices.publisher import Publisher
from kubeplug.plugin.inventory.changelog import fresh
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.inventory.snapshot import Snapshot
from kubeplug.plugin.logs import DriverLog
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.state import Phase, State
from kubeplug.system.latest import Latest
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import Spawn, background, first_of

log = logging.getLogger(__name__)

_FIRST_KUBELET_WITH_TWO_ENDPOINTS = 1, 33
_HOLDINGS_INTERVAL = 10.0
_HOLDINGS_INTERVAL_WHILE_WITHHOLDING = 1.0


class DraPlugin:
    """Made by `serve_dra`. Every instance answers the kubelet, and the one that holds the lock publishes."""

    def __init__(self, inventory: Inventory, paths: KubeletPaths, cluster: Cluster, node: str) -> None:
        self.inventory = inventory
        self.name = name = inventory.driver.name
        self.pool = Latest(Pool(Catalog()))
        directory = paths.plugin_data(name)
        cdi = CdiDirectory(paths.cdi_directory, name, inventory.driver.host_root)
        self._log = DriverLog(log, name)
        self._cluster = cluster
        self._node = node
        self._built: tuple[Snapshot | None, Catalog] = None, Catalog()
        self._checkpoint = Checkpoint(directory / "claims", paths.boot_id_file)
        self._records: list[Record] = []
        self._other_api = OtherApi(paths)
        self._checkpoint_problem: str | None = None
        self._specs = Specs(name, cluster, self._checkpoint, cdi)
        self._mounts = paths.registry, directory, paths.cdi_directory
        self._leadership = Leadership(name, directory / "publisher.lock")
        self._standing_by = False
        self._preparer = Preparer(
            inventory=inventory,
            catalog=self._catalog,
            cluster=cluster,
            node=node,
            checkpoint=self._checkpoint,
            specs=self._specs,
            other_api=self._other_api,
            repeats=Repeats(cluster, node, paths.pod_resources_socket),
            lock_file=directory / "devices.lock",
        )
        self._service = Service(name, node, self._preparer, self.pool)
        self._registration = Registration(name, paths.registry, self._service)
        self._publisher = Publisher(cluster, name, node, self.pool, self._registration.registrations)
        self._registering = False
        cdi.check()
        for needed in paths.registry, self._checkpoint.directory:
            require_writable(needed)

    @property
    def state(self) -> State:
        if directory := dead_mount(self._mounts):
            detail = f"the host has deleted {directory}, which we have mounted; restart this container"
            return State(Phase.WAITING, detail, needs_restart=True)
        if problem := self._leadership.problem or self._checkpoint_problem:
            return State(Phase.WAITING, problem)
        state = self._registration.state.value
        if self._standing_by and (state.ready or not self._registering):
            return State(Phase.STANDBY, "standing by: another instance publishes, and we take over when it ends")
        if state.ready and self._other_api.kubelet_lost:
            return State(Phase.WAITING, "the kubelet does not answer; it finds our socket again when it is back")
        if state.ready and (problem := self._publisher.problem.value):
            return State(Phase.WAITING, problem)
        return state

    def warn_of_stranded_pods(self) -> None:
        """For when no instance will serve this driver any more."""
        self._refresh()
        if names := [claim_text(record.claim) for record in self._records]:
            fix = "serve it through DRA again until they have"
            self._log.warning(f"it is no longer served, so the pods of {name_some(names)} cannot end; {fix}")

    def _restore_specs(self) -> None:
        try:
            self._specs.restore(self._checkpoint.records())
        except OSError as error:
            fix = "run as the user that wrote it"
            raise KubeplugError(f"cannot read the checkpoint {error.filename}: {error.strerror}; {fix}") from error

    async def _run(self, spawn: Spawn) -> None:
        # The kubelet calls the newest instance, so one that has not yet found its devices must not register.
        await self.inventory.first_snapshot()
        await self._other_api.refresh()
        self._refresh()
        for source in self.inventory.snapshot, self._other_api.held:
            spawn(self._follow(source.follow()))
        spawn(self._follow_calls())
        spawn(self._poll())
        while True:
            if not self._leadership.try_take():
                await self._stand_by(spawn)
            self._registration.remove_dead_sockets()
            self._register(spawn)
            async with background(
                self._publisher.run(), report_events(self._cluster, self.name, self._node, self.pool)
            ):
                await self._leadership.lost()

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
        self._refresh()
        spawn(self._repair_health())

    def _register(self, spawn: Spawn) -> None:
        if not self._registering:
            self._registering = True
            spawn(self._registration.run())

    async def _register_beside_the_other(self, spawn: Spawn) -> None:
        """An older kubelet would forget both instances when the first one ends."""
        # The kubelet would send its calls here, though the other instance may well work.
        await self.inventory.snapshot.until(lambda snapshot: not snapshot.failure)
        backoff = Backoff(0.5, 30.0)
        while True:
            try:
                release = await kubelet_release(self._cluster, self._node)
                break
            except KubeplugError as error:
                self._log.debug(error)
                await asyncio.sleep(backoff.next())
        if release and release >= _FIRST_KUBELET_WITH_TWO_ENDPOINTS:
            self._register(spawn)

    async def _repair_health(self) -> None:
        """The kubelet forgets the driver's health when the other instance's stream ends, and when it drops that."""
        for delay in 0.05, 0.25, 1.0, 1.0:
            await asyncio.sleep(delay)
            self._service.report_health_again()

    async def _follow(self, changes: AsyncIterator[object]) -> None:
        async for _ in changes:
            self._refresh()

    async def _follow_calls(self) -> None:
        async for _ in self._service.calls_ended.follow():
            catalog = self.pool.value.catalog
            if catalog.counter_sets or catalog is not self._catalog():  # Only partitions and vanished devices care.
                self._refresh()

    async def _poll(self) -> None:
        """For what announces no change: the device plugin API's grants, and another instance's claims and death."""
        registrations = self._registration.registrations
        while True:
            pool, seen = self.pool.value, registrations.value
            hurry = pool.withheld or self._other_api.kubelet_lost
            await first_of(
                registrations.changed_from(seen, _HOLDINGS_INTERVAL_WHILE_WITHHOLDING if hurry else _HOLDINGS_INTERVAL),
                self._withholding_changed(pool),
            )
            if seen and registrations.value != seen:
                self._other_api.kubelet_restarted()
            await self._other_api.refresh()
            self._refresh()
            self._specs.restore(self._records, only_missing=True)
            if registrations.value:
                self._registration.remove_dead_sockets()

    async def _withholding_changed(self, seen: Pool) -> bool:
        return bool(await self.pool.until(lambda pool: pool.withheld != seen.withheld))

    def _catalog(self) -> Catalog:
        snapshot, (built_from, catalog) = self.inventory.snapshot.value, self._built
        if snapshot is not built_from:
            self._built = snapshot, build_catalog(snapshot, self.name, catalog)
            for rejection in fresh(catalog.rejections, self._built[1].rejections):
                self._log.error(rejection)
        return self._built[1]

    def _refresh(self) -> None:
        try:
            self._records, self._checkpoint_problem = self._checkpoint.records(), None
        except OSError as error:
            if (problem := f"cannot read the checkpoint: {describe(error)}") != self._checkpoint_problem:
                self._log.error(problem)
            self._checkpoint_problem = problem
        records, old = self._records, self.pool.value
        held = [entry for record in records for entry in record.entries(admin_access=False)]
        watched = (entry for record in records for entry in record.entries(admin_access=True))
        catalog = with_vanished(self._catalog(), watched, (s for record in records for s in record.counter_sets))
        withheld = frozenset(entry.name for entry in self._other_api.among(catalog.entries.values()))
        if names := sorted(withheld - old.withheld):
            self._log.warning(f"withholding {name_some(names)}: held by pods through the device plugin API")
        if names := sorted(old.withheld - withheld):
            self._log.info(f"no longer withholding {name_some(names)}")
        # Only these change the slices by being held, so other claims cause no work for the publisher.
        partitions = frozenset(entry.name for entry in held if entry.device.counters)
        self.pool.set(Pool(catalog, partitions, withheld))


@asynccontextmanager
async def serve_dra(inventory: Inventory, paths: KubeletPaths, cluster: Cluster, node: str) -> AsyncIterator[DraPlugin]:
    """Leaving keeps the slices, the checkpoint and the CDI specs, which running pods and the next instance need."""
    plugin = DraPlugin(inventory, paths, cluster, node)
    try:
        plugin._restore_specs()
        async with background() as spawn:
            spawn(plugin._run(spawn))
            yield plugin
    finally:
        plugin._leadership.release()
        plugin._checkpoint.close()


def require_writable(directory: Path) -> None:
    try:
        directory.mkdir(mode=0o750, parents=True, exist_ok=True)
        problem = None if os.access(directory, os.R_OK | os.W_OK | os.X_OK) else "it is not writable"
    except OSError as error:
        problem = error.strerror
    if problem:
        raise ConfigError(
            f"cannot use {directory}: {problem}; run as root with it mounted writable, or correct --kubelet-root"
        )


def dead_mount(directories: Iterable[Path]) -> Path | None:
    """One that the host has deleted under our mount of it, so that nothing can ever be made there."""
    for directory in directories:
        with suppress(OSError):
            if not directory.stat().st_nlink:
                return directory
    return None
