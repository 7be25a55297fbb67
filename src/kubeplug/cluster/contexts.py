"""Chooses a context from kubeconfig files, by kubectl's rules, or makes one of the pod's service account."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import yaml

from kubeplug.cluster.kubeconfig import ClusterEntry, ContextEntry, S, UserEntry, parse_entry, read_file
from kubeplug.cluster.proxies import proxy_variable
from kubeplug.errors import ConfigError
from kubeplug.model.text import name_some

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_SECTIONS = {"clusters": "cluster", "users": "user", "contexts": "context"}
_IN_POD = "the pod's service account"


@dataclass(frozen=True)
class KubeContext:
    source: str
    """Its files, for messages."""
    name: str
    namespace: str
    cluster: ClusterEntry
    user: UserEntry
    notes: tuple[str, ...] = ()
    """What it says that is unsafe, or has no effect."""

    def __str__(self) -> str:
        return self.source


def find_context(kubeconfig: Path | None, name: str | None) -> KubeContext:
    """A person's: from `kubeconfig`, else KUBECONFIG's files, else ~/.kube/config, else the pod's service account."""
    files = list(filter(os.path.exists, _candidates(kubeconfig)))
    in_pod = not (kubeconfig or name or os.environ.get("KUBECONFIG")) and "KUBERNETES_SERVICE_HOST" in os.environ
    if not files and not in_pod:
        places = " or ".join(_candidates(kubeconfig))
        raise ConfigError(f"there is no kubeconfig at {places}; pass --kubeconfig FILE, or set KUBECONFIG")
    context = _Files(files).choose(name, "pass --context with") if files else _service_account()
    if not context.cluster.proxy_url and (variable := proxy_variable(context.cluster.server)):
        return replace(context, cluster=msgspec.structs.replace(context.cluster, proxy_url=os.environ[variable]))
    return context


def given_context(kubeconfig: Path | None, name: str | None = None) -> KubeContext:
    """A server's: from `kubeconfig`, which may list files as KUBECONFIG does, else the pod's service account.

    It takes no proxy from the environment, since the one that a node or a pod inherits is for the internet.
    """
    if kubeconfig:
        listed = [os.path.expanduser(file) for file in (str(kubeconfig), *str(kubeconfig).split(os.pathsep))]
        if not (files := list(filter(os.path.exists, listed[:1])) or list(filter(os.path.exists, listed))):
            raise ConfigError(f"{kubeconfig}: the kubeconfig is not found; check --kubeconfig and KUBECONFIG")
        context = _Files(files).choose(name, "set current-context to")
    elif "KUBERNETES_SERVICE_HOST" in os.environ:
        context = _service_account()
    else:
        raise ConfigError("DRA needs the API server; pass --kubeconfig, or run in a pod with a service account")
    if not context.cluster.proxy_url and (variable := proxy_variable(context.cluster.server)):
        note = f"{variable} is not used for the API server; if it should be, set proxy-url in a kubeconfig"
        return replace(context, notes=(*context.notes, note))
    return context


def known_contexts(kubeconfig: Path | None) -> list[str]:
    return list(_Files(list(filter(os.path.exists, _candidates(kubeconfig)))).entries["context"])


def _candidates(kubeconfig: Path | None) -> list[str]:
    listed = [str(kubeconfig)] if kubeconfig else os.environ.get("KUBECONFIG", "").split(os.pathsep)
    return [os.path.expanduser(file) for file in list(filter(None, listed)) or ["~/.kube/config"]]


