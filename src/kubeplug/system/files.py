"""Replaces files atomically, and tells a file from its replacement."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

Identity = tuple[int, int]
Stamp = tuple[int, int, int]


def write_atomically(path: Path, content: bytes, *, mode: int = 0o600, durable: bool = True) -> None:
    """Replaces a file, so that a reader sees the old content or the new, and never a part.

    With `durable`, the new content also survives a power cut once this returns. The temporary file is named
    `.*.tmp`, which the kubelet's and the CDI library's watchers both ignore.
    """
    descriptor, temporary = tempfile.mkstemp(prefix=".", suffix=".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(content)
            file.flush()
            if durable:
                os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if durable:
        sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Makes the directory's entries survive a power cut."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_dead_mount(directory: Path) -> bool:
    """Whether the host has deleted the directory under our mount of it, so that nothing can be made there."""
    try:
        return not directory.stat().st_nlink
    except OSError:
        return False


def identity(file: Path | str | int) -> Identity | None:
    """Device and inode. Inodes are reused, so this identifies a file only while something holds it open."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def stamp(file: Path | str) -> Stamp | None:
    """Returns its inode, its size and the time of its last change, which differ after any write."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


class PinnedFile:
    """Holds a file of any type open, so that no later file can be mistaken for it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_PATH)
        self._identity = identity(self._descriptor)

    @property
    def in_place(self) -> bool:
        return identity(self.path) == self._identity

    @property
    def replaced(self) -> bool:
        """Whether another file is at the path. A path with no file does not count."""
        return identity(self.path) not in (None, self._identity)

    def close(self) -> None:
        os.close(self._descriptor)
