"""What a later process finds of the claims that an earlier one had."""

import json
import os
import shutil
from pathlib import Path

import pytest
from msgspec import inspect

from kubeplug import Capacity, Device, DeviceNode, Edits, Mount, Taint, Version
from kubeplug.cluster.api import RESOURCE_CLAIMS
from kubeplug.plugin.dra.claims.checkpoint_format import StoredDevice
from kubeplug.wire.proto import dra_pb2
from tests.plugin.dra.cards import Speed, Tunable, cards, config
from tests.plugin.dra.rig import Hooked, Rig
from tests.support.drivers import card
from tests.support.waiting import eventually


async def test_a_later_process_releases_the_very_grant(rig):
    device = card(
        "Serial #1",
        edits=Edits(nodes=[DeviceNode("/dev/null", "/dev/x", uid=1)], mounts=[Mount("/a", read_only=True)], groups=[5]),
        attributes={"firmware": Version("1.2.3"), "text": "1.2.3", "on": True},
        capacity={"memory": Capacity("8Gi", default="1Gi", valid_values=["1Gi", "2Gi"])},
        shareable=True,
        taints=[Taint("example.com/old")],
        numa_nodes=[1],
    )
    first, second = Tunable(device), Tunable()
    async with rig.run(first) as peer:
        (name,) = await eventually(rig.published)
        shares = [{"device": name, "shareID": id, "consumedCapacity": {"memory": "1Gi"}} for id in "st"]
        claim = await rig.claim("c", *shares, config=[config("FromClaim", {"megaHertz": 7})])
        assert [device.share_id for device in (await peer.prepare(claim)).devices] == ["s", "t"]
        assert len({device.cdi_device_ids[0] for device in (await peer.prepare(claim)).devices}) == 2
    await rig.cluster.delete(RESOURCE_CLAIMS, "c", namespace="default")
    async with rig.run(second) as peer:
        assert await peer.unprepare(claim) == ""
    assert second.grants == first.grants
    assert first.grants[0].consumed_capacity == {"Serial #1": {"memory": "2Gi"}}
    assert [type(value) for value in second.grants[0].devices[0].attributes.values()] == [Version, str, bool]


async def test_a_restart_restores_specs_and_a_reboot_prepares_afresh(rig):
    def driver(path):
        return Hooked(card("a", edits=Edits(mounts=[Mount(path, "/card")])))

    claim = await rig.claim("c", "a")
    async with rig.run(driver("/first")) as peer:
        (device,) = (await peer.prepare(claim)).devices
    shutil.rmtree(rig.paths.cdi_directory)
    async with rig.run(restarted := driver("/second")) as peer:
        assert rig.edits(device)["mounts"][0]["hostPath"] == "/first"
        rig.cluster.stop()
        assert (await peer.prepare(claim)).devices == [device]
        rig.cluster.start()
    shutil.rmtree(rig.paths.cdi_directory)
    rig.paths.boot_id_file.write_text("another boot")
    async with rig.run(rebooted := driver("/third")) as peer:
        assert rig.specs() == []
        assert (await peer.prepare(claim)).devices == [device]
    assert rig.edits(device)["mounts"][0]["hostPath"] == "/third"
    assert (restarted.calls, rebooted.calls) == ([], ["prepare a"])


async def test_a_kill_at_any_step_loses_nothing_and_books_nothing_twice(rig, monkeypatch):
    """What a kill leaves is the files of that moment, so each moment's files are given to a new instance."""
    moments = []

    def note_moment():
        files = {p.relative_to(rig.root): p.read_bytes() for p in rig.root.rglob("*") if p.is_file()}
        hardware = {id for id in "ab" if f"prepare {id}" in driver.calls and f"release {id}" not in driver.calls}
        moment = files, hardware, {call[-1] for call in driver.calls if call.startswith("release")}
        if moment not in moments:
            moments.append(moment)

    def noting(function):
        def call(*arguments, **options):
            note_moment()
            result = function(*arguments, **options)
            note_moment()
            return result

        return call

    driver = Hooked(*cards("a", "b"))
    claim, rival = await rig.claim("c", "a", {"device": "b", "request": "second"}), await rig.claim("rival", "a")
    async with rig.run(driver) as peer:
        with monkeypatch.context() as patch:
            for owner, name in (os, "replace"), (os, "unlink"), (driver, "_record"):
                patch.setattr(owner, name, noting(getattr(owner, name)))
            await peer.prepare(claim)
            await peer.unprepare(claim)
    assert len(moments) >= 12
    for number, (files, in_use, released) in enumerate(moments):
        for next_call in "prepare", "unprepare":
            later = Rig(rig.root / f"{number}{next_call}", rig.cluster)
            for path, content in files.items():
                (later.root / path).parent.mkdir(parents=True, exist_ok=True)
                (later.root / path).write_bytes(content)
            async with later.run(successor := Hooked(*cards("a", "b"))) as peer:
                if in_use:
                    assert "still held" in (await peer.prepare(rival)).error
                if next_call == "prepare":
                    assert all(later.edits(device) for device in (await peer.prepare(claim)).devices[:2])
                    assert {f"prepare {id}" for id in released | ({"a", "b"} - in_use)} <= set(successor.calls)
                assert await peer.unprepare(claim) == ""
                assert {f"release {id}" for id in in_use} <= set(successor.calls)
                assert later.specs() == []
                assert not (await peer.prepare(rival)).error


