"""Decides which slices to write, given those that exist. No I/O."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kubeplug.cluster.api import Object
from kubeplug.plugin.dra.slices.encoding import fingerprint

_TaintId = tuple[str, str, str, str]


@dataclass(frozen=True)
class StoredSlice:
    """What we keep of a slice on the server."""

    uid: str
    version: str
    generation: int
    count: int
    fingerprint: bytes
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
            taint_times=times,
            owners=metadata.get("ownerReferences", []),
        )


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


def plan(wanted: Mapping[str, bytes], stored: Mapping[str, StoredSlice]) -> Plan:
    """Plans the writes that lead to `wanted`, which gives each slice's fingerprint.

    A change to one slice keeps the generation. Any other starts a new one, which the scheduler ignores until
    it is complete, so it never sees a device twice or a partition without its counters.
    """
    generation = max((found.generation for found in stored.values()), default=0)
    obsolete = [name for name in stored if name not in wanted]
    whole = all(
        name in stored and (stored[name].generation, stored[name].count) == (generation, len(wanted)) for name in wanted
    )
    if whole and len(changed := [name for name in wanted if stored[name].fingerprint != wanted[name]]) <= 1:
        return Plan(generation, [], changed, obsolete)
    missing = [name for name in wanted if name not in stored]
    return Plan(generation + 1, missing, [name for name in wanted if name in stored], obsolete)
