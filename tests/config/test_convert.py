"""The options of any driver."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal

import pytest
from msgspec import Meta, inspect

from kubeplug import ConfigError, KeyRules, parse_value
from kubeplug.config.convert import convert
from kubeplug.config.document import parse_document
from kubeplug.config.keys import RULES


class Speed(Enum):
    FAST = "fast"


@dataclass
class Inner:
    depth: int = 0


@dataclass
class Options:
    serial: str = ""
    slot_count: Annotated[int, Meta(le=100)] = 0
    ratio: float = 0
    enabled: bool = False
    letter: bool | str = ""
    speed: Speed | None = None
    firmware: Path | None = None
    ports: list[int] = field(default_factory=list)
    cards: Literal["all"] | int | list[str] = "all"
    labels: dict[str, str] = field(default_factory=dict)
    extra: Any = None
    inner: Inner = field(default_factory=Inner)


def load(text):
    return convert(parse_document(text.encode(), "f"), Options, "options")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("serial: 00000001", {"serial": "00000001"}),
        ("serial: no", {"serial": "no"}),
        ("serial: 'null'", {"serial": "null"}),
        ("serial: null", {}),
        ("slotCount: 010", {"slot_count": 10}),
        ("slot-count: 0x10", {"slot_count": 16}),
        ("slot_count: 4.0", {"slot_count": 4}),
        ("ratio: 1e3", {"ratio": 1000}),
        ("enabled: 'On'", {"enabled": True}),
        ("enabled: T", {"enabled": True}),
        ("letter: f", {"letter": "f"}),
        ("speed: FAST", {"speed": Speed.FAST}),
        ("firmware: /a b", {"firmware": Path("/a b")}),
        ("ports: 80", {"ports": [80]}),
        ("cards: 2", {"cards": 2}),
        ("cards: [02]", {"cards": ["02"]}),
        ("cards: GPU-1", {"cards": ["GPU-1"]}),
        ("labels: {1.10: off}", {"labels": {"1.10": "off"}}),
        ("extra: [1, 0403, '1', true, no, ~]", {"extra": [1, "0403", "1", True, "no", None]}),
    ],
)
def test_the_type_decides_what_a_scalar_is(text, expected):
    assert load(text) == Options(**expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slot_count: 101", "f:1: options.slot_count: expected at most 100, found '101'"),
        ("slot_count: 1,5", "f:1: options.slot_count: expected a whole number, found '1,5'"),
        ("ratio: nan", "f:1: options.ratio: expected a number, found 'nan'"),
        ("enabled: maybe", "f:1: options.enabled: expected true or false, found 'maybe'"),
        ("ports:\n- 1\n- x", "f:3: options.ports[1]: expected a whole number, found 'x'"),
        ("enbled: true", "f:1: options.enbled: unknown key; did you mean 'enabled'?"),
        ("depth: 1", "f:1: options.depth: unknown key; did you mean options.inner.depth? Check its indentation"),
    ],
)
def test_an_error_names_the_line_the_key_and_the_fix(text, message):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert str(caught.value) == message


def test_a_driver_reads_a_variable_as_the_file_is_read():
    assert (parse_value("off", bool), parse_value("010", int), parse_value("0403", str)) == (False, 10, "0403")
    with pytest.raises(ValueError, match="expected at most 100"):
        parse_value("101", Annotated[int, Meta(le=100)])


@pytest.mark.parametrize("name", RULES)
def test_the_key_rules_name_classes_and_keys_that_exist(name):
    """A rule that a rename leaves behind would silently stop guarding its key."""
    cls, rules = resolve_name(name), RULES[name]
    assert name == f"{cls.__module__}:{cls.__qualname__}"
    keys = {field.encode_name for each in (cls, *cls.__subclasses__()) for field in inspect.type_info(each).fields}
    named = {rules.shorthand, *rules.aliases.values(), *rules.synonyms.values(), *rules.never_blank, *rules.restricting}
    assert {*named, *rules.wider_blank, rules.sized_by} - keys <= {None}
    assert not rules.slips or callable(resolve_name(rules.slips))


def test_a_selectors_list_of_nothing_but_blanks_is_refused_since_it_would_match_more():
    @dataclass
    class Selector:
        key_rules: ClassVar[KeyRules] = KeyRules(selects=True)
        names: tuple[str, ...] = ()

    def names(text):
        return convert(parse_document(text.encode(), "a.yaml"), Selector).names

    assert [names(f"names: {value}") for value in ("[a, null]", "[]", "null")] == [("a",), (), ()]
    for text in "names: [null]", "names:\n  - # eth0\n":
        with pytest.raises(ConfigError, match=r"a\.yaml:1: names: has only empty items"):
            names(text)
