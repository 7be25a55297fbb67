"""Says what it will do, runs the chosen scenarios, and removes what it has made."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from kubeplug.check.catalog import Selection
from kubeplug.check.deployed import probing, reading, rights
from kubeplug.check.deployed.plan import ProbePlan, make_plan
from kubeplug.check.deployed.plugin_pod import controller_of, pods_named
from kubeplug.check.deployed.probes import Probes
from kubeplug.check.deployed.settings import DeployedSettings
from kubeplug.check.deployed.state import DeployedRun, Disruption, ProgressLog
from kubeplug.check.deployed.survey import take_survey
from kubeplug.check.deployed.workspace import Workspace
from kubeplug.check.reports import Report
from kubeplug.check.scenario import Fail, Result, Scenario, ScenarioOutcome, Verdict, some
from kubeplug.cluster import api
from kubeplug.cluster.api import Operator
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.system.tasks import to_the_end

T = TypeVar("T")

_LOG_LINES, _TIMELINE_LINES = 15, 30
_NOT_LET = "the API server did not let it be tried"


async def _clean_up(run: Disruption) -> str:
    left = f"To try again, run: {run.trial.settings.clean_up_command}"
    try:
        await run.workspace.remove()
    except api.ApiError as error:
        raise Fail(f"the namespace {run.workspace.name} may be left: {error}. {left}") from error
    return f"nothing is left of {run.workspace.name}"


CLEAN_UP = Scenario(
    id="deployed.clean-up",
    why="A probe pod that does not end keeps its device from other pods.",
    fix="A pod with a claim ends only once its driver has unprepared it. Mend the driver, and the namespace goes too.",
    run=_clean_up,
)
_IN_ORDER: list[Scenario[Any]] = [*reading.READING, *probing.PROBING, CLEAN_UP]
STEPS = {scenario.id: scenario for scenario in _IN_ORDER}


@dataclass(frozen=True)
class Audience:
    announce: Callable[[Sequence[str]], None]
    """Gets the plan, before anything is changed. If that fails, nothing is."""
    progress: Callable[[str], None]
    """Must not fail, even once the terminal is gone."""


def chosen_ids(selection: Selection, *, disruptive: bool) -> list[str]:
    """What is to run: the user's choice, with what that needs and without what needs a skipped one."""

    def with_needs(id: str) -> set[str]:
        return {id}.union(*map(with_needs, STEPS[id].needs))

    probes = {scenario.id for scenario in probing.PROBING}
    if not disruptive and (changing := (selection.only & probes) - selection.skipped):
        raise ConfigError(f"{some(sorted(changing))} would change the cluster; allow that with --disruptive")
    asked = [id for id in selection.only or STEPS if id != CLEAN_UP.id and (disruptive or id not in probes)]
    wanted = set[str]().union(*(needs for needs in map(with_needs, asked) if not needs & selection.skipped))
    if not wanted or (disruptive and probing.allocate.id not in wanted):
        raise ConfigError(f"--only and --skip leave no scenario to run{' that needs --disruptive' * disruptive}")
    return [id for id in STEPS if id in wanted]


