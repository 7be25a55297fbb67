"""An event rescans only the resources that it can touch, and the updates agree with a discovery."""

import errno
import os
import random
import shutil
import threading

import pytest

from kubeplug import Health, updater
from kubeplug.drivers.host import Host, scanner
from tests.drivers.following import following, reads, send_uevent
from tests.drivers.host.machine import resource
from tests.support.waiting import eventually

pytestmark = [pytest.mark.racy, pytest.mark.usefixtures("kernel")]

RESOURCES = {
    "plain": ["{paths: /dev/plain/*}"],
    "paired": ["{paths: [/dev/left/*, {path: /dev/plain/*, limit: 2}]}"],
    "linked": ["{paths: /dev/by-id/*}"],
    "deep": ["{count: 2, paths: /dev/deep/*/n*}"],
    "stick": ["{each: true, usb: {vendor: 0403, node: tty}}"],
    "serial": ["{paths: /dev/serial/tty*}"],
    "first": ["{pci: {vendor: 10ee, device: 5000}}"],
    "second": ["{pci: {vendor: 10ee}}", "{paths: /dev/left/*}"],
    "other": ["{paths: /dev/other}"],  # With no device at all, the inventory would look again unprompted.
}
FUNCTIONS = {"0000:01:00.0": ("5000", 1), "0000:01:00.1": ("5001", 1), "0000:02:00.0": ("5001", 2)}


def driver_of(machine, resources):
    return machine.driver(f"[{', '.join(resource(*groups, name=name) for name, groups in resources.items())}]")


def toggle(machine, path):
    if os.path.lexists(machine.path(path)):
        machine.path(path).unlink()
    else:
        machine.touch(path)


def act(machine, kernel, rng):
    number = rng.randrange(3)
    match rng.choice(["file", "file", "link", "directory", "usb", "usb", "pci"]):
        case "file":
            toggle(machine, rng.choice(["/dev/plain/%d", "/dev/left/%d", "/dev/deep/%d/n0", "/dev/end/%d"]) % number)
        case "link":
            targets = ["../end/0", "../end/1", "../plain/0", "../serial/ttyUSB1"]
            machine.link(f"/dev/by-id/{number}", rng.choice(targets))
        case "directory":
            shutil.rmtree(machine.path(rng.choice(["/dev/plain", "/dev/deep/1", "/dev/by-id"])), ignore_errors=True)
        case "usb" if machine.path(f"/sys/bus/usb/devices/1-{number + 1}").exists():
            machine.unplug(f"1-{number + 1}")
            send_uevent(kernel, "remove", "usb", f"/sys/devices/usb1/1-{number + 1}")
        case "usb":
            stick = machine.plug(port := f"1-{number + 1}", rng.choice(["0403:6001", "10c4:ea60"]), rng.choice("XY"))
            machine.add_node(f"{stick}/{port}:1.0", "tty", f"serial/ttyUSB{number}", (188, number))
            send_uevent(kernel, "add", "usb", stick)
        case "pci":
            machine.bind(address := list(FUNCTIONS)[number], rng.choice(["vfio-pci", "vfio-pci", "xocl", None]))
            send_uevent(kernel, "bind", "pci", f"/sys/devices/pci0000:00/{address}")


@pytest.mark.parametrize("seed", range(4))
async def test_updates_agree_with_a_discovery(machine, kernel, tmp_path, seed):
    def discover():
        fresh = driver_of(machine, RESOURCES)
        fresh.state_directory = tmp_path / "copy"  # USB names depend on the past.
        fresh.state_directory.mkdir(exist_ok=True)
        if (names := tmp_path / "state/usb-serials.json").exists():
            shutil.copy(names, fresh.state_directory)
        return fresh.discover()

    rng, driver = random.Random(seed), driver_of(machine, RESOURCES)
    driver.state_directory = tmp_path / "state"
    machine.touch("/dev/other")
    for address, (device, group) in FUNCTIONS.items():
        machine.insert(address, f"10ee:{device}", "vfio-pci", iommu_group=group)
    async with following(driver) as followed:
        for _ in range(40):
            for _ in range(rng.choice([1, 1, 3])):
                act(machine, kernel, rng)
            await followed.agrees_with(discover)
        assert followed.discoveries == 0


