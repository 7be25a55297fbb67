"""A resource moves from a device plugin to DRA, while an old pod holds it."""

import pytest

from kubeplug.node import PodError
from kubeplug.testing import StubPlugin

STUB = "example.com/stub"
NO_ENDPOINT = f"CreateContainerConfigError.*endpoint not found in cache for a registered resource: {STUB}"
pytestmark = pytest.mark.racy


async def switched(rig, version):
    node = await rig.start(version, grace=0.01)
    async with StubPlugin(node.root, STUB):
        await node.wait_for_allocatable(STUB)
        await node.admit(STUB, "old")
    await node.wait_for(lambda: node.capacity[STUB] == 0)
    await rig.stub(versions=("v1.DRAPlugin", "v1beta1.DRAPlugin"))
    return node


@pytest.mark.parametrize("version", ["1.34", "1.37"])
@pytest.mark.parametrize("devices", [0, {"dev-0": "Unhealthy"}])
async def test_no_container_starts_until_a_plugin_with_nothing_allocatable_registers(rig, version, devices):
    node = await switched(rig, version)
    with pytest.raises(PodError, match=NO_ENDPOINT):
        await node.restart_container("old")
    with pytest.raises(PodError, match=NO_ENDPOINT):
        await node.admit(STUB, "new")
    async with StubPlugin(node.root, STUB, devices) as placeholder:
        await node.wait_for(lambda: node.registrations[-1].lists)
        await node.wait_for(lambda: [pod.phase for pod in node.pods] == ["Running", "Running"])
        assert (await node.admit(STUB, "newer")).container().devices[0].resource == "claim:newer-devices"
        assert node.pod("old").device_ids == ["dev-0"]
        assert placeholder.requests("Allocate") == []


async def test_the_new_pod_starts_once_the_old_one_has_ended(rig):
    node = await switched(rig, "1.36")
    with pytest.raises(PodError, match=NO_ENDPOINT):
        await node.admit(STUB, "new")
    await node.delete("old")
    await node.wait_for(lambda: node.pod("new").phase == "Running")


async def test_a_placeholder_must_not_require_pre_start(rig):
    node = await switched(rig, "1.36")
    async with StubPlugin(node.root, STUB, 0, pre_start=True):
        with pytest.raises(PodError, match="requires PreStartContainer"):
            await node.admit(STUB)


async def test_a_release_without_extended_resources_for_dra_sees_only_a_claim(rig):
    node = await switched(rig, "1.33")
    assert (await node.admit(STUB)).device_ids == ["a"]
