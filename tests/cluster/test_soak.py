"""Short fault schedules that need an API server, or all of Kubernetes."""

import asyncio
import random
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import pytest

from tests.cluster.harness import PROGRAMS
from tests.cluster.network import node_process
from tests.soak.command import counts, only, soak
from tests.soak.disk import Disk
from tests.soak.faults import DISK_KINDS
from tests.soak.real import Real
from tests.soak.rig import Options, Rig

LAB = [f"KUBEBUILDER_ASSETS={PROGRAMS}"]


def test_dra_survives_every_kind_of_fault_on_the_embedded_node(root):
    status, output = soak("--api", "dra", "--real-api-server", "--faults", 30, directory=root, env=LAB)
    assert status == 0, output
    assert all(counts(output).values())
    assert {"api-outage", "api-410", *DISK_KINDS} <= counts(output).keys()


@pytest.mark.parametrize("invariant", ["cdi", "released"])
def test_a_dra_driver_that_breaks_an_invariant_is_caught(root, invariant):
    arguments = "--api", "dra", "--patience", 1, "--sabotage", invariant, *only("stepped-clock")
    status, output = soak(*arguments, directory=root)
    assert status == 1, output
    assert f"\n{invariant}: " in output


async def test_two_read_only_faults_at_once_leave_the_nodes_disk_as_it_was(cluster):
    path, rng = Path("/run/soak-disk"), random.Random(0)
    outside = node_process(cluster) / "root/run/soak-disk"
    disk = Disk(partial(asyncio.to_thread, cluster.lab, "exec"), lambda _: outside)
    async with AsyncExitStack() as stack:
        await disk.add(path, stack)
        (outside / "checkpoint").write_text("kept")
        async with disk.read_only(rng), disk.read_only(rng):
            with pytest.raises(OSError, match="Read-only"):
                (outside / "checkpoint").write_text("changed")
        assert (outside / "checkpoint").read_text() == "kept"


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_real_kubernetes_recovers(cluster, root, api):
    options = Options(api=api, target="cluster", faults=4, skip=(*DISK_KINDS, "deleted-directory"))
    rig = Rig(Real(options, root, cluster))
    asyncio.run(rig.run())
    assert rig.survived.total() == 4
    assert rig.counts[f"grants compared under {api}"] >= 6
