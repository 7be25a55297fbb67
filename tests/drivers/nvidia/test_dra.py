"""What NVIDIA's DRA driver publishes and takes: attributes, capacities, parameters and shares."""

import json
import os
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from kubeplug import ConfigError, Device, Grant
from kubeplug.model.dra_names import dns_label
from kubeplug.model.quantity import parse_quantity
from tests.drivers.nvidia.smi import Smi, opaque, parameters
from tests.drivers.nvidia.standin import gpu_uuid, mig_uuid
from tests.plugin.dra.rig import Rig
from tests.support.processes import KUBEPLUG
from tests.support.waiting import eventually

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "observed-dra.json").read_text())
G0, G1, MIG = gpu_uuid(0), gpu_uuid(1), mig_uuid(2, 0)
MIXED = {"flags": {"migStrategy": "mixed"}}
REPLICAS = {"sharing": {"timeSlicing": {"resources": [{"name": "gpu", "replicas": 2}]}}}


@pytest.fixture
async def rig(root):
    rig = Rig(root)
    await rig.scheduler.register_node()
    return rig


@pytest.fixture
def smi(machine):
    machine.add_gpus(3).partition(2, "3g.20gb")
    machine.write_cdi_spec([*machine.uuids, MIG])
    return Smi(machine)


@pytest.fixture
def run(rig, machine, configure):
    @asynccontextmanager
    async def run(config=MIXED):
        async with rig.run(configure(config)) as peer:
            await peer.serving.discovered()
            await eventually(rig.published)
            yield peer

    return run


def claim(rig, name, *ids, given=None):
    results = [{"driver": "gpu.nvidia.com", "device": dns_label(id)} for id in ids]
    return rig.claim(name, *results, config=[] if given is None else [opaque(given)])


def amounts(device):
    return {name: parse_quantity(each["value"]) for name, each in device["capacity"].items()}


async def test_the_slices_have_all_that_nvidias_driver_published(machine, rig, run):
    (case,) = RECORDED["cases"]
    machine.add_recorded(json.loads((HERE / "observed.json").read_text())["machines"][case["profile"]]["gpus"])
    devices = machine.root / "sys/devices"
    (devices / "pci0000:01").rename(devices / "pci0000:80")
    for link in (machine.root / "sys/bus/pci/devices").iterdir():
        target = str(link.readlink()).replace("pci0000:01", "pci0000:80")
        link.unlink()
        link.symlink_to(target)
    async with run(""):
        ours = rig.published()
    assert len(ours) == len(case["slices"][0]["devices"]) == 8
    for theirs in case["slices"][0]["devices"]:
        device = ours[dns_label(theirs["attributes"]["uuid"]["string"])]
        assert {name: device["attributes"].get(name) for name in theirs["attributes"]} == theirs["attributes"]
        assert device["attributes"].keys() - theirs["attributes"].keys() == {"resource", "pciDeviceID", "numaNode"}
        assert amounts(device) == amounts(theirs)
        assert not device.get("allowMultipleAllocations")


@pytest.mark.parametrize(
    ("config", "variable", "offered"),
    [("", "", MIG), ("flags: {migStrategy: none}", "", gpu_uuid(2)), ("", "none", gpu_uuid(2))],
)
async def test_mig_devices_are_offered_unless_a_strategy_is_set(rig, run, smi, monkeypatch, config, variable, offered):
    monkeypatch.setenv("MIG_STRATEGY", variable)
    monkeypatch.setenv("FAIL_ON_INIT_ERROR", "true")  # Copies the section.
    async with run(config) as peer:
        assert set(rig.published()) == set(map(dns_label, (G0, G1, offered)))
        labels = peer.serving.inventories[0].snapshot.value.labels
        described = [labels.get(f"nvidia.com/{name}") for name in ("mig.strategy", "mig-3g.20gb.count")]
        assert described == (["mixed", "1"] if offered == MIG else [None, None])


