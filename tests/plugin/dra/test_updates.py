"""One change costs one change, and any series of them ends where a fresh start would."""

import random
from dataclasses import replace

import pytest

from kubeplug import CounterSet, Health, Taint
from kubeplug.cluster.api import EVENTS, RESOURCE_SLICES
from kubeplug.plugin.conditions import device_conditions
from kubeplug.plugin.dra import validation
from kubeplug.plugin.dra.pool import build_catalog
from kubeplug.plugin.inventory.snapshot import Snapshot, from_findings
from kubeplug.wire.proto.drahealth_pb2 import HEALTHY, UNHEALTHY
from tests.plugin.dra.rig import DRIVER
from tests.support.clock import pass_time
from tests.support.drivers import RESOURCE, Updating, card
from tests.support.waiting import eventually

OTHER = "example.com/other"


def many(count):
    return [card(f"d{number}") for number in range(count)]


def sick(device):
    return replace(device, health=Health.UNHEALTHY)


def homes(rig):
    return {d["name"]: each["metadata"]["name"] for each in rig.slices() for d in each["spec"].get("devices", ())}


def versions(rig):
    return {each["metadata"]["name"]: each["metadata"]["resourceVersion"] for each in rig.slices()}


def generations(rig):
    return {each["spec"]["pool"]["generation"] for each in rig.slices()}


async def slices_written(rig, driver, *devices, gone=()):
    before = versions(rig)
    driver.update(*devices, gone=gone)
    await pass_time(9)
    return sum(before.get(name) != version for name, version in versions(rig).items())


async def test_an_unplug_a_replug_and_a_taint_each_rewrite_one_slice(rig):
    devices = many(256)
    async with rig.run(driver := Updating(*devices)):
        await pass_time(9)
        before = homes(rig)
        assert await slices_written(rig, driver, gone=[devices[0]]) == 1
        assert homes(rig) == {name: home for name, home in before.items() if name != "d0"}
        assert await slices_written(rig, driver, devices[0]) == 1
        assert await slices_written(rig, driver, replace(devices[100], taints=[Taint("a.test/b")])) == 1
        assert (homes(rig), generations(rig), driver.discoveries) == (before, {1}, 1)


async def test_a_restart_leaves_the_devices_where_they_are(rig):
    devices = many(200)
    async with rig.run(driver := Updating(*devices)):
        await pass_time(9)
        await slices_written(rig, driver, gone=devices[:3])
    before = versions(rig)
    async with rig.run(Updating(*devices[3:])):
        await pass_time(9)
    assert versions(rig) == before


async def test_an_emptied_slice_stays_until_most_room_is_unused(rig):
    devices = many(65)
    async with rig.run(driver := Updating(*devices)):
        await pass_time(9)
        assert await slices_written(rig, driver, gone=devices[64:]) == 1
        assert (len(rig.slices()), generations(rig)) == (2, {1})
        await slices_written(rig, driver, gone=devices[:40])
        assert (len(rig.slices()), len(rig.published()), generations(rig)) == (1, 24, {2})


async def test_slices_change_one_by_one_unless_a_device_may_replace_another(rig):
    devices = many(250)
    async with rig.run(driver := Updating(*devices)):
        await pass_time(9)
        assert await slices_written(rig, driver, sick(devices[0]), gone=[devices[100]]) == 2
        assert generations(rig) == {1}
        assert await slices_written(rig, driver, card("renamed"), gone=[devices[200]]) == 4
        assert generations(rig) == {2}


async def test_partitions_in_two_slices_change_in_a_new_generation(rig):
    devices = [replace(device, counters={"gpu": {"units": 1}}) for device in many(100)]
    async with rig.run(driver := Updating(*devices, counter_sets=[CounterSet("gpu", {"units": 2})])):
        await pass_time(9)
        await slices_written(rig, driver, *(replace(devices[n], counters={"gpu": {"units": 2}}) for n in (0, 99)))
        assert generations(rig) == {2}


async def test_an_update_checks_and_reports_only_its_device(rig, monkeypatch):
    devices = many(300)
    async with rig.run(driver := Updating(*devices)) as peer, peer.health() as reports:
        await pass_time(1)
        checked, check = [], validation.counters_problem
        monkeypatch.setattr(validation, "counters_problem", lambda d, sets: checked.append(d.id) or check(d, sets))
        driver.update(sick(devices[7]))
        await eventually(lambda: len(reports) > 1)
        assert ({name: entry.health for name, entry in reports[1].items()}, checked) == ({"d7": UNHEALTHY}, ["d7"])


