"""The devices that an operator has taken out of service, in a file that every instance on the node reads."""

import logging
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

import msgspec

from kubeplug.errors import KubeplugError
from kubeplug.plugin.holdings.availability import Offered, overlap
from kubeplug.system.files import Stamp, stamp, write_atomically

log = logging.getLogger(__name__)

FORMAT = 1


class Cordon(msgspec.Struct, frozen=True):
    resource: str
    id: str
    hardware: tuple[str, ...] = ()
    reason: str = ""

    def covers(self, offered: Offered, present: Set[tuple[str, str]]) -> bool:
        """Whether it is the device, under this ID or another. `present` has each offered resource and ID.

        A node's path tells only once the ID is gone, since after a replug it may be another device's.
        """
        names = [name for name in self.hardware if not name.startswith("/") or (self.resource, self.id) not in present]
        return (self.resource, self.id) == (offered.resource, offered.device) or overlap(names, offered.hardware)

    @property
    def text(self) -> str:
        return f"it is cordoned: {self.reason}" if self.reason else "it is cordoned"


class _Header(msgspec.Struct):
    version: int


class _File(_Header):
    cordons: tuple[Cordon, ...] = ()


class Cordons:
    def __init__(self, path: Path) -> None:
        self.all: Sequence[Cordon] = ()
        self.problem: str | None = None
        """Why the file is not in use. It is then left alone, and what was last read of it stands."""
        self._path = path
        self._stamp: Stamp | None = None

    def read(self) -> bool:
        """Catches up with the file, and says whether it has changed."""
        if (present := stamp(self._path)) == self._stamp:
            return False
        self._stamp, self.problem = present, None
        try:
            content = self._path.read_bytes() if present else msgspec.json.encode(_File(FORMAT))
            if (version := msgspec.json.decode(content, type=_Header).version) > FORMAT:
                self.problem = f"a newer kubeplug wrote {self._path}, in format {version}; use that to change cordons"
            self.all = msgspec.json.decode(content, type=_File).cordons
        except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
            self.problem = self.problem or f"{self._path} is unreadable ({error}); delete it, and cordon again"
        if self.problem:
            log.error("%s", self.problem)
        return True

    def change(self, *, add: Iterable[Cordon] = (), remove: Sequence[Cordon] = ()) -> None:
        """Stores the change durably, or raises `KubeplugError`."""
        self.read()
        if self.problem:
            raise KubeplugError(self.problem)
        kept = {(each.resource, each.id): each for each in (*self.all, *add) if each not in remove}
        try:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            if kept:
                write_atomically(self._path, msgspec.json.encode(_File(FORMAT, tuple(kept.values()))))
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            fix = "kubeplug needs --plugin-directory mounted writable, with room to spare"
            raise KubeplugError(f"cannot write {self._path}: {error.strerror}; {fix}") from error
        self.read()
