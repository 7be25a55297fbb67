"""One driver's latest snapshot, for both APIs to follow."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kubeplug.driver import Driver
from kubeplug.plugin.inventory.changelog import log_changes
from kubeplug.plugin.inventory.discovery import Discovery
from kubeplug.plugin.inventory.hooks import DeviceCalls
from kubeplug.plugin.inventory.snapshot import Snapshot
from kubeplug.system.latest import Latest
from kubeplug.system.tasks import Spawn, background

HOOK_PATIENCE = 10.0


class Inventory:
    """A running driver. Made by `run_inventory`."""

    def __init__(self, driver: Driver, calls: DeviceCalls, spawn: Spawn) -> None:
        self.calls = calls
        """Serialises the driver's hooks for each device."""
        self.snapshot = Latest(Snapshot())
        self._spawn = spawn
        self._tasks: dict[Discovery, asyncio.Task[None]] = {}
        self._current = self._newest = self._start(driver)

    @property
    def driver(self) -> Driver:
        return self._current.driver

    @property
    def is_set_up(self) -> bool:
        return self._current.is_set_up

    def rescan(self) -> None:
        self._current.rescan()

    async def first_snapshot(self) -> Snapshot:
        """Waits until the first discovery has ended, failed, or outlasted its grace."""
        return await self.snapshot.until(lambda snapshot: snapshot.attempted)

    def replace_driver(self, driver: Driver) -> None:
        """The present instance serves until `driver` has a snapshot, so what both find is never interrupted."""
        if self._newest is not self._current:
            self._tasks.pop(self._newest).cancel()
        self._newest = self._start(driver)

    def _start(self, driver: Driver) -> Discovery:
        discovery = Discovery(driver, self.snapshot, self._publish)
        self._tasks[discovery] = self._spawn(discovery.run())
        return discovery

    def _publish(self, source: Discovery, snapshot: Snapshot) -> None:
        if source is self._newest and source is not self._current:
            self._spawn(self._retire(self._tasks.pop(self._current)))
            self._current = source
        if source is self._current:
            log_changes(self.driver.name, self.snapshot.value, snapshot)
            self.snapshot.set(snapshot)

    async def _retire(self, discovery: asyncio.Task[None]) -> None:
        await self.calls.settled()  # A flash in progress still needs what the old instance has set up.
        discovery.cancel()


@asynccontextmanager
async def run_inventory(driver: Driver) -> AsyncIterator[Inventory]:
    """Does not wait for the driver, so one that is slow or broken holds up no other."""
    async with background() as spawn, DeviceCalls.running(min(HOOK_PATIENCE, driver.hook_timeout)) as calls:
        yield Inventory(driver, calls, spawn)
