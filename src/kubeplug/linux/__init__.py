"""The host's hardware in sysfs and its paths, from a process that has them under `Driver.host_root`."""

import importlib
from typing import TYPE_CHECKING

from kubeplug.linux.paths import is_control_node, locate, resolve

__all__ = [
    "Change",
    "Entry",
    "File",
    "NetInterface",
    "PciFunction",
    "RdmaDevice",
    "Sysfs",
    "Unreadable",
    "UsbDevice",
    "as_text",
    "boot_id",
    "changes",
    "detailed_changes",
    "is_control_node",
    "locate",
    "pci_functions",
    "read_attribute",
    "resolve",
    "scan",
    "unless_absent",
]

if TYPE_CHECKING:
    from kubeplug.linux.boot import boot_id
    from kubeplug.linux.entries import Entry, NetInterface, PciFunction, RdmaDevice, UsbDevice
    from kubeplug.linux.events import Change, changes, detailed_changes
    from kubeplug.linux.reading import Unreadable, as_text, read_attribute, unless_absent
    from kubeplug.linux.sysfs import File, Sysfs, pci_functions, scan
else:

    def __getattr__(name: str) -> object:
        # `import kubeplug` imports this package, and many drivers need none of the rest.
        if name in __all__:
            for home in "boot", "reading", "entries", "sysfs", "events":
                if hasattr(module := importlib.import_module(f"{__name__}.{home}"), name):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
