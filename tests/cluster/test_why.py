"""`why` and `status --cluster`, with the words of the real scheduler and kubelet, and kubeplug's real Events."""

import json
import os
import sys
from contextlib import contextmanager

import pytest

from kubeplug.system.files import write_atomically
from tests.cluster import claims
from tests.cluster.claims import create_claim, request
from tests.cluster.harness import IMAGE, NODE
from tests.cluster.test_dra import GPU, index_is
from tests.support.processes import KUBEPLUG

BROKEN_DRIVER = """
from kubeplug import Device, Driver

class Broken(Driver):
    name = "broken.test"

    def discover(self):
        yield Device(id="card", resource="broken.test/card")

    def prepare(self, grant):
        raise OSError("no firmware")
"""


@pytest.fixture(autouse=True)
def _no_old_news(cluster):
    """Other tests' Events tell of the same driver's devices."""
    cluster.api("DELETE", "/api/v1/namespaces/default/events")


def kubectl(cluster, *words):
    """With our scripts on PATH."""
    script = f'PATH={os.path.dirname(sys.executable)}:$PATH exec kubectl "$@"'
    return cluster.lab("exec", "sh", "-c", script, "sh", *words).stdout


def expect(cluster, pod, causes, text):
    """Waits for these causes, as the scheduler, the kubelet and the Events each take a moment."""
    findings = []

    def is_told():
        findings[:] = json.loads(kubectl(cluster, "plug", "why", pod, "-o", "json"))["findings"]
        return [finding["cause"] for finding in findings] == causes.split() and text in str(findings)

    cluster.wait(is_told, lambda: str(findings), timeout=30)


def counts(cluster, name):
    rows = json.loads(kubectl(cluster, "plug", "status", "-o", "json"))["resources"]
    return [[row[count] for count in ("total", "held", "free", "out")] for row in rows if row["name"] == name]


def configure(directory, *other_drivers, **options):
    drivers = [{"use": "simulated", "options": {"overrides": directory / "health", **options}}, *other_drivers]
    write_atomically(directory / "config.json", json.dumps({"drivers": drivers}, default=str).encode())
    return "--config", directory / "config.json"


@contextmanager
def cordoned(cluster, id):
    cluster.lab("exec", *KUBEPLUG, "cordon", id, "--reason", "a loud fan")
    try:
        yield
    finally:
        cluster.lab("exec", *KUBEPLUG, "uncordon", id)


@contextmanager
def plugin_that_cannot_start(cluster):
    path, labels = "/apis/apps/v1/namespaces/default/daemonsets", {"app": "vendor"}
    spec = {
        "containers": [{"name": "plugin", "image": f"{IMAGE}-absent", "imagePullPolicy": "Never"}],
        "volumes": [{"name": "sockets", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}],
    }
    daemon_set = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}
    cluster.api("POST", path, {"metadata": {"name": "vendor"}, "spec": daemon_set})
    try:
        yield
    finally:
        cluster.api("DELETE", f"{path}/vendor")


def test_the_device_plugin_api(cluster, tmp_path):
    resource = "example.com/why"
    (tmp_path / "broken.py").write_text(BROKEN_DRIVER)
    broken = {"use": f"{tmp_path}/broken.py:Broken"}
    with cluster.kubeplug("run", "--events", *configure(tmp_path, broken, count=1, resource=resource)) as plugin:
        cluster.wait_for_resource(resource, 1)
        cluster.create_pod("large", {resource: 1, "cpu": 9999})
        expect(cluster, "large", "not-devices", f"free on {NODE}")
        cluster.run_pod("holder", {resource: 1})
        asks = {"second": resource, "slip": "example.com/wyh", "absent": "nobody.test/has", "bad": "broken.test/card"}
        for name, wanted in asks.items():
            cluster.create_pod(name, {wanted: 1})
        expect(cluster, "second", "all-held", f"{NODE}: 1 of 1 held by default/holder")
        expect(cluster, "slip", "misspelt", f"Did you mean {resource}?")
        expect(cluster, "absent", "no-node-has-it", "No node has nobody.test/has")
        expect(cluster, "bad", "prepare-failed", "no firmware")
        assert counts(cluster, resource) == [[1, 1, 0, 0]]
        assert kubectl(cluster, "__complete", "plug", "why", "ho") == "holder\n:4\n"

        configure(tmp_path, count=1, resource=resource, replicas=2)
        expect(cluster, "second", "withheld all-held", "waits for the end of the pod default/holder")
        with cordoned(cluster, "gpu-0"):
            expect(cluster, "second", "cordoned all-held", "a loud fan")
            (tmp_path / "health").write_text("health.example.com/gpu-0=Unhealthy")
            expect(cluster, "second", "unhealthy all-held", "gpu-0")
        plugin.terminate()
    with plugin_that_cannot_start(cluster):
        expect(cluster, "second", "plugin-not-running all-held", "ErrImageNeverPull")
    cluster.reboot()
    expect(cluster, "holder", "admission-after-reboot", "systemd")


def test_dra(cluster, tmp_path):
    (tmp_path / "health").write_text("health.example.com/gpu-1=Unhealthy")
    config = configure(tmp_path, count=3)
    with claims.serving(cluster, *config) as first_driver:
        bad = {"opaque": {"driver": "gpu.example.com", "parameters": {"sharing": {"strategy": "Never"}}}}
        indexes = {"first": 0, "second": 0, "sick": 1, "bad": 2, "absent": 3}
        for name, index in indexes.items():
            create_claim(cluster, name, request(GPU, cel=index_is("gpu", index)), config=[bad] * (name == "bad"))
        pair = {"requests": [request(GPU, count=2, tolerations=[{"operator": "Exists"}])]}
        pair["constraints"] = [{"matchAttribute": "gpu.example.com/index"}]
        cluster.api("POST", claims.claim_path(cluster), {"metadata": {"name": "pair"}, "spec": {"devices": pair}})
        create_claim(cluster, "slip", request("example.com/gpus"))
        claims.run_pod(cluster, "first", "first")
        claims.create_pod(cluster, "pair", "pair")
        expect(cluster, "pair", "constraint", "matchAttribute gpu.example.com/index cannot be met")
        for name in "second", "sick", "bad", "absent", "slip":
            claims.create_pod(cluster, name, name)
        expect(cluster, "second", "all-held", "held by default/first")
        expect(cluster, "sick", "unhealthy", "gpu-1 is unhealthy")
        expect(cluster, "absent", "no-match", "index: 0, 1, 2")
        expect(cluster, "absent", "no-match", "== 3` rules out 3 devices")
        expect(cluster, "slip", "misspelt", "Did you mean gpu.example.com?")
        expect(cluster, "bad", "prepare-failed", "Never")
        assert counts(cluster, "gpu.example.com") == [[3, 2, 0, 1]]

        with cordoned(cluster, "gpu-0"):
            expect(cluster, "second", "cordoned all-held", "a loud fan")
        configure(tmp_path, count=3, replicas=2)
        expect(cluster, "second", "withheld all-held", "waits for the end of the pod default/first")

        first_driver.terminate()
        cluster.reboot()
        expect(cluster, "second", "plugin-not-running", "no ResourceSlice")
        expect(cluster, "first", "plugin-not-running", "not registered")
        with claims.start_driver(cluster, *config) as driver:  # The pods need it in order to end.
            claims.clean_up(cluster, driver)
