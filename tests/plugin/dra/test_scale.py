"""Many claims, many slices and many nodes. These count work, and time nothing."""

import asyncio
import errno
import shutil

import pytest

from kubeplug import Health
from kubeplug.cluster.api import RESOURCE_CLAIMS, RESOURCE_SLICES
from kubeplug.plugin.dra import service
from kubeplug.plugin.dra.claims.checkpoint import Checkpoint
from kubeplug.plugin.dra.slices import publisher
from kubeplug.plugin.dra.slices.layout import Slice
from kubeplug.system.ratelimit import SingleFlight
from kubeplug.system.watch import table as watch_table
from tests.plugin.dra.rig import Hooked
from tests.support.clock import pass_time
from tests.support.drivers import Scripted, card
from tests.support.waiting import eventually


def cards(count):
    return [card(f"d{number}") for number in range(count)]


def counting(patch, owner, name):
    def counted(*arguments):
        calls.append(arguments)
        return real(*arguments)

    calls, real = [], getattr(owner, name)
    patch.setattr(owner, name, counted)
    return calls


async def test_a_claim_costs_as_many_reads_however_many_others_are_prepared(rig, monkeypatch):
    reads, costs = counting(monkeypatch, Checkpoint, "_read_file"), []
    async with rig.run(Scripted(*cards(40))) as peer:
        for number in range(40):
            before = len(reads)
            assert (await peer.prepare(claim := await rig.claim(f"c{number}", f"d{number}", pod="p"))).devices
            costs.append(len(reads) - before)
        before = len(reads)
        assert await peer.unprepare(claim) == ""
    assert max(*costs, len(reads) - before) < 5


async def test_a_prepare_reads_the_checkpoint_once(rig, monkeypatch):
    async with rig.run(Hooked(*cards(2))) as peer:
        await peer.prepare(await rig.claim("other", "d1"))
        claim = await rig.claim("c", "d0", pod="p")
        await pass_time(1)
        reads = counting(monkeypatch, Checkpoint, "read")
        assert (await peer.prepare(claim)).devices
    assert len(reads) == 1


@pytest.mark.parametrize("fault", [None, "no inotify", "deleted directory"])
async def test_an_instance_sees_at_once_what_another_has_prepared_and_released(rig, monkeypatch, fault):
    def used_up(**_):
        raise OSError(errno.EMFILE, "Too many open files")

    if fault == "no inotify":
        monkeypatch.setattr(watch_table, "Inotify", used_up)
    async with rig.run(Hooked(card("a"))) as old, rig.run(Hooked(card("a"))) as new:
        if fault == "deleted directory":
            shutil.rmtree(rig.checkpoints)
        for number, (one, two) in enumerate([(old, new), (new, old), (old, new)]):
            assert (await one.prepare(held := await rig.claim(f"held{number}", "a"))).devices
            assert "still held" in (await two.prepare(await rig.claim(f"rival{number}", "a"))).error
            assert await one.unprepare(held) == ""


async def test_a_burst_of_claims_takes_turns_and_health_does_not_wait_for_one(rig):
    rig.set_timers(slow_claim=600)
    driver, gate = Hooked(*cards(30)), asyncio.Event()
    driver.gates = {device.id: gate for device in cards(30)}
    async with rig.run(driver) as peer, peer.health() as reports:
        claims = [await rig.claim(f"c{number}", f"d{number}") for number in range(29)]
        fetched = rig.cluster.requests["get", RESOURCE_CLAIMS]
        call = asyncio.create_task(peer.prepare_all(*claims))
        await eventually(lambda: driver.calls)
        driver.set(*cards(29), card("d29", health=Health.UNHEALTHY, message="hot"))
        await eventually(lambda: reports[-1]["d29"].message == "hot")
        assert rig.cluster.requests["get", RESOURCE_CLAIMS] - fetched == service.CLAIMS_AT_ONCE
        gate.set()
        assert all(prepared.devices for prepared in await call)


async def test_hung_hooks_give_up_their_turns(rig):
    rig.set_timers(slow_claim=0.01)
    driver, gate = Hooked(*cards(20)), asyncio.Event()
    driver.gates = {device.id: gate for device in cards(19)}
    async with rig.run(driver) as peer:
        call = asyncio.create_task(peer.prepare_all(*[await rig.claim(f"c{n}", f"d{n}") for n in range(19)]))
        await eventually(lambda: driver.calls)
        assert (await peer.prepare(await rig.claim("quick", "d19"))).devices
        gate.set()
        await call


async def test_callers_share_an_answer_but_never_one_that_is_older_than_their_question():
    async def ask():
        asked.append(len(asked))
        await asyncio.sleep(0)
        return asked[-1]

    asked, shared = [], SingleFlight(ask)
    assert await asyncio.gather(*(shared() for _ in range(5))) == [0, 1, 1, 1, 1]
    assert await shared() == 2


async def test_a_sick_device_has_only_its_own_slice_described_again(rig, monkeypatch):
    async with rig.run(driver := Scripted(*cards(320))):
        await rig.idle()
        described = counting(monkeypatch, Slice, "content")
        driver.set(*cards(319), card("d319", health=Health.UNHEALTHY))
        await eventually(lambda: rig.cluster.requests["update", RESOURCE_SLICES])
    assert {found.entries[0].name for found, *_ in described} == {"d256"}


async def test_a_wipe_is_left_to_end_and_costs_one_write_a_slice(rig):
    rig.set_timers(slice_wipe=600)
    async with rig.run(Scripted(*cards(130))):
        await rig.idle()
        before = rig.cluster.requests.copy()
        for found in rig.slices():
            await rig.cluster.delete(RESOURCE_SLICES, found["metadata"]["name"])
            await rig.idle()
            assert rig.cluster.requests["watch", RESOURCE_SLICES] == 1
        await eventually(lambda: len(rig.published()) == 130)
        spent = rig.cluster.requests - before
        assert [spent[verb, RESOURCE_SLICES] for verb in ("list", "create", "update")] == [1, 3, 0]


@pytest.mark.parametrize("news", ["a new kubelet", "a new device"])
async def test_a_node_that_loses_the_server_waits_its_turn_until_it_has_something_to_write(rig, monkeypatch, news):
    def longest(low, high):
        drawn.append((low, high))
        return high

    drawn = []
    rig.set_timers(reconnect_spread=600)
    monkeypatch.setattr(publisher.random, "uniform", longest)
    async with rig.run(driver := Scripted(card("a"))) as peer:
        await rig.idle()
        rig.cluster.stop()
        rig.cluster.start()
        await rig.cluster.delete_all(RESOURCE_SLICES)
        await eventually(lambda: (0, 600.0) in drawn)
        assert rig.cluster.requests["list", RESOURCE_SLICES] == 1
        if news == "a new kubelet":
            await peer.notify()
        else:
            driver.set(card("a"), card("b"))
        await eventually(lambda: "a" in rig.published())


async def test_callers_share_a_failure_too():
    async def fail():
        asked.append(None)
        await asyncio.sleep(0)
        raise TimeoutError

    asked, shared = [], SingleFlight(fail)
    outcomes = await asyncio.gather(*(shared() for _ in range(8)), return_exceptions=True)
    assert (set(map(type, outcomes)), len(asked)) == ({TimeoutError}, 2)
