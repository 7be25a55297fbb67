import asyncio
import errno
import os
import resource
import shutil
import socket
import threading
from contextlib import aclosing, asynccontextmanager

import pytest

from kubeplug import watch
from kubeplug.system import watch as module
from kubeplug.system.tasks import background
from kubeplug.system.watch.plan import WatchPlan
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy


@pytest.fixture(params=["inotify", "no instances", "no watches", "no inotify"])
def mechanism(request, monkeypatch):
    def fail(*_, **__):
        number = {"no instances": errno.EMFILE, "no watches": errno.ENOSPC, "no inotify": errno.ENOSYS}[request.param]
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(module, "POLL_INTERVAL", 0.002)
    if request.param != "inotify":
        monkeypatch.setattr(module.Inotify, "add_watch" if request.param == "no watches" else "__init__", fail)
    return request.param


@asynccontextmanager
async def following(paths, look):
    """Gives a function that waits until `look()`, called only when the watch yields, has a value."""
    seen = asyncio.Queue()

    async def follow():
        async with aclosing(watch(paths)) as changes:
            async for _ in changes:
                seen.put_nowait(look())

    async def sees(expected):
        async with asyncio.timeout(10):
            while await seen.get() != expected:
                pass

    async with background(follow()):
        yield sees


async def test_a_glob_under_directories_that_come_and_go(root, mechanism, caplog):
    async with following(root / "bus/*/tty*", lambda: len(list(root.glob("bus/*/tty*")))) as sees:
        await sees(0)
        (root / "bus/001").mkdir(parents=True)
        (root / "bus/001/tty0").touch()
        await sees(1)
        (root / "bus/002").mkdir()
        for number in range(300):
            (root / f"bus/002/tty{number}").touch()
        await sees(301)
        (root / "bus").rename(root / "away")
        await sees(0)
        (root / "away").rename(root / "bus")
        await sees(301)
    advice = {"no instances": "max_user_instances", "no watches": "max_user_watches", "no inotify": "not implemented"}
    assert [advice[mechanism] in record.message for record in caplog.records] == [True] * (mechanism != "inotify")


async def test_a_directory_reports_its_entries(root, mechanism):
    async with following([root], lambda: os.listdir(root)) as sees:
        await sees([])
        (root / "card0").touch()
        await sees(["card0"])


async def test_a_file_that_is_written_or_swapped_as_kubernetes_does(root, mechanism):
    for version in "12":
        (root / f"..v{version}").mkdir()
        (root / f"..v{version}/file").write_text(version)
    (root / "..data").symlink_to("..v1")
    (root / "file").symlink_to("..data/file")
    async with following(root / "file", (root / "file").read_text) as sees:
        await sees("1")
        (root / "..new").symlink_to("..v2")
        (root / "..new").rename(root / "..data")
        await sees("2")
        (root / "..v2/file").write_text("three")
        await sees("three")


async def test_a_deleted_directory_that_an_open_socket_keeps_alive(root, mechanism):
    directory = root / "a/b"
    directory.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as pinning:
        pinning.bind(str(directory / "old"))
        async with following(directory / "*", lambda: [path.name for path in directory.glob("*")]) as sees:
            await sees(["old"])
            (directory / "old").unlink()
            await sees([])
            directory.rmdir()
            directory.mkdir()
            (directory / "new").touch()
            await sees(["new"])


def test_busy_ancestors_are_not_watched_inside_and_link_loops_end(root):
    (root / "a/b").mkdir(parents=True)
    (root / "a/b/loop").symlink_to("loop")
    assert WatchPlan([f"{root}/a/b/loop"]).entries == {f"{root}/a/b": {"loop"}, f"{root}/a": {"b"}}


