import pytest

from kubeplug.node import Node, Timers
from tests.node.dra.parity import expected, play_all, play_with_limits, table, table_with_limits
from tests.support.sides import Embedded


@pytest.mark.racy
@pytest.mark.parametrize("minor", [34, 36])
async def test_the_embedded_node_does_what_the_table_says(root, minor):
    async with Node(root, kubelet_version=f"1.{minor}", timers=Timers(pod_retry=0.05, toleration_second=0.01)) as node:
        assert await play_all(Embedded(node)) == expected(table(minor))
        assert await play_with_limits(Embedded(node)) == expected(table_with_limits(minor))
