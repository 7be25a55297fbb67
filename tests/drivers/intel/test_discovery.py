import errno
import os

import pytest

from kubeplug.drivers.intel import Intel, IntelNpu
from tests.drivers.intel.conftest import Found
from tests.drivers.intel.machine import (
    ACCEL,
    ARC,
    ARC_NAME,
    I915,
    IGPU,
    IGPU_NAME,
    add_both,
    add_gpu,
    load,
    nodes,
    sysfs,
)

NPU = "0000:00:0b.0"


def add_sensors(machine, **celsius):
    for number, (label, value) in enumerate(celsius.items(), 2):
        machine.write(sysfs(ARC, f"hwmon/hwmon3/temp{number}_input"), f"{value}000\n")
        if label != "unlabelled":
            machine.write(sysfs(ARC, f"hwmon/hwmon3/temp{number}_label"), f"{label}\n")


def without_card(driver, *files):
    def change(machine):
        machine.unplug(ARC)
        machine.insert(ARC, "8086:56a0", driver, pci_class="03", iommu_group=7, **dict.fromkeys(files, "Boot"))

    return change


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (without_card(None), "", "no kernel driver has it; load i915 or xe"),
        (without_card("xe"), "", "xe has given it no DRM card"),
        (without_card("xe", "survivability_mode"), "", "xe has put it in survivability mode"),
        (without_card("vfio-pci"), "", "vfio-pci has it; offer it under DRA"),
        (lambda machine: machine.path(sysfs(ARC, "device")).unlink(), "", "sysfs has no device ID"),
        (lambda machine: machine.path(sysfs(ARC, "vendor")).unlink(), "", "sysfs has no vendor ID"),
        (lambda machine: machine.write(sysfs(ARC, "sriov_numvfs"), "2\n"), "", "its 2 virtual functions are offered"),
        (lambda m: [m.path(f"/dev/dri/{name}").unlink() for name in ("card1", "renderD129")], "", "none of its nodes"),
        (lambda _: None, "allowIDs: 0x46a6", "allowIDs does not have 0x56a0"),
        (lambda _: None, "denyIDs: 0x56a0", "denyIDs has 0x56a0"),
    ],
)
def test_a_card_that_is_left_out_has_a_note(machine, look, change, options, reason):
    add_both(machine)
    change(machine)
    found = look(options)
    assert list(found.devices) == [IGPU_NAME]
    assert f"is left out: {reason}" in found.notes
    assert ARC in found.notes


@pytest.mark.parametrize("attribute", ["vendor", "class", "device", "numa_node", "sriov_numvfs"])
def test_an_unreadable_card_costs_no_other(machine, configure, attribute):
    add_both(machine)
    (path := machine.path(sysfs(ARC, attribute))).unlink(missing_ok=True)
    path.mkdir()
    assert list(Found(configure()).devices) == [IGPU_NAME]
    note = configure().discover()[-1]
    assert note.incomplete
    assert f"{ARC}/{attribute}: {os.strerror(errno.EISDIR)}" in note.text


def test_a_node_that_has_only_the_render_node_offers_that(machine, look):
    add_both(machine)
    machine.path("/dev/dri/card1").unlink()
    found = look()
    edits = found.devices[ARC_NAME].edits
    assert nodes(edits) == ["/dev/dri/renderD129"]
    assert [mount.host_path for mount in edits.mounts] == [f"/dev/dri/by-path/pci-{ARC}-render"]
    assert "offered without /dev/dri/card1" in found.notes


def test_a_link_that_still_leads_to_another_card_is_not_mounted(machine, look):
    add_both(machine)
    machine.link(f"/dev/dri/by-path/pci-{ARC}-card", "../card0")
    assert [mount.host_path[-6:] for mount in look().devices[ARC_NAME].edits.mounts] == ["render"]


def test_bypath_all_mounts_the_directory(machine, look):
    add_both(machine)
    (mount,) = look("bypath: all").devices[ARC_NAME].edits.mounts
    assert (mount.host_path, mount.container_path, mount.read_only) == ("/dev/dri/by-path", "/dev/dri/by-path", True)


def test_a_boot_framebuffer_and_another_vendors_card_are_not_offered(machine, look):
    directory = machine.insert(IGPU, "8086:46a6", pci_class="03")
    machine.touch(f"{directory}/simple-framebuffer.0/uevent")
    machine.add_drm(f"{directory}/simple-framebuffer.0", card=0, render=None)
    machine.insert(ARC, "10de:2684", "nouveau", pci_class="03")
    machine.add_drm(ARC, card=1)
    found = look()
    assert not found.devices
    assert ARC not in found.notes


def test_a_card_in_survivability_mode_is_unhealthy_until_that_ends(machine, look):
    add_both(machine)
    flag = machine.write(sysfs(ARC, "survivability_mode"), "Runtime\n")
    assert look().unwell == {ARC_NAME: "xe has put it in survivability mode; flash its firmware, as with fwupd"}
    assert look(api="dra").devices[ARC_NAME].attributes["health"] == "Unhealthy"
    flag.unlink()
    assert not look().unwell


def test_a_card_or_an_npu_that_fell_off_the_bus_is_unhealthy(machine, look):
    load(machine, "intel-npu")
    for address in IGPU, NPU:
        machine.path(sysfs(address, "config")).write_bytes(b"\xff" * 64)
    (gpu,), (npu,) = look().unwell.values(), look(driver=IntelNpu).unwell.values()
    assert "does not answer on the PCI bus" in gpu
    assert npu == gpu


