"""Evaluates device selectors: with the extra `cel` all of them, and without it the simplest."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Protocol, cast

from kubeplug.scheduling.devices import PublishedDevice
from kubeplug.scheduling.selectors.errors import CannotEvaluate, SelectorError

__all__ = ["CannotEvaluate", "SelectorError", "check", "first_unmet", "has_cel"]


class _Engine(Protocol):
    def check(self, expression: str) -> None: ...

    def first_unmet(self, expressions: Sequence[str], device: PublishedDevice) -> int | None: ...


def has_cel() -> bool:
    return _library_loads()


@cache
def _library_loads() -> bool:
    """Being installed is not enough, since it is a C++ library."""
    try:
        import_module("cel_expr_python.cel")
    except ImportError:
        return False
    return True


def check(expression: str) -> None:
    """Raises `SelectorError` for what an API server would refuse, or what cannot be evaluated here."""
    _engine(has_cel()).check(expression)


def first_unmet(expressions: Sequence[str], device: PublishedDevice) -> int | None:
    """The index of the first that rules the device out, or None if it meets them all. Raises `SelectorError`."""
    return _engine(has_cel()).first_unmet(expressions, device) if expressions else None


@cache
def _engine(with_cel: bool) -> _Engine:
    """Loaded on first use, so that a process with no selector to evaluate does not pay for it."""
    return cast(_Engine, import_module(f"{__name__}.{'engine' if with_cel else 'basic'}"))
