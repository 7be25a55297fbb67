import errno
import os
import re
import subprocess
import sys
import threading
from contextlib import aclosing
from pathlib import Path

import pytest

from kubeplug import Note, linux
from kubeplug.plugin.inventory.inventory import run_inventory
from kubeplug.system import hung_reads
from tests.drivers.host.machine import CAPTURES
from tests.support.waiting import until

GPU, NIC = "0000:03:00.0", "0000:41:00.0"
BUS_ID, ROOT, NUMA = (f"resource.kubernetes.io/{name}" for name in ("pciBusID", "pcieRoot", "numaNode"))


def names(entries):
    return [entry.name for entry in entries]


@pytest.fixture
def server(machine):
    machine.insert("0000:00:01.0", "8086:1901", "pcieport", pci_class="0604")
    machine.insert(GPU, "1dad:00ab", "my_gpu", pci_class="0300", numa_node=0, behind="0000:00:01.0")
    machine.add_drm(GPU, card=10, render=129)
    machine.insert(NIC, "15b3:101b", "mlx5_core", pci_class="0200", numa_node=1, iommu_group=3, behind="pci0000:40")
    machine.add_net_interface(NIC, "eth0")
    return machine


@pytest.mark.parametrize(
    "criteria",
    [{"vendor": "1dad"}, {"vendor": "0x1DAD", "device": "00AB"}, {"pci_class": "0x03"}, {"driver": "my-gpu"}],
)
def test_functions_are_selected_as_people_write_ids(server, criteria):
    (card,) = linux.pci_functions(server.root, **criteria)
    assert (card.address, card.vendor, card.device, card.pci_class) == (GPU, "1dad", "00ab", "030000")
    assert (card.driver, card.hardware, card.iommu_group) == ("my_gpu", f"pci/{GPU}", None)
    assert names(linux.Sysfs(server.root).pci_functions(**criteria)) == [GPU]
    assert linux.pci_functions(server.root, **criteria | {"device": "ffff"}) == []


@pytest.mark.parametrize(
    ("address", "behind", "root"),
    [
        ("0000:05:00.0", "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:08.0", "pci0000:00"),
        ("0009:01:00.0", "pci0009:00/0009:00:00.0", "pci0009:00"),
        ("10000:e1:00.0", "pci0000:00/0000:00:0e.0/pci10000:e0/10000:e0:06.0", "pci0000:00"),
        ("0001:01:00.0", "/sys/devices/platform/axi/1000110000.pcie/pci0001:00/0001:00:00.0", "pci0001:00"),
    ],
    ids=["switch", "other domain", "VMD", "platform"],
)
def test_the_standard_attributes_name_the_outermost_root(machine, address, behind, root):
    machine.insert(address, behind=behind, numa_node=0)
    sysfs = linux.Sysfs(machine.root)
    for function in sysfs.pci_functions()[0], sysfs.pci_function(address.upper()):
        assert function.standard_attributes == {BUS_ID: address, ROOT: root, NUMA: 0}


def test_a_function_with_no_numa_node_has_no_such_attribute(machine):
    machine.insert(GPU, numa_node=-1)
    assert list(linux.pci_functions(machine.root)[0].standard_attributes) == [BUS_ID, ROOT]


def test_drm_is_found_from_either_end(server):
    server.add_drm("/sys/devices/platform/amdgpu_xcp_0", card=9, render=None)
    server.write("/sys/class/drm/version", "drm 1.1.0")
    sysfs = linux.Sysfs(server.root)
    partition, card, render = sysfs.class_devices("drm")
    assert (partition.name, partition.owner, partition.child("device").name) == ("card9", None, "amdgpu_xcp_0")
    assert (card.node, card.read("dev"), render.owner.address) == ("/dev/dri/card10", "226:10", GPU)
    assert card.owner.nodes("drm") == ["/dev/dri/card10", "/dev/dri/renderD129"]
    assert sysfs.pci_function("0000:00:01.0").nodes("drm") == []
    file = sysfs.file(f"/dev/dri/by-path/pci-{GPU}-render")
    assert (file.path, file.is_node, os.minor(file.number)) == ("/dev/dri/renderD129", True, 129)
    assert sysfs.entry_of(file).path == render.path
    server.path("/dev/dri/card10").unlink()
    assert linux.Sysfs(server.root).pci_function(GPU).nodes("drm") == ["/dev/dri/renderD129"]


