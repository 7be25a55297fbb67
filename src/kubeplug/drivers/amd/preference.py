"""Chooses the GPUs that are closest together, by the costs of AMD's plugin.

Two partitions of one card cost less than any other pair, so a cheapest set takes all that is free of each of its cards
but one. That leaves sets of cards to search, where AMD's plugin tries each of their orders.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from kubeplug import Choice
from kubeplug.drivers.amd.cards import Card
from kubeplug.drivers.amd.kfd import Topology

SAME_CARD = 30
MOST_STEPS = 10_000
"""About 30 ms, and enough for any choice among 16 cards. Beyond it, the best set so far is taken."""

_LINK_COSTS = {11: 10, 2: 40}  # XGMI and PCIe.
_OTHER_LINK = 50

Costs = Mapping[str, Mapping[str, int]]
"""Of two GPUs, by the addresses of their cards."""


def pair_costs(cards: Sequence[Card], topology: Topology) -> Costs:
    """All partitions of a card have the same links to other cards, so only the first's are read."""
    owners = {gpu.kfd.number: card.address for card in cards for gpu in card.gpus if gpu.kfd}
    types = {
        frozenset((card.address, owners[peer])): type
        for card in cards
        if (first := card.gpus[0].kfd)
        for peer, type in topology.links(first)
        if peer in owners
    }

    def cost(one: Card, other: Card) -> int:
        link = _LINK_COSTS.get(types.get(frozenset((one.address, other.address)), 0), _OTHER_LINK)
        return SAME_CARD if one is other else 20 + link + (10 if one.numa_node == other.numa_node else 20)

    return {one.address: {other.address: cost(one, other) for other in cards} for one in cards}


def closest(choice: Choice, card_of: Mapping[str, str], costs: Costs) -> list[str]:
    """Of equal sets, it takes the one on the fewest and fullest cards, which keeps the others whole."""
    free: defaultdict[str, list[str]] = defaultdict(list)
    for id in choice.available:
        if id not in choice.required:
            free[card_of[id]].append(id)
    cards = sorted(free, key=lambda card: (len(free[card]), card))
    held = Counter(card_of[id] for id in choice.required if id in card_of)
    size = min(choice.size - len(choice.required), sum(map(len, free.values())))
    if size <= 0:
        return list(choice.required)
    if not held and (roomy := next((card for card in cards if len(free[card]) >= size), None)):
        return free[roomy][:size]
    order = _cheapest(
        [len(free[card]) for card in cards],
        [[costs[one][other] for other in cards] for one in cards],
        [sum(count * costs[card][other] for other, count in held.items()) for card in cards],
        size,
    )
    return [*choice.required, *[id for place in order for id in free[cards[place]]][:size]]


def _cheapest(free: list[int], costs: list[list[int]], surcharges: list[int], size: int) -> tuple[int, ...]:
    """Returns the places of the cards to take from, of which only the last may keep some.

    A surcharge is what one more GPU of a card costs beside those that are taken.
    """
    places, steps = range(len(free)), 0

    def price(place: int, count: int, surcharges: list[int]) -> int:
        return count * surcharges[place] + count * (count - 1) // 2 * SAME_CARD

    def raised(place: int, count: int, surcharges: list[int]) -> list[int]:
        return [surcharge + count * cost for surcharge, cost in zip(surcharges, costs[place], strict=True)]

    def greedy(place: int) -> tuple[int, int, tuple[int, ...]]:
        total, left, now, taken = 0, size, surcharges, [place]
        while (count := free[taken[-1]]) < left:
            total, left, now = total + price(taken[-1], count, now), left - count, raised(taken[-1], count, now)
            taken.append(min((each for each in places if each not in taken), key=now.__getitem__))
        return total + price(taken[-1], left, now), len(taken), tuple(taken)

    best = min(map(greedy, places))
    # Among whole cards, each further pair is one of two cards.
    least = min([cost for row in costs for cost in row if cost != SAME_CARD or max(free) > 1] or [0])

    def search(taken: tuple[int, ...], total: int, left: int, now: list[int]) -> None:
        nonlocal best, steps
        steps += 1
        others = [place for place in places if place not in taken]
        bound = total + left * min(now[place] for place in others) + left * (left - 1) // 2 * least
        if steps > MOST_STEPS or (bound, len(taken) + -(-left // free[-1]), taken) > best:
            return
        for place in others:
            if free[place] >= left:
                best = min(best, (total + price(place, left, now), len(taken) + 1, (*taken, place)))
            elif not taken or place > taken[-1]:
                count = free[place]
                search((*taken, place), total + price(place, count, now), left - count, raised(place, count, now))

    search((), 0, size, surcharges)
    return best[2]
