"""Finds the API server, and makes an HTTP client that it accepts."""

import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

import httpx2 as httpx
import yaml
from lightkube.config.client_adapter import user_auth, verify_cluster
from lightkube.config.kubeconfig import KubeConfig, SingleConfig
from lightkube.config.models import User
from lightkube.core.exceptions import ConfigError as ClientConfigError

from kubeplug.errors import ConfigError, describe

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
class Context:
    """What `contexts.find_context` chose from a person's kubeconfig files."""

    config: SingleConfig = field(repr=False)
    source: str
    proxy: str | None = None

    @property
    def namespace(self) -> str:
        return self.config.namespace

    def __str__(self) -> str:
        return self.source


def make_client(kubeconfig: Path | Context | None) -> httpx.AsyncClient:
    """Uses the pod's service account if there is no `kubeconfig`, and never looks for `~/.kube/config` or a proxy."""
    if kubeconfig is None and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise ConfigError("DRA needs the API server; pass --kubeconfig, or run in a pod with a service account")
    try:
        config = kubeconfig.config if isinstance(kubeconfig, Context) else _read(kubeconfig)
        user = config.user or User()
        if user.token_file:
            user.token_file = os.fspath(config.abs_file(user.token_file))
        transport = httpx.AsyncHTTPTransport(
            verify=verify_cluster(config.cluster, user, config.abs_file, trust_env=False),
            socket_options=_KEEPALIVE,
            proxy=kubeconfig.proxy if isinstance(kubeconfig, Context) else None,
        )
        if not config.cluster.server.startswith(("https://", "http://")):
            raise ValueError(f"the server {config.cluster.server!r} must start with https://")
        return httpx.AsyncClient(
            base_url=config.cluster.server,
            auth=user_auth(user),
            transport=transport,
            trust_env=False,
            headers={"User-Agent": "kubeplug", "Accept": "application/json", "Content-Type": "application/json"},
        )
    except Exception as error:  # The client library lets a malformed file raise almost anything.
        if kubeconfig is None:
            fix = "set automountServiceAccountToken: true, or pass --kubeconfig"
            raise ConfigError(f"cannot use the pod's service account: {_explain(error)}; {fix}") from error
        raise unusable(kubeconfig, error) from error


def unusable(kubeconfig: object, error: Exception) -> ConfigError:
    fix = "check it with 'kubectl --kubeconfig FILE version'"
    return ConfigError(f"{kubeconfig}: not a usable kubeconfig: {_explain(error)}; {fix}")


def _read(kubeconfig: Path | None) -> SingleConfig:
    config = (KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_service_account()).get()
    assert config is not None
    return config


def _explain(error: Exception) -> str:
    if isinstance(error, yaml.YAMLError):  # Its text quotes the file, which holds secrets.
        mark = getattr(error, "problem_mark", None)
        return f"line {mark.line + 1} is not valid YAML" if mark else "it is not YAML"
    if isinstance(error, KeyError):
        return f"{error} is missing"
    if isinstance(error, AttributeError | TypeError):
        return "it needs clusters, contexts and a current-context"
    if isinstance(error, OSError):
        return f"cannot read it, or a certificate that it names: {error.strerror}"
    return str(error) if isinstance(error, ClientConfigError | ValueError) else describe(error)
