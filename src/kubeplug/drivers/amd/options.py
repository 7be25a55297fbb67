"""The flags of AMD's device plugin and labeller as options, and the parameters of its DRA driver."""

import re
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from kubeplug import KeyRules, Slip
from kubeplug.drivers.drm import DrmOptions

RESOURCE = "amd.com/gpu"

_OF_A_MODE = re.compile(r"amd\.com/[a-z]+_nps[0-9]+")


class AmdOptions(DrmOptions, frozen=True, rename="camel"):
    usual_resources: ClassVar[tuple[str, ...]] = (RESOURCE,)
    key_rules: ClassVar[KeyRules] = KeyRules(
        trims=True,
        never_blank=("firmware",),  # As a flag it needs no value, and means true.
        sized_by="sharing",
        slips=f"{__name__}:AmdOptions.slips",
    )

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

    def slips(self) -> Iterator[Slip]:
        is_mixed = self.resource_naming_strategy == "mixed"
        return self.sharing_slips(lambda name: name == RESOURCE or (is_mixed and _OF_A_MODE.fullmatch(name)))


class GpuConfig(Struct, frozen=True, rename="camel"):
    """AMD's only kind of claim parameters, which has no settings."""

    api_version: Literal["gpu.resource.amd.com/v1alpha1"] | None = None
    kind: Literal["GpuConfig"] | None = None
