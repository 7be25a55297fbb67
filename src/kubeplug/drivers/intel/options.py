"""The flags of Intel's plugins, which may also be spelt as the fields of its operator."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field
from msgspec.structs import force_setattr

from kubeplug import KeyRules, Slip
from kubeplug.drivers.drm import DrmOptions

GPU_DOMAIN = "gpu.intel.com"
KERNEL_DRIVERS = "i915", "xe"
NPU_RESOURCE = "npu.intel.com/accel"

Celsius = Annotated[int, Meta(ge=1, le=1000)]

_DEVICE_ID = re.compile(r"(?:0x)?([0-9a-f]{4})")
_USUAL_LIMIT = 100
_FOR_THE_OPERATOR = {
    "image": "kubeplug's own image runs",
    "initImage": "kubeplug needs no init container",
    "logLevel": "use --log-level",
    "nodeSelector": "these options apply wherever this config does; use the chart's nodeSelector or a profile",
    "tolerations": "use the chart's tolerations",
}
_RULES = KeyRules(trims=True, sized_by="sharing", aliases={"v": "logLevel"})


def _device_ids(key: str, entries: tuple[str, ...]) -> tuple[str, ...]:
    """Takes a list, or Intel's text with commas, and returns the IDs as `PciFunction.device` has them."""
    ids = []
    for text in filter(None, (part.strip() for entry in entries for part in entry.split(","))):
        if not (found := _DEVICE_ID.fullmatch(text.lower())):
            raise ValueError(f"{key}: {text[:80]!r} is no PCI device ID; write four hex digits, as in 0x56a0,0x46a6")
        ids.append(found[1])
    if entries and not ids:
        raise ValueError(f"{key}: has no ID; write some, as in 0x56a0,0x46a6, or remove the key")
    return tuple(ids)


class PluginOptions(DrmOptions, frozen=True):
    """What the two plugins have in common. The last five are the operator's, have no effect, and get a warning."""

    shared_dev_num: Annotated[int, Meta(ge=1, le=65_536)] = 1
    prefix: str = ""
    claim_sharing: Literal["capacity", "replicas"] = "capacity"
    """DRA: whether a shared card is one shareable device, or a device for each holder."""
    image: Any = None
    init_image: Any = None
    log_level: Any = None
    node_selector: Any = None
    tolerations: Any = None

    def __post_init__(self) -> None:
        if self.prefix and (not self.prefix.startswith("/") or ".." in self.prefix.split("/") or "\0" in self.prefix):
            raise ValueError(f"prefix: {self.prefix[:80]!r} is not a plain absolute path; write one such as /tmp/fake")
        force_setattr(self, "prefix", self.prefix.rstrip("/"))
        super().__post_init__()

    def root(self, host_root: Path) -> Path:
        """Returns where this process finds the `sys` and `dev` that are to be read."""
        return host_root / self.prefix.lstrip("/")

    def sizes(self) -> Iterator[tuple[str, int, int]]:
        if self.shared_dev_num > 1:
            yield self.usual_resources[0], 1, self.shared_dev_num
        yield from super().sizes()

    def _slips(self) -> Iterator[Slip]:
        values = dict(zip(self.__struct_encode_fields__, self.__struct_fields__, strict=True))
        for key, advice in _FOR_THE_OPERATOR.items():
            if getattr(self, values[key]) is not None:
                yield "warning", (key,), f"is for Intel's operator, and is ignored: {advice}"
        yield from self.sharing_slips(self.usual_resources.__contains__)


class GpuOptions(PluginOptions, frozen=True):
    usual_resources: ClassVar[tuple[str, ...]] = tuple(f"{GPU_DOMAIN}/{name}" for name in KERNEL_DRIVERS)
    key_rules: ClassVar[KeyRules] = replace(
        _RULES,
        aliases={**_RULES.aliases, "preferredAllocationPolicy": "allocationPolicy", "bypathMode": "bypath"},
        never_blank=("enableMonitoring", "healthManagement"),  # As flags they need no value, and mean true.
        wider_blank=("allowIDs",),
        slips=f"{__name__}:GpuOptions.slips",
    )

    allocation_policy: Literal["none", "balanced", "packed"] = "none"
    allow_ids: tuple[str, ...] = field(default=(), name="allowIDs")
    deny_ids: tuple[str, ...] = field(default=(), name="denyIDs")
    bypath: Literal["single", "all", "none"] = "single"
    enable_monitoring: bool = False
    monitoring_mode: Literal["single", "split"] = "single"
    health_management: bool = False
    temp_limit: Celsius = _USUAL_LIMIT
    gpu_temp_limit: Celsius = _USUAL_LIMIT
    memory_temp_limit: Celsius = _USUAL_LIMIT
    restore_cdi_specs: bool = True
    """Whether to keep the CDI names resolvable with which Intel's plugin admitted pods."""
    xpumd_endpoint: str = ""
    wsl: bool = False
    health_monitoring: bool = False
    manage_binding: bool = False

    def __post_init__(self) -> None:
        force_setattr(self, "allow_ids", _device_ids("allowIDs", self.allow_ids))
        force_setattr(self, "deny_ids", _device_ids("denyIDs", self.deny_ids))
        if self.allow_ids and self.deny_ids:
            raise ValueError("allowIDs and denyIDs are both set; keep one")
        if self.xpumd_endpoint or self.health_monitoring:
            raise ValueError(
                f"{'xpumdEndpoint' if self.xpumd_endpoint else 'healthMonitoring'}: kubeplug cannot ask xpumd; "
                "remove it. Health then comes from the kernel, and `healthManagement: true` adds temperature limits"
            )
        if self.wsl:
            raise ValueError("wsl: only Intel's Level Zero sidecar can list GPUs under WSL; use Intel's plugin there")
        if self.manage_binding:
            raise ValueError("manageBinding: kubeplug binds no driver; remove it, and bind cards to vfio-pci yourself")
        super().__post_init__()

    def slips(self) -> Iterator[Slip]:
        yield from self._slips()
        limits = {
            "tempLimit": self.temp_limit,
            "gpuTempLimit": self.gpu_temp_limit,
            "memoryTempLimit": self.memory_temp_limit,
        }
        for key, limit in limits.items():
            if limit != _USUAL_LIMIT and not self.health_management:
                yield "warning", (key,), "has no effect by itself; add `healthManagement: true`"
        if self.monitoring_mode == "split" and not self.enable_monitoring:
            yield "warning", ("monitoringMode",), "has no effect by itself; add `enableMonitoring: true`"


class NpuOptions(PluginOptions, frozen=True):
    usual_resources: ClassVar[tuple[str, ...]] = (NPU_RESOURCE,)
    key_rules: ClassVar[KeyRules] = replace(_RULES, slips=f"{__name__}:NpuOptions.slips")

    extra_ids: tuple[str, ...] = field(default=(), name="extraIDs")
    """Of NPUs that are newer than the built-in list."""

    def __post_init__(self) -> None:
        force_setattr(self, "extra_ids", _device_ids("extraIDs", self.extra_ids))
        super().__post_init__()

    def slips(self) -> Iterator[Slip]:
        yield from self._slips()
        if self.first_render_node:
            yield "warning", ("firstRenderNode",), "has no effect, since an NPU has no render node; remove it"
