"""What a config selects, and what is said of the rest."""

import pytest

from kubeplug import Api, Device, Health, Note
from kubeplug.drivers.polling import Poller
from tests.drivers.rdma.cards import IB, INTEL, MELLANOX, ROCE, add_card, entry, nodes, rdma


def look(machine, *entries, api=Api.DEVICE_PLUGIN, **options):
    driver = rdma(machine, *entries, **options)
    driver.served_through = api
    found = driver.discover()
    return [each for each in found if isinstance(each, Device)], [each.text for each in found if isinstance(each, Note)]


def selected(machine, *entries):
    return {node.host_path for device in look(machine, *entries)[0] for node in device.edits.nodes}


def test_the_slots_and_the_reply_are_the_plugins(cards):
    (device,), _ = look(cards, entry(slots=3))
    assert (device.resource, device.replica_ids, device.numa_nodes) == ("rdma/shared", ("0", "1", "2"), ())
    assert sorted((node.host_path, node.container_path, node.permissions) for node in device.edits.nodes) == [
        (path, path, "rwm") for path in sorted(nodes(0, 1))
    ]
    assert (device.edits.env, device.edits.mounts, device.edits.annotations) == ({}, (), {})
    assert device.hardware == (f"pci/{IB}", f"pci/{ROCE}")


@pytest.mark.parametrize(
    ("selectors", "numbers"),
    [
        ({"vendors": ["8086", "1234"]}, [2]),
        ({"vendors": [" 0x15B3"]}, [0, 1]),
        ({"vendors": [8086]}, [2]),
        ({"deviceIDs": ["101b", "159b"]}, [1, 2]),
        ({"drivers": ["ice"]}, [2]),
        ({"ifNames": ["ib0", "ens2"]}, [0, 2]),
        ({"ifNames": "ens1"}, [1]),
        ({"linkTypes": ["InfiniBand"]}, [0]),
        ({"linkTypes": ["ether"], "vendors": ["15b3"]}, [1]),
        ({"VENDORS": [], "DeviceIds": None, "drivers": [], "IfNames": ["ens2"], "linkTypes": []}, [2]),
        ([{"ifNames": ["ib0"]}, {"drivers": ["ice"]}, {}, None], [0, 2]),
        ({"vendors": ["15b3"], "ifNames": ["ens2"]}, []),
        ({"ifNames": ["ib0"], "linkTypes": ["ether"]}, []),
        ({"ifNames": ["ENS1", "ens", ""]}, []),
    ],
    ids=str,
)
def test_selectors(cards, selectors, numbers):
    assert selected(cards, entry(selectors=selectors)) == (nodes(*numbers) if numbers else set())


@pytest.mark.parametrize("empty", [None, {}, [], {"vendors": [], "ifNames": None}])
def test_the_old_key_names_interfaces(cards, empty):
    assert selected(cards, entry(devices=["ens1"], selectors=empty)) == nodes(1)


def test_without_a_config_every_device_is_shared(cards):
    (device,), notes = look(cards)
    assert (device.resource, device.replica_count, len(device.hardware), notes) == ("rdma/hca", 100, 3, [])


def test_a_functions_sub_functions_are_not_shared_with_it(cards):
    sub_function = f"/sys/devices/pci0000:41/{ROCE}/mlx5_core.sf.2"
    cards.add_net_interface(sub_function, "sf2")
    cards.add_rdma(sub_function, "hca9", 9)
    assert selected(cards, entry()) == nodes(0, 1)
    assert selected(cards, entry(devices=["sf2"])) == set()


def test_soft_roce_is_selected_by_its_interface_and_is_hardware_of_its_own(machine):
    machine.insert(INTEL, "8086:10c9", "igb", pci_class="02", numa_node=1)
    machine.add_net_interface(INTEL, "eth0")
    machine.add_net_interface(None, "veth0")
    machine.add_rdma("eth0", "rxe0")
    machine.add_rdma("veth0", "rxe1", 1)
    assert selected(machine, entry(devices=["veth0"])) == nodes(1)
    (device,), notes = look(machine, entry(selectors={"drivers": ["igb"], "linkTypes": ["ether"]}))
    assert (device.hardware, notes) == (("rdma/rxe0",), ["no resource selects rxe1 (veth0)"])
    assert device.attributes["resource.kubernetes.io/numaNode"] == 1
    assert not [name for name in device.attributes if name.startswith("k8s.cni")]


@pytest.mark.parametrize(("node", "module"), [("umad2", "ib_umad"), ("uverbs2", "ib_uverbs"), ("rdma_cm", "rdma_ucm")])
def test_a_device_that_lacks_a_node_is_left_out_with_the_module_to_load(cards, node, module):
    cards.path(f"/dev/infiniband/{node}").unlink()
    devices, notes = look(cards, entry(devices=["ens2"]))
    assert devices == []
    assert notes[0].startswith(f"rdma/shared: hca2 ({INTEL}, ens2) is left out")
    assert f"`modprobe -a {module}`" in notes[0]


def test_only_network_controllers_are_offered(cards):
    cards.write(f"/sys/bus/pci/devices/{IB}/class", "0x0c0600\n")
    (device,), notes = look(cards, entry())
    assert device.hardware == (f"pci/{ROCE}",)
    assert "its PCI class is 0c0600" in notes[0]


