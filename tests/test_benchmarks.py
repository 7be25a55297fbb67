"""The benchmarks still import, and a comparison tells a change from noise."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks.against import verdict
from tests.support.revisions import NoSuchRevision, install

NEVER = float("inf")


def test_every_benchmark_imports():
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name != "__main__":
            importlib.import_module(f"benchmarks.{module.name}")


@pytest.mark.parametrize(
    ("today", "before", "expected"),
    [
        ([12, 12.5, 12.2, 12.1], [10, 10.4, 10.1, 9.9], "WORSE"),
        ([10, 10.4, 10.1, 9.9], [12, 12.5, 12.2, 12.1], "better"),
        ([12, 9, 15, 11], [10, 13, 8, 10], ""),
        ([36.9] * 4, [36.7] * 4, ""),
        ([0] * 4, [0] * 4, ""),
        ([20] * 4, [0] * 4, "WORSE"),
        ([5, 5, 5, NEVER], [5] * 4, "WORSE"),
    ],
)
def test_only_a_change_beyond_noise_gets_a_verdict(today, before, expected):
    assert verdict(today, before) == expected


def test_a_revision_that_git_lacks_is_named(tmp_path):
    with pytest.raises(NoSuchRevision, match="no revision no-such-thing"):
        install("no-such-thing", tmp_path)
