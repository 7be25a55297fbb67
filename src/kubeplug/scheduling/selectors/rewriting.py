"""Adjusts a parsed selector, where Kubernetes' values behave unlike any that the library can be given."""

from collections.abc import Callable, Iterator
from itertools import count

from kubeplug.scheduling.selectors.errors import VERSION_IN_CONSTANTS, VERSION_IS_NO_STRING
from kubeplug.scheduling.selectors.library import FAIL, INSERT
from kubeplug.wire.proto.cel_pb2 import Envelope, Expr, Quantity, Semver

_FIELDS = ("driver", "attributes", "capacity", "allowMultipleAllocations")
_OWN_TYPES = f"[{Semver.DESCRIPTOR.full_name}, {Quantity.DESCRIPTOR.full_name}]"

# A domain that the device lacks is an empty map.
_DOMAIN = "FIRST[?SECOND].orValue({})"
_OPTIONAL_DOMAIN = f"optional.of({_DOMAIN})"
# A version or a quantity on the left of `==` fails beside another type. On the right, or with `!=`, it just differs.
_EQUALITY = (
    "cel.bind(kubeplugLeft, FIRST, cel.bind(kubeplugRight, SECOND, kubeplugLeft == kubeplugRight || "
    f"type(kubeplugLeft) in {_OWN_TYPES} && type(kubeplugLeft) != type(kubeplugRight) && "
    f"{FAIL}({VERSION_IS_NO_STRING!r})))"
)
# Kubernetes makes a set of a list of constants, in which a version cannot be looked up.
_MEMBERSHIP = (
    f"cel.bind(kubeplugLeft, FIRST, type(kubeplugLeft) == {Semver.DESCRIPTOR.full_name} "
    f"? {FAIL}({VERSION_IN_CONSTANTS!r}) : kubeplugLeft in SECOND)"
)
_ONLY_FOR_MAPS = {"_[_]": 0, "_[?_]": 0, "size": 0, "@in": 1}
"""With the place of the map among the arguments."""


def rewritten(parsed: bytes, parse: Callable[[str], bytes]) -> bytes:
    """Raises `ValueError` for what Kubernetes' checker refuses and the library's does not."""
    envelope = Envelope.FromString(parsed)
    _require_one_type(envelope.parsed.expr)
    _Rewriter(parse).visit(envelope.parsed.expr, {"device": "device"})
    numbers = count(1)
    for node in _descendants(envelope.parsed.expr):
        node.id = next(numbers)
    return envelope.SerializeToString()


def patterns(parsed: bytes) -> Iterator[str]:
    """The regular expressions that are written out."""
    for node in _descendants(Envelope.FromString(parsed).parsed.expr):
        if node.call.function in ("matches", "find", "findAll"):
            place = 0 if node.call.HasField("target") else 1
            yield from (each.constant.string for each in node.call.args[place : place + 1])


class _Rewriter:
    def __init__(self, parse: Callable[[str], bytes]) -> None:
        self._parse = parse

    def visit(self, node: Expr, names: dict[str, str]) -> None:
        """`names` says which variables stand for the `device`, and which for its `domains`."""
        if node.HasField("comprehension"):
            loop = node.comprehension
            inner = names | {loop.iter_var: "", loop.iter_var2: "", loop.accu_var: _meaning(loop.accu_init, names)}
            for index, child in enumerate(_children(node)):
                self.visit(child, names if index < 2 else inner)
            return
        _require_fields_of_device(node, names)
        owner = _meaning(node.select.operand if node.HasField("select") else next(iter(node.call.args), Expr()), names)
        for child in _children(node):
            self.visit(child, names)
        function = node.call.function
        if node.HasField("select") and owner == "domains":
            domain = Expr(constant={"string": node.select.field})
            self._replace(node, "true" if node.select.test_only else _DOMAIN, node.select.operand, domain)
        elif owner == "domains" and function in ("_[_]", "_[?_]", "_?._"):
            self._replace(node, _DOMAIN if function == "_[_]" else _OPTIONAL_DOMAIN, *node.call.args)
        elif function == "_==_" and not _is_plain(node.call.args[0], names):
            self._replace(node, _EQUALITY, *node.call.args)
        elif function == "@in" and not _is_plain(node.call.args[0], names) and _are_constants(node.call.args[1]):
            self._replace(node, _MEMBERSHIP, *node.call.args)
        elif function == "cel.@mapInsert":
            node.call.function = INSERT

    def _replace(self, node: Expr, template: str, first: Expr, second: Expr) -> None:
        new = Envelope.FromString(self._parse(template)).parsed.expr
        for each in list(_descendants(new)):
            if each.ident.name in ("FIRST", "SECOND"):
                each.CopyFrom(first if each.ident.name == "FIRST" else second)
        node.CopyFrom(new)


def _require_one_type(node: Expr) -> None:
    for parts, found in (
        ("items of a list", node.list.elements),
        ("keys of a map", [entry.key for entry in node.struct.entries]),
        ("values of a map", [entry.value for entry in node.struct.entries if entry.HasField("key")]),
    ):
        if len({each.constant.WhichOneof("kind") for each in found} - {None}) > 1:
            raise ValueError(f"the {parts} must be of one type")
    for child in _children(node) if node.call.function != "format" else ():
        _require_one_type(child)


def _require_fields_of_device(node: Expr, names: dict[str, str]) -> None:
    """To the library a device is a map, and to Kubernetes an object."""
    function, parts = node.call.function, _children(node)
    if function in _ONLY_FOR_MAPS and _meaning(parts[_ONLY_FOR_MAPS[function]], names) == "device":
        raise ValueError("a device is not a map; name a field, as in device.driver")
    field = parts[1].constant.string if function == "_?._" else node.select.field
    if field and field not in _FIELDS and _meaning(parts[0], names) == "device":
        raise ValueError(f"undefined field '{field}'; a device has {', '.join(_FIELDS)}")


def _are_constants(node: Expr) -> bool:
    return bool(node.list.elements) and all(each.HasField("constant") for each in node.list.elements)


def _meaning(node: Expr, names: dict[str, str]) -> str:
    if node.select.field in ("attributes", "capacity") and _meaning(node.select.operand, names) == "device":
        return "domains"
    return names.get(node.ident.name, "")


def _is_plain(node: Expr, names: dict[str, str]) -> bool:
    """Whether it is sure to be no version and no quantity, which saves the look at its type."""
    is_field = node.HasField("select") and _meaning(node.select.operand, names) == "device"
    return is_field or node.HasField("constant") or node.call.function in ("compareTo", "size")


def _children(node: Expr) -> list[Expr]:
    match node.WhichOneof("kind"):
        case "select":
            return [node.select.operand]
        case "call":
            return [*([node.call.target] if node.call.HasField("target") else []), *node.call.args]
        case "list":
            return list(node.list.elements)
        case "struct":
            return [getattr(e, part) for e in node.struct.entries for part in ("key", "value") if e.HasField(part)]
        case "comprehension":
            loop = node.comprehension
            return [loop.iter_range, loop.accu_init, loop.loop_condition, loop.loop_step, loop.result]
    return []


def _descendants(node: Expr) -> Iterator[Expr]:
    yield node
    for child in _children(node):
        yield from _descendants(child)
