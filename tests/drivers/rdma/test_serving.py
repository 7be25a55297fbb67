"""The driver on the embedded node. No safety scan is due in any test, and no uevent arrives."""

import json

import pytest

from kubeplug import KubeplugError
from kubeplug.testing import Request
from tests.drivers.rdma.cards import IB, INTEL, ROCE, add_card, entry, nodes, rdma

SHARED = "rdma/shared"
both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])


def driver(machine, *entries, **options):
    return rdma(machine, *entries, periodicUpdateInterval=3600, **options)


def granted(pod):
    return {node.container_path for node in pod.edits.nodes}


@both_apis
def test_pods_share_the_nodes_and_see_the_cable(node, cards, api):
    node.serve(driver(cards, entry(devices=["ens1"]), entry("other", devices=["ens2"])), api=api)
    first, second = node.admit(SHARED), node.admit({SHARED: 1, "rdma/other": 2})
    assert (granted(first), granted(second)) == (nodes(1), nodes(1, 2))
    cards.set_carrier("ens1", False)
    node.wait_for_health(first, "Unhealthy")
    if api == "dra":
        assert list(node.pod(first).health_messages.values()) == ["port 1 of hca1 is DOWN: ens1 has no carrier"]
    cards.set_carrier("ens1", True)
    node.wait_for_health(first, "Healthy")


@both_apis
def test_it_is_idle_until_the_hardware_comes(node, machine, api):
    node.serve(driver(machine, entry()), api=api)
    assert not node.allocatable.get(SHARED)
    add_card(machine, ROCE, "15b3:101b", "mlx5_core", "ens1", 1)
    node.wait_for_allocatable(SHARED, 2)
    pod = node.admit(SHARED)
    machine.unplug(ROCE)
    node.wait_for_health(pod, "Unhealthy")


def test_a_rename_is_noticed_while_other_devices_are_served(node, cards):
    node.serve(driver(cards, entry("other"), entry(devices=["fabric"])))
    cards.add_net_interface(INTEL, "fabric")
    node.wait_for_allocatable(SHARED, 2)


def test_a_claim_picks_the_adapter_on_its_numa_node(node, cards):
    node.serve(driver(cards, entry(devices=["ib0", "ens2"], each=True)), api="dra")
    pod = node.admit(Request(resource=SHARED, attributes={"resource.kubernetes.io/numaNode": 1}))
    assert granted(pod) == nodes(2)


@both_apis
def test_a_slot_under_a_former_name_costs_one_slot_until_its_pod_ends(node, cards, api):
    former = node.serve(driver(cards, entry("former", 3)), api=api)
    pod = node.admit("rdma/former")
    former.stop()
    node.serve(driver(cards, entry(slots=3), entry("apart", devices=["ens2"])), api=api)
    node.wait_for_allocatable(SHARED, 2)
    assert node.allocatable["rdma/apart"] == 2
    node.delete(pod)
    node.wait_for_allocatable(SHARED, 3)


def test_another_adapter_in_the_resource_withholds_nothing(node, cards):
    served = node.serve(driver(cards, entry()))
    node.admit(SHARED)
    add_card(cards, "0000:42:00.0", "15b3:1017", "mlx5_core", "ens3", 3)
    served.stop()
    node.serve(driver(cards, entry()))
    assert granted(node.admit(SHARED)) == nodes(0, 1, 3)


def test_use_cdi_gives_the_plugins_annotation_and_a_spec_that_resolves_it(node, cards):
    node.serve(driver(cards, entry(), useCdi=True, cdiDirectory=str(node.root / "cdi")))
    pod = node.admit(SHARED)
    assert pod.edits.annotations == {
        "cdi.k8s.io/nvidia.com_net-rdma-d29b135f50b96196": f"nvidia.com/net-rdma={IB},nvidia.com/net-rdma={ROCE}"
    }
    (spec,) = (json.loads(path.read_text()) for path in (node.root / "cdi").iterdir())
    described = {each["name"]: {n["path"] for n in each["containerEdits"]["deviceNodes"]} for each in spec["devices"]}
    assert (granted(pod), described) == (nodes(0, 1), {IB: nodes(0), ROCE: nodes(1), INTEL: nodes(2)})


def test_use_cdi_writes_only_while_serving_and_tells_of_what_is_in_its_way(cards, tmp_path):
    cards.write("/run/cdi/nvidia.com_shared.yaml", "kind: nvidia.com/net-rdma\n")
    cards.write("/run/cdi/nvidia.com_gpu.yaml", "kind: nvidia.com/gpu\n")
    looking = driver(cards, entry(), useCdi=True)
    assert "has the plugin's nvidia.com_shared.yaml; delete" in looking.discover()[0].text
    assert len(list(cards.path("/run/cdi").iterdir())) == 2

    cards.touch("/file")
    blocked = driver(cards, entry(), useCdi=True, cdiDirectory=str(cards.path("/file/cdi")))
    blocked.state_directory = tmp_path
    with pytest.raises(KubeplugError, match=r"useCdi: cannot write .*/file/cdi.*set cdiDirectory"):
        blocked.discover()


def test_with_use_cdi_a_container_gets_each_of_its_resources(node, cards):
    entries = entry("a", devices=["ib0"]), entry("b", devices=["ens2"])
    node.serve(driver(cards, *entries, useCdi=True, cdiDirectory=str(node.root / "cdi")))
    assert granted(node.admit({"rdma/a": 1, "rdma/b": 1})) == nodes(0, 2)


def test_in_switchdev_mode_the_uplink_speaks_for_the_adapter(machine):
    machine.insert(IB, "15b3:101d", "mlx5_core", pci_class="02")
    machine.add_net_interface(IB, "eth1", phys_port_name="pf0vf0")
    machine.add_net_interface(IB, "p0", phys_port_name="p0", flags="0x1002")
    machine.add_rdma(IB, "mlx5_0")
    machine.set_carrier("p0", False)
    (device,) = driver(machine, entry()).discover()
    assert (device.attributes["ifName"], "p0 is set down" in device.message) == ("p0", True)
