"""Picks the GPUs that are best connected to each other, or packs replicas. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import comb
from operator import add

from kubeplug import Choice
from kubeplug.drivers.nvidia.hardware import Gpu

# NVML's levels run from "same board" to "across CPUs". The points are those of NVIDIA's plugin.
_PCIE_POINTS = {0: 60, 10: 50, 20: 40, 30: 30, 40: 20, 50: 10}
_NVLINK_POINTS = 100
_MOST_SEARCHED = 16

Matrix = Sequence[Sequence[int]]


def link_scores(gpus: Sequence[Gpu], pcie_levels: Mapping[frozenset[str], int]) -> Matrix:
    scores = [[0] * len(gpus) for _ in gpus]
    for row, first in enumerate(gpus):
        for column, second in enumerate(gpus[:row]):
            nvlinks = first.nvlink_peers.count(second.pci_address) + min(first.nvswitch_links, second.nvswitch_links)
            pcie = _PCIE_POINTS.get(pcie_levels.get(frozenset((first.uuid, second.uuid)), -1), 0)
            scores[row][column] = scores[column][row] = nvlinks * _NVLINK_POINTS + pcie
    return scores


def best_connected(scores: Matrix, required: Sequence[int], size: int) -> list[int]:
    """Picks the `size` GPUs, `required` among them, whose pairs score most.

    Among equals, it takes those with the weakest links to the rest, which keeps good groups for later pods.
    """
    free = [gpu for gpu in range(len(scores)) if gpu not in required]
    wanted = size - len(required)
    if wanted <= 0:
        return list(required)
    while len(free) > max(_MOST_SEARCHED, wanted):
        others = [*free, *required]
        free.remove(min(reversed(free), key=lambda gpu: sum(scores[gpu][other] for other in others)))
    return [*required, *(_search(scores, required, free, wanted) if wanted < len(free) else free)]


def _search(scores: Matrix, required: Sequence[int], free: Sequence[int], wanted: int) -> list[int]:
    """Tries every set, by joining each subset of one half to each of the other: whole lists are added at once.

    One integer ranks a set. From the top, it holds the score, the links to the rest, and a bit for each member.
    """
    bits = {gpu: 1 << place for place, gpu in enumerate(reversed(free))}
    link_unit = 1 << len(free)
    score_unit = link_unit * (sum(map(sum, scores)) + 1)

    def links(gpu: int, others: Sequence[int]) -> list[int]:
        return [scores[gpu][other] * score_unit for other in others]

    def ranks(half: Sequence[int]) -> list[int]:
        table = [0]
        for place, gpu in enumerate(half):
            alone = sum(links(gpu, required)) - sum(scores[gpu]) * link_unit + bits[gpu]
            table += [
                rank + alone + gain for rank, gain in zip(table, _subset_sums(links(gpu, half[:place])), strict=True)
            ]
        return table

    left, right = free[: len(free) // 2], free[len(free) // 2 :]
    right_subsets = sorted(range(1 << len(right)), key=int.bit_count)
    starts = list(accumulate((comb(len(right), count) for count in range(len(right) + 1)), initial=0))

    def rows(first: Sequence[int], quarter: Sequence[int]) -> list[list[int]]:
        """For each subset of `quarter`: `first` plus its links to each right subset, the smaller ones first."""
        table = [[first[subset] for subset in right_subsets]]
        for gpu in quarter:
            gains = list(map(_subset_sums(links(gpu, right)).__getitem__, right_subsets))
            table += [list(map(add, row, gains)) for row in table]
        return table

    # Two small tables stand for the one that would hold every pair of subsets.
    low, high = rows(ranks(right), left[: len(left) // 2]), rows([0] * len(right_subsets), left[len(left) // 2 :])
    best = max(
        rank + max(map(add, low[subset % len(low)][span], high[subset // len(low)][span]))
        for subset, rank in enumerate(ranks(left))
        if 0 <= (count := wanted - subset.bit_count()) <= len(right)
        for span in [slice(starts[count], starts[count + 1])]
    )
    return [gpu for gpu in free if best & bits[gpu]]


def _subset_sums(values: Sequence[int]) -> list[int]:
    """Returns a list whose item n is the sum of the values whose bits are set in n."""
    sums = [0]
    for value in values:
        sums += [total + value for total in sums]
    return sums


def packed(choice: Choice) -> list[str]:
    """Ranks the replicas of the busiest device first, which keeps the others whole."""
    free = Counter(device.id for id, device in choice.available.items() if id not in choice.required)
    order = {id: place for place, id in enumerate(free)}

    def rank(id: str) -> tuple[int, int]:
        device = choice.available[id]
        return free[device.id] - device.replica_count, order.get(device.id, 0)

    return sorted(choice.available, key=rank)
