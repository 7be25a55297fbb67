"""The parity table: what kubelets 1.34 to 1.36 do, played on the embedded node and on the real one."""

import asyncio

from kubeplug import DeviceNode, Edits, Mount
from kubeplug.node import Role
from kubeplug.testing import StubDevice
from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import podresources_pb2 as pb
from kubeplug.wire.rpc import RpcError
from tests.node.parity_stage import play
from tests.support.sides import PROBED_NODE, placed

ACTS = {None: [], "restart": [], "reboot": []}
EXPECTED = {}


def scenario(*expected, upset=None):
    def add(function):
        ACTS[upset].append(function)
        EXPECTED[function.__name__] = expected
        return function

    return add


async def play_all(side):
    return {name: result for upset, act in ACTS.items() for name, result in (await play(side, act, upset)).items()}


def rejected(cause):
    return "Failed", "UnexpectedAdmissionError", cause


def allocated(stub):
    return [sorted(request.containers[0].ids) for request in stub.requests("Allocate")]


def notified(stub):
    return [status.plugin_registered for status in stub.requests("NotifyRegistrationStatus")]


def in_order(available, required, size):
    return sorted(available)[:size]  # From a longer answer, the real kubelet picks at random.


# Registration and lists.


@scenario("UNKNOWN", "UNKNOWN", "UNKNOWN", "UNKNOWN", "accepted")
async def validation(stage):
    names = ["no-domain", "kubernetes.io/gpu", "requests.parity.test/gpu"]
    refusals = [await stage.refusal(resource=name) for name in names]
    return await stage.refusal(version="v1alpha1"), *refusals, await stage.refusal()


@scenario((4, 1), (3, 2), (0, 0))
async def counting(stage):
    stub = await stage.serve({"a": "Healthy", "b": "Unhealthy", "c": "healthy", "d": ""})
    exact_word = await stage.counts(4, 1)
    stub.set_devices(["a", "a", "b", StubDevice("b", "Unhealthy")])
    repeats = await stage.counts(3, 2)
    stub.set_devices([])
    return exact_word, repeats, await stage.counts(0, 0)


@scenario((None, None), (2, 2))
async def absent_until_listed(stage):
    (stub := stage.stub()).hang("ListAndWatch")
    await stub.start()
    before = await stage.counts_later()
    stub.heal("ListAndWatch")
    return before, await stage.counts(2, 2)


@scenario((2, 0), rejected("none healthy"), (2, 2))
async def same_list_again(stage):
    await (stub := await stage.serve()).vanish()
    gone, verdict = await stage.counts(2, 0), await stage.admit()
    await stub.start()
    return gone, verdict, await stage.counts(2, 2)


@scenario((2, 0), True, 1)
async def clean_stream_end(stage):
    (stub := await stage.serve()).end_streams()
    counts = await stage.counts(2, 0)
    return counts, await stage.true(lambda: not stub.connections), len(stub.requests("ListAndWatch"))


@scenario((2, 2), "Running")
async def deleted_socket(stage):
    (await stage.serve()).socket.unlink()
    return await stage.counts_later(), await stage.admit()


@scenario((3, 3), "Running", 0, 1, (3, 0), True)
async def overlap(stage):
    old, new = await stage.serve(2), await stage.serve(3)
    both, verdict = await stage.counts(3, 3), await stage.admit()
    await old.stop()
    calls = len(allocated(old)), len(allocated(new))
    return both, verdict, *calls, await stage.counts(3, 0), await stage.true(lambda: not new.connections)


@scenario((2, 2))
async def failed_second_registration(stage):
    first, second = await stage.serve(), stage.stub()
    second.fail("GetDevicePluginOptions")
    await asyncio.gather(second.start(), return_exceptions=True)
    await first.stop()
    return (await stage.counts_later(),)