async def test_a_device_plugin_has_whole_gpus_for_one_container_each(serve, smi):
    async with serve("consumableShares: memory") as served:
        assert {device.id: device.shareable for device in served.snapshot.devices} == dict.fromkeys(
            (G0, G1, gpu_uuid(2)), False
        )


@pytest.mark.parametrize("has_gpus", [False, True])
def test_the_classes_are_nvidias_and_one_for_each_resource(machine, has_gpus):
    if has_gpus:
        machine.add_gpus(2).partition(1, "3g.20gb")
    command = [
        *KUBEPLUG,
        "classes",
        "--driver=nvidia",
        "--resource=nvidia.com/mine",
        "--host-root",
        machine.root,
        "-ojson",
    ]
    printed = subprocess.run(command, env=os.environ | {"MIG_STRATEGY": "mixed"}, stdout=subprocess.PIPE, check=True)
    ours = {
        each["metadata"]["name"]: each["spec"].get("extendedResourceName")
        for each in json.loads(printed.stdout)["items"]
    }
    theirs = {each["name"]: each.get("extendedResourceName") for each in RECORDED["device_classes"]}
    assert [ours.pop(name) for name in ("gpu.nvidia.com", "mig.nvidia.com")] == [
        theirs["gpu.nvidia.com"],
        theirs["mig.nvidia.com"],
    ]
    assert set(ours.values()) == {"nvidia.com/mine", *["nvidia.com/mig-3g.20gb"] * has_gpus}


@pytest.mark.parametrize("given", [None, parameters("Long")])
async def test_only_a_claim_with_something_to_put_back_waits_for_the_disk(rig, run, smi, monkeypatch, given):
    async with run() as peer:
        assert not (await peer.prepare(await claim(rig, "first", G1))).error
        synced = []
        monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.readlink(f"/proc/self/fd/{descriptor}")))
        assert not (await peer.prepare(await claim(rig, "a", G0, given=given))).error
        assert any("/claims" in path for path in synced) == bool(given)


async def test_a_mig_device_has_its_engines_and_memory_slices(machine, rig, run):
    machine.add_gpus(1, addressing_mode=1).partition(0, "3g.20gb", "2g.10gb")
    async with run():
        device = rig.published()[dns_label(mig_uuid(0, 1))]
    assert amounts(device) == {
        "memory": 9856 * 2**20,
        "multiprocessors": 28,
        "memorySlice4": 1,
        "memorySlice5": 1,
        "copyEngines": 2,
        "decoders": 1,
        "encoders": 0,
        "jpegEngines": 0,
        "ofaEngines": 0,
    }
    assert (device["attributes"]["brand"], device["attributes"]["addressingMode"]) == (
        {"string": "Nvidia"},
        {"string": "HMM"},
    )


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"consumableShares": 4},
        {"sharing": {"timeSlicing": {"resources": [{"name": "mig-7g.40gb", "replicas": 2}]}}},
    ],
)
async def test_the_largest_mig_device_keeps_within_kubernetes_limit(machine, rig, run, config):
    machine.add_gpus(1, addressing_mode=1).partition(0, "7g.40gb")
    async with run(MIXED | config):
        device = next(iter(rig.published().values()))
    assert len(device["attributes"]) + len(device["capacity"]) == 32
    assert "memorySlice6" in device["capacity"]


@pytest.mark.parametrize(
    ("id", "given"),
    [
        (G0, None),
        (G0, {}),
        (G0, {"kind": "GpuConfig"}),
        (G0, parameters()),
        (G0, parameters(sharing={"strategy": "TimeSlicing"})),
        (MIG, parameters(kind="MigDeviceConfig", sharing={"strategy": "TimeSlicing"})),
        (MIG, parameters("Default")),
    ],
)
async def test_a_claim_that_asks_for_no_change_runs_no_program(rig, run, smi, id, given):
    async with run() as peer:
        held = await claim(rig, "a", id, given=given)
        assert not (await peer.prepare(held)).error
        assert not await peer.unprepare(held)
    assert smi.calls == []


