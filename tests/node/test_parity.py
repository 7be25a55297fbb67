import pytest

from kubeplug.node import Node, Timers
from tests.node.parity import EXPECTED, play_all
from tests.support.sides import Embedded


@pytest.mark.racy
@pytest.mark.parametrize("release", ["1.34", "1.36"])
async def test_the_embedded_node_does_what_the_table_says(root, release):
    async with Node(root, kubelet_version=release, timers=Timers(pod_retry=0.05, first_backoff=0.01)) as node:
        assert await play_all(Embedded(node)) == EXPECTED
