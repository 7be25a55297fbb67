"""The only module that calls NVML. Any call here may block for ever."""

import ctypes
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import pynvml
from msgspec.structs import replace

from kubeplug import KubeplugError
from kubeplug.drivers.nvidia.hardware import Engines, Gpu, MigChange, MigDevice, ProbeResult, Xid, mig_profile
from kubeplug.drivers.nvidia.options import pci_address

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
_FATAL = {pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED}
# Numbers, because the oldest binding that we support has no names for the newer ones.
_ARCHITECTURES = dict(enumerate(["Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere"], start=2)) | {
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}
_BRANDS = dict(
    enumerate(
        (
            *("Unknown", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan", "NvidiaVApps", "NvidiaVPC", "NvidiaVCS"),
            *("NvidiaVWS", "NvidiaCloudGaming", "QuadroRTX", "NvidiaRTX", "Nvidia", "GeForceRTX", "TitanRTX"),
        )
    )
)
_ADDRESSING_MODES = {0: "None", 1: "HMM", 2: "ATS"}
_MOST_PROFILES = 64  # A driver may have more than the binding knows of.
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

GpuEvent = tuple[str, Xid] | MigChange
"""An Xid comes with the UUID of its GPU."""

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


def _addressing_mode(device: object) -> str | None:
    ask = getattr(pynvml, "nvmlDeviceGetAddressingMode", None)  # Bindings before 13.580 lack it.
    return _ADDRESSING_MODES.get(ask(device)) if ask else None


def _cuda_driver_version(_: object) -> tuple[int, int]:
    major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
    return major, rest // 10


def _clique(device: object) -> str | None:
    fabric = pynvml.c_nvmlGpuFabricInfoV_t()
    if _optional(pynvml.nvmlDeviceGetGpuFabricInfoV, device, ctypes.byref(fabric)) is None:
        fabric = pynvml.c_nvmlGpuFabricInfo_t()  # Drivers before 550 have only this.
        pynvml.nvmlDeviceGetGpuFabricInfo(device, ctypes.byref(fabric))
    # Older bindings declare the UUID as a string, which would end at its first zero.
    cluster = UUID(bytes=bytes(fabric)[type(fabric).clusterUuid.offset :][:16])
    has_joined = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and fabric.status == pynvml.NVML_SUCCESS
    return f"{cluster}.{fabric.cliqueId}" if has_joined and cluster.int else None


def _recovery_action(device: object) -> int:
    (field,) = pynvml.nvmlDeviceGetFieldValues(device, [_RECOVERY_ACTION_FIELD])
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(field.nvmlReturn)
    return int(field.value.uiVal)


class Handle:
    """One GPU, within a session."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._device = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self._device)
        _uuids[bytes(self._device)] = self.uuid
        self._fixed: Gpu | None = None
        self._answers: dict[tuple[object, ...], Any] = {}
        self._unanswered: set[tuple[object, ...]] = set()
        self._profile_numbers: dict[int, int] = {}

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        return _optional(function, self._device, *arguments)

    def _ask_leniently(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Asks what a sound GPU may fail to tell, such as a link's state. The last answer then stands."""
        question = function, *arguments
        try:
            self._answers[question] = answer = function(self._device, *arguments)
        except pynvml.NVMLError as error:
            if error.value in _FATAL:
                raise
            if error.value not in _UNAVAILABLE:
                log.debug("%s: %s%s failed: %s", self.uuid, function.__name__, arguments, error)
                self._unanswered.add(question)
                return self._answers.get(question)
            self._answers[question] = answer = None
        self._unanswered.discard(question)
        return answer

    def _ask_once(self, function: Callable[..., Any]) -> Any:
        return self._answers[function,] if (function,) in self._answers else self._ask_leniently(function)

    def describe(self) -> Gpu:
        """Reads the GPU. Any failure to tell its memory or its MIG mode raises: those show that it is alive."""
        self._fixed = self._fixed or self._fixed_facts()
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        mig_modes = self._ask(pynvml.nvmlDeviceGetMigMode)
        mig_enabled = bool(mig_modes) and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        links = list(self._nvlinks())
        return replace(
            self._fixed,
            brand=_BRANDS.get(self._ask_once(pynvml.nvmlDeviceGetBrand)),
            cuda_driver_version=self._ask_once(_cuda_driver_version),
            addressing_mode=self._ask_once(_addressing_mode),
            is_vgpu=self._ask_once(pynvml.nvmlDeviceGetVirtualizationMode) == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
            memory=memory.total if memory else None,
            mig_capable=mig_modes is not None,
            mig_enabled=mig_enabled,
            mig_devices=tuple(self._mig_devices(memory.total if memory else None)) if mig_enabled else (),
            nvlink_peers=tuple(filter(None, links)),
            nvswitch_links=links.count(None),
            clique=self._ask_leniently(_clique),
        )

    def _fixed_facts(self) -> Gpu:
        pci = self._ask(pynvml.nvmlDeviceGetPciInfo)
        return Gpu(
            uuid=self.uuid,
            index=self.index,
            minor=self._ask(pynvml.nvmlDeviceGetMinorNumber),
            product=self._ask(pynvml.nvmlDeviceGetName),
            architecture=_ARCHITECTURES.get(self._ask(pynvml.nvmlDeviceGetArchitecture)),
            compute_capability=self._ask(pynvml.nvmlDeviceGetCudaComputeCapability),
            driver_version=_optional(pynvml.nvmlSystemGetDriverVersion),
            pci_address=pci_address(pci.busId) if pci else None,
            pci_id=pci.pciDeviceId if pci else None,
        )

    def _nvlinks(self) -> Iterator[str | None]:
        """Yields, for each active link, the peer's PCI address, or None for a switch."""
        ask = self._ask_leniently
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
            if not ask(pynvml.nvmlDeviceGetNvLinkState, link):
                continue
            if ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, link) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                yield None
            elif (peer := ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, link)) and pci_address(peer.busId):
                yield pci_address(peer.busId)

    def _mig_devices(self, whole_memory: int | None) -> Iterator[MigDevice]:
        for index in range(self._ask(pynvml.nvmlDeviceGetMaxMigDeviceCount) or 0):
            # A device may be destroyed between two calls, which is no fault of its GPU.
            if mig := self._ask(self._mig_device, index, whole_memory):
                yield mig

    def _mig_device(self, device: object, index: int, whole_memory: int | None) -> MigDevice:
        mig = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index)
        size = pynvml.nvmlDeviceGetAttributes(mig)
        instance_id = pynvml.nvmlDeviceGetGpuInstanceId(mig)
        instance = self._ask(pynvml.nvmlDeviceGetGpuInstanceById, instance_id)
        instance = instance and _optional(pynvml.nvmlGpuInstanceGetInfo, instance)
        profile = self._profile(instance.profileId) if instance else None
        memory = size.memorySizeMB * 2**20
        name = profile.name if profile else _optional(pynvml.nvmlDeviceGetName, mig) or ""
        return MigDevice(
            uuid=pynvml.nvmlDeviceGetUUID(mig),
            index=index,
            gpu_instance=instance_id,
            compute_instance=pynvml.nvmlDeviceGetComputeInstanceId(mig),
            profile=mig_profile(size.computeInstanceSliceCount, size.gpuInstanceSliceCount, memory, whole_memory, name),
            memory=memory,
            gpu_slices=size.gpuInstanceSliceCount,
            compute_slices=size.computeInstanceSliceCount,
            multiprocessors=size.multiprocessorCount,
            engines=Engines(
                copy=size.sharedCopyEngineCount,
                decoder=size.sharedDecoderCount,
                encoder=size.sharedEncoderCount,
                jpeg=size.sharedJpegCount,
                ofa=size.sharedOfaCount,
            ),
            profile_id=instance.profileId if instance else None,
            placement=(instance.placement.start, instance.placement.size) if instance else None,
            instance_multiprocessors=profile.multiprocessorCount if profile else None,
        )

    def _profile(self, profile_id: int) -> Any:
        """Finds a GPU instance's profile. NVML looks profiles up by a number that is not their ID."""
        for number in self._profile_numbers.get(profile_id, 0), *range(_MOST_PROFILES):
            if (profile := self._ask(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, number)) and profile.id == profile_id:
                self._profile_numbers[profile_id] = number
                return profile
        return None

    def probe(self) -> ProbeResult:
        action = self._ask_leniently(_recovery_action)
        if action is not None and action not in _HARMLESS_ACTIONS:
            return ProbeResult(f"its driver asks for {_RECOVERY_ACTIONS.get(action, f'recovery action {action}')}")
        _, _, remap_pending, remap_failed = self._ask_leniently(pynvml.nvmlDeviceGetRemappedRows) or (0, 0, 0, 0)
        if remap_failed:
            return ProbeResult("it failed to remap a bad row of memory, and needs service")
        if remap_pending or self._ask_leniently(pynvml.nvmlDeviceGetRetiredPagesPendingStatus):
            return ProbeResult("it needs a reset to take bad memory out of use")
        # An answer from before an Xid says nothing about that Xid.
        return ProbeResult(reset_ruled_out=action is not None and (_recovery_action,) not in self._unanswered)

    def needs_no_recovery(self) -> bool:
        """Whether the kernel driver says so, now."""
        with suppress(pynvml.NVMLError):
            return _recovery_action(self._device) in _HARMLESS_ACTIONS
        return False

    def common_ancestor(self, other: "Handle") -> int | None:
        level: int | None = self._ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, other._device)
        return level

    @contextmanager
    def events(self) -> Iterator[Callable[[float], GpuEvent | None] | None]:
        """Gives a function that waits some seconds for the next event, or None if this GPU has no events.

        Each GPU has its own event set, because a lost GPU makes every wait on its set fail.
        """
        events = pynvml.nvmlEventSetCreate()

        def wait(seconds: float) -> GpuEvent | None:
            try:
                event = pynvml.nvmlEventSetWait_v2(events, math.ceil(seconds * 1000))
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_TIMEOUT:
                    return None
                raise
            if event.eventType == pynvml.nvmlEventMigConfigChange:
                return MigChange()
            instance = None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId
            return _uuids.get(bytes(event.device), self.uuid), Xid(event.eventData, instance)

        try:
            yield wait if self._register(events) else None
        finally:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(events)

    def _register(self, events: object) -> bool:
        supported = self._ask_leniently(pynvml.nvmlDeviceGetSupportedEventTypes) or 0
        kinds = pynvml.nvmlEventTypeXidCriticalError | supported & pynvml.nvmlEventMigConfigChange
        try:
            pynvml.nvmlDeviceRegisterEvents(self._device, kinds, events)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
                return False
            raise
        return True
