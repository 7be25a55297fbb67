"""One guest serves all tests. For each `test_NAME.py` that is selected, it runs `scenarios/NAME.py`."""

import compileall
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TIMEOUT = 1500
"""For a loaded machine. Each wait in the guest ends long before."""


def pytest_itemcollected(item):
    if item.path.is_relative_to(HERE):
        item.add_marker(pytest.mark.kernel)
        item.add_marker(pytest.mark.timeout(TIMEOUT + 120))


def scenario_of(path):
    return path.stem.removeprefix("test_")


class Seen(dict):
    """What a scenario reported, by step."""

    def __missing__(self, step):
        pytest.fail(f"the guest did not reach the step {step!r}:\n{self.get('failure', {}).get('log')}", pytrace=False)


@pytest.fixture(scope="session")
def guest(request):
    names = sorted({scenario_of(item.path) for item in request.session.items if item.path.is_relative_to(HERE)})
    for directory in "src", "tests/kernel", "tests/support":  # The guest's CPU is slow, and its writes are lost.
        compileall.compile_dir(ROOT / directory, quiet=1)
    result = subprocess.run(
        [HERE / "guest", sys.executable, "-m", "tests.kernel.scenarios", *names],
        cwd=ROOT,
        env=os.environ | {"LAB_GUEST_TIMEOUT": str(TIMEOUT)},
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    print(result.stdout)
    assert result.returncode == 0, f"see the guest's log; a new machine needs {HERE / 'install'}"
    reports = {name: Seen() for name in names}
    for name, step, facts in map(json.loads, result.stdout.splitlines()):
        reports[name][step] = facts
    return reports


@pytest.fixture
def seen(guest, request):
    return guest[scenario_of(request.path)]
