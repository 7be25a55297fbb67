"""Two IDs swap their hardware while one of them is being granted or released."""

import asyncio
from contextlib import nullcontext

import pytest

from kubeplug import Api
from kubeplug.node import PodError
from kubeplug.plugin.dra.claims.checkpoint import Checkpoint
from kubeplug.system.tasks import background
from tests.plugin.holdings.test_changes import free
from tests.support.clock import pass_time
from tests.support.drivers import RESOURCE, Scripted, gpus


class Gate:
    """Holds up the first that passes."""

    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()

    async def passed(self):
        if not self.reached.is_set():
            self.reached.set()
            await self.opened.wait()


class Flashing(Scripted):
    failure = None

    def __init__(self, *findings):
        super().__init__(*findings)
        self.gate = Gate()

    async def prepare(self, grant):
        await self.gate.passed()
        if self.failure:
            raise self.failure
        return grant.edits


@pytest.mark.parametrize("api", Api)
async def test_what_a_hook_was_preparing_is_withheld(node, served, api):
    async with served((driver := Flashing(*gpus("ab")), api)), background() as spawn:
        await pass_time(2)
        first = spawn(node.admit({RESOURCE: 1}))
        await driver.gate.reached.wait()
        driver.set(*gpus("ba"))
        await pass_time(1)
        if api is Api.DRA:  # Only there can another grant overtake it.
            assert free(node) == 0
        driver.gate.opened.set()
        pod = await first
        await pass_time(1)
        assert free(node) == 0
        await node.delete(pod)
        await pass_time(3)
        assert free(node) == 2


async def test_a_claim_whose_hook_has_failed_withholds_nothing(node, served):
    async def refused():
        with pytest.raises(PodError, match="no power"):
            await node.admit({RESOURCE: 1})

    async with served((driver := Flashing(*gpus("ab")), Api.DRA)), background() as spawn:
        await pass_time(2)
        spawn(refused())
        await driver.gate.reached.wait()
        driver.set(*gpus("ba"))
        await pass_time(1)
        assert free(node) == 0
        driver.failure = OSError("no power")
        driver.gate.opened.set()
        await pass_time(1)
        assert free(node) == 1


@pytest.mark.parametrize("fails", [False, True])
async def test_what_a_hook_has_yet_to_release_is_withheld(node, served, fails):
    class Wiping(Flashing):
        release = Flashing.prepare
        prepare = Scripted.prepare

    async def delete(pod):
        with pytest.raises(PodError, match="no power") if fails else nullcontext():
            await node.delete(pod)

    async with served((driver := Wiping(*gpus("ab")), Api.DRA)) as serving, background() as spawn:
        await pass_time(2)
        spawn(delete(await node.admit({RESOURCE: 1})))
        await driver.gate.reached.wait()
        if fails:
            driver.failure = OSError("no power")
            driver.gate.opened.set()
        driver.set(*gpus("ba"))
        await pass_time(1)
        assert serving.account.withheld
        driver.failure = None
        driver.gate.opened.set()
        await pass_time(100)
        assert (free(node), serving.account.withheld) == (2, {})


async def test_a_claim_that_is_overtaken_before_it_is_stored_gets_what_its_id_names_now(node, served, monkeypatch):
    gate, save_record = Gate(), Checkpoint.save_record

    async def save_slowly(*arguments, **keywords):
        await gate.passed()
        await save_record(*arguments, **keywords)

    monkeypatch.setattr(Checkpoint, "save_record", save_slowly)
    async with served((driver := Scripted(*gpus("ab")), Api.DRA)), background() as spawn:
        await pass_time(2)
        first = spawn(node.admit({RESOURCE: 1}))
        await gate.reached.wait()
        driver.set(*gpus("ba"))
        await pass_time(1)
        second = await node.admit({RESOURCE: 1})
        gate.opened.set()
        assert {*(await first).edits.env, *second.edits.env} >= {"GPU0", "GPU1"}
