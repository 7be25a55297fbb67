"""What cannot be read, does not answer, or has a strange name costs at most its own device."""

import asyncio
import errno
import os
import threading
from contextlib import contextmanager

import pytest

from kubeplug import ConfigError, Device, Health, Note
from kubeplug.drivers.host import globs
from kubeplug.drivers.host.catalog import list_hardware
from kubeplug.plugin.inventory.inventory import run_inventory
from kubeplug.system import hung_reads
from tests.drivers.host.machine import Scan, resource
from tests.support.clock import pass_time
from tests.support.drivers import RESOURCE, Scripted, card
from tests.support.waiting import until

CALLS = "open", "listdir", "readlink", "lstat", "stat"
STICKS = "{each: true, usb: {vendor: 0403, node: tty}}"


@pytest.fixture
def breaking(monkeypatch):
    """Makes system calls on the paths that contain some text fail with an errno, or run a function first."""

    @contextmanager
    def breaking(text, how, calls=CALLS):
        def wrapped(real):
            def call(path, *arguments, **keywords):
                if text in str(path):
                    if not callable(how):
                        raise OSError(how, os.strerror(how), path)
                    how()
                return real(path, *arguments, **keywords)

            return call

        with monkeypatch.context() as patched:
            for name in calls:
                patched.setattr(os, name, wrapped(getattr(os, name)))
            yield

    return breaking


@pytest.fixture
def driver(machine):
    for port, serial in ("1-1", "A"), ("1-2", "B"):
        machine.plug(port, serial=serial, nodes=[("tty", f"ttyUSB{port[-1]}")])
    for number in 1, 2:
        machine.insert(f"0000:0{number}:00.0", driver="vfio-pci", iommu_group=number)
    machine.touch("/dev/cards/first/x", "/dev/cards/second/x", "/dev/fuse")
    groups = {"stick": STICKS, "fpga": "{pci: {vendor: 10ee}}", "card": "{paths: /dev/cards/*/x*}"}
    groups["fuse"] = "{paths: /dev/fuse}"
    return machine.driver(f"[{', '.join(resource(group, name=name) for name, group in groups.items())}]")


def nodes(devices):
    return sorted(device.edits.nodes[-1].host_path for device in devices)


BROKEN = {
    "/1-2/idVendor": "/dev/ttyUSB2",
    "/1-2/serial": "/dev/ttyUSB2",
    "/1-2/manufacturer": "/dev/ttyUSB2",
    "/ttyUSB2/uevent": "/dev/ttyUSB2",
    "/dev/ttyUSB2": "/dev/ttyUSB2",
    "02:00.0/vendor": "/dev/vfio/2",
    "02:00.0/driver": "/dev/vfio/2",
    "02:00.0/iommu_group": "/dev/vfio/2",
    "iommu_groups/2/devices": "/dev/vfio/2",
    "/cards/second": "/dev/cards/second/x",
    "/cards/second/x": "/dev/cards/second/x",
}


@pytest.mark.parametrize(("path", "lost"), BROKEN.items())
def test_an_unreadable_file_costs_one_device_and_changes_no_other(driver, breaking, path, lost):
    before = Scan(driver).devices
    with breaking(path, errno.EIO):
        scan = Scan(driver)
    assert scan.devices == [device for device in before if nodes([device]) != [lost]] != before
    assert f"{path}: Input/output error" in scan.notes
    assert scan.again().devices == before


@pytest.mark.parametrize("path", [*BROKEN, "/bus/usb/devices", "/class/tty", "/dev/fuse"])
def test_running_out_of_descriptors_fails_the_discovery(driver, breaking, path):
    with breaking(path, errno.EMFILE), pytest.raises(OSError, match="Too many open files"):
        Scan(driver)


@pytest.mark.parametrize("number", [errno.ENOENT, errno.ENODEV])
def test_a_device_that_leaves_during_the_scan_is_simply_gone(driver, breaking, number):
    with breaking("/1-2/", number):
        findings = list(driver.discover())
    assert "/dev/ttyUSB2" not in nodes(each for each in findings if isinstance(each, Device))
    assert not any(each.incomplete for each in findings if isinstance(each, Note))


async def test_an_unreadable_device_stays_while_one_that_is_unplugged_goes(machine, driver, breaking):
    async with run_inventory(driver) as inventory:
        before = nodes((await inventory.first_snapshot()).devices)
        with breaking("/1-2/serial", errno.EIO):
            machine.path("/dev/fuse").unlink()
            snapshot = await inventory.snapshot.until(lambda snapshot: snapshot.failure)
            assert nodes(snapshot.devices) == [path for path in before if path != "/dev/fuse"]
            assert {device.health for device in snapshot.devices} == {Health.HEALTHY}
            await pass_time(driver.discovery_grace + 1)
            (unknown,) = (each for each in inventory.snapshot.value.devices if each.health is not Health.HEALTHY)
            assert (unknown.id, unknown.health) == ("usb-0403-B", Health.UNKNOWN)
            assert "1-2/serial: Input/output error" in unknown.message
        await pass_time(11)
        assert {device.health for device in inventory.snapshot.value.devices} == {Health.HEALTHY}
        assert inventory.snapshot.value.failure is None


