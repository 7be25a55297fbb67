"""Builds dataclasses and msgspec structs from a document, with errors that name the line and the key.

`msgspec.convert` cannot: it refuses `010`, `yes` and `FAST`, reads `1.000` as 1, and its errors give no fix.
A `ValueError` or `ConfigError` from `__post_init__` is reported at the record's place.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from msgspec import inspect

from kubeplug.config.document import YamlNode, join
from kubeplug.config.keys import Record, bare, fold, rules_of
from kubeplug.config.review import Review
from kubeplug.errors import ConfigError
from kubeplug.model.scalars import INITIALS, parse_as

T = TypeVar("T")

_COLLECTIONS: dict[type, type] = {inspect.ListType: list, inspect.SetType: set, inspect.FrozenSetType: frozenset}


class Unread:
    """A field's type for a section whose schema is known only later. No dataclass, or it would be a record."""

    def __init__(self, node: YamlNode, path: str) -> None:
        self.node = node
        self.path = path


def convert(node: YamlNode, schema: type[T], path: str = "") -> T:
    """Types a node as `schema`, or raises `ConfigError`. `path` is where the node stands in its document."""
    kind = inspect.type_info(schema)
    value: T = _value(node, kind, path, Review(kind, path))
    return value


def _value(node: YamlNode, annotated: inspect.Type, path: str, review: Review) -> Any:
    match kind := bare(annotated):
        case inspect.CustomType() if kind.cls is Unread:
            return Unread(node, path)
        case inspect.AnyType():
            return _free_form(node)
        case inspect.UnionType():
            return _union(node, kind, path, review)
        case inspect.StructType() | inspect.DataclassType():
            return _record(node, kind, path, review)
        case inspect.CollectionType():
            return _collection(node, kind, path, review)
        case inspect.DictType():
            values = {}
            for key, item in node.require_mapping(path).items():
                typed_key = _value(YamlNode(key, item.source, item.line), kind.key_type, path, review)
                values[typed_key] = _value(item, kind.value_type, join(path, key), review)
            return values
    if not isinstance(node.value, str):
        raise node.mismatch(path, "expected a single value")
    try:
        return parse_as(node.value, annotated)
    except ValueError as error:
        raise node.mismatch(path, str(error)) from None


def _union(node: YamlNode, kind: inspect.UnionType, path: str, review: Review) -> Any:
    """Tries the members from the likeliest on, and reports that one's error if none fits."""
    if node.value is None and kind.includes_none:
        return None
    members = [member for member in kind.types if not isinstance(member, inspect.NoneType)]
    if isinstance(node.value, dict) and len(tagged := [each for each in map(bare, members) if _tag_field(each)]) > 1:
        return _record(node, _tagged_member(node, tagged, path), path, review)
    members.sort(key=lambda member: _distance(node, bare(member)))
    errors = []
    for member in members if isinstance(node.value, str) else members[:1]:
        try:
            return _value(node, member, path, review)
        except ConfigError as error:
            errors.append(error)
    raise errors[0]


def _tag_field(kind: inspect.Type) -> str | None:
    return kind.tag_field if isinstance(kind, inspect.StructType) else None


def _tagged_member(node: YamlNode, members: Sequence[Any], path: str) -> Record:
    """Picks among tagged structs, which share their tag's key."""
    key, choices = members[0].tag_field, " or ".join(str(member.tag) for member in members)
    entries = node.require_mapping(path)
    if (tag := next((item for name, item in entries.items() if fold(name) == fold(key)), None)) is None:
        raise node.error(path, f"the key {key!r} is missing; set it to {choices}")
    given = tag.value.strip() if isinstance(tag.value, str) else None
    exact = [member for member in members if str(member.tag) == given]
    alike = exact or [member for member in members if given and str(member.tag).lower() == given.lower()]
    if len(alike) != 1:
        raise tag.mismatch(join(path, key), f"expected {choices}")
    chosen: Record = alike[0]
    return chosen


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
    if isinstance(kind, inspect.BoolType) and node.value.strip().lower() in INITIALS:
        return 5  # A letter is a switch only where it can be nothing else.
    return 2 if isinstance(kind, inspect.BoolType) and node.value.isdigit() else 1


def _collection(node: YamlNode, kind: inspect.CollectionType, path: str, review: Review) -> Any:
    # A dash whose item has been commented out leaves an empty one.
    items = [(index, item) for index, item in enumerate(node.as_list) if item.value is not None]
    if len(items) < (kind.min_length or 0):
        raise node.error(path, f"has {len(items)} entries; give at least {kind.min_length}")
    if kind.max_length is not None and len(items) > kind.max_length:
        raise node.error(path, f"has {len(items)} entries; give at most {kind.max_length}")
    values = [_value(item, kind.item_type, f"{path}[{index}]", review) for index, item in items]
    return _COLLECTIONS.get(type(kind), tuple)(values)


def _record(node: YamlNode, kind: Record, path: str, review: Review) -> Any:
    rules = rules_of(kind.cls)
    entries = {rules.shorthand: node} if rules.shorthand and isinstance(node.value, str) else node.require_mapping(path)
    fields = {fold(field.encode_name): field for field in kind.fields}
    fields |= {fold(alias): fields[fold(key)] for alias, key in rules.aliases.items()}
    spellings: dict[str, str] = {}
    values = {}
    for key, typed in entries.items():
        item = _trimmed(typed) if rules.trims else typed
        if (tag_field := _tag_field(kind)) and fold(key) == fold(tag_field):
            _tagged_member(node, [kind], path)
        elif (field := fields.get(fold(key))) is None:
            review.unknown_keys.report(key, item, kind, path)
        elif (earlier := spellings.setdefault(field.name, key)) != key:
            raise item.error(join(path, key), f"is the same key as {earlier!r}; keep one")
        elif item.value is not None:
            if rules.selects and item.value and all(each.value is None for each in item.as_list):
                item.refuse(join(path, key), "has only empty items, so it would match all; fill them in, or remove it")
            values[field.name] = _value(item, field.type, join(path, key), review)
        elif field.encode_name in rules.never_blank:
            raise item.error(join(path, key), "is empty; give it a value, or remove the key")
        elif field.encode_name in rules.wider_blank:
            review.warn(item, join(path, key), "is empty, so it restricts nothing; give it a value, or remove the key")
    for field in kind.fields:
        if field.required and field.name not in values:
            raise node.error(path, f"the key {field.encode_name!r} is missing or empty; add it")
    try:
        record = kind.cls(**values)
    except (ValueError, ConfigError) as error:
        raise node.error(path, str(error)) from error
    if rules.slips:
        review.report_slips(rules.slips, record, node, path)
    return record


def _trimmed(node: YamlNode) -> YamlNode:
    if isinstance(node.value, str) and (text := node.value.strip() or None) != node.value:
        return replace(node, value=text)
    return node


def _free_form(node: YamlNode) -> Any:
    """Makes plain data, in which only what JSON would write the same way stops being text."""
    if isinstance(node.value, list):
        return [_free_form(item) for item in node.value]
    if isinstance(node.value, dict):
        return {key: _free_form(item) for key, item in node.value.items()}
    if node.value is None or node.quoted:
        return node.value
    if node.value in ("true", "false"):
        return node.value == "true"
    return int(node.value) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", node.value) else node.value
