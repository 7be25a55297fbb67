"""One config for every node: a driver whose hardware is absent is idle and ready, and loads no vendor's library."""

import json
import shutil
import subprocess
import sys

import pytest

from kubeplug.testing import Machine
from tests.drivers.nvidia import standin

CONFIG = """
drivers: [intel, intel-npu, amd, nvidia]
devices: [{name: fuse, groups: [{paths: [/dev/fuse]}]}]
"""
REPORTS_LIBRARIES = """
import atexit, pathlib, sys
from kubeplug.cli.main import main
maps = pathlib.Path("/proc/self/maps")
atexit.register(lambda: print("pynvml" in sys.modules or "libnvidia" in maps.read_text(), file=sys.stderr))
main()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return standin.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def machine(tmp_path, library):
    """A node with the fleet's image, which has NVML, and no GPU."""
    machine = Machine(tmp_path / "host")
    machine.insert("0000:00:1f.6", "8086:15bc", "e1000e")
    machine.touch("/dev/fuse", "/usr/lib64/x")
    shutil.copy(library, machine.path("/usr/lib64"))
    (tmp_path / "config.yaml").write_text(CONFIG)
    return machine


def devices(machine, *flags):
    config = machine.root.parent / "config.yaml"
    command = [sys.executable, "-c", REPORTS_LIBRARIES, "devices", "--config", config, "--host-root", machine.root]
    result = subprocess.run([*command, "-o", "json", *flags], capture_output=True, text=True, check=False)
    return result.returncode, json.loads(result.stdout), result.stderr.split()[-1] == "True"


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_a_node_without_the_hardware_serves_the_rest(machine, api):
    status, listing, has_loaded = devices(machine, "--api", api)
    assert (status, has_loaded, listing["labels"]) == (0, False, {})
    assert [device["resource"] for device in listing["devices"]] == ["devic.es/fuse"]
    assert any("this node has no NVIDIA GPU" in note for note in listing["notes"])


def test_a_gpu_for_virtual_machines_needs_no_nvml_and_one_without_a_driver_is_waited_for(machine):
    machine.insert("0000:01:00.0", "10de:2204", "vfio-pci", pci_class="030000", iommu_group=1)
    status, listing, has_loaded = devices(machine)
    assert (status, has_loaded) == (0, False)
    assert any("bound to vfio-pci (0000:01:00.0)" in note for note in listing["notes"])
    machine.bind("0000:01:00.0", None)
    status, listing, has_loaded = devices(machine)
    assert (status, has_loaded) == (1, True)
    assert any("waiting for the NVIDIA driver" in note for note in listing["notes"])
