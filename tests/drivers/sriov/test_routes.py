import shutil

import pytest

from kubeplug import KubeplugError
from tests.drivers.sriov.machine import UPLINK

A, B = "0000:41:00.0", "0000:42:00.0"
UNSEEN = "the host's routes cannot be seen, so no PF is offered"


@pytest.fixture
def machine(machine):
    machine.add_nic("41", "a")
    machine.add_nic("42", "b")
    return machine


def list_interfaces(machine, *names):
    rows = "".join(f"{name:>6}: 0 0\n" for name in names)
    machine.write("/proc/1/net/dev", f"Inter-|   Receive\n face |bytes\n{rows}")


@pytest.mark.parametrize(
    ("routes", "offered"),
    [({"ipv4": "a"}, [UPLINK, B]), ({"ipv6": "a"}, [UPLINK, B]), ({"ipv4": "a", "ipv6": "b"}, [UPLINK])],
)
def test_the_default_routes_interface_is_not_offered(machine, routes, offered):
    machine.set_default_route(**routes)
    scan = machine.scan({})
    assert scan.ids == offered
    assert f"left out {A}: a has the node's default route" in scan.notes


def test_nor_is_what_a_bridge_on_a_vlan_on_a_bond_rests_on(machine):
    (vf,) = machine.add_nic("43", "c", 1)
    machine.stack("bond0", "a", "cv0")
    machine.stack("bond0.7", "bond0")
    machine.stack("br0", "bond0.7")
    machine.set_default_route(ipv6="br0")
    scan = machine.scan({})
    assert scan.ids == [UPLINK, B]
    assert f"left out {vf}: cv0 is under br0, which has the node's default route" in scan.notes


def test_nor_is_a_port_of_open_vswitch_if_one_of_its_bridges_has_the_route(machine):
    machine.stack("br-ex")
    machine.stack("ovs-system", "br-ex", "a")
    assert machine.scan({}).ids == [A, B]
    machine.set_default_route(ipv4="br-ex")
    assert machine.scan({}).ids == [UPLINK, B]


def test_nor_is_a_virtio_nic(machine):
    machine.insert("0000:00:03.0", "1af4:1000", "virtio-pci", pci_class="02")
    machine.add_net_interface(machine.add_on_bus("0000:00:03.0", "virtio", "virtio0", "virtio_net"), "ens3")
    machine.set_default_route(ipv4="ens3")
    assert machine.scan({}).ids == [UPLINK, A, B]


def test_a_host_with_no_default_route_offers_all(machine):
    machine.set_default_route()
    list_interfaces(machine, "lo", "eno1", "a", "b")
    assert (machine.scan({}).ids, machine.scan({}).notes) == ([UPLINK, A, B], "")


def without_proc(machine):
    shutil.rmtree(machine.path("/proc"))


def with_a_pods_proc(machine):
    machine.set_default_route(ipv4="eth0")


def with_a_pods_proc_whose_interface_has_a_namesake(machine):
    machine.set_default_route(ipv4="b")
    list_interfaces(machine, "lo", "b")


def with_empty_tables(machine):
    machine.set_default_route()


def with_a_pods_sys_too(machine):
    for name in "eno1", "a", "b", "c", "cv0":
        machine.unplug(name)
    machine.stack("eth0")
    machine.set_default_route(ipv4="eth0")
    list_interfaces(machine, "lo", "eth0")


def with_an_unreadable_table(machine):
    machine.link("/proc/1/net/ipv6_route", "ipv6_route")


@pytest.mark.parametrize(
    "blind",
    [
        without_proc,
        with_a_pods_proc,
        with_a_pods_proc_whose_interface_has_a_namesake,
        with_empty_tables,
        with_a_pods_sys_too,
        with_an_unreadable_table,
    ],
)
def test_if_the_hosts_routes_cannot_be_seen_only_vfs_are_offered(machine, blind):
    vfs = machine.add_nic("43", "c", 1)
    blind(machine)
    scan = machine.scan({})
    assert scan.ids == vfs
    assert UNSEEN in scan.notes


def test_a_route_that_came_after_the_scan_stops_the_grant(machine):
    scan = machine.scan({})
    machine.set_default_route(ipv4="a")
    with pytest.raises(KubeplugError, match=f"{A} stays with the node: a has the node's default route"):
        scan.prepare(A)


def add_subnet(machine, name, family):
    if family == 4:
        table, row = "route", f"{name} 000200C0 00000000 0001 0 0 0 00FFFFFF 0 0 0"
    else:
        prefix = "fe80" if family == "link-local" else "fd00"
        table, row = "ipv6_route", f"{prefix:0<32} 40 {0:032x} 00 {0:032x} 00000100 00000001 00000000 00000001 {name}"
    with machine.path(f"/proc/1/net/{table}").open("a") as file:
        print(row, file=file)


@pytest.mark.parametrize("family", [4, 6])
def test_with_no_default_route_in_sight_the_node_keeps_what_it_has_routes_through(machine, family):
    machine.set_default_route()
    machine.stack("bond0", "a")
    add_subnet(machine, "bond0", family)
    add_subnet(machine, "b", "link-local")
    scan = machine.scan({})
    assert scan.ids == [UPLINK, B]
    assert f"left out {A}: a is under bond0, which has routes, and no NIC has a default route" in scan.notes


def test_a_nic_that_could_be_a_hidden_hop_of_the_default_route_is_named(machine):
    add_subnet(machine, "a", 4)
    scan = machine.scan({})
    assert scan.ids == [A, B]
    assert f"{A}: the node has routes through it" in scan.notes


def test_routes_that_went_out_of_sight_after_the_scan_stop_the_grant_of_a_pf(machine):
    (vf,) = machine.add_nic("43", "c", 1)
    scan = machine.scan({})
    without_proc(machine)
    assert scan.prepare(vf).env
    with pytest.raises(KubeplugError, match=f"{A} stays with the node: the host's routes cannot be seen"):
        scan.prepare(A)


def test_a_tunnels_default_route_does_not_free_the_nic_that_carries_it(machine):
    machine.add_net_interface(None, "wg0")
    machine.set_default_route(ipv6="wg0")
    add_subnet(machine, "a", 4)
    assert machine.scan({}).ids == [UPLINK, B]


def test_no_pf_is_offered_if_the_default_route_leads_to_no_nic(machine):
    (vf,) = machine.add_nic("43", "c", 1)
    machine.add_net_interface(None, "ppp0")
    machine.set_default_route(ipv4="ppp0")
    scan = machine.scan({})
    assert scan.ids == [vf]
    assert "the node's default route is on ppp0, and any NIC could carry that" in scan.notes


def test_nobody_is_told_to_bind_the_uplink_to_vfio(machine):
    machine.insert(neighbour := "0000:00:1f.7", "8086:15bb", "vfio-pci", pci_class="02", iommu_group=5)
    machine.join_iommu_group(UPLINK, 5)
    problem = machine.scan({"drivers": ["vfio-pci"]}).problems[neighbour]
    assert problem.endswith("that must stay with the node: eno1 has the node's default route")
