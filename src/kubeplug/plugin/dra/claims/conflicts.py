"""Decides whether a claim may have its devices, given the claims that are prepared. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from fractions import Fraction

from kubeplug.errors import KubeplugError
from kubeplug.model.device import Device
from kubeplug.model.grant import Claim
from kubeplug.model.quantity import parse_quantity
from kubeplug.plugin.dra.claims.checkpoint_format import ClaimRecord
from kubeplug.plugin.dra.pool import PoolDevice
from kubeplug.plugin.logs import claim_text


class StillHeld(KubeplugError):
    def __init__(self, problem: str, holders: Iterable[Claim]) -> None:
        self.holders = list(dict.fromkeys(holders))
        names = ", ".join(f"{claim_text(claim)} (UID {claim.uid})" for claim in self.holders)
        super().__init__(
            f"{problem} the claim {names}, until the kubelet has unprepared that and the driver has released it"
        )


def refuse_double_booking(record: ClaimRecord, prepared: Iterable[ClaimRecord]) -> None:
    """Raises `StillHeld`. The scheduler frees a force-deleted pod's devices while its containers may be using them."""
    wanted = {(entry.device.resource, entry.replica_id): entry for entry in record.entries(admin_access=False)}
    in_use = {key: entry.device for key, entry in wanted.items()}
    sets = {name for entry in wanted.values() for name in entry.device.counters}
    ids, neighbours = {text for e in wanted.values() for text in (e.name, e.replica_id, e.device.id)}, []
    for other in _naming(ids, sets, prepared):
        for entry in other.entries(admin_access=False) if other.claim.uid != record.claim.uid else ():
            key = entry.device.resource, entry.replica_id
            if clash := next((mine for mine in wanted.values() if _exclude_each_other(mine, entry)), None):
                raise StillHeld(f"device {clash.name!r} is still held by", [other.claim])
            if key not in wanted and sets & entry.device.counters.keys():
                in_use[key] = entry.device
                neighbours.append(other.claim)
    if neighbours and (name := _overdrawn(in_use.values(), {s.name: s.counters for s in record.counter_sets})):
        raise StillHeld(f"its devices overlap, in the counter set {name!r}, with those of", neighbours)


def _naming(ids: Set[str], sets: Set[str], records: Iterable[ClaimRecord]) -> Iterator[ClaimRecord]:
    """Yields the records that may conflict. It is a quick first look, since every prepare passes over every claim."""
    for record in records:
        for name, held in record.devices.items():
            if name in ids or held.replica_id in ids or held.device.id in ids or (sets and held.device.counters):
                yield record
                break


def _exclude_each_other(wanted: PoolDevice, held: PoolDevice) -> bool:
    """Whether both are one unit, even if a new config has renamed its resource or changed its replicas.

    For a replica of what is held whole, the account decides, as for the slices: the held name may now be a replica's.
    """
    one, other = wanted.device, held.device
    same_unit = wanted.name == held.name or (one.resource, wanted.replica_id) == (other.resource, held.replica_id)
    whole = (one.resource, one.id) == (other.resource, other.id) and one.replica_count == 1
    return (same_unit or whole) and not (one.shareable and other.shareable)


def _overdrawn(devices: Iterable[Device], sets: Mapping[str, Mapping[str, int | str]]) -> str | None:
    used: defaultdict[tuple[str, str], Fraction] = defaultdict(Fraction)
    for device in devices:
        for name in device.counters.keys() & sets.keys():
            for counter, amount in device.counters[name].items():
                used[name, counter] += parse_quantity(amount)
    for (name, counter), total in used.items():
        if counter in sets[name] and total > parse_quantity(sets[name][counter]):
            return name
    return None
