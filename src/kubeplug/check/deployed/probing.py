"""The scenarios that run probe pods, and restart the plugin."""

import asyncio
import re

from kubeplug.check.deployed.plugin_pod import controller_of, is_ready, name_of, restartable, trouble_of
from kubeplug.check.deployed.probes import NoImage, NotScheduled, Probe, Refused
from kubeplug.check.deployed.state import Disruption
from kubeplug.check.deployed.survey import NodeSurvey, take_survey
from kubeplug.check.deployed.view import PROGRAMS
from kubeplug.check.deployed.waiting import poll
from kubeplug.check.naming import MOST_CARDS, says_shared
from kubeplug.check.scenario import Fail, Skip, Suite, Verdict, Warn, duration, some
from kubeplug.cluster import api
from kubeplug.cluster.api import Object
from kubeplug.errors import ConfigError
from kubeplug.fleet.stock import Stock
from kubeplug.system.tasks import to_the_end

PROBING = Suite[Disruption]()

_TRIES = 3
"""The kubelet picks among free devices as it likes, so one pod shows little."""
_HAS_SHELL = re.compile(r"(.*/)?(busybox|alpine|debian|ubuntu|kubeplug)[:@].*")


@PROBING.add(
    "deployed.setup",
    why="Unless a device is free and a pod without one can run, a probe's failure would say nothing of the plugin.",
    fix="Mend what the detail names. That is the cluster's or the command's fault, and not the plugin's.",
)
async def setup(run: Disruption) -> str:
    plan, settings = run.plan, run.trial.settings
    if not plan.devices:
        holders = f": held by {some(plan.stock.holder_names())}" if plan.stock.holders else ""
        raise Skip(f"no device of {plan.target} is free{holders}")
    try:
        await to_the_end(run.workspace.create())  # Or the removal could overtake it.
        view = await run.probes.start_plain()
    except api.Conflict as error:
        raise Skip(f"another check of this node has just begun: {error}") from error
    except NoImage as error:
        raise Skip(f"{error}. {_image_advice(run.trial.survey)}") from error
    except Refused as error:
        raise Skip(f"{error}. It asked for no device. The image needs {PROGRAMS}") from error
    if not view.is_plausible:
        raise Skip(f"the image {settings.image} lacks one of {PROGRAMS}. {_image_advice(run.trial.survey)}")
    return f"a pod without a device runs in {run.workspace.name}"


@PROBING.add(
    "deployed.allocate",
    why="A pod that asks for a device must start, and find something of it in its container.",
    fix="See the plugin's log. If a claim needs parameters, give them with --parameters.",
    needs=[setup.id],
)
async def allocate(run: Disruption) -> str:
    run.holder = await run.probes.start()
    return f"a pod got {run.holder.view}"


@PROBING.add(
    "deployed.exclusive",
    why="Two pods that each believe a device to be theirs alone spoil each other's work.",
    fix="Answer with the device of the ID that was asked for.",
    needs=[allocate.id],
)
async def exclusive(run: Disruption) -> str:
    holder = _holder(run)
    if not run.has_second:
        raise Skip("it takes two free devices")
    second = await _another(run)
    if not second.view.is_same_device(holder.view):
        return f"a second pod got {second.view}"
    return f"a second pod got the same device, which is shared: {_sharing(run, second)}"


@PROBING.add(
    "deployed.release",
    why="A device that does not come back after its pod is lost to the node, one pod at a time.",
    fix="Keep no books of your own under the device plugin API. Under DRA, undo all in NodeUnprepareResources.",
    needs=[allocate.id],
)
async def release(run: Disruption) -> str:
    if run.has_second and len(run.probes.asking) < 2:
        await _another(run)
    return await _free_and_take(run, run.probes.asking[-1])


