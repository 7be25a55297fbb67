"""A real API server."""

import logging
import random
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2 as httpx
import msgspec

from kubeplug.cluster import api
from kubeplug.cluster.api import ApiError, Change, Fields, Kind, Listing, Object
from kubeplug.cluster.busy import LONGEST_PAUSE, Pauses
from kubeplug.cluster.contexts import KubeContext, given_context
from kubeplug.cluster.session import Session, open_session
from kubeplug.cluster.versions import from_version, to_version
from kubeplug.errors import ConfigError, describe
from kubeplug.model.text import printable

log = logging.getLogger(__name__)
logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs every request as information.
logging.getLogger("httpcore2").setLevel(logging.INFO)

T = TypeVar("T")

_TIMEOUT = 10.0
_PAGE_SIZE, _PAGE_TIMEOUT = 500, 60.0
_PAGE_RETRIES = 10
_BUSY_TIMEOUT, _BUSY_TIMEOUT_FOR_A_PERSON = 10.0, 120.0
"""How long one request waits for a busy server."""
_MOST_LOG_BYTES = 2**20
_WATCH_SECONDS = 300, 600
_PROTOBUF = "application/vnd.kubernetes.protobuf"
_METHODS = {"create": "POST", "update": "PUT", "patch": "PATCH", "delete": "DELETE", "deletecollection": "DELETE"}
_ERRORS: dict[int, type[ApiError]] = {404: api.NotFound, 409: api.Conflict, 410: api.Expired, 429: api.Unavailable}