def test_a_device_with_no_interface_in_sight_is_explained(cards):
    cards.unplug("ens1")
    assert selected(cards, entry()) == nodes(0, 1)
    assert f"hca1 ({ROCE}), where ifNames and linkTypes see no interface" in look(cards, entry(devices=["ens1"]))[1][-1]


def test_no_slots_are_explained(cards):
    assert look(cards, entry(slots=0, selectors={"linkTypes": ["ether", "infiniband"]})) == (
        [],
        ["rdma/shared: it has no slots; set rdmaHcaMax"],
    )


def test_what_is_unreadable_costs_only_its_own_resource(cards):
    (state := cards.path("/sys/class/infiniband/hca2/ports/1/state")).unlink()
    state.mkdir()
    *devices, note = rdma(cards, entry("bad", devices=["ens2"]), entry("good")).discover()
    assert [device.resource for device in devices] == ["rdma/good"]
    assert note.incomplete
    assert "hca2/ports/1/state" in note.text


def test_attributes_are_those_that_all_of_a_slots_adapters_have(cards):
    entries = entry("one", devices=["ens2"]), entry("card"), entry("far", devices=["ib0", "ens2"])
    (one, card, far), _ = look(cards, *entries, api=Api.DRA)
    assert one.attributes == {
        "adapters": 1,
        "rdmaDevice": "hca2",
        "software": False,
        "ifName": "ens2",
        "linkType": "ether",
        "vendor": "8086",
        "deviceID": "159b",
        "driver": "ice",
        "resource.kubernetes.io/pciBusID": INTEL,
        "resource.kubernetes.io/pcieRoot": "pci0000:c1",
        "resource.kubernetes.io/numaNode": 1,
        "k8s.cni.cncf.io/deviceID": INTEL,
        "k8s.cni.cncf.io/resourceName": "rdma/one",
    }
    assert card.attributes["resource.kubernetes.io/pcieRoot"] == "pci0000:41"
    assert not card.attributes.keys() & {"resource.kubernetes.io/pciBusID", "k8s.cni.cncf.io/deviceID"}
    assert far.attributes == {"adapters": 2, "software": False, "k8s.cni.cncf.io/resourceName": "rdma/far"}
    assert len({id for device in (one, card, far) for id in device.replica_ids}) == 6


def test_each_gives_every_adapter_its_own_slots_and_numa_node(cards):
    first, second = look(cards, entry(devices=["ib0", "ens2"], each=True))[0]
    assert (first.replica_ids, first.numa_nodes) == ((f"shared-{IB}::0", f"shared-{IB}::1"), (0,))
    assert ({node.host_path for node in second.edits.nodes}, second.numa_nodes) == (nodes(2), (1,))


@pytest.mark.parametrize(
    ("required", "down", "expected"),
    [
        ("any", ["ens1"], Health.HEALTHY),
        ("any", ["ens1", "ib0"], Health.UNHEALTHY),
        ("all", [], Health.HEALTHY),
        ("all", ["ens1"], Health.UNHEALTHY),
        ("none", ["ens1", "ib0"], Health.HEALTHY),
    ],
)
def test_health_by_how_many_ports_must_be_active(cards, required, down, expected):
    for interface in down:
        cards.set_carrier(interface, False)
    (device,), _ = look(cards, entry(selectors=MELLANOX, requireActivePorts=required))
    assert (device.health, device.message.count("is DOWN")) == (expected, len(down))


@pytest.mark.parametrize(
    ("state", "physical", "message"),
    [
        ("2: INIT", "5: LinkUp", "port 1 of hca0 is INIT: it has a link, and waits for a subnet manager"),
        ("1: DOWN", "2: Polling", "port 1 of hca0 is DOWN: it has no link"),
        ("1: DOWN", "3: Disabled", "port 1 of hca0 is DOWN: it is disabled, or has no cable"),
        ("5: ACTIVE_DEFER", "6: LinkErrorRecovery", ""),
    ],
)
def test_an_infiniband_port_says_why(machine, state, physical, message):
    add_card(machine, IB, "15b3:1017", "mlx5_core", "ib0", 0)
    machine.write("/sys/class/infiniband/hca0/ports/1/state", f"{state}\n")
    machine.write("/sys/class/infiniband/hca0/ports/1/phys_state", f"{physical}\n")
    (device,), _ = look(machine, entry())
    assert (device.health, device.message) == (Health.UNHEALTHY if message else Health.HEALTHY, message)


def test_the_exclusive_mode_is_explained_even_if_it_hides_every_device(machine):
    machine.write("/sys/module/ib_core/parameters/netns_mode", "N\n")
    assert "namespace mode is exclusive" in look(machine)[1][0]


def test_with_the_modules_loaded_and_no_device_nothing_is_polled(machine, monkeypatch):
    monkeypatch.setattr(Poller, "follow", lambda _, seen: polled.append(dict(seen)))
    polled = []
    machine.write("/sys/module/ib_core/parameters/netns_mode", "Y\n")
    look(machine)
    assert polled == [{}]
