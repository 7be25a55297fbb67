"""The safety scan is further off than any wait here, so only events can make these pass."""

import asyncio
import errno
import os
import socket
from contextlib import aclosing, asynccontextmanager

import pytest

from kubeplug import Api, linux
from kubeplug.linux import events
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from tests.drivers.host.machine import resource
from tests.support.kubelet import Kubelet
from tests.support.waiting import eventually

pytestmark = [pytest.mark.racy, pytest.mark.usefixtures("kernel")]

NAME = "test.io/x"


@asynccontextmanager
async def served(machine, root, *groups):
    machine.touch("/dev/other")  # With no device at all, the inventory would look again unprompted.
    driver = machine.driver(f"[{resource(*groups)}, {resource('{paths: /dev/other}', name='other')}]")
    driver.rescan_interval = 3600
    async with Kubelet(root) as kubelet:
        await kubelet.start(pod_resources=True)
        async with serve_drivers([(driver, Api.DEVICE_PLUGIN)], KubeletPaths.under(root)):
            await kubelet.plugin("test.io/other")
            yield kubelet


def healthy(kubelet):
    plugin = kubelet.live(NAME)
    return [id for id, health in plugin.health.items() if health == "Healthy"] if plugin else []


async def test_a_held_stick_is_unhealthy_while_away_and_returns_with_its_new_path(machine, root):
    async with served(machine, root, "{each: true, usb: {vendor: 0403, node: tty, mountPath: /dev/stick}}") as kubelet:
        machine.plug("1-1", serial="A", nodes=[("tty", "ttyUSB0")])
        plugin = await kubelet.plugin(NAME, health={"usb-0403-A": "Healthy"})
        assert os.readlink((await plugin.allocate("usb-0403-A")).devices[0].host_path) == "/dev/ttyUSB0"
        kubelet.held[NAME] = ["usb-0403-A"]
        machine.unplug("1-1")
        await kubelet.plugin(NAME, health={"usb-0403-A": "Unhealthy"})
        machine.plug("4-2", serial="A", nodes=[("tty", "ttyUSB2")])
        await kubelet.plugin(NAME, health={"usb-0403-A": "Healthy"})
        (node,) = (await plugin.allocate("usb-0403-A")).devices
        assert (os.readlink(node.host_path), node.container_path) == ("/dev/ttyUSB2", "/dev/stick")


async def test_a_new_bus_is_watched(machine, root):
    async with served(machine, root, "{each: true, usb: {vendor: 0403}}") as kubelet:
        for number, port in enumerate(["1-1", "2-1", "2-2"], 1):
            machine.plug(port, serial=port)
            await kubelet.until(lambda number=number: len(healthy(kubelet)) == number)


async def test_a_directory_that_appears_later_and_a_burst(machine, root):
    async with served(machine, root, "{paths: ['/dev/late/*/n[^x]*']}") as kubelet:
        await asyncio.to_thread(machine.touch, *(f"/dev/late/{n % 7}/n{n}" for n in range(200)))
        await kubelet.until(lambda: len(healthy(kubelet)) == 200)
        machine.path("/dev/late").rename(machine.path("/dev/gone"))
        await kubelet.until(lambda: not healthy(kubelet))


async def test_a_link_follows_its_target(machine, root):
    machine.link("/dev/serial/by-id/stick", "../../ttyUSB0")
    async with served(machine, root, "{paths: /dev/serial/by-id/stick}") as kubelet:
        machine.touch("/dev/ttyUSB0")
        await kubelet.until(lambda: healthy(kubelet))
        machine.path("/dev/ttyUSB0").unlink()
        await kubelet.until(lambda: not healthy(kubelet))


async def test_a_uevent_shows_what_touches_no_file_in_dev(machine, root, kernel):
    machine.insert("0000:01:00.0", "10de:2204", "vfio-pci", iommu_group=7)
    machine.insert("0000:01:00.1", "10de:1aef", iommu_group=7)
    async with served(machine, root, "{pci: {vendor: 10de, device: 2204}}") as kubelet:
        await kubelet.until(lambda: healthy(kubelet))
        for driver, expected in ("snd_hda_intel", 0), (None, 1):
            machine.bind("0000:01:00.1", driver)
            kernel.send(b"bind@/devices/x\0ACTION=bind\0SUBSYSTEM=pci\0")
            await kubelet.until(lambda expected=expected: len(healthy(kubelet)) == expected)


async def test_other_subsystems_cause_no_scan(kernel):
    cues = []
    with events.on_uevents(events.open_uevents(), ["usb"], lambda: cues.append(1)):
        for subsystem in b"net", b"usb-serial", b"\xff", b"usb":
            kernel.send(b"add@/x\0SUBSYSTEM=%b\0" % subsystem)
        assert await eventually(lambda: cues) == [1]


async def test_files_are_still_watched_where_netlink_is_forbidden(machine, monkeypatch, caplog):
    def forbidden():
        raise OSError(errno.EAFNOSUPPORT, "Address family not supported")

    monkeypatch.setattr(events, "open_uevents", forbidden)
    async with aclosing(machine.driver(resource("{usb: {vendor: 0403}}")).changes()) as changes, asyncio.timeout(20):
        await anext(changes)
        machine.plug("1-1")
        await anext(changes)
    assert "cannot hear the kernel's uevents" in caplog.text


async def test_lost_uevents_mean_that_anything_has_changed(machine, kernel, monkeypatch):
    def overflow(*_):
        monkeypatch.setattr(socket.socket, "recv", recv)
        raise OSError(errno.ENOBUFS, "No buffer space available")

    recv, uevent = socket.socket.recv, b"add@/devices/x\0ACTION=add\0DEVPATH=/devices/x\0SUBSYSTEM=usb\0"
    async with aclosing(linux.detailed_changes(machine.root, subsystems=["usb"])) as changes, asyncio.timeout(20):
        assert await anext(changes) is None
        kernel.send(uevent)
        assert await anext(changes) == {linux.Change(path="/sys/devices/x", subsystem="usb", action="add")}
        listener = events.open_uevents()
        monkeypatch.setattr(
            socket.socket, "recv", lambda own, *rest: (overflow if own is listener else recv)(own, *rest)
        )
        kernel.send(uevent)
        assert await anext(changes) is None
