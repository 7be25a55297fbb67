import asyncio
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeplug import Capacity, CounterSet, Edits, Health, Taint, Version
from kubeplug.cluster.api import EVENTS, NODES, RESOURCE_SLICES, Unavailable, slices_of
from kubeplug.model.dra_names import dns_label
from kubeplug.model.names import DNS_LABEL
from kubeplug.node.controlplane.validation import Features
from kubeplug.scheduling.claims import Request, Unschedulable
from kubeplug.wire.client import dial
from tests.plugin.dra.rig import DRIVER, NODE, Hooked, Peer
from tests.support.clock import pass_time
from tests.support.drivers import RESOURCE, Scripted, card
from tests.support.waiting import eventually

SICK = {"health": Health.UNHEALTHY}


def many(count):
    return [card(f"d{number}", capacity={"memory": "1024Mi"}) for number in range(count)]


def partitioned(gpus, **fields):
    for gpu in range(gpus):
        yield CounterSet(f"GPU {gpu}", {"units": 2})
        yield card(f"half{gpu}", counters={f"GPU {gpu}": {"units": 1}}, **fields)
        yield card(f"full{gpu}", counters={f"GPU {gpu}": {"units": 2}})


def generations(rig):
    return {found["spec"]["pool"]["generation"] for found in rig.slices()}


async def test_a_device_is_described_in_full(rig):
    device = card(
        "a",
        attributes={"n": 1, "on": True, "example.org/name": "x", "firmware": Version("1.2.3-rc.1")},
        capacity={"cores": 4, "memory": Capacity("8Gi", default="1Gi", minimum="1Gi", step="1Gi")},
        shareable=True,
        numa_nodes=[1],
    )
    async with rig.run(Scripted(device)):
        assert (await rig.until_published("a"))["a"] == {
            "name": "a",
            "attributes": {
                "resource": {"string": RESOURCE},
                "n": {"int": 1},
                "on": {"bool": True},
                "example.org/name": {"string": "x"},
                "firmware": {"version": "1.2.3-rc.1"},
                "numaNode": {"int": 1},
            },
            "capacity": {
                "cores": {"value": "4"},
                "memory": {
                    "value": "8Gi",
                    "requestPolicy": {"default": "1Gi", "validRange": {"min": "1Gi", "step": "1Gi"}},
                },
            },
            "allowMultipleAllocations": True,
        }
    (owner,) = rig.slices()[0]["metadata"]["ownerReferences"]
    assert (owner["kind"], owner["uid"]) == ("Node", rig.cluster.objects(NODES)[0]["metadata"]["uid"])


async def test_replicas_name_their_parent_and_an_id_may_repeat_across_resources(rig):
    async with rig.run(Scripted(card("a", replicas=2), card("b"), card("b", "example.com/other"))):
        devices = list((await eventually(rig.published)).values())
    assert [d["attributes"].get("parent") for d in devices] == [{"string": "a"}, {"string": "a"}, None, None]
    assert devices[3]["attributes"]["resource"] == {"string": "example.com/other"}


@given(st.lists(st.text(min_size=1), unique=True))
def test_any_ids_give_different_labels(ids):
    labels = set(map(dns_label, ids))
    assert len(labels) == len(ids)
    assert all(map(DNS_LABEL.fullmatch, labels))


