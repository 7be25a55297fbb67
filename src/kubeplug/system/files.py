"""Reads and replaces files safely, and tells a file from its replacement."""

import errno
import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

Identity = tuple[int, int]
Stamp = tuple[int, int, int]

_ABSENT = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG


class NotRegularFile(OSError):
    """A FIFO, a device, a socket or a directory is where a file should be. Trying again cannot help."""


def is_absent(error: OSError) -> bool:
    """Whether it says that there is no such file. Any other error, such as EMFILE or EIO, says nothing of that."""
    return error.errno in _ABSENT


def list_directory(directory: Path | str) -> list[str]:
    """Returns the names in it, or none if it is absent. Unlike a glob, it raises any other `OSError`."""
    try:
        return os.listdir(directory)
    except OSError as error:
        if is_absent(error):
            return []
        raise


def read_regular_file(path: Path | str) -> bytes:
    """Returns a file's content. It raises `OSError` for a FIFO or a device, which could block or never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise NotRegularFile(errno.EINVAL, "it is not a regular file", os.fspath(path))
    # Not blocking, since it may have been replaced just now.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb", buffering=0) as file:
        return file.read() or b""


def make_directories(path: Path, mode: int = 0o755) -> None:
    """Makes a directory if it is missing, with those above it. Others can write to none, whatever the umask."""
    try:
        path.mkdir(mode, exist_ok=True)
    except FileNotFoundError:
        make_directories(path.parent)
        path.mkdir(mode, exist_ok=True)


def write_atomically(path: Path, content: bytes, *, mode: int = 0o600, durable: bool = True) -> None:
    """Replaces a file, so that a reader sees the old content or the new, and never a part.

    With `durable`, the new content also survives a power cut once this returns. The temporary file is named
    `.*.tmp`, which the kubelet's and the CDI library's watchers both ignore.
    """
    try:
        _replace(path, content, mode, durable)
    except OSError as error:  # The temporary name would make each retry's error look like a new one.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    if durable:
        sync_directory(path.parent)


def _replace(path: Path, content: bytes, mode: int, durable: bool) -> None:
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


def is_still_at(path: Path | str, known: Identity | None) -> bool:
    """Whether the path still leads to the file that is known. While that cannot be told, it counts as doing so."""
    try:
        status = os.stat(path)
    except OSError as error:
        return not is_absent(error)
    return (status.st_dev, status.st_ino) == known


def unknown_stamp() -> Stamp:
    """Returns a stamp that equals no other, so that the file is read again."""
    return -1, 0, time.monotonic_ns()


def stamp(file: Path | str) -> Stamp | None:
    """Returns its inode, its size and the time of its last change, which any write changes. None if it is absent."""
    try:
        status = os.stat(file)
    except OSError as error:
        return None if is_absent(error) else unknown_stamp()
    return status.st_ino, status.st_size, status.st_ctime_ns


class KnownFile:
    """The file that a path leads to now. The caller keeps its inode in use, as a bound socket does for its file."""

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path = path
        status = os.stat(path if descriptor is None else descriptor)
        self._identity = status.st_dev, status.st_ino

    @property
    def in_place(self) -> bool:
        return is_still_at(self.path, self._identity)


class PinnedFile(KnownFile):
    """Holds a file of any type open, so that no later file can be mistaken for it."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_PATH)
        try:
            super().__init__(path, self._descriptor)
        except OSError:
            self.close()
            raise

    @property
    def replaced(self) -> bool:
        """Whether another file is at the path. A path with no file does not count."""
        return identity(self.path) not in (None, self._identity)

    def close(self) -> None:
        os.close(self._descriptor)
