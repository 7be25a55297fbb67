"""A reload sets a second instance up beside the first. It must give each stick the ID that it had."""

import shutil
from pathlib import Path

import pytest

from tests.drivers.host.machine import Scan, resource

STICKS = resource("{each: true, usb: {vendor: 0403, node: tty}}")


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def instance(machine, state):
    def instance():
        driver = machine.driver(STICKS)
        driver.state_directory = state
        return driver

    return instance


def plug_twin(machine, number):
    machine.plug(f"1-{number}", serial="A50285BI", nodes=[("tty", f"ttyUSB{number}")])


@pytest.mark.parametrize("change", ["the twin came later", "the twin has gone"])
async def test_a_reload_renames_no_stick(machine, instance, change):
    plug_twin(machine, 1)
    if change == "the twin has gone":
        plug_twin(machine, 2)
    old, new, newest = (instance() for _ in range(3))
    await old.__aenter__()
    Scan(old)
    if change == "the twin has gone":
        machine.unplug("1-2")
    else:
        plug_twin(machine, 2)
    before = Scan(old).host_paths
    for leaving, coming in (old, new), (new, newest):
        await coming.__aenter__()
        assert Scan(coming).host_paths == before
        await leaving.__aexit__(None, None, None)
    await newest.__aexit__(None, None, None)


def test_two_instances_that_overlap_agree_on_a_stick_that_only_one_saw_alone(machine, instance):
    old, new = Scan(instance()), Scan(instance())
    plug_twin(machine, 1)
    held = old.again().only.id
    plug_twin(machine, 2)
    assert new.again().host_paths[held] == ["/dev/ttyUSB1"]


def test_a_file_of_format_1_opens_and_is_not_written_at_rest(machine, instance, state):
    state.mkdir()
    stored = Path(shutil.copy(Path(__file__).with_name("usb-serials-1.json"), state / "usb-serials.json"))
    plug_twin(machine, 2)
    assert Scan(instance()).only.id.startswith("usb-port-2-")
    plug_twin(machine, 1)
    assert Scan(instance()).host_paths["usb-0403-A50285BI"] == ["/dev/ttyUSB1"]
    inode = stored.stat().st_ino
    assert Scan(instance()).again().devices
    assert stored.stat().st_ino == inode


def test_a_file_of_format_1_with_ports_opens_and_is_not_written_at_rest(machine, instance, state):
    state.mkdir()
    stored = Path(shutil.copy(Path(__file__).with_name("usb-serials-1-ports.json"), state / "usb-serials.json"))
    inode = stored.stat().st_ino
    machine.plug("1-1", "0403:6015", serial="LOADED", nodes=[("tty", "ttyUSB0")])
    assert Scan(instance()).only.id == "usb-0403-A50285BI"
    assert stored.stat().st_ino == inode


@pytest.mark.parametrize("problem", ["is unreadable", "cannot write"])
def test_a_bad_file_is_reported_once_and_the_instance_still_remembers(machine, instance, state, problem, caplog):
    if problem == "cannot write":
        state.touch()
    else:
        state.mkdir()
        (state / "usb-serials.json").write_text("{")
    plug_twin(machine, 1)
    scan = Scan(instance())
    plug_twin(machine, 2)
    assert scan.again().host_paths[scan.only.id] == ["/dev/ttyUSB1"]
    assert caplog.text.count(problem) == 1
