"""JSON files that name their format's version. One in a later release's format is left alone."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from kubeplug.errors import KubeplugError, describe
from kubeplug.system.files import read_regular_file, write_atomically


class Stored(msgspec.Struct):
    version: int


S = TypeVar("S", bound=Stored)

DAMAGE = ValueError, msgspec.DecodeError, RecursionError
"""What decoding raises for damaged content."""


class NewerFormat(KubeplugError):
    def __init__(self, version: int) -> None:
        super().__init__(f"a newer kubeplug wrote it, in format {version}")
        self.version = version


def format_of(content: bytes) -> int:
    """Returns the version, whatever shape the rest has. Raises one of `DAMAGE`."""
    return msgspec.json.decode(content, type=Stored).version


def read_stored(path: Path, shape: type[S], version: int) -> S:
    """Raises `OSError`, or `KubeplugError` if the file is damaged or its format is later than `version`."""
    content = read_regular_file(path)
    try:
        if (found := format_of(content)) > version:
            raise NewerFormat(found)
        return msgspec.json.decode(content, type=shape)
    except DAMAGE as error:
        raise KubeplugError(describe(error)) from error


def store(path: Path, value: Stored) -> None:
    """Writes it unless the file has it already, or is newer. Makes its two private directories. Raises `OSError`."""
    content = msgspec.json.encode(value)
    if os.path.exists(path) and (read_regular_file(path) == content or _is_newer(path, value.version)):
        return
    for directory in path.parent.parent, path.parent:
        directory.mkdir(mode=0o700, exist_ok=True)
    write_atomically(path, content)


def _is_newer(path: Path, version: int) -> bool:
    try:
        read_stored(path, Stored, version)
    except KubeplugError as error:
        return isinstance(error, NewerFormat)
    return False
