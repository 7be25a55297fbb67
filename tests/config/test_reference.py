"""The reference has each key that the loader reads, no other, and the right defaults."""

import re
from pathlib import Path

import pytest
from msgspec import NODEFAULT, inspect

from kubeplug import parse_value
from kubeplug.config.drivers import BUILT_IN, find_driver_class
from kubeplug.config.keys import Record, bare, fold
from kubeplug.config.settings import ConfigFile

PAGE = (Path(__file__).parents[2] / "docs/reference.md").read_text()
SECTIONS = dict(re.findall(r"^##+ ([^\n]+)\n(.*?)(?=^##|\Z)", PAGE, re.DOTALL | re.MULTILINE))
CLASSES = {name: find_driver_class(name) for name in BUILT_IN}
TYPES = {
    "Top level": ConfigFile,
    **{name: cls.Options for name, cls in CLASSES.items()},
    **{f"For {name}": cls.ClaimParameters for name, cls in CLASSES.items() if cls.ClaimParameters},
}


def documented(heading):
    """Maps each key in the section's tables to its default, where the table has one in backticks."""
    keys = {}
    for prefix, header, rows in re.findall(
        r"^\| Key(?: of `(.*?)`)? \|(.*)\n.*\n((?:\|.*\n)+)", SECTIONS[heading], re.M
    ):
        for names, second in re.findall(r"^\|(.*?)\|(.*?)\|", rows, re.MULTILINE):
            default = re.fullmatch(r" `([^`]*)` ", second) if header.startswith(" Default") else None
            for name in re.findall("`(.*?)`", names):
                keys[fold(f"{prefix}.{name}".lstrip("."))] = default and default[1]
    return keys


def fields_of(kind, prefix, seen):
    """Yields each key, its field, and whether it is a section. One that comes twice is described the first time."""
    kind = bare(kind)
    if isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from fields_of(member, prefix, seen)
    elif isinstance(kind, inspect.CollectionType):
        yield from fields_of(kind.item_type, prefix, seen)
    elif isinstance(kind, Record) and kind.cls not in seen:
        seen.add(kind.cls)
        for field in kind.fields:
            key = prefix + fold(field.encode_name)
            parts = list(fields_of(field.type, f"{key}.", seen))
            yield key, field, bool(parts)
            yield from parts


def known(heading):
    return list(fields_of(inspect.type_info(TYPES[heading]), "", set()))


@pytest.mark.parametrize("heading", TYPES)
def test_a_section_has_the_keys_of_its_type(heading):
    own = documented(heading)
    shared = documented("GPU options") if "also has the [GPU options]" in SECTIONS[heading] else {}
    assert [key for key, _, is_section in known(heading) if not is_section and key not in own | shared] == []
    assert own.keys() - {key for key, *_ in known(heading)} == set()


def test_the_gpu_options_exist():
    assert documented("GPU options").keys() <= {key for key, *_ in known("amd")}


@pytest.mark.parametrize("heading", TYPES)
def test_defaults(heading):
    shown = documented("GPU options") | documented(heading)
    for key, field, _ in known(heading):
        default = field.default[0] if isinstance(field.default, tuple) and field.default else field.default
        # An empty default stands for one that the driver works out.
        if shown.get(key) and default not in (None, "", NODEFAULT):
            kind = str if isinstance(default, str) else type(default)
            assert parse_value(shown[key], kind) == default, key
