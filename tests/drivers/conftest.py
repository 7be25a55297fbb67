import socket

import pytest

from kubeplug.linux import events


@pytest.fixture
def kernel(monkeypatch):
    """The sending end of what the driver takes for the kernel's socket."""
    sender, receiver = socket.socketpair(type=socket.SOCK_DGRAM)
    with sender, receiver:
        monkeypatch.setattr(events, "open_uevents", lambda: receiver)
        yield sender
