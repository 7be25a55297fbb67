"""Standard output and error."""

from io import TextIOWrapper
from typing import IO


def escape_unencodable(stream: IO[str]) -> None:
    """Makes the stream spell out the characters that the locale lacks, instead of raising."""
    if isinstance(stream, TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
