"""What an API server drops from, fills into and refuses in an object.

Written apart from the plugin's own checks, so that one mistake cannot hide in both.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from fractions import Fraction
from typing import Any

from kubeplug.cluster.api import DEVICE_TAINT_RULES, RESOURCE_CLAIMS, RESOURCE_SLICES, Invalid, Kind, Object
from kubeplug.model.quantity import canonical_quantity, parse_quantity

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_ATTRIBUTE = re.compile(rf"((?=[^/]{{1,63}}/){_SUBDOMAIN}/)?[A-Za-z_][A-Za-z0-9_]{{0,31}}")
_VERSION = re.compile(r"(0|[1-9]\d*)(\.(0|[1-9]\d*)){2}(-[-.0-9A-Za-z]+)?(\+[-.0-9A-Za-z]+)?", re.ASCII)

_Cause = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class Features:
    """The defaults are those of Kubernetes 1.36."""

    taints: bool = True
    counters: bool = True
    consumable_capacity: bool = True
    counters_apart: bool = True
    """From 1.35, counter sets have slices of their own. Before, they are in the slice of their devices."""
    device_status: bool = True

    @classmethod
    def of_release(cls, minor: int) -> "Features":
        """With the release's default feature gates."""
        on = minor >= 36
        return cls(
            taints=on, counters=on, consumable_capacity=on, counters_apart=minor >= 35, device_status=minor >= 33
        )


def admit(kind: Kind, body: Object, old: Object | None, features: Features) -> None:
    """Changes `body` into what is stored, or raises `Invalid`."""
    name = body["metadata"].get("name", "")
    causes = [] if re.fullmatch(_SUBDOMAIN, name) and len(name) <= 253 else [("metadata.name", "not a DNS name")]
    if kind == RESOURCE_SLICES:
        _drop_and_default(body["spec"], features)
        causes += _slice_causes(body["spec"], old and old["spec"], features)
    if kind == DEVICE_TAINT_RULES:
        _stamp(body["spec"]["taint"])
    _refuse(f"{'update' if old else 'create'} {kind}", name, causes)


def admit_status(kind: Kind, body: Object, old: Object, features: Features) -> None:
    """The same for a write of the status. The entries of devices that a claim gives up go with them."""
    if kind != RESOURCE_CLAIMS:
        return

    def key(entry: Object) -> tuple[object, ...]:
        return tuple(entry.get(field) for field in ("driver", "pool", "device", "shareID"))

    def allocated(claim: Object) -> set[tuple[object, ...]]:
        return set(map(key, (claim["status"].get("allocation") or {}).get("devices", {}).get("results", ())))

    entries, freed = body["status"].pop("devices", None) or (), allocated(old) - allocated(body)
    if not features.device_status or not (entries := [entry for entry in entries if key(entry) not in freed]):
        return
    body["status"]["devices"], causes = entries, []
    for index, entry in enumerate(entries):
        path, data = f"status.devices[{index}]", entry.get("data", {})
        if key(entry) not in allocated(body):
            causes.append((path, "must be an allocated device in the claim"))
        if key(entry) in map(key, entries[:index]):
            causes.append((path, "duplicate value"))
        if not isinstance(data, dict) or len(_as_go_writes(data)) > 10240:
            causes.append((f"{path}.data", "must be a JSON object of at most 10240 bytes"))
    _refuse(f"update {kind}", body["metadata"]["name"], causes)


