"""The labels of GPU Feature Discovery."""

import json
import time
from pathlib import Path

import pytest

from kubeplug import ConfigError
from kubeplug.drivers.nvidia.hardware import Gpu, HostDriver, MigDevice
from kubeplug.drivers.nvidia.labels import labeller
from kubeplug.drivers.nvidia.labels.names import node_labels
from kubeplug.drivers.nvidia.options import Flags, NvidiaOptions
from kubeplug.drivers.nvidia.pci import host_driver
from tests.drivers.nvidia.standin import DRIVER_NOT_LOADED, GPU_IS_LOST, gpu_uuid
from tests.support.waiting import eventually

CASES = json.loads(Path(__file__).with_name("observed-labels.json").read_text())["cases"]
T4 = {"name": "NVIDIA T4", "compute_major": 7, "compute_minor": 5, "memory": 16 * 2**30}
FABRIC = {"fabric_state": 3, "cluster": "0" * 31 + "1", "clique": 0}
GB200 = {"name": "NVIDIA GB200", "compute_major": 10, "memory": 192 * 2**30} | FABRIC
MOCKS = {"t4": (4, T4, {}), "a100": (8, {}, {}), "gb200": (8, GB200, {"driver": "580.65.06", "cuda": 13000})}
A100 = "NVIDIA-A100-SXM4-40GB"
SHARED = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 4}]}}\n"


def under(prefix, served):
    prefix = prefix if "/" in prefix else f"nvidia.com/{prefix}"
    assert not served.snapshot.rejections
    return {
        name.removeprefix(prefix): value for name, value in served.snapshot.labels.items() if name.startswith(prefix)
    }


def picked(served, prefix, names):
    return [under(prefix, served).get(name) for name in names.split()]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def labels_of(*facts, **flags):
    gpus = [Gpu(uuid=gpu_uuid(index), index=index, **{"product": "X"} | each) for index, each in enumerate(facts)]
    labels = node_labels(gpus, NvidiaOptions(flags=Flags(**flags)), machine="", timestamp=None)
    return {label.name.removeprefix("nvidia.com/"): label.value for label in labels}


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
async def test_the_labels_are_those_that_gpu_feature_discovery_gave(machine, serve, monkeypatch, case):
    count, facts, system = MOCKS[case["profile"]]
    machine.add_gpus(count, **facts).set("system", **system)
    write(machine.root / "sys/class/dmi/id/product_name", "GPU Server (2U) X1\n")
    monkeypatch.setenv("GFD_NO_TIMESTAMP", "true")
    async with serve(case["config"] or "") as served:
        assert dict(served.snapshot.labels) == case["labels"]


async def test_mps_is_labelled_by_the_config(machine, serve):
    machine.add_gpus(1)
    async with serve("sharing: {mps: {resources: [{name: gpu, replicas: 4}]}}") as served:
        assert picked(served, "gpu.", "product replicas sharing-strategy") == [f"{A100}-SHARED", "4", "mps"]
        assert under("mps.", served) == {"capable": "true"}


async def test_a_node_without_gpus_has_no_labels(serve):
    async with serve() as served:
        assert not served.snapshot.labels


async def test_the_single_strategy_describes_the_mig_devices(machine, serve):
    machine.add_gpus(2)
    for gpu in 0, 1:
        machine.partition(gpu, "3g.20gb", "3g.20gb")
    async with serve(SHARED + "flags: {migStrategy: single}") as served:
        assert under("mig.", served) == {"capable": "true", "strategy": "single"}
        assert under("gpu.", served) == {
            "product": f"{A100}-MIG-3g.20gb-SHARED",
            "count": "4",
            "memory": "19968",
            "multiprocessors": "42",
            "replicas": "4",
            "sharing-strategy": "time-slicing",
            "slices.gi": "3",
            "slices.ci": "3",
            "engines.copy": "3",
            "engines.decoder": "2",
            "engines.encoder": "0",
            "engines.jpeg": "0",
            "engines.ofa": "0",
            "family": "ampere",
            "compute.major": "8",
            "compute.minor": "0",
            "machine": "unknown",
            "mode": "compute",
        }


@pytest.mark.parametrize("second", [None, [], ["1g.5gb"]], ids=["whole", "empty", "another profile"])
async def test_a_layout_that_does_not_fit_the_single_strategy_is_invalid(machine, serve, second):
    machine.add_gpus(2).partition(0, "3g.20gb")
    if second is not None:
        machine.partition(1, *second)
    async with serve(SHARED + "flags: {migStrategy: single}") as served:
        values = picked(served, "gpu.", "product count replicas memory sharing-strategy slices.gi")
        assert values == [f"{A100}-MIG-INVALID", "0", "0", "0", "", None]


