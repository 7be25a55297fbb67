"""`kubeplug run` with few descriptors, none, and clients that want them all."""

import json
import socket
from contextlib import ExitStack

import pytest

from kubeplug.daemon.control import ask_instances
from kubeplug.plugin.paths import KubeletPaths
from tests.support.kubelet import Kubelet
from tests.support.monitored import Monitored
from tests.support.processes import KUBEPLUG, Process
from tests.support.trouble import no_descriptors
from tests.support.waiting import eventually

FIRST = "example.com/r0"
DRIVER = """
from pathlib import Path
from kubeplug import *

COUNTS = Path(__file__).with_name("counts")

class Cards(Driver):
    name = "card.example.com"

    def changes(self):
        return watch(COUNTS)

    def discover(self):
        resources, devices = map(int, COUNTS.read_text().split())
        for number in range(resources):
            for id in range(devices):
                yield Device(id=f"{number}-{id}", resource=f"example.com/r{number}", message="x" * 2000)
"""
STARVED = """
import logging, resource
from kubeplug import *

def starve(record):
    if record.getMessage().startswith("serving "):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    return True

logging.getLogger("kubeplug.daemon.agent").addFilter(starve)

class Starved(Driver):
    name = "card.example.com"

    def discover(self):
        yield Device(id="0", resource="example.com/card")
"""


class Limited(Monitored):
    def __init__(self, root, limit, resources=1):
        self.root = root
        (root / "cards.py").write_text(DRIVER)
        self.plug(resources, 1)
        flags = "--plugin-directory", root / "device-plugins", "--listen", "127.0.0.1:0"
        shell = "sh", "-c", f'ulimit -n {limit} && exec "$@"', "sh"
        Process.__init__(self, *shell, *KUBEPLUG, "run", *flags, "--driver", f"{root}/cards.py:Cards")

    def plug(self, resources, devices):
        (self.root / "new").write_text(f"{resources} {devices}")
        (self.root / "new").replace(self.root / "counts")

    @property
    def control_socket(self):
        return next(self.root.glob("device-plugins/.kubeplug/control/*.sock"))

    def status(self):
        return ask_instances(KubeletPaths.under(self.root), {"command": "status"})[0].reply


@pytest.fixture
async def kubelet(root):
    async with Kubelet(root) as kubelet:
        yield await kubelet.start(pod_resources=True)


def connect(stack, address, data=b""):
    client = stack.enter_context(socket.socket(socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX))
    client.settimeout(20)
    client.connect(address if isinstance(address, tuple) else str(address))
    client.sendall(data)
    return client


async def test_clients_that_idle_or_never_read_leave_enough_for_serving(root, kubelet):
    with Limited(root, 48) as process, ExitStack() as stack:
        plugin = await kubelet.plugin(FIRST)
        page = "127.0.0.1", process.port
        for address in [page, process.control_socket, kubelet.directory / plugin.request.endpoint] * 40:
            connect(stack, address)
        process.plug(2, 300)
        await kubelet.until(lambda: len(plugin.health) == 300 and kubelet.live("example.com/r1"))
        connect(stack, page, b"GET /metrics HTTP/1.0\r\n\r\n")
        connect(stack, process.control_socket, b'{"command": "status"}\n').recv(1)
        await plugin.allocate("0-299")
        assert len(process.status()["devices"]) == 600
        assert process.get("/readyz")[0] == 200
        await kubelet.restart()
        await kubelet.plugin(FIRST, after=plugin)
        assert "Too many open files" not in process.log
        assert process.terminate() == 0


async def test_with_no_descriptor_it_lives_says_so_once_and_recovers(root, kubelet):
    with Limited(root, 1024) as process, ExitStack() as stack:
        plugin = await kubelet.plugin(FIRST)
        process.status()
        with no_descriptors(process.pid):
            question = connect(stack, process.control_socket, b'{"command": "status"}\n')
            probe = connect(stack, ("127.0.0.1", process.port), b"GET /healthz HTTP/1.0\r\n\r\n")
            connect(stack, kubelet.directory / plugin.request.endpoint)
            await eventually(lambda: process.log.count("cannot accept") >= 3, explain=lambda: process.log)
            await plugin.allocate("0-0")
            await kubelet.restart(pod_resources=True)
            await eventually(lambda: "cannot use" in process.log, explain=lambda: process.log)
        assert probe.recv(12) == b"HTTP/1.1 200"
        assert json.loads(question.makefile().readline())["devices"][0]["id"] == "0-0"
        await kubelet.plugin(FIRST, after=plugin, health={"0-0": "Healthy"})
        assert process.log.count("cannot accept") == 3
        assert "Traceback" not in process.log


def test_a_limit_that_allows_no_start_is_named_without_a_traceback(root):
    with Limited(root, 6) as process:  # The standard streams and the event loop take them all.
        assert process.wait() == 1
        assert "Too many open files; raise the limit" in process.log
        assert "Traceback" not in process.log


async def test_once_it_says_that_it_serves_it_needs_no_descriptor_to_finish_its_start(root, kubelet):
    (root / "starved.py").write_text(STARVED)
    flags = "--plugin-directory", kubelet.directory, "--events", "--driver", f"{root}/starved.py:Starved"
    with Process(*KUBEPLUG, "run", *flags) as process:
        await eventually(lambda: "Too many open files" in process.log, explain=lambda: process.log)
        assert process.terminate() == 0


async def test_a_question_that_is_nested_too_deeply_ends_only_its_own_connection(root, kubelet):
    with Limited(root, 1024) as process, ExitStack() as stack:
        await kubelet.plugin(FIRST)
        assert connect(stack, process.control_socket, b"[" * 60_000 + b"\n").recv(1) == b""
        assert process.status()["devices"]


async def test_300_resources_fit_in_1024_descriptors(root, kubelet):
    with Limited(root, 1024, resources=300) as process:
        await kubelet.until(lambda: sum(bool(plugin.lists) for plugin in kubelet.plugins) == 300)
        assert len(process.status()["plugins"]) == 300
        assert "Too many open files" not in process.log


async def test_a_limit_that_is_too_low_is_named_once_and_serves_those_that_fit(root, kubelet):
    with Limited(root, 64, resources=30) as process:
        await kubelet.until(lambda: sum(bool(plugin.lists) for plugin in kubelet.plugins) == 11)
        assert process.get("/readyz")[1].count("the limit on open files is too low") == 19
        (error,) = (line for line in process.log.splitlines() if "ERROR" in line)
        assert "the limit of 64 open files is enough for 11 resources, so the other 19 wait; raise it to 1024" in error