def test_names_never_change():
    assert [dns_label(id) for id in ("gpu-0", "gpu-0::1")] == ["gpu-0", "gpu-0-1-9b18e6fe90"]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"attributes": {"product-name": "x"}}, "'product-name' is not a valid attribute"),
        ({"attributes": {"name": "é" * 33}}, "'name' has 66 bytes"),
        ({"attributes": {"name": "\udcff"}}, "not valid Unicode"),
        ({"attributes": {"n": 2**63}}, "64 bits"),
        ({"attributes": {"v": Version("535.104.05")}}, "no leading zeros"),
        ({"attributes": {"resource": "x"}}, "kubeplug sets"),
        ({"attributes": {f"a{n}": n for n in range(32)}}, "keep at most 31"),
        ({"capacity": {"memory": "8GB"}}, "'memory': '8GB' is not a quantity"),
        ({"capacity": {"memory": -1}}, "out of range"),
        ({"capacity": {"memory": Capacity(None)}}, "not a quantity"),
        ({"capacity": {"memory": Capacity(4, default=1)}}, "shareable=True"),
        ({"capacity": {"memory": Capacity(4, default=3, valid_values=[1, 2])}, "shareable": True}, "among them"),
        ({"capacity": {"memory": Capacity(9, default=2, minimum=1, step=2)}, "shareable": True}, "a step"),
        ({"counters": {"none": {"units": 1}}}, "yield a valid CounterSet"),
        ({"counters": {"set": {"none": 1}}}, "add that counter"),
        ({"counters": {"set": {"units": 1}}, "replicas": 2}, "replicas cannot consume counters"),
        ({"taints": [Taint("no spaces")]}, "taint key"),
        ({"replicas": 10**12}, "to at most 16,383"),
        ({"replicas": ["first", "x"]}, "'first', is taken"),
        ({"edits": Edits(annotations={"a": "b"})}, "cannot pass annotations"),
    ],
)
async def test_one_bad_device_is_left_out_and_named(rig, caplog, fields, text):
    async with rig.run(Scripted(CounterSet("set", {"units": 1}), card("first"), card("bad", **fields), card("last"))):
        await rig.until_published("first", "last")
    (message,) = (message for message in caplog.messages if "device 'bad' is left out" in message)
    assert text in message


async def test_a_device_that_only_the_server_refuses_is_left_out_until_it_changes(rig, caplog):
    rig.cluster.features = Features(counters_apart=False)
    async with rig.run(driver := Scripted(card("a", taints=[Taint("k", effect="None")]), card("b"))):
        await rig.until_published("b")
        assert "device 'a' is left out: the API server refuses taints[0].effect" in caplog.text
        driver.set(card("a"), card("b"))
        await rig.until_published("a", "b")


async def test_a_thousand_devices_are_split_and_only_what_changes_is_written(rig):
    devices = many(1000)
    async with rig.run(driver := Scripted(*devices)):
        await rig.until_published(*(device.id for device in devices))
        written = rig.cluster.writes
        driver.set(*devices[:500], replace(devices[500], **SICK), *devices[501:])
        await eventually(lambda: rig.cluster.writes > written)
        await rig.idle()
        assert (rig.cluster.writes - written - len(rig.cluster.objects(EVENTS)), generations(rig)) == (1, {1})
        assert rig.published()["d500"]["taints"][0]["key"] == f"{DRIVER}/health"
        driver.set(*devices[1:100])
        await eventually(lambda: len(rig.slices()) == 2)
        assert (len(rig.published()), generations(rig)) == (99, {2})
        driver.set()
        await eventually(lambda: len(rig.slices()) == 1)
        assert rig.published() == {}
    assert rig.cluster.requests["list", RESOURCE_SLICES] == 1


@pytest.mark.parametrize("features", [Features(), Features(counters_apart=False), Features.of_release(34)])
async def test_nothing_is_written_at_rest_nor_by_a_restart(rig, features, caplog):
    rig.cluster.features = features
    findings = [*many(70), *partitioned(9), card("sick", **SICK), card("s", shareable=True, capacity={"n": "1e3"})]
    async with rig.run(driver := Scripted(*findings)) as peer:
        await eventually(lambda: peer.state.ready)
        await rig.idle()
        requests, written = rig.cluster.requests.copy(), rig.cluster.writes
        assert written == 1 + len(rig.slices())
        seen = driver.discoveries
        driver.set(*findings[:-2], replace(findings[-2], message="a new reason"), findings[-1])
        await eventually(lambda: "a new reason" in caplog.text and driver.discoveries > seen)
        await rig.idle()
        assert rig.cluster.requests == requests
    async with rig.run(Scripted(*findings)) as peer:
        await eventually(lambda: peer.state.ready)
    assert rig.cluster.writes == written
    assert ("full8" in rig.published()) == features.counters


