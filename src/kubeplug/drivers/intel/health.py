"""The signs of a sick GPU that only Intel's kernel drivers give, and the temperature limits of its plugin."""

import re
from collections.abc import Iterator

from kubeplug import linux
from kubeplug.drivers.intel.options import GpuOptions

_SENSOR = re.compile(r"(temp[0-9]+)_input")


def firmware_problem(function: linux.PciFunction) -> str | None:
    """xe makes this file only in that mode, and only root may read it."""
    if "survivability_mode" in function.names():
        return "xe has put it in survivability mode; flash its firmware, as with fwupd"
    return None


def sensors(function: linux.PciFunction) -> list[str]:
    """Returns the stem of each temperature's files. Listing them does not wake the card."""
    return [
        f"hwmon/{monitor}/{found[1]}"
        for monitor in function.names("hwmon")
        for found in filter(None, map(_SENSOR.fullmatch, function.names(f"hwmon/{monitor}")))
    ]


def temperature_problem(function: linux.PciFunction, options: GpuOptions) -> str | None:
    if not options.health_management or function.read("power/runtime_status") in ("suspended", "suspending"):
        return None  # A question would wake it, and one that sleeps is cool.
    for stem in sensors(function):
        with linux.Unreadable():  # As with Intel's plugin, a sensor that fails is no fault.
            name, text = function.read(f"{stem}_label") or "pkg", function.read(f"{stem}_input")  # i915 has no label.
            celsius = int(text) // 1000 if text.isascii() and text.isdecimal() else 0
            for key, limit in _limits(name, options):
                if celsius > limit:
                    return f"its sensor {name} is over the {key} of {limit} °C"
    return None


def _limits(sensor: str, options: GpuOptions) -> Iterator[tuple[str, int]]:
    if sensor == "pkg":
        yield "gpuTempLimit", options.gpu_temp_limit
    elif sensor.startswith("vram"):
        yield "memoryTempLimit", options.memory_temp_limit
    yield "tempLimit", options.temp_limit  # Level Zero's global temperature is the highest of all.
