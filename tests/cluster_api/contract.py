"""What every `Cluster` must do. A subclass gives the fixtures `api`, and `features` to say what that keeps."""

import asyncio
import uuid
from contextlib import aclosing, nullcontext

import pytest

from kubeplug.cluster.api import (
    NAMESPACES,
    NODES,
    PODS,
    RESOURCE_CLAIMS,
    RESOURCE_SLICES,
    Conflict,
    Invalid,
    NotFound,
    slices_of,
)
from kubeplug.node.controlplane.scheduler import Scheduler
from kubeplug.plugin.dra.slices.features import ServerFeatures, probe
from kubeplug.scheduling.claims import Request, Unschedulable, results_of

DRIVER = "contract.example.com"


def a_slice(node, *devices, name="a", driver=DRIVER, **spec):
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": list(devices), **spec}
    return {"metadata": {"name": f"{node}-{name}"}, "spec": spec}


def names(listing):
    return [item["metadata"]["name"].rpartition("-")[2] for item in listing.items]


class Contract:
    @pytest.fixture
    async def node(self, api):
        """The name of a Node and of a namespace that are the test's own."""
        name = f"n{uuid.uuid4().hex[:8]}"
        await api.create(NODES, {"metadata": {"name": name}})
        labels = {"resource.kubernetes.io/admin-access": "true", "resource.k8s.io/admin-access": "true"}
        await api.create(NAMESPACES, {"metadata": {"name": name, "labels": labels}})
        yield name
        await api.delete_all(RESOURCE_SLICES, fields=slices_of(name))
        await api.delete(NODES, name)

    async def test_an_object_is_created_read_and_deleted(self, api, node):
        device = {"name": "d", "attributes": {"on": {"bool": False}}, "capacity": {"memory": {"value": "1024Mi"}}}
        created = await api.create(RESOURCE_SLICES, a_slice(node, device))
        assert (created["apiVersion"], created["kind"]) == ("resource.k8s.io/v1", "ResourceSlice")
        assert created["spec"]["devices"] == [device | {"capacity": {"memory": {"value": "1Gi"}}}]
        assert await api.get(RESOURCE_SLICES, f"{node}-a") == created
        with pytest.raises(Conflict):
            await api.create(RESOURCE_SLICES, a_slice(node))
        await api.delete(RESOURCE_SLICES, f"{node}-a")
        with pytest.raises(NotFound, match="get resourceslices"):
            await api.get(RESOURCE_SLICES, f"{node}-a")
        with pytest.raises(NotFound):
            await api.delete(RESOURCE_SLICES, f"{node}-a")

    @pytest.mark.parametrize("name", ["", "..", "../../nodes", "a?watch=1", "a%2Fb"])
    async def test_a_name_is_never_read_as_a_path(self, api, node, name):
        with pytest.raises(NotFound):
            await api.get(RESOURCE_CLAIMS, name, namespace=node)

    async def test_a_dry_run_stores_nothing(self, api, node):
        body = a_slice(node) | {"metadata": {"generateName": "x-"}}
        assert (await api.create(RESOURCE_SLICES, body, dry_run=True))["metadata"]["name"].startswith("x-")
        assert not (await api.list(RESOURCE_SLICES, fields=slices_of(node))).items

    async def test_a_stale_write_conflicts(self, api, node):
        first = await api.create(RESOURCE_SLICES, a_slice(node, {"name": "d"}))
        assert await api.update(RESOURCE_SLICES, first) == first
        second = await api.update(RESOURCE_SLICES, first | {"spec": a_slice(node, {"name": "e"})["spec"]})
        assert second["metadata"]["uid"] == first["metadata"]["uid"]
        with pytest.raises(Conflict):
            await api.update(RESOURCE_SLICES, first)
        for stale in {"resourceVersion": first["metadata"]["resourceVersion"]}, {"uid": str(uuid.uuid4())}:
            with pytest.raises(Conflict):
                await api.delete(RESOURCE_SLICES, f"{node}-a", preconditions=stale)

    async def test_slices_are_selected_by_node_and_driver(self, api, node):
        await api.create(RESOURCE_SLICES, a_slice(node, name="b", driver="other.example.com"))
        await api.create(RESOURCE_SLICES, a_slice(node))
        assert names(await api.list(RESOURCE_SLICES, fields=slices_of(node))) == ["a", "b"]
        await api.delete_all(RESOURCE_SLICES, fields=slices_of(f"{node}x"))
        await api.delete_all(RESOURCE_SLICES, fields=slices_of(node, DRIVER))
        assert names(await api.list(RESOURCE_SLICES, fields=slices_of(node))) == ["b"]

    async def test_a_watch_gives_the_selected_changes_since_the_list(self, api, node):
        fields = slices_of(node, DRIVER)
        version = (await api.list(RESOURCE_SLICES, fields=fields)).version
        await api.create(RESOURCE_SLICES, a_slice(node, name="b", driver="other.example.com"))
        created = await api.create(RESOURCE_SLICES, a_slice(node, {"name": "d"}))
        async with asyncio.timeout(20), aclosing(api.watch(RESOURCE_SLICES, version, fields=fields)) as watch:

            async def next_change():
                while (change := await anext(watch)).type == "BOOKMARK":
                    pass
                return change.type, change.object

            assert await next_change() == ("ADDED", created)
            updated = await api.update(RESOURCE_SLICES, created | {"spec": a_slice(node, {"name": "e"})["spec"]})
            assert await next_change() == ("MODIFIED", updated)
            await api.delete_all(RESOURCE_SLICES, fields=slices_of(node))
            type, last = await next_change()
            assert (type, last["metadata"]["uid"]) == ("DELETED", created["metadata"]["uid"])

    @pytest.mark.parametrize(
        "fields",
        [
            {"name": "Upper"},
            {"name": "good"},
            {"attributes": {"with-hyphen": {"int": 1}}},
            {"attributes": {"x" * 33: {"int": 1}}},
            {"attributes": {"long": {"string": "é" * 33}}},
            {"attributes": {"version": {"version": "1.0"}}},
            {"attributes": {f"a{number}": {"int": 1} for number in range(33)}},
        ],
    )
    async def test_an_invalid_device_is_named(self, api, node, fields):
        with pytest.raises(Invalid) as refusal:
            await api.create(RESOURCE_SLICES, a_slice(node, {"name": "good"}, {"name": "bad"} | fields))
        assert refusal.value.causes[0][0].startswith("spec.devices[1]")

    @pytest.mark.parametrize(
        ("policy", "is_valid"),
        [
            ({"default": "500m", "validValues": ["500m", "1500m"]}, True),
            ({"default": "250m", "validValues": ["250m", "500m"]}, False),
            ({"default": "1", "validValues": ["2", "1"]}, False),
            ({"default": "1", "validValues": ["2"]}, False),
            ({"default": "1", "validValues": ["1", "9"]}, False),
            ({"validValues": ["1"]}, False),
            ({"default": "1", "validValues": ["1"], "validRange": {"min": "1"}}, False),
            ({"default": "250m", "validRange": {"min": "100m", "max": "500m"}}, True),
            ({"default": "250m", "validRange": {"min": "100m", "step": "100m"}}, True),
            ({"default": "2", "validRange": {"min": "1", "step": "2"}}, False),
            ({"default": "1", "validRange": {"min": "1", "max": "4", "step": "2"}}, False),
            ({"default": "1", "validRange": {"min": "1", "step": "8"}}, False),
            ({"default": "1", "validRange": {"min": "1", "max": "9"}}, False),
            ({"default": "1", "validRange": {"min": "2"}}, False),
            ({"default": "1", "validRange": {"max": "2"}}, False),
        ],
        ids=str,
    )
    async def test_a_request_policy_is_checked_in_whole_numbers(self, api, node, features, policy, is_valid):
        capacity = {"share": {"value": "8", "requestPolicy": policy}}
        body = a_slice(node, {"name": "d", "allowMultipleAllocations": True, "capacity": capacity})
        is_dropped = not features.consumable_capacity
        with nullcontext() if is_valid or is_dropped else pytest.raises(Invalid, match="requestPolicy"):
            await api.create(RESOURCE_SLICES, body)

    async def test_a_slice_holds_128_devices(self, api, node):
        devices = [{"name": f"d{number}"} for number in range(129)]
        await api.create(RESOURCE_SLICES, a_slice(node, *devices[:128]))
        with pytest.raises(Invalid):
            await api.create(RESOURCE_SLICES, a_slice(node, *devices, name="b"))

    async def test_a_device_consumes_from_two_counter_sets_once_those_stand_apart(self, api, node, features):
        def consuming(names):
            counters = {"units": {"value": "1"}}
            uses = [{"counterSet": name, "counters": counters} for name in names]
            body = a_slice(node, {"name": "d", "consumesCounters": uses})
            if not features.counters_apart:
                body["spec"]["sharedCounters"] = [{"name": name, "counters": counters} for name in names]
            return body

        await api.create(RESOURCE_SLICES, consuming("ab"), dry_run=True)
        is_refused = features.counters and features.counters_apart
        with pytest.raises(Invalid, match="consumesCounters") if is_refused else nullcontext():
            await api.create(RESOURCE_SLICES, consuming("abc"), dry_run=True)

    async def test_the_probe_finds_the_features(self, api, node, features):
        found = await probe(api, DRIVER, node)
        apart = features.counters_apart or not features.counters
        assert found == ServerFeatures(features.taints, features.consumable_capacity, features.counters, apart)

    async def test_a_merge_patch_changes_only_what_it_names(self, api, node):
        body = a_slice(node)
        body["metadata"]["labels"] = {"kept": "1", "gone": "1"}
        first = await api.create(RESOURCE_SLICES, body)
        second = await api.patch(RESOURCE_SLICES, f"{node}-a", {"metadata": {"labels": {"gone": None, "new": "2"}}})
        assert (second["metadata"]["labels"], second["spec"]) == ({"kept": "1", "new": "2"}, first["spec"])
        with pytest.raises(Conflict):
            await api.patch(RESOURCE_SLICES, f"{node}-a", {"metadata": first["metadata"]})

    async def test_a_device_has_a_status_only_while_it_is_allocated(self, api, node):
        async def patch(op, path, value=None):
            change = [{"op": op, "path": path, "value": value}]
            return await api.patch(RESOURCE_CLAIMS, "one", change, namespace=node, subresource="status")

        await api.create(RESOURCE_SLICES, a_slice(node, {"name": "d"}))
        scheduler = Scheduler(api, node)
        await scheduler.create_claim("one", [Request(driver=DRIVER)], namespace=node)
        before = await scheduler.allocate("one", namespace=node)
        entry = {"driver": DRIVER, "pool": node, "device": "d", "data": {"a": "<" * 1705 + "xx"}}
        assert (await patch("add", "/status/devices", [entry]))["status"]["devices"][0]["data"] == entry["data"]
        for refused in (
            ("add", "/status/devices/-", entry),
            ("add", "/status/devices/-", entry | {"device": "other"}),
            ("add", "/status/devices/0/data", {"a": "<" * 1705 + "xxx"}),
            ("remove", "/status/devices/1"),
        ):
            with pytest.raises(Invalid):
                await patch(*refused)
        with pytest.raises(Conflict):
            await patch("replace", "/metadata/resourceVersion", before["metadata"]["resourceVersion"])
        assert not (await patch("remove", "/status/allocation"))["status"].get("devices")

    async def test_a_claim_is_allocated_shared_and_freed(self, api, node):
        await api.create(RESOURCE_SLICES, a_slice(node, {"name": "d"}))
        scheduler = Scheduler(api, node)
        created = await scheduler.create_claim("one", [Request(driver=DRIVER, parameters={"x": 1})], namespace=node)
        assert created["spec"]["devices"]["requests"][0]["exactly"]["deviceClassName"] == DRIVER
        await scheduler.create_claim("two", [Request(driver=DRIVER)], namespace=node)
        pods = [await self.pod(api, node, name) for name in "pq"]
        for name, uid in pods:
            await scheduler.reserve("one", name, uid, namespace=node)

        claim = await api.get(RESOURCE_CLAIMS, "one", namespace=node)
        assert results_of(claim) == [{"request": "device", "driver": DRIVER, "pool": node, "device": "d"}]
        assert claim["status"]["allocation"]["devices"]["config"][0]["opaque"]["parameters"] == {"x": 1}
        assert [pod["name"] for pod in claim["status"]["reservedFor"]] == ["p", "q"]
        assert (await api.update(RESOURCE_CLAIMS, claim | {"status": {}}))["status"] == claim["status"]
        for _, uid in pods:
            with pytest.raises(Unschedulable, match="1 in use"):
                await scheduler.allocate("two", namespace=node)
            await scheduler.unreserve("one", uid, namespace=node)
        assert results_of(await scheduler.allocate("two", namespace=node))

    async def test_subrequests_shares_and_admin_access_are_stored(self, api, node, features):
        device = {"name": "d", "allowMultipleAllocations": True, "capacity": {"memory": {"value": "8Gi"}}}
        await api.create(RESOURCE_SLICES, a_slice(node, device))
        scheduler = Scheduler(api, node)
        half = {"driver": DRIVER, "capacity": {"memory": "4Gi"}}
        requests = [Request(name="any/two", count=2, **half), Request(name="any/one", **half)]
        await scheduler.create_claim("half", requests, namespace=node)
        await scheduler.create_claim("admin", [Request(admin_access=True, **half)], namespace=node)
        (result,) = results_of(await scheduler.allocate("half", namespace=node))
        assert result["request"] == "any/one"
        assert result.get("consumedCapacity") == ({"memory": "4Gi"} if features.consumable_capacity else None)
        assert results_of(await scheduler.allocate("admin", namespace=node))[0]["adminAccess"]

    async def pod(self, api, node, name):
        """A real one, or the claim controller would take its reservation away. No scheduler has that name."""
        spec = {"schedulerName": "none", "containers": [{"name": "app", "image": "none"}]}
        pod = await api.create(PODS, {"metadata": {"name": name, "namespace": node}, "spec": spec})
        return name, pod["metadata"]["uid"]
