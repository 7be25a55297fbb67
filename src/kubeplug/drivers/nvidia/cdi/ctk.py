"""Runs `nvidia-ctk` on the driver root that NVML came from, and returns specs with the host's paths in them."""

import logging
import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from kubeplug.drivers.nvidia.devices import GpuDevice
from kubeplug.drivers.nvidia.environment import comma_list
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.installation.roots import find_library
from kubeplug.drivers.nvidia.installation.tools import Tool, ToolError, find_tool
from kubeplug.drivers.nvidia.options import PluginFlags

log = logging.getLogger(__name__)

_TIMEOUT = 60
_CSV_DIRECTORY = "/etc/nvidia-container-runtime/host-files-for-container.d"
_CSV_FILES = ("devices.csv", "drivers.csv", "l4t.csv")
_UNKNOWN_FLAG = "flag provided but not defined"
# With this variable of the refresh service set, the tool would write a file and print nothing.
_UNSET = {"NVIDIA_CTK_CDI_OUTPUT_FILE_PATH": ""}


class Ctk:
    def __init__(self, tool: Tool, host: HostFiles, environment: Mapping[str, str]) -> None:
        self._tool, self._host = tool, host
        self._user_flags = [
            f"{flag}={value}"
            for flag, variable in (("--feature-flag", "CDI_FEATURE_FLAGS"), ("--disable-hook", "CDI_DISABLE_HOOKS"))
            for value in comma_list(environment.get(variable, ""))
        ]

    @classmethod
    def find(cls, host: HostFiles, environment: Mapping[str, str]) -> "Ctk | None":
        tool = find_tool(host, "nvidia-ctk", first=[Path(host.flags.plugin.nvidia_ctk_path).parent])
        return cls(tool, host, environment) if tool else None

    def make_control_nodes(self) -> None:
        """Tries to load nvidia-uvm and make its nodes, as the toolkit's refresh service does. Nothing else has to."""
        roots = f"--driver-root={self._driver_root}", f"--dev-root={self._host.dev_root().seen}"
        for loading in ["--load-kernel-modules"], []:
            try:
                self._run("system", "create-device-nodes", "--control-devices", *roots, *loading)
                return
            except ToolError as error:
                log.debug("%s", error)

    def gpu_spec(self, sound: Sequence[GpuDevice], *, are_all_sound: bool) -> tuple[bytes, dict[str, str]]:
        """Returns a spec for all GPUs, or else for as many of `sound` as can be, and by UUID why any is not in it.

        One GPU that fails or hangs makes the tool do the same, unless it is told to leave that one out.
        """
        failure = None
        for devices in [(), sound] if are_all_sound else [sound]:
            try:
                return self._spec_of(devices), {}
            except ToolError as error:
                if _UNKNOWN_FLAG in str(error) and devices:  # `--device-id` came with release 1.19.
                    if failure:
                        raise failure from None
                    return self._spec_of(()), {}
                failure = failure or error
        assert failure
        if failure.status is None or len({device.gpu.uuid for device in sound}) < 2:
            raise failure
        refused: dict[str, str] = {}
        for group in (list(group) for _, group in groupby(sound, lambda device: device.gpu.uuid)):
            try:
                self._spec_of(group)
            except ToolError as error:
                refused |= dict.fromkeys((device.uuid for device in group), str(error))
        if not (rest := [device for device in sound if device.uuid not in refused]):
            raise failure
        return self._spec_of(rest), refused

    def _spec_of(self, devices: Sequence[GpuDevice]) -> bytes:
        return self._generate(*(f"--device-id={device.uuid}" for device in devices))

    def tegra_spec(self) -> bytes:
        directories = self._host.driver_root().locate(_CSV_DIRECTORY), self._host.locate(_CSV_DIRECTORY)
        directory = next(filter(os.path.isdir, directories), directories[-1])
        return self._generate("--mode=csv", *(f"--csv.file={directory / name}" for name in _CSV_FILES))

    def switch_spec(self, mode: str) -> bytes | None:
        """Returns the spec for `gds` or its like, or None if this node has no such devices."""
        try:
            return self._generate(f"--mode={mode}", f"--class={mode}")
        except ToolError as error:
            if "empty device edits" in str(error):
                return None
            raise

    @property
    def _driver_root(self) -> Path:
        """With no link in it, since the tool cuts it off the libraries' real paths."""
        return Path(os.path.realpath(self._host.driver_root().seen))

    def _generate(self, *flags: str) -> bytes:
        host, driver = self._host, self._host.driver_root()
        spec = self._run(
            *("cdi", "generate", *flags, f"--driver-root={self._driver_root}"),
            f"--dev-root={os.path.realpath(host.dev_root().seen)}",
            *(f"--library-search-path={directory}" for directory in self._library_directories()),
            *(f"--nvidia-cdi-hook-path={self._hook()}", *self._user_flags),
        )
        moves = [(self._driver_root, driver.on_host)] if host.is_mounted_apart(driver) else []
        for seen, on_host in (*moves, (Path(os.path.realpath(host.root)), Path("/"))):
            if seen != on_host:
                spec = self._run("cdi", "transform", "root", f"--from={seen}", f"--to={on_host}", given=spec)
        return spec

    def _library_directories(self) -> list[str]:
        """The tool cannot follow an absolute link under a root, and Debian splits the driver over two directories."""
        directories: list[Path] = []
        if nvml := self._host.nvml():
            cuda = find_library(self._host.tree, self._host.flags, "libcuda.so.1")
            for library in (nvml, cuda) if cuda and cuda.root == nvml.root else (nvml,):
                directories += [library.path.parent, library.root.locate(library.link.parent)]
        return list(dict.fromkeys(map(os.path.realpath, directories)))

    def _hook(self) -> str:
        """Returns the configured hook. Where that is the default and is absent, every container would fail on it."""
        configured = self._host.flags.plugin.nvidia_ctk_path
        if configured == PluginFlags().nvidia_ctk_path and not self._host.status_of(configured):
            return str(self._tool.on_host or configured)
        return configured

    def _run(self, *arguments: str, given: bytes = b"") -> bytes:
        return self._tool.run(*arguments, given=given, variables=_UNSET, timeout=_TIMEOUT)
