"""Suggests the built-in drivers of GPUs and NPUs, with the options that this machine's cards need."""

from collections.abc import Iterator, Sequence

from kubeplug.cli.suggest.text import Quoted, Suggestion
from kubeplug.drivers.amd.cards import mode_of
from kubeplug.drivers.intel import npu
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.installation.presence import has_tegra_files
from kubeplug.drivers.nvidia.options import Flags
from kubeplug.linux import PciFunction, Sysfs
from kubeplug.model.device import Note

_GPU_DRIVERS = {"8086": "intel", "1002": "amd", "10de": "nvidia"}
_HINTS = {
    "intel": "Pods ask for gpu.intel.com/i915 or gpu.intel.com/xe. To share each GPU, add options: {sharedDevNum: 4}",
    "intel-npu": "Pods ask for npu.intel.com/accel",
    "amd": "Pods ask for amd.com/gpu. To share each GPU, see sharing.timeSlicing",
    "nvidia": "Pods ask for nvidia.com/gpu. It needs the extra `nvidia`, and NVIDIA's container toolkit on the node",
}


def built_in_driver(function: PciFunction) -> str | None:
    if function.driver in ("nouveau", "radeon"):  # These have a render node, and no more.
        return None
    if function.pci_class.startswith("03") or (function.vendor, function.pci_class[:2]) == ("1002", "12"):
        return _GPU_DRIVERS.get(function.vendor)
    is_known_npu = function.vendor == "8086" and function.device in npu.DEVICE_IDS
    return "intel-npu" if is_known_npu or function.driver == npu.KERNEL_DRIVER else None


def accelerators(sysfs: Sysfs) -> Iterator[Suggestion | Note]:
    found: dict[str, list[PciFunction]] = {}
    for function in sysfs.pci_functions():
        with sysfs.unreadable:
            if not (use := built_in_driver(function)):
                continue
            if function.is_vfio:
                yield Note(f"{function} is bound to VFIO; `kubeplug devices --all` has a selector for it")
            else:
                found.setdefault(use, []).append(function)
    for use, functions in found.items():
        with sysfs.unreadable:
            yield _suggestion(use, functions, sysfs)
    if "nvidia" not in found and has_tegra_files(HostFiles(sysfs.root, Flags())):
        yield Suggestion("drivers", ["A Tegra's integrated GPU", _HINTS["nvidia"]], {"use": "nvidia"})


def _suggestion(use: str, functions: Sequence[PciFunction], sysfs: Sysfs) -> Suggestion:
    comments = [f"{each}, {f'on {each.driver}' if each.driver else 'with no kernel driver yet'}" for each in functions]
    hint, options = _HINTS[use], dict[str, object]()
    if use == "amd" and len(modes := _modes(functions, sysfs)) > 1:
        resources = " or ".join(f"amd.com/{mode}" for mode in modes)
        hint = f"The cards are partitioned differently. Pods ask for {resources}; a card with no mode is left out"
        options = {"resourceNamingStrategy": "mixed"}
    elif use == "intel-npu" and (new := {each.device for each in functions} - {"", *npu.DEVICE_IDS}):
        options = {"extraIDs": [Quoted(f"0x{id}") for id in sorted(new)]}
    return Suggestion("drivers", [*comments, hint], {"use": use, "options": options} if options else {"use": use})


def _modes(functions: Sequence[PciFunction], sysfs: Sysfs) -> list[str]:
    modes = set()
    for function in functions:
        with sysfs.unreadable:
            modes.add(mode_of(function))
    return sorted(modes - {""})
