"""Jetson and other Tegra systems. As in NVIDIA's plugin, they have one device, with no nodes and no health."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import asdict, replace

from kubeplug.drivers.nvidia.devices import GpuDevice, IntegratedGpu
from kubeplug.drivers.nvidia.hardware import Gpu
from kubeplug.drivers.nvidia.health.monitor import GpuStatus, Monitor
from kubeplug.drivers.nvidia.health.policy import HealthPolicy, History
from kubeplug.drivers.nvidia.health.watchers import Reading
from kubeplug.drivers.nvidia.installation.files import TEGRA, HostFiles
from kubeplug.drivers.nvidia.installation.presence import has_tegra_files
from kubeplug.drivers.nvidia.options import NvidiaOptions

_INTEGRATED_NAMES = ("(nvgpu)", "NVIDIA Thor")


class PlatformMonitor(Monitor):
    """Follows `deviceDiscoveryStrategy`: it watches through NVML, unless this is or turns out to be a Tegra."""

    def __init__(
        self, host: HostFiles, options: NvidiaOptions, policy: HealthPolicy, state_directory: Path | None
    ) -> None:
        super().__init__(host, options.health, policy, state_directory)
        self.notes: list[str] = []
        self._files, self._strategy, self._excludes = host, host.flags.device_discovery_strategy, options.excludes
        self._tegra = Gpu(uuid=TEGRA, index=0) if self._strategy == "tegra" else None

    def start(self) -> None:
        if not self._tegra:
            super().start()

    async def statuses(self) -> list[GpuStatus]:
        if not self._tegra:
            statuses = await super().statuses()
            if found := self._integrated_gpu(status.history for status in statuses if status.history):
                self._tegra = _as_tegra(found.gpu)
                self.notes = [_why_left_out(status.index) for status in statuses if status.history != found]
            elif not statuses and self._is_tegra_without_nvml():
                self._tegra = Gpu(uuid=TEGRA, index=0)
            else:
                return statuses
            self.stop()
            self.nvml_error = None
        return [GpuStatus(0, History(self._tegra), Reading(uuid=TEGRA, gpu=self._tegra), self._policy)]

    def last_known(self) -> list[History]:
        known = super().last_known()
        return [replace(found, gpu=_as_tegra(found.gpu))] if (found := self._integrated_gpu(known)) else known

    async def pcie_levels(self) -> Mapping[frozenset[str], int]:
        return {} if self._tegra else await super().pcie_levels()

    def _integrated_gpu(self, histories: Iterable[History]) -> History | None:
        for history in histories if self._strategy == "auto" else ():
            is_integrated = any(name in (history.gpu.product or "") for name in _INTEGRATED_NAMES)
            if is_integrated and not self._excludes(GpuDevice(history.gpu).names):
                return history
        return None

    def _is_tegra_without_nvml(self) -> bool:
        if self._strategy != "auto" or not self.nvml_error:
            return False
        return not self._files.library() and has_tegra_files(self._files)


def _as_tegra(gpu: Gpu) -> IntegratedGpu:
    known = IntegratedGpu(**asdict(gpu), nvml_uuid=gpu.uuid, nvml_index=gpu.index)
    return replace(known, uuid=TEGRA, index=0, minor=None, numa_node=None, mig_enabled=None, mig_devices=())


def _why_left_out(index: int) -> str:
    return (
        f"GPU {index} is left out, since a Tegra offers only its integrated GPU; "
        "to offer both, set flags.deviceDiscoveryStrategy to nvml"
    )
