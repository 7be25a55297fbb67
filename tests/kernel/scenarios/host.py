"""Plugs and unbinds hardware under the host driver."""

import asyncio
import json
import logging
import os
from pathlib import Path

from click.testing import CliRunner

from kubeplug.cli.main import main as command
from kubeplug.config.drivers import load_drivers
from kubeplug.config.settings import Flags, load_settings
from kubeplug.drivers.host.catalog import list_hardware
from tests.kernel.scenarios.common import eventually, healthy, qmp, report, running_kubelet, serving
from tests.snapshot.comparison import devices_on_both

STICK, CARD, DISK, KEYS, TTY = (f"lab.test/{name}" for name in ("stick", "card", "disk", "keys", "tty"))
DEVICES = [
    "{name: stick, groups: {each: true, usb: {vendor: 0403, product: 6001, node: tty, mountPath: /dev/stick}}}",
    "{name: card, groups: {pci: {vendor: 1234, device: 11e8, driver: vfio-pci}}}",
    "{name: disk, groups: {usb: {serial: LAB-DISK, node: block}}}",
    "{name: keys, groups: {usb: {port: 1-3, node: [input, hidraw]}}}",
    "{name: tty, groups: {paths: /dev/ttyUSB*}}",
]
VFIO = Path("/sys/bus/pci/drivers/vfio-pci")


def hardware_behind(node):
    """Asks the kernel by the node's number, which is not the way that the driver came."""
    number = os.stat(node).st_rdev
    directory = Path(f"/sys/dev/char/{os.major(number)}:{os.minor(number)}").resolve()
    return next((parent / "serial").read_text().strip() for parent in directory.parents if (parent / "serial").exists())


async def grants(kubelet, resource):
    plugin = await kubelet.plugin(resource)
    numa = {device.id: [node.id for node in device.topology.nodes] for device in plugin.lists[-1].devices}
    replies = {id: await plugin.allocate(id) for id, health in plugin.health.items() if health == "Healthy"}
    return {
        id: {
            "nodes": {node.container_path: os.path.realpath(node.host_path) for node in reply.devices},
            "env": dict(reply.envs),
            "numa": numa[id],
        }
        for id, reply in replies.items()
    }


def hardware(inventory):
    devices = inventory.snapshot.value.devices
    return {name: [each.hardware for each in devices if each.resource == name] for name in (STICK, TTY, CARD)}


async def until_healthy(kubelet, resource, count):
    await eventually(lambda: len(healthy(kubelet, resource)) == count)


async def report_sticks(step, kubelet):
    sticks = await grants(kubelet, STICK)
    paths = {id: grant["nodes"]["/dev/stick"] for id, grant in sticks.items()}
    report(step, **{id: [path, hardware_behind(path)] for id, path in paths.items()})


async def replug(kubelet):
    await report_sticks("before", kubelet)
    kubelet.held[STICK] = list(kubelet.live(STICK).health)
    for left, adapter in (1, "a"), (0, "b"):
        await qmp("device_del", id=adapter)
        await until_healthy(kubelet, STICK, left)
    report("unplugged", **kubelet.live(STICK).health)
    # In the other order, and each in the other's port.
    for count, adapter, serial, port in (1, "b", "LAB-B", "1"), (2, "a", "LAB-A", "2.1"):
        await qmp("chardev-add", id=f"new-{adapter}", backend={"type": "null", "data": {}})
        place = {"chardev": f"new-{adapter}", "serial": serial, "port": port, "always-plugged": True}
        await qmp("device_add", driver="usb-serial", id=adapter, **place)
        await until_healthy(kubelet, STICK, count)
    await report_sticks("after", kubelet)


async def rebind(kubelet, inventory):
    def addresses():
        return {device.id: device.edits.env for device in inventory.snapshot.value.devices if device.resource == CARD}

    async def change(step, action, address, noticed):
        nodes = sorted(os.listdir("/dev/vfio"))
        action(address)
        await eventually(noticed)
        untouched = nodes == sorted(os.listdir("/dev/vfio"))
        report(step, cards=await grants(kubelet, CARD), notes=inventory.snapshot.value.notes, dev_untouched=untouched)

    def count_is(expected):
        return lambda: len(healthy(kubelet, CARD)) == expected

    whole, unbind, bind = addresses(), (VFIO / "unbind").write_text, (VFIO / "bind").write_text
    report("bound", cards=await grants(kubelet, CARD))
    await change("one unbound", unbind, "0000:00:05.1", lambda: addresses() != whole)
    await change("both unbound", unbind, "0000:00:05.0", count_is(1))
    bind("0000:00:05.1")
    await change("rebound", bind, "0000:00:05.0", lambda: addresses() == whole and count_is(2)())


def compare_with_snapshot(directory):
    def run(*arguments):
        return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)

    # The disk goes by its vendor, since its serial is replaced.
    flags = [f"--device={section.replace('serial: LAB-DISK', 'vendor: 46f4')}" for section in DEVICES]
    real, copy = devices_on_both(run, "/", directory, *flags)
    text = (directory / "machine.json").read_text()
    report("snapshot", real=real, copy=copy, unreadable=json.loads(text)["unreadable"], has_serial="LAB-" in text)


def main(root):
    handlers = logging.root.handlers.copy()
    compare_with_snapshot(root)
    logging.root.handlers = handlers  # The command's own writes to a stream that is now closed.
    logging.root.setLevel(logging.INFO)
    asyncio.run(plug_and_unbind(root))


async def plug_and_unbind(root):
    ((driver, _),) = load_drivers(load_settings(Flags(drivers=["host"], devices=DEVICES, domain="lab.test"))).drivers
    async with running_kubelet(root) as kubelet, serving(kubelet, driver) as (inventory,):
        await eventually(lambda: all(map(kubelet.live, (STICK, CARD, DISK, KEYS))))
        report("others", disk=await grants(kubelet, DISK), keys=await grants(kubelet, KEYS))
        report("catalog", **{entry.location: entry.nodes for entry in list_hardware(Path("/"))})
        by_path = [device.attributes for device in inventory.snapshot.value.devices if device.resource == TTY]
        report("by path", **{found["path"]: [found["serial"], hardware_behind(found["path"])] for found in by_path})
        report("hardware", **hardware(inventory))
        await replug(kubelet)
        await eventually(lambda: len(hardware(inventory)[TTY]) == 2)
        report("hardware after", **hardware(inventory))
        await rebind(kubelet, inventory)
