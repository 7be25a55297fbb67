"""Chooses a context from a person's kubeconfig files, by kubectl's rules. `run` never comes here."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import yaml
from lightkube.config.kubeconfig import KubeConfig

from kubeplug.cluster.api import Object
from kubeplug.cluster.credentials import Context, unusable
from kubeplug.errors import ConfigError
from kubeplug.model.text import name_some

_SECTIONS = {"clusters": "cluster", "users": "user", "contexts": "context"}
_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


def find_context(kubeconfig: Path | None, name: str | None) -> Context:
    """From `kubeconfig`, else KUBECONFIG's files, else ~/.kube/config, else the pod's service account."""
    files = list(filter(os.path.exists, _candidates(kubeconfig)))
    in_pod = not (kubeconfig or name or os.environ.get("KUBECONFIG")) and "KUBERNETES_SERVICE_HOST" in os.environ
    if not files and not in_pod:
        places = " or ".join(_candidates(kubeconfig))
        raise ConfigError(f"there is no kubeconfig at {places}; pass --kubeconfig FILE, or set KUBECONFIG")
    source = os.pathsep.join(files) or "the pod's service account"
    try:
        if files:
            return _choose(*_merge(files), name, source)
        config = KubeConfig.from_service_account().get()
        assert config is not None
        return Context(config, source)
    except ConfigError:
        raise
    except Exception as error:  # The client library lets a malformed file raise almost anything.
        raise unusable(source, error) from error


def known_contexts(kubeconfig: Path | None) -> list[str]:
    return list(_merge(list(filter(os.path.exists, _candidates(kubeconfig))))[0]["context"])


def _candidates(kubeconfig: Path | None) -> list[str]:
    listed = [str(kubeconfig)] if kubeconfig else os.environ.get("KUBECONFIG", "").split(os.pathsep)
    return [os.path.expanduser(file) for file in list(filter(None, listed)) or ["~/.kube/config"]]


def _merge(files: Sequence[str]) -> tuple[dict[str, dict[str, Object]], str]:
    """The entries by section and name, and the current context. The first file to set something wins."""
    merged: dict[str, dict[str, Object]] = {section: {} for section in _SECTIONS.values()}
    current = ""
    for file in map(Path, files):
        try:
            document = yaml.safe_load(file.read_bytes()) or {}
            current = current or document.get("current-context") or ""
            for plural, section in _SECTIONS.items():
                for entry in document.get(plural) or ():
                    merged[section].setdefault(entry["name"], _anchored(entry.get(section) or {}, file.parent))
        except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            raise unusable(file, error) from error
    return merged, current


def _anchored(entry: Object, directory: Path) -> Object:
    """Paths are relative to the file that names them."""
    directory = directory.absolute()
    entry = entry | {key: str(directory / entry[key]) for key in _FILE_KEYS if entry.get(key)}
    if helper := entry.get("exec"):
        command = str(directory / helper["command"]) if "/" in helper["command"] else helper["command"]
        request = {"apiVersion": helper["apiVersion"], "kind": "ExecCredential", "spec": {"interactive": False}}
        variables = [*(helper.get("env") or ()), {"name": "KUBERNETES_EXEC_INFO", "value": json.dumps(request)}]
        # lightkube refuses v1 by its name, though the reply has the same shape.
        version = "client.authentication.k8s.io/v1beta1"
        entry["exec"] = helper | {"command": command, "env": variables, "apiVersion": version}
    return entry


def _choose(entries: dict[str, dict[str, Object]], current: str, name: str | None, source: str) -> Context:
    name = name or current
    if name not in entries["context"]:
        problem = f"there is no context {name!r}" if name else "no context is current"
        known = name_some(sorted(entries["context"]), 10)
        raise ConfigError(
            f"{source}: {problem}; " + (f"pass --context with one of {known}" if known else "it has none")
        )
    context = entries["context"][name]
    document: Object = {"current-context": name, "contexts": [{"name": name, "context": context}], "users": []}
    for section in ("cluster", "user") if context.get("user") else ("cluster",):
        if (wanted := context.get(section)) not in entries[section]:
            raise ConfigError(
                f"{source}: the context {name!r} names the {section} {wanted!r}, which is missing; add it"
            )
        document[f"{section}s"] = [{"name": wanted, section: entries[section][wanted]}]
    cluster = entries["cluster"][context["cluster"]]
    if not cluster.get("server"):  # lightkube would try localhost.
        raise ConfigError(f"{source}: the cluster {context['cluster']!r} has no server; add its URL")
    config = KubeConfig.from_dict(document).get()
    assert config is not None
    return Context(config, source, cluster.get("proxy-url"))
