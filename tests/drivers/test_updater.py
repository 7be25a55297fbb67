"""`Updater` keeps what it has told equal to the snapshot, however scans and discoveries overlap."""

import asyncio
import threading
from dataclasses import replace

import pytest

from kubeplug import Driver, Label, Note, Updater
from tests.drivers.following import following
from tests.support.drivers import card
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy


class Cards(Driver):
    name = "card.example.com"

    def __init__(self):
        super().__init__()
        self.parts = {"a": [card("a")], "b": [card("b")]}
        self.cues, self.updater = asyncio.Queue(), Updater()
        self.cues.put_nowait(None)
        self.after_rescan = self.before_discovery = lambda: None

    def discover(self):
        self.before_discovery()
        return self.updater.discover((part, self.parts[part]) for part in self.parts)

    def changes(self):
        async def cues():
            while True:
                yield await self.cues.get()

        return self.updater.changes(self.rescan, cues())

    def rescan(self, parts):
        found = {part: self.parts[part] for part in parts}
        self.after_rescan()
        return found

    def change(self, part, *findings):
        self.parts[part] = list(findings)
        self.cues.put_nowait([part])

    def truth(self):
        return [finding for findings in self.parts.values() for finding in findings]


async def test_an_update_that_is_laid_over_a_newer_discovery_does_not_stand():
    async with following(driver := Cards()) as followed:
        may_read = threading.Event()
        driver.before_discovery = lambda: may_read.wait(20)
        followed.inventory.rescan()
        await eventually(lambda: followed.discoveries)
        driver.change("a", card("a", message="old"), Note("old"))
        await followed.agrees_with(driver.truth)
        driver.parts["a"] = [card("a", message="new")]  # Its event finds no difference to what the discovery has read.
        may_read.set()
        await followed.agrees_with(driver.truth)
        assert followed.discoveries == 1


async def test_a_discovery_waits_for_a_rescan_that_has_read_older_state():
    async with following(driver := Cards()) as followed:
        has_read, may_end = threading.Event(), threading.Event()
        driver.after_rescan = lambda: has_read.set() or may_end.wait(20)
        driver.change("a", card("a", message="old"))
        await eventually(has_read.is_set)
        driver.parts["a"] = [card("a", message="new")]
        followed.inventory.rescan()
        await eventually(lambda: followed.discoveries)
        may_end.set()
        await eventually(lambda: followed.items)
        await followed.agrees_with(driver.truth)


async def test_a_device_may_move_between_parts():
    async with following(driver := Cards()) as followed:
        driver.change("a")
        driver.change("b", card("b"), card("a", message="moved"))
        await followed.agrees_with(driver.truth)
        assert followed.discoveries == 0


async def test_a_device_that_moves_stays_though_its_new_part_is_scanned_first():
    async with following(driver := Cards()) as followed:
        driver.parts["a"] = []
        driver.change("b", card("b"), card("a", message="moved"))
        await followed.agrees_with(driver.truth)
        driver.change("a", card("c"))
        await followed.agrees_with(driver.truth)


@pytest.mark.parametrize(
    "findings",
    [
        [card("a"), Label("example.com/a")],
        [card("a"), Note("unreadable", incomplete=True)],
        [card("a"), replace(card("a"), message="twice")],
    ],
)
async def test_what_no_update_can_say_prompts_a_discovery(findings):
    async with following(driver := Cards()) as followed:
        driver.change("a", *findings)
        await eventually(lambda: followed.discoveries)
        await followed.agrees_with(driver.truth)
        assert followed.items == [None]


async def test_a_rescan_that_raises_prompts_a_discovery():
    async with following(driver := Cards()) as followed:
        driver.after_rescan = lambda: 1 / 0
        driver.change("a")
        await followed.agrees_with(driver.truth)
        assert followed.items[0] is None


def test_devices_that_stay_equal_are_kept_once_in_memory():
    driver = Cards()
    first = list(driver.discover())
    driver.parts["a"] = [card("a")]
    assert next(driver.discover()) is first[0]
