"""Put hardware into Kubernetes pods. This module is a driver author's whole API."""

from typing import TYPE_CHECKING

from kubeplug import linux
from kubeplug.driver import Api, Driver
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.device import Capacity, CounterSet, Device, Health, Label, Note, Taint, Update, Version
from kubeplug.model.device_class import DeviceClass
from kubeplug.model.edits import DeviceNode, Edits, Hook, Mount
from kubeplug.model.grant import Choice, Claim, Grant, Prepared
from kubeplug.model.key_rules import KeyRules, Slip
from kubeplug.model.names import domain_problem, resource_name_problem
from kubeplug.model.scalars import parse_value
from kubeplug.model.text import name_some
from kubeplug.system.files import make_directories, read_regular_file, write_atomically
from kubeplug.system.threads import in_daemon_thread
from kubeplug.system.watch import watch
from kubeplug.updater import Updater

__all__ = [
    "Api",
    "Capacity",
    "Choice",
    "Claim",
    "ConfigError",
    "CounterSet",
    "Device",
    "DeviceClass",
    "DeviceNode",
    "Driver",
    "Edits",
    "Grant",
    "Health",
    "Hook",
    "KeyRules",
    "KubeplugError",
    "Label",
    "Mount",
    "Note",
    "Prepared",
    "SharingOptions",
    "Slip",
    "Taint",
    "Update",
    "Updater",
    "Version",
    "domain_problem",
    "in_daemon_thread",
    "linux",
    "make_directories",
    "name_some",
    "parse_value",
    "read_regular_file",
    "resource_name_problem",
    "watch",
    "write_atomically",
]

if TYPE_CHECKING:
    from kubeplug.sharing import SharingOptions
else:

    def __getattr__(name: str) -> object:
        # It needs msgspec, and every pytest run in the environment imports this package.
        if name == "SharingOptions":
            from kubeplug.sharing import SharingOptions

            return SharingOptions
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
