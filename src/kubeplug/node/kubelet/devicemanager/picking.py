"""Which devices a container gets. Where the kubelet's pick is arbitrary, ours follows the plugin's list."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass


@dataclass(frozen=True)
class Pick:
    size: int
    settled: Sequence[str]
    candidates: Sequence[str] = ()
    """What the rest is chosen from, best first. Empty if there is nothing left to choose."""

    def complete(self, preferred: Iterable[str] = ()) -> list[str]:
        """IDs that are no candidates are ignored, and a short answer is topped up."""
        allowed = set(self.candidates)
        ranked = [*self.settled, *(name for name in preferred if name in allowed), *self.candidates]
        return list(dict.fromkeys(ranked))[: self.size]


def plan_pick(
    size: int,
    reusable: Sequence[str],
    free: Sequence[str],
    numa_nodes: Mapping[str, Sequence[int]],
    hinted: Set[int] | None,
) -> Pick:
    """There must be enough of `reusable` and `free` together."""
    if (needed := size - len(reusable)) <= 0:
        return Pick(size, reusable[:size])
    if hinted is None:
        return Pick(size, reusable, free)
    aligned = [name for name in free if not hinted.isdisjoint(numa_nodes.get(name, ()))]
    if len(aligned) > needed:
        return Pick(size, reusable, aligned)
    if len(aligned) == needed:
        return Pick(size, [*reusable, *aligned])
    unaligned = [name for name in free if name in numa_nodes and hinted.isdisjoint(numa_nodes[name])]
    return Pick(size, [*reusable, *aligned], [*unaligned, *(name for name in free if name not in numa_nodes)])