@pytest.mark.parametrize("damage", [b"", b'{"version":1,"cla', b"\xff\x00", b'{"version":1}', b"[]"])
async def test_a_damaged_checkpoint_is_set_aside_and_the_others_are_kept(rig, damage, caplog):
    hurt, whole = await rig.claim("hurt", "a"), await rig.claim("whole", "b")
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        await peer.prepare_all(hurt, whole)
    (rig.checkpoints / f"{hurt.uid}.json").write_bytes(damage)
    async with rig.run(driver := Hooked(*cards("a", "b"))) as peer:
        assert len(rig.specs()) == 2
        assert [await peer.unprepare(hurt), await peer.unprepare(whole)] == ["", ""]
    assert (driver.calls, rig.specs()) == (["release b"], [])
    assert (rig.checkpoints / f"{hurt.uid}.json.damaged").read_bytes() == damage
    assert [record.levelname for record in caplog.records if "set aside" in record.message] == ["ERROR"]


async def test_a_checkpoint_of_format_1_loads_even_with_fields_that_we_do_not_know(rig):
    shutil.copytree(Path(__file__).with_name("format-1"), rig.checkpoints)
    async with rig.run(driver := Tunable()) as peer:
        assert rig.specs()[0]["devices"][0]["containerEdits"]["env"] == ["CARDS=a"]
        assert await peer.unprepare(dra_pb2.Claim(namespace="default", name="c", uid="u1")) == ""
    (grant,) = driver.grants
    assert grant.parameters == Speed(7)
    assert grant.devices == (
        card("a", edits=Edits(nodes=[DeviceNode("/dev/null", "/dev/a")]), attributes={"firmware": Version("1.0.0")}),
    )


def raise_version(path, **changes):
    path.write_text(content := json.dumps(json.loads(path.read_text()) | {"version": 2} | changes))
    return content


@pytest.mark.parametrize("suffix", ["json", "outcome"])
@pytest.mark.parametrize("rebooted", [False, True])
async def test_what_a_newer_release_stored_is_left_alone_and_keeps_its_devices(rig, suffix, rebooted, caplog):
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        await peer.prepare(newer := await rig.claim("newer", "a"))
    content = raise_version(path := rig.checkpoints / f"{newer.uid}.{suffix}", partition="p1")
    if rebooted:
        rig.paths.boot_id_file.write_text("another boot")
    async with rig.run(driver := Hooked(*cards("a", "b"))) as peer:
        assert "a newer kubeplug wrote" in (await peer.prepare(newer)).error
        assert "a newer kubeplug wrote" in await peer.unprepare(newer)
        await rig.cluster.delete(RESOURCE_CLAIMS, "newer", namespace="default")
        assert (await peer.prepare(await rig.claim("rival", "a"))).error
        assert not (await peer.prepare(await rig.claim("other", "b"))).error
    assert (driver.calls, path.read_text()) == (["prepare b"], content)
    assert caplog.text.count("Until then its claim keeps its devices") == 1


async def test_no_device_is_granted_beside_a_newer_record_that_we_cannot_read(rig):
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        await peer.prepare(old := await rig.claim("old", "b"))
    (path := rig.checkpoints / "u1.json").write_text('{"version": 2}')
    async with rig.run(Hooked(*cards("a", "b"))) as peer:
        assert "cannot tell which devices are free" in (await peer.prepare(new := await rig.claim("new", "a"))).error
        assert (peer.state.ready, str(path) in peer.state.detail) == (False, True)
        assert await peer.unprepare(old) == ""
        path.unlink()
        assert not (await peer.prepare(new)).error


async def test_a_long_list_of_replicas_is_not_stored_and_the_granted_ones_keep_their_places(rig):
    device = card("a", replicas=[f"replica-{number}" for number in range(1000)])
    async with rig.run(first := Hooked(device)) as peer:
        await peer.prepare(claim := await rig.claim("c", "replica-7", "replica-900"))
    assert (rig.checkpoints / f"{claim.uid}.json").stat().st_size < 1000
    async with rig.run(second := Hooked()) as peer:
        await peer.unprepare(claim)
    assert first.grants[0].devices == (device,)
    (grant,) = second.grants
    assert [grant.devices[0].replica_ids.index(id) for id in grant.replica_ids] == [7, 900]
    assert grant.devices[0].replica_count == 1000


def test_every_field_of_a_device_is_stored_or_knowingly_left_out():
    def names(kind):
        found = set()
        for field in getattr(kind, "fields", ()):
            found |= {(field.name,), *((field.name, *rest) for rest in names(field.type))}
        parts = (
            getattr(kind, "types", ()),
            [getattr(kind, key) for key in ("item_type", "value_type") if hasattr(kind, key)],
        )
        return found.union(*(names(part) for group in parts for part in group))

    stored = {path[1:] for path in names(inspect.type_info(StoredDevice)) if path[0] == "device"}
    assert names(inspect.type_info(Device)) - stored == {("edits", "annotations")}  # DRA refuses those.
