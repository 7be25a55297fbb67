"""Locks between processes. The kernel frees them when their holder dies, and no forked child keeps them."""

import asyncio
import errno
import fcntl
import hashlib
import os
import struct
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from io import FileIO
from pathlib import Path

from kubeplug.system.descriptors import close_on_fork
from kubeplug.system.files import identity, is_absent, is_dead_mount, is_still_at, make_directories
from kubeplug.system.ratelimit import Backoff


def _open_lock_file(path: Path) -> FileIO:
    return close_on_fork(FileIO(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+"))


class FileLock:
    """An exclusive lock on a file that others may delete at any time.

    The file is open for writing, so a watch on it reports the holder's exit, even by SIGKILL. The kernel
    sends that event just before it frees the lock, so a waiter must try more than once.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: FileIO | None = None
        self._locked = False

    @property
    def held(self) -> bool:
        """Whether we hold it. That ends when the file is deleted or replaced, since others can lock the new one."""
        return self._locked and self._in_place()

    def try_acquire(self) -> bool:
        """Takes the lock if it is free, and makes the file and its own directory if needed. Never blocks."""
        while not self.held:
            if not self._in_place():
                self._close()
                self.path.parent.mkdir(mode=0o700, exist_ok=True)
                try:
                    self._file = _open_lock_file(self.path)
                except FileNotFoundError:  # The last holder has just removed the directory.
                    if is_dead_mount(self.path.parent):
                        raise
                    continue
            assert self._file is not None
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            self._locked = True
        return True

    def release(self) -> None:
        """Removes the file if it is ours, and its directory if that leaves it empty."""
        if self.held:
            with suppress(OSError):
                self.path.unlink()
                self.path.parent.rmdir()
        self._close()

    def _in_place(self) -> bool:
        return self._file is not None and is_still_at(self.path, identity(self._file.fileno()))

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._locked = None, False


@asynccontextmanager
async def keys_locked(path: Path, keys: Iterable[tuple[str, str]]) -> AsyncIterator[None]:
    """Locks all of `keys` or, while it waits, none.

    Each key is one byte of the file, which stays empty, so there is nothing to clean up. Instances of different
    releases share the file, so a key's offset must never change.
    """
    offsets = [int.from_bytes(hashlib.sha256(ascii(key).encode()).digest()[:7]) for key in keys]
    backoff = Backoff(0.002, 0.1)
    while True:
        make_directories(path.parent, 0o750)
        with _open_lock_file(path) as file:
            if all(_try_lock_byte(file, offset) for offset in offsets):
                yield
                return
        await asyncio.sleep(backoff.next())


def _try_lock_byte(file: FileIO, offset: int) -> bool:
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0))
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True


def is_locked(path: Path) -> bool | None:
    """Whether somebody holds a `FileLock` on it, or None while that cannot be told.

    Asking makes no file, and no event that a watch would report.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return False if is_absent(error) else None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError) or None
    finally:
        os.close(descriptor)
    return False
