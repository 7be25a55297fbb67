import json
import os
import re
import subprocess
import threading

import pytest

from kubeplug import linux, testing
from kubeplug.system import hung_reads
from tests.drivers.host.machine import Machine, resource
from tests.snapshot.comparison import devices_on_both
from tests.support.processes import KUBEPLUG

NIC, GPU = "0000:41:00.0", "0000:03:00.0"
GROUPS = [
    "{each: true, usb: {vendor: 0403, node: tty}}",
    "{each: true, usb: {vendor: 03e7}}",
    "{usb: {vendor: 46f4, node: block}}",
    "{usb: {vendor: 0403, product: 6015}}",
    "{pci: [{vendor: 1234, device: 11e8}, {vendor: 1002}, {vendor: 15b3}]}",
    "{paths: [/dev/ttyUSB*]}",
    "{paths: [/dev/dri/by-path/*-render]}",
    "{paths: [/dev/ttyACM*]}",
]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "host[1]")


@pytest.fixture
def captured(machine, kubeplug, tmp_path):
    """Returns the snapshot's text, and a machine that has loaded it."""

    def capture():
        result = kubeplug("snapshot", "--host-root", machine.root)
        assert result.exit_code == 0, result.stderr
        (file := tmp_path / "machine.json").write_text(result.stdout)
        (copy := testing.Machine(tmp_path / "copy")).load(file)
        return result.stdout, copy

    return capture


def test_devices_says_the_same_of_a_machine_and_of_its_snapshot(machine, kubeplug, tmp_path):
    machine.load("before")
    for number, serial in enumerate(["TWIN-1", "TWIN-1", "0001", None], 1):
        machine.plug(f"3-2.{number}", serial=serial, nodes=[("tty", f"ttyUSB1{number}")], product="caf\udce9")
    machine.plug_superspeed("6-2", "5-2", "03e7:f63b")
    machine.insert(GPU, "1002:740f", "amdgpu", numa_node=1)
    machine.add_drm(GPU)
    machine.insert(NIC, "15b3:101b", "mlx5_core")
    machine.add_rdma(NIC, "mlx5_0")
    machine.add_virtual_functions(NIC, 2, "15b3:101c", "vfio-pci")
    flags = [f"--device={resource(group, name=f'r{number}')}" for number, group in enumerate(GROUPS)]
    real, copy = devices_on_both(kubeplug, machine.root, tmp_path, *flags)
    assert copy == real
    assert (len(copy["devices"]), len(copy["notes"])) == (21, 4)
    assert {"usb-0403-SERIAL0003", "pci-0000-41-10-1"} <= {device["id"] for device in copy["devices"]}
    unpacked = Machine(tmp_path / "unpacked")
    assert unpacked.scan(GROUPS[1]).only.hardware == machine.scan(GROUPS[1]).only.hardware


def test_network_and_rdma_devices_are_the_same_in_the_snapshot(machine, captured):
    def seen(root):
        sysfs = linux.Sysfs(root)
        return [
            [(each.name, each.has_carrier, each.link_type, str(each.owner)) for each in sysfs.net_interfaces()],
            [(each.nodes, each.port_states, repr(each.net_interfaces)) for each in sysfs.rdma_devices()],
            [(each.names(), repr(each.virtual_functions), each.vfio_nodes) for each in sysfs.pci_functions()],
        ]

    machine.insert(NIC, "8086:10c9", "igb", acpi_index=3)
    machine.add_net_interface(NIC, "pf0")
    machine.add_rdma("pf0", "rxe0")
    machine.set_carrier("pf0", False)
    moved, passed = machine.add_virtual_functions(NIC, 2, "8086:10ca", "igbvf")
    machine.add_net_interface(moved, "pf0v0")
    machine.unplug("pf0v0")
    machine.bind(passed, "vfio-pci")
    assert seen(captured()[1].root) == seen(machine.root)


