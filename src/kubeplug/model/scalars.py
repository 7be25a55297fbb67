"""Reads what a person typed, in a file or a variable, as the type that a setting has."""

import math
import re
from contextlib import suppress
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

# The functions import msgspec themselves, since every pytest run imports `kubeplug` and must stay light.
if TYPE_CHECKING:
    from msgspec import inspect

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
INITIALS = {"t": True, "f": False}  # As Go programs, such as NVIDIA's plugin, read them.
_INTEGER = re.compile(r"[+-]?\d[\d_]{0,30}(\.0*)?|0x[0-9a-f]{1,16}|0o[0-7]{1,22}", re.ASCII | re.IGNORECASE)


def parse_value(text: str, annotation: Any) -> Any:
    """Reads text, such as a variable's, as the config file's values are read. `ValueError` says what was expected.

    `annotation` is `bool`, `int`, `float`, `str`, `Path`, a `Literal` or an enum, with any `msgspec.Meta`.
    """
    from msgspec import inspect

    return parse_as(text, inspect.type_info(annotation))


def parse_as(text: str, kind: "inspect.Type", description: str = "") -> object:
    """Does `parse_value` for an inspected type. `description` says in words what a pattern wants."""
    from msgspec import inspect

    match kind:
        case inspect.Metadata():
            return parse_as(text, kind.type, (kind.extra_json_schema or {}).get("description", ""))
        case inspect.BoolType():
            if (truth := (BOOLEANS | INITIALS).get(text.strip().lower())) is None:
                raise ValueError("expected true or false")
            return truth
        case inspect.IntType():
            return _within_bounds(_integer(text.strip()), kind)
        case inspect.FloatType():
            return _within_bounds(_float(text), kind)
        case inspect.LiteralType():
            return _choice(text, {str(value): value for value in kind.values})
        case inspect.EnumType():
            return _choice(text, {str(member.value): member for member in kind.cls.__members__.values()})
        case inspect.StrType():
            return _text(text, kind, description)
        case inspect.CustomType() if issubclass(kind.cls, PurePath):
            return kind.cls(text)
    raise TypeError(f"options cannot have the type {kind}")


def _integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise ValueError("expected a whole number")
    if text[:2].lower() in ("0x", "0o"):
        return int(text, 0)
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise ValueError("expected a whole number with no thousands separator")
    return int(text.partition(".")[0].replace("_", ""))


def _float(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise ValueError("expected a number")


def _within_bounds(number: float, kind: "inspect.IntType | inspect.FloatType") -> float:
    if kind.ge is not None and number < kind.ge:
        raise ValueError(f"expected at least {kind.ge:,}")
    if kind.gt is not None and number <= kind.gt:
        raise ValueError(f"expected more than {kind.gt:,}")
    if kind.le is not None and number > kind.le:
        raise ValueError(f"expected at most {kind.le:,}")
    if kind.lt is not None and number >= kind.lt:
        raise ValueError(f"expected less than {kind.lt:,}")
    if kind.multiple_of and number % kind.multiple_of:
        raise ValueError(f"expected a multiple of {kind.multiple_of}")
    return number


def _choice(text: str, choices: dict[str, object]) -> object:
    matches = [text] if text in choices else [name for name in choices if name.lower() == text.strip().lower()]
    if len(matches) != 1:
        raise ValueError(f"expected one of {', '.join(choices)}")
    return choices[matches[0]]


def _text(text: str, kind: "inspect.StrType", description: str) -> str:
    if kind.min_length is not None and len(text) < kind.min_length:
        raise ValueError(f"expected text of at least {kind.min_length} characters")
    if kind.max_length is not None and len(text) > kind.max_length:
        raise ValueError(f"expected text of at most {kind.max_length} characters")
    if kind.pattern and not re.search(kind.pattern, text):
        raise ValueError("expected " + (description or f"text that matches {kind.pattern}"))
    return text
