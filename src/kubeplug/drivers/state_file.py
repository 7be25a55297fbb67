"""A JSON file in a driver's state directory, without which the driver goes on."""

import logging
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from kubeplug import make_directories, read_regular_file, write_atomically
from kubeplug.linux import Unreadable, unless_absent

log = logging.getLogger(__name__)

Content = TypeVar("Content", bound=msgspec.Struct)


class StateFile(Generic[Content]):
    """With no directory nothing is stored. Each problem is logged once, with its `consequence`."""

    def __init__(self, directory: Path | None, name: str, kind: type[Content], *, consequence: str) -> None:
        self._path = directory and directory / name
        self._kind, self._consequence = kind, consequence
        self._warned: set[str] = set()

    def load(self) -> Content | None:
        """Raises `OSError` if the process is out of descriptors, so that nothing new takes the stored one's place."""
        try:
            with (unreadable := Unreadable()):
                content = unless_absent(read_regular_file, str(self._path)) if self._path else None
                return None if content is None else msgspec.json.decode(content, type=self._kind)
            self._warn_once(f"{self._path} is unreadable ({unreadable.errors[0].strerror})")
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            self._warn_once(f"{self._path} is unreadable ({error})")
        return None

    def save(self, content: Content) -> bool:
        """Returns False if it has failed."""
        try:
            if self._path:
                make_directories(self._path.parent, 0o700)
                write_atomically(self._path, msgspec.json.encode(content, order="deterministic"))
        except OSError as error:
            self._warn_once(f"cannot write {self._path} ({error.strerror})")
            return False
        return True

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s, so %s", problem, self._consequence)