class DeployedCheck:
    def __init__(
        self, cluster: Operator, settings: DeployedSettings, selection: Selection, report: Report, audience: Audience
    ) -> None:
        self._cluster, self._settings, self._selection = cluster, settings, selection
        self._report, self._audience = report, audience
        self._chosen = chosen_ids(selection, disruptive=settings.disruptive)
        self._workspace = Workspace(cluster, settings.node, settings.timeout)
        self._timeline = ProgressLog(audience.progress)

    async def run(self, *, dry: bool = False) -> None:
        """If it is cancelled, it first removes what it has made. With `dry`, it ends once it has said its plan."""
        began = time.monotonic()
        try:
            trial, plan = await self._prepare()
            if dry:
                return
            self._report.planned = len(self._listed(reading.READING))
            self._report.planned += len(self._listed(probing.PROBING)) + 1 if plan else 0
            for scenario in self._listed(reading.READING):
                await self._attempt(scenario, trial, trial)
            if plan:
                await self._disrupt(trial, plan)
            self._report.inconclusive = self._why_inconclusive(trial)
            self._report.complete = True
        finally:
            self._report.seconds = time.monotonic() - began

    async def _prepare(self) -> tuple[DeployedRun, ProbePlan | None]:
        settings, report, plan = self._settings, self._report, None
        survey = await take_survey(self._cluster, settings.node, dra=bool(settings.drivers or not settings.resources))
        if not survey.node.ready:
            raise KubeplugError(
                f"{settings.node} is not ready, so what it says of its devices is stale; mend that first"
            )
        resources, drivers = settings.resources, settings.drivers
        if not (resources or drivers):
            resources, drivers = sorted(survey.node.capacity), survey.drivers
        lines = ["read the Node, its pods, ResourceSlices and the DeviceClasses"]
        if settings.disruptive:
            restart = probing.restart.id in self._chosen
            plan = await make_plan(self._cluster, settings, survey, self._workspace, restart=restart)
            resources, drivers = ([], [plan.target.name]) if plan.target.is_dra else ([plan.target.name], [])
            lines += plan.describe(settings, self._workspace.name)
        else:
            lines.append("change nothing; probe pods and a restart take --disruptive")
            try:
                with suppress(api.Forbidden):
                    if leftover := await self._workspace.leftover():
                        lines.append(f"leave {leftover}. If that check is over, run: {settings.clean_up_command}")
            except ConfigError as error:
                lines.append(f"note that {error}")
        self._audience.announce(lines)
        report.resources, report.drivers = resources, drivers
        report.kubelet_version = survey.body["status"].get("nodeInfo", {}).get("kubeletVersion", "").removeprefix("v")
        return DeployedRun(self._cluster, settings, survey, resources, drivers, self._timeline), plan

    async def _disrupt(self, trial: DeployedRun, plan: ProbePlan) -> None:
        if plan.leftover:
            try:
                await self._workspace.remove(plan.leftover)
            except Verdict as verdict:
                raise KubeplugError(f"cannot remove what an earlier check has left: {verdict}") from verdict
        probes = Probes(self._cluster, self._settings, plan, self._workspace.name, self._timeline.note)
        run = Disruption(trial, plan, self._workspace, probes, has_second=plan.devices > 1)
        try:
            for scenario in self._listed(probing.PROBING):
                await self._attempt(scenario, run, trial)
        finally:
            if self._workspace.is_begun:
                await to_the_end(self._attempt(CLEAN_UP, run, trial))

    def _listed(self, scenarios: Sequence[Scenario[T]]) -> list[Scenario[T]]:
        only = self._selection.only
        return [scenario for scenario in scenarios if not only or scenario.id in only or scenario.id in self._chosen]

    async def _attempt(self, scenario: Scenario[T], subject: T, trial: DeployedRun) -> None:
        began, trial.recovery = time.monotonic(), None
        passed = {outcome.id for outcome in self._report.outcomes if outcome.result is Result.PASS}
        if scenario is not CLEAN_UP and scenario.id not in self._chosen:
            result, detail = Result.SKIP, "left out by --skip"
        elif missing := [needed for needed in scenario.needs if needed not in passed]:
            result, detail = Result.SKIP, f"{missing[0]} did not pass"
        else:
            self._audience.progress(scenario.id)
            try:
                result, detail = Result.PASS, await scenario.run(subject)
            except Verdict as verdict:
                result, detail = verdict.result, str(verdict)
            except KubeplugError as error:
                result, detail = Result.SKIP, f"{_NOT_LET}: {error}"
        outcome = ScenarioOutcome(
            scenario=scenario,
            result=result,
            seconds=time.monotonic() - began,
            detail=detail[:2000],
            recovery=trial.recovery,
            accepted=self._selection.accepts(scenario.id, result),
            log=None,
        )
        self._report.outcomes.append(outcome)
        if result is Result.FAIL:
            timeline = self._timeline.lines[-_TIMELINE_LINES:]
            self._report.outcomes[-1] = replace(outcome, timeline=timeline, log=await self._plugins_log(trial))

    async def _plugins_log(self, trial: DeployedRun) -> list[str] | None:
        """None if the pod is unknown, or its log cannot be had."""
        if not (named := self._settings.plugin_pod):
            return None
        with suppress(KubeplugError):
            # By its DaemonSet, since the pod may have been replaced.
            name = next((controller_of(pod).get("name") for pod in pods_named(trial.survey, *named)), None) or named[1]
            survey = await take_survey(self._cluster, self._settings.node, dra=False)
            for pod in (pods_named(survey, *named) or pods_named(survey, named[0], name))[:1]:
                logs = [
                    await self._cluster.log(
                        pod["metadata"]["name"], namespace=named[0], container=container["name"], last_lines=_LOG_LINES
                    )
                    for container in pod["spec"]["containers"]
                ]
                return [line[:600] for log in logs for line in log.splitlines()]
        return None

    def _why_inconclusive(self, trial: DeployedRun) -> str:
        """A run must have tried what it was asked to: each API that is checked, the probes and the restart."""
        outcomes = {outcome.id: outcome for outcome in self._report.outcomes}
        skipped = [outcome for outcome in outcomes.values() if outcome.result is Result.SKIP]
        essential = {probing.setup.id, probing.allocate.id, probing.restart.id}
        essential |= {reading.capacity.id} if trial.resources or not trial.drivers else set()
        essential |= {reading.slices.id} if trial.drivers else set()
        essential |= {reading.classes.id} if self._settings.classes else set()
        for outcome in skipped:
            follows_failure = any(
                outcomes[id].result is Result.FAIL and not outcomes[id].accepted for id in STEPS[outcome.id].needs
            )
            is_needed = outcome.id in essential or outcome.id in self._selection.only
            if (
                outcome.id in self._chosen
                and not follows_failure
                and (is_needed or outcome.detail.startswith(_NOT_LET))
            ):
                return f"{outcome.id} was not tried: {outcome.detail}"
        if len(skipped) == len(outcomes):
            return "nothing was tried: " + some((each.detail for each in skipped), separator="; ")
        return ""


async def remove_leftover(
    cluster: Operator, settings: DeployedSettings, announce: Callable[[Sequence[str]], None]
) -> str:
    """For `--clean-up`. Returns what it has done."""
    workspace = Workspace(cluster, settings.node, settings.timeout)
    await rights.require(cluster, rights.to_clean_up(workspace.name))
    if not (leftover := await workspace.leftover()):
        return f"No check has left anything for the node {settings.node}."
    announce([f"remove {leftover}, with its pods, its claims and its PriorityClass"])
    try:
        await workspace.remove(leftover)
    except Verdict as verdict:
        raise KubeplugError(f"{verdict}. {CLEAN_UP.fix}") from verdict
    return f"Removed the namespace {workspace.name}."
