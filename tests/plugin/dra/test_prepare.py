import asyncio
import multiprocessing
import re
import shutil
import signal
import warnings

import pytest

from kubeplug import Claim, CounterSet, Edits
from kubeplug.cluster.api import RESOURCE_CLAIMS
from kubeplug.wire.proto import dra_pb2
from kubeplug.wire.rpc import RpcError
from tests.plugin.dra.cards import cards, config
from tests.plugin.dra.rig import DRIVER, NODE, Hooked
from tests.support.clock import pass_time
from tests.support.drivers import card
from tests.support.waiting import eventually


async def test_a_claim_is_prepared_once_and_released_once(rig):
    driver = Hooked(*cards("a", "b"))
    async with rig.run(driver) as peer:
        claim = await rig.claim("c", "b", {"driver": "other.example.com", "device": "x"}, "a")
        first = await peer.prepare(claim)
        shutil.rmtree(rig.paths.cdi_directory)
        assert await peer.prepare(claim) == first
        assert [(d.pool_name, d.device_name, *d.request_names) for d in first.devices] == [
            (NODE, "b", "main"),
            (NODE, "a", "main"),
        ]
        assert len({device.cdi_device_ids[0] for device in first.devices}) == 2
        assert rig.edits(first.devices[0]) == {"env": ["CARDS=b,a"]}
        assert [await peer.unprepare(claim), await peer.unprepare(claim)] == ["", ""]
        assert await peer.prepare_all() == []
    assert driver.calls == ["prepare b a", "release b a"]
    assert driver.grants[0].claim == Claim(namespace="default", name="c", uid=claim.uid)
    assert rig.specs() == list(rig.checkpoints.iterdir()) == []


async def test_each_bad_claim_fails_alone(rig):
    driver = Hooked(*cards("a", "b", "c"))
    driver.failing = {"prepare b"}
    async with rig.run(driver) as peer:
        await rig.claim("replaced", "c")
        unallocated = await rig.scheduler.create_claim("unallocated", [])
        claims = {
            "": await rig.claim("good", "a"),
            "prepare failed: OSError: the bus is stuck": await rig.claim("raises", "b"),
            "'z' is not present": await rig.claim("absent", "z"),
            "is in the pool 'far'": await rig.claim("far", {"device": "c", "pool": "far"}),
            "takes no parameters": await rig.claim("tuned", "c", config=[config("FromClaim", {"x": 1})]),
            "has been replaced": dra_pb2.Claim(namespace="default", name="replaced", uid="older"),
            "not found": dra_pb2.Claim(namespace="default", name="gone", uid="gone"),
            "not allocated": dra_pb2.Claim(namespace="default", name="unallocated", uid=unallocated["metadata"]["uid"]),
        }
        for text, result in zip(claims, await peer.prepare_all(*claims.values()), strict=True):
            assert text in result.error
            assert bool(result.devices) == (not result.error) == (not text)


async def test_a_device_is_refused_until_its_release_has_succeeded(rig):
    first, second = Hooked(*cards("a")), Hooked(*cards("a"))
    first.failing, second.failing = {"prepare a"}, {"release a"}
    old, new = await rig.claim("old", "a"), await rig.claim("new", "a")
    async with rig.run(first) as peer:
        assert (await peer.prepare(old)).error
    async with rig.run(second) as peer:
        assert "the bus is stuck" in await peer.unprepare(old)
        assert "still held by the claim default/old" in (await peer.prepare(new)).error
        admin = await peer.prepare(watcher := await rig.claim("admin", {"device": "a", "adminAccess": True}))
        assert rig.edits(admin.devices[0]) == {"env": ["CARDS=a", "DRA_ADMIN_ACCESS=true"]}
        second.failing = set()
        assert await peer.unprepare(old) == ""
        assert not (await peer.prepare(new)).error
        assert await peer.unprepare(watcher) == ""
    assert second.calls == ["release a", "release a", "prepare a"]


async def test_replicas_and_shares_are_not_double_bookings_but_overlapping_partitions_are(rig):
    parts = [card(id, counters={"gpu": {"units": units}}) for id, units in (("left", 1), ("right", 1), ("full", 2))]
    driver = Hooked(CounterSet("gpu", {"units": 2}), *parts, card("s", shareable=True), card("r", replicas=["x", "y"]))
    async with rig.run(driver) as peer:
        claims = [await rig.claim(f"c{i}", name) for i, name in enumerate(["left", "right", "s", "s", "x", "y"])]
        assert not any(result.error for result in await peer.prepare_all(*claims))
        assert "overlap, in the counter set 'gpu'" in (await peer.prepare(await rig.claim("late", "full"))).error
    assert sorted(grant.replica_ids for grant in driver.grants if grant.devices[0].id == "r") == [("x",), ("y",)]


