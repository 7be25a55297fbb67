"""Events, metrics and a reload, under DRA on real Kubernetes."""

import json

from tests.cluster import claims
from tests.support.monitored import parse_metrics


def test_a_health_change_is_an_event_and_a_reload_disturbs_no_pod(cluster, tmp_path):
    overrides, config = tmp_path / "overrides", tmp_path / "config.json"

    def configure(count):
        options = {"count": count, "overrides": str(overrides)}
        config.write_text(json.dumps({"drivers": [{"use": "simulated", "options": options}]}))

    def get(path):
        return cluster.lab("exec", "busybox", "wget", "-Y", "off", "-qO-", f"http://127.0.0.1:9180{path}").stdout

    configure(1)
    with claims.serving(cluster, "--config", config, env={"KUBEPLUG_LISTEN": "127.0.0.1:9180"}):
        claims.create_claim(cluster, "gpu", claims.request("example.com/gpu"))
        before = claims.run_pod(cluster, "app", "gpu")
        configure(3)
        cluster.wait(lambda: len(claims.published(cluster)) == 3)
        overrides.write_text('health.example.com/gpu-2="Unhealthy"')
        cluster.wait(lambda: "gpu.example.com: now Unhealthy: gpu-2" in cluster.kubectl("describe", "node"))

        assert cluster.wait_for_running("app")["containerID"] == before["containerID"]
        assert get("/readyz") == "ok\n"
        metrics = parse_metrics(get("/metrics"))
        expected = {
            ("kubeplug_registrations_total", "gpu.example.com"): 1,
            ("kubeplug_calls_total", "OK", "NodePrepareResources", "gpu.example.com"): 1,
            ("kubeplug_api_writes_total", "Event", "ok", "create"): 1,
            ("kubeplug_devices", "Unhealthy", "example.com/gpu"): 1,
            ("generic_device_plugin_devices", "example.com/gpu"): 3,
            ("generic_device_plugin_allocations_total", "example.com/gpu"): 1,
        }
        assert {key: metrics.get(key) for key in expected} == expected

        config.write_text("drivers: [")
        cluster.wait(lambda: "ConfigRefused" in cluster.kubectl("describe", "node"))
