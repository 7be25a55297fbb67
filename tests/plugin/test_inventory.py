import asyncio
import queue
import re
import threading
from dataclasses import replace

import pytest

from kubeplug import CounterSet, Device, DeviceNode, Driver, Edits, Health, Note, Version
from kubeplug.plugin.inventory.inventory import run_inventory
from tests.support.clock import HOUR, pass_time
from tests.support.drivers import Scripted, card
from tests.support.waiting import eventually


def health_of(snapshot):
    return {device.id: device.health for device in snapshot.devices}


async def reaches(inventory, expected):
    async with asyncio.timeout(20):
        return await inventory.snapshot.until(lambda snapshot: health_of(snapshot) == expected)


async def first_snapshot(driver):
    async with run_inventory(driver) as inventory:
        return await inventory.first_snapshot()


def yields(self):
    assert threading.current_thread().daemon
    yield card("a")


def returns(self):
    return [card("a")]


async def yields_async(self):
    yield card("a")


async def returns_async(self):
    return [card("a")]


@pytest.mark.parametrize("discover", [yields, returns, yields_async, returns_async])
async def test_discover_may_be_any_kind_of_function(discover):
    snapshot = await first_snapshot(type("Cards", (Driver,), {"name": "a.b", "discover": discover})())
    assert (snapshot.devices, snapshot.complete) == ((card("a"),), True)


async def test_a_discover_that_returns_nothing_is_told_what_to_do():
    snapshot = await first_snapshot(type("Cards", (Driver,), {"name": "a.b", "discover": lambda self: None})())
    assert snapshot.failure == "discover failed: it returned None; yield the devices, or return a list of them"


async def test_bad_findings_are_named_and_hide_no_others():
    counters = CounterSet("set", {"memory": "1Gi"})
    snapshot = await first_snapshot(
        Scripted(card("a"), card("a"), card(["x"]), "b", card("c", "card"), Note("no d"), counters, card("e"))
    )
    assert list(health_of(snapshot)) == ["a", "e"]
    assert (snapshot.notes, snapshot.counter_sets) == (("no d",), (counters,))
    assert snapshot.rejections == (
        "device 'a' is left out: its ID is repeated in example.com/card; give each device its own",
        "device ['x'] is left out: id must be a printable string that is not empty, not ['x']",
        "discover yielded 'b'; yield Device, CounterSet, Label or Note objects",
        "device 'c' is left out: 'card' is not a valid resource name: it has no domain; write it as 'example.com/name'",
    )


@pytest.mark.parametrize("early", [OSError("no kernel driver"), None])
async def test_hardware_that_comes_late_is_found_unprompted(early, caplog):
    caplog.set_level("INFO")

    class Late(Driver):
        name, calls = "a.b", 0

        def discover(self):
            self.calls += 1
            if self.calls > 3:
                yield card("a")
            elif early:
                raise early

    async with run_inventory(Late()) as inventory:
        await reaches(inventory, {"a": Health.HEALTHY})
    assert caplog.text.count("OSError: no kernel driver" if early else "found no devices") == 1


async def test_a_failing_discovery_keeps_what_it_did_not_reach():
    driver = Scripted(card("a"), card("b"))
    async with run_inventory(driver) as inventory:
        await inventory.first_snapshot()
        driver.set(card("a", health=Health.UNHEALTHY), OSError("bus error"))
        snapshot = await reaches(inventory, {"a": Health.UNHEALTHY, "b": Health.HEALTHY})
    assert re.fullmatch(r"discover failed: OSError: bus error at \S+/drivers.py:\d+", snapshot.failure)
    assert not snapshot.complete


@pytest.mark.racy
async def test_after_the_grace_what_it_did_not_reach_is_unknown_and_then_comes_back():
    driver = Scripted(card("a"), card("b"))
    driver.discovery_grace = 0.05
    async with run_inventory(driver) as inventory:
        await reaches(inventory, {"a": Health.HEALTHY, "b": Health.HEALTHY})
        driver.set(card("a"), SystemExit("bye"))
        await reaches(inventory, {"a": Health.HEALTHY, "b": Health.UNKNOWN})
        driver.findings = card("a"), card("b")
        snapshot = await reaches(inventory, {"a": Health.HEALTHY, "b": Health.HEALTHY})
    assert snapshot.failure is None


class Sticky(Scripted):
    discovery_grace = 0.05

    def __init__(self, *findings):
        super().__init__(*findings)
        self.unstuck = threading.Event()

    def discover(self):
        yield from super().discover()
        self.unstuck.wait()


