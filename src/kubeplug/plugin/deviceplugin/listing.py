"""Decides what each resource lists, given what the drivers have found. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from kubeplug.driver import Driver
from kubeplug.model.device import Device, Health
from kubeplug.model.edits import Edits
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.wire.rpc import MAX_MESSAGE_BYTES


@dataclass(frozen=True, slots=True)
class Offer:
    device: Device
    inventory: Inventory


@dataclass(frozen=True)
class Listing:
    """One resource, as the kubelet is told of it."""

    offers: Mapping[str, Offer] = field(default_factory=dict)
    """By replica ID."""
    vanished: Sequence[str] = ()
    """IDs that are gone but may be held by a pod, whose status would read Healthy if they were dropped."""
    withheld: Set[str] = frozenset()
    """Offered IDs that a pod holds through DRA."""
    pre_start: bool = False

    def is_healthy(self, id: str) -> bool:
        if id not in self.offers or id in self.withheld:
            return False
        device = self.offers[id].device
        return device.health is Health.HEALTHY and not (device.taints and _taints(device))

    def why_unhealthy(self, id: str) -> str:
        if id not in self.offers:
            return "it is gone"
        if id in self.withheld:
            return "a pod holds it through DRA"
        device = self.offers[id].device
        return device.message or ", ".join(_taints(device)) or "its driver gave no reason"

    @cached_property
    def drivers(self) -> Sequence[Driver]:
        return [inventory.driver for inventory in {offer.inventory for offer in self.offers.values()}]

    @cached_property
    def healthy_count(self) -> int:
        return sum(map(self.is_healthy, self.offers))


def _taints(device: Device) -> list[str]:
    return [f"tainted {taint.key}" for taint in device.taints if taint.effect != "None"]


def candidates_by_resource(inventories: Iterable[Inventory]) -> dict[str, list[Offer]]:
    candidates: defaultdict[str, list[Offer]] = defaultdict(list)
    for inventory in inventories:
        for device in inventory.snapshot.value.devices:
            candidates[device.resource].append(Offer(device, inventory))
    return candidates


def select_offers(candidates: Iterable[Offer]) -> tuple[dict[str, Offer], list[str]]:
    """One resource's offers by replica ID, and what had to be left out."""
    servable, rejections = [], []
    for offer in candidates:
        if problem := _api_problem(offer.device, offer.inventory.driver):
            rejections.append(_rejection(offer, problem))
        else:
            servable.append(offer)
    return _by_replica(_that_fit(servable, rejections), rejections), rejections


def build_offers(inventories: Iterable[Inventory]) -> tuple[dict[str, dict[str, Offer]], list[str]]:
    """`select_offers` for every resource."""
    selected = {name: select_offers(found) for name, found in candidates_by_resource(inventories).items()}
    rejections = [rejection for _, own in selected.values() for rejection in own]
    return {name: offers for name, (offers, _) in selected.items() if offers}, rejections


def _rejection(offer: Offer, problem: str) -> str:
    return f"{offer.inventory.driver.name}: device {offer.device.id!r} is left out: {problem}"


def _api_problem(device: Device, driver: Driver) -> str | None:
    if device.counters and driver.apis is None:
        return (
            "it consumes counters, which only DRA enforces; use --api dra, or set "
            "apis = ['device-plugin', 'dra'] in the driver if its devices never overlap"
        )
    return uncarried_edit(device.edits)


def uncarried_edit(edits: Edits) -> str | None:
    if edits.groups:
        return "the device plugin API cannot add groups to a container; use --api dra, or supplementalGroups"
    if any((node.uid, node.gid, node.file_mode) != (None, None, None) for node in edits.nodes):
        return "the device plugin API cannot set a node's owner or mode; use --api dra"
    return None


def _that_fit(offers: list[Offer], rejections: list[str]) -> list[Offer]:
    """The kubelet drops a whole list that is over its limit, so the largest devices give way."""
    sizes = [listed_bytes(offer.device) for offer in offers]
    excess = sum(sizes) - MAX_MESSAGE_BYTES
    if excess <= 0:
        return offers
    dropped = set()
    for index in sorted(range(len(offers)), key=lambda index: (sizes[index], index), reverse=True):
        if excess <= 0:
            break
        dropped.add(index)
        excess -= sizes[index]
        device = offers[index].device
        most = _most_replicas(device, room=max(0, -excess))
        advice = f"lower its {device.replica_count:,} replicas to at most {most:,}" if most else "list fewer devices"
        problem = f"the list of {device.resource} would pass the kubelet's limit of 4 MiB; {advice}"
        rejections.append(_rejection(offers[index], problem))
    return [offer for index, offer in enumerate(offers) if index not in dropped]


def listed_bytes(device: Device, count: int | None = None) -> int:
    """The size of its first `count` replicas in a list, as Unhealthy, which is the longer word."""
    count = device.replica_count if count is None else count
    if not isinstance(device.replicas, int) or device.replicas == 1:
        lengths = Counter(map(len, map(str.encode, device.replica_ids[:count])))
        return sum(entry_bytes(length, device.numa_nodes) * number for length, number in lengths.items())
    # By arithmetic, so that an absurd count is refused without making its IDs.
    total, start, digits = 0, 0, 1
    while start < count:
        end = min(count, 10**digits)
        total += (end - start) * entry_bytes(len(device.id.encode()) + len("::") + digits, device.numa_nodes)
        start, digits = end, digits + 1
    return total


def entry_bytes(id_bytes: int, numa_nodes: Sequence[int] = ()) -> int:
    topology = sum(_field_bytes(1 + _varint_bytes(node) if node else 0) for node in numa_nodes)
    fields = _field_bytes(id_bytes) + _field_bytes(len(Health.UNHEALTHY))
    return _field_bytes(fields + (_field_bytes(topology) if numa_nodes else 0))


def _field_bytes(payload: int) -> int:
    return 1 + _varint_bytes(payload) + payload


def _varint_bytes(number: int) -> int:
    return max(1, (number.bit_length() + 6) // 7)


def _most_replicas(device: Device, room: int) -> int:
    low, high = 0, min(device.replica_count, room)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if listed_bytes(device, middle) <= room else (low, middle - 1)
    return low


def _by_replica(offers: list[Offer], rejections: list[str]) -> dict[str, Offer]:
    by_replica: dict[str, Offer] = {}
    for offer in offers:
        ids = offer.device.replica_ids
        if repeated := next((id for id in ids if id in by_replica), None):
            owner = by_replica[repeated]
            problem = (
                f"the ID {repeated!r} is repeated in {offer.device.resource}, where "
                f"{owner.inventory.driver.name} already lists it; give each device and replica its own"
            )
            rejections.append(_rejection(offer, problem))
        else:
            by_replica.update(dict.fromkeys(ids, offer))
    return by_replica


def vanished_that_fit(candidates: Set[str], listing: Listing) -> tuple[str, ...]:
    """Those of `candidates` that `listing` does not offer, as far as the kubelet's limit leaves room."""
    if not (missing := sorted(id for id in candidates if id not in listing.offers)):
        return ()
    devices = {offer.device.id: offer.device for offer in listing.offers.values()}
    room = MAX_MESSAGE_BYTES - sum(map(listed_bytes, devices.values()))
    sizes = accumulate(entry_bytes(len(id.encode())) for id in missing)
    return tuple(id for id, size in zip(missing, sizes, strict=True) if size <= room)
