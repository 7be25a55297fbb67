"""The flags of AMD's device plugin and labeller as options, and the parameters of its DRA driver."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kubeplug.drivers.drm import DrmOptions


class AmdOptions(DrmOptions, frozen=True, rename="camel"):
    resource_naming_strategy: Literal["single", "mixed"] = "single"
    pulse: Annotated[int, Meta(ge=0, le=86_400)] | None = None
    """Seconds between checks of health, or 0 for none. Unset, it is 10."""
    max_uncorrectable_errors: Annotated[int, Meta(ge=0)] = 0

    # Each turns one kind of label on or off.
    vram: bool = True
    cu_count: bool = True
    simd_count: bool = True
    device_id: bool = True
    family: bool = True
    product_name: bool = True
    driver_version: bool = True
    driver_src_version: bool = True
    compute_memory_partition: bool = True
    compute_partitioning_supported: bool = True
    memory_partitioning_supported: bool = True
    firmware: bool = False


class GpuConfig(Struct, frozen=True, rename="camel"):
    """AMD's only kind of claim parameters, which has no settings."""

    api_version: Literal["gpu.resource.amd.com/v1alpha1"] | None = None
    kind: Literal["GpuConfig"] | None = None
