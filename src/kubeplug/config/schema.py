"""Makes `schema.json` from the types that the loader reads. Run `python -m kubeplug.config.schema` to renew it.

An editor types scalars as YAML does, so text fields also take numbers: to it, the USB ID 2838 is one.
"""

import json
import re
from enum import Enum
from pathlib import Path
from typing import Any

from msgspec import NODEFAULT, inspect

from kubeplug.config.classes import BUILT_IN, find_driver_class
from kubeplug.config.keys import Record, bare, description
from kubeplug.config.settings import HOST_DRIVER, NVIDIA_DRIVER, ConfigFile

SCHEMA_FILE = Path(__file__).with_name("schema.json")

Schema = dict[str, Any]

_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


def build_schema() -> Schema:
    definitions: dict[str, Schema] = {}
    options = {name: _schema(inspect.type_info(find_driver_class(name).Options), definitions) for name in BUILT_IN}
    ours = _schema(inspect.type_info(ConfigFile), definitions)
    host = definitions[find_driver_class(HOST_DRIVER).Options.__name__]["properties"]
    definitions[ConfigFile.__name__]["properties"] |= host | {"device": host["devices"]}
    definitions["DriverSection"]["allOf"] = [
        {"if": {"properties": {"use": {"const": name}}}, "then": {"properties": {"options": _or_blank(schema)}}}
        for name, schema in options.items()
    ]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "kubeplug's config file",
        "if": {"type": "object", "required": ["version"]},
        "then": options[NVIDIA_DRIVER],
        "else": ours,
        "definitions": definitions,
    }


def _or_blank(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _schema(annotated: inspect.Type, definitions: dict[str, Schema]) -> Schema:
    words = description(annotated)
    return _shape(bare(annotated), definitions) | ({"description": words} if words else {})


def _shape(kind: inspect.Type, definitions: dict[str, Schema]) -> Schema:
    match kind:
        case inspect.StructType() | inspect.DataclassType():
            return _record(kind, definitions)
        case inspect.UnionType():
            members = [_schema(member, definitions) for member in kind.types]
            return {} if {} in members else {"anyOf": members}
        case inspect.CollectionType():
            item = _schema(kind.item_type, definitions)
            return {"anyOf": [{"type": "array", "items": item, "minItems": kind.min_length or 0}, item]}
        case inspect.DictType():
            return {"type": "object", "additionalProperties": _schema(kind.value_type, definitions)}
        case inspect.IntType() | inspect.FloatType():
            bounds = {word: getattr(kind, name) for name, word in _BOUNDS.items() if getattr(kind, name) is not None}
            return {"type": "integer" if isinstance(kind, inspect.IntType) else "number"} | bounds
        case inspect.StrType():
            if kind.pattern and not re.search(kind.pattern, "0660"):
                return {"type": "string", "pattern": kind.pattern}
            return {"type": ["string", "number"]} | ({"pattern": kind.pattern} if kind.pattern else {})
        case inspect.LiteralType():
            return {"enum": list(kind.values)}
        case inspect.EnumType():
            choices: list[Enum] = list(kind.cls)
            return {"enum": [choice.value for choice in choices]}
        case inspect.BoolType():
            return {"type": "boolean"}
        case inspect.NoneType():
            return {"type": "null"}
        case inspect.CustomType() if issubclass(kind.cls, Path):
            return {"type": "string"}
    return {}


def _record(kind: Record, definitions: dict[str, Schema]) -> Schema:
    name = kind.cls.__name__
    if name not in definitions:
        summary = (kind.cls.__doc__ or name).strip().partition("\n")[0]
        definitions[name] = {} if summary.startswith(name) else {"description": summary}
        definitions[name] |= {
            "type": ["object", "string"] if hasattr(kind.cls, "shorthand_key") else "object",
            "properties": {field.encode_name: _field(field, definitions) for field in kind.fields},
            "required": [field.encode_name for field in kind.fields if field.required],
            "patternProperties": {"^x-": {}},
            "additionalProperties": False,
        }
    return {"$ref": f"#/definitions/{name}"}


def _field(field: inspect.Field, definitions: dict[str, Schema]) -> Schema:
    shown = field.default is not NODEFAULT and isinstance(field.default, str | int | float)
    return _schema(field.type, definitions) | ({"default": field.default} if shown else {})


def render_schema() -> str:
    return json.dumps(build_schema(), indent=1) + "\n"


if __name__ == "__main__":
    SCHEMA_FILE.write_text(render_schema())
