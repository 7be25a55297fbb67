import asyncio
import errno
import gc
import os
import random
import shutil
import socket
import threading
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from kubeplug import Api, ConfigError, Health
from kubeplug.plugin.deviceplugin import registrar, registration
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from kubeplug.plugin.state import Phase
from kubeplug.system import watch
from kubeplug.system.tasks import first_of
from kubeplug.system.watch import table as watch_table
from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.rpc import RpcError, Status
from tests.support.drivers import RESOURCE, Scripted, card
from tests.support.kubelet import Kubelet
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy

BOTH = {"a": "Healthy", "b": "Healthy"}


def two_cards():
    return Scripted(card("a"), card("b"))


async def state(serving, phase, detail=""):
    def reached():
        found = serving.states().get(RESOURCE)
        return found and found.phase is phase and detail in found.detail

    await eventually(reached, explain=serving.states)


@pytest.fixture(params=["inotify", "polling"])
def either_watcher(request, monkeypatch):
    def exhausted(**_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    if request.param == "polling":
        monkeypatch.setattr(watch_table, "Inotify", exhausted)
        monkeypatch.setattr(watch, "POLL_INTERVAL", 0.005)


async def test_registers_with_a_first_list_that_is_whole(kubelet, served):
    async with served(two_cards()):
        plugin = await kubelet.plugin(RESOURCE)
        assert plugin.request.version == "v1beta1"
        assert (kubelet.directory / plugin.request.endpoint).is_socket()
        assert [device.id for device in plugin.lists[0].devices] == ["a", "b"]
    assert os.listdir(kubelet.directory) == ["kubelet.sock"]


@pytest.mark.usefixtures("either_watcher")
async def test_waits_for_the_directory_and_then_for_the_socket(root):
    paths = KubeletPaths.under(root / "var/lib/kubelet")
    async with Kubelet(paths.root) as kubelet, serve_drivers([(two_cards(), Api.DEVICE_PLUGIN)], paths) as serving:
        await state(serving, Phase.WAITING, f"{kubelet.directory} to exist")
        assert os.listdir(root) == []
        kubelet.directory.mkdir(parents=True)
        await state(serving, Phase.WAITING, "to create")
        await kubelet.start()
        await kubelet.plugin(RESOURCE, health=BOTH)


async def test_starting_the_kubelet_at_any_moment_works(root, served):
    moments = random.Random(5)
    for _ in range(40):
        async with Kubelet(root) as kubelet, served(two_cards()):
            for _ in range(moments.randrange(60)):
                await asyncio.sleep(0)
            await kubelet.start()
            await kubelet.plugin(RESOURCE, health=BOTH)
        shutil.rmtree(kubelet.directory)


async def test_a_socket_that_refuses_and_then_listens_gives_no_file_event(idle_kubelet, served):
    idle_kubelet.directory.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(idle_kubelet.directory / "kubelet.sock"))
        listener.setblocking(False)
        async with served(two_cards()) as serving:
            await state(serving, Phase.WAITING, "Connection refused")
            listener.listen()
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            with connection:  # It stays silent, as a frozen kubelet would.
                await idle_kubelet.start()
                await idle_kubelet.plugin(RESOURCE, health=BOTH)


@pytest.mark.usefixtures("either_watcher")
async def test_every_resource_returns_after_a_restart_on_a_fresh_socket(kubelet, served):
    async with served(Scripted(card("a"), card("b"), card("x", "example.com/other"))):
        before = await kubelet.plugin(RESOURCE)
        await kubelet.restart()
        after = await kubelet.plugin(RESOURCE, health=BOTH)
        await kubelet.plugin("example.com/other", health={"x": "Healthy"})
        assert after.request.endpoint != before.request.endpoint
        await after.allocate("a")


async def test_a_restart_in_the_middle_of_registering(kubelet, served):
    kubelet.before_dialling = lambda _: asyncio.Event().wait()
    async with served(two_cards()):
        await kubelet.until(lambda: kubelet.attempts)
        kubelet.before_dialling = None
        await kubelet.restart()
        await kubelet.plugin(RESOURCE, health=BOTH)


