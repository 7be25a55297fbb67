"""Without the extra `cel`: evaluates the part of CEL that selectors commonly use, and says so where it cannot.

That part is also Python, but for its operators' spelling, so Python parses it. Nothing is ever executed.
"""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kubeplug.model.quantity import parse_quantity
from kubeplug.scheduling.devices import PublishedDevice, is_same
from kubeplug.scheduling.selectors.errors import (
    VERSION_IN_CONSTANTS,
    VERSION_IS_NO_STRING,
    NeedsCel,
    SelectorError,
    no_such_key,
)

_Term = Callable[[PublishedDevice], Any]

_STRING = r"""(?:"[^"\\]*"|'[^'\\]*')"""
_EQUALITY = re.compile(
    # A class of ours first asks whether the attribute is there.
    rf"(?:\s*(?P<has>{_STRING}) in (?P<map>device\.attributes\[{_STRING}\]) &&(?= (?P=map)\[(?P=has)\]))?"
    rf"\s*device\.(?:driver(?=\s*==\s*[\"'])|attributes\[{_STRING}\](?:\.(?!(?:in|true|false|null)\b)\w+|\[{_STRING}\]))"
    rf"\s*==\s*(?:{_STRING}|(?P<number>-?(?:0|[1-9]\d{{0,18}}))|true|false)\s*(?:&&(?!\s*\Z)|\Z)",
    re.ASCII,
)
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|//[^\n]*|(?<=\])\.[A-Za-z_]\w*(?![\w(])|&&|\|\||!(?!=)""")
_SPELLING = {"&&": " and ", "||": " or ", "!": "~"}  # `~` binds as tightly as CEL's `!`.
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.NotEq: lambda left, right: not is_same(left, right),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: any(is_same(_hashable(item), each) for each in items),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity": parse_quantity,
    "startsWith": str.startswith,
    "endsWith": str.endswith,
    "contains": str.__contains__,
    "lowerAscii": str.lower,
    "upperAscii": str.upper,
    "compareTo": lambda left, right: (left > right) - (left < right),
    "isGreaterThan": operator.gt,
    "isLessThan": operator.lt,
}


class _Unsupported(Exception):
    pass


class _Mismatch(Exception):
    pass


@dataclass(frozen=True)
class _Version:
    """Never taken for a string."""

    text: str


def check(expression: str) -> None:
    """Passes only equalities. They are the part for which this module surely says what Kubernetes would."""
    position = 0
    while position < max(len(expression), 1):
        term = _EQUALITY.match(expression, position)
        if term is None or not -(2**63) <= int(term["number"] or 0) < 2**63:
            raise NeedsCel(expression)
        position = term.end()


def first_unmet(expressions: Sequence[str], device: PublishedDevice) -> int | None:
    for index, expression in enumerate(expressions):
        try:
            if not _combine(False, [_compile(expression)], device):
                return index
        except KeyError as error:
            raise SelectorError(expression, no_such_key(str(error.args[0]), device)) from None
        except _Mismatch as error:
            raise SelectorError(expression, str(error) or VERSION_IS_NO_STRING) from None
        except _Unsupported:
            raise NeedsCel(expression) from None
    return None


def _in_python(token: str) -> str:
    if token[0] == ".":  # An attribute may have the name of one of Python's keywords.
        return f"[{token[1:]!r}]"
    return "" if token[0] == "/" else _SPELLING.get(token, token)


def _equals(left: object, right: object) -> bool:
    if isinstance(left, _Version) and not isinstance(right, _Version):
        raise _Mismatch
    return is_same(left, right)


def _hashable(item: object) -> object:
    if isinstance(item, _Version):
        raise _Mismatch(VERSION_IN_CONSTANTS)
    return item


def _combine(decisive: bool, terms: Iterable[_Term], device: PublishedDevice) -> bool:
    """`||` or `&&`. In CEL one decisive term outweighs the errors of the others, wherever it stands."""
    failure: Exception | None = None
    for term in terms:
        try:
            if _boolean(term(device)) is decisive:
                return bool(decisive)
        except (KeyError, _Mismatch) as error:
            failure = failure or error
        except (_Unsupported, TypeError, ValueError, RecursionError):
            failure = _Unsupported()
    if failure:
        raise failure
    return not decisive


def _boolean(value: object) -> bool:
    """CEL takes nothing else for true or false."""
    if not isinstance(value, bool):
        raise _Unsupported
    return value


def _negate(value: object) -> bool:
    return not _boolean(value)


@lru_cache(1024)
def _compile(expression: str) -> _Term:
    source = _TOKEN.sub(lambda token: _in_python(token[0]), expression)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _term(ast.parse(f"({source})", mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return _unsupported


def _term(node: ast.expr) -> _Term:
    match node:
        case ast.Constant(value):
            return lambda _: value
        case ast.Name("true" | "false" as word):
            return lambda _: word == "true"
        case ast.List(items):
            terms = list(map(_term, items))
            return lambda device: [term(device) for term in terms]
        case ast.Attribute(ast.Name("device"), "driver"):
            return lambda device: device.driver
        case ast.Attribute(ast.Name("device"), "allowMultipleAllocations"):
            return lambda device: device.is_shareable
        case ast.Subscript(ast.Attribute(ast.Name("device"), "attributes" | "capacity" as part), ast.Constant(domain)):
            return lambda device: _in_domain(part, str(domain), device)
        case ast.Subscript(ast.Subscript() as owner, ast.Constant(str(name))):
            values = _term(owner)
            return lambda device: values(device)[name]
        case ast.Call(ast.Name("has"), [ast.Subscript(owner, ast.Constant(str(name)))]):
            values = _term(owner)
            return lambda device: name in values(device)
        case ast.Call(ast.Name(name), arguments) if name in _FUNCTIONS:
            return _call(_FUNCTIONS[name], arguments)
        case ast.Call(ast.Attribute(receiver, name), arguments) if name in _FUNCTIONS:
            return _call(_FUNCTIONS[name], [receiver, *arguments])
        case ast.Compare(left, [ast.Eq()], [right]):
            return _call(_equals, [left, right])
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
            return _call(_COMPARISONS[type(comparison)], [left, right])
        case ast.UnaryOp(ast.Invert() | ast.USub() as sign, operand):
            return _call(_negate if isinstance(sign, ast.Invert) else operator.neg, [operand])
        case ast.BoolOp(junction, operands):
            terms = list(map(_term, operands))
            return lambda device: _combine(isinstance(junction, ast.Or), terms, device)
    return _unsupported


def _call(function: Callable[..., Any], arguments: list[ast.expr]) -> _Term:
    terms = list(map(_term, arguments))
    return lambda device: function(*[term(device) for term in terms])


def _in_domain(part: str, domain: str, device: PublishedDevice) -> dict[str, object]:
    entries = {name: entry for own, name, entry in device.by_domain(part) if own == domain}
    if part == "capacity":
        return {name: parse_quantity(entry["value"]) for name, entry in entries.items()}
    return {
        name: _Version(value) if kind == "version" else value
        for name, entry in entries.items()
        for kind, value in entry.items()
    }


def _unsupported(_: PublishedDevice) -> Any:
    raise _Unsupported
