"""One run of the plugin under test."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kubeplug.check import keeper
from kubeplug.errors import ConfigError
from kubeplug.model.text import excerpt
from kubeplug.system.tasks import finish

_GRACE = 1.5
_KEPT_OUTPUT = 256 * 1024
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    environment: Mapping[str, str]
    redirects: Mapping[str, str]
    """Paths that lead elsewhere, for this process alone."""


@dataclass(frozen=True)
class ProcessUsage:
    descriptors: int
    threads: int
    memory: int
    """Resident bytes that no file backs."""


class Output:
    """The last lines that the plugin wrote. A flood costs no more than a trickle, since only a tail is kept."""

    def __init__(self) -> None:
        self._tail = b""

    def add(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_KEPT_OUTPUT:]

    def lines(self, count: int) -> list[str]:
        lines = [line for line in self._tail.splitlines() if line.strip()][-count:]
        return [excerpt(_COLOURS.sub("", line.decode(errors="replace")).expandtabs(4)) for line in lines]


class Process:
    """Made by `run_process`."""

    def __init__(self, guard: asyncio.subprocess.Process) -> None:
        self._guard = guard
        self.started_at = time.monotonic()
        self.status: int | None = None
        """Set once it and all its descendants have ended. A signal's number is negative."""
        self.lacked_handler = False
        """SIGTERM ended it by default, which the kernel never lets happen to a container's first process."""
        self.output = Output()

    @property
    def pids(self) -> list[int]:
        return [] if self.ended else [self._guard.pid, *keeper.descendants(self._guard.pid)]

    @property
    def ended(self) -> bool:
        return self.status is not None

    @property
    def fate(self) -> str:
        if self.status is None:
            return "is running"
        if self.status >= 0:
            return f"exited with status {self.status}"
        with suppress(ValueError):
            return f"was ended by {signal.Signals(-self.status).name}"
        return f"was ended by signal {-self.status}"

    @property
    def working(self) -> bool:
        """Whether one of its threads runs, or waits for a CPU or a disk."""
        for pid in keeper.descendants(self._guard.pid):
            with suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    if keeper.read_stat(f"{pid}/task/{thread}")[0] in (b"R", b"D"):
                        return True
        return False

    def terminate(self, order: bytes = keeper.STOP) -> None:
        if self._guard.stdin and not self._guard.stdin.is_closing():
            self._guard.stdin.write(order)

    def kill(self) -> None:
        if self._guard.stdin:
            self._guard.stdin.close()

    def usage(self) -> ProcessUsage:
        """Sums up the usage of all its processes. Raises `PermissionError` if they are another user's."""
        descriptors = threads = memory = 0
        for pid in keeper.descendants(self._guard.pid):
            with suppress(FileNotFoundError, ProcessLookupError):
                status = Path(f"/proc/{pid}/status").read_text(errors="replace")
                descriptors += len(os.listdir(f"/proc/{pid}/fd"))
                threads += len(os.listdir(f"/proc/{pid}/task"))
                memory += sum(int(size) * 1024 for size in re.findall(r"^RssAnon:\s*(\d+)", status, re.MULTILINE))
        return ProcessUsage(descriptors, threads, memory)


@asynccontextmanager
async def run_process(launch: Launch, on_end: Callable[[Process], None]) -> AsyncIterator[Process]:
    """Raises `ConfigError` if the command cannot be run at all."""
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        reading, writing = os.pipe()
        stack.callback(os.close, reading)
        try:
            guard = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", keeper.__file__, str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,
                stdout=writing,
                stderr=writing,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for us, so that the plugin ends in order.
            )
        finally:
            os.close(writing)
            theirs.close()
        process = Process(guard)
        ours.setblocking(False)
        os.set_blocking(reading, False)

        def read_output() -> None:
            with suppress(BlockingIOError):
                if data := os.read(reading, 1 << 20):
                    process.output.add(data)
                else:
                    loop.remove_reader(reading)

        loop.add_reader(reading, read_output)
        stack.callback(loop.remove_reader, reading)
        answered, reports = asyncio.Event(), bytearray()

        async def follow() -> None:
            while data := await loop.sock_recv(ours, 4096):
                reports.extend(data)
                answered.set()
            await guard.wait()
            read_output()
            ended = re.search(rb"^ended (-?\d+)$", reports, re.MULTILINE)
            process.lacked_handler = b"\nunhandled\n" in reports
            process.status = int(ended[1]) if ended else -signal.SIGKILL
            answered.set()
            on_end(process)

        follower = asyncio.create_task(follow())
        try:
            assert guard.stdin is not None
            guard.stdin.write(json.dumps(vars(launch)).encode() + b"\n")
            await answered.wait()
            if not reports.startswith(b"started"):
                reason = reports.decode().removeprefix("error").strip() or " ".join(process.output.lines(3))
                raise ConfigError(f"cannot run {launch.command[0]}: {reason}")
            yield process
        finally:
            process.terminate(keeper.WIND_UP)  # It may have hardware to put back in order.
            killer = loop.call_later(_GRACE, process.kill)
            try:
                await finish([follower])
            finally:
                killer.cancel()
                process.kill()
