"""Tests with and without the extra `cel`."""

import sys

import pytest

from kubeplug.scheduling import selectors

# On an older Python, a missing library is a failure.
needs_cel = pytest.mark.skipif(
    sys.version_info >= (3, 15) and not selectors.has_cel(), reason="cel-expr-python has no wheel for this Python"
)


def with_cel(*values):
    """One case of a parametrized test."""
    return pytest.param(*values, marks=needs_cel)


def without_cel(monkeypatch):
    monkeypatch.setattr(selectors, "_library_loads", lambda: False)