@PROBING.add(
    "deployed.restart",
    why="Every upgrade and eviction restarts the plugin, and the node has no new devices until it is back.",
    fix="Remove a stale socket before listening, register at each start, and publish the same devices as before.",
    needs=[allocate.id],
)
async def restart(run: Disruption) -> str:
    trial, clock = run.trial, asyncio.get_running_loop().time
    await _end_all_but_holder(run)
    if not run.holder:
        run.holder = await run.probes.start()
    before = _in_service((survey := await _look(run)).stock(run.plan.target))
    old = await _delete_plugin_pod(run, survey)
    began, missing = clock(), ""

    async def is_back() -> bool:
        nonlocal missing
        if (now := _missing(run, await _look(run, claims=False), old, before)) != missing:
            trial.timeline.note((missing := now) or "the plugin's new pod is ready")
        return not missing

    grace = old["spec"].get("terminationGracePeriodSeconds", 30)
    if not await poll(is_back, patience := trial.settings.timeout + grace):
        raise Fail(f"{missing}, {duration(patience)} after the pod's deletion")
    if not run.has_second:
        trial.recovery = clock() - began
        return f"a new pod is ready, and the node has {before:,} again; no device was free to try"
    await _first_after_restart(run)
    trial.recovery = clock() - began
    return f"a new pod is ready, the node has {before:,} again, and a pod got one"


@PROBING.add(
    "deployed.restart-holder",
    why="Pods outlive the plugin. If it forgets what they hold, or renames it, their devices go to others too.",
    fix="Make each ID from the hardware, such as its serial or address, and leave held devices alone at a start.",
    needs=[restart.id],
)
async def restart_holder(run: Disruption) -> str:
    holder = _holder(run)
    await run.probes.confirm_running(holder)
    if holder.device and holder.device not in {each.key for each in (await _look(run)).devices(holder.device[0])}:
        raise Fail(f"{holder.device[2]}, which {holder.name} holds, is no longer in the ResourceSlices")
    if not run.has_second:
        return "the holder still runs; no device was free for another pod"
    # A second try would get the same again if only one is free, or in the scheduler's fixed order.
    tries = 1 if run.plan.target.is_dra else min(_TRIES, max(1, run.plan.stock.free - 1))
    for attempt in range(tries):
        if attempt:
            await _end_all_but_holder(run)
            await _another(run)
        if (other := run.probes.asking[-1]).view.is_same_device(holder.view):
            await run.probes.confirm_running(holder)
            return f"the holder still runs, and its device is shared: {_sharing(run, other)}"
    await run.probes.confirm_running(holder)
    return "the holder still runs, and no later pod got its device"


@PROBING.add(
    "deployed.restart-release",
    why="A plugin must take back a device that its predecessor gave out, or the pod never ends.",
    fix="Keep what a release needs on the host's disk, and take the release of an unknown claim for done.",
    needs=[restart.id],
)
async def restart_release(run: Disruption) -> str:
    return await _free_and_take(run, _holder(run))


def _holder(run: Disruption) -> Probe:
    if not run.holder:
        raise Skip("no probe holds a device any more")
    return run.holder


async def _look(run: Disruption, *, claims: bool = True) -> NodeSurvey:
    is_dra = run.plan.target.is_dra
    return await take_survey(run.trial.cluster, run.trial.settings.node, dra=is_dra, claims=is_dra and claims)


def _in_service(stock: Stock) -> int:
    return stock.total - stock.out


async def _another(run: Disruption, *, patient: bool = True) -> Probe:
    """If the scheduler has no room, that is the plugin's fault only if it keeps devices out of service."""
    before = now = _in_service(run.plan.stock)

    async def has_all() -> bool:
        nonlocal now
        now = _in_service((await _look(run, claims=False)).stock(run.plan.target))
        return now >= before

    try:
        return await run.probes.start(patient=patient)
    except NotScheduled as error:
        await _end_all_but_holder(run)
        if await has_all():
            run.has_second = False  # Another pod has taken it, or it overlaps the holder's.
            raise
        if not await poll(has_all, run.trial.settings.timeout):  # It may be resetting a device.
            raise Fail(f"the node now has {now:,} of its {before:,} devices in service, and {error}") from error
    return await run.probes.start(patient=patient)


