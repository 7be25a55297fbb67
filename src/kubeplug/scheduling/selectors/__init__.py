"""Evaluates device selectors: with the extra `cel` all of them, and without it the simplest."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Protocol, cast

from kubeplug.scheduling.devices import PublishedDevice
from kubeplug.scheduling.selectors.errors import CannotEvaluate, SelectorError

__all__ = ["CannotEvaluate", "SelectorError", "check", "first_unmet", "has_cel"]


_HAS_CEL = find_spec("cel_expr_python") is not None


class _Engine(Protocol):
    def check(self, expression: str) -> None: ...

    def first_unmet(self, expressions: Sequence[str], device: PublishedDevice) -> int | None: ...


def has_cel() -> bool:
    return _HAS_CEL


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
