"""MPS, beside NVIDIA's control daemon and with `kubeplug mps`."""

import asyncio
import re
import shutil
from pathlib import Path

import pytest

from kubeplug import ConfigError
from kubeplug.drivers.nvidia.installation.files import HostFiles
from kubeplug.drivers.nvidia.mps.keeper import Keeper
from kubeplug.drivers.nvidia.mps.root import MpsRoot
from kubeplug.drivers.nvidia.options import Flags
from kubeplug.system.tasks import stop
from tests.drivers.nvidia.mps_standin import Mps
from tests.drivers.nvidia.standin import gpu_uuid
from tests.drivers.nvidia.test_overlap import reload
from tests.support.processes import KUBEPLUG, Process
from tests.support.waiting import eventually, until

G0, G1 = map(gpu_uuid, range(2))
QUICK = {"health": {"probeInterval": 0.2}}


def shared(*entries, **keys):
    resources = [{"name": "gpu", "replicas": 4} | entry for entry in entries or [{}]]
    return QUICK | {"sharing": {"mps": {"resources": resources} | keys}}


def kept(*entries):
    return shared(*entries, daemon="kubeplug")


@pytest.fixture
def mps(machine):
    return Mps(machine.add_gpus(2))


@pytest.fixture
def keeper(machine, mps):
    return lambda *flags: Process(*KUBEPLUG, "mps", "--host-root", machine.root, "--interval=0.2", *flags)


async def says(served, uuid, text):
    await eventually(lambda: text in served.unwell.get(uuid, ""), explain=lambda: served.unwell)


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (shared({"devices": [0]}), "ignores `devices`"),
        (shared({"rename": "small"}), "ignores `rename`"),
        (shared({"replicas": 1}), "nothing is shared"),
        (shared({"name": "mig-1g.5gb"}), "cannot share MIG"),
        (shared(daemon="own"), "kubeplug, nvidia"),
        (shared(deamon="kubeplug"), "did you mean 'daemon'"),
        (shared(resources=None, resource=[{"name": "gpu", "replicas": 2}]), "did you mean 'resources'"),
        (shared() | {"flags": {"migStrategy": "mixed"}}, "migStrategy mixed"),
        (shared() | {"flags": {"mpsRoot": "mps"}}, "mpsRoot: 'mps' is not an absolute path"),
        (kept() | {"flags": {"deviceDiscoveryStrategy": "tegra"}}, "cannot run MPS on a Tegra"),
        ({"sharing": {"mps": True}}, "mps: expected a mapping"),
        ({"sharing": {"mps": [{"name": "gpu", "replicas": 2}]}}, "mps: expected a mapping"),
    ],
)
def test_refusals(configure, config, problem):
    with pytest.raises(ConfigError, match=re.escape(problem)):
        configure(config)


async def test_a_replica_gets_nvidias_mounts_and_variable(mps, serve, monkeypatch, caplog):
    monkeypatch.setenv("MPS_ROOT", "/run/other")
    mps.root = mps.root.parent.parent / "other"
    mps.start_nvidias(33, "nvidia.com/gpu.shared")
    config = shared({"replicas": 3}, renameByDefault=True)
    config["sharing"]["timeSlicing"] = {"resources": [{"name": "gpu", "replicas": 9}]}
    async with serve(config) as served:
        healthy = {f"{uuid}::{n}": "Healthy" for uuid in (G0, G1) for n in range(3)}
        plugin = await served.plugin("nvidia.com/gpu.shared", health=healthy)
        reply = await plugin.allocate(f"{G1}::2")
        pipe = "/mps/nvidia.com/gpu.shared/pipe"
        assert dict(reply.envs) == {"NVIDIA_VISIBLE_DEVICES": G1, "CUDA_MPS_PIPE_DIRECTORY": pipe}
        assert {(mount.container_path, mount.host_path, mount.read_only) for mount in reply.mounts} == {
            (pipe, "/run/other/nvidia.com/gpu.shared/pipe", False),
            ("/dev/shm", "/run/other/shm", False),
        }
        with pytest.raises(Exception, match="allows only 1"):
            await plugin.allocate(f"{G0}::0", f"{G0}::1")
    assert "timeSlicing: ignored" in caplog.text
    assert not (mps.root / ".kubeplug").exists()


