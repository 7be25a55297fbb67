import json
import signal

import pytest

from tests.support.kubelet import Kubelet
from tests.support.monitored import Monitored
from tests.support.trouble import no_descriptors
from tests.support.waiting import eventually

pytestmark = pytest.mark.racy

GPU, NULL, ZERO = "example.com/gpu", "example.com/null", "example.com/zero"


def config(null=2, zero=None, gpus=2):
    counts = {"null": null, "zero": zero}
    devices = [{"name": name, "groups": [{"count": n, "paths": [f"/dev/{name}"]}]} for name, n in counts.items() if n]
    drivers = [{"use": "simulated", "options": {"count": gpus}}] if gpus else []
    return json.dumps({"domain": "example.com", "devices": devices, "drivers": drivers})


@pytest.fixture
async def kubelet(root):
    async with Kubelet(root) as kubelet:
        yield await kubelet.start()


async def lists(kubelet, resource, count):
    await kubelet.until(lambda: kubelet.live(resource) and len(kubelet.live(resource).health) == count)
    return kubelet.live(resource)


async def test_only_what_has_changed_is_touched(kubelet, tmp_path):
    file = tmp_path / "config.json"
    file.write_text(config())
    with Monitored(kubelet.root, "--config", file) as process:
        null, gpu = await lists(kubelet, NULL, 2), await lists(kubelet, GPU, 2)
        file.write_text(config(zero=3))
        await lists(kubelet, ZERO, 3)
        file.write_text(config(zero=1, gpus=4))
        await lists(kubelet, ZERO, 1)
        assert await lists(kubelet, GPU, 4) is gpu
        assert [len(message.devices) for message in gpu.lists] == [2, 4]
        file.write_text(config(gpus=0))
        await lists(kubelet, GPU, 0)
        await lists(kubelet, ZERO, 0)
        file.write_text(config(gpus=1))
        await (await lists(kubelet, GPU, 1)).allocate("gpu-0")

        assert null.streaming
        assert len(null.lists) == 1
        assert kubelet.attempts == 3
        assert process.terminate() == 0


async def test_an_edit_that_met_a_shortage_of_descriptors_is_applied_once_that_is_over(kubelet, tmp_path):
    (file := tmp_path / "config.json").write_text(config(gpus=0))
    with Monitored(kubelet.root, "--config", file) as process:
        await lists(kubelet, NULL, 2)
        with no_descriptors(process.pid):
            file.write_text(config(null=3, gpus=0))
            await eventually(lambda: "the new config is refused" in process.log)
        await lists(kubelet, NULL, 3)


async def test_a_config_map_is_swapped_through_its_links(kubelet, tmp_path):
    def project(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "config.yaml").write_text(text)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    project("..1", config(null=1))
    (tmp_path / "config.yaml").symlink_to("..data/config.yaml")
    with Monitored(kubelet.root, "--config", tmp_path / "config.yaml"):
        for count in 1, 2, 3:
            await lists(kubelet, NULL, count)
            project(f"..{count + 1}", config(null=count + 1))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("devices: [", "config.yaml:2: not valid YAML"),
        ("", "nothing to serve"),
        (None, "cannot read the file"),
        (config().replace("simulated", "simulted"), "no driver of that name"),
        (config(null=5).replace('"use"', '"api": "dra", "use"'), "kubeconfig"),
    ],
    ids=["syntax", "empty", "deleted", "typo in a driver", "cannot start"],
)
async def test_a_bad_file_keeps_the_old_config_and_shows(kubelet, tmp_path, text, cause):
    file = tmp_path / "config.yaml"
    file.write_text(config())
    arguments = "--config", file, "--kubeconfig", tmp_path / "no-kubeconfig", "--cdi-dir", tmp_path
    with Monitored(kubelet.root, *arguments) as process:
        null, gpu = await lists(kubelet, NULL, 2), await lists(kubelet, GPU, 2)
        file.unlink() if text is None else file.write_text(text)
        await eventually(lambda: cause in process.log.partition("the old one stays in use")[2])
        metrics = process.metrics()
        assert metrics["kubeplug_config_valid",] == 0
        assert metrics["kubeplug_config_reloads_total", "refused"] == 1
        assert [(plugin.streaming, len(plugin.lists)) for plugin in (null, gpu)] == [(True, 1)] * 2

        file.write_text(config(null=3))
        await lists(kubelet, NULL, 3)
        await eventually(lambda: process.metrics()["kubeplug_config_valid",] == 1)
        assert "Traceback" not in process.log


async def test_an_option_that_breaks_set_up_leaves_the_working_instance_serving(kubelet, tmp_path):
    (tmp_path / "port.py").write_text(
        "from dataclasses import make_dataclass\nfrom kubeplug import *\nclass Port(Driver):\n"
        "    name, Options = 'port.test', make_dataclass('Options', [('speed', int)])\n"
        "    def __enter__(self): self.divisor = 9600 // self.options.speed\n"
        "    def discover(self): yield Device(id='a', resource='port.test/port')\n"
        "    def prepare(self, grant): return Edits(env={'DIVISOR': str(self.divisor)})\n"
    )
    file = tmp_path / "config.yaml"
    file.write_text(text := f"drivers: [{{use: '{tmp_path}/port.py:Port', options: {{speed: 4800}}}}]")
    with Monitored(kubelet.root, "--config", file) as process:
        plugin = await lists(kubelet, "port.test/port", 1)
        file.write_text(text.replace("speed: 4800", "speed: 0"))
        await eventually(lambda: "ZeroDivisionError" in process.log.partition("the old one stays in use")[2])
        assert (await plugin.allocate("a")).envs == {"DIVISOR": "2"}
        assert process.metrics()["kubeplug_config_reloads_total", "refused"] == 1
        assert (process.get("/readyz")[0], len(plugin.lists)) == (200, 1)


async def test_sighup_is_answered_even_with_no_file(kubelet):
    with Monitored(kubelet.root, "--driver", "simulated") as process:
        gpu = await lists(kubelet, GPU, 8)
        process.send(signal.SIGHUP)
        await eventually(lambda: "config reloaded; nothing has changed" in process.log)
        assert gpu.streaming


async def test_sighup_loads_a_driver_that_has_been_mended(kubelet, tmp_path):
    (tmp_path / "late.py").write_text("import not_installed_yet")
    with Monitored(kubelet.root, "--driver", "simulated", "--driver", f"{tmp_path}/late.py:Late") as process:
        await lists(kubelet, GPU, 8)
        assert "not_installed_yet" in process.get("/readyz")[1]
        (tmp_path / "late.py").write_text(
            "from kubeplug import *\nclass Late(Driver):\n    name = 'late.test'\n"
            "    def discover(self): yield Device(id='a', resource='late.test/card')\n"
        )
        process.send(signal.SIGHUP)
        await lists(kubelet, "late.test/card", 1)
        await eventually(lambda: process.get("/readyz")[0] == 200)
