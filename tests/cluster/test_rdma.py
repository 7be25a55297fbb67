"""Made-up RDMA cards in real, unprivileged pods."""

import json
import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster import claims
from tests.cluster.harness import ASSETS
from tests.cluster.test_host import UNPRIVILEGED, ZERO
from tests.drivers.rdma.cards import INTEL, add_cards, entry, nodes, write_config
from tests.support.processes import KUBEPLUG


@pytest.fixture
def cards(machine):
    add_cards(machine)
    for path in machine.path("/dev/infiniband").iterdir():
        path.unlink()
        os.mknod(path, stat.S_IFCHR | 0o666, ZERO)
    return machine


@pytest.fixture
def on_the_node(cluster, cards):
    """The runtime looks for nodes in its own /dev, so the cards' are laid over that, in the lab's mount namespace."""
    cluster.lab("exec", "mount", "-t", "overlay", "-o", f"lowerdir={cards.path('/dev')}:/dev", "cards", "/dev")
    yield cards
    cluster.lab("exec", "umount", "--lazy", "/dev")


def flags(cards, *entries, **options):
    return "--config", write_config(cards.root, *entries, **options), "--host-root", cards.root


def opened(cluster, pod):
    result = cluster.in_pod(pod, 'for node in /dev/infiniband/*; do : <>"$node" && echo "$node"; done')
    return set(result.stdout.split())


def test_pods_share_the_cards_as_a_device_plugin_and_see_the_cables(cluster, on_the_node):
    with cluster.kubeplug("run", *flags(on_the_node, entry("hca_shared_a"))):
        cluster.wait_for_resource("rdma/hca_shared_a", 2)
        for pod in "first", "second":
            cluster.create_pod(pod, {"rdma/hca_shared_a": 1}, {"securityContext": UNPRIVILEGED})
        for pod in "first", "second":
            cluster.wait_for_running(pod)
            assert opened(cluster, pod) == nodes(0, 1)
        (slot,) = cluster.wait(lambda: cluster.device_health("first"))
        assert slot in ("0", "1")
        for has_carrier, health in (False, "Unhealthy"), (True, "Healthy"):
            for interface in "ib0", "ens1":
                on_the_node.set_carrier(interface, has_carrier)
            cluster.wait_for_health("first", {slot: health})


def test_the_runtime_resolves_the_annotation_of_use_cdi(cluster, on_the_node):
    with cluster.kubeplug("run", *flags(on_the_node, entry("hca_cdi"), useCdi=True, cdiDirectory="/var/run/cdi")):
        cluster.wait_for_resource("rdma/hca_cdi", 2)
        cluster.run_pod("app", {"rdma/hca_cdi": 1})
        assert opened(cluster, "app") == nodes(0, 1)


def test_claims_get_all_cards_or_the_one_on_their_numa_node(cluster, on_the_node):
    entries = entry("hca_all"), entry("hca_each", devices=["ib0", "ens2"], each=True)
    with claims.serving(cluster, *flags(on_the_node, *entries)) as driver:
        near = 'device.attributes["resource.kubernetes.io"].numaNode == 1'
        claims.create_claim(cluster, "all", claims.request("rdma/hca_all"))
        for name in "near", "too":
            claims.create_claim(cluster, name, claims.request("rdma/hca_each", cel=near))
        expected = {"all": nodes(0, 1), "near": nodes(2), "too": nodes(2)}
        for pod in expected:
            claims.create_pod(cluster, pod, pod)
        for pod in expected:
            cluster.wait_for_running(pod)
        assert {pod: opened(cluster, pod) for pod in expected} == expected
        (name,) = claims.allocated(cluster, "near")
        assert claims.published(cluster)[name]["attributes"]["k8s.cni.cncf.io/deviceID"] == {"string": INTEL}

        (id,) = cluster.wait(lambda: cluster.device_health("near"), lambda: driver.log)
        for has_carrier, health in (False, "Unhealthy"), (True, "Healthy"):
            on_the_node.set_carrier("ens2", has_carrier)
            cluster.wait_for_health("near", {id: health})


def test_the_checker_finds_nothing_under_either_api(cards):
    config = flags(cards, entry(slots=3), entry("other", devices=["ens2"], each=True))

    def all_but_passes(api):
        run = *KUBEPLUG, "run", "--api", api, *config, "--plugin-directory", "{plugin_dir}", "--cdi-dir", "{cdi_dir}"
        command = *KUBEPLUG, "check", "--timeout", 30, "-o", "json", "--host-root", cards.root, "--", *run
        printed = subprocess.run(list(map(str, command)), env=os.environ | ASSETS, stdout=subprocess.PIPE, check=False)
        scenarios = json.loads(printed.stdout)["scenarios"]
        assert len(scenarios) > 20
        print(others := [one for one in scenarios if one["result"] != "pass"])
        return {one["id"]: one["result"] for one in others}

    with ThreadPoolExecutor() as pool:
        found = list(pool.map(all_but_passes, ["device-plugin", "dra"]))
    assert found == [{"dp.cdi-names": "skip", "dp.pre-start": "skip"}, {}]
