"""The topology manager, in container scope and with devices as its only source of hints."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations

from kubeplug.node.pods import Rejection

MOST_NUMA_NODES = 8  # The kubelet's limit too: every subset is tried.

Nodes = frozenset[int]


class TopologyPolicy(StrEnum):
    NONE = "none"
    BEST_EFFORT = "best-effort"
    RESTRICTED = "restricted"
    SINGLE_NUMA_NODE = "single-numa-node"


@dataclass(frozen=True)
class Hint:
    nodes: Nodes
    preferred: bool


def hints_for(
    machine: Nodes, numa_nodes: Mapping[str, Sequence[int]], free: Iterable[str], reusable: Collection[str], count: int
) -> list[Hint]:
    """Every set of NUMA nodes that could serve one resource. The smallest conceivable ones are preferred."""

    def placement(ids: Iterable[str]) -> Counter[Nodes]:
        return Counter(frozenset(numa_nodes.get(name, ())) for name in ids)

    def within(nodes: Nodes, placed: Counter[Nodes]) -> int:
        return sum(number for place, number in placed.items() if place & nodes)

    everything, spare, reused = placement(numa_nodes), placement(free), placement(reusable)
    subsets = [frozenset(nodes) for size in range(1, len(machine) + 1) for nodes in combinations(machine, size)]
    smallest = min((len(nodes) for nodes in subsets if within(nodes, everything) >= count), default=len(machine))
    return [
        Hint(nodes, len(nodes) == smallest)
        for nodes in subsets
        if all(place & nodes for place in reused if place) and within(nodes, reused) + within(nodes, spare) >= count
    ]


def choose_nodes(policy: TopologyPolicy, machine: Nodes, hints: Sequence[Sequence[Hint]]) -> Nodes | None:
    """Merges the hints of a container's resources. None means anywhere."""
    if not hints:
        return None
    if policy is TopologyPolicy.SINGLE_NUMA_NODE:
        hints = [[hint for hint in some if hint.preferred and len(hint.nodes) == 1] for some in hints]
    first, *others = [some or [Hint(machine, False)] for some in hints]
    merged = set(first)
    for some in others:
        merged = {
            Hint(left.nodes & right.nodes, left.preferred and right.preferred and left.nodes == right.nodes)
            for left in merged
            for right in some
            if left.nodes & right.nodes
        }
    needed = max((min(len(hint.nodes) for hint in some) for some in hints if some), default=0)

    def rank(hint: Hint) -> tuple[object, ...]:
        # With no preferred hint, it is best to be as wide as the widest request needs, and no wider.
        size = len(hint.nodes)
        fit = (False, size) if hint.preferred else (size > needed, abs(size - needed))
        return not hint.preferred, fit, sorted(hint.nodes, reverse=True)

    best = min(merged, key=rank, default=Hint(machine, False))
    if not best.preferred and policy is not TopologyPolicy.BEST_EFFORT:
        raise Rejection(f"no NUMA placement of its devices meets the policy {policy}", "TopologyAffinityError")
    return best.nodes
