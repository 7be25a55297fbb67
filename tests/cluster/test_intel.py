"""The `intel` and `intel-npu` drivers on real Kubernetes, with a made-up machine whose nodes open as /dev/zero.

The runtime must find the nodes, so the machine is the drivers' `prefix`, which containers see in their paths too.
"""

import asyncio
import json
import os
import stat

import pytest

from kubeplug import DeviceNode, Edits
from kubeplug.testing import StubPlugin
from tests.cluster import claims
from tests.cluster.harness import ASSETS
from tests.drivers.intel.checking import not_passed
from tests.drivers.intel.machine import ACCEL, ARC, ARC_NAME, I915, IGPU_NAME, MONITORING, add_both, add_npu, sysfs

OURS = "device.attributes['gpu.intel.com']"
CARDS = [{"card0", "renderD128"}, {"card1", "renderD129"}]
NAMESPACE = "/api/v1/namespaces/default"


@pytest.fixture
def desktop(cluster, machine):
    add_both(machine)
    add_npu(machine)
    machine.write(sysfs(ARC, "drm/card1/lmem_total_bytes"), f"{16 * 2**30}\n")
    machine.touch(sysfs(ARC, "i915.mei-gscfi.768/mei/mei1/dev"), "/dev/mei1")
    machine.insert("0000:04:00.0", "8086:e20b", "vfio-pci", pci_class="03", iommu_group=7)
    for path in [path for path in machine.path("/dev").rglob("*") if stat.S_ISREG(path.lstat().st_mode)]:
        path.unlink()
        os.mknod(path, stat.S_IFCHR | 0o660, os.makedev(1, 5))
        os.chown(path, 0, 993)  # This node's `render` group.
    yield machine
    cluster.lab("exec", "sh", "-c", "rm -f /run/cdi/intel.cdi.k8s.io-*")


def arguments(machine, **options):
    common = {"prefix": str(machine.root), "nonRoot": options.pop("nonRoot", False)}
    drivers = [{"use": "intel", "options": common | options}, {"use": "intel-npu", "options": common}]
    (path := machine.root / "config.json").write_text(json.dumps({"drivers": drivers}))
    return "--config", path


def opened(cluster, machine, pod):
    """The names of the nodes that the pod can open."""
    script = f"for n in $(find {machine.root}/dev -type c ! -path '*/by-path/*'); do (: <>$n) && basename $n; done"
    return set(cluster.in_pod(pod, script).stdout.split())


def admit_with_intels_plugin(cluster, machine, pod):
    """Its reply names a CDI device, whose spec is then lost, as at a reboot."""
    nodes = [DeviceNode(machine.path(f"/dev/dri/{name}")) for name in sorted(CARDS[0])]
    edits = Edits(nodes=nodes, cdi_devices=["intel.cdi.k8s.io/gpu=card0"])
    device = {"name": "card0", "containerEdits": {"deviceNodes": [{"path": node.host_path} for node in nodes]}}
    spec = json.dumps({"cdiVersion": "0.5.0", "kind": "intel.cdi.k8s.io/gpu", "devices": [device]})
    path = "/run/cdi/intel.cdi.k8s.io-gpu-card0.yaml"

    async def admit():
        async with StubPlugin(cluster.kubelet_root, I915, ["card0-0"], respond=lambda _: edits):
            await asyncio.to_thread(cluster.wait_for_resource, I915, 1)
            command = ["sh", "-c", "trap exit TERM; until rm /dev/shm/end 2>/dev/null; do sleep 0.1; done"]
            await asyncio.to_thread(cluster.run_pod, pod, {I915: 1}, {"command": command})

    cluster.lab("exec", "sh", "-c", f"mkdir -p /run/cdi && cat >{path}", stdin=spec)
    asyncio.run(admit())
    cluster.lab("exec", "rm", path)


def test_a_pod_of_intels_plugin_restarts_and_keeps_its_card_beside_new_pods(cluster, desktop):
    admit_with_intels_plugin(cluster, desktop, "old")
    with cluster.kubeplug("run", *arguments(desktop, enableMonitoring=True, nonRoot=True)):
        for resource, count in (I915, 2), (MONITORING, 1), (ACCEL, 1):
            cluster.wait_for_resource(resource, count)
        cluster.in_pod("old", "touch /dev/shm/end")
        cluster.create_pod("new", {I915: 1, ACCEL: 1}, securityContext={"runAsUser": 1000, "runAsGroup": 1000})
        cluster.create_pod("monitor", {MONITORING: 1})
        cluster.wait_for_running("old", restarts=1)
        for pod, nodes in (
            ("old", CARDS[0]),
            ("new", {*CARDS[1], "accel0"}),
            ("monitor", {*CARDS[0], *CARDS[1], "mei1"}),
        ):
            cluster.wait_for_running(pod)
            assert opened(cluster, desktop, pod) == nodes
        links = cluster.in_pod("new", f"ls {desktop.root}/dev/dri/by-path").stdout.split()
        assert links == [f"pci-{ARC}-card", f"pci-{ARC}-render"]
        cluster.delete_pods()


def request(device_class, cel=None, **fields):
    selectors = [{"cel": {"expression": cel}}] if cel else []
    return {"name": "gpu", "exactly": {"deviceClassName": device_class, "selectors": selectors, **fields}}


def test_claims_for_intels_dra_driver_work_and_ordinary_ones_share_a_card(cluster, desktop):
    large = "device.capacity['gpu.intel.com'].memory.compareTo(quantity('4Gi')) >= 0"
    arc = f"{OURS}.family.startsWith('Arc') && {OURS}.driver == 'i915' && {OURS}.sriov == false && {large}"
    wanted = {
        "first": (request("gpu.intel.com", arc), CARDS[1]),
        "second": (request("i915.gpu.intel.com", f"{OURS}.model == 'A770'"), CARDS[1]),
        "guest": (request("gpu-vfio.intel.com"), {"vfio", "7"}),
        "npu": (request("npu.intel.com"), {"accel0"}),
    }
    admin = "resource.kubernetes.io/admin-access"
    with claims.serving(cluster, *arguments(desktop, sharedDevNum=2)):
        cluster.wait(lambda: len(claims.published(cluster)) == 4)
        cluster.api("PATCH", NAMESPACE, {"metadata": {"labels": {admin: "true"}}})
        try:  # First, since Kubernetes passes over a card with no share left. It takes none itself.
            claims.create_claim(cluster, "all", request("gpu.intel.com", adminAccess=True, allocationMode="All"))
            claims.run_pod(cluster, "all", "all")
        finally:
            cluster.api("PATCH", NAMESPACE, {"metadata": {"labels": {admin: None}}})
        assert sorted(claims.allocated(cluster, "all")) == [IGPU_NAME, ARC_NAME]
        assert opened(cluster, desktop, "all") == {*CARDS[0], *CARDS[1], "mei1"}

        for name, (asked, _) in wanted.items():
            claims.create_claim(cluster, name, asked)
            claims.create_pod(cluster, name, name)
        for name, (_, nodes) in wanted.items():
            cluster.wait_for_running(name)
            assert opened(cluster, desktop, name) == nodes
        claims.create_claim(cluster, "third", wanted["first"][0])
        claims.create_pod(cluster, "third", "third")
        claims.wait_for_unschedulable(cluster, "third")


def test_the_checker_finds_no_fault_under_dra(machine):
    assert not_passed(machine, "dra", ASSETS) == {}
