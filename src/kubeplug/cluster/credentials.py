"""What a context's files hold at one moment, and what of that goes into each request."""

import base64
import os
from dataclasses import dataclass, field
from urllib.parse import quote

from kubeplug.cluster.contexts import KubeContext
from kubeplug.cluster.kubeconfig import UserEntry, read_file
from kubeplug.errors import ConfigError


@dataclass(frozen=True)
class KeyPair:
    certificate: bytes
    key: bytes = field(repr=False)


def read_authority(context: KubeContext) -> bytes | None:
    """None means the system's CAs."""
    file, data = context.cluster.certificate_authority, context.cluster.certificate_authority_data
    return _content(context, "certificate-authority", file, "" if file else data)


def read_key_pair(context: KubeContext) -> KeyPair | None:
    user = context.user
    certificate = _content(context, "client-certificate", user.client_certificate, user.client_certificate_data)
    if certificate is None:
        return None
    return KeyPair(certificate, _content(context, "client-key", user.client_key, user.client_key_data) or certificate)


def read_authorization(context: KubeContext) -> bytes | None:
    """The header's value, unless that is for an exec plugin to give."""
    user = context.user
    if user.token_file and (not user.token or os.path.exists(user.token_file)):
        return bearer(_content(context, "tokenFile", user.token_file, "") or b"", user.token_file)
    if user.token:
        return bearer(user.token.encode(errors="replace"), context.source)
    if user.username and not user.exec:
        return b"Basic " + base64.b64encode(f"{user.username}:{user.password}".encode(errors="replace"))
    return None


def bearer(token: bytes, source: str) -> bytes:
    if not (token := token.strip()) or min(token) < ord(" "):
        raise ConfigError(f"{source}: the token is empty, or has a line break in it; write it again")
    return b"Bearer " + token


def impersonation(user: UserEntry) -> list[tuple[bytes, bytes]]:
    extra = user.as_user_extra
    headers = [("User", user.as_user), ("Uid", user.as_uid), *(("Group", group) for group in user.as_groups)]
    headers += [(f"Extra-{quote(key, safe='')}", value) for key, values in extra.items() for value in values]
    return [(f"Impersonate-{name}".encode(), value.strip().encode()) for name, value in headers if value]


def _content(context: KubeContext, key: str, file: str, data: str) -> bytes | None:
    try:
        return base64.b64decode(data) if data else read_file(file) if file else None
    except ValueError:
        raise ConfigError(f"{context}: {key}-data is not base64; encode the PEM file with 'base64 -w0'") from None
    except ConfigError as error:
        raise ConfigError(f"{context}: {key}: {error}") from error
