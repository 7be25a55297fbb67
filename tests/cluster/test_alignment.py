"""One claim gets a GPU and a NIC of two drivers side by side, through the standard attributes."""

import os
import stat
from pathlib import Path

import pytest

from tests.cluster import claims
from tests.cluster.harness import IMAGE
from tests.cluster.test_nvidia import injected
from tests.cluster.test_nvidia import machine as gpus  # noqa: F401
from tests.cluster.test_sriov import add_rdma_nodes
from tests.drivers.sriov.machine import Machine

EXAMPLE = Path(__file__).parents[2] / "examples/gpu-and-nic"

GPUS = """
from kubeplug import Device, Driver, linux

class Gpus(Driver):
    name = "gpu.aligned.test"

    def discover(self):
        for card in linux.pci_functions(self.host_root, vendor="1dad"):
            yield Device(id=card.address, resource="aligned.test/gpu", attributes=card.standard_attributes)
"""


def test_a_claim_matches_a_gpu_and_a_nic_by_pcie_root_or_by_numa_node(cluster, machine, tmp_path):
    def claim(name, attribute):
        requests = [claims.request(f"aligned.test/{kind}", kind) for kind in ("gpu", "nic")]
        if claims.api_version(cluster) == "v1beta1":
            requests = [{"name": entry["name"], **entry["exactly"]} for entry in requests]
        devices = {"requests": requests, "constraints": [{"matchAttribute": f"{standard}/{attribute}"}]}
        cluster.api("POST", claims.claim_path(cluster), {"metadata": {"name": name}, "spec": {"devices": devices}})
        claims.create_pod(cluster, name, name)

    def addresses(name):
        cluster.wait_for_running(name)
        attributes = (claims.published(cluster)[device]["attributes"] for device in claims.allocated(cluster, name))
        return [each[f"{standard}/pciBusID"]["string"] for each in attributes]

    standard = "resource.kubernetes.io"
    for bus, root, numa_node in ("01", "00", 0), ("81", "80", 1), ("c1", "c0", 1):
        machine.insert(f"0000:{bus}:00.0", "1dad:0001", behind=f"pci0000:{root}", numa_node=numa_node)
    # The runtime looks in the node's own /dev, so the NICs' nodes are ones that every machine has.
    for bus, root, name in ("a1", "a0", "zero"), ("c2", "c0", "full"):
        nodes = [("infiniband_verbs", name)]
        machine.insert(f"0000:{bus}:00.0", "15b3:101b", "mlx5_core", behind=f"pci0000:{root}", numa_node=1, nodes=nodes)
        machine.path(f"/dev/{name}").unlink()
        os.mknod(machine.path(f"/dev/{name}"), stat.S_IFCHR | 0o600, os.stat(f"/dev/{name}").st_rdev)
    nics = "{name: nic, groups: {pci: {vendor: 15b3}}}"
    (driver := tmp_path / "gpus.py").write_text(GPUS)
    flags = f"--driver={driver}:Gpus", "--domain=aligned.test", f"--device={nics}", f"--host-root={machine.root}"
    with claims.serving(cluster, *flags) as process:
        cluster.wait(lambda: len(claims.published(cluster)) == 5, lambda: process.log)
        claim("root", "pcieRoot")
        assert addresses("root") == ["0000:c1:00.0", "0000:c2:00.0"]
        claim("no-root", "pcieRoot")
        claims.wait_for_unschedulable(cluster, "no-root")
        claim("numa", "numaNode")
        assert addresses("numa") == ["0000:81:00.0", "0000:a1:00.0"]


def test_the_example_gets_the_one_gpu_that_has_a_vf_beside_it(cluster, gpus):  # noqa: F811
    if claims.api_version(cluster) != "v1":
        pytest.skip("the example is written for resource.k8s.io/v1")
    machine, vfs = Machine(gpus.root), []
    machine.add_uplink()
    machine.insert("0000:a1:00.0", "10de:2330", pci_class="0302", behind="pci0000:a0")  # The second GPU, moved.
    for bus, root in ("b1", "pci0000:b0"), ("c1", "pci0000:a0"):
        machine.add_nic(bus, f"pf{bus}", behind=root)
        vfs += machine.add_virtual_functions(f"0000:{bus}:00.0", 1, "15b3:101e", "mlx5_core")
    add_rdma_nodes(machine, vfs)
    manifests = (EXAMPLE / "pod.yaml").read_text().replace("busybox:1", IMAGE)
    with claims.serving(cluster, f"--config={EXAMPLE}/config.yaml", f"--host-root={gpus.root}", env=gpus.environment):
        try:
            cluster.kubectl("apply", "-f", "-", stdin=manifests)
            cluster.wait_for_running("gpu-and-nic")
            assert claims.environment(cluster, "gpu-and-nic")["PCIDEVICE_EXAMPLE_COM_VF"] == vfs[1]
            assert injected(cluster, "gpu-and-nic") == {gpus.uuids[1]}
            cluster.kubectl("apply", "-f", "-", stdin=manifests.replace("  name: gpu-and-nic", "  name: second"))
            claims.wait_for_unschedulable(cluster, "second")
        finally:
            cluster.api("DELETE", claims.dra_path(cluster, "namespaces/default/resourceclaimtemplates"))
