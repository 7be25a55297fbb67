"""The signs of a sick GPU that only Intel's kernel drivers give, and the temperature limits of its plugin."""

from collections.abc import Iterator

from kubeplug import linux
from kubeplug.drivers.drm import Limit
from kubeplug.drivers.intel.options import GpuOptions


def firmware_problem(function: linux.PciFunction) -> str | None:
    """xe makes this file only in that mode, and only root may read it."""
    if "survivability_mode" in function.names():
        return "xe has put it in survivability mode; flash its firmware, as with fwupd"
    return None


def temperature_limits(options: GpuOptions, label: str) -> Iterator[Limit]:
    sensor = label or "pkg"  # i915 has no label.
    for key, celsius, applies in (
        ("gpuTempLimit", options.gpu_temp_limit, sensor == "pkg"),
        ("memoryTempLimit", options.memory_temp_limit, sensor.startswith("vram")),
        ("tempLimit", options.temp_limit, True),  # Level Zero's global temperature is the highest of all.
    ):
        if applies and options.health_management:
            yield Limit((celsius + 1) * 1000, f"its sensor {sensor} is over the {key} of {celsius} °C")
