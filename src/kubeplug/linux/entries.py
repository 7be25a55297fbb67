"""Directories of sysfs: any at all, PCI functions, USB devices, network interfaces and RDMA devices.

Hardware can go at any moment, so what is absent is empty, and any other failure is an `OSError`. Attributes are read
on demand, since the kernel locks a USB device to give its strings, and once, so that a scan sees one value.
"""

import os
import re
from typing import TYPE_CHECKING

from kubeplug.linux.reading import link_target, names_in, read_attribute

if TYPE_CHECKING:
    from kubeplug.linux.sysfs import Sysfs

_PCI_ROOT = re.compile(r"/(pci[0-9a-f]{4,8}:[0-9a-f]{2})/")
_USB_INTERFACE = re.compile(r"/\d+-[\d.]+:\d+\.(\d+)/")
_NODE_NAME = re.compile(r"^DEVNAME=(.+)", re.MULTILINE)
_DIGITS = re.compile(r"([0-9]+)")
_LINK_TYPES = {"1": "ether", "32": "infiniband", "772": "loopback"}  # The kernel's ARPHRD numbers.


def natural(name: str) -> list[str]:
    """A sort key that puts ttyUSB9 before ttyUSB10."""
    return [part.zfill(10) if part.isdigit() else part for part in _DIGITS.split(name)]


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


class Entry:
    """A directory of sysfs. A `Sysfs` makes it."""

    __slots__ = ("_opened_as", "_path", "_sysfs", "_values", "name")

    def __init__(self, sysfs: "Sysfs", name: str, opened_as: str, path: str = "", /) -> None:
        self.name = name
        self._sysfs, self._opened_as, self._path = sysfs, opened_as, path
        self._values: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @property
    def path(self) -> str:
        """Where the host has it, with no link on the way: `/sys/devices/pci0000:00/0000:00:02.0`."""
        self._path = self._path or self._sysfs._destination(self._opened_as, link_target(self._opened_as))
        return self._path

    def read(self, attribute: str) -> str:
        """Returns the first 4 KiB of a file, without the space around it. It is empty if absent or without a value."""
        if (value := self._values.get(attribute)) is None:
            value = self._values[attribute] = read_attribute(f"{self._opened_as}/{attribute}")
        return value

    def link(self, name: str) -> str:
        """Returns the last name in a link's target, or "" if there is no such link."""
        if (value := self._values.get(key := f"\0{name}")) is None:
            value = self._values[key] = link_target(f"{self._opened_as}/{name}").rpartition("/")[2]
        return value

    def names(self, directory: str = "") -> list[str]:
        """Lists this directory or one in it, with 9 before 10."""
        return sorted(names_in(f"{self._opened_as}/{directory}"), key=natural)

    def child(self, path: str) -> "Entry | None":
        """Returns the directory that a relative path leads to, if there is one."""
        return self._sysfs.entry(f"{self.path}/{path}")

    @property
    def driver(self) -> str:
        """The kernel driver that is bound to it, or ""."""
        return self.link("driver")

    @property
    def node(self) -> str | None:
        """The path that the kernel gives its device node. Ask `Sysfs.file` whether that is there."""
        found = _NODE_NAME.search(self.read("uevent"))
        return f"/dev/{found[1]}" if found else None

    @property
    def owner(self) -> "PciFunction | UsbDevice | None":
        """The PCI function or USB device that it is, or else the nearest above it."""
        return self._sysfs._owner(self.path)

    @property
    def usb_interface(self) -> int | None:
        """The number of the USB interface that it is under."""
        found = _USB_INTERFACE.search(self.path)
        return int(found[1]) if found else None


class _Owner(Entry):
    __slots__ = ()

    def class_devices(self, class_name: str) -> list[Entry]:
        """Returns the entries of `/sys/class/<class_name>` that it owns. A hub owns nothing that is plugged into it."""
        return self._sysfs._owned(class_name, self.name)

    def nodes(self, class_name: str) -> list[str]:
        """Returns its nodes of a class, such as `drm` or `tty`, that are in /dev: sysfs lists them a moment longer."""
        return [node for entry in self.class_devices(class_name) if (node := entry.node) and self._sysfs.file(node)]

    @property
    def net_interfaces(self) -> list["NetInterface"]:
        """Its interfaces, without those that have moved to another network namespace."""
        return [entry for entry in self.class_devices("net") if isinstance(entry, NetInterface)]


