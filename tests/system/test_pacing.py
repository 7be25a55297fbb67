"""On the virtual clock, with costs that are only claimed."""

import asyncio
import threading
import time

import pytest

from kubeplug.plugin.inventory.inventory import run_inventory
from kubeplug.system.hung_reads import around_hangs
from kubeplug.system.pacing import SHARE, Pace, cpu_time, go_first
from kubeplug.system.tasks import background
from tests.support.clock import pass_time
from tests.support.drivers import Scripted, card
from tests.support.waiting import eventually


async def starts(cost, seconds, pause=0.0, beside=()):
    """Returns when each run of some work began, if each costs `cost` and is wanted again after `pause`."""
    clock, times = asyncio.get_running_loop().time, []
    began = clock()

    async def work():
        pace = Pace()
        while True:
            await pace.rest()
            times.append(clock() - began)
            pace.charge(cost)
            await asyncio.sleep(pause)

    async with background(work(), *beside):
        await pass_time(seconds)
    return times


@pytest.mark.parametrize("cost", [0.02, 0.1, 1])
async def test_a_flood_gets_its_share_and_no_more(cost):
    late = [start for start in await starts(cost, 300) if start > 100]
    assert len(late) * cost / 200 == pytest.approx(SHARE, rel=0.1)


@pytest.mark.parametrize(("cost", "free"), [(0.005, 100), (1, 10)])
async def test_a_burst_does_not_wait(cost, free):
    times = await starts(cost, 4)
    assert len(times) >= free


async def test_one_costly_run_does_not_hold_up_the_cheap_ones_after_it():
    pace, clock = Pace(), asyncio.get_running_loop().time
    for cost in *[1] * 10, 0.001:
        pace.charge(cost)
    resting = asyncio.create_task(pace.rest())
    began = clock()
    while not resting.done():
        await pass_time(0.1)
    assert clock() - began < 5


async def registering():
    while True:
        go_first()
        await asyncio.sleep(0.02)


async def test_busy_work_gives_way_to_a_registration_but_not_for_ever():
    times = await starts(0.1, 3.5, beside=[registering()])
    assert [round(start) for start in times] == [0, 1, 2, 3]


async def test_work_that_is_seldom_prompted_does_not_give_way():
    assert len(await starts(0.01, 10, pause=0.5, beside=[registering()])) >= 15


async def test_a_driver_is_not_charged_for_other_threads(monkeypatch):
    def spin():
        while time.thread_time() < 0.2:
            pass

    class Waiting(Scripted):
        def discover(self):
            (other := threading.Thread(target=spin)).start()
            other.join()
            yield card("a")

    charges = []
    monkeypatch.setattr(Pace, "charge", lambda _, seconds: charges.append(seconds))
    async with run_inventory(Waiting()):
        assert max(await eventually(lambda: charges)) < 0.1


def test_a_scans_own_thread_is_charged_to_its_caller():
    def spin():
        while time.thread_time() < 0.05:
            pass

    before = cpu_time()
    around_hangs(spin)
    assert cpu_time() - before >= 0.05
