"""The allocation policies of Intel's plugin, which here also count what the kubelet requires. No I/O."""

from collections import defaultdict

from kubeplug import Choice


def packed(choice: Choice) -> list[str]:
    """The first IDs in text order, so that one card fills before the next is used."""
    return [*choice.required, *sorted(choice.available.keys() - choice.required)][: choice.size]


def balanced(choice: Choice) -> list[str]:
    """Each pick is from the card with the most free replicas, and of those from the first by name."""
    free = defaultdict(list)
    for id in sorted(choice.available.keys() - choice.required):
        free[id.partition("-")[0]].append(id)
    ranked = sorted((place - len(ids), card, id) for card, ids in free.items() for place, id in enumerate(ids))
    return [*choice.required, *(id for _, _, id in ranked)][: choice.size]
