"""Reads USB devices, PCI functions and their nodes from sysfs.

Hardware can go at any moment, so what cannot be read is empty and never an error. Attributes are read
on demand, since the kernel locks a USB device to give its strings.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kubeplug.drivers.host.globs import exists, locate

Attributes = dict[str, str | int]


@dataclass(frozen=True)
class NodeKind:
    classes: Sequence[str]
    """Under /sys/class."""
    directory: str
    """Where the kernel makes such nodes."""
    prefix: str = ""


NODE_KINDS = {
    "tty": NodeKind(["tty"], "/dev"),
    "video": NodeKind(["video4linux"], "/dev"),
    "input": NodeKind(["input"], "/dev/input"),
    "hidraw": NodeKind(["hidraw"], "/dev"),
    "sound": NodeKind(["sound"], "/dev/snd"),
    "block": NodeKind(["block"], "/dev"),
    "drm": NodeKind(["drm"], "/dev/dri"),
    "render": NodeKind(["drm"], "/dev/dri", "renderD"),
    "accel": NodeKind(["accel"], "/dev/accel"),
    "infiniband": NodeKind(["infiniband_verbs", "infiniband_mad"], "/dev/infiniband"),
}

_USB_DEVICE = re.compile(r"\d+-\d+(\.\d+)*|usb\d+")
_PCI_FUNCTION = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_LONGEST_ATTRIBUTE = 64


def natural(text: str) -> list[str]:
    """A sort key that puts ttyUSB9 before ttyUSB10."""
    return [part.zfill(10) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def attributes(values: Mapping[str, str | int | None]) -> Attributes:
    """Drops the unknown values, and cuts text to what a ResourceSlice takes."""
    return {
        name: value.encode(errors="replace")[:_LONGEST_ATTRIBUTE].decode(errors="ignore")
        if isinstance(value, str)
        else value
        for name, value in values.items()
        if value is not None and value != ""
    }


def _read(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def _names(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _owner(sysfs_path: str) -> str | None:
    """Returns the nearest USB device or PCI function above, so that a hub does not own what is plugged into it."""
    parts = reversed(sysfs_path.split("/"))
    return next((part for part in parts if _USB_DEVICE.fullmatch(part) or _PCI_FUNCTION.fullmatch(part)), None)


def _interface(sysfs_path: str) -> int | None:
    found = re.search(r"/\d+-[\d.]+:\d+\.(\d+)/", sysfs_path)
    return int(found[1]) if found else None


class Hardware:
    def __init__(self, directory: str, name: str) -> None:
        self.name = name
        """A USB port, or a PCI address."""
        self._path = f"{directory}/{name}"
        self._values: dict[str, str] = {}

    def read(self, file: str) -> str:
        if file not in self._values:
            self._values[file] = _read(f"{self._path}/{file}")
        return self._values[file]

    def fact(self, criterion: str) -> str:
        """Returns its value for one of a selector's criteria."""
        raise NotImplementedError

    def has(self, criterion: str, wanted: str) -> bool:
        return self.fact(criterion) == wanted

    def matches(self, criteria: Mapping[str, str]) -> bool:
        return all(self.has(criterion, wanted) for criterion, wanted in criteria.items())


class UsbDevice(Hardware):
    def fact(self, criterion: str) -> str:
        if criterion == "port":
            return self.name
        return self.read({"vendor": "idVendor", "product": "idProduct"}.get(criterion, criterion))

    def __str__(self) -> str:
        return f"{self.fact('vendor')}:{self.fact('product')} on port {self.name}"

    @property
    def node(self) -> str:
        return f"/dev/bus/usb/{self.read('busnum').zfill(3)}/{self.read('devnum').zfill(3)}"

    @cached_property
    def socket(self) -> str:
        """Where it is plugged in, without the bus number, which depends on the order in which controllers start."""
        found = re.fullmatch(r"(?:.*/devices/|(?:\.\./)*)(.*)/usb\d+(.*)", _target(self._path))
        if not found:
            return self.name
        # A controller has one root hub for each generation of USB, and each counts its ports from 1.
        root_hub = self._path + "/.." * found[2].count("/")
        return f"{found[1]} {_read(f'{root_hub}/idProduct')} {self.name.partition('-')[2]}"

    @property
    def attributes(self) -> Attributes:
        facts = {criterion: self.fact(criterion) for criterion in ("vendor", "product", "serial", "port")}
        names = {"productName": self.read("product"), "manufacturer": self.read("manufacturer")}
        return attributes({"bus": "usb"} | facts | names)


