"""What each unit occupies, and that a resource offers no thing twice."""

import os

import pytest

from kubeplug.model.validation import device_problem

STICKS = "{each: true, usb: {vendor: 0403, node: tty}}"
A, B = "usb/0403:LAB-A", "usb/0403:LAB-B"
TTY0 = ("tty", "ttyUSB0")


def hardware(scan):
    return [list(device.hardware) for device in scan.devices]


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (STICKS, [[f"{A}/0"], [f"{B}/0"]]),
        ("{paths: /dev/ttyUSB*}", [[f"{A}/0"], [f"{B}/0"]]),
        ("{usb: {vendor: 0403}}", [[A, B]]),
        ("{usb: {port: 1-2.1, node: tty, interface: 0}}", [[f"{B}/0"]]),
        ("{paths: /dev/bus/usb/001/002}", [[A]]),
        ("{paths: /dev/sda}", [["usb/46f4:LAB-DISK/0"]]),
        ("{paths: /dev/ttyS0}", [["/dev/ttyS0"]]),
        ("{pci: {address: '00:05.0'}}", [["pci/0000:00:05.0", "pci/0000:00:05.1"]]),
        ("{paths: [/dev/vfio/vfio, /dev/vfio/4]}", [["pci/0000:00:05.0", "pci/0000:00:05.1"]]),
    ],
)
def test_a_real_kernels_devices_have_one_name_however_they_are_selected(machine, group, expected):
    machine.load("before")
    scan = machine.scan(group)
    assert hardware(scan) == expected
    assert {device.hotplug for device in scan.devices} == {"usb:" in group}


def test_names_follow_the_adapters_when_a_real_kernel_swaps_their_ttys(machine):
    machine.load("before")
    by_usb, by_path = machine.scan(STICKS), machine.scan("{paths: /dev/ttyUSB*}")
    machine.load("after-swap")
    assert sorted(hardware(by_usb.again())) == hardware(by_usb) == [[f"{A}/0"], [f"{B}/0"]]
    assert hardware(by_path.again()) == hardware(by_path)[::-1]


def test_a_real_kernels_usb_3_port_goes_by_its_peer(machine):
    machine.load("before")
    machine.path("/sys/bus/usb/devices/2-4/serial").unlink()
    assert hardware(machine.scan("{usb: {port: 2-4}}")) == [["usb/port pci0000:00%2F0000:00:04.0 0002 4"]]


def test_a_stick_with_no_serial_is_the_same_on_either_side_of_its_port_and_on_no_other(machine):
    machine.plug("1-2", nodes=[TTY0])
    first = hardware(machine.scan(STICKS))
    machine.unplug("1-2")
    machine.plug_superspeed("2-5", "1-2", nodes=[("tty", "ttyUSB3")])
    machine.plug("1-5", nodes=[("tty", "ttyUSB4")])
    other, same = hardware(machine.scan("{paths: /dev/ttyUSB*}"))[::-1]
    assert [same] == first != [other]


def test_twins_go_by_their_ports_even_if_only_one_is_selected(machine):
    machine.plug("1-1", serial="TWIN", nodes=[TTY0])
    machine.plug("1-2", serial="TWIN")
    assert hardware(machine.scan("{paths: /dev/ttyUSB0}")) == [["usb/port pci0000:00%2F0000:00:14.0 0002 1/0"]]


