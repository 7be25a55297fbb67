"""Decides when a config file that is changing may be read again."""

import os
import time
from contextlib import suppress
from pathlib import Path

from asyncinotify import Inotify, Mask

from kubeplug.config.reading import StillOpenError, read_now
from kubeplug.system.files import Identity, Stamp, identity, stamp
from kubeplug.system.watch.table import open_inotify

_SETTLING_TIME = 0.15  # An editor or a script may save in several steps.
_SETTLING_TIME_WITHOUT_LEASE = 2.0
_EVENTS = Mask.CREATE | Mask.MODIFY | Mask.CLOSE_WRITE | Mask.DELETE | Mask.MOVE | Mask.EXCL_UNLINK


class FollowedFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: Stamp | None = stamp(path)
        self._changed_at = time.monotonic() - _SETTLING_TIME  # So that the first read starts any watch at once.
        self._writes = _Writes()

    def read(self) -> bytes | None:
        """Returns None while the file is changing. Raises `ConfigError`: `StillOpenError` if its writer pauses."""
        if not self._has_rested(_SETTLING_TIME):
            return None
        data, has_writer = read_now(self._path)
        if has_writer or (has_writer is None and self._writes.is_unfinished(self._path, is_empty=not data)):
            raise StillOpenError(self._path)
        return data if self._has_rested(_SETTLING_TIME_WITHOUT_LEASE if has_writer is None else 0) else None

    def _has_rested(self, seconds: float) -> bool:
        if (present := stamp(self._path)) != self._stamp:
            self._stamp, self._changed_at = present, time.monotonic()
            return False
        return time.monotonic() - self._changed_at >= seconds

    def close(self) -> None:
        self._writes.close()


class _Writes:
    """Stands in for a lease: from a write to the next close, a file has a writer. It watches from its first use."""

    def __init__(self) -> None:
        self._inotify: Inotify | None = None
        self._watched: tuple[Identity | None, str] | None = None
        self._last: Mask | None = None

    def is_unfinished(self, path: Path, *, is_empty: bool) -> bool:
        # The directory is watched, since a watch on a new file would start after its first writes.
        directory, name = os.path.split(os.path.realpath(path))
        if (wanted := (identity(directory), name)) != self._watched:
            self.close()
            with suppress(OSError):  # With inotify used up, only the settling time is left.
                self._inotify = open_inotify()
                self._inotify.add_watch(directory, _EVENTS)
                self._watched = wanted
        for event in self._inotify or ():
            if event.name is None or str(event.name) == name:  # No name: an overflow, after which nothing is known.
                self._last = event.mask
        return self._last == Mask.MODIFY or (self._last == Mask.CREATE and is_empty)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify = self._watched = self._last = None
