"""`status`, `cordon` and `uncordon`, the last good config and profiles, with the real process."""

import asyncio
import json
import signal
import stat
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from kubeplug.cli.main import main
from kubeplug.cluster.api import EVENTS, RESOURCE_SLICES
from kubeplug.daemon import status as daemon_status
from kubeplug.model.dra_names import dns_label
from kubeplug.node import Node
from kubeplug.plugin.holdings.podresources import Container
from kubeplug.wire.rpc import RpcError
from tests.drivers.host.machine import Machine
from tests.support.kubelet import Kubelet
from tests.support.monitored import Monitored
from tests.support.processes import KUBEPLUG, Process
from tests.support.waiting import eventually
from tests.upgrade.http_cluster import served_over_http

pytestmark = pytest.mark.racy

STICK, GPU = "example.com/stick", "example.com/gpu"
A, B = "usb-0403-LAB-A", "usb-0403-LAB-B"
STICKS = "{name: stick, groups: [{each: true, usb: [{vendor: 0403, node: tty, mountPath: /dev/zigbee}]}]}"


@pytest.fixture
async def kubelet(root):
    async with Kubelet(root) as kubelet:
        yield await kubelet.start(pod_resources=True)


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    for number, serial in enumerate(["LAB-A", "LAB-B"]):
        machine.plug(f"1-{number + 1}", serial=serial, nodes=[("tty", f"ttyUSB{number}")])
    return machine


@pytest.fixture
def ask(root):
    async def ask(*arguments, status=0):
        env = {"KUBEPLUG_PLUGIN_DIRECTORY": str(root / "device-plugins")}
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments, env=env)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "json" in arguments else result.output

    return ask


def sticks(root, machine, device=STICKS):
    return Monitored(root, "--domain", "example.com", "--host-root", machine.root, "--device", device)


async def states(ask):
    return {each["id"]: each["state"] for each in (await ask("status", "-o", "json"))["devices"]}


async def test_status_shows_holders_and_a_stale_node_until_the_container_has_restarted(kubelet, machine, ask):
    async def holders():
        return (await ask("status", "-o", "json"))["devices"][0]["holders"]

    with sticks(kubelet.root, machine):
        plugin = await kubelet.plugin(STICK, health={A: "Healthy", B: "Healthy"})
        (link,) = (Path(spec.host_path) for spec in (await plugin.allocate(A)).devices)
        kubelet.held = {STICK: [A]}
        report = await ask("status", "-o", "json")
        assert [(each["id"], each["state"], each["health"]) for each in report["devices"]] == [
            (A, "held", "Healthy"),
            (B, "free", "Healthy"),
        ]
        assert await holders() == [{"namespace": "default", "pod": "holder", "container": "app", "stale": False}]
        assert [(each["name"], each["state"]) for each in report["plugins"]] == [(STICK, "registered")]
        (socket,) = kubelet.directory.glob(".kubeplug/control/*")
        assert (stat.S_IMODE(socket.stat().st_mode), stat.S_IMODE(socket.parent.stat().st_mode)) == (0o600, 0o700)

        machine.unplug("1-1")
        await kubelet.plugin(STICK, health={A: "Unhealthy", B: "Healthy"})
        assert await states(ask) == {A: "gone", B: "free"}
        machine.plug("1-1", serial="LAB-A", nodes=[("tty", "ttyUSB2")])
        await kubelet.plugin(STICK, health={A: "Healthy", B: "Healthy"})
        assert [(await holders())[0]["stale"] for _ in range(2)] == [True, True]
        text = await ask("status")
        assert "default/holder/app (stale)" in text
        assert max(map(len, text.splitlines())) <= 80
        assert str(link.readlink()) == "/dev/ttyUSB2"  # As the runtime does at a restart.
        assert not (await holders())[0]["stale"]


