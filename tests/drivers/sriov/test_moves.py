"""A function whose interface, and perhaps its RDMA device, is in a pod's network namespace."""

import shutil
from pathlib import Path

import pytest

from tests.drivers.sriov.machine import Scan, resource

VF = "0000:41:10.0"
RESOURCES = resource({"pKeys": ["0x8001"], "isRdma": True, "linkTypes": ["infiniband"]}, "ib"), resource()


@pytest.fixture
def scan(machine, tmp_path):
    machine.add_nic("41", "ib0", 1, link_type="infiniband")
    machine.write(f"{machine.add_rdma(VF, 'mlx5_2', 2)}/ports/1/pkeys/0", "0x8001\n")
    (tmp_path / "state").mkdir()
    return lambda: Scan(machine.driver(*RESOURCES, state_directory=tmp_path / "state"))


def move(machine):
    machine.unplug("ib0v0")
    machine.unplug("mlx5_2")


def test_it_stays_as_it_was_also_after_a_restart(machine, scan):
    before = scan()
    assert before.only.resource == "intel.com/ib"
    move(machine)
    assert before.again().only == scan().only == scan().only == before.only


def test_the_first_format_is_read(machine, scan, tmp_path):
    before = scan().only
    move(machine)
    shutil.copy(Path(__file__).with_name("functions-1.json"), tmp_path / "state/functions.json")
    assert scan().only == before


def test_what_was_seen_does_not_outlast_a_rebind_or_a_return_without_rdma(machine, scan):
    scan()
    move(machine)
    machine.bind(VF, "vfio-pci")
    assert scan().only.resource == "intel.com/vf"
    machine.bind(VF, "iavf")
    machine.add_net_interface(VF, "net1", link_type="infiniband")
    assert scan().only.resource == "intel.com/vf"


def test_an_rdma_device_that_moved_before_the_first_start_is_found_by_its_nodes(machine, scan):
    before = machine.scan({"isRdma": True}).only
    machine.unplug("ib0v0")
    machine.path("/sys/class/infiniband/mlx5_2").unlink()
    assert machine.scan({"isRdma": True}).only == before


def test_a_whole_nic_keeps_its_link_type(machine, tmp_path):
    machine.add_nic("41", "a")
    before = Scan(machine.driver(resource({"linkTypes": ["ether"]}), state_directory=tmp_path)).only
    machine.unplug("a")
    assert Scan(machine.driver(resource({"linkTypes": ["ether"]}), state_directory=tmp_path)).only == before


def test_an_unchanged_node_writes_nothing(scan, tmp_path):
    first = scan()
    with (path := tmp_path / "state/functions.json").open():  # Held, so that its inode is not used again.
        inode = path.stat().st_ino
        first.again()
        scan()
        assert path.stat().st_ino == inode


NAMELESS = b'{"version":1,"functions":{"0000:41:10.0":{"identity":"a","rdma":{"names":[],"nodes":[]}}}}'


@pytest.mark.parametrize("content", [b"", b"\xff", b'{"version":2,"functions":{}}', b"[" * 100_000, NAMELESS], ids=len)
def test_a_damaged_file_costs_a_warning(scan, tmp_path, caplog, content):
    (tmp_path / "state/functions.json").write_bytes(content)
    assert scan().only.resource == "intel.com/ib"
    assert "functions.json" in caplog.text


@pytest.mark.parametrize(("link_type", "pci_class"), [("ether", "0x020000"), ("infiniband", "0x020700")])
def test_a_whole_nic_that_moved_before_the_first_start_has_the_link_type_of_its_class(machine, link_type, pci_class):
    machine.add_nic("41", "a", link_type=link_type)
    machine.write("/sys/bus/pci/devices/0000:41:00.0/class", pci_class)
    before = machine.scan({"linkTypes": [link_type]}).only
    machine.unplug("a")
    assert machine.scan({"linkTypes": [link_type]}).only == before
    machine.path("/sys/bus/pci/devices/0000:41:00.0/net").rmdir()  # As under a driver that makes no interface.
    assert machine.scan({"linkTypes": [link_type]}).ids == []
