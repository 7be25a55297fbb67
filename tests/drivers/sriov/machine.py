"""The public made-up machine, with SR-IOV NICs and the sriov driver on it."""

import json
import os
from pathlib import Path

from kubeplug import Grant, testing
from kubeplug.config.convert import convert
from kubeplug.config.document import parse_document
from kubeplug.drivers.sriov import Sriov
from tests.check.running import all_but_passes, check
from tests.drivers.host import machine as host
from tests.support.processes import KUBEPLUG

CAPTURES = Path(__file__).parent / "captures"
"""Of Linux 6.12 with two igb NICs. In `after`, 0000:41:10.0 is in another namespace and pf1's cable is pulled."""
UPLINK = "0000:00:1f.6"
VFS = {"devices": ["1889"]}
RESOURCE = "intel.com/vf"
VARIABLE = "PCIDEVICE_INTEL_COM_VF"


def resource(selectors=VFS, name="vf", **keys):
    return {"resourceName": name, "selectors": selectors, **keys}


def read_options(text):
    return convert(parse_document(text.encode(), "config.json"), Sriov.Options)


def write_config(path, *resources, **keys):
    path.write_text(json.dumps({"drivers": [{"use": "sriov", "options": {"resourceList": resources, **keys}}]}))
    return path


async def checked(machine, directory, api, **settings):
    """The scenarios of `kubeplug check` that did not pass."""
    machine.add_nic("41", "a", 4, "vfio-pci", numa_node=0)
    machine.add_nic("81", "b", 4, numa_node=1)
    config = write_config(directory / "config.json", resource())
    run = *KUBEPLUG, "run", f"--api={api}", f"--config={config}", f"--host-root={machine.root}"
    outcomes = await check(*run, host_root=machine.root, **settings)
    return {id: result for id, result in all_but_passes(outcomes).items() if api != "device-plugin" or id[:3] != "dra"}


class Machine(testing.Machine):
    def add_uplink(self):
        self.insert(UPLINK, "8086:15bb", "e1000e", pci_class="02")
        self.add_net_interface(UPLINK, "eno1")
        self.set_default_route(ipv4="eno1")

    def add_nic(self, bus, name, vfs=0, driver="iavf", *, link_type="ether", **keywords):
        """Adds a PF at `bus`, and returns the addresses of its VFs."""
        self.insert(pf := f"0000:{bus}:00.0", "8086:1593", "ice", pci_class="02", sriov_totalvfs=128, **keywords)
        self.add_net_interface(pf, name, link_type=link_type)
        addresses = self.add_virtual_functions(pf, vfs, "8086:1889", driver) if vfs else []
        for index, address in enumerate(addresses if driver == "iavf" else ()):
            self.add_net_interface(address, f"{name}v{index}", link_type=link_type)
        return addresses

    def add_on_bus(self, device, bus, name, driver, **attributes):
        directory = f"{self._directory(device)}/{name}"
        self._relative(f"{directory}/driver", f"/sys/bus/{bus}/drivers/{driver}")
        self._attributes(directory, **attributes)
        self._list(f"/sys/bus/{bus}/devices/{name}", directory)
        return directory

    def stack(self, upper, *lowers):
        """Makes a virtual interface, such as a bond, over others."""
        directory = self.add_net_interface(None, upper)
        for lower in lowers:
            self._relative(f"{directory}/lower_{lower}", self._directory(lower))
            self._relative(f"{self._directory(lower)}/master", directory)

    def join_iommu_group(self, address, number):
        directory = self._directory(address)
        if (link := self.path(f"{directory}/iommu_group")).is_symlink():
            self._delete(f"/sys/kernel/iommu_groups/{os.path.basename(link.readlink())}")
        self._relative(f"{directory}/iommu_group", f"/sys/kernel/iommu_groups/{number}")
        self._list(f"/sys/kernel/iommu_groups/{number}/devices/{address}", directory)

    def driver(self, *resources, state_directory=None, **keys):
        driver = Sriov.configured(
            read_options(json.dumps({"resourceList": resources or [resource()], **keys})), self.root
        )
        driver.state_directory = state_directory
        return driver

    def scan(self, selectors=VFS, **keys):
        """What a new driver finds for one resource."""
        return Scan(self.driver(resource(selectors, **keys)))


class Scan(host.Scan):
    def again(self):
        return Scan(self.driver)

    @property
    def ids(self):
        return [device.id for device in self.devices]

    @property
    def problems(self):
        return {device.id: device.message for device in self.devices if device.health != "Healthy"}

    def prepare(self, *ids):
        by_id = {device.id: device for device in self.devices}
        return self.driver.prepare(Grant(devices=[by_id[id] for id in ids or by_id]))
