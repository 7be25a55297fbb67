import errno
import os

import pytest

from kubeplug import Note
from tests.drivers.sriov.machine import CAPTURES, UPLINK, Machine, Scan, resource


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("captured"))
    machine.load(CAPTURES / "before.json")
    return machine


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ({}, "41:10.0 41:10.2 41:10.4 41:10.6 81:10.0 81:10.2"),
        ({"vendors": ["15b3", "0x8086"], "devices": ["10CA"], "drivers": ["vfio_pci"]}, "41:10.4 41:10.6"),
        ({"vendors": ["15b3"]}, ""),
        ({"devices": ["10c9"]}, ""),
        ({"pciAddresses": ["0000:41:10.2", "81:10.0"]}, "41:10.2 81:10.0"),
        ({"pfNames": ["PF1"]}, "81:10.0 81:10.2"),
        ({"pfNames": ["pf0#0,2-3", "pf1#1-4000000000"]}, "41:10.0 41:10.4 41:10.6 81:10.2"),
        ({"rootDevices": ["0000:41:00.0#1-2"], "drivers": ["igbvf"]}, "41:10.2"),
        ({"linkTypes": ["ether"], "drivers": ["vfio-pci"]}, "41:10.4 41:10.6"),
        ({"linkTypes": ["infiniband"]}, ""),
        ({"isRdma": True}, ""),
        ([{"pfNames": ["pf0#0-1"]}, {"pfNames": ["pf0#1", "pf1#0"]}], "41:10.0 41:10.2 81:10.0"),
    ],
)
def test_selectors_on_a_real_kernel(captured, selectors, expected):
    assert captured.scan(selectors).ids == [f"0000:{end}" for end in expected.split()]


def test_a_vf_of_a_real_kernel_has_what_multus_and_a_claim_match_by(captured):
    device = captured.scan({"pfNames": ["pf1#1"]}).only
    assert (device.numa_nodes, device.hardware) == ((1,), ("pci/0000:81:10.2", "sriov/0000:81:00.0/0000:81:10.2"))
    assert device.attributes == {
        "k8s.cni.cncf.io/deviceID": "0000:81:10.2",
        "k8s.cni.cncf.io/resourceName": "intel.com/vf",
        "resource.kubernetes.io/pciBusID": "0000:81:10.2",
        "resource.kubernetes.io/pcieRoot": "pci0000:80",
        "resource.kubernetes.io/numaNode": 1,
        "deviceType": "netDevice",
        "vendor": "8086",
        "device": "10ca",
        "driver": "igbvf",
        "rootDevice": "0000:81:00.0",
        "pfName": "pf1",
        "vfIndex": 1,
        "linkType": "ether",
        "isRdma": False,
    }
    hidden = captured.scan({"pfNames": ["pf1#1"]}, excludeTopology=True).only
    assert hidden.numa_nodes == ()
    assert device.attributes.keys() - hidden.attributes.keys() == {"resource.kubernetes.io/numaNode"}


def test_a_function_goes_to_the_first_resource_and_the_rest_is_explained(captured):
    scan = Scan(
        captured.driver(
            resource({"pfNames": ["pf0#0-1", "pf0#3"]}, "a"),
            resource({"vendors": ["8086"]}, "b"),
            resource({"vendors": ["8086"], "drivers": ["iavf"]}, "c"),
            resource({}, "d", deviceType="accelerator"),
        )
    )
    assert [device.resource[-1] for device in scan.devices] == [*"aabbbb"]
    assert scan.notes.splitlines() == [
        "intel.com/a: pf0#3 in pfNames adds nothing, since only a parent's first entry counts; "
        "join them, as in pf0#0-3,8-11",
        "intel.com/b: left out 0000:41:00.0, 0000:81:00.0: a PF that has VFs stays with the node",
        "intel.com/b: left out 0000:41:10.0, 0000:41:10.2: intel.com/a comes first in the list",
        "intel.com/c: no function with vendors 8086 has drivers iavf, only igb, igbvf, vfio-pci",
        "intel.com/d: this node has no PCI accelerator",
    ]


def test_an_unbound_vf_is_named(machine):
    first, second = machine.add_nic("41", "a", 2, "vfio-pci")
    machine.bind(first, None)
    scan = machine.scan({"drivers": ["vfio-pci"]})
    assert (scan.ids, scan.notes) == ([second], f"intel.com/vf: left out {first}: no driver is bound")