async def test_a_change_behind_a_flood_of_other_events_is_seen(root):
    async with following(root / "*/tty*", lambda: len(list(root.glob("*/tty*")))) as sees:
        await sees(0)
        (root / "a").mkdir()
        (root / "a/tty0").touch()
        await sees(1)
        for _ in range(1500):  # The loop does not run meanwhile.
            (root / "a/noise").touch()
            (root / "a/noise").unlink()
        (root / "b").mkdir()
        (root / "b/tty1").touch()
        await sees(2)
        (root / "b/tty2").touch()
        await sees(3)


async def test_a_directory_that_hangs_holds_up_neither_the_loop_nor_the_end(root, monkeypatch):
    asked, answer, listdir = threading.Event(), threading.Event(), os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: (asked.set(), answer.wait(10), listdir(path))[2])
    async with following(root / "tty*", lambda: None):
        await eventually(asked.is_set)
    assert any(thread.name == "kubeplug-watch" for thread in threading.enumerate())
    answer.set()  # The leak check then sees that the thread has closed what it opened.


async def test_a_directory_that_could_not_be_listed_is_watched_once_it_can(root, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, "Input/output error", path)

    (root / "a").mkdir()
    async with following(root / "*/tty*", (root / "a/tty0").exists) as sees:
        with monkeypatch.context() as patched:
            patched.setattr(os, "listdir", fail)
            await sees(False)
        (root / "a/tty0").touch()
        await sees(True)


async def test_only_the_patterns_that_have_changed_are_named(root, mechanism):
    async def named_after(act):
        act()
        return await anext(changes)

    (root / "target").touch()
    (root / "b0").symlink_to("target")
    first, second, both = (f"{root}/{name}" for name in ("a*", "b*", "?1"))
    async with aclosing(module.changed_patterns([first, second, both])) as changes, asyncio.timeout(10):
        assert await anext(changes) is None
        assert await named_after(lambda: os.mkfifo(root / "a0")) == {first}
        assert await named_after(lambda: os.mkfifo(root / "b1")) == {second, both}
        assert await named_after(lambda: (root / "target").write_text("new")) == {second}


async def test_a_file_is_watched_again_after_another_has_taken_its_place(root):
    (file := root / "file").touch()
    async with aclosing(module.changed_patterns([str(file)])) as changes, asyncio.timeout(10):
        await anext(changes)
        for _ in range(3):
            file.unlink()
            file.touch()  # Most file systems give it the same inode number.
            await anext(changes)
            file.write_text("new")
            await anext(changes)


async def test_lost_events_mean_that_anything_has_changed(root, monkeypatch):
    monkeypatch.setattr(module, "_MOST_EVENTS", 100)
    async with aclosing(module.changed_patterns([f"{root}/tty*"])) as changes, asyncio.timeout(10):
        await anext(changes)
        for number in range(200):
            os.mkfifo(root / f"noise{number}")
        assert await anext(changes) is None


async def test_directories_that_go_between_the_plan_and_its_watches_are_waited_for(root, monkeypatch):
    (directory := root / "serial/by-id").mkdir(parents=True)
    arm, doomed = module._Watcher._arm, []

    def arm_late(self, plans):
        if doomed:
            shutil.rmtree(doomed.pop())
        arm(self, plans)

    monkeypatch.setattr(module._Watcher, "_arm", arm_late)
    (directory / "a").symlink_to("nowhere")
    async with following(directory / "*", lambda: sorted(path.name for path in directory.glob("*"))) as sees:
        await sees(["a"])
        doomed.append(directory.parent)
        (directory / "b").symlink_to("nowhere")
        await sees([])
        directory.mkdir(parents=True)
        (directory / "c").symlink_to("nowhere")
        await sees(["c"])


def test_a_watch_that_gets_one_of_its_two_descriptors_keeps_none(tmp_path):
    files, limits = module.ChangedFiles(tmp_path), resource.getrlimit(resource.RLIMIT_NOFILE)
    before = os.listdir("/proc/self/fd")
    os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + 1, limits[1]))
    try:
        assert files.take() is None
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert os.listdir("/proc/self/fd") == before
