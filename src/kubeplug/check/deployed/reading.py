"""The scenarios that change nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from kubeplug.check.deployed.plugin_pod import advice, is_ready, name_of, pods_named, trouble_of
from kubeplug.check.deployed.state import DeployedRun
from kubeplug.check.deployed.survey import NodeSurvey, ProbeTarget, take_survey
from kubeplug.check.deployed.waiting import poll
from kubeplug.check.scenario import Fail, Skip, Suite, judge, some
from kubeplug.cluster import api
from kubeplug.fleet.objects import ClassSummary, DeviceSummary, SliceSummary
from kubeplug.fleet.selectors import drivers_named, evaluate
from kubeplug.fleet.stock import Stocktaker
from kubeplug.model.text import counted
from kubeplug.scheduling.devices import DeviceKey
from kubeplug.scheduling.selectors import CannotEvaluate, SelectorError, has_cel

READING = Suite[DeployedRun]()


@READING.add(
    "deployed.plugin",
    why="Capacity and slices outlast the plugin, so pods are sent to a node where nothing gives them a device.",
    fix="See the pod's log and events.",
)
async def plugin(trial: DeployedRun) -> str:
    survey, named = trial.survey, trial.settings.plugin_pod
    if not named:
        raise Skip("--plugin-pod does not say which pod it is")
    _require_read(survey, api.PODS)
    if not (pods := pods_named(survey, *named)):
        raise Fail(f"{survey.node.name} has no pod that is, or belongs to, {'/'.join(named)}; {advice(survey)}")
    if not (ready := [pod for pod in pods if is_ready(pod)]):
        raise Fail(f"the pod {name_of(pods[0])} is not ready ({trouble_of(pods[0])})")
    return f"the pod {name_of(ready[0])} is ready"


@READING.add(
    "deployed.capacity",
    why="The scheduler sends a pod only to a node that has the resource allocatable.",
    fix="See in the plugin's log whether it has registered, and why it calls devices unhealthy.",
)
async def capacity(trial: DeployedRun) -> str:
    survey, node = trial.survey, trial.survey.node
    live = [name for name in trial.resources if node.capacity.get(name)]
    if not trial.resources:
        if trial.drivers:
            raise Skip("no extended resource is checked")
        _require_read(survey, api.RESOURCE_SLICES)
        raise Fail(f"{node.name} has no extended resource and no ResourceSlice; {advice(survey)}")
    failures: list[str] = []
    warnings: list[str] = []
    seen = []
    for name in trial.resources:
        stock = survey.stock(ProbeTarget(name))
        if name not in node.capacity:
            failures.append(f"{node.name} has no {name}{_hint(name, list(node.capacity))}")
        elif not stock.total:
            # The kubelet never takes a resource out of the Node, so one that nobody asked about may be long gone.
            is_history = not trial.settings.resources and (live or trial.drivers)
            (warnings if is_history else failures).append(f"{name} has a capacity of 0: no devices, or no plugin")
        elif stock.out == stock.total:
            failures.append(f"none of the {stock.total:,} of {name} is allocatable: all unhealthy, or no plugin")
        elif stock.out:
            warnings.append(f"{stock.out:,} of the {stock.total:,} of {name} are not allocatable")
        elif stock.held > stock.total:
            warnings.append(f"pods hold {stock.held:,} of {name}, which has only {stock.total:,}")
        seen.append(f"{stock.total:,} of {name}")
    judge(failures=failures, warnings=warnings)
    return f"allocatable: {some(seen)}"


@READING.add(
    "deployed.slices",
    why="The scheduler allocates only from a pool that has all its ResourceSlices, and each device once.",
    fix="Publish all slices of a pool with one generation and the right resourceSliceCount, and delete the older ones.",
)
async def slices(trial: DeployedRun) -> str:
    _require_drivers(trial)

    async def is_settled() -> bool:
        if any(_pool_faults(trial.survey, trial.drivers)) or any(_stale(trial.survey, trial.drivers)):
            trial.survey = await take_survey(trial.cluster, trial.settings.node)
            return False
        return True

    await poll(is_settled, trial.settings.timeout / 10)  # A driver writes its slices one by one.
    survey, taker = trial.survey, Stocktaker(trial.survey.fleet)
    failures, warnings = list(_pool_faults(survey, trial.drivers)), list(_stale(survey, trial.drivers))
    for driver in trial.drivers:
        devices = survey.devices(driver)
        tainted = [device.key[2] for device in devices if taker.outages_of(device, survey.node.name, ())]
        if driver not in survey.drivers:
            failures.append(f"no ResourceSlice of {driver} reaches {survey.node.name}{_hint(driver, survey.drivers)}")
        elif not devices:
            failures.append(f"the ResourceSlices of {driver} have no device")
        elif len(tainted) == len(devices):
            failures.append(f"every device of {driver} is tainted")
        elif tainted:
            warnings.append(f"{driver} has tainted devices: {some(tainted)}")
    judge(failures=failures, warnings=warnings)
    return some(f"{counted(len(survey.devices(driver)), 'device')} of {driver}" for driver in trial.drivers)


@READING.add(
    "deployed.classes",
    why="A claim gets a device only through a DeviceClass that selects it.",
    fix="Install the driver's classes, and compare their selectors with the attributes in its ResourceSlices.",
)
async def classes(trial: DeployedRun) -> str:
    _require_drivers(trial)
    survey, named = trial.survey, trial.settings.classes
    _require_read(survey, api.DEVICE_CLASSES)
    known = survey.fleet.classes
    if not (devices := [device for driver in trial.drivers for device in survey.devices(driver)]):
        raise Skip("there is no device to select")
    others = [device for driver in survey.drivers if driver not in trial.drivers for device in survey.devices(driver)]
    failures = [f"there is no class {name}{_hint(name, list(known))}" for name in named if name not in known]
    warnings: list[str] = []
    unread, seen = [], []
    reachable: set[DeviceKey] = set()
    for found in [known[name] for name in sorted(known) if name in named or not named]:
        verdicts = {device.key: evaluate(found.selectors, device) for device in devices}
        errors = {key: verdict for key, verdict in verdicts.items() if isinstance(verdict, SelectorError)}
        selected, drivers = [key for key in verdicts if verdicts[key] is True], set(drivers_named(found.selectors))
        is_ours = bool(named or selected or drivers & set(trial.drivers))
        reachable.update(selected)
        beside = {device.key: evaluate(found.selectors, device) for device in others if is_ours}
        faults = [(key[2], error) for key, error in (errors | beside).items() if isinstance(error, SelectorError)]
        if broken := [(name, error) for name, error in faults if not isinstance(error, CannotEvaluate)]:
            # The scheduler does not pass over such a device: it gives up on the claim.
            text = f"the class {found.name} fails on {broken[0][0]}, and so do its claims: {broken[0][1]}"
            (failures if is_ours else warnings).append(text)
        elif errors:
            if is_ours or not drivers:
                unread.append(found.name)
                reachable.update(errors)
        elif selected:
            seen.append(f"{found.name} selects {len(selected):,}")
        elif named:
            failures.append(f"the class {found.name} selects no device of {some(trial.drivers)} on this node")
        elif await _selects_nothing_anywhere(trial, found):
            warnings.append(f"the class {found.name} selects no device on any node")
    for driver in trial.drivers if not named else ():
        own = survey.devices(driver)
        if (missed := [device.key[2] for device in own if device.key not in reachable]) and len(missed) == len(own):
            failures.append(f"no class selects a device of {driver}")
        elif missed:
            warnings.append(f"no class selects these devices of {driver}: {some(missed)}")
    judge(failures=failures, warnings=warnings)
    if unread:
        lack = "a newer CEL than kubeplug's" if has_cel() else "the extra `cel`; install kubeplug[cel]"
        text = f"not judged, as reading the selectors of {some(unread)} takes {lack}"
        raise Skip("; ".join(filter(None, [text, some(seen)])))
    return some(seen)


async def _selects_nothing_anywhere(trial: DeployedRun, found: ClassSummary) -> bool:
    """Only for a class that names one of our drivers. It may well be for hardware that other nodes have."""
    drivers = drivers_named(found.selectors)
    if not set(drivers) & set(trial.drivers):
        return False
    for driver in drivers:
        async for body in trial.cluster.each(api.RESOURCE_SLICES, fields={"spec.driver": driver}):
            if any(evaluate(found.selectors, device) is not False for device in SliceSummary.of(body).devices):
                return False
    return True


def _pool_faults(survey: NodeSurvey, drivers: Sequence[str]) -> Iterator[str]:
    for pool in (pool for driver in drivers for pool in survey.pools(driver)):
        name = f"the pool {pool[0].pool} of {pool[0].driver}"
        if (counts := {found.slices_in_pool for found in pool}) != {len(pool)}:
            yield f"{name} has {counted(len(pool), 'ResourceSlice')}, and says that it has {some(sorted(counts))}"
        devices: list[DeviceSummary] = [device for found in pool for device in found.devices]
        if twice := [key[2] for key, count in Counter(device.key for device in devices).items() if count > 1]:
            yield f"{name} lists {some(twice)} twice"
        counters = {counter for found in pool for counter, _ in found.counters}
        if unknown := [counter for device in devices for counter, _ in device.counters if counter not in counters]:
            yield f"devices of {name} consume counters that it lacks: {some(unknown)}"


def _stale(survey: NodeSurvey, drivers: Sequence[str]) -> Iterator[str]:
    for driver in drivers:
        if old := sum(found.driver == driver for found in survey.fleet.slices) - sum(map(len, survey.pools(driver))):
            yield f"{driver} has left {counted(old, 'ResourceSlice')} of an older generation"


def _require_drivers(trial: DeployedRun) -> None:
    if trial.drivers or not trial.settings.resources:
        _require_read(trial.survey, api.RESOURCE_SLICES)
    if not trial.drivers:
        raise Skip("no DRA driver is checked")


def _require_read(survey: NodeSurvey, kind: api.Kind) -> None:
    if problem := survey.fleet.unread.get(kind):
        raise Skip(problem)


def _hint(name: str, known: Sequence[str]) -> str:
    near = get_close_matches(name, known, 1, 0.8)
    return f" (did you mean {near[0]}?)" if near else ""
