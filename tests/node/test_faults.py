"""What a plugin, a file or a caller can do to a node without stopping it."""

import os
import socket
from contextlib import closing
from pathlib import Path

import pytest

from kubeplug import ConfigError, KubeplugError
from kubeplug.node import Node, Request, Timers, WaitTimeout
from kubeplug.node.kubelet.devicemanager.allocator import merge_responses
from kubeplug.node.runtime.cdi import CdiError, resolve_cdi
from kubeplug.system.files import PinnedFile
from kubeplug.wire.proto import deviceplugin_pb2 as pb

STUB, OTHER = "example.com/stub", "example.com/other"


@pytest.mark.parametrize("target", ["link", "kubelet_internal_checkpoint/inside", "missing"])
async def test_a_link_that_leads_nowhere_does_not_stop_a_start(bench, target):
    node = await bench.start()
    await bench.serve()
    os.symlink(target, link := node.layout.device_plugins / "link")
    await node.restart()
    assert link.is_symlink()


@pytest.mark.racy
async def test_pods_that_queue_for_a_hung_plugin_do_not_add_up_their_turns(bench):
    node = await bench.start(timers=Timers(admission_turn=0.5))
    (await bench.serve()).hang("Allocate")
    await bench.serve(OTHER)
    for _ in range(60):
        node.submit(STUB)
    assert (await node.admit(OTHER, timeout=15)).device_ids == ["dev-0"]


@pytest.mark.parametrize("text", ["kind: !!bool maybe", "kind: !!timestamp soon", 'kind: !!int ""'])
def test_a_spec_that_trips_the_yaml_library_is_ignored(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(CdiError, match=r"ignored .*bad\.yaml"):
        resolve_cdi(["example.com/gpu=a"], tmp_path)


async def test_a_start_that_fails_is_an_event_and_explains_later_waits(bench):
    node = await bench.start()
    node.layout.boot_id.mkdir()
    with pytest.raises(ConfigError, match=r"cannot use .*boot_id"):
        await node.reboot()
    node.layout.dra_checkpoint.write_text("{")
    with pytest.raises(KubeplugError, match="corrupt"):
        await node.restart()
    with pytest.raises(WaitTimeout, match=r"the kubelet is stopped(.|\n)*cannot start: .*corrupt"):
        await node.admit({}, timeout=0)


async def test_a_kubelets_own_plugin_directory_is_refused_as_a_root(root):
    with socket.socket(socket.AF_UNIX) as kubelet:
        kubelet.bind(str(root / "kubelet.sock"))
        kubelet.listen()
        with pytest.raises(KubeplugError, match="a kubelet is serving"):
            async with Node(root):
                pass
    assert os.listdir(root) == ["kubelet.sock"]


@pytest.mark.parametrize(
    ("file", "complaint"), [("cpu_manager_state", "state of a real kubelet"), ("cdi/card.yaml", "would erase")]
)
async def test_a_directory_with_files_that_are_not_a_nodes_is_refused(root, file, complaint):
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text("mine")
    with pytest.raises(ConfigError, match=complaint):
        async with Node(root):
            pass
    assert os.listdir(root) == [Path(file).parts[0]]


async def test_a_reboot_empties_the_cdi_directory_in_place_and_follows_no_link(bench, tmp_path):
    node = await bench.start()
    (tmp_path / "mine.json").touch()
    (node.layout.cdi / "link").symlink_to(tmp_path)
    (node.layout.cdi / "inner").mkdir()
    (node.layout.cdi / "spec.json").touch()
    with closing(PinnedFile(node.layout.cdi)) as directory:
        await node.reboot()
        assert directory.in_place
    node.layout.cdi.rmdir()
    node.layout.cdi.symlink_to(tmp_path)
    await node.reboot()
    assert (tmp_path / "mine.json").exists()


@pytest.mark.parametrize(
    ("mistake", "field"),
    [
        ({"resource": 5}, "resource"),
        ({"attributes": ["index"]}, "attributes"),
        ({"capacity": {"memory": None}}, "capacity"),
        ({"tolerations": "example.com/taint"}, "tolerations"),
        ({"parameters": "fast"}, "parameters"),
        ({"parameters": {"image": Path("a.bit")}}, "parameters"),
        ({"name": None}, "name"),
    ],
)
async def test_a_request_of_the_wrong_shape_is_refused_before_it_reaches_the_scheduler(bench, mistake, field):
    node = await bench.start()
    with pytest.raises(ConfigError, match=field):
        await node.admit(Request(**mistake))
    assert node.pods == []


def test_an_empty_path_in_an_answer_is_pointed_out():
    answer = pb.ContainerEdits()
    answer.devices.add(host_path="/dev/fuse")
    answer.mounts.add(container_path="/lib")
    _, warnings = merge_responses([answer])
    assert [line.partition(",")[0] for line in warnings] == [
        "the device /dev/fuse has no container_path",
        "the mount /lib has no host_path",
    ]
