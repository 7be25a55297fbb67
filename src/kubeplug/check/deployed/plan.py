"""Decides, before anything is changed, what a disruptive run will do. What is unsafe or unclear is a `ConfigError`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kubeplug.check.deployed import rights
from kubeplug.check.deployed.plugin_pod import controller_of, name_of, restartable
from kubeplug.check.deployed.settings import MOST_DEVICES, DeployedSettings
from kubeplug.check.deployed.survey import NodeSurvey, ProbeTarget, take_survey
from kubeplug.check.deployed.workspace import Leftover, Workspace
from kubeplug.check.scenario import some
from kubeplug.cluster import api
from kubeplug.cluster.api import Object, Operator
from kubeplug.errors import ConfigError
from kubeplug.fleet.objects import NodeSummary
from kubeplug.fleet.stock import Stock
from kubeplug.model.text import counted
from kubeplug.scheduling.taints import untolerated

# These say that the node is unwell or on its way out, where other taints say whom it is for.
_WARNINGS = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupt",
)


@dataclass(frozen=True)
class ProbePlan:
    target: ProbeTarget
    stock: Stock
    """Before the first probe."""
    devices: int
    """The most that probes hold at a time."""
    tolerations: Sequence[Object]
    plugin_pod: Object | None
    """To be restarted."""
    leftover: Leftover | None
    shared: bool | None
    """Whether pods get the same hardware on purpose. None if the user has not said."""

    def describe(self, settings: DeployedSettings, namespace: str) -> Iterator[str]:
        if self.leftover:
            yield f"remove {self.leftover} and did not remove"
        if not self.devices:
            yield f"run no probe pod and restart nothing, since no device of {self.target} is free"
            return
        yield f"make the namespace {namespace}, and a PriorityClass of that name by which no probe preempts a pod"
        yield (
            f"run probe pods of the image {settings.image} there, which hold at most {counted(self.devices, 'device')} "
            f"at a time, of the {self.stock.free:,} that {self.target} has free"
        )
        if self.tolerations:
            yield "let them tolerate " + ", ".join(f"{each['key']}:{each['effect']}" for each in self.tolerations)
        if pod := self.plugin_pod:
            yield (
                f"delete the pod {name_of(pod)}, which the DaemonSet {controller_of(pod)['name']} makes again. "
                "Until it is back, pods that need any of its devices cannot start on this node"
                + (f". Devices are held by {some(self.stock.holder_names())}" if self.stock.holders else "")
            )
        yield (
            f"remove all that it made. If it is killed, the probes end {settings.lifetime:,} s after their start, "
            f"and this removes the rest: {settings.clean_up_command}"
        )


async def make_plan(
    cluster: Operator, settings: DeployedSettings, survey: NodeSurvey, workspace: Workspace, *, restart: bool
) -> ProbePlan:
    name, dra = _subject(settings, survey)
    needed = rights.to_probe(workspace.name, dra=dra)
    needed += rights.to_restart(settings.plugin_pod[0]) if restart and settings.plugin_pod else []
    await rights.require(cluster, needed)
    if (leftover := await workspace.leftover()) and not leftover.is_over:
        raise ConfigError(
            f"there is still {leftover}; wait for that check, or if it was killed, run: {settings.clean_up_command}"
        )
    survey = await take_survey(cluster, settings.node, dra=dra, claims=dra)
    target = ProbeTarget(name, _device_class(settings, survey, name) if dra else "")
    stock = survey.stock(target)
    return ProbePlan(
        target,
        stock,
        min(MOST_DEVICES, MOST_DEVICES * stock.free if _is_divisible(survey, target) else stock.free),
        _tolerations(survey.node, settings.tolerate),
        await restartable(cluster, survey, settings.plugin_pod) if restart else None,
        leftover,
        _is_shared(settings, name),
    )


def _is_divisible(survey: NodeSurvey, target: ProbeTarget) -> bool:
    """Whether its slices say that each device may go to several claims, with none taking all of it."""
    devices = survey.may_select(target.device_class, survey.devices(target.name)) if target.is_dra else []
    return bool(devices) and all(
        device.default_shares is not None
        and all(MOST_DEVICES * share <= device.capacity[name] for name, share in device.default_shares.items())
        for device in devices
    )


def _subject(settings: DeployedSettings, survey: NodeSurvey) -> tuple[str, bool]:
    """Its name, and whether it is a DRA driver."""
    resources, drivers = settings.resources, settings.drivers
    if not (resources or drivers):
        if problem := survey.fleet.unread.get(api.RESOURCE_SLICES):
            raise ConfigError(f"{problem}, so say with --resource or --driver what to probe")
        resources, drivers = [name for name, count in survey.node.capacity.items() if count], survey.drivers
    flags = [f"--resource {name}" for name in resources] + [f"--driver {name}" for name in drivers]
    if not flags:
        raise ConfigError(f"{survey.node.name} has no extended resource and no ResourceSlice, so nothing can be probed")
    if len(flags) > 1:
        raise ConfigError(f"--disruptive probes one resource or driver at a time; choose one of {some(flags, 10)}")
    if resources and (settings.classes or settings.parameters is not None):
        raise ConfigError(f"{resources[0]} is a device plugin's resource, which has no class and takes no parameters")
    return [*resources, *drivers][0], bool(drivers)


def _device_class(settings: DeployedSettings, survey: NodeSurvey, driver: str) -> str:
    """Of several, only the driver's namesake is taken unasked: a class may have a config that rebinds a device."""
    devices = survey.devices(driver)
    names = settings.classes or [name for name in sorted(survey.fleet.classes) if survey.may_select(name, devices)]
    if len(names) == 1:
        return names[0]
    if not names or (driver in names and not settings.classes):
        return driver
    raise ConfigError(f"say with one --class which class probe pods are to ask for: {some(names, 10)}")


def _is_shared(settings: DeployedSettings, name: str) -> bool | None:
    if settings.shared and settings.exclusive:
        raise ConfigError(f"only {name} is probed, so give either --shared or --exclusive")
    flag, patterns = ("--shared", settings.shared) if settings.shared else ("--exclusive", settings.exclusive)
    if patterns and not any(fnmatchcase(name, pattern) for pattern in patterns):
        raise ConfigError(f"{flag} {patterns[0]!r} does not match {name}, which is what is probed")
    return bool(settings.shared) if patterns else None


def _tolerations(node: NodeSummary, asked: Sequence[str]) -> list[Object]:
    tolerations = {}
    for taint in untolerated(node.taints, ()):
        key, effect = taint["key"], taint["effect"]
        if key not in asked and (effect == "NoExecute" or key.startswith(_WARNINGS)):
            raise ConfigError(
                f"{node.name} has the taint {key}:{effect}; to run probe pods there all the same, pass --tolerate {key}"
            )
        tolerations[key, effect] = {"key": key, "operator": "Exists", "effect": effect}
    return list(tolerations.values())