async def test_a_new_kubelet_is_noticed_while_the_old_one_keeps_its_stream(kubelet, served, root):
    async with served(two_cards()), Kubelet(root) as successor:
        await kubelet.plugin(RESOURCE)
        (kubelet.directory / "kubelet.sock").unlink()
        await successor.start(wipe=False)
        await successor.plugin(RESOURCE, health=BOTH)


@pytest.mark.usefixtures("either_watcher")
@pytest.mark.parametrize("how", ["deleted", "renamed", "parent renamed"])
async def test_the_directory_is_replaced(root, how):
    paths = KubeletPaths.under(root / "kubelet")
    async with Kubelet(paths.root) as old, Kubelet(paths.root) as new:
        await old.start()
        async with serve_drivers([(two_cards(), Api.DEVICE_PLUGIN)], paths):
            await old.plugin(RESOURCE)
            if how == "deleted":
                shutil.rmtree(old.directory)
            else:
                (old.directory if how == "renamed" else old.root).rename(root / "old")
            await new.start()
            await new.plugin(RESOURCE, health=BOTH)


@pytest.mark.usefixtures("either_watcher")
async def test_our_socket_is_deleted(kubelet, served):
    async with served(two_cards()):
        first = await kubelet.plugin(RESOURCE)
        (kubelet.directory / first.request.endpoint).unlink()
        await kubelet.plugin(RESOURCE, after=first, health=BOTH)
        await kubelet.until(lambda: not first.streaming)


@pytest.mark.parametrize("how", ["stream", "connection"])
async def test_the_kubelet_drops_us_and_touches_no_file(kubelet, served, how):
    async with served(two_cards()):
        first = await kubelet.plugin(RESOURCE)
        await first.cancel_stream() if how == "stream" else first.connection.close()
        second = await kubelet.plugin(RESOURCE, after=first, health=BOTH)
        assert {path.name for path in kubelet.sockets()} == {"kubelet.sock", second.request.endpoint}


async def test_a_connection_that_closes_before_any_stream(kubelet, served):
    kubelet.opens_streams = False
    async with served(two_cards(), stream=3600) as serving:
        await state(serving, Phase.REGISTERED)
        kubelet.opens_streams = True
        kubelet.plugins[0].connection.close()
        await kubelet.plugin(RESOURCE, health=BOTH)


async def test_a_kubelet_that_never_opens_the_stream(kubelet, served, caplog):
    caplog.set_level("INFO")
    kubelet.opens_streams = False
    async with served(two_cards(), stream=0.01):
        await kubelet.until(lambda: len(kubelet.plugins) > 1)
    assert "opened no ListAndWatch stream" in caplog.text


async def test_a_refusal_is_logged_once_and_retried(kubelet, served, caplog):
    async def refuse(_):
        raise RpcError(Status.UNKNOWN, "not today")

    kubelet.before_dialling = refuse
    async with served(two_cards()):
        await kubelet.until(lambda: kubelet.attempts >= 4)
        kubelet.before_dialling = None
        await kubelet.plugin(RESOURCE, health=BOTH)
    assert caplog.text.count("the kubelet did not register it: not today") == 1


async def test_a_debugging_watcher_sees_changes_and_its_leaving_changes_nothing(kubelet, served):
    driver = two_cards()
    async with served(driver):
        plugin = await kubelet.plugin(RESOURCE)
        async with dial(kubelet.directory / plugin.request.endpoint) as debugger:
            lists = []

            async def change_health():
                await eventually(lambda: lists)
                driver.set(card("a", health=Health.UNHEALTHY), card("b"))
                await eventually(lambda: lists[-1].devices[0].health == "Unhealthy")

            await first_of(change_health(), debugger.stream(methods.LIST_AND_WATCH, pb.Empty(), lists.append))
        driver.set(card("a"), card("b"), card("c"))
        assert await kubelet.plugin(RESOURCE, health=BOTH | {"c": "Healthy"}) is plugin
        assert kubelet.attempts == 1


