import pytest

from kubeplug import DeviceNode, Edits
from kubeplug.drivers.drm import DrmOptions


def edits(*names):
    return Edits(nodes=[DeviceNode(f"/dev/dri/{name}") for name in names], env={"A": "b"})


@pytest.mark.parametrize(
    ("granted", "first"),
    [
        (["card1", "renderD129"], "renderD129"),
        (["renderD130", "renderD129"], "renderD130"),
        (["renderD129", "renderD128"], "renderD128"),
        (["card1"], None),
    ],
)
def test_one_granted_gpu_is_the_first_and_all_keep_their_names(granted, first):
    adapted = DrmOptions(first_render_node=True).adapt(edits(*granted))
    seen = {node.container_path[9:]: node.host_path[9:] for node in adapted.nodes}
    assert seen == {name: name for name in granted} | ({"renderD128": first} if first else {})
    assert len(adapted.nodes) == len(seen)


def test_only_on_request_are_the_nodes_open_to_any_user():
    given = edits("card1", "renderD129")
    assert DrmOptions().adapt(given) == given
    adapted = DrmOptions(non_root=True, first_render_node=True).adapt(given)
    assert ([node.file_mode for node in adapted.nodes], adapted.env) == ([0o666] * 3, {"A": "b"})
