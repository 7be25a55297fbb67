"""Serves a node's cluster in memory over HTTP on loopback, so that a driver in another process needs no etcd."""

import asyncio
import json
import socket
from contextlib import aclosing, asynccontextmanager, closing, suppress
from urllib.parse import parse_qsl, urlsplit

from kubeplug.cluster import api
from kubeplug.system.sockets import Acceptor
from kubeplug.system.tasks import first_of
from tests.cluster_api.test_http import write_kubeconfig

_KINDS = {kind.plural: kind for kind in vars(api).values() if isinstance(kind, api.Kind)}
_STATUSES = {api.NotFound: 404, api.Conflict: 409, api.Expired: 410, api.Invalid: 422}


@asynccontextmanager
async def served_over_http(cluster, kubeconfig):
    """Writes a kubeconfig that leads to it."""
    failures = []

    async def converse(client):
        try:
            await _answer(cluster, *await asyncio.open_connection(sock=client))
        except Exception as error:
            failures.append(error)

    # `asyncio.start_server` leaves a connection open if it arrives just as the server closes.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        write_kubeconfig(kubeconfig, f"http://127.0.0.1:{listener.getsockname()[1]}", {"token": "any"})
        acceptor = Acceptor(listener, "the cluster", converse, lambda: None)
        try:
            yield
        finally:
            acceptor.stop_accepting()
            await acceptor.drop_all()
    assert not failures


async def _answer(cluster, reader, writer):
    """One request a connection. As from a real server, each of a watch's events is a chunk."""

    def chunk(value):
        line = json.dumps(value).encode() + b"\n"
        return b"%x\r\n%s\r\n" % (len(line), line)

    async def send(replies):
        status = b"HTTP/1.1 %d X\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
        try:
            async with aclosing(replies):
                first = await anext(replies)
                writer.write(status % 200 + (chunk(first) if first else b""))
                async for reply in replies:
                    writer.write(chunk(reply))
        except api.ApiError as error:
            refusal = {"message": str(error), "details": {"name": target}}
            writer.write(status % _STATUSES[type(error)] + chunk(refusal))
        writer.write(b"0\r\n\r\n")

    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        request, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()
        method, target, _ = request.split()
        headers = dict(line.lower().split(": ", 1) for line in lines)
        body = await reader.readexactly(int(headers.get("content-length", 0)))
        await first_of(send(_replies(cluster, method, urlsplit(target), body and json.loads(body))), reader.read())


async def _replies(cluster, method, url, body):
    """Yields the answer. For a watch, that is None and then each change."""
    query, path = dict(parse_qsl(url.query)), url.path.partition("/v1/")[2].split("/")
    namespace, (plural, *name) = (path[1], path[2:]) if len(path) > 2 else (None, path)
    kind, fields = _KINDS[plural], dict(parse_qsl(query.get("fieldSelector", ""), separator=","))
    if "watch" in query:
        yield None
        async with aclosing(cluster.watch(kind, query["resourceVersion"], fields=fields)) as changes:
            async for change in changes:
                yield vars(change)
    elif method == "GET" and name:
        yield await cluster.get(kind, *name, namespace=namespace)
    elif method == "GET":
        listing = await cluster.list(kind, namespace=namespace, fields=fields)
        yield {"items": listing.items, "metadata": {"resourceVersion": listing.version}}
    elif method == "POST":
        yield await cluster.create(kind, body, dry_run="dryRun" in query)
    elif method == "PATCH":
        yield await cluster.patch(kind, name[0], body, namespace=namespace, subresource="".join(name[1:]))
    elif method == "PUT":
        yield await cluster.update(kind, body)
    else:
        await cluster.delete(kind, *name, namespace=namespace, preconditions=body["preconditions"])
        yield {"status": "Success"}
