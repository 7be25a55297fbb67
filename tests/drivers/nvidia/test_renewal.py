"""A spec that no longer fits the node is renewed or named, and a device that cannot be granted is not offered."""

import json
import os
import subprocess

import pytest

from kubeplug import Api, Device, Health
from kubeplug.drivers.nvidia.cdi.ctk import Ctk
from kubeplug.drivers.nvidia.cdi.specs import Inspection, parse_spec
from kubeplug.drivers.nvidia.cdi.toolkit import ContainerToolkit
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.options import Flags
from kubeplug.wire.rpc import RpcError
from tests.drivers.nvidia import standin_ctk
from tests.drivers.nvidia.installed import (
    CDI,
    VERSION,
    cdi_names,
    character_device,
    ctk_calls,
    defined,
    host_paths,
    install,
    install_libraries,
    put,
    spec,
)
from tests.drivers.nvidia.standin import GPU_IS_LOST, gpu_uuid, mig_uuid
from tests.support.clock import pass_time
from tests.support.processes import KUBEPLUG
from tests.support.waiting import eventually

G0, G1, G2 = map(gpu_uuid, range(3))
PROBING = f"{CDI}\nhealth: {{probeInterval: 0.05}}"


def upgrade(machine, keep_old=False):
    content = (machine.root / f"usr/lib64/libcuda.so.{VERSION}").read_bytes()
    for old in () if keep_old else list(machine.root.glob(f"usr/lib64/*.{VERSION}")):
        old.unlink()
    install_libraries(machine.root, "/usr/lib64", content, "580.1.2")
    machine.set("system", driver="580.1.2")


def swap_minors(machine):
    machine.set(0, minor=1)
    machine.set(1, minor=0)


def empty_mounts(machine):
    written = spec(machine)
    put(
        machine.root,
        "run/cdi/nvidia.yaml",
        json.dumps(written | {"containerEdits": written["containerEdits"] | {"mounts": []}}),
    )


CHANGES = {
    "is for driver 550.163.01, and 580.1.2 runs": lambda machine: upgrade(machine, keep_old=True),
    "before /dev/nvidia-uvm existed": lambda machine: put(machine.root, "dev/nvidia-uvm"),
    "gives /dev/nvidia0 for": swap_minors,
    "/socket, which is gone": lambda machine: (machine.root / "run/nvidia-persistenced/socket").unlink(),
    "/dev/nvidia-modeset, which is gone": lambda machine: (machine.root / "dev/nvidia-modeset").unlink(),
}


@pytest.fixture
def written(machine):
    """A machine with two GPUs, and a spec that fits it."""
    put(install(machine.add_gpus(2)).root, "run/nvidia-persistenced/socket")
    return write_spec(machine)


def without_uvm(machine):
    (machine.root / "dev/nvidia-uvm").unlink()
    write_spec(machine)


def write_spec(machine):
    text, _ = Ctk.find(HostFiles(machine.root, Flags()), {}).gpu_spec([], are_all_sound=True)
    put(machine.root, "run/cdi/nvidia.yaml", text)
    return machine


@pytest.mark.parametrize("reason", CHANGES)
async def test_our_outdated_spec_is_renewed_and_another_is_named_until_it_goes(written, serve, caplog, reason):
    caplog.set_level("INFO")
    if "uvm" in reason:
        without_uvm(written)
    ours, before = written.root / "run/cdi/nvidia.yaml", spec(written)
    CHANGES[reason](written)
    async with serve(CDI) as served:
        await eventually(lambda: reason in caplog.text)
        assert spec(written) != before
        assert served.unwell == {}
        theirs = put(written.root, "run/cdi/theirs.json", json.dumps(before))
        ours.unlink()
        await eventually(lambda: f"{theirs} is out of date" in served.unwell.get(G0, ""))
        assert reason in served.unwell[G0]
        assert json.loads(theirs.read_text()) == before
        assert not ours.exists()
        theirs.unlink()
        await served.until_unwell()


