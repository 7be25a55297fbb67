"""`why` and `status --cluster`, with the words of the real scheduler and kubelet."""

import json
import os
import sys

from tests.cluster import claims
from tests.cluster.claims import create_claim, request
from tests.cluster.harness import NODE
from tests.cluster.test_dra import GPU, index_is, simulated


def plug(cluster, *words):
    """As kubectl runs it."""
    script = f'PATH={os.path.dirname(sys.executable)}:$PATH exec kubectl plug "$@"'
    return cluster.lab("exec", "sh", "-c", script, "sh", *words).stdout


def why(cluster, pod):
    findings = json.loads(plug(cluster, "why", pod, "-o", "json"))["findings"]
    return " ".join(finding["cause"] for finding in findings), str(findings)


def expect(cluster, pod, causes, text):
    found, told = why(cluster, pod)
    assert (found, text in told) == (causes, True), told


def wait_for_event(cluster, reason, pod):
    path = f"/api/v1/namespaces/default/events?fieldSelector=reason={reason},involvedObject.name={pod}"
    cluster.wait(lambda: cluster.api("GET", path)["items"])


def test_the_device_plugin_api(cluster):
    one = {"why.test/gpu": 1}
    with cluster.kubeplug("run", *simulated(count=1, resource="why.test/gpu")) as plugin:
        cluster.wait_for_resource("why.test/gpu", 1)
        cluster.run_pod("holder", one)
        cluster.create_pod("second", one)
        cluster.create_pod("slip", {"why.test/gpus": 1})
        expect(cluster, "second", "all-held", f"{NODE}: 1 of 1 held by default/holder")
        expect(cluster, "slip", "misspelt", "Did you mean why.test/gpu?")
        assert "held by default/holder" in plug(cluster, "status")
        cluster.delete_pods("second", "slip")
        plugin.terminate()
    cluster.reboot()
    cluster.wait(lambda: cluster.pod("holder")["status"]["phase"] == "Failed")
    expect(cluster, "holder", "admission-after-reboot", "systemd")


def test_dra(cluster, tmp_path):
    cluster.api("DELETE", "/api/v1/namespaces/default/events")  # Those of other tests tell of this driver's devices.
    (health := tmp_path / "health").write_text('health.example.com/gpu-1="Unhealthy"')
    with claims.serving(cluster, *simulated(count=3, overrides=health)):
        bad = {"opaque": {"driver": "gpu.example.com", "parameters": {"sharing": {"strategy": "Never"}}}}
        for name, index in {"first": 0, "second": 0, "sick": 1, "bad": 2}.items():
            create_claim(cluster, name, request(GPU, cel=index_is("gpu", index)), config=[bad] * (name == "bad"))
        claims.run_pod(cluster, "first", "first")
        for name in "second", "sick", "bad":
            claims.create_pod(cluster, name, name)
        expect(cluster, "second", "all-held", "held by default/first")
        expect(cluster, "sick", "unhealthy", "gpu-1 is unhealthy")
        wait_for_event(cluster, "FailedPrepareDynamicResources", "bad")
        expect(cluster, "bad", "prepare-failed", "Never")
        (ours,) = (row for row in json.loads(plug(cluster, "status", "-o", "json"))["resources"] if row["api"] == "dra")
        assert [ours[count] for count in ("total", "held", "free", "out")] == [3, 2, 0, 1]
