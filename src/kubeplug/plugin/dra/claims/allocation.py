"""Reads a claim's allocation, and decides whether it may have its devices. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from fractions import Fraction

from kubeplug.cluster.api import Object
from kubeplug.errors import KubeplugError
from kubeplug.model.device import Device
from kubeplug.model.grant import Claim, Grant
from kubeplug.model.quantity import format_quantity, parse_quantity
from kubeplug.plugin.dra.claims.checkpoint_format import FORMAT, Held, Record, Request, Result
from kubeplug.plugin.dra.pool import Catalog, Entry


class StillHeld(KubeplugError):
    def __init__(self, problem: str, holders: Iterable[Claim]) -> None:
        self.holders = list(dict.fromkeys(holders))
        names = ", ".join(f"{claim_text(claim)} (UID {claim.uid})" for claim in self.holders)
        super().__init__(
            f"{problem} the claim {names}, until the kubelet has unprepared that and the driver has released it"
        )


def claim_text(claim: Claim) -> str:
    return f"{claim.namespace}/{claim.name}"


def read_allocation(body: Object, claim: Claim, driver: str, pool: str) -> list[Request]:
    """This driver's part of it."""
    if (uid := body["metadata"]["uid"]) != claim.uid:
        raise KubeplugError(f"the claim has been replaced: its UID is {uid}, not {claim.uid}")
    if not (allocation := body.get("status", {}).get("allocation")):
        raise KubeplugError("the claim is not allocated")
    configs = allocation.get("devices", {}).get("config") or ()
    requests: dict[str, Request] = {}
    for result in allocation.get("devices", {}).get("results") or ():
        if result["driver"] != driver:
            continue
        if result["pool"] != pool:
            raise KubeplugError(f"device {result['device']!r} is in the pool {result['pool']!r}, and ours is {pool!r}")
        if (name := result["request"].partition("/")[0]) not in requests:
            config = _winning_config(configs, driver, result["request"])
            source = "class" if config.get("source") == "FromClass" else "claim"
            parameters = config.get("opaque", {}).get("parameters")
            requests[name] = Request(name, [], bool(result.get("adminAccess")), parameters, source)
        consumed = result.get("consumedCapacity") or {}
        requests[name].results.append(Result(result["device"], result.get("shareID"), consumed))
    return list(requests.values())


def _winning_config(configs: Iterable[Object], driver: str, request: str) -> Object:
    """The last one that applies wins whole, and the claim's come after the class's."""
    names = {request, request.partition("/")[0]}
    applicable = [
        config
        for config in configs
        if config.get("opaque", {}).get("driver") == driver and names & set(config.get("requests") or names)
    ]
    return max(reversed(applicable), key=lambda config: config.get("source") != "FromClass", default={})


def is_allocated_as(body: Object, record: Record, driver: str, pool: str) -> bool:
    try:
        return read_allocation(body, record.claim, driver, pool) == record.requests
    except KubeplugError:
        return False


def consumers(body: Object) -> list[Object]:
    """The pods that the claim is reserved for."""
    reserved = body.get("status", {}).get("reservedFor") or ()
    return [pod for pod in reserved if pod.get("resource") == "pods" and not pod.get("apiGroup")]


def make_record(claim: Claim, requests: list[Request], catalog: Catalog) -> Record:
    devices = {}
    for name in (result.name for request in requests for result in request.results):
        if name not in catalog.entries:
            reason = catalog.failure or "it has been removed or left out; see 'kubeplug devices --api dra'"
            raise KubeplugError(f"device {name!r} is not present: {reason}")
        devices[name] = Held.of(catalog.entries[name])
    sets = dict.fromkeys(name for held in devices.values() for name in held.device.counters)
    return Record(FORMAT, claim, requests, devices, [catalog.counter_sets[name] for name in sets])


def make_grant(record: Record, request: Request, parameters: object) -> Grant:
    devices: dict[tuple[str, str], Device] = {}
    consumed: dict[str, dict[str, str]] = {}
    for result in request.results:
        device = record.devices[result.name].device
        devices[device.resource, device.id] = device
        for name, amount in result.consumed.items():
            amounts = consumed.setdefault(device.id, {})
            amounts[name] = _sum(amounts[name], amount) if name in amounts else amount
    return Grant(
        devices=list(devices.values()),
        replica_ids=list(dict.fromkeys(record.devices[result.name].replica_id for result in request.results)),
        claim=record.claim,
        request=request.name,
        parameters=parameters,
        consumed_capacity=consumed,
    )


def _sum(first: str, second: str) -> str:
    return format_quantity(parse_quantity(first) + parse_quantity(second), binary=first.endswith("i"))


def refuse_double_booking(record: Record, prepared: Iterable[Record]) -> None:
    """The scheduler frees a force-deleted pod's devices while its containers may still be using them."""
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


def _naming(ids: Set[str], sets: Set[str], records: Iterable[Record]) -> Iterator[Record]:
    """A quick first look, since every prepare passes over every claim."""
    for record in records:
        for name, held in record.devices.items():
            if name in ids or held.replica_id in ids or held.device.id in ids or (sets and held.device.counters):
                yield record
                break


def _exclude_each_other(first: Entry, second: Entry) -> bool:
    """A new config may have renamed the device's resource, or given it replicas, or taken them away."""
    one, other = first.device, second.device
    same_unit = first.name == second.name or (one.resource, first.replica_id) == (other.resource, second.replica_id)
    whole = (one.resource, one.id) == (other.resource, other.id) and 1 in (one.replica_count, other.replica_count)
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


def lock_keys(uid: str, record: Record | None) -> Sequence[tuple[str, str]]:
    """What a call for this claim must have to itself."""
    entries = record.entries(admin_access=False) if record else ()
    return [("claim", uid), *dict.fromkeys((entry.device.resource, entry.device.id) for entry in entries)]
