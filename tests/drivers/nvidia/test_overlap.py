"""Two instances watch the same GPUs during a reload, and during an upgrade."""

import json
import threading
import time

import pytest

from kubeplug import Grant, KubeplugError
from tests.drivers.nvidia.standin import gpu_uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy

G0, G1 = map(gpu_uuid, range(2))


def watchers_of(gpu):
    return sum(thread.name == f"kubeplug-nvml-{gpu}" for thread in threading.enumerate())


def start_reload(served, driver):
    driver.state_directory = served.inventory.driver.state_directory
    served.inventory.hand_over(served.inventory.start_instance(driver))


async def reload(served, driver):
    start_reload(served, driver)
    await eventually(lambda: served.inventory.driver is driver)


async def test_nvml_outlives_the_instance_that_a_reload_replaces(machine, serve, configure):
    machine.add_gpus(2)
    async with serve("health: {probeInterval: 0.02}") as served:
        await reload(served, configure("health: {probeInterval: 0.03}"))
        await eventually(lambda: watchers_of(0) == watchers_of(1) == watchers_of("count") == 1)
        machine.xid(1, 79)
        assert "Xid 79" in (await served.until_unwell(G1))[G1]


async def test_an_xid_that_only_the_old_instance_hears_outlives_the_reload(machine, serve, configure):
    machine.add_gpus(2)
    (machine.root / "run").touch()  # No record can carry it.
    async with serve() as served:
        machine.set(1, fault_events="hang")
        start_reload(served, new := configure())
        await eventually(lambda: watchers_of(1) == 2)
        machine.xid(1, 79)
        await served.until_unwell(G1)
        machine.set(1, fault_events=None)
        await eventually(lambda: served.inventory.driver is new)
        assert "Xid 79" in served.unwell.get(G1, "")


async def test_a_reload_takes_the_xids_to_a_new_state_directory(machine, serve, configure, tmp_path):
    machine.add_gpus(2)
    moved = {"health": {"stateDirectory": str(tmp_path / "moved")}}
    async with serve() as served:
        machine.xid(1, 79)
        await served.until_unwell(G1)
        await reload(served, configure(moved))
        assert list(served.unwell) == [G1]
    async with serve(moved) as served:
        assert list(served.unwell) == [G1]


async def test_an_xid_that_another_process_records_before_we_listen_is_kept(machine, serve, configure):
    machine.add_gpus(2)
    async with serve():
        pass
    machine.set(1, fault_events="hang")
    async with serve("health: {probeTimeout: 0.3}") as served:
        path = machine.root / f"run/kubeplug/nvidia/{G1}.json"
        record = json.loads(path.read_text())
        record["history"]["faults"] = [{"xid": {"code": 79}, "at": time.monotonic()}]
        path.write_text(json.dumps(record))
        machine.set(1, fault_events=None)
        await eventually(lambda: "does not answer" not in served.unwell.get(G1, ""))
        assert "Xid 79" in served.unwell.get(G1, "")


async def test_an_xid_that_another_process_records_later_is_seen_at_the_next_probe(machine, serve):
    machine.add_gpus(2)
    path = machine.root / f"run/kubeplug/nvidia/{G1}.json"
    async with serve("health: {probeInterval: 0.02}") as served:
        await eventually(path.exists)
        record = json.loads(path.read_text())
        record["history"]["faults"] = [{"xid": {"code": 79}, "at": time.monotonic()}]
        path.write_text(json.dumps(record))
        await served.until_unwell(G1)


async def test_deleting_the_record_clears_a_gpu_although_there_is_a_copy(machine, serve):
    machine.add_gpus(2)
    async with serve() as served:
        machine.xid(1, 79)
        await served.until_unwell(G1)
    assert (served.inventory.driver.state_directory / f"faults/{G1}.json").exists()
    (machine.root / f"run/kubeplug/nvidia/{G1}.json").unlink()
    async with serve() as served:
        assert served.unwell == {}


async def test_a_device_that_only_the_old_instance_knew_is_refused_in_words(machine, serve, configure):
    machine.add_gpus(2).partition(1, "3g.20gb")
    async with serve() as served:
        whole = served.snapshot.devices[1]
        await reload(served, configure("flags: {migStrategy: single}"))
        with pytest.raises(KubeplugError, match=f"{G1} is no longer offered"):
            served.inventory.driver.prepare(Grant(devices=[whole]))
