"""What the drivers of GPUs and NICs store, and the files of other programs that they read."""

import os
import struct
from functools import cache

from kubeplug import Device, Grant, linux, testing
from kubeplug.drivers.drm.wedges import Wedges
from kubeplug.drivers.net.routes import find_routes
from kubeplug.drivers.nvidia import intervals
from kubeplug.drivers.nvidia.cdi.specs import Inspection, parse_spec
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.installation.loader import Tree
from kubeplug.drivers.nvidia.mps.planned import PlannedRoots
from kubeplug.drivers.nvidia.mps.root import MpsRoot, Plan, State
from kubeplug.drivers.nvidia.options import Flags
from kubeplug.model.validation import device_problem
from tests.drivers.sriov import machine as sriov
from tests.drivers.sriov.test_moves import RESOURCES, move
from tests.fuzz.parser import files, parser, written

(_WEDGE,) = files("tests/drivers/drm/wedge-1.json")
_SAMPLE_BOOT, _SAMPLE_INODE = b"3f0c6f0e-5c1b-4a55-9d5e-0d2f3f1f7a11", b"21345"
_GPU = "0000:00:02.0"
_ROUTES = {
    "route": "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\n"
    "eno1\t00000000\t010200C0\t0003\t0\t0\t0\t00000000\t0\t0\t0\n",
    "ipv6_route": f"{0:032x} 00 {0:032x} 00 fe80{1:028x} 00000400 00000001 00000000 00000003     eno1\n",
    "dev": "Inter-|   Receive\n face |bytes\n  eno1: 1 2\n   ib0: 3 4\n",
}
_NVIDIA_SPEC = """
cdiVersion: 0.5.0
kind: nvidia.com/gpu
containerEdits:
  deviceNodes: [{path: /dev/nvidiactl, hostPath: /dev/nvidiactl, major: 195, minor: 255}]
  mounts: [{hostPath: /usr/lib/libcuda.so.550.54.15, containerPath: /usr/lib/libcuda.so.550.54.15}]
  hooks: [{hookName: createContainer, path: /usr/bin/nvidia-cdi-hook}]
devices: [{name: GPU-a, containerEdits: {deviceNodes: [{path: /dev/nvidia0, major: 195, minor: 0}]}}]
"""
_LIBRARY = "libnvidia-ml.so.1"
_LOADER_CACHE = (
    struct.pack("=20sI24x", b"glibc-ld.so.cache1.1", 1)
    + struct.pack("=4xII12x", 72, 72 + len(_LIBRARY) + 1)
    + f"{_LIBRARY}\0/opt/{_LIBRARY}\0".encode()
)


@cache
def _gpu_machine(directory):
    machine = testing.Machine(directory / "host")
    machine.insert(_GPU, "8086:56a0", "xe", pci_class="03")
    machine.add_drm(_GPU)
    machine.touch("/dev/nvidiactl", "/dev/nvidia0", "/usr/lib/libcuda.so.550.54.15", "/usr/bin/nvidia-cdi-hook")
    machine.touch("/run/nvidia/mps/.kubeplug/keeper.lock")
    return machine


@cache
def _nic_machine(directory):
    """Its one VF has moved into a pod, so only the record says what that is."""
    machine = sriov.Machine(directory / "host")
    machine.add_uplink()
    machine.add_nic("41", "ib0", 1, link_type="infiniband")
    machine.add_rdma("0000:41:10.0", "mlx5_2", 2)
    move(machine)
    return machine


@parser("gpus.wedge", [_WEDGE], refusal=())
def wedge(content, directory):
    machine = _gpu_machine(directory)
    inode = machine.path(f"/sys/devices/pci0000:00/{_GPU}/drm/card0").stat().st_ino
    content = content.replace(_SAMPLE_BOOT, linux.boot_id().encode()).replace(_SAMPLE_INODE, str(inode).encode())
    return Wedges(machine.root, written(directory / "wedged" / f"{_GPU}.json", content).parent).of(_GPU)


@parser("gpus.intervals", files("tests/drivers/nvidia/intervals-format-1.json"), words=["Long"], refusal=())
def earlier_intervals(content, directory):
    written(directory / "intervals.json", content)
    return intervals._earlier(Grant(devices=[Device(id="GPU-a", resource="nvidia.com/gpu")], directory=directory))


def _mps_file(kind, content, directory):
    root = MpsRoot(directory)
    written(root.file(kind), content)
    root.write(found := root.read(kind))
    assert root.read(kind) == found
    return found


@parser("gpus.mps-plan", files("tests/drivers/nvidia/mps-plan-1.json"))
def mps_plan(content, directory):
    return _mps_file(Plan, content, directory)


@parser("gpus.mps-state", files("tests/drivers/nvidia/mps-state-1.json"))
def mps_state(content, directory):
    return _mps_file(State, content, directory)


@parser("gpus.mps-roots", files("tests/drivers/nvidia/mps-roots-1.json"), refusal=())
def mps_roots(content, directory):
    """It only reads: handing a root back would write wherever the input says."""
    host, state = HostFiles(_gpu_machine(directory).root, Flags()), directory / "state"
    written(state / "mps-roots.json", content)
    roots = PlannedRoots(host, state, directory / "current")
    roots.read_states()
    roots.problem("GPU-a")
    return roots.former


@parser("gpus.cdi", [_NVIDIA_SPEC], words=["startContainer"], refusal=())
def nvidia_spec(content, directory):
    inspection = Inspection(HostFiles(_gpu_machine(directory).root, Flags()))
    spec = parse_spec(directory / "nvidia.yaml", content)
    return spec and [inspection.outdated(spec, name) for name in spec.devices]


@parser("gpus.loader-cache", [_LOADER_CACHE], refusal=())
def loader_cache(content, directory):
    written(directory / "etc/ld.so.cache", content)
    return [path for path in Tree(directory).library_paths(_LIBRARY) if path.parts[1:2] == ("opt",)]


@parser("gpus.loader-config", ["# A comment\n/opt/lib\ninclude ld.so.c* /etc/ld.so.conf.d/*.conf\n"], refusal=())
def loader_config(content, directory):
    written(directory / "etc/ld.so.conf", content)
    return [path for path in Tree(directory).library_paths(_LIBRARY) if path.parts[1:2] == ("opt",)]


@parser("nics.functions", files("tests/drivers/sriov/functions-1.json"), refusal=())
def functions(content, directory):
    state = written(directory / "state" / "functions.json", content).parent
    scan = sriov.Scan(_nic_machine(directory).driver(*RESOURCES, state_directory=state))
    return [device for device in scan.devices if device.resource == "intel.com/ib" and not device_problem(device)]


@parser("nics.routes", [bytes([index]) + text.encode() for index, text in enumerate(_ROUTES.values())], refusal=())
def routes(content, directory):
    """The first byte picks the file."""
    machine = _nic_machine(directory)
    for index, (name, text) in enumerate(_ROUTES.items()):
        is_picked = index == sum(content[:1]) % len(_ROUTES)
        machine.write(f"/proc/1/net/{name}", os.fsdecode(content[1:]) if is_picked else text)
    found = find_routes(linux.Sysfs(machine.root))
    return found and [str(uplink) for uplink in found.uplinks]
