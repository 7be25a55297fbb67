import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeplug.node.kubelet.devicemanager import state
from kubeplug.node.kubelet.devicemanager.checkpoint import Allocation, DeviceCheckpoint, decode, encode
from kubeplug.wire.proto import deviceplugin_pb2 as pb

STUB = "example.com/stub"
ONE_ENTRY = (
    b'{"Data":{"PodDeviceEntries":[{"PodUID":"u1","ContainerName":"app","ResourceName":"example.com/x",'
    b'"DeviceIDs":{"-1":["a"]},"AllocResp":"CgYKAUESAUI="}],"RegisteredDevices":{"example.com/x":["a","b"]}},'
    b'"Checksum":1525520795}'
)
NO_ENTRY = (
    b'{"Data":{"PodDeviceEntries":null,"RegisteredDevices":'
    b'{"nvidia.com/gpu":["GPU-0650a168-e770-3ea8-8ac3-8a1d419763e0"]}},"Checksum":3952659280}'
)


@pytest.mark.parametrize("content", [ONE_ENTRY, NO_ENTRY])
def test_known_files_are_read_and_written_byte_for_byte(content):
    assert encode(decode(content)) == content


ids = st.lists(st.text(max_size=5), max_size=3)
edits = st.builds(pb.ContainerEdits, envs=st.dictionaries(st.text(max_size=3), st.text(max_size=3), max_size=2))
allocations = st.builds(Allocation, st.text(), st.text(), st.text(), st.dictionaries(st.integers(-1, 12), ids), edits)


@given(st.builds(DeviceCheckpoint, st.lists(allocations, max_size=3), st.dictionaries(st.text(), ids, max_size=3)))
def test_anything_written_is_read_back(checkpoint):
    assert decode(encode(checkpoint)) == checkpoint


@pytest.mark.parametrize("content", [b"", ONE_ENTRY[:50], ONE_ENTRY.replace(b"u1", b"u2"), b"[]", b"\xff\0" * 9])
async def test_a_corrupt_file_is_set_aside_and_reported_and_running_pods_go_on(bench, content):
    node = await bench.start()
    await bench.serve(reconnect=True)
    pod = await node.admit(STUB)
    for number in 1, 2:
        await node.stop_kubelet()
        node.layout.checkpoint.write_bytes(content)
        await node.start_kubelet()
        kept = node.root / f"kubelet_internal_checkpoint.corrupt-{number}"
        assert (await bench.event(f"is corrupt, and now at {kept}"))[0].warning
        assert kept.read_bytes() == content
        await node.wait_for_pods()
    await node.wait_for_allocatable(STUB, 2)
    assert node.pod(pod) == pod
    assert (await node.restart_container(pod)).device_ids == ["dev-0"]


async def test_the_devices_of_pods_that_are_gone_are_free_after_a_start(bench):
    (bench.root / "device-plugins").mkdir()
    (bench.root / "device-plugins/kubelet_internal_checkpoint").write_bytes(ONE_ENTRY)
    node = await bench.start()
    assert node.capacity == node.allocatable == {"example.com/x": 0}
    await bench.serve("example.com/x", ["a"])
    assert (await node.admit("example.com/x")).device_ids == ["a"]


async def test_a_stored_allocation_of_another_size_rejects_the_pod(bench):
    node = await bench.start()
    await node.stop_kubelet()
    node.layout.checkpoint.write_bytes(ONE_ENTRY)
    container = {"name": "app", "resources": {"limits": {"example.com/x": 2}}}
    pod = node.submit({"metadata": {"uid": "u1"}, "spec": {"nodeName": "here", "containers": [container]}})
    await node.start_kubelet(admission_delay=0)
    await node.wait_for_pods()
    assert "it asks for 2, and the checkpoint says that it holds 1" in node.pod(pod).message


async def test_a_grant_is_in_the_file_before_the_next_plugin_registers(bench, monkeypatch):
    monkeypatch.setattr(state, "_SHORTEST_DELAY", 3600)
    node = await bench.start()
    await bench.serve()
    pod = await node.admit(STUB)
    await bench.serve(resource="example.com/other")
    (stored,) = decode(node.layout.checkpoint.read_bytes()).allocations
    assert list(stored.ids) == list(pod.device_ids)
