import re
from pathlib import Path

import pytest

from tests.support.processes import KUBEPLUG, Process


def demo(*arguments, **settings):
    with Process(*KUBEPLUG, "demo", *arguments, **settings) as process:
        return process.wait(), re.sub(r" +", " ", process.log)


def test_with_no_config_it_serves_gpus_and_the_usual_devices_that_exist(tmp_path):
    (tmp_path / "dev/net").mkdir(parents=True)
    (tmp_path / "dev/net/tun").symlink_to("../fuse")
    (tmp_path / "dev/fuse").touch()
    (tmp_path / "config.yaml").write_text("unrelated: [")
    deep = tmp_path / ("d" * 100)
    deep.mkdir()

    status, output = demo("--host-root", tmp_path, cwd=tmp_path, env={"TMPDIR": str(deep)})

    assert status == 0
    assert "devic.es/fuse a68db766f638034740111848aafee2d2dcd6b642 Healthy device /dev/fuse (mrw)" in output
    assert re.search(r"pod-3 example.com/gpu gpu-0 Healthy .*env GPU_DEVICE_0=gpu-0", output)
    assert "kvm" not in output
    assert re.search(r"Recovered in [\d.]+ ms: 24 devices of 3 resources", output)
    assert "3 of 3 pods still running" in output
    assert "3 of 3 pods running again" in output
    shown = re.search(r"```text\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)[1]
    assert "kubeplug withholds" in shown
    assert output.endswith(shown)


def test_a_driver_that_fails_its_pod_fails_the_demo(tmp_path):
    (tmp_path / "card.py").write_text(
        "from kubeplug import *\n"
        "class Card(Driver):\n"
        "    name = 'card.example.com'\n"
        "    def discover(self): yield Device(id='[red]a', resource='example.com/card')\n"
        "    def prepare(self, grant): raise OSError('no \\x1b[2J bitstream')\n"
    )
    status, output = demo("--driver", f"{tmp_path}/card.py:Card")
    assert status == 1
    assert "example.com/card [red]a Healthy" in output
    assert "UnexpectedAdmissionError" in output
    assert "no \\x1b[2J bitstream" in output


def test_with_nothing_healthy_it_says_why():
    status, output = demo("--device", "{name: stick, groups: [{paths: [/dev/no-such-stick]}]}")
    assert status == 1
    assert "/dev/no-such-stick" in output
    assert "No device is healthy" in output


def test_under_dra_it_shows_the_resolved_edits_and_releases_the_claims():
    status, output = demo("--api", "dra", "--driver", "{use: simulated, options: {count: 2, partitions: 2}}")
    assert status == 0
    assert "env GPU_DEVICE_0_PARTITION_0=gpu-0-partition-0" in output
    assert re.search(r"Recovered in [\d.]+ ms: 6 devices", output)
    assert "1 of 1 pod running again" in output
    assert output.endswith("1 of 1 pod ended.\n")


@pytest.mark.parametrize("only_dra", ["def release(self, grant): pass", "apis = ['dra']"])
def test_a_driver_that_supports_only_dra_is_served_so_unless_an_api_is_named(tmp_path, only_dra):
    (tmp_path / "card.py").write_text(
        "from kubeplug import *\n"
        "class Card(Driver):\n"
        "    name = 'card.example.com'\n"
        "    def discover(self): yield Device(id='a', resource='example.com/card', edits=Edits(env={'CARD': 'a'}))\n"
        f"    {only_dra}\n"
    )
    status, output = demo("--driver", f"{tmp_path}/card.py:Card", "--driver", "simulated")
    assert status == 0, output
    assert "deletes every plugin's socket and every ResourceSlice" in output
    assert "2 of 2 pods ended" in output
    status, output = demo("--driver", f"{tmp_path}/card.py:Card", "--api", "device-plugin")
    assert (status, "dra" in output) == (2, True)
