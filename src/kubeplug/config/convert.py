"""Builds dataclasses and msgspec structs from a document, with errors that name the line and the key.

A record can tune this with class variables:

- `shorthand_key`: the field that a bare string stands for.
- `aliases`: other spellings of its keys. `synonyms` are not accepted, but the message names the right key.
- `trims = True`: text loses the white space around it, and empty text is as good as no key.
- `never_blank`: keys that must have a value if they are there at all.
- `lenient = True`: an unknown key is a warning, unless it resembles one of some record's
  `restricting_keys`, whose loss could expose more than was meant, or tries to leave devices out, as `exclude` does.
- `selects = True`: its keys narrow a match, so a key that resembles none is taken to restrict too.

Keys that start with `x-` are ignored, as a place for anchors.
A `ValueError` or `ConfigError` from `__post_init__` is reported at the record's place.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from msgspec import inspect

from kubeplug.config.document import YamlNode, document_from_data
from kubeplug.config.keys import Record, bare, description, fold, join, likely_intent
from kubeplug.errors import ConfigError
from kubeplug.model.scalars import BOOLEANS, guess_scalar, read_scalar

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_UNKNOWN_KEYS = 100

_REMARKS = ("comment", "description")
_EXCLUSIONS = ("exclu", "except", "deny", "blacklist", "blocklist")
_SWITCHES = {"enable": False, "enabled": False, "disable": True, "disabled": True}

_COLLECTIONS: dict[type, type] = {
    inspect.ListType: list,
    inspect.SetType: set,
    inspect.FrozenSetType: frozenset,
}


class Unread:
    """A field's type for a section whose schema is known only later. No dataclass, or it would be a record."""

    def __init__(self, node: YamlNode, path: str) -> None:
        self.node = node
        self.path = path


def convert(node: YamlNode, schema: type[T], path: str = "", *, neighbour: Callable[[], type] | None = None) -> T:
    """`path` is where `node` stands in its document. `neighbour` gives a schema whose keys may stray into this one."""
    kind = inspect.type_info(schema)
    value: T = _Converter(kind, path, neighbour).value(node, kind, path)
    return value


def convert_data(data: object, schema: type[T], source: str, path: str = "") -> T:
    """Types plain Python or JSON data as `convert` types a file. Errors start with `source`."""
    return convert(document_from_data(data, source), schema, path)


def error_at(node: YamlNode, path: str, problem: str) -> ConfigError:
    return ConfigError(": ".join(part for part in (node.place, path, problem) if part))


def _mismatch(node: YamlNode, path: str, expected: str) -> ConfigError:
    shapes = {list: "a list", dict: "a mapping", type(None): "nothing"}
    found = shapes.get(type(node.value)) or repr(str(node.value)[:80])
    return error_at(node, path, f"expected {expected}, found {found}")