@dataclass(frozen=True)
class _Request:
    verb: str
    kind: Kind
    namespace: str | None = None
    name: str | None = None
    body: Object | Sequence[Object] | bytes | None = None
    query: Mapping[str, str] = field(default_factory=dict)
    subresource: str = ""
    timeout: float = _TIMEOUT
    headers: Mapping[str, str] = field(default_factory=dict)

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
    """Implements `Cluster` and `Operator`. Made by `connect` and `browse`."""

    def __init__(self, session: Session, patience: float, requests: Counter[tuple[str, str, str]]) -> None:
        self._session = session
        self._pauses = Pauses(patience)
        self._requests = requests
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
        return await self._fetch(request, _Page)

    async def watch(
        self, kind: Kind, version: str, *, namespace: str | None = None, fields: Fields | None = None
    ) -> AsyncGenerator[Change, None]:
        seconds = random.randint(*_WATCH_SECONDS)
        query = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "1", "timeoutSeconds": str(seconds)}
        request = _Request("watch", kind, namespace, query=query | _selector(fields), timeout=seconds + _TIMEOUT)
        async with AsyncExitStack() as stack:

            async def start() -> tuple[str, httpx.Response]:
                with self._counting(request), self._translating(request):
                    return await stack.enter_async_context(self._open(request))

            api_version, response = await self._pauses.retry((request.verb, kind), start)
            with self._translating(request):
                chunks: Any = response.aiter_bytes()
                pending = b""
                async for chunk in await stack.enter_async_context(aclosing(chunks)):
                    *lines, pending = (pending + chunk).split(b"\n")
                    for event in map(_decode, filter(None, lines)):
                        if event["type"] == "ERROR":
                            raise self._watch_error(request, event["object"])
                        yield Change(event["type"], from_version(kind, api_version, event["object"]))

    def _watch_error(self, request: _Request, status: Object) -> ApiError:
        retry_after = str((status.get("details") or {}).get("retryAfterSeconds", ""))
        if isinstance(error := _refusal(request, status.get("code", 500), status, retry_after), api.Unavailable):
            self._pauses.note((request.verb, request.kind), error)
        return error

    async def create(self, kind: Kind, body: Object, *, dry_run: bool = False) -> Object:
        query = {"dryRun": "All"} if dry_run else {}
        request = _Request("create", kind, body["metadata"].get("namespace"), body=body, query=query)
        return from_version(kind, *await self._call(request))

    async def update(self, kind: Kind, body: Object) -> Object:
        return await self._replace(kind, body, "")

    async def update_status(self, kind: Kind, body: Object) -> Object:
        return await self._replace(kind, body, "status")

    async def patch(
        self,
        kind: Kind,
        name: str,
        change: Object | Sequence[Object],
        *,
        namespace: str | None = None,
        subresource: str = "",
    ) -> Object:
        request = _Request("patch", kind, namespace, name, change, subresource=subresource)
        return from_version(kind, *await self._call(request))

    async def get_protobuf(self, kind: Kind, name: str, *, namespace: str | None = None) -> bytes:
        request = _Request("get", kind, namespace, name, headers={"Accept": f"{_PROTOBUF}, application/json"})

        async def read(_: str, response: httpx.Response) -> bytes:
            if not response.headers.get("Content-Type", "").startswith(_PROTOBUF):
                raise api.NotServed(f"cannot {request} as protobuf: a proxy on the way must let {_PROTOBUF} by")
            return await response.aread()

        try:
            return await self._exchange(request, read)
        except (api.Forbidden, api.NotServed):
            await self.get(kind, name, namespace=namespace)  # A refusal is protobuf too, so ask for it in JSON.
            raise

    async def update_status_protobuf(
        self, kind: Kind, name: str, content: bytes, *, namespace: str | None = None
    ) -> Object:
        headers = {"Content-Type": _PROTOBUF}
        request = _Request("update", kind, namespace, name, content, subresource="status", headers=headers)
        return from_version(kind, *await self._call(request))

    async def delete(
        self, kind: Kind, name: str, *, namespace: str | None = None, preconditions: Mapping[str, str] | None = None
    ) -> None:
        await self._call(_Request("delete", kind, namespace, name, {"preconditions": dict(preconditions or {})}))

    async def delete_all(self, kind: Kind, *, namespace: str | None = None, fields: Fields | None = None) -> None:
        await self._call(_Request("deletecollection", kind, namespace, query=_selector(fields)))

    async def log(self, pod: str, *, namespace: str, container: str, last_lines: int | None = None) -> str:
        query = {"container": container, "limitBytes": str(_MOST_LOG_BYTES)}
        query |= {"tailLines": str(last_lines)} if last_lines else {}
        request = _Request("get", api.PODS, namespace, pod, query=query, subresource="log")
        return (await self._exchange(request, lambda _, response: response.aread())).decode(errors="replace")

    async def _replace(self, kind: Kind, body: Object, subresource: str) -> Object:
        metadata = body["metadata"]
        request = _Request("update", kind, metadata.get("namespace"), metadata["name"], body, subresource=subresource)
        return from_version(kind, *await self._call(request))

    async def _call(self, request: _Request) -> tuple[str, Object]:
        return await self._fetch(request, Object)

    async def _fetch(self, request: _Request, shape: type[T]) -> tuple[str, T]:
        async def read(version: str, response: httpx.Response) -> tuple[str, T]:
            return version, msgspec.json.decode(await response.aread(), type=shape)

        return await self._exchange(request, read)

    async def _exchange(self, request: _Request, read: Callable[[str, httpx.Response], Awaitable[T]]) -> T:
        """Sends a request, again if a busy server asks for that. `read` gets the API's version and the response."""

        async def attempt() -> T:
            with self._counting(request), self._translating(request):
                async with self._open(request) as (version, response):
                    return await read(version, response)

        return await self._pauses.retry((request.verb, request.kind), attempt)

    @asynccontextmanager
    async def _open(self, request: _Request) -> AsyncIterator[tuple[str, httpx.Response]]:
        """Tries the version that worked last and then the others, since an upgrade can add and remove them."""
        kind = request.kind
        for version in sorted(kind.versions, key=lambda version: version != self._versions.get(kind)):
            async with self._send(request, version) as response:
                if response.is_success:
                    self._versions[kind] = version
                    yield version, response
                    return
                status = _status(await response.aread())
            if response.status_code == 401 and self._session.problem:
                status["message"] = f"our credentials are refused, and {describe(self._session.problem)}"
            # A missing object is named in the details. A missing version is not.
            if response.status_code != 404 or (status.get("details") or {}).get("name"):
                raise _refusal(request, response.status_code, status, response.headers.get("Retry-After", ""))
        raise api.NotServed(
            f"cannot {request}: the API server has none of {', '.join(map(kind.api_version, kind.versions))}; "
            "DRA needs Kubernetes 1.34, or 1.32 with the DynamicResourceAllocation feature gate and its API on"
        )

    def _send(self, request: _Request, version: str) -> AbstractAsyncContextManager[httpx.Response]:
        body, headers = request.body, dict(request.headers)
        if request.verb == "patch":
            headers["Content-Type"] = f"application/{'merge' if isinstance(body, dict) else 'json'}-patch+json"
        elif isinstance(body, dict) and request.verb != "delete":
            body = to_version(request.kind, version, body)
        return self._session.request(
            _METHODS.get(request.verb, "GET"),
            request.path(version),
            request.query,
            body if body is None or isinstance(body, bytes) else msgspec.json.encode(body),
            httpx.Timeout(_TIMEOUT, read=request.timeout),
            headers,
        )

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
        except ConfigError as error:
            raise api.Forbidden(f"cannot {request}: {error}") from error
        except ApiError:
            raise
        except Exception as error:  # Sockets, TLS, exec plugins, and proxies that answer in the server's place.
            text = f"cannot {request}: no usable answer from {self._session.server} ({describe(error)})"
            if "CERTIFICATE_VERIFY_FAILED" in text:
                text += f"; check the clock, and the CA and the server's name in {self._session.context}"
            raise api.Unavailable(text) from error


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
        return _forbidden(request, text, str(status.get("message") or f"HTTP status {code}"))
    if code == 422:
        causes = (status.get("details") or {}).get("causes") or ()
        return api.Invalid(
            text, [(cause.get("field", "").replace(".basic.", "."), cause.get("message", "")) for cause in causes]
        )
    error = (api.Unavailable if code >= 500 else _ERRORS.get(code, ApiError))(text)
    if isinstance(error, api.Expired):
        error.continuation = (status.get("metadata") or {}).get("continue", "")
    if isinstance(error, api.Unavailable) and retry_after.isdecimal():
        error.retry_after = int(min(float(retry_after), LONGEST_PAUSE))
    return error