async def test_a_cordon_holds_over_a_replug_a_kill_and_a_new_id_and_evicts_nobody(kubelet, machine, ask):
    with sticks(kubelet.root, machine) as process:
        plugin = await kubelet.plugin(STICK, health={A: "Healthy", B: "Healthy"})
        await plugin.allocate(A)
        kubelet.held = {STICK: [A]}
        assert f"did you mean '{A}'?" in await ask("cordon", "usb-0403-lab-a1", status=1)
        await ask("status")
        assert "the pod default/holder can go on" in await ask(
            "cordon", "/dev/ttyUSB0", "--reason", "drops \x1b[31mframes"
        )
        assert (await states(ask), plugin.health[A]) == ({A: "cordoned", B: "free"}, "Healthy")
        with pytest.raises(RpcError, match="it is cordoned: drops"):
            await plugin.allocate(A)
        assert "drops \\x1b[31mframes" in await ask("status")
        assert process.metrics()["kubeplug_cordoned_device", A, STICK] == 1
        kubelet.held = {}
        await kubelet.plugin(STICK, health={A: "Unhealthy", B: "Healthy"})
        process.send(signal.SIGKILL)
    machine.unplug("1-1")
    machine.plug("1-4", serial="LAB-A", nodes=[("tty", "ttyUSB7")])
    with sticks(kubelet.root, machine, "{name: stick, groups: [{paths: [/dev/ttyUSB*]}]}") as process:
        plugin = await kubelet.plugin(STICK, after=plugin)
        assert list(plugin.health.values()) == ["Healthy", "Unhealthy"]
        short = list(plugin.health)[1][:12]
        assert short in await ask("status")
        assert (await ask("uncordon", short, "-o", "json"))["cordoned"] is False
        await kubelet.until(lambda: set(plugin.health.values()) == {"Healthy"})
        assert process.terminate() == 0
    assert not list(kubelet.directory.glob(".kubeplug/control/*"))


async def test_a_cordon_of_a_device_that_is_away_is_shown_and_can_be_lifted(kubelet, machine, ask):
    with sticks(kubelet.root, machine):
        await kubelet.plugin(STICK, health={A: "Healthy", B: "Healthy"})
        await ask("cordon", B)
        machine.unplug("1-2")
        await kubelet.plugin(STICK, health={A: "Healthy"})
        assert f"{B} of {STICK} is not here now" in await ask("status")
        await ask("uncordon", B)
        machine.plug("1-2", serial="LAB-B", nodes=[("tty", "ttyUSB1")])
        await kubelet.plugin(STICK, health={A: "Healthy", B: "Healthy"})


@pytest.mark.parametrize(
    ("content", "health", "text"),
    [
        ('{"version":1,"cordons":[{"resource":"example.com/gpu","id":"gpu-0","later":1}]}', "Unhealthy", None),
        ('{"version":2,"cordons":[{"resource":"example.com/gpu","id":"gpu-0"}]}', "Unhealthy", "a newer kubeplug"),
        ('{"version":1,"cor', "Healthy", "is unreadable"),
    ],
    ids=["format 1", "newer", "damaged"],
)
async def test_stored_cordons_open_and_odd_ones_are_left_alone(kubelet, ask, content, health, text):
    (file := kubelet.directory / ".kubeplug/cordons.json").parent.mkdir()
    file.write_text(content)
    with Monitored(kubelet.root, "--driver", "simulated"):
        assert (await kubelet.plugin(GPU)).health["gpu-0"] == health
        if text:
            assert text in await ask("cordon", "gpu-1", status=1)
            assert text in str((await ask("status", "-o", "json"))["notes"])
    assert file.read_text() == content


async def test_near_misses_of_ids_and_resources(kubelet, machine, ask):
    with sticks(kubelet.root, machine, "{name: stick, groups: [{paths: [/dev/ttyUSB*]}]}"):
        id, _ = (await kubelet.plugin(STICK)).health
        for arguments, text in [
            ([id[:5] + "x" + id[6:12]], f"did you mean '{id}'?"),
            (["ttyusb1"], "did you mean '/dev/ttyUSB1'?"),
            ([id, "--resource", "stick"], f"no resource 'stick'; did you mean '{STICK}'?"),
            ([STICK], f"is a resource; name one of its devices: {id}"),
            (["\x1b[2J[red]"], "no device '\\x1b[2J[red]'; 'kubeplug status' lists them"),
        ]:
            assert text in await ask("cordon", *arguments, status=1)


