"""One HTTP/2 connection, with the guarantees that grpclib lacks: a sure close, and a size limit."""

import asyncio
import socket
from typing import Any, Self

from grpclib.config import Configuration
from grpclib.protocol import AbstractHandler, H2Protocol
from h2.config import H2Configuration

from kubeplug.system.descriptors import close_on_fork
from kubeplug.system.tasks import finish
from kubeplug.wire.rpc import MAX_MESSAGE_BYTES, RpcError, Status

# With no keepalive time there is no timer: a unix socket reports its peer's death by itself.
_CONFIG = Configuration(_keepalive_time=None).__for_client__()


class Http2Link(H2Protocol):
    def __init__(self, handler: AbstractHandler, *, client_side: bool) -> None:
        h2_config = H2Configuration(
            client_side=client_side,
            header_encoding="ascii",
            validate_inbound_headers=False,
            validate_outbound_headers=False,
            normalize_inbound_headers=False,
            normalize_outbound_headers=False,
        )
        super().__init__(handler, _CONFIG, h2_config)
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._transport: asyncio.Transport | None = None

    async def attach(self, connected: socket.socket) -> Self:
        """Takes the socket over: it is closed by `close`, or before this raises."""
        loop = asyncio.get_running_loop()
        attaching = loop.create_task(loop.connect_accepted_socket(lambda: self, close_on_fork(connected)))
        try:
            await finish([attaching])
        except asyncio.CancelledError:
            await self.close()
            raise
        attaching.result()
        return self

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        try:
            super().data_received(data)
        except Exception:  # grpclib lets some malformed frames escape as arbitrary errors.
            self.abort()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._transport = None
        super().connection_lost(exc)
        self.resume_writing()  # Or a call that was reset while the peer did not read would wait for ever.
        self.lost.set_result(None)

    def abort(self) -> None:
        # A graceful close would wait forever on a peer that has stopped reading.
        if self._transport:
            self._transport.abort()

    async def close(self) -> None:
        self.abort()
        await finish([self.lost])


def limit_message_size(stream: Any) -> None:
    """Makes a grpclib stream refuse a message by its announced length, before buffering it."""
    receive = stream._stream.buffer.read

    async def receive_within_limit(size: int) -> Any:
        if size > MAX_MESSAGE_BYTES:
            raise RpcError(
                Status.RESOURCE_EXHAUSTED,
                f"received a message of {size:,} bytes; the limit is {MAX_MESSAGE_BYTES:,} (4 MiB)",
            )
        return await receive(size)

    stream._stream.recv_data = receive_within_limit
