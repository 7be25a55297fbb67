import json
import os
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from kubeplug.cli.main import main
from kubeplug.testing import Machine
from tests.drivers.amd.machines import MI300X, AmdMachine
from tests.support.processes import KUBEPLUG


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "host")


def run_kubeplug(*arguments):
    return subprocess.run([*KUBEPLUG, *arguments], capture_output=True, text=True, check=False)


def suggested(machine):
    """Returns the text, once `validate --strict` has accepted it."""
    result = CliRunner().invoke(main, ["suggest", "--host-root", str(machine.root)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (config := machine.root.parent / "config.yaml").write_bytes(result.stdout_bytes)
    checked = run_kubeplug("validate", "--strict", config)
    assert checked.returncode == 0, checked.stdout + result.stdout
    return result.stdout


def served(machine):
    config = machine.root.parent / "config.yaml"
    listing = run_kubeplug("devices", "--config", config, "--host-root", machine.root, "-o", "json").stdout
    found = {}
    for device in json.loads(listing)["devices"]:
        found.setdefault(device["resource"], []).extend(node["hostPath"] for node in device["nodes"])
    return found


def files(machine):
    return {path: path.lstat().st_mtime_ns for path in machine.root.rglob("*")}


def test_each_stick_and_camera_gets_a_resource_that_finds_only_it(machine):
    machine.plug("1-1", "10c4:ea60", "ab12cd34ef", [("tty", "ttyUSB0")], product="Sonoff Zigbee 3.0 USB Dongle")
    machine.plug("1-2", "10c4:ea60", "0001", [("tty", "ttyUSB1")], product="Z-Stick 7")
    machine.plug("1-3", "0403:6001", None, [("tty", "ttyUSB2")], product="x\n- name: disk\u2028drivers: \x1b[2J")
    machine.plug("1-4", "0403:6001", "A*", [("tty", "ttyUSB3")])
    machine.plug("2-1", "046d:0825", "1e10", [("video4linux", "video2"), ("video4linux", "video3")])
    machine.plug("2-2", "0781:5567", "disk", [("block", "sda")])
    machine.plug("2-3", "046d:c31c", None, [("input", "input/event3"), ("hidraw", "hidraw0")])
    machine.plug("2-4", "1a6e:089a", devnum=9)
    machine.touch("/dev/kvm")
    before, text = files(machine), suggested(machine)
    assert files(machine) == before
    assert served(machine) == {
        "devic.es/zigbee": ["/dev/ttyUSB0"],
        "devic.es/zwave": ["/dev/ttyUSB1"],
        "devic.es/serial-port": ["/dev/ttyUSB2"],
        "devic.es/serial-port-2": ["/dev/ttyUSB3"],
        "devic.es/camera": ["/dev/video2", "/dev/video3"],
        "devic.es/coral": ["/dev/bus/usb/002/009"],
        "devic.es/kvm": ["/dev/kvm"],
    }
    assert "# Sonoff Zigbee 3.0 USB Dongle (10c4:ea60 on port 1-1)" in text
    assert 'serial: "1e10"' in text
    assert text.replace("\n", "").isprintable()


def test_each_vendors_cards_get_its_driver_and_other_gpus_their_render_node(machine):
    cards = [
        ("8086:46a6", "i915", "030000"),
        ("1002:740f", "amdgpu", "120000"),
        ("10de:2204", None, "030200"),
        ("10de:1c82", "nouveau", "030000"),
        ("8086:7d1d", "intel_vpu", "120000"),
        ("8086:56a0", "vfio-pci", "030000"),
        ("8086:15bc", "e1000e", "020000"),
    ]
    for number, (ids, driver, pci_class) in enumerate(cards):
        machine.insert(f"0000:0{number}:00.0", ids, driver, pci_class=pci_class, iommu_group=number)
    for number in 0, 1, 3:
        machine.add_drm(f"0000:0{number}:00.0", number, 128 + number)
    text = suggested(machine)
    assert yaml.safe_load(text) == {
        "drivers": [{"use": name} for name in ("intel", "amd", "nvidia", "intel-npu")],
        "devices": [{"name": "render", "groups": [{"count": 4, "paths": ["/dev/dri/renderD131"]}]}],
    }
    assert "# - 8086:56a0 at 0000:05:00.0 is bound to VFIO" in text


def test_an_empty_machine_gets_a_valid_config_and_what_is_unreadable_is_named(machine):
    directory = machine.plug("1-1", nodes=[("tty", "ttyUSB0")])
    os.mkdir(machine.path(f"{directory}/serial"))
    text = suggested(machine)
    assert "No device was found" in text
    assert "# - cannot read" in text


def test_amd_cards_in_different_modes_get_the_strategy_that_serves_them(machine):
    host = AmdMachine(machine, links=False)
    host.add(MI300X)
    assert "mixed" not in suggested(machine)
    host.add(MI300X, mode=("DPX", "NPS1"))
    assert "Pods ask for amd.com/dpx_nps1 or amd.com/spx_nps1" in suggested(machine)
    assert set(served(machine)) == {"amd.com/dpx_nps1", "amd.com/spx_nps1"}


def test_an_npu_is_suggested_before_its_driver_loads_and_if_it_is_newer_than_kubeplug(machine):
    machine.insert("0000:00:0b.0", "8086:7d1d", pci_class="12")
    assert yaml.safe_load(suggested(machine)) == {"drivers": [{"use": "intel-npu"}]}
    machine.insert("0000:00:0c.0", "8086:1234", "intel_vpu", pci_class="12")
    machine.add_node("0000:00:0c.0", "accel", "accel/accel0", (261, 0))
    suggested(machine)
    assert served(machine) == {"npu.intel.com/accel": ["/dev/accel/accel0"]}


def test_vfs_with_an_interface_and_those_under_vfio_are_different_resources(machine):
    machine.insert(pf := "0000:41:00.0", "8086:1593", "ice", pci_class="02")
    *_, last = machine.add_virtual_functions(pf, 3, "8086:1889", "iavf")
    machine.bind(last, "vfio-pci")
    assert "2 iavf VFs of" in suggested(machine)
    assert {name: len(nodes) for name, nodes in served(machine).items()} == {
        "intel.com/sriov": 0,
        "intel.com/sriov_2": 2,
    }