@pytest.mark.usefixtures("either_watcher")
async def test_a_second_instance_stands_by_and_takes_over(kubelet, served):
    async with AsyncExitStack() as old:
        await old.enter_async_context(served(two_cards()))
        first = await kubelet.plugin(RESOURCE)

        async def run_new():
            async with served(two_cards()) as new:
                await state(new, Phase.STANDBY)
                assert new.states()[RESOURCE].ready
                assert kubelet.attempts == 1
                standing_by.set()
                second = await kubelet.plugin(RESOURCE, after=first, health=BOTH)
                assert (kubelet.directory / second.request.endpoint).is_socket()

        standing_by = asyncio.Event()
        successor = asyncio.create_task(run_new())
        await first_of(standing_by.wait(), asyncio.wait([successor]))
    await successor
    assert os.listdir(kubelet.directory) == ["kubelet.sock"]


async def test_two_instances_agree_on_one_leader_after_the_lock_is_deleted(kubelet, served):
    async with served(two_cards()) as one, served(two_cards()) as other:
        await kubelet.plugin(RESOURCE)
        await kubelet.stop()
        shutil.rmtree(kubelet.directory)
        await kubelet.start()
        await kubelet.plugin(RESOURCE, health=BOTH)
        await eventually(
            lambda: {serving.states()[RESOURCE].phase for serving in (one, other)} == {Phase.STANDBY, Phase.REGISTERED}
        )


async def test_instances_with_different_resources_do_not_wait_for_each_other(kubelet, served):
    async with served(two_cards()), served(Scripted(card("x", "example.com/other"))):
        await kubelet.plugin(RESOURCE)
        await kubelet.plugin("example.com/other")
        assert len(kubelet.sockets()) == 3


async def test_a_resource_that_appears_later_gets_its_endpoint_then(kubelet, served):
    driver = Scripted(card("a"))
    async with served(driver):
        first = await kubelet.plugin(RESOURCE)
        assert len(kubelet.sockets()) == 2
        driver.set(card("a"), card("x", "example.com/late"))
        await kubelet.plugin("example.com/late", health={"x": "Healthy"})
        assert kubelet.live(RESOURCE) is first
        assert len(first.lists) == 1


async def test_a_loss_that_shows_on_no_socket_is_found_through_pod_resources(idle_kubelet, served):
    kubelet = await idle_kubelet.start(pod_resources=True)
    with socket.socket(socket.AF_UNIX) as foreign:
        foreign.bind(str(kubelet.directory / "other-plugin.sock"))
    async with served(two_cards()):
        first = await kubelet.plugin(RESOURCE)
        kubelet.written_off.add(RESOURCE)
        (kubelet.directory / "other-plugin.sock").unlink()
        await kubelet.plugin(RESOURCE, after=first, health=BOTH)


async def test_an_unusable_directory_is_explained_and_retried(kubelet, served, caplog):
    (kubelet.directory / ".kubeplug").write_text("in the way")
    async with served(two_cards()) as serving:
        await state(serving, Phase.WAITING, "cannot use")
        (kubelet.directory / ".kubeplug").unlink()
        await kubelet.plugin(RESOURCE, health=BOTH)
    assert ".kubeplug: File exists" in caplog.text