@pytest.mark.racy
async def test_a_hanging_discovery_runs_alone_and_its_devices_come_back():
    driver = Sticky(card("a"), card("b", health=Health.UNHEALTHY))
    driver.unstuck.set()
    async with run_inventory(driver) as inventory:
        await inventory.snapshot.until(lambda snapshot: snapshot.complete)
        driver.unstuck.clear()
        inventory.rescan()
        snapshot = await reaches(inventory, {"a": Health.UNKNOWN, "b": Health.UNHEALTHY})
        assert snapshot.devices[0].message == "discover has not answered for 0.05 s"
        driver.set(card("a"))
        await eventually(lambda: driver.discoveries == 2)
        assert sum(thread.name == "kubeplug-hook" for thread in threading.enumerate()) == 1
        driver.unstuck.set()
        await reaches(inventory, {"a": Health.HEALTHY})


async def test_leaving_does_not_wait_for_a_hung_thread():
    driver = Sticky(card("a"))
    assert "has not answered" in (await first_snapshot(driver)).failure
    driver.unstuck.set()


async def test_set_up_is_retried_and_clean_up_runs_once():
    events = []

    class Stateful(Scripted):
        async def __aenter__(self):
            events.append("enter")
            if len(events) < 3:
                raise OSError("library not loaded")
            return self

        async def __aexit__(self, *_):
            events.append("exit")

    async with run_inventory(Stateful(card("a"))) as inventory:
        assert (await inventory.first_snapshot()).failure.startswith("set-up failed: OSError: library not loaded")
        await reaches(inventory, {"a": Health.HEALTHY})
    assert events == ["enter", "enter", "enter", "exit"]


async def test_a_broken_changes_hook_is_started_again(caplog):
    class Fragile(Scripted):
        starts = 0

        def changes(self):
            self.starts += 1
            if self.starts < 3:
                raise OSError("netlink closed")
            return super().changes()

    driver = Fragile(card("a"))
    async with run_inventory(driver) as inventory:
        await eventually(lambda: driver.starts == 3)
        driver.set(card("b"))
        await reaches(inventory, {"b": Health.HEALTHY})
    assert "changes failed: OSError: netlink closed" in caplog.text


async def test_unprompted_rescans_that_find_nothing_new_publish_nothing():
    driver = Scripted(card("a"))
    driver.rescan_interval = 0.001
    async with run_inventory(driver) as inventory:
        first = await inventory.first_snapshot()
        await eventually(lambda: driver.discoveries > 5)
        assert inventory.snapshot.value is first


async def test_an_attribute_that_changes_only_its_type_is_a_change():
    driver = Scripted(plain := card("a", attributes={"firmware": "1.0.0"}))
    async with run_inventory(driver) as inventory:
        await inventory.first_snapshot()
        driver.set(replace(plain, attributes={"firmware": Version("1.0.0")}))
        await eventually(lambda: isinstance(inventory.snapshot.value.devices[0].attributes["firmware"], Version), 2)


async def test_a_failure_inside_the_drivers_task_group_is_no_cancellation():
    class Grouped(Driver):
        name, calls = "a.b", 0

        async def discover(self):
            async def probe():
                await asyncio.sleep(0)
                self.calls += 1
                if self.calls == 1:
                    raise OSError("probe failed")

            async with asyncio.TaskGroup() as group:
                group.create_task(probe())
            return [card("a")]

    async with run_inventory(Grouped()) as inventory:
        assert "OSError: probe failed" in (await inventory.first_snapshot()).failure
        await reaches(inventory, {"a": Health.HEALTHY})


async def test_a_subclass_of_device_is_refused():
    class Card(Device):
        def __init__(self):
            Device.__init__(self, id="a", resource="example.com/card")

    assert "build plain Device objects" in (await first_snapshot(Scripted(Card()))).rejections[0]


async def test_set_up_and_changes_may_block():
    cues, threads = queue.Queue(), []

    class Blocking(Scripted):
        def __enter__(self):
            threads.append(threading.current_thread())

        def __exit__(self, *_):
            threads.append(threading.current_thread())
            cues.put(None)

        def changes(self):
            return iter(cues.get, None)

    driver = Blocking(card("a"))
    async with run_inventory(driver) as inventory:
        await inventory.first_snapshot()
        driver.findings = [card("b")]
        cues.put("look")
        await reaches(inventory, {"b": Health.HEALTHY})
    assert [thread.daemon for thread in threads] == [True, True]


