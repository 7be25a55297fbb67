"""Serves gRPC methods on a unix socket."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from google.protobuf.message import DecodeError
from grpclib import const
from grpclib.encoding.proto import ProtoCodec
from grpclib.events import _DispatchServerEvents
from grpclib.exceptions import GRPCError
from grpclib.server import Handler, Stream
from h2.exceptions import H2Error

from kubeplug.errors import describe
from kubeplug.model.text import printable
from kubeplug.system.descriptors import close_on_fork, descriptor_share
from kubeplug.system.files import KnownFile
from kubeplug.system.latest import Latest
from kubeplug.system.sockets import Acceptor
from kubeplug.system.tasks import finish
from kubeplug.wire.link import Http2Link, limit_message_size
from kubeplug.wire.rpc import Method, Reply, Request, RpcError, Status, Streaming, Unary, check_socket_path

log = logging.getLogger(__name__)

_LONGEST_ERROR = 2000  # Errors travel in a header, and clients refuse large ones.
_MOST_EXTRA_CONNECTIONS = 256

Send = Callable[[Reply], Awaitable[None]]


@dataclass(frozen=True)
class Route:
    path: str
    handler: const.Handler


def unary(method: Unary[Request, Reply], answer: Callable[[Request], Awaitable[Reply]]) -> Route:
    """`answer` is cancelled when the caller gives up. It raises `RpcError` to refuse."""

    async def reply_once(request: Request, send: Send[Reply]) -> None:
        await send(await answer(request))

    return _route(method, const.Cardinality.UNARY_UNARY, reply_once)


def streaming(method: Streaming[Request, Reply], answer: Callable[[Request, Send[Reply]], Awaitable[None]]) -> Route:
    """The stream ends when `answer` returns, and `answer` is cancelled when the stream ends."""
    return _route(method, const.Cardinality.UNARY_STREAM, answer)


def _route(
    method: Method[Request, Reply],
    cardinality: const.Cardinality,
    answer: Callable[[Request, Send[Reply]], Awaitable[None]],
) -> Route:
    async def handle(stream: Stream[Request, Reply]) -> None:
        try:
            await answer(await _receive(stream), stream.send_message)
        except RpcError as error:
            raise GRPCError(error.status, printable(str(error))[:_LONGEST_ERROR]) from error
        except H2Error as error:  # The caller left in the middle of a reply.
            raise GRPCError(Status.CANCELLED) from error
        except Exception as error:
            log.exception("%s failed", method.name)
            raise GRPCError(Status.INTERNAL, printable(describe(error))[:_LONGEST_ERROR]) from error

    return Route(method.route, const.Handler(handle, cardinality, method.request, method.reply))


async def _receive(stream: Stream[Request, Any]) -> Request:
    limit_message_size(stream)
    try:
        request = await stream.recv_message()
    except (DecodeError, AssertionError, NotImplementedError) as error:
        raise RpcError(Status.INVALID_ARGUMENT, f"unreadable request: {describe(error)}") from error
    if request is None:
        raise RpcError(Status.INVALID_ARGUMENT, "the request has no message")
    return request


class _Methods(dict[str, const.Handler]):
    """grpclib's own answer to an unknown method has no content type, so clients read it as UNKNOWN."""

    def get(self, path: str, default: object = None) -> const.Handler:
        async def refuse(_: object) -> None:
            raise GRPCError(Status.UNIMPLEMENTED, f"unknown method {printable(path)[:_LONGEST_ERROR]}")

        return self[path] if path in self else const.Handler(refuse, const.Cardinality.UNARY_STREAM, None, None)


class _Calls(Handler):
    """The calls on one connection."""

    has_had_any = False

    def accept(self, *arguments: Any) -> None:
        self.has_had_any = True
        super().accept(*arguments)

    @property
    def running(self) -> list[asyncio.Task[None]]:
        return [task for task in (*self._tasks.values(), *self._cancelled) if not task.done()]


class Server:
    """A listening socket and its connections. Made by `serve`.

    Each socket may have one connection, and all of a loop's sockets share a limit on further ones. So other clients
    cannot take the descriptors that the kubelet's need.
    """

    def __init__(self, listener: socket.socket, file: KnownFile, routes: Iterable[Route]) -> None:
        self.file = file
        self.connections = Latest(0)
        self._listener = listener
        self._mapping = _Methods((route.path, route.handler) for route in routes)
        self._calls: dict[socket.socket, _Calls] = {}
        self._crowded = _crowded.setdefault(asyncio.get_running_loop(), set())
        self._acceptor = Acceptor(listener, str(file.path), self._converse, self._count_connections)

    @property
    def accepted(self) -> int:
        return self._acceptor.accepted

    async def drop_connections(self) -> None:
        """Closes every connection, and waits for the calls on them to be cancelled."""
        await self._acceptor.drop_all()

    async def _close(self, keep_file: bool) -> None:
        self._acceptor.stop_accepting()
        if not keep_file and self.file.in_place:  # A file that has taken its place is a successor's.
            with suppress(OSError):
                self.file.path.unlink()
        self._listener.close()
        await self.drop_connections()

    def _count_connections(self) -> None:
        self.connections.set(count := len(self._acceptor.clients))
        if count < 2:
            self._crowded.discard(self)
            return
        self._crowded.add(self)
        extra = {server: len(server._acceptor.clients) - 1 for server in self._crowded}
        if sum(extra.values()) > descriptor_share(_MOST_EXTRA_CONNECTIONS):
            max(extra, key=extra.__getitem__)._drop_least_used()

    def _drop_least_used(self) -> None:
        """Drops the oldest client that never called, or else is idle. Of busy ones, the first is the kubelet."""
        *earlier, _ = self._acceptor.clients
        calls = {client: self._calls.get(client) for client in earlier}
        silent = [client for client, each in calls.items() if not each or not each.has_had_any]
        idle = [client for client, each in calls.items() if each and not each.running]
        self._acceptor.drop([*silent, *idle, earlier[-1]][0])
        if len(self._acceptor.clients) < 2:
            self._crowded.discard(self)

    async def _converse(self, connected: socket.socket) -> None:
        calls = _Calls(self._mapping, ProtoCodec(), None, _DispatchServerEvents())
        link = await Http2Link(calls, client_side=False).attach(connected)
        self._calls[connected] = calls
        try:
            await asyncio.wait([link.lost])
        finally:
            del self._calls[connected]
            link.abort()
            await finish([link.lost, *calls.running])


_crowded: WeakKeyDictionary[asyncio.AbstractEventLoop, set[Server]] = WeakKeyDictionary()
"""By loop, the servers that have more than one connection."""


@asynccontextmanager
async def serve(
    path: Path, routes: Iterable[Route], *, mode: int = 0o600, keep_file: bool = False
) -> AsyncIterator[Server]:
    """Accepts calls from the moment the block is entered, and leaves no socket, connection or task.

    Raises `OSError` if `path` exists or cannot be made. `keep_file` leaves a dead socket, as a kubelet does.
    """
    check_socket_path(path)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(close_on_fork(socket.socket(socket.AF_UNIX)))
        listener.bind(str(path))
        path.chmod(mode)  # Nobody can connect before listen().
        listener.listen(socket.SOMAXCONN)
        server = Server(listener, KnownFile(path), routes)
        stack.push_async_callback(server._close, keep_file)
        yield server