def _sharing(run: Disruption, other: Probe) -> str:
    """Why it is right that `other` sees the holder's device. Raises a `Verdict` if nothing says so."""
    holder, name = _holder(run), run.plan.target.name
    replicas = run.trial.survey.node.labels.get(f"{name}.replicas", "")
    reasons = {
        "--shared says so": run.plan.shared,
        "its ResourceSlice allows several allocations": other.is_share and other.device == holder.device,
        f"the node's label {name}.replicas says so": replicas.isdecimal() and replicas not in ("0", "1"),
        "its name, or its kind of node, says so": other.view.is_for_all or says_shared(name, other.view.nodes),
    }
    text = f"{holder.name} and {other.name} both got {other.view}"
    if run.plan.shared is False:
        raise Fail(text)
    if reason := next((said for said, holds in reasons.items() if holds), ""):
        return reason
    if run.plan.stock.total > MOST_CARDS:
        raise Warn(f"{text}; say whether that is meant, with --shared {name} or --exclusive {name}")
    raise Fail(f"{text}; if that is meant, pass --shared {name}")


async def _free_and_take(run: Disruption, probe: Probe) -> str:
    freed: list[Probe] = []
    for _ in range(_TRIES):
        freed.append(probe)
        if was_holder := probe is run.holder:
            run.holder = None
        await run.probes.end(probe)
        probe = await _another(run)
        if was_holder:
            run.holder = probe
        if any(map(probe.has_device_of, freed)):
            return "a pod ended, and its device went to a later one"
    return f"{_TRIES} pods ended, and after each a new one ran, though each with another of the free devices"


async def _end_all_but_holder(run: Disruption) -> None:
    for probe in list(run.probes.asking):
        if probe is not run.holder:
            await run.probes.end(probe)


async def _delete_plugin_pod(run: Disruption, survey: NodeSurvey) -> Object:
    """Only the very pod that the plan has named, and only if that is still safe."""
    assert run.plan.plugin_pod
    planned = run.plan.plugin_pod["metadata"]
    try:
        pod = await restartable(run.trial.cluster, survey, (planned["namespace"], planned["name"]))
    except ConfigError as error:
        raise Skip(f"things have changed since the plan: {error}") from error
    await run.trial.cluster.delete(
        api.PODS, planned["name"], namespace=planned["namespace"], preconditions={"uid": planned["uid"]}
    )
    run.trial.timeline.note(f"{name_of(pod)}: deleted")
    return pod


def _missing(run: Disruption, survey: NodeSurvey, old: Object, before: int) -> str:
    pods = [pod for pod in survey.pods if controller_of(pod).get("uid") == controller_of(old)["uid"]]
    if any(pod["metadata"]["uid"] == old["metadata"]["uid"] for pod in pods):
        return f"the pod {name_of(old)} is still terminating"
    if not pods:
        return f"the DaemonSet {controller_of(old)['name']} has no new pod on the node"
    if not any(map(is_ready, pods)):
        return f"the new pod {name_of(pods[0])} is not ready ({trouble_of(pods[0])})"
    if (now := _in_service(survey.stock(run.plan.target))) < before:
        return f"the node has {now:,} of its {before:,} devices in service"
    return ""


async def _first_after_restart(run: Disruption) -> None:
    """The Node and the slices may never have shown the plugin's absence, so only a pod shows that it is back.

    One that comes before the plugin has registered is turned away, through no fault of the plugin's.
    """
    clock, timeout = asyncio.get_running_loop().time, run.trial.settings.timeout
    deadline = clock() + timeout
    while True:
        try:
            await _another(run, patient=False)
            return
        except Refused as error:
            run.trial.timeline.note(str(error))
            if clock() >= deadline:
                raise
            try:
                await _end_all_but_holder(run)
            except Verdict:
                raise error from None
        await asyncio.sleep(timeout / 60)


def _image_advice(survey: NodeSurvey) -> str:
    names = [name for image in survey.body.get("status", {}).get("images") or () for name in image.get("names") or ()]
    likely = [name for name in names if _HAS_SHELL.fullmatch(name) and "@" not in name]
    advice = f"Pass --image with one that the node has or can pull without a secret, and that has {PROGRAMS}"
    return advice + (f"; the node has {some(likely)}" if likely else "")