@pytest.mark.parametrize("interval", ["Default", "Short", "Medium", "Long"])
async def test_a_later_process_puts_back_what_each_gpu_had(rig, run, smi, interval):
    smi[G1] = "Medium"
    held = await claim(rig, "a", G0, G1, given=parameters(interval))
    async with run() as peer:
        assert not (await peer.prepare(held)).error
    assert (smi[G0], smi[G1]) == (interval, interval)
    async with run() as peer:
        assert not await peer.unprepare(held)
    assert (smi[G0], smi[G1]) == ("Default", "Medium")


@pytest.mark.parametrize("is_retried", [False, True])
async def test_a_prepare_that_ends_half_way_is_undone(rig, run, smi, is_retried):
    smi[G0] = "Short"
    smi.fault(G1, "denied").touch()
    held = await claim(rig, "a", G0, G1, given=parameters("Long"))
    async with run() as peer:
        assert "Insufficient Permissions" in (await peer.prepare(held)).error
    assert smi[G0] == "Long"
    async with run() as peer:
        if is_retried:
            smi.fault(G1, "denied").unlink()
            assert not (await peer.prepare(held)).error
        assert not await peer.unprepare(held)
    assert (smi[G0], smi[G1]) == ("Short", "Default")


async def test_a_lost_gpu_lets_its_pod_end_and_any_other_failure_keeps_the_claim(rig, run, smi):
    async with run() as peer:
        held = await claim(rig, "a", G0, G1, given=parameters("Long"))
        assert not (await peer.prepare(held)).error
        smi.fault(G0, "lost").touch()
        smi.fault(G1, "denied").touch()
        assert "Insufficient Permissions" in await peer.unprepare(held)
        smi.fault(G1, "denied").unlink()
        assert not await peer.unprepare(held)
    assert smi[G1] == "Default"


async def test_without_nvidia_smi_the_claim_fails_and_its_pod_can_end(rig, run, smi):
    smi.program.unlink()
    async with run() as peer:
        held = await claim(rig, "a", G0, given=parameters("Long"))
        assert "there is no nvidia-smi" in (await peer.prepare(held)).error
        assert not await peer.unprepare(held)


@pytest.mark.parametrize(
    ("state", "restored"),
    [(json.loads((HERE / "intervals-format-1.json").read_text()), "Medium"), ({"version": 2}, "Default")],
)
def test_stored_state_is_read(configure, smi, tmp_path, state, restored):
    smi[G0] = "Long"
    configure().release(Grant(devices=[Device(id=G0, resource="nvidia.com/gpu")], state=state, directory=tmp_path))
    assert smi[G0] == restored


def test_default_stands_in_for_a_damaged_note(configure, smi, tmp_path):
    smi[G0] = "Long"
    (tmp_path / "intervals.json").write_bytes(b'{"a":' + b"[" * 100_000)
    configure().release(Grant(devices=[Device(id=G0, resource="nvidia.com/gpu")], state={}, directory=tmp_path))
    assert smi[G0] == "Default"


@pytest.mark.parametrize(
    ("id", "given", "reason"),
    [
        (G0, parameters(apiVersion="resource.nvidia.com/v1"), "resource.nvidia.com/v1beta1"),
        (G0, parameters("Long", apiVersion=None), "add `apiVersion"),
        (G0, parameters(kind="ComputeDomainChannelConfig"), "parameters.kind"),
        (G0, parameters("Longer"), "parameters.sharing.timeSlicingConfig.interval"),
        (G0, parameters(sharing={"strategy": "MPS", "mpsConfig": {"multiUser": True}}), "does not start MPS"),
        (G0, parameters(sharing={"strategy": "TimeSlicing", "mpsConfig": {}}), "mpsConfig does not go with"),
        (G0, parameters(kind="VfioDeviceConfig", iommu={"backendPolicy": "LegacyOnly"}), "support VfioDeviceConfig"),
        (MIG, parameters("Long", "MigDeviceConfig"), "MIG devices have no interval"),
        (MIG, parameters("Long"), f"does not apply to the MIG device {MIG}"),
    ],
)
async def test_what_cannot_be_done_fails_the_claim_by_name(rig, run, smi, id, given, reason):
    async with run() as peer:
        held = await claim(rig, "a", id, given=given)
        assert reason in (await peer.prepare(held)).error
        assert not await peer.unprepare(held)
    assert smi.calls == []


