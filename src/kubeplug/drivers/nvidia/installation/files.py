"""The NVIDIA driver's files on the host."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from kubeplug import DeviceNode, KubeplugError, linux
from kubeplug.drivers.nvidia.hardware import Gpu, MigDevice
from kubeplug.drivers.nvidia.installation.loader import Tree
from kubeplug.drivers.nvidia.installation.roots import NVML, DriverRoot, Library, configured_root, find_library
from kubeplug.drivers.nvidia.options import Flags

TEGRA = "tegra"
"""What stands for the UUID of a Tegra's one device."""

_CONTROL_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
_MIG_MINORS = "proc/driver/nvidia-caps/mig-minors"


@dataclass(frozen=True, eq=False)
class HostFiles:
    root: Path
    flags: Flags
    _places: dict[str, tuple[int | None, str | None]] = field(default_factory=dict, init=False)
    """Each address's NUMA node and PCIe root as last read, so that a read which fails changes no device."""
    _found: dict[str, Library] = field(default_factory=dict, init=False)

    @property
    def tree(self) -> Tree:
        return Tree(self.root)

    def locate(self, *host_path: str | Path) -> Path:
        """Returns the path by which this process opens a path of the host, given whole or in parts."""
        return self.tree.locate(*host_path)

    def nvml(self) -> Library | None:
        """Finds NVML, and finds it again once an upgrade has removed that file."""
        if (known := self._found.get(NVML)) and os.path.exists(known.path):
            return known
        if found := find_library(self.tree, self.flags):
            self._found[NVML] = found
        return found

    def library(self) -> Path | None:
        """Returns NVML's file. None leaves the search to the dynamic loader."""
        return found.path if (found := self.nvml()) else None

    def driver_root(self) -> DriverRoot:
        """Returns the root that has NVML, or else the configured one."""
        return found.root if (found := self.nvml()) else configured_root(self.tree, self.flags)

    def dev_root(self) -> DriverRoot:
        """Returns the root that has the device nodes. A driver root with no `dev`, as GKE's, leaves them to `/`."""
        driver = self.driver_root()
        if given := self.flags.nvidia_dev_root:
            return driver if Path(given) == driver.on_host else DriverRoot(self.locate(given), Path(given))
        has_none = os.path.isdir(driver.seen) and not os.path.isdir(driver.locate("dev"))
        return DriverRoot(self.root, Path("/")) if has_none else driver

    def is_mounted_apart(self, root: DriverRoot) -> bool:
        """Whether we have it at `containerDriverRoot`, and not at its place under the host root."""
        return root.seen != self.locate(root.on_host)

    def status_of(self, host_path: str) -> os.stat_result | None:
        """Looks at a file of the host, through whichever root shows it."""
        for path in self._views(Path(host_path)):
            with suppress(OSError, ValueError):
                return path.stat()
        return None

    def sees(self, host_path: str) -> bool:
        """Whether we would see the file if the host had it, as far as that can be told."""
        driver = self.driver_root()
        if self.is_mounted_apart(driver) and self.root == Path("/"):
            return Path(host_path).is_relative_to(driver.on_host)
        top = Path(*Path(host_path).parts[:2])
        return "\0" not in str(top) and os.path.isdir(self.locate(top))

    def _views(self, path: Path) -> Iterator[Path]:
        if self.is_mounted_apart(driver := self.driver_root()) and path.is_relative_to(driver.on_host):
            yield driver.locate(path.relative_to(driver.on_host))
        with suppress(ValueError):  # A null byte.
            yield self.locate(path)

    @property
    def shows_nodes(self) -> bool:
        """Whether we see the driver's nodes in the dev root, so that one which is not there is really missing."""
        return os.path.exists(self.dev_root().locate("dev/nvidiactl"))

    @property
    def has_uvm(self) -> bool:
        return os.path.exists(self.dev_root().locate("dev/nvidia-uvm"))

    def with_topology(self, gpu: Gpu) -> Gpu:
        """Adds what sysfs knows of the GPU's place in the machine."""
        address = gpu.pci_address or ""
        with suppress(OSError):
            if (function := linux.Sysfs(self.root).pci_function(address)) is not None:
                self._places[address] = function.numa_node, function.pcie_root
        numa_node, pcie_root = self._places.get(address, (None, None))
        return replace(gpu, numa_node=numa_node, pcie_root=pcie_root)

    def node(self, name: str) -> DeviceNode:
        return DeviceNode(self.dev_root().on_host / "dev" / name, f"/dev/{name}")

    def control_nodes(self) -> list[DeviceNode]:
        """Returns the control nodes that exist now: nvidia-uvm's appear only once its module is loaded."""
        for directory in self.dev_root().locate("dev"), self.locate("/dev"):
            if present := [name for name in _CONTROL_NODES if os.path.exists(directory / name)]:
                return [self.node(name) for name in present]
        return []

    def mig_nodes(self, gpu: Gpu, mig: MigDevice) -> list[DeviceNode]:
        table = next(filter(os.path.exists, [self.locate(_MIG_MINORS)]), Path("/", _MIG_MINORS))
        instance = f"gpu{gpu.minor}/gi{mig.gpu_instance}"
        try:
            minors = dict(re.findall(r"^(\S+) (\d+)$", table.read_text(), re.MULTILINE))
            keys = f"{instance}/access", f"{instance}/ci{mig.compute_instance}/access"
            return [self.node(f"nvidia-caps/nvidia-cap{minors[key]}") for key in keys]
        except (OSError, KeyError) as error:
            raise KubeplugError(
                f"{table} does not give the device nodes of {mig.uuid} ({error}); "
                "make the file visible to kubeplug, or turn passDeviceSpecs off"
            ) from error
