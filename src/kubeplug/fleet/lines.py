"""Lines for an 80-column terminal. Whatever comes from the cluster is only ever text.

This does without rich, which takes seconds to lay out a table of 5,000 nodes.
"""

import textwrap

from kubeplug.model.text import printable

WIDTH = 80


def wrapped(text: str, first: str = "", hanging: str | None = None) -> str:
    """Breaks between words, and within a name only if it is longer than a line."""
    text = printable(text)
    if len(first) + len(text) <= WIDTH:
        return first + text
    indent = " " * len(first) if hanging is None else hanging
    return textwrap.fill(text, WIDTH, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)
