"""The socket on which `kubeplug run` answers `status`, `cordon` and `uncordon`: a line of JSON each way.

Each instance has its own, in a directory that only its owner can enter. By them, instances also see each other.
"""

import asyncio
import hashlib
import json
import logging
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from glob import escape, glob
from pathlib import Path
from typing import Any

from kubeplug.errors import KubeplugError, describe
from kubeplug.model.dra_names import dns_label
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.forks import close_on_fork
from kubeplug.system.latest import Signal
from kubeplug.system.sockets import remove_if_dead
from kubeplug.system.tasks import background
from kubeplug.system.watch import on_change

log = logging.getLogger(__name__)

Message = dict[str, Any]

SHOWN_OF_A_HASH = 12
"""The characters of a hashed ID that `status` prints, and so that people type for `cordon`."""

_DIRECTORY = "control"
_LONGEST_REQUEST = 64 * 1024
_TIMEOUT = 20.0
_RIVAL_POLL = 2.0  # An instance that is killed leaves its socket, with no event.


@contextmanager
def _short(path: Path) -> Iterator[str]:
    """Gives a path to the same file that fits in a socket's address, however long its directory's is."""
    descriptor = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}"
    finally:
        os.close(descriptor)


def _connect(path: Path) -> socket.socket:
    with _short(path) as address:
        client = socket.socket(socket.AF_UNIX)
        try:
            client.settimeout(_TIMEOUT)
            client.connect(address)
        except OSError:
            client.close()
            raise
    return client


class ControlSocket:
    """Made by `control_socket`."""

    def __init__(self, paths: KubeletPaths, profile: str | None, dra_driver: str | None) -> None:
        """`profile` is `RELEASE/[NAME]`. Without the plugin directory, the socket goes in that of `dra_driver`."""
        self.answer: Callable[[Message], Awaitable[Message]] | None = None
        self._parents = [paths.own_directory, *([paths.plugin_data(dra_driver)] if dra_driver else [])]
        release, _, name = (profile or "").rpartition("/")
        self.profile = dns_label(name) if name else ""
        self._prefix = f"{hashlib.sha256(os.fsencode(release)).hexdigest()[:10]}." if name else ""
        self._name = f"{self._prefix}{self.profile}{'.' if name else ''}{secrets.token_hex(4)}.sock"
        self._path: Path | None = None
        self._listener: socket.socket | None = None
        self._changes = Signal()
        self._problem: str | None = None

    def rival_profiles(self) -> list[str]:
        """Returns the other profiles of our release that run on this node."""
        alive = [path.name for path in self._sweep() if self._prefix and path.name.startswith(self._prefix)]
        return sorted({name.split(".")[1] for name in alive} - {self.profile})

    def outranked_by(self) -> str | None:
        """Returns the profile that matches this node too, and comes first by name."""
        return next((name for name in self.rival_profiles() if name < self.profile), None)

    async def until_outranked(self, wanted: bool) -> None:
        while bool(self.outranked_by()) != wanted:
            await self._changes.changed_from(self._changes.value, None if wanted else _RIVAL_POLL)

    def _sweep(self) -> list[Path]:
        """Returns the sockets of the other instances, and removes those that killed ones have left."""
        alive = []
        for path in set(self._path.parent.glob("*.sock")) - {self._path} if self._path else ():
            with suppress(OSError), _short(path) as address:
                if remove_if_dead(address):
                    continue
            alive.append(path)
        return alive

    def _listen(self, serve: Callable[[socket.socket], object]) -> None:
        """Makes the socket if it is missing, as it is after the kubelet's directory has been made anew."""
        self._changes.fire()
        if self._path and os.path.exists(self._path):
            return
        self._close()
        for parent in (parent for parent in self._parents if parent.parent.is_dir()):
            listener = close_on_fork(socket.socket(socket.AF_UNIX))
            try:
                parent.mkdir(mode=0o700, exist_ok=True)
                (parent / _DIRECTORY).mkdir(mode=0o700, exist_ok=True)
                # It listens before it has its name, so that whoever finds it can connect.
                with _short(path := parent / _DIRECTORY / self._name) as address:
                    listener.bind(f"{address}~")
                    os.chmod(f"{address}~", 0o600)
                    listener.listen()
                    os.rename(f"{address}~", address)
            except OSError as error:
                listener.close()
                if self._problem != (problem := f"cannot make a socket in {parent}: {error.strerror}"):
                    log.warning("%s, so 'kubeplug status' cannot reach this process", problem)
                self._problem = problem
                continue
            self._path, self._listener = path, listener
            listener.setblocking(False)
            asyncio.get_running_loop().add_reader(listener, serve, listener)
            self._sweep()
            return

    def _close(self) -> None:
        if self._listener and self._path:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            with suppress(OSError):
                self._path.unlink()
                self._path.parent.rmdir()
                if self._path.parent.parent == self._parents[0]:
                    self._parents[0].rmdir()
        self._listener = self._path = None

    async def _converse(self, connected: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connected, limit=_LONGEST_REQUEST)
        with closing(writer), suppress(OSError, ValueError):  # These include the time-out, and a line that is no JSON.
            async with asyncio.timeout(_TIMEOUT):
                request = json.loads(await reader.readline())
                try:
                    reply = await self.answer(request) if self.answer else {"error": "kubeplug is starting; try again"}
                except Exception as error:  # A question must not be able to end the process.
                    log.debug("cannot answer %r", request, exc_info=error)
                    reply = {"error": describe(error)}
                writer.write(json.dumps(reply).encode() + b"\n")
                writer.transport.set_write_buffer_limits(0)
                await writer.drain()


