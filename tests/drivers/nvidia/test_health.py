import json

import pytest
from msgspec.structs import replace

from kubeplug import Device
from kubeplug.drivers.nvidia.hardware import Gpu, ProbeResult, Xid
from kubeplug.drivers.nvidia.health.policy import HealthPolicy, History
from kubeplug.drivers.nvidia.options import HealthOptions
from kubeplug.wire.rpc import RpcError
from tests.drivers.nvidia.standin import DRIVER_NOT_LOADED, GPU_IS_LOST, UNKNOWN_ERROR, gpu_uuid, mig_uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy

G0, G1, G2, G3 = map(gpu_uuid, range(4))
EAGER = "health: {probeInterval: 0.02, recoveryDelay: 0}"
SHARED = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 4}]}}"


def listing(*unhealthy, of=(G0, G1)):
    return {id: "Unhealthy" if id in unhealthy else "Healthy" for id in of}


async def test_an_xid_marks_every_replica_and_outlives_a_kubelet_restart(machine, serve):
    machine.add_gpus(2)
    replicas = [f"{gpu}::{number}" for gpu in (G0, G1) for number in range(4)]
    expected = listing(*replicas[4:], of=replicas)
    async with serve(SHARED) as served:
        await served.plugin(health=listing(of=replicas))
        machine.xid(1, 79)
        before = await served.plugin(health=expected)
        assert served.unwell == {G1: "GPU 1: Xid 79 (fell off the bus); reset the GPU or reboot"}
        with pytest.raises(RpcError, match="Xid 79"):
            await before.allocate(replicas[5])

        await served.kubelet.restart()
        after = await served.plugin(after=before)
        assert (len(after.lists), after.health) == (1, expected)


async def test_an_xid_marks_the_gpu_that_it_names(machine, serve):
    machine.add_gpus(2)
    async with serve() as served:
        machine.xid(1, 79, through=0)
        await served.until_unwell(G1)


async def test_applications_xids_and_those_that_the_catalogue_ignores_change_nothing(machine, serve):
    machine.add_gpus(2)
    of_applications = 11, 13, 25, 31, 32, 43, 45, 68, 69, 80, 109
    async with serve() as served:
        for code in *of_applications, 37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161:
            machine.xid(0, code)
        machine.xid(0, 777)
        await eventually(lambda: "Xid 777" in served.unwell.get(G0, ""))
        assert served.unwell == {G0: "GPU 0: Xid 777"}


@pytest.mark.parametrize(
    "code", [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, *range(144, 152), 154, 155, 156, 158]
)
def test_an_xid_that_needs_a_reset_lasts_until_the_driver_rules_that_out(code):
    policy = HealthPolicy.read(HealthOptions(), {})
    history = History(Gpu(uuid=G0, index=0)).after_xid(Xid(code), now=0)
    assert "reset the GPU" in history.after_probe(ProbeResult(), 1e9, policy).xid_problem(None, policy)
    assert not history.after_probe(ProbeResult(reset_ruled_out=True), 1e9, policy).faults


@pytest.mark.parametrize(
    ("driver", "critical", "counts"),
    [
        ({"recovery_action": 0}, [], False),
        ({"recovery_action": 0}, [145], True),
        ({"recovery_action": 1}, [], True),
        ({"fault_recovery_action": GPU_IS_LOST}, [], True),
        ({}, [], True),
    ],
)
async def test_the_driver_judges_an_xid_whose_subcode_decides(machine, serve, driver, critical, counts):
    machine.add_gpus(1)
    async with serve({"health": {"criticalXids": critical}}) as served:
        machine.set(0, **driver)
        machine.xid(0, 145)
        machine.xid(0, 777)
        await eventually(lambda: "Xid 777" in served.unwell.get(G0, ""))
        assert ("Xid 145" in served.unwell[G0]) == counts


async def test_retired_memory_is_probed_for_at_once(machine, serve):
    machine.add_gpus(1)
    async with serve("health: {probeInterval: 3600}") as served:
        machine.set(0, remap_pending=1)
        machine.xid(0, 63)
        assert await served.until_unwell(G0) == {G0: "GPU 0: it needs a reset to take bad memory out of use"}


@pytest.mark.parametrize(
    ("disable", "enable", "options", "counted"),
    [
        ("", "", {}, {48, 61, 79}),
        ("48, 61", "", {}, {79}),
        ("x,-1,61,", "", {}, {48, 79}),
        ("ALL", "", {}, set()),
        ("xids", "", {}, set()),
        ("all", "79", {}, {79}),
        ("", "13", {}, {13, 48, 61, 79}),
        ("48", "48", {}, {48, 61, 79}),
        ("all", "all", {}, {13, 31, 48, 61, 79}),
        ("", "", {"ignored_xids": (61,), "critical_xids": (31,)}, {31, 48, 79}),
        ("31", "61", {"ignored_xids": (61,), "critical_xids": (31,)}, {48, 61, 79}),
    ],
)
def test_the_ignore_list(disable, enable, options, counted):
    policy = HealthPolicy.read(
        HealthOptions(**options), {"DP_DISABLE_HEALTHCHECKS": disable, "DP_ENABLE_HEALTHCHECKS": enable}
    )
    assert set(filter(policy.counts, (13, 31, 48, 61, 79))) == counted


