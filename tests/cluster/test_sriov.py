"""Made-up VFs in real pods, and a real kernel's routing tables."""

import json
import os
import stat
import subprocess

import pytest

from tests.cluster import claims
from tests.cluster.test_check_dra import kubeconfig  # noqa: F401
from tests.drivers.sriov.machine import VFS, Machine, checked, resource, write_config
from tests.support.processes import KUBEPLUG


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path / "host")
    machine.add_uplink()
    return machine


def add_rdma_nodes(machine, vfs):
    """The runtime looks in the node's own /dev, so each VF's node is one that every machine has."""
    for vf in vfs:
        entry = machine.add_node(vf, "infiniband_verbs", f"uverbs{vf}")
        machine.write(f"{entry}/uevent", "DEVNAME=zero\n")
        machine.write(f"{entry}/ibdev", "mlx5_0\n")
    os.mknod(machine.path("/dev/zero"), stat.S_IFCHR | 0o600, os.stat("/dev/zero").st_rdev)


def two_nics(machine, directory, prefix):
    """Flags for two VFs of each of two PFs."""
    add_rdma_nodes(machine, [*machine.add_nic("41", "a", 2), *machine.add_nic("42", "b", 2)])
    entry = resource(VFS | {"isRdma": True}, "net-a", spreadOverPfs=True)
    config = write_config(directory / "config.json", entry, resourcePrefix=prefix)
    return f"--config={config}", f"--host-root={machine.root}"


def granted(cluster, pod, variable):
    environment = claims.environment(cluster, pod)
    ids = sorted(environment[variable].split(","))
    assert sorted(json.loads(environment[f"{variable}_INFO"])) == ids
    return ids


def test_a_pod_gets_a_vf_of_each_pf_and_sees_a_pulled_cable(cluster, machine, tmp_path):
    name = "sriov.test/net-a"
    with cluster.kubeplug("run", *two_nics(machine, tmp_path, "sriov.test")):
        cluster.wait_for_resource(name, 4)
        cluster.run_pod("bond", {name: 2})
        first, second = granted(cluster, "bond", "PCIDEVICE_SRIOV_TEST_NET-A")
        assert (first[5:7], second[5:7]) == ("41", "42")
        assert machine.path(f"/var/run/k8s.cni.cncf.io/devinfo/dp/sriov.test-net-a-{first}-device.json").exists()
        machine.set_carrier("b", False)
        cluster.wait_for_health("bond", {first: "Healthy", second: "Unhealthy"})
        machine.set_carrier("b", True)
        cluster.wait_for_health("bond", {first: "Healthy", second: "Healthy"})


def test_a_claim_gets_a_vf_of_each_pf_with_what_multus_reads(cluster, machine, tmp_path):
    name = "sriov-dra.test/net-a"
    with claims.serving(cluster, *two_nics(machine, tmp_path, "sriov-dra.test")):
        pf_name = "device.attributes['sriov.devic.es'].pfName"
        claims.create_claim(cluster, "bond", *(claims.request(name, pf, cel=f"{pf_name} == '{pf}'") for pf in "ab"))
        claims.run_pod(cluster, "bond", "bond")
        attributes = [claims.published(cluster)[each]["attributes"] for each in claims.allocated(cluster, "bond")]
        assert {each["k8s.cni.cncf.io/resourceName"]["string"] for each in attributes} == {name}
        ids = sorted(each["k8s.cni.cncf.io/deviceID"]["string"] for each in attributes)
        assert [id[5:7] for id in ids] == ["41", "42"]
        assert granted(cluster, "bond", "PCIDEVICE_SRIOV-DRA_TEST_NET-A") == ids
        machine.set_carrier("b", False)
        cluster.wait(lambda: "Unhealthy" in cluster.device_health("bond").values(), lambda: cluster.pod("bond"))


async def test_kubeplug_check_finds_nothing_under_dra(machine, tmp_path, kubeconfig):  # noqa: F811
    outcomes = await checked(machine, tmp_path, "dra", kubeconfig=kubeconfig)
    assert outcomes == {}


def test_the_kernels_own_tables_name_the_uplinks_and_a_pods_do_not(machine, tmp_path):
    def offered(*commands):
        devices = f'"$@" devices -o json --config {config} --host-root {machine.root}'
        script = " && ".join([*commands, devices])
        namespaces = "unshare", "--net", "--pid", "--fork", f"--mount-proc={machine.path('/proc')}"
        printed = subprocess.run([*namespaces, "sh", "-c", script, "sh", *KUBEPLUG], stdout=subprocess.PIPE, check=True)
        return [device["id"] for device in json.loads(printed.stdout)["devices"]]

    def pair(first, second):
        return f"ip link add name {first} up type veth peer name {second} && ip link set dev {second} up"

    for bus in "41", "42", "43":
        machine.add_nic(bus, f"pf{bus}")
    config = write_config(tmp_path / "config.json", resource({}))
    routes = "ip route add default dev eno1", "ip -6 route add default dev pf42"
    assert offered(pair("eno1", "pf41"), pair("pf42", "pf43"), *routes) == ["0000:41:00.0", "0000:43:00.0"]
    assert offered(pair("eno1", "peer"), routes[0]) == []

    links = pair("eno1", "pf41"), pair("pf42", "pf43")
    two_hops, other_table = "nexthop dev eno1 nexthop dev pf41", "dev pf42 table 1000"
    routes = [f"ip route add default {each}" for each in (two_hops, other_table)]
    assert offered(*links, *routes, "ip route add 192.0.2.0/24 dev pf43") == ["0000:43:00.0"]
