import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from kubeplug import Device, Driver, KubeplugError
from kubeplug.drivers.simulated import Simulated
from kubeplug.testing import PodError, SyncNode, Timers, WaitTimeout

GPU, STUB = "example.com/gpu", "example.com/stub"


@pytest.mark.racy
def test_a_pod_keeps_its_gpu_through_a_restart_and_a_reboot(node):
    node.serve(Simulated(count=2))
    pod = node.admit({GPU: 1})
    node.restart()
    assert node.admit(GPU).device_ids == ["gpu-1"]
    node.reboot()
    assert node.pod(pod).phase == "Running"
    assert node.pod(pod).edits.env == {"GPU_DEVICE_0": "gpu-0"}


class Switchable(Driver):
    name = "switch.example.com"
    health = "Healthy"

    def discover(self):
        yield Device(id="only", resource=GPU, health=self.health)


@pytest.mark.racy
def test_a_driver_can_be_changed_stopped_and_started_before_the_kubelet(node):
    served = node.serve(driver := Switchable())
    pod = node.admit(GPU)
    for driver.health in "Unhealthy", "Healthy":
        served.rescan()
        node.wait_for_health(pod, driver.health)
    served.stop()
    node.wait_for_allocatable(GPU, 0)
    node.stop_kubelet()
    node.serve(Switchable)
    node.start_kubelet()
    assert node.allocatable == node.capacity == {GPU: 1}


@pytest.mark.racy
@pytest.mark.kubeplug(kubelet_version="1.34", timers=Timers().scaled(0.0001))
def test_a_stub_can_be_scripted(node):
    stub = node.stub(devices=["a", "b"])
    stub.fail("Allocate", "on fire")
    with pytest.raises(PodError, match="on fire"):
        node.admit(STUB)
    stub.heal("Allocate")
    stub.set_health("a", "Unhealthy")
    node.wait_for(lambda: node.allocatable[STUB] == 1)
    assert node.admit(STUB).device_ids == ["b"]
    stub.vanish()
    node.wait_for(lambda: node.capacity[STUB] == 0)
    assert len(list(node.plugin_directory.glob("stub-*.sock"))) == 1
    stub.stop()
    assert list(node.plugin_directory.glob("stub-*.sock")) == []
    assert "1.34" in node.events[0].message


def test_failures_explain_themselves(node):
    class Broken(Switchable):
        def discover(self):
            raise OSError("no bus")

    with pytest.raises(KubeplugError, match=r"offers no device.*no bus"):
        node.serve(Broken)
    with pytest.raises(ValueError, match="use one of GetDevicePluginOptions"):
        node.stub().hang("allocate")
    node.timeout = 0.01
    with pytest.raises(WaitTimeout, match=f"3 of {STUB}(.|\n)*2 of 2 healthy"):
        node.wait_for_allocatable(STUB, 3)
    with pytest.raises(RuntimeError, match="cannot wait"):
        node.wait_for(node.restart)


def test_a_closed_node_says_so_and_leaves_no_directory():
    with SyncNode() as node:
        node.stub(reconnect=True)
    assert not node.root.exists()
    with pytest.raises(RuntimeError, match="has been closed"):
        node.restart()


USERS_TESTS = """
    import asyncio, sys
    from kubeplug import Device, Driver

    class Tidy(Driver):
        name = "tidy.example.com"
        def discover(self):
            yield Device(id="one", resource="example.com/thing")

    class Leaky(Tidy):
        async def __aenter__(self):
            self.task = asyncio.create_task(self.poll())
        async def poll(self):
            await asyncio.Event().wait()

    def test_nothing_heavy_is_imported_until_it_is_used():
        assert not {"grpclib", "kubeplug.node", "google.protobuf"} & set(sys.modules)

    def test_tidy(node, tmp_path):
        node.serve(Tidy)
        assert node.admit("example.com/thing").device_ids == ["one"]

    def test_leaky(node):
        node.serve(Leaky)

    def test_greedy(node):
        node.serve(Tidy)
        node.admit({"example.com/thing": 2})
"""


def test_in_a_users_project_with_a_deep_temporary_directory(tmp_path, monkeypatch):
    (deep := tmp_path / ("deep" * 30)).mkdir()
    monkeypatch.setenv("TMPDIR", str(deep))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_mine.py").write_text(textwrap.dedent(USERS_TESTS))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "kubeplug"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert "1 failed, 3 passed, 1 error" in output
    assert "Leaky.poll() at " in output
    assert "too few devices: 2 needed, 1 free" in output
    assert "kubeplug node events" in output


EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/testing.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_the_manuals_examples_pass(number, machine):
    exec(EXAMPLES[number], names := {})
    (example,) = [value for name, value in names.items() if name.startswith("test_")]
    marks = getattr(example, "pytestmark", [])
    with SyncNode(**(marks[0].kwargs if marks else {})) as node:
        example(machine if "(machine):" in EXAMPLES[number] else node)


def test_a_wait_takes_its_own_timeout_or_else_the_nodes(node):
    with pytest.raises(WaitTimeout, match=r"waited 0\.02 s"):
        node.wait_for_allocatable("example.com/none", timeout=0.02)
    node.timeout = 0.01
    with pytest.raises(WaitTimeout, match=r"waited 0\.01 s"):
        node.wait_for_allocatable("example.com/none")
