"""A read-only HTTP server that shares the event loop with the kubelet's sockets, and so limits every client."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from http import HTTPStatus

import h11

from kubeplug.errors import ConfigError, describe
from kubeplug.system.descriptors import close_on_fork, descriptor_share
from kubeplug.system.sockets import Acceptor

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
MAX_REQUEST_BYTES = 16 * 1024
CLIENT_TIMEOUT = 10.0

_PAUSE = 0.001  # Between requests, so that a flood of them leaves most of the time to the kubelet.


@dataclass(frozen=True)
class Page:
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    rest: Callable[[], Awaitable[bytes]] | None = None
    """Gives more of the body. Other requests are answered while it takes its time."""


Routes = Mapping[str, Callable[[], Page]]


def parse_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of `HOST:PORT`, `[IPV6]:PORT`, or `:PORT` or `PORT` for every interface."""
    host, _, port = address.strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise ConfigError(f"--listen: {address!r} has no port from 0 to 65535; write it as :8080 or 127.0.0.1:8080")
    return host.strip("[]"), int(port)


def bind(address: str) -> socket.socket:
    host, port = parse_address(address)
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except (OSError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"--listen: cannot listen on {address!r}: {cause}; choose another address") from error
    listener.setblocking(False)
    return close_on_fork(listener)


@asynccontextmanager
async def serve_http(listener: socket.socket, routes: Routes) -> AsyncIterator[None]:
    """Answers one request a connection. When too many are open, the oldest gives way, so a probe always gets in.

    That needs connections to be accepted at a set pace, or a flood would push a probe out before it is read.
    """
    loop = asyncio.get_running_loop()
    turn = asyncio.Lock()

    async def converse(client: socket.socket) -> None:
        with suppress(OSError):  # Includes the timeout.
            async with asyncio.timeout(CLIENT_TIMEOUT):
                request = await _receive(client)
                async with turn:
                    started = loop.time()
                    page = _page(request, routes)
                    await asyncio.sleep(max(_PAUSE, loop.time() - started))
                if page.rest:
                    page = replace(page, body=page.body + await page.rest())
                await loop.sock_sendall(client, _response(request, page))

    def make_room() -> None:
        acceptor.drop_oldest_over(descriptor_share(MAX_CONNECTIONS))

    log.info("listening on %s:%s for %s", *listener.getsockname()[:2], ", ".join(routes))
    acceptor = Acceptor(listener, "--listen", converse, make_room, _PAUSE)
    try:
        yield
    finally:
        acceptor.stop_accepting()
        await acceptor.drop_all()


async def _receive(client: socket.socket) -> h11.Request | None:
    """Reads a request. Returns None for anything that is not the start of an HTTP request."""
    connection = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_REQUEST_BYTES)
    try:
        while (event := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(await asyncio.get_running_loop().sock_recv(client, 4096))
    except h11.RemoteProtocolError:
        return None
    return event if isinstance(event, h11.Request) else None


def _rendered(render: Callable[[], Page]) -> Page:
    try:
        return render()
    except Exception as error:  # A scrape must not be able to end the process.
        log.exception("cannot answer a request on --listen")
        return Page(HTTPStatus.INTERNAL_SERVER_ERROR, f"{describe(error)}\n".encode(errors="replace"))


def _page(request: h11.Request | None, routes: Routes) -> Page:
    if request is None:
        return Page(HTTPStatus.BAD_REQUEST, b"bad request\n")
    if request.method not in (b"GET", b"HEAD"):
        return Page(HTTPStatus.METHOD_NOT_ALLOWED, b"these routes are read-only\n")
    if render := routes.get(request.target.partition(b"?")[0].decode("latin-1")):
        return _rendered(render)
    return Page(HTTPStatus.NOT_FOUND, f"not found; try {', '.join(routes)}\n".encode())


def _response(request: h11.Request | None, page: Page) -> bytes:
    headers = [
        ("Content-Type", page.content_type),
        ("Content-Length", str(len(page.body))),
        ("X-Content-Type-Options", "nosniff"),
        ("Allow", "GET, HEAD"),
        ("Connection", "close"),
    ]
    head = h11.Connection(h11.SERVER).send(
        h11.Response(status_code=page.status, reason=page.status.phrase, headers=headers)
    )
    return head + (b"" if request and request.method == b"HEAD" else page.body)
