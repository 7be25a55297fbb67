"""The files that the user gives: claim parameters, and manifests."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubeplug.config.document import BRIEF_WAIT, parse_document, read_document
from kubeplug.config.kubectl import as_kubectl_sends
from kubeplug.config.reading import read_when_closed
from kubeplug.errors import ConfigError
from kubeplug.model.limits import MOST_PARAMETER_BYTES, json_size
from kubeplug.model.text import printable
from kubeplug.node.manifests.files import parse_manifests
from kubeplug.node.objects import Manifests


@dataclass(frozen=True)
class Manifest:
    name: str
    objects: Manifests


def read_parameters(value: str) -> dict[str, Any]:
    """Takes a mapping in braces, or the path of a YAML or JSON file with one."""
    if value.lstrip().startswith("{"):
        document = parse_document(value.encode(errors="replace"), "--parameters")
    elif not os.path.lexists(value):
        fix = """give a file, or a mapping in braces, as in '{"image": "a"}'"""
        raise ConfigError(f"--parameters: there is no file {printable(value[:200])}; {fix}")
    else:
        document = read_document(Path(value))
    entries = document.require_mapping("")
    if not entries and document.value is None:
        raise document.error("", "it is empty; give what a claim has under opaque.parameters")
    kind = entries["kind"].value if "kind" in entries else None
    if kind in ("Pod", "ResourceClaim", "ResourceClaimTemplate"):
        raise document.error("kind", f"this is a {kind}; use --manifest, or give only its opaque.parameters")
    parameters = {key: as_kubectl_sends(item, key) for key, item in entries.items()}
    if json_size(parameters) > MOST_PARAMETER_BYTES:
        raise document.error(
            "", f"more than the API server's limit of {MOST_PARAMETER_BYTES:,} bytes of JSON; use fewer"
        )
    return parameters


def read_manifest(path: Path) -> Manifest:
    objects = parse_manifests(read_when_closed(path, BRIEF_WAIT, pipes=True).data, name := printable(str(path)))
    if not any(pod.claims or any(container.limits for container in pod.containers) for pod in objects.pods):
        raise ConfigError(f"{name}: no Pod in it asks for a device; add one with a limit or a claim")
    return Manifest(name, objects)
