"""Runs a driver with no safety scan, to compare what its updates have built with a discovery."""

import asyncio
import operator
import os
import threading
from contextlib import ExitStack, asynccontextmanager, contextmanager
from unittest.mock import patch

from kubeplug.plugin.inventory.inventory import run_inventory
from kubeplug.plugin.inventory.snapshot import Snapshot, from_findings
from tests.support.clock import HOUR
from tests.support.waiting import eventually


def contents(snapshot):
    devices = {(device.resource, device.id): device for device in snapshot.devices}
    return devices, list(snapshot.notes), snapshot.awaited, dict(snapshot.labels), list(snapshot.counter_sets)


class Followed:
    def __init__(self, driver):
        self.driver, self.inventory, self.discoveries, self.items = driver, None, 0, []

    @property
    def snapshot(self):
        return self.inventory.snapshot.value

    async def until_idle(self):
        """Waits until no scan is running or asked for, over more turns of the loop than one takes to start."""
        idle_turns = 0
        async with asyncio.timeout(20):
            while idle_turns < 20:
                is_busy = self.inventory.current._wanted.is_set() or _is_scanning()
                idle_turns = 0 if is_busy else idle_turns + 1
                await asyncio.sleep(0.001 if is_busy else 0)

    async def agrees_with(self, discover):
        """Waits until the snapshot has what `discover()` yields."""

        def both():
            return contents(self.snapshot), contents(from_findings(discover(), Snapshot()))

        def explain():
            (ours, *our_rest), (theirs, *their_rest) = both()
            keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
            return f"{[(ours.get(key), theirs.get(key)) for key in keys]}\n{our_rest}\n{their_rest}"

        await eventually(lambda: operator.eq(*both()), 10, explain)


@asynccontextmanager
async def following(driver, *, yields_at_first=True):
    """Gives a `Followed` once the driver is listening, and has discovered since. It counts from there."""
    followed, discover, changes = Followed(driver), driver.discover, driver.changes

    def counted():
        followed.discoveries += 1
        return discover()

    async def recorded():
        try:
            async for item in (items := changes()):
                followed.items.append(item)
                yield item
        finally:
            await items.aclose()

    driver.discover, driver.changes = counted, recorded
    never = property(lambda _: HOUR, lambda *_: None)
    with patch.object(type(driver), "rescan_interval", never, create=True):
        async with run_inventory(driver) as followed.inventory:
            await followed.inventory.first_snapshot()
            await eventually(lambda: followed.items or not yields_at_first)
            await followed.until_idle()
            followed.discoveries = 0
            followed.items.clear()
            yield followed


def _is_scanning():
    busy = "kubeplug-hook", "kubeplug-scan", "kubeplug-rescan", "kubeplug-watch"
    return any(thread.name.startswith(busy) for thread in threading.enumerate())


def send_uevent(kernel, action, subsystem, directory, **keys):
    keys = {"ACTION": action, "DEVPATH": directory.removeprefix("/sys"), "SUBSYSTEM": subsystem, **keys}
    kernel.send("\0".join([f"{action}@{keys['DEVPATH']}", *(f"{k}={v}" for k, v in keys.items()), ""]).encode())


@contextmanager
def reads(calls=("open", "listdir", "readlink", "lstat", "stat")):
    """Gives the paths that scans and watches look at meanwhile."""
    paths = []

    def recorded(real):
        def call(path, *arguments, **keywords):
            if threading.current_thread().name in ("kubeplug-scan", "kubeplug-rescan", "kubeplug-watch"):
                paths.append(str(path))
            return real(path, *arguments, **keywords)

        return call

    with ExitStack() as stack:
        for name in calls:
            stack.enter_context(patch.object(os, name, recorded(getattr(os, name))))
        yield paths
