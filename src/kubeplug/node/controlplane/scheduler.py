"""Does to claims what the scheduler and the claim controller do, on any API server."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kubeplug.cluster.api import (
    DEVICE_CLASSES,
    DEVICE_TAINT_RULES,
    NODES,
    RESOURCE_CLAIMS,
    RESOURCE_SLICES,
    ApiError,
    Cluster,
    Conflict,
    Forbidden,
    NotFound,
    NotServed,
    Object,
    slices_of,
)
from kubeplug.model.dra_names import device_class_name
from kubeplug.scheduling.allocator import allocate_claims_in_turns
from kubeplug.scheduling.claims import (
    Constraint,
    DeviceClaim,
    OpaqueConfig,
    Request,
    Unschedulable,
    applies,
    is_reserved_for,
    results_of,
    stored_claim,
)
from kubeplug.scheduling.devices import PublishedDevice, published_devices, unusable_pools
from kubeplug.scheduling.taints import with_rules, written_out

_MOST_CONSUMERS = 256


class Scheduler:
    """Serves one node. It remembers the claims that it created, since their classes need not be on the server."""

    def __init__(self, cluster: Cluster, node: str, with_class: Callable[[Request], Request] = replace) -> None:
        """`with_class` adds to a request of such a claim what its class says at the time."""
        self.cluster = cluster
        self.node = node
        self._with_class = with_class
        self._created: dict[str, DeviceClaim] = {}
        self._one_at_a_time = asyncio.Lock()

    async def register_node(self, kubelet_version: str = "v1.36.0") -> Object:
        """Creates the Node, which owns the slices, unless it exists."""
        with suppress(NotFound):
            return await self.cluster.get(NODES, self.node)
        status = {"nodeInfo": {"kubeletVersion": kubelet_version}}
        return await self.cluster.create(NODES, {"metadata": {"name": self.node}, "status": status})

    async def devices(self) -> list[PublishedDevice]:
        return published_devices((await self.cluster.list(RESOURCE_SLICES, fields=slices_of(self.node))).items)

    async def create_claim(
        self,
        name: str,
        requests: Sequence[Request],
        *,
        constraints: Sequence[Constraint] = (),
        config: Sequence[OpaqueConfig] = (),
        namespace: str = "default",
        metadata: Object | None = None,
    ) -> Object:
        wanted = DeviceClaim(tuple(requests), tuple(constraints), tuple(config), name)
        metadata = {"name": name, "namespace": namespace} | (metadata or {})
        claim = await self.cluster.create(RESOURCE_CLAIMS, {"metadata": metadata, "spec": {"devices": _spec(wanted)}})
        self._created[claim["metadata"]["uid"]] = wanted
        return claim

    async def allocate(self, name: str, *, namespace: str = "default") -> Object:
        """Gives the claim devices unless it has some, and returns it. Raises `Unschedulable`."""
        return (await self._schedule([name], namespace, lambda _: None))[0]

    async def reserve(self, name: str, pod: str, pod_uid: str, *, namespace: str = "default") -> Object:
        return (await self.reserve_all([name], pod, pod_uid, namespace=namespace))[0]

    async def reserve_all(
        self, names: Sequence[str], pod: str, pod_uid: str, *, namespace: str = "default"
    ) -> list[Object]:
        """Allocates together those of a pod's claims that need it, and adds the pod to `reservedFor` of all or none."""

        def add(claim: Object) -> None:
            consumers = claim["status"].setdefault("reservedFor", [])
            if not is_reserved_for(claim, pod_uid):
                if len(consumers) >= _MOST_CONSUMERS:
                    raise Unschedulable(f"the claim {claim['metadata']['name']!r} already has {_MOST_CONSUMERS} pods")
                consumers.append({"resource": "pods", "name": pod, "uid": pod_uid})

        try:
            return await self._schedule(list(dict.fromkeys(names)), namespace, add)
        except (ApiError, Unschedulable):
            for name in names:
                with suppress(ApiError):
                    if is_reserved_for(await self._get(name, namespace), pod_uid):
                        await self.unreserve(name, pod_uid, namespace=namespace)
            raise

    async def unreserve(self, name: str, pod_uid: str, *, namespace: str = "default") -> Object:
        """Takes the pod off `reservedFor`. The last pod to leave frees the devices."""
        async with self._one_at_a_time:
            while True:
                claim = await self._get(name, namespace)
                others = [pod for pod in claim["status"].get("reservedFor", ()) if pod["uid"] != pod_uid]
                claim["status"] = claim["status"] | {"reservedFor": others} if others else {}
                with suppress(Conflict):
                    return await self.cluster.update_status(RESOURCE_CLAIMS, claim)

    async def delete_claim(self, name: str, *, namespace: str = "default") -> None:
        with suppress(NotFound):
            claim = await self.cluster.get(RESOURCE_CLAIMS, name, namespace=namespace)
            self._created.pop(claim["metadata"]["uid"], None)
            await self.cluster.delete(RESOURCE_CLAIMS, name, namespace=namespace)

    async def _get(self, name: str, namespace: str) -> Object:
        claim = await self.cluster.get(RESOURCE_CLAIMS, name, namespace=namespace)
        claim.setdefault("status", {})
        return claim

    async def _schedule(self, names: Sequence[str], namespace: str, edit: Callable[[Object], None]) -> list[Object]:
        async with self._one_at_a_time:
            while True:
                claims = [await self._get(name, namespace) for name in names]
                if waiting := [claim for claim in claims if not claim["status"].get("allocation")]:
                    await self._allocate(waiting)
                for claim in claims:
                    edit(claim)
                with suppress(Conflict):
                    return [await self.cluster.update_status(RESOURCE_CLAIMS, claim) for claim in claims]

    async def _allocate(self, claims: Sequence[Object]) -> None:
        wanted = [await self._wanted(claim) for claim in claims]
        taken = [result for other in (await self.cluster.list(RESOURCE_CLAIMS)).items for result in results_of(other)]
        rules = await self._taint_rules()
        slices = (await self.cluster.list(RESOURCE_SLICES, fields=slices_of(self.node))).items
        devices = [with_rules(device, rules) for device in published_devices(slices)]
        allocated = await allocate_claims_in_turns(wanted, devices, taken, unusable_pools(slices))
        here = {"key": "metadata.name", "operator": "In", "values": [self.node]}
        for claim, asked, results in zip(claims, wanted, allocated, strict=True):
            claim["status"]["allocation"] = {
                "devices": {"results": results, "config": _config(asked, results)},
                "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [here]}]},
            }

    async def _wanted(self, claim: Object) -> DeviceClaim:
        if own := self._created.get(claim["metadata"]["uid"]):
            return replace(own, requests=tuple(map(self._with_class, own.requests)))
        classes = {each["metadata"]["name"]: each["spec"] for each in (await self.cluster.list(DEVICE_CLASSES)).items}
        return stored_claim(claim["metadata"]["name"], claim["spec"], classes)

    async def _taint_rules(self) -> Sequence[Object]:
        try:
            return (await self.cluster.list(DEVICE_TAINT_RULES)).items
        except (NotServed, Forbidden):
            return []


