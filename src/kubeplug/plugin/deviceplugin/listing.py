"""Decides what each resource lists, given what the drivers have found, within the kubelet's limit. No I/O."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import accumulate

from kubeplug.driver import Driver
from kubeplug.model.device import Device, Health
from kubeplug.plugin.deviceplugin.grant_files import needs_cdi
from kubeplug.plugin.holdings.offers import Offer
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.rpc import MAX_MESSAGE_BYTES


@dataclass(frozen=True)
class Listing:
    """One resource, as the kubelet is told of it."""

    offers: Mapping[str, Offer] = field(default_factory=dict)
    """By replica ID."""
    vanished: Sequence[str] = ()
    """IDs that are gone but may be held by a pod, whose status would read Healthy if they were dropped."""
    kept_back: Set[str] = frozenset()
    """Offered IDs that are withheld or cordoned. The account knows why."""
    pre_start: bool = False
    repeats: int = 0
    """Raising it has the same list sent again."""

    def is_healthy(self, id: str) -> bool:
        return id not in self.kept_back and self.is_sound(id)

    def is_sound(self, id: str) -> bool:
        """Whether its driver finds it fit for a pod, whatever the account makes of it."""
        if id not in self.offers:
            return False
        device = self.offers[id].device
        return device.health is Health.HEALTHY and not (device.taints and _taints(device))

    def why_unsound(self, id: str) -> str:
        if id not in self.offers:
            return "it is gone"
        device = self.offers[id].device
        return device.message or ", ".join(_taints(device)) or "its driver gave no reason"

    @cached_property
    def drivers(self) -> Sequence[Driver]:
        return [inventory.driver for inventory in {offer.inventory for offer in self.offers.values()}]

    @cached_property
    def healthy_count(self) -> int:
        return sum(map(self.is_healthy, self.offers))

    @cached_property
    def message(self) -> pb.DeviceList:
        """The list on the wire. It is kept, so that a restarted kubelet does not wait for it to be built again."""
        message = pb.DeviceList()
        for id, offer in self.offers.items():
            _add_entry(
                message, id, Health.HEALTHY if self.is_healthy(id) else Health.UNHEALTHY, offer.device.numa_nodes
            )
        for id in self.vanished:
            _add_entry(message, id, Health.UNHEALTHY, ())
        return message


def _add_entry(message: pb.DeviceList, id: str, health: Health, numa_nodes: Sequence[int]) -> None:
    entry = message.devices.add(id=id, health=health)
    for node in numa_nodes:
        entry.topology.nodes.add(id=node)


def _taints(device: Device) -> list[str]:
    return [f"tainted {taint.key}" for taint in device.taints if taint.effect != "None"]


def candidates_by_resource(inventories: Iterable[Inventory], only: Set[str] | None = None) -> dict[str, list[Offer]]:
    candidates: defaultdict[str, list[Offer]] = defaultdict(list)
    for inventory in inventories:
        for device in inventory.snapshot.value.devices:
            if only is None or device.resource in only:
                candidates[device.resource].append(Offer(device, inventory))
    return candidates


def select_offers(candidates: Iterable[Offer], cdi_problem: str | None = None) -> tuple[dict[str, Offer], list[str]]:
    """One resource's offers by replica ID, and what had to be left out."""
    servable, rejections = [], []
    for offer in candidates:
        if problem := _api_problem(offer.device, offer.inventory.driver):
            rejections.append(_rejection(offer, problem))
        elif cdi_problem and needs_cdi(offer.device.edits):
            rejections.append(_rejection(offer, cdi_problem))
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
    return None


def _that_fit(offers: list[Offer], rejections: list[str]) -> list[Offer]:
    """Leaves out the largest devices until the list fits, since the kubelet drops one that is over its limit."""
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
        room = max(0, -excess)
        most = bisect_right(range(1, min(device.replica_count, room) + 1), room, key=partial(listed_bytes, device))
        advice = f"lower its {device.replica_count:,} replicas to at most {most:,}" if most else "list fewer devices"
        problem = f"the list of {device.resource} would pass the kubelet's limit of 4 MiB; {advice}"
        rejections.append(_rejection(offers[index], problem))
    return [offer for index, offer in enumerate(offers) if index not in dropped]


def listed_bytes(device: Device, count: int | None = None) -> int:
    """Returns the size of its first `count` replicas in a list, as Unhealthy, which is the longer word."""
    count = device.replica_count if count is None else count
    if not isinstance(device.replicas, int) or device.replicas == 1:
        lengths = Counter(map(len, map(str.encode, device.replica_ids[:count])))
        return sum(_entry_bytes(length, device.numa_nodes) * number for length, number in lengths.items())
    # By arithmetic, so that an absurd count is refused without making its IDs.
    total, start, digits = 0, 0, 1
    while start < count:
        end = min(count, 10**digits)
        total += (end - start) * _entry_bytes(len(device.id.encode()) + len("::") + digits, device.numa_nodes)
        start, digits = end, digits + 1
    return total


@lru_cache(maxsize=1024)
def _entry_bytes(id_bytes: int, numa_nodes: Sequence[int] = ()) -> int:
    _add_entry(message := pb.DeviceList(), "x" * id_bytes, Health.UNHEALTHY, numa_nodes)
    return message.ByteSize()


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
    sizes = accumulate(_entry_bytes(len(id.encode())) for id in missing)
    return tuple(id for id, size in zip(missing, sizes, strict=True) if size <= room)
