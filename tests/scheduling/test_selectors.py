"""Selectors give Kubernetes' verdicts, with the extra `cel` and, as far as they are read at all, without it."""

import subprocess
import sys

import pytest

from kubeplug.scheduling import selectors
from kubeplug.scheduling.devices import PublishedDevice
from tests.scheduling.cases import DRIVER, OWN
from tests.scheduling.expressions import DEVICE, VERDICTS
from tests.support.cel import needs_cel, without_cel


def verdict(expression):
    try:
        selectors.check(expression)
        return selectors.first_unmet([expression], PublishedDevice(DRIVER, "pool", DEVICE, {})) is None
    except selectors.SelectorError as error:
        return str(error)


def agrees(found, expected):
    return expected in str(found) if isinstance(expected, str) else found is expected


@pytest.mark.parametrize(("expression", "expected"), VERDICTS.items(), ids=range(len(VERDICTS)))
@needs_cel
def test_the_verdict_is_that_of_kubernetes(expression, expected):
    assert agrees(verdict(expression), expected), verdict(expression)


def test_without_the_extra_a_selector_gets_the_same_verdict_or_names_the_extra(monkeypatch):
    without_cel(monkeypatch)
    read = {each: found for each in VERDICTS if "kubeplug[cel]" not in str(found := verdict(each))}
    wrong = [each for each, found in read.items() if not agrees(found, VERDICTS[each])]
    assert wrong == []
    assert {f"{OWN}.model == 'H100'", f"{OWN}.v == '1.10.0'", f"{OWN}.modle == 'A100'"} <= read.keys()
    assert verdict(f"device.driver == '{DRIVER}' &&\n {OWN}.from == \"a && b\" && {OWN}['on'] == true\n") is True
    assert "kubeplug[cel]" in verdict(f"{OWN}.index >= 2")


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        (f"{OWN}.modle == 1", f"the device has {OWN}.model"),
        (f"{OWN}.memory == 1", f"the device has device.capacity['{DRIVER}'].memory"),
        (f"{OWN}.v == '1.0.0'", "semver("),
        ("isIP('a')", "kubeplug lacks Kubernetes' function isIP"),
        ("true &&\n  nothing", "line 2, column 3"),
        ("(" * 100 + "true" + ")" * 100, "limit: 32"),
        ("lists.range(999).all(a, lists.range(999).all(b, true))", "budget exceeded"),
        ("'\udc80' == ''", "not valid UTF-8"),
    ],
    ids=range(8),
)
@needs_cel
def test_an_error_is_one_line_that_says_what_to_do(expression, advice):
    assert advice in verdict(expression)
    assert verdict(expression).isprintable()


@needs_cel
def test_cel_is_loaded_only_for_a_selector_and_never_by_the_plugin():
    program = """
import pkgutil, sys, importlib
import kubeplug.daemon, kubeplug.plugin, kubeplug.drivers, kubeplug.cli.main
for package in kubeplug.plugin, kubeplug.daemon:
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
print("kubeplug.scheduling" in sys.modules)
from kubeplug.drivers.simulated import Simulated
from kubeplug.testing import Request, SyncNode
with SyncNode() as node:
    node.serve(Simulated(count=2), "dra")
    for selectors in [], ["true"]:
        node.admit(Request(selectors=selectors))
        print("cel_expr_python" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert printed.stdout.split() == ["False", "False", "True"], printed.stderr


def test_an_extra_that_cannot_be_loaded_counts_as_missing(tmp_path):
    (tmp_path / "cel_expr_python.py").write_text("raise ImportError('libstdc++.so.6: cannot open it')")
    program = "from kubeplug.scheduling.selectors import check; check('device.driver == \"a\"'); check('1 < 2')"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False, cwd=tmp_path)
    assert "kubeplug[cel]" in printed.stderr.splitlines()[-1]
