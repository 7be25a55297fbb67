"""One scan's view of the host's /sys and /dev."""

import math
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from kubeplug.linux.entries import Entry, NetInterface, PciFunction, RdmaDevice, UsbDevice, natural
from kubeplug.linux.paths import locate, resolve
from kubeplug.linux.reading import Unreadable, link_target, names_in, read_attribute, unless_absent
from kubeplug.model.device import Note
from kubeplug.model.text import name_some
from kubeplug.system.hung_reads import around_hangs

T = TypeVar("T")

NODE_TYPES = {"char": stat.S_IFCHR, "block": stat.S_IFBLK}
"""By their directory in /sys/dev."""

_NUMBERED = {type: name for name, type in NODE_TYPES.items()}
_STAND_IN = re.compile(r"(char|block) ([0-9]{1,4}):([0-9]{1,7})")
_USB_DEVICE = re.compile(r"\d+-\d+(\.\d+)*|usb\d+")
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_OWNER = re.compile(rf".*/({_USB_DEVICE.pattern}|{PCI_ADDRESS.pattern})/", re.DOTALL)
_ENTRY_TYPES: dict[str, type[Entry]] = {"net": NetInterface, "infiniband": RdmaDevice}
_RDMA_CLASSES = "infiniband_verbs", "infiniband_mad", "infiniband_cm"


def stand_in(kind: str, major: int, minor: int) -> str:
    """Returns the content of a plain file that stands for a node, in a /dev that was made without privileges."""
    return f"{kind} {major}:{minor}\n"


def _port_order(name: str) -> list[float]:
    """Sorts as `natural` does, in a fraction of its time."""
    return [math.inf, int(name[3:])] if name[0] == "u" else [*map(int, name.replace("-", ".").split("."))]


def _owner_name(path: str) -> str:
    found = _OWNER.match(f"{path}/")
    return found[1] if found else ""


@dataclass(slots=True)
class File:
    """What a path of the host leads to."""

    path: str
    """With its links resolved."""
    type: int
    """One of `stat.S_IF*`."""
    number: int
    """A node's device number, for `os.major` and `os.minor`."""

    @property
    def is_node(self) -> bool:
        return self.type in _NUMBERED