async def test_all_checks_can_be_turned_off(machine, serve, monkeypatch):
    monkeypatch.setenv("DP_DISABLE_HEALTHCHECKS", "all")
    monkeypatch.setenv("DP_ENABLE_HEALTHCHECKS", "61")
    machine.add_gpus(2, remap_pending=1)
    async with serve() as served:
        machine.xid(0, 79)
        machine.xid(0, 61)
        assert await served.until_unwell(G0) == {G0: "GPU 0: Xid 61"}


@pytest.mark.parametrize(
    ("code", "instance", "marked"),
    [(94, 0xFFFFFFFF, [0, 1, 2]), (94, 2, [1]), (94, 99, [0, 1, 2]), (95, 2, [0, 1, 2])],
    ids=["whole GPU", "confined to an instance", "unknown instance", "needs a reset"],
)
async def test_an_xid_marks_the_mig_devices_that_it_affects(machine, serve, code, instance, marked):
    machine.add_gpus(2)
    for gpu in 0, 1:
        machine.partition(gpu, "1g.5gb", "1g.5gb", "3g.20gb")
    async with serve("flags: {migStrategy: mixed}") as served:
        machine.xid(0, code, instance)
        await served.until_unwell(*(mig_uuid(0, index) for index in marked))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"recovery_action": 1}, "its driver asks for a GPU reset"),
        ({"recovery_action": 2}, "its driver asks for a reboot"),
        ({"remap_pending": 1}, "needs a reset"),
        ({"remap_failed": 1}, "needs service"),
        ({"retirement_pending": 1}, "needs a reset"),
        ({"fault_memory": GPU_IS_LOST}, "GPU is lost"),
        ({"fault_events": UNKNOWN_ERROR}, "Unknown Error"),
    ],
)
async def test_the_very_first_list_shows_a_lasting_fault_until_it_ends(machine, serve, fault, message):
    machine.add_gpus(2).set(1, **fault)
    async with serve(EAGER) as served:
        plugin = await served.plugin()
        assert {device.id: device.health for device in plugin.lists[0].devices} == listing(G1)
        assert message in served.unwell[G1]
        machine.set(1, **dict.fromkeys(fault))
        await served.plugin(health=listing())


async def test_a_gpu_returns_after_a_passing_fault(machine, serve):
    machine.add_gpus(2)
    async with serve(EAGER) as served:
        machine.set(0, remap_pending=1)
        machine.xid(0, 94)
        await eventually(lambda: "Xid 94" in served.unwell.get(G0, "") and "needs a reset" in served.unwell[G0])
        await served.plugin(health=listing(G0))
        machine.set(0, remap_pending=0)
        await served.plugin(health=listing())


async def test_our_own_restart_forgets_no_xid_but_a_reboot_does(machine, serve):
    machine.add_gpus(2)
    async with serve(EAGER) as served:
        machine.xid(0, 119)
        await served.until_unwell(G0)
    async with serve(EAGER) as served:
        assert served.unwell == {G0: "GPU 0: Xid 119 (GSP timeout); reset the GPU or reboot"}

    record = machine.root / f"run/kubeplug/nvidia/{G0}.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"boot": "an earlier one"}))
    async with serve(EAGER) as served:
        assert served.unwell == {}


async def test_a_driver_that_is_only_listed_reads_the_records_and_writes_none(machine, serve, configure):
    machine.add_gpus(2)
    async with serve() as served:
        machine.xid(0, 119)
        await served.until_unwell(G0)
    records = machine.root / "run/kubeplug/nvidia"
    (records / f"{G1}.json").unlink()
    async with configure() as driver:
        health = {found.id: found.health async for found in driver.discover() if isinstance(found, Device)}
    assert (health, [path.stem for path in records.iterdir()]) == (listing(G0), [G0])


async def test_a_driver_that_rules_out_a_reset_brings_the_gpu_back(machine, serve):
    machine.add_gpus(2)
    async with serve(EAGER) as served:
        machine.xid(0, 119)
        await served.until_unwell(G0)
        machine.set(0, recovery_action=0)
        await served.until_unwell()