def _service_account() -> KubeContext:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    try:
        namespace = read_file(SERVICE_ACCOUNT / "namespace").decode(errors="replace").strip()
    except ConfigError as error:
        fix = "set automountServiceAccountToken: true, or pass --kubeconfig"
        raise ConfigError(f"cannot use {_IN_POD}: {error}; {fix}") from error
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = ClusterEntry(server=server, certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"))
    return KubeContext(_IN_POD, "default", namespace, cluster, UserEntry(token_file=str(SERVICE_ACCOUNT / "token")))


@dataclass
class _Found:
    file: Path
    bodies: list[Any] = field(default_factory=list)


def _parse(content: bytes) -> Any:
    """JSON is YAML, but for tabs, which PyYAML refuses."""
    try:
        return json.loads(content)
    except ValueError:
        return yaml.safe_load(content)


class _Files:
    """Kubeconfigs, merged: the first file to set something wins. Only the entries that are chosen are checked."""

    def __init__(self, files: Sequence[str]) -> None:
        self.entries: dict[str, dict[str, _Found]] = {section: {} for section in _SECTIONS.values()}
        self._source = os.pathsep.join(files)
        self._current: str = ""
        self._notes: list[str] = []
        for file in map(Path, dict.fromkeys(files)):
            try:
                self._add(file, _parse(read_file(file)) or {})
            except (yaml.YAMLError, RecursionError, ValueError, AttributeError, KeyError, TypeError) as error:
                fix = "check it with 'kubectl --kubeconfig FILE version'"
                raise ConfigError(f"{file}: not a usable kubeconfig: {_explain(error)}; {fix}") from None

    def _add(self, file: Path, document: Any) -> None:
        self._current = self._current or str(document.get("current-context") or "")
        for plural, section in _SECTIONS.items():
            for entry in document.get(plural) or ():
                if (found := self.entries[section].setdefault(str(entry["name"]), _Found(file))).file == file:
                    found.bodies.append(entry.get(section) or {})

    def choose(self, wanted: str | None, how_to_choose: str) -> KubeContext:
        name = wanted or self._current
        if name not in self.entries["context"]:
            problem = f"there is no context {name!r}" if name else "no context is current"
            known = name_some(sorted(self.entries["context"]), 10)
            fix = f"{how_to_choose} one of {known}" if known else "it needs clusters, contexts and a current-context"
            raise ConfigError(f"{self._source}: {problem}; {fix}")
        context = self._entry("context", name, ContextEntry, name)
        cluster = self._entry("cluster", context.cluster, ClusterEntry, name)
        user = self._entry("user", context.user, UserEntry, name) if context.user else UserEntry()
        if problems := list(_problems(context, cluster, user)):
            raise ConfigError(f"{self._source}: {problems[0]}")
        notes = (*self._notes, *(f"{self._source}: {note}" for note in _notes(cluster, user)))
        return KubeContext(self._source, name, context.namespace or "default", cluster, user, notes)

    def _entry(self, section: str, name: str, shape: type[S], context: str) -> S:
        if not (found := self.entries[section].get(name)):
            raise ConfigError(
                f"{self._source}: the context {context!r} names the {section} {name!r}, which is missing; add it"
            )
        where = f"{found.file}: the {section} {name!r}"
        try:
            entry, unknown = parse_entry(found.bodies[-1], shape, found.file.absolute().parent)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{where} is not usable: {str(error).replace('`$.', '`')}; correct that key") from None
        except UnicodeEncodeError:
            raise ConfigError(f"{where} has text that is not Unicode; correct its \\u escapes") from None
        self._notes += (f"{where} has the unknown key {key!r}, which has no effect" for key in unknown)
        if len(found.bodies) > 1:
            self._notes.append(f"{where} is there more than once, and the last counts")
        return entry


def _problems(context: ContextEntry, cluster: ClusterEntry, user: UserEntry) -> Iterator[str]:
    who = f"the user {context.user!r}"
    if not cluster.server:
        yield f"the cluster {context.cluster!r} has no server; add its URL"
    if not cluster.server.startswith(("https://", "http://")):
        yield f"the server of the cluster {context.cluster!r} must start with https://"
    if user.auth_provider is not None and not (user.token_file or user.token or user.exec or user.username):
        yield f"{who} has an auth-provider, which is not supported; use its exec plugin, such as kubelogin for oidc"
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        yield f"{who} has as-uid, as-groups or as-user-extra without 'as'; name the user to act as"
    extras = (text for key, values in user.as_user_extra.items() for text in (key, *values))
    if not all(text.isprintable() for text in (user.as_user, user.as_uid, *user.as_groups, *extras)):
        yield f"{who} has a control character in as, as-uid, as-groups or as-user-extra; remove it"


def _notes(cluster: ClusterEntry, user: UserEntry) -> Iterator[str]:
    if cluster.insecure_skip_tls_verify and cluster.server.startswith("https://"):
        if cluster.certificate_authority or cluster.certificate_authority_data:
            yield "insecure-skip-tls-verify has no effect beside a certificate-authority"
        else:
            yield (
                "insecure-skip-tls-verify is set, so anybody on the way can pose as the API server "
                "and take our credentials; set certificate-authority instead"
            )
    rivals: list[dict[str, object]] = [
        {
            "certificate-authority": cluster.certificate_authority,
            "certificate-authority-data": cluster.certificate_authority_data,
        },
        {"client-certificate-data": user.client_certificate_data, "client-certificate": user.client_certificate},
        {"client-key-data": user.client_key_data, "client-key": user.client_key},
        {
            "a token": user.token_file or user.token,
            "exec": user.exec,
            "username": user.username,
            "auth-provider": user.auth_provider,
        },
    ]
    for keys in rivals:
        given = [key for key, value in keys.items() if value]
        yield from (f"{key} has no effect beside {given[0]}" for key in given[1:])
    if (user.client_key or user.client_key_data) and not (user.client_certificate or user.client_certificate_data):
        yield "client-key has no effect without a client-certificate"
    if user.password and not user.username:
        yield "password has no effect without a username"


def _explain(error: Exception) -> str:
    if isinstance(error, yaml.YAMLError | RecursionError | ValueError):  # Its text quotes the file, with its secrets.
        mark = getattr(error, "problem_mark", None)
        return f"line {mark.line + 1} is not valid YAML" if mark else "it is not YAML"
    if isinstance(error, KeyError):
        return f"{error} is missing"
    return "it needs clusters, contexts and a current-context"