async def test_with_no_process_the_error_says_where_to_run_it(ask):
    assert "no 'kubeplug run' answers in" in await ask("status", status=1)


async def test_the_socket_comes_when_the_kubelets_directory_does(root, ask):
    with Monitored(root, "--driver", "simulated") as process:
        process.wait_for_log("waiting for")
        (root / "device-plugins").mkdir()
        await eventually(lambda: list(root.glob("device-plugins/.kubeplug/control/*.sock")))
        assert (await ask("status", "-o", "json"))["plugins"][0]["state"] == "waiting"


@pytest.mark.parametrize(
    "bad",
    [
        "drivers: [",
        "drivers: [{use: simulated, options: {count: x}}]",
        "drivers: [simulted, host]",
        "{api: dra, drivers: [simulated]}",  # It has no credentials.
    ],
)
async def test_a_start_on_a_bad_config_serves_the_last_good_one_and_is_not_ready(
    kubelet, tmp_path, ask, monkeypatch, bad
):
    (file := tmp_path / "config.yaml").write_text("drivers: [{use: simulated, options: {count: 1}}]")
    arguments = "--config", file, "--keep-last-good-config"
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with Monitored(kubelet.root, *arguments) as process:
        await kubelet.plugin(GPU, health={"gpu-0": "Healthy"})
        file.write_text(good := "drivers: [{use: simulated, options: {count: 2}}]")
        plugin = await kubelet.plugin(GPU, health={"gpu-0": "Healthy", "gpu-1": "Healthy"})
        file.write_text(bad)
        await eventually(lambda: "the old one stays in use" in process.log)
        config = (await ask("status", "-o", "json"))["config"]
        assert (bool(config["refused"]), config["lastGood"], process.get("/readyz")[0]) == (True, False, 200)
    with Monitored(kubelet.root, *arguments) as process:
        assert len((await kubelet.plugin(GPU, after=plugin)).health) == 2
        assert "started on the last good config" in process.get("/readyz")[1]
        assert "THE CONFIG IS REFUSED" in process.log
        assert "Config: the last good one" in await ask("status")
        file.write_text(good)
        await eventually(lambda: process.get("/readyz")[0] == 200)


async def test_the_last_good_config_brings_its_address_and_an_untried_one_is_not_stored(kubelet, tmp_path):
    def started():
        directory = "--plugin-directory", kubelet.directory
        return Process(*KUBEPLUG, "run", *directory, "--config", file, "--keep-last-good-config")

    (file := tmp_path / "config.yaml").write_text("{listen: '127.0.0.1:0', drivers: [simulated]}")
    with started() as process:
        plugin = await kubelet.plugin(GPU)
        file.write_text("{listen: nonsense, drivers: [{use: simulated, options: {count: 1}}]}")
        await eventually(lambda: "config reloaded" in process.log)
    with started() as process:
        await kubelet.plugin(GPU, after=plugin)
        await eventually(lambda: "listening on 127.0.0.1" in process.log)
        assert "THE CONFIG IS REFUSED" in process.log


async def test_a_stored_config_of_format_1_opens_and_without_the_flag_a_bad_file_ends_the_process(kubelet, tmp_path):
    (stored := kubelet.directory / f".kubeplug/config/{dns_label('r/edge')}.json").parent.mkdir(parents=True)
    stored.write_text('{"version":1,"document":{"keys":{"drivers":[{"keys":{"use":{"quoted":"simulated"}}}]}}}')
    (file := tmp_path / "config.yaml").write_text("drivers: [")
    with Monitored(kubelet.root, "--config", file, "--profile", "r/edge") as process:
        await eventually(lambda: not process.running)
        assert process.terminate() == 2
    with Monitored(kubelet.root, "--config", file, "--profile", "r/edge", "--keep-last-good-config"):
        assert len((await kubelet.plugin(GPU)).health) == 8


