"""Calls on files that may never return. One that hangs is left behind, and costs only its own path."""

import errno
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kubeplug.system.pacing import charge_this_thread

T = TypeVar("T")

STUCK_AFTER = 2.0
"""Seconds. The kernel locks a USB device while it resets it, and a network mount may never answer."""

_ABSENT = {
    *(errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.ENODEV, errno.ENXIO),  # A device that is leaving.
    *(errno.EINVAL, errno.EOPNOTSUPP),  # An attribute with no value, or a file that is no link.
}
_MOST_STUCK = 16
_OF_THE_KERNEL = re.compile(r"/(dev|sys)/")

_stuck: dict[str, threading.Thread] = {}
"""Threads that were left behind, by the path that holds them. They outlast a reload."""


class _LeftBehind(BaseException):
    """Ends a scan that another has replaced, before it can change anything."""


class _Scan(threading.Thread, Generic[T]):
    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__(name="kubeplug-scan", daemon=True)
        self.reading: list[str] | None = None
        """The path of the call in progress, in a list that is that call's own."""
        self.is_left_behind = False
        self.cpu_seconds = 0.0
        self.outcome: tuple[T] | BaseException = _LeftBehind()
        self._function = function

    def run(self) -> None:
        _current.scan = self
        try:
            self.outcome = (self._function(),)
        except BaseException as error:
            self.outcome = error
        self.cpu_seconds = time.thread_time()


class _Current(threading.local):
    scan: _Scan[Any] | None = None


_current = _Current()


def around_hangs(function: Callable[[], T]) -> T:
    """Runs a scan. If one of its reads hangs, it starts again, and that path is unreadable until the read returns."""
    while True:
        for path, thread in list(_stuck.items()):
            if not thread.is_alive():
                _stuck.pop(path, None)
        scan, seen = _Scan(function), None
        scan.start()
        while scan.is_alive():
            scan.join(STUCK_AFTER / 2)
            if seen and scan.reading is seen and len(_stuck) < _MOST_STUCK:
                scan.is_left_behind = True
                if scan.reading is seen:  # So it will see the flag before it does anything else.
                    _note_stuck(seen[0], scan)
                    break
            seen = scan.reading
        charge_this_thread(scan.cpu_seconds)
        if isinstance(outcome := scan.outcome, tuple):
            return outcome[0]
        if not isinstance(outcome, _LeftBehind):
            raise outcome


def _note_stuck(path: str, scan: threading.Thread) -> None:
    """Two paths that hang in one directory show a dead mount, where each of the others would hang as long."""
    directory = os.path.dirname(path)
    has_sibling = any(other != path and os.path.dirname(other) == directory for other in list(_stuck))
    _stuck[directory if has_sibling and directory != "/" and not _OF_THE_KERNEL.search(path) else path] = scan


def unless_absent(function: Callable[[str], T], path: str) -> T | None:
    """Returns `function(path)`, or None if nothing is there. Raises any other `OSError`, with the path in it.

    Within `around_hangs`, a call that hangs is left behind. Its path and all below are unreadable until it returns.
    """
    for stuck in list(_stuck) if _stuck else ():
        if path == stuck or path.startswith(f"{stuck}/"):
            raise OSError(errno.ETIMEDOUT, "it does not answer", stuck)
    if scan := _current.scan:
        outer = scan.reading
        scan.reading = [path]
    try:
        return function(path)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise OSError(error.errno, error.strerror, error.filename or path) from None
    finally:
        if scan:
            scan.reading = outer
            if scan.is_left_behind:
                raise _LeftBehind
