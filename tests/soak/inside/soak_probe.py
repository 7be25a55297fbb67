"""What the soak needs from inside the plugin's process, by signals. It outlives the drivers, which reloads replace."""

import asyncio
import ctypes
import fcntl
import functools
import gc
import json
import logging
import os
import re
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from grpclib.server import Handler


class Probe:
    def __init__(self):
        self.loop = asyncio.get_running_loop()
        self.hoard = []
        """What a sabotage leaks."""
        self._vitals, self._reports, self._edit = Path(os.environ["SOAK_VITALS"]), 0, 0
        self._log, self._pipe, self._is_blocked = os.dup(2), os.pipe(), False
        os.set_blocking(self._pipe[0], False)
        fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, 4096)
        self.loop.add_signal_handler(signal.SIGUSR1, self._report_vitals)
        self.loop.add_signal_handler(signal.SIGUSR2, _cut_accepted_connections)
        self.loop.add_signal_handler(signal.SIGRTMIN, self._block_or_free_the_log)
        _replace(self._vitals, json.dumps({"number": 0}))

    def report_edit(self, number):
        """Says which edit of the config is being served. A retired driver has an earlier one."""
        if number > self._edit:
            _replace(self._vitals.with_suffix(".edit"), str(number))
            self._edit = number

    def _block_or_free_the_log(self):
        """Puts a pipe that nobody reads in stderr's place, and overfills it; or passes on what that has taken."""
        self._is_blocked = not self._is_blocked
        os.dup2(self._pipe[1] if self._is_blocked else self._log, 2)
        with suppress(BlockingIOError):
            while not self._is_blocked:
                os.write(self._log, os.read(self._pipe[0], 2**16))
        if self._is_blocked:
            for _ in range(fcntl.fcntl(self._pipe[1], fcntl.F_GETPIPE_SZ) // 1000 + 1):
                logging.getLogger("kubeplug.soak").warning("%s", "." * 1000)

    def _report_vitals(self):
        _clear_bounded_caches()
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # What glibc keeps of freed memory is no leak.
        self._reports += 1
        vitals = {
            "number": self._reports,
            "time": time.time(),
            "modules": len(sys.modules),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "open": [*_open_files(), *(task.get_coro().__qualname__ for task in asyncio.all_tasks())],
            "threads": len(os.listdir("/proc/self/task")),
            "tasks": len(asyncio.all_tasks()),
            "objects": sys.getallocatedblocks(),
            "memory": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024,
        }
        vitals["allocated"] = _allocated() or vitals["memory"]
        _replace(self._vitals, json.dumps(vitals))


probe = functools.cache(Probe)


def _clear_bounded_caches():
    """They fill slowly, and would pass for a leak."""
    re.purge()
    sys._clear_type_cache()
    for each in gc.get_objects():
        if type(each) is type(probe) and each.cache_parameters()["maxsize"]:
            each.cache_clear()
        elif issubclass(type(each), Handler):  # It keeps up to ten ended calls.
            each.__gc_collect__()


class _MallocInfo(ctypes.Structure):
    _fields_ = (("_", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("_2", ctypes.c_size_t * 2),
                ("used", ctypes.c_size_t), ("_3", ctypes.c_size_t * 2))  # fmt: skip


def _allocated():
    """KiB in use by malloc, which has all but Python's small objects. None without glibc."""
    if mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):
        mallinfo.restype = _MallocInfo
        return ((info := mallinfo()).used + info.mapped) // 1024
    return None


def _open_files():
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            yield os.readlink(f"/proc/self/fd/{descriptor}").partition(":[")[0]


def _replace(path, text):
    (new := Path(f"{path}.new")).write_text(text)
    new.replace(path)


def _cut_accepted_connections():
    """A real kubelet cannot be asked to drop a stream. Both ends see this as the other's doing."""
    for descriptor in range(256):  # Listing them would take one.
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as found:
                    listening = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    if found.family == socket.AF_UNIX and found.getsockname() and not listening:
                        found.shutdown(socket.SHUT_RDWR)
