"""Words messages: text from devices, files and peers is kept short, and never acts on a terminal or a log."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out line breaks, escape codes and other control characters."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def is_utf8(text: str) -> bool:
    """Whether JSON and protobuf can carry it. A name from the host may have bytes that they cannot."""
    return text == as_utf8(text)


def as_utf8(text: str) -> str:
    """Spells out the bytes of a host's name that are not UTF-8, as `printable` does, and changes nothing else."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_some(names: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """Lists the first few of what may be thousands, as in `a, b and 3 more`."""
    more = len(names) - most
    return separator.join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def truncated(text: str, most_bytes: int) -> str:
    """Makes valid UTF-8 of at most `most_bytes`, cut between characters."""
    encoded = as_utf8(text).encode()
    if len(encoded) > most_bytes:
        return encoded[: most_bytes - len("...")].decode(errors="ignore") + "..."
    return encoded.decode()


def excerpt(value: object, longest: int = 1000) -> str:
    """Makes a value short and printable: a plugin's names and errors may be megabytes long, or not even text."""
    text = str(value)
    return printable(text[:longest]) + ("..." if len(text) > longest else "")
