import asyncio
import json
import socket
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import pytest

from kubeplug import linux
from kubeplug.drivers.drm import CardWatch
from kubeplug.linux import events
from kubeplug.testing import Machine
from tests.support.waiting import eventually

ADDRESS, OTHER = "0000:00:02.0", "0000:00:03.0"
DIRECTORY = f"/sys/devices/pci0000:00/{ADDRESS}"
WEDGED = "the kernel reports that it is wedged; it suggests rebind or bus-reset"


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path / "host")
    for number, address in enumerate([ADDRESS, OTHER]):
        machine.insert(address, "8086:46a6", "i915")
        machine.add_drm(address, number, 128 + number)
    return machine


def problem(watch, machine, address=ADDRESS):
    return watch.problem(linux.Sysfs(machine.root).pci_function(address))


@asynccontextmanager
async def kernel_of(watch, monkeypatch, directory=DIRECTORY):
    sender, receiver = socket.socketpair(type=socket.SOCK_DGRAM)
    with sender, receiver:
        monkeypatch.setattr(events, "open_uevents", lambda: receiver)
        async with aclosing(watch.changes()) as changes, asyncio.timeout(20):
            await anext(changes)

            async def send(*keys, action="change"):
                path = f"{directory.removeprefix('/sys')}/drm/card0"
                lines = [f"{action}@{path}", f"ACTION={action}", f"DEVPATH={path}", "SUBSYSTEM=drm", *keys, ""]
                sender.send("\0".join(lines).encode())
                await anext(changes)

            yield send


@pytest.mark.parametrize(("keys", "action"), [(["WEDGED=none"], "change"), (["ERROR=0"], "change"), ([], "add")])
@pytest.mark.parametrize("state", ["state", "a file/state", None])
async def test_a_wedged_card_is_sick_until_it_is_reset(machine, tmp_path, monkeypatch, keys, action, state):
    (tmp_path / "a file").touch()
    watch = CardWatch(machine.root, state and tmp_path / state)
    async with kernel_of(watch, monkeypatch) as send:
        await send("WEDGED=rebind,bus-reset")
        await eventually(lambda: problem(watch, machine) == WEDGED)
        await send("HOTPLUG=1")
        assert (problem(watch, machine), problem(watch, machine, OTHER)) == (WEDGED, None)
        await send(*keys, action=action)
        await eventually(lambda: problem(watch, machine) is None)


async def test_a_wedge_outlives_the_process_and_ends_with_a_rebind_that_nobody_heard(machine, tmp_path, monkeypatch):
    async with kernel_of(earlier := CardWatch(machine.root, tmp_path), monkeypatch) as send:
        await send("WEDGED=rebind,bus-reset")
        await eventually(lambda: problem(earlier, machine))
    assert problem(CardWatch(machine.root, tmp_path), machine) == WEDGED
    machine.path(f"{DIRECTORY}/drm/card0").rename(tmp_path / "keeps its inode")
    machine.add_drm(ADDRESS, 0, None)
    assert problem(CardWatch(machine.root, tmp_path), machine) is None


def test_a_wedge_of_format_1_opens_and_ends_with_its_boot(machine, tmp_path, caplog):
    stored = json.loads(Path(__file__).with_name("wedge-1.json").read_text())
    stored["inode"] = machine.path(stored["card"]).stat().st_ino
    (tmp_path / "wedged").mkdir()
    for content, expected in (stored | {"boot": linux.boot_id()}, WEDGED), (stored, None), ([], None):
        (tmp_path / f"wedged/{ADDRESS}.json").write_text(json.dumps(content))
        assert problem(CardWatch(machine.root, tmp_path), machine) == expected
    assert "is damaged" in caplog.text
    (path := tmp_path / f"wedged/{ADDRESS}.json").write_text(
        json.dumps(stored | {"boot": linux.boot_id(), "card": "\0"})
    )
    assert problem(CardWatch(machine.root, tmp_path), machine) is None
    assert not path.exists()


def test_a_card_off_the_bus_is_told_from_a_virtual_function_and_from_one_that_sleeps(machine):
    watch, config = CardWatch(machine.root, None), machine.path(f"{DIRECTORY}/config")
    config.write_bytes(b"\xff" * 4 + bytes(60))
    assert problem(watch, machine) is None
    config.write_bytes(b"\xff" * 64)
    assert "does not answer on the PCI bus" in problem(watch, machine)
    machine.write(f"{DIRECTORY}/power/runtime_status", "suspended\n")
    assert problem(watch, machine) is None
    machine.write(f"{DIRECTORY}/power/runtime_status", "error\n")
    assert "failed to suspend or wake it" in problem(watch, machine)


def test_a_hot_card_recovers_once_it_has_cooled(machine):
    watch, hot = CardWatch(machine.root, None), "its sensor junction has reached the critical 110 °C"
    machine.write(f"{DIRECTORY}/hwmon/hwmon3/temp2_crit", "110000\n")
    machine.write(f"{DIRECTORY}/hwmon/hwmon3/temp2_label", "junction\n")
    seen = []
    for reading in "109000", "110000", "106000", "104000", "109000", "²":
        machine.write(f"{DIRECTORY}/hwmon/hwmon3/temp2_input", reading)
        seen.append(problem(watch, machine))
    assert seen == [None, hot, hot, None, None, None]