@pytest.mark.racy
async def test_two_instances_never_give_one_device_to_two_claims(rig):
    drivers = Hooked(*cards("a")), Hooked(*cards("a"))
    async with rig.run(drivers[0]) as one, rig.run(drivers[1]) as two:
        for round in range(10):
            claims = [await rig.claim(f"c{round}-{side}", "a") for side in "xy"]
            results = await asyncio.gather(one.prepare(claims[0]), two.prepare(claims[1]))
            assert sorted(bool(result.error) for result in results) == [False, True]
            await asyncio.gather(*(peer.unprepare(claim) for peer in (one, two) for claim in claims))
    assert sorted(drivers[0].calls + drivers[1].calls) == ["prepare a"] * 10 + ["release a"] * 10


@pytest.mark.racy
async def test_a_slow_hook_outlasts_the_deadline_and_holds_up_only_its_own_devices(rig):
    rig.set_timers(claim=1)
    driver = Hooked(*cards("a", "b"))
    driver.gates["a"] = asyncio.Event()
    async with rig.run(driver) as peer:
        slow = await rig.claim("slow", "a")
        call = asyncio.create_task(peer.prepare(slow))
        await eventually(lambda: driver.calls)
        assert (await peer.info()).name == DRIVER
        call.cancel()
        await asyncio.wait([call])
        assert not (await peer.prepare(await rig.claim("quick", "b"))).error
        assert "still held" in (await peer.prepare(await rig.claim("rival", "a"))).error
        driver.set(*cards("b"))  # Flashing takes it off the bus.
        await eventually(lambda: "taints" in rig.published().get("a", {}))
        assert "still running after 1 s" in (await peer.prepare(slow)).error
        retry = asyncio.create_task(peer.prepare(slow))
        driver.gates["a"].set()
        assert (await retry).devices
    assert driver.calls == ["prepare a", "prepare b"]


@pytest.mark.racy
async def test_a_release_waits_for_the_prepare_of_another_instance(rig):
    first, second = Hooked(*cards("a")), Hooked(*cards("a"))
    first.gates["a"] = asyncio.Event()
    async with rig.run(first) as one, rig.run(second) as two:
        claim = await rig.claim("c", "a")
        preparing = asyncio.create_task(one.prepare(claim))
        await eventually(lambda: first.calls)
        with pytest.raises(RpcError):
            await two.prepare(claim, timeout=0.05)
        releasing = asyncio.create_task(two.unprepare(claim))
        assert not (await asyncio.wait([releasing], timeout=0.05))[0]
        first.gates["a"].set()
        await asyncio.gather(preparing, releasing)
    assert (first.calls, second.calls) == (["prepare a"], ["release a"])
    assert rig.specs() == []


async def test_a_retry_repeats_only_the_request_that_failed(rig):
    driver = Hooked(*cards("a", "b"))
    driver.failing = {"prepare b"}
    async with rig.run(driver) as peer:
        claim = await rig.claim("c", "a", {"device": "b", "request": "second"})
        assert (await peer.prepare(claim)).error
        driver.failing = set()
        assert not (await peer.prepare(claim)).error
    assert driver.calls == ["prepare a", "prepare b", "prepare b"]


async def test_a_claim_that_was_allocated_anew_gives_up_its_old_device(rig):
    driver = Hooked(*cards("a", "b"))
    async with rig.run(driver) as peer:
        claim = await rig.claim("c", "a")
        await peer.prepare(claim)
        body = await rig.cluster.get(RESOURCE_CLAIMS, "c", namespace="default")
        body["status"]["allocation"]["devices"]["results"][0]["device"] = "b"
        await rig.cluster.update_status(RESOURCE_CLAIMS, body)
        assert (await peer.prepare(claim)).devices[0].device_name == "b"
    assert driver.calls == ["prepare a", "release a", "prepare b"]


async def test_a_short_outage_of_the_api_server_is_waited_out(rig):
    async with rig.run(Hooked(*cards("a"))) as peer:
        claim = await rig.claim("c", "a")
        rig.cluster.stop()
        call = asyncio.create_task(peer.prepare(claim))
        await eventually(lambda: rig.cluster.requests["get", RESOURCE_CLAIMS] > 1)
        rig.cluster.start()
        assert (await call).devices


