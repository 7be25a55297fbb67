"""Speaks to one resource's control daemon, through `nvidia-cuda-mps-control`."""

import asyncio
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.installation.tools import Tool, ToolError, require_tool
from kubeplug.drivers.nvidia.mps.root import Limits, MpsRoot

PROGRAM = "nvidia-cuda-mps-control"

_LONGEST_REPLY = 65_536
_SECONDS_TO_DIE = 1.0


def _scratch_file() -> IO[bytes]:
    """In memory, as a unit may have no writable /tmp. A Python that was built for an old glibc cannot make one."""
    return open(os.memfd_create("reply"), "rb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


async def run_tool(
    tool: Tool, *arguments: str, given: str = "", variables: Mapping[str, str] | None = None, patience: float
) -> str:
    """As `Tool.run`, but it can be cancelled, and can start a daemon: the output goes to a file, not to a pipe."""
    with _scratch_file() as output:
        try:
            process = await asyncio.create_subprocess_exec(
                *tool.command,
                *arguments,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=tool.environment(variables),
                start_new_session=True,
            )
        except OSError as error:
            raise ToolError(f"cannot run {tool.command[0]}: {error.strerror}") from error
        try:
            async with asyncio.timeout(patience):
                await process.communicate(given.encode())
        except TimeoutError:
            raise ToolError(f"{tool.name} gave no reply within {patience:g} s") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError, TimeoutError):  # A process that hangs in the kernel cannot die.
                    process.kill()
                    async with asyncio.timeout(_SECONDS_TO_DIE):
                        await process.wait()
        output.seek(0)
        reply = output.read(_LONGEST_REPLY).decode(errors="replace").strip()
    if process.returncode:
        said = reply.partition("\n")[0][:200] or f"status {process.returncode}"
        raise ToolError(f"{tool.name}: {said}", process.returncode)
    return reply


class ControlDaemon:
    """Every method raises `ToolError`, whose `status` is None if the daemon hangs or the program cannot be run."""

    def __init__(self, host: HostFiles, root: MpsRoot, resource: str, patience: float) -> None:
        self._host, self._patience = host, patience
        self._tool: Tool | None = None
        self._variables = {
            "CUDA_MPS_PIPE_DIRECTORY": str(root.pipe(resource)),
            "CUDA_MPS_LOG_DIRECTORY": str(root.log(resource)),
        }

    async def _run(self, *arguments: str, given: str = "", **variables: str) -> str:
        # It is sought again after a failure, which a driver upgrade may have caused.
        tool, self._tool = self._tool or require_tool(self._host, PROGRAM), None
        reply = await run_tool(
            tool, *arguments, given=given, variables=self._variables | variables, patience=self._patience
        )
        self._tool = tool
        return reply

    async def _ask(self, command: str, expected: str = "(?s).*") -> str:
        """The program can succeed although the daemon refuses, so the reply must match `expected`."""
        reply = await self._run(given=f"{command}\n")
        if not re.fullmatch(expected, reply, re.ASCII):
            raise ToolError(f"{PROGRAM} answers `{command}` with {reply[:200]!r}", 0)
        return reply

    async def threads(self) -> float:
        """Returns each client's share of the threads, in percent. NVIDIA's plugin probes with this too."""
        return float(await self._ask("get_default_active_thread_percentage", r"\d+(\.\d+)?"))

    async def clients(self) -> int:
        servers = await self._pids("get_server_list")
        return sum([len(await self._pids(f"get_client_list {server}")) for server in servers])

    async def _pids(self, command: str) -> Sequence[str]:
        return (await self._ask(command, r"[\d\s]*")).split()

    async def start(self, gpus: Sequence[str]) -> None:
        await self._run("-d", CUDA_VISIBLE_DEVICES=",".join(gpus))

    async def set_limits(self, gpus: Mapping[str, Limits]) -> None:
        """Names GPUs by UUID, since the daemon numbers only those that it sees. The threads come last, as a sign."""
        for uuid, limits in gpus.items():
            if limits.memory:
                await self._ask(f"set_default_device_pinned_mem_limit {uuid} {limits.memory}M")
                await self._ask(f"get_default_device_pinned_mem_limit {uuid}", r"[1-9][\d.]* ?[KMGT]i?B?")
        await self._ask(f"set_default_active_thread_percentage {min(limits.threads for limits in gpus.values())}")

    async def quit(self, *, clients_get: int | None = None) -> None:
        """The daemon waits for its clients, for ever or for `clients_get` seconds."""
        await self._ask("quit" if clients_get is None else f"quit -t {clients_get}")