def _spec(claim: DeviceClaim) -> Object:
    entries: dict[str, Object] = {}
    for request in claim.requests:
        main, _, sub = request.name.partition("/")
        derived = device_class_name(request.resource) if request.resource else request.driver or "any"
        class_name = request.device_class or derived
        body: Object = {"deviceClassName": class_name, "allocationMode": request.allocation_mode}
        if request.allocation_mode == "ExactCount":
            body["count"] = request.count
        if request.selectors:
            body["selectors"] = [{"cel": {"expression": each}} for each in request.selectors]
        if request.tolerations:
            body["tolerations"] = written_out(request.tolerations)
        if request.capacity:
            body["capacity"] = {"requests": {name: str(amount) for name, amount in request.capacity.items()}}
        if request.admin_access:
            body["adminAccess"] = True
        entry = entries.setdefault(main, {"name": main})
        if sub:
            entry.setdefault("firstAvailable", []).append({"name": sub} | body)
        else:
            entry["exactly"] = body
    constraints = [
        {"matchAttribute" if each.match_attribute else "distinctAttribute": each.attribute} | _about(each.requests)
        for each in claim.constraints
    ]
    lists = {"requests": list(entries.values()), "constraints": constraints, "config": list(map(_entry, claim.config))}
    return {key: items for key, items in lists.items() if items}


def _config(claim: DeviceClaim, results: Sequence[Object]) -> list[Object]:
    """What the classes and the claim configure for the requests that were granted, from the weakest on."""
    drivers = dict.fromkeys((result["request"], result["driver"]) for result in results)
    granted = [request for request in claim.requests if any(name == request.name for name, _ in drivers)]

    def given(request: Request, parameters: Mapping[str, Any] | None) -> list[OpaqueConfig]:
        own = [driver for name, driver in drivers if name == request.name]
        return [] if parameters is None else [OpaqueConfig(driver, parameters, [request.name]) for driver in own]

    # Requests of one class share its entries, since an allocation has room for only 64.
    classes = {repr(request.class_config): request.class_config for request in granted}
    of_classes = [
        replace(config, requests=[request.name for request in granted if request.class_config == configs])
        for configs in classes.values()
        for config in configs
    ]
    of_classes += [config for request in granted for config in given(request, request.class_parameters)]
    of_claim = [config for request in granted for config in given(request, request.parameters)]
    of_claim += [config for config in claim.config if any(applies(config.requests, each) for each in granted)]
    return [
        {"source": source} | _entry(config)
        for source, configs in (("FromClass", of_classes), ("FromClaim", of_claim))
        for config in configs
    ]


def _entry(config: OpaqueConfig) -> Object:
    return _about(config.requests) | {"opaque": {"driver": config.driver, "parameters": dict(config.parameters)}}


def _about(requests: Sequence[str]) -> Object:
    return {"requests": list(requests)} if requests else {}
