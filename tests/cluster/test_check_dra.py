"""`kubeplug check` on DRA drivers, with a real API server."""

import asyncio
import re
import signal
import sys
from functools import partial
from pathlib import Path

import pytest

from kubeplug.check import keeper
from kubeplug.check.catalog import BY_ID
from kubeplug.check.harness import Harness
from kubeplug.check.inputs import read_manifest, read_parameters
from kubeplug.cluster.api import NODES, RESOURCE_CLAIMS, RESOURCE_SLICES
from kubeplug.cluster.http import connect
from tests.check import faults, own_drivers
from tests.check.running import BRIEF, DRA_STUB, all_but_passes, check
from tests.cluster.harness import ASSETS
from tests.support.processes import KUBEPLUG, Process
from tests.support.waiting import until

SERVE = """
import asyncio, pathlib, signal, sys
from kubeplug.node.controlplane.envtest import private_api_server

async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with private_api_server(kubeconfig=pathlib.Path(sys.argv[1])):
        await stop.wait()

asyncio.run(main())
"""
MANIFEST = """
kind: DeviceClass
metadata: {name: stub}
spec: {selectors: [{cel: {expression: device.driver == "stub.example.com"}}]}
---
kind: ResourceClaim
metadata: {name: IMAGE}
spec:
  devices:
    requests: [{name: card, exactly: {deviceClassName: stub}}]
    config: [{opaque: {driver: stub.example.com, parameters: {image: IMAGE, lanes: 2}}}]
""" + "".join(
    f"""---
kind: Pod
metadata: {{name: {name}-IMAGE}}
spec:
  containers: [{{name: app, resources: {{claims: [{{name: card}}]}}}}]
  resourceClaims: [{{name: card, resourceClaimName: IMAGE}}]
"""
    for name in ("one", "two")
)


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    path = tmp_path_factory.mktemp("api") / "kubeconfig"
    with Process(sys.executable, "-c", SERVE, path, env=ASSETS) as server:
        until(lambda: path.exists() or not server.running, timeout=120)
        assert server.running, server.log
        yield path
        server.terminate()


async def test_the_sound_stub_and_our_drivers_pass_and_nothing_stays_on_the_users_api_server(kubeconfig, tmp_path):
    outcomes, ours = await asyncio.gather(
        check(*DRA_STUB, kubeconfig=kubeconfig),
        asyncio.to_thread(own_drivers.check_own_drivers, tmp_path, "dra", "--kubeconfig", kubeconfig),
    )
    assert ours == [{}, {}, {}]
    assert (list(outcomes), all_but_passes(outcomes)) == ([id for id in BY_ID if not id.startswith("dp.")], {})
    assert await leftovers(kubeconfig) == []


async def leftovers(kubeconfig):
    async with connect(kubeconfig) as cluster:
        return [item for kind in (NODES, RESOURCE_CLAIMS, RESOURCE_SLICES) for item in (await cluster.list(kind)).items]


@pytest.mark.parametrize("batch", faults.batches(faults.DRA))
async def test_faults_are_caught(batch, kubeconfig):
    await faults.assert_all_caught(batch, DRA_STUB, kubeconfig=kubeconfig)
    assert await leftovers(kubeconfig) == []


async def test_the_user_gives_parameters_and_manifests(kubeconfig, tmp_path):
    def manifest(image):
        (path := tmp_path / f"{image}.yaml").write_text(MANIFEST.replace("IMAGE", image))
        return read_manifest(path)

    run = partial(check, *DRA_STUB, "needs-parameters", kubeconfig=kubeconfig)
    given, bad = await asyncio.gather(
        run(
            only=["dra.prepare*,dra.bad-claim-in-batch,dra.mixed-claim,plugin.pods"],
            parameters=read_parameters("{image: a, lanes: 2}"),
            manifests=[manifest("a")],
        ),
        run(only=["plugin.pods"], manifests=[manifest("b")]),
    )
    assert (all_but_passes(given), given["plugin.pods"].detail) == ({}, "2 pods started and ended")
    assert bad["plugin.pods"].result == "fail"
    assert re.search(r"b\.yaml: the pod one-b: FailedPrepare.*image is required", bad["plugin.pods"].detail)
    assert await leftovers(kubeconfig) == []


async def test_a_driver_without_devices_is_waited_for_once(kubeconfig, monkeypatch):
    waits, wait = [], Harness.wait

    def counting(harness, condition, seconds=None):
        waits.extend([seconds] if condition.__name__ == "devices" else [])
        return wait(harness, condition, seconds)

    monkeypatch.setattr(Harness, "wait", counting)
    outcomes = await check(*DRA_STUB, "long-attribute", only=["dra.prepare*"], timeouts=BRIEF, kubeconfig=kubeconfig)
    assert {(one.result, one.detail) for one in outcomes.values()} == {("skip", "stub.example.com publishes no device")}
    assert waits == [None, 0, 0, 0, 0]


def test_it_finds_out_that_it_needs_an_api_server_and_ctrl_c_ends_that_too():
    flags = "--timeout", 60, "--only", "dra.prepare,dra.slices-wiped"
    with Process(*KUBEPLUG, "check", *flags, "--", *DRA_STUB, "publishes-once", env=ASSETS) as checker:
        until(lambda: "dra.slices-wiped" in checker.log or not checker.running, 200, lambda: checker.log, interval=0.05)
        started = keeper.descendants(checker.pid)
        checker.send(signal.SIGINT)
        assert (checker.wait(), len(started)) == (130, 4)
        assert not any(Path(f"/proc/{pid}").exists() for pid in started)
        assert "1 pass; interrupted" in checker.log
