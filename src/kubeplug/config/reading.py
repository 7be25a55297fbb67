"""Reads a config file's bytes, and tells whether its writer has finished.

The first half of a config is often valid, and selects more than the whole does.
"""

import fcntl
import logging
import os
import select
import signal
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kubeplug.errors import ConfigError

log = logging.getLogger(__name__)

MAX_BYTES = 1024 * 1024  # As for a ConfigMap.

RETRY_INTERVAL = 0.1
_PIPE_TIMEOUT = 5.0
_LEASES_NEED_A_SERVER = ("nfs", "nfs4", "cifs", "smb3")  # Without its delegation, these refuse as if for a writer.


class StillOpenError(ConfigError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path}: a program has it open for writing, so it may be half written; let that one close it")


class Content(NamedTuple):
    data: bytes
    """At most one byte more than `MAX_BYTES`."""
    has_writer: bool | None
    """None where the kernel does not tell."""


def read_now(path: Path, *, pipes: bool = False) -> Content:
    """Reads the file as it is, or raises `ConfigError`. Only with `pipes` can it block."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY)) as file:
            descriptor, start = file.fileno(), b""
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISFIFO(mode) or file.isatty():
                if not pipes:
                    raise ConfigError(f"{path}: is a pipe or a terminal, which is read only at start; make it a file")
                start = _start_of_pipe(descriptor, path)
                os.set_blocking(descriptor, True)
            has_writer = _take_lease(descriptor) if stat.S_ISREG(mode) else False
            try:
                return Content(start + (file.read(MAX_BYTES + 1 - len(start)) or b""), has_writer)
            finally:
                with suppress(OSError):  # Closing would not end the lease if a driver has forked meanwhile.
                    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the file: {error.strerror}; check the path") from error


def read_when_closed(path: Path, patience: float, *, pipes: bool = False) -> Content:
    """Waits up to `patience` seconds for the file's writers to close it."""
    started, has_said = time.monotonic(), False
    while (content := read_now(path, pipes=pipes)).has_writer and (waited := time.monotonic() - started) < patience:
        if waited > 1 and not has_said:
            log.warning("%s; waiting for that", StillOpenError(path))
            has_said = True
        time.sleep(RETRY_INTERVAL)
    return content


def _start_of_pipe(descriptor: int, path: Path) -> bytes:
    """Gives a writer time to open the pipe, and returns what had to be read in order to tell."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    if poller.poll(_PIPE_TIMEOUT * 1000):
        return b""
    try:
        if start := os.read(descriptor, 1):
            return start
    except BlockingIOError:  # It has a writer, which is slow.
        return b""
    raise ConfigError(f"{path}: is a pipe that nothing writes to; start its writer, or make it a file")


def _take_lease(descriptor: int) -> bool | None:
    """Returns whether the file has a writer. If not, a read lease now holds off any that comes."""
    try:
        # A writer that has to wait makes the kernel send SIGIO, which would end us. SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return None if _file_system(descriptor) in _LEASES_NEED_A_SERVER else True
    except OSError:  # The file is not ours and we lack CAP_LEASE, or its file system has no leases.
        return None
    return False


def _file_system(descriptor: int) -> str | None:
    device = os.fstat(descriptor).st_dev
    with suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").split("\n"):
            if line.split(" ")[2:3] == [f"{os.major(device)}:{os.minor(device)}"]:
                return line.partition(" - ")[2].split(" ")[0]
    return None
