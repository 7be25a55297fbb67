import os

import pytest

from kubeplug import ConfigError, KubeplugError, linux
from kubeplug.testing import Machine
from tests.drivers.host.machine import CAPTURES

NIC = "0000:41:00.0"


def files(machine):
    found = (os.path.join(parent, name) for parent, *lists in os.walk(machine.root) for each in lists for name in each)
    return {path.removeprefix(str(machine.root)) for path in found if os.path.islink(path) or os.path.isfile(path)}


def test_unplugging_leaves_nothing_of_a_device(machine):
    machine.insert("0000:40:01.0", pci_class="0604")
    before = files(machine)
    machine.insert(NIC, driver="mlx5_core", iommu_group=1, behind="0000:40:01.0")
    machine.add_drm(NIC)
    machine.add_net_interface(NIC, "eth0")
    machine.add_rdma(NIC, "mlx5_0")
    machine.add_rdma("eth0", "rxe0", 1)
    machine.unplug("rxe0")
    machine.unplug(NIC)
    assert files(machine) - before == {"/dev/infiniband/rdma_cm"}


def test_a_loaded_device_can_be_unplugged(machine):
    machine.load(CAPTURES / "before.json")
    machine.link("/dev/serial/by-id/b", "../../ttyUSB1")
    machine.unplug("1-2")
    assert [device.serial for device in linux.Sysfs(machine.root).usb_devices(vendor="0403")] == ["LAB-A"]
    assert [path for path in files(machine) if "ttyUSB1" in path or "1-2" in path or "by-id" in path] == []


def test_links_lead_no_write_out_of_the_root(machine, tmp_path):
    (tmp_path / "kept").write_text("mine")
    machine.link("/dev/absolute", tmp_path)
    machine.link("/dev/up", "../" * 30 + str(tmp_path / "kept"))
    machine.write("/dev/absolute/kept", "first")
    machine.write("/dev/up", "second")
    machine.link("/dev/absolute/new", "x")
    assert ([path.name for path in tmp_path.iterdir()], (tmp_path / "kept").read_text()) == (["kept"], "mine")
    assert machine.path(f"{tmp_path}/kept").read_text() == "second"


def test_loading_deletes_only_what_the_machine_made(machine, tmp_path):
    machine.touch("/dev/fuse")
    (tmp_path / "bad.json").write_text("[]")
    with pytest.raises(ConfigError):
        machine.load(tmp_path / "bad.json")
    with pytest.raises(KubeplugError, match="had files before"):
        Machine(machine.root).load(CAPTURES / "before.json")
    assert files(machine) == {"/dev/fuse"}
    machine.load(CAPTURES / "before.json")
    assert "/dev/fuse" not in files(machine)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda machine: machine.insert("41:00.0"), "write it as 0000:81:00.0"),
        (lambda machine: machine.insert(NIC, "8086"), "write them as 8086:56a0"),
        (lambda machine: machine.plug("usb1"), "write it as 1-2"),
        (lambda machine: machine.add_drm(NIC), "add it first"),
    ],
)
def test_a_mistake_is_named(machine, mistake, advice):
    with pytest.raises(ValueError, match=advice):
        mistake(machine)


def test_a_read_that_a_change_interrupts_finds_a_whole_value(machine):
    carrier = machine.path(f"{machine.add_net_interface(None, 'eth0')}/carrier")
    with carrier.open() as reading:
        machine.set_carrier("eth0", False)
        assert (reading.read(), carrier.read_text()) == ("1\n", "0\n")
