"""What people see of `kubeplug check`. Progress goes to stderr, and the report to stdout."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from kubeplug.check.catalog import Selection
from kubeplug.check.reports import Report, count_results, evidence, explanation
from kubeplug.check.runner import Progress
from kubeplug.check.scenario import Result, Scenario, ScenarioOutcome, duration, some
from kubeplug.check.scenarios.start import START
from kubeplug.terminal.tables import make_console, plain, table

_STYLES = {Result.PASS: "green", Result.WARN: "yellow", Result.FAIL: "bold red", Result.SKIP: "dim"}


def print_scenarios(scenarios: Sequence[Scenario[Any]], output: str) -> None:
    if output == "json":
        click.echo(json.dumps({"scenarios": [{"id": s.id, "why": s.why, "fix": s.fix} for s in scenarios]}, indent=2))
        return
    rows = ([plain(one.id, "bold"), [one.why, plain(f"Fix: {one.fix}", "dim")]] for one in scenarios)
    grid = table(["SCENARIO", "WHY IT MATTERS"], rows)
    grid.columns[0].no_wrap = True
    make_console().print(grid)


@contextmanager
def showing_progress(report: Report) -> Iterator[Progress]:
    console = make_console(stderr=True)

    def line(doing: str) -> Text:
        position = f"[{len(report.outcomes) + 1}/{report.planned}] " if len(report.outcomes) < report.planned else ""
        return plain(position + doing)

    if not console.is_terminal:
        yield lambda doing: console.print(line(doing))
        return
    with console.status("") as status:
        yield lambda doing: status.update(line(doing) + "  " + (_summary(report) if report.outcomes else ""))


def print_report(report: Report, selection: Selection) -> None:
    console = make_console()
    served = [f"the device plugin for {some(report.resources)}"] if report.resources else []
    served += [f"the DRA driver {some(report.drivers)}"] if report.drivers else []
    if served:
        console.print(plain(f"Checked {' and '.join(served)}, as kubelet {report.kubelet_version}", "bold"), end="\n\n")
    for outcome in report.outcomes:
        if outcome.result is Result.FAIL and not outcome.accepted:
            _print_details(console, outcome, explanation(outcome) + evidence(outcome))
        elif outcome.result is Result.WARN and not outcome.accepted:
            _print_details(console, outcome, explanation(outcome))
    if rows := [_row(outcome) for outcome in report.outcomes if outcome.detail != f"{START.id} failed"]:
        grid = table(["SCENARIO", "RESULT", "RECOVERY", "DETAIL"], rows)
        for column in grid.columns[:3]:
            column.no_wrap = True
        grid.columns[2].justify = "right"
        console.print(grid, "")
    if stale := [one.id for one in report.outcomes if one.result is Result.PASS and one.id in selection.accepted]:
        console.print(plain(f"These pass, and need no --accept: {', '.join(stale)}"))
    ending = f" in {report.seconds:.1f} s" if report.complete else f"; interrupted after {report.seconds:.1f} s"
    console.print(_summary(report) + ending)
    if report.inconclusive:
        console.print(plain(f"INCONCLUSIVE: {report.inconclusive}", _STYLES[Result.FAIL]))


def _print_details(console: Console, outcome: ScenarioOutcome, lines: Sequence[str]) -> None:
    console.print(
        plain(f"{outcome.result.upper()} {outcome.id}", _STYLES[outcome.result]) + plain(f": {outcome.detail}")
    )
    for line in lines:
        console.print(plain(f"  {line}", "dim" if line.startswith(" ") else ""), soft_wrap=True)
    console.print()


def _row(outcome: ScenarioOutcome) -> list[object]:
    result = plain(outcome.result + (" (accepted)" if outcome.accepted else ""), _STYLES[outcome.result])
    return [outcome.id, result, "" if outcome.recovery is None else duration(outcome.recovery), outcome.detail]


def _summary(report: Report) -> Text:
    parts = [
        plain(f"{count} {result}", _STYLES[Result(result)]) for result, count in count_results(report).items() if count
    ]
    accepted = sum(outcome.accepted for outcome in report.outcomes)
    return Text(", ").join(parts or [plain("no results")]) + (f" ({accepted} accepted)" if accepted else "")
