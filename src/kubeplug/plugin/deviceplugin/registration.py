"""Keeps one resource registered with the kubelet, whatever happens to either side.

Events only prompt a look at the present state, so a missed, repeated or reordered one does no harm.
"""

import asyncio
import errno
import hashlib
import logging
import os
import re
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import NoReturn

from kubeplug.errors import ConfigError, describe
from kubeplug.model.text import counted
from kubeplug.plugin import counters
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.deviceplugin.registrar import Registrar
from kubeplug.plugin.deviceplugin.resource import Resource
from kubeplug.plugin.deviceplugin.service import DevicePluginService
from kubeplug.plugin.paths import OWN_DIRECTORY
from kubeplug.plugin.state import Phase, State
from kubeplug.system.containment import keep_trying
from kubeplug.system.files import is_dead_mount
from kubeplug.system.latest import Latest
from kubeplug.system.locks import FileLock, is_locked
from kubeplug.system.pacing import go_first
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import first_of, move_on_after
from kubeplug.wire import methods
from kubeplug.wire.methods import KUBELET_SOCKET
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.rpc import MAX_SOCKET_PATH_BYTES, RpcError, Status
from kubeplug.wire.server import Server, serve

log = logging.getLogger(__name__)

_FIRST_RETRY = 0.001
_LONGEST_RETRY = 0.5
_LONGEST_WAIT_FOR_EVENT = 30.0
_SETTLED_AFTER = 0.25
_ACCESS_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS)
_SOCKET = re.compile(r"kp-.*(?P<resource>[0-9a-f]{12})-[0-9a-f]{8}\.sock")
_SHORTEST_SOCKET = len("kp-0123456789ab-01234567.sock")


def check_plugin_directory(directory: Path) -> None:
    if (spare := _spare_bytes(directory)) < 0:
        raise ConfigError(
            f"a socket path in {directory} would have {MAX_SOCKET_PATH_BYTES - spare} bytes, and Linux allows "
            f"{MAX_SOCKET_PATH_BYTES}; give --plugin-directory a path that is {counted(-spare, 'byte')} shorter, "
            "such as a symbolic link to it"
        )


def _spare_bytes(directory: Path) -> int:
    return MAX_SOCKET_PATH_BYTES - len(os.fsencode(directory)) - len("/") - _SHORTEST_SOCKET


def is_foreign_socket(name: str) -> bool:
    return name.endswith(".sock") and name != KUBELET_SOCKET and not _SOCKET.fullmatch(name)


class ResourceFiles:
    """The lock and the sockets that one resource owns in the plugin directory."""

    def __init__(self, directory: Path, resource: str) -> None:
        self._directory = directory
        # Instances of different releases find each other by these names, so they must never change.
        self._tag = hashlib.sha256(resource.encode()).hexdigest()[:12]
        # Our path may be shorter than the kubelet's own for the same directory, so the label stays short too.
        self._label = f"{resource.partition('/')[2][:16]}-"[: _spare_bytes(directory)]
        self.lock = directory / OWN_DIRECTORY / f"{self._tag}.lock"

    def fresh_socket(self) -> Path:
        """Returns a path that was never used; see "A used socket path" in `quirks`."""
        return self._directory / f"kp-{self._label}{self._tag}-{os.urandom(4).hex()}.sock"

    def remove_stale_sockets(self) -> None:
        """Removes the resource's sockets. For the lock's holder, those are a killed predecessor's."""
        for name in os.listdir(self._directory):
            if self._tag in name and (match := _SOCKET.fullmatch(name)) and match["resource"] == self._tag:
                with suppress(FileNotFoundError):
                    (self._directory / name).unlink()