def test_the_wait_before_a_return_counts_from_the_last_xid_and_doubles():
    policy, history = HealthPolicy.read(HealthOptions(), {}), History(Gpu(uuid=G0, index=0))
    for wait in 60, 120, 240:
        history = history.after_xid(Xid(94), now=900).after_xid(Xid(61), now=1000)
        assert history.after_probe(ProbeResult(), 1000 + wait - 1, policy) == history
        assert history.after_probe(ProbeResult("unsound"), 1e9, policy) == history
        history = history.after_probe(ProbeResult(), 1000 + wait, policy)
        assert history.xid_problem(None, policy) is None
    veteran = replace(history, recoveries=5000).after_xid(Xid(94), now=0)
    assert not veteran.after_probe(ProbeResult(), 64 * 60, policy).faults


@pytest.mark.parametrize("content", ["", "{", '{"version": 2}', "\udcff"])
async def test_an_unreadable_record_costs_only_the_memory(machine, serve, content, caplog):
    machine.add_gpus(2)
    (machine.root / "run/kubeplug/nvidia").mkdir(parents=True)
    (machine.root / f"run/kubeplug/nvidia/{G0}.json").write_text(content, errors="surrogateescape")
    async with serve() as served:
        await served.plugin(health=listing())
    assert f"{G0}.json is unreadable" in caplog.text


async def test_an_unwritable_state_directory_costs_only_the_memory(machine, serve, caplog):
    machine.add_gpus(2)
    (machine.root / "run").touch()
    async with serve() as served:
        machine.xid(1, 48)
        await served.plugin(health=listing(G1))
    assert "set health.stateDirectory" in caplog.text


@pytest.mark.parametrize(("fault", "message"), [(GPU_IS_LOST, "GPU is lost"), ("hang", "does not answer")])
async def test_one_broken_gpu_affects_no_other(machine, serve, fault, message):
    machine.add_gpus(4)
    async with serve("health: {probeInterval: 0.02, probeTimeout: 0.5}") as served:
        await served.plugin(health=listing(of=machine.uuids))
        machine.set(1, fault=fault)
        plugin = await served.plugin(health=listing(G1, of=machine.uuids))
        assert message in served.unwell[G1]
        assert set(await plugin.prefer([G0, G2, G3], 2)) < {G0, G2, G3}
        assert (await plugin.allocate(G0, G3)).envs["NVIDIA_VISIBLE_DEVICES"] == f"{G0},{G3}"
        machine.xid(2, 48)
        await served.plugin(health=listing(G1, G2, of=machine.uuids))
        machine.set(1, fault=None)
        await served.plugin(health=listing(G2, of=machine.uuids))


@pytest.mark.parametrize("fault", [GPU_IS_LOST, "hang"])
@pytest.mark.parametrize("seen_before", [False, True])
async def test_a_gpu_that_is_broken_at_the_start(machine, serve, fault, seen_before):
    machine.add_gpus(3)
    if seen_before:
        async with serve():
            pass
    machine.set(0, fault=fault)
    async with serve("health: {probeTimeout: 0.3}") as served:
        await served.plugin(health=listing(G0, of=machine.uuids if seen_before else [G1, G2]))
        assert any("GPU 0 is left out" in note for note in served.snapshot.notes) != seen_before


async def test_a_gpu_that_was_removed_on_purpose_is_not_listed_from_memory(machine, serve):
    machine.add_gpus(3)
    async with serve():
        pass
    machine.set("system", count=2)
    async with serve() as served:
        assert list(served.offers) == [G0, G1]


async def test_a_gpu_without_events_is_served_with_a_note(machine, serve):
    machine.add_gpus(1, events=None)
    async with serve() as served:
        await served.plugin(health={G0: "Healthy"})
        assert served.snapshot.notes == ("GPU 0 does not report Xids, so only probes check its health",)


@pytest.mark.parametrize("fails", [True, False])
async def test_a_late_kernel_driver_is_waited_for(machine, serve, fails):
    machine.add_gpus(2).set("system", fault=DRIVER_NOT_LOADED)
    async with serve({"flags": {"failOnInitError": fails}}) as served:
        assert "Driver Not Loaded" in (served.snapshot.failure if fails else served.snapshot.notes[0])
        machine.set("system", fault=None)
        plugin = await served.plugin()
        assert [device.id for device in plugin.lists[0].devices] == [G0, G1]
        assert (served.snapshot.failure, served.snapshot.notes) == (None, ())


async def test_gpus_that_appear_later_are_served(machine, serve):
    async with serve(EAGER) as served:
        machine.add_gpus(1)
        await served.plugin(health={G0: "Healthy"})
        machine.add_gpus(1)
        await served.plugin(health=listing())


async def test_tegra_is_named_when_nvml_is_missing(machine, serve):
    machine.set("system", fault=DRIVER_NOT_LOADED)
    (machine.root / "etc").mkdir()
    (machine.root / "etc/nv_tegra_release").touch()
    async with serve() as served:
        assert "does not support Tegra" in served.snapshot.failure