class PciFunction(Hardware):
    def fact(self, criterion: str) -> str:
        if criterion == "address":
            return self.name
        return self.driver if criterion == "driver" else self.read(criterion).removeprefix("0x")

    def has(self, criterion: str, wanted: str) -> bool:
        if criterion == "class":
            return self.fact("class").startswith(wanted)
        # The module vfio_pci registers the driver vfio-pci, and people use either name.
        return self.fact(criterion).replace("_", "-").lower() == wanted.replace("_", "-").lower()

    def __str__(self) -> str:
        return f"{self.fact('vendor')}:{self.fact('device')} at {self.name}"

    @cached_property
    def driver(self) -> str:
        return os.path.basename(_target(f"{self._path}/driver"))

    @property
    def is_vfio(self) -> bool:
        """Whether it is bound to vfio-pci, or to a variant such as mlx5_vfio_pci."""
        return "vfio" in self.driver

    @property
    def is_bridge(self) -> bool:
        return self.has("class", "06")

    @cached_property
    def iommu_group(self) -> str:
        return os.path.basename(_target(f"{self._path}/iommu_group"))

    @property
    def numa_node(self) -> int | None:
        return int(text) if (text := self.read("numa_node")).isdecimal() else None

    @property
    def attributes(self) -> Attributes:
        root = re.search(r"/(pci[0-9a-f]{4,8}:[0-9a-f]{2})/", _target(self._path))
        facts = {criterion: self.fact(criterion) for criterion in ("vendor", "device", "class", "address", "driver")}
        return attributes(
            {
                "bus": "pci",
                **facts,
                "numaNode": self.numa_node,
                "iommuGroup": int(self.iommu_group) if self.iommu_group.isdecimal() else None,
                "resource.kubernetes.io/pciBusID": self.name,
                "resource.kubernetes.io/pcieRoot": root[1] if root else None,
            }
        )


class Sysfs:
    """One scan's view. Each directory is listed at most once, so a scan is linear in the number of devices."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._sys = locate("/sys", root)
        self._members: dict[str, dict[str | None, list[tuple[str, str]]]] = {}

    @cached_property
    def usb(self) -> dict[str, UsbDevice]:
        directory = f"{self._sys}/bus/usb/devices"
        names = sorted(filter(_USB_DEVICE.fullmatch, _names(directory)), key=natural)
        return {name: UsbDevice(directory, name) for name in names}

    @cached_property
    def pci(self) -> dict[str, PciFunction]:
        directory = f"{self._sys}/bus/pci/devices"
        return {name: PciFunction(directory, name) for name in sorted(_names(directory))}

    def iommu_group(self, number: str) -> list[PciFunction]:
        names = sorted(_names(f"{self._sys}/kernel/iommu_groups/{number}/devices"))
        return [self.pci[name] for name in names if name in self.pci]

    def nodes(self, owner: Hardware, kind: str, interface: int | None = None) -> list[str]:
        """Returns the owner's nodes that are in /dev: sysfs lists a device for a moment after it has gone."""
        return [path for path in self.listed_nodes(owner, kind, interface) if exists(path, self.root)]

    def listed_nodes(self, owner: Hardware, kind: str, interface: int | None = None) -> Iterator[str]:
        if kind == "usb":
            assert isinstance(owner, UsbDevice)
            yield owner.node
            return
        for name in NODE_KINDS[kind].classes:
            members = self._class(name).get(owner.name, ())
            for target, entry in sorted(members, key=lambda member: natural(member[0])):
                if interface is not None and _interface(target) != interface:
                    continue
                found = re.search(r"^DEVNAME=(.+)", _read(f"{self._sys}/class/{name}/{entry}/uevent"), re.MULTILINE)
                if found and entry.startswith(NODE_KINDS[kind].prefix):
                    yield f"/dev/{found[1]}"

    def _class(self, name: str) -> dict[str | None, list[tuple[str, str]]]:
        """Returns each owner's entries in a class, with where they lead."""
        if name not in self._members:
            directory = f"{self._sys}/class/{name}"
            self._members[name] = defaultdict(list)
            for entry in _names(directory):
                target = _target(f"{directory}/{entry}")
                self._members[name][_owner(target)].append((target, entry))
        return self._members[name]

    def behind(self, node: str) -> UsbDevice | PciFunction | None:
        """Returns the hardware that a device file leads to."""
        try:
            status = os.stat(locate(node, self.root))
        except OSError:
            return None
        if not (kind := {stat.S_IFCHR: "char", stat.S_IFBLK: "block"}.get(stat.S_IFMT(status.st_mode))):
            return None
        name = _owner(_target(f"{self._sys}/dev/{kind}/{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"))
        return (self.usb.get(name) or self.pci.get(name)) if name else None
