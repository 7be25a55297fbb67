"""Measures a revision and today's code in turns, and says which figures are worse beyond noise.

A benchmark takes part through its `turn(revision, run)`, which returns samples by measure; lower is better. A turn's
figure is their median. Each turn has fresh processes, and the side that goes first alternates, so that neither a lucky
process nor a drifting machine favours one side.
"""

import compileall
import importlib
import json
import random
import subprocess
import tempfile
import time
import traceback
from collections import defaultdict
from contextlib import ExitStack, redirect_stdout
from functools import cached_property
from pathlib import Path
from statistics import median

from benchmarks.report import number, percentile, print_table
from tests.cluster.harness import Cluster
from tests.support.revisions import TODAY, install

TOLERANCE = 1.03
"""Memory hardly varies, so without this a few pages would count as a change."""
_RESAMPLES = 2000


class Run:
    """What the turns share."""

    def __init__(self, stack, quick):
        self.quick, self._stack = quick, stack
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kp")))

    @cached_property
    def cluster(self):
        return self._stack.enter_context(Cluster.started())

    @staticmethod
    def evaluate(revision, benchmark, expression):
        """For code that is timed within a process: the value of `expression` in the revision's own benchmark."""
        script = f"from benchmarks.{benchmark} import *; import json; print(json.dumps({expression}))"
        return json.loads(subprocess.check_output([*revision.python, "-c", script], cwd=revision.tree))


def ratio(today, before):
    if not before:
        return float("inf") if today else 1
    return today / before


def noise(today, before):
    """The range that holds the ratio of the medians in 99% of resamplings of the turns."""
    chance = random.Random(0)

    def resampled(figures):
        return median(chance.choices(figures, k=len(figures)))

    ratios = [ratio(resampled(today), resampled(before)) for _ in range(_RESAMPLES)]
    return percentile(ratios, 0.005), percentile(ratios, 0.995)


def verdict(today, before):
    if float("inf") in today:
        return "WORSE"
    low, high = noise(today, before)
    return "WORSE" if low > TOLERANCE else "better" if high < 1 / TOLERANCE else ""


def _take_turns(turn, old, run, turns):
    """By measure, today's figures and the revision's. A plugin that did not recover took for ever."""
    figures = defaultdict(lambda: {TODAY: [], old: []})
    for count in range(turns):
        for revision in (old, TODAY) if count % 2 else (TODAY, old):
            with redirect_stdout(None):
                for measure, samples in turn(revision, run).items():
                    figures[measure][revision].append(median(samples) if samples else float("inf"))
    return {measure: (sides[TODAY], sides[old]) for measure, sides in figures.items()}


def _row(measure, today, before):
    if not before:  # The revision does not do what is measured.
        return [measure, number(median(today)), "-", "-", "-", ""]
    now, then = median(today), median(before)
    interval = "{:.2f} to {:.2f}".format(*noise(today, before))
    return [measure, number(now), number(then), f"{ratio(now, then):.2f}", interval, verdict(today, before)]


def compare(name, benchmarks, turns, quick):
    """Returns whether all ran, and no figure is worse."""
    started, worse, failed = time.monotonic(), [], []
    with ExitStack() as stack:
        run = Run(stack, quick)
        (tree := run.directory / "revision").mkdir()
        old = install(name, tree)
        for revision in TODAY, old:
            compileall.compile_dir(revision.tree / "src", quiet=1)
        for benchmark in benchmarks:
            print(f"\n== {benchmark}, at {time.monotonic() - started:.0f} s", flush=True)
            if turn := getattr(importlib.import_module(f"benchmarks.{benchmark}"), "turn", None):
                try:
                    rows = [_row(measure, *sides) for measure, sides in _take_turns(turn, old, run, turns).items()]
                except Exception:  # The other benchmarks are still worth their minutes.
                    traceback.print_exc()
                    failed.append(f"{benchmark} did not finish")
                    continue
                print_table([["measure", "today", name, "ratio", "with noise", ""], *rows])
                worse += [f"{benchmark}: {row[0]}" for row in rows if row[-1] == "WORSE"]
            elif quick:
                print("left out by --quick")
            elif not (old.tree / "benchmarks" / f"{benchmark}.py").exists():
                print(f"left out, since {name} does not have it")
            else:  # One pass takes minutes, so each side runs its own benchmark once, for the reader to compare.
                for label, revision in (name, old), ("today", TODAY):
                    print(f"-- {label}", flush=True)
                    command = *revision.python, "-m", f"benchmarks.{benchmark}"
                    if subprocess.run(command, cwd=revision.tree, check=False).returncode:
                        failed.append(f"{benchmark} of {label} did not finish")
    print(
        f"\n{len(worse)} worse than {name} beyond noise, in {time.monotonic() - started:.0f} s",
        *worse,
        *failed,
        sep="\n  ",
    )
    return not (worse or failed)