async def test_a_full_disk_costs_the_lock_but_not_the_devices(kubelet, served, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(registration.FileLock, "try_acquire", full)
    async with served(two_cards()):
        await kubelet.plugin(RESOURCE, health=BOTH)
    assert caplog.text.count("serving without a lock") == 1


async def test_a_deleted_directory_that_is_still_reachable_as_through_a_mount_needs_a_restart(root):
    (root / "gone").mkdir()
    descriptor = os.open(root / "gone", os.O_RDONLY)
    (root / "gone").rmdir()
    paths = KubeletPaths(root=root, plugin_directory=Path(f"/proc/self/fd/{descriptor}"))
    async with serve_drivers([(two_cards(), Api.DEVICE_PLUGIN)], paths) as serving:
        await state(serving, Phase.WAITING, "restart this container")
        assert serving.states()[RESOURCE].needs_restart
    os.close(descriptor)


async def test_many_restarts_with_flapping_health_leak_nothing(kubelet, served):
    def usage():
        return len(asyncio.all_tasks()), len(os.listdir("/proc/self/fd")), len(kubelet.sockets())

    driver = two_cards()
    async with served(driver):
        await kubelet.plugin(RESOURCE)
        await kubelet.restart()
        await kubelet.plugin(RESOURCE)
        baseline, threads = usage(), threading.active_count()
        for number in range(200):
            health = Health.HEALTHY if number % 2 else Health.UNHEALTHY
            driver.set(card("a", health=health), card("b"))
            await kubelet.restart()
            await kubelet.plugin(RESOURCE, health={"a": health, "b": "Healthy"})
        await eventually(
            lambda: all(now <= then + 5 for now, then in zip(usage(), baseline, strict=True)), explain=usage
        )
        await eventually(lambda: threading.active_count() <= threads and len(kubelet.sockets()) == 2)


async def test_the_longest_names_fit_the_longest_directory(root):
    base = root / ("d" * (107 - 30 - len("/device-plugins") - len(str(root)) - 1))
    resources = [f"{'a' * 60}.example.com/{'n' * 62}{last}" for last in "12"]
    driver = Scripted(*(card("a", resource) for resource in resources))
    async with Kubelet(base) as kubelet, serve_drivers([(driver, Api.DEVICE_PLUGIN)], KubeletPaths.under(base)):
        await kubelet.start()
        endpoints = {(await kubelet.plugin(resource)).request.endpoint for resource in resources}
    assert [len(str(kubelet.directory / endpoint)) for endpoint in endpoints] == [107, 107]

    with pytest.raises(ConfigError, match=r"108 bytes, and Linux allows 107; .* 1 byte shorter"):
        async with serve_drivers([(driver, Api.DEVICE_PLUGIN)], KubeletPaths.under(base.with_name(base.name + "d"))):
            pass


MANY = [f"example.com/r{number}" for number in range(40)]


async def all_of_many(kubelet):
    return [await kubelet.plugin(name) for name in MANY]


async def test_after_a_restart_the_resources_that_pods_hold_register_first(kubelet, served):
    async with served(Scripted(*(card("a", name) for name in MANY))):
        for plugin in (await all_of_many(kubelet))[-3:]:
            await plugin.allocate("a")
    await kubelet.restart()
    arrivals, answering = [], asyncio.Event()

    async def hold_back(request):
        arrivals.append(request.resource_name)
        await answering.wait()

    kubelet.before_dialling = hold_back
    async with served(Scripted(*(card("a", name) for name in MANY))):
        await kubelet.until(lambda: len(arrivals) >= 16)
        assert set(MANY[-3:]) <= set(arrivals[:16])
        answering.set()
        await all_of_many(kubelet)


async def test_many_resources_share_a_connection_and_miss_no_deleted_socket(kubelet, served, monkeypatch):
    dialled = []
    monkeypatch.setattr(registrar, "dial", lambda path: dialled.append(path) or dial(path))

    async def delete_the_first_socket(request):
        if request.resource_name == MANY[20]:
            assert len(dialled) == 1
            (kubelet.directory / (await kubelet.plugin(MANY[0])).request.endpoint).unlink()

    kubelet.before_dialling = delete_the_first_socket
    async with served(Scripted(*(card("a", name) for name in MANY))):
        await all_of_many(kubelet)
        await kubelet.until(lambda: sum(plugin.resource == MANY[0] for plugin in kubelet.plugins) == 2)
    assert gc.isenabled()