@asynccontextmanager
async def control_socket(
    paths: KubeletPaths, profile: str | None, dra_driver: str | None
) -> AsyncIterator[ControlSocket]:
    """Keeps the socket for a block. It is made as soon as the kubelet's directory exists."""
    control = ControlSocket(paths, profile, dra_driver)

    def accept(listener: socket.socket) -> None:
        with suppress(OSError):
            connected = close_on_fork(listener.accept()[0])
            spawn(control._converse(connected)).add_done_callback(lambda _: connected.close())

    async with background() as spawn:
        try:
            control._listen(accept)
            patterns = [f"{escape(os.fspath(parent))}/{_DIRECTORY}/*.sock" for parent in control._parents]
            spawn(on_change(patterns, lambda: control._listen(accept)))
            yield control
        finally:
            control._close()


@dataclass(frozen=True)
class Answer:
    reply: Message
    is_near: bool
    """Whether the instance runs in our own container, or on the host as we do."""


def ask_instances(paths: KubeletPaths, request: Message) -> Sequence[Answer]:
    """Asks every `kubeplug run` on this node, the nearest first. Raises `KubeplugError` if none answers."""
    answers, directory = [], paths.own_directory / _DIRECTORY
    try:
        names = os.listdir(directory) if os.path.lexists(paths.own_directory) else []
    except FileNotFoundError:
        names = []
    except OSError as error:
        raise KubeplugError(f"cannot look in {directory}: {error.strerror}; run this as root, as with sudo") from error
    beside_claims = glob(f"{escape(os.fspath(paths.root))}/plugins/*/{_DIRECTORY}/*.sock")
    for path in sorted([*(directory / name for name in names if name.endswith(".sock")), *map(Path, beside_claims)]):
        try:
            with _connect(path) as client, client.makefile("rb") as replies:
                pid = struct.unpack("i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
                client.sendall(json.dumps(request).encode() + b"\n")
                answers.append(Answer(json.loads(replies.readline()), pid != 0))
        except PermissionError as error:
            raise KubeplugError(f"cannot open {path}: {error.strerror}; run this as root, as with sudo") from error
        except TimeoutError as error:
            raise KubeplugError(f"the kubeplug on {path} has not answered in {_TIMEOUT:g} s; see its log") from error
        except (OSError, ValueError):  # It has been killed, or is just ending.
            continue
    if not answers:
        is_hidden = any(
            os.path.isdir(each) and not os.access(each, os.X_OK) for each in (paths.root, paths.plugin_directory)
        )
        fix = (
            "run this as root, as with sudo"
            if is_hidden
            else "if it is running, run this in its pod, with 'kubectl exec', or give it the same --plugin-directory"
        )
        raise KubeplugError(f"no 'kubeplug run' answers in {paths.plugin_directory}; {fix}")
    return sorted(answers, key=lambda answer: not answer.is_near)
