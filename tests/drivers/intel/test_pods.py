"""The drivers on the embedded node."""

import json
import shutil

import pytest

from kubeplug import Device, DeviceNode, Driver, Edits
from kubeplug.drivers.intel import IntelNpu
from kubeplug.node.kubelet.devicemanager import state
from kubeplug.testing import PodError, Request
from tests.drivers.intel.machine import (
    ACCEL,
    ARC,
    ARC_NAME,
    I915,
    IGPU,
    IGPU_NAME,
    MONITORING,
    add_both,
    add_gpu,
    add_npu,
    load,
    nodes,
    sysfs,
)

both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])


@pytest.fixture
def slow_checkpoint(monkeypatch):
    """Makes kubeplug start before the embedded node's next routine write."""
    monkeypatch.setattr(state, "_SHORTEST_DELAY", 3600)


def offered(node, resource=I915):
    """Waits for less than the time between unprompted discoveries."""
    return lambda count: node.wait_for_allocatable(resource, count, timeout=4)


def swap(machine):
    for address in IGPU, ARC:
        machine.unplug(address)
    add_both(machine, igpu=1, arc=0)


def as_intels_plugin(granted):
    cards = range(2) if granted == ["all"] else [int(id[4]) for id in granted]
    paths = [path for card in cards for path in (f"/dev/dri/card{card}", f"/dev/dri/renderD{128 + card}")]
    return Edits(nodes=[DeviceNode(path) for path in paths])


def admit_with_intels_plugin(node, limits, ids=("card0-0", "card1-0"), respond=as_intels_plugin):
    (resource,) = limits
    plugin = node.stub(resource, list(ids), respond=respond)
    pod = node.admit(limits)
    plugin.stop()
    return pod


@both_apis
def test_a_late_driver_and_a_new_card_are_offered_at_once(node, machine, configure, api):
    machine.insert(IGPU, "8086:46a6", pci_class="03")
    node.serve(configure(), api)
    machine.bind(IGPU, "i915")
    machine.add_drm(IGPU)
    offered(node)(1)
    add_gpu(machine, ARC, 1)
    offered(node)(2)
    machine.unplug(ARC)
    offered(node)(1)


@both_apis
def test_an_npu_is_offered_when_its_driver_loads_and_is_shared(node, machine, configure, api):
    node.serve(configure("{sharedDevNum: 2, nonRoot: true}", IntelNpu), api)
    add_npu(machine)
    offered(node, ACCEL)(None)
    for _ in range(2):
        granted = node.admit(ACCEL).edits.nodes[-1]
        assert (granted.host_path, granted.file_mode) == ("/dev/accel/accel0", 0o666)
    with pytest.raises(PodError):
        node.admit(ACCEL)


def test_new_vfs_replace_their_card_once_its_holder_has_ended(node, machine, configure):
    add_gpu(machine, IGPU, 0, "46a6")
    node.serve(configure())
    pod = node.admit(I915)
    functions = machine.add_virtual_functions(IGPU, 2, "8086:46a6", "i915", first="0000:00:02.1")
    for card, address in enumerate(functions, 1):
        machine.add_drm(address, card, 128 + card)
    node.wait_for(lambda: node.capacity[I915] == 3)
    offered(node)(0)
    node.delete(pod)
    node.wait_for_allocatable(I915, 2)
    assert sorted(node.admit({I915: 2}).device_ids) == ["card1-0", "card2-0"]


@both_apis
def test_a_pod_sees_its_card_sicken_and_recover(node, machine, configure, api):
    add_gpu(machine, ARC, 0)
    served = node.serve(configure(), api)
    pod = node.admit(I915)
    flag = machine.write(sysfs(ARC, "survivability_mode"))
    served.rescan()
    node.wait_for_health(pod, "Unhealthy")
    flag.unlink()
    served.rescan()
    node.wait_for_health(pod, "Healthy")