def test_a_slash_in_a_serial_makes_no_part(machine):
    machine.plug("1-1", serial="X/0")
    assert hardware(machine.scan("{usb: {vendor: 0403}}")) == [["usb/0403:X%2F0"]]


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ("{pci: {vendor: 10ee}}", ["pci/0000:03:00.0"]),
        ("{paths: /dev/dri/renderD128}", ["pci/0000:03:00.0"]),
        ("{paths: /dev/snd/controlC0}", ["pci/0000:03:00.0/controlC0"]),
        ("{paths: /dev/snd}", ["/dev/snd", "pci/0000:03:00.0/controlC0"]),
    ],
)
def test_nodes_of_a_pci_function(machine, group, expected):
    machine.insert("0000:03:00.0", driver="x", nodes=[("drm", "dri/renderD128"), ("sound", "snd/controlC0")])
    machine.link("/dev/snd/up", "..")
    assert hardware(machine.scan(group)) == [expected]


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (["{paths: /dev/link}"], ["/dev/a0"]),
        (["{paths: [/dev/a0, /dev/b]}"], ["/dev/a0 /dev/b"]),
        (["{paths: [/dev/a0, /dev/kfd]}"], ["/dev/a0"]),
        (["{paths: /dev/kfd}"], ["/dev/kfd"]),
        (["{paths: [/dev/a0, {path: /dev/b, limit: 2}]}"], ["/dev/a0"]),
        (["{paths: [{path: /dev/a*, limit: 2}, {path: /dev/b, limit: 2}]}"], ["/dev/a0", "/dev/a1"]),
        (["{paths: [/dev/a0, /dev/b]}", "{paths: [/dev/a1, /dev/b]}"], ["/dev/a0", "/dev/a1"]),
        (["{paths: [/dev/a0, {path: /data, type: Mount}, {path: /dev/b, type: Mount}]}"], ["/dev/a0 /dev/b"]),
        (["{paths: {path: /data, type: Mount}}"], ["/data"]),
        (["{paths: /dev/fake*}"], ["/dev/fake0", "/dev/fake1"]),
    ],
)
def test_a_unit_of_paths_occupies_what_is_its_own(machine, groups, expected):
    machine.touch("/dev/a0", "/dev/a1", "/dev/b", "/dev/kfd", "/dev/null", "/data/file")
    for link, target in ("link", "a0"), ("fake0", "null"), ("fake1", "/dev/null"):
        machine.link(f"/dev/{link}", target)
    assert [" ".join(names) for names in hardware(machine.scan(*groups))] == expected


@pytest.mark.parametrize("path", ["/", "/dev/link"])
def test_odd_paths_make_valid_names(machine, path):
    machine.touch(odd := os.fsdecode(b"/dev/\xff"))
    machine.link("/dev/link", odd)
    assert device_problem(machine.scan(f"{{paths: {{path: {path}, type: Mount}}}}").only) is None


WAYS = [
    "{paths: /dev/ttyUSB*}",
    "{paths: /dev/serial/by-id/*}",
    STICKS,
    "{usb: {vendor: 0403}}",
    "{paths: '/dev/bus/usb/001/00[25]'}",
]


@pytest.mark.parametrize("first", range(len(WAYS)))
def test_a_resource_offers_a_stick_once_as_its_first_group_does(machine, first):
    machine.load("before")
    machine.link("/dev/serial/by-id/a", "../../ttyUSB0")
    machine.link("/dev/serial/by-id/b", "../../ttyUSB1")
    scan, alone = machine.scan(*WAYS[first:], *WAYS[:first]), machine.scan(WAYS[first])
    assert scan.devices == alone.devices != []
    assert "is the same device as" in scan.notes
    assert not alone.notes


def test_a_pci_group_that_comes_first_wins_over_a_path(machine):
    machine.insert("0000:03:00.0", driver="x", nodes=[("drm", "dri/renderD128")])
    scan = machine.scan("{pci: {vendor: 10ee}}", "{paths: /dev/dri/render*}")
    assert scan.only.id == "pci-0000-03-00-0"
    assert "/dev/dri/renderD128 is the same device as pci-0000-03-00-0" in scan.notes


@pytest.mark.parametrize(
    "group",
    [
        "{paths: /dev/video*}",
        "{paths: [/dev/video*, {path: /dev/bus/usb/*/*, limit: 2}]}",
        "{paths: [{path: /dev/video0, limit: 2}, {path: /data/*, type: Mount}]}",
    ],
)
def test_units_with_something_of_their_own_stay_apart(machine, group):
    machine.plug("1-1", "046d:0825", nodes=[("video4linux", "video0"), ("video4linux", "video1")])
    machine.touch("/data/a", "/data/b")
    scan = machine.scan(group)
    assert (len(scan.devices), scan.notes) == (2, "")
