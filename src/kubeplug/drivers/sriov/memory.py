"""What the host can no longer see of a function once its interface has moved into a pod."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec

from kubeplug import make_directories, read_regular_file, write_atomically
from kubeplug.linux import Unreadable, unless_absent

log = logging.getLogger(__name__)


class Rdma(msgspec.Struct, frozen=True):
    names: tuple[str, ...]
    nodes: tuple[str, ...]


class Seen(msgspec.Struct, frozen=True, omit_defaults=True):
    """A function, when its interface was last on the host."""

    identity: str
    """Its IDs and its driver. With others, the rest no longer holds."""
    link_type: str = ""
    pkey: str = ""
    rdma: Rdma | None = None


class _File(msgspec.Struct):
    version: Literal[1]
    functions: dict[str, Seen]


class Memory:
    """With no directory, it lasts as long as the process."""

    def __init__(self, directory: Path | None) -> None:
        self._path = directory and directory / "functions.json"
        self._warned: set[str] = set()
        self.functions: Mapping[str, Seen] = self._load(self._path) if self._path else {}
        self._stored: Mapping[str, Seen] = self.functions

    def replace(self, functions: Mapping[str, Seen]) -> None:
        self.functions = functions
        if self._path and functions != self._stored:
            try:
                make_directories(self._path.parent, 0o700)
                write_atomically(self._path, msgspec.json.encode(_File(1, dict(functions)), order="deterministic"))
                self._stored = functions
            except OSError as error:
                self._warn_once(f"cannot write {self._path} ({error.strerror})")

    def _load(self, path: Path) -> dict[str, Seen]:
        try:
            with (unreadable := Unreadable()):  # Out of descriptors, the scan fails and the file stays.
                content = unless_absent(read_regular_file, str(path))
                return {} if content is None else msgspec.json.decode(content, type=_File).functions
            self._warn_once(unreadable.take()[0])
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            self._warn_once(f"cannot read {path} ({error})")
        return {}

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s, so after a restart a function that is in a pod may be missing until that ends", problem)