@pytest.mark.parametrize(
    ("celsius", "message"),
    [
        ({"pkg": 80, "vram": 90, "pcie": 100}, None),
        ({"pkg": 81, "vram": 60}, "its sensor pkg is over the gpuTempLimit of 80 °C"),
        ({"unlabelled": 81}, "its sensor pkg is over the gpuTempLimit of 80 °C"),
        ({"pkg": 60, "vram_ch_3": 91}, "its sensor vram_ch_3 is over the memoryTempLimit of 90 °C"),
        ({"pkg": 60, "pcie": 101}, "its sensor pcie is over the tempLimit of 100 °C"),
    ],
)
def test_the_temperature_limits_are_met_from_hwmon(machine, look, celsius, message):
    add_both(machine)
    add_sensors(machine, **celsius)
    limits = "gpu-temp-limit: 80\nmemory-temp-limit: 90\n"
    found = look(f"{limits}health-management: true")
    assert found.unwell == ({ARC_NAME: message} if message else {})
    assert f"card0 (8086:46a6 at {IGPU}) has no temperature sensor" in found.notes
    assert "Level Zero sidecar" in found.notes
    assert not look(limits).unwell


def test_a_card_that_hovers_at_its_limit_does_not_flap(machine, configure):
    add_both(machine)
    driver, is_sick = configure("{healthManagement: true, gpuTempLimit: 80}"), []
    for celsius in 80, 81, 80, 81, 76, 75, 80:
        add_sensors(machine, pkg=celsius)
        is_sick.append(bool(Found(driver).unwell))
    assert is_sick == [False, True, True, True, True, False, False]


@pytest.mark.parametrize("kind", [Intel, IntelNpu])
def test_health_is_polled_only_while_there_is_a_card(machine, configure, kind):
    driver = configure(driver=kind)
    driver.discover()
    assert driver.rescan_interval is None
    load(machine, "intel-npu")
    driver.discover()
    assert driver.rescan_interval == 10


def test_a_sensor_that_fails_or_a_card_that_sleeps_is_no_fault(machine, look):
    add_both(machine)
    machine.path(sysfs(ARC, "hwmon/hwmon3/temp1_input")).mkdir(parents=True)
    add_sensors(machine, pkg=120)
    assert list(look("healthManagement: true").unwell) == [ARC_NAME]
    machine.write(sysfs(ARC, "power/runtime_status"), "suspended\n")
    assert look("healthManagement: true").ids == {I915: ["card0-0", "card1-0"]}
    assert not look("healthManagement: true").unwell


def test_labels_count_each_model_whether_or_not_it_is_offered(machine, look):
    add_both(machine)
    add_gpu(machine, "0000:04:00.0", 2)
    assert look("denyIDs: 0x56a0").labels == {
        "intel.feature.node.kubernetes.io/gpu": True,
        "gpu.intel.com/device-id.0300-46a6.present": True,
        "gpu.intel.com/device-id.0300-46a6.count": 1,
        "gpu.intel.com/device-id.0300-56a0.present": True,
        "gpu.intel.com/device-id.0300-56a0.count": 2,
        "gpu.intel.com/family": "A_Series",
    }


def test_a_data_centre_card_has_its_product(machine, look):
    load(machine, "intel-server")
    labels = look().labels
    assert [labels[f"gpu.intel.com/{name}"] for name in ("family", "product", "device.count")] == [
        *("Flex_Series", "Flex_170", 2)
    ]


def test_the_feature_labels_wait_for_the_module(machine, look):
    machine.insert(IGPU, "8086:7d55", pci_class="03")
    machine.insert(NPU, "8086:7d1d")
    assert "intel.feature.node.kubernetes.io/gpu" not in look().labels
    assert not look(driver=IntelNpu).labels
    machine.touch("/sys/module/xe/initstate", "/sys/module/intel_vpu/initstate")
    assert "intel.feature.node.kubernetes.io/gpu" in look().labels
    assert look(driver=IntelNpu).labels == {"intel.feature.node.kubernetes.io/npu": True}


def test_an_npu_that_is_left_out_has_a_note(machine, look):
    machine.insert(NPU, "8086:7d1d")
    assert "no kernel driver has it; load intel_vpu" in look(driver=IntelNpu).notes
    machine.bind(NPU, "intel_vpu")
    assert "intel_vpu has given it no accel node" in look(driver=IntelNpu).notes
    machine.add_node(NPU, "accel", "accel/accel0")
    assert "left out by `exclude`" in look("exclude: accel0", IntelNpu).notes
    machine.write(sysfs(NPU, "device"), "0x1234\n")
    assert "set `extraIDs: 0x1234`" in look(driver=IntelNpu).notes
    assert look("extraIDs: 0x1234", IntelNpu).ids == {ACCEL: ["accel0-0"]}
    machine.path("/dev/accel/accel0").unlink()
    assert "/dev/accel/accel0 is missing" in look("extraIDs: 0x1234", IntelNpu).notes


def test_cards_in_one_iommu_group_are_one_device(machine, look):
    for address in ARC, "0000:04:00.0":
        machine.insert(address, "8086:56a0", "vfio-pci", pci_class="03", iommu_group=7)
    machine.insert("0000:05:00.0", "8086:4f90", "vfio-pci", pci_class="04", iommu_group=7)
    found = look(api="dra")
    assert list(found.devices) == [ARC_NAME]
    assert found.devices[ARC_NAME].hardware == (f"pci/{ARC}", "pci/0000:04:00.0", "pci/0000:05:00.0")
    assert f"0000:04:00.0 is left out: it is in the IOMMU group of {ARC}" in found.notes


def test_an_npu_with_no_vendor_id_has_a_note(machine, look):
    load(machine, "intel-npu")
    machine.path(sysfs(NPU, "vendor")).unlink()
    assert f"{NPU} is left out: sysfs has no vendor ID" in look(driver=IntelNpu).notes