async def test_of_two_profiles_on_a_node_only_the_first_by_name_serves(kubelet, ask):
    def profile(name, count):
        return Monitored(
            kubelet.root, "--profile", name, "--driver", f"{{use: simulated, options: {{count: {count}}}}}"
        )

    async def serves(count):
        await kubelet.until(lambda: kubelet.live(GPU) and len(kubelet.live(GPU).health) == count)

    with profile("release/zigbee", 1) as second:
        await serves(1)
        with profile("release/gpu", 2) as first:
            await serves(2)
            await eventually(lambda: second.log.count("listening on") == 2)
            report = await ask("status", "-o", "json")
            assert "the profiles gpu, zigbee all match this node, and only gpu is served" in str(report["notes"])
            assert (len(report["devices"]), report["config"]["profile"], second.get("/readyz")[0]) == (2, "gpu", 200)
            first.send(signal.SIGKILL)
            await serves(1)


async def test_an_outranked_profile_is_ready_whatever_config_it_started_on(kubelet, tmp_path):
    (file := tmp_path / "config.yaml").write_text("drivers: [simulated]")
    second = "--profile", "release/b", "--config", file, "--keep-last-good-config"
    with Monitored(kubelet.root, *second):
        plugin = await kubelet.plugin(GPU)
    file.write_text("drivers: [")
    with Monitored(kubelet.root, "--profile", "release/a", "--driver", "simulated"):
        await kubelet.plugin(GPU, after=plugin)
        with Monitored(kubelet.root, *second) as process:
            assert process.get("/readyz") == (200, "ok\n")


async def test_a_device_that_is_held_through_the_other_api_is_one_device_to_a_cordon(root, ask, monkeypatch):
    async with Node(root) as node, served_over_http(node.cluster, root / "kubeconfig"):
        monkeypatch.setenv("KUBEPLUG_KUBECONFIG", str(root / "kubeconfig"))
        common = "--driver=simulated", f"--node-name={node.node_name}", f"--cdi-dir={root}/cdi"
        with Monitored(root, *common):
            await node.wait_for_allocatable(GPU)
            (held,) = (await node.admit(GPU)).device_ids
        with Monitored(root, *common, "--api=dra"):
            await node.wait_for(lambda: node.published and node.registrations[-1].connected)
            assert "the pod default/pod-1 can go on" in await ask("cordon", held)
            assert (await ask("uncordon", held, "-o", "json"))["cordoned"] is False


async def test_a_profile_that_gives_way_takes_its_slices_back_and_a_device_plugin_writes_events(root, ask, monkeypatch):
    async with Node(root) as node, served_over_http(node.cluster, root / "kubeconfig"), asyncio.timeout(25):
        monkeypatch.setenv("KUBEPLUG_KUBECONFIG", str(root / "kubeconfig"))
        common = "--driver=simulated", f"--node-name={node.node_name}", f"--cdi-dir={root}/cdi"
        with Monitored(root, *common, "--profile=release/b", "--api=dra"):
            await eventually(lambda: node.cluster.objects(RESOURCE_SLICES))
            with Monitored(root, *common, "--profile=release/a") as first:
                await eventually(lambda: not node.cluster.objects(RESOURCE_SLICES))
                await eventually(lambda: f"{GPU}: registered" in first.log)

                def is_reported():
                    return "DeviceCordoned" in str(node.cluster.objects(EVENTS))

                # Events start after the lists do, and a cordon from before then is no news, so each is of another GPU.
                for index in range(8):
                    await ask("cordon", f"gpu-{index}")
                    with suppress(TimeoutError):
                        await asyncio.wait_for(eventually(is_reported), 2)
                        break
                assert is_reported()


async def test_an_api_server_that_hangs_costs_an_answer_one_time_out_however_many_holders_are_stale(monkeypatch):
    async def hang(*_, **__):
        await asyncio.Event().wait()

    monkeypatch.setattr(daemon_status, "_POD_TIMEOUT", 0.01)
    serving = Mock(cluster=Mock(get=Mock(side_effect=hang)))
    status = daemon_status.NodeStatus(serving, Mock(), Mock())
    assert [await status._started_after(Container("default", pod, "app"), 1.0) for pod in "abc"] == [False] * 3
    assert serving.cluster.get.call_count == 1