async def test_replicas_follow_the_daemon(mps, serve):
    async with serve(shared()) as served:
        await says(served, G0, "does not answer in /run/nvidia/mps/nvidia.com/gpu/pipe (nvidia-cuda-mps-control: Can")
        mps.start_nvidias(100)
        await says(served, G1, "100% of the threads, and not 25%")
        mps.start_nvidias(25)
        await served.until_unwell()
        mps.kill()
        await served.until_unwell(G0, G1)


async def test_a_daemon_that_hangs_holds_up_no_xid_and_no_stop(machine, mps, serve):
    mps.start_nvidias(25)
    (mps.pipe() / "hang").touch()
    async with serve(shared() | {"health": {"probeTimeout": 3600}}) as served:
        await says(served, G0, "does not answer")
        machine.xid(1, 79)
        await says(served, G1, "Xid 79")


async def test_gpus_that_mps_cannot_share_say_so(machine, mps, serve):
    machine.set(0, compute_major=7)
    machine.add_gpu()
    machine.partition(2, "7g.40gb")
    mps.start_nvidias(5)
    async with serve(shared({"replicas": 17})) as served:
        unwell = await served.until_unwell(G0, gpu_uuid(2))
        assert "at most 16 replicas" in unwell[G0]
        assert "MIG mode" in unwell[gpu_uuid(2)]


async def test_clients_outlive_both_processes_and_a_change_of_config(mps, serve, keeper, configure):
    (mps.gpus / f"{G1}.processes").write_text("4242, python\n77, /usr/bin/nvidia-cuda-mps-server")
    with keeper("--keep-clients") as first:
        async with serve(kept()) as served:
            await says(served, G1, "waits for the end of process 4242")
            await served.until_unwell(G1)
            assert (mps.mode(G0), mps.mode(G1)) == ("EXCLUSIVE_PROCESS", "DEFAULT")
            (mps.gpus / f"{G1}.processes").write_text("77, /usr/bin/nvidia-cuda-mps-server")
            await served.until_unwell()
        daemon = mps.daemon()
        assert (daemon["threads"], daemon["memory"]) == (25, {G0: "10240M", G1: "10240M"})
        (client := mps.pipe() / "1234").touch()
        assert first.terminate() == 0
    with keeper():
        async with serve(kept({"replicas": 2})) as served:
            await says(served, G0, "waiting for the end of the MPS clients")
            await reload(served, configure(QUICK))
            await eventually(lambda: served.offers[G0][1] == 1)
            await says(served, G0, "waiting for the end of the MPS clients")
            assert (mps.daemon(), mps.mode(G0)) == (daemon, "EXCLUSIVE_PROCESS")
            client.unlink()
            await served.until_unwell()
            assert (mps.daemon(), mps.mode(G0), mps.mode(G1)) == (None, "DEFAULT", "DEFAULT")


async def test_each_resource_has_its_own_daemon_which_is_started_again(mps, serve, keeper):
    small, large = "nvidia.com/small", "nvidia.com/large"
    with keeper() as process:
        config = kept({"devices": [0], "rename": "small"}, {"devices": [1], "rename": "large", "replicas": 2})
        async with serve(config) as served:
            await served.until_unwell()
            assert (mps.daemon(small)["gpus"], mps.daemon(large)["gpus"]) == ([G0], [G1])
            (mps.pipe(small) / "hang").touch()
            mps.kill(large)
            await eventually(lambda: (mps.daemon(large) or {}).get("threads") == 50)
            assert mps.daemon(large)["memory"] == {G1: "20480M"}
            (mps.pipe(small) / "hang").unlink()
        (mps.pipe(small) / "1234").touch()
        assert process.terminate() == 0
    assert (mps.daemon(small), mps.daemon(large), mps.mode(G0), mps.mode(G1)) == (None, None, "DEFAULT", "DEFAULT")


async def test_somebody_elses_daemon_is_left_alone(mps, serve, keeper):
    mps.start_nvidias(25)
    with keeper() as process:
        async with serve(kept()) as served:
            await says(served, G0, "another MPS control daemon runs")
        process.terminate()
    assert (mps.daemon(), mps.mode(G0)) == ({"threads": 25}, "DEFAULT")