class Sysfs:
    """Keeps what it has read, so that a scan is linear in the number of devices. Make a new one for each scan.

    Links within sysfs are relative and stay there, so they are left to the kernel when an attribute is read.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.unreadable = Unreadable()
        """A `with` block around the work on one device, which an `OSError` then costs no more than."""
        self._prefix = os.fspath(root).rstrip("/")
        try:
            self._sys = locate("/sys", root)
        except OSError:  # A loop of links, in which nothing will be found.
            self._sys = f"{self._prefix}/sys"
        self._classes: dict[str, dict[str, list[Entry]]] = {}
        self._directories: dict[str, tuple[str, str]] = {}

    def pci_functions(
        self,
        *,
        vendor: str | None = None,
        device: str | None = None,
        pci_class: str | None = None,
        driver: str | None = None,
    ) -> list[PciFunction]:
        """Returns those that match, by address. One that cannot be read is left out, and goes to `unreadable`."""
        if vendor is device is pci_class is driver is None:
            return list(self._pci.values())
        return self._those(
            self._pci.values(),
            lambda function: function.matches(vendor=vendor, device=device, pci_class=pci_class, driver=driver),
        )

    def pci_function(self, address: str) -> PciFunction | None:
        """Returns the function at an address such as `0000:81:00.0`, without listing the others."""
        address = address.lower()
        entry = self.entry(f"/sys/bus/pci/devices/{address}") if PCI_ADDRESS.fullmatch(address) else None
        return PciFunction(self, address, entry._opened_as, entry.path) if entry else None

    def iommu_group(self, number: int) -> list[PciFunction]:
        """Returns the group's members, by address."""
        names = sorted(names_in(f"{self._sys}/kernel/iommu_groups/{number}/devices"))
        return [self._pci[name] for name in names if name in self._pci]

    def usb_devices(self, *, vendor: str | None = None, product: str | None = None) -> list[UsbDevice]:
        """Returns those that match, hubs too, by port. One that cannot be read goes to `unreadable`."""
        devices = list(self._usb.values())
        if vendor is not None:
            devices = self._those(devices, lambda device: device.vendor == vendor.lower().removeprefix("0x"))
        if product is not None:
            devices = self._those(devices, lambda device: device.product == product.lower().removeprefix("0x"))
        return devices

    def class_devices(self, class_name: str) -> list[Entry]:
        """Returns the devices in `/sys/class/<class_name>`, with 9 before 10."""
        entries = [entry for owned in self._class(class_name).values() for entry in owned]
        return sorted(entries, key=lambda entry: natural(entry.name))

    def bus_devices(self, bus: str) -> list[Entry]:
        """Returns the devices in `/sys/bus/<bus>/devices`, such as `auxiliary` or `vdpa`, with 9 before 10."""
        directory = f"{self._sys}/bus/{bus}/devices"
        return [Entry(self, name, f"{directory}/{name}") for name in sorted(names_in(directory), key=natural)]

    def net_interfaces(self) -> list[NetInterface]:
        """Returns those of the network namespace in which this sysfs was mounted."""
        return [entry for entry in self.class_devices("net") if isinstance(entry, NetInterface)]

    def rdma_devices(self) -> list[RdmaDevice]:
        return [entry for entry in self.class_devices("infiniband") if isinstance(entry, RdmaDevice)]

    def entry(self, host_path: str) -> Entry | None:
        """Returns the directory that a path such as `/sys/module/amdgpu` leads to, if there is one."""
        path = unless_absent(lambda path: resolve(path, self.root), host_path)
        if path and self._is_directory(opened_as := self._prefix + path):
            return Entry(self, os.path.basename(path), opened_as, path)
        return None

    def file(self, host_path: str) -> File | None:
        """Returns what an absolute path leads to. A dangling link gives None, as no container can be made with it."""
        return unless_absent(lambda _: self._file(host_path), self._prefix + host_path)

    def entry_of(self, file: File) -> Entry | None:
        """Finds a node's entry by its number, and that of an empty file in a made-up /dev by its name."""
        if kind := _NUMBERED.get(file.type):
            link = f"{self._sys}/dev/{kind}/{os.major(file.number)}:{os.minor(file.number)}"
        elif file.type != stat.S_IFREG or not file.path.startswith("/dev/"):
            return None
        elif file.path.startswith("/dev/bus/usb/"):
            return self._usb_by_node.get(file.path)
        elif class_name := self._classes_by_entry.get(name := file.path.rpartition("/")[2]):
            link = f"{self._sys}/class/{class_name}/{name}"
        else:
            return None
        if not (target := link_target(link)):
            return None
        return Entry(self, target.rpartition("/")[2], link, self._destination(link, target))

    def _those(self, candidates: Iterable[T], is_wanted: Callable[[T], bool]) -> list[T]:
        found = []
        for candidate in candidates:
            with self.unreadable:
                if is_wanted(candidate):
                    found.append(candidate)
        return found

    @cached_property
    def _usb(self) -> dict[str, UsbDevice]:
        directory = f"{self._sys}/bus/usb/devices"
        names = sorted(filter(_USB_DEVICE.fullmatch, names_in(directory)), key=_port_order)
        return {name: UsbDevice(self, name, f"{directory}/{name}") for name in names}

    @cached_property
    def _pci(self) -> dict[str, PciFunction]:
        directory = f"{self._sys}/bus/pci/devices"
        return {name: PciFunction(self, name, f"{directory}/{name}") for name in sorted(names_in(directory))}

    @cached_property
    def _usb_by_node(self) -> dict[str, UsbDevice]:
        return {device.node: device for device in self._usb.values()}

    @cached_property
    def _classes_by_entry(self) -> dict[str, str]:
        directory = f"{self._sys}/class"
        return {entry: name for name in sorted(names_in(directory)) for entry in names_in(f"{directory}/{name}")}

    @cached_property
    def _rdma_interfaces(self) -> dict[str, list[Entry]]:
        """By the name of their RDMA device."""
        by_device = defaultdict(list)
        for entry in (entry for name in _RDMA_CLASSES for entry in self.class_devices(name)):
            with self.unreadable:
                by_device[entry.read("ibdev")].append(entry)
        return by_device

    def _class(self, class_name: str) -> dict[str, list[Entry]]:
        """Returns a class's entries by the name of their owner."""
        if class_name not in self._classes:
            directory, entry_type = f"{self._sys}/class/{class_name}", _ENTRY_TYPES.get(class_name, Entry)
            by_owner = defaultdict(list)
            for name in names_in(directory):
                # A class has plain files too, such as drm's `version`.
                if (target := link_target(link := f"{directory}/{name}")) or self._is_directory(link):
                    path = self._destination(link, target)
                    by_owner[_owner_name(path)].append(entry_type(self, name, link, path))
            self._classes[class_name] = by_owner
        return self._classes[class_name]

    def _owned(self, class_name: str, owner: str) -> list[Entry]:
        entries = self._class(class_name).get(owner, [])
        return sorted(entries, key=lambda entry: natural(entry.path)) if len(entries) > 1 else entries.copy()

    def _owner(self, path: str) -> PciFunction | UsbDevice | None:
        name = _owner_name(path)
        return self._pci.get(name) if ":" in name else self._usb.get(name) if name else None

    def _destination(self, link: str, target: str) -> str:
        """Returns the host's path for where a link in a listing of sysfs leads, which is never to another link."""
        if (below := target.lstrip("./")).startswith("devices/"):
            return f"/sys/{below}"
        return resolve("/sys" + link.removeprefix(self._sys), self.root)

    def _is_directory(self, opened_as: str) -> bool:
        return (status := unless_absent(os.stat, opened_as)) is not None and stat.S_ISDIR(status.st_mode)

    def _file(self, host_path: str) -> File:
        directory, _, name = host_path.rpartition("/")
        prefix = self._prefix
        if directory not in self._directories:
            resolved = resolve(directory, self.root).rstrip("/")
            self._directories[directory] = resolved, prefix + resolved if prefix else directory
        resolved, located = self._directories[directory]
        path, status = f"{resolved}/{name}", os.lstat(f"{located}/{name}")
        if stat.S_ISLNK(status.st_mode):
            path = resolve(path, self.root)
            status = os.stat(prefix + path if prefix else host_path)
        path = host_path if path == host_path else path  # Keeps one copy in memory.
        may_stand_in = prefix and status.st_size and stat.S_ISREG(status.st_mode) and path.startswith("/dev/")
        if may_stand_in and (found := _STAND_IN.fullmatch(read_attribute(prefix + path))):
            return File(path, NODE_TYPES[found[1]], os.makedev(int(found[2]), int(found[3])))
        return File(path, stat.S_IFMT(status.st_mode), status.st_rdev)

    def _forget(self) -> None:
        """Drops the entries, which refer back to this and would otherwise wait for the garbage collector."""
        self._classes = {}
        for name in "_usb", "_pci", "_usb_by_node", "_rdma_interfaces":
            vars(self).pop(name, None)


def scan(root: Path, find: Callable[[Sysfs], Iterable[T]]) -> list[T | Note]:
    """Returns what `find` yields, so that a file that is unreadable or hangs costs only its device.

    What is left in `Sysfs.unreadable` becomes an incomplete `Note`. If a read hangs, `find` is called again, and that
    read raises `OSError` until it has returned. So `find` runs on a thread of its own, and must be safe to repeat.
    """

    def attempt() -> list[T | Note]:
        sysfs = Sysfs(root)
        try:
            findings: list[T | Note] = list(find(sysfs))
        finally:
            sysfs._forget()
        if problems := sysfs.unreadable.take():
            findings.append(Note(name_some(problems, separator="; "), incomplete=True))
        return findings

    return around_hangs(attempt)


def pci_functions(
    root: Path,
    *,
    vendor: str | None = None,
    device: str | None = None,
    pci_class: str | None = None,
    driver: str | None = None,
) -> list[PciFunction]:
    """Returns the functions that match, by address. Raises `OSError` if one cannot be read; `scan` gets around that."""
    functions = Sysfs(root).pci_functions()
    return [
        each for each in functions if each.matches(vendor=vendor, device=device, pci_class=pci_class, driver=driver)
    ]
