"""Decides which slices to write, given those that exist. No I/O."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kubeplug.cluster.api import Object
from kubeplug.plugin.dra.slices.encoding import fingerprint
from kubeplug.plugin.dra.slices.features import ServerFeatures
from kubeplug.plugin.dra.slices.layout import Slice

_TaintId = tuple[str, str, str, str]


@dataclass(frozen=True)
class StoredSlice:
    """What we keep of a slice on the server."""

    uid: str
    version: str
    generation: int
    count: int
    fingerprint: bytes
    devices: Sequence[str]
    has_counter_sets: bool
    taint_times: Mapping[_TaintId, str]
    owners: Sequence[Object]

    @classmethod
    def of(cls, body: Object) -> "StoredSlice":
        spec, metadata = body["spec"], body["metadata"]
        times = {
            taint_id(device, taint): taint["timeAdded"]
            for device in spec.get("devices") or ()
            for taint in device.get("taints", ())
            if taint.get("timeAdded")
        }
        try:
            content = fingerprint(spec)
        except ValueError:  # Somebody else's quantity, so it is not what we want anyway.
            content = b""
        return cls(
            uid=metadata["uid"],
            version=metadata["resourceVersion"],
            generation=spec["pool"].get("generation", 0),
            count=spec["pool"]["resourceSliceCount"],
            fingerprint=content,
            devices=[device["name"] for device in spec.get("devices") or ()],
            has_counter_sets=bool(spec.get("sharedCounters")),
            taint_times=times,
            owners=metadata.get("ownerReferences", []),
        )


@dataclass(frozen=True)
class WantedSlice:
    slice: Slice
    features: ServerFeatures
    fingerprint: bytes


@dataclass(frozen=True)
class Plan:
    generation: int
    create: Sequence[str]
    update: Sequence[str]
    delete: Sequence[str]


def taint_id(device: Object, taint: Object) -> _TaintId:
    return device["name"], taint["key"], taint.get("value", ""), taint["effect"]


def slice_name(index: int, driver: str, node: str) -> str:
    """Names a slice. The scheduler tries them in this order, and a fixed name makes a repeated create harmless."""
    digest = hashlib.sha256(f"{driver}/{node}".encode()).hexdigest()[:8]
    return f"{index:05x}-{driver}-{node[:160].rstrip('.-')}-{digest}"


def plan(wanted: Mapping[str, WantedSlice], stored: Mapping[str, StoredSlice]) -> Plan:
    """Plans the writes that lead to `wanted`.

    The generation stays if the pool is sound after each write. Any other change starts a new one, which the scheduler
    ignores until it is complete, so it never sees hardware twice or a partition without its counters.
    """
    generation = max((found.generation for found in stored.values()), default=0)
    obsolete = [name for name in stored if name not in wanted]
    whole = all(
        name in stored and (stored[name].generation, stored[name].count) == (generation, len(wanted)) for name in wanted
    )
    if whole:
        changed = [name for name in wanted if stored[name].fingerprint != wanted[name].fingerprint]
        if len(changed) <= 1 or _are_independent([(stored[name], wanted[name].slice) for name in changed]):
            return Plan(generation, [], changed, obsolete)
    missing = [name for name in wanted if name not in stored]
    return Plan(generation + 1, missing, [name for name in wanted if name in stored], obsolete)


def _are_independent(changes: Sequence[tuple[StoredSlice, Slice]]) -> bool:
    """Whether the slices may be written in any order: no counters are involved, and no device replaces another."""
    if any(
        old.has_counter_sets or new.counter_sets or any(e.device.counters for e in new.entries) for old, new in changes
    ):
        return False
    names = [(set(old.devices), {entry.name for entry in new.entries}) for old, new in changes]
    return all(new <= old for old, new in names) or all(new >= old for old, new in names)
