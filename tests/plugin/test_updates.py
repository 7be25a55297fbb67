"""`Update`s from `changes()` reach the snapshot with no discovery."""

import asyncio
import queue
from dataclasses import replace

import pytest

from kubeplug import Driver, Health, Note, SharingOptions, Update, Updater
from kubeplug.plugin.inventory.inventory import run_inventory
from tests.support.clock import pass_time
from tests.support.drivers import RESOURCE, card
from tests.support.waiting import eventually

SICK = card("a", health=Health.UNHEALTHY, message="too hot")


class Alarmed(Driver):
    name = "card.example.com"
    rescan_interval = 3600

    def __init__(self, *devices):
        super().__init__()
        self.devices, self.discoveries, self.alarms = devices, 0, asyncio.Queue()
        self.may_end, self.has_read = asyncio.Event(), asyncio.Event()
        self.may_end.set()

    async def discover(self):
        self.discoveries += 1
        found = self.devices
        self.has_read.set()
        await self.may_end.wait()
        return found

    async def changes(self):
        while True:
            yield await self.alarms.get()
            self.alarms.task_done()

    async def tell(self, item):
        self.alarms.put_nowait(item)
        await self.alarms.join()


async def until_devices(inventory, *devices):
    async with asyncio.timeout(10):
        return await inventory.snapshot.until(lambda snapshot: snapshot.devices == devices)


async def test_devices_change_come_and_go_in_place():
    other = card("b", "example.com/other")
    driver = Alarmed(card("a"), card("b"), other)
    async with run_inventory(driver) as inventory:
        await inventory.first_snapshot()
        await driver.tell(Update(devices=[card("c"), SICK], gone=[(RESOURCE, "b"), (RESOURCE, "never there")]))
        await until_devices(inventory, SICK, other, card("c"))
        assert driver.discoveries == 1
        await driver.tell(None)
        await until_devices(inventory, *driver.devices)


async def test_a_plain_generator_may_yield_them():
    alarms = queue.Queue()

    class Blocking(Alarmed):
        def changes(self):
            yield from iter(alarms.get, None)

    async with run_inventory(driver := Blocking(card("a"))) as inventory:
        await inventory.first_snapshot()
        alarms.put(Update(devices=SICK))
        alarms.put(None)
        await until_devices(inventory, SICK)
        assert driver.discoveries == 1


async def test_one_passes_a_slow_discovery_which_does_not_undo_it():
    driver = Alarmed(card("a"))
    async with run_inventory(driver) as inventory:
        await inventory.first_snapshot()
        driver.devices = card("a"), card("b")
        driver.may_end.clear()
        driver.has_read.clear()
        inventory.rescan()
        await driver.has_read.wait()
        await driver.tell(Update(devices=[SICK]))
        await until_devices(inventory, SICK)
        driver.may_end.set()
        await until_devices(inventory, SICK, card("b"))


async def test_one_that_comes_before_an_instances_first_discovery_waits_for_it():
    async with run_inventory(first := Alarmed(card("a"), card("old"))) as inventory:
        before = await inventory.first_snapshot()
        second = Alarmed(card("a"), card("new"))
        second.may_end.clear()
        inventory.hand_over(inventory.start_instance(second))
        await second.has_read.wait()
        await second.tell(Update(devices=[SICK]))
        await pass_time(1)
        assert (inventory.driver, inventory.snapshot.value) == (first, before)
        second.may_end.set()
        await until_devices(inventory, SICK, card("new"))


@pytest.mark.parametrize(
    ("update", "left", "problem"),
    [
        (Update(devices=[replace(card("a"), replicas=0)]), ["b"], "device 'a' is left out: replicas must be"),
        (Update(devices=["a"]), ["a", "b"], "takes Device objects, not a str"),
        (Update(notes=["a"]), ["a", "b"], "takes Note objects"),
        (Update(gone=["ab"]), ["a", "b"], "takes (resource, id) pairs"),
        (Update(gone=(RESOURCE, "a")), ["a", "b"], "takes (resource, id) pairs"),
    ],
)
async def test_a_bad_one_is_named_and_harms_no_other_device(update, left, problem):
    async with run_inventory(driver := Alarmed(card("a"), card("b"))) as inventory:
        await inventory.first_snapshot()
        await driver.tell(update)
        snapshot = await inventory.snapshot.until(lambda snapshot: snapshot.rejections)
        assert [device.id for device in snapshot.devices] == left
        assert problem in snapshot.rejections[0]


@pytest.mark.parametrize("mend", [Update(devices=[card("a")]), Update(gone=[(RESOURCE, "a")])])
@pytest.mark.parametrize("found_by", ["discover", "changes"])
async def test_a_rejection_ends_with_its_cause(mend, found_by):
    bad = [card("a", replicas=0), card("b", replicas=0)]
    async with run_inventory(driver := Alarmed(*bad * (found_by == "discover"), card("c"))) as inventory:
        await inventory.first_snapshot()
        await driver.tell(Update(devices=bad * (found_by == "changes")))
        await pass_time(1)
        assert len(inventory.snapshot.value.rejections) == 2
        await driver.tell(mend)
        await pass_time(1)
        [rejection] = inventory.snapshot.value.rejections
        assert (rejection[:22], driver.discoveries) == ("device 'b' is left out", 1)


