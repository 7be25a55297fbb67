"""Resolves CDI names as a container runtime does. Written apart from the plugin's side, which it checks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta

from kubeplug.config.document import parse_document
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.edits import DeviceNode, Edits, Hook, HookName, Mount

VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")

ANNOTATION_PREFIX = "cdi.k8s.io/"
_LARGEST_FILE = 16 * 1024 * 1024
_PART = r"[A-Za-z]([-\w.]*[A-Za-z0-9])?"
_KIND = re.compile(rf"{_PART}/{_PART}", re.ASCII)
_NAME = re.compile(r"[A-Za-z0-9]([-\w.:]*[A-Za-z0-9])?", re.ASCII)
_Text = Annotated[str, Meta(min_length=1)]


class CdiError(KubeplugError):
    """A runtime would refuse to create the container."""


class _Strict(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    pass


class _Node(_Strict):
    path: _Text
    host_path: str = ""
    type: Literal["", "b", "c", "u", "p"] = ""
    major: int = 0
    minor: int = 0
    file_mode: int | None = None
    permissions: Annotated[str, Meta(pattern=r"^([rwm]*|none)\Z")] = ""
    uid: int | None = None
    gid: int | None = None


class _Mount(_Strict):
    host_path: _Text
    container_path: _Text
    options: list[str] | None = None
    type: str = ""


class _Hook(_Strict):
    hook_name: HookName
    path: _Text
    args: list[str] | None = None
    env: list[str] | None = None
    timeout: int | None = None


class _Edits(_Strict):
    env: list[str] | None = None
    device_nodes: list[_Node] | None = None
    mounts: list[_Mount] | None = None
    hooks: list[_Hook] | None = None
    additional_gids: list[int] | None = None
    intel_rdt: dict[str, Any] | None = None
    net_devices: list[dict[str, str]] | None = None


class _Device(_Strict):
    name: str
    container_edits: _Edits | None = None
    annotations: dict[str, str] | None = None


class _Spec(_Strict):
    cdi_version: str
    kind: str
    devices: list[_Device] | None = None
    container_edits: _Edits | None = None
    annotations: dict[str, str] | None = None


def annotated_names(annotations: Mapping[str, str]) -> list[str]:
    """The CDI names in a container's annotations, where plugins put them before the kubelet had a field for that."""
    listed = (value for key, value in annotations.items() if key.startswith(ANNOTATION_PREFIX))
    return [name for value in listed for name in value.split(",")]


def resolve_cdi(names: Iterable[str], *directories: Path, optional: Collection[str] = ()) -> Edits:
    """What the names add to a container. A later directory beats an earlier one. Raises `CdiError`.

    An `optional` name adds nothing if it is well-formed and no spec here defines it.
    """
    if not (names := list(dict.fromkeys(names))):
        return Edits()
    defined: dict[str, list[tuple[Path, _Spec, _Device]]] = {}
    refused: list[str] = []
    for directory in directories:
        here = defaultdict(list)
        for path in _spec_files(directory):
            try:
                spec = _read(path)
            except CdiError as error:
                refused.append(str(error))
                continue
            for device in spec.devices or ():
                here[f"{spec.kind}={device.name}"].append((path, spec, device))
        defined |= here
    names = [name for name in names if name in defined or name not in optional or not _is_qualified(name)]
    parts, applied = [], set()
    for name in names:
        if len(found := defined.get(name, [])) != 1:
            raise CdiError(_why_unresolvable(name, [path for path, _, _ in found], refused, directories))
        ((path, spec, device),) = found
        if path not in applied:
            applied.add(path)
            parts.append(_as_edits(spec.container_edits))
        parts.append(_as_edits(device.container_edits))
    # A hook runs as often as it is given.
    hooks = [hook for part in parts for hook in part.hooks]
    if late := next((hook for hook in hooks if hook.timeout is not None and hook.timeout < 1), None):
        raise CdiError(f"the hook {late.path} has a timeout of {late.timeout}, and so would fail at once")
    return replace(reduce(or_, parts, Edits()), cdi_devices=names, hooks=hooks)


def numbered_nodes(*directories: Path) -> set[str]:
    """The container paths of nodes that a spec describes in full, which the runtime makes without the host's."""
    found: set[str] = set()
    for path in (path for directory in directories for path in _spec_files(directory)):
        with suppress(CdiError):
            nodes = (node for edits in _all_edits(_read(path)) for node in edits.device_nodes or ())
            found.update(node.path for node in nodes if node.type and (node.major or node.type == "p"))
    return found


def _is_qualified(name: str) -> bool:
    kind, _, device = name.partition("=")
    return bool(_KIND.fullmatch(kind) and _NAME.fullmatch(device))


def _why_unresolvable(name: str, files: list[Path], refused: list[str], directories: Iterable[Path]) -> str:
    if not _is_qualified(name):
        return f"{name!r} is not a CDI name; the form is vendor.com/class=name"
    if files:
        return f"the CDI device {name} is defined by both {files[0]} and {files[1]}; remove one"
    places = " or ".join(str(directory) for directory in directories if directory.is_dir()) or "any directory"
    return "; ".join([f"no CDI spec in {places} defines {name}", *(f"ignored {line}" for line in refused[:3])])


