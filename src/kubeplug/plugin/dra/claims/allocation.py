"""Reads a claim's allocation, and makes its record and its grants."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from pathlib import Path

from kubeplug.cluster.api import Object
from kubeplug.errors import KubeplugError
from kubeplug.model.device import Device
from kubeplug.model.dra_names import device_class_name
from kubeplug.model.grant import Claim, Grant
from kubeplug.model.quantity import format_quantity, parse_quantity
from kubeplug.plugin.dra.claims.checkpoint_format import (
    FORMAT,
    AllocatedDevice,
    AllocatedRequest,
    ClaimRecord,
    StoredCounterSet,
    StoredDevice,
    recast,
)
from kubeplug.plugin.dra.pool import Catalog
from kubeplug.plugin.holdings.offers import Offer
from kubeplug.plugin.inventory.inventory import Inventory


def read_allocation(body: Object, claim: Claim, driver: str, pool: str) -> list[AllocatedRequest]:
    """Returns this driver's part of the allocation."""
    if (uid := body["metadata"]["uid"]) != claim.uid:
        raise KubeplugError(f"the claim has been replaced: its UID is {uid}, not {claim.uid}")
    if not (allocation := body.get("status", {}).get("allocation")):
        raise KubeplugError("the claim is not allocated")
    configs = allocation.get("devices", {}).get("config") or ()
    requests: dict[str, AllocatedRequest] = {}
    for result in allocation.get("devices", {}).get("results") or ():
        if result["driver"] != driver:
            continue
        if result["pool"] != pool:
            raise KubeplugError(f"device {result['device']!r} is in the pool {result['pool']!r}, and ours is {pool!r}")
        if (name := result["request"].partition("/")[0]) not in requests:
            config = _winning_config(configs, driver, result["request"])
            source = "class" if config.get("source") == "FromClass" else "claim"
            parameters = config.get("opaque", {}).get("parameters")
            requests[name] = AllocatedRequest(name, [], bool(result.get("adminAccess")), parameters, source)
        consumed = result.get("consumedCapacity") or {}
        requests[name].results.append(AllocatedDevice(result["device"], result.get("shareID"), consumed))
    return list(requests.values())


def _winning_config(configs: Iterable[Object], driver: str, request: str) -> Object:
    """Returns the last config that applies to the request. The claim's come after the class's."""
    names = {request, request.partition("/")[0]}
    applicable = [
        config
        for config in configs
        if config.get("opaque", {}).get("driver") == driver and names & set(config.get("requests") or names)
    ]
    return max(reversed(applicable), key=lambda config: config.get("source") != "FromClass", default={})


def is_allocated_as(body: Object, record: ClaimRecord, driver: str, pool: str) -> bool:
    try:
        return read_allocation(body, record.claim, driver, pool) == record.requests
    except KubeplugError:
        return False


def consumers(body: Object) -> list[Object]:
    """Returns the references to the pods that the claim is reserved for."""
    reserved = body.get("status", {}).get("reservedFor") or ()
    return [pod for pod in reserved if pod.get("resource") == "pods" and not pod.get("apiGroup")]


def is_private(body: Object) -> bool:
    """Whether the claim belongs to its one pod, as those from templates and for extended resources do.

    Any other claim may get a second pod, of which the kubelet never tells us.
    """
    owners = {owner.get("uid") for owner in body["metadata"].get("ownerReferences") or () if owner.get("kind") == "Pod"}
    return len(pods := consumers(body)) == 1 and pods[0].get("uid") in owners


def make_record(
    claim: Claim, body: Object, requests: list[AllocatedRequest], catalog: Catalog, inventory: Inventory
) -> ClaimRecord:
    devices = {}
    for name in (result.name for request in requests for result in request.results):
        if name not in catalog.entries:
            reason = catalog.failure or "it has been removed or left out; see 'kubeplug devices --api dra'"
            raise KubeplugError(f"device {name!r} is not present: {reason}")
        devices[name] = StoredDevice.of(entry := catalog.entries[name], Offer(entry.device, inventory))
    sets = dict.fromkeys(name for held in devices.values() for name in held.device.counters)
    counter_sets = [recast(catalog.counter_sets[name], StoredCounterSet) for name in sets]
    return ClaimRecord(
        FORMAT, claim, requests, devices, counter_sets, next((pod["name"] for pod in consumers(body)), "")
    )


def has_present_hardware(record: ClaimRecord, catalog: Catalog, inventory: Inventory) -> bool:
    """Whether each of its devices is still there, and still the hardware that was recorded."""
    return all(
        name in catalog.entries and list(Offer(catalog.entries[name].device, inventory).hardware) == stored.hardware
        for name, stored in record.devices.items()
    )


def grants_the_same(old: ClaimRecord, new: ClaimRecord) -> bool:
    """Whether two records of one allocation agree in their devices' hardware and edits."""
    pairs = ((old.devices[name], each) for name, each in new.devices.items())
    return all((was.hardware, was.device.edits) == (now.hardware, now.device.edits) for was, now in pairs)


def require_asked_resources(
    body: Object, requests: list[AllocatedRequest], catalog: Catalog, declared: Mapping[str, str | None]
) -> None:
    """Raises if a name has passed to another resource since the claim was allocated through a resource's own class.

    `declared` has the resource of each class that the driver declares, or None for one that may have any.
    """
    resources = {**{device_class_name(resource): resource for resource in catalog.resources}, **declared}
    asked = {}
    for request in body.get("spec", {}).get("devices", {}).get("requests") or ():
        choices = request.get("firstAvailable") or [request.get("exactly") or {}]
        asked[request["name"]] = [resources.get(choice.get("deviceClassName", "")) for choice in choices]
    for request in requests:
        wanted = asked.get(request.name, [None])
        for entry in (catalog.entries[result.name] for result in request.results if all(wanted)):
            if entry.device.resource not in wanted:
                raise KubeplugError(
                    f"device {entry.name!r} was allocated as {wanted[0]}, and the config now has it as "
                    f"{entry.device.resource}; delete this pod, so that its claim is allocated afresh"
                )


def make_grant(
    record: ClaimRecord,
    request: AllocatedRequest,
    parameters: object,
    find: Callable[[str], Device],
    directory: Callable[[], Path],
) -> Grant:
    """Makes a hook's argument. `find` gives a device by its name in the pool."""
    devices: dict[tuple[str, str], Device] = {}
    consumed: dict[str, dict[str, str]] = {}
    for result in request.results:
        device = find(result.name)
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
        state=deepcopy(record.state.get(request.name)),  # A hook may change it, fail, and be called again.
        directory=directory,
    )


def _sum(first: str, second: str) -> str:
    return format_quantity(parse_quantity(first) + parse_quantity(second), binary=first.endswith("i"))
