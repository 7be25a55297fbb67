"""The functions that Kubernetes adds to CEL: for quantities, versions, lists and regular expressions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from cel_expr_python import cel  # type: ignore[import-untyped]

from kubeplug.scheduling.devices import is_same
from kubeplug.scheduling.selectors.values import BILLION, compare, quantity, release, semver
from kubeplug.wire.proto.cel_pb2 import Quantity, Semver

QUANTITY, SEMVER = cel.Type(Quantity.DESCRIPTOR.full_name), cel.Type(Semver.DESCRIPTOR.full_name)
FAIL = "kubeplugFail"
"""A function that fails with the given message, for where Kubernetes does and the library would not."""
INSERT = "kubeplugInsert"
"""The step of `transformMap` and `transformMapEntry`, which the library parses and cannot run."""

_BOOL, _INT, _DOUBLE, _STRING, _DYN = cel.Type.BOOL, cel.Type.INT, cel.Type.DOUBLE, cel.Type.STRING, cel.Type.DYN
_LIST, _MAP = cel.Type.List(_DYN), cel.Type.Map(_DYN, _DYN)
_SUMMABLE = _INT, cel.Type.UINT, _DOUBLE, cel.Type.DURATION
_ORDERED = *_SUMMABLE, _BOOL, _STRING, cel.Type.BYTES, cel.Type.TIMESTAMP
_MARK = "\uffff"  # Unicode keeps it out of text.


@dataclass(frozen=True)
class _Overload:
    name: str
    parameters: Sequence[cel.Type]
    result: cel.Type
    run: Callable[..., Any] | None
    """None if it is only declared, since another overload serves it: at run time all messages are of one kind."""
    is_member: bool = True


def functions(*, for_checking: bool) -> list[cel.FunctionDecl]:
    by_name: dict[str, list[cel.Overload]] = {}
    for index, each in enumerate(_overloads(for_checking)):
        more: dict[str, Any] = {} if for_checking else {"impl": each.run}
        if for_checking or each.run:
            overload = cel.Overload(f"kubernetes_{index}", each.result, each.parameters, each.is_member, **more)
            by_name.setdefault(each.name, []).append(overload)
    return [cel.FunctionDecl(name, overloads) for name, overloads in by_name.items()]


def _overloads(for_checking: bool) -> Iterator[_Overload]:
    yield _Overload(FAIL, [_STRING], _BOOL, _fail, is_member=False)
    yield _Overload(INSERT, [_MAP, _MAP], _MAP, _insert, is_member=False)
    yield _Overload(INSERT, [_MAP, _DYN, _DYN], _MAP, lambda own, key, item: _insert(own, {key: item}), is_member=False)
    yield _Overload("quantity", [_STRING], QUANTITY, quantity, is_member=False)
    yield _Overload("isQuantity", [_STRING], _BOOL, _succeeds(quantity), is_member=False)
    yield _Overload("sign", [QUANTITY], _INT, lambda own: compare(own, quantity("0")), is_member=False)
    yield _Overload("isInteger", [QUANTITY], _BOOL, _succeeds(_as_integer))
    yield _Overload("asInteger", [QUANTITY], _INT, _as_integer)
    yield _Overload("asApproximateFloat", [QUANTITY], _DOUBLE, lambda own: _billionths(own) / BILLION)
    for other in QUANTITY, _INT:
        yield _Overload("add", [QUANTITY, other], QUANTITY, lambda own, more: _sum(own, more, 1))
        yield _Overload("sub", [QUANTITY, other], QUANTITY, lambda own, less: _sum(own, less, -1))
    for parameters in [_STRING], [_STRING, _BOOL]:
        yield _Overload("semver", parameters, SEMVER, semver, is_member=False)
        yield _Overload("isSemver", parameters, _BOOL, _succeeds(semver), is_member=False)
    for index, name in enumerate(("major", "minor", "patch")):
        yield _Overload(name, [SEMVER], _INT, lambda own, index=index: _release(own)[index])
    for name, result, run in (
        ("compareTo", _INT, compare),
        ("isGreaterThan", _BOOL, lambda left, right: compare(left, right) > 0),
        ("isLessThan", _BOOL, lambda left, right: compare(left, right) < 0),
    ):
        yield _Overload(name, [QUANTITY, QUANTITY], result, run)
        yield _Overload(name, [SEMVER, SEMVER], result, None)

    for item in _ORDERED if for_checking else [_DYN]:  # At run time all lists are of one kind.
        yield _Overload("isSorted", [cel.Type.List(item)], _BOOL, lambda items: items == sorted(items))
        yield _Overload("min", [cel.Type.List(item)], item, min)
        yield _Overload("max", [cel.Type.List(item)], item, max)
    for item in _SUMMABLE if for_checking else [_DYN]:
        yield _Overload("sum", [cel.Type.List(item)], item, _total)
    yield _Overload("indexOf", [_LIST, _DYN], _INT, lambda items, item: min(_places(items, item), default=-1))
    yield _Overload("lastIndexOf", [_LIST, _DYN], _INT, lambda items, item: max(_places(items, item), default=-1))

    yield _Overload("find", [_STRING, _STRING], _STRING, lambda text, pattern: "".join(_find_all(text, pattern, 1)))
    yield _Overload("findAll", [_STRING, _STRING], cel.Type.List(_STRING), _find_all)
    yield _Overload("findAll", [_STRING, _STRING, _INT], cel.Type.List(_STRING), _find_all)

    # The library compares numbers of different types, but its checker does not know that.
    numbers = _INT, cel.Type.UINT, _DOUBLE
    for name in "_<_", "_<=_", "_>_", "_>=_":
        for pair in ([left, right] for left in numbers for right in numbers if left is not right):
            yield _Overload(name, pair, _BOOL, None, is_member=False)


def _fail(message: str) -> bool:
    raise TypeError(message)


def _insert(own: dict[object, object], more: dict[object, object]) -> dict[object, object]:
    for key in own.keys() & more.keys():
        raise ValueError(f"insert failed: key {key} already exists")
    return own | more


def _total(items: Sequence[Any]) -> object:
    total = sum(items[1:], items[0]) if items else 0
    if isinstance(total, int) and not -(2**63) <= total < 2**63:
        raise ValueError("integer overflow")
    return total


def _succeeds(function: Callable[..., object]) -> Callable[..., bool]:
    def succeeds(*arguments: object) -> bool:
        try:
            function(*arguments)
        except ValueError:
            return False
        return True

    return succeeds


def _billionths(value: object) -> int:
    if not isinstance(value, Quantity):
        raise TypeError("no such overload: a version is not a quantity")
    return int(value.billionths)


def _release(value: object) -> list[int]:
    if not isinstance(value, Semver):
        raise TypeError("no such overload: a quantity is not a version")
    return release(value)


def _as_integer(value: object) -> int:
    whole, rest = divmod(_billionths(value), BILLION)
    if rest or not -(2**63) <= whole < 2**63:
        raise ValueError("cannot convert value to integer")
    return whole


def _sum(own: object, other: object, sign: int) -> Quantity:
    amount = other * BILLION if isinstance(other, int) else _billionths(other)
    return Quantity(billionths=str(_billionths(own) + sign * amount))


def _places(items: Sequence[object], item: object) -> list[int]:
    return [at for at, each in enumerate(items) if is_same(each, item)]


def _find_all(text: str, pattern: str, most: int = -1) -> list[str]:
    """Has the library mark the matches, since Kubernetes' patterns are RE2's and not Python's."""
    marked = _marker().eval(data={"text": text, "pattern": pattern, "marked": rf"{_MARK}\0{_MARK}"})
    if marked.type() == cel.Type.ERROR:
        raise ValueError(marked.value())
    return str(marked.value()).split(_MARK)[1::2][: most if most >= 0 else None]


@cache
def _marker() -> cel.Expression:
    config = cel.NewEnvConfigFromYaml("extensions: [{name: optional}, {name: regex}]")
    variables = dict.fromkeys(("text", "pattern", "marked"), _STRING)
    return cel.NewEnv(config=config, variables=variables).compile("regex.replace(text, pattern, marked)")