async def test_a_stick_that_is_unplugged_beside_an_unreadable_one_goes_and_each_has_its_own_grace(
    machine, driver, breaking
):
    def unwell():
        return {each.resource: each.message for each in inventory.snapshot.value.devices if each.health != "Healthy"}

    async with run_inventory(driver) as inventory:
        await inventory.first_snapshot()
        with breaking("/1-2/idVendor", errno.EIO):
            machine.unplug("1-1")
            await inventory.snapshot.until(lambda snapshot: "/dev/ttyUSB1" not in nodes(snapshot.devices))
            await pass_time(driver.discovery_grace + 1)
            with breaking("02:00.0/vendor", errno.EIO):
                inventory.rescan()
                await pass_time(driver.discovery_grace - 5)
                assert list(unwell()) == ["test.io/stick"]
                await pass_time(10)
                assert "02:00.0/vendor" in unwell()["test.io/fpga"]


@pytest.mark.racy
@pytest.mark.parametrize("dead", ["/mnt/nfs", "/mnt/nfs/"], ids=["its root too", "only what is in it"])
async def test_a_dead_mount_takes_few_threads_and_other_hot_plugs_are_seen(machine, breaking, monkeypatch, dead):
    monkeypatch.setattr(hung_reads, "STUCK_AFTER", 0.2)
    machine.touch("/dev/tty0", *(paths := [f"/mnt/nfs/{number}" for number in range(30)]))
    data = resource(*(f"{{paths: {{path: {path}, type: Mount}}}}" for path in paths), name="data")
    driver, answer, calls = machine.driver(f"[{data}, {resource('{paths: /dev/tty*}')}]"), threading.Event(), []
    driver.rescan_interval = 3600
    try:
        with breaking(dead, lambda: (calls.append(1), answer.wait(30))):
            async with run_inventory(driver) as inventory, asyncio.timeout(20):
                await inventory.snapshot.until(lambda snapshot: snapshot.devices)
                machine.touch("/dev/tty1")
                await inventory.snapshot.until(lambda snapshot: len(snapshot.devices) == 2)
                assert len(calls) < 10
                answer.set()
                await inventory.snapshot.until(lambda snapshot: len(snapshot.devices) == 32)
    finally:
        answer.set()


def test_wide_globs_share_their_limit_and_leave_ordinary_ones_alone(machine, monkeypatch):
    monkeypatch.setattr(globs, "MOST_DIRECTORIES", 150)
    machine.touch("/dev/cards/a/x", *(f"/dev/wide/{number}/{name}" for number in range(100) for name in "ab"))
    scan = machine.scan("{paths: /dev/wide/*/a*}", "{paths: /dev/wide/*/b*}", "{paths: /dev/cards/*/x*}")
    assert {path[-1] for path in nodes(scan.devices)} == {"a", "x"}
    assert "/dev/wide/*/b* reaches more than 150 directories, with the paths before it" in scan.notes


async def test_what_is_unreadable_and_costs_no_known_device_is_only_a_note_and_is_tried_again():
    driver = Scripted(card("a"), Note("cannot read b", resource=RESOURCE, incomplete=True))
    async with run_inventory(driver) as inventory:
        snapshot = await inventory.first_snapshot()
        assert (snapshot.failure, snapshot.notes) == (None, ("cannot read b",))
        driver.findings = card("a"), card("b")
        await pass_time(1)
        assert len(inventory.snapshot.value.devices) == 2


async def test_a_note_with_no_resource_keeps_all_of_the_drivers_devices():
    driver = Scripted(card("a"), card("b", "example.com/other"))
    async with run_inventory(driver) as inventory:
        before = await inventory.first_snapshot()
        driver.set(Note("cannot read the bus", incomplete=True))
        snapshot = await inventory.snapshot.until(lambda snapshot: snapshot is not before)
        assert (snapshot.failure, snapshot.devices) == ("cannot read the bus", before.devices)


def test_paths_are_not_paired_anew_around_an_unreadable_one(machine, breaking):
    machine.touch("/dev/a0", "/dev/a1", "/dev/b0", "/dev/b1")
    with breaking("/dev/a0", errno.EIO):
        assert machine.scan("{paths: [/dev/a*, /dev/b*]}").devices == []


