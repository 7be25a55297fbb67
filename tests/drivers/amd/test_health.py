import errno
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from kubeplug.drivers.amd import exporter, health
from kubeplug.drivers.amd.health import EXPORTER_SOCKET
from tests.drivers.amd.findings import GPU, Findings, discover, driver_on
from tests.drivers.amd.machines import MI210, MI300X, RADEON
from tests.drivers.drm.test_health import WEDGED, kernel_of
from tests.support.waiting import eventually, until


def test_uncorrectable_errors_take_all_partitions_of_one_card_until_they_are_cleared(host, refused):
    card, other = (host.add(MI300X, mode=("DPX", "NPS1")) for _ in range(2))
    host.count_errors(other, 0, correctable=900)
    host.count_errors(card, 2)
    host.write(card, "ras/aca_gfx", "ue: 1\nce: 0\nde: 0")
    driver = driver_on(host)
    problems = Findings(driver).problems
    assert list(problems) == card.ids
    assert "uncorrectable errors (1 in gfx, 2 in umc)" in problems[card.address]
    assert not discover(host, max_uncorrectable_errors=3).problems
    assert not discover(host, pulse=0).problems

    host.write(card, "ras/umc_err_count", "Query currently inaccessible")
    assert Findings(driver).problems == problems
    refused["ras/aca_gfx"] = errno.EPERM
    assert Findings(driver).problems == problems
    refused.clear()
    host.count_errors(card, 0)
    host.write(card, "ras/aca_gfx", "ue: 0\nce: 0\nde: 0")
    assert not Findings(driver).problems


def test_a_sleeping_card_is_not_asked_for_its_counters(host):
    card = host.add(MI210)
    host.count_errors(card, 1)
    host.write(card, "power/runtime_status", "suspended")
    assert not discover(host).problems


def test_a_card_is_sick_while_kfd_has_dropped_it(host):
    card, _ = host.add(RADEON), host.add(RADEON)
    driver = driver_on(host)
    assert not Findings(driver).problems
    card.is_in_kfd = False
    host.publish()
    assert Findings(driver).problems == {card.address: "KFD does not list it, so ROCm cannot use it; see dmesg"}
    card.is_in_kfd = True
    host.publish()
    assert not Findings(driver).problems


def test_a_node_with_no_gpu_in_kfd_is_sick_only_with_a_pulse(host):
    (card := host.add(RADEON)).is_in_kfd = False
    host.publish()
    assert not discover(host).problems
    assert list(discover(host, pulse=2).problems) == [card.address]


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_a_pod_sees_its_card_overheat_and_recover_at_each_pulse(node, host, api):
    card = host.add(RADEON)
    host.write(card, "hwmon/hwmon3/temp1_crit", 100_000)
    node.serve(driver_on(host, pulse=1), api=api)
    pod = node.admit(GPU)
    host.write(card, "hwmon/hwmon3/temp1_input", 101_000)
    node.wait_for_health(pod, "Unhealthy")
    host.write(card, "hwmon/hwmon3/temp1_input", 60_000)
    node.wait_for_health(pod, "Healthy")


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def states(by_device):
    """The exporter's reply, with the fields that kubeplug does not read too."""
    gpus = (
        field(1, b"0") + field(2, b"uuid") + field(3, text.encode()) + field(4, b"pod") + field(5, device.encode())
        for device, text in by_device.items()
    )
    return b"".join(field(1, gpu) for gpu in gpus)


def move_into(host, path):
    """A socket cannot be bound at so long a path."""
    (place := host.machine.path(EXPORTER_SOCKET)).parent.mkdir(parents=True, exist_ok=True)
    os.rename(path, place)


@contextmanager
def exporting(host, root, answer):
    handlers = {"List": grpc.unary_unary_rpc_method_handler(lambda _, context: answer(context))}
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("metricssvc.MetricsService", handlers)])
        server.add_insecure_port(f"unix:{root}/exporter")
        server.start()
        move_into(host, root / "exporter")
        try:
            yield
        finally:
            server.stop(None).wait()


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(health, "PATIENCE", 20)


def test_the_exporter_judges_each_gpu_while_it_runs(host, root, patient):
    first, second = (host.add(MI300X, mode=("QPX", "NPS1")) for _ in range(2))
    verdicts = {first.address: "unhealthy", first.ids[1]: "healthy", second.ids[2]: "unhealthy", second.ids[3]: "odd"}
    driver = driver_on(host)
    with exporting(host, root, lambda _: states(verdicts)):
        problems = Findings(driver).problems
        assert list(problems) == [first.address, *first.ids[2:], second.ids[2]]
        assert problems[first.address] == "AMD's metrics exporter reports that it is unhealthy"
        del verdicts[first.address]
        assert list(Findings(driver).problems) == [second.ids[2]]
    found = Findings(driver)
    assert not found.problems
    assert "(Connection refused), so it is ignored" in found.notes[0]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda context: context.abort(grpc.StatusCode.INTERNAL, "no"), "it replied INTERNAL"),
        (lambda _: b"\x0a\x7f", "its reply was cut off or unreadable"),
    ],
)
def test_an_exporter_that_fails_is_ignored_with_a_note(host, root, patient, answer, reason):
    host.add()
    with exporting(host, root, answer):
        found = discover(host)
    assert (len(found.devices), found.problems) == (1, {})
    assert f"({reason})" in found.notes[0]


def test_an_exporter_that_hangs_holds_no_discovery_back(host, root, monkeypatch):
    monkeypatch.setattr(health, "PATIENCE", 0)
    monkeypatch.setattr(exporter, "TIMEOUT", 0.3)
    host.add()
    driver, threads = driver_on(host), threading.active_count()
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(root / "exporter"))
        silent.listen()
        move_into(host, root / "exporter")
        found = Findings(driver)
        assert (len(found.devices), found.notes) == (1, [])
        until(lambda: "nothing came in 0.3 s" in "".join(Findings(driver).notes))
        until(lambda: threading.active_count() <= threads)


def test_with_no_exporter_no_grpc_library_is_loaded(host):
    host.add()
    script = (
        "import sys; from kubeplug.drivers.amd import Amd; list(Amd(host_root=sys.argv[1]).discover());"
        "print(*sorted({'grpclib', 'google.protobuf', 'kubeplug.drivers.amd'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, host.root], text=True) == "kubeplug.drivers.amd\n"


async def test_a_card_that_the_kernel_calls_wedged_is_sick(host, monkeypatch):
    card = host.add(RADEON)
    async with kernel_of(driver := driver_on(host), monkeypatch, card.directory) as send:
        await send("WEDGED=rebind,bus-reset")
        await eventually(lambda: Findings(driver).problems == {card.address: WEDGED})
