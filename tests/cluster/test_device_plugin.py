"""`kubeplug run` as a device plugin, under a real kubelet and containerd."""

import asyncio
import base64
import json
import sys
from pathlib import Path

import pytest

from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import podresources_pb2

OPENS_FUSE = "exec 3<>/dev/fuse"
# Registers once and knows nothing of other instances, as most plugins do. The root is the lab's: it runs on that node.
STRANGER = """
import asyncio, signal
from kubeplug.testing import StubPlugin

async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with StubPlugin("/var/lib/kubelet", "stranger.test/fuse", ["theirs"], socket="stranger.sock"):
        await stop.wait()

asyncio.run(main())
"""


def fuse(domain, count=4):
    return "run", "--domain", domain, "--device", f"{{name: fuse, groups: [{{count: {count}, paths: [/dev/fuse]}}]}}"


def our_files(cluster):
    """Sockets and locks, with those that other tests' killed plugins left. The account of holdings is meant to stay."""
    directory = cluster.kubelet_root / "device-plugins"
    return {*directory.glob("kp-*"), *directory.glob(".kubeplug/*.lock")}


def allocatable_now(cluster, resource):
    """From the kubelet itself; the Node's status lags by a second."""

    async def ask():
        async with dial(cluster.kubelet_root / "pod-resources/kubelet.sock", wait=30) as kubelet:
            return await kubelet.call(methods.GET_ALLOCATABLE_RESOURCES, podresources_pb2.Empty())

    return [devices for devices in asyncio.run(ask()).devices if devices.resource_name == resource]


def test_fuse_reaches_only_the_pod_that_asked_and_stays_through_a_restart_and_a_reboot(cluster):
    limits, left_by_others = {"restart.test/fuse": 1}, our_files(cluster)
    with cluster.kubeplug(*fuse("restart.test")) as plugin:
        cluster.wait_for_resource("restart.test/fuse", 4)
        cluster.create_pod("bystander")
        before = cluster.run_pod("old", limits)
        cluster.wait_for_running("bystander")
        assert cluster.in_pod("old", OPENS_FUSE).returncode == 0
        assert cluster.in_pod("bystander", "test -e /dev/fuse || echo absent").stdout == "absent\n"

        cluster.restart_kubelet()
        cluster.run_pod("new", limits)
        assert cluster.in_pod("new", OPENS_FUSE).returncode == 0
        assert cluster.wait_for_running("old")["containerID"] == before["containerID"]
        assert cluster.in_pod("old", OPENS_FUSE).returncode == 0

        cluster.reboot()
        for pod in "old", "new":
            cluster.wait_for_running(pod, restarts=1)
            assert cluster.in_pod(pod, OPENS_FUSE).returncode == 0
        cluster.wait_for_resource("restart.test/fuse", 4)
        assert plugin.terminate() == 0
    assert our_files(cluster) <= left_by_others


def test_allocatable_is_whole_after_overlapping_upgrades(cluster):
    left_by_others = our_files(cluster)
    with cluster.kubeplug(*fuse("upgrade.test", 3)) as first:
        cluster.wait_for_resource("upgrade.test/fuse", 3)
        before = cluster.run_pod("old", {"upgrade.test/fuse": 1})
        # Each instance has its own count, so a stale status cannot pass for a new one.
        with cluster.kubeplug(*fuse("upgrade.test", 4)) as second:
            second.wait_for_log("standing by")
            first.terminate()
            cluster.wait_for_resource("upgrade.test/fuse", 4)
            with cluster.kubeplug(*fuse("upgrade.test", 5)) as third:
                third.wait_for_log("standing by")
                second.kill()
                cluster.wait_for_resource("upgrade.test/fuse", 5)
                cluster.run_pod("new", {"upgrade.test/fuse": 4})
                assert cluster.wait_for_running("old")["containerID"] == before["containerID"]
                third.terminate()
    assert our_files(cluster) <= left_by_others


