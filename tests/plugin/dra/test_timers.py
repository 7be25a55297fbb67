"""What happens, and what does not, as time passes on a virtual clock."""

import asyncio
import shutil
from contextlib import aclosing

import pytest

from kubeplug import Health
from kubeplug.cluster.api import EVENTS, RESOURCE_CLAIMS, RESOURCE_SLICES
from kubeplug.plugin.timers import Timers
from kubeplug.system.tasks import move_on_after
from tests.plugin.dra.rig import Hooked
from tests.support.clock import HOUR, pass_time
from tests.support.drivers import card
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def _real_timers(rig):
    rig.timers = Timers()


def files(rig):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in rig.root.rglob("*")}


async def edit_slice(rig, change):
    (found,) = rig.slices()
    change(found)
    await rig.cluster.update(RESOURCE_SLICES, found)


async def test_hours_at_rest_cost_no_request_no_write_no_hook_and_no_log_line(rig, caplog):
    caplog.set_level("INFO")
    async with (
        rig.run(driver := Hooked(card("a"), card("b", health=Health.UNHEALTHY))) as peer,
        peer.health() as reports,
    ):
        await peer.prepare(await rig.claim("c", "a"))
        await pass_time(60)
        before = rig.cluster.requests.copy(), files(rig), len(caplog.records), driver.calls.copy()
        reports.clear()
        await pass_time(3 * HOUR)
        assert (rig.cluster.requests, files(rig), len(caplog.records), driver.calls) == before
        assert len(reports) == pytest.approx(3 * HOUR / 10, abs=3)


async def test_a_watch_that_the_server_ends_is_renewed_without_a_list(rig, monkeypatch):
    async def ends_after_a_while(*arguments, **options):
        async with aclosing(watch(*arguments, **options)) as changes, move_on_after(450):
            async for change in changes:
                yield change

    watch = rig.cluster.watch
    monkeypatch.setattr(rig.cluster, "watch", ends_after_a_while)
    async with rig.run(Hooked(card("a"))):
        await pass_time(HOUR)
    assert [rig.cluster.requests[verb, RESOURCE_SLICES] for verb in ("list", "create", "watch")] == [1, 1, 8]


async def test_a_flapping_device_is_written_once_a_second_and_its_last_state_stands(rig):
    async with rig.run(driver := Hooked(card("a"))):
        for number in range(150):
            driver.set(card("a", attributes={"n": number}, health=Health.UNHEALTHY if number % 2 else Health.HEALTHY))
            await pass_time(0.1)
        await pass_time(1.1)
        assert rig.published()["a"]["attributes"]["n"] == {"int": 149}
        assert 30 <= rig.cluster.requests["update", RESOURCE_SLICES] <= 45
        assert len(rig.cluster.objects(EVENTS)) <= 7


async def test_slices_that_are_edited_again_and_again_are_put_right_every_ten_seconds(rig, caplog):
    async with rig.run(Hooked(card("a"))):
        await rig.until_published("a")
        repairs = 0
        for _ in range(300):
            if list(rig.published()) == ["a"]:
                await edit_slice(rig, lambda found: found["spec"]["devices"][0].update(name="b"))
                repairs += 1
            await pass_time(1)
        await pass_time(11)
        assert (list(rig.published()), repairs) == (["a"], pytest.approx(31, abs=3))
    assert caplog.text.count("something else keeps changing our ResourceSlices") == 1


async def test_a_label_that_a_controller_adds_costs_nothing(rig):
    async with rig.run(driver := Hooked(card("a"))):
        await pass_time(5)
        await edit_slice(rig, lambda found: found["metadata"].update(labels={"seen": "yes"}))
        await pass_time(5)
        driver.set(card("b"))
        await rig.until_published("b")
    assert rig.cluster.requests["list", RESOURCE_SLICES] == 1


@pytest.mark.parametrize("has_news", [True, False])
async def test_a_long_outage_is_retried_gently_and_logged_once(rig, has_news, caplog):
    async with rig.run(driver := Hooked(card("a"))) as peer:
        await pass_time(5)
        rig.cluster.stop()
        if has_news:
            driver.set(card("b"))
        await pass_time(HOUR)
        assert not peer.state.ready
        assert 100 < rig.cluster.requests["list", RESOURCE_SLICES] < (500 if has_news else 300)
        rig.cluster.start()
        await pass_time(12 if has_news else 42)
        assert (list(rig.published()), peer.state.ready) == (["b" if has_news else "a"], True)
    assert caplog.text.count("cannot list") == 1


async def test_a_watch_that_is_forbidden_keeps_the_driver_unready_and_is_logged_once(rig, caplog):
    rig.cluster.forbidden = {("watch", RESOURCE_SLICES)}
    async with rig.run(Hooked(card("a"))) as peer:
        await pass_time(600)
        assert "cannot watch" in peer.state.detail
    assert caplog.text.count("cannot watch") == 1


async def test_a_prepare_gives_up_on_the_api_server_in_time_for_the_kubelet(rig):
    async with rig.run(Hooked(card("a"))) as peer:
        claim = await rig.claim("c", "a")
        rig.cluster.stop()
        call = asyncio.create_task(peer.prepare(claim, timeout=45))
        await pass_time(14)
        assert not call.done()
        await pass_time(3)
        assert call.result().error
        assert rig.cluster.requests["get", RESOURCE_CLAIMS] < 40


async def test_a_deleted_spec_is_back_within_ten_seconds(rig):
    async with rig.run(Hooked(card("a"))) as peer:
        await peer.prepare(await rig.claim("c", "a"))
        await pass_time(HOUR / 4)
        shutil.rmtree(rig.paths.cdi_directory)
        await pass_time(10.1)
        assert rig.specs()


async def test_an_event_that_the_server_did_not_take_is_written_later(rig):
    async with rig.run(driver := Hooked(card("a"))):
        await pass_time(5)
        rig.cluster.stop()
        driver.set(card("a", health=Health.UNHEALTHY))
        await eventually(lambda: rig.cluster.requests["create", EVENTS])
        rig.cluster.start()
        await pass_time(60)
        assert len(rig.cluster.objects(EVENTS)) == 1


async def test_a_write_whose_event_overtakes_its_reply_is_known_as_ours(rig, monkeypatch):
    async def replies_late(*arguments, **options):
        reply = await update(*arguments, **options)
        await asyncio.sleep(0.5)
        return reply

    update = rig.cluster.update
    monkeypatch.setattr(rig.cluster, "update", replies_late)
    async with rig.run(driver := Hooked(card("a"))):
        await pass_time(5)
        driver.set(card("b"))
        await pass_time(60)
        assert list(rig.published()) == ["b"]
    assert [rig.cluster.requests[verb, RESOURCE_SLICES] for verb in ("list", "update")] == [1, 1]


async def test_one_deleted_slice_of_several_is_back_within_a_second(rig):
    async with rig.run(Hooked(*(card(f"d{number}") for number in range(200)))):
        await pass_time(5)
        first, *others = rig.slices()
        assert others
        await rig.cluster.delete(RESOURCE_SLICES, first["metadata"]["name"])
        await pass_time(1)
        assert sum(len(found["spec"]["devices"]) for found in rig.slices()) == 200