@pytest.mark.parametrize(("config", "id"), [(REPLICAS, f"{G0}::0"), ({"consumableShares": "unlimited"}, G0)])
async def test_a_shared_gpu_keeps_its_interval(rig, run, smi, config, id):
    smi[G0] = "Short"
    async with run(config) as peer:
        refused = await claim(rig, "a", id, given=parameters("Long"))
        assert "would also apply to other claims" in (await peer.prepare(refused)).error
        assert not await peer.unprepare(refused)
        assert not (await peer.prepare(await claim(rig, "b", id, given=parameters("Short")))).error
    assert not any("--set-timeslice" in call for call in smi.calls)


@pytest.mark.parametrize(
    ("shares", "memory", "counted"),
    [
        ("memory", (40960, 1), None),
        ("unlimited", (0, 0), None),
        ("1", (0, 0), {"min": "1", "max": "1"}),
        ("4", (0, 0), {"min": "1", "max": "4", "step": "1"}),
    ],
)
async def test_shares_have_the_policies_of_nvidias_driver(rig, run, smi, monkeypatch, shares, memory, counted):
    monkeypatch.setenv("CONSUMABLE_SHARES", shares)
    async with run():
        whole, mig = (rig.published()[dns_label(id)] for id in (G0, MIG))
    assert whole["allowMultipleAllocations"]
    assert mig["allowMultipleAllocations"]
    policy = whole["capacity"]["memory"]["requestPolicy"]
    found = [policy["default"], *(policy["validRange"][key] for key in ("min", "max", "step"))]
    assert [parse_quantity(each) / 2**20 for each in found] == [*memory, 40960, 1]
    expected = counted and {"value": shares, "requestPolicy": {"default": "1", "validRange": counted}}
    assert whole["capacity"].get("shares") == expected
    assert mig["capacity"]["multiprocessors"]["requestPolicy"] == {"default": "0"}


async def test_replicas_are_not_shared_again(rig, run, smi):
    async with run(REPLICAS | {"consumableShares": "memory"}):
        shared = [name for name, device in rig.published().items() if device.get("allowMultipleAllocations")]
    assert shared == [dns_label(MIG)]


@pytest.mark.parametrize("value", ["0", "-1", "true", "half", "1.5"])
def test_a_bad_number_of_shares_is_refused(configure, monkeypatch, value):
    with pytest.raises(ConfigError, match="consumableShares"):
        configure(f"consumableShares: {value}")
    monkeypatch.setenv("CONSUMABLE_SHARES", value)
    with pytest.raises(ConfigError, match="CONSUMABLE_SHARES"):
        configure()


@pytest.mark.parametrize(("before", "after"), [("disabled", "memory"), ("memory", "disabled")])
async def test_switching_shares_never_adds_a_claim_to_a_gpu_held_on_other_terms(rig, run, smi, before, after):
    first, second = await claim(rig, "first", G0), await claim(rig, "second", G0)
    async with run({"consumableShares": before}) as peer:
        assert not (await peer.prepare(first)).error
    async with run({"consumableShares": after}) as peer:
        assert not (await peer.prepare(first)).error
        assert "default/first" in (await peer.prepare(second)).error
        assert not await peer.unprepare(first)
        assert not (await peer.prepare(second)).error