SECRETS = {
    "A50285BI": "a USB serial",
    "7F3K": "a serial with a space and a slash",
    "WD-WCC4N1234567": "a disk's serial",
    "S4EWNX0R": "an NVMe serial",
    "5000c500a1b2c3d4": "a WWN",
    "0025385811b1a2c3": "an EUI",
    "3c:ec:ef": "a MAC",
    "3cecef": "a MAC in a name",
    "b8ce:f603": "a GUID",
    "b8cef603": "a GUID in a name",
    "0a01:0203": "an IPv4 address in a GID",
    "0302010A": "a gateway",
    "20010db8": "an IPv6 prefix",
    "4f9a1c2e": "a UUID",
    "9A3F-11C0": "a FAT volume's ID",
    "14073402507705260653": "a GPU's unique ID",
    "c34ec50444dd1a6d": "the same in hex",
    "alice": "a name that somebody chose",
    "10.1.2": "an iSCSI target",
}


def test_nothing_that_identifies_the_machine_is_left(machine, captured):
    stick = machine.plug("1-1", serial="A50285BI", nodes=[("tty", "ttyUSB0")], product="UART a50285bi")
    machine.write(f"{stick}/uevent", "DEVNAME=bus/usb/001/002\nHID_UNIQ=A50285BI\nHID_PHYS=3c:ec:ef:00:11:22\n")
    machine.plug("1-2", serial="x 7F3K/9", nodes=[("tty", "ttyUSB1")])
    machine.plug("1-3", nodes=[("tty", "ttyUSB2")])
    machine.insert(NIC, "15b3:101b", "mlx5_core", unique_id="c34ec50444dd1a6d", vpd="alice", config="alice")
    machine.add_net_interface(NIC, "enx3cecef001122", address="3c:ec:ef:00:11:22", ifalias="alice")
    machine.add_net_interface(None, "bond0", address="3C:EC:EF:00:11:22", phys_switch_id="b8cef60300aabbcc")
    rdma = machine.add_rdma("enx3cecef001122", "rocexb8cef60300aabbcc")
    machine.write(f"{rdma}/node_guid", "b8ce:f603:00aa:bbcc\n")
    machine.write(f"{rdma}/node_desc", "alice mlx5_0\n")
    machine.write(f"{rdma}/ports/1/gids/0", "0000:0000:0000:0000:0000:ffff:0a01:0203\n")
    uuid = "4f9a1c2e-0b1d-4e5f-8a7b-123456789abc"
    machine.add_node(f"/sys/devices/pci0000:41/{NIC}/{uuid}", "vfio-dev", "vfio/devices/vfio0", (510, 0))
    kfd = machine.add_node("/sys/devices/virtual", "kfd", "kfd", (235, 0))
    machine.write(f"{kfd}/topology/nodes/1/properties", "simd_count 416\nunique_id 14073402507705260653\nhive_id 0\n")
    disk = machine.add_node("/sys/devices/virtual", "block", "sda", (8, 0))
    machine.write(f"{disk}/uevent", f"DEVNAME=sda\nPARTNAME=alice\nPARTUUID={uuid}\n")
    links = {
        "serial/by-id/usb-FTDI_UART_A50285BI-if00-port0": "ttyUSB0",
        "serial/by-id/usb-Odd_x_7F3K_9-if00": "ttyUSB1",
        "serial/by-id/usb-1a86_USB_Serial-if00-port0": "ttyUSB2",
        "serial/by-id/usb-Gone_WD-WCC4N1234567-if00": "ttyUSB9",
        "zigbee-A50285BI": "serial/by-id/usb-FTDI_UART_A50285BI-if00-port0",
        "disk/by-id/ata-WDC_WD30EFRX_WD-WCC4N1234567": "sda",
        "disk/by-id/ata-WDC_WD30EFRX_WD-WCC4N1234567-part1": "sda",
        "disk/by-id/nvme-Samsung_970_S4EWNX0R_1": "sda",
        "disk/by-id/nvme-eui.0025385811b1a2c3": "sda",
        "disk/by-id/wwn-0x5000c500a1b2c3d4": "sda",
        "disk/by-id/dm-name-alice": "sda",
        "disk/by-path/pci-0000:02:00.0-sas-0x5000c500a1b2c3d4-lun-0": "sda",
        "disk/by-path/pci-0000:02:00.0-ip-10.1.2.3:3260-iscsi-iqn.alice-lun-0": "sda",
        f"disk/by-uuid/{uuid}": "sda",
        "disk/by-uuid/9A3F-11C0": "sda",
        "disk/by-label/alice": "sda",
        "alice-vg/root": "sda",
    }
    for link, target in links.items():
        machine.link(f"/dev/{link}", "../" * link.count("/") + target)
    machine.write("/dev/shm/alice")
    machine.write("/dev/notes", "alice")
    routes = "enx3cecef001122\t00000000\t0302010A\t0003\t0\t0\t100\t00000000\t0\t0\t0\n"
    machine.write("/proc/net/route", routes + "bond0\t0302010A\t00000000\t0001\t0\t0\t0\tFFFFFFFF\t0\t0\t0\n")
    zeros, address, rest = "0" * 32, f"20010db8{1:024x}", "00000400 00000001 00000000 00000003 bond0"
    machine.write(
        "/proc/net/ipv6_route", f"{zeros} 00 {zeros} 00 {address} {rest}\n{address} 40 {zeros} 00 {zeros} {rest}"
    )

    text, copy = captured()
    assert [what for secret, what in SECRETS.items() if secret.lower() in text.lower()] == []

    sysfs = linux.Sysfs(copy.root)
    bond, interface = sysfs.net_interfaces()
    assert bond.read("address") == interface.read("address")
    assert interface.name == "enx" + interface.read("address").replace(":", "")
    assert sysfs.rdma_devices()[0].net_interfaces == [interface]
    assert re.findall(r"^\S+", copy.path("/proc/net/route").read_text(), re.MULTILINE) == [interface.name]
    assert re.findall(r"\S+$", copy.path("/proc/net/ipv6_route").read_text(), re.MULTILINE) == ["bond0"]
    unique = int(sysfs.pci_function(NIC).read("unique_id"), 16)
    assert sysfs.entry(f"{kfd}/topology/nodes/1").read("properties") == f"simd_count 416\nunique_id {unique}\nhive_id 0"
    assert sysfs.entry_of(sysfs.file("/dev/vfio/devices/vfio0")).owner.address == NIC
    assert sysfs.file("/dev/zigbee-SERIAL0001").path == "/dev/ttyUSB0"
    assert sorted(path.name for path in copy.path("/dev/serial/by-id").iterdir() if path.exists()) == [
        "usb-1a86_USB_Serial-if00-port0",
        "usb-FTDI_UART_SERIAL0001-if00-port0",
        "usb-Odd_SERIAL0002-if00",
    ]
    whole, part = sorted(name for name in os.listdir(copy.path("/dev/disk/by-id")) if name.startswith("ata-"))
    assert part == f"{whole}-part1"


