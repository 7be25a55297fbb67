"""A made-up /sys and /dev, laid out as the kernel lays them out."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from kubeplug import linux
from kubeplug.errors import KubeplugError
from kubeplug.linux.sysfs import stand_in
from kubeplug.snapshot import format as snapshot

Value = str | int | None
"""An attribute's value. With None, there is no such file."""
Node = tuple[str, str] | tuple[str, str, int]
"""A class, a path under /dev, and for USB optionally an interface."""

_ADDRESS = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])")
_LINK_TYPES = {"ether": 1, "infiniband": 32}
_DRM_MAJOR = 226


class Machine:
    """A directory to give a driver as its `host_root`. Plain files stand for nodes, so it needs no privileges.

    Paths are the host's. Links are followed as the host would, so nothing is written outside `root`.
    A `device` is a PCI address, a USB port, the name of an interface or an RDMA device, or a directory under /sys.
    """

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).absolute()
        if os.path.ismount(self.root / "sys"):
            raise KubeplugError(f"{self.root} has a real /sys; give Machine a directory of its own")
        self._is_own = not any(os.path.lexists(self.root / top) for top in snapshot.TOPS)
        self._made: dict[str, list[str]] = {}
        """For each directory of a device, the links and nodes elsewhere that go with it."""
        self._is_loaded = False
        self._devnum = 1
        self._ifindex = 1
        self.path("/dev").mkdir(parents=True, exist_ok=True)

    def path(self, host_path: str) -> Path:
        """Returns where a file or link of the host is in this process."""
        directory, name = os.path.split(host_path)
        if name in ("", ".", ".."):
            directory, name = host_path, ""
        return Path(f"{self.root}{linux.resolve(directory, self.root)}", name)

    def write(self, host_path: str, text: str = "") -> Path:
        """Makes or replaces a file, with the directories above it."""
        path = Path(f"{self.root}{linux.resolve(host_path, self.root)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(text))
        return path

    def touch(self, *host_paths: str) -> None:
        for host_path in host_paths:
            self.write(host_path)

    def link(self, host_path: str, target: str | os.PathLike[str]) -> Path:
        """Makes or replaces a link."""
        path = self.path(host_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(target)
        return path

    def load(self, file: str | os.PathLike[str]) -> None:
        """Replaces everything with what `kubeplug snapshot` captured. After a `ConfigError`, nothing has changed."""
        if not self._is_own:
            raise KubeplugError(f"{self.root} had files before this Machine, which loading would delete; use a new one")
        tree = snapshot.read(Path(file))
        for top in snapshot.TOPS:
            self._delete(f"/{top}")
        self._made, self._is_loaded = {}, True
        snapshot.unpack(tree, self.root)

    def insert(
        self,
        address: str,
        ids: str = "10ee:5000",
        driver: str | None = None,
        *,
        pci_class: str = "120000",
        numa_node: int = -1,
        iommu_group: int | None = None,
        behind: str | None = None,
        nodes: Iterable[Node] = (),
        **attributes: Value,
    ) -> str:
        """Adds a PCI function, and returns its directory.

        `ids` is `vendor:device`. It is `behind` a bridge's address or a root such as `pci0000:80`, and by default
        the root of its own bus. `attributes` are further files.
        """
        if not _ADDRESS.fullmatch(address):
            raise ValueError(f"{address!r} is no PCI address; write it as 0000:81:00.0")
        behind = behind or f"pci{address.rpartition(':')[0]}"
        parent = f"/sys/devices/{behind}" if behind.startswith("pci") else self._directory(behind)
        directory = f"{parent}/{address}"
        vendor, device = _split_ids(ids)
        identity = {"vendor": f"0x{vendor}", "device": f"0x{device}", "class": f"0x{pci_class.ljust(6, '0')}"}
        self._attributes(directory, **identity, numa_node=numa_node, **attributes)
        self._list(f"/sys/bus/pci/devices/{address}", directory)
        if iommu_group is not None:
            self._relative(f"{directory}/iommu_group", f"/sys/kernel/iommu_groups/{iommu_group}")
            self._list(f"/sys/kernel/iommu_groups/{iommu_group}/devices/{address}", directory)
        self.bind(address, driver)
        for class_name, node, *_ in nodes:
            self.add_node(directory, class_name, node)
        return directory

    def bind(self, address: str, driver: str | None) -> None:
        """Binds a PCI function to a driver or to none. VFIO gets its group's nodes; other nodes stay as they are."""
        directory = self._directory(address)
        if (link := self.path(f"{directory}/driver")).is_symlink():
            self._delete(f"/sys/bus/pci/drivers/{link.readlink().name}/{address}")
            link.unlink()
        if driver:
            self._relative(f"{directory}/driver", f"/sys/bus/pci/drivers/{driver}")
            self._list(f"/sys/bus/pci/drivers/{driver}/{address}", directory)
            if "vfio" in driver and (group := self.path(f"{directory}/iommu_group")).is_symlink():
                self.touch("/dev/vfio/vfio", f"/dev/vfio/{group.readlink().name}")

    def add_virtual_functions(
        self, address: str, count: int, ids: str, driver: str | None = None, *, first: str | None = None
    ) -> list[str]:
        """Gives a function `count` VFs, each in an IOMMU group of its own, and returns their addresses.

        These count on from `first`, by default device 0x10 of the function's bus.
        """
        directory, function = self._directory(address), linux.Sysfs(self.root).pci_function(address)
        if not function or not (start := _ADDRESS.fullmatch(first or f"{address.rpartition(':')[0]}:10.0")):
            raise ValueError(f"{address!r} or {first!r} is no PCI function's address; write it as 0000:81:00.0")
        if function.virtual_functions:
            raise ValueError(f"{address} has VFs already; as with the kernel, remove them first")
        groups = linux.Sysfs(self.root).entry("/sys/kernel/iommu_groups")
        group = max(map(int, groups.names() if groups else ()), default=-1) + 1
        number = int(start[2], 16) << 8 | int(start[3], 16) << 3 | int(start[4])
        addresses: list[str] = []
        while len(addresses) < count:
            free = f"{start[1]}:{number >> 8:02x}:{number >> 3 & 31:02x}.{number & 7}"
            number += 1
            if self.path(f"/sys/bus/pci/devices/{free}").is_symlink():
                continue
            own = self.insert(
                free,
                ids,
                pci_class=function.pci_class,
                numa_node=-1 if function.numa_node is None else function.numa_node,
                iommu_group=group + len(addresses),
                behind=os.path.dirname(directory),
            )
            self._relative(f"{own}/physfn", directory)
            self._list(f"{directory}/virtfn{len(addresses)}", own)
            self.bind(free, driver)  # Last, as the kernel does, so that no scan takes it for a PF.
            addresses.append(free)
        self._attributes(directory, sriov_numvfs=count, sriov_totalvfs=function.read("sriov_totalvfs") or count)
        return addresses

    def plug(
        self,
        port: str,
        ids: str = "0403:6001",
        serial: str | None = None,
        nodes: Iterable[Node] = (),
        *,
        devnum: int | None = None,
        controller: str = "0000:00:14.0",
        **attributes: Value,
    ) -> str:
        """Adds a USB device on a port such as `1-2.1`, and returns its directory. `ids` is `vendor:product`."""
        if not re.fullmatch(r"[0-9]+-[0-9]+(\.[0-9]+)*", port):
            raise ValueError(f"{port!r} is no USB port; write it as 1-2, or 1-2.1 behind a hub")
        bus, _, devpath = port.partition("-")
        hops = devpath.split(".")
        hub = f"/sys/devices/pci0000:00/{controller}/usb{bus}"
        self.write(f"{hub}/idProduct", "0002\n")
        directory = hub + "".join(f"/{bus}-{'.'.join(hops[: depth + 1])}" for depth in range(len(hops)))
        self._devnum += 1
        devnum = devnum or self._devnum
        vendor, product = _split_ids(ids)
        self._attributes(
            directory, idVendor=vendor, idProduct=product, busnum=bus, devnum=devnum, serial=serial, **attributes
        )
        self._list(f"/sys/bus/usb/devices/{port}", directory)
        self.touch(raw := f"/dev/bus/usb/{int(bus):03}/{devnum:03}")
        self._made[directory].append(raw)
        for class_name, node, *interface in nodes:
            self.add_node(f"{directory}/{port}:1.{interface[0] if interface else 0}", class_name, node)
        return directory

    def unplug(self, device: str) -> None:
        """Takes a device away with all that is under it: its nodes first, and then its links and directories."""
        directory = self._directory(device)
        function = self.path(f"{directory}/physfn")
        physical = self._directory(function.readlink().name) if function.is_symlink() else None
        below = [own for own in self._made if f"{own}/".startswith(f"{directory}/")]
        elsewhere = [*self._leading_to(directory)] if self._is_loaded else []
        elsewhere += [path for own in below for path in self._made.pop(own)]
        for path in *sorted(elsewhere, key=lambda path: not path.startswith("/dev/")), directory:
            self._delete(path)
        if physical:
            self._attributes(physical, sriov_numvfs=len(list(self.path(physical).glob("virtfn*"))))

    def add_node(self, device: str, class_name: str, node: str, number: tuple[int, int] | None = None) -> str:
        """Gives a device `/dev/<node>` and its entry in a class, which it returns. `number` is major and minor."""
        directory = self._class_device(device, class_name, os.path.basename(node))
        kind = "block" if class_name == "block" else "char"
        if number:
            self._attributes(directory, dev=f"{number[0]}:{number[1]}")
            self._list(f"/sys/dev/{kind}/{number[0]}:{number[1]}", directory)
        numbers = f"MAJOR={number[0]}\nMINOR={number[1]}\n" if number else ""
        self.write(f"{directory}/uevent", f"{numbers}DEVNAME={node}\n")
        self.write(f"/dev/{node}", stand_in(kind, *number) if number else "")
        self._made[directory].append(f"/dev/{node}")
        return directory

    def add_drm(self, device: str, card: int | None = 0, render: int | None = 128) -> None:
        """Gives a device `/dev/dri/card<card>` and `renderD<render>`, and udev's links in `by-path`."""
        owner = os.path.basename(self._directory(device))
        for kind, name, minor in ("card", f"card{card}", card), ("render", f"renderD{render}", render):
            if minor is not None:
                directory = self.add_node(device, "drm", f"dri/{name}", (_DRM_MAJOR, minor))
                by_path = f"/dev/dri/by-path/{'pci' if _ADDRESS.fullmatch(owner) else 'platform'}-{owner}-{kind}"
                self.link(by_path, f"../{name}")
                self._made[directory].append(by_path)

    def add_net_interface(self, device: str | None, name: str, *, link_type: str = "ether", **attributes: Value) -> str:
        """Gives a device an interface that has a carrier, and returns its directory. With None, it is virtual."""
        directory = self._class_device(device, "net", name)
        self._ifindex += 1
        usual: dict[str, Value] = {
            "type": _LINK_TYPES[link_type],
            "ifindex": self._ifindex,
            "address": f"02:00:00:00:{self._ifindex >> 8:02x}:{self._ifindex & 255:02x}",
            "uevent": f"INTERFACE={name}\nIFINDEX={self._ifindex}",
            "carrier": 1,
            "operstate": "up",
        }
        self._attributes(directory, **usual | attributes)
        return directory

    def add_rdma(self, device: str, name: str, number: int = 0, *, link_layer: str = "Ethernet") -> str:
        """Gives a PCI function an RDMA device with one active port, `uverbs<number>` and `umad<number>`.

        On a network interface's name, it is soft-RoCE, which is under no function. Returns its directory.
        """
        is_soft = self.path(f"/sys/class/net/{device}").is_symlink()
        owner = None if is_soft else device
        directory = self._class_device(owner, "infiniband", name)
        self._attributes(directory, node_type="1: CA", parent=device if is_soft else None)
        self._attributes(f"{directory}/ports/1", state="4: ACTIVE", phys_state="5: LinkUp", link_layer=link_layer)
        for class_name, node in ("infiniband_verbs", f"uverbs{number}"), ("infiniband_mad", f"umad{number}"):
            entry = self.add_node(owner or "/sys/devices/virtual", class_name, f"infiniband/{node}")
            self._attributes(entry, ibdev=name)
            self._made[directory] += [*self._made.pop(entry), entry]
        self.touch("/dev/infiniband/rdma_cm")
        return directory

    def set_carrier(self, interface: str, has_carrier: bool) -> None:
        """Pulls an interface's cable or puts it back, which its RDMA ports follow."""
        self._attributes(
            self._directory(interface), carrier=int(has_carrier), operstate="up" if has_carrier else "down"
        )
        for device in linux.Sysfs(self.root).rdma_devices():
            if interface in [each.name for each in device.net_interfaces]:
                for port in device.port_states:
                    self._attributes(f"{device.path}/ports/{port}", state="4: ACTIVE" if has_carrier else "1: DOWN")

    def set_default_route(self, *, ipv4: str | None = None, ipv6: str | None = None) -> None:
        """Writes the host's routing tables, with a default route through each interface that is given."""
        heading = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\tWindow\tIRTT\n"
        route = f"{ipv4}\t00000000\t010200C0\t0003\t0\t0\t0\t00000000\t0\t0\t0\n" if ipv4 else ""
        self.write("/proc/1/net/route", heading + route)
        anywhere = f"{0:032x} 00 {0:032x} 00"
        route = f"{anywhere} fe80{1:028x} 00000400 00000001 00000000 00000003 {ipv6:>8}\n" if ipv6 else ""
        unreachable = f"{anywhere} {0:032x} ffffffff 00000001 00000000 00200200       lo\n"
        self.write("/proc/1/net/ipv6_route", route + unreachable)

    def _directory(self, device: str) -> str:
        """Finds a device by its PCI address, its USB port, or its name as an interface or an RDMA device."""
        if device.startswith("/sys/"):
            return linux.resolve(device, self.root)
        for listing in "bus/pci/devices", "bus/usb/devices", "class/net", "class/infiniband":
            if self.path(link := f"/sys/{listing}/{device}").is_symlink():
                return linux.resolve(link, self.root)
        raise ValueError(f"this machine has no device {device!r}; add it first")

    def _leading_to(self, directory: str) -> Sequence[str]:
        """Returns the links and nodes of a device that was loaded, and of those under it."""
        paths = []
        for top in "/sys", "/dev":
            for parent, directories, files in os.walk(self.path(top)):
                paths += [f"{parent}/{name}".removeprefix(str(self.root)) for name in directories + files]
        sysfs = linux.Sysfs(self.root)
        uevents = [path for path in paths if path.startswith(f"{directory}/") and path.endswith("/uevent")]
        nodes = {entry.node for path in uevents if (entry := sysfs.entry(os.path.dirname(path))) and entry.node}
        links = [path for path in paths if os.path.islink(f"{self.root}{path}")]
        ends = {link: file.path for link in links if (file := sysfs.file(link))}
        return [*nodes, *(link for link, end in ends.items() if end in nodes or f"{end}/".startswith(f"{directory}/"))]

    def _class_device(self, device: str | None, class_name: str, name: str) -> str:
        parent = self._directory(device) if device else "/sys/devices/virtual"
        directory = f"{parent}/{class_name}/{name}"
        self.path(directory).mkdir(parents=True, exist_ok=True)
        if parent != "/sys/devices/virtual":
            self.link(f"{directory}/device", f"../../../{os.path.basename(parent)}")
        self._list(f"/sys/class/{class_name}/{name}", directory)
        return directory

    def _attributes(self, directory: str, /, **values: Value) -> None:
        """Each changes at once, as in sysfs: a driver that reads meanwhile never finds an empty file."""
        for name, value in values.items():
            if value is not None:
                parent = os.path.dirname(path := f"{directory}/{name}")
                self.write(f"{parent}/.next", f"{value}\n").replace(self.path(path))

    def _relative(self, host_path: str, target: str) -> None:
        self.link(host_path, os.path.relpath(target, os.path.dirname(host_path)))

    def _list(self, host_path: str, directory: str) -> None:
        """Makes a link that goes when the device does."""
        self._relative(host_path, directory)
        self._made.setdefault(directory, []).append(host_path)

    def _delete(self, host_path: str) -> None:
        if (path := self.path(host_path)).is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _split_ids(ids: str) -> tuple[str, str]:
    vendor, colon, other = ids.partition(":")
    if not colon:
        raise ValueError(f"{ids!r} is not two IDs; write them as 8086:56a0")
    return vendor, other
