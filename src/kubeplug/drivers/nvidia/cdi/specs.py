"""Reads NVIDIA's CDI specs as a runtime does, and tells whether one still describes this node."""

import logging
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from kubeplug import KubeplugError, read_regular_file
from kubeplug.drivers.nvidia.devices import GpuDevice
from kubeplug.drivers.nvidia.hardware import Gpu
from kubeplug.drivers.nvidia.installation.files import HostFiles

log = logging.getLogger(__name__)

SUFFIXES = (".yaml", ".json")

_LARGEST_FILE = 16 * 2**20

_VERSIONED_LIBRARY = re.compile(r"/lib(?:cuda|nvidia-ml)\.so\.(\d{3,}(?:\.\d+)+)$")
_GPU_NODE = re.compile(r"/dev/nvidia\d+")
_CAP_NODE = re.compile(r"/dev/nvidia-caps/nvidia-cap\d+")


class SpecNode(Struct, frozen=True):
    path: str
    host_path: str
    numbers: tuple[int, int] | None


class SpecEdits(Struct, frozen=True):
    """What a spec takes from the host."""

    nodes: tuple[SpecNode, ...]
    mounts: tuple[str, ...]
    hooks: tuple[str, ...]


class Spec(Struct, frozen=True, eq=False):
    path: Path
    kind: str
    common: SpecEdits
    devices: Mapping[str, SpecEdits]

    @property
    def has_uuids(self) -> bool:
        """Old toolkits name by index alone."""
        return any(name.startswith(("GPU-", "MIG-")) for name in self.devices)

    def has_node(self, path: str) -> bool:
        return any(node.path == path for node in self.common.nodes)


def parse_spec(path: Path, text: bytes) -> Spec | None:
    """Returns None for another vendor's spec, and for what a runtime could not read."""
    if b"nvidia.com" not in text:
        return None
    try:
        spec = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))  # `0:1` must stay text.
        return Spec(path, spec["kind"], _edits(spec), {str(each["name"]): _edits(each) for each in spec["devices"]})
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        log.warning("%s is not a readable CDI spec: %r", path, error)
        return None


def _edits(holder: Any) -> SpecEdits:
    def entries(key: str) -> list[Any]:
        edits = holder.get("containerEdits")
        return found if isinstance(edits, dict) and isinstance(found := edits.get(key), list) else []

    return SpecEdits(
        nodes=tuple(map(_node, entries("deviceNodes"))),
        mounts=tuple(path for mount in entries("mounts") if (path := mount["hostPath"]).startswith("/")),
        hooks=tuple(str(hook["path"]) for hook in entries("hooks") if hook.get("hookName") != "startContainer"),
    )


def _node(node: Any) -> SpecNode:
    numbers = int(node.get("major", 0)), int(node.get("minor", 0))
    return SpecNode(str(node["path"]), str(node.get("hostPath") or node["path"]), numbers if numbers[0] else None)


def read_specs(directories: Iterable[Path]) -> list[Spec]:
    """Returns the specs, with the strongest last. Raises `KubeplugError` if one may be there, unseen."""
    found = []
    try:
        for path in (path for directory in directories for path in _spec_files(directory)):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append(_read(path, status.st_size, status.st_ino, status.st_ctime_ns))
    except OSError as error:
        raise KubeplugError(f"cannot read the CDI specs: {error.filename}: {error.strerror}") from error
    return [spec for spec in found if spec]


def _spec_files(directory: Path) -> list[Path]:
    """Returns the regular files that we may read, among those that a runtime takes for specs."""
    try:
        paths = [directory / name for name in sorted(os.listdir(directory)) if name.endswith(SUFFIXES)]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return [path for path in paths if path.is_file() and os.access(path, os.R_OK)]


@lru_cache(maxsize=256)
def _read(path: Path, size: int, *_version: int) -> Spec | None:
    """Raises `OSError`, which is not cached."""
    if size > _LARGEST_FILE:
        log.warning("%s is over the limit of %d MiB for a CDI spec, and is not read", path, _LARGEST_FILE >> 20)
        return None
    return parse_spec(path, read_regular_file(path))