def test_an_iommu_group_stays_with_a_resource_that_cannot_read_its_function(machine, breaking):
    machine.insert("0000:01:00.0", "10de:2204", "vfio-pci", iommu_group=7)
    machine.insert("0000:01:00.1", "10de:1aef", "vfio-pci", iommu_group=7)
    gpu, audio = resource("{pci: {vendor: 10de, device: 2204}}"), resource("{pci: {address: '01:00.1'}}", name="audio")
    scan = Scan(machine.driver(f"[{gpu}, {audio}]"))
    assert scan.only.resource == "test.io/x"
    with breaking("01:00.0/device", errno.EIO):
        assert scan.again().devices == []


@pytest.mark.racy
@pytest.mark.parametrize(("path", "lost"), [("/1-2/serial", "/dev/ttyUSB2"), ("/cards/first", "/dev/cards/first/x")])
def test_a_read_that_hangs_costs_one_device_until_it_returns(driver, breaking, monkeypatch, path, lost):
    before, answer, calls = nodes(Scan(driver).devices), threading.Event(), []
    monkeypatch.setattr(hung_reads, "STUCK_AFTER", 0.2)
    try:
        with breaking(path, lambda: (calls.append(path), answer.wait(20))):
            until(lambda: nodes(Scan(driver).devices) == [each for each in before if each != lost])
            assert f"{path}: it does not answer" in Scan(driver).notes
    finally:
        answer.set()
    assert len(calls) == 1
    until(lambda: nodes(Scan(driver).devices) == before)


def test_a_fifo_in_the_place_of_an_attribute_is_empty(machine):
    machine.plug("1-1", nodes=[("tty", "ttyUSB0")])
    os.mkfifo(machine.path("/sys/bus/usb/devices/1-1/serial"))
    scan = machine.scan(STICKS)
    assert (nodes(scan.devices), scan.notes) == (["/dev/ttyUSB0"], "")


def test_the_list_of_all_hardware_names_what_it_cannot_read(machine, driver, breaking, caplog):
    with breaking("/1-2/serial", errno.EIO):
        assert [entry.location for entry in list_hardware(machine.root)] == ["1-1", "0000:01:00.0", "0000:02:00.0"]
    assert "1-2/serial: Input/output error" in caplog.text


@pytest.mark.parametrize("odd", [b"caf\xe9", b"a\nb", b"\x1b[2J", b"[*", b"\xff" * 200])
async def test_any_bytes_in_names_links_and_sysfs_leave_the_other_devices_alone(machine, driver, tmp_path, odd):
    name, before = os.fsdecode(odd), nodes(Scan(driver).devices)
    machine.touch(f"/dev/cards/{name}/x", f"/dev/{name}")
    machine.link("/dev/cards/third/x", f"/dev/{name}")
    machine.plug("3-1", nodes=[("tty", "ttyUSB7")], controller=name)
    machine.plug("1-3", nodes=[("tty", "ttyUSB8")])
    machine.plug("1-4", nodes=[("tty", "ttyUSB9")])
    machine.path("/sys/bus/usb/devices/1-3/serial").write_bytes(odd + b"\0")
    machine.path("/sys/class/tty/ttyUSB9/uevent").write_bytes(b"DEVNAME=\0" + odd)
    machine.insert("0000:03:00.0", driver=name)
    driver = type(driver).configured(driver.options, machine.root)
    driver.state_directory = tmp_path / "state"
    async with run_inventory(driver) as inventory:
        snapshot = await inventory.first_snapshot()
    assert snapshot.failure is None
    assert {*before, "/dev/cards/third/x", "/dev/ttyUSB7", "/dev/ttyUSB8"} <= set(nodes(snapshot.devices))


def test_wildcards_at_too_many_levels_are_refused(machine):
    with pytest.raises(ConfigError, match="wildcards at more than 10 levels"):
        machine.scan(f"{{paths: '/dev{'/*' * 11}'}}")


@pytest.mark.parametrize(
    ("limit", "what"), [("MOST_DIRECTORIES", "directories"), ("MOST_ENTRIES", "directory entries")]
)
def test_a_glob_past_a_limit_costs_only_its_group(machine, monkeypatch, limit, what):
    monkeypatch.setattr(globs, limit, 100)
    machine.touch("/dev/fuse")
    for name in "abcdefgh":
        machine.link(f"/dev/loop/{name}", ".")
    scan = machine.scan(f"{{paths: '/dev/loop{'/*' * 10}'}}", "{paths: /dev/fuse}")
    assert nodes(scan.devices) == ["/dev/fuse"]
    assert f"/dev/loop{'/*' * 10} reaches more than 100 {what}" in scan.notes