async def test_an_iterator_that_never_waits_is_paced_and_its_last_word_stands():
    class Flooding(Alarmed):
        told = 0

        async def changes(self):
            await self.has_read.wait()
            while self.may_end.is_set():
                self.told += 1
                yield Update(devices=[card("a", message=str(self.told))])

    async with run_inventory(driver := Flooding(card("a"))) as inventory:
        clock = asyncio.get_running_loop().time
        began = clock()
        await pass_time(3)
        driver.may_end.clear()
        assert 1000 < driver.told <= 5001 + 1000 * (clock() - began)
        await until_devices(inventory, card("a", message=str(driver.told)))


async def test_a_device_that_has_news_is_not_unknown_while_discovery_fails():
    async with run_inventory(driver := Alarmed(card("a"), card("b"))) as inventory:
        await inventory.first_snapshot()
        driver.devices = 7
        inventory.rescan()
        await inventory.snapshot.until(lambda snapshot: snapshot.failure)
        await driver.tell(Update(devices=[card("a")]))
        await pass_time(driver.discovery_grace + 25)
        assert [device.health for device in inventory.snapshot.value.devices] == [Health.HEALTHY, Health.UNKNOWN]


async def test_one_cannot_get_past_the_options_that_exclude_and_share():
    class Excluding(Alarmed):
        async def discover(self):
            return self.options.offer(await super().discover())

    driver = Excluding(card("a"), card("b"))
    driver.options = SharingOptions(exclude=("b",))
    async with run_inventory(driver) as inventory:
        await inventory.first_snapshot()
        driver.devices = SICK, card("b")
        await driver.tell(Update(devices=driver.devices))
        await until_devices(inventory, SICK)


async def test_one_that_is_offered_needs_no_discovery_beside_those_options():
    driver = Alarmed(card("a"))
    driver.options = SharingOptions(exclude=("b",))
    async with run_inventory(driver) as inventory:
        await inventory.first_snapshot()
        await driver.tell(Update(devices=[SICK], offered=True))
        await until_devices(inventory, SICK)
        assert driver.discoveries == 1


async def test_notes_are_replaced_only_by_one_that_has_them():
    async with run_inventory(driver := Alarmed(card("a"), Note("old", resource=RESOURCE))) as inventory:
        await inventory.first_snapshot()
        await driver.tell(Update(devices=[SICK]))
        assert (await until_devices(inventory, SICK)).notes == ("old",)
        await driver.tell(Update(devices=[card("a")], notes=[Note("new", resource="example.com/other")]))
        snapshot = await until_devices(inventory, card("a"))
        assert (snapshot.notes, snapshot.awaited) == (("new",), {"example.com/other"})
        await driver.tell(Update(notes=[]))
        async with asyncio.timeout(10):
            await inventory.snapshot.until(lambda snapshot: not snapshot.notes and not snapshot.awaited)


async def test_an_empty_one_has_followers_look_at_links_again():
    async with run_inventory(driver := Alarmed(card("a"))) as inventory:
        await inventory.first_snapshot()
        fired = inventory.discovered.value
        await driver.tell(Update())
        await eventually(lambda: inventory.discovered.value != fired)
        assert driver.discoveries == 1


async def test_news_from_before_a_failure_does_not_keep_a_device_from_unknown():
    async with run_inventory(driver := Alarmed(card("a"))) as inventory:
        await inventory.first_snapshot()
        await driver.tell(Update(devices=[card("b")]))
        await until_devices(inventory, card("a"), card("b"))
        driver.may_end.clear()
        inventory.rescan()
        await pass_time(driver.discovery_grace + 1)
        assert [device.health for device in inventory.snapshot.value.devices] == [Health.UNKNOWN] * 2
        driver.may_end.set()


class Plugged(Driver):
    """Finds `secret` once it is told of it."""

    name = "card.example.com"

    def __init__(self):
        super().__init__()
        self.updater, self.devices, self.events = Updater(), [card("a")], asyncio.Queue()

    def discover(self):
        return self.updater.discover([("all", self.devices)])

    def changes(self):
        async def events():
            while True:
                yield [await self.events.get()]

        return self.updater.changes(lambda _: {"all": self.devices}, events())


class Extending(Plugged):
    def discover(self):
        return [device for device in super().discover() if device.id != "secret"]

    async def changes(self):
        async for item in super().changes():
            yield item


class Wrapping(Driver):
    name = Plugged.name

    def __init__(self):
        super().__init__()
        self.inner = Plugged()

    def discover(self):
        return [device for device in self.inner.discover() if device.id != "secret"]

    def changes(self):
        return self.inner.changes()


@pytest.mark.parametrize("kind", [Extending, Wrapping])
async def test_a_driver_that_narrows_another_does_not_get_the_devices_that_it_hides(kind):
    async with run_inventory(driver := kind()) as inventory:
        await inventory.first_snapshot()
        plugged = getattr(driver, "inner", driver)
        plugged.devices = [card("a"), card("secret"), card("b")]
        plugged.events.put_nowait("plug")
        async with asyncio.timeout(10):
            snapshot = await inventory.snapshot.until(lambda snapshot: len(snapshot.devices) > 1)
        assert snapshot.devices == (card("a"), card("b"))