def _as_go_writes(data: Object) -> bytes:
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    return re.sub("[<>&\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text).encode()


def _refuse(action: str, name: str, causes: list[_Cause]) -> None:
    if causes:
        details = "; ".join(f"{field}: {problem}" for field, problem in causes)
        raise Invalid(f"cannot {action}: {name!r} is invalid: {details}", causes)


def _drop_and_default(spec: Object, features: Features) -> None:
    if not features.counters:
        spec.pop("sharedCounters", None)
    for device in spec.get("devices", ()):
        if not features.taints:
            device.pop("taints", None)
        if not features.counters:
            device.pop("consumesCounters", None)
        if not features.consumable_capacity:
            device.pop("allowMultipleAllocations", None)
            for capacity in device.get("capacity", {}).values():
                capacity.pop("requestPolicy", None)
        for taint in device.get("taints", ()):
            _stamp(taint)


def _stamp(taint: Object) -> None:
    taint.setdefault("timeAdded", datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"))


def _slice_causes(spec: Object, old: Object | None, features: Features) -> Iterator[_Cause]:
    devices, sets = spec.get("devices", []), spec.get("sharedCounters", [])
    for field in "driver", "nodeName":
        if old and old.get(field) != spec.get(field):
            yield f"spec.{field}", "field is immutable"
    if spec["pool"].get("resourceSliceCount", 0) < 1:
        yield "spec.pool.resourceSliceCount", "must be greater than zero"
    advanced = features.counters_apart and any("taints" in d or "consumesCounters" in d for d in devices)
    if len(devices) > (most := 64 if advanced else 128):
        yield "spec.devices", f"must have at most {most} items"
    sizes = [len(counter_set["counters"]) for counter_set in sets]
    if features.counters_apart and sets and devices:
        yield "spec", "only one of sharedCounters and devices is allowed"
    if (len(sets) > 8 or max(sizes, default=0) > 32) if features.counters_apart else sum(sizes) > 32:
        yield "spec.sharedCounters", "too many counters"
    for index, counter_set in enumerate(sets):
        yield from _counter_causes(f"spec.sharedCounters[{index}]", counter_set["name"], counter_set["counters"])
    here = None if features.counters_apart else {counter_set["name"] for counter_set in sets}
    names = set()
    for index, device in enumerate(devices):
        path = f"spec.devices[{index}]"
        if not _is_label(device["name"]) or device["name"] in names:
            yield f"{path}.name", "must be a unique DNS label"
        names.add(device["name"])
        yield from _value_causes(path, device)
        yield from _taint_causes(path, device.get("taints", []), features)
        if features.counters_apart and len(device.get("consumesCounters", ())) > 2:
            yield f"{path}.consumesCounters", "must have at most 2 items"
        for number, use in enumerate(device.get("consumesCounters", ())):
            yield from _counter_causes(f"{path}.consumesCounters[{number}]", use["counterSet"], use["counters"])
            if here is not None and use["counterSet"] not in here:
                yield f"{path}.consumesCounters[{number}].counterSet", "must be defined in this slice"


def _value_causes(path: str, device: Object) -> Iterator[_Cause]:
    attributes, capacity = device.get("attributes", {}), device.get("capacity", {})
    if len(attributes) + len(capacity) > 32:
        yield path, "the total number of attributes and capacities must not exceed 32"
    for field, names in ("attributes", attributes), ("capacity", capacity):
        for name in names:
            if not _ATTRIBUTE.fullmatch(name):
                yield f"{path}.{field}[{name}]", "must be a C identifier of at most 32 characters"
    for name, value in attributes.items():
        if len(value.get("string", value.get("version", "")).encode()) > 64:
            yield f"{path}.attributes[{name}]", "may not be more than 64 bytes"
        if "version" in value and not _VERSION.fullmatch(value["version"]):
            yield f"{path}.attributes[{name}].version", "must be a semantic version"
    for name, amount in capacity.items():
        yield from _canonicalise(f"{path}.capacity[{name}]", amount)
        if "requestPolicy" in amount and not device.get("allowMultipleAllocations"):
            yield f"{path}.capacity[{name}].requestPolicy", "allowMultipleAllocations must be true"
        elif "requestPolicy" in amount and (problem := _policy_problem(amount["requestPolicy"], amount["value"])):
            yield f"{path}.capacity[{name}].requestPolicy", problem


def _policy_problem(policy: Object, capacity: str) -> str | None:
    try:
        total, default = parse_quantity(capacity), parse_quantity(policy.get("default", 0))
        values = list(map(parse_quantity, policy.get("validValues", ())))
        bounds = {key: parse_quantity(value) for key, value in policy.get("validRange", {}).items()}
    except ValueError as error:
        return str(error)
    if not values and "validRange" not in policy:
        return None
    if "default" not in policy or (values and "validRange" in policy):
        return "needs a default, and only one of validValues and validRange"
    if not values:
        return _range_problem(bounds, default, total)
    if len(values) > 10 or values != sorted(values) or values[-1] > total or default not in values:
        return "needs at most 10 validValues, ascending, within the capacity, and with the default among them"
    return "has duplicate validValues, once rounded up" if len(set(map(math.ceil, values))) < len(values) else None


def _range_problem(bounds: dict[str, Fraction], default: Fraction, total: Fraction) -> str | None:
    if "min" not in bounds or not bounds["min"] <= default <= bounds.get("max", default):
        return "needs a min, and a default between that and the max"
    low, step = bounds["min"], bounds.get("step")
    if max(low + (step or 0), bounds.get("max", 0)) > total:
        return "its range goes past the capacity"
    ends = default, bounds.get("max", low)
    if step is not None and (not step or any((math.ceil(end) - math.ceil(low)) % math.ceil(step) for end in ends)):
        return "its step does not lead from the min to the default and the max"
    return None


def _taint_causes(path: str, taints: list[Object], features: Features) -> Iterator[_Cause]:
    effects = ("NoSchedule", "NoExecute", "None") if features.counters_apart else ("NoSchedule", "NoExecute")
    if len(taints) > (most := 16 if features.counters_apart else 4):
        yield f"{path}.taints", f"must have at most {most} items"
    for index, taint in enumerate(taints):
        if taint["effect"] not in effects:
            yield f"{path}.taints[{index}].effect", f"unsupported value {taint['effect']!r}"


def _counter_causes(path: str, name: str, counters: dict[str, Object]) -> Iterator[_Cause]:
    if not counters or not all(map(_is_label, [name, *counters])):
        yield path, "needs counters, and DNS labels as names"
    for counter, amount in counters.items():
        yield from _canonicalise(f"{path}.counters[{counter}]", amount)


def _canonicalise(path: str, amount: dict[str, Any]) -> Iterator[_Cause]:
    try:
        amount["value"] = canonical_quantity(amount["value"])
    except ValueError as error:
        yield path, str(error)


def _is_label(name: str) -> bool:
    return len(name) <= 63 and re.fullmatch(_LABEL, name) is not None