def _forbidden(request: _Request, text: str, reason: str) -> api.Forbidden:
    """Admission, quotas, impersonation and proxies also answer 403. Only the authorizer's words ask for a rule."""
    resource = "/".join(filter(None, [request.kind.plural, request.subresource]))
    if f'cannot {request.verb} resource "{resource}"' not in reason:
        return api.Forbidden(text, reason=reason)
    rule = f"the verb {request.verb!r} on {resource!r} in the API group {request.kind.group!r}"
    return api.Forbidden(f"{text}; our ClusterRole needs {rule}", rule, reason)


@asynccontextmanager
async def connect(
    kubeconfig: Path | None, requests: Counter[tuple[str, str, str]] | None = None
) -> AsyncIterator[api.Cluster]:
    """Reads the credentials, or raises `ConfigError`. It does not wait for the server.

    `requests` counts by verb, kind and result.
    """
    source = kubeconfig or "the pod's service account"
    async with open_session(partial(given_context, kubeconfig), source, attended=False) as session:
        _tell_notes(session.context)
        yield HttpCluster(session, _BUSY_TIMEOUT, Counter() if requests is None else requests)


@asynccontextmanager
async def browse(context: KubeContext, *, attended: bool = True) -> AsyncIterator[api.Operator]:
    """As `connect`, for a person's context. Unless `attended`, nothing is printed, and nothing is asked."""
    async with open_session(lambda _: context, context, attended=attended) as session:
        if attended:
            _tell_notes(context)
        yield HttpCluster(session, _BUSY_TIMEOUT_FOR_A_PERSON, Counter())


def _tell_notes(context: KubeContext) -> None:
    for note in context.notes:
        log.warning(printable(note))