async def test_the_mixed_strategy_follows_a_change_without_waiting_for_a_probe(machine, serve):
    machine.add_gpus(2).partition(0, "1g.5gb+me", "1g.5gb", "1g.5gb")
    names = "product count replicas sharing-strategy memory engines.jpeg"
    sharing = "sharing: {timeSlicing: {resources: [{name: mig-1g.5gb, replicas: 2}]}}\n"
    async with serve(sharing + "flags: {migStrategy: mixed}\nhealth: {probeInterval: 3600}") as served:
        assert picked(served, "gpu.", names) == [A100, "2", "1", "none", "40960", None]
        assert picked(served, "mig-1g.5gb.me.", names) == [f"{A100}-MIG-1g.5gb.me", "1", "1", "none", "4864", "1"]
        shared = [f"{A100}-MIG-1g.5gb-SHARED", "2", "2", "time-slicing", "4864", "0"]
        assert picked(served, "mig-1g.5gb.", names) == shared
        for gpu in 0, 1:
            machine.partition(gpu, "7g.40gb")
        await eventually(lambda: under("mig-7g.40gb.", served).get("count") == "2")
        assert (under("mig-1g", served), under("gpu.", served)["replicas"]) == ({}, "0")


@pytest.mark.parametrize("order", ["T4 A100 A100", "A100 A100 T4", "T4 A100", "A100 T4"])
async def test_mixed_products_have_one_winner_and_each_can_be_selected(machine, serve, order):
    for product in order.split():
        machine.add_gpu(**T4 if product == "T4" else {})
    async with serve() as served:
        count = str(order.count("A100"))
        assert picked(served, "gpu.", "product count memory family") == [A100, count, "40960", "ampere"]
        assert under("nvidia.kubeplug/", served) == {A100: count, "NVIDIA-T4": "1"}


async def test_what_is_never_offered_is_not_described(machine, serve):
    machine.add_gpus(2, **T4).add_gpus(1).add_gpus(3, name="NVIDIA DGX Display")
    async with serve("exclude: [1, 2]") as served:
        assert (picked(served, "gpu.", "product count"), under("nvidia.kubeplug/", served)) == (["NVIDIA-T4", "1"], {})


@pytest.mark.racy
@pytest.mark.parametrize("fault", [GPU_IS_LOST, "hang"])
async def test_no_failure_or_restart_changes_a_label(machine, serve, monkeypatch, fault):
    machine.add_gpus(2, **FABRIC)
    config = SHARED + "flags: {failOnInitError: false}\nhealth: {probeInterval: 0.02, probeTimeout: 0.3}"
    started = int(time.time())
    async with serve(config) as served:
        await eventually(lambda: not served.unwell and under("gpu.", served).get("count") == "2")
        labels = served.snapshot.labels
        assert started <= int(labels["nvidia.com/gfd.timestamp"]) <= time.time()
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 1000)
        machine.set(1, fault=fault)
        await eventually(lambda: gpu_uuid(1) in served.unwell)
        assert served.snapshot.labels == labels
    async with serve(config) as served:
        assert served.snapshot.labels == labels
        machine.set(1, fault=None)
        await served.until_unwell()
        assert served.snapshot.labels == labels
    machine.set("system", fault=DRIVER_NOT_LOADED)
    async with serve(config) as served:
        assert (served.offers, served.snapshot.labels) == ({}, labels)


async def test_an_xid_makes_no_labels(machine, serve, monkeypatch):
    machine.add_gpus(1)
    async with serve() as served:
        monkeypatch.delattr(labeller, "node_labels")
        machine.xid(0, 79)
        await served.until_unwell(gpu_uuid(0))
        assert (served.snapshot.failure, under("gpu.", served)["count"]) == (None, "1")


def vgpu_config(records=b"\x00\x16" + b"535.161.05" + b"r535_00\0\0\0", *, after=0):
    """A configuration space with a capability for MSI, and then the hypervisor's."""
    config = bytearray(256)
    config[0x06], config[0x34], config[0x50:0x52] = 0x10, 0x50, b"\x05\xb0"
    config[0xB0 : 0xB5 + len(records)] = bytes([0x09, after, 5 + len(records)]) + b"VF" + records
    return bytes(config)


