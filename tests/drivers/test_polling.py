import asyncio
import time
from contextlib import aclosing

import pytest

from kubeplug import linux
from kubeplug.drivers import polling
from kubeplug.drivers.polling import Poller
from kubeplug.testing import Machine


@pytest.fixture
async def polled(tmp_path, monkeypatch):
    monkeypatch.setattr(polling, "POLL_INTERVAL", 0.01)
    machine, poller = Machine(tmp_path), Poller(tmp_path)
    carrier = f"{machine.add_net_interface(None, 'eth0')}/carrier"
    async with aclosing(poller.changes()) as changes:
        yield machine, poller, carrier, lambda: asyncio.wait_for(anext(changes), 5)


async def test_each_change_yields_even_if_no_scan_follows(polled):
    machine, poller, carrier, change = polled
    poller.follow({carrier: "1"})
    for act in lambda: machine.set_carrier("eth0", False), lambda: machine.unplug("eth0"):
        act()
        assert await change() == {linux.Change(path=carrier)}


async def test_a_change_between_the_scans_read_and_its_end_is_not_missed(polled):
    _, poller, carrier, change = polled
    poller.follow({carrier: "0"})
    await change()


@pytest.mark.parametrize("has_files", [True, False])
async def test_nothing_yields_until_the_time_that_was_asked_for(polled, has_files):
    _, poller, carrier, change = polled
    poller.follow({carrier: "1"} if has_files else {}, until=(until := time.monotonic() + 0.1))
    assert await change() == {polling.DUE}
    assert time.monotonic() >= until
