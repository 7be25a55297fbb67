"""The sriov driver on two emulated igb NICs. The VFs of pf1 change, and those of pf0 must not."""

import pytest

PF = "0000:c1:00.0"
A, B, C = (f"0000:c1:10.{function}" for function in (0, 2, 4))


def lists(net=(), dpdk=(), whole=(), health="Healthy"):
    of_pf1 = {"net": net, "dpdk": dpdk, "whole": whole}
    return {f"intel.com/{name}": dict.fromkeys(ids, health) for name, ids in of_pf1.items()} | {
        "intel.com/other": {"0000:41:10.0": "Healthy", "0000:41:10.2": "Healthy"}
    }


def test_vfs_go_and_come_with_no_scan_due_and_their_pf_is_offered_only_without_them(seen):
    assert seen["at first"] == lists(net=[A, B])
    assert seen["removed"] == seen["removed in a pod"] == lists(whole=[PF])
    assert seen["made"]["lists"] == lists(net=[A, B, C])


def test_health_does_not_flap_though_making_vfs_bounces_the_carrier(seen):
    assert seen["made"]["carrier_losses"] > 0
    assert seen["made"]["states"] == ["Healthy"]


@pytest.mark.parametrize("family", ["-4", "-6"])
def test_the_default_routes_interface_is_neither_granted_nor_offered(seen, family):
    after = seen[f"route {family}"]
    assert after["refusal"].startswith("refused: ")
    assert after["list"] == {}
    assert any("pf1 has the node's default route" in note for note in after["notes"])


def test_a_vf_rebound_to_vfio_opens_by_the_granted_nodes_and_no_other_does(seen):
    rebound = seen["rebound"]
    assert (rebound["granted"], rebound["own"]) == (C, "8086:10ca\n")
    assert "No such device" in rebound["other"]


@pytest.mark.parametrize("step", ["cable", "cable in a pod"])
def test_health_follows_the_pfs_cable(seen, step):
    assert seen[step]["pulled"] == lists(net=[A, B], dpdk=[C], health="Unhealthy")
    assert "its PF pf1 has no carrier" in str(seen[step]["why"])
    assert seen[step]["plugged"] == lists(net=[A, B], dpdk=[C])


def test_a_vf_that_a_cni_plugin_moved_stays_in_its_resource_over_a_restart(seen):
    moved = seen["moved"]
    assert (moved["in_pod"], moved["on_host"], moved["resources"]) == (A, [], ["intel.com/net"])
    assert moved["info"]["pci"] == {"pci-address": A}
    assert seen["restarted"] == lists(net=[A, B], dpdk=[C])


def test_the_scenario_ran_to_its_end(seen):
    assert seen.get("failure") is None
