"""A kubeconfig, up to the client that it makes. No file that it names is opened, and nothing is run or sent."""

import json
import ssl
from unittest.mock import patch

import yaml

from kubeplug.cluster import credentials, transport
from kubeplug.cluster.contexts import given_context
from tests.fuzz.parser import parser, written

_CLUSTER = {"server": "https://api.cluster.test:6443", "tls-server-name": "a", "proxy-url": "http://me:a@proxy.test:1"}
_EXEC = {"apiVersion": "client.authentication.k8s.io/v1", "command": "bin/a", "env": [{"name": "A", "value": "b"}]}
_USERS = [
    {"token": "a", "as": "b", "as-uid": "1", "as-groups": ["c"], "as-user-extra": {"a/b": ["c"]}},
    {"username": "a", "password": "b", "client-certificate-data": "YQ==", "client-key-data": "Yg=="},
    {"exec": _EXEC, "tokenFile": "token", "client-certificate": "a.pem"},
]
_CONFIGS = [
    {
        "current-context": "a",
        "clusters": [{"name": "a", "cluster": _CLUSTER | {"certificate-authority-data": "YQ=="}}],
        "users": [{"name": "a", "user": user}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a", "namespace": "b"}}],
    }
    for user in _USERS
]
_WORDS = ["auth-provider", "extensions", "extension", "insecure-skip-tls-verify", "certificate-authority", "args"]
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@parser("kubeconfig.file", [*map(yaml.safe_dump, _CONFIGS), *map(json.dumps, _CONFIGS)], words=_WORDS)
def kubeconfig(content, directory):
    context = given_context(written(directory / "kubeconfig", content))
    with patch.object(credentials, "read_file", lambda _: b"a"), patch.object(transport, "_tls", lambda _: _TLS):
        authority, key_pair = credentials.read_authority(context), credentials.read_key_pair(context)
        credentials.read_authorization(context)
        credentials.impersonation(context.user)
        return transport.make_client(transport.ClientSettings(context.cluster, authority, key_pair, context.source))