@pytest.mark.parametrize(
    ("change", "unread"),
    [
        (lambda machine: machine.touch("/dev/plain/new"), ["/dev/deep", "/dev/other", "/sys/bus", "/sys/devices"]),
        (lambda machine: machine.plug("1-2", serial="Y", nodes=[("tty", "ttyUSB2")]), ["/dev/plain/", "/0000:01:00"]),
        (lambda machine: machine.path("/dev/vfio/1").unlink(), ["/dev/plain/", "/dev/deep/", "/sys/bus/usb"]),
    ],
)
async def test_an_event_reads_nothing_of_other_resources(machine, change, unread):
    machine.touch("/dev/other", "/dev/plain/0", "/dev/deep/0/n0")
    machine.plug("1-1", serial="X", nodes=[("tty", "ttyUSB1")])
    machine.insert("0000:01:00.0", "10ee:5000", "vfio-pci", iommu_group=1)
    resources = {name: RESOURCES[name] for name in ("plain", "deep", "stick", "second", "other")}
    async with following(driver_of(machine, resources)) as followed:
        with reads() as paths:
            change(machine)
            await eventually(lambda: len(followed.snapshot.devices) != 5)
        await followed.agrees_with(driver_of(machine, resources).discover)
        assert paths
        assert [path for path in paths if any(part in path for part in unread)] == []
        assert [len(item.devices) + len(item.gone) for item in followed.items if item.devices or item.gone] == [1]
        assert followed.discoveries == 0


async def test_a_twin_under_one_resource_renames_the_hardware_under_another(machine):
    def plug(number, directory):
        stick = machine.plug(f"1-{number}", serial="TWIN")
        machine.add_node(f"{stick}/1-{number}:1.0", "tty", f"{directory}/ttyUSB{number}", (188, number))

    resources = {name: [f"{{paths: /dev/{name}/*}}"] for name in "ab"}
    plug(1, "a")
    async with following(driver_of(machine, resources)) as followed:
        (alone,) = followed.snapshot.devices
        plug(2, "b")
        await followed.agrees_with(driver_of(machine, resources).discover)
        assert alone not in followed.snapshot.devices
        assert followed.discoveries == 0


@pytest.mark.parametrize(("limit", "value"), [("MOST_IDS", 3), ("MOST_DIRECTORIES", 2)])
async def test_what_takes_room_from_other_resources_prompts_a_discovery(machine, monkeypatch, limit, value):
    monkeypatch.setattr(scanner, limit, value)
    resources = {"a": ["{paths: /dev/a/*/*}"], "b": ["{paths: /dev/b/*}"]}
    machine.touch("/dev/a/0/0", "/dev/b/0", "/dev/b/1")
    async with following(driver_of(machine, resources)) as followed:
        machine.touch("/dev/a/1/0")
        await eventually(lambda: followed.discoveries)
        await followed.agrees_with(driver_of(machine, resources).discover)


async def test_a_link_that_leads_elsewhere_is_news_though_its_device_is_the_same(machine):
    machine.touch("/dev/null", "/dev/zero")
    machine.link("/dev/by-id/x", "../null")
    async with following(driver_of(machine, {"linked": RESOURCES["linked"]})) as followed:
        before, fired = list(followed.snapshot.devices), followed.inventory.discovered.value
        machine.link("/dev/next", "../zero").replace(machine.path("/dev/by-id/x"))
        await eventually(lambda: followed.inventory.discovered.value != fired)
        assert (list(followed.snapshot.devices), followed.discoveries) == (before, 0)


async def test_a_device_that_cannot_be_read_is_in_doubt_and_not_gone(machine, monkeypatch):
    def failing(path, lstat=os.lstat, **keywords):
        if str(path).endswith("/plain/0"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return lstat(path, **keywords)

    machine.touch("/dev/plain/0")
    async with following(driver_of(machine, {"plain": RESOURCES["plain"]})) as followed:
        monkeypatch.setattr(os, "lstat", failing)
        machine.touch("/dev/plain/1")
        await eventually(lambda: len(followed.snapshot.devices) == 2)
        assert "Permission denied" in followed.snapshot.failure
        assert not any(item and item.gone for item in followed.items)


async def test_a_rescan_that_hangs_ends_in_unknown_and_then_recovers(machine, monkeypatch):
    machine.touch("/dev/plain/0")
    driver, answer, rescan = (
        driver_of(machine, {"plain": RESOURCES["plain"]}),
        threading.Event(),
        scanner.Scanner.rescan,
    )
    monkeypatch.setattr(updater, "STUCK_AFTER", 0.01)
    async with following(driver) as followed:
        driver.discovery_grace = 0.05
        monkeypatch.setattr(scanner.Scanner, "rescan", lambda *arguments: answer.wait(20) and rescan(*arguments))
        machine.touch("/dev/plain/1")
        await eventually(lambda: [device.health for device in followed.snapshot.devices] == [Health.UNKNOWN])
        answer.set()
        await followed.agrees_with(driver_of(machine, {"plain": RESOURCES["plain"]}).discover)


async def test_a_subclass_that_leaves_a_device_out_is_not_bypassed(machine):
    class Choosy(Host):
        def discover(self):
            return [each for each in super().discover() if "secret" not in repr(each)]

    machine.touch("/dev/plain/0")
    driver = Choosy.configured(driver_of(machine, {"plain": RESOURCES["plain"]}).options, machine.root)
    async with following(driver) as followed:
        machine.touch("/dev/plain/secret", "/dev/plain/1")
        await eventually(lambda: len(followed.snapshot.devices) > 1)
        assert len(followed.snapshot.devices) == 2