@scenario([True], (2, 0), (2, 2))
async def registry(stage):
    # One new directory only: the kubelet's `traversePluginDir` lists a second before it watches it, and can miss us.
    stub = await stage.serve(registry=True, socket="parity/plugin")
    await stage.true(lambda: notified(stub))
    stub.socket.unlink()
    told, gone = notified(stub), await stage.counts(2, 0)
    await stub.start()
    return told, gone, await stage.counts(2, 2)


@scenario([False, False], [False, False], [])
async def registry_refusals(stage):
    stubs = [stage.stub(registry=True, **fault) for fault in ({"plugin_type": "Other"}, {"version": "v9"})]
    hidden = stage.stub(registry=True, socket=".hidden.sock")
    for stub in hidden, *stubs:
        await stub.start()
    await stage.true(lambda: all(len(notified(stub)) > 1 for stub in stubs))
    return *(notified(stub)[:2] for stub in stubs), hidden.requests("GetInfo")


# Allocation.


@scenario("Running", rejected("too few"), (2, 2), "Running")
async def exhaustion(stage):
    await stage.serve()
    first, second = await stage.admit(2), await stage.admit(1, "-2")
    counts = await stage.side.resource(stage.resource)
    await stage.side.delete(stage.pod())

    async def released():
        return not await stage.side.holdings(stage.pod())

    await stage.side.until(released)
    return first, second, counts, await stage.admit(2, "-3")


@scenario(rejected("none healthy"), "Running", {"STUB_DEVICES": "b"})
async def only_healthy(stage):
    stub = await stage.serve({"a": "Unhealthy", "b": "Unhealthy"})
    limit_of_zero = await stage.admit(0, "-0")
    stub.set_health("b", "Healthy")
    await stage.counts(2, 1)
    return limit_of_zero, await stage.admit(), await stage.inside()


@scenario("Running", {})
async def unknown_resource(stage):
    return await stage.admit(), await stage.inside()


@scenario(rejected("plugin error"), rejected("empty answer"), rejected("plugin died"))
async def allocate_fails(stage):
    (stub := await stage.serve(respond=lambda ids: None)).fail("Allocate")
    failed = await stage.admit()
    stub.heal("Allocate")
    empty = await stage.admit(1, "-2")
    stub.hang("Allocate")
    await stage.submit(1, "-3")
    await stage.true(lambda: len(allocated(stub)) == 3)
    await stub.vanish()
    return failed, empty, await stage.verdict("-3")


@scenario("Running", True, (4, [], 2), rejected("plugin error"))
async def preference(stage):
    stub = await stage.serve(4, prefer=lambda *_: ["invented", "dev-3"])
    verdict = await stage.admit(2)
    (ids,), (question,) = allocated(stub), stub.requests("GetPreferredAllocation")[0].containers
    stub.fail("GetPreferredAllocation")
    asked = len(question.available_ids), list(question.must_include_ids), question.size
    return verdict, "dev-3" in ids and "invented" not in ids and len(ids) == 2, asked, await stage.admit(1, "-2")


@scenario("Running", [["dev-0"], ["dev-0", "dev-1"], ["dev-0", "dev-1"]], [[], ["dev-0"]], ["app"])
async def init_reuse(stage):
    stub = await stage.serve(prefer=in_order)
    verdict = await stage.admit(2, before=[("one", 1, Role.INIT), ("two", 2, Role.INIT)])
    required = [list(request.containers[0].must_include_ids) for request in stub.requests("GetPreferredAllocation")]
    return verdict, allocated(stub), required, list(await stage.side.holdings(stage.pod()))


@scenario("Running", {"side": [("dev-0",)], "app": [("dev-1",)]}, {"app": {"dev-1": "Healthy"}})
async def sidecar(stage):
    await stage.serve(prefer=in_order)
    verdict = await stage.admit(before=[("init", 1, Role.INIT), ("side", 1, Role.SIDECAR)])
    return verdict, await stage.side.holdings(stage.pod()), await stage.health({"app": {"dev-1": "Healthy"}})


