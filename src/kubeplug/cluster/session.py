"""Sends requests with the credentials of the moment: CAs, certificates and tokens are all rotated while we run."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import httpx2 as httpx

from kubeplug.cluster.contexts import KubeContext
from kubeplug.cluster.credentials import impersonation, read_authority, read_authorization, read_key_pair
from kubeplug.cluster.exec_plugin import ExecPlugin, Issued
from kubeplug.cluster.transport import ClientSettings, make_client
from kubeplug.errors import ConfigError, describe
from kubeplug.model.frozen import EMPTY
from kubeplug.model.text import printable
from kubeplug.system.tasks import stop
from kubeplug.system.threads import in_daemon_thread

log = logging.getLogger(__name__)

REREAD_AFTER = 60.0
CREDENTIALS_TIMEOUT = 10.0
"""How long a request waits for credentials that it cannot do without."""
_REREAD_TIMEOUT = 1.0
_THREAD = "kubeplug-credentials"

FindContext = Callable[[str | None], KubeContext]
"""Reads the context of that name, or the current one. It may block."""


@dataclass(frozen=True)
class _Files:
    """One reading of a context and its files."""

    context: KubeContext
    settings: ClientSettings
    plugin: ExecPlugin | None
    authorization: bytes | None = field(repr=False)
    problem: ConfigError | None
    """Why there is no token. Its file may be yet to come, so that stops no start."""


@dataclass(frozen=True)
class _Access:
    client: httpx.AsyncClient
    headers: list[tuple[bytes, bytes]] = field(repr=False)
    server_name: str


class Session:
    """Files are read on a thread, one reading at a time. While that fails or hangs, the last one stays in use."""

    def __init__(self, find: FindContext, files: _Files, client: httpx.AsyncClient, attended: bool) -> None:
        self.problem: Exception | None = files.problem
        """Why the credentials in use may be old."""
        self._find = find
        self._attended = attended
        self._files = files
        self._settings, self._client = files.settings, client
        self._issued: Issued | None = None
        self._users = Counter({client: 0})
        """The open clients, each with its requests under way. One that was replaced lasts until those end."""
        self._reading: asyncio.Task[None] | None = None
        self._issuing: asyncio.Task[None] | None = None
        self._reread_at = asyncio.get_running_loop().time() + REREAD_AFTER
        self._lock = asyncio.Lock()

    @property
    def context(self) -> KubeContext:
        return self._files.context

    @property
    def server(self) -> str:
        """Where requests go, with no password in it."""
        server = str(self._client.base_url.copy_with(username=None, password=None)).rstrip("/")
        proxy = self._settings.cluster.proxy_url.rpartition("@")[2]
        return f"{server} through the proxy {proxy}" if proxy else server

    @asynccontextmanager
    async def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        content: bytes | None,
        timeout: httpx.Timeout,
        headers: Mapping[str, str] = EMPTY,
    ) -> AsyncIterator[httpx.Response]:
        """After a 401, or a failure to connect, it reads the credentials again, and tries once more if they are new."""

        async def send(access: _Access) -> httpx.Response:
            self._users[access.client] += 1
            stack.push_async_callback(self._release, access.client)
            extensions = {"sni_hostname": access.server_name} if access.server_name else {}
            request = access.client.build_request(
                method,
                path,
                params=query,
                content=content,
                headers=access.headers,
                timeout=timeout,
                extensions=extensions,
            )
            request.headers.update(headers)
            return await stack.enter_async_context(aclosing(await access.client.send(request, stream=True)))

        async with AsyncExitStack() as stack:
            access, issued = await self._access(), self._issued
            try:
                response = await send(access)
            except httpx.ConnectError:
                await self._reread(_REREAD_TIMEOUT)
                if (renewed := await self._access()) == access:
                    raise
                response = await send(renewed)
            except (httpx.ReadError, httpx.RemoteProtocolError):  # The server may have closed an idle connection.
                if method != "GET":
                    raise
                response = await send(await self._access())
            if response.status_code == 401:
                await response.aread()
                if self._issued is issued:
                    self._issued = None
                await self._reread(CREDENTIALS_TIMEOUT)
                if (renewed := await self._access()) != access:
                    response = await send(renewed)
            yield response

    async def close(self) -> None:
        await stop(*filter(None, [self._reading, self._issuing]))
        for client in list(self._users):
            await client.aclose()

    async def _access(self) -> _Access:
        if self._files.problem or asyncio.get_running_loop().time() >= self._reread_at:
            await self._reread(_REREAD_TIMEOUT)
        if self._files.problem:
            raise ConfigError(str(self._files.problem))
        if self._issued and self._issued.has_expired:
            self._issued = None
        while self._files.plugin and not self._issued:
            await self._issue(self._files.plugin)
        authorization = self._issued.authorization if self._issued else self._files.authorization
        headers = [(b"Authorization", authorization)] if authorization else []
        return _Access(self._client, headers + impersonation(self.context.user), self._settings.cluster.tls_server_name)

    async def _reread(self, patience: float) -> None:
        self._reread_at = asyncio.get_running_loop().time() + REREAD_AFTER
        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(self._take_files())
        if not (await asyncio.wait([self._reading], timeout=patience))[0]:
            self._warn(ConfigError(f"{self.context}: reading it, or a file that it names, takes long"))

    async def _take_files(self) -> None:
        try:
            # The context that we began with, so that `kubectl config use-context` moves no running process.
            files = await in_daemon_thread(partial(_read, self._find, self.context.name, self._attended), _THREAD)
            problem = files.problem
            if problem and not self._files.problem:
                files = replace(files, authorization=self._files.authorization, problem=None)
            async with self._lock:
                await self._adopt(files, self._issued if files.plugin == self._files.plugin else None)
        except Exception as error:  # Files are replaced one by one, and descriptors run out.
            self._warn(error)
            return
        if problem:
            self._warn(problem)
        else:
            self.problem = None

    async def _issue(self, plugin: ExecPlugin) -> None:
        """Requests share one run of the plugin, which outlasts those that give up."""

        async def run() -> None:
            issued = await plugin.issue()
            async with self._lock:
                await self._adopt(self._files, issued if self._files.plugin else None)

        if not self._issuing or self._issuing.done():
            self._issuing = asyncio.create_task(run())
            self._issuing.add_done_callback(lambda task: task.cancelled() or task.exception())
        issuing = self._issuing
        if not (await asyncio.wait([issuing], timeout=None if self._attended else CREDENTIALS_TIMEOUT))[0]:
            raise TimeoutError(f"the exec plugin {plugin.settings.command!r} has not answered yet")
        issuing.result()

    async def _adopt(self, files: _Files, issued: Issued | None) -> None:
        settings = replace(files.settings, key_pair=issued.key_pair) if issued and issued.key_pair else files.settings
        old = self._client
        if settings != self._settings:
            self._client = await in_daemon_thread(partial(make_client, settings), _THREAD)
            self._users[self._client] = 0
        for note in files.context.notes:
            if note not in self.context.notes:
                log.warning(printable(note))
        self._files, self._settings, self._issued = files, settings, issued
        await self._close_if_unused(old)

    async def _release(self, client: httpx.AsyncClient) -> None:
        self._users[client] -= 1
        await self._close_if_unused(client)

    async def _close_if_unused(self, client: httpx.AsyncClient) -> None:
        if client is not self._client and not self._users[client]:
            del self._users[client]
            await client.aclose()

    def _warn(self, problem: Exception) -> None:
        if str(problem) != str(self.problem):
            log.warning("%s; the credentials that were read before stay in use", printable(describe(problem)))
        self.problem = problem


@asynccontextmanager
async def open_session(find: FindContext, source: object, *, attended: bool) -> AsyncIterator[Session]:
    """Reads the credentials, or raises `ConfigError`. `attended` says that a person is at the terminal."""

    def start() -> tuple[_Files, httpx.AsyncClient]:
        files = _read(find, None, attended)
        return files, make_client(files.settings)

    try:
        async with asyncio.timeout(CREDENTIALS_TIMEOUT):
            files, client = await in_daemon_thread(start, _THREAD)
    except TimeoutError:
        problem = f"reading it, or a file that it names, has not ended in {CREDENTIALS_TIMEOUT:g} s"
        raise ConfigError(f"{source}: {problem}; look for a pipe, or a dead mount") from None
    session = Session(find, files, client, attended)
    try:
        yield session
    finally:
        await session.close()


def _read(find: FindContext, name: str | None, attended: bool) -> _Files:
    context = find(name)
    settings = ClientSettings(context.cluster, read_authority(context), read_key_pair(context), context.source)
    plugin = ExecPlugin.find(context, settings.authority, attended=attended)
    try:
        return _Files(context, settings, plugin, read_authorization(context), None)
    except ConfigError as error:
        return _Files(context, settings, plugin, None, error)