class _Converter:
    def __init__(self, root: inspect.Type, root_path: str, neighbour: Callable[[], type] | None) -> None:
        self._root = root
        self._root_path = root_path
        self._neighbour = neighbour
        self._ignored: set[tuple[type, str]] = set()

    @cached_property
    def _everything(self) -> inspect.Type:
        return inspect.UnionType((self._root, inspect.type_info(self._neighbour()))) if self._neighbour else self._root

    def value(self, node: YamlNode, annotated: inspect.Type, path: str) -> Any:
        kind = bare(annotated)
        match kind:
            case inspect.CustomType() if kind.cls is Unread:
                return Unread(node, path)
            case inspect.AnyType():
                return _free_form(node)
            case inspect.UnionType():
                return self._union(node, kind, path)
            case inspect.StructType() | inspect.DataclassType():
                return self._record(node, kind, path)
            case inspect.CollectionType():
                return self._collection(node, kind, path)
            case inspect.DictType():
                return {
                    self.value(YamlNode(key, item.source, item.line), kind.key_type, path): self.value(
                        item, kind.value_type, join(path, key)
                    )
                    for key, item in _entries(node, path).items()
                }
        if not isinstance(node.value, str):
            raise _mismatch(node, path, "a single value")
        try:
            return read_scalar(node.value, kind, description(annotated))
        except ValueError as expected:
            raise _mismatch(node, path, str(expected)) from None

    def _union(self, node: YamlNode, kind: inspect.UnionType, path: str) -> Any:
        if node.value is None and kind.includes_none:
            return None
        members = [member for member in kind.types if not isinstance(member, inspect.NoneType)]
        first, *others = sorted(members, key=lambda member: _distance(node, bare(member)))
        try:
            return self.value(node, first, path)
        except ConfigError:
            for member in others if isinstance(node.value, str) else ():
                try:
                    return self.value(node, member, path)
                except ConfigError:
                    continue
            raise

    def _collection(self, node: YamlNode, kind: inspect.CollectionType, path: str) -> Any:
        items = node.value if isinstance(node.value, list) else [node]
        # A dash whose item has been commented out leaves an empty one.
        values = [
            self.value(item, kind.item_type, f"{path}[{index}]")
            for index, item in enumerate(items)
            if item.value is not None
        ]
        if len(values) < (kind.min_length or 0):
            raise error_at(node, path, f"has {len(values)} entries; give at least {kind.min_length}")
        if kind.max_length is not None and len(values) > kind.max_length:
            raise error_at(node, path, f"has {len(values)} entries; give at most {kind.max_length}")
        return _COLLECTIONS.get(type(kind), tuple)(values)

    def _record(self, node: YamlNode, kind: Record, path: str) -> Any:
        shorthand = getattr(kind.cls, "shorthand_key", None)
        entries = {shorthand: node} if shorthand and isinstance(node.value, str) else _entries(node, path)
        fields = {fold(field.encode_name): field for field in kind.fields}
        fields |= {fold(alias): fields[fold(key)] for alias, key in getattr(kind.cls, "aliases", {}).items()}
        spellings: dict[str, str] = {}
        values = {}
        for key, typed in entries.items():
            item = _trimmed(typed) if getattr(kind.cls, "trims", False) else typed
            if (field := fields.get(fold(key))) is None:
                self._unknown_key(key, item, kind, path)
            elif (earlier := spellings.setdefault(field.name, key)) != key:
                raise error_at(item, join(path, key), f"is the same key as {earlier!r}; keep one")
            elif item.value is not None:
                values[field.name] = self.value(item, field.type, join(path, key))
            elif field.encode_name in getattr(kind.cls, "never_blank", ()):
                raise error_at(item, join(path, key), "is empty; give it a value, or remove the key")
        for field in kind.fields:
            if field.required and field.name not in values:
                raise error_at(node, path, f"the key {field.encode_name!r} is missing or empty; add it")
        try:
            return kind.cls(**values)
        except (ValueError, ConfigError) as error:
            raise error_at(node, path, str(error)) from error

    def _unknown_key(self, key: str, item: YamlNode, kind: Record, path: str) -> None:
        holds_back = _holds_back(key, item)
        if key.startswith("x-") or ((kind.cls, key) in self._ignored and not holds_back):
            return
        place = join(path, key[:80])
        if len(self._ignored) >= MAX_UNKNOWN_KEYS:
            raise error_at(item, place, f"more than {MAX_UNKNOWN_KEYS} unknown keys; check that it is the right file")
        intent = likely_intent(key, kind, path, self._everything, self._root_path)
        if intent is None:
            known = ", ".join(field.encode_name for field in kind.fields)
            advice = f"the keys here are {known}" if known else "there are no keys here, so remove it"
        elif intent.path == join(path, intent.key):
            advice = f"did you mean {intent.key!r}?"
        else:
            advice = f"did you mean {intent.path}? Check its indentation"
        narrows = intent.restricts if intent else getattr(kind.cls, "selects", False) and fold(key) not in _REMARKS
        if narrows or holds_back or not getattr(kind.cls, "lenient", False):
            raise error_at(item, place, f"unknown key; {advice}")
        self._ignored.add((kind.cls, key))
        log.warning("%s", error_at(item, place, f"unknown key, ignored; {advice}"))


def _holds_back(key: str, item: YamlNode) -> bool:
    """Whether it reads like `exclude: /dev/sda` or `enabled: false`."""
    word, text = fold(key), item.value.strip() if isinstance(item.value, str) else ""
    if word in _SWITCHES:
        return BOOLEANS.get(text.lower()) is _SWITCHES[word]
    return word.startswith(_EXCLUSIONS) and bool(item.value)


def _trimmed(node: YamlNode) -> YamlNode:
    return replace(node, value=node.value.strip() or None) if isinstance(node.value, str) else node


def _entries(node: YamlNode, path: str) -> dict[str, YamlNode]:
    if node.value is None:
        return {}
    if not isinstance(node.value, dict):
        raise _mismatch(node, path, "a mapping of 'key: value' lines")
    return node.value


def _distance(node: YamlNode, kind: inspect.Type) -> int:
    """How far a union's member is from the node's shape. Plain text fits any scalar, so it comes late."""
    if isinstance(kind, inspect.CollectionType):
        return 0 if isinstance(node.value, list) else 3
    if isinstance(kind, Record | inspect.DictType):
        return 0 if isinstance(node.value, dict) else 4
    if not isinstance(node.value, str):
        return 5
    if isinstance(kind, inspect.StrType):
        return 0 if node.quoted else 2
    return 1 if not isinstance(kind, inspect.BoolType) or not node.value.isdigit() else 2


def _free_form(node: YamlNode) -> Any:
    if isinstance(node.value, list):
        return [_free_form(item) for item in node.value]
    if isinstance(node.value, dict):
        return {key: _free_form(item) for key, item in node.value.items()}
    return node.value if node.value is None or node.quoted else guess_scalar(node.value)