def definers(specs: Sequence[Spec], name: str) -> list[Spec]:
    """Returns the strongest directory's specs that have the name. A runtime refuses it if there are several."""
    having = [spec for spec in specs if name in spec.devices]
    return [spec for spec in having if spec.path.parent == having[-1].path.parent]


class Inspection:
    """One look at the host, for any number of specs and devices."""

    def __init__(self, host: HostFiles) -> None:
        self._host = host
        self._common: dict[Spec, str | None] = {}

    def outdated(self, spec: Spec, name: str, device: GpuDevice | None = None) -> str | None:
        """Returns why a container that is given this device of the spec would fail, or get another GPU."""
        if device and (
            reason := _other_driver(spec, device.gpu)
            or _other_gpu(spec, name, device.gpu)
            or self._other_instance(spec, name, device)
        ):
            return reason
        if spec not in self._common:
            self._common[spec] = next(self._faults(spec, spec.common), None) or self._lacks_uvm(spec)
        return self._common[spec] or next(self._faults(spec, spec.devices[name]), None)

    def _other_instance(self, spec: Spec, name: str, device: GpuDevice) -> str | None:
        """The MIG devices of one GPU differ only in their capability nodes, and the tool leaves out a missing one."""
        if not (device.mig and (nodes := spec.devices[name].nodes)):
            return None
        try:
            needed = [node.container_path for node in self._host.mig_nodes(device.gpu, device.mig)]
        except KubeplugError:  # Without the driver's table there is no telling.
            return None
        given = [node.path for node in nodes if _CAP_NODE.fullmatch(node.path)]
        if set(given) == set(needed):
            return None
        return f"it gives {' and '.join(given) or 'no nvidia-cap node'} for {name}, which needs {' and '.join(needed)}"

    def _lacks_uvm(self, spec: Spec) -> str | None:
        if spec.has_node("/dev/nvidiactl") and not spec.has_node("/dev/nvidia-uvm") and self._host.has_uvm:
            return "it was written before /dev/nvidia-uvm existed, which CUDA needs"
        return None

    def _faults(self, spec: Spec, edits: SpecEdits) -> Iterator[str]:
        """Judges only what this process can see. If it sees none of a spec's files, it is not in the host's view."""
        sees_nodes = not spec.common.nodes or any(self._host.status_of(each.host_path) for each in spec.common.nodes)
        for node in edits.nodes:
            if not (status := self._host.status_of(node.host_path)):
                if sees_nodes and self._host.sees(node.host_path):
                    yield f"it names {node.host_path}, which is gone"
            elif node.numbers and stat.S_ISCHR(status.st_mode) and _numbers(status) != node.numbers:
                yield f"it has other device numbers for {node.host_path} than the kernel has now"
        if self._host.root != Path("/") or any(map(self._host.status_of, spec.common.mounts)):
            # A container that was given the driver's files does not have the hooks.
            for path in (*edits.mounts, *(edits.hooks if self._host.root != Path("/") else ())):
                if not self._host.status_of(path) and self._host.sees(path):
                    yield f"it names {path}, which is gone"


def _numbers(status: os.stat_result) -> tuple[int, int]:
    return os.major(status.st_rdev), os.minor(status.st_rdev)


def _other_driver(spec: Spec, gpu: Gpu) -> str | None:
    versions = {match[1] for path in spec.common.mounts if (match := _VERSIONED_LIBRARY.search(path))}
    if versions and gpu.driver_version and gpu.driver_version not in versions:
        return f"it is for driver {min(versions)}, and {gpu.driver_version} runs"
    return None


def _other_gpu(spec: Spec, name: str, gpu: Gpu) -> str | None:
    given = [node.path for node in spec.devices[name].nodes if _GPU_NODE.fullmatch(node.path)]
    if given and gpu.minor is not None and f"/dev/nvidia{gpu.minor}" not in given:
        return f"it gives {given[0]} for {name}, which is now /dev/nvidia{gpu.minor}"
    return None