class ResourceRegistration:
    def __init__(self, resource: Resource, context: PluginContext, registrar: Registrar) -> None:
        directory = context.paths.plugin_directory
        self.resource = resource
        self.state = Latest(State(Phase.WAITING, "starting"))
        self.registrations = 0
        self.is_placeholder = False
        """Whether it takes no lock, and so gives way to any instance that has devices for the resource."""
        self._context = context
        self._directory = directory
        self._registrar = registrar
        self._kubelet_socket = registrar.kubelet_socket
        self._changes = registrar.directory_changes
        self._files = ResourceFiles(directory, resource.name)
        self._lock = FileLock(self._files.lock)
        self._reason_to_renew: Latest[str | None] = Latest(None)
        self._warned_of_full_disk = False
        self._kubelet = 0
        self._retry = Backoff(_FIRST_RETRY, _LONGEST_RETRY)
        self._idle = Backoff(_FIRST_RETRY, _LONGEST_WAIT_FOR_EVENT)

    def renew(self, reason: str) -> None:
        """Ends the present registration, and so starts another."""
        self._reason_to_renew.set(reason)

    async def run(self) -> None:
        try:
            await keep_trying(f"{self.resource.name}: registering", self._keep_registered)
        finally:
            self._lock.release()
            self._registrar.dismiss(self)

    async def _keep_registered(self) -> NoReturn:
        while True:
            try:
                await self._step()
            except OSError as error:
                # A file that vanishes under us is a restart in progress, not a fault.
                if not isinstance(error, FileNotFoundError):
                    self._enter(Phase.WAITING, self._explain(error), logging.ERROR)
                await self._back_off()
            except Exception as error:
                self._enter(Phase.WAITING, f"registering failed: {describe(error)}", logging.DEBUG)
                raise

    async def _step(self) -> None:
        seen = self._changes.value
        if self._kubelet != (kubelet := self._registrar.kubelet()):
            self._kubelet = kubelet
            self._retry.reset()  # A new kubelet admits pods within a second of its start.
        if not self._directory.is_dir():
            hint = "is the kubelet running, and is this its --plugin-directory?"
            self._enter(Phase.WAITING, f"waiting for {self._directory} to exist; {hint}")
        elif is_dead_mount(self._directory):
            detail = f"{self._directory} is a mount of a directory that the host has deleted; restart this container"
            self._enter(Phase.WAITING, detail, logging.ERROR, needs_restart=True)
        elif not self._registrar.admit(self):
            self._enter(Phase.WAITING, "the limit on open files is too low for it; see the log", logging.DEBUG)
        elif not self._take_lock():
            self._enter(Phase.STANDBY, "standing by: another instance serves it, and we take over when it ends")
        elif not self._kubelet_socket.exists():
            self._enter(Phase.WAITING, f"waiting for the kubelet to create {self._kubelet_socket}")
        else:
            self._idle.reset()
            await self._register_once()
            return
        if await self._changes.changed_from(seen, self._idle.next()):
            self._idle.reset()

    def _take_lock(self) -> bool:
        if self._lock.held:
            return True
        may_serve = self._may_serve()
        if self._lock.held or (may_serve and self.is_placeholder and not self.registrations):
            self._files.remove_stale_sockets()
        return may_serve

    def _may_serve(self) -> bool:
        if self.is_placeholder:
            return is_locked(self._lock.path) is False
        try:
            return self._lock.try_acquire()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            if not self._warned_of_full_disk:  # A rare overlap is a smaller risk than a sure loss of the devices.
                log.warning("%s: no space for %s; serving without a lock", self.resource.name, self._lock.path)
            self._warned_of_full_disk = True
            return True

    async def _register_once(self) -> None:
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            self._enter(Phase.WAITING, f"registering again: {await self._serve()}")
            go_first()
        except RpcError as error:
            if error.status is Status.UNAVAILABLE:
                self._enter(Phase.WAITING, f"waiting for the kubelet: {error}")
            else:
                self._enter(Phase.WAITING, f"the kubelet did not register it: {error}", logging.ERROR)
        if clock() - started > _SETTLED_AFTER:
            self._retry.reset()
        else:  # A kubelet that refuses us or drops us at once, every time, must not make us spin.
            await self._back_off()

    async def _serve(self) -> str:
        """Serves one socket for one registration, and returns why that ended."""
        service = DevicePluginService(self.resource)
        self._reason_to_renew.set(None)
        async with AsyncExitStack() as stack:
            # Connecting comes first: a kubelet that accepts has finished wiping the directory.
            async with self._registrar.turn(self.resource.name):
                go_first()
                self._kubelet = self._registrar.kubelet()
                kubelet = await self._registrar.connection(self._kubelet)
                server = await stack.enter_async_context(serve(self._files.fresh_socket(), service.routes()))
                request = pb.RegisterRequest(
                    version=methods.DEVICE_PLUGIN_VERSION,
                    endpoint=server.file.path.name,
                    resource_name=self.resource.name,
                    options=service.options,
                )
                interruption: str | pb.Empty = await first_of(
                    kubelet.call(methods.REGISTER, request, self._context.timers.register),
                    self._files_changed(server),
                )
            if isinstance(interruption, str):
                return interruption
            go_first()  # The kubelet's stream is about to open.
            self.registrations += 1
            counters.REGISTRATIONS[self.resource.name] += 1
            self._context.pod_resources.prompt()
            self._enter(Phase.REGISTERED, f"registered on {request.endpoint}, with {self._summary()}")
            return await first_of(
                self._files_changed(server),
                _stream_lost(service, self._context.timers.stream),
                _connection_closed(server),
                self._renewal_wanted(),
            )

    async def _files_changed(self, server: Server) -> str:
        while True:
            seen = self._changes.value
            if self._has_new_kubelet():
                return "the kubelet has restarted"
            if not server.file.in_place:
                return "our socket was deleted, as a starting kubelet does"
            if not self._may_serve():  # Makes the file again if it was deleted.
                return "another instance has taken the lock"
            await self._changes.changed_from(seen)

    async def _renewal_wanted(self) -> str:
        return str(await self._reason_to_renew.until(bool))

    def _has_new_kubelet(self) -> bool:
        with suppress(OSError):
            return self._registrar.kubelet() != self._kubelet
        return False

    async def _back_off(self) -> None:
        """Waits before a retry. Only a new `kubelet.sock` cuts it short, as a failed attempt changes the directory."""
        async with move_on_after(self._retry.next()):
            await self._changes.until(lambda _: self._has_new_kubelet())

    def _enter(self, phase: Phase, detail: str, level: int = logging.INFO, *, needs_restart: bool = False) -> None:
        if (state := State(phase, detail, needs_restart)) != self.state.value:
            name = self.resource.name
            log.log(level, "%s: %s", name, detail, extra={"resource": name, "state": phase})
            self.state.set(state)

    def _summary(self) -> str:
        listing = self.resource.listing.value
        return f"{listing.healthy_count:,} of {len(listing.offers) + len(listing.vanished):,} healthy"

    def _explain(self, error: OSError) -> str:
        advice = "; run as root, with the directory mounted writable" if error.errno in _ACCESS_ERRORS else ""
        return f"cannot use {error.filename or self._directory}: {error.strerror}{advice}"


async def _stream_lost(service: DevicePluginService, timeout: float) -> str:
    """Waits for the end of the kubelet's stream. It never opens a second, and may end it without touching a file."""
    try:
        async with asyncio.timeout(timeout):
            await service.stream_opened.wait()
    except TimeoutError:
        return f"the kubelet opened no ListAndWatch stream in {timeout:g} s"
    await service.stream_ended.wait()
    return "the kubelet ended the ListAndWatch stream"


async def _connection_closed(server: Server) -> str:
    """Waits until the kubelet has hung up, with or without a stream; see "An old stream's end" in `quirks`."""
    await server.connections.until(lambda count: server.accepted and not count)
    return "the kubelet closed its connection"
