"""A device that leaves, and returns on its port as another product."""

from types import SimpleNamespace

import pytest

from kubeplug.drivers.host import usb_names
from tests.drivers.host.machine import Scan, resource

CAMERAS = "{each: true, usb: [{vendor: 03e7, product: 2485}, {vendor: 03e7, product: f63b}]}"
BOOT_ID = "usb-03e7-03e72485"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(usb_names, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def start(machine, tmp_path):
    def start(group=CAMERAS):
        driver = machine.driver(resource(group))
        driver.state_directory = tmp_path / "state"
        return Scan(driver)

    return start


def plug_unloaded(machine, number=2):
    machine.plug(f"3-{number}", "03e7:2485", serial="03e72485")


def plug_loaded(machine, number=2):
    machine.plug_superspeed(f"4-{number}", f"3-{number}", "03e7:f63b", serial=f"MX{number}")


def ports(scan):
    return {device.id: device.attributes["port"] for device in scan.devices}


def test_a_camera_keeps_its_id_and_hardware_through_loading_restarts_and_a_reset(machine, start, clock):
    plug_unloaded(machine)
    scan = start()
    machine.unplug("3-2")
    assert not scan.again().devices
    clock.now += 29
    plug_loaded(machine)
    for later in scan.again(), start():
        assert ports(later) == {BOOT_ID: "4-2"}
        assert later.only.hardware == (*scan.only.hardware, "usb/03e7:MX2")
    machine.unplug("4-2")
    plug_unloaded(machine)
    assert scan.again().only.hardware == scan.only.hardware
    assert ports(start()) == {BOOT_ID: "3-2"}


@pytest.mark.parametrize("group", [CAMERAS, "{paths: /dev/bus/usb/*/*}"])
def test_a_change_while_stopped_counts(machine, start, clock, group):
    plug_unloaded(machine)
    before = start(group).only
    machine.unplug("3-2")
    clock.now += 3600
    plug_loaded(machine)
    after = start().only
    assert (after.id, after.hardware[0]) == (BOOT_ID, *before.hardware)


@pytest.mark.parametrize("restart", [False, True])
def test_a_product_that_comes_late_is_another_device(machine, start, clock, restart):
    plug_unloaded(machine)
    scan = start()
    machine.unplug("3-2")
    scan.again()
    clock.now += 31
    if restart:
        scan.again()
    plug_loaded(machine)
    assert (start() if restart else scan.again()).only.id == "usb-03e7-MX2"


@pytest.mark.parametrize(("product", "expected"), [("f63b", BOOT_ID), ("f63c", "usb-03e7-MX2")])
def test_only_the_same_device_has_its_identity_after_a_long_absence(machine, start, clock, product, expected):
    plug_unloaded(machine)
    scan = start("{each: true, usb: {vendor: 03e7}}")
    machine.unplug("3-2")
    plug_loaded(machine)
    scan.again()
    machine.unplug("4-2")
    for _ in range(2):
        scan.again()
        clock.now += 3600
    machine.plug_superspeed("4-2", "3-2", f"03e7:{product}", serial="MX2")
    assert start("{each: true, usb: {vendor: 03e7}}").only.id == expected


def test_cameras_with_one_boot_serial_keep_their_ids_and_stay_apart(machine, start):
    plug_unloaded(machine, 2)
    scan = start()
    machine.unplug("3-2")
    plug_loaded(machine, 2)
    plug_unloaded(machine, 3)
    (second,) = ports(scan.again()).keys() - {BOOT_ID}
    assert ports(scan.again()) == {BOOT_ID: "4-2", second: "3-3"}
    machine.unplug("3-3")
    plug_loaded(machine, 3)
    for later in scan.again(), start():
        assert ports(later) == {BOOT_ID: "4-2", second: "4-3"}
        assert set(later.devices[0].hardware).isdisjoint(later.devices[1].hardware)


@pytest.mark.parametrize(("port", "ids"), [("1-1", "0403:6001"), ("1-2", "0403:6015"), ("1-1", "10c4:ea60")])
def test_the_same_product_another_port_or_another_vendor_is_another_device(machine, start, port, ids):
    machine.plug("1-1", "0403:6001", serial="OLD")
    scan = start("{each: true, usb: [{vendor: 0403}, {vendor: 10c4}]}")
    machine.unplug("1-1")
    machine.plug(port, ids, serial="NEW")
    assert (scan.again().only.id, *scan.again().only.hardware) == (f"usb-{ids[:4]}-NEW", f"usb/{ids[:4]}:NEW")


def test_two_products_that_exchange_ports_keep_their_own_ids(machine, start):
    for first, second in ("1-1", "1-2"), ("1-2", "1-1"):
        machine.plug(first, "0403:6001", serial="A")
        machine.plug(second, "0403:6015", serial="B")
        assert ports(start("{each: true, usb: {vendor: 0403}}")) == {"usb-0403-A": first, "usb-0403-B": second}
        machine.unplug(first)
        machine.unplug(second)


def test_an_identity_that_no_group_selects_is_not_handed_on(machine, start):
    plug_unloaded(machine)
    scan = start("{each: true, usb: {vendor: 03e7, product: f63b}}")
    machine.unplug("3-2")
    plug_loaded(machine)
    assert scan.again().only.id == "usb-03e7-MX2"


def test_the_two_halves_of_a_hub_stay_two_devices(machine, start):
    machine.plug("1-2", "0bda:5411", bDeviceClass="09")
    machine.plug_superspeed("2-2", "1-2", "0bda:0411", bDeviceClass="09")
    scan = start("{each: true, usb: {vendor: 0bda}}")
    assert ports(scan.again()) == ports(scan)
    assert len(scan.devices) == 2
