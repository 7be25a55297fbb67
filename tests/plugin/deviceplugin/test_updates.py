"""An update costs its own resource, and any series of them ends where a fresh start would."""

import random

import pytest

from kubeplug import Health
from kubeplug.plugin.deviceplugin import plugin
from tests.support.drivers import Updating, card

RESOURCES = [f"example.com/r{number}" for number in range(4)]


def lists(*drivers):
    devices = [device for driver in drivers for device in driver.devices.values()]
    return {
        name: {id: device.health for device in devices if device.resource == name for id in device.replica_ids}
        for name in RESOURCES
    }


async def until_listed(kubelet, *drivers):
    for name, health in lists(*drivers).items():
        await kubelet.plugin(name, health=health)


async def test_only_the_resource_of_an_update_is_looked_at(kubelet, served, monkeypatch):
    async with served(driver := Updating(*(card("a", name) for name in RESOURCES))):
        await until_listed(kubelet, driver)
        looked_at, find = [], plugin.candidates_by_resource

        def spy(*arguments):
            looked_at.extend(found := find(*arguments))
            return found

        monkeypatch.setattr(plugin, "candidates_by_resource", spy)
        driver.update(card("b", RESOURCES[2]))
        await until_listed(kubelet, driver)
        assert looked_at == [RESOURCES[2]]


@pytest.mark.parametrize("seed", range(3))
async def test_after_any_updates_of_two_drivers_the_lists_are_what_they_have(kubelet, served, seed):
    chance = random.Random(seed)
    drivers = [Updating(*(card(f"{own}0", name) for name in RESOURCES)) for own in "ab"]
    drivers[1].name = "other.example.com"
    async with served(*drivers):
        for _ in range(40):
            await until_listed(kubelet, *drivers)
            for own, driver in chance.choices(list(zip("ab", drivers, strict=True)), k=chance.choice([1, 4])):
                fields = {
                    "health": chance.choice([Health.HEALTHY, Health.UNHEALTHY]),
                    "replicas": chance.choice([1, 2]),
                }
                new = [card(f"{own}{chance.randrange(3)}", chance.choice(RESOURCES), **fields)] * chance.randrange(2)
                present = list(driver.devices.values())
                driver.update(*new, gone=chance.sample(present, min(len(present), chance.randrange(2))))
        await until_listed(kubelet, *drivers)
    assert [driver.discoveries for driver in drivers] == [1, 1]
