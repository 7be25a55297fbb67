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
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from glob import escape, glob
from pathlib import Path
from typing import Any

from kubeplug.errors import KubeplugError, describe
from kubeplug.model.dra_names import dns_label
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.containment import keep_trying
from kubeplug.system.descriptors import close_on_fork, descriptor_share
from kubeplug.system.files import KnownFile, list_directory
from kubeplug.system.latest import Signal
from kubeplug.system.sockets import Acceptor, remove_if_dead
from kubeplug.system.tasks import background
from kubeplug.system.watch import on_change

log = logging.getLogger(__name__)

Message = dict[str, Any]

SHOWN_OF_A_HASH = 12
"""The characters of a hashed ID that `status` prints, and so that people type for `cordon`."""

_DIRECTORY = "control"
_LONGEST_REQUEST = 64 * 1024
_MOST_CLIENTS = 64
_TIMEOUT = 20.0
_PAUSE = 0.001  # Between clients, so that each is read before a flood can push it out.
_RETRY = 2.0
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
        self._file: KnownFile | None = None
        self._listening = ExitStack()
        self._acceptors: list[Acceptor] = []
        self._others: list[Path] = []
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
        if not self._file:
            return []
        ours = self._file.path
        with suppress(OSError), _short(ours) as address:  # While we cannot look, those last seen still count.
            names = {name for name in list_directory(ours.parent) if name.endswith(".sock")} - {ours.name}
            self._others = [ours.with_name(n) for n in names if not remove_if_dead(Path(address).with_name(n))]
        return self._others

    async def _keep_listening(self) -> None:
        while True:
            await self._changes.changed_from(self._changes.value, _RETRY if self._problem else None)
            self._listen()

    def _listen(self) -> None:
        """Makes the socket if it is missing, as it is after the kubelet's directory has been made anew."""
        if self._file and self._file.in_place:
            return
        self._listening.close()
        for parent in (parent for parent in self._parents if os.path.isdir(parent.parent)):
            try:
                self._listen_in(parent)
            except OSError as error:
                self._listening.close()
                if self._problem != (problem := f"cannot make a socket in {parent}: {error.strerror}"):
                    log.warning("%s, so 'kubeplug status' cannot reach this process", problem)
                self._problem = problem
                continue
            self._problem = None
            self._sweep()
            return

    def _listen_in(self, parent: Path) -> None:
        def make_room() -> None:
            acceptor.drop_oldest_over(descriptor_share(_MOST_CLIENTS))

        listener = self._listening.enter_context(close_on_fork(socket.socket(socket.AF_UNIX)))
        parent.mkdir(mode=0o700, exist_ok=True)
        (parent / _DIRECTORY).mkdir(mode=0o700, exist_ok=True)
        # It listens before it has its name, so that whoever finds it can connect.
        with _short(path := parent / _DIRECTORY / self._name) as address:
            listener.bind(f"{address}~")
            os.chmod(f"{address}~", 0o600)
            listener.listen(socket.SOMAXCONN)
            os.rename(f"{address}~", address)
        self._listening.callback(self._remove, path)
        self._file, acceptor = KnownFile(path), Acceptor(listener, str(path), self._converse, make_room, _PAUSE)
        self._acceptors = [*(earlier for earlier in self._acceptors if earlier.clients), acceptor]
        self._listening.callback(acceptor.stop_accepting)

    def _remove(self, path: Path) -> None:
        self._file = None
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()
            if path.parent.parent == self._parents[0]:
                self._parents[0].rmdir()

    async def _close(self) -> None:
        self._listening.close()
        for acceptor in self._acceptors:
            await acceptor.drop_all()

    async def _converse(self, client: socket.socket) -> None:
        loop, line = asyncio.get_running_loop(), b""
        with suppress(OSError, ValueError, RecursionError):  # These include the time-out, and a line that is no JSON.
            async with asyncio.timeout(_TIMEOUT):
                while b"\n" not in line and (more := await loop.sock_recv(client, _LONGEST_REQUEST - len(line))):
                    line += more
                request = json.loads(line.partition(b"\n")[0])
                try:
                    reply = await self.answer(request) if self.answer else {"error": "kubeplug is starting; try again"}
                except Exception as error:  # A question must not be able to end the process.
                    log.debug("cannot answer %r", request, exc_info=error)
                    reply = {"error": describe(error)}
                await loop.sock_sendall(client, json.dumps(reply).encode() + b"\n")


@asynccontextmanager
async def control_socket(
    paths: KubeletPaths, profile: str | None, dra_driver: str | None
) -> AsyncIterator[ControlSocket]:
    """Keeps the socket for a block. It is made as soon as the kubelet's directory exists."""
    control = ControlSocket(paths, profile, dra_driver)
    patterns = [f"{escape(os.fspath(parent))}/{_DIRECTORY}/*.sock" for parent in control._parents]
    try:
        control._listen()
        async with background(
            keep_trying("keeping the control socket", control._keep_listening),
            keep_trying("watching the control socket", on_change, patterns, control._changes.fire),
        ):
            yield control
    finally:
        await control._close()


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
