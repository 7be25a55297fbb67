"""Runs the chosen scenarios, one after another."""

import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kubeplug.check.catalog import SCENARIOS, Selection
from kubeplug.check.harness import Environment, Harness
from kubeplug.check.keeper import descendants
from kubeplug.check.reports import Report
from kubeplug.check.scenario import Fail, Result, Scenario, ScenarioOutcome, Skip, Verdict, some, timeline_lines
from kubeplug.check.scenarios.start import START, plugin_infos
from kubeplug.check.scenarios.whole_pods import PODS
from kubeplug.check.settings import CheckSettings
from kubeplug.cluster.api import NODES, RESOURCE_SLICES, ApiError, slices_of
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.text import excerpt
from kubeplug.node.controlplane.envtest import find_programs, private_api_server
from kubeplug.node.layout import STANDARD_ROOT, short_temporary_directory
from kubeplug.system.tasks import background
from kubeplug.wire.dra_methods import PLUGIN_TYPE

_LOG_LINES = 15
_KINDS = {"dp": "a device plugin", "dra": "a DRA driver"}
_INCIDENTAL = (START.id, "plugin.keeps-serving")
_FIRST_GRANT = {"dp": "dp.allocate-one", "dra": "dra.prepare"}


Progress = Callable[[str], None]
"""Told what begins now. By then the report has all that came before."""


async def run_check(settings: CheckSettings, selection: Selection, report: Report, progress: Progress) -> None:
    if settings.manifests and (not selection.lists(PODS, ()) or PODS.id in selection.skipped):
        raise ConfigError(f"--manifest is run by {PODS.id}, which --only or --skip leaves out; let it run")
    began = time.monotonic()
    try:
        async with AsyncExitStack() as stack:
            harness, start = await _first_start(stack, settings, progress)
            report.kubelet_version = harness.node.kubelet_version
            report.resources, report.drivers = list(harness.resources), list(harness.drivers)
            await _run_all(harness, start, selection, report, progress)
        report.complete = True
    finally:
        report.seconds = time.monotonic() - began


async def _first_start(
    stack: AsyncExitStack, settings: CheckSettings, progress: Progress
) -> tuple[Harness, ScenarioOutcome]:
    """Runs `plugin.start`, at first without an API server unless it asks for one, as that takes seconds to start."""
    # A socket's name that fits under /var/lib/kubelet must fit under our root.
    directory = stack.enter_context(short_temporary_directory("k", len(str(STANDARD_ROOT)) - len("/n")))
    environment = Environment(
        Path(directory, "n"), f"kubeplug-check-{secrets.token_hex(3)}", Path(directory, "no-api-server")
    )

    async def start_on(environment: Environment) -> tuple[Harness, ScenarioOutcome]:
        progress(START.id)
        harness = await stack.enter_async_context(aclosing(Harness(settings, environment)))
        await harness.reset()
        await stack.enter_async_context(background(harness.clock.run()))
        return harness, await _attempt(harness, START)

    if not (settings.kubeconfig or settings.uses("kubeconfig")):
        harness, outcome = await start_on(environment)
        if "dra" not in (kinds := _kinds(harness)):
            if kinds:
                return harness, outcome
            try:
                find_programs()
            except ConfigError as error:
                return harness, replace(outcome, detail=f"{outcome.detail}. If it is a DRA driver: {error}")
        await harness.aclose()
    progress("starting an API server" if settings.kubeconfig is None else "connecting to the API server")
    return await start_on(await stack.enter_async_context(_with_cluster(environment, settings.kubeconfig)))


@asynccontextmanager
async def _with_cluster(environment: Environment, kubeconfig: Path | None) -> AsyncIterator[Environment]:
    from kubeplug.cluster.http import connect

    async with AsyncExitStack() as stack:
        if kubeconfig is None:
            others = set(descendants(os.getpid()))
            kubeconfig = await stack.enter_async_context(private_api_server())
            environment = replace(environment, server_pids=set(descendants(os.getpid())) - others)
        cluster = await stack.enter_async_context(connect(kubeconfig))
        await cluster.list(RESOURCE_SLICES, fields=slices_of(environment.node_name))
        try:
            yield replace(environment, kubeconfig=kubeconfig.absolute(), cluster=cluster)
        finally:
            with suppress(ApiError):
                await cluster.delete_all(RESOURCE_SLICES, fields=slices_of(environment.node_name))
                await cluster.delete(NODES, environment.node_name)  # The node gives up on that if the server is slow.


