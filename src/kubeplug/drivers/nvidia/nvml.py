"""The only module that calls NVML. Any call here may block for ever."""

import ctypes
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kubeplug import KubeplugError
from kubeplug.drivers.nvidia.hardware import Gpu, MigDevice, ProbeResult, Xid, mig_profile
from kubeplug.drivers.nvidia.options import pci_address

try:
    import pynvml
except ImportError as error:
    raise KubeplugError("the package nvidia-ml-py is missing; install kubeplug with its extra `nvidia`") from error

log = logging.getLogger(__name__)

_UNAVAILABLE = {
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_NO_DATA,
    pynvml.NVML_ERROR_VGPU_ECC_NOT_SUPPORTED,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_DEPRECATED,
}
# Numbers, because the oldest binding that we support has no names for the newer ones.
_ARCHITECTURES = dict(enumerate(["Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere"], start=2)) | {
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}
_RECOVERY_ACTION_FIELD = 230
_RECOVERY_ACTIONS = {
    1: "a GPU reset",
    2: "a reboot",
    3: "its peer-to-peer traffic to be drained",
    4: "a drain and a GPU reset",
    6: "a bus reset",
    7: "a reboot",
}
_HARMLESS_ACTIONS = (0, 5)  # The second concerns the IMEX domain, not the GPU.
_NO_INSTANCE = 0xFFFFFFFF

_uuids: dict[bytes, str] = {}
"""Each handle's UUID. An event names its GPU by handle, and a lost GPU can no longer be asked."""


class NvmlError(KubeplugError):
    pass


@contextmanager
def session(library: Path | None) -> Iterator[None]:
    """Keeps NVML initialised, and raises its errors as `NvmlError`. NVML counts its users, so each thread has one."""
    try:
        if pynvml.nvmlLib is None:  # The binding would report every failure to load as "not found".
            pynvml.nvmlLib = ctypes.CDLL(str(library or "libnvidia-ml.so.1"))
        pynvml.nvmlInit()
        try:
            yield
        finally:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
    except (pynvml.NVMLError, OSError) as error:
        raise NvmlError(str(error)) from error


def explain(error: Exception) -> str:
    """Words any error for a health message: one that ended its thread would leave a GPU unwatched."""
    if isinstance(error, NvmlError | pynvml.NVMLError):
        return str(error)
    log.debug("a call of NVML raised", exc_info=error)
    return repr(error)


def gpu_count() -> int:
    return int(pynvml.nvmlDeviceGetCount())


def _optional(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls NVML, and returns None if this GPU, driver or user does not have the feature."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _UNAVAILABLE:
            return None
        raise


class Handle:
    """One GPU, within a session."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._device = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self._device)
        _uuids[bytes(self._device)] = self.uuid

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        return _optional(function, self._device, *arguments)

    def describe(self) -> Gpu:
        pci = self._ask(pynvml.nvmlDeviceGetPciInfo)
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        mig_enabled = (self._ask(pynvml.nvmlDeviceGetMigMode) or [0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        links = list(self._nvlinks())
        return Gpu(
            uuid=self.uuid,
            index=self.index,
            minor=self._ask(pynvml.nvmlDeviceGetMinorNumber),
            product=self._ask(pynvml.nvmlDeviceGetName),
            architecture=_ARCHITECTURES.get(self._ask(pynvml.nvmlDeviceGetArchitecture)),
            compute_capability=self._ask(pynvml.nvmlDeviceGetCudaComputeCapability),
            driver_version=_optional(pynvml.nvmlSystemGetDriverVersion),
            memory=memory.total if memory else None,
            pci_address=pci_address(pci.busId) if pci else None,
            pci_id=pci.pciDeviceId if pci else None,
            mig_enabled=mig_enabled,
            mig_devices=tuple(self._mig_devices(memory.total if memory else None)) if mig_enabled else (),
            nvlink_peers=tuple(filter(None, links)),
            nvswitch_links=links.count(None),
        )

    def _nvlinks(self) -> Iterator[str | None]:
        """Yields, for each active link, the peer's PCI address, or None for a switch."""
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
            if not self._ask(pynvml.nvmlDeviceGetNvLinkState, link):
                continue
            if self._ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, link) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                yield None
            elif (peer := self._ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, link)) and pci_address(peer.busId):
                yield pci_address(peer.busId)

    def _mig_devices(self, whole_memory: int | None) -> Iterator[MigDevice]:
        for index in range(self._ask(pynvml.nvmlDeviceGetMaxMigDeviceCount) or 0):
            if (mig := self._ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, index)) is None:
                continue
            size = pynvml.nvmlDeviceGetAttributes(mig)
            instance = pynvml.nvmlDeviceGetGpuInstanceId(mig)
            memory = size.memorySizeMB * 2**20
            name = self._profile_name(instance) or _optional(pynvml.nvmlDeviceGetName, mig) or ""
            yield MigDevice(
                uuid=pynvml.nvmlDeviceGetUUID(mig),
                index=index,
                gpu_instance=instance,
                compute_instance=pynvml.nvmlDeviceGetComputeInstanceId(mig),
                profile=mig_profile(
                    size.computeInstanceSliceCount, size.gpuInstanceSliceCount, memory, whole_memory, name
                ),
                memory=memory,
            )

    def _profile_name(self, instance_id: int) -> str | None:
        """Returns a GPU instance's profile, or None without the privilege to monitor MIG."""
        if (instance := self._ask(pynvml.nvmlDeviceGetGpuInstanceById, instance_id)) is None:
            return None
        wanted = pynvml.nvmlGpuInstanceGetInfo(instance).profileId
        for number in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
            if (profile := self._ask(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, number)) and profile.id == wanted:
                return str(profile.name)
        return None

    def probe(self) -> ProbeResult:
        fields = self._ask(pynvml.nvmlDeviceGetFieldValues, [_RECOVERY_ACTION_FIELD])
        action = fields[0].value.uiVal if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS else None
        if action is not None and action not in _HARMLESS_ACTIONS:
            return ProbeResult(f"its driver asks for {_RECOVERY_ACTIONS.get(action, f'recovery action {action}')}")
        _, _, remap_pending, remap_failed = self._ask(pynvml.nvmlDeviceGetRemappedRows) or (0, 0, 0, 0)
        if remap_failed:
            return ProbeResult("it failed to remap a bad row of memory, and needs service")
        if remap_pending or self._ask(pynvml.nvmlDeviceGetRetiredPagesPendingStatus):
            return ProbeResult("it needs a reset to take bad memory out of use")
        return ProbeResult(reset_ruled_out=action is not None)

    def common_ancestor(self, other: "Handle") -> int | None:
        level: int | None = self._ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, other._device)
        return level

    @contextmanager
    def xids(self) -> Iterator[Callable[[float], tuple[str, Xid] | None] | None]:
        """Gives a function that waits some seconds for the next Xid and its GPU, or None if this GPU has no events.

        Each GPU has its own event set, because a lost GPU makes every wait on its set fail.
        """
        events = pynvml.nvmlEventSetCreate()

        def wait(seconds: float) -> tuple[str, Xid] | None:
            try:
                event = pynvml.nvmlEventSetWait_v2(events, math.ceil(seconds * 1000))
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_TIMEOUT:
                    return None
                raise
            instance = None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId
            return _uuids.get(bytes(event.device), self.uuid), Xid(event.eventData, instance)

        try:
            yield wait if self._register(events) else None
        finally:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(events)

    def _register(self, events: object) -> bool:
        try:
            pynvml.nvmlDeviceRegisterEvents(self._device, pynvml.nvmlEventTypeXidCriticalError, events)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
                return False
            raise
        return True
