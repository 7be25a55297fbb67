"""An Xid or a recovery lists only that GPU again, and the updates agree with a discovery."""

import copy
import random

import pytest

from kubeplug import Device, Updater
from kubeplug.drivers.nvidia import Nvidia
from tests.drivers.following import following
from tests.drivers.nvidia.standin import GPU_IS_LOST, gpu_uuid, mig_uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy

CONFIG = {
    "flags": {"migStrategy": "mixed"},
    "health": {"probeInterval": 0.01, "recoveryDelay": 0},
    "sharing": {"timeSlicing": {"resources": [{"name": "gpu", "replicas": 2, "devices": 1, "rename": "shared"}]}},
}


@pytest.fixture
def driver(machine, configure, tmp_path):
    machine.add_gpus(3).partition(2, "1g.5gb", "3g.20gb")
    driver = configure(CONFIG)
    driver.state_directory = tmp_path / "state"
    return driver


def discover(driver):
    """Discovers on a copy, so that the driver learns nothing from it. It waits for nothing once it is running."""
    (other := copy.copy(driver))._updater = Updater()

    async def collect():
        return [finding async for finding in Nvidia.discover(other)]

    with pytest.raises(StopIteration) as end:
        collect().send(None)
    return end.value.value


def messages(driver, gpu):
    own = [each for each in discover(driver) if isinstance(each, Device) and gpu_uuid(gpu) in each.hardware[0]]
    return " ".join(device.message for device in own)


@pytest.mark.parametrize(("seed", "may_be_lost"), [(0, False), (1, False), (2, True)])
async def test_updates_agree_with_a_discovery(machine, driver, seed, may_be_lost):
    async def until(text, is_shown):
        await eventually(lambda: (text in messages(driver, gpu)) == is_shown, explain=lambda: messages(driver, gpu))
        await followed.agrees_with(lambda: discover(driver))

    rng = random.Random(seed)
    async with following(driver, yields_at_first=False) as followed:
        for _ in range(25):
            gpu = rng.randrange(3)
            match rng.choice(["xid", "xid", "recovery", "memory", "lost" if may_be_lost else "memory"]):
                case "xid":
                    machine.set(gpu, recovery_action=1)
                    machine.xid(gpu, 119, *rng.choice([[], [1], [2]] if gpu == 2 else [[]]))
                    await until("Xid 119", True)
                case "recovery":
                    machine.set(gpu, recovery_action=0, retirement_pending=0)
                    await until("GPU", False)
                case "memory":
                    machine.set(gpu, recovery_action=None, retirement_pending=(is_pending := rng.randrange(2)))
                    await until("bad memory", bool(is_pending))
                case "lost":
                    for fault in GPU_IS_LOST, None:
                        machine.set(gpu, fault=fault)
                        await until("NVML reports", bool(fault))
        assert bool(followed.discoveries) == may_be_lost


async def test_an_xid_lists_only_its_gpus_devices_again(machine, driver, monkeypatch):
    judged, judge = set(), Nvidia._judged
    async with following(driver, yields_at_first=False) as followed:
        monkeypatch.setattr(Nvidia, "_judged", lambda *arguments: judged.add(arguments[1].uuid) or judge(*arguments))
        machine.xid(2, 119)
        await eventually(lambda: any(device.health != "Healthy" for device in followed.snapshot.devices))
        told = {device.id for item in followed.items for device in item.devices}
        assert judged == told == {mig_uuid(2, 0), mig_uuid(2, 1)}
        assert followed.discoveries == 0