def test_files_of_format_1_are_adopted_and_a_damaged_plan_ends_nothing(mps, keeper):
    (own := mps.root / ".kubeplug").mkdir(parents=True)
    for name in "plan", "state":
        shutil.copy(Path(__file__).with_name(f"mps-{name}-1.json"), own / f"{name}.json")
    with keeper() as process:
        until(lambda: mps.mode(G0) == "EXCLUSIVE_PROCESS")
        (own / "plan.json").write_text((own / "plan.json").read_text().replace("nvidia.com/gpu", "../../gpu"))
        process.wait_for_log("everything stays as it is")
        assert mps.daemon()["memory"] == {G0: "10240M"}
        with keeper() as second:
            assert second.wait() == 1
            assert "another `kubeplug mps`" in second.log
        (own / "plan.json").unlink()
        until(lambda: mps.mode(G0) == "PROHIBITED")


@pytest.mark.parametrize("off", ["[]", "false", "no", "0", '""', "{}"])
def test_an_empty_or_false_section_is_none(configure, off):
    assert configure(f"sharing: {{mps: {off}}}\nflags: {{gfd: {off}}}").options == configure().options


async def test_without_mps_a_relative_root_does_no_harm(mps, serve):
    async with serve("flags: {mpsRoot: mps}") as served:
        assert (list(served.offers), served.unwell) == ([G0, G1], {})


async def test_a_tegra_that_nvml_names_is_not_planned(machine, mps, serve):
    machine.set(0, name="Orin (nvgpu)")
    async with serve(kept()) as served:
        assert "cannot run MPS on a Tegra" in served.unwell["tegra"]
        assert "tegra" not in (mps.root / ".kubeplug/plan.json").read_text()


async def test_gpus_come_back_from_a_root_that_the_config_no_longer_names(machine, mps, serve, keeper, configure):
    mps.root = machine.root / "run/mine"
    with keeper("--mps-root=/run/mine"):
        async with serve(kept() | {"flags": {"mpsRoot": "/run/mine"}}) as served:
            await served.until_unwell()
            (client := mps.pipe() / "1234").touch()
            await reload(served, configure(QUICK))
            await says(served, G0, "waiting for the end of the MPS clients")
        async with serve(QUICK) as served:
            assert set(served.unwell) == {G0, G1}
            client.unlink()
            await served.until_unwell()
            assert (mps.daemon(), mps.mode(G0), mps.mode(G1)) == (None, "DEFAULT", "DEFAULT")
            await eventually(lambda: not (served.inventory.driver.state_directory / "mps-roots.json").exists())


@pytest.mark.parametrize(("name", "is_planned"), [("/run/other", False), ("/run/link", True)])
async def test_a_root_recorded_in_format_1_is_emptied_unless_it_is_this_one(machine, mps, serve, name, is_planned):
    async with serve(kept()) as served:
        record = served.inventory.driver.state_directory / "mps-roots.json"
    shutil.copy(Path(__file__).with_name("mps-roots-1.json"), record)
    shutil.copy(Path(__file__).with_name("mps-state-1.json"), mps.root / ".kubeplug/state.json")
    (machine.root / "run/link").symlink_to("nvidia/mps")
    async with serve(kept() | {"flags": {"mpsRoot": name}}) as served:
        assert (G0 in (mps.root / ".kubeplug/plan.json").read_text()) == is_planned
        assert ("still under MPS in /run/nvidia/mps" in served.unwell[G0]) != is_planned


@pytest.mark.parametrize("turns", range(6))
async def test_a_stop_that_meets_a_change_of_the_plan_is_not_lost(tmp_path, monkeypatch, turns):
    async def watch(_):
        yield
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.Event().wait()

    monkeypatch.setattr("kubeplug.drivers.nvidia.mps.keeper.watch", watch)
    running = asyncio.create_task(Keeper(HostFiles(tmp_path, Flags()), MpsRoot(tmp_path)).run(3600))
    try:
        await eventually(running.cancelled)
    finally:
        await stop(running)