async def test_a_discovery_that_prompts_itself_is_slowed_down(caplog):
    caplog.set_level("INFO")

    class Restless(Scripted):
        async def discover(self):
            self.set()
            await asyncio.sleep(0)
            return [card("a")]

    async with run_inventory(Restless()):
        await eventually(lambda: "keeps firing and nothing changes" in caplog.text)


@pytest.mark.racy
async def test_a_replaced_driver_serves_until_its_successor_has_discovered_and_its_hooks_have_ended():
    closed, flashed = [], asyncio.Event()

    class Closing(Sticky):
        discovery_grace = 30

        async def __aexit__(self, *_):
            closed.append(self)

    old, skipped, new = Closing(card("a")), Closing(card("x")), Closing(card("a"), card("b"))
    old.unstuck.set()
    async with run_inventory(old) as inventory:
        await inventory.first_snapshot()
        flash = asyncio.create_task(inventory.calls.run("flash", ["a"], flashed.wait))
        for successor in skipped, new:
            inventory.hand_over(inventory.start_instance(successor))
            await eventually(lambda successor=successor: successor.discoveries)
        skipped.unstuck.set()
        assert inventory.driver is old
        new.unstuck.set()
        await reaches(inventory, {"a": Health.HEALTHY, "b": Health.HEALTHY})
        await eventually(lambda: closed)
        assert (inventory.driver, closed) == (new, [skipped])
        flashed.set()
        await flash
        await eventually(lambda: old in closed)
    assert closed == [skipped, old, new]


async def test_a_plain_changes_hook_that_blocks_before_it_returns_runs_on_a_thread():
    class Slow(Scripted):
        def changes(self):
            threads.append(threading.current_thread())
            may_return.wait()
            return iter(())

    threads, may_return = [], threading.Event()
    async with run_inventory(Slow(card("a"))) as inventory:
        try:
            await reaches(inventory, {"a": Health.HEALTHY})
            assert await eventually(lambda: threads) != [threading.main_thread()]
        finally:
            may_return.set()


@pytest.mark.parametrize("step", ["set-up", "discover"])
async def test_devices_become_unknown_when_the_grace_is_over_and_not_later(step):
    class Failing(Scripted):
        discovery_grace = 3

        async def __aenter__(self):
            if step == "set-up" and self is not old:
                raise OSError("no library")

    async with run_inventory(old := Failing(card("a"))) as inventory:
        await inventory.first_snapshot()
        inventory.hand_over(inventory.start_instance(Failing(OSError("no bus"))))
        await pass_time(2.5)
        assert health_of(inventory.snapshot.value) == {"a": Health.HEALTHY}
        await pass_time(0.6)
        assert health_of(inventory.snapshot.value) == {"a": Health.UNKNOWN}


async def test_rescans_keep_their_interval_for_hours():
    class Polled(Driver):
        name, discoveries = "a.b", 0

        async def discover(self):
            self.discoveries += 1
            yield card("a")

    async with run_inventory(polled := Polled()), run_inventory(watching := Scripted(card("a"))):
        await pass_time(2 * HOUR + 5)
    assert (polled.discoveries, watching.discoveries) == (pytest.approx(721, abs=3), 121)


async def test_leaving_gives_a_hung_clean_up_five_seconds(caplog):
    class Hung(Scripted):
        async def __aexit__(self, *_):
            await asyncio.sleep(HOUR)

    leaving = asyncio.create_task(first_snapshot(Hung(card("a"))))
    await pass_time(4)
    assert not leaving.done()
    await pass_time(2)
    assert leaving.done()
    assert "clean-up did not end in time" in caplog.text


async def test_a_blocking_set_up_that_ends_after_its_instance_was_dropped_is_cleaned_up():
    class Late(Scripted):
        discovery_grace = 0.01

        def __enter__(self):
            may_end.wait()

        def __exit__(self, *_):
            exits.append(self)

    may_end, exits = threading.Event(), []
    assert "has not answered" in (await first_snapshot(driver := Late())).failure
    may_end.set()
    assert await eventually(lambda: exits) == [driver]


async def test_the_log_names_a_device_by_a_node_of_its_own(caplog):
    caplog.set_level("INFO")
    paths = {"a": ["/dev/kfd", "/dev/dri/card1"], "b": ["/dev/vfio/vfio", "/dev/vfio/7"], "c": ["/dev/kfd"]}
    cards = [card(id, edits=Edits(nodes=[DeviceNode(path) for path in own])) for id, own in paths.items()]
    async with run_inventory(Scripted(*cards)) as inventory:
        await inventory.first_snapshot()
    assert "(a at /dev/dri/card1, b at /dev/vfio/7, c) found" in caplog.text