def test_a_serial_that_looks_like_something_else_changes_nothing_else(machine, captured):
    machine.load("before")
    for number, serial in enumerate(["A", "0403", "0000:00:04.0", "ttyUSB", "Serial"], 1):
        machine.plug(f"3-{number}", serial=serial)
    machine.link("/dev/serial/by-id/usb-QEMU_LAB-A-if00", "../../ttyUSB0")
    sysfs = linux.Sysfs(captured()[1].root)
    sticks = sysfs.usb_devices(vendor="0403")
    assert [stick.nodes("tty") for stick in sticks[:2]] == [["/dev/ttyUSB0"], ["/dev/ttyUSB1"]]
    assert len({stick.serial for stick in sticks if stick.serial.startswith("SERIAL")}) == 7
    assert sysfs.file(f"/dev/serial/by-id/usb-QEMU_{sticks[0].serial}-if00").path == "/dev/ttyUSB0"
    assert sysfs.pci_function("0000:00:04.0").driver == "xhci_hcd"


def test_it_opens_only_listed_attributes_and_only_to_read(machine, kubeplug, monkeypatch):
    machine.insert(GPU, config="", rom="", vpd="", resource0="", reset="", remove="")
    os.mkfifo(machine.path(f"/sys/bus/pci/devices/{GPU}/revision"))
    machine.touch("/etc/secret", "/dev/watchdog")
    machine.link(f"/sys/bus/pci/devices/{GPU}/modalias", "/etc/secret")
    machine.link("/sys/bus/pci/devices/0000:04:00.0", "/etc")
    machine.touch("/etc/vendor")
    opened, real = {}, os.open

    def recording(path, flags, *arguments, **keywords):
        opened[os.path.basename(path)] = flags & os.O_ACCMODE
        return real(path, flags, *arguments, **keywords)

    monkeypatch.setattr(os, "open", recording)
    assert "etc" not in kubeplug("snapshot", "--host-root", machine.root).stdout
    assert opened == dict.fromkeys(["vendor", "device", "class", "numa_node"], os.O_RDONLY)


