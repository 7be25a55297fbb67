import io
import json
import os
import re
import shlex
import signal
import stat
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import yaml
from rich.console import Console

from kubeplug.cli.node.startup import running_node
from kubeplug.cli.node.view import _screen
from kubeplug.cluster.api import RESOURCE_SLICES
from kubeplug.node import Node
from tests.cli.test_node import GPU, answer, command
from tests.cluster.harness import ASSETS
from tests.node.dra import manifests
from tests.node.dra.stub import DraStub
from tests.support.processes import KUBEPLUG, Process, thread_files
from tests.support.waiting import until

ADMIN = {"resource.kubernetes.io/admin-access": "true"}
EXAMPLE = Path(__file__).parents[2] / "examples/simulated-gpus/pod.yaml"


def children(process):
    return [int(pid) for text in thread_files(process.pid, "children") for pid in text.split()]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def programs(directory, etcd, api_server):
    for name, script in ("etcd", etcd), ("kube-apiserver", api_server):
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    (directory / "tmp").mkdir()
    return {"KUBEBUILDER_ASSETS": str(directory), "TMPDIR": str(directory / "tmp")}


def test_with_no_api_server_it_says_how_to_get_one(root, monkeypatch):
    monkeypatch.setenv("PATH", str(root))
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    result = command("--root", root, "--api", "dra")
    assert result.exit_code == 2
    assert "no etcd and no kube-apiserver" in result.stderr
    assert "setup-envtest" in result.stderr


@pytest.mark.parametrize(
    ("version", "status", "complaint"),
    [("Kubernetes v1.34.3", 1, "status 3: no disk"), ("Kubernetes v1.30.0", 2, "needs 1.32"), ("?", 2, "its version")],
)
def test_a_server_that_cannot_start_is_named_and_leaves_nothing(root, tmp_path, version, status, complaint):
    env = programs(tmp_path, "echo no disk; exit 3", f'[ "$1" = --version ] && exec echo "{version}"; exec sleep 999')
    with Process(*KUBEPLUG, "node", "--root", root, "--api", "dra", env=env) as node:
        assert (node.wait(), complaint in node.log) == (status, True)
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_servers_end_with_the_node_however_it_ends(root, tmp_path, ending):
    env = programs(tmp_path, "exec sleep 999", '[ "$1" = --version ] && exec echo Kubernetes v1.34.3; exec sleep 999')
    with Process(*KUBEPLUG, "node", "--root", root, "--api", "dra", env=env) as node:
        until(lambda: list(tmp_path.glob("tmp/*/kubeconfig")))
        servers = until(lambda: len(found := children(node)) == 2 and found)
        node.send(ending)
        node.wait()
    until(lambda: not any(map(is_alive, servers)))


def test_somebodys_kubeconfig_in_the_root_is_not_overwritten(root, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBEBUILDER_ASSETS", programs(tmp_path, "", "")["KUBEBUILDER_ASSETS"])
    (root / "kubeconfig").write_text("mine")
    assert "would be overwritten" in command("--root", root, "--api", "dra").stderr
    assert (root / "kubeconfig").read_text() == "mine"


async def test_the_live_view_shows_claims_and_says_when_a_driver_lacks_an_api_server(root):
    stub = DraStub(root)
    async with running_node(lambda _: Node(root), None, private=False, say=print) as (node, _), AsyncExitStack() as end:
        end.push_async_callback(stub.stop)
        await stub.start()
        await node.wait_for(lambda: any("start the node with --api dra" in event.message for event in node.events))
        (root / "cdi/stub.json").write_text(stub.spec())
        await node.cluster.create(RESOURCE_SLICES, stub.slice(node.node_name))
        await node.wait_for_allocatable(stub.name)
        pod = await node.admit("example.com/stub")
        stub.report(a="Unhealthy", message="\x1b[2J[red]hot")
        await node.wait_for(lambda: node.pod(pod).health_messages)
        console = Console(file=io.StringIO(), width=140, height=40, color_system=None)
        console.print(_screen(node, console))
    screen = re.sub(" +", " ", console.file.getvalue())
    assert "\x1b" not in screen
    for text in "stub.example.com 2 2 1", "connected Unhealthy: a", r"a Unhealthy: \x1b[2J[red]hot env A=yes":
        assert text in screen


@pytest.mark.cluster
@pytest.mark.timeout(200)
def test_a_session_with_a_dra_driver_in_another_process(root, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBEPLUG_ROOT", str(root))
    overrides = tmp_path / "overrides"
    with Process(*KUBEPLUG, "node", "--api", "dra", env=ASSETS | {"TMPDIR": str(tmp_path)}) as node:
        until(lambda: "kubelet: started" in node.log or not node.running, timeout=100)
        servers = children(node)
        assert stat.S_IMODE((root / "kubeconfig").stat().st_mode) == 0o600
        flags = shlex.split(node.log.partition("A DRA driver needs: ")[2].splitlines()[0])
        driver = f"{{use: simulated, options: {{overrides: {overrides}}}}}"
        with Process(*KUBEPLUG, "run", "--api", "dra", "--driver", driver, *flags):
            node.wait_for_log("8 published")
            node.wait_for_log("registered the DRAPlugin")
            env = answer("admit", EXAMPLE)["containers"][0]["env"]
            assert (env["GPU_DEVICE_3"], env["GPU_DEVICE_3_TIMESLICE_INTERVAL"]) == ("gpu-3", "Long")
            assert "env GPU_DEVICE_1=gpu-1" in command("admit", f"{GPU}=2").output
            assert "Unschedulable" in command("admit", f"{GPU}=6", "--name", "greedy").stderr
            assert command("delete", "greedy").exit_code == 0

            overrides.write_text('health.example.com/gpu-3="Unhealthy"\n')
            until(lambda: "gpu-3 Unhealthy: set to Unhealthy" in command("status").output)
            assert answer("status")["plugins"][0]["services"] == ["v1.DRAPlugin", "v1.DRAResourceHealth"]
            answer("reboot")
            until(lambda: [pod["phase"] for pod in answer("status")["pods"]] == ["Running"] * 2)
            until(lambda: answer("status")["free"] == {GPU: 5})
            assert command("delete", "gpu-user", "pod-1").exit_code == 0
            assert list((root / "cdi").iterdir()) == []

            watcher = manifests.claim("all", "gpu.example.com", adminAccess=True), manifests.pod("w", claim="all")
            pods = [manifests.pod(name, limits={GPU: 1}) for name in "ab"]
            text = yaml.safe_dump_all(manifests.in_namespace("ops", *pods, *watcher, labels=ADMIN))
            assert [pod["phase"] for pod in answer("admit", "-", stdin=text)["pods"]] == ["Running"] * 3
            assert answer("admit", "-", stdin=json.dumps(manifests.rule("one", device="gpu-1"))) == {"pods": []}
            until(lambda: [pod["name"] for pod in answer("status")["pods"]] == ["a", "w"])
            assert command("delete", "-f", "-", stdin=text).exit_code == 0
            assert answer("status")["pods"] == []

            second = "--root", root / "second", "--kubeconfig", root / "kubeconfig", "--node-name", "second"
            with Process(*KUBEPLUG, "node", *second) as other:
                other.wait_for_log("kubelet: started")
                assert other.terminate() == 0
            assert answer("status")["capacity"] == {GPU: 8}
        assert node.terminate() == 0
        assert "Traceback" not in node.log
    assert (len(servers), any(map(is_alive, servers))) == (2, False)
    assert (os.listdir(tmp_path), (root / "kubeconfig").exists()) == (["overrides"], False)
