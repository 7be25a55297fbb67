import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from kubeplug import Api, Device, Driver, Health, KubeplugError
from kubeplug.daemon.systemd import supervise
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from kubeplug.system.tasks import background
from tests.support.kubelet import Kubelet


class Gated(Driver):
    name = "gated.example.com"

    def __init__(self, error=None):
        super().__init__()
        self.gate, self.error = asyncio.Event(), error

    async def discover(self):
        await self.gate.wait()
        if self.error:
            raise self.error
        yield Device(id="a", resource="example.com/thing")
        yield Device(id="b", resource="example.com/thing", health=Health.UNHEALTHY)


@pytest.fixture
def receive(root, monkeypatch):
    """Stands in for systemd, and gives a function that waits for the next message with some text in it."""
    monkeypatch.setenv("NOTIFY_SOCKET", f"{root}/notify")
    monkeypatch.setenv("WATCHDOG_USEC", "30000")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"{root}/notify")
        systemd.setblocking(False)

        async def receive(text=""):
            async with asyncio.timeout(20):
                while text not in (message := (await asyncio.get_running_loop().sock_recv(systemd, 4096)).decode()):
                    pass
            return dict(line.split("=", 1) for line in message.split("\n"))

        yield receive


@asynccontextmanager
async def supervised(driver, root, **options):
    async with (
        serve_drivers([(driver, Api.DEVICE_PLUGIN)], KubeletPaths.under(root)) as serving,
        background(supervise(serving, **options)),
    ):
        yield


async def test_ready_follows_the_first_discovery_and_needs_no_kubelet(root, receive):
    async with supervised(driver := Gated(), root), Kubelet(root) as kubelet:
        for _ in range(3):
            assert await receive() == {"WATCHDOG": "1", "STATUS": "0 devices; gated.example.com: discovering"}
        driver.gate.set()
        assert (await receive("READY=1"))["STATUS"].startswith("2 devices, 1 not healthy")
        await kubelet.start()
        assert (await receive(": registered"))["STATUS"] == "2 devices, 1 not healthy; example.com/thing: registered"
    await receive("STOPPING=1")


async def test_a_hanging_driver_does_not_hold_the_kubelet_back(root, receive, caplog):
    async with supervised(Gated(), root, timeout=0.05):
        assert "discovering" in (await receive("READY=1"))["STATUS"]
        await receive("WATCHDOG=1")
    assert "gated.example.com: still discovering" in caplog.text


async def test_a_failing_driver_is_ready_at_once_and_says_why(root, receive):
    driver = Gated(KubeplugError("no firmware"))
    driver.gate.set()
    async with supervised(driver, root, timeout=600):
        assert "no firmware" in (await receive("READY=1"))["STATUS"]


async def test_outside_systemd_it_sets_no_timer(monkeypatch):
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    timers = []
    monkeypatch.setattr(asyncio.get_running_loop(), "call_at", lambda *arguments, **_: timers.append(arguments))
    async with background() as spawn:
        task = spawn(supervise(serving=None))
        for _ in range(5):
            await asyncio.sleep(0)
        assert (timers, task.done()) == ([], False)


async def test_the_status_shows_a_refused_config(root, receive):
    async with supervised(Gated(), root, config_problem=lambda: "config.yaml:3: oops"):
        assert (await receive("WATCHDOG=1"))["STATUS"].endswith("the changed config is refused: config.yaml:3: oops")
