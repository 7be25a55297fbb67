import errno
import shutil

import pytest

from kubeplug import KubeplugError
from kubeplug.drivers.polling import Poller
from tests.drivers.amd.findings import GPU, Findings, discover, driver_on, nodes_of, shared
from tests.drivers.amd.machines import APU, KFD, MI210, MI300X, RADEON


def test_a_card_goes_by_its_address_and_has_kfd_first(host):
    host.add(APU, "0000:c4:00.0")
    host.add(MI210, "0001:19:00.0", numa_node=1)
    found = discover(host)
    assert found.resources == {"0000:c4:00.0": GPU, "0001:19:00.0": GPU}
    apu, server = found.devices.values()
    assert nodes_of(server) == ["/dev/kfd", "/dev/dri/card1", "/dev/dri/renderD129"]
    assert (apu.numa_nodes, server.numa_nodes) == ((), (1,))
    assert server.hardware == ("pci/0001:19:00.0",)
    assert (found.notes, found.problems) == ([], {})


@pytest.mark.parametrize("numa_node", [-1, 1])
def test_only_the_partitions_that_kfd_lists_are_offered(host, numa_node):
    host.add(MI300X, "0000:05:00.0", numa_node=numa_node, mode=("DPX", "NPS1"))
    host.add(MI300X, "0000:27:00.0", numa_node=numa_node, mode=("DPX", "NPS1"))
    devices = discover(host).devices
    assert list(devices) == ["0000:05:00.0", "amdgpu_xcp_0", "0000:27:00.0", "amdgpu_xcp_7"]
    assert nodes_of(devices["amdgpu_xcp_7"]) == ["/dev/kfd", "/dev/dri/card9", "/dev/dri/renderD137"]
    assert devices["amdgpu_xcp_7"].numa_nodes == devices["0000:27:00.0"].numa_nodes
    assert devices["amdgpu_xcp_7"].hardware == tuple(f"pci/0000:27:00.0/xcc{die}" for die in (4, 5, 6, 7))


def test_virtual_functions_of_one_slot_are_cards_of_their_own(host):
    addresses = [host.add(MI300X, f"0000:05:02.{function}").address for function in range(2)]
    assert {id: device.hardware for id, device in discover(host).devices.items()} == {
        address: (f"pci/{address}",) for address in addresses
    }


@pytest.mark.parametrize(
    ("strategy", "modes", "resources"),
    [
        ("single", [None], {"gpu": 1}),
        ("mixed", [None], {"gpu": 1}),
        ("single", ["DPX", None], {"gpu": 3}),
        ("mixed", ["DPX", None], {"dpx_nps1": 3}),
        ("mixed", ["DPX", "SPX", None], {"dpx_nps1": 2, "spx_nps1": 1}),
    ],
)
def test_resources_are_named_as_by_amds_plugin(host, strategy, modes, resources):
    cards = [host.add(MI300X, mode=(mode, "NPS1")) if mode else host.add(RADEON) for mode in modes]
    found = discover(host, resource_naming_strategy=strategy)
    assert list(found.resources.values()) == [f"amd.com/{name}" for name, n in resources.items() for _ in range(n)]
    assert [note.split()[0] for note in found.notes] == ([cards[2].address] if len(modes) == 3 else [])


def test_single_offers_nothing_while_modes_differ_unless_one_is_excluded(host):
    first, second = host.add(MI300X), host.add(MI300X)
    driver = driver_on(host)
    assert len(Findings(driver).devices) == 2

    host.partition(second, "CPX")
    for each, earlier in (driver, 2), (driver_on(host), 0):
        found = []
        with pytest.raises(KubeplugError, match=f"{second.address} is cpx_nps1 and {first.address} is spx.*use mixed"):
            found.extend(each.discover())
        assert [item.health for item in found if hasattr(item, "health")] == ["Unhealthy"] * earlier
    assert list(discover(host, exclude=(first.address,)).devices) == second.ids


