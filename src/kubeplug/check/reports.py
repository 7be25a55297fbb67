"""A run's report, and its JSON and JUnit forms. Keys are only ever added."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from kubeplug.check.scenario import Result, ScenarioOutcome
from kubeplug.model.text import printable


@dataclass
class Report:
    """It grows during a run, so an interrupted one still has what was found."""

    command: Sequence[str]
    kubelet_version: str = ""
    resources: Sequence[str] = ()
    drivers: Sequence[str] = ()
    outcomes: list[ScenarioOutcome] = field(default_factory=list)
    planned: int = 0
    seconds: float = 0.0
    complete: bool = False
    inconclusive: str = ""
    """Why a run with no failure is still no success."""

    def failed(self, *, strict: bool = False) -> bool:
        bad = (Result.FAIL, Result.WARN) if strict else (Result.FAIL,)
        return any(outcome.result in bad and not outcome.accepted for outcome in self.outcomes)


def count_results(report: Report) -> dict[str, int]:
    counts = Counter(outcome.result for outcome in report.outcomes)
    return {result.value: counts[result] for result in Result}


def as_json(report: Report) -> dict[str, Any]:
    return {
        "command": list(report.command),
        "kubeletVersion": report.kubelet_version,
        "resources": list(report.resources),
        "drivers": list(report.drivers),
        "complete": report.complete,
        "inconclusive": report.inconclusive,
        "seconds": round(report.seconds, 3),
        "summary": count_results(report),
        "scenarios": [
            {
                "id": outcome.id,
                "result": outcome.result.value,
                "seconds": round(outcome.seconds, 3),
                "detail": outcome.detail,
                "recoverySeconds": None if outcome.recovery is None else round(outcome.recovery, 4),
                "accepted": outcome.accepted,
                "why": outcome.scenario.why,
                "fix": outcome.scenario.fix,
                "timeline": list(outcome.timeline),
                "log": list(outcome.log or ()),
            }
            for outcome in report.outcomes
        ],
    }


def as_junit(report: Report, *, strict: bool = False) -> bytes:
    """A test case fails exactly if it makes the command fail."""
    suite = ElementTree.Element("testsuite", name="kubeplug check", time=f"{report.seconds:.3f}")
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in ("command", shlex.join(report.command)), ("kubeletVersion", report.kubelet_version):
        ElementTree.SubElement(properties, "property", name=name, value=printable(value))
    for outcome in report.outcomes:
        case = _case(suite, outcome.id, outcome.seconds)
        message = printable(outcome.detail)
        if outcome.result is Result.SKIP:
            ElementTree.SubElement(case, "skipped", message=message)
        elif outcome.accepted:
            ElementTree.SubElement(case, "skipped", message=f"accepted {outcome.result}: {message}")
        elif outcome.result is Result.FAIL or (strict and outcome.result is Result.WARN):
            ElementTree.SubElement(case, "failure", message=message, type=outcome.result).text = _details(outcome)
            continue
        ElementTree.SubElement(case, "system-out").text = _details(outcome)
    if not report.complete:
        ElementTree.SubElement(_case(suite, "check.complete", 0), "error", message="the run was interrupted")
    if report.inconclusive:
        ElementTree.SubElement(_case(suite, "check.conclusive", 0), "error", message=printable(report.inconclusive))
    suite.set("tests", str(len(suite.findall("testcase"))))
    for attribute, tag in ("failures", "failure"), ("errors", "error"), ("skipped", "skipped"):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    document = ElementTree.Element("testsuites")
    document.append(suite)
    ElementTree.indent(document)
    return bytes(ElementTree.tostring(document, encoding="utf-8", xml_declaration=True)) + b"\n"


def _case(suite: ElementTree.Element, id: str, seconds: float) -> ElementTree.Element:
    classname = f"kubeplug.{id.partition('.')[0]}"
    return ElementTree.SubElement(suite, "testcase", classname=classname, name=id, time=f"{seconds:.3f}")


def explanation(outcome: ScenarioOutcome) -> list[str]:
    """What follows the detail of a failure or a warning."""
    scenario = outcome.scenario
    return [
        f"Why it matters: {scenario.why}",
        f"How to fix it: {scenario.fix}",
    ]


def evidence(outcome: ScenarioOutcome) -> list[str]:
    lines = ["Timeline:", *(f"  {line}" for line in outcome.timeline)]
    if outcome.log is not None:
        lines.append("The plugin's last log lines:" if outcome.log else "The plugin logged nothing.")
        lines += [f"  {line}" for line in outcome.log]
    return lines


def _details(outcome: ScenarioOutcome) -> str:
    lines = [f"{outcome.result}: {outcome.detail}"]
    if outcome.result in (Result.FAIL, Result.WARN):
        lines += explanation(outcome) + evidence(outcome)
    return "\n".join(map(printable, lines))