@pytest.mark.racy
def test_a_serial_that_hangs_is_named_and_its_link_gives_nothing_away(machine, kubeplug, monkeypatch):
    machine.plug("1-1", serial="A50285BI", nodes=[("tty", "ttyUSB0")])
    machine.link("/dev/serial/by-id/usb-FTDI_A50285BI-if00", "../../ttyUSB0")
    answer, real = threading.Event(), os.open

    def hanging(path, *arguments, **keywords):
        if str(path).endswith("1-1/serial"):
            answer.wait(20)
        return real(path, *arguments, **keywords)

    monkeypatch.setattr(hung_reads, "STUCK_AFTER", 0.2)
    monkeypatch.setattr(os, "open", hanging)
    try:
        result = kubeplug("snapshot", "--host-root", machine.root)
    finally:
        answer.set()
        for thread in list(hung_reads._stuck.values()):
            thread.join()
    problem = "cannot read /sys/devices/pci0000:00/0000:00:14.0/usb1/1-1/serial: it does not answer"
    assert problem in result.stderr
    assert problem in json.loads(result.stdout)["unreadable"]
    assert ("A50285BI" in result.stdout, "/1-1/idVendor" in result.stdout) == (False, True)


def test_a_root_without_sys_or_dev_is_refused(kubeplug, tmp_path):
    result = kubeplug("snapshot", "--host-root", tmp_path / "typo")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "has neither sys nor dev" in result.stderr


def test_a_failed_write_is_one_line(machine):
    machine.touch("/dev/fuse")
    with open(machine.path("/dev/fuse")) as read_only:
        command = *KUBEPLUG, "snapshot", f"--host-root={machine.root}"
        result = subprocess.run(command, stdout=read_only, stderr=subprocess.PIPE, text=True, check=False)
    assert (result.returncode, result.stderr) == (1, "error: cannot write the snapshot: Bad file descriptor\n")


def test_volumes_and_other_spellings_of_a_serial_are_not_named(machine, captured):
    machine.plug("1-2", serial="00:1A:7D:DA:71:13", nodes=[("tty", "ttyUSB1")], product="dongle 001A7DDA7113")
    machine.link("/dev/zigbee-001a7dda7113", "ttyUSB1")
    machine.link("/dev/npu/by-serial/PAYROLL77", "../../ttyUSB1")
    machine.link("/dev/disk/by-id/dm-uuid-1", "../../mapper/vg-payroll")
    machine.link("/dev/zvol/tank/payroll", "../../zd0")
    for path in "/dev/mapper/vg-payroll", "/dev/longhorn/payroll", "/dev/sda":
        machine.write(path, "block 8:0")
    text, copy = captured()
    assert re.findall("payroll|7dda7113", text.lower()) == []
    assert copy.path("/dev/sda").exists()