async def test_a_stream_of_changes_does_not_put_off_the_others_leases(rig):
    devices = many(100)
    async with rig.run(driver := Updating(*devices)) as peer, peer.health() as reports:
        for second in range(25):
            driver.update(replace(devices[0], message=str(second)))
            await pass_time(1)
        assert sum("d99" in report for report in reports) == 3
        driver.update(replace(devices[0], health_timeout=3))
        await pass_time(9)
        assert [report["d0"].health_check_timeout_seconds for report in reports[-3:]] == [3, 3, 3]


async def test_an_event_that_must_wait_is_not_lost_to_a_later_update(rig):
    devices = many(3)
    async with rig.run(driver := Updating(*devices)):
        await pass_time(1)
        for number in range(5):
            driver.update(devices[0] if number % 2 else sick(devices[0]))
            await pass_time(1)
        driver.update(gone=[devices[1]])
        await pass_time(1)
        driver.update(sick(devices[2]))
        await pass_time(150)
    messages = {event["message"] for event in rig.cluster.objects(EVENTS)}
    assert {f"{DRIVER}: now gone: d1", f"{DRIVER}: now Unhealthy: d2"} <= messages


def random_device(chance, troubles):
    """With `troubles`, IDs repeat across resources, replicas collide, and some devices are not valid for DRA."""
    id = f"d{chance.randrange(4 if troubles else 200)}"
    fields = {"health": chance.choice([Health.HEALTHY, Health.UNHEALTHY]), "replicas": chance.choice([1, 1, 1, 3])}
    if troubles:
        fields |= chance.choice([{}, {}, {}, {"replicas": ["d1", "x"]}, {"attributes": {"not-valid": 1}}])
    return card(id, chance.choice([RESOURCE, OTHER]) if troubles else RESOURCE, **fields)


@pytest.mark.parametrize("seed", range(6))
async def test_after_any_updates_all_is_as_after_a_fresh_discovery(rig, seed):
    chance = random.Random(seed)
    async with rig.run(driver := Updating(*many(130))) as peer, peer.health() as reports:
        (plugin,) = peer.serving.dra
        for step in range(30):
            for _ in range(chance.choice([1, 1, 3])):
                present = list(driver.devices.values())
                gone = chance.sample(chance.choice([present, present[:3] + present[-3:]]), chance.choice([0, 0, 1, 2]))
                changed = [sick(chance.choice(present))] * chance.randrange(2)
                new = [random_device(chance, seed % 2 and step > 10) for _ in range(chance.randrange(2))]
                driver.update(*changed, *new, gone=gone)
            await pass_time(5)

            snapshot = plugin.inventory.snapshot.value
            assert snapshot.by_key == driver.devices
            fresh = build_catalog(from_findings(snapshot.devices, Snapshot()), DRIVER, None, [RESOURCE, OTHER])
            assert plugin.pool.value.catalog.entries == fresh.entries
            assert sorted(plugin.pool.value.catalog.rejections) == sorted(fresh.rejections)
            is_sick = {name: entry.device.health is Health.UNHEALTHY for name, entry in fresh.entries.items()}
            assert {name: "taints" in body for name, body in rig.published().items()} == is_sick
            assert sum(len(each["spec"].get("devices", ())) for each in rig.cluster.objects(RESOURCE_SLICES)) == len(
                is_sick
            )
            heard = {name: entry.health for report in reports for name, entry in report.items() if name in is_sick}
            assert heard == {name: UNHEALTHY if each else HEALTHY for name, each in is_sick.items()}
            accounted = {id: each.device for each in device_conditions(peer.serving.account) for id in each.ids}
            assert accounted == {name: entry.device for name, entry in fresh.entries.items()}
        assert driver.discoveries == 1


async def test_a_device_that_goes_frees_its_name_for_another_resources(rig):
    async with rig.run(driver := Updating(card("a"), card("a", OTHER))):
        await eventually(lambda: len(rig.published()) == 2)
        driver.update(gone=[card("a")])
        assert (await rig.until_published("a"))["a"]["attributes"]["resource"] == {"string": OTHER}