def test_we_return_whichever_way_a_plugin_that_takes_no_lock_overlaps_us(cluster):
    """The kubelet closes the newest connection when any stream of the resource ends."""
    stranger = sys.executable, "-c", STRANGER
    with cluster.start(*stranger) as earlier:
        cluster.wait_for_resource("stranger.test/fuse", 1)
        with cluster.kubeplug(*fuse("stranger.test")) as plugin:
            cluster.wait_for_resource("stranger.test/fuse", 4)
            earlier.terminate()
            plugin.wait_for_log("stranger.test/fuse: registered on", 2)

            with cluster.start(*stranger) as later:
                cluster.wait_for_resource("stranger.test/fuse", 1)
                later.terminate()
            plugin.wait_for_log("the kubelet counts none of our healthy devices")
            cluster.wait_for_resource("stranger.test/fuse", 4)
            cluster.run_pod("new", {"stranger.test/fuse": 4})
            plugin.terminate()


def test_health_reaches_the_pods_status(cluster, tmp_path):
    overrides = tmp_path / "overrides"
    options = {"count": 1, "resource": "health.test/gpu", "overrides": str(overrides)}
    with cluster.kubeplug("run", "--driver", json.dumps({"use": "simulated", "options": options})) as plugin:
        cluster.wait_for_resource("health.test/gpu", 1)
        cluster.run_pod("holder", {"health.test/gpu": 1})
        cluster.wait_for_health("holder", {"gpu-0": "Healthy"})
        overrides.write_text('health.example.com/gpu-0="Unhealthy"\n')
        cluster.wait_for_health("holder", {"gpu-0": "Unhealthy"})
        cluster.wait_for_resource("health.test/gpu", 1, allocatable=0)
        overrides.unlink()
        cluster.wait_for_health("holder", {"gpu-0": "Healthy"})
        plugin.terminate()


def test_a_device_that_vanished_under_a_pod_is_unhealthy_even_for_a_new_instance(cluster):
    def gpus(count):
        return "run", "--driver", f"{{use: simulated, options: {{count: {count}, resource: vanish.test/gpu}}}}"

    with cluster.kubeplug(*gpus(2)) as plugin:
        cluster.wait_for_resource("vanish.test/gpu", 2)
        cluster.run_pod("holder", {"vanish.test/gpu": 2})
        plugin.terminate()
    with cluster.kubeplug(*gpus(1)) as plugin:
        cluster.wait_for_health("holder", {"gpu-0": "Healthy", "gpu-1": "Unhealthy"})
        plugin.terminate()


@pytest.fixture
def cdi_spec(cluster):
    spec = {
        "cdiVersion": "0.3.0",
        "kind": "full.example.com/card",
        "devices": [{"name": "extra", "containerEdits": {"env": ["FROM_CDI=yes"]}}],
    }
    cluster.lab("exec", "sh", "-c", "mkdir -p /run/cdi && cat >/run/cdi/full.json", stdin=json.dumps(spec))
    yield
    cluster.lab("exec", "rm", "/run/cdi/full.json")


@pytest.mark.usefixtures("cdi_spec")
def test_every_part_of_the_api_reaches_the_container(cluster, tmp_path):
    driver = {"use": f"{Path(__file__).with_name('full_driver.py')}:Full", "options": {"directory": str(tmp_path)}}
    with cluster.kubeplug("run", "--driver", json.dumps(driver)) as plugin:
        cluster.wait_for_resource("example.com/full", 6)
        assert [
            [node.id for node in found.topology.nodes] for found in allocatable_now(cluster, "example.com/full")
        ] == [[0]] * 6
        container = cluster.run_pod("app", {"example.com/full": 2})["containerID"].rpartition("/")[2]

        seen = cluster.in_pod("app", 'echo "$PREPARED"; cat /card/started; echo; echo $FROM_CDI $CARDS /dev/card*')
        preferred, started, rest = seen.stdout.splitlines()
        assert preferred == started == "card0::0 card2::0"
        assert rest in {f"yes {cards} /dev/card0 /dev/card2" for cards in ("0,2", "2,0")}
        assert "Read-only" in cluster.in_pod("app", "touch /card/x").stderr
        # containerd keeps the kubelet's request, annotations included, in an extension of its record.
        record = json.loads(cluster.lab("exec", "ctr", "-n", "k8s.io", "containers", "info", container).stdout)
        request = base64.b64decode(record["Extensions"]["io.cri-containerd.container.metadata"]["value"])
        assert b'"example.com/cards":' in request
        plugin.terminate()
