"""A table that inherits from its predecessor says what a new one says, and looks only at the change."""

import random
from types import SimpleNamespace

import pytest

from kubeplug import Api
from kubeplug.plugin.holdings.availability import Holding, Orphan, Orphans
from kubeplug.plugin.holdings.cordons import Cordon
from kubeplug.plugin.holdings.offers import Offer, OfferIndex, OfferTable
from kubeplug.plugin.inventory.snapshot import Snapshot
from kubeplug.system.latest import Latest
from tests.support.drivers import RESOURCE, Scripted, card


def offer(id, hardware):
    return Offer(card(id, hardware=[f"card/{hardware}"]), None)


def table_of(offers, old=None, changed=()):
    table = OfferTable(Api.DRA, "card.example.com", dict(offers), None)
    if old:
        table.inherit(old, changed)
    return table


def matching(hardware):
    """Returns a function of what a table finds for a cordon and an orphan that have the hardware."""
    names = (f"card/{hardware}",)
    cordons = [Cordon(RESOURCE, "old", names)]
    orphans = Orphans([Orphan(Holding(api=Api.DRA, plugin="card.example.com", id="old"), names)])
    return lambda table: (table.cordoned(cordons, set()), {each.device: each for each, _ in table.overlapping(orphans)})


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_a_new_one(seed):
    rng, offers, table, matches, found = random.Random(seed), {}, None, matching(0), 0
    for _ in range(300):
        for id in (changed := rng.sample("abcdef", rng.randint(0, 2))):
            offers[id] = offer(id, rng.randrange(3))
            if rng.random() < 0.3:
                del offers[id]
        table = table_of(offers, table, changed)
        if rng.random() < 0.1:
            matches = matching(rng.randrange(3))
        if rng.random() < 0.3:
            assert matches(table) == matches(table_of(offers))
            found += all(matches(table))
    assert found > 10


def test_beside_a_cordon_and_an_orphan_a_change_costs_one_device(monkeypatch):
    offers, matches, looks = {str(n): offer(str(n), n) for n in range(100)}, matching(0), []
    matches(old := table_of(offers))
    for owner, name in (Cordon, "covers"), (Orphans, "overlapping"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real, name=name: looks.append(name) or real(*given))
    cordoned, overlapping = matches(table_of(offers | {"7": offer("7", 0)}, old, ["7"]))
    assert {id for _, id in cordoned} == overlapping.keys() == {"0", "7"}
    assert looks == ["covers", "overlapping"]


def test_the_ids_of_one_reply_are_looked_up_once_for_all_its_holdings(monkeypatch, tmp_path):
    ids, by_name, looks = tuple(map(str, range(50))), OfferIndex._by_name, []
    inventory = SimpleNamespace(driver=Scripted(), snapshot=Latest(Snapshot()))
    inventory.driver.host_root = tmp_path
    offers = {id: Offer(card(id, hardware=[f"card/{id}"]), inventory) for id in ids}
    index = OfferIndex([OfferTable(Api.DEVICE_PLUGIN, RESOURCE, offers, None)])
    monkeypatch.setattr(OfferIndex, "_by_name", lambda self, holding: looks.append(holding) or by_name(self, holding))
    for id in ids:
        holding = Holding(api=Api.DEVICE_PLUGIN, plugin=RESOURCE, id=id, granted_with=ids)
        assert index.identified(holding).hardware == (f"card/{id}",)
    assert len(looks) == 2 * len(ids)
