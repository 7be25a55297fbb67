"""Makes `schema.json` from the types that the loader reads. Run `python -m kubeplug.config.schema` to renew it."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from kubeplug.config.drivers import BUILT_IN, find_driver_class
from kubeplug.config.keys import RULES
from kubeplug.config.settings import HOST_DRIVER, NVIDIA_DRIVER, ConfigFile

SCHEMA_FILE = Path(__file__).with_name("schema.json")

Schema = dict[str, Any]


def render_schema() -> str:
    types = {name: find_driver_class(name).Options for name in BUILT_IN}
    (config_file, *references), components = msgspec.json.schema_components(
        [ConfigFile, *types.values()],
        schema_hook=lambda cls: {"type": "string"} if cls is Path else {"description": "Its driver gives the type."},
        ref_template="#/definitions/{name}",
    )
    options = dict(zip(types, references, strict=True))
    definitions = {name: _as_people_write(schema) for name, schema in components.items()}
    for name, rules in RULES.items():
        if rules.shorthand:
            definitions[name.partition(":")[2]]["type"] = ["object", "string"]
    host = definitions[types[HOST_DRIVER].__name__]["properties"]
    definitions[ConfigFile.__name__]["properties"] |= host | {"device": host["devices"]}
    definitions["DriverSection"]["allOf"] = [
        {
            "if": {"properties": {"use": {"const": name}}},
            "then": {"properties": {"options": {"anyOf": [reference, {"type": "null"}]}}},
        }
        for name, reference in options.items()
    ]
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "kubeplug's config file",
        "if": {"type": "object", "required": ["version"]},
        "then": options[NVIDIA_DRIVER],
        "else": config_file,
        "definitions": definitions,
    }
    return json.dumps(schema, indent=1) + "\n"


def _as_people_write(schema: Schema) -> Schema:
    """Lets one value stand for a list, and marks unknown keys. Only a scalar's default is worth showing."""
    if not isinstance(schema.get("default"), str | int | float):
        schema.pop("default", None)
    match schema:
        case {"anyOf": members}:
            return schema | {"anyOf": [_as_people_write(member) for member in members]}
        case {"properties": fields}:
            properties = {key: _as_people_write(field) for key, field in fields.items()}
            return schema | {"properties": properties, "patternProperties": {"^x-": {}}, "additionalProperties": False}
        case {"items": item}:
            item = _as_people_write(item)
            return {"anyOf": [schema | {"items": item}, item]}
        case {"type": "string"} if re.search(schema.get("pattern", ""), "0660"):
            # An editor types scalars as YAML does, so to it the USB ID 2838 is a number.
            return schema | {"type": ["string", "number"]}
    return schema


if __name__ == "__main__":
    SCHEMA_FILE.write_text(render_schema())