def test_a_pf_with_no_vfs_is_offered_but_not_as_its_own_child(machine):
    machine.add_nic("41", "a", acpi_index=7)
    assert machine.scan({"acpiIndexes": ["7"]}).ids == machine.scan({}).ids == ["0000:41:00.0"]
    assert machine.scan({"pfNames": ["a"]}).ids == machine.scan({"rootDevices": ["0000:41:00.0"]}).ids == []


def test_in_switchdev_mode_the_uplink_names_the_pf_and_gives_its_health(machine):
    (vf,) = machine.add_nic("41", "up0", 1)
    machine.write("/sys/class/net/up0/phys_port_name", "p0\n")
    machine.add_net_interface("0000:41:00.0", "eth0", phys_port_name="pf0vf0")
    machine.set_carrier("up0", False)
    assert list(machine.scan({"pfNames": ["up0"]}).problems) == [vf]
    assert machine.scan({"pfNames": ["eth0"]}).ids == []


def test_a_partition_key_is_infinibands_alone(machine):
    vfs = [*machine.add_nic("41", "ib", 2, link_type="infiniband"), *machine.add_nic("81", "roce", 1)]
    for number, (vf, pkey) in enumerate(zip(vfs, ["0x8001", "0x0050", "0x0050"], strict=True)):
        machine.write(f"{machine.add_rdma(vf, f'mlx5_{number}', number)}/ports/1/pkeys/0", f"{pkey}\n")
    assert machine.scan({"pKeys": ["0x50"]}).ids == [vfs[1]]


def test_an_accelerator_needs_no_routes_and_is_no_network_device(machine):
    machine.path("/proc/1").rename(machine.path("/proc/2"))
    machine.insert("0000:05:00.0", "8086:0d5c", "vfio-pci", iommu_group=3)
    scan = machine.scan({"vendors": ["8086"]}, deviceType="accelerator")
    assert (scan.host_paths, scan.notes) == ({"0000:05:00.0": ["/dev/vfio/vfio", "/dev/vfio/3"]}, "")
    assert "k8s.cni.cncf.io/deviceID" not in scan.only.attributes


def test_subfunctions_go_by_their_number_and_have_their_own_rdma_devices(machine):
    machine.add_nic("41", "p0")
    machine.add_rdma("0000:41:00.0", "mlx5_0", 0)
    machine.add_on_bus("0000:41:00.0", "auxiliary", "mlx5_core.eth.0", "mlx5_core.eth")
    for number in 2, 3:
        sf = machine.add_on_bus(
            "0000:41:00.0", "auxiliary", f"mlx5_core.sf.{number}", "mlx5_core.sf", sfnum=number * 10
        )
        machine.add_net_interface(sf, f"a{number}")
        machine.add_rdma(sf, f"mlx5_{number}", number)
    assert machine.scan({"auxTypes": ["sf"]}, deviceType="auxNetDevice").ids == ["mlx5_core.sf.2", "mlx5_core.sf.3"]
    scan = machine.scan({"auxTypes": ["sf"], "pfNames": ["p0#30"], "isRdma": True}, deviceType="auxNetDevice")
    assert scan.host_paths == {
        "mlx5_core.sf.3": [f"/dev/infiniband/{name}" for name in ("uverbs3", "umad3", "rdma_cm")]
    }
    assert scan.only.hardware == ("sriov/0000:41:00.0/mlx5_core.sf.3",)
    machine.set_carrier("p0", False)
    machine.set_default_route(ipv4="a2")
    assert list(machine.scan({"auxTypes": ["sf"]}, deviceType="auxNetDevice").problems) == ["mlx5_core.sf.3"]


def test_a_function_that_the_first_resource_cannot_read_does_not_go_to_the_second(machine, monkeypatch):
    first, second = machine.add_nic("41", "a", 2)
    real = os.open

    def failing(path, *arguments):
        if str(path).endswith(f"{first}/acpi_index"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(path, *arguments)

    monkeypatch.setattr(os, "open", failing)
    findings = list(machine.driver(resource({"acpiIndexes": ["1"]}, "a"), resource()).discover())
    assert [each.id for each in findings if not isinstance(each, Note)] == [second]
    assert findings[-1].incomplete
    assert f"{first}/acpi_index" in findings[-1].text


def test_without_hardware_there_is_only_a_note(machine):
    machine.unplug(UPLINK)
    assert (machine.scan().ids, machine.scan().notes) == ([], "intel.com/vf: this node has no PCI network function")


def test_with_no_resources_a_note_says_what_to_add(machine):
    assert "add a resourceList" in Scan(machine.driver(resourceList=None)).notes
