"""The driver on the embedded node, under both APIs."""

import pytest

from kubeplug import DeviceNode, Edits
from kubeplug.testing import PodError, Request
from tests.drivers.amd.findings import GPU, discover, driver_on, nodes_of, shared
from tests.drivers.amd.machines import APU, MI210, MI300X, RADEON

both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])


def unprompted(host, **options):
    """Only `changes` can make it look again."""
    return driver_on(host, pulse=3600, **options)


@both_apis
def test_cards_and_partitions_come_and_go_at_once(node, host, api):
    node.serve(unprompted(host), api=api)
    assert node.allocatable == {}
    card = host.add(MI300X)
    node.wait_for_allocatable(GPU, 1)
    host.partition(card, "QPX")
    node.wait_for_allocatable(GPU, 4)
    other = host.add(RADEON)
    node.wait_for_allocatable(GPU, 5)
    host.remove(other)
    node.wait_for_allocatable(GPU, 4)


@both_apis
@pytest.mark.parametrize(
    ("before", "held", "after", "left"),
    [("SPX", 0, "CPX", []), ("CPX", 5, "SPX", []), ("CPX", 5, "DPX", [0]), ("DPX", 1, "CPX", [0, 2, 3])],
)
def test_a_change_of_mode_never_gives_a_die_twice(node, host, api, before, held, after, left):
    card = host.add(MI300X, mode=(before, "NPS1"))
    node.serve(unprompted(host), api=api)
    pods = [node.admit(GPU) for _ in card.ids]
    (holder,) = (pod for pod in pods if card.nodes(card.ids[held])[1] in nodes_of(pod))
    for pod in pods:
        if pod is not holder:
            node.delete(pod)

    host.partition(card, after)
    node.wait_for(lambda: node.labels["amd.com/gpu.compute-memory-partition"] == f"{after.lower()}_nps1")
    node.wait_for_allocatable(GPU, len(left) + (held < card.partitions))
    assert sorted(nodes_of(node.admit(GPU))[-1] for _ in left) == [card.nodes(card.ids[n])[1] for n in left]
    node.delete(holder)
    node.wait_for_allocatable(GPU, card.partitions)


@pytest.mark.parametrize(
    ("api", "options", "resource", "free"),
    [
        ("device-plugin", {"sharing": shared({"replicas": 4})}, GPU, 4),
        ("device-plugin", {"sharing": shared({"rename": "mi210"})}, "amd.com/mi210", 1),
        ("dra", {}, GPU, 1),
    ],
)
def test_a_pod_of_amds_plugin_keeps_its_card(node, host, api, options, resource, free):
    held, other = host.add(MI210), host.add(MI210)
    nodes = ["/dev/kfd", *held.nodes()]
    theirs = node.stub(GPU, [held.address], respond=lambda _: Edits(nodes=[DeviceNode(path) for path in nodes]))
    pod = node.admit(GPU)
    theirs.stop()

    node.serve(unprompted(host, **options), api=api)
    node.wait_for_allocatable(resource, free)
    assert nodes_of(node.admit(resource))[1:] == other.nodes()
    node.restart_container(pod)
    assert (node.pod(pod).phase, nodes_of(node.pod(pod))) == ("Running", nodes)


@both_apis
def test_pods_share_a_card_and_find_it_at_the_first_render_node(node, host, api):
    host.add(APU), host.add(RADEON)
    options = {"exclude": ("gfx1103",), "first_render_node": True, "non_root": True}
    node.serve(
        driver_on(host, sharing=shared({"replicas": 3}, fail_requests_greater_than_one=True), **options), api=api
    )
    with pytest.raises(PodError, match="failRequestsGreaterThanOne") as refusal:
        node.admit({GPU: 2})
    node.delete(refusal.value.pod)
    for pod in node.admit(GPU), node.admit(GPU):
        nodes = {each.container_path: each for each in pod.edits.nodes}
        assert nodes["/dev/dri/renderD128"].host_path == "/dev/dri/renderD129"
        assert nodes["/dev/kfd"].file_mode == 0o666


