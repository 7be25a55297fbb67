"""What a device plugin answers when a pod is admitted and started. The node books none of these devices."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter

from kubeplug.check.harness import Harness
from kubeplug.check.recovery import SETTLE
from kubeplug.check.scenario import Fail, Skip, Suite, Warn, judge, some
from kubeplug.model.edits import Edits
from kubeplug.model.text import counted
from kubeplug.node.kubelet.devicemanager.allocator import merge_responses
from kubeplug.node.runtime.cdi import ANNOTATION_PREFIX, annotated_names
from kubeplug.node.runtime.links import follow_links
from kubeplug.wire import methods
from kubeplug.wire.rpc import RpcError, Status

SUITE = Suite[Harness]()

SAMPLE = 64
_ONE = ["dp.allocate-one"]
_UNKNOWN_ID = "kubeplug-check-no-such-device"


@dataclass(frozen=True)
class ContainerAnswer:
    """What one container would get. Paths are pairs of host path and container path, with every repeat.

    A link under the node's root is followed, since a plugin may make a new one for each answer.
    """

    resource: str
    ids: Sequence[str]
    nodes: Sequence[tuple[str, str]]
    mounts: Sequence[tuple[str, str]]
    cdi_names: Sequence[str]
    variables: Sequence[str]
    edits: Edits

    @property
    def devices(self) -> frozenset[str]:
        return frozenset([*(host for host, _ in self.nodes), *self.cdi_names])

    @property
    def everything(self) -> frozenset[str]:
        return self.devices.union((host for host, _ in self.mounts), self.variables)


async def ask_for(harness: Harness, resource: str, ids: Sequence[str]) -> ContainerAnswer | None:
    """Calls `Allocate` for one container. Returns None for an answer with no container in it."""
    request = methods.ALLOCATE.request(containers=[{"ids": ids}])
    reply = await harness.call(resource, methods.ALLOCATE, request)
    if not reply.containers:
        return None
    edits = reply.containers[0]
    merged, _ = merge_responses([edits])
    names = [*merged.cdi_devices, *annotated_names(edits.annotations)]
    others = {key: value for key, value in edits.annotations.items() if not key.startswith(ANNOTATION_PREFIX)}
    return ContainerAnswer(
        resource,
        ids,
        [(follow_links(node.host_path, harness.node.layout), node.container_path) for node in edits.devices],
        [(mount.host_path, mount.container_path) for mount in edits.mounts],
        names,
        [f"{name}={value}" for name, value in edits.envs.items()],
        replace(merged, cdi_devices=names, annotations=others),
    )


async def allocate(harness: Harness, resource: str, ids: Sequence[str], occasion: str = "") -> ContainerAnswer:
    """Calls `Allocate`, and fails the scenario where the kubelet would reject the pod."""
    what = f"Allocate of {some(ids)} ({resource}){occasion}"
    try:
        given = await ask_for(harness, resource, ids)
    except RpcError as error:
        raise Fail(f"{what} failed: {some([error])}") from error
    if given is None:
        raise Fail(f"{what} was answered with no container response")
    return given


async def allocate_again(harness: Harness, occasion: str) -> None:
    """Devices that are listed again are back only if a pod can have them."""
    for name in () if {"dp.allocate-one", "dp.allocate-repeated"} & harness.failed else harness.resources:
        if ids := harness.healthy(name)[:1]:
            await allocate(harness, name, ids, occasion)


def spread(ids: Sequence[str], most: int) -> list[str]:
    """A sample from end to end, since neighbours are often replicas of one device."""
    if len(ids) <= most:
        return list(ids)
    return [ids[index * (len(ids) - 1) // (most - 1)] for index in range(most)]


async def _singles(harness: Harness) -> list[ContainerAnswer]:
    """Allocates single devices, once a run, so a plugin that refuses repeats fails only the scenario about that."""
    if _singles not in harness.findings:
        harness.findings[_singles] = [
            await allocate(harness, name, [id])
            for name, ids in harness.healthy_by_resource().items()
            for id in spread(ids, SAMPLE)
        ]
    return list(harness.findings[_singles])


async def _several(harness: Harness) -> list[ContainerAnswer]:
    if _several not in harness.findings:
        occasion = " for one container"
        harness.findings[_several] = [
            await allocate(harness, name, spread(ids, 4), occasion)
            for name, ids in harness.healthy_by_resource(2).items()
        ]
    return list(harness.findings[_several])


async def judged_answers(harness: Harness) -> list[ContainerAnswer]:
    """The answers whose content is judged: for single devices, and for several if the plugin can give them."""
    answers = await _singles(harness)
    if "dp.allocate-several" not in harness.failed:
        with suppress(Skip, Fail):
            answers += await _several(harness)
    return answers


@SUITE.add(
    "dp.allocate-one",
    why="An error from Allocate rejects the pod for good, and a call that hangs blocks every pod on the node.",
    fix="Answer Allocate for any listed ID, with one container response for each container request.",
)
async def allocate_one(harness: Harness) -> str:
    answers = await _singles(harness)
    judge(
        warnings=[
            f"the answer for {given.ids[0]} of {given.resource} is empty, so the container gets nothing"
            for given in answers
            if given.edits == Edits() and not harness.node.endpoint(given.resource).options.pre_start_required
        ]
    )
    return f"{counted(len(answers), 'device')}, one at a time"


@SUITE.add(
    "dp.allocate-repeated",
    why="The kubelet never tells a plugin that a device is free, and asks for the same ID again for the next pod.",
    fix="Keep no record of which devices are taken; the kubelet does that.",
    needs=_ONE,
)
async def allocate_repeated(harness: Harness) -> str:
    for name, ids in harness.healthy_by_resource().items():
        for _ in range(3):
            await allocate(harness, name, ids[:1], ", when it was repeated,")
    return "the same ID three times"


@SUITE.add(
    "dp.allocate-several",
    why="A container that asks for two devices gets one Allocate call, and its pod is rejected if that fails.",
    fix="Handle every ID of a container request, and join the results in one container response.",
    needs=_ONE,
)
async def allocate_several(harness: Harness) -> str:
    singles, answers, warnings = await _singles(harness), await _several(harness), []
    for given in answers:
        alone = [one for one in singles if one.resource == given.resource and one.ids[0] in given.ids]
        what = f"Allocate of {some(given.ids)}"
        if not given.everything and any(one.everything for one in alone):
            raise Fail(f"{what} gives the container nothing")
        # A group's answer may be other than the sum of its devices', so only exactly one device's is a sure loss.
        for view in attrgetter("devices"), attrgetter("everything"):
            parts = [view(one) for one in alone]
            if view(given) in parts and (lost := sorted(frozenset().union(*parts) - view(given))):
                raise Fail(f"{what} gives one device's answer, without {some(lost)}")
        if given.devices < (expected := frozenset().union(*(one.devices for one in alone))):
            warnings.append(f"{what} leaves out {some(sorted(expected - given.devices))}")
        for variable in given.variables:
            name = variable.partition("=")[0]
            values = {one.edits.env.get(name) for one in alone}
            if len(values - {None}) == len(alone) > 1 and given.edits.env.get(name) in values:
                warnings.append(f"{what} sets {some([variable])}, as for only one of them")
    judge(warnings=warnings)
    return f"up to {max(len(given.ids) for given in answers)} devices for one container"


@SUITE.add(
    "dp.allocate-unknown",
    why="A device can vanish just before Allocate names it, and a crash then takes all the others along.",
    fix="Answer an ID that is not listed with an error, and keep serving.",
    needs=_ONE,
)
async def allocate_unknown(harness: Harness) -> str:
    granted = []
    for name in harness.resources:
        try:
            if await ask_for(harness, name, [_UNKNOWN_ID]):
                granted.append(name)
        except RpcError as error:
            if error.status is Status.DEADLINE_EXCEEDED:
                raise
        if await harness.wait(lambda: harness.process.ended or harness.missing(), SETTLE / len(harness.resources)):
            await harness.wait(lambda: harness.process.ended, SETTLE)
            raise Fail(f"after Allocate of an unknown ID, {harness.trouble() or 'it had to register again'}")
    if granted:
        raise Warn(f"{some(granted)} granted an ID that it never listed, so the pod would start without a device")
    return "refused, and still serving"


@SUITE.add(
    "dp.host-paths",
    why="A container cannot be created with a device node that is not on the host.",
    fix="Look paths up when Allocate is called, give them as the host sees them, and leave out dangling links.",
    needs=_ONE,
)
async def host_paths(harness: Harness) -> str:
    answers = await judged_answers(harness)
    nodes = sorted({host for given in answers for host, _ in given.nodes})
    mounts = sorted({host for given in answers for host, _ in given.mounts})
    if not nodes and not mounts:
        raise Skip("the answers name no host path")
    judge(
        failures=[f"the device {path!r} {problem}" for path in nodes if (problem := _node_problem(harness, path))],
        warnings=[
            f"the mount {path!r} does not exist, so the runtime refuses it or mounts an empty directory"
            for path in mounts
            if not harness.runtime.exists(path)
        ],
    )
    return f"{counted(len(nodes) + len(mounts), 'path')} found"


def _node_problem(harness: Harness, path: str) -> str:
    runtime = harness.runtime
    return runtime.node_problem(path) or ("is a pipe, which must be a mount" if runtime.locate(path).is_fifo() else "")


@SUITE.add(
    "dp.container-paths",
    why="The kubelet keeps only the first of two devices or mounts at one container path, and says nothing.",
    fix="Give each device a container path of its own, and name a shared one only once.",
    needs=_ONE,
)
async def container_paths(harness: Harness) -> str:
    answers = [given for given in await judged_answers(harness) if given.nodes or given.mounts]
    if not answers:
        raise Skip("the answers name no container path")
    shared = [entry for given in answers for entry in _shared_paths(given)]
    judge(
        failures=[f"{some(hosts)} are all put at {path!r}" for path, hosts in shared if len(set(hosts)) > 1],
        warnings=[f"{path!r} is in one answer {len(hosts)} times" for path, hosts in shared],
    )
    return "none collide"


def _shared_paths(given: ContainerAnswer) -> Iterator[tuple[str, list[str]]]:
    for pairs in given.nodes, given.mounts:
        hosts = defaultdict(list)
        for host, container in pairs:
            hosts[container].append(host)
        yield from ((path, found) for path, found in hosts.items() if len(found) > 1)


@SUITE.add(
    "dp.cdi-names",
    why="A container cannot be created with a CDI name that no valid spec defines, or whose files the host lacks.",
    fix="Write the spec to {cdi_dir} before answering, with the kind and device names that the answer uses.",
    needs=_ONE,
)
async def cdi_names(harness: Harness) -> str:
    names = {name for given in await judged_answers(harness) for name in given.cdi_names}
    # The answers may be from an earlier node, whose specs went with it.
    if names and harness.runtime.unresolved(names):
        harness.findings.pop(_singles)
        harness.findings.pop(_several, None)
        names = {name for given in await judged_answers(harness) for name in given.cdi_names}
    if not names:
        raise Skip("the answers name no CDI device")
    judge(failures=harness.runtime.unresolved(names))
    return f"{counted(len(names), 'name')} resolved"


@SUITE.add(
    "dp.preferred-allocation",
    why="An error from GetPreferredAllocation rejects the pod, and the kubelet fills up a wrong answer at random.",
    fix="Answer with exactly allocation_size distinct IDs from the available ones, including all that are required.",
)
async def preferred_allocation(harness: Harness) -> str:
    offering = [
        name for name in harness.resources if harness.node.endpoint(name).options.get_preferred_allocation_available
    ]
    if not offering:
        raise Skip("GetDevicePluginOptions does not offer it")
    problems, asked = [], 0
    for name, ids in harness.healthy_by_resource().items():
        for available, required, size in _questions(spread(ids, 8)) if name in offering else ():
            asked += 1
            question = {"available_ids": available, "must_include_ids": required, "size": size}
            method, what = methods.GET_PREFERRED_ALLOCATION, f"{name}, asked for {size} of {len(available)},"
            try:
                reply = await harness.call(name, method, method.request(containers=[question]))
            except RpcError as error:
                raise Fail(f"{what} failed: {some([error])}") from error
            chosen = list(reply.containers[0].ids) if reply.containers else []
            if problem := _preference_problem(chosen, available, required, size):
                problems.append(f"{what} {problem}")
    if not asked:
        raise Skip("no resource that offers it has a healthy device")
    judge(warnings=problems)
    return f"{counted(asked, 'valid answer')}"


def _questions(ids: list[str]) -> Iterator[tuple[list[str], list[str], int]]:
    yield ids, [], 1
    if len(ids) > 1:
        yield ids[1:], [], 1
        yield ids, ids[-1:], 2
        yield ids, [], len(ids)


def _preference_problem(chosen: Sequence[str], available: Sequence[str], required: Sequence[str], size: int) -> str:
    if foreign := [id for id in chosen if id not in available]:
        return f"chose {some(foreign)}, which was not available"
    if len(set(chosen)) != size or len(chosen) != size:
        return f"chose {counted(len(chosen), 'ID')}, {len(set(chosen))} of them distinct"
    if left_out := [id for id in required if id not in chosen]:
        return f"left out the required {some(left_out)}"
    return ""


@SUITE.add(
    "dp.pre-start",
    why="A plugin that asks for PreStartContainer gets it at every container start, which fails if the call does.",
    fix="Ask for it in GetDevicePluginOptions, not only in Register, and answer it every time within 30 s.",
    needs=_ONE,
)
async def pre_start(harness: Harness) -> str:
    endpoints = {name: harness.node.endpoint(name) for name in harness.resources}
    judge(
        warnings=[
            f"{name} asks for it only in Register, which the kubelet ignores, so it is never called"
            for name, endpoint in endpoints.items()
            if endpoint.request.options.pre_start_required and not endpoint.options.pre_start_required
        ]
    )
    if not (asking := [name for name, endpoint in endpoints.items() if endpoint.options.pre_start_required]):
        raise Skip("GetDevicePluginOptions does not ask for it")
    if not (devices := {name: ids[:1] for name, ids in harness.healthy_by_resource().items() if name in asking}):
        raise Skip("no resource that asks for it has a healthy device")
    method = methods.PRE_START_CONTAINER
    for name, ids in devices.items():
        with suppress(RpcError):  # Other scenarios judge Allocate.
            await ask_for(harness, name, ids)
        for occasion in "start", "restart":
            try:
                await harness.call(name, method, method.request(ids=ids), harness.node.timers.pre_start)
            except RpcError as error:
                raise Fail(f"{name}: the call at a container's {occasion} failed: {some([error])}") from error
    return "answered at a container's start and restart"
