"""How much of each device and of each shared counter is taken."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from kubeplug.cluster.api import Object
from kubeplug.model.quantity import parse_quantity
from kubeplug.scheduling.claims import Request
from kubeplug.scheduling.devices import DeviceKey, PublishedDevice

IN_USE = "in use"
UNCOUNTABLE = "with an amount that this node cannot count"

_CounterKey = tuple[str, str, str, str]
"""The driver, the pool, the set and the counter's name."""


@dataclass(frozen=True, slots=True, eq=False)
class Use:
    """What one request would take of one device."""

    device: PublishedDevice
    key: DeviceKey
    claim: int
    """Which of the pod's claims it is for."""
    admin_access: bool
    shares: Sequence[tuple[str, int, int]] | None
    """The name, the amount and the whole of each capacity, in billionths. None if the device is not shareable."""
    counters: Sequence[tuple[_CounterKey, int, int]]

    @classmethod
    def of(cls, request: Request, device: PublishedDevice, claim: int) -> "Use | None":
        """None if the device can never give that much. Raises `ValueError` for a negative or huge quantity."""
        if (amounts := consumption(request, device)) is None:
            return None
        capacity = device.body.get("capacity", {})
        shares = None
        if device.is_shareable:
            shares = tuple((name, int(size * 10**9), _read(capacity[name]["value"])) for name, size in amounts.items())
        return cls(device, device.key, claim, request.admin_access, shares, _counters(device))


class Usage:
    """Starts from the results of other claims, and follows a search as it takes devices and gives them back."""

    def __init__(self, devices: Iterable[PublishedDevice], taken: Iterable[Object]) -> None:
        self._whole: set[DeviceKey] = set()
        self._shares: Counter[DeviceKey] = Counter()
        self._capacity: defaultdict[DeviceKey, Counter[str]] = defaultdict(Counter)
        self._counters: Counter[_CounterKey] = Counter()
        self._picks: defaultdict[DeviceKey, list[int]] = defaultdict(list)
        by_key = {device.key: device for device in devices}
        for result in taken:
            device = by_key.get((result["driver"], result["pool"], result["device"]))
            if device and not result.get("adminAccess"):
                self._hold(device, result)

    def _hold(self, device: PublishedDevice, result: Object) -> None:
        key = device.key
        try:
            if key not in self._whole and not self._shares[key]:
                self._counters.update({counter: amount for counter, amount, _ in _counters(device)})
            if device.is_shareable and "shareID" in result:
                self._shares[key] += 1
                self._capacity[key].update({n: _read(size) for n, size in result.get("consumedCapacity", {}).items()})
                return
        except ValueError:
            pass
        self._whole.add(key)

    def is_held(self, key: DeviceKey) -> bool:
        """Whether another claim has all of it."""
        return key in self._whole

    def is_picked(self, key: DeviceKey) -> bool:
        return bool(self._picks.get(key))

    def state(self, key: DeviceKey) -> Hashable:
        return key in self._whole, bool(self._shares.get(key)), tuple(self._capacity.get(key, {}).items())

    def is_in_use(self, key: DeviceKey, device: PublishedDevice, claim: int, admin_access: bool) -> bool:
        picks = () if device.is_shareable else self._picks.get(key, ())
        return claim in picks if admin_access else key in self._whole or bool(picks)

    def lacks_capacity(self, use: Use) -> bool:
        used: Mapping[str, int] = self._capacity.get(use.key, {})
        return any(used.get(name, 0) + amount > whole for name, amount, whole in use.shares or ())

    def obstacle(self, use: Use) -> str | None:
        """As in Kubernetes, admin access gets a device that is in use, but needs its capacity and its counters."""
        if self.is_in_use(use.key, use.device, use.claim, use.admin_access):
            return IN_USE
        if use.shares and self.lacks_capacity(use):
            return "with too little capacity left"
        if use.counters and self._takes_counters(use):
            for counter, amount, whole in use.counters:
                if self._counters[counter] + amount > whole:
                    return "overlapping a device in use"
        return None

    def take(self, use: Use) -> None:
        self._count(use, 1, self._takes_counters(use))
        self._picks[use.key].append(use.claim)
        self._shares[use.key] += use.shares is not None

    def give_back(self, use: Use) -> None:
        self._shares[use.key] -= use.shares is not None
        self._picks[use.key].pop()
        self._count(use, -1, self._takes_counters(use))

    def _takes_counters(self, use: Use) -> bool:
        """All of a device's shares take its counters once."""
        return use.shares is None or not self._shares.get(use.key)

    def _count(self, use: Use, sign: int, with_counters: bool) -> None:
        for name, amount, _ in use.shares or ():
            self._capacity[use.key][name] += sign * amount
        for counter, amount, _ in use.counters if with_counters else ():
            self._counters[counter] += sign * amount


def consumption(request: Request, device: PublishedDevice) -> dict[str, Fraction] | None:
    """What the request would take of each capacity, or None if the device can never give that."""
    if not request.capacity and not device.is_shareable:
        return {}
    capacities = device.body.get("capacity", {})
    if request.capacity.keys() - capacities.keys():
        return None
    amounts = {}
    for name, capacity in capacities.items():
        policy = capacity.get("requestPolicy", {})
        if name in request.capacity:
            amount = _round_up(parse_quantity(request.capacity[name]), policy)
        else:
            amount = parse_quantity(policy.get("default", capacity["value"]))
        if amount is None or amount > parse_quantity(capacity["value"]):
            return None
        amounts[name] = amount
    return amounts


def _round_up(amount: Fraction, policy: Object) -> Fraction | None:
    if values := policy.get("validValues"):
        return min((value for value in map(parse_quantity, values) if value >= amount), default=None)
    if bounds := {key: parse_quantity(value) for key, value in policy.get("validRange", {}).items()}:
        if amount < bounds["min"]:
            amount = bounds["min"]
        elif step := math.ceil(bounds.get("step", 0)):  # Kubernetes counts steps in whole numbers.
            low = math.ceil(bounds["min"])
            amount = Fraction(low + math.ceil((amount - low) / step) * step)
        return amount if amount <= bounds.get("max", amount) else None
    return amount


def _counters(device: PublishedDevice) -> tuple[tuple[_CounterKey, int, int], ...]:
    return tuple(
        (
            (device.driver, device.pool, use["counterSet"], name),
            _read(amount["value"]),
            _read(device.counter_sets.get(use["counterSet"], {}).get(name, {"value": 0})["value"]),
        )
        for use in device.body.get("consumesCounters", ())
        for name, amount in use["counters"].items()
    )


def _read(quantity: int | str) -> int:
    return int(parse_quantity(quantity) * 10**9)
