"""Keeps a socket in `plugins_registry`, which the kubelet finds by itself, also after it restarts.

The one socket serves the DRA calls too, so there is one path that must fit and one file to clean up.
"""

import asyncio
import errno
import hashlib
import logging
import os
import secrets
from contextlib import aclosing, suppress
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import NoReturn

from kubeplug.plugin import counters
from kubeplug.plugin.dra.service import VERSIONS, DraService
from kubeplug.plugin.logs import DriverLog
from kubeplug.plugin.state import Phase, State
from kubeplug.plugin.timers import Timers
from kubeplug.system.files import (
    make_directories,
)
from kubeplug.system.latest import Latest, Signal
from kubeplug.system.pacing import go_first
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.sockets import remove_if_dead
from kubeplug.system.tasks import first_of, move_on_after
from kubeplug.system.watch import watch
from kubeplug.wire import dra_methods, methods
from kubeplug.wire.proto import registration_pb2 as pb
from kubeplug.wire.rpc import MAX_SOCKET_PATH_BYTES, check_socket_path
from kubeplug.wire.server import Server, serve, unary

log = logging.getLogger(__name__)

_TOKEN_BYTES = 4
_SUFFIX = "-reg.sock"
_ENDING = "[0-9a-f]" * 2 * _TOKEN_BYTES + _SUFFIX
_REPLY_GRACE = 0.05


def socket_prefix(directory: Path, driver: str) -> str:
    """Returns the driver's name if the path then fits, else a digest of it. Raises `ConfigError` if neither does."""
    rest = "0" * 2 * _TOKEN_BYTES + _SUFFIX
    if len(os.fsencode(directory / f"{driver}-{rest}")) <= MAX_SOCKET_PATH_BYTES:
        return f"{driver}-"
    prefix = min(f"{driver}-", hashlib.sha256(driver.encode()).hexdigest()[:8] + "-", key=len)
    check_socket_path(directory / f"{prefix}{rest}")
    return prefix


def is_own_socket(name: str) -> bool:
    """Whether some instance of kubeplug has named it."""
    return fnmatchcase(name, f"*-{_ENDING}")


class DraRegistration:
    def __init__(self, driver: str, directory: Path, service: DraService, timers: Timers) -> None:
        self.state = Latest(State(Phase.WAITING, "waiting for the first discovery"))
        self.registrations = Signal()
        self._driver = driver
        self._log = DriverLog(log, driver)
        self._directory = directory
        self._prefix = socket_prefix(directory, driver)
        self._service = service
        self._timers = timers
        self._path: Path | None = None
        self._backoff = Backoff(0.1, 30.0)

    def remove_dead_sockets(self) -> None:
        """Removes those that a killed instance left. The kubelet would dial each for 10 s, again and again."""
        with suppress(OSError):
            for path in set(self._directory.glob(escape(self._prefix) + _ENDING)) - {self._path}:
                remove_if_dead(path)

    async def run(self) -> NoReturn:
        while True:
            try:
                reason = await self._serve()
            except OSError as error:
                is_denied = isinstance(error, PermissionError) or error.errno == errno.EROFS
                advice = "; run as root, with it mounted writable" if is_denied else ""
                reason = f"cannot use {self._directory}: {error.strerror}{advice}"
            self._enter(Phase.WAITING, reason, logging.ERROR)
            await asyncio.sleep(self._backoff.next())

    async def _serve(self) -> str:
        """Serves one socket, and returns why that ended. Its name is new, as the kubelet backs off by path."""
        path = self._path = self._directory / f"{self._prefix}{secrets.token_hex(_TOKEN_BYTES)}{_SUFFIX}"
        refusal: Latest[str] = Latest("")

        async def get_info(_: pb.Empty) -> pb.PluginInfo:
            go_first()
            kind = dra_methods.PLUGIN_TYPE
            return pb.PluginInfo(type=kind, name=self._driver, endpoint=str(path), supported_versions=VERSIONS)

        async def notify(status: pb.RegistrationStatus) -> pb.Empty:
            go_first()
            if status.plugin_registered:
                self._backoff.reset()
                self._enter(Phase.REGISTERED, f"registered on {path.name}")
                counters.REGISTRATIONS[self._driver] += 1
                self.registrations.fire()
            else:
                refusal.set(f"the kubelet did not register it: {status.error}")
            return pb.Empty()

        routes = [unary(methods.GET_INFO, get_info), unary(methods.NOTIFY_REGISTRATION_STATUS, notify)]
        make_directories(self._directory, 0o750)
        self.remove_dead_sockets()
        async with serve(path, [*routes, *self._service.routes()]) as server:
            hint = "if it does not, check --kubelet-root"
            self._enter(Phase.WAITING, f"waiting for the kubelet to find our socket in {self._directory}; {hint}")
            try:
                return await first_of(refusal.until(bool), _deleted(server))
            finally:
                await self._drain(bool(refusal.value))

    async def _drain(self, refused: bool) -> None:
        """Lets the calls in flight end, since a prepare that is cut off delays its pod by a minute."""
        if refused or self._service.calls_in_flight.value:
            async with move_on_after(self._timers.drain):
                await self._service.calls_in_flight.until(lambda count: not count)
            await asyncio.sleep(_REPLY_GRACE)

    def _enter(self, phase: Phase, detail: str, level: int = logging.INFO) -> None:
        self._log.log(level, detail, extra={"state": phase})
        self.state.set(State(phase, detail))


async def _deleted(server: Server) -> str:
    async with aclosing(watch(escape(os.fspath(server.file.path)))) as changes:
        while server.file.in_place:
            await anext(changes)
    return "our socket was deleted, so we make another"