def test_virtual_functions_know_their_index_and_their_physical_function(server):
    addresses = server.add_virtual_functions(NIC, 11, "15b3:101c", "mlx5_core")
    server.bind(addresses[1], "vfio-pci")
    server.unplug(addresses[2])
    physical = linux.Sysfs(server.root).pci_function(NIC)
    virtual = physical.virtual_functions
    assert {index: each.address for index, each in virtual.items()} == {
        index: address for index, address in enumerate(addresses) if index != 2
    }
    assert (list(virtual)[-1], physical.read("sriov_numvfs"), physical.physical_function) == (10, "10", None)
    assert virtual[10].physical_function.address == NIC
    assert virtual[10].standard_attributes == {BUS_ID: "0000:41:11.2", ROOT: "pci0000:40", NUMA: 1}
    assert (virtual[0].vfio_nodes, virtual[1].vfio_nodes) == ([], ["/dev/vfio/vfio", "/dev/vfio/5"])


def test_rdma_devices_have_their_own_nodes_and_follow_the_cable(server):
    server.add_net_interface(None, "bond0", link_type="infiniband")
    server.add_rdma(NIC, "mlx5_0", 3)
    server.add_rdma("bond0", "rxe0", 4)
    server.set_carrier("bond0", False)
    sysfs = linux.Sysfs(server.root)
    links = {each.name: (each.link_type, each.has_carrier) for each in sysfs.net_interfaces()}
    assert links == {"bond0": ("infiniband", False), "eth0": ("ether", True)}
    hard, soft = sysfs.rdma_devices()
    assert sysfs.pci_function(NIC).rdma_devices == [hard]
    assert hard.nodes == ["/dev/infiniband/uverbs3", "/dev/infiniband/umad3"]
    assert (hard.port_states, names(hard.net_interfaces)) == ({1: "ACTIVE"}, ["eth0"])
    assert (soft.owner, soft.port_states, names(soft.net_interfaces)) == (None, {1: "DOWN"}, ["bond0"])


def test_usb_devices_of_a_real_kernel(machine):
    machine.load(CAPTURES / "before.json")
    sysfs = linux.Sysfs(machine.root)
    sticks = {each.port: (each.serial, each.nodes("tty")) for each in sysfs.usb_devices(vendor="0403", product="6001")}
    assert sticks == {"1-1": ("LAB-A", ["/dev/ttyUSB0"]), "1-2.1": ("LAB-B", ["/dev/ttyUSB1"])}
    assert [each.nodes("tty") for each in sysfs.usb_devices() if each.port == "1-2"] == [[]]
    entry = sysfs.entry_of(sysfs.file("/dev/ttyUSB1"))
    assert (entry.owner.serial, entry.usb_interface) == ("LAB-B", 0)


def test_an_entry_is_found_as_the_host_would(machine):
    machine.write("/sys/devices/virtual/kfd/kfd/topology/nodes/10/name", "ten\n")
    machine.write("/sys/devices/virtual/kfd/kfd/topology/nodes/9/name", "nine\n")
    machine.link("/sys/class/kfd/kfd", "/sys/devices/virtual/kfd/kfd")
    machine.link("/sys/loop", "loop")
    sysfs = linux.Sysfs(machine.root)
    nodes = sysfs.entry("/sys/class/kfd/kfd/topology/nodes")
    assert [nodes.child(name).read("name") for name in nodes.names()] == ["nine", "ten"]
    assert [nodes.child("9/name"), nodes.child("8"), sysfs.entry("/sys/loop"), sysfs.pci_function("..")] == [None] * 4
    assert (nodes.read("absent"), nodes.link("9"), nodes.names("absent")) == ("", "", [])


