"""The table of tests/node/parity.py, on the real kubelet and on the embedded node."""

import asyncio
import tempfile

import pytest

from kubeplug.node import Node, Timers
from tests.cluster.harness import RELEASE
from tests.node.parity import EXPECTED, play_all
from tests.support.sides import Embedded, Real


@pytest.fixture(scope="module")
def outcomes(shared_cluster):
    async def play_both():
        with tempfile.TemporaryDirectory(prefix="kp") as root:
            async with Node(root, kubelet_version=RELEASE, timers=Timers(pod_retry=0.05)) as node:
                embedded = await play_all(Embedded(node))
        return embedded, await play_all(Real(shared_cluster))

    yield asyncio.run(play_both())
    shared_cluster.delete_pods()


@pytest.mark.parametrize("scenario", EXPECTED)
def test_both_kubelets_agree(outcomes, scenario):
    embedded, real = (side[scenario] for side in outcomes)
    assert real == EXPECTED[scenario]
    assert embedded == real