@pytest.mark.racy
async def test_slices_come_back_whenever_they_are_wiped(rig):
    async with rig.run(Scripted(*many(200))):
        for head_start in range(5):
            version = rig.cluster.version.value
            await rig.cluster.version.until(lambda now: now >= version + head_start or len(rig.published()) == 200)  # noqa: B023
            await rig.cluster.delete_all(RESOURCE_SLICES, fields=slices_of(NODE))
        await eventually(lambda: len(rig.published()) == 200)
        assert len(rig.slices()) == 4


async def test_edited_and_stray_slices_are_put_right_and_others_are_left_alone(rig):
    async with rig.run(Scripted(card("a"))):
        await rig.until_published("a")
        (ours,) = rig.slices()
        for name, driver in ("stray", DRIVER), ("theirs", "other.example.com"):
            await rig.cluster.create(
                RESOURCE_SLICES, {"metadata": {"name": name}, "spec": ours["spec"] | {"driver": driver, "devices": []}}
            )
        await rig.cluster.update(RESOURCE_SLICES, ours | {"spec": ours["spec"] | {"devices": [{"name": "z"}]}})
        await rig.until_published("a")
        assert [found["metadata"]["name"] for found in rig.slices()] == [ours["metadata"]["name"], "theirs"]


async def test_a_deletion_that_the_watch_can_no_longer_show_is_found_by_listing(rig):
    async with rig.run(Scripted(card("a"))):
        await rig.until_published("a")
        await rig.idle()
        await rig.cluster.delete_all(RESOURCE_SLICES)
        rig.cluster.compact()
        await rig.until_published("a")


async def test_a_create_whose_reply_is_lost_makes_no_duplicate(rig, monkeypatch):
    async def lose_reply(*arguments, **options):
        monkeypatch.undo()
        await rig.cluster.create(*arguments, **options)
        raise Unavailable("the connection broke")

    monkeypatch.setattr(rig.cluster, "create", lose_reply)
    async with rig.run(Scripted(card("a"))) as peer:
        await eventually(lambda: peer.state.ready)
    assert rig.cluster.requests["create", RESOURCE_SLICES] == len(rig.slices()) == 1


async def test_an_outage_is_reported_once_and_an_upgrade_during_it_is_noticed(rig, caplog):
    rig.cluster.features = Features.of_release(34)
    async with rig.run(driver := Scripted(card("a", **SICK), card("b"))) as peer:
        await rig.until_published("b")
        await rig.idle()
        rig.cluster.stop()
        driver.set(card("a", **SICK), card("c"))
        await eventually(lambda: rig.cluster.requests["list", RESOURCE_SLICES] >= 3)
        assert not peer.state.ready
        rig.cluster.features = Features()
        rig.cluster.start()
        await rig.until_published("a", "c")
        await eventually(lambda: peer.state.ready)
    assert caplog.text.count("cannot list") == 1


async def test_a_gate_that_is_turned_off_later_is_noticed(rig, caplog):
    async with rig.run(driver := Scripted(card("a", **SICK), card("b"))):
        await rig.until_published("a", "b")
        rig.cluster.features = Features(taints=False)
        driver.set(card("a"), card("b", **SICK))
        await rig.until_published("a")
    assert "DRADeviceTaints is off" in caplog.text


