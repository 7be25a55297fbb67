"""The table of tests/node/dra/parity.py on the real kubelet, whose checkpoint passes through the embedded node."""

import asyncio
import tempfile

import pytest

from kubeplug.node import Node
from kubeplug.node.kubelet.dramanager.checkpoint import encode
from tests.cluster import claims
from tests.cluster.harness import MINOR, RELEASE
from tests.node.dra.parity import expected, play_all, table
from tests.support.sides import Real

EXPECTED = expected(table(MINOR))
UNPLAYABLE = (
    {"dra_taint_rule": "a DeviceTaintRule makes this kube-scheduler panic (kubernetes#139651)"}
    if RELEASE.removesuffix("-own") in ("1.36.0", "1.36.1", "1.36.2")
    else {}
)


class Handover(Real):
    """In the middle of its restart, the real kubelet's checkpoint is replaced by what the embedded node made of it."""

    async def restart(self):
        await asyncio.to_thread(self.cluster.lab, "stop-kubelet")
        try:
            file = self.root / "dra_manager_state"
            self.theirs = file.read_bytes()
            with tempfile.TemporaryDirectory(prefix="kp") as root:
                node = Node(root, kubelet_version=RELEASE)
                node.layout.dra_checkpoint.write_bytes(self.theirs)
                async with node:
                    self.understood = node.kubelet.claims.cache
            self.ours = encode(self.understood.values())
            file.write_bytes(self.ours)
        finally:
            await asyncio.to_thread(self.cluster.lab, "start-kubelet")


@pytest.fixture(scope="module")
def real(shared_cluster):
    side = Handover(shared_cluster)
    try:
        side.outcomes = asyncio.run(play_all(side, without=UNPLAYABLE))
        yield side
    finally:
        shared_cluster.delete_pods()
        shared_cluster.lab("exec", "sh", "-c", "rm -f /var/run/cdi/*.parity.test.json")
        for kind in "namespaces/default/resourceclaims", "resourceslices", "deviceclasses":
            shared_cluster.api("DELETE", claims.dra_path(shared_cluster, kind))


@pytest.mark.parametrize("scenario", EXPECTED)
def test_the_real_kubelet_does_what_the_table_says(real, scenario):
    if scenario in UNPLAYABLE:
        pytest.skip(UNPLAYABLE[scenario])
    assert real.outcomes[scenario] == EXPECTED[scenario]


def test_each_side_opens_the_others_checkpoint(real):
    (device,) = real.understood["default", "dra-restart"].DriverState["dra-restart.parity.test"].Devices
    assert (device.DeviceName, device.CDIDeviceIDs) == ("a", ["dra-restart.parity.test/device=a"])
    assert real.ours == real.theirs
    # The real kubelet knew the claim from our file alone: it listed it, and unprepared it.
    assert real.outcomes["dra_restart"] == EXPECTED["dra_restart"]
