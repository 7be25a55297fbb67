import pytest

from kubeplug import Health
from kubeplug.cluster.api import EVENTS
from kubeplug.plugin import events
from tests.support.drivers import Scripted, card
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy


def written(rig):
    return [(event["type"], event["reason"], event["message"]) for event in rig.cluster.objects(EVENTS)]


async def change(peer, driver, *devices):
    driver.set(*devices)
    (plugin,) = peer.serving.dra
    await plugin.pool.until(lambda pool: [entry.device for entry in pool.catalog.entries.values()][-1] == devices[-1])


async def test_devices_that_change_together_share_an_event_and_the_start_makes_none(rig):
    old = card("old", health=Health.UNHEALTHY)
    driver = Scripted(old, card("a", replicas=3), card("b"))
    async with rig.run(driver):
        await rig.idle()
        driver.set(old, card("a", replicas=3, health=Health.UNHEALTHY), card("b", health="Unhealthy", message="hot"))
        await eventually(lambda: written(rig))
        driver.set(old, card("a", replicas=3), card("b"))
        await eventually(lambda: len(written(rig)) > 1)
    assert sorted(written(rig)) == [
        ("Normal", "DeviceHealthy", "card.example.com: now Healthy: a, b"),
        ("Warning", "DeviceUnhealthy", "card.example.com: now Unhealthy: a, b (hot)"),
    ]


async def test_a_flapping_device_writes_only_a_burst(rig):
    driver = Scripted(card("a"))
    async with rig.run(driver) as peer:
        await rig.idle()
        for number in range(3 * events.EVENT_BURST):
            await change(peer, driver, card("a", health=Health.HEALTHY if number % 2 else Health.UNHEALTHY))
            await rig.idle()
    assert len(written(rig)) == events.EVENT_BURST


async def test_after_a_pause_the_event_says_how_things_stand(rig, monkeypatch):
    monkeypatch.setattr(events, "EVENT_BURST", 1)
    rig.set_timers(event=0.2)
    driver = Scripted(card("a"))
    async with rig.run(driver) as peer:
        await rig.idle()
        for health in Health.UNHEALTHY, Health.HEALTHY, Health.UNKNOWN:
            await change(peer, driver, card("a", health=health))
        await eventually(lambda: "DeviceHealthUnknown" in [reason for _, reason, _ in written(rig)])