async def test_a_server_that_changes_our_slices_causes_no_loop(rig, monkeypatch):
    create = rig.cluster.create

    async def mutate(kind, body, **options):
        body["spec"]["devices"][0]["attributes"]["added"] = {"bool": True}
        return await create(kind, body, **options)

    monkeypatch.setattr(rig.cluster, "create", mutate)
    async with rig.run(Scripted(card("a"))):
        await rig.idle()
        rig.cluster.stop()
        rig.cluster.start()
        await eventually(lambda: rig.cluster.requests["watch", RESOURCE_SLICES] == 2)
    assert rig.cluster.requests["update", RESOURCE_SLICES] == 0


async def test_a_taint_keeps_its_time_and_the_slice_its_owner(rig):
    tainted = card("a", taints=[Taint("k", effect="NoExecute")])
    async with rig.run(driver := Scripted(tainted)):
        await rig.until_published("a")
        (stored,) = rig.slices()
        stored["spec"]["devices"][0]["taints"][0]["timeAdded"] = "2020-01-01T00:00:00Z"
        await rig.cluster.update(RESOURCE_SLICES, stored)
        driver.set(tainted, card("b"))
        assert (await rig.until_published("a", "b"))["a"]["taints"][0]["timeAdded"] == "2020-01-01T00:00:00Z"
    assert rig.slices()[0]["metadata"]["ownerReferences"] == stored["metadata"]["ownerReferences"]


async def test_a_missing_node_is_waited_for(rig):
    await rig.cluster.delete(NODES, NODE)
    async with rig.run(Scripted(card("a"))) as peer:
        await eventually(lambda: "set --node-name" in peer.state.detail)
        await rig.scheduler.register_node()
        await rig.until_published("a")


@pytest.mark.parametrize("taints", [True, False])
async def test_new_claims_avoid_a_sick_device_until_it_heals(rig, taints):
    rig.cluster.features = Features(taints=taints)
    async with rig.run(driver := Scripted(card("a", **SICK))):
        await eventually(rig.slices)
        await rig.scheduler.create_claim("c", [Request(resource=RESOURCE)])
        with pytest.raises(Unschedulable, match="1 tainted" if taints else "no device"):
            await rig.scheduler.allocate("c")
        version = rig.cluster.version.value
        driver.set(card("a"))
        async with asyncio.timeout(20):
            await rig.cluster.version.changed_from(version)
        await rig.scheduler.allocate("c")


@pytest.mark.parametrize("apart", [True, False])
async def test_an_allocated_partition_stays_published_when_sick_or_gone(rig, apart):
    rig.cluster.features = Features(taints=False, counters_apart=apart)
    async with rig.run(driver := Hooked(*partitioned(2))) as peer:
        claim = await rig.claim("c", "half0")
        await peer.prepare(claim)
        driver.set(*partitioned(2, **SICK))
        await rig.until_published("half0", "full0", "full1")
        driver.set()
        await rig.until_published("half0")
        assert any("sharedCounters" in found["spec"] for found in rig.slices())
        await peer.unprepare(claim)
        await rig.until_published()


async def test_the_first_slices_wait_until_the_kubelet_has_registered_the_driver(rig):
    async with rig.serving(Scripted(card("a"))):
        await pass_time(60)
        assert rig.slices() == []
        async with dial(*rig.sockets()) as connection:
            await Peer(connection, None, None).notify()
        await rig.until_published("a")


async def test_a_server_that_drops_our_counter_sets_causes_no_loop(rig, monkeypatch):
    def dropping(write):
        async def mutate(kind, body, **options):
            if kind == RESOURCE_SLICES:
                body["spec"].pop("sharedCounters", None)
                assert rig.cluster.writes < 50
            return await write(kind, body, **options)

        return mutate

    for verb in "create", "update":
        monkeypatch.setattr(rig.cluster, verb, dropping(getattr(rig.cluster, verb)))
    devices = [card(f"d{number}", counters={"gpu": {"units": 1}}) for number in range(40)]
    async with rig.run(Scripted(CounterSet("gpu", {"units": 2}), *devices)):
        await pass_time(60)
    assert (len(rig.slices()), generations(rig)) == (2, {1})
