"""Runs the control daemons that the driver plans, and sets and restores their GPUs' compute mode.

It reads no config, so no reload or restart of the driver concerns it. It never ends a daemon that has a client.
"""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import aclosing, suppress
from glob import escape
from pathlib import Path

from kubeplug import KubeplugError, make_directories, watch
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.installation.tools import ToolError, require_tool
from kubeplug.drivers.nvidia.mps.control import ControlDaemon, run_tool
from kubeplug.drivers.nvidia.mps.root import Limits, MpsRoot, Plan, State

log = logging.getLogger(__name__)

_PATIENCE = 10.0
_CLIENTS_LAST_SECONDS = 5
_EXCLUSIVE = "EXCLUSIVE_PROCESS"
_MODES = ("DEFAULT", "PROHIBITED", _EXCLUSIVE)
_SERVER = "nvidia-cuda-mps-server"
_PIPE_CONTEXT = b"system_u:object_r:container_file_t:s0"


class Keeper:
    def __init__(self, host: HostFiles, root: MpsRoot) -> None:
        """Adopts what an earlier keeper has left. Raises `KubeplugError`."""
        self._host, self._root = host, root
        self._state = root.read(State)
        self._daemons: dict[str, ControlDaemon] = {}
        self._planned: Mapping[str, Limits] = {}
        self._mode_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def run(self, interval: float) -> None:
        """Looks at each change of the plan, and every `interval` seconds, until it is cancelled."""
        changed, tending, logged = asyncio.Event(), dict[str, asyncio.Task[None]](), ""

        async def follow() -> None:
            async with aclosing(watch(escape(str(self._root.file(Plan))))) as changes:
                async for _ in changes:
                    changed.set()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(follow())
            while True:
                changed.clear()
                try:
                    plan = self._planned = self._root.read(Plan).gpus
                    # A task for each resource, so that a daemon which hangs holds up no other.
                    for resource in {limits.resource for limits in (*plan.values(), *self._state.daemons.values())}:
                        if resource not in tending or tending[resource].done():
                            tending[resource] = tasks.create_task(self._tend(resource, _of(resource, plan)))
                    for uuid in filter(self._is_unused, self._state.former_modes):
                        if uuid not in tending or tending[uuid].done():
                            tending[uuid] = tasks.create_task(self._restore(uuid))
                except KubeplugError as error:
                    if logged != (logged := str(error)):
                        log.error("everything stays as it is: %s", error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(interval):
                        await changed.wait()

    async def hand_back(self, *, keep_clients: bool) -> None:
        """Ends the daemons and restores the GPUs. With `keep_clients`, a daemon that is in use stays."""

        async def end(resource: str) -> None:
            try:
                await self._end(resource, None if keep_clients else _CLIENTS_LAST_SECONDS)
            except KubeplugError as error:
                log.warning("%s stays under MPS: %s", resource, error)

        await asyncio.gather(*map(end, {limits.resource for limits in self._state.daemons.values()}))
        self._planned = {}
        await asyncio.gather(*map(self._restore, filter(self._is_unused, list(self._state.former_modes))))

    def _daemon(self, resource: str) -> ControlDaemon:
        return self._daemons.setdefault(resource, ControlDaemon(self._host, self._root, resource, _PATIENCE))

    def _save(self) -> None:
        self._root.write(self._state)

    async def _tend(self, resource: str, wanted: Mapping[str, Limits]) -> None:
        had = _of(resource, self._state.daemons)
        problems: dict[str, str] = {}
        try:
            if had and had != wanted:  # A running server keeps the limits that it started with.
                await self._end(resource)
            if wanted:
                await self._start(resource, wanted)
            for uuid in sorted(wanted.keys() - self._state.ready):
                try:
                    async with self._mode_locks[uuid]:
                        await self._take(uuid)
                except KubeplugError as error:
                    problems[uuid] = str(error)
        except Exception as error:  # In a container, the daemons would end with this process.
            if not isinstance(error, KubeplugError | OSError):
                log.exception("tending %s failed", resource)
            problems = dict.fromkeys([*had, *wanted], str(error))
        elsewhere = self._state.daemons.keys() - _of(resource, self._state.daemons).keys()
        self._report({*had, *wanted} - elsewhere, problems)
        await asyncio.gather(*map(self._restore, filter(self._is_unused, had.keys() & self._state.former_modes.keys())))

    def _report(self, uuids: Iterable[str], problems: Mapping[str, str]) -> None:
        for uuid in uuids:
            if uuid not in problems:
                self._state.problems.pop(uuid, None)
            elif self._state.problems.get(uuid) != problems[uuid]:
                self._state.problems[uuid] = problems[uuid]
                log.warning("%s: %s", uuid, problems[uuid])
        try:
            self._save()
        except KubeplugError as error:
            log.error("%s", error)

    async def _threads(self, resource: str) -> float | None:
        """None if there is no daemon. One that hangs may still serve its clients, so that raises."""
        try:
            return await self._daemon(resource).threads()
        except ToolError as error:
            if not error.status:
                raise
            return None

    async def _start(self, resource: str, gpus: Mapping[str, Limits]) -> None:
        state, daemon = self._state, self._daemon(resource)
        threads = await self._threads(resource)
        is_ours = _of(resource, state.daemons) == gpus
        if threads is not None and not is_ours:
            raise KubeplugError(f"another MPS control daemon runs in {self._root.pipe(resource)}; stop that one")
        if threads is None:
            if other := next((state.daemons[uuid] for uuid in gpus if uuid in state.daemons and not is_ours), None):
                raise KubeplugError(f"waiting for the MPS control daemon of {other.resource} to end")
            state.daemons |= gpus
            state.ready -= gpus.keys()
            self._save()
            self._make_directories(resource)
            await daemon.start(list(gpus))
            log.info("started the MPS control daemon of %s", resource)
        if threads != min(limits.threads for limits in gpus.values()):
            await daemon.set_limits(gpus)

    def _make_directories(self, resource: str) -> None:
        """They are never removed, since running containers have the pipe directory mounted."""
        for directory in self._root.pipe(resource), self._root.log(resource), self._root.shm:
            make_directories(directory)
        if os.path.exists(self._host.locate("/sys/fs/selinux/enforce")):
            os.setxattr(self._root.pipe(resource), "security.selinux", _PIPE_CONTEXT)

    async def _take(self, uuid: str) -> None:
        """Makes the GPU exclusive to the MPS server, once that can disturb nobody."""
        if uuid not in self._state.former_modes:
            listed = await self._smi(uuid, "--query-compute-apps=pid,process_name", "--format=csv,noheader")
            rows = [line.partition(",") for line in listed.splitlines()]
            if pids := [pid for pid, _, name in rows if pid.isdecimal() and Path(name.strip()).name != _SERVER]:
                raise KubeplugError(f"MPS waits for the end of process {pids[0]}, which uses the GPU without it")
            mode = await self._smi(uuid, "--query-gpu=compute_mode", "--format=csv,noheader")
            if mode.upper() not in _MODES:
                raise KubeplugError(f"nvidia-smi gives the compute mode as {mode[:80]!r}, which could not be restored")
            self._state.former_modes[uuid] = mode.upper()
            self._save()
        await self._smi(uuid, "-c", _EXCLUSIVE)
        self._state.ready.add(uuid)
        log.info("%s is under MPS", uuid)

    async def _end(self, resource: str, clients_get: int | None = None) -> None:
        state, daemon = self._state, self._daemon(resource)
        gpus = _of(resource, state.daemons)
        is_running = await self._threads(resource) is not None
        if is_running and clients_get is None and await daemon.clients():
            raise KubeplugError("waiting for the end of the MPS clients that started under the earlier config")
        state.ready -= gpus.keys()
        if is_running:
            await daemon.quit(clients_get=clients_get)
            log.info("ended the MPS control daemon of %s", resource)
        for uuid in gpus:
            del state.daemons[uuid]
        self._save()

    def _is_unused(self, uuid: str) -> bool:
        return uuid not in self._state.daemons and uuid not in self._planned

    async def _restore(self, uuid: str) -> None:
        """Gives the GPU the compute mode that it had, if no daemon has it or is to have it."""
        problems = {}
        async with self._mode_locks[uuid]:
            try:
                if self._is_unused(uuid) and (mode := self._state.former_modes.get(uuid)):
                    await self._smi(uuid, "-c", mode)
                    del self._state.former_modes[uuid]
                    log.info("%s has the compute mode %s again", uuid, mode)
            except (KubeplugError, OSError) as error:
                problems[uuid] = f"its compute mode cannot be restored after MPS: {error}"
        self._report([uuid], problems)

    async def _smi(self, uuid: str, *arguments: str) -> str:
        return await run_tool(require_tool(self._host, "nvidia-smi"), "-i", uuid, *arguments, patience=_PATIENCE)


def _of(resource: str, gpus: Mapping[str, Limits]) -> dict[str, Limits]:
    return {uuid: limits for uuid, limits in gpus.items() if limits.resource == resource}
