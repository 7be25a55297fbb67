"""A CDI spec for each prepared claim."""

import json
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from kubeplug.cluster.api import Object
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.dra_names import dns_label
from kubeplug.model.edits import DeviceNode, Edits
from kubeplug.plugin.dra.claims.checkpoint_format import WHOLE_CLAIM, Outcome, Record, Result
from kubeplug.system.files import write_atomically

_MOST_LINKS = 40
_NOT_DEVICES = {"pts", "shm", "fd", "mqueue", "console", ".lxc", ".udev"}  # Runtimes skip these too.


@dataclass(frozen=True)
class PreparedDevice:
    request: str
    result: Result
    cdi_ids: Sequence[str]
    """The first is the device's own, since a pod's status tells devices apart by it, and must not repeat one."""


class CdiDirectory:
    def __init__(self, directory: Path, driver: str, host_root: Path) -> None:
        self._directory = directory
        self._driver = driver
        self._host_root = host_root
        self._kind = f"k8s.{driver}/claim"  # A driver's name may start with a digit, and a vendor's may not.

    def check(self) -> None:
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._directory, prefix=".", suffix=".tmp").close()
        except OSError as error:
            raise ConfigError(
                f"cannot write CDI specs to {self._directory}: {error.strerror}; mount it writable, or set --cdi-dir "
                "to another directory that the container runtime reads"
            ) from error

    def write(self, record: Record, outcome: Outcome) -> list[PreparedDevice]:
        """Looks the paths up afresh. The IDs depend only on the allocation, because the kubelet stores them."""
        uid = dns_label(record.claim.uid)
        definitions: dict[str, Object] = {}
        prepared = []
        for request in record.requests:
            edits = outcome.edits[request.name]
            described = self._describe(replace(edits, env={**edits.env, **outcome.joined.get(request.name, {})}))
            for result in request.results:
                if (name := f"{uid}-{dns_label(result.name)}") in definitions:  # Another share of the same device.
                    name = f"{name}.{len(definitions)}"
                definitions[name] = described
                prepared.append(PreparedDevice(request.name, result, [f"{self._kind}={name}", *edits.cdi_devices]))
        # A container that names no request gets every entry, so it alone gets this one, and gets it last.
        definitions[uid] = self._describe(Edits(env=outcome.joined.get(WHOLE_CLAIM, {})))
        if WHOLE_CLAIM in outcome.joined:
            prepared.append(PreparedDevice(WHOLE_CLAIM, prepared[-1].result, [f"{self._kind}={uid}"]))
        devices = [{"name": name, "containerEdits": edits} for name, edits in definitions.items()]
        spec = {"cdiVersion": max(_versions_needed(devices)), "kind": self._kind, "devices": devices}
        self._directory.mkdir(parents=True, exist_ok=True)
        write_atomically(
            self._path(record.claim.uid),
            json.dumps(spec, ensure_ascii=False).translate(_ESCAPES).encode(),
            mode=0o644,
            durable=False,
        )
        return prepared

    def has(self, uid: str) -> bool:
        return self._path(uid).exists()

    def remove(self, uid: str) -> None:
        self._path(uid).unlink(missing_ok=True)

    def _path(self, uid: str) -> Path:
        return self._directory / f"{self._kind.replace('/', '-')}_{dns_label(uid)}.json"

    def _describe(self, edits: Edits) -> Object:
        nodes = [real for node in edits.nodes for real in real_nodes(node, self._host_root)]
        described = {
            "env": [f"{name}={value}" for name, value in edits.env.items()],
            "deviceNodes": [_node(node) for node in Edits.merge([Edits(nodes=nodes)]).nodes],
            "mounts": [
                {
                    "hostPath": mount.host_path,
                    "containerPath": mount.container_path,
                    "options": ["rbind", "rprivate", "ro" if mount.read_only else "rw"],
                }
                for mount in edits.mounts
            ],
            "additionalGids": list(edits.groups),
        }
        # CDI refuses a device with no edits.
        return {key: value for key, value in described.items() if value} or {
            "env": [f"DRA_RESOURCE_DRIVER_NAME={self._driver}"]
        }


# Runtimes read JSON with a YAML parser, which refuses escaped surrogate pairs, and refuses or folds these unescaped.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029, 0xFEFF, 0xFFFE, 0xFFFF)}


def _node(node: DeviceNode) -> Object:
    described = {
        "path": node.container_path,
        "hostPath": node.host_path if node.host_path != node.container_path else None,
        "permissions": node.permissions,
        "fileMode": node.file_mode,
        "uid": node.uid,
        "gid": node.gid,
    }
    return {key: value for key, value in described.items() if value is not None}


def _versions_needed(devices: Sequence[Object]) -> Iterator[str]:
    """A runtime refuses a version that it does not know, and one that is too low for the content."""
    yield "0.3.0"
    for device in devices:
        edits = device["containerEdits"]
        if device["name"][0].isdigit() or any("hostPath" in node for node in edits.get("deviceNodes", ())):
            yield "0.5.0"
        if "additionalGids" in edits:
            yield "0.7.0"


def real_nodes(node: DeviceNode, host_root: Path) -> list[DeviceNode]:
    """A link gives its target, and a directory the nodes below it.

    A path that we cannot see is passed on as it is, since the runtime may see more of the host than we do.
    """
    resolved, linked = _resolve(node.host_path, host_root)
    seen = host_root / resolved.relative_to("/")
    if not os.path.lexists(seen):
        if linked:
            raise KubeplugError(f"{node.host_path} leads to {resolved}, which does not exist; is the device unplugged?")
        return [node]
    if not seen.is_dir():
        return [replace(node, host_path=str(resolved))]
    inside = PurePosixPath(node.container_path)
    found = [replace(node, host_path=str(resolved / path), container_path=str(inside / path)) for path in _walk(seen)]
    if not found:
        raise KubeplugError(f"the directory {node.host_path} has no device nodes; use a mount to share its files")
    return found


def _resolve(path: str, host_root: Path) -> tuple[PurePosixPath, bool]:
    """Like `realpath`, but an absolute link starts again at `host_root`. Also says whether there was a link."""
    resolved, pending, links = PurePosixPath("/"), path.split("/"), 0
    while pending:
        part = pending.pop(0)
        candidate = resolved.parent if part == ".." else resolved / part
        try:
            target = os.readlink(host_root / candidate.relative_to("/")) if candidate.name else None
        except OSError:
            target = None
        if target is None:
            resolved = candidate
            continue
        if (links := links + 1) > _MOST_LINKS:
            raise KubeplugError(f"{path} is a loop of symbolic links")
        resolved = PurePosixPath("/") if target.startswith("/") else resolved
        pending[:0] = target.split("/")
    return resolved, links > 0


def _walk(directory: Path) -> Iterator[Path]:
    """Relative paths. Links are not followed, so nothing outside the directory is exposed."""
    for name in sorted(set(os.listdir(directory)) - _NOT_DEVICES):
        try:
            mode = os.lstat(directory / name).st_mode
        except FileNotFoundError:
            continue
        if stat.S_ISDIR(mode):
            yield from (name / path for path in _walk(directory / name))
        elif stat.S_ISCHR(mode) or stat.S_ISBLK(mode) or stat.S_ISFIFO(mode):
            yield Path(name)
