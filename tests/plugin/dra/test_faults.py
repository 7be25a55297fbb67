"""Broken disks, deleted files, odd answers, and a kubelet that forgets."""

import errno
import os
import shutil

import pytest

from kubeplug import Health
from kubeplug.cluster.api import EVENTS, RESOURCE_CLAIMS, RESOURCE_SLICES, Listing
from kubeplug.plugin.dra.slices import publisher
from kubeplug.plugin.state import Phase
from kubeplug.system.locks import FileLock
from kubeplug.wire.proto import dra_pb2
from tests.plugin.dra.rig import DRIVER, Hooked
from tests.support.drivers import Scripted, card
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy


def fill_disk(patch):
    def open_existing(path, flags, *rest, **options):
        if flags & os.O_CREAT and str(path).endswith(".lock"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        return real(path, flags, *rest, **options)

    real = os.open
    patch.setattr(os, "open", open_existing)


async def test_a_full_disk_is_reported_lets_pods_end_and_is_recovered_from(rig, monkeypatch):
    fill_disk(monkeypatch)
    async with rig.run(Hooked(card("a"))) as peer:
        await eventually(lambda: "No space left" in peer.state.detail)
        assert not peer.state.ready
        claim = await rig.claim("c", "a")
        assert "No space left" in (await peer.prepare(claim)).error
        assert await peer.unprepare(claim) == ""
        monkeypatch.undo()
        await rig.until_published("a")
        await eventually(lambda: peer.state.ready)


async def test_a_spec_that_cannot_be_removed_holds_up_no_release(rig, caplog):
    async with rig.run(driver := Hooked(card("a"))) as peer:
        await peer.prepare(claim := await rig.claim("c", "a"))
        shutil.rmtree(rig.paths.cdi_directory)
        rig.paths.cdi_directory.touch()
        assert await peer.unprepare(claim) == ""
    assert driver.calls == ["prepare a", "release a"]
    assert "cannot remove its CDI spec" in caplog.text


async def test_deleted_specs_come_back_without_a_restart(rig):
    async with rig.run(Hooked(card("a"))) as peer:
        await peer.prepare(await rig.claim("c", "a"))
        specs = rig.specs()
        shutil.rmtree(rig.paths.cdi_directory)
        await peer.notify()
        assert await eventually(rig.specs) == specs


async def test_a_deleted_lock_is_taken_again_so_that_one_instance_publishes(rig):
    directory = rig.paths.plugin_data(DRIVER)
    async with rig.run(Hooked(card("a"))):
        await rig.until_published("a")
        shutil.rmtree(directory)
        await eventually((directory / "publisher.lock").exists)
        async with rig.run(Hooked(card("b"))) as second:
            assert second.state.phase is Phase.STANDBY


async def test_an_instance_that_has_lost_the_lock_to_another_stands_by(rig):
    other = FileLock(rig.paths.plugin_data(DRIVER) / "publisher.lock")
    async with rig.run(driver := Hooked(card("a"))) as peer:
        await rig.until_published("a")
        other.path.unlink()
        try:
            assert other.try_acquire()
            await eventually(lambda: peer.state.phase is Phase.STANDBY)
            driver.set(card("b"))
            await eventually(lambda: "b" in peer.serving.dra[0].pool.value.catalog.entries)
            await rig.idle()
            assert list(rig.published()) == ["a"]
        finally:
            other.release()
        await rig.until_published("b")


@pytest.mark.parametrize("name", ["plugins_registry", f"plugins/{DRIVER}", "cdi"])
async def test_a_mount_of_a_deleted_directory_asks_for_a_restart(rig, name):
    (host := rig.root / "host").mkdir()
    descriptor = os.open(host, os.O_RDONLY)  # A link to this outlives the directory, as a mount does.
    (rig.root / name).parent.mkdir(exist_ok=True)
    (rig.root / name).symlink_to(f"/proc/self/fd/{descriptor}")
    try:
        async with rig.run(Hooked(card("a"))) as peer:
            await rig.until_published("a")
            assert not peer.state.needs_restart
            shutil.rmtree(host)
            assert (peer.state.needs_restart, peer.state.ready) == (True, False)
            assert name in peer.state.detail
            await rig.idle()
    finally:
        os.close(descriptor)


async def test_an_answer_of_the_wrong_shape_does_not_end_the_process(rig, monkeypatch):
    async def list_nonsense(*_, **__):
        return Listing([{}], "1")

    monkeypatch.setattr(rig.cluster, "list", list_nonsense)
    async with rig.run(Scripted(card("a"))) as peer:
        await eventually(lambda: "KeyError" in peer.state.detail)
        monkeypatch.undo()
        await rig.until_published("a")


async def test_a_flapping_device_writes_only_a_burst_of_slices(rig):
    rig.set_timers(slice_write=600)
    async with rig.run(driver := Scripted(card("a"))) as peer:
        await rig.idle()
        for number in range(40):
            driver.set(device := card("a", attributes={"temperature": number}))
            await peer.serving.dra[0].pool.until(lambda pool, device=device: pool.catalog.entries["a"].device == device)
            await rig.idle()
        assert rig.cluster.requests["update", RESOURCE_SLICES] < publisher.WRITE_BURST


async def test_a_copy_of_a_checkpoint_holds_no_device(rig):
    async with rig.run(Hooked(card("a"))) as peer:
        await peer.prepare(old := await rig.claim("old", "a"))
        shutil.copy(rig.checkpoints / f"{old.uid}.json", rig.checkpoints / "backup.json")
        await peer.unprepare(old)
        assert not (await peer.prepare(await rig.claim("new", "a"))).error


@pytest.mark.parametrize(
    "fate", ["deleted", "deallocated", "allocated", "deleted in this boot", "deleted by hand", "unknown"]
)
async def test_a_claim_that_the_kubelet_forgot_is_released_when_nothing_can_be_using_it(rig, fate):
    async with rig.run(Hooked(card("a"))) as peer:
        await peer.prepare(await rig.claim("old", "a"))
    if fate == "deleted by hand":
        next(rig.checkpoints.glob("*.outcome")).unlink()
    elif fate != "deleted in this boot":
        rig.paths.boot_id_file.write_text("another boot")
    if fate == "deallocated":
        body = await rig.cluster.get(RESOURCE_CLAIMS, "old", namespace="default")
        await rig.cluster.update_status(RESOURCE_CLAIMS, body | {"status": {}})
    elif fate.startswith("deleted"):
        await rig.cluster.delete(RESOURCE_CLAIMS, "old", namespace="default")
    elif fate == "unknown":

        async def get(kind, name, **options):
            rig.cluster.forbidden = {("get", RESOURCE_CLAIMS)} if name == "old" else set()
            return await real(kind, name, **options)

        real, rig.cluster.get = rig.cluster.get, get
    async with rig.run(driver := Hooked(card("a"))) as peer:
        error = (await peer.prepare(await rig.claim("new", "a"))).error
    if fate in ("deleted", "deallocated", "deleted by hand"):
        assert (error, driver.calls) == ("", ["release a", "prepare a"])
    else:
        assert "still held" in error
        assert driver.calls == []


@pytest.mark.parametrize(
    ("before", "held", "after", "wanted"),
    [
        (card("a"), "a", card("a", replicas=["x", "y"]), "x"),
        (card("a", replicas=["x", "y"]), "x", card("a"), "a"),
        (card("a"), "a", card("a", resource="example.com/renamed"), "a"),
    ],
)
async def test_a_new_config_does_not_hand_out_a_held_device_under_another_name(rig, before, held, after, wanted):
    async with rig.run(Hooked(before)) as peer:
        await peer.prepare(old := await rig.claim("old", held))
    async with rig.run(Hooked(after)) as peer:
        assert "the claim default/old" in (await peer.prepare(new := await rig.claim("new", wanted))).error
        await peer.unprepare(old)
        assert not (await peer.prepare(new)).error


class Unready(Hooked):
    broken = True

    async def __aenter__(self):
        if self.broken:
            raise OSError("no library")


async def test_no_hook_runs_before_set_up_has_succeeded(rig):
    async with rig.run(Hooked(card("a"))) as peer:
        await peer.prepare(held := await rig.claim("held", "a"))
    async with rig.run(driver := Unready(card("a"), card("b"))) as peer:
        assert "no library" in await peer.unprepare(held)
        assert "no library" in (await peer.prepare(await rig.claim("new", "b"))).error
        assert await peer.unprepare(dra_pb2.Claim(namespace="default", name="other", uid="other")) == ""
        driver.broken = False
        await peer.serving.inventories[0].snapshot.until(lambda snapshot: not snapshot.failure)
        assert await peer.unprepare(held) == ""
    assert driver.calls == ["release a"]


async def test_a_broken_successor_takes_no_calls_from_the_instance_that_works(rig):
    async with rig.run(Hooked(card("a"))) as old, rig.serving(driver := Unready(card("a"))) as new:
        await eventually(lambda: new.states()[DRIVER].phase is Phase.STANDBY)
        await rig.idle()
        assert rig.sockets() == {old.path}
        driver.broken = False
        await eventually(lambda: len(rig.sockets()) == 2)


async def test_an_id_that_two_resources_share_hides_no_event(rig):
    twin = card("a", resource="example.com/twin")
    async with rig.run(driver := Scripted(card("a"), twin)):
        await rig.idle()
        driver.set(card("a", health=Health.UNHEALTHY), twin)
        await eventually(lambda: rig.cluster.objects(EVENTS))
