"""Stands between the checker and a plugin, as a container runtime would. It is run as a script, on the bare library.

Every descendant of the plugin stays its descendant, and it kills them all when the plugin ends or its own standard
input closes. So nothing outlives the checker, however that ends, and no other process is ever signalled.

It reads one line of JSON, then `STOP` or `WIND_UP` for each SIGTERM to send. On the descriptor in its argument it
writes `started` or `error TEXT`, perhaps `unhandled`, and then `ended STATUS`.
"""

import ctypes
import errno
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

STOP = b"s"
"""As a runtime does it: only the first process is signalled, and the others are killed when that ends."""
WIND_UP = b"w"
"""If the first process dies of the signal, as a shell does, the others get it too."""

_SET_CHILD_SUBREAPER = 36
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_KILL_TIMEOUT = 5.0  # A process that is stuck in a device driver cannot be killed.


def read_stat(entry: str) -> list[bytes]:
    """The state, the parent, and what follows. The name before them may hold anything."""
    with open(f"/proc/{entry}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split() or [b"X", b"0"]


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            children.setdefault(int(read_stat(name)[1]), []).append(int(name))
    found = children.pop(ancestor, [])
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def _libc(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, flags: int, filesystem: bytes | None = None) -> None:
    _libc("mount", os.fsencode(source), os.fsencode(target), filesystem, ctypes.c_ulong(flags), None)


def _enter_private_mounts() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _libc("unshare", _NEW_MOUNTS)
    except PermissionError:
        _libc("unshare", _NEW_MOUNTS | _NEW_USER)
        for name, text in ("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1"):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("none", "/", _RECURSIVE | _SLAVE)


def _redirect(path: str, destination: str) -> None:
    """A directory may not exist here, or be made anew there, so it becomes a link in a private copy of its parent."""
    if os.path.isfile(destination):
        _mount(destination, path, _BIND)
        return
    directory, name = os.path.realpath(os.path.dirname(path)), os.path.basename(path)
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    entries = set(os.listdir(descriptor)) - {name}
    _mount("tmpfs", directory, 0, b"tmpfs")
    os.chmod(directory, 0o755)
    for entry in entries:
        old, new = f"/proc/self/fd/{descriptor}/{entry}", f"{directory}/{entry}"
        with suppress(OSError):  # It has gone, or is out of this user's reach anyway.
            if os.path.islink(old):
                os.symlink(os.readlink(old), new)
                continue
            (os.mkdir if os.path.isdir(old) else os.mknod)(new)
            _mount(old, new, _BIND | _RECURSIVE)
    os.close(descriptor)
    os.symlink(destination, f"{directory}/{name}")


def _start(command: list[str], environment: dict[str, str], redirects: dict[str, str]) -> int:
    _libc("prctl", _SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    if redirects:
        try:
            _enter_private_mounts()
            for path, destination in redirects.items():
                _redirect(path, destination)
        except OSError as error:
            advice = "--standard-paths needs root with CAP_SYS_ADMIN, or unprivileged user namespaces"
            raise OSError(errno.EPERM, f"no private mount namespace ({error.strerror}); {advice}") from error
    return os.posix_spawnp(
        command[0],
        command,
        environment,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setpgroup=0,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP),
    )


def _reap() -> dict[int, int]:
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


def _signal_all(number: int) -> bool:
    left = descendants(os.getpid())
    for pid in left:
        with suppress(OSError):
            os.kill(pid, number)
    return bool(left)


def _handles_sigterm(pid: int) -> bool:
    with open(f"/proc/{pid}/status", "rb") as file:
        mask = next(line.split()[1] for line in file if line.startswith(b"SigCgt:"))
    return bool(int(mask, 16) >> (signal.SIGTERM - 1) & 1)


def _watch(plugin: int, wakeups: int, report: Callable[[str], None]) -> int:
    status, winding_up, handled = None, False, True
    while True:
        ready = select.select([0, wakeups], [], [])[0]
        if wakeups in ready and signal.SIGTERM in os.read(wakeups, 4096):
            return -signal.SIGKILL
        if 0 in ready:
            if not (orders := os.read(0, 4096)):
                return -signal.SIGKILL
            if status is None:
                winding_up, handled = WIND_UP in orders, _handles_sigterm(plugin)
                os.kill(plugin, signal.SIGTERM)
        if (ended := _reap().get(plugin)) is not None:
            status = ended
            if status == -signal.SIGTERM and not handled:
                report("unhandled")
            if not (winding_up and status == -signal.SIGTERM and _signal_all(signal.SIGTERM)):
                return status
        elif status is not None and not descendants(os.getpid()):
            return status


def main() -> None:
    reports = int(sys.argv[1])
    os.set_inheritable(reports, False)

    def report(text: str) -> None:
        with suppress(BrokenPipeError):
            os.write(reports, f"{text}\n".encode())

    wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer)
    for number in signal.SIGCHLD, signal.SIGTERM:
        signal.signal(number, lambda *_: None)
    if not (order := sys.stdin.buffer.readline()):
        return
    try:
        plugin = _start(**json.loads(order))
    except OSError as error:
        # The program itself was found before, so what is missing is named inside it.
        hint = "; is its interpreter missing, or does its first line end in CR?" if error.errno == errno.ENOENT else ""
        report(f"error {error.strerror}{hint}")
        return
    try:
        report("started")
        status = _watch(plugin, wakeups, report)
    finally:
        deadline = time.monotonic() + _KILL_TIMEOUT
        while _signal_all(signal.SIGKILL) and time.monotonic() < deadline:
            select.select([wakeups], [], [], 0.002)
            _reap()
    report(f"ended {status}")


if __name__ == "__main__":
    main()