async def test_an_outdated_spec_in_etc_is_overridden_and_left_alone(written, serve):
    theirs = put(written.root, "etc/cdi/nvidia.yaml", before := json.dumps(spec(written)))
    (written.root / "run/cdi/nvidia.yaml").unlink()
    upgrade(written)
    async with serve(CDI) as served:
        await cdi_names(served, G0)
    assert "/usr/lib64/libcuda.so.580.1.2" in host_paths(written, "mounts")
    assert theirs.read_text() == before


async def test_a_spec_with_no_libraries_is_renewed(written, serve):
    empty_mounts(written)
    async with serve(CDI):
        await eventually(lambda: host_paths(written, "mounts"))


async def test_a_late_uvm_and_its_new_numbers_reach_the_spec_unasked(written, serve):
    def numbers():
        nodes = spec(written)["containerEdits"]["deviceNodes"]
        return [node["minor"] for node in nodes if node["path"] == "/dev/nvidia-uvm"]

    without_uvm(written)
    async with serve(CDI) as served:
        assert "no /dev/nvidia-uvm" in (await served.until_unwell(G0, G1))[G0]
        for minor in 3, 5:
            character_device(written.root, "dev/new", minor)
            (written.root / "dev/new").replace(written.root / "dev/nvidia-uvm")
            await eventually(lambda minor=minor: numbers() == [minor])
        await served.until_unwell()


async def test_a_missing_uvm_is_made(written, serve):
    without_uvm(written)
    put(written.root, "nvml/ctk.loads")
    async with serve(CDI):
        await eventually(lambda: "/dev/nvidia-uvm" in host_paths(written, "deviceNodes"))


async def test_new_mig_devices_reach_the_spec(written, serve):
    async with serve(PROBING.replace("flags: {", "flags: {migStrategy: mixed, ")):
        written.partition(1, "3g.20gb")
        await eventually(lambda: mig_uuid(1, 0) in defined(written))


async def test_a_sound_node_runs_no_tool_and_is_not_looked_at_again_at_rest(machine, serve, monkeypatch):
    install(machine).write_cdi_spec([0])
    looks, look = [], ContainerToolkit.extras
    monkeypatch.setattr(ContainerToolkit, "extras", lambda self: looks.append(1) or look(self))
    # A Tegra has no threads of NVML's, which the virtual clock would wait for.
    async with serve(CDI.replace("flags: {", "flags: {deviceDiscoveryStrategy: tegra, ")):
        await eventually(lambda: looks)
        await pass_time(600)
        assert len(looks) <= 2, "one at the start, and one once the watch is set"
    assert ctk_calls(machine) == []


async def test_a_lost_gpu_does_not_cost_the_others_their_spec_and_rejoins_it(machine, serve):
    install(machine.add_gpus(2)).set(1, fault=GPU_IS_LOST)
    async with serve(PROBING) as served:
        assert await cdi_names(served, G0) == [f"nvidia.com/gpu={G0}"]
        assert defined(machine) == {"0", G0}
        machine.set(1, fault=None)
        await eventually(lambda: G1 in defined(machine))


async def test_a_gpu_that_only_the_tool_fails_on_is_unhealthy_alone(machine, serve):
    refuses = put(install(machine.add_gpus(3)).root, "nvml/ctk.refuses", G1)
    async with serve(CDI) as served:
        message = (await served.until_unwell(G1))[G1]
        assert message.startswith("nvidia-ctk failed with status 1: failed to create device CDI specs: GPU 1 is lost")
        assert await cdi_names(served, G2) == [f"nvidia.com/gpu={G2}"]
        refuses.unlink()
        await served.until_unwell()


async def test_an_old_tool_that_cannot_leave_a_gpu_out_gives_its_first_reason(machine, serve):
    put(install(machine.add_gpus(2)).root, "nvml/ctk.refuses", G1)
    put(machine.root, "nvml/ctk.old")
    async with serve(CDI) as served:
        assert "GPU 1 is lost" in (await served.until_unwell(G0, G1))[G0]


async def test_with_no_spec_and_no_tool_the_very_first_list_is_unhealthy(machine, serve):
    install(machine.add_gpus(1), ctk=None)
    async with serve(CDI) as served:
        assert [device.health for device in served.snapshot.devices] == [Health.UNHEALTHY]
        assert "nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml" in served.unwell[G0]
        standin_ctk.install(machine.root / "usr/bin/nvidia-ctk")
        await served.until_unwell()


