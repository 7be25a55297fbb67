import pytest

from kubeplug.node import Node, Timers
from tests.node.dra.parity import EXPECTED, EXPECTED_WITH_LIMITS, play_all, play_with_limits
from tests.support.sides import Embedded


@pytest.mark.racy
async def test_the_embedded_node_does_what_the_table_says(root):
    async with Node(root, kubelet_version="1.34", timers=Timers(pod_retry=0.05, toleration_second=0.01)) as node:
        assert await play_all(Embedded(node)) == EXPECTED
        assert await play_with_limits(Embedded(node)) == EXPECTED_WITH_LIMITS