class PciFunction(_Owner):
    """IDs are lower-case hex without `0x`, as `lspci -n` prints them."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"{self.vendor}:{self.device} at {self.name}"

    @property
    def address(self) -> str:
        return self.name

    @property
    def vendor(self) -> str:
        return self.read("vendor").removeprefix("0x")

    @property
    def device(self) -> str:
        return self.read("device").removeprefix("0x")

    @property
    def pci_class(self) -> str:
        """Six digits, of which the first two are the base class."""
        return self.read("class").removeprefix("0x")

    def matches(
        self,
        *,
        vendor: str | None = None,
        device: str | None = None,
        pci_class: str | None = None,
        driver: str | None = None,
    ) -> bool:
        """Whether it has all that is given. IDs may have `0x` and capitals, and `pci_class` may be a beginning."""
        return (
            (vendor is None or self.vendor.lower() == vendor.lower().removeprefix("0x"))
            and (device is None or self.device.lower() == device.lower().removeprefix("0x"))
            and (pci_class is None or self.pci_class.startswith(pci_class.lower().removeprefix("0x")))
            # The module vfio_pci registers the driver vfio-pci, and people use either name.
            and (driver is None or self.driver.replace("_", "-").lower() == driver.replace("_", "-").lower())
        )

    @property
    def hardware(self) -> str:
        """Its name for `Device.hardware`, which is the same in every driver."""
        return f"pci/{self.name}"

    @property
    def numa_node(self) -> int | None:
        return _number(self.read("numa_node"))

    @property
    def pcie_root(self) -> str | None:
        """Its root complex, such as `pci0000:00`. Of nested ones, as behind Intel's VMD, it is the outermost."""
        found = _PCI_ROOT.search(self.path)
        return found[1] if found else None

    @property
    def standard_attributes(self) -> dict[str, str | int]:
        """The attributes by which one claim matches devices of several drivers. What is unknown is left out."""
        values: dict[str, str | int | None] = {
            "resource.kubernetes.io/pciBusID": self.name,
            "resource.kubernetes.io/pcieRoot": self.pcie_root,
            "resource.kubernetes.io/numaNode": self.numa_node,
        }
        return {name: value for name, value in values.items() if value is not None}

    @property
    def physical_function(self) -> "PciFunction | None":
        """None unless this is a virtual function."""
        return self._sysfs._pci.get(address) if (address := self.link("physfn")) else None

    @property
    def virtual_functions(self) -> dict[int, "PciFunction"]:
        """By their index, in its order."""
        links = {int(name[6:]): self.link(name) for name in self.names() if re.fullmatch("virtfn[0-9]+", name)}
        return {index: self._sysfs._pci[address] for index, address in links.items() if address in self._sysfs._pci}

    @property
    def iommu_group(self) -> int | None:
        return _number(self.link("iommu_group"))

    @property
    def is_vfio(self) -> bool:
        """Whether VFIO has it: through vfio-pci, a variant of that, or a vendor's own driver, as for a vGPU."""
        return "vfio" in (driver := self.driver) or bool(driver and self.names("vfio-dev"))

    @property
    def vfio_nodes(self) -> list[str]:
        """The control node and its own node, by which a process opens it through VFIO. Empty if either is missing.

        They are `/dev/vfio/vfio` and its group's, or on a kernel without those `/dev/iommu` and the function's.
        """
        if not self.is_vfio:
            return []
        exists, group = self._sysfs.file, self.iommu_group
        if group is not None and exists("/dev/vfio/vfio"):
            for node in f"/dev/vfio/{group}", f"/dev/vfio/noiommu-{group}":
                if exists(node):
                    return ["/dev/vfio/vfio", node]
        for name in self.names("vfio-dev"):
            if exists(node := f"/dev/vfio/devices/{name}") and exists("/dev/iommu"):
                return ["/dev/iommu", node]
        return []

    @property
    def blocks_vfio(self) -> bool:
        """Whether its driver does DMA of its own, so that the kernel lets nobody open its IOMMU group."""
        return not self.is_vfio and self.driver not in ("", "pci-stub", "pcieport")

    @property
    def rdma_devices(self) -> list["RdmaDevice"]:
        return [entry for entry in self.class_devices("infiniband") if isinstance(entry, RdmaDevice)]


class UsbDevice(_Owner):
    """IDs are lower-case hex, as `lsusb` prints them."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"{self.vendor}:{self.product} on port {self.name}"

    @property
    def port(self) -> str:
        """`1-2.1` is bus 1, port 2, then port 1 of a hub. A root hub has `usb1`."""
        return self.name

    @property
    def vendor(self) -> str:
        return self.read("idVendor")

    @property
    def product(self) -> str:
        return self.read("idProduct")

    @property
    def serial(self) -> str:
        return self.read("serial")

    @property
    def node(self) -> str:
        """Its raw node, which libusb opens."""
        return f"/dev/bus/usb/{self.read('busnum').zfill(3)}/{self.read('devnum').zfill(3)}"


class NetInterface(Entry):
    __slots__ = ()

    @property
    def link_type(self) -> str:
        """`ether`, `infiniband`, `loopback`, or else the kernel's number."""
        return _LINK_TYPES.get(number := self.read("type"), number)

    @property
    def has_carrier(self) -> bool:
        """False also while it is set down. A virtual function may keep its carrier when the cable is pulled."""
        return self.read("carrier") == "1"


class RdmaDevice(Entry):
    __slots__ = ()

    @property
    def nodes(self) -> list[str]:
        """Its `uverbs`, `issm`, `umad` and `ucm` nodes that are in /dev. All devices share `rdma_cm`."""
        entries = self._sysfs._rdma_interfaces.get(self.name, ())
        return [node for entry in entries if (node := entry.node) and self._sysfs.file(node)]

    @property
    def port_states(self) -> dict[int, str]:
        """Each port's state by its number, such as `ACTIVE` or `DOWN`."""
        ports = filter(str.isdecimal, self.names("ports"))
        return {int(port): self.read(f"ports/{port}/state").rpartition(" ")[2] for port in ports}

    @property
    def net_interfaces(self) -> list[NetInterface]:
        """Those of its PCI function, or the one on which a software device such as soft-RoCE runs."""
        if parent := os.path.basename(self.read("parent")):
            return [interface for interface in self._sysfs.net_interfaces() if interface.name == parent]
        return owner.net_interfaces if (owner := self.owner) else []
