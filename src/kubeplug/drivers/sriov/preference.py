"""Picks a container's functions: on one NUMA node, and on one PF or on several."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from kubeplug import Choice, Device


def _pf(device: Device) -> Hashable:
    return device.attributes.get("rootDevice", device.id)


def _numa_node(device: Device) -> Hashable:
    return tuple(device.numa_nodes)


def prefer(choice: Choice, *, spread: bool) -> list[str]:
    """With `spread`, a second PF comes before one NUMA node, since a bond on one PF survives nothing."""
    required = [choice.available[id] for id in choice.required]
    nodes = _best_first(choice.available.values(), _numa_node, required, choice.size)
    if not spread:
        ranked = [device for node in nodes for pf in _best_first(node, _pf, required, choice.size) for device in pf]
    else:
        fitting = (
            node
            for node in nodes
            if len(node) >= choice.size
            and len(set(map(_pf, node))) >= min(choice.size, 2)
            and all(_numa_node(device) == _numa_node(node[0]) for device in required)
        )
        everywhere = [device for node in nodes for device in node]
        ranked = _in_turns(next(fitting, everywhere), required)
    return list(dict.fromkeys(device.id for device in (*required, *ranked)))[: choice.size]


def _best_first(
    devices: Iterable[Device], key: Callable[[Device], Hashable], required: Sequence[Device], size: int
) -> list[list[Device]]:
    """Groups them. First come groups with what is required, then the smallest that is enough, then the largest."""
    groups: defaultdict[Hashable, list[Device]] = defaultdict(list)
    for device in devices:
        groups[key(device)].append(device)
    taken = set(map(key, required))
    return sorted(
        groups.values(), key=lambda group: (key(group[0]) not in taken, len(group) < size, abs(len(group) - size))
    )


def _in_turns(devices: Sequence[Device], required: Sequence[Device]) -> list[Device]:
    """One of each PF, then a second of each. The PFs with the most free go first, so that later pods can spread too."""
    free, turns, places = Counter(map(_pf, devices)), Counter(map(_pf, required)), {}
    taken = {device.id for device in required}
    others = [device for device in devices if device.id not in taken]
    for device in others:
        places[device.id] = turns[_pf(device)], -free[_pf(device)]
        turns[_pf(device)] += 1
    return sorted(others, key=lambda device: places[device.id])
