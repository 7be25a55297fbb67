import fcntl
import io
import json
import os
import socket
import stat
import subprocess

import msgspec
import pytest
from click.testing import CliRunner
from rich.console import Console

from kubeplug.cli.main import main
from kubeplug.cli.node.control import Reboot, ask, serve_control
from kubeplug.cli.node.report import status_report
from kubeplug.cli.node.view import _screen
from kubeplug.errors import ConfigError
from kubeplug.node import Node
from kubeplug.system.threads import in_daemon_thread
from kubeplug.testing import StubPlugin
from tests.support.processes import KUBEPLUG, Process
from tests.support.waiting import until

GPU = "example.com/gpu"
POD = """
apiVersion: v1
kind: Pod
metadata: {name: train, namespace: team}
spec:
  initContainers: [{name: flash, resources: {limits: {example.com/gpu: 1}}}]
  containers: [{name: app, image: busybox, resources: {limits: {example.com/gpu: 2}}}]
"""


def command(*words, stdin=None):
    return CliRunner().invoke(main, ["node", *map(str, words)], input=stdin, catch_exceptions=False)


def answer(*words, stdin=None):
    result = command(*words, "-o", "json", stdin=stdin)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_a_session_with_a_plugin_in_another_process(root, monkeypatch):
    plugin_command = *KUBEPLUG, "run", "--driver=simulated", f"--plugin-directory={root}/device-plugins"
    with Process(*KUBEPLUG, "node", "--root", root, "--kubelet-version=1.34") as node, Process(*plugin_command):
        node.wait_for_log(f"{GPU}: 8 of 8 healthy")
        assert "No containers run here" in node.log
        assert stat.S_IMODE((root / "control.sock").stat().st_mode) == 0o600
        with socket.socket(socket.AF_UNIX) as idle, socket.socket(socket.AF_UNIX) as confused:
            idle.connect(str(root / "control.sock"))
            confused.connect(str(root / "control.sock"))
            confused.sendall(b"\xff{\n")
            assert b"cannot read the request" in confused.recv(1000)
            assert answer("--root", root, "status")["allocatable"] == {GPU: 8}

        assert "env GPU_DEVICE_0=gpu-0" in command("admit", "--root", root, f"{GPU}=1").output
        monkeypatch.setenv("KUBEPLUG_ROOT", str(root))
        init, app = answer("admit", "-", stdin=POD)["containers"]
        assert (init["state"], init["allocatedResourcesStatus"]) == ("terminated", [])
        assert [item["resourceID"] for item in app["allocatedResourcesStatus"][0]["resources"]] == ["gpu-1", "gpu-2"]
        greedy = command("admit", f"{GPU}=6", "--name", "greedy")
        assert (greedy.exit_code, "6 needed, 5 free" in greedy.stderr) == (1, True)
        assert command("delete", "greedy", "team/train").exit_code == 0
        two = POD + "---" + POD.replace("train", "greedy").replace("gpu: 2", "gpu: 6")
        both = command("admit", "-", stdin=two)
        assert (both.exit_code, "team/train" in both.stdout) == (1, True)
        assert "the pod team/greedy is Failed" in both.stderr
        assert command("delete", "-f", "-", stdin=two).exit_code == 0

        assert answer("restart")["pods"][0]["containers"][0]["restarts"] == 0
        until(lambda: answer("status")["allocatable"] == {GPU: 8})
        status = answer("reboot")
        assert [(pod["phase"], pod["containers"][0]["restarts"]) for pod in status["pods"]] == [("Running", 1)]
        assert [plugin["state"] for plugin in status["plugins"]] == ["connected"]
        assert status["free"] == {GPU: 7}

        second = command()
        assert (second.exit_code, "a kubelet is serving" in second.stderr) == (1, True)
        assert node.terminate() == 0
        assert "Traceback" not in node.log
        assert "\x1b" not in node.log
    of_the_killed_plugin = {*root.glob("device-plugins/kp-*"), *root.glob("device-plugins/.kubeplug/control/*")}
    assert set(root.rglob("*.sock")) - of_the_killed_plugin == set()


def test_a_killed_node_can_be_started_again(root):
    for _ in range(2):
        with Process(*KUBEPLUG, "node", "--root", root) as node:
            node.wait_for_log("kubelet: started")
            assert "No plugin has listed" in command("status", "--root", root).output
    assert "no node is running" in command("status", "--root", root).stderr


