"""DRA scenarios that must come out the same on the embedded node and on a real kubelet of the same release."""

import asyncio

from kubeplug.node import Role
from kubeplug.wire import methods
from kubeplug.wire.proto import podresources_pb2 as pb
from tests.node.dra import manifests
from tests.node.dra.stub import BETA, HEALTH_ALPHA, HEALTH_V1, POOL, V1, DraStub
from tests.node.parity_stage import play
from tests.support import sides

SHARE_ID = "5f0c5d0e-7a56-4c2b-9d55-3f1e6b1c8a01"


async def driver(stage, names="ab", **script):
    stub = DraStub(stage.side.root, f"{stage.name}.parity.test", **script)
    stub.published = [{"name": name} for name in names]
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


async def listed(stage):
    """What PodResources has of the scenario's pod, or None."""
    pods = (await stage.side.pod_resources(methods.LIST_POD_RESOURCES, pb.Empty())).pods
    return next((pod for pod in pods if pod.name == stage.pod()), None)


async def claimed(stage):
    """By container, each device that PodResources lists, with the names of its CDI devices."""
    pod = await listed(stage)
    return {
        container.name: [
            (device.device_name, [cdi.name.partition("=")[2] for cdi in device.cdi_devices])
            for claim in container.dynamic_resources
            for device in claim.claim_resources
        ]
        for container in (pod.containers if pod else ())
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
        stub.report(a=word, message="m" * 1025)
        seen.append(await stage.health({"app": {stub.cdi_id("a"): word}}))
    entry = (await stage.side.status(stage.pod()))["app"][0]["resources"][0]
    renamed = await stage.side.until(
        lambda: stage.side.health(stage.pod("-2")), lambda found: stage.side.minor < 35 or found == seen[-1]
    )
    words = [each["app"][stub.cdi_id("a")] for each in seen]
    return words, entry.get("message"), list(renamed.get("app", {}).values())


async def dra_health_timeout(stage):
    """`a` asks for one second. The changes of `b` show when the kubelet has looked."""
    stub = await driver(stage)
    stub.devices = [("a", []), ("b", [])]
    await run(stage, stub)

    async def shown(word):
        health = await stage.side.until(
            lambda: stage.side.health(stage.pod()), lambda found: found.get("app", {}).get(stub.cdi_id("b")) == word
        )
        return health["app"][stub.cdi_id("a")]

    stub.report(a="Healthy", b="Healthy", lease={"a": 1})
    await shown("Healthy")
    await asyncio.sleep(1.1)  # The lease itself, which no release tells the end of.
    stub.report(b="Unhealthy")
    return await shown("Unhealthy")


async def dra_share_id(stage):
    def add_share_id(reply):
        for claim in reply.claims.values():
            for device in getattr(claim, "devices", ()):
                device.share_id = SHARE_ID

    stub = await driver(stage)
    stub.tamper = add_share_id
    await run(stage, stub)
    await stage.upset()  # So it is in the checkpoint that both sides read.
    await stage.true(lambda: len(stub.statuses) > 1)
    pod = await stage.side.until(lambda: listed(stage))
    return [device.share_id for device in pod.containers[0].dynamic_resources[0].claim_resources]


async def dra_repeated_prepare(stage):
    """After a restart, the claim's next pod has it prepared again."""
    stub = await driver(stage)
    await run(stage, stub)
    await stage.upset()
    await stage.true(lambda: len(stub.statuses) > 1)
    await run(stage, stub, "-2")
    status = await stage.side.until(lambda: stage.side.status(stage.pod("-2")), lambda found: found.get("app"))
    return stub.verbs(), len((await claimed(stage))["app"]), len(status["app"][0]["resources"])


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


async def apply(stage, *documents):
    """They are deleted before their driver stops."""
    stage.stack.push_async_callback(stage.side.remove, *documents)
    return await stage.side.apply(*documents)


async def running(stage, *suffixes):
    return [await stage.verdict(suffix, lambda verdict: verdict == "Running") for suffix in suffixes]


async def pods_left(stage, accept):
    """The suffixes of the scenario's pods."""

    async def probe():
        names = (pod["metadata"]["name"] for pod in await stage.side.pod_objects())
        return sorted(name.removeprefix(stage.name) for name in names if name.startswith(stage.name))

    return await stage.side.until(probe, accept)


async def allocations(stage):
    """For each of the scenario's claims, its numbers of devices and of pods."""
    statuses = [each["status"] for each in await stage.side.claims() if each["metadata"]["name"].startswith(stage.name)]
    return sorted((len(each["allocation"]["devices"]["results"]), len(each["reservedFor"])) for each in statuses)


async def dra_file(stage):
    """Pods come before what they name, and a later file names the template of an earlier one."""
    stub, name = await driver(stage, "abc"), stage.name
    await apply(stage, manifests.template(name, stub.name))
    await apply(
        stage,
        *(manifests.pod(stage.pod(suffix), claim=name) for suffix in ("-1", "-2")),
        manifests.pod(stage.pod("-3"), template=name),
        manifests.claim(name, stub.name, count=2),
    )
    verdicts, held = await running(stage, "-1", "-2", "-3"), await allocations(stage)
    await apply(stage, manifests.pod(stage.pod("-4"), template=name))
    waits = await stage.side.until(lambda: stage.side.is_unschedulable(stage.pod("-4")))
    await stage.side.end(stage.pod("-3"))
    return verdicts, held, waits, await running(stage, "-4")


async def dra_init(stage):
    stub = await driver(stage)
    roles = {"first": Role.INIT, "side": Role.SIDECAR, "app": Role.APP}
    pod = manifests.pod(stage.pod(), template=stage.name, roles=roles)
    pod["spec"]["containers"][0]["resources"] = {}
    await apply(stage, manifests.template(stage.name, stub.name), pod)
    await running(stage, "")
    return [await stage.inside(container=name) for name in roles], await claimed(stage), stub.verbs()


async def dra_admin_namespace(stage):
    stub = await driver(stage)
    watcher = manifests.claim(stage.name, stub.name, adminAccess=True), manifests.pod(stage.pod(), claim=stage.name)
    return await apply(stage, *manifests.in_namespace(stage.name, *watcher))


TOLERATIONS = {
    "-none": None,
    "-always": {"operator": "Exists", "effect": "NoExecute"},
    "-any-effect": {"operator": "Exists"},
    "-briefly": {"value": "now", "effect": "NoExecute", "tolerationSeconds": 2},
    "-long": {"value": "now", "effect": "NoExecute", "tolerationSeconds": 86400},
}


async def dra_slice_taint(stage):
    stub = await driver(stage, "abcde")
    claims = [
        manifests.claim(stage.pod(suffix), stub.name, tolerations=[{"key": manifests.TAINT} | each] if each else [])
        for suffix, each in TOLERATIONS.items()
    ]
    await apply(stage, *claims)
    for claim, device in zip(claims, "abcde", strict=True):
        await stage.side.pass_on_tolerations(claim, {"driver": stub.name, "pool": POOL, "device": device})
    await apply(stage, *(manifests.pod(stage.pod(suffix), claim=stage.pod(suffix)) for suffix in TOLERATIONS))
    await running(stage, *TOLERATIONS)
    for device in stub.published:
        device["taints"] = [{"key": manifests.TAINT, "value": "now", "effect": "NoExecute"}]
    await stage.side.republish(stub)
    return await pods_left(stage, lambda left: len(left) <= 2 and "-briefly" not in left)


async def dra_taint_rule(stage):
    stub = await driver(stage)
    pods = [manifests.pod(stage.pod(f"-{number}"), template=stage.name) for number in range(3)]
    await apply(stage, manifests.template(stage.name, stub.name), *pods[:2])
    await running(stage, "-0", "-1")
    (device,) = (
        claim["status"]["allocation"]["devices"]["results"][0]["device"]
        for claim in await stage.side.claims()
        if claim["metadata"]["name"].startswith(stage.pod("-0"))
    )
    version = {"apiVersion": "resource.k8s.io/v1beta2"} if stage.side.minor >= 36 else {}
    rules = [
        manifests.rule(f"{stage.name}-all", "NoSchedule", driver=stub.name) | version,
        manifests.rule(f"{stage.name}-one", "NoExecute", driver=stub.name, device=device) | version,
    ]
    await apply(stage, *rules)
    left = await pods_left(stage, lambda left: "-0" not in left)
    await apply(stage, pods[2])
    waits = await stage.side.until(lambda: stage.side.is_unschedulable(stage.pod("-2")))
    await stage.side.remove(*rules)
    return left, stub.verbs().count("unprepare"), waits, await running(stage, "-2")


async def dra_named_resource(stage):
    """An init container and an app each ask for one device."""
    stub, resource = await driver(stage), "parity.test/by-name"
    roles = {"first": Role.INIT, "app": Role.APP}
    await apply(stage, manifests.device_class(stage.name, stub.name, extendedResourceName=resource))
    await apply(stage, manifests.pod(stage.pod(), limits={resource: 1}, roles=roles))
    await running(stage, "")
    (pod,) = (each for each in await stage.side.pod_objects() if each["metadata"]["name"] == stage.pod())
    mappings = pod["status"]["extendedResourceClaimStatus"]["requestMappings"]
    mapped = sorted(each["containerName"] for each in mappings if each["resourceName"] == resource)
    return mapped, await allocations(stage), [await stage.inside(container=name) for name in roles]


async def dra_class_resource(stage):
    limits = {f"deviceclass.resource.kubernetes.io/{(await driver(stage)).name}": 1}
    await apply(stage, manifests.pod(stage.pod(), limits=limits))
    return await running(stage, ""), await stage.inside()


HAS_A = {"A": "yes", "STUB_DEVICES": "a"}
BOTH = [("a", ["a"]), ("b", ["a", "b"])]


def table(minor):
    """Each scenario's outcome on Kubernetes 1.`minor`, from 1.34."""
    outcomes = {
        dra_version_order: (BETA, HEALTH_V1 if minor >= 37 else HEALTH_ALPHA),
        dra_no_version: False,
        dra_requests: (
            {"A": "yes", "STUB_DEVICES": "a"},
            {"A": "yes", "B": "yes", "STUB_DEVICES": "b"},
            {"app": [("claim:dra-requests/one", 1 if minor >= 35 else 2)], "all": [("claim:dra-requests", 2)]},
            {"app": BOTH, "all": BOTH},
        ),
        dra_shared: (["prepare"], ["prepare", "unprepare"]),
        dra_failed_prepare: ("Pending", "unprepare"),
        dra_health: (
            ["Unknown", "Healthy", "Unhealthy", "Healthy"],
            "m" * 1021 + "..." if minor >= 36 else None,
            ["Healthy"] if minor >= 35 else [],
        ),
        dra_health_timeout: "Unknown" if minor >= 35 else "Healthy",
        dra_share_id: [SHARE_ID if minor >= 35 else ""],
        dra_restart: (True, {"app": [("a", ["a"])]}, ("Running", ["prepare"]), ["prepare", "unprepare"]),
        dra_file: (["Running"] * 3, [(1, 1), (2, 2)], True, ["Running"]),
        dra_init: ([HAS_A, HAS_A, {}], {"side": [("a", ["a"])], "app": []}, ["prepare"]),
        dra_admin_namespace: False,
        dra_slice_taint: ["-always", "-long"],
        dra_taint_rule: (["-1"], 1, True, ["Running"]),
    }
    if minor >= 36:  # Before, the API server refuses the pod's status.
        outcomes[dra_repeated_prepare] = (["prepare", "prepare"], 1 if minor >= 37 else 2, 1)
    return outcomes


def table_with_limits(minor):
    """The same for the scenarios that need the feature gate DRAExtendedResource."""
    return {
        dra_named_resource: (["app", "first"], [(1 if minor >= 35 else 2, 1)], [HAS_A, HAS_A]),
        dra_class_resource: (["Running"], HAS_A if minor >= 35 else {}),
    }


def expected(outcomes):
    return {scenario.__name__: outcome for scenario, outcome in outcomes.items()}


async def play_with_limits(side):
    return await play(side, list(table_with_limits(side.minor)))


async def play_all(side, without=()):
    return await play(side, [each for each in table(side.minor) if each.__name__ not in without], "restart")
