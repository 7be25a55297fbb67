"""Writes suggestions as a config file. What a device says of itself stays a comment or a quoted value."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import yaml

from kubeplug.model.device import Note
from kubeplug.model.text import printable, truncated

_LONGEST_COMMENT = 300
_HEADING = """\
# Suggested by `kubeplug suggest`. A pod can ask for all that is listed, so remove what none should have.
# `kubeplug devices --config FILE` shows what it finds.
"""
_NOTHING = """
# No device was found. These drivers are idle until their hardware arrives.
drivers: [intel, intel-npu, amd]
"""


class Quoted(str):
    """Text that YAML, or Helm, might otherwise read as a number."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


@dataclass(frozen=True)
class Suggestion:
    section: Literal["drivers", "devices"]
    comments: Sequence[str]
    entry: Mapping[str, object]
    """An item of that list."""


def render(findings: Sequence[Suggestion | Note]) -> str:
    suggestions = [found for found in findings if isinstance(found, Suggestion)]
    lines = [_HEADING]
    for section in "drivers", "devices":
        if items := [each for each in suggestions if each.section == section]:
            lines += [f"\n{section}:\n", *(line for each in items for line in _item(each))]
    if not suggestions:
        lines.append(_NOTHING)
    if notes := [found.text for found in findings if isinstance(found, Note)]:
        lines += ["\n# Left out:\n", *(_comment(f"- {note}") for note in notes)]
    return "".join(lines)


def _item(suggestion: Suggestion) -> Iterator[str]:
    yield from (f"  {_comment(text)}" for text in suggestion.comments)
    is_flat = all(isinstance(value, str) for value in suggestion.entry.values())
    style = False if is_flat else None
    text = yaml.dump([suggestion.entry], Dumper=_Dumper, default_flow_style=style, sort_keys=False, width=math.inf)
    yield from (f"  {line}\n" for line in text.splitlines())


def _comment(text: str) -> str:
    return f"# {truncated(printable(text), _LONGEST_COMMENT)}\n"
