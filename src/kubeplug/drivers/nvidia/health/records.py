"""Keeps each GPU's history in files until the next boot, so that no reload, restart or upgrade forgets an Xid.

A GPU's record is in `health.stateDirectory`, and the operator deletes it to clear the GPU. A copy in the driver's
state directory stands in for a record that could not be written, or that a reload has left in another directory.
"""

import asyncio
import logging
import stat
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import quote

import msgspec

from kubeplug import linux, make_directories, read_regular_file, write_atomically
from kubeplug.drivers.nvidia.hardware import Xid
from kubeplug.drivers.nvidia.health.policy import Fault, History

log = logging.getLogger(__name__)

SAVE_DELAY = 0.02


class _Record(msgspec.Struct):
    version: Literal[1]
    boot: str
    history: History


class _Copy(_Record):
    original: str | None
    """The path of the record, if that was written."""


Stored = TypeVar("Stored", bound=_Record)


class FaultRecords:
    """Reads and writes the files. Serving GPUs matters more than remembering them, so no record's fault raises."""

    def __init__(self, directory: Path, state_directory: Path | None = None, *, writes: bool = True) -> None:
        self._writes = writes
        self._directory = directory
        self._copies = state_directory and state_directory / "faults"
        self._known: dict[tuple[str, Xid], float] = {}
        """When each GPU last had each Xid, as far as the caller knows, so that a fault that is over stays over."""
        self._unsaved: dict[str, History] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._boot = linux.boot_id()

    def load(self) -> dict[str, History]:
        """Returns this boot's histories, by UUID."""
        histories = {}
        directories = filter(None, (self._directory, self._copies))
        names: set[str] = set()
        for directory in directories:
            with suppress(OSError):  # Each probe of a GPU looks for its record again.
                names.update(path.name for path in directory.glob("*.json"))
        for name in sorted(names):
            record, copy = self._read_both(name, logging.WARNING)
            for history in filter(None, (record, copy)):
                histories[history.gpu.uuid] = self._mark_known(history)
            if copy:
                self.save_soon(copy)
        return histories

    def missed_faults(self, uuid: str) -> list[Fault]:
        """Returns the faults that another instance or process has recorded since. Any thread may call it."""
        faults = (fault for history in self._read_both(_file_name(uuid)) if history for fault in history.faults)
        missed = (fault for fault in faults if fault.at > self._known.get((uuid, fault.xid), -1))
        return sorted(missed, key=lambda fault: fault.at)

    def catch_up(self, history: History) -> History:
        """Adds the missed faults to `history`. They then no longer count as missed."""
        return self._mark_known(self._with_missed_faults(history))

    def save_soon(self, history: History) -> None:
        """Writes after `SAVE_DELAY`, so that the kubelet hears first, and a storm of Xids costs few writes."""
        self._mark_known(history)
        if self._writes:
            self._unsaved[history.gpu.uuid] = history
            self._timer = self._timer or asyncio.get_running_loop().call_later(SAVE_DELAY, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        while self._unsaved:
            self._save(self._with_missed_faults(self._unsaved.popitem()[1]))

    def _with_missed_faults(self, history: History) -> History:
        for fault in self.missed_faults(history.gpu.uuid):
            history = history.after_xid(fault.xid, fault.at)
        return history

    def _mark_known(self, history: History) -> History:
        for fault in history.faults:
            key = history.gpu.uuid, fault.xid
            self._known[key] = max(fault.at, self._known.get(key, -1))
        return history

    def _read_both(self, name: str, level: int = logging.DEBUG) -> tuple[History | None, History | None]:
        """Returns the record's history, and the copy's unless it is a copy of that very record."""
        path = self._directory / name
        record = self._read(path, _Record, level)
        copy = self._read(self._copies / name, _Copy, logging.DEBUG) if self._copies else None
        return record.history if record else None, copy.history if copy and copy.original != str(path) else None

    def _read(self, path: Path, kind: type[Stored], level: int) -> Stored | None:
        try:
            record = msgspec.json.decode(read_regular_file(path), type=kind)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
            log.log(level, "%s is unreadable (%s), so that GPU's earlier Xids are forgotten", path, error)
            return None
        return record if record.boot == self._boot else None

    def _save(self, history: History) -> None:
        path = self._directory / _file_name(history.gpu.uuid)
        if error := _write(path, _Record(1, self._boot, history)):
            level = logging.WARNING if history.faults else logging.DEBUG
            log.log(level, "cannot write %s (%s), so its Xids may be lost; set health.stateDirectory", path, error)
        if self._copies:
            _write(self._copies / path.name, _Copy(1, self._boot, history, original=None if error else str(path)))


def _file_name(uuid: str) -> str:
    return f"{quote(uuid, safe='')}.json"


def _write(path: Path, record: _Record) -> OSError | None:
    """Returns the error, if there is one. A power cut ends the boot, so the file need not survive it."""
    try:
        with suppress(FileNotFoundError):
            if stat.S_ISREG(path.stat().st_mode):
                read_regular_file(path)  # One that cannot be read now may have Xids that we have not seen.
        make_directories(path.parent)
        write_atomically(path, msgspec.json.encode(record), mode=0o644, durable=False)
    except OSError as error:
        return error
    return None
