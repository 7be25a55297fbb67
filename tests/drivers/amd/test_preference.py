import random
from itertools import combinations

import pytest

from kubeplug import Choice, Device
from kubeplug.drivers.amd import preference
from tests.drivers.amd.findings import GPU, Findings, driver_on, shared
from tests.drivers.amd.machines import MI210, MI300X, server


def choice_of(ids, size, required=()):
    return Choice(resource=GPU, size=size, available={id: Device(id=id, resource=GPU) for id in ids}, required=required)


async def prefer(host, available, size, required=()):
    driver = driver_on(host)
    Findings(driver)
    return await driver.prefer(choice_of(available, size, required))


async def test_xgmi_counts_for_more_than_the_numa_node(host):
    near, alone, far = (host.add(MI210, numa_node=node, hive=hive).address for node, hive in [(0, 1), (0, 2), (1, 1)])
    assert await prefer(host, [near, alone, far], 2) == [near, far]
    assert await prefer(host, [near, alone, far], 2, [alone]) == [alone, near]


async def test_a_card_with_no_link_is_the_dearest(host):
    host.add(MI210, publish=False).is_in_kfd = False
    linked = [host.add(MI210).address for _ in range(2)]
    assert await prefer(host, [card.address for card in host.cards], 2) == linked


async def test_partitions_come_from_the_fullest_card_that_has_enough(machine):
    host = server(machine, 3, MI300X, ("QPX", "NPS1"))
    first, second, third = (card.ids for card in host.cards)
    assert await prefer(host, first + second[1:] + third[3:], 2) == second[1:3]
    assert await prefer(host, first + second[1:] + third[3:], 5) == first + second[1:2]


def test_replicas_are_spread(node, host):
    cards = [host.add(MI210, hive=1).address for _ in range(2)]
    node.serve(driver_on(host, sharing=shared({"replicas": 4})))
    assert sorted(id.partition("::")[0] for id in node.admit({GPU: 2}).device_ids) == cards


@pytest.mark.parametrize("seed", range(4))
def test_no_set_is_cheaper(seed):
    chance = random.Random(seed)
    for _ in range(60):
        cards = "abcdef"[: chance.randint(1, 6)]
        card_of = {f"{card}{n}": card for card in cards for n in range(chance.choice([1, 1, 2, 3]))}
        pairs = {frozenset(pair): chance.choice([40, 50, 70, 80, 90]) for pair in combinations(cards, 2)}
        costs = {one: {other: pairs.get(frozenset((one, other)), 30) for other in cards} for one in cards}
        size = chance.randint(1, len(card_of))
        required = chance.sample(list(card_of), chance.randint(0, min(size, 2)))

        def cost(ids, costs=costs, card_of=card_of):
            return sum(costs[card_of[one]][card_of[other]] for one, other in combinations(ids, 2))

        chosen = preference.closest(choice_of(card_of, size, required), card_of, costs)
        assert len(set(chosen)) == size
        assert set(required) <= set(chosen)
        assert cost(chosen) == min(cost(ids) for ids in combinations(card_of, size) if set(required) <= set(ids))


def test_among_very_many_cards_a_hive_is_still_found():
    cards = [f"{number:02}" for number in range(64)]
    hive = cards[3::4]
    costs = {a: {b: 30 if a == b else 40 if a in hive and b in hive else 70 for b in cards} for a in cards}
    assert sorted(preference.closest(choice_of(cards, 16), dict(zip(cards, cards, strict=True)), costs)) == hive
