"""Decides which devices are published, and in which slice. No I/O."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from kubeplug.cluster.api import Object
from kubeplug.model.device import CounterSet, Health
from kubeplug.plugin.dra.pool import Pool, PoolDevice, left_out
from kubeplug.plugin.dra.slices.encoding import describe_counter_set, describe_device
from kubeplug.plugin.dra.slices.features import ServerFeatures
from kubeplug.plugin.dra.validation import MOST_COUNTERS

T = TypeVar("T")

# 128 are allowed until one has a taint. With 64, a device that falls sick never moves the others.
_DEVICES_A_SLICE = 64
_LEAST_USE = 0.25
_COUNTER_SETS_A_SLICE = 8
_CONSUMED_COUNTERS_A_SLICE = 1024  # Up to 1.34.


@dataclass
class Slice:
    entries: list[PoolDevice] = field(default_factory=list)
    counter_sets: Sequence[CounterSet] = ()

    def content(self, driver: str, features: ServerFeatures) -> Object:
        devices = [describe_device(e, driver, taints=features.taints, sharing=features.sharing) for e in self.entries]
        content = {"devices": devices, "sharedCounters": [describe_counter_set(found) for found in self.counter_sets]}
        return {key: value for key, value in content.items() if value}


def lay_out(
    pool: Pool, features: ServerFeatures, refused: Mapping[str, str], published: Sequence[Sequence[str]] = ()
) -> tuple[list[Slice], list[str]]:
    """Returns at least one slice, and what the operator should know.

    `refused` gives the server's reasons, by name. `published` has the names in each present slice without counter sets.
    """
    entries, notes = list(pool.catalog.entries.values()), []
    plain = [entry for entry in entries if not entry.device.counters]
    if not features.sharing and any(entry.device.shareable for entry in entries):
        notes.append("shareable devices serve one claim each: the API server's gate DRAConsumableCapacity is off")
    if not features.counters:
        if len(plain) < len(entries):
            notes.append(
                "devices that consume counters are left out, since overlapping ones could be given to different "
                "pods: turn on the feature gate DRAPartitionableDevices"
            )
        slices = _of_devices(plain, published)
    elif features.counters_apart:
        used = {name for entry in entries for name in entry.device.counters}
        sets = [found for name, found in pool.catalog.counter_sets.items() if name in used]
        slices = _of_devices(entries, published) + [Slice([], chunk) for chunk in chunks(sets, _COUNTER_SETS_A_SLICE)]
    else:
        slices = _of_devices(plain, published) + list(_with_their_counters(entries, pool.catalog.counter_sets, notes))
    # Devices are taken out only now, so that the others stay in their slices.
    for found in slices:
        notes += [left_out(entry.device, refused[entry.name]) for entry in found.entries if entry.name in refused]
        found.entries = [e for e in found.entries if e.name not in refused and _is_offered(e, pool, features)]
    if not features.taints and any(_must_be_avoided(entry) for entry in entries if entry.name not in pool.withheld):
        notes.append("sick and tainted devices are withdrawn: the API server's gate DRADeviceTaints is off")
    return slices or [Slice()], notes


def _is_offered(entry: PoolDevice, pool: Pool, features: ServerFeatures) -> bool:
    if entry.device.counters and entry.name in pool.held:  # Withdrawing it would free its counters.
        return True
    return entry.name not in pool.withheld and (features.taints or not _must_be_avoided(entry))


def _must_be_avoided(entry: PoolDevice) -> bool:
    return entry.device.health is not Health.HEALTHY or any(taint.effect != "None" for taint in entry.device.taints)


def _of_devices(entries: list[PoolDevice], published: Sequence[Sequence[str]]) -> list[Slice]:
    """Leaves each device in its slice, and puts a new one in the first with room. Within a slice, the order is theirs.

    An emptied slice stays, since each slice states how many there are. They are packed afresh once most room is unused.
    """
    if len(entries) <= len(published) * _DEVICES_A_SLICE * _LEAST_USE:
        published = ()
    homes = {name: number for number, names in enumerate(published) for name in names[:_DEVICES_A_SLICE]}
    residents = Counter(homes.get(entry.name) for entry in entries)
    room = (number for number in itertools.count() for _ in range(_DEVICES_A_SLICE - residents[number]))
    slices = [Slice() for _ in range(max(len(published), math.ceil(len(entries) / _DEVICES_A_SLICE)))]
    for entry in entries:
        slices[homes[entry.name] if entry.name in homes else next(room)].entries.append(entry)
    return slices


def chunks(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def _with_their_counters(
    entries: list[PoolDevice], sets: Mapping[str, CounterSet], notes: list[str]
) -> Iterator[Slice]:
    """A slice for each group of counter sets that devices tie together."""
    groups = {name: frozenset([name]) for name in sets}
    for entry in entries:
        joined = frozenset[str]().union(*(groups[name] for name in entry.device.counters))
        groups |= dict.fromkeys(joined, joined)
    members: dict[frozenset[str], list[PoolDevice]] = {}
    for entry in entries:
        if entry.device.counters:
            members.setdefault(groups[next(iter(entry.device.counters))], []).append(entry)
    for group, found in members.items():
        consumed = sum(len(amounts) for entry in found for amounts in entry.device.counters.values())
        defined = sum(len(sets[name].counters) for name in group)
        if defined > MOST_COUNTERS or len(found) > 2 * _DEVICES_A_SLICE or consumed > _CONSUMED_COUNTERS_A_SLICE:
            notes.append(
                f"the devices that consume from {', '.join(sorted(group))} are left out: before Kubernetes 1.35 they "
                f"must share one slice, of {2 * _DEVICES_A_SLICE} devices and {MOST_COUNTERS} counters; use fewer"
            )
        else:
            yield Slice(found, [sets[name] for name in sorted(group)])
