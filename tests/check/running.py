"""Runs the checker in the test's own process."""

import sys
from pathlib import Path

from kubeplug.check.catalog import Selection
from kubeplug.check.reports import Report
from kubeplug.check.runner import run_check
from kubeplug.check.settings import CheckSettings, Timeouts

DEVICE_STUB = (sys.executable, str(Path(__file__).with_name("stub_device_plugin.py")), "{root}")
DRA_STUB = (sys.executable, str(Path(__file__).with_name("stub_dra_driver.py")), "{root}")

PATIENT = Timeouts(wait=30, start=30, slices=30, slow=10)
"""For a verdict that does not wait for a limit."""
BRIEF = Timeouts(wait=1, start=30, slices=1, slow=1)
"""For one that does. A loaded machine makes that verdict no less likely."""


async def check(*command, only=(), skip=(), timeouts=PATIENT, **settings):
    """The outcomes by ID."""
    report = Report(command := [str(word) for word in command])
    await run_check(
        CheckSettings(command=command, timeouts=timeouts, **settings), Selection.parse(only, skip), report, print
    )
    for outcome in report.outcomes:
        print(outcome.id, outcome.result, outcome.detail, *outcome.timeline, *outcome.log, sep="\n    ")
    return {outcome.id: outcome for outcome in report.outcomes}


def all_but_passes(outcomes):
    return {id: outcome.result.value for id, outcome in outcomes.items() if outcome.result != "pass"}
