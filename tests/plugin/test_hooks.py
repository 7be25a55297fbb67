import asyncio

import pytest

from kubeplug.plugin.inventory.hooks import DeviceCalls, HookError, guarded
from kubeplug.system.tasks import stop
from tests.support.clock import pass_time
from tests.support.drivers import Scripted


class Work:
    def __init__(self):
        self.started = []
        self.began = asyncio.Event()
        self.may_end = asyncio.Event()
        self.ended = asyncio.Event()

    def __call__(self, name, error=None):
        async def hook():
            self.started.append(name)
            self.began.set()
            await self.may_end.wait()
            self.ended.set()
            if error:
                raise error
            return len(self.started)

        return lambda: guarded(Scripted(), "prepare", hook())


async def abandon(calls, work, error=None):
    """Runs a call on device `a` whose caller leaves before it ends."""
    caller = asyncio.create_task(calls.run("key", ["a"], work("first", error)))
    await work.began.wait()
    await stop(caller)
    work.may_end.set()
    await work.ended.wait()


async def test_a_success_that_nobody_saw_goes_to_the_next_caller_once():
    work = Work()
    async with DeviceCalls.running() as calls:
        await abandon(calls, work)
        assert await calls.run("key", ["a"], work("retry")) == 1
        assert await calls.run("key", ["a"], work("next")) == 2
    assert work.started == ["first", "next"]


async def test_another_call_on_the_device_voids_that_success():
    work = Work()
    async with DeviceCalls.running() as calls:
        await abandon(calls, work)
        await calls.run("other", ["a"], work("other"))
        await calls.run("key", ["a"], work("retry"))
    assert work.started == ["first", "other", "retry"]


async def test_a_failure_that_nobody_saw_is_logged_and_tried_again(caplog):
    work = Work()
    async with DeviceCalls.running() as calls:
        await abandon(calls, work, OSError("flash failed"))
        assert await calls.run("key", ["a"], work("retry")) == 2
    assert "OSError: flash failed" in caplog.text


async def test_waiting_for_a_stuck_device_holds_no_other_and_giving_up_starts_nothing():
    stuck, free = Work(), Work()
    free.may_end.set()
    async with DeviceCalls.running() as calls:
        callers = [
            asyncio.create_task(calls.run(1, ["b"], stuck("b"))),
            asyncio.create_task(calls.run(2, ["a", "b"], stuck("both"))),
        ]
        await stuck.began.wait()
        await calls.run(3, ["a"], free("a"))
        await stop(callers[1])
        stuck.may_end.set()
        await callers[0]
    assert stuck.started == ["b"]


async def test_all_who_join_a_call_get_its_error():
    work = Work()
    async with DeviceCalls.running() as calls:
        callers = [asyncio.create_task(calls.run(1, ["a"], work("x", OSError("boom")))) for _ in range(2)]
        await work.began.wait()
        work.may_end.set()
        for caller in callers:
            with pytest.raises(HookError, match="boom"):
                await caller
    assert work.started == ["x"]


@pytest.mark.parametrize(("seconds", "started"), [(590, ["first"]), (610, ["first", "retry"])])
async def test_a_success_that_nobody_saw_is_kept_for_ten_minutes(seconds, started):
    work = Work()
    async with DeviceCalls.running() as calls:
        await abandon(calls, work)
        await pass_time(seconds)
        await calls.run("key", ["a"], work("retry"))
    assert work.started == started
