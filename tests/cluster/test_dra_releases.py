"""DRA on clusters of their own: other feature gates, an older release, and an API server that goes away."""

import asyncio
import json

import pytest

from tests.cluster import claims
from tests.cluster.harness import MINOR, RELEASE, Cluster
from tests.cluster.test_dra import CARD, GPU, cards, has_card, simulated, trace
from tests.node.dra.parity import expected, play_with_limits, table_with_limits
from tests.support.sides import Real

DEFAULT_GATES = "DynamicResourceAllocation=true"  # The default from 1.34, and all that 1.32 needs.
TURNED_OFF = ",DRAPartitionableDevices=false,DRADeviceTaints=false,DRAConsumableCapacity=false"  # On from 1.36.


@pytest.mark.parametrize(("release", "version"), [(RELEASE, "v1"), ("1.32.3", "v1beta1")])
def test_with_no_optional_gates(release, version, tmp_path):
    with Cluster.started(release, DEFAULT_GATES + (TURNED_OFF if version == "v1" else "")) as cluster:
        assert claims.api_version(cluster) == version
        with claims.serving(cluster, *cards(tmp_path)) as old:
            claims.create_claim(
                cluster, "card", claims.request(CARD, cel='device.attributes["card.example.com"].index == 1')
            )
            claims.run_pod(cluster, "app", "card")
            assert has_card(cluster, "app", 1)
            assert claims.environment(cluster, "app")["CARDS"] == "c1"

            with cluster.kubeplug("run", "--api", "dra", *cards(tmp_path)) as new:
                new.wait_for_log("registered on" if version == "v1" else "another instance publishes")
                old.terminate()
                new.wait_for_log("registered on")
                claims.create_claim(cluster, "next", claims.request(CARD))
                claims.run_pod(cluster, "next", "next")
                claims.clean_up(cluster, new)
        assert sorted(trace(tmp_path)) == ["prepare c0", "prepare c1", "release c0", "release c1"]

        overrides = tmp_path / "overrides"
        overrides.write_text("health.example.com/gpu-0=Unhealthy")
        with claims.serving(cluster, *simulated(count=2, replicas=2, overrides=overrides)) as plugin:
            assert len(claims.published(cluster)) == 2
            assert "sick and tainted devices are withdrawn" in plugin.log
            assert '"gpu-0"' not in json.dumps(claims.published(cluster))
            overrides.unlink()
            cluster.wait(lambda: len(claims.published(cluster)) == 4)

        with claims.serving(cluster, *simulated(count=1, partitions=2)) as plugin:
            assert claims.published(cluster) == {}
            assert "turn on the feature gate DRAPartitionableDevices" in plugin.log


@pytest.fixture(scope="module")
def with_limits():
    with Cluster.started(gates="DRAExtendedResource=true,DRADeviceTaints=true") as cluster:
        yield cluster


def test_limits_reach_dra_as_on_the_embedded_node(with_limits):
    assert asyncio.run(play_with_limits(Real(with_limits))) == expected(table_with_limits(MINOR))


def test_an_unchanged_pod_spec_works_and_outlasts_the_api_server(with_limits, tmp_path):
    cluster, overrides = with_limits, tmp_path / "overrides"
    with claims.serving(cluster, *simulated(count=2, overrides=overrides)) as plugin:
        container = cluster.run_pod("old-style", {GPU: 1})["containerID"]
        assert claims.environment(cluster, "old-style")["GPU_DEVICE_0"] == "gpu-0"

        cluster.lab("stop-apiserver")
        plugin.wait_for_log("no usable answer")
        overrides.write_text("health.example.com/gpu-0=Unhealthy")
        cluster.lab("start-apiserver")

        cluster.wait(lambda: "taints" in claims.published(cluster)["gpu-0"])
        claims.create_claim(cluster, "gpu", claims.request(GPU))
        claims.run_pod(cluster, "new-style", "gpu")
        assert cluster.container_status("old-style")["containerID"] == container
        assert "Traceback" not in plugin.log