def _spec_files(directory: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(path for path in directory.iterdir() if path.suffix in (".json", ".yaml") and path.is_file())
    return []


def _read(path: Path) -> _Spec:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise CdiError(f"{path}: it is over the limit of {_LARGEST_FILE >> 20} MiB")
        if path.suffix == ".json":
            spec = msgspec.json.decode(content, type=_Spec)
        else:
            parse_document(content, str(path))  # For its limits on size, depth and aliases, which PyYAML lacks.
            spec = msgspec.convert(_parse_yaml(content), _Spec)
    except ConfigError as error:
        raise CdiError(str(error)) from error
    except OSError as error:
        raise CdiError(f"{path}: {error.strerror}") from error
    except (msgspec.DecodeError, yaml.YAMLError, RecursionError, ValueError) as error:
        raise CdiError(f"{path}: {' '.join(str(error).split())}") from error
    if problem := next(_faults(spec), None):
        raise CdiError(f"{path}: {problem}")
    return spec


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """As in Go, `1:0` is text. PyYAML would read it in base 60."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        if isinstance(node, yaml.ScalarNode) and ":" in node.value:
            return node.value
        return super().construct_object(node, deep)


def _parse_yaml(content: bytes) -> object:
    try:
        return yaml.load(content, _Loader)
    except (LookupError, AttributeError, TypeError, ArithmeticError) as error:  # As for `!!bool maybe`.
        raise yaml.YAMLError("a value does not fit its YAML type") from error


def _faults(spec: _Spec) -> Iterator[str]:
    if (version := spec.cdi_version.removeprefix("v")) not in VERSIONS:
        yield f"cdiVersion {spec.cdi_version!r} is unknown; use one of {', '.join(VERSIONS)}"
    if not _KIND.fullmatch(spec.kind):
        yield f"the kind {spec.kind!r} is not of the form vendor.com/class, each starting with a letter"
    elif min(map(len, spec.kind.split("/"))) == 1:
        yield f"the kind {spec.kind!r} has a part of one letter, on which containerd 1.7 crashes; make it longer"
    if not spec.devices:
        yield "it has no devices"
    seen = set()
    for device in spec.devices or ():
        if not _NAME.fullmatch(device.name):
            yield f"the device name {device.name!r} may have only letters and digits, with _-.: between them"
        if device.name in seen:
            yield f"the device {device.name} is there twice"
        seen.add(device.name)
        if not any(msgspec.structs.astuple(device.container_edits or _Edits())):
            yield f"the device {device.name} has no containerEdits"
    for edits in _all_edits(spec):
        variables = [*(edits.env or ()), *(text for hook in edits.hooks or () for text in hook.env or ())]
        yield from (f"the variable {text!r} is not NAME=value" for text in variables if text.find("=") < 1)
    if (needed := max(_needs(spec), default=("", "")))[0] > version:
        yield f"{needed[1]} needs cdiVersion {needed[0]}, and it declares {version}"


def _all_edits(spec: _Spec) -> list[_Edits]:
    return [edits for edits in (spec.container_edits, *(each.container_edits for each in spec.devices or ())) if edits]


def _needs(spec: _Spec) -> Iterator[tuple[str, str]]:
    devices, all_edits = spec.devices or [], _all_edits(spec)
    rdt_keys = {key for edits in all_edits for key in edits.intel_rdt or ()}
    features = {
        ("0.4.0", "a mount's type"): any(mount.type for edits in all_edits for mount in edits.mounts or ()),
        ("0.5.0", "hostPath"): any(node.host_path for edits in all_edits for node in edits.device_nodes or ()),
        ("0.5.0", "a device name that starts with a digit"): any(device.name[:1].isdigit() for device in devices),
        ("0.6.0", "annotations"): spec.annotations or any(device.annotations for device in devices),
        ("0.6.0", "a dot in the class"): "." in spec.kind.partition("/")[2],
        ("0.7.0", "additionalGids"): any(edits.additional_gids for edits in all_edits),
        ("0.7.0", "intelRdt"): rdt_keys,
        ("1.1.0", "this use of intelRdt"): rdt_keys & {"schemata", "enableMonitoring"},
        ("1.1.0", "netDevices"): any(edits.net_devices for edits in all_edits),
    }
    return (need for need, used in features.items() if used)


def _as_edits(edits: _Edits | None) -> Edits:
    edits = edits or _Edits()
    return Edits(
        nodes=[
            DeviceNode(
                node.host_path or node.path,
                node.path,
                node.permissions or "rwm",
                uid=node.uid,
                gid=node.gid,
                file_mode=node.file_mode,
            )
            for node in edits.device_nodes or ()
        ],
        mounts=list(map(_as_mount, edits.mounts or ())),
        env=_as_mapping(edits.env),
        groups=[group for group in edits.additional_gids or () if group],
        hooks=[
            Hook(hook.hook_name, hook.path, hook.args or (), env=_as_mapping(hook.env), timeout=hook.timeout)
            for hook in edits.hooks or ()
        ],
    )


def _as_mount(mount: _Mount) -> Mount:
    """Leaves out the options that any bind mount has. Of `ro` and `rw`, the last counts."""
    options = mount.options or ()
    access = [option for option in options if option in ("ro", "rw")]
    own = [option for option in options if option not in ("rbind", "rprivate", "ro", "rw")]
    return Mount(mount.host_path, mount.container_path, access[-1:] == ["ro"] or "rro" in own, options=own)


def _as_mapping(variables: list[str] | None) -> dict[str, str]:
    return dict(text.split("=", 1) for text in variables or ())
