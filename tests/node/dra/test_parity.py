import pytest

from kubeplug.node import Node, Timers
from tests.node.dra.parity import EXPECTED, play_all
from tests.support.sides import Embedded


@pytest.mark.racy
async def test_the_embedded_node_does_what_the_table_says(root):
    async with Node(root, kubelet_version="1.34", timers=Timers(pod_retry=0.05)) as node:
        assert await play_all(Embedded(node)) == EXPECTED