@pytest.mark.parametrize("while_stopped", [False, True])
def test_a_card_is_not_given_again_under_its_new_number(node, machine, configure, while_stopped):
    add_both(machine)
    served = node.serve(configure("allocationPolicy: packed"))
    pod = node.admit(I915)
    assert pod.device_ids == ["card0-0"]
    if while_stopped:
        served.stop()
    swap(machine)
    node.serve(configure()) if while_stopped else served.rescan()
    node.wait_for(lambda: (node.capacity[I915], node.allocatable[I915]) == (2, 1))
    with pytest.raises(PodError):
        node.admit(I915)
    node.delete(pod)
    node.wait_for_allocatable(I915, 2)


def test_a_held_card_that_goes_does_not_hide_the_one_that_takes_its_number(node, machine, configure):
    add_gpu(machine, ARC, 0)
    served = node.serve(configure("sharedDevNum: 2"))
    pod = node.admit(I915)
    machine.unplug(ARC)
    node.wait_for_health(pod, "Unhealthy")
    add_gpu(machine, IGPU, 0, "46a6")
    served.rescan()
    node.wait_for_allocatable(I915, 2)
    assert IGPU in node.admit(I915).edits.mounts[0].host_path


@pytest.mark.parametrize("monitoring", [False, True])
def test_a_pod_with_a_node_of_each_card_after_a_reboot_holds_both(node, machine, configure, monitoring):
    add_both(machine)
    served = node.serve(configure({"allocationPolicy": "packed", "enableMonitoring": monitoring}))
    pod = node.admit(I915)
    for address in IGPU, ARC:
        machine.unplug(address)
    add_gpu(machine, IGPU, 1, "46a6", render=128)  # The render nodes keep their order.
    add_gpu(machine, ARC, 0, render=129)
    served.rescan()
    node.reboot()
    assert nodes(node.pod(pod).edits) == ["/dev/dri/card0", "/dev/dri/renderD128"]
    with pytest.raises(PodError):
        node.admit(I915)


def test_a_claim_follows_its_card_to_its_new_number(node, machine, configure):
    add_both(machine)
    served = node.serve(configure(), "dra")
    pod = node.admit(Request(device=ARC_NAME))
    machine.unplug(ARC)
    node.wait_for_health(pod, "Unhealthy")
    served.stop()
    machine.unplug(IGPU)
    add_both(machine, igpu=1, arc=0)
    node.serve(configure(), "dra")
    node.wait_for(lambda: any("renderD128" in spec.read_text() for spec in node.root.glob("cdi/*.json")))
    node.restart_container(pod)
    assert nodes(node.pod(pod).edits) == ["/dev/dri/card0", "/dev/dri/renderD128"]
    node.wait_for_allocatable(I915, 2)
    assert node.admit(I915).device_ids == [IGPU_NAME]


@pytest.mark.parametrize(
    ("options", "api", "resource"),
    [
        ("", "dra", I915),
        ("sharing: {timeSlicing: {resources: [{name: i915, replicas: 1, rename: a}]}}", None, "gpu.intel.com/a"),
        ("enableMonitoring: true", "dra", I915),
    ],
)
@pytest.mark.usefixtures("slow_checkpoint")
def test_a_pod_of_intels_plugin_holds_its_card_under_any_new_name(node, machine, configure, options, api, resource):
    add_both(machine)
    pod = admit_with_intels_plugin(node, {I915: 1})
    node.serve(configure(options), api)
    node.wait_for_allocatable(resource, 1)
    second = node.admit(Request(resource=resource) if api else resource)
    assert set(nodes(second.edits)).isdisjoint(nodes(pod.edits))
    node.delete(pod)
    node.wait_for_allocatable(resource, 2)


def test_a_pod_of_intels_plugin_holds_its_card_when_there_are_fewer_replicas(node, machine, configure):
    add_both(machine)
    admit_with_intels_plugin(node, {I915: 1}, ids=["card0-7"])
    node.serve(configure("enableMonitoring: true"))
    node.wait_for_allocatable(I915, 1)
    assert node.admit(I915).device_ids == ["card1-0"]
    node.admit(MONITORING)


