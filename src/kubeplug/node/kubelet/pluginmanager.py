"""The plugin manager: registers the plugins that announce themselves with a socket in `plugins_registry`."""

import asyncio
import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import NoReturn, Protocol
from urllib.parse import quote
from uuid import UUID, uuid4

from kubeplug.errors import KubeplugError
from kubeplug.model.text import excerpt
from kubeplug.node.context import Context
from kubeplug.node.timeline import Call
from kubeplug.system.files import PinnedFile
from kubeplug.system.tasks import Spawn
from kubeplug.system.watch import watch
from kubeplug.wire import methods
from kubeplug.wire.client import Connection, dial
from kubeplug.wire.proto import registration_pb2 as pb
from kubeplug.wire.rpc import RpcError


@dataclass(frozen=True, kw_only=True)
class PluginInfo:
    type: str
    name: str
    endpoint: Path
    versions: Sequence[str]
    get_info: Call


@dataclass(frozen=True)
class Registered:
    token: UUID
    plugin: PluginInfo


Desired = Mapping[Path, UUID]


class PluginHandler(Protocol):
    """Serves one type of plugin. To refuse one, it raises `KubeplugError`, whose text the plugin is told."""

    def validate(self, plugin: PluginInfo) -> None: ...

    async def register(self, plugin: PluginInfo) -> None: ...

    def deregister(self, plugin: PluginInfo) -> None:
        """Forgets a plugin. Up to 1.35 this also follows a `register` that failed."""


class PluginManager:
    def __init__(self, context: Context, spawn: Spawn, handlers: Mapping[str, PluginHandler]) -> None:
        self._context, self._timeline, self._spawn, self._handlers = context, context.timeline, spawn, handlers
        self.desired: Desired = {}
        self.actual: dict[Path, Registered] = {}
        self.problems: dict[Path, str] = {}
        """Why the last attempt on a socket failed."""
        self.busy: set[Path] = set()
        """Sockets with an operation or a backoff under way."""
        self._backoff: dict[Path, float] = {}

    async def run(self) -> NoReturn:
        await watch_sockets(self._context.layout.plugins_registry, self._reconcile)

    def _reconcile(self, desired: Desired) -> None:
        self.desired = desired
        self.problems = {path: problem for path, problem in self.problems.items() if path in desired}
        for path in sorted((desired.keys() | self.actual.keys()) - self.busy):
            if not self._is_reconciled(path):
                self.busy.add(path)
                self._spawn(self._reconcile_path(path))
        self._timeline.touch()

    def _is_reconciled(self, path: Path) -> bool:
        return self.desired.get(path) == (self.actual[path].token if path in self.actual else None)

    async def _reconcile_path(self, path: Path) -> None:
        """Registers or unregisters one socket. It is the only task for this path, so operations never overlap."""
        timers = self._context.timers
        while not self._is_reconciled(path):
            if path in self.actual:
                self._unregister(path)
                continue
            try:
                await self._register(path, self.desired[path])
            except KubeplugError as error:
                self.problems[path] = str(error)
                self._timeline.warn(self._subject(path), f"registration failed: {error}")
                # As in the kubelet, only a success resets this, and a new socket at the path does not.
                delay = self._backoff.get(path, timers.first_backoff)
                self._backoff[path] = min(delay * 2, timers.longest_backoff)
                await asyncio.sleep(delay)
            else:
                self._backoff.pop(path, None)
                self.problems.pop(path, None)
        self.busy.remove(path)
        if path not in self.desired:
            self.problems.pop(path, None)
        self._timeline.touch()

    def _unregister(self, path: Path) -> None:
        plugin = self.actual.pop(path).plugin
        self._handlers[plugin.type].deregister(plugin)
        self._timeline.note(self._subject(path), f"unregistered the {plugin.type} {plugin.name}")

    async def _register(self, path: Path, token: UUID) -> None:
        timers, undoes = self._context.timers, self._context.release.retries_incomplete_registration
        async with dial(path, wait=timers.dial, authority=quote(bytes(path), safe="")) as connection:
            with self._timeline.record(methods.GET_INFO.name, self._subject(path), pb.Empty()) as get_info:
                get_info.reply = await connection.call(methods.GET_INFO, get_info.request, timers.get_info)
            try:
                plugin = self._validated(path, get_info)
                self.actual[path] = Registered(token, plugin)
                await self._handlers[plugin.type].register(plugin)
            except KubeplugError as error:
                if undoes:
                    self.actual.pop(path, None)
                with suppress(RpcError):
                    await self._notify(connection, path, pb.RegistrationStatus(error=excerpt(error)))
                raise
            try:
                await self._notify(connection, path, pb.RegistrationStatus(plugin_registered=True))
            except RpcError:
                if undoes:
                    self._unregister(path)
                raise
        self._timeline.note(self._subject(path), f"registered the {plugin.type} {plugin.name}")

    def _validated(self, path: Path, get_info: Call) -> PluginInfo:
        info: pb.PluginInfo = get_info.reply
        if info.type not in self._handlers:
            raise KubeplugError(f"no handler for the plugin type {info.type!r}; use {' or '.join(self._handlers)}")
        endpoint = self._context.layout.plugin_endpoint(info.endpoint) if info.endpoint else path
        plugin = PluginInfo(
            type=info.type, name=info.name, endpoint=endpoint, versions=list(info.supported_versions), get_info=get_info
        )
        self._handlers[info.type].validate(plugin)
        return plugin

    async def _notify(self, connection: Connection, path: Path, status: pb.RegistrationStatus) -> None:
        method, timeout = methods.NOTIFY_REGISTRATION_STATUS, self._context.timers.notify
        await self._timeline.call(connection, self._subject(path), method, status, timeout)

    def _subject(self, path: Path) -> str:
        return str(path.relative_to(self._context.layout.root))


async def watch_sockets(top: Path, on_change: Callable[[Desired], None]) -> NoReturn:
    """Reports the sockets under `top`. Each is held open, so that a successor at its path cannot pass for it."""
    known: dict[Path, tuple[PinnedFile, UUID]] = {}
    # The kubelet's first walk enters dot-directories, and it skips those that come later.
    directories, _ = _walk(top, lambda _: True)
    original = frozenset(directories)
    try:
        while True:
            watched = directories
            async with aclosing(watch([escape(str(path)) for path in watched])) as changes:
                async for _ in changes:
                    directories, sockets = _walk(top, original.__contains__)
                    _update(known, sockets)
                    on_change({path: token for path, (_, token) in known.items()})
                    if directories != watched:
                        break
    finally:
        for file, _token in known.values():
            file.close()


def _update(known: dict[Path, tuple[PinnedFile, UUID]], sockets: set[Path]) -> None:
    for path, (file, _) in list(known.items()):
        if path not in sockets or not file.in_place:
            file.close()
            del known[path]
    for path in sorted(sockets - known.keys()):
        with suppress(OSError):
            known[path] = PinnedFile(path), uuid4()


def _walk(top: Path, enters_hidden: Callable[[Path], bool]) -> tuple[set[Path], set[Path]]:
    directories, sockets, pending = {top}, set(), [top]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                path, hidden = Path(entry.path), entry.name.startswith(".")
                with suppress(OSError):
                    mode = entry.stat(follow_symlinks=False).st_mode
                    if stat.S_ISDIR(mode) and (not hidden or enters_hidden(path)):
                        directories.add(path)
                        pending.append(path)
                    elif stat.S_ISSOCK(mode) and not hidden:
                        sockets.add(path)
    return directories, sockets
