"""Tells a node that has no NVIDIA GPU from one whose driver is not up yet, so that one config can serve a fleet."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kubeplug import linux, read_regular_file
from kubeplug.drivers.nvidia.installation.files import HostFiles

VENDOR = "10de"
NODES = "/dev/nvidiactl", "/dev/dxg"  # The second is WSL's.


def has_tegra_files(host: HostFiles) -> bool:
    with suppress(OSError):
        if read_regular_file(host.locate("/sys/devices/soc0/family")).lower().startswith(b"tegra"):
            return True
    return os.path.isfile(host.locate("/etc/nv_tegra_release"))


def why_idle(host: HostFiles) -> str | None:
    """Returns the reason if the node surely has no GPU for us. In any doubt, NVML is asked."""
    if host.flags.device_discovery_strategy != "auto" or has_tegra_files(host) or host.shows_nodes:
        return None
    if any(os.path.exists(host.locate(node)) for node in NODES) or _has_placed_library(host):
        return None
    with suppress(OSError):
        return next((found for found in linux.scan(host.root, _reasons) if isinstance(found, str)), None)
    return None


def _has_placed_library(host: HostFiles) -> bool:
    """Whether NVML is where no fleet's common image would have it, as a driver container's or a mock is."""
    if not (library := host.nvml()):
        return False
    searched = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return library.root.seen != host.root or library.link.parent in map(Path, searched)


def _reasons(sysfs: linux.Sysfs) -> Iterator[str]:
    functions = sysfs.pci_functions()
    # One that is half built may yet turn out to be a GPU.
    gpus = [each for each in functions if each.vendor in (VENDOR, "") and each.pci_class[:2] in ("03", "")]
    if gpus and all(gpu.driver.replace("_", "-").endswith("vfio-pci") for gpu in gpus):
        addresses = ", ".join(gpu.address for gpu in gpus)
        yield f"every NVIDIA GPU is bound to vfio-pci ({addresses}), so NVML is not loaded; `host` serves those"
    # A board may have no PCI at all, which its other buses tell from a /sys that we were not given.
    elif not gpus and (functions or sysfs.entry("/sys/bus/platform")):
        yield "this node has no NVIDIA GPU, so NVML is not loaded; flags.deviceDiscoveryStrategy: nvml would load it"
