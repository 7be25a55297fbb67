"""Turns device paths into what CDI accepts: unlike a device plugin's, each must be a device node itself."""

import os
import stat
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from kubeplug.errors import KubeplugError
from kubeplug.model.edits import DeviceNode

_MOST_LINKS = 40
_NOT_DEVICES = {"pts", "shm", "fd", "mqueue", "console", ".lxc", ".udev"}  # Runtimes skip these too.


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
