"""What waits for a claim's record to reach the disk."""

import asyncio
import os
import threading

import pytest

from kubeplug import CounterSet
from tests.plugin.dra.rig import Hooked
from tests.support.clock import pass_time
from tests.support.drivers import card
from tests.support.waiting import TIMEOUT, eventually


class SlowDisk:
    """Its first sync lasts until `may_end` is set."""

    def __init__(self, monkeypatch):
        self.syncing, self.may_end = threading.Event(), threading.Event()
        monkeypatch.setattr(os, "fsync", self._fsync)

    def _fsync(self, _):
        if not self.syncing.is_set():
            self.syncing.set()
            self.may_end.wait(TIMEOUT)


async def test_a_record_is_synced_before_prepare_and_its_removal_after_release(rig, monkeypatch):
    def fsync(descriptor):
        is_directory = os.path.samestat(os.fstat(descriptor), rig.checkpoints.stat())
        driver.calls.append("sync directory" if is_directory else "sync file")

    async with rig.run(driver := Hooked(card("a"))) as peer:
        monkeypatch.setattr(os, "fsync", fsync)
        await peer.prepare(claim := await rig.claim("c", "a"))
        await peer.unprepare(claim)
    assert driver.calls == ["sync file", "sync directory", "prepare a", "release a", "sync directory"]


@pytest.mark.racy
@pytest.mark.parametrize("asked", ["the same instance", "another instance"])
async def test_a_partition_waits_for_the_record_of_one_that_overlaps_it(rig, monkeypatch, asked):
    parts = [card(id, counters={"gpu": {"units": units}}) for id, units in (("half", 1), ("full", 2))]
    findings = CounterSet("gpu", {"units": 2}), *parts
    half, full = await rig.claim("half", "half"), await rig.claim("full", "full")
    async with rig.run(Hooked(*findings)) as one, rig.run(Hooked(*findings)) as two:
        disk = SlowDisk(monkeypatch)
        first = asyncio.create_task(one.prepare(half))
        await eventually(disk.syncing.is_set)
        second = asyncio.create_task((one if asked == "the same instance" else two).prepare(full))
        ended_early, _ = await asyncio.wait([second], timeout=0.1)
        disk.may_end.set()
        granted, refused = await asyncio.gather(first, second)
    assert (ended_early, granted.error) == (set(), "")
    assert "overlap, in the counter set 'gpu'" in refused.error


@pytest.mark.racy
async def test_an_unprepare_that_came_before_the_record_still_has_its_device_to_itself(rig, monkeypatch):
    class SlowRelease(Hooked):
        async def release(self, grant):
            await super().release(grant)
            await released.wait()

    released = asyncio.Event()
    ending, starting = await rig.claim("ending", "s"), await rig.claim("starting", "s")
    async with rig.run(driver := SlowRelease(card("s", shareable=True))) as peer:
        disk = SlowDisk(monkeypatch)
        calls = [asyncio.create_task(peer.prepare(ending))]
        await eventually(disk.syncing.is_set)
        calls.append(asyncio.create_task(peer.unprepare(ending)))
        await asyncio.wait(calls, timeout=0.1)
        disk.may_end.set()
        await eventually(lambda: "release s" in driver.calls)
        calls.append(asyncio.create_task(peer.prepare(starting)))
        await pass_time(2)
        during_release = driver.calls.copy()
        released.set()
        await asyncio.gather(*calls)
    assert during_release == ["prepare s", "release s"]
    assert driver.calls == [*during_release, "prepare s"]
