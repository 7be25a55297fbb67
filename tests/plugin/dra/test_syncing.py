"""What waits for a claim's record to reach the disk."""

import asyncio
import os
import threading

import pytest

from kubeplug import CounterSet
from tests.plugin.dra.rig import Hooked
from tests.support.drivers import card
from tests.support.waiting import TIMEOUT, eventually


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
    def first_fsync_is_slow(_):
        if not syncing.is_set():
            syncing.set()
            may_end.wait(TIMEOUT)

    syncing, may_end = threading.Event(), threading.Event()
    parts = [card(id, counters={"gpu": {"units": units}}) for id, units in (("half", 1), ("full", 2))]
    findings = CounterSet("gpu", {"units": 2}), *parts
    half, full = await rig.claim("half", "half"), await rig.claim("full", "full")
    async with rig.run(Hooked(*findings)) as one, rig.run(Hooked(*findings)) as two:
        monkeypatch.setattr(os, "fsync", first_fsync_is_slow)
        first = asyncio.create_task(one.prepare(half))
        await eventually(syncing.is_set)
        second = asyncio.create_task((one if asked == "the same instance" else two).prepare(full))
        ended_early, _ = await asyncio.wait([second], timeout=0.1)
        may_end.set()
        granted, refused = await asyncio.gather(first, second)
    assert (ended_early, granted.error) == (set(), "")
    assert "overlap, in the counter set 'gpu'" in refused.error