async def test_nothing_in_a_claim_steers_a_path(rig, monkeypatch):
    claim = await rig.claim("c", {"device": "a", "request": "..", "shareID": "../x"})
    body = await rig.cluster.get(RESOURCE_CLAIMS, "c", namespace="default")
    body["metadata"]["uid"] = claim.uid = "../../../bystander"
    bystander = rig.root / "bystander.json"
    bystander.write_text("{}")

    async def get(*_, **__):
        return body

    async with rig.run(Hooked(*cards("a"))) as peer:
        await rig.until_published("a")
        before = set(rig.root.rglob("*"))
        monkeypatch.setattr(rig.cluster, "get", get)
        assert (await peer.prepare(claim)).devices
        made = {path.parent for path in set(rig.root.rglob("*")) - before if path.suffix != ".lock"}
        assert made == {rig.checkpoints, rig.paths.cdi_directory}
        await peer.unprepare(claim)
    assert bystander.read_text() == "{}"


@pytest.mark.parametrize(
    ("result", "text"),
    [(None, "return grant.edits"), (3, "expected Edits"), (Edits(annotations={"a": "b"}), "annotations")],
)
async def test_what_dra_cannot_carry_is_an_error(rig, result, text):
    class Odd(Hooked):
        def prepare(self, grant):
            return result

    async with rig.run(Odd(*cards("a"))) as peer:
        assert text in (await peer.prepare(await rig.claim("c", "a"))).error


async def test_every_failing_release_is_reported(rig):
    driver = Hooked(*cards("a", "b", "c"))
    driver.failing = {"release a", "release c"}
    async with rig.run(driver) as peer:
        await peer.prepare(claim := await rig.claim("c", *({"device": id, "request": f"r{id}"} for id in "abc")))
        assert re.findall(r"request '(\w+)': release failed", await peer.unprepare(claim)) == ["rc", "ra"]
    assert driver.calls[3:] == ["release c", "release b", "release a"]


async def test_a_child_that_prepare_forks_does_not_keep_the_claims_lock(rig):
    class Forking(Hooked):
        async def prepare(self, grant):
            self.child = multiprocessing.get_context("fork").Process(target=signal.pause)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # We have threads.
                self.child.start()
            return grant.edits

        async def release(self, grant):
            self.child.kill()

    async with rig.run(driver := Forking(*cards("a"))) as peer:
        await peer.prepare(claim := await rig.claim("c", "a"))
        try:
            assert await peer.unprepare(claim) == ""
            await eventually(lambda: not driver.child.is_alive())
        finally:
            driver.child.kill()
            driver.child.join()
            driver.child.close()


async def test_a_retry_gets_the_error_of_the_hook_that_it_finds_running(rig):
    class FailsLate(Hooked):
        async def prepare(self, grant):
            self._record("prepare", grant)
            await asyncio.sleep(60)
            raise OSError("flash failed")

    async with rig.run(driver := FailsLate(*cards("a"))) as peer:
        claim = await rig.claim("c", "a")
        for text in "still running", "flash failed":
            call = asyncio.create_task(peer.prepare(claim, timeout=45))
            await pass_time(41)
            assert text in call.result().error
    assert driver.calls == ["prepare a"]


async def test_a_repeat_does_not_wait_for_the_hook_of_another_replica(rig):
    async with rig.run(driver := Hooked(card("r", replicas=["x", "y"]))) as peer:
        await peer.prepare(done := await rig.claim("done", "x"))
        driver.gates["r"] = asyncio.Event()
        slow = asyncio.create_task(peer.prepare(await rig.claim("slow", "y")))
        await eventually(lambda: len(driver.calls) == 2)
        assert (await peer.prepare(done)).devices
        driver.gates["r"].set()
        await slow


async def test_a_claim_does_not_get_a_name_that_has_passed_to_another_resource(rig):
    async with rig.run(driver := Hooked(card("a", "example.com/ro"), card("a", "example.com/rw"))) as peer:
        claim = await rig.claim("c", "a")
        body = await rig.cluster.get(RESOURCE_CLAIMS, "c", namespace="default")
        body["spec"]["devices"]["requests"] = [{"name": "main", "exactly": {"deviceClassName": "ro.example.com"}}]
        await rig.cluster.update(RESOURCE_CLAIMS, body)
        driver.set(card("a", "example.com/rw"))
        await rig.until_published("a")
        assert "was allocated as example.com/ro" in (await peer.prepare(claim)).error
    assert driver.calls == []
