"""Makes an HTTP client that trusts what Go would trust."""

import os
import socket
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx2 as httpx

from kubeplug.cluster.credentials import KeyPair
from kubeplug.cluster.kubeconfig import ClusterEntry
from kubeplug.errors import ConfigError

# A watch is silent for minutes, so only the kernel can tell that its server has gone without a word.
_KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}.items()
        if hasattr(socket, name)  # macOS, where `why` may run, lacks the first.
    ),
]


@dataclass(frozen=True)
class ClientSettings:
    """All that a connection depends on. While it stays equal, a client may be kept."""

    cluster: ClusterEntry
    authority: bytes | None
    key_pair: KeyPair | None
    source: str = field(compare=False)


def make_client(settings: ClientSettings) -> httpx.AsyncClient:
    """Raises `ConfigError`. It may read the system's CAs, so it belongs on a thread."""
    try:
        if not (server := httpx.URL(settings.cluster.server)).host:
            raise ValueError
    except (httpx.InvalidURL, ValueError):
        raise ConfigError(f"{settings.source}: the server is not a URL; write https://HOST:PORT") from None
    try:
        transport = httpx.AsyncHTTPTransport(verify=_tls(settings), socket_options=_KEEPALIVE, proxy=_proxy(settings))
    except ImportError:
        raise ConfigError(f"{settings.source}: a socks5 proxy-url needs the package socksio; install it") from None
    headers = {"User-Agent": "kubeplug", "Accept": "application/json", "Content-Type": "application/json"}
    if settings.cluster.disable_compression:
        headers["Accept-Encoding"] = "identity"
    return httpx.AsyncClient(base_url=server, transport=transport, trust_env=False, headers=headers)


def _tls(settings: ClientSettings) -> ssl.SSLContext:
    if settings.cluster.server.startswith("http://"):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if settings.authority is not None:
        context = _trusting(settings, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    else:
        context = _trusting(settings, httpx.create_ssl_context(verify=not settings.cluster.insecure_skip_tls_verify))
    if pair := settings.key_pair:
        try:
            with _unnamed_file(pair.certificate) as certificate, _unnamed_file(pair.key) as key:
                context.load_cert_chain(certificate, key, password="")  # Or OpenSSL would ask at the terminal.
        except OSError as error:
            fix = "they must be PEM, belong together, and have no password"
            raise ConfigError(
                f"{settings.source}: cannot use the client certificate and key ({error}); {fix}"
            ) from error
    return context


def _trusting(settings: ClientSettings, context: ssl.SSLContext) -> ssl.SSLContext:
    """The chain and the name are checked. As in Go, any certificate that we were given may end the chain.

    From 3.13, Python also asks for extensions that many clusters' certificates lack, and Go does not.
    """
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    if settings.authority is not None:
        try:
            context.load_verify_locations(cadata=settings.authority.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            problem = f"certificate-authority {settings.cluster.certificate_authority or 'data'} holds no certificate"
            raise ConfigError(f"{settings.source}: {problem}; it must be PEM") from None
    return context


def _proxy(settings: ClientSettings) -> httpx.Proxy | None:
    if not (url := settings.cluster.proxy_url):
        return None
    tls = _trusting(settings, httpx.create_ssl_context()) if url.startswith("https://") else None
    try:
        return httpx.Proxy(url if "://" in url else f"http://{url}", ssl_context=tls)
    except (ValueError, httpx.InvalidURL):  # Its text may quote a password.
        fix = "write http://HOST:PORT, or https:// or socks5://"
        raise ConfigError(f"{settings.source}: proxy-url, or HTTPS_PROXY, is not a proxy's URL; {fix}") from None


@contextmanager
def _unnamed_file(content: bytes) -> Iterator[str]:
    """`ssl` takes a key only by path. This one is on no disk, except on macOS."""
    with open(os.memfd_create("pem"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"
