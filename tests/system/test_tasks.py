import asyncio

import pytest

from kubeplug.system.latest import Latest
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import background, first_of, stop


async def forever():
    await asyncio.Event().wait()


async def fail():
    raise OSError("boom")


async def test_a_failing_task_interrupts_the_block_with_its_own_exception():
    with pytest.raises(OSError, match="boom"):
        async with background(forever(), fail()):
            await forever()


async def test_first_of_gives_the_first_outcome():
    assert await first_of(forever(), asyncio.sleep(0, "first"), asyncio.sleep(0, "tied")) == "first"
    with pytest.raises(OSError, match="boom"):
        await first_of(forever(), fail())


async def test_stopping_finishes_before_it_passes_on_a_cancellation():
    cleaning, may_end = asyncio.Event(), asyncio.Event()

    async def slow_to_end():
        try:
            await forever()
        finally:
            cleaning.set()
            await may_end.wait()

    child = asyncio.create_task(slow_to_end())
    stopper = asyncio.create_task(stop(child))
    await cleaning.wait()
    stopper.cancel()
    asyncio.get_running_loop().call_soon(may_end.set)
    await asyncio.wait([stopper])
    assert stopper.cancelled()
    assert child.done()


async def test_a_slow_follower_skips_to_the_newest_value():
    latest = Latest(0)
    follower = latest.follow()
    assert await anext(follower) == 0
    latest.set(1)
    latest.set(2)
    assert await anext(follower) == 2
    latest.set(2)
    assert not await latest.changed_from(2, timeout=0)


def test_backoff_doubles_up_to_its_limit_with_jitter():
    backoff = Backoff(1, 4)
    delays = [backoff.next() for _ in range(5)]
    backoff.reset()
    assert all(
        0.75 * most <= delay <= most for delay, most in zip([*delays, backoff.next()], [1, 2, 4, 4, 4, 1], strict=True)
    )
    assert len(set(delays)) == 5


async def test_a_task_that_is_spawned_while_the_block_is_cancelled_never_starts():
    started, spawned = asyncio.Event(), []

    async def spawn_at_the_end(spawn):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            spawned.append(spawn(asyncio.Event().wait()))

    async def block():
        async with background() as spawn:
            spawn(spawn_at_the_end(spawn))
            await asyncio.Event().wait()

    task = asyncio.create_task(block())
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert spawned[0].cancelled()
