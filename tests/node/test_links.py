import pytest

from kubeplug import DeviceNode, Edits
from kubeplug.node import PodError

STUB = "example.com/stub"


@pytest.fixture
def link(root):
    (directory := root / "device-plugins/.kubeplug/links").mkdir(parents=True)
    return directory / "stick"


def point(link, target):
    link.unlink(missing_ok=True)
    if target:
        link.symlink_to(target)


async def admit(bench, host_path, **settings):
    node = await bench.start(**settings)
    await bench.serve(respond=lambda _: Edits(nodes=[DeviceNode(str(host_path), "/dev/stick", "r")]))
    return node, await node.admit(STUB)


@pytest.mark.parametrize("seen_root", [None, "/var/lib/kubelet"])
async def test_each_start_gets_the_node_that_the_link_leads_to_then(bench, root, link, seen_root):
    point(link, "/dev/ttyUSB0")
    node, pod = await admit(bench, f"{seen_root or root}/{link.relative_to(root)}", kubelet_version="1.32")
    point(link.with_name("next"), "/dev/ttyUSB1")
    point(link, "next")
    await node.restart()
    assert list(node.pod(pod).edits.nodes) == [DeviceNode("/dev/ttyUSB0", "/dev/stick", "r")]
    assert list((await node.restart_container(pod)).edits.nodes) == [DeviceNode("/dev/ttyUSB1", "/dev/stick", "r")]


@pytest.mark.parametrize("target", ["/dev/kubeplug-device-is-unplugged", None, "stick", "missing"])
async def test_a_link_that_leads_nowhere_fails_the_start_until_it_is_mended(bench, link, target):
    point(link, "/dev/ttyUSB0")
    node, pod = await admit(bench, link)
    point(link, target)
    with pytest.raises(PodError, match=r"CreateContainerError.*links/stick .*does not exist"):
        await node.restart_container(pod)
    point(link, "/dev/ttyUSB1")
    await node.wait_for(lambda: node.pod(pod).phase == "Running")
    assert node.pod(pod).edits.nodes[0].host_path == "/dev/ttyUSB1"


async def test_a_link_outside_the_root_stays(bench, tmp_path_factory):
    point(link := tmp_path_factory.mktemp("host") / "by-id", "/dev/kubeplug-device-is-unplugged")
    _, pod = await admit(bench, link)
    assert pod.edits.nodes[0].host_path == str(link)
