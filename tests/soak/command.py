"""Runs the soak as its users do."""

import re
import subprocess
import sys
from pathlib import Path

from tests.soak.disk import can_make_namespace
from tests.soak.faults import DISK_KINDS, KINDS

CHECKOUT = Path(__file__).parents[2]


def soak(*arguments, directory, env=None):
    """Returns the exit status and the output. Its files go under `directory`."""
    command = ["env", f"TMPDIR={directory}", *(env or ()), sys.executable, "-m", "tests.soak", *map(str, arguments)]
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            output, _ = run.communicate()
        finally:
            run.terminate()  # Unlike a kill, it lets the soak end its own processes.
    return run.returncode, output


def skipping(kinds):
    return [word for kind in kinds for word in ("--skip", kind)]


def only(*kinds):
    return skipping(kind for kind in KINDS if kind not in kinds)


def possible_here():
    return [] if can_make_namespace() else skipping(DISK_KINDS)


def counts(output):
    rows = (line.split() for line in output.splitlines())
    return {row[1]: int(row[0].replace(",", "")) for row in rows if len(row) == 2 and row[1] in KINDS}


def checked(output):
    """How much there was to check, by what it is."""
    rows = re.findall(r"^ +([0-9,]+)  ((?:grants|restarts|checks) .*)$", output, re.MULTILINE)
    return {name: int(number.replace(",", "")) for number, name in rows}