@scenario("Running", {"A": "1", "B": "2", "node": "1:3"})
async def merging(stage):
    nodes = [DeviceNode("/dev/null", PROBED_NODE), DeviceNode("/dev/zero", PROBED_NODE)]
    await stage.serve(respond=lambda ids: Edits(env={"A": "1"}, nodes=nodes))
    other = await stage.serve(1, f"{stage.resource}-b", respond=lambda ids: Edits(env={"A": "1", "B": "2"}))
    return await stage.admit({stage.resource: 1, other.resource: 1}), await stage.inside()


@scenario(("Pending", "CreateContainerConfigError", "plugin error"), "Running", 1, ["dev-0"])
async def pre_start(stage):
    (stub := await stage.serve(1, pre_start=True)).fail("PreStartContainer")
    waiting = await stage.admit()
    stub.heal("PreStartContainer")
    running = await stage.verdict(accept=lambda verdict: verdict == "Running")
    return waiting, running, len(allocated(stub)), list(stub.requests("PreStartContainer")[-1].ids)


ODD_ANSWERS = {
    "empty permissions": ("RunContainerError", Edits(nodes=[DeviceNode("/dev/null", PROBED_NODE, "")])),
    "device's host path": ("CreateContainerError", Edits(nodes=[DeviceNode("null", PROBED_NODE)])),
    "mount's host path": ("CreateContainerError", Edits(mounts=[Mount("", "/odd")])),
    "mount over the root": ("RunContainerError", Edits(mounts=[Mount("/etc", "/")])),
    "empty name": ("RunContainerError", Edits(env={"": "odd"})),
    "NUL": ("RunContainerError", Edits(env={"A": "o\0d"})),
    "harmless": (None, Edits(nodes=[DeviceNode("/dev/null", "odd", "rx")], mounts=[Mount("/etc", "relative")])),
}


@scenario(*(("Pending", reason, cause) if reason else "Running" for cause, (reason, _) in ODD_ANSWERS.items()))
async def runtime_refusals(stage):
    await stage.serve(len(ODD_ANSWERS), respond=lambda ids: answers.pop(0))
    answers = [edits for _, edits in ODD_ANSWERS.values()]
    for number in range(len(ODD_ANSWERS)):
        await stage.submit(suffix=f"-{number}")
        await stage.true(lambda: len(answers) < len(ODD_ANSWERS) - number)  # noqa: B023
    return tuple([await stage.verdict(f"-{number}") for number in range(len(ODD_ANSWERS))])


# Status.


@scenario(*({"app": {"pod-health": health}} for health in ("Healthy", "Unhealthy", "Healthy")), "Running")
async def pod_health(stage):
    stub, shown = await stage.serve(["pod-health"]), []
    await stage.admit()
    for health in "Healthy", "Unhealthy", "Healthy":
        stub.set_health("pod-health", health)
        shown.append(await stage.health({"app": {"pod-health": health}}))
    return *shown, await stage.verdict()


@scenario({"app": {"missing": "Healthy", "orphan": "Healthy", "witness": "Unhealthy"}})
async def lost_devices_look_healthy(stage):
    names = ["missing", "orphan", "witness"]
    missing, orphan, witness = stubs = [await stage.serve([name], f"{stage.resource}-{name}") for name in names]
    await stage.admit({stub.resource: 1 for stub in stubs})
    missing.set_devices([])
    await orphan.vanish()
    await stage.counts(0, 0, resource=missing.resource)
    await stage.counts(1, 0, resource=orphan.resource)
    witness.set_health("witness", "Unhealthy")  # Makes the kubelet write the pod's status again.
    return (await stage.health(EXPECTED["lost_devices_look_healthy"][0]),)


