"""An event places only one PF's functions again, and the updates agree with a discovery."""

import random

import pytest

from kubeplug.drivers import polling
from kubeplug.drivers.sriov import links
from tests.drivers.following import following, reads, send_uevent
from tests.drivers.sriov.machine import resource
from tests.support.waiting import eventually

pytestmark = [pytest.mark.racy, pytest.mark.usefixtures("kernel")]

RESOURCES = (
    resource({"pfNames": ["a#0-1"]}, "first"),
    resource({"devices": ["1889"], "drivers": ["iavf", "vfio-pci"]}, "rest"),
    resource({"devices": ["1889"], "drivers": ["mlx5_core"]}, "elsewhere"),
)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(polling, "POLL_INTERVAL", 0.005)
    monkeypatch.setattr(links, "SETTLING", 0.02)


def rebind(machine, kernel, address, driver):
    """Changes only the link, as no file that inotify hears of changes in a real sysfs."""
    (link := machine.path(f"{machine._directory(address)}/driver")).unlink(missing_ok=True)
    if driver:
        link.symlink_to(f"/sys/bus/pci/drivers/{driver}")
    send_uevent(kernel, "bind" if driver else "unbind", "pci", machine._directory(address))


@pytest.mark.parametrize("seed", range(3))
async def test_updates_agree_with_a_discovery(machine, kernel, seed):
    rng = random.Random(seed)
    vfs = {
        f"{pf}v{n}": vf for bus, pf in (("41", "a"), ("81", "b")) for n, vf in enumerate(machine.add_nic(bus, pf, 3))
    }
    machine.join_iommu_group(vfs["bv0"], 0)  # With av0.
    machine.touch("/dev/vfio/vfio", *(f"/dev/vfio/{group}" for group in range(6)))
    async with following(machine.driver(*RESOURCES)) as followed:
        for _ in range(steps := 40):
            name = rng.choice([*vfs, "av0", "bv0"])
            match rng.choice(["cable", "cable", "bind", "bind", "bind", "move", "move", "route"]):
                case "cable":
                    machine.set_carrier(name[0], rng.random() < 0.5)
                case "bind":
                    rebind(machine, kernel, vfs[name], rng.choice(["iavf", "vfio-pci", "vfio-pci", "other", None]))
                case "move" if machine.path(f"/sys/class/net/{name}").exists():
                    directory = machine._directory(name)
                    machine.set_default_route(ipv4="eno1")
                    machine.unplug(name)
                    send_uevent(kernel, "remove", "net", directory)
                case "move":
                    send_uevent(kernel, "add", "net", machine.add_net_interface(vfs[name], name))
                case "route" if machine.path(f"/sys/class/net/{name}").exists():
                    machine.set_default_route(ipv4=name)
                    send_uevent(kernel, "add", "net", "/sys/devices/virtual/net/veth0")
            await followed.agrees_with(machine.driver(*RESOURCES).discover)
        assert followed.discoveries < steps / 3


@pytest.mark.parametrize("event", ["cable", "uevent"])
async def test_an_event_reads_nothing_of_another_pf(machine, kernel, event):
    vfs = machine.add_nic("41", "a", 3)
    machine.add_nic("81", "b", 3)
    async with following(machine.driver(*RESOURCES)) as followed:
        with reads(["open", "listdir"]) as paths:
            if event == "cable":
                machine.set_carrier("a", False)
            else:
                rebind(machine, kernel, vfs[2], None)
            await eventually(lambda: any(item.devices or item.gone for item in followed.items))
        assert [path for path in paths if "0000:41:" in path]
        assert [path for path in paths if "0000:81:" in path or "/net/b" in path] == []
        told = [
            each for item in followed.items for each in (*(d.id for d in item.devices), *(id for _, id in item.gone))
        ]
        assert (told, followed.discoveries) == (vfs if event == "cable" else vfs[2:], 0)


async def test_a_pods_interface_costs_no_function_a_read(machine, kernel):
    machine.add_nic("41", "a", 3)
    async with following(machine.driver(*RESOURCES)) as followed:
        with reads(["open"]) as paths:
            send_uevent(kernel, "add", "net", machine.add_net_interface(None, "veth0"))
            await eventually(lambda: followed.items)
        assert [path for path in paths if "/sys/" in path] == []
        assert followed.discoveries == 0


async def test_a_new_function_prompts_a_discovery(machine, kernel):
    machine.add_nic("41", "a", 1)
    async with following(machine.driver(*RESOURCES)) as followed:
        send_uevent(kernel, "add", "pci", "/sys/devices/pci0000:41/0000:41:10.1")
        await eventually(lambda: followed.discoveries)
