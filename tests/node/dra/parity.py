"""DRA scenarios that must come out the same on the embedded node and on kubelet 1.34."""

from kubeplug.node import Role
from kubeplug.wire import methods
from kubeplug.wire.proto import podresources_pb2 as pb
from tests.node.dra.stub import BETA, HEALTH_V1, V1, DraStub
from tests.node.parity_stage import play
from tests.support import sides


async def driver(stage, **script):
    stub = DraStub(stage.side.root, f"{stage.name}.parity.test", **script)
    stage.stack.push_async_callback(stub.stop)
    await stub.start()
    await stage.true(lambda: stub.statuses)
    await stage.side.publish(stub)
    return stub


async def submit(stage, stub, suffix="", requests=("one",), uses=(("app", ""),), alias=None):
    """The claim has the scenario's name, and so has the pod's entry unless there is an `alias`."""
    pod = sides.manifest(stage.pod(suffix), [(name, {}, Role.APP) for name, _ in uses])
    del pod["spec"]["nodeName"]
    pod["spec"]["terminationGracePeriodSeconds"] = 1
    pod["spec"]["resourceClaims"] = [{"name": alias or stage.name, "resourceClaimName": stage.name}]
    for container, (_, request) in zip(pod["spec"]["containers"], uses, strict=True):
        container["resources"] = {"claims": [{"name": alias or stage.name} | ({"request": request} if request else {})]}
    wanted = [{"name": name, "exactly": {"deviceClassName": stub.name}} for name in requests]
    claim = {"kind": "ResourceClaim", "metadata": {"name": stage.name}, "spec": {"devices": {"requests": wanted}}}
    await stage.side.submit_with(pod, claim)


async def run(stage, stub, suffix="", **pod):
    """The pod is deleted before its driver stops, or it could not end."""
    await submit(stage, stub, suffix, **pod)
    stage.stack.push_async_callback(stage.side.end, stage.pod(suffix))
    return await stage.verdict(suffix, lambda verdict: verdict == "Running")


async def claimed(stage):
    """By container, each device that PodResources lists, with the names of its CDI devices."""
    pods = (await stage.side.pod_resources(methods.LIST_POD_RESOURCES, pb.Empty())).pods
    return {
        container.name: [
            (device.device_name, [cdi.name.partition("=")[2] for cdi in device.cdi_devices])
            for claim in container.dynamic_resources
            for device in claim.claim_resources
        ]
        for pod in pods
        if pod.name == stage.pod()
        for container in pod.containers
    }


async def dra_version_order(stage):
    stub = await driver(stage, versions=["v9.DRAPlugin", BETA, V1, HEALTH_V1])
    await run(stage, stub)
    await stage.true(lambda: stub.streams)
    return stub.calls[0][1], stub.streams[0]


async def dra_no_version(stage):
    return (await driver(stage, versions=["v9.DRAPlugin"])).statuses[0].plugin_registered


async def dra_requests(stage):
    stub = await driver(stage)
    stub.devices = [("a", ["one"]), ("b", ["two"])]
    await run(stage, stub, requests=("one", "two"), uses=(("app", "one"), ("all", "")))
    status = await stage.side.until(lambda: stage.side.status(stage.pod()), lambda found: all(found.values()))
    names = {name: [(e["name"], len(e["resources"])) for e in entries] for name, entries in status.items()}
    return await stage.inside(), await stage.inside(container="all"), names, await claimed(stage)


async def dra_shared(stage):
    stub = await driver(stage)
    await run(stage, stub)
    await run(stage, stub, "-2")
    await stage.side.end(stage.pod())
    before = stub.verbs()
    await stage.side.end(stage.pod("-2"))
    return before, stub.verbs()


async def dra_failed_prepare(stage):
    stub = await driver(stage)
    stub.errors["prepare"] = "scripted failure"
    await submit(stage, stub)
    await stage.true(lambda: stub.calls)
    phase = await stage.side.phase(stage.pod())
    await stage.side.end(stage.pod())
    return phase, stub.verbs()[-1]


async def dra_health(stage):
    stub = await driver(stage)
    await run(stage, stub)
    await run(stage, stub, "-2", alias="other")
    seen = [await stage.health({"app": {stub.cdi_id("a"): "Unknown"}})]
    for word in "Healthy", "Unhealthy", "Healthy":
        stub.report(a=word, message="not shown by 1.34")
        seen.append(await stage.health({"app": {stub.cdi_id("a"): word}}))
    entry = (await stage.side.status(stage.pod()))["app"][0]["resources"][0]
    return [each["app"][stub.cdi_id("a")] for each in seen], sorted(entry), await stage.side.health(stage.pod("-2"))


async def dra_restart(stage):
    stub = await driver(stage)
    await run(stage, stub)
    await stage.upset()
    await stage.true(lambda: len(stub.statuses) > 1)
    wiped = stub.name not in await stage.side.until(
        stage.side.drivers_with_slices, lambda names: stub.name not in names
    )
    held = await stage.side.until(lambda: claimed(stage))
    after = await stage.verdict(), stub.verbs()
    await stage.side.end(stage.pod())
    return wiped, held, after, stub.verbs()


BOTH = [("a", ["a"]), ("b", ["a", "b"])]
TABLE = {
    dra_version_order: (BETA, "v1alpha1.DRAResourceHealth"),
    dra_no_version: False,
    dra_requests: (
        {"A": "yes", "STUB_DEVICES": "a"},
        {"A": "yes", "B": "yes", "STUB_DEVICES": "b"},
        {"app": [("claim:dra-requests/one", 2)], "all": [("claim:dra-requests", 2)]},
        {"app": BOTH, "all": BOTH},
    ),
    dra_shared: (["prepare"], ["prepare", "unprepare"]),
    dra_failed_prepare: ("Pending", "unprepare"),
    dra_health: (["Unknown", "Healthy", "Unhealthy", "Healthy"], ["health", "resourceID"], {}),
    dra_restart: (True, {"app": [("a", ["a"])]}, ("Running", ["prepare"]), ["prepare", "unprepare"]),
}
EXPECTED = {scenario.__name__: outcome for scenario, outcome in TABLE.items()}


async def play_all(side):
    return await play(side, list(TABLE), "restart")
