import pytest

from kubeplug import Grant
from tests.drivers.host.machine import Scan, placed, resource

GPUS = "{pci: {vendor: 10de, device: 2204, driver: vfio-pci}}"
VARIABLE = "PCI_RESOURCE_TEST_IO_X"


def insert_gpu(machine, bus, group, audio_driver="vfio-pci"):
    machine.insert(f"0000:{bus}:00.0", "10de:2204", "vfio-pci", iommu_group=group, pci_class="030000")
    machine.insert(f"0000:{bus}:00.1", "10de:1aef", audio_driver, iommu_group=group, pci_class="040300")


def test_an_iommu_group_of_a_real_kernel_is_one_unit(machine):
    machine.load("before")
    pair, single = machine.scan("{pci: {vendor: 1234, device: 11e8, driver: vfio-pci}}").devices
    assert (pair.id, pair.numa_nodes) == ("pci-0000-00-05-0", ())
    assert list(placed(pair.edits)) == ["/dev/vfio/vfio", "/dev/vfio/4"]
    assert pair.edits.env == {VARIABLE: "0000:00:05.0,0000:00:05.1"}
    assert single.numa_nodes == (1,)
    assert single.attributes == {
        "bus": "pci",
        "vendor": "1234",
        "device": "11e8",
        "class": "00ff00",
        "address": "0000:81:00.0",
        "driver": "vfio-pci",
        "numaNode": 1,
        "iommuGroup": 8,
        "functions": 1,
        "resource.kubernetes.io/pciBusID": "0000:81:00.0",
        "resource.kubernetes.io/pcieRoot": "pci0000:80",
        "resource.kubernetes.io/numaNode": 1,
    }


async def test_two_gpus_give_two_addresses_in_the_order_asked_for(machine):
    insert_gpu(machine, "01", 7)
    insert_gpu(machine, "02", 9)
    scan = machine.scan(GPUS)
    edits = await scan.driver.prepare(Grant(devices=scan.devices[::-1]))
    assert edits.env == {VARIABLE: "0000:02:00.0,0000:01:00.0"}
    assert [node.host_path for node in edits.nodes] == ["/dev/vfio/vfio", "/dev/vfio/9", "/dev/vfio/7"]


@pytest.mark.parametrize(
    "selector",
    [
        "{vendor: 0x10DE, device: 2204}",
        "{class: 03}",
        "{class: 0300, driver: vfio_pci}",
        "{class: 0x030000}",
        "{address: 0A:00.0}",
        "{address: 0000:0a:00.0}",
    ],
)
def test_each_criterion_selects_as_it_is_typed(machine, selector):
    insert_gpu(machine, "0a", 7)
    machine.insert("0000:0b:00.0", "10ee:5000", "vfio-pci", iommu_group=8)
    assert machine.scan(f"{{pci: {selector}}}").only.edits.env == {VARIABLE: "0000:0a:00.0"}


def test_a_group_that_cannot_be_opened_is_withheld_and_the_sibling_is_named(machine):
    insert_gpu(machine, "01", 7, audio_driver="snd_hda_intel")
    insert_gpu(machine, "02", 9)
    scan = machine.scan(GPUS)
    assert scan.only.id == "pci-0000-02-00-0"
    assert "cannot open IOMMU group 7 while 0000:01:00.1 is bound to snd_hda_intel" in scan.notes


@pytest.mark.parametrize("driver", [None, "pci-stub", "mlx5_vfio_pci"])
def test_harmless_siblings_and_bridges_do_not_block(machine, driver):
    machine.insert("0000:00:01.0", "8086:1901", "pcieport", iommu_group=7, pci_class="060400")
    insert_gpu(machine, "01", 7, audio_driver=driver)
    assert machine.scan(GPUS).only.id == "pci-0000-01-00-0"


def test_unbinding_a_member_takes_its_address_and_leaves_the_id(machine):
    for function in "01":
        machine.insert(f"0000:01:00.{function}", "10de:2204", "vfio-pci", iommu_group=7)
    before = machine.scan(GPUS).only
    machine.bind("0000:01:00.0", None)
    scan = machine.scan(GPUS)
    assert (scan.only.id, scan.only.edits.env) == (before.id, {VARIABLE: "0000:01:00.1"})
    assert "0000:01:00.0 is left out: it has no driver" in scan.notes


def test_an_iommu_group_is_never_split_or_shared(machine):
    insert_gpu(machine, "01", 7)
    audio = "{count: 4, pci: {class: 04}}"
    assert machine.scan(GPUS, audio).only.edits.env == {VARIABLE: "0000:01:00.0,0000:01:00.1"}
    scan = Scan(machine.driver(f"[{resource(audio, name='audio')}, {resource(GPUS)}]"))
    assert (scan.only.resource, scan.only.replica_count) == ("test.io/audio", 1)
    assert "IOMMU group 7 already belongs to test.io/audio" in scan.notes
    assert "count is taken as 1" in scan.notes


@pytest.mark.parametrize("node", ["/dev/vfio/7", "/dev/vfio/vfio"])
def test_a_missing_node_is_named(machine, node):
    insert_gpu(machine, "01", 7)
    machine.path(node).unlink()
    scan = machine.scan(GPUS)
    assert not scan.devices
    assert f"there is no {node};" in scan.notes


