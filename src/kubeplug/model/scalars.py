"""Reads one scalar's text as the type that the schema asks for."""

import math
import re
from enum import Enum
from pathlib import PurePath

from msgspec import inspect

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_INTEGER = re.compile(r"[+-]?\d[\d_]{0,30}(\.0*)?|0x[0-9a-f]{1,16}|0o[0-7]{1,22}", re.ASCII | re.IGNORECASE)


def read_scalar(text: str, kind: inspect.Type, description: str = "") -> object:
    """Raises `ValueError` with what was expected. `description` says in words what a pattern wants."""
    match kind:
        case inspect.BoolType():
            if (truth := BOOLEANS.get(text.strip().lower())) is None:
                raise ValueError("true or false")
            return truth
        case inspect.IntType():
            return _within_bounds(_read_integer(text.strip()), kind)
        case inspect.FloatType():
            return _within_bounds(_read_float(text), kind)
        case inspect.LiteralType():
            return _read_choice(text, {str(value): value for value in kind.values})
        case inspect.EnumType():
            members: list[Enum] = list(kind.cls)
            return _read_choice(text, {str(member.value): member for member in members})
        case inspect.StrType():
            return _read_text(text, kind, description)
        case inspect.CustomType() if issubclass(kind.cls, PurePath):
            return kind.cls(text)
    raise TypeError(f"options cannot have the type {kind}")


def guess_scalar(text: str) -> object:
    """For a free-form section: only what JSON would write the same way stops being text."""
    if text in ("true", "false"):
        return text == "true"
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def _read_integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise ValueError("a whole number")
    if text[:2].lower() in ("0x", "0o"):
        return int(text, 0)
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise ValueError("a whole number with no thousands separator")
    return int(text.partition(".")[0].replace("_", ""))


def _read_float(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ValueError("a number")


def _within_bounds(number: float, kind: inspect.IntType | inspect.FloatType) -> float:
    if kind.ge is not None and number < kind.ge:
        raise ValueError(f"at least {kind.ge:,}")
    if kind.gt is not None and number <= kind.gt:
        raise ValueError(f"more than {kind.gt:,}")
    if kind.le is not None and number > kind.le:
        raise ValueError(f"at most {kind.le:,}")
    if kind.lt is not None and number >= kind.lt:
        raise ValueError(f"less than {kind.lt:,}")
    if kind.multiple_of and number % kind.multiple_of:
        raise ValueError(f"a multiple of {kind.multiple_of}")
    return number


def _read_choice(text: str, choices: dict[str, object]) -> object:
    matches = [text] if text in choices else [name for name in choices if name.lower() == text.strip().lower()]
    if len(matches) != 1:
        raise ValueError(f"one of {', '.join(choices)}")
    return choices[matches[0]]


def _read_text(text: str, kind: inspect.StrType, description: str) -> str:
    if kind.min_length is not None and len(text) < kind.min_length:
        raise ValueError(f"text of at least {kind.min_length} characters")
    if kind.max_length is not None and len(text) > kind.max_length:
        raise ValueError(f"text of at most {kind.max_length} characters")
    if kind.pattern and not re.search(kind.pattern, text):
        raise ValueError(description or f"text that matches {kind.pattern}")
    return text
