"""Lines for an 80-column terminal. Whatever comes from the cluster is only ever text.

This does without rich, which takes seconds to lay out a table of 5,000 nodes.
"""

import sys
import textwrap
from collections.abc import Iterable
from unicodedata import east_asian_width

from kubeplug.model.text import printable
from kubeplug.system.streams import escape_unencodable

WIDTH = 80


def wrapped(text: str, first: str = "", hanging: str | None = None) -> str:
    """Breaks between words, and within a name only if it is longer than a line."""
    text = printable(text)
    width = WIDTH
    if not text.isascii():  # A wide character is counted twice, and a break may part it from its filler.
        text, width = "".join("\0" * (east_asian_width(char) in "WF") + char for char in text), WIDTH - 1
    elif len(first) + len(text) <= WIDTH:
        return first + text
    indent = " " * len(first) if hanging is None else hanging
    filled = textwrap.fill(text, width, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)
    return filled.replace("\0", "")


def print_lines(lines: Iterable[str]) -> None:
    escape_unencodable(sys.stdout)
    print("\n".join(lines))