def test_a_reader_who_stalls_does_not_stop_the_node_and_one_who_leaves_ends_it_quietly(root):
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    words = [*KUBEPLUG, "node", "--root", root]
    with open(reading, "rb") as reader, subprocess.Popen(words, stdout=writing, stderr=subprocess.PIPE) as node:
        try:
            os.close(writing)
            until((root / "control.sock").exists)
            until(lambda: command("status", "--root", root).exit_code == 0)
            assert answer("restart", "--root", root)["kubeletRunning"]
            (root / "dra_manager_state").write_text("{")
            assert "is corrupt" in command("restart", "--root", root).stderr
            assert "The kubelet is stopped" in command("status", "--root", root).output
            reader.close()
            assert (node.communicate(timeout=30)[1], node.returncode) == (b"", 1)
        finally:
            node.kill()
    assert list(root.rglob("*.sock")) == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--kubelet-version", "1.20"], "use one of 1.32"),
        (["--time-scale", "0"], "above 0"),
        (["--root", ""], "it is empty"),
        (["--kubelet-version", "1.34", "restart"], "--kubelet-version cannot change a running node"),
        (["admit", "x" * 300 + "=1"], "not a valid resource name"),
        (["admit", "gpu=1"], "it has no domain"),
        (["admit", f"{GPU}=two"], "expected a whole number"),
        (["admit", GPU], f"write {GPU}=1"),
        (["admit", f"{GPU}=1", f"{GPU}=2"], "once for each resource"),
        (["admit", f"{GPU}=1", "--name", "Big"], "not a valid name"),
        (["admit", f"{GPU}=1", "--timeout", "nan"], "above 0"),
        (["admit", "missing.yaml"], "cannot read the file"),
        (["delete"], "either the pods' names or --filename"),
        (["admit", "-"], "spec.containers: missing"),
    ],
)
def test_bad_usage_is_named(root, words, message):
    result = command("--root", root, *words, stdin="")
    assert result.exit_code == 2
    assert message in result.stderr


async def test_the_live_view_fits_the_terminal_and_keeps_a_plugins_text_as_text(root):
    hostile = "\x1b[2J[red]x"
    async with Node(root) as node, StubPlugin(root, GPU, [hostile, *map(str, range(40))]) as stub:
        await node.wait_for_allocatable(GPU)
        for _ in range(30):
            await node.admit(GPU)
        stub.set_health(hostile, "Unhealthy")
        await node.wait_for_allocatable(GPU, 40)
        console = Console(file=io.StringIO(), width=100, height=24, color_system=None)
        console.print(_screen(node, console))
    screen = console.file.getvalue()
    assert len(screen.splitlines()) <= 24
    assert "\x1b" not in screen
    for text in r"Unhealthy: \x1b[2J[red]x", "pod-30", "shows the rest", "40 of 41 healthy":
        assert text in screen


async def test_the_status_names_refused_plugins_however_they_are_named(root):
    not_text = "\udcff.sock"
    async with (
        Node(root) as node,
        StubPlugin(root, GPU, registry=True, socket=f"good{not_text}"),
        StubPlugin(root, "x" * 1_000_000, registry=True, socket=f"bad{not_text}"),
    ):
        await node.wait_for(lambda: node.allocatable and node.kubelet.plugins.problems)
        encoded = msgspec.json.encode(status_report(node))
    assert len(encoded) < 5000
    states = {plugin["name"]: plugin["state"] for plugin in json.loads(encoded)["plugins"]}
    assert states == {GPU: "connected", r"bad\udcff.sock": "refused"}


def test_a_manifest_is_read_from_a_pipe_and_one_with_no_writer_is_refused(root, monkeypatch):
    monkeypatch.setattr("kubeplug.config.reading._PIPE_TIMEOUT", 0)
    os.mkfifo(root / "pod.yaml")
    result = command("--root", root, "admit", root / "pod.yaml")
    assert (result.exit_code, "is a pipe that nothing writes to" in result.stderr) == (2, True)
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(POD.encode())
        assert "no node is running" in command("--root", root, "admit", f"/dev/fd/{reading}").stderr


@pytest.mark.parametrize("word", ["a\nerror: b\udce9\x1b[2J.yaml", "a\nerror: b", "a.io/b\nerror: c=1"])
def test_an_odd_argument_is_named_in_one_line(root, word):
    result = command("--root", root, "admit", word)
    assert (result.exit_code, result.stderr.removesuffix("\n").isprintable()) == (2, True)


def test_a_pod_that_is_too_large_for_the_nodes_socket_is_refused_before_it_is_sent(root):
    devices = {
        "requests": [{"name": "a", "deviceClassName": "a"}],
        "config": [{"opaque": {"driver": "a.io", "parameters": {"a": "b" * 10_000}}}] * 3,
    }
    template = {"kind": "ResourceClaimTemplate", "metadata": {"name": "t"}, "spec": {"spec": {"devices": devices}}}
    claims = [{"name": f"c{number}", "resourceClaimTemplateName": "t"} for number in range(200)]
    pod = {"spec": {"containers": [{"name": "app"}], "resourceClaims": claims}}
    result = command("--root", root, "admit", "-", stdin=json.dumps({"kind": "List", "items": [template, pod]}))
    assert (result.exit_code, "limit of 4 MiB" in result.stderr) == (2, True)


async def test_an_error_reaches_the_command_whatever_bytes_the_root_has(root):
    async with Node(root / "caf\udce9") as node, serve_control(node):
        node.layout.boot_id.mkdir()
        with pytest.raises(ConfigError, match=r"cannot use .*/caf\\udce9/boot_id"):
            await in_daemon_thread(lambda: ask(node.root, Reboot()), "asking")
