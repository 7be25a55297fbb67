"""A link's change reads only its adapter, and the updates agree with a discovery."""

import random

import pytest

from kubeplug.drivers import polling
from tests.drivers.following import following, reads, send_uevent
from tests.drivers.rdma.cards import INTEL, entry, rdma
from tests.support.waiting import eventually

pytestmark = [pytest.mark.racy, pytest.mark.usefixtures("kernel")]

ENTRIES = (
    entry("pool"),
    entry("each", selectors={"linkTypes": ["ether"]}, each=True),
    entry("named", selectors={"ifNames": ["second"]}),
)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(polling, "POLL_INTERVAL", 0.005)


@pytest.mark.parametrize(("seed", "interfaces_change"), [(0, False), (1, True), (2, True)])
async def test_updates_agree_with_a_discovery(cards, kernel, seed, interfaces_change):
    rng = random.Random(seed)
    cards.add_net_interface(None, "bond0")
    cards.add_rdma("bond0", "rxe0", 3)
    async with following(rdma(cards, *ENTRIES)) as followed:
        fresh = rdma(cards, *ENTRIES)
        for _ in range(40):
            name = rng.choice(["second", "third"])
            if not interfaces_change or rng.random() < 0.7:
                cards.set_carrier(rng.choice(["ib0", "ens1", "ens2", "bond0"]), rng.random() < 0.5)
            elif cards.path(f"/sys/class/net/{name}").exists():
                cards.unplug(directory := cards._directory(name))
                send_uevent(kernel, "remove", "net", directory)
            else:
                send_uevent(kernel, "add", "net", cards.add_net_interface(INTEL, name))
            await followed.agrees_with(fresh.discover)
        assert interfaces_change or not followed.discoveries  # A name that is polled prompts one when it comes or goes.


async def test_a_links_change_reads_nothing_of_another_adapter(cards):
    async with following(rdma(cards, *ENTRIES)) as followed:
        with reads(["open", "listdir"]) as paths:
            cards.set_carrier("ens2", False)
            await eventually(lambda: any(device.health != "Healthy" for device in followed.snapshot.devices))
        assert [path for path in paths if "hca2" in path]
        assert [
            path for path in paths if any(each in path for each in ("0000:41:", "hca0", "hca1", "ens1", "ib0"))
        ] == []
        assert {device.id for item in followed.items for device in item.devices} == {f"each-{INTEL}"}
        assert followed.discoveries == 0


async def test_an_interface_that_no_config_names_needs_only_its_uevent(cards, kernel):
    cards.set_carrier("ens2", False)
    async with following(rdma(cards, *ENTRIES)) as followed:
        before = followed.snapshot
        send_uevent(kernel, "add", "net", cards.add_net_interface(INTEL, "third"))
        await followed.agrees_with(rdma(cards, *ENTRIES).discover)
        assert (followed.snapshot != before, followed.discoveries) == (True, 0)