def _kinds(harness: Harness) -> set[str]:
    types = {call.reply.type if call.reply else None for call in plugin_infos(harness)}
    dra = any(kind != "DevicePlugin" for kind in types) if harness.environment.cluster else PLUGIN_TYPE in types
    dp = harness.node.registrations or "DevicePlugin" in types
    return {kind for kind, found in (("dp", dp), ("dra", dra)) if found}


async def _run_all(
    harness: Harness, start: ScenarioOutcome, selection: Selection, report: Report, progress: Progress
) -> None:
    kinds, failed = _kinds(harness), harness.failed
    if start.result is not Result.FAIL:
        harness.settings.check_against(harness.resources, harness.drivers)

    def keep(outcome: ScenarioOutcome) -> None:
        report.outcomes.append(replace(outcome, accepted=selection.accepts(outcome.id, outcome.result)))
        if outcome.result is Result.FAIL:
            failed.add(outcome.id)

    chosen = [scenario for scenario in SCENARIOS if scenario is not START and selection.lists(scenario, kinds)]
    if start.result is Result.FAIL or selection.lists(START, kinds):
        keep(start)
    report.planned = len(report.outcomes) + len(chosen)
    for scenario in chosen:
        if reason := _reason_to_skip(scenario, selection, kinds, failed):
            keep(ScenarioOutcome(scenario=scenario, result=Result.SKIP, detail=reason))
        else:
            progress(scenario.id)
            keep(await _attempt(harness, scenario))
    if not report.failed():
        report.inconclusive = _why_inconclusive(report.outcomes, harness.settings, selection, kinds)
    progress("cleaning up")


def _why_inconclusive(
    outcomes: Sequence[ScenarioOutcome], settings: CheckSettings, selection: Selection, kinds: Collection[str]
) -> str:
    """A run says nothing if it only saw the plugin start, or if it meant to hand out a device and could not."""
    proper = [one for one in outcomes if one.id not in _INCIDENTAL]
    if proper and all(one.result is Result.SKIP for one in proper):
        return f"nothing was tried: {some((one.detail for one in proper), separator='; ')}"
    if settings.manifests and (pods := next(one for one in outcomes if one.id == PODS.id)).result is Result.SKIP:
        return f"the manifests were not tried: {pods.detail}"
    grants = [one for one in proper if one.id in {_FIRST_GRANT[kind] for kind in kinds} - selection.skipped]
    if grants and all(one.result is Result.SKIP for one in grants):
        return f"no device was handed out: {grants[0].detail}. To check the rest alone, use --skip {grants[0].id}"
    return ""


def _reason_to_skip(scenario: Scenario[Harness], selection: Selection, kinds: Collection[str], failed: set[str]) -> str:
    kind = scenario.id.partition(".")[0]
    if scenario.id in selection.skipped:
        return "left out by --skip"
    if START.id in failed and not (scenario.passive and kind in kinds):
        return f"{START.id} failed"
    if kind in _KINDS and kind not in kinds:
        return f"the plugin is not {_KINDS[kind]}"
    return next((f"{needed} failed" for needed in scenario.needs if needed in failed), "")


async def _attempt(harness: Harness, scenario: Scenario[Harness]) -> ScenarioOutcome:
    began, harness.recovery = time.monotonic(), None
    try:
        try:
            if not scenario.passive:
                await harness.ensure_serving()
                began = time.monotonic()
            result, detail = Result.PASS, await scenario.run(harness)
        except ApiError as error:
            harness.needs_reset = True
            raise Skip(f"the API server did not let it be tried: {error}") from error
        except ConfigError:
            raise
        except KubeplugError as error:  # A call failed, or the plugin has left the node.
            raise Fail(excerpt(error)) from error
    except Verdict as verdict:
        result, detail = verdict.result, str(verdict)
    seconds = time.monotonic() - began
    outcome = ScenarioOutcome(
        scenario=scenario, result=result, seconds=seconds, detail=detail, recovery=harness.recovery
    )
    harness.last_scenario = scenario.id
    # A scenario answers for the state in which it has left the plugin, so that no later one blames it twice.
    harness.needs_reset |= result is not Result.PASS and (harness.process.ended or bool(harness.missing()))
    if result in (Result.PASS, Result.SKIP):
        return outcome
    harness.needs_reset |= result is Result.FAIL
    timeline = timeline_lines(harness.node.timeline, 0.0 if scenario.passive else began)
    return replace(outcome, timeline=timeline, log=harness.process.output.lines(_LOG_LINES))