@both_apis
@pytest.mark.parametrize("cards", [1, 2])
def test_a_pod_that_was_given_the_whole_directory_holds_every_card(node, machine, configure, api, cards):
    add_both(machine) if cards == 2 else add_gpu(machine, ARC, 0)
    everything = Edits(nodes=[DeviceNode("/dev/dri")])
    pod = admit_with_intels_plugin(node, {"squat.ai/dri": 1}, ids=["a" * 40], respond=lambda _: everything)
    node.serve(configure(), api)
    with pytest.raises(PodError) as refusal:
        node.admit(Request(resource=I915) if api == "dra" else I915)
    node.delete(refusal.value.pod)
    node.delete(pod)
    node.wait_for_allocatable(I915, cards)


@pytest.mark.parametrize(
    ("of_intels_plugin", "later"),
    [
        (MONITORING, "enableMonitoring: true"),
        (MONITORING, "exclude: card1\nenableMonitoring: true"),
        (f"{I915}_monitoring", "enableMonitoring: true"),
        (None, ""),
    ],
)
def test_a_monitor_holds_no_card(node, machine, configure, of_intels_plugin, later):
    add_both(machine)
    if of_intels_plugin:
        admit_with_intels_plugin(node, {of_intels_plugin: 1}, ids=["all"])
    else:
        served = node.serve(configure("enableMonitoring: true"))
        node.admit(MONITORING)
        served.stop()
    node.serve(configure(later))
    node.admit({I915: 1 if "exclude" in later else 2})


@both_apis
def test_the_cdi_names_of_intels_plugin_are_restored_and_its_own_specs_left_alone(node, machine, configure, api):
    add_both(machine)
    theirs = machine.write("/run/cdi/intel.cdi.k8s.io-gpu-card0.yaml", "theirs")
    served = node.serve(configure(), api)
    ours = theirs.with_name("intel.cdi.k8s.io-gpu-card1.yaml")
    assert theirs.read_text() == "theirs"
    spec = json.loads(ours.read_text())
    assert (spec["kind"], spec["devices"][0]["name"]) == ("intel.cdi.k8s.io/gpu", "card1")
    shutil.rmtree(theirs.parent)
    served.rescan()
    node.wait_for(lambda: theirs.exists() and ours.exists())


def test_no_spec_is_written_by_a_listing_or_if_it_is_turned_off(node, machine, configure, look):
    add_both(machine)
    look()
    node.serve(configure("restoreCdiSpecs: false"))
    assert not machine.path("/run").exists()


def test_a_cdi_directory_that_cannot_be_written_costs_no_card(node, machine, configure, caplog):
    add_both(machine)
    machine.touch("/run")
    caplog.set_level("INFO")
    node.serve(configure())
    node.admit({I915: 2})
    assert "cannot write to the host's /run/cdi" in caplog.text


@both_apis
def test_the_opt_ins_give_any_card_the_first_render_node_for_any_user(node, machine, configure, api):
    add_both(machine)
    node.serve(configure("{exclude: card0, firstRenderNode: true, nonRoot: true}"), api)
    granted = {each.container_path: (each.host_path, each.file_mode) for each in node.admit(I915).edits.nodes}
    assert granted["/dev/dri/renderD128"] == granted["/dev/dri/renderD129"] == ("/dev/dri/renderD129", 0o666)


def test_two_replicas_are_refused_if_the_config_says_so(node, machine, configure):
    add_gpu(machine, ARC, 0)
    slicing = {"failRequestsGreaterThanOne": True, "resources": [{"name": I915, "replicas": 3}]}
    node.serve(configure({"sharing": {"timeSlicing": slicing}}))
    with pytest.raises(PodError, match="allows only 1"):
        node.admit({I915: 2})


