"""A driver's pool: its devices under their DRA names, as claims, slices and health all see them. No I/O."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from kubeplug.cluster.api import Object
from kubeplug.errors import describe
from kubeplug.model.device import CounterSet, Device, Health, Taint, Version
from kubeplug.model.dra_names import (
    PARENT_ATTRIBUTE,
    RESOURCE_ATTRIBUTE,
    dra_device_name,
    qualified_device_name,
    resource_attribute,
)
from kubeplug.plugin.dra import validation
from kubeplug.plugin.inventory.snapshot import Snapshot
from kubeplug.plugin.inventory.tracked import TrackedMap

MOST_ENTRIES = 16_384
_NUMA_ATTRIBUTE = "numaNode"


@dataclass(frozen=True, slots=True)
class PoolDevice:
    """One thing that the scheduler can allocate: a device, or one of its replicas."""

    name: str
    device: Device
    replica_id: str


@dataclass(frozen=True, eq=False)
class Catalog:
    """What the driver has found that DRA can serve."""

    entries: TrackedMap[str, PoolDevice] = field(default_factory=TrackedMap)
    counter_sets: Mapping[str, CounterSet] = field(default_factory=dict)
    rejections: Sequence[str] = ()
    failure: str | None = None
    """Why a device that is absent may still exist."""
    resources: Sequence[str] = ()
    """All that the driver has ever had."""
    snapshot: Snapshot = field(default_factory=Snapshot)
    """What it was built from."""
    is_plain: bool = False
    """Whether every device is in it under its own name, so that one which comes or goes affects no other."""


@dataclass(frozen=True)
class Pool:
    """A catalog, with what pods hold of it."""

    catalog: Catalog
    held: Set[str] = frozenset()
    """The names of the partitions that prepared claims hold."""
    withheld: Set[str] = frozenset()
    """The names whose hardware a pod holds under another name."""


def with_withheld(catalog: Catalog, reasons: Mapping[str, str]) -> Catalog:
    """Gives the entries that are withheld a health, and a message, that says what they wait for."""
    entries = {
        name: replace(entry, device=replace(entry.device, health=Health.UNHEALTHY, message=f"withheld, as {reason}"))
        for name, reason in reasons.items()
        if (entry := catalog.entries.get(name))
    }
    return replace(catalog, entries=catalog.entries.updated(entries)) if entries else catalog


def with_cordons(catalog: Catalog, names: Iterable[str], driver: str) -> Catalog:
    """Taints the entries, which keeps new claims away and evicts nobody."""
    taint = Taint(f"{driver}/cordoned")
    entries = {
        name: replace(
            entry, device=replace(entry.device, taints=[*entry.device.taints[: validation.MOST_TAINTS - 1], taint])
        )
        for name in names
        if (entry := catalog.entries.get(name))
    }
    return replace(catalog, entries=catalog.entries.updated(entries)) if entries else catalog


def left_out(device: Device, problem: str) -> str:
    return f"device {device.id!r} is left out: {problem}"


def build_catalog(
    snapshot: Snapshot, driver: str, previous: Catalog | None = None, seniority: Sequence[str] = ()
) -> Catalog:
    """Of resources that share an ID, the first in `seniority` gets the plain name, or else the first discovered."""
    if previous and (patched := _patched(previous, snapshot, driver)) is not None:
        return replace(previous, entries=patched, failure=snapshot.failure, resources=seniority, snapshot=snapshot)
    ranks = {resource: rank for rank, resource in enumerate(seniority)}
    owners: dict[str, str] = {}
    if len({device.resource for device in snapshot.devices}) > 1:
        for device in sorted(snapshot.devices, key=lambda device: ranks.get(device.resource, len(ranks))):
            for replica_id in device.replica_ids if device.replica_count <= MOST_ENTRIES else ():
                owners.setdefault(replica_id, device.resource)
    checked = {id(entry.device) for entry in previous.entries.values()} if previous else set()
    entries: dict[str, PoolDevice] = {}
    counter_sets, rejections = {}, []
    for counter_set in snapshot.counter_sets:
        if problem := validation.counter_set_problem(counter_set):
            rejections.append(f"counter set {counter_set.name!r} is left out: {problem}")
        else:
            counter_sets[counter_set.name] = counter_set
    for device in snapshot.devices:
        problem = None if id(device) in checked else _device_problem(device, driver)
        if device.replica_count > (room := MOST_ENTRIES - len(entries)):
            advice = f"lower its {device.replica_count:,} replicas to at most {room:,}" if room else "list fewer"
            problem = f"a driver publishes at most {MOST_ENTRIES:,} devices and replicas; {advice}"
        if problem := problem or validation.counters_problem(device, counter_sets) or _add(device, entries, owners):
            rejections.append(left_out(device, problem))
    is_plain = not rejections and not (owners and any(map(_is_qualified, entries.values())))
    return Catalog(TrackedMap(entries), counter_sets, rejections, snapshot.failure, seniority, snapshot, is_plain)


def _is_qualified(entry: PoolDevice) -> bool:
    return entry.name != entry.replica_id and entry.name != dra_device_name(entry.device, entry.replica_id)


def _patched(previous: Catalog, snapshot: Snapshot, driver: str) -> TrackedMap[str, PoolDevice] | None:
    """Returns the entries after a driver's updates, or None if those may affect devices that they do not name."""
    before = previous.snapshot.by_key
    keys = snapshot.by_key.touched_since(before)
    if keys is None or snapshot.counter_sets is not previous.snapshot.counter_sets:
        return None
    changes: dict[str, PoolDevice | None] = {}
    for key in keys:
        old, new = before.get(key), snapshot.by_key.get(key)
        if new and (_device_problem(new, driver) or validation.counters_problem(new, previous.counter_sets)):
            return None
        if old and not (own := _entries_of(old, previous)):
            return None
        if old and new and old.replicas == new.replicas:
            changes |= {entry.name: PoolDevice(entry.name, new, entry.replica_id) for entry in own}
        elif not previous.is_plain or (old and new):
            return None
        elif old:
            changes |= dict.fromkeys(entry.name for entry in own)
        elif new and (len(previous.entries) + len(changes) + new.replica_count > MOST_ENTRIES):
            return None
        elif new:
            for replica_id in new.replica_ids:
                if (name := dra_device_name(new, replica_id)) in previous.entries or name in changes:
                    return None
                changes[name] = PoolDevice(name, new, replica_id)
    return previous.entries.updated(changes)


