"""Finds and runs the host's NVIDIA programs, also from a pod that has the host's files under another root.

    require_tool(host, "nvidia-smi").run("-i", uuid, "-c", "DEFAULT")

Nothing changes its root, so a path in an argument or a variable is one that this process can open.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from kubeplug import KubeplugError
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.installation.loader import interpreter
from kubeplug.drivers.nvidia.installation.roots import NVML, DriverRoot, find_library

_DIRECTORIES = (
    *("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin", "/usr/local/sbin"),
    "/usr/local/nvidia/toolkit",  # The GPU Operator
    "/toolkit",  # The same, under GKE's driver root
    "/usr/local/nvidia/bin",
    "/usr/lib/nvidia/current",  # Debian, before an alternative is chosen
    "/run/current-system/sw/bin",  # NixOS
    "/usr/libexec/nvidia/tesla/bin",  # Bottlerocket
    "/opt/bin",  # Flatcar
)
_LIBRARIES = {"nvidia-smi": (NVML,), "nvidia-cuda-mps-control": ("libcuda.so.1", NVML)}
"""What each program, or a child of it, asks the loader for."""
_WRAPPED = ("{}.real", ".{}-wrapped")
"""What the GPU Operator and Nix call the program behind a wrapper."""
_LOGGED = re.compile(rb'time="[^"]*" level=\w+ msg="(.*)"')


class ToolError(KubeplugError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """None if the program did not start, or did not end."""


class Tool(Struct, frozen=True):
    name: str
    command: tuple[str, ...]
    """What stands before the arguments."""
    variables: Mapping[str, str]
    """What it needs beside this process's environment."""
    on_host: Path | None
    """What the host calls it. None for a program of kubeplug's own container."""

    def environment(self, variables: Mapping[str, str] | None = None) -> dict[str, str]:
        return {**os.environ, **self.variables, **(variables or {})}

    def run(
        self, *arguments: str, given: bytes = b"", variables: Mapping[str, str] | None = None, timeout: float = 20
    ) -> bytes:
        """Blocks, and returns the output. Raises `ToolError`, with the program's last words, unless it succeeds.

        A daemon would keep the pipes open, so start one with `subprocess`, from `command` and `environment`.
        """
        command, environment = [*self.command, *arguments], self.environment(variables)
        try:
            done = subprocess.run(
                command, input=given, env=environment, capture_output=True, timeout=timeout, check=False
            )
        except subprocess.TimeoutExpired as error:
            raise ToolError(f"`{shlex.join([self.name, *arguments])}` did not end within {timeout:g} s") from error
        except OSError as error:
            raise ToolError(f"cannot run {command[0]}: {error.strerror}") from error
        if done.returncode:
            # nvidia-smi has its errors on stdout, with the cause first.
            said = done.stderr.strip().rpartition(b"\n")[2] or done.stdout.strip().partition(b"\n")[0]
            if logged := _LOGGED.fullmatch(said):  # Its time would make one failure look like many.
                said = logged[1].replace(b'\\"', b'"')
            failure = f"{self.name} failed with status {done.returncode}: {said.decode(errors='replace')[:500]}"
            raise ToolError(f"{failure} (`{shlex.join(command)}`)", done.returncode)
        return done.stdout


def find_tool(host: HostFiles, name: str, *, first: Sequence[Path] = ()) -> Tool | None:
    """Looks in `first`, which are the host's directories, then under the driver root, on the host, and on `PATH`."""
    for root, path, is_ours in _places(host, name, first):
        on_host = root.on_host / path.relative_to(path.anchor)
        # In a root that is not a container's image, an absolute link means the host's path.
        for program in root.locate(path), *(() if is_ours else [host.locate(on_host)]):
            if _is_program(program):
                if root.seen == Path("/"):  # It runs as it would from a shell, with the loader's own choices.
                    command: tuple[str, ...] = (str(program),)
                else:
                    command = _command(_unwrapped(program), root, host)
                variables = _variables(host, name, program.parent)
                return Tool(name, command, variables, None if is_ours and host.root != Path("/") else on_host)
    return None


def require_tool(host: HostFiles, name: str) -> Tool:
    """As `find_tool`, but raises `ToolError` if there is none."""
    if tool := find_tool(host, name):
        return tool
    raise ToolError(
        f"there is no {name} under the driver root {host.driver_root().on_host}, on the host or on PATH; "
        "install it, or set flags.nvidiaDriverRoot"
    )


def _places(host: HostFiles, name: str, first: Sequence[Path]) -> Iterator[tuple[DriverRoot, Path, bool]]:
    """Yields a root, a path in it, and whether that is from this process's `PATH`."""
    whole, driver, own = DriverRoot(host.root, Path("/")), host.driver_root(), DriverRoot(Path("/"), Path("/"))
    on_path = [(own, Path(directory, name), True) for directory in os.get_exec_path() if directory.startswith("/")]
    yield from ((whole, directory / name, False) for directory in first)
    for root in dict.fromkeys((driver, whole)):
        if root == own:
            yield from on_path
        yield from ((root, Path(directory, name), False) for directory in _DIRECTORIES)
    yield from on_path


def _is_program(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _unwrapped(program: Path) -> Path:
    """Passes over a wrapper, which calls the real program by a path that only the host has."""
    return next(filter(_is_program, (program.with_name(form.format(program.name)) for form in _WRAPPED)), program)


def _command(program: Path, root: DriverRoot, host: HostFiles) -> tuple[str, ...]:
    """Starts a program through the host's loader if it names one that we lack, as on NixOS and Talos."""
    if (wanted := interpreter(program)) and not os.path.exists(wanted):
        for loader in filter(_is_program, (root.locate(wanted), host.locate(wanted))):
            return str(loader), "--library-path", str(loader.parent), str(program)
    return (str(program),)


def _variables(host: HostFiles, name: str, directory: Path) -> dict[str, str]:
    """Names the driver's libraries one by one: their directory may also have a libc that does not fit our loader."""
    variables = {"PATH": os.pathsep.join([*os.get_exec_path(), str(directory)])}
    found = (find_library(host.tree, host.flags, library) for library in _LIBRARIES.get(name, ()))
    if libraries := [str(library.path) for library in found if library]:
        variables["LD_PRELOAD"] = ":".join(filter(None, [*libraries, os.environ.get("LD_PRELOAD")]))
    return variables
