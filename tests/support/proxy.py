"""Stands between a client and a test's own API server, and fails on request. It adds no credentials."""

import asyncio
import json
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

from kubeplug.system.tasks import first_of

_GONE = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "Expired", "code": 410}


@dataclass(eq=False)
class _Link:
    client: asyncio.StreamWriter
    is_watch: bool = False
    between_events: bool = False
    blind: bool = False


class Proxy:
    def __init__(self, connect):
        self._connect = connect
        self._links = {}
        self._outages = []
        self._watches_to_refuse = 0

    @asynccontextmanager
    async def serving(self, listener, kubeconfig, user):
        """Writes a kubeconfig that leads here."""
        server = {"server": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        config = {
            "current-context": "soak",
            "clusters": [{"name": "soak", "cluster": server}],
            "users": [{"name": "soak", "user": user}],
            "contexts": [{"name": "soak", "context": {"cluster": "soak", "user": "soak"}}],
        }
        kubeconfig.write_text(json.dumps(config))
        async with await asyncio.start_server(self._relay, sock=listener):
            try:
                yield self
            finally:
                self._cut_all()
                await asyncio.gather(*self._links.values())

    @contextmanager
    def outage(self, how):
        self._outages.append(how)
        if how != "silence":
            self._cut_all()
        try:
            yield
        finally:
            self._outages.remove(how)
            if how == "silence":
                self._cut_all()

    @contextmanager
    def expiring_watches(self, refuse_next):
        """Open watches see nothing more, and at the end get a 410 as an event. The next may get it as a status."""
        watches = [link for link in self._links if link.is_watch and not link.blind]
        for link in watches:
            link.blind = True
        yield
        self._watches_to_refuse = refuse_next
        event = json.dumps({"type": "ERROR", "object": _GONE}).encode() + b"\n"
        for link in watches:
            if link.between_events and not link.client.is_closing():
                link.client.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(event), event))
            link.client.close()

    def _cut_all(self):
        for link in self._links:
            link.client.transport.abort()

    async def _relay(self, reader, writer):
        self._links[link := _Link(writer)] = asyncio.current_task()
        server = None
        try:
            with suppress(OSError):
                replies, server = await self._connect()
                await first_of(self._pass_requests(link, reader, server), self._pass_replies(link, replies))
        finally:
            writer.close()
            if server:
                server.transport.abort()
            del self._links[link]

    async def _pass_requests(self, link, reader, server):
        while (data := await reader.read(2**16)) and "reset" not in self._outages:
            link.is_watch = data.startswith(b"GET ") and b"watch=1" in data
            if "503" in self._outages:
                return link.client.write(_reply(503, {"message": "an injected outage"}))
            if link.is_watch and self._watches_to_refuse:
                self._watches_to_refuse -= 1
                return link.client.write(_reply(410, _GONE))
            if "silence" not in self._outages:
                server.write(data)
        return None

    async def _pass_replies(self, link, replies):
        while (data := await replies.read(2**16)) and "lost replies" not in self._outages:
            if not link.blind and "silence" not in self._outages and not link.client.is_closing():
                link.between_events = link.is_watch and data.endswith(b"\n\r\n")
                link.client.write(data)


def _reply(code, status):
    body = json.dumps(status).encode()
    return b"HTTP/1.1 %d Injected\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (code, len(body), body)