async def test_a_hook_that_the_host_lacks_is_never_written(machine, serve):
    install(machine.add_gpus(1))
    async with serve("flags: {plugin: {deviceListStrategy: cdi-cri, nvidiaCTKPath: /usr/typo/nvidia-ctk}}") as served:
        assert "/usr/typo/nvidia-ctk" in (await served.until_unwell(G0))[G0]
        with pytest.raises(RpcError, match="Unhealthy"):
            await cdi_names(served, G0)
    assert not (machine.root / "run/cdi").exists()


async def test_two_specs_that_define_one_device_are_both_named(written, serve):
    put(written.root, "run/cdi/copy.yaml", json.dumps(spec(written)))
    async with serve(CDI) as served:
        assert "copy.yaml and " in (await served.until_unwell(G0, G1))[G0]


async def test_a_mig_device_whose_nodes_cannot_be_told_is_unhealthy_until_they_can(machine, serve):
    machine.add_gpus(2).partition(1, "3g.20gb")
    table = machine.root / "proc/driver/nvidia-caps/mig-minors"
    minors = table.read_text()
    table.write_text("")
    async with serve("flags: {migStrategy: mixed, plugin: {passDeviceSpecs: true}}") as served:
        assert "mig-minors" in served.unwell[mig_uuid(1, 0)]
        table.write_text(minors)
        await served.until_unwell()


async def test_nodes_are_not_passed_from_a_dev_root_that_lacks_them(machine, serve):
    put(install(machine.add_gpus(1)).root, "run/nvidia/driver/dev/null")
    async with serve("flags: {nvidiaDevRoot: /run/nvidia/driver, plugin: {passDeviceSpecs: true}}") as served:
        assert "there is no /run/nvidia/driver/dev/nvidia0" in served.unwell[G0]
        put(machine.root, "run/nvidia/driver/dev/nvidia0")
        await served.until_unwell()


async def test_claims_need_a_spec_whatever_the_list_strategy(machine, configure, root):
    driver = configure()
    driver.state_directory, driver.served_through = root / "state", Api.DRA
    install(machine.add_gpus(1), ctk=None)
    async with driver:
        [device] = [found async for found in driver.discover() if isinstance(found, Device)]
    assert (device.health, "no CDI spec" in device.message) == (Health.UNHEALTHY, True)


@pytest.mark.parametrize(
    ("plugin", "shown", "hidden"),
    [
        ({}, [f"env NVIDIA_VISIBLE_DEVICES={G0}"], ["CDI", "/dev/nvidia0"]),
        ({"passDeviceSpecs": True}, ["device /dev/nvidia0", "device /dev/nvidiactl"], ["CDI"]),
        ({"deviceListStrategy": "cdi-cri", "deviceIDStrategy": "index"}, ["CDI nvidia.com/gpu=0"], ["/dev/", "env"]),
    ],
)
def test_the_listing_shows_what_a_pod_gets_and_writes_nothing(machine, plugin, shown, hidden):
    install(machine.add_gpus(1))
    driver = json.dumps({"use": "nvidia", "options": {"flags": {"plugin": plugin}}})
    command = [*KUBEPLUG, "devices", "--driver", driver, "--host-root", machine.root]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [text for text in (*shown, *hidden) if text in output] == shown
    assert not (machine.root / "run").exists()


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ({"path": "/\0"}, None),
        ({"path": "/dev/null", "major": 2**64}, "it has other device numbers for /dev/null than the kernel has now"),
    ],
)
def test_a_spec_with_values_that_no_kernel_takes_is_judged(tmp_path, monkeypatch, node, reason):
    written = {"kind": "nvidia.com/gpu", "devices": [{"name": "0", "containerEdits": {"deviceNodes": [node]}}]}
    host = HostFiles(tmp_path, Flags())
    if reason:
        monkeypatch.setattr(HostFiles, "status_of", staticmethod(os.stat))  # Only root can make a device node.
    assert Inspection(host).outdated(parse_spec(tmp_path / "nvidia.yaml", json.dumps(written).encode()), "0") == reason
