import asyncio
import socket
from contextlib import ExitStack

import pytest

from kubeplug.daemon.monitoring.http import MAX_CONNECTIONS, bind, serve_http
from kubeplug.wire.rpc import RpcError
from tests.support.kubelet import Kubelet
from tests.support.monitored import Monitored
from tests.support.processes import KUBEPLUG, Process
from tests.support.waiting import eventually

CARD = "example.com/card"
DRIVER = """
from pathlib import Path
from kubeplug import *

FAULT = Path(__file__).with_name("fault")

class Card(Driver):
    name = "card.example.com"

    def changes(self):
        return watch(FAULT)

    def discover(self):
        if FAULT.exists():
            raise OSError("bus\\nerror")
        yield Device(id="a", resource="example.com/card", replicas=3)
        yield Device(id="b", resource="example.com/card")
        yield Device(id='c"}', resource="example.com/card", health=Health.UNHEALTHY)

    def prepare(self, grant):
        assert grant.devices[0].id == "a"
        return grant.edits
"""


@pytest.fixture
def process(root, tmp_path):
    (tmp_path / "card.py").write_text(DRIVER)
    with Monitored(root, "--driver", f"{tmp_path}/card.py:Card") as process:
        yield process


async def readiness(process, status, text):
    def reached():
        answer = process.get("/readyz")
        return answer[0] == status and text in answer[1]

    await eventually(reached, explain=lambda: process.get("/readyz"))
    assert process.get("/healthz") == process.get("/health") == (200, "ok\n")


async def test_readiness_says_why_and_liveness_stays_up(root, tmp_path, process):
    async with Kubelet(root) as kubelet:
        await readiness(process, 503, f"{CARD}: waiting for {kubelet.directory} to exist")
        await kubelet.start()
        await readiness(process, 200, "ok")
        (tmp_path / "fault").touch()
        await readiness(process, 503, "card.example.com: discover failed: OSError: bus\\nerror")
        assert process.metrics()["kubeplug_discovery_failing", "card.example.com"] == 1
        (tmp_path / "fault").unlink()
        await readiness(process, 200, "ok")
    await readiness(process, 503, "waiting for the kubelet")


async def test_metrics_count_what_happened(root, process):
    async with Kubelet(root) as kubelet:
        await kubelet.start()
        plugin = await kubelet.plugin(CARD)
        await readiness(process, 200, "ok")
        await plugin.allocate("a::0", "a::1")
        for id in "b", "z":
            with pytest.raises(RpcError):
                await plugin.allocate(id)
        await kubelet.restart()
        await eventually(lambda: process.metrics()["kubeplug_registrations_total", CARD] == 2)
        metrics = process.metrics()

    expected = {
        ("kubeplug_devices", "Healthy", CARD): 2,
        ("kubeplug_devices", "Unhealthy", CARD): 1,
        ("kubeplug_devices", "Unknown", CARD): 0,
        ("kubeplug_unhealthy_device", 'c"}', "Unhealthy", CARD): 1,
        ("kubeplug_plugin_state", CARD, "registered"): 1,
        ("kubeplug_plugin_state", CARD, "waiting"): 0,
        ("kubeplug_calls_total", "OK", "Allocate", CARD): 1,
        ("kubeplug_calls_total", "INTERNAL", "Allocate", CARD): 1,
        ("kubeplug_calls_total", "NOT_FOUND", "Allocate", CARD): 1,
        ("kubeplug_call_duration_seconds_bucket", "+Inf", "Allocate", CARD): 3,
        ("kubeplug_hook_failures_total", "card.example.com", "prepare"): 1,
        ("kubeplug_discovery_failing", "card.example.com"): 0,
        ("generic_device_plugin_devices", CARD): 5,
        ("generic_device_plugin_allocations_total", CARD): 1,
        ("generic_device_plugin_restarts_total", CARD): 1,
    }
    assert {key: metrics.get(key) for key in expected} == expected
    assert metrics["process_resident_memory_bytes",] > 0


async def test_slow_and_malformed_clients_stall_neither_the_probes_nor_the_kubelet(root, process):
    async with Kubelet(root) as kubelet:
        await kubelet.start()
        plugin = await kubelet.plugin(CARD)
        with ExitStack() as stack:

            def send(data):
                client = stack.enter_context(socket.create_connection(("127.0.0.1", process.port), timeout=20))
                client.sendall(data)
                return client

            for _ in range(MAX_CONNECTIONS + 10):
                send(b"GET /metrics HT")
            assert send(b"\x16\x03\x01 not http\r\n\r\n").recv(100).startswith(b"HTTP/1.1 400")
            assert send(b"GET /" + b"a" * 17_000).recv(100).startswith(b"HTTP/1.1 400")
            assert process.get("/healthz?verbose")[0] == 200
            await plugin.allocate("a::0")
    assert process.get("/healthz", "HEAD") == (200, "")
    assert process.get("/metrics", "POST")[0] == 405
    assert process.get("/")[0] == 404
    assert "Traceback" not in process.log


def test_an_address_that_cannot_be_used_is_named(root):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address, cause in (f"127.0.0.1:{taken.getsockname()[1]}", "already in use"), ("localhost", "no port"):
            flags = "--driver", "simulated", "--plugin-directory", root / "device-plugins", "--listen", address
            with Process(*KUBEPLUG, "run", *flags) as process:
                assert process.wait() == 2
                assert process.log.startswith("error: --listen: ")
                assert cause in process.log


async def test_a_page_that_fails_is_an_error_for_its_client_alone():
    with bind("127.0.0.1:0") as listener:
        async with serve_http(listener, {"/metrics": "\udc80".encode}):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(b"GET /metrics HTTP/1.0\r\n\r\n")
            assert (await reader.read()).startswith(b"HTTP/1.1 500")
            writer.close()
            await writer.wait_closed()