@scenario(*[[("both", 0), ("both", 1), ("plain",)]] * 2, "UNKNOWN")
async def pod_resources(stage):
    await stage.serve([StubDevice("both", numa_nodes=[0, 1]), "plain", StubDevice("sick", "Unhealthy")])
    await stage.admit(2)
    ask = stage.side.pod_resources
    offered = (await ask(methods.GET_ALLOCATABLE_RESOURCES, pb.Empty())).devices
    found = await ask(methods.GET_POD_RESOURCES, pb.GetRequest(pod_name=stage.pod(), pod_namespace="default"))
    (unknown,) = await asyncio.gather(
        ask(methods.GET_POD_RESOURCES, pb.GetRequest(pod_name="nobody", pod_namespace="default")),
        return_exceptions=True,
    )
    ours = [entry for entry in offered if entry.resource_name == stage.resource]
    return placed(ours), placed(found.pod.containers[0].devices), unknown.status.name


@scenario({"RESOURCE_EXHAUSTED"})
async def rate_limit(stage):
    async with dial(stage.side.root / "pod-resources/kubelet.sock") as connection:
        calls = [connection.call(methods.LIST_POD_RESOURCES, pb.Empty()) for _ in range(90)]
        replies = await asyncio.gather(*calls, return_exceptions=True)
    return ({reply.status.name for reply in replies if isinstance(reply, RpcError)},)


# A restart of the kubelet.


@scenario((0, 0), False, True, True, (2, 2), upset="restart")
async def wipe(stage):
    stub, nested = await stage.serve(), stage.stub(socket="parity/nested.sock")
    await nested.start(register=False)
    (plain := stub.socket.with_name("parity.txt")).touch()
    await stage.upset()
    counts, left = await stage.counts(0, 0), [path.exists() for path in (stub.socket, nested.socket, plain)]
    await stub.start()
    return counts, *left, await stage.counts(2, 2)


@scenario("Running", 0, "Running", [["dev-0"], ["dev-1"]], upset="restart")
async def pod_outlives_kubelet(stage):
    stub = await stage.serve(prefer=in_order)
    await stage.admit()
    await stage.upset()
    await stage.counts(0, 0)
    await stub.start()
    await stage.counts(2, 2)
    new = await stage.admit(1, "-2")
    return await stage.verdict(), await stage.side.restarts(stage.pod()), new, allocated(stub)


@scenario(rejected("none healthy"), upset="restart")
async def finished_init_container(stage):
    await stage.serve()
    await stage.admit(before=[("init", 1, Role.INIT)])
    await stage.upset()
    return (await stage.verdict(accept=lambda verdict: isinstance(verdict, tuple)),)


@scenario([True, True], (2, 2), upset="restart")
async def registry_needs_no_action(stage):
    stub = await stage.serve(registry=True)
    await stage.true(lambda: notified(stub))
    await stage.upset()
    await stage.true(lambda: len(notified(stub)) > 1)
    return notified(stub), await stage.counts(2, 2)


# A reboot.


@scenario("Running", 1, 2, {"STUB_DEVICES": "dev-0"}, upset="reboot")
async def prompt_plugin(stage):
    stub = await stage.serve(1, pre_start=True, reconnect=True)
    await stage.admit()
    await stage.upset()
    await stage.side.until(lambda: stage.side.restarts(stage.pod()))
    verdict = await stage.verdict()
    return verdict, len(allocated(stub)), len(stub.requests("PreStartContainer")), await stage.inside()


@scenario(rejected("none healthy"), (2, 2), rejected("none healthy"), upset="reboot")
async def late_plugin(stage):
    stub = await stage.serve()
    await stage.admit()
    await stage.upset()
    verdict = await stage.verdict(accept=lambda verdict: isinstance(verdict, tuple))
    await stub.start()
    return verdict, await stage.counts(2, 2), await stage.verdict()


@scenario(rejected("held device lost"), upset="reboot")
async def renamed_device(stage):
    stub = await stage.serve(["before"], reconnect=True)
    await stage.admit()
    stub.set_devices(["after"])
    await stage.upset()
    return (await stage.verdict(accept=lambda verdict: isinstance(verdict, tuple)),)
