"""A card's uevent has only that card judged again, and the updates agree with a discovery."""

import random
from functools import partial

import pytest

from kubeplug import Api
from kubeplug.drivers.amd import Amd
from kubeplug.drivers.intel import Intel
from kubeplug.sharing import SharedResource, Sharing, TimeSlicing
from tests.drivers.amd.machines import MI300X, AmdMachine
from tests.drivers.following import following, reads, send_uevent
from tests.drivers.intel.machine import add_gpu
from tests.support.waiting import eventually

pytestmark = [pytest.mark.racy, pytest.mark.usefixtures("kernel")]

CARDS = "0000:11:00.0", "0000:21:00.0", "0000:31:00.0"


@pytest.fixture(params=["amd", "intel"])
def make(request, machine, tmp_path):
    """Makes a driver that shares the first card, and excludes the last."""
    host = AmdMachine(machine)
    for number, address in enumerate(CARDS):
        if request.param == "amd":
            host.add(MI300X, address, mode=("DPX", "NPS1"))
        else:
            add_gpu(machine, address, number)
    kind, name = (Amd, "gpu") if request.param == "amd" else (Intel, "i915")
    sharing = Sharing(TimeSlicing((SharedResource(name, 2, rename="shared", devices=1),)))

    def make(api=Api.DEVICE_PLUGIN):
        driver = kind(host_root=machine.root, sharing=sharing, exclude=CARDS[2:])
        driver.served_through, driver.state_directory = api, tmp_path / "state"
        return driver

    return make


def tell(machine, kernel, address, **keys):
    card = next(machine.path(f"{machine._directory(address)}/drm").glob("card*")).name
    send_uevent(kernel, "change", "drm", f"{machine._directory(address)}/drm/{card}", **keys)


@pytest.mark.parametrize("api", Api)
async def test_updates_agree_with_a_discovery(machine, kernel, make, api):
    rng, make, states = random.Random(api), partial(make, api), set()
    async with following(make()) as followed:
        for _ in range(30):
            address, told = rng.choice(CARDS), len(followed.items)
            machine.write(
                f"/sys/bus/pci/devices/{address}/power/runtime_status", rng.choice(["active"] * 2 + ["error"])
            )
            tell(machine, kernel, address, **rng.choice([{"WEDGED": "rebind"}, {"WEDGED": "none"}, {"HOTPLUG": 1}]))
            await eventually(lambda told=told: len(followed.items) > told)  # Only then is a wedge stored.
            await followed.agrees_with(make().discover)
            states.add(tuple(device.message for device in followed.snapshot.devices))
        assert len(states) > 3
        assert followed.discoveries == 0


async def test_a_cards_uevent_reads_nothing_of_another_card(machine, kernel, make):
    async with following(make()) as followed:
        with reads() as paths:
            tell(machine, kernel, CARDS[1], WEDGED="rebind")
            await eventually(lambda: any(device.health != "Healthy" for device in followed.snapshot.devices))
        assert [path for path in paths if CARDS[1] in path]
        assert [path for path in paths if CARDS[0] in path or CARDS[2] in path or "kfd" in path] == []
        told = {device.hardware[0].split("/")[1] for item in followed.items for device in item.devices}
        assert (told, followed.discoveries) == ({CARDS[1]}, 0)


async def test_a_card_that_comes_prompts_a_discovery(machine, kernel, make):
    async with following(make()) as followed:
        send_uevent(kernel, "add", "drm", f"{machine._directory(CARDS[0])}/drm/card9")
        await eventually(lambda: followed.discoveries)
