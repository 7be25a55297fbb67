"""What a ResourceSlice can say of a device. Each function returns the first problem, with its fix, or None."""

import math
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction

from kubeplug.driver import Api
from kubeplug.model.device import Capacity, CounterSet, Device, Quantity, Taint, Version
from kubeplug.model.dra_names import LONGEST_ATTRIBUTE_BYTES, PARENT_ATTRIBUTE, RESOURCE_ATTRIBUTE
from kubeplug.model.names import DNS_SUBDOMAIN, QUALIFIED_NAME, is_label_key
from kubeplug.model.quantity import parse_quantity
from kubeplug.plugin.inventory.hooks import uncarried_edit

MOST_ATTRIBUTES = 32
MOST_COUNTERS = 32
_MOST_COUNTER_SETS = 2
MOST_TAINTS = 15  # The API allows 16, and we may add one.
_MOST_VALID_VALUES = 10

_ATTRIBUTE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,31}")
_NUMBER = r"(0|[1-9][0-9]*)"
_PRE_RELEASE = rf"({_NUMBER}|[0-9]*[-A-Za-z][-0-9A-Za-z]*)"
_BUILD = r"[-0-9A-Za-z]+"
_VERSION = re.compile(rf"{_NUMBER}(\.{_NUMBER}){{2}}(-{_PRE_RELEASE}(\.{_PRE_RELEASE})*)?(\+{_BUILD}(\.{_BUILD})*)?")


def device_problem(device: Device, driver: str) -> str | None:
    try:
        return uncarried_edit(device.edits, Api.DRA) or next(_device_problems(device, driver), None)
    except ValueError as error:
        return str(error)


def counter_set_problem(counter_set: CounterSet) -> str | None:
    try:
        _check_counters(counter_set.counters)
    except ValueError as error:
        return str(error)
    return None


def counters_problem(device: Device, counter_sets: Mapping[str, CounterSet]) -> str | None:
    for name, amounts in device.counters.items():
        if name not in counter_sets:
            return f"it consumes from {name!r}; yield a valid CounterSet of that name"
        if missing := amounts.keys() - counter_sets[name].counters.keys():
            return f"it consumes {min(missing)!r}; add that counter to the CounterSet {name!r}"
    return None


def _device_problems(device: Device, driver: str) -> Iterator[str]:
    ours = 1 + (device.replica_count > 1)
    if (count := len(device.attributes) + len(device.capacity)) > MOST_ATTRIBUTES - ours:
        yield f"it has {count} attributes and capacities; keep at most {MOST_ATTRIBUTES - ours}"
    for name in (*device.attributes, *device.capacity):
        if not _is_prefixed(name, _ATTRIBUTE, longest_domain=63):
            yield (
                f"{name!r} is not a valid attribute or capacity name; use up to 32 letters, digits and '_' "
                "(no '-'), after an optional 'domain/'"
            )
    for name, value in device.attributes.items():
        if name.removeprefix(f"{driver}/") in (RESOURCE_ATTRIBUTE, PARENT_ATTRIBUTE)[:ours]:
            yield f"kubeplug sets the attribute {name!r} itself; rename it"
        if problem := _value_problem(value):
            yield f"the attribute {name!r} {problem}"
    for name, capacity in device.capacity.items():
        if problem := _capacity_problem(name, capacity, device.shareable):
            yield f"the capacity {name!r} {problem}"
    if device.counters and device.replica_count > 1:
        yield "replicas cannot consume counters, since each would take them again; make it shareable instead"
    if len(device.counters) > _MOST_COUNTER_SETS:
        yield f"it consumes from {len(device.counters)} counter sets; use at most {_MOST_COUNTER_SETS}"
    for amounts in device.counters.values():
        _check_counters(amounts)
    if len(device.taints) > MOST_TAINTS:
        yield f"it has {len(device.taints)} taints; keep at most {MOST_TAINTS}"
    yield from filter(None, map(_taint_problem, device.taints))


def _is_prefixed(text: str, name: re.Pattern[str], longest_domain: int) -> bool:
    """Whether it is a `name` after an optional `domain/`."""
    domain, slash, rest = text.rpartition("/")
    return bool(
        name.fullmatch(rest) and (not slash or (len(domain) <= longest_domain and DNS_SUBDOMAIN.fullmatch(domain)))
    )


