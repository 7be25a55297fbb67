import socket

import pytest

from kubeplug.system.sockets import remove_if_dead


@pytest.fixture
def listener(root):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(root / "s"))
        yield listener


def test_a_socket_is_alive_before_it_listens(root, listener):
    assert not remove_if_dead(root / "s")
    assert (root / "s").exists()


def test_a_listener_is_kept_and_gets_no_connection(root, listener):
    listener.listen()
    listener.setblocking(False)
    assert not remove_if_dead(root / "s")
    assert (root / "s").exists()
    with pytest.raises(BlockingIOError):
        listener.accept()[0].close()


def test_a_closed_listener_is_dead_though_its_connections_last(root, listener):
    listener.listen()
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(root / "s"))
        with listener.accept()[0]:
            listener.close()
            assert remove_if_dead(root / "s")
    assert not (root / "s").exists()


def test_a_missing_file_has_no_process(root):
    assert remove_if_dead(root / "s")


def test_what_cannot_be_probed_is_kept(root):
    (root / "s").symlink_to("s")
    assert not remove_if_dead(root / "s")
    assert (root / "s").is_symlink()