def test_a_device_has_the_name_attributes_and_capacities_of_intels_dra_driver(node, machine, configure):
    add_both(machine)
    (vf,) = machine.add_virtual_functions(IGPU, 1, "8086:46a6", "i915", first="0000:00:02.1")
    machine.add_drm(vf, 2, 130)
    machine.write(sysfs(ARC, "drm/card1/lmem_total_bytes"), f"{2**34}\n")
    node.serve(configure(), "dra")
    devices = {device["name"]: device for found in node.slices for device in found["spec"]["devices"]}
    values = {
        name: {key: next(iter(value.values())) for key, value in device["attributes"].items()}
        for name, device in devices.items()
    }
    assert values[ARC_NAME] == {
        "model": "A770",
        "family": "Arc A-Series",
        "driver": "i915",
        "type": "gpu",
        "sriov": False,
        "pciId": "0x56a0",
        "pciAddress": ARC,
        "pciRoot": "03",
        "health": "Healthy",
        "resource.kubernetes.io/pciBusID": ARC,
        "resource.kubernetes.io/pcieRoot": "pci0000:03",
        "resource": I915,
        "vfio": False,
    }
    assert devices[ARC_NAME]["capacity"] == {"memory": {"value": "16Gi"}, "millicores": {"value": "1k"}}
    assert [values[IGPU_NAME][key] for key in ("model", "type", "sriov")] == ["Unknown", "gpu", True]
    assert values["0000-00-02-1-0x46a6"]["type"] == "vf"


def test_each_class_has_only_the_cards_that_it_can_use(node, machine, configure):
    add_gpu(machine, IGPU, 0, "46a6")
    machine.insert(ARC, "8086:56a0", "vfio-pci", pci_class="03", iommu_group=7)
    machine.touch(sysfs(ARC, "vfio-dev/vfio0/dev"), "/dev/vfio/devices/vfio0")
    node.serve(configure("sharedDevNum: 2"), "dra")
    for _ in range(2):
        assert node.admit(Request(device_class="gpu.intel.com")).device_ids == [IGPU_NAME]
    with pytest.raises(PodError):
        node.admit(Request(device_class="gpu.intel.com"))
    machine_pod = node.admit(Request(device_class="gpu-vfio.intel.com"))
    assert nodes(machine_pod.edits) == ["/dev/vfio/vfio", "/dev/vfio/7", "/dev/vfio/devices/vfio0"]
    with pytest.raises(PodError):
        node.admit(Request(device_class="gpu-vfio.intel.com"))


def test_only_admin_access_gets_the_management_node(node, machine, configure):
    load(machine, "intel-igpu-arc")
    node.serve(configure("nonRoot: true"), "dra")
    card = ["/dev/dri/card1", "/dev/dri/renderD129"]
    assert nodes(node.admit(Request(attributes={"model": "B580"})).edits) == card
    admin = node.admit(Request(attributes={"model": "B580"}, admin_access=True))
    assert nodes(admin.edits) == [*card, "/dev/mei1"]
    assert admin.edits.nodes[1].file_mode == 0o666


def test_replicas_share_a_card_without_consumable_capacity(look, machine):
    add_gpu(machine, ARC, 0)
    device = look("{sharedDevNum: 3, claimSharing: replicas}", api="dra").devices[ARC_NAME]
    assert (device.shareable, list(device.replica_ids)) == (False, [ARC_NAME, f"{ARC_NAME}-1", f"{ARC_NAME}-2"])


def test_a_claim_that_intels_dra_driver_prepared_keeps_its_card_and_can_end(node, machine, configure):
    class Theirs(Driver):
        name = "gpu.intel.com"

        def discover(self):
            yield Device(id=ARC_NAME, resource="intel.com/gpu")

    theirs = node.serve(Theirs(), "dra")
    pod = node.admit(Request(driver="gpu.intel.com"))
    theirs.stop()
    shutil.rmtree(node.root / "plugins/gpu.intel.com")  # Its records are not in our format.
    add_gpu(machine, ARC, 0)
    node.serve(configure(), "dra")
    with pytest.raises(PodError):
        node.admit(Request(device=ARC_NAME), name="waiting")
    node.delete("waiting")
    node.delete(pod)
    assert nodes(node.admit(Request(device=ARC_NAME)).edits) == ["/dev/dri/card0", "/dev/dri/renderD128"]
