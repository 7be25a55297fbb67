"""IDs swap their hardware while a claim is half prepared, half released, or from an earlier boot."""

import pytest

from kubeplug.plugin.paths import KubeletPaths
from tests.plugin.dra.rig import Hooked
from tests.support.drivers import gpus
from tests.support.waiting import eventually


def second(device):
    return {"device": device, "request": "second"}


async def swap(plugin, driver, devices):
    driver.set(*devices)
    [dra] = plugin.serving.dra
    await eventually(lambda: next(iter(dra.pool.value.catalog.entries)) == devices[0].id)


async def test_a_request_that_was_prepared_on_other_hardware_is_prepared_again(rig):
    (driver := Hooked(*gpus("abc"))).failing = {"prepare b"}
    async with rig.run(driver) as plugin:
        claim = await rig.claim("half", "a", second("b"))
        assert (await plugin.prepare(claim)).error
        driver.failing = set()
        await swap(plugin, driver, gpus("cba"))
        prepared = await plugin.prepare(claim)
        assert [rig.edits(device)["env"] for device in prepared.devices] == [["GPU2=1"], ["GPU1=1"]]


async def test_two_half_prepared_claims_do_not_wait_for_each_other(rig):
    (driver := Hooked(*gpus("abcd"))).failing = {"prepare b", "prepare d"}
    async with rig.run(driver) as plugin:
        claims = await rig.claim("one", "a", second("b")), await rig.claim("two", "c", second("d"))
        assert all(reply.error for reply in await plugin.prepare_all(*claims))
        driver.failing = set()
        await swap(plugin, driver, gpus("cdab"))
        assert [(await plugin.prepare(claim)).error for claim in claims] == ["", ""]


async def test_what_is_yet_to_be_released_is_withheld_after_a_restart(rig):
    (driver := Hooked(*gpus("ab"))).failing = {"release a"}
    old, new = await rig.claim("old", "a"), await rig.claim("new", "b")
    async with rig.run(driver) as plugin:
        await plugin.prepare(old)
        assert await plugin.unprepare(old)
    async with rig.run(driver := Hooked(*gpus("ba"))) as plugin:
        assert "is withheld" in (await plugin.prepare(new)).error
        assert not await plugin.unprepare(old)
        assert list(rig.checkpoints.iterdir()) == []
        assert not (await plugin.prepare(new)).error
        assert driver.calls == ["release a", "prepare b"]


@pytest.mark.parametrize("cause", ["a failed prepare", "a reboot"])
@pytest.mark.parametrize("taker", ["b", "c"])
async def test_release_does_not_run_on_what_another_claim_has_taken(rig, monkeypatch, caplog, cause, taker):
    (driver := Hooked(*gpus("abc"))).failing = {"prepare a"} if cause == "a failed prepare" else set()
    old, new = await rig.claim("old", "a"), await rig.claim("new", taker)
    async with rig.run(driver) as plugin:
        await plugin.prepare(old)
    if cause == "a reboot":
        monkeypatch.setattr(KubeletPaths, "boot_id", lambda _: "the next boot")
    async with rig.run(driver := Hooked(*gpus("bac"))) as plugin:
        assert not (await plugin.prepare(new)).error
        assert not await plugin.unprepare(old)
        assert not list(rig.checkpoints.glob(f"{old.uid}*"))
    assert ("release a" in driver.calls) == (taker == "c")
    assert ("the claim default/new now has its hardware" in caplog.text) == (taker == "b")
