"""Makes `schema.json` from the types that the loader reads. Run `python -m kubeplug.config.schema` to renew it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from kubeplug.config.drivers import BUILT_IN, find_driver_class
from kubeplug.config.keys import Record, bare, rules_of
from kubeplug.config.settings import DRIVERS_BY_LIST, HOST_DRIVER, NVIDIA_DRIVER, NVIDIA_KEYS, ConfigFile
from kubeplug.model.key_rules import KeyRules

SCHEMA_FILE = Path(__file__).with_name("schema.json")

Schema = dict[str, Any]

_NULL = {"type": "null"}
_WORD_BREAK = re.compile(r"[-_]|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
"""Twice in `nvidiaCTKPath`, and once in `allowIDs`."""


def render_schema() -> str:
    options = {name: find_driver_class(name).Options for name in BUILT_IN}
    sections = list(dict.fromkeys(cls for root in (ConfigFile, *options.values()) for cls in _sections(root)))
    references, components = msgspec.json.schema_components(
        sections,
        schema_hook=lambda cls: {"type": "string"} if cls is Path else {"description": "Its driver gives the type."},
        ref_template="#/definitions/{name}",
    )
    reference = dict(zip(sections, references, strict=True))
    name = {cls: each["$ref"].rpartition("/")[2] for cls, each in reference.items()}
    components[name[ConfigFile]]["properties"] |= components[name[options[HOST_DRIVER]]]["properties"]
    definitions = components | {
        name[cls]: _section(components[name[cls]], name[cls], rules_of(cls)) for cls in sections
    }
    definitions["DriverSection"]["properties"]["use"]["examples"] = list(BUILT_IN)
    definitions["DriverSection"]["allOf"] = [
        {
            "if": {"properties": {"use": {"const": driver}}},
            "then": {"properties": {"options": _with_null(reference[cls])}},
        }
        for driver, cls in options.items()
    ]

    # As in `read_config`, a top-level key marks another tool's file.
    marks = {NVIDIA_DRIVER: ["version", *NVIDIA_KEYS]} | {driver: [key] for key, driver in DRIVERS_BY_LIST.items()}
    formats: Schema = reference[ConfigFile]
    for driver, keys in marks.items():
        is_marked = {"type": "object", "anyOf": [{"required": [key]} for key in keys]}
        formats = {"if": is_marked, "then": reference[options[driver]], "else": formats}
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "kubeplug's config file"}
    return json.dumps(head | formats | {"definitions": definitions}, indent=1) + "\n"


def _sections(root: type) -> Iterator[type]:
    """Yields a section's class, and those of all sections below it."""
    pending = [inspect.type_info(root)]
    while pending:
        kind = bare(pending.pop(0))
        if isinstance(kind, inspect.UnionType):
            pending += kind.types
        elif isinstance(kind, inspect.CollectionType):
            pending.append(kind.item_type)
        elif isinstance(kind, Record):
            yield kind.cls
            pending += (field.type for field in kind.fields)


def _section(schema: Schema, name: str, rules: KeyRules) -> Schema:
    """Marks unknown keys. Other spellings are patterns, so that an editor accepts them and offers only one."""
    needs_value = {*schema.get("required", ()), *rules.never_blank, *rules.wider_blank}
    properties = {
        key: _with_null(_as_people_write(field), key not in needs_value) for key, field in schema["properties"].items()
    }
    properties |= {alias: properties[key] for alias, key in rules.aliases.items()}
    patterns = {
        f"^(?!{key}$){_any_spelling(key)}$": {"$ref": f"#/definitions/{name}/properties/{key}"}
        for key in properties
        if _WORD_BREAK.search(key)
    }
    return schema | {
        "type": ["object", "string"] if rules.shorthand else "object",
        "properties": properties,
        "patternProperties": {"^x-": {}, **patterns},
        "additionalProperties": False,
    }


def _any_spelling(key: str) -> str:
    """A pattern for the key's words in any case, joined by `-`, `_` or nothing. JSON Schema has no flag for case."""
    words = _WORD_BREAK.split(key)
    return "[-_]?".join("".join(f"[{letter.lower()}{letter.upper()}]" for letter in word) for word in words)


def _with_null(schema: Schema, is_allowed: bool = True) -> Schema:
    """A key with no value is as good as none, unless the section's rules say otherwise."""
    shown = {key: schema[key] for key in ("default", "description") if key in schema}
    members = schema.get("anyOf", [{key: value for key, value in schema.items() if key not in shown}])
    return shown | {"anyOf": [member for member in members if member != _NULL] + [_NULL] * is_allowed}


def _as_people_write(schema: Schema) -> Schema:
    """Lets one value stand for a list. Only a scalar's default is worth showing."""
    if not isinstance(schema.get("default"), str | int | float):
        schema.pop("default", None)
    match schema:
        case {"anyOf": members}:
            return schema | {"anyOf": [_as_people_write(member) for member in members]}
        case {"items": item}:
            item = _as_people_write(item)
            return {"anyOf": [schema | {"items": item}, item]}
        case {"type": "string"} if re.search(schema.get("pattern", ""), "0660"):
            # An editor types scalars as YAML does, so to it the USB ID 2838 is a number.
            return schema | {"type": ["string", "number"]}
    return schema


if __name__ == "__main__":
    SCHEMA_FILE.write_text(render_schema())
