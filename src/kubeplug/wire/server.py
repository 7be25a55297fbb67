"""Serves gRPC methods on a unix socket."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from grpclib import const
from grpclib.encoding.proto import ProtoCodec
from grpclib.events import _DispatchServerEvents
from grpclib.exceptions import GRPCError
from grpclib.server import Handler, Stream
from h2.exceptions import H2Error

from kubeplug.errors import describe
from kubeplug.model.text import printable
from kubeplug.system.files import PinnedFile
from kubeplug.system.forks import close_on_fork
from kubeplug.system.latest import Latest
from kubeplug.system.tasks import finish, stop
from kubeplug.wire.link import Link, limit_message_size
from kubeplug.wire.rpc import Method, Reply, Request, RpcError, Status, Streaming, Unary, check_socket_path

log = logging.getLogger(__name__)

_LONGEST_ERROR = 2000  # Errors travel in a header, and clients refuse large ones.
_ACCEPT_RETRY = 0.1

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


class Server:
    """A listening socket and its connections. Made by `serve`."""

    def __init__(self, listener: socket.socket, file: PinnedFile, routes: Iterable[Route]) -> None:
        self.file = file
        self.accepted = 0
        self.connections = Latest(0)
        self._listener = listener
        self._mapping = _Methods((route.path, route.handler) for route in routes)
        self._loop = asyncio.get_running_loop()
        self._conversations: set[asyncio.Task[None]] = set()
        self._resumption: asyncio.TimerHandle | None = None
        self._start_accepting()

    async def drop_connections(self) -> None:
        """Closes every connection, and waits for the calls on them to be cancelled."""
        await stop(*self._conversations)

    async def _close(self, keep_file: bool) -> None:
        self._loop.remove_reader(self._listener)
        if self._resumption:
            self._resumption.cancel()
        if not keep_file and self.file.in_place:  # A file that has taken its place is a successor's.
            with suppress(OSError):
                self.file.path.unlink()
        self._listener.close()
        await self.drop_connections()

    def _start_accepting(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            connected, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            log.warning("cannot accept a connection on %s: %s", self.file.path, error.strerror)
            self._loop.remove_reader(self._listener)
            self._resumption = self._loop.call_later(_ACCEPT_RETRY, self._start_accepting)
            return

        def forget(conversation: asyncio.Task[None]) -> None:
            connected.close()  # A task that is cancelled before it starts cannot do so.
            self._conversations.discard(conversation)
            self.connections.set(len(self._conversations))

        conversation = self._loop.create_task(self._converse(connected))
        conversation.add_done_callback(forget)
        self._conversations.add(conversation)
        self.accepted += 1
        self.connections.set(len(self._conversations))

    async def _converse(self, connected: socket.socket) -> None:
        calls = Handler(self._mapping, ProtoCodec(), None, _DispatchServerEvents())
        link = await Link(calls, client_side=False).attach(connected)
        try:
            await asyncio.wait([link.lost])
        finally:
            link.abort()
            await finish([link.lost, *calls._tasks.values(), *calls._cancelled])


@asynccontextmanager
async def serve(
    path: Path, routes: Iterable[Route], *, mode: int | None = None, keep_file: bool = False
) -> AsyncIterator[Server]:
    """Accepts calls from the moment the block is entered, and leaves no socket, connection or task.

    Raises `OSError` if `path` exists or cannot be made. `keep_file` leaves a dead socket, as a kubelet does.
    """
    check_socket_path(path)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(close_on_fork(socket.socket(socket.AF_UNIX)))
        listener.setblocking(False)
        listener.bind(str(path))
        if mode is not None:
            path.chmod(mode)  # Nobody can connect before listen().
        listener.listen(socket.SOMAXCONN)
        server = Server(listener, stack.enter_context(closing(PinnedFile(path))), routes)
        stack.push_async_callback(server._close, keep_file)
        yield server
