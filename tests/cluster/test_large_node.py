"""What only a node with many devices does, with the real scheduler and kubelet."""

import json
import os
import stat

from tests.cluster import claims
from tests.cluster.claims import create_claim, request, run_pod
from tests.cluster.test_dra import GPU, health, index_is, simulated
from tests.drivers.host.machine import resource


def versions(cluster):
    """For each slice, how often it was written, and its pool's generation."""
    return [(each["metadata"]["generation"], each["spec"]["pool"]["generation"]) for each in claims.slices(cluster)]


def test_a_report_of_one_device_leaves_the_others_health_and_slices_alone(cluster, tmp_path):
    overrides = tmp_path / "overrides"
    with claims.serving(cluster, *simulated(count=130, overrides=overrides)):
        create_claim(cluster, "two", *(request(GPU, f"r{n}", cel=index_is("gpu", n)) for n in (0, 129)))
        run_pod(cluster, "app", "two")
        cluster.wait(lambda: health(cluster, "app") == ["Healthy", "Healthy"])
        overrides.write_text("health.example.com/gpu-0=Unhealthy")
        cluster.wait(lambda: "Unhealthy" in health(cluster, "app"))
        assert sorted(health(cluster, "app")) == ["Healthy", "Unhealthy"]
        cluster.wait(lambda: "taints" in claims.published(cluster)["gpu-0"])
        assert versions(cluster) == [(2, 1), (1, 1), (1, 1)]


def test_the_scheduler_uses_a_pool_whose_slices_have_changed_one_by_one(cluster, root):
    def plug(number):
        os.mknod(root / f"node{number:02}", stat.S_IFCHR | 0o666, os.stat("/dev/zero").st_rdev)

    for number in range(65):
        plug(number)
    with claims.serving(cluster, "--domain=large.test", "--device", resource(f"{{paths: {root}/node*}}", name="n")):
        before = set(claims.published(cluster))
        for number in 0, 64:
            (root / f"node{number:02}").unlink()
        cluster.wait(lambda: len(claims.published(cluster)) == 63)
        plug(70)
        (new,) = cluster.wait(lambda: set(claims.published(cluster)) - before)
        assert versions(cluster) == [(3, 1), (2, 1)]
        assert not claims.slices(cluster)[1]["spec"].get("devices")
        create_claim(
            cluster, "one", request("large.test/n", cel='device.attributes["host.large.test"].path.endsWith("70")')
        )
        run_pod(cluster, "app", "one")
        assert claims.allocated(cluster, "one") == [new]


def test_many_resources_return_after_a_restart_with_the_held_one_ahead(cluster):
    names = [f"r{number}" for number in range(40)]
    flags = [f"--device={json.dumps({'name': name, 'groups': [{'paths': ['/dev/zero']}]})}" for name in names]
    with cluster.kubeplug("run", "--domain=many.test", *flags) as plugin:
        for name in names:
            cluster.wait_for_resource(f"many.test/{name}", 1)
        cluster.run_pod("app", {"many.test/r39": 1})
        cluster.restart_kubelet()
        cluster.wait(lambda: plugin.log.count("registered on") >= 2 * len(names), lambda: plugin.log)
        lines = [line for line in plugin.log.splitlines() if "registered on" in line][len(names) :]
        assert any("many.test/r39:" in line for line in lines[:20]), plugin.log
        cluster.run_pod("late", {"many.test/r0": 1})