async def test_a_vgpu_names_its_hypervisors_driver_if_that_can_be_read(machine, serve):
    machine.add_gpus(1, virtualization=2)
    function = machine.root / "sys/bus/pci/devices/0000:a0:00.0"
    (function / "class").write_text("0x030000\n")
    for size, driver in (64, {}), (256, {"host-driver-version": "535.161.05", "host-driver-branch": "r535_00"}):
        (function / "config").write_bytes(vgpu_config()[:size])
        async with serve() as served:
            assert (under("vgpu.", served), under("gpu.", served)["mode"]) == ({"present": "true"} | driver, "graphics")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (vgpu_config(b"\x07\x03x\x00\x16" + b"1.2".ljust(10, b"\0") + b"r1".ljust(10, b"\0")), HostDriver("1.2", "r1")),
        (vgpu_config(b"\x07\x00" + bytes(30), after=0x50), None),
        (vgpu_config(b"\x00\x16short"), None),
        (vgpu_config().replace(b"VF", b"\0\0"), None),
        (b"\xff" * 256, None),
    ],
    ids=["after another record", "loops", "cut off", "passthrough", "lost"],
)
def test_the_hypervisors_record(config, expected):
    assert host_driver(config) == expected


@pytest.mark.parametrize(
    ("capability", "family"),
    [((7, 0), "volta"), ((8, 6), "ampere"), ((8, 9), "ada-lovelace"), ((12, 1), "blackwell"), ((11, 0), "undefined")],
)
def test_the_family(capability, family):
    assert labels_of({"compute_capability": capability})["gpu.family"] == family


def test_a_clique_needs_every_gpu_in_a_fabric_to_agree():
    assert labels_of({"clique": "a.1"}, {})["gpu.clique"] == "a.1"
    assert "gpu.clique" not in labels_of({"clique": "a.1"}, {"clique": "a.2"})


def test_a_driver_version_of_two_parts_has_an_empty_revision():
    labels = labels_of({"driver_version": "535.98"})
    assert (labels["cuda.driver.minor"], labels["cuda.driver.rev"]) == ("98", "")


def test_a_long_name_loses_its_own_end_and_not_the_profile():
    mig = MigDevice(uuid="MIG-a", index=0, gpu_instance=1, compute_instance=0, profile="1g.24gb+gfx", memory=2**30)
    gpu = {"product": "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "mig_enabled": True}
    product = labels_of(gpu | {"mig_devices": (mig,)}, mig_strategy="single")["gpu.product"]
    assert product == "NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstation-MIG-1g.24gb.gfx"


@pytest.mark.parametrize(
    ("name", "variable", "expected"),
    [("/etc/type", "", "Host-1"), ("OWN", "", "Own"), ("/etc/type", "OWN", "Own"), ("", "", "unknown")],
)
async def test_the_machine_type_file(machine, serve, monkeypatch, tmp_path, name, variable, expected):
    write(machine.add_gpus(1).root / "etc/type", " Host  (1)\n")
    write(own := tmp_path / "own", "Own")
    monkeypatch.setenv("GFD_MACHINE_TYPE_FILE", variable.replace("OWN", str(own)))
    async with serve({"flags": {"gfd": {"machineTypeFile": name.replace("OWN", str(own))}}}) as served:
        assert under("gpu.", served)["machine"] == expected


async def test_a_machine_type_file_that_cannot_be_read_is_named(machine, serve, caplog):
    machine.add_gpus(1)
    async with serve("flags: {gfd: {machineTypeFile: /no/such/type, noTimestamp: true}}") as served:
        assert (under("gpu.", served)["machine"], under("gfd.", served)) == ("unknown", {})
    assert "/no/such/type" in caplog.text


def test_each_setting_without_effect_is_named(configure, monkeypatch, caplog):
    configure("flags: {useNodeFeatureAPI: false, gfd: {oneshot: false, sleepInterval: null, outputFile: null}}")
    assert not caplog.messages
    monkeypatch.setenv("GFD_MIG_STRATEGY", "mixed")
    driver = configure("flags: {useNodeFeatureAPI: true, gfd: {oneshot: true, sleepInterval: 60s, outputFile: /gfd}}")
    assert [message.split()[0] for message in caplog.messages] == [
        *("flags.gfd.oneshot", "flags.gfd.sleepInterval", "flags.gfd.outputFile", "flags.useNodeFeatureAPI"),
        "GFD_MIG_STRATEGY",
    ]
    assert "--label-file" in caplog.messages[2]
    assert driver.options.flags.mig_strategy == "none"


def test_a_bad_variable_is_named(configure, monkeypatch):
    monkeypatch.setenv("GFD_NO_TIMESTAMP", "perhaps")
    with pytest.raises(ConfigError, match="GFD_NO_TIMESTAMP is 'perhaps': expected true or false"):
        configure()