@pytest.mark.parametrize("number", [errno.EINVAL, errno.EOPNOTSUPP])
def test_an_attribute_with_no_value_is_empty(server, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    (interface,) = linux.Sysfs(server.root).net_interfaces()
    with monkeypatch.context() as patched:
        patched.setattr(os, "read", refuse)
        assert (interface.read("carrier"), interface.has_carrier) == ("", False)


def numa_nodes(sysfs):
    for function in sysfs.pci_functions(pci_class="0"):
        with sysfs.unreadable:
            yield function.address, function.numa_node


@pytest.mark.parametrize("attribute", ["class", "numa_node"])
def test_a_scan_loses_only_the_unreadable_device_and_says_so(server, attribute):
    (path := server.path(f"/sys/bus/pci/devices/{GPU}/{attribute}")).unlink()
    path.mkdir()
    *found, note = linux.scan(server.root, numa_nodes)
    assert found == [("0000:00:01.0", None), (NIC, 1)]
    assert note == Note(
        f"cannot read {server.root}/sys/bus/pci/devices/{GPU}/{attribute}: Is a directory", incomplete=True
    )


def test_without_a_scan_an_unreadable_function_is_not_taken_for_absent(server):
    (path := server.path(f"/sys/bus/pci/devices/{GPU}/vendor")).unlink()
    path.mkdir()
    with pytest.raises(OSError, match=f"{GPU}/vendor") as raised:
        linux.pci_functions(server.root, vendor="1dad")
    assert raised.value.errno == errno.EISDIR


@pytest.mark.racy
def test_a_drivers_own_call_that_hangs_costs_only_its_device(server, monkeypatch):
    monkeypatch.setattr(hung_reads, "STUCK_AFTER", 0.2)
    answer = threading.Event()

    def find(sysfs):
        for name in "/dev/stuck", "/dev/fine":
            with sysfs.unreadable:
                yield linux.unless_absent(lambda path: (path == "/dev/fine" or answer.wait(20)) and path, name)

    try:
        found = linux.scan(server.root, find)
    finally:
        answer.set()
    assert found == ["/dev/fine", Note("cannot read /dev/stuck: it does not answer", incomplete=True)]
    until(lambda: linux.scan(server.root, find) == ["/dev/stuck", "/dev/fine"])


async def test_changes_follow_the_hosts_paths(machine):
    machine.insert(GPU)
    async with aclosing(linux.changes(machine.root, paths=["/dev/dri/renderD*"])) as changes:
        await anext(changes)
        machine.add_drm(GPU)
        await anext(changes)
    with pytest.raises(TypeError, match="are lists"):
        await anext(linux.changes(machine.root, subsystems="pci"))


async def test_the_manuals_driver_follows_a_card(machine):
    page = (Path(__file__).parents[2] / "docs/linux.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], module := {})
    async with run_inventory(module["Npu"](host_root=machine.root)) as inventory:
        assert not (await inventory.first_snapshot()).devices
        machine.insert(GPU, "1dad:0001", nodes=[("accel", "accel/accel0")])
        (card,) = (await inventory.snapshot.until(lambda snapshot: snapshot.devices)).devices
    assert (card.id, card.edits.nodes[0].host_path, card.attributes[ROOT]) == (GPU, "/dev/accel/accel0", "pci0000:03")


def test_importing_kubeplug_loads_none_of_it():
    script = "import sys, kubeplug; print(*sorted(name for name in sys.modules if name.startswith('kubeplug.linux.')))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "kubeplug.linux.paths\n"
    assert all(getattr(linux, name).__name__ == name for name in linux.__all__)


def test_the_devices_of_any_bus_are_listed_in_order_with_their_owner(machine):
    function = machine.insert("0000:41:00.0")
    for name in "mlx5_core.sf.10", "mlx5_core.sf.9":
        machine.write(f"{function}/{name}/sfnum", "7\n")
        machine.link(f"/sys/bus/auxiliary/devices/{name}", f"../../..{function.removeprefix('/sys')}/{name}")
    sysfs = linux.Sysfs(machine.root)
    found = [(entry.name, entry.read("sfnum"), entry.owner.address) for entry in sysfs.bus_devices("auxiliary")]
    assert found == [(f"mlx5_core.sf.{number}", "7", "0000:41:00.0") for number in (9, 10)]
    assert sysfs.bus_devices("vdpa") == []
