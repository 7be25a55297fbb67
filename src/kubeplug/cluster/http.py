"""A real API server."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2 as httpx
import msgspec
from lightkube.core.exceptions import ConfigError as ClientConfigError

from kubeplug.cluster import api
from kubeplug.cluster.api import ApiError, Change, Fields, Kind, Listing, Object
from kubeplug.cluster.credentials import Context, make_client
from kubeplug.cluster.versions import from_version, to_version
from kubeplug.errors import ConfigError, describe

logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs every request as information.
logging.getLogger("httpcore2").setLevel(logging.INFO)

T = TypeVar("T")

_TIMEOUT = 10.0
_PAGE_SIZE, _PAGE_TIMEOUT = 500, 60.0
_PAGE_RETRIES, _LONGEST_PAUSE = 10, 10
_WATCH_SECONDS = 300, 600
_METHODS = {"create": "POST", "update": "PUT", "delete": "DELETE", "deletecollection": "DELETE"}
_ERRORS: dict[int, type[ApiError]] = {404: api.NotFound, 409: api.Conflict, 410: api.Expired, 429: api.Unavailable}


@dataclass(frozen=True)
class _Request:
    verb: str
    kind: Kind
    namespace: str | None = None
    name: str | None = None
    body: Object | None = None
    query: Mapping[str, str] = field(default_factory=dict)
    subresource: str = ""
    timeout: float = _TIMEOUT

    def path(self, version: str) -> str:
        parts = ["apis", self.kind.group] if self.kind.group else ["api"]
        parts.append(version)
        if self.kind.namespaced and self.namespace is not None:
            parts += ["namespaces", self.namespace]
        parts += [self.kind.plural, *([] if self.name is None else [self.name]), *filter(None, [self.subresource])]
        if any(part in ("", ".", "..") or "/" in part or "%" in part for part in parts):
            raise api.NotFound(f"cannot {self}: nothing can have that name")
        return "/" + "/".join(quote(part, safe="") for part in parts)

    def __str__(self) -> str:
        name = "/".join(filter(None, [self.namespace, self.name]))
        return f"{self.verb} {self.kind}" + (f" {name!r}" if self.name is not None else "")


class _Page(msgspec.Struct):
    """Its items are decoded one by one. All at once takes six times as long, mostly in the garbage collector."""

    items: list[msgspec.Raw] | None = None
    metadata: Object = {}


class HttpCluster:
    """Implements `Cluster` and `Browser`. Made by `connect` and `browse`."""

    def __init__(self, kubeconfig: Path | Context | None, requests: Counter[tuple[str, str, str]]) -> None:
        self._requests = requests
        self._kubeconfig = kubeconfig
        self._client = make_client(kubeconfig)
        self._versions: dict[Kind, str] = {}

    async def get(self, kind: Kind, name: str, *, namespace: str | None = None) -> Object:
        return from_version(kind, *await self._call(_Request("get", kind, namespace, name)))

    async def list(self, kind: Kind, *, namespace: str | None = None, fields: Fields | None = None) -> Listing:
        version, reply = await self._call(_Request("list", kind, namespace, query=_selector(fields)))
        items = [from_version(kind, version, item) for item in reply.get("items") or ()]
        return Listing(items, reply["metadata"]["resourceVersion"])

    async def each(
        self, kind: Kind, *, namespace: str | None = None, fields: Fields | None = None
    ) -> AsyncIterator[Object]:
        query = _selector(fields) | {"limit": str(_PAGE_SIZE)}
        while True:
            version, page = await self._page(kind, namespace, query)
            for item in page.items or ():
                yield from_version(kind, version, _decode(item))
            if not (token := page.metadata.get("continue")):
                return
            query["continue"] = token

    async def _page(self, kind: Kind, namespace: str | None, query: dict[str, str]) -> tuple[str, _Page]:
        request = _Request("list", kind, namespace, query=query, timeout=_PAGE_TIMEOUT)
        for _ in range(_PAGE_RETRIES):
            try:
                return await self._fetch(request, _Page)
            except api.Expired as error:
                if not error.continuation:
                    raise
                query["continue"] = error.continuation
            except api.Unavailable as error:
                if error.retry_after is None:
                    raise
                await asyncio.sleep(min(error.retry_after, _LONGEST_PAUSE))
        return await self._fetch(request, _Page)

    async def watch(
        self, kind: Kind, version: str, *, namespace: str | None = None, fields: Fields | None = None
    ) -> AsyncGenerator[Change, None]:
        seconds = random.randint(*_WATCH_SECONDS)
        query = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "1", "timeoutSeconds": str(seconds)}
        request = _Request("watch", kind, namespace, query=query | _selector(fields), timeout=seconds + _TIMEOUT)
        with self._counting(request), self._translating(request):
            api_version, response = await self._open(request)
        with self._translating(request):
            chunks: Any = response.aiter_bytes()
            async with aclosing(response), aclosing(chunks):
                pending = b""
                async for chunk in chunks:
                    *lines, pending = (pending + chunk).split(b"\n")
                    for event in map(_decode, filter(None, lines)):
                        if event["type"] == "ERROR":
                            raise _refusal(request, event["object"].get("code", 500), event["object"])
                        yield Change(event["type"], from_version(kind, api_version, event["object"]))

    async def create(self, kind: Kind, body: Object, *, dry_run: bool = False) -> Object:
        query = {"dryRun": "All"} if dry_run else {}
        request = _Request("create", kind, body["metadata"].get("namespace"), body=body, query=query)
        return from_version(kind, *await self._call(request))

    async def update(self, kind: Kind, body: Object) -> Object:
        return await self._replace(kind, body, "")

    async def update_status(self, kind: Kind, body: Object) -> Object:
        return await self._replace(kind, body, "status")

    async def delete(
        self, kind: Kind, name: str, *, namespace: str | None = None, preconditions: Mapping[str, str] | None = None
    ) -> None:
        await self._call(_Request("delete", kind, namespace, name, {"preconditions": dict(preconditions or {})}))

    async def delete_all(self, kind: Kind, *, namespace: str | None = None, fields: Fields | None = None) -> None:
        await self._call(_Request("deletecollection", kind, namespace, query=_selector(fields)))

    async def _replace(self, kind: Kind, body: Object, subresource: str) -> Object:
        metadata = body["metadata"]
        request = _Request("update", kind, metadata.get("namespace"), metadata["name"], body, subresource=subresource)
        return from_version(kind, *await self._call(request))

    async def _call(self, request: _Request) -> tuple[str, Object]:
        return await self._fetch(request, Object)

    async def _fetch(self, request: _Request, shape: type[T]) -> tuple[str, T]:
        with self._counting(request), self._translating(request):
            version, response = await self._open(request)
            async with aclosing(response):
                return version, msgspec.json.decode(await response.aread(), type=shape)

    async def _open(self, request: _Request, *, may_reload: bool = True) -> tuple[str, httpx.Response]:
        """Tries the version that worked last and then the others, since an upgrade can add and remove them."""
        kind, client = request.kind, self._client
        for version in sorted(kind.versions, key=lambda version: version != self._versions.get(kind)):
            response = await _send(client, self._build(request, version))
            if response.is_success:
                self._versions[kind] = version
                return version, response
            async with aclosing(response):
                status = _status(await response.aread())
            if response.status_code == 401 and may_reload:
                await self._reload_credentials(client)
                return await self._open(request, may_reload=False)
            # A missing object is named in the details. A missing version is not.
            if response.status_code != 404 or (status.get("details") or {}).get("name"):
                raise _refusal(request, response.status_code, status, response.headers.get("Retry-After", ""))
        raise api.NotServed(
            f"cannot {request}: the API server has none of {', '.join(map(kind.api_version, kind.versions))}; "
            "DRA needs Kubernetes 1.34, or 1.32 with the DynamicResourceAllocation feature gate and its API on"
        )

    def _build(self, request: _Request, version: str) -> httpx.Request:
        body = request.body
        if body is not None and request.verb != "delete":
            body = to_version(request.kind, version, body)
        return self._client.build_request(
            _METHODS.get(request.verb, "GET"),
            request.path(version),
            params=request.query,
            content=None if body is None else msgspec.json.encode(body),
            timeout=httpx.Timeout(_TIMEOUT, read=request.timeout),
        )

    async def _reload_credentials(self, refused: httpx.AsyncClient) -> None:
        """Tokens and client certificates are rotated on disk."""
        if self._client is refused:
            self._client = make_client(self._kubeconfig)
            await refused.aclose()

    @contextmanager
    def _counting(self, request: _Request) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self._requests[request.verb, request.kind.name, type(error).__name__] += 1
            raise
        self._requests[request.verb, request.kind.name, "ok"] += 1

    @contextmanager
    def _translating(self, request: _Request) -> Iterator[None]:
        try:
            yield
        except (ConfigError, ClientConfigError) as error:
            raise api.Forbidden(f"cannot {request}: {error}") from error
        except ApiError:
            raise
        except Exception as error:  # Sockets, TLS, credential helpers, and proxies that answer in the server's place.
            raise api.Unavailable(
                f"cannot {request}: no usable answer from {self._client.base_url} ({describe(error)})"
            ) from error


async def _send(client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
    """A token that cannot be sent, as from a file read in mid-write, counts as refused, and so is read again."""
    try:
        return await client.send(request, stream=True)
    except httpx.LocalProtocolError:  # Its text would quote the token.
        return httpx.Response(401, json={"message": "the token is empty, or has a line break in it"})


def _selector(fields: Fields | None) -> dict[str, str]:
    escapes = {ord(char): "\\" + char for char in "\\,="}
    terms = [f"{key}={value.translate(escapes)}" for key, value in (fields or {}).items()]
    return {"fieldSelector": ",".join(terms)} if terms else {}


def _decode(content: bytes | msgspec.Raw) -> Object:
    return msgspec.json.decode(content, type=Object)


def _status(content: bytes) -> Object:
    try:
        return _decode(content)
    except msgspec.DecodeError:
        return {"message": content[:200].decode(errors="replace").strip()}


def _refusal(request: _Request, code: int, status: Object, retry_after: str = "") -> ApiError:
    text = f"cannot {request}: {status.get('message') or f'HTTP status {code}'}"
    if code == 401:
        return api.Forbidden(f"{text}; the API server does not accept our credentials, so renew them")
    if code == 403:
        resource = "/".join(filter(None, [request.kind.plural, request.subresource]))
        rule = f"the verb {request.verb!r} on {resource!r} in the API group {request.kind.group!r}"
        return api.Forbidden(f"{text}; our ClusterRole needs {rule}", rule)
    if code == 422:
        causes = (status.get("details") or {}).get("causes") or ()
        return api.Invalid(
            text, [(cause.get("field", "").replace(".basic.", "."), cause.get("message", "")) for cause in causes]
        )
    error = (api.Unavailable if code >= 500 else _ERRORS.get(code, ApiError))(text)
    if isinstance(error, api.Expired):
        error.continuation = (status.get("metadata") or {}).get("continue", "")
    if isinstance(error, api.Unavailable) and retry_after.isdecimal():
        error.retry_after = int(retry_after)
    return error


@asynccontextmanager
async def connect(
    kubeconfig: Path | None, requests: Counter[tuple[str, str, str]] | None = None
) -> AsyncIterator[api.Cluster]:
    """Reads the credentials, or raises `ConfigError`. It does not wait for the server.

    `requests` counts by verb, kind and result.
    """
    cluster = HttpCluster(kubeconfig, Counter() if requests is None else requests)
    try:
        yield cluster
    finally:
        await cluster._client.aclose()


@asynccontextmanager
async def browse(context: Context) -> AsyncIterator[api.Browser]:
    """As `connect`, for a person's context."""
    cluster = HttpCluster(context, Counter())
    try:
        yield cluster
    finally:
        await cluster._client.aclose()
