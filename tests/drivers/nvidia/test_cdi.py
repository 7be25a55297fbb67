import os

import pytest

from kubeplug import Claim, Edits, Grant
from kubeplug.wire.rpc import RpcError
from tests.drivers.nvidia.standin import gpu_uuid, mig_uuid
from tests.support.waiting import eventually

G0, G1 = map(gpu_uuid, range(2))
CDI = "flags: {plugin: {deviceListStrategy: cdi-cri}}"


@pytest.fixture
def install_ctk(machine):
    """Puts a script in place of nvidia-ctk, and gives the file that records its command lines."""

    def install(generate):
        program, calls = machine.root / "usr/bin/nvidia-ctk", machine.root / "calls"
        program.parent.mkdir()
        program.write_text(f'#!/bin/sh\necho "$@" >>{calls}\n[ $2 = transform ] && exec /bin/cat\n{generate}\n')
        program.chmod(0o755)
        return calls

    return install


async def names(served, *ids):
    return [device.name for device in (await (await served.plugin()).allocate(*ids)).cdi_devices]


async def test_with_no_spec_and_no_tool_it_explains_and_then_sees_a_new_spec(machine, serve):
    machine.add_gpus(2)
    async with serve(CDI) as served:
        assert "install the NVIDIA Container Toolkit" in served.unwell[G0]
        with pytest.raises(RpcError, match=r"nvidia-ctk cdi generate --output=/var/run/cdi/nvidia\.yaml"):
            await names(served, G0)
        machine.write_cdi_spec(machine.uuids)
        await served.until_unwell()
        assert await names(served, G1) == [f"nvidia.com/gpu={G1}"]


@pytest.mark.parametrize("stale", [None, "etc/cdi/nvidia.yaml", "run/cdi/nvidia.yaml"])
async def test_a_missing_or_stale_spec_is_generated_once(machine, serve, install_ctk, stale, monkeypatch):
    monkeypatch.setenv("CDI_DISABLE_HOOKS", "update-ldcache")
    machine.add_gpus(2).write_cdi_spec(machine.uuids, "fresh")
    if stale:
        machine.write_cdi_spec([0, 1, gpu_uuid(9)], stale)
    calls = install_ctk(f"/bin/cat {machine.root}/fresh")
    async with serve(CDI) as served:
        assert served.snapshot.notes == ()
        for id in G0, G1:
            assert await names(served, id) == [f"nvidia.com/gpu={id}"]
    generate, transform = calls.read_text().splitlines()
    assert {"generate", f"--driver-root={machine.root}", "--disable-hook=update-ldcache"} <= set(generate.split())
    assert transform == f"cdi transform root --from={machine.root} --to=/"
    assert [path.name for path in (machine.root / "run/cdi").iterdir()] == ["nvidia.yaml"]


@pytest.mark.parametrize(
    ("generate", "problem"),
    [
        ("echo chatter >&2; echo no driver >&2; exit 3", "status 3: no driver"),
        ("echo", f"left {G0} out"),
    ],
)
async def test_a_failing_tool_is_quoted(machine, serve, install_ctk, generate, problem):
    machine.add_gpus(1)
    install_ctk(generate)
    async with serve(CDI) as served:
        with pytest.raises(RpcError, match=problem):
            await names(served, G0)


async def test_someone_elses_stale_spec_gets_no_rival(machine, serve, install_ctk):
    machine.add_gpus(2).write_cdi_spec([G0], "run/cdi/theirs.yaml")
    calls = install_ctk("")
    async with serve(CDI) as served:
        with pytest.raises(RpcError, match=r"does not replace .*theirs\.yaml"):
            await names(served, G1)
    assert not calls.exists()


async def test_a_spec_that_names_by_index_alone_is_used_beside_broken_ones(machine, serve, caplog):
    machine.add_gpus(2).partition(1, "3g.20gb", "3g.20gb")
    machine.write_cdi_spec([0, "1:0", "1:1"])
    (machine.root / "etc/cdi/broken.yaml").write_text("kind: nvidia.com/gpu\ndevices: [")
    (machine.root / "etc/cdi/odd.json").write_text('["nvidia.com/gpu"]')
    os.mkfifo(machine.root / "etc/cdi/pipe.yaml")
    (huge := machine.root / "etc/cdi/z.yaml").write_text("kind: nvidia.com/gpu\n")
    os.truncate(huge, 16 * 2**20 + 1)
    async with serve("exclude: 0\nflags: {migStrategy: single, plugin: {deviceListStrategy: cdi-cri}}") as served:
        assert await names(served, mig_uuid(1, 1)) == ["nvidia.com/gpu=1:1"]
    assert f"{huge} is over the limit of 16 MiB" in caplog.text


async def test_the_switches_add_their_own_cdi_devices(machine, serve):
    machine.add_gpus(1).write_cdi_spec(machine.uuids)
    async with serve("flags: {gdsEnabled: true, plugin: {deviceListStrategy: cdi-cri}}") as served:
        with pytest.raises(RpcError, match="--mode=gds --class=gds"):
            await names(served, G0)
        machine.write_cdi_spec(["all"], "etc/cdi/gds.yaml", "nvidia.com/gds")
        await served.until_unwell()
        assert await names(served, G0) == [f"nvidia.com/gpu={G0}", "nvidia.com/gds=all"]


async def test_a_claim_gets_cdi_names_and_no_variable_that_another_request_would_overwrite(machine, serve):
    machine.add_gpus(2).write_cdi_spec(machine.uuids)
    async with serve() as served:
        grant = Grant(devices=served.snapshot.devices, claim=Claim(namespace="default", name="gpus", uid="1"))
        assert served.inventory.driver.prepare(grant) == Edits(cdi_devices=[f"nvidia.com/gpu={id}" for id in (G0, G1)])


async def test_the_spec_comes_unasked_since_old_pods_need_it_after_a_reboot(machine, serve, install_ctk):
    machine.add_gpus(2).write_cdi_spec(machine.uuids, "fresh")
    install_ctk(f"/bin/cat {machine.root}/fresh")
    async with serve(CDI):
        await eventually((machine.root / "run/cdi/nvidia.yaml").exists)


async def test_a_switch_for_absent_hardware_adds_no_cdi_device(machine, serve, install_ctk):
    machine.add_gpus(1).write_cdi_spec(machine.uuids)
    install_ctk("echo 'invalid device, empty device edits' >&2; exit 1")
    async with serve("flags: {mofedEnabled: true, plugin: {deviceListStrategy: cdi-cri}}") as served:
        assert await names(served, G0) == [f"nvidia.com/gpu={G0}"]


async def test_an_absolute_link_on_the_host_is_followed_under_the_host_root(machine, serve, install_ctk):
    machine.add_gpus(1).write_cdi_spec(machine.uuids, "fresh")
    calls = install_ctk(f"/bin/cat {machine.root}/fresh")
    (machine.root / "store").mkdir()
    for path in "usr/bin/nvidia-ctk", "usr/lib64/libnvidia-ml.so.1":
        moved = (machine.root / path).rename(machine.root / "store" / path.rpartition("/")[2])
        (machine.root / path).symlink_to(f"/store/{moved.name}")
    async with serve(CDI) as served:
        assert await names(served, G0) == [f"nvidia.com/gpu={G0}"]
    assert f"--library-search-path={machine.root}/store" in calls.read_text().split()
    assert (machine.root / "run/cdi/nvidia.yaml").stat().st_mode & 0o777 == 0o644, "a rootless runtime reads it too"