def _entries_of(device: Device, catalog: Catalog) -> list[PoolDevice]:
    """Returns none for a device that is left out."""
    ids = device.replica_ids if device.replica_count <= MOST_ENTRIES else ()
    names = (name(device, id) for id in ids for name in (dra_device_name, qualified_device_name))
    found = {entry.name: entry for name in names if (entry := catalog.entries.get(name))}
    return [entry for entry in found.values() if entry.device == device]


def _device_problem(device: Device, driver: str) -> str | None:
    try:
        return validation.device_problem(device, driver)
    except Exception as error:  # A driver's own objects can raise when they are compared or printed.
        return f"checking it raised {describe(error)}"


def _add(device: Device, entries: dict[str, PoolDevice], owners: Mapping[str, str]) -> str | None:
    own = {}
    for replica_id in device.replica_ids:
        name = dra_device_name(device, replica_id)
        owner = entries[name].device.resource if name in entries else owners.get(replica_id, device.resource)
        if owner != device.resource:
            name = qualified_device_name(device, replica_id)
        if name in entries or name in own:
            return f"its name in the slices, {name!r}, is taken; give each device and replica its own ID"
        own[name] = PoolDevice(name, device, replica_id)
    entries |= own
    return None


def with_vanished(catalog: Catalog, held: Iterable[PoolDevice], counter_sets: Iterable[CounterSet]) -> Catalog:
    """Adds what claims hold and the driver no longer finds: pods must see it sick, and its counters stay taken."""
    health = Health.UNKNOWN if catalog.failure else Health.UNHEALTHY
    message = catalog.failure or "the device is no longer present"
    vanished = {
        entry.name: replace(entry, device=replace(entry.device, health=health, message=message))
        for entry in held
        if entry.name not in catalog.entries
    }
    if not vanished:
        return catalog
    needed = {name for entry in vanished.values() for name in entry.device.counters} - catalog.counter_sets.keys()
    sets = {**catalog.counter_sets, **{found.name: found for found in counter_sets if found.name in needed}}
    # One reference to a missing counter would make the scheduler refuse the whole pool.
    usable = {
        name: entry for name, entry in sorted(vanished.items()) if not validation.counters_problem(entry.device, sets)
    }
    return replace(catalog, entries=catalog.entries.updated(usable), counter_sets=sets)


def attributes_of(device: Device) -> Object:
    """Returns its own attributes and ours, each wrapped by its type, as slices and metadata files have them."""
    attributes = {RESOURCE_ATTRIBUTE: resource_attribute(device.resource), **device.attributes}
    if device.replica_count > 1:
        attributes[PARENT_ATTRIBUTE] = dra_device_name(device)
    if len(device.numa_nodes) == 1 and len(attributes) + len(device.capacity) < validation.MOST_ATTRIBUTES:
        attributes.setdefault(_NUMA_ATTRIBUTE, device.numa_nodes[0])
    return {name: _attribute(value) for name, value in attributes.items()}


def _attribute(value: str | int | bool) -> Object:
    if isinstance(value, bool):
        return {"bool": value}
    if isinstance(value, int):
        return {"int": int(value)}
    return {"version" if isinstance(value, Version) else "string": str.__str__(value)}
