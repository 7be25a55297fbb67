"""The driver on the embedded node, under both APIs. Each change must show before the next unprompted scan would."""

import json

import pytest

from kubeplug.drivers.rdma import Rdma
from kubeplug.drivers.sriov import Sriov, links
from kubeplug.plugin.holdings.offers import overlap_notes
from kubeplug.testing import Request
from tests.drivers.host import machine as host
from tests.drivers.sriov.machine import RESOURCE, VARIABLE, Scan, checked, resource
from tests.support.kubelet import Kubelet
from tests.support.monitored import Monitored
from tests.support.waiting import eventually

APIS = pytest.mark.parametrize("api", ["device-plugin", "dra"])


@pytest.fixture(autouse=True)
def _only_prompted_scans(monkeypatch):
    monkeypatch.setattr(Sriov, "rescan_interval", 3600)
    monkeypatch.setattr(links, "SETTLING", 0.05)


@APIS
def test_vfs_come_go_and_change_resource(node, machine, api):
    machine.add_nic("81", "b", 1)
    machine.add_nic("41", "a")
    node.serve(machine.driver(resource({"drivers": ["iavf"]}), resource({"drivers": ["vfio-pci"]}, "dpdk")), api=api)
    first, second = machine.add_virtual_functions("0000:41:00.0", 2, "8086:1889", "iavf")
    node.wait_for_allocatable(RESOURCE, 3)
    machine.bind(first, "vfio-pci")
    node.wait_for_allocatable("intel.com/dpdk", 1)
    machine.unplug(second)
    node.wait_for_allocatable(RESOURCE, 1)
    assert [each.host_path for each in node.admit("intel.com/dpdk").edits.nodes] == ["/dev/vfio/vfio", "/dev/vfio/1"]


@APIS
def test_a_pod_sees_its_pfs_cable(node, machine, api):
    (vf,) = machine.add_nic("41", "a", 1)
    node.serve(machine.driver(), api=api)
    pod = node.admit(RESOURCE)
    assert pod.edits.env[VARIABLE] == vf
    machine.unplug("av0")
    machine.set_carrier("a", False)
    node.wait_for_health(pod, "Unhealthy")
    machine.set_carrier("a", True)
    node.wait_for_health(pod, "Healthy")


def test_a_bond_gets_two_pfs(node, machine):
    machine.add_nic("41", "a", 4)
    machine.add_nic("42", "b", 4)
    node.serve(machine.driver(resource(spreadOverPfs=True)))
    for _ in range(4):
        assert sorted(id[5:7] for id in node.admit({RESOURCE: 2}).device_ids) == ["41", "42"]


@APIS
@pytest.mark.parametrize("order", [1, -1], ids=["host first", "sriov first"])
def test_a_vf_that_one_driver_gave_out_is_withheld_by_the_next(node, machine, api, order):
    machine.add_nic("41", "a", 2, "vfio-pci")
    by_host = host.Machine(machine.root).driver(host.resource("{pci: {vendor: 8086, device: 1889}}"))
    (first, given), (second, withheld) = [(by_host, "test.io/x"), (machine.driver(), RESOURCE)][::order]
    served = node.serve(first, api=api)
    pod = node.admit(given)
    served.stop()
    node.serve(second, api=api)
    node.wait_for_allocatable(withheld, 1)
    assert host.placed(node.admit(withheld).edits) != host.placed(pod.edits)


@APIS
def test_a_vf_that_is_rebound_while_held_waits_for_its_pod(node, machine, api):
    (vf,) = machine.add_nic("41", "a", 1)
    node.serve(machine.driver(resource({"drivers": ["iavf"]}), resource({"drivers": ["vfio-pci"]}, "dpdk")), api=api)
    pod = node.admit(RESOURCE)
    machine.bind(vf, "vfio-pci")
    (other,) = machine.add_nic("42", "b", 1, "vfio-pci")
    # Under DRA it keeps its name, by which the scheduler knows that it is taken.
    node.wait_for_allocatable("intel.com/dpdk", 2 if api == "dra" else 1)
    assert node.admit("intel.com/dpdk").edits.env["PCIDEVICE_INTEL_COM_DPDK"] == other
    node.delete(pod)
    node.wait_for_allocatable("intel.com/dpdk", 2)
    assert node.admit("intel.com/dpdk").edits.env["PCIDEVICE_INTEL_COM_DPDK"] == vf


@APIS
def test_vfs_that_are_made_of_a_held_nic_wait_for_its_pod(node, machine, api):
    machine.add_nic("41", "a")
    resources = resource(), resource({"pciAddresses": ["0000:41:00.0"]}, "whole")
    served = node.serve(machine.driver(*resources), api=api)
    pod = node.admit("intel.com/whole")
    served.stop()
    machine.add_virtual_functions("0000:41:00.0", 2, "8086:1889", "iavf")
    machine.add_nic("42", "b", 1)
    node.serve(machine.driver(*resources), api=api)
    node.wait_for_allocatable(RESOURCE, 1)
    node.delete(pod)
    node.wait_for_allocatable(RESOURCE, 3)


def test_a_pfs_shared_rdma_device_is_other_hardware_than_its_vfs_and_subfunctions(machine):
    machine.add_nic("41", "a", 1)
    machine.add_rdma("0000:41:00.0", "mlx5_0")
    machine.add_on_bus("0000:41:00.0", "auxiliary", "mlx5_core.sf.2", "mlx5_core.sf", sfnum=2)
    own = Scan(machine.driver(resource(), resource({"auxTypes": ["sf"]}, "sf", deviceType="auxNetDevice"))).devices
    shared = Scan(Rdma.configured(Rdma.Options(), machine.root)).only
    assert (len(own), overlap_notes([*own, shared])) == (2, [])


@pytest.mark.timeout(180)
async def test_kubeplug_check_finds_nothing(machine, tmp_path):
    assert await checked(machine, tmp_path, "device-plugin") == {"dp.cdi-names": "skip", "dp.pre-start": "skip"}


def test_two_claims_in_one_container_share_the_variables(node, machine):
    vfs = machine.add_nic("41", "a", 3)
    node.serve(machine.driver(), api="dra")
    both = node.create_claim("both", Request(name="left"), Request(name="right"))
    env = node.admit([both, node.create_claim("third", Request())]).edits.env
    assert sorted(env[VARIABLE].split(",")) == sorted(json.loads(env[f"{VARIABLE}_INFO"])) == vfs


async def test_on_the_plugins_own_file_it_is_ready_without_hardware_and_serves_what_comes(root, machine, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps({"ResourceList": [resource()]}))
    async with Kubelet(root) as kubelet:
        await kubelet.start()
        with Monitored(root, f"--config={config}", f"--host-root={machine.root}", "--domain=openshift.io") as process:
            await eventually(lambda: process.get("/readyz")[0] == 200, explain=lambda: process.log)
            (vf,) = machine.add_nic("41", "a", 1)
            plugin = await kubelet.plugin("openshift.io/vf")
            await kubelet.until(lambda: plugin.health == {vf: "Healthy"})


def test_a_name_that_is_too_long_for_an_attribute_costs_only_that(node, machine):
    (vf,) = machine.add_nic("41", "a", 1)
    node.serve(driver := machine.driver(resource(name="n" * 55)), api="dra")
    assert node.admit(f"intel.com/{'n' * 55}").edits.env[f"PCIDEVICE_INTEL_COM_{'N' * 55}"] == vf
    assert "Multus cannot find its claims" in Scan(driver).notes