def test_a_function_with_another_driver_is_a_near_miss(machine):
    machine.insert("0000:01:00.0", "10de:2204", "nouveau", iommu_group=7)
    assert machine.scan(GPUS).notes.endswith("10de:2204 at 0000:01:00.0 is present, but its driver is nouveau")


def test_other_drivers_give_the_functions_own_nodes(machine):
    machine.insert("0000:02:00.0", "1a03:2000", "ast", nodes=[("drm", "dri/card0")])
    machine.insert(
        "0000:03:00.0", "8086:56a0", "i915", numa_node=0, nodes=[("drm", "dri/card1"), ("drm", "dri/renderD128")]
    )
    machine.insert("0000:04:00.0", "8086:7d1d", "intel_vpu", nodes=[("accel", "accel/accel0")])
    machine.insert("0000:05:00.0", "15b3:101b", "mlx5_core", nodes=[("infiniband_verbs", "infiniband/uverbs3")])
    machine.insert("0000:06:00.0", "8086:1533", "igb")
    machine.touch("/dev/infiniband/rdma_cm")
    scan = machine.scan("{pci: [{vendor: 8086}, {vendor: 15b3}]}")
    assert scan.host_paths == {
        "pci-0000-03-00-0": ["/dev/dri/card1", "/dev/dri/renderD128"],
        "pci-0000-04-00-0": ["/dev/accel/accel0"],
        "pci-0000-05-00-0": ["/dev/infiniband/uverbs3", "/dev/infiniband/rdma_cm"],
    }
    assert "0000:06:00.0 has no drm or accel or infiniband node, and its driver is igb" in scan.notes
    render = machine.scan("{count: 5, pci: {driver: i915, node: render, mountPath: /dev/dri/renderD129}}").only
    assert placed(render.edits) == {"/dev/dri/renderD129": "/dev/dri/renderD128"}
    assert (render.replica_count, render.numa_nodes, render.edits.env) == (5, (0,), {})


def test_a_function_with_no_node_gets_advice_that_fits_it(machine):
    machine.insert("0000:41:00.0", "8086:1593", "ice", pci_class="02")
    machine.add_virtual_functions("0000:41:00.0", 1, "8086:1889", "iavf")
    machine.insert("0000:01:00.0", "10de:2204", pci_class="03")
    machine.insert("0000:02:00.0", "1002:744c", "amdgpu", pci_class="03")
    assert "its driver is iavf; to give pods its network interface, use the sriov driver" in (
        machine.scan("{pci: {vendor: 8086, device: 1889}}").notes
    )
    assert "it has no driver; load its kernel driver" in machine.scan("{pci: {vendor: 10de}}").notes
    assert "its driver is amdgpu; check that this driver has started it" in machine.scan("{pci: {vendor: 1002}}").notes


def test_a_node_that_a_path_selects_has_its_functions_standard_attributes(machine):
    machine.insert("0000:81:00.0", "8086:56a0", "i915", numa_node=1)
    machine.add_drm("0000:81:00.0")
    assert machine.scan("{paths: /dev/dri/renderD128}").only.attributes["resource.kubernetes.io/numaNode"] == 1


def insert_with_own_vfio_node(machine, address, driver, number):
    machine.insert(address, "10de:2204", driver, iommu_group=91, nodes=[("vfio-dev", f"vfio/devices/vfio{number}")])


def test_a_function_that_its_vendors_driver_gives_to_vfio_is_a_vfio_unit(machine):
    insert_with_own_vfio_node(machine, "0000:41:00.4", "nvidia", 0)
    machine.touch("/dev/vfio/vfio", "/dev/vfio/91")
    scan = machine.scan("{pci: {vendor: 10de}}")
    assert (list(placed(scan.only.edits)), scan.notes) == (["/dev/vfio/vfio", "/dev/vfio/91"], "")
    assert scan.only.edits.env == {VARIABLE: "0000:41:00.4"}


@pytest.mark.parametrize("lacking", [["/dev/vfio/vfio"], ["/dev/vfio/vfio", "/dev/vfio/91"]])
def test_a_kernel_without_vfios_container_gives_iommufd_and_each_functions_node(machine, lacking):
    for number in 0, 1:
        insert_with_own_vfio_node(machine, f"0000:01:00.{number}", "vfio-pci", number)
    for path in lacking:
        machine.path(path).unlink()
    assert f"there is no {'/dev/iommu' if len(lacking) == 2 else '/dev/vfio/vfio'};" in machine.scan(GPUS).notes
    machine.touch("/dev/iommu")
    unit = machine.scan(GPUS).only
    assert list(placed(unit.edits)) == ["/dev/iommu", "/dev/vfio/devices/vfio0", "/dev/vfio/devices/vfio1"]
    assert list(unit.hardware) == ["pci/0000:01:00.0", "pci/0000:01:00.1"]
    assert list(machine.scan("{paths: /dev/vfio/devices/vfio1}").only.hardware) == ["pci/0000:01:00.1"]


def test_a_group_without_an_iommu_is_offered_with_a_warning(machine):
    insert_gpu(machine, "01", 7)
    machine.path("/dev/vfio/7").rename(machine.path("/dev/vfio/noiommu-7"))
    scan = machine.scan(GPUS)
    assert list(placed(scan.only.edits)) == ["/dev/vfio/vfio", "/dev/vfio/noiommu-7"]
    assert "0000:01:00.0 has no IOMMU, so a container that holds it can read and write all of the host's" in scan.notes
