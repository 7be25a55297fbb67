from contextlib import asynccontextmanager

import pytest

from kubeplug.node import Node, Timers
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers


@pytest.fixture
async def node(root):
    async with Node(root, timers=Timers(admission_delay=0.5)) as node:
        yield node


@pytest.fixture
def served(node):
    """Serves pairs of a driver and an API to the node."""

    @asynccontextmanager
    async def serve(*drivers):
        paths = KubeletPaths.under(node.root)
        async with serve_drivers(drivers, paths, node_name=node.node_name, cluster=node.cluster) as serving:
            await serving.discovered()
            yield serving

    return serve
