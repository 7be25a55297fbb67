"""Calls gRPC methods over one connection to a unix socket."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from grpclib.client import Channel, Handler
from grpclib.const import Cardinality
from grpclib.exceptions import GRPCError, StreamTerminatedError
from grpclib.protocol import H2Protocol
from h2.exceptions import H2Error

from kubeplug.errors import describe
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import first_of
from kubeplug.wire.link import Http2Link, limit_message_size
from kubeplug.wire.rpc import Method, Reply, Request, RpcError, Status, Streaming, Unary, check_socket_path


class _SingleUseChannel(Channel):
    """grpclib redials unasked, which could reach a different process behind the same path."""

    def __init__(self, link: Http2Link, authority: str) -> None:
        super().__init__()
        self._link = link
        self._authority = authority

    async def __connect__(self) -> H2Protocol:
        if self._link.connection.is_closing():
            raise StreamTerminatedError("Connection lost")
        return self._link


class Connection:
    """Made by `dial`. Calls may overlap, and every failure is an `RpcError`."""

    def __init__(self, link: Http2Link, authority: str) -> None:
        self._link = link
        self._channel = _SingleUseChannel(link, authority)

    @property
    def closed(self) -> bool:
        return self._link.lost.done()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._link.lost])

    def close(self) -> None:
        """Fails the calls in flight, and all later ones."""
        self._link.abort()

    async def call(self, method: Unary[Request, Reply], request: Request, timeout: float | None = None) -> Reply:
        replies: list[Reply] = []

        def keep(reply: Reply) -> None:
            if replies:
                raise RpcError(Status.INTERNAL, f"{method.name} answered more than once")
            replies.append(reply)

        await self._isolate(method, request, keep, timeout)
        if not replies:
            raise RpcError(Status.INTERNAL, f"{method.name} answered with no message")
        return replies[0]

    async def stream(
        self, method: Streaming[Request, Reply], request: Request, on_reply: Callable[[Reply], object]
    ) -> None:
        """Hands each reply to `on_reply`, and returns if the server ends the stream cleanly."""
        await self._isolate(method, request, on_reply, None)

    async def _isolate(
        self,
        method: Method[Request, Reply],
        request: Request,
        on_reply: Callable[[Reply], object],
        timeout: float | None,
    ) -> None:
        # grpclib interrupts a call by cancelling its task. In the caller's task that would confuse
        # timeouts and task groups, and could swallow a real cancellation.
        await first_of(self._exchange(method, request, on_reply, timeout))

    async def _exchange(
        self,
        method: Method[Request, Reply],
        request: Request,
        on_reply: Callable[[Reply], object],
        timeout: float | None,
    ) -> None:
        handling = False
        try:
            async with self._channel.request(
                method.route, Cardinality.UNARY_STREAM, method.request, method.reply, timeout=timeout
            ) as stream:
                await stream.send_message(request, end=True)
                limit_message_size(stream)
                async for reply in stream:
                    handling = True
                    on_reply(reply)
                    handling = False
        except Exception as error:
            if handling or isinstance(error, RpcError):
                raise
            raise _translate(error, method.name, timeout) from error


def _translate(error: Exception, method: str, timeout: float | None) -> RpcError:
    # The server is told the deadline too, and its timer may fire before ours.
    expired_there = isinstance(error, GRPCError) and error.status is Status.DEADLINE_EXCEEDED and not error.message
    if timeout is not None and (expired_there or isinstance(error, TimeoutError)):
        return RpcError(Status.DEADLINE_EXCEEDED, f"{method} got no answer in {timeout:g} s")
    if isinstance(error, GRPCError):
        return RpcError(error.status, error.message or f"{method} failed with {error.status.name}")
    if isinstance(error, StreamTerminatedError | H2Error | OSError):
        return RpcError(Status.UNAVAILABLE, f"{method} was cut off: {error}")
    return RpcError(Status.INTERNAL, f"{method} got an unreadable answer: {describe(error)}")


@asynccontextmanager
async def dial(path: Path, *, wait: float = 0, authority: str = "localhost") -> AsyncIterator[Connection]:
    """Connects once, and never again. A missing or refusing socket is retried for `wait` seconds.

    Some servers reject a socket path as `:authority`, hence `localhost`, which the kubelet sends too.
    """
    check_socket_path(path)
    link = await Http2Link(Handler(), client_side=True).attach(await _connect(path, wait))
    try:
        yield Connection(link, authority)
    finally:
        await link.close()


async def _connect(path: Path, wait: float) -> socket.socket:
    loop = asyncio.get_running_loop()
    deadline, backoff = loop.time() + wait, Backoff(0.001, 0.1)
    while True:
        try:
            return _connect_once(path)
        except OSError as error:
            if loop.time() >= deadline:
                raise RpcError(Status.UNAVAILABLE, f"cannot connect to {path}: {error.strerror}") from error
        await asyncio.sleep(backoff.next())


def _connect_once(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)  # A unix socket connects at once, or fails if the backlog is full.
        connection.connect(str(path))
    except OSError:
        connection.close()
        raise
    return connection
