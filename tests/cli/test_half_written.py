"""A config is applied once its writer has closed it, and never before."""

import errno
import fcntl
import os
import signal

import pytest

from kubeplug import ConfigError
from kubeplug.config import document, reading
from kubeplug.config.reading import StillOpenError
from kubeplug.daemon import followed_file
from kubeplug.daemon.followed_file import FollowedFile
from tests.cli import test_reload
from tests.cli.test_reload import NULL, lists
from tests.support.monitored import Monitored
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.racy

kubelet = test_reload.kubelet

HALF = "domain: example.com\ndevices:\n- name: 'null'\n  groups:\n  - paths: [/dev/null]\n"
WAITS = "has it open for writing"


def whole(count):
    return f"{HALF}    count: {count}\n"


def sizes(plugin):
    return [len(message.devices) for message in plugin.lists]


async def test_a_reload_waits_for_the_close_however_the_file_is_written(kubelet, tmp_path):
    def in_place():
        return file.open("w")

    def anew():
        file.unlink()
        return file.open("w")

    def behind_a_swapped_link():
        (tmp_path / "..2").mkdir()
        writer = (tmp_path / "..2/config.yaml").open("w")
        (tmp_path / "new").symlink_to("..2/config.yaml")
        (tmp_path / "new").rename(file)
        return writer

    file = tmp_path / "config.yaml"
    file.write_text(whole(2))
    with Monitored(kubelet.root, "--config", file) as process:
        plugin = await lists(kubelet, NULL, 2)
        for count, start in enumerate([anew, in_place, behind_a_swapped_link, in_place], 3):
            with start() as writer:
                print(HALF, end="", file=writer, flush=True)
                if start is in_place:  # That makes no event until the close.
                    process.send(signal.SIGHUP)
                await eventually(lambda: process.log.count(WAITS) == count - 2 or 1 in sizes(plugin))  # noqa: B023
                writer.write(f"    count: {count}\n")
            await lists(kubelet, NULL, count)
        assert sizes(plugin) == [2, 3, 4, 5, 6]
        assert process.metrics()["kubeplug_config_reloads_total", "refused"] == 0


async def test_the_start_waits_or_serves_the_last_good_config(kubelet, tmp_path):
    file = tmp_path / "config.yaml"
    for count, expected in (2, [2]), (3, [2, 3]):
        with file.open("w") as writer, Monitored(kubelet.root, "--config", file, "--keep-last-good-config") as process:
            print(HALF, end="", file=writer, flush=True)
            await eventually(lambda: WAITS in process.log or kubelet.live(NULL))
            if count == 3:
                await lists(kubelet, NULL, 2)
            writer.write(f"    count: {count}\n")
            writer.close()
            assert sizes(await lists(kubelet, NULL, count)) == expected
        await kubelet.until(lambda: not kubelet.live(NULL))


async def test_a_pipe_in_the_files_place_is_refused_and_reloads_go_on(kubelet, tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(whole(2))
    with Monitored(kubelet.root, "--config", file) as process:
        await lists(kubelet, NULL, 2)
        os.mkfifo(tmp_path / "pipe")
        (tmp_path / "pipe").rename(file)
        await eventually(lambda: "config.yaml: is a pipe" in process.log)
        file.unlink()
        file.write_text(whole(3))
        await lists(kubelet, NULL, 3)


def test_a_pipe_with_no_writer_is_refused_at_start(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_PIPE_TIMEOUT", 0)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="a pipe that nothing writes to"):
        document.read_document(tmp_path / "pipe")


def test_other_commands_read_an_open_file_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(document, "BRIEF_WAIT", 0)
    with (tmp_path / "file").open("w") as writer:
        print(HALF, file=writer, flush=True)
        assert "devices" in document.read_document(tmp_path / "file").entries
    assert WAITS in caplog.text


def test_a_writer_that_comes_during_the_read_is_held_off_and_does_not_end_us(tmp_path):
    (tmp_path / "file").touch()
    with (tmp_path / "file").open() as file:
        assert reading._take_lease(file.fileno()) is False
        with pytest.raises(BlockingIOError):
            os.open(tmp_path / "file", os.O_WRONLY | os.O_NONBLOCK)


def refuse_leases(monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "fcntl", refuse)


def test_a_network_file_systems_refusal_is_no_sign_of_a_writer(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with open("/proc/self/status") as file:
        assert reading._file_system(file.fileno()) == "proc"
    refuse_leases(monkeypatch, errno.EAGAIN)
    monkeypatch.setattr(reading, "_file_system", lambda _: "nfs4")
    assert reading.read_now(tmp_path / "file").has_writer is None


@pytest.fixture
def unleased(tmp_path, monkeypatch):
    """A followed file that belongs to another user."""
    refuse_leases(monkeypatch, errno.EACCES)
    monkeypatch.setattr(followed_file, "_SETTLING_TIME", 0)
    monkeypatch.setattr(followed_file, "_SETTLING_TIME_WITHOUT_LEASE", 0)
    (tmp_path / "file").write_text("old")
    followed = FollowedFile(tmp_path / "file")
    yield followed
    followed.close()


@pytest.mark.parametrize(("mode", "text"), [("x", ""), ("x", "half"), ("w", "half"), ("a", "half")])
def test_without_a_lease_inotify_tells_of_the_writer(unleased, tmp_path, mode, text):
    assert unleased.read() == b"old"
    if mode == "x":
        (tmp_path / "file").unlink()
    with (tmp_path / "file").open(mode) as writer:
        print(text, end="", file=writer, flush=True)
        with pytest.raises(StillOpenError):
            until(lambda: unleased.read() is not None)
        writer.write(" and the rest")
    until(lambda: unleased.read() is not None)
    assert unleased.read().endswith(b" and the rest")


def test_without_a_lease_a_file_must_rest_for_longer(unleased, tmp_path, monkeypatch):
    monkeypatch.setattr(followed_file, "_SETTLING_TIME_WITHOUT_LEASE", 3600)
    (tmp_path / "file").write_text("newer")
    assert [unleased.read(), unleased.read()] == [None, None]
