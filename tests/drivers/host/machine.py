"""A made-up /sys and /dev, laid out as the kernel lays them out. Plain files stand for device nodes."""

import json
import os
import shutil
from pathlib import Path

from kubeplug import Device, Note
from kubeplug.config.convert import convert
from kubeplug.config.document import parse_document
from kubeplug.drivers.host import Host

CAPTURES = Path(__file__).parent / "captures"


class Machine:
    def __init__(self, root):
        self.root = root
        self._made = {}
        self._devnum = 1
        (root / "dev").mkdir(parents=True, exist_ok=True)

    def path(self, host_path):
        return self.root / host_path.lstrip("/")

    def write(self, host_path, text=""):
        path = self.path(host_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def touch(self, *host_paths):
        for host_path in host_paths:
            self.write(host_path)

    def link(self, host_path, target):
        path = self.path(host_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(target)
        return path

    def load(self, capture):
        """Replaces everything with a capture of a real kernel."""
        for directory in self.root.iterdir():
            shutil.rmtree(directory)
        for host_path, entry in json.loads((CAPTURES / f"{capture}.json").read_text()).items():
            if "link" in entry:
                self.link(host_path, entry["link"])
            else:
                self.write(host_path, entry.get("file", ""))

    def plug(self, port, ids="0403:6001", serial=None, nodes=(), *, devnum=None, controller="0000:00:14.0", **files):
        """Each of `nodes` is a class, a name under /dev, and optionally an interface."""
        bus, _, devpath = port.partition("-")
        hops = devpath.split(".")
        hub = f"/sys/devices/pci0000:00/{controller}/usb{bus}"
        self.write(f"{hub}/idProduct", "0002\n")
        directory = hub + "".join(f"/{bus}-{'.'.join(hops[: depth + 1])}" for depth in range(len(hops)))
        self._devnum += 1
        devnum = devnum or self._devnum
        vendor, product = ids.split(":")
        self._attributes(
            directory, idVendor=vendor, idProduct=product, busnum=bus, devnum=devnum, serial=serial, **files
        )
        made = self._made[port] = [self.path(directory), self._list(f"/sys/bus/usb/devices/{port}", directory)]
        made.append(self.write(f"/dev/bus/usb/{int(bus):03}/{devnum:03}"))
        for subsystem, name, *interface in nodes:
            made += self._node(f"{directory}/{port}:1.{interface[0] if interface else 0}", subsystem, name)

    def plug_superspeed(self, port, peer, *arguments, **keywords):
        """Plugs a device into the USB 3 side of a root hub's port, whose USB 2 side is `peer`."""
        self.plug(port, *arguments, **keywords)
        sides = []
        for side, product in (port, "0003"), (peer, "0002"):
            bus, _, number = side.partition("-")
            hub = f"/sys/devices/pci0000:00/0000:00:14.0/usb{bus}"
            self.write(f"{hub}/idProduct", f"{product}\n")
            sides.append(f"{hub}/{bus}-0:1.0/usb{bus}-port{number}")
        self._list(f"{sides[0]}/peer", sides[1])
        self._list(f"{sides[1]}/peer", sides[0])
        self._list(f"{os.path.dirname(os.path.dirname(sides[0]))}/{port}/port", sides[0])

    def unplug(self, port):
        directory, link, *others = self._made.pop(port)
        for path in *reversed(others), link:
            path.unlink(missing_ok=True)
        shutil.rmtree(directory)

    def insert(self, address, ids="10ee:5000", driver=None, *, group=None, kind="120000", numa=-1, nodes=()):
        directory = self._pci_directory(address)
        vendor, device = ids.split(":")
        self._attributes(
            directory, vendor=f"0x{vendor}", device=f"0x{device}", numa_node=numa, **{"class": f"0x{kind}"}
        )
        self._list(f"/sys/bus/pci/devices/{address}", directory)
        if group is not None:
            self._list(f"{directory}/iommu_group", f"/sys/kernel/iommu_groups/{group}")
            self._list(f"/sys/kernel/iommu_groups/{group}/devices/{address}", directory)
        self.bind(address, driver)
        if driver and "vfio" in driver:
            self.touch("/dev/vfio/vfio", f"/dev/vfio/{group}")
        for subsystem, name in nodes:
            self._node(directory, subsystem, name)

    def bind(self, address, driver):
        link = f"{self._pci_directory(address)}/driver"
        self.path(link).unlink(missing_ok=True)
        if driver:
            self._list(link, f"/sys/bus/pci/drivers/{driver}")

    def driver(self, devices):
        """`devices` is the YAML of the config file's key."""
        options = parse_document(f"{{domain: test.io, devices: {devices}}}".encode(), "test")
        return Host.configured(convert(options, Host.Options), self.root)

    def scan(self, *groups):
        """What a new driver finds for a resource `test.io/x` with these groups."""
        return Scan(self.driver(resource(*groups)))

    def _pci_directory(self, address):
        return f"/sys/devices/pci{address[:7]}/{address}"

    def _attributes(self, directory, **files):
        for name, value in files.items():
            if value is not None:
                self.write(f"{directory}/{name}", f"{value}\n")

    def _list(self, host_path, target):
        return self.link(host_path, os.path.relpath(target, os.path.dirname(host_path)))

    def _node(self, parent, subsystem, name):
        entry = os.path.basename(name)
        self.write(f"{parent}/{subsystem}/{entry}/uevent", f"MAJOR=1\nMINOR=3\nDEVNAME={name}\n")
        return [
            self._list(f"/sys/class/{subsystem}/{entry}", f"{parent}/{subsystem}/{entry}"),
            self.write(f"/dev/{name}"),
        ]


def resource(*groups, name="x"):
    return f"{{name: {name}, groups: [{', '.join(groups)}]}}"


def placed(edits):
    """Each node's host path, by its path in the container."""
    return {node.container_path: node.host_path for node in edits.nodes}


class Scan:
    def __init__(self, driver):
        self.driver = driver
        findings = list(driver.discover())
        self.devices = [finding for finding in findings if isinstance(finding, Device)]
        self.notes = "\n".join(finding.text for finding in findings if isinstance(finding, Note))

    def again(self):
        return Scan(self.driver)

    @property
    def only(self):
        assert len(self.devices) == 1, (self.devices, self.notes)
        return self.devices[0]

    @property
    def host_paths(self):
        """By ID."""
        assert len({device.id for device in self.devices}) == len(self.devices)
        return {device.id: [node.host_path for node in device.edits.nodes] for device in self.devices}
