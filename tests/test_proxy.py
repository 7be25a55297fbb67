"""The tests' own proxy, which must not outlive a client or hang a teardown."""

import asyncio
import socket
import struct
from contextlib import closing
from functools import partial

import pytest

from tests.support.proxy import Proxy
from tests.support.waiting import TIMEOUT


@pytest.mark.parametrize("resets", [False, True], ids=["close", "reset"])
async def test_a_client_that_leaves_ends_the_connection_to_the_server(tmp_path, resets):
    """The kernel resets for a client that closes with bytes unread, as one does that has seen a watch expire."""
    connections = asyncio.Queue()
    async with (
        asyncio.timeout(TIMEOUT),
        await asyncio.start_server(lambda *streams: connections.put_nowait(streams), "127.0.0.1", 0) as server,
    ):
        listener = socket.create_server(("127.0.0.1", 0))
        proxy = Proxy(partial(asyncio.open_connection, *server.sockets[0].getsockname()))
        async with proxy.serving(listener, tmp_path / "kubeconfig", {}):
            with socket.create_connection(listener.getsockname()) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
                client.sendall(b"GET")
                reader, writer = await connections.get()
                assert await reader.readexactly(3) == b"GET"
            with closing(writer):
                assert await reader.read() == b""
