"""Words messages: text from devices, files and peers is kept short, and never acts on a terminal or a log."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out line breaks, escape codes and other control characters."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_some(names: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """Lists the first few of what may be thousands, as in `a, b and 3 more`."""
    more = len(names) - most
    return separator.join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def truncated(text: str, most_bytes: int) -> str:
    """Makes valid UTF-8 of at most `most_bytes`, cut between characters."""
    encoded = text.encode(errors="replace")
    if len(encoded) > most_bytes:
        return encoded[: most_bytes - len("...")].decode(errors="ignore") + "..."
    return encoded.decode()
