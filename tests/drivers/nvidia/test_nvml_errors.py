"""Errors that NVML documents, and that must cost neither a sound GPU nor an Xid."""

import asyncio
import threading
import time

import pytest

from tests.drivers.nvidia.standin import NO_PERMISSION, UNKNOWN_ERROR, gpu_uuid, mig_uuid
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy

G0, G1 = map(gpu_uuid, range(2))


async def test_xids_are_heard_while_probes_fail(machine, serve):
    machine.add_gpus(2).set(1, fault_memory=UNKNOWN_ERROR)
    async with serve("health: {probeInterval: 0.02}") as served:
        await served.until_unwell(G1)
        machine.xid(1, 119)
        machine.set(1, fault_memory=None)
        await eventually(lambda: "Unknown Error" not in served.unwell.get(G1, ""))
        assert "Xid 119" in served.unwell.get(G1, "")


@pytest.mark.parametrize("call", ["fault_events", "fault_remap_pending"])
async def test_checks_that_are_turned_off_cannot_fail(machine, serve, monkeypatch, call):
    monkeypatch.setenv("DP_DISABLE_HEALTHCHECKS", "all")
    machine.add_gpus(1, **{call: UNKNOWN_ERROR})
    async with serve() as served:
        assert (list(served.offers), served.unwell, served.snapshot.notes) == ([G0], {}, ())


@pytest.mark.parametrize("error", [21, 22, 25, 26], ids=["no data", "vGPU", "other version", "deprecated"])
async def test_a_call_that_this_driver_lacks_is_no_fault(machine, serve, error):
    machine.add_gpus(1, fault_retirement_pending=error, fault_link0=error)
    async with serve() as served:
        assert (list(served.offers), served.unwell) == ([G0], {})


@pytest.mark.parametrize(
    ("strategy", "offers"),
    [
        ("none", {G0: "nvidia.com/gpu"}),
        ("mixed", {mig_uuid(0, 0): "nvidia.com/mig-1g.5gb.me", mig_uuid(0, 1): "nvidia.com/mig-3g.20gb"}),
    ],
)
async def test_a_gpu_in_mig_mode_tells_its_memory_only_to_the_privileged(machine, serve, strategy, offers):
    machine.add_gpus(1, fault_memory=NO_PERMISSION).partition(0, "1g.5gb+me", "3g.20gb", "1c.3g.20gb")
    async with serve({"flags": {"migStrategy": strategy}}) as served:
        assert ({id: resource for id, (resource, _) in served.offers.items()}, served.unwell) == (offers, {})


async def test_a_mig_device_whose_removal_breaks_the_single_strategy_is_not_left_healthy(machine, serve):
    machine.add_gpus(2)
    for gpu in 0, 1:
        machine.partition(gpu, "3g.20gb")
    async with serve("flags: {migStrategy: single}\nhealth: {probeInterval: 0.02}") as served:
        machine.set(1, mig_mode=0)
        # A scan that the change interrupts fails too, and has not yet seen the whole GPU.
        await eventually(lambda: "GPU 1 is whole" in (served.snapshot.failure or ""))
        assert set(served.unwell) == {mig_uuid(0, 0), mig_uuid(1, 0), G1}


async def test_probes_that_find_nothing_new_leave_the_event_loop_asleep(machine, serve, monkeypatch):
    machine.add_gpus(1)
    async with serve("health: {probeInterval: 0.01}") as served:
        monitor, loop, wakings = served.inventory.driver._monitor, asyncio.get_running_loop(), []
        await monitor.pcie_levels()
        wake = loop.call_soon_threadsafe

        def counting(*call, **_):
            if "nvml" in threading.current_thread().name:  # The watches' threads may still be starting.
                wakings.append(call)
            return wake(*call)

        monkeypatch.setattr(loop, "call_soon_threadsafe", counting)
        for _ in range(5):
            due = time.monotonic() + 10.01
            await eventually(lambda due=due: monitor._deadlines[0] > due)
        assert len(wakings) < 3
