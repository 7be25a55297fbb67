import pytest

from kubeplug.drivers.sriov import driver
from tests.drivers.sriov.machine import CAPTURES, Machine

PF = "0000:41:00.0"


@pytest.fixture
def at(monkeypatch):
    """Scans again at a time in seconds, and returns the unhealthy devices."""
    clock = [0.0]
    monkeypatch.setattr(driver, "monotonic", lambda: clock[0])

    def at(seconds, scan):
        clock[0] = seconds
        return list(scan.again().problems)

    return at


def test_on_a_real_kernel_the_vfs_of_a_pf_with_a_pulled_cable_are_unhealthy(tmp_path):
    (machine := Machine(tmp_path)).load(CAPTURES / "after.json")
    scan = machine.scan({"linkTypes": ["ether"], "drivers": ["igbvf"]})
    assert scan.ids[0] == "0000:41:10.0"  # It is in a pod.
    reason = "its PF pf1 has no carrier, so its link is down; check the cable and the switch"
    assert scan.problems == {"0000:81:10.0": reason, "0000:81:10.2": reason}
    assert machine.scan({}, linkHealth=False).problems == {}


def test_a_loss_counts_once_it_has_lasted_and_recovery_at_once(machine, at):
    vfs = machine.add_nic("41", "a", 2)
    scan = machine.scan()
    for start in 10, 20:
        machine.set_carrier("a", False)
        assert at(start, scan) == at(start + 0.9, scan) == []
        assert at(start + 1, scan) == vfs
        machine.set_carrier("a", True)
        assert at(start + 1.1, scan) == []


@pytest.mark.parametrize("is_seen_before_the_vfs", [False, True])
def test_the_reset_that_makes_vfs_gets_time_to_renegotiate(machine, at, is_seen_before_the_vfs):
    machine.add_nic("41", "a")
    scan = machine.scan()
    machine.set_carrier("a", False)
    if is_seen_before_the_vfs:
        at(100, scan)
    vfs = machine.add_virtual_functions(PF, 2, "8086:1889", "iavf")
    assert at(102, scan) == at(109, scan) == []
    assert at(112, scan) == vfs


def test_removing_a_vf_does_not_revive_the_others(machine, at):
    first, second = machine.add_nic("41", "a", 2)
    scan = machine.scan()
    machine.set_carrier("a", False)
    at(1, scan)
    assert at(2, scan) == [first, second]
    machine.unplug(second)
    assert at(3, scan) == [first]


def test_a_pf_that_is_set_down_fails_its_vfs_but_is_fine_by_itself(machine):
    (vf,) = machine.add_nic("41", "a", 1)
    machine.add_nic("42", "b")
    machine.add_nic("43", "c")
    for name in "ab":
        machine.path(f"/sys/class/net/{name}/carrier").unlink()  # The kernel answers EINVAL, which counts as absent.
    machine.set_carrier("c", False)
    assert machine.scan({}).problems == {
        vf: "its PF a is set down; run `ip link set a up`",
        "0000:43:00.0": "c has no carrier, so its link is down; check the cable and the switch",
    }


def test_infiniband_goes_by_its_port_and_not_by_its_ip_interface(machine):
    (vf,) = machine.add_nic("41", "ib0", 1, link_type="infiniband")
    machine.set_carrier("ib0", False)
    device = machine.add_rdma(PF, "mlx5_0", link_layer="InfiniBand")
    assert machine.scan().problems == {}
    machine.write(f"{device}/ports/1/state", "5: ACTIVE_DEFER\n")
    assert machine.scan().problems == {}
    machine.write(f"{device}/ports/1/state", "2: INIT\n")
    assert machine.scan().problems == {vf: "its PF mlx5_0 has no link: its port is INIT"}


def test_a_pf_that_shows_no_interface_is_named(machine):
    machine.add_nic("41", "a", 1)
    machine.unplug("a")
    assert machine.scan().only.health == "Healthy"
    assert f"health does not follow the link, as the PF {PF} shows no interface" in machine.scan().notes


@pytest.mark.parametrize(("lost_at", "patience"), [(100.5, 10), (102.5, 10), (103.5, 1)])
def test_a_loss_just_after_vfs_were_made_gets_that_time_too(machine, at, lost_at, patience):
    machine.add_nic("41", "a")
    scan = machine.scan()
    vfs = machine.add_virtual_functions(PF, 2, "8086:1889", "iavf")
    at(100, scan)
    at(100.25, scan)
    machine.set_carrier("a", False)
    assert at(lost_at, scan) == at(lost_at + patience - 0.25, scan) == []
    assert at(lost_at + patience, scan) == vfs
