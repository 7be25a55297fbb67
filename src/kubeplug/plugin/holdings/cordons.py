"""The devices that an operator has taken out of service, in a file that every instance on the node reads."""

import asyncio
import logging
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

import msgspec

from kubeplug.errors import KubeplugError
from kubeplug.plugin.holdings.availability import Offered, overlap
from kubeplug.system.files import (
    NotRegularFile,
    Stamp,
    read_regular_file,
    stamp,
    unknown_stamp,
    write_atomically,
)
from kubeplug.system.stored import DAMAGE, Stored, format_of
from kubeplug.system.threads import in_daemon_thread

log = logging.getLogger(__name__)

FORMAT = 1


class Cordon(msgspec.Struct, frozen=True):
    resource: str
    id: str
    hardware: tuple[str, ...] = ()
    reason: str = ""

    def covers(self, offered: Offered, present: Set[tuple[str, str]]) -> bool:
        """Whether it is the device, under this ID or another. `present` has the cordoned devices that are offered.

        A node's path tells only once the ID is gone, since after a replug it may be another device's.
        """
        names = [name for name in self.hardware if not name.startswith("/") or (self.resource, self.id) not in present]
        return (self.resource, self.id) == (offered.resource, offered.device) or overlap(names, offered.hardware)

    @property
    def text(self) -> str:
        return f"it is cordoned: {self.reason}" if self.reason else "it is cordoned"


class _File(Stored):
    cordons: tuple[Cordon, ...] = ()


class Cordons:
    def __init__(self, path: Path) -> None:
        self.all: Sequence[Cordon] = ()
        self.problem: str | None = None
        """Why the file is not in use. It is then left alone, and what was last read of it stands."""
        self._path = path
        self._stamp: Stamp | None = None
        self._changing = asyncio.Lock()

    def read(self) -> bool:
        """Catches up with the file, and says whether it has changed."""
        if (present := stamp(self._path)) == self._stamp:
            return False
        before, self._stamp, self.problem = (self.all, self.problem), present, None
        try:
            content = read_regular_file(self._path) if present else msgspec.json.encode(_File(FORMAT))
            if (version := format_of(content)) > FORMAT:
                self.problem = f"a newer kubeplug wrote {self._path}, in format {version}; use that to change cordons"
            self.all = msgspec.json.decode(content, type=_File).cordons
        except (NotRegularFile, *DAMAGE) as error:
            self.problem = self.problem or f"{self._path} is unreadable ({error}); delete it, and cordon again"
        except OSError as error:
            self._stamp, self.problem = unknown_stamp(), f"cannot read {self._path}: {error.strerror}; still trying"
        if self.problem and self.problem != before[1]:
            log.error("%s", self.problem)
        return (self.all, self.problem) != before

    async def change(self, *, add: Iterable[Cordon] = (), remove: Sequence[Cordon] = ()) -> None:
        """Stores the change durably, or raises `KubeplugError`. Review the account after it."""
        async with self._changing:
            self.read()
            if self.problem:
                raise KubeplugError(self.problem)
            kept = {(each.resource, each.id): each for each in (*self.all, *add) if each not in remove}
            await in_daemon_thread(lambda: self._write(tuple(kept.values())), "kubeplug-cordons")
            self.read()
            if self.problem:
                raise KubeplugError(self.problem)

    def _write(self, cordons: tuple[Cordon, ...]) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            if cordons:
                write_atomically(self._path, msgspec.json.encode(_File(FORMAT, cordons)))
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            fix = "kubeplug needs --plugin-directory mounted writable, with room to spare"
            raise KubeplugError(f"cannot write {self._path}: {error.strerror}; {fix}") from error