@pytest.mark.parametrize(
    "name",
    [
        *("0000:0a:00.0", "0A:00.0", "card1", "1", "0x74a1", "74A1", "1002:74a1", "gfx942"),
        *("MI300X", "AMD Instinct MI300X OAM", "AMD_Instinct_MI300X_OAM"),
    ],
)
def test_a_card_has_many_names_which_its_partitions_share(host, name):
    other, card = host.add(MI210), host.add(MI300X, "0000:0a:00.0", mode=("DPX", "NPS1"))
    assert list(discover(host, exclude=(name,)).devices) == [other.address]
    renamed = discover(host, sharing=shared({"rename": "big", "devices": (name,)})).resources
    assert renamed == {other.address: GPU} | dict.fromkeys(card.ids, "amd.com/big")


@pytest.mark.parametrize("name", ["amdgpu_xcp_0", "card1", "renderD129", "gpu-1-129"])
def test_a_partition_has_names_of_its_own(host, name):
    card = host.add(MI300X, mode=("DPX", "NPS1"))
    assert list(discover(host, exclude=(name,)).devices) == [card.address]


def test_claims_see_what_amds_dra_driver_publishes(host):
    whole = host.add(MI300X, "0000:05:00.0", numa_node=1)
    split, apu = host.add(MI300X, mode=("DPX", "NPS1")), host.add(APU)
    devices = discover(host, "dra").devices
    assert {id: device.resource for id, device in devices.items()} == dict.fromkeys(
        ["gpu-0-128", "gpu-8-136", "gpu-9-137", "gpu-16-144"], GPU
    )
    assert devices["gpu-0-128"].attributes == {
        "type": "amdgpu",
        "pciAddr": "0000:05:00.0",
        "deviceID": str(whole.unique_id),
        "cardIndex": 0,
        "renderIndex": 128,
        "family": "AI",
        "productName": "AMD_Instinct_MI300X_OAM",
        "driverVersion": "6.12.12",
        "driverSrcVersion": "0123456789ABCDEF0123456",
        "partitionProfile": "spx_nps1",
        "pciDeviceID": "1002:74a1",
        "gfxTarget": "gfx942",
        "resource.kubernetes.io/pciBusID": "0000:05:00.0",
        "resource.kubernetes.io/pcieRoot": "pci0000:05",
        "resource.kubernetes.io/numaNode": 1,
    }
    part = devices["gpu-9-137"]
    assert part.capacity == {"memory": "98304Mi", "computeUnits": 152, "simdUnits": 608}
    assert [part.attributes[key] for key in ("type", "parentPciAddr", "parentDeviceID", "deviceID")] == [
        *("amdgpu-partition", split.address, str(split.unique_id), str(split.unique_id))
    ]
    assert devices["gpu-16-144"].attributes["deviceID"] == apu.address


@pytest.mark.parametrize("strategy", ["single", "mixed"])
def test_amds_class_and_parameters_work(node, host, strategy):
    host.add(MI300X), host.add(MI300X, mode=("DPX", "NPS1")), host.add(RADEON)
    node.serve(driver_on(host, resource_naming_strategy=strategy), api="dra")
    parameters = {"apiVersion": "gpu.resource.amd.com/v1alpha1", "kind": "GpuConfig"}
    pod = node.admit(Request(device_class="gpu.amd.com", count=4, parameters=parameters))
    assert len(nodes_of(pod)) == 9
    node.delete(pod)
    with pytest.raises(PodError, match="sharing"):
        node.admit(Request(device_class="gpu.amd.com", parameters=parameters | {"sharing": {}}))


def test_admin_access_is_open_to_any_user_too(node, host):
    host.add(RADEON)
    node.serve(driver_on(host, non_root=True), api="dra")
    assert [each.file_mode for each in node.admit(Request(admin_access=True)).edits.nodes] == [0o666] * 3