def without(host, path):
    found = host.machine.path(path)
    shutil.rmtree(found) if found.is_dir() and not found.is_symlink() else found.unlink()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda host, card: host.machine.bind(card.address, None), "no kernel driver has it; load amdgpu"),
        (lambda host, card: host.machine.bind(card.address, "vfio-pci"), "its kernel driver is vfio-pci, not amdgpu"),
        (lambda host, card: without(host, "/sys/class/drm/renderD129"), "amdgpu has made no renderD node"),
        (lambda host, card: without(host, "/dev/dri/card1"), "/dev/dri/card1 is missing"),
        (lambda host, card: without(host, "/dev/dri/renderD130"), "/dev/dri/renderD130 is missing"),
        (lambda host, card: host.write(card, "numa_node", "x"), "its numa_node in sysfs has no number"),
        (lambda host, card: without(host, f"{KFD}/topology/nodes/2"), "it is partitioned, but KFD does not list"),
    ],
)
def test_a_half_built_card_is_left_out_with_a_note(host, damage, reason):
    sound, card = host.add(RADEON), host.add(MI300X, mode=("DPX", "NPS1"))
    damage(host, card)
    found = discover(host)
    assert list(found.devices) == [sound.address]
    (note,) = found.notes
    assert note.startswith(f"{card.address} is left out: {reason}")


def test_an_unreadable_card_is_not_taken_for_gone(host, refused):
    sound, card = host.add(RADEON), host.add(MI300X)
    refused[f"{card.address}/current_compute_partition"] = errno.EPERM
    found = discover(host)
    assert (list(found.devices), found.is_incomplete) == ([sound.address], True)
    assert found.notes[0].startswith(f"{card.address} is left out: cannot read ")


def test_a_container_that_may_not_see_kfds_nodes_offers_whole_cards_and_says_why(host, refused):
    whole, partitioned = host.add(RADEON), host.add(MI300X, mode=("DPX", "NPS1"))
    refused |= {f"nodes/{number}/properties": errno.EPERM for number in (1, 2, 3)}
    found = discover(host, pulse=10)
    assert (list(found.devices), found.problems) == ([whole.address], {})
    assert found.notes[0].startswith(f"{partitioned.address} is left out: it is partitioned, and KFD's list")
    assert found.notes[1].endswith("only to a privileged container")


def test_without_kfd_no_card_is_offered(host):
    card = host.add()
    without(host, "/dev/kfd")
    found = discover(host)
    assert not found.devices
    assert found.notes[0].startswith(f"{card.address} is left out: there is no /dev/kfd")


def test_other_hardware_is_not_mentioned(host):
    host.machine.insert("0000:00:02.0", "8086:46a6", "i915", pci_class="03")
    host.machine.insert("0000:03:00.1", "1002:ab30", "snd_hda_intel", pci_class="0403")
    found = discover(host)
    assert (found.devices, found.labels, found.notes) == ({}, {}, ["this node has no AMD GPU"])


def test_a_node_with_no_card_is_not_told_of_the_entries_for_other_nodes(host):
    found = discover(host, exclude=("gfx1036",), sharing=shared({"replicas": 2}))
    assert found.notes == ["this node has no AMD GPU"]


@pytest.mark.parametrize("kernel_driver", [None, "radeon", "vfio-pci"])
def test_a_card_that_amdgpu_does_not_have_wakes_nothing(host, monkeypatch, kernel_driver):
    polled = []
    monkeypatch.setattr(Poller, "follow", lambda _, files: polled.append(bool(files)))
    host.machine.insert("0000:01:00.0", "1002:515e", kernel_driver, pci_class="03")
    driver, intervals = driver_on(host), []
    for model in None, RADEON, MI300X:
        if model:
            host.add(model)
        Findings(driver)
        intervals.append(driver.rescan_interval)
    assert (polled, intervals) == ([False, False, True], [None, 10, 10])


def test_a_topology_that_cannot_be_read_costs_no_whole_card(host, refused):
    card = host.add()
    refused["topology/generation_id"] = errno.EIO
    found = discover(host)
    assert list(found.devices) == [card.address]
    assert "generation_id: Input/output error" in found.notes[0]


def test_a_partition_that_has_no_nodes_yet_is_named(host):
    card = host.add(MI300X, mode=("DPX", "NPS1"))
    host.machine.unplug("/sys/devices/platform/amdgpu_xcp_0")
    found = discover(host)
    assert list(found.devices) == [card.address]
    assert found.notes == [f"a partition of {card.address} is left out: amdgpu has made no renderD129 for it yet"]