def _value_problem(value: str | int) -> str | None:
    if isinstance(value, int):
        return None if -(2**63) <= value < 2**63 else "does not fit in 64 bits; make it a string"
    encoded = value.encode(errors="ignore")
    if encoded.decode() != value:
        return "is not valid Unicode; decode it with errors='replace'"
    if len(encoded) > LONGEST_ATTRIBUTE_BYTES:
        return f"has {len(encoded)} bytes; shorten it to {LONGEST_ATTRIBUTE_BYTES}"
    if isinstance(value, Version) and not _VERSION.fullmatch(value):
        return f"is {str(value)!r}; write a semantic version, as in '1.2.0', with no leading zeros"
    return None


def _capacity_problem(name: str, capacity: Quantity | Capacity, shareable: bool) -> str | None:
    def amount(quantity: Quantity | None) -> Fraction | None:
        return None if quantity is None else _quantity(f"the capacity {name!r}", quantity)

    capacity = capacity if isinstance(capacity, Capacity) else Capacity(capacity)
    total = _quantity(f"the capacity {name!r}", capacity.value)
    default, low, high, step = map(amount, (capacity.default, capacity.minimum, capacity.maximum, capacity.step))
    values = [_quantity(f"the capacity {name!r}", value) for value in capacity.valid_values]
    ranged = (low, high, step) != (None, None, None)
    if problem := _rounding_problem(capacity):
        return f"{problem}; count in a smaller unit, such as thousandths, so that all are whole"
    if default is None:
        return "limits requests, so give it a default" if values or ranged else None
    if not shareable:
        return "has a default, which only matters with shareable=True; set that, or remove it"
    if max([default, high or 0, *values]) > total:
        return f"allows more than its own {capacity.value}; lower the default, maximum or valid_values"
    if values and ranged:
        return "has both valid_values and a range; keep one"
    if values and (len(set(values)) != len(values) or len(values) > _MOST_VALID_VALUES or default not in values):
        return f"needs at most {_MOST_VALID_VALUES} different valid_values, with the default among them"
    if not ranged:
        return None
    if low is None or not low <= default <= (total if high is None else high):
        return "needs a minimum, and a default between that and the maximum"
    if step is not None and (not step or low + step > total or (default - low) % step or ((high or low) - low) % step):
        return "needs a step above 0 that leads from the minimum to the default and the maximum"
    return None


def _rounding_problem(capacity: Capacity) -> str | None:
    """Kubernetes counts steps, and tells valid values apart, in whole numbers. All else it keeps exact.

    From 1.37 the gate DRAFractionalCapacityRange lifts that, but a plugin cannot see whether the scheduler has it on.
    """
    stepped = (capacity.step, capacity.minimum, capacity.maximum, capacity.default)
    for amount in stepped if capacity.step is not None else ():
        if amount is not None and parse_quantity(amount).denominator != 1:
            return (
                f"has a step and the fraction {amount}, but Kubernetes rounds both a request and its steps up to "
                "whole numbers, so a claim would take more than it asks for"
            )
    rounded: dict[int, Quantity] = {}
    for amount in capacity.valid_values:
        twin = rounded.setdefault(math.ceil(value := parse_quantity(amount)), amount)
        if parse_quantity(twin) != value:
            return f"has the valid_values {twin} and {amount}, which Kubernetes rounds up and then refuses as equal"
    return None


def _check_counters(amounts: Mapping[str, Quantity]) -> None:
    if not 1 <= len(amounts) <= MOST_COUNTERS:
        raise ValueError(f"it names {len(amounts)} counters of one set; use 1 to {MOST_COUNTERS}")
    for name, amount in amounts.items():
        _quantity(f"the counter {name!r}", amount)


def _quantity(what: str, quantity: object) -> Fraction:
    try:
        return parse_quantity(str(quantity))
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None


def _taint_problem(taint: Taint) -> str | None:
    if not (isinstance(taint.key, str) and is_label_key(taint.key)):
        return f"{taint.key!r} is not a valid taint key; write it like a label's, as in 'example.com/hot'"
    if not (isinstance(taint.value, str) and (not taint.value or QUALIFIED_NAME.fullmatch(taint.value))):
        return f"{taint.value!r} is not a valid taint value; use up to 63 letters, digits, '-', '_' and '.'"
    if taint.effect not in ("NoSchedule", "NoExecute", "None"):
        return f"{taint.effect!r} is not a taint's effect; use NoSchedule, NoExecute or None"
    return None
