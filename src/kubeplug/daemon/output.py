"""Standard output and error that never hold up their writer, since a full pipe must not take the devices away."""

import atexit
import io
import logging
import os
import select
import sys
import threading
import time
from typing import Any

from kubeplug.model.text import counted

log = logging.getLogger(__name__)

MOST_QUEUED_BYTES = 2**20

_LONGEST_WAIT = 0.05
_WAITING_SHARE = 0.01
_LAST_WORDS = 1.0

_outputs: list["QueuedOutput"] = []


class QueuedOutput(io.RawIOBase):
    """Writes to a descriptor on a thread, and drops whole writes while its queue is full.

    A writer waits for its text to go out, so that a crash loses no line. That takes it at most a hundredth of its time.
    """

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._queue = bytearray()
        self._waited_until = 0.0
        self._thread = threading.Thread(target=self._keep_writing, name=f"kubeplug-{name}", daemon=True)
        self._thread.start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        text = bytes(data)
        if os.getpid() != self._pid:  # A driver's forked child has no such thread.
            return os.write(self._descriptor, text)
        with self._changed:
            if len(self._queue) >= MOST_QUEUED_BYTES:
                self.dropped_lines += text.count(b"\n")
                return len(text)
            self._queue += text
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:
            self._wait_patiently()
        return len(text)

    def _wait_patiently(self) -> None:
        started = time.monotonic()
        owed = max(0.0, self._waited_until - started)
        if (patience := _LONGEST_WAIT - owed * _WAITING_SHARE) > _LONGEST_WAIT / 10:
            self.drain(patience)
            self._waited_until = started + owed + min(patience, time.monotonic() - started) / _WAITING_SHARE

    def drain(self, timeout: float) -> None:
        if os.getpid() == self._pid:
            with self._changed:
                self._changed.wait_for(lambda: not self._queue, timeout)

    def _keep_writing(self) -> None:
        reported = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                # Whole lines, and no more than a pipe keeps apart from another writer's.
                text = bytes(self._queue[: self._queue.rfind(b"\n", 0, select.PIPE_BUF) + 1 or None])
            is_written = self._write_whole(text)
            if is_written and len(self._queue) == len(text) and (unreported := self.dropped_lines - reported):
                reported += unreported
                log.warning("%s took no more for a while, so it lacks %s", self.name, counted(unreported, "line"))
            with self._changed:
                del self._queue[: len(text)]
                self.dropped_lines += 0 if is_written else text.count(b"\n")
                self._changed.notify_all()

    def _write_whole(self, text: bytes) -> bool:
        while text:
            try:
                text = text[os.write(self._descriptor, text) :]
            except BlockingIOError:  # Whoever shares the pipe has made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:  # The reader has gone, or the disk is full.
                return False
        return True


def queue_standard_streams() -> None:
    """Replaces `sys.stdout` and `sys.stderr`, so that a driver's `print` is as safe as the log."""
    for name in "stdout", "stderr":
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            _outputs.append(output := QueuedOutput(stream.fileno(), name))
            setattr(sys, name, io.TextIOWrapper(output, stream.encoding, "backslashreplace", line_buffering=True))
    atexit.register(drain_standard_streams)


def drain_standard_streams() -> None:
    """Gives what is queued a moment to go out, before the process ends."""
    deadline = time.monotonic() + _LAST_WORDS
    for output in _outputs:
        output.drain(deadline - time.monotonic())


def dropped_lines() -> int:
    return sum(output.dropped_lines for output in _outputs)
