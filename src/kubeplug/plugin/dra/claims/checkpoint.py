"""The claims' records, a file each, so that damage to one loses no other.

Two instances share the directory during an update, so every read looks for changes on the disk.
"""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kubeplug.model.dra_names import dns_label
from kubeplug.plugin.dra.claims.checkpoint_format import FORMAT, Outcome, Record
from kubeplug.system.files import write_atomically
from kubeplug.system.threads import in_daemon_thread
from kubeplug.system.watch import ChangedFiles

log = logging.getLogger(__name__)

T = TypeVar("T", Record, Outcome)

_RECORD_SUFFIX = ".json"
_OUTCOME_SUFFIX = ".outcome"


def _plain(value: object) -> object:
    """Drivers may use subclasses, such as `Version` and their own enums."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise NotImplementedError(f"cannot store {value!r}")


def _encode(content: Record | Outcome) -> bytes:
    return msgspec.json.encode(content, enc_hook=_plain)


class Checkpoint:
    def __init__(self, directory: Path, boot_id_file: Path) -> None:
        self.directory = directory
        self._boot_id_file = boot_id_file
        self._changes = ChangedFiles(directory)
        self._in_step = False
        self._decoded: dict[str, tuple[bytes, Any]] = {}
        self._records: dict[str, Record] = {}
        self._outcomes: dict[str, Outcome] = {}

    def boot_id(self) -> str:
        try:
            return self._boot_id_file.read_text().strip()
        except FileNotFoundError:
            return ""

    def records(self) -> list[Record]:
        self._catch_up()
        return list(self._records.values())

    def outcomes(self, namespace: str) -> list[tuple[Record, Outcome]]:
        """The namespace's claims whose hooks have given something in this boot."""
        self._catch_up()
        boot_id = self.boot_id()
        return [
            (record, outcome)
            for stem, outcome in self._outcomes.items()
            if outcome.boot_id == boot_id
            and (record := self._records.get(stem))
            and record.claim.namespace == namespace
        ]

    def record(self, uid: str) -> Record | None:
        return self._read(dns_label(uid) + _RECORD_SUFFIX, Record)

    def outcome(self, uid: str) -> Outcome:
        """Empty if it is from another boot, which has undone whatever the hooks did."""
        boot_id = self.boot_id()
        outcome = self._read(dns_label(uid) + _OUTCOME_SUFFIX, Outcome)
        return outcome if outcome and outcome.boot_id == boot_id else Outcome(FORMAT, boot_id, {})

    def prepared(self, uid: str) -> tuple[Record, Outcome] | None:
        """None unless every request has been prepared."""
        if record := self.record(uid):
            outcome = self.outcome(uid)
            if all(request.name in outcome.edits for request in record.requests):
                return record, outcome
        return None

    async def save_record(self, record: Record, *, durable: bool) -> None:
        path, content = self._path(record.claim.uid, _RECORD_SUFFIX), _encode(record)
        msgspec.json.decode(content, type=Record)  # What could not be read back could not be released.
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if durable:
            await in_daemon_thread(lambda: write_atomically(path, content), "kubeplug-checkpoint")
        else:
            write_atomically(path, content, durable=False)

    def save_outcome(self, uid: str, outcome: Outcome) -> None:
        write_atomically(self._path(uid, _OUTCOME_SUFFIX), _encode(outcome), durable=False)

    def remove_outcome(self, uid: str) -> None:
        self._path(uid, _OUTCOME_SUFFIX).unlink(missing_ok=True)

    async def remove_record(self, uid: str) -> None:
        """Durably: the kubelet will not ask again, so a record that came back would hold its devices for ever."""
        with suppress(FileNotFoundError):
            self._path(uid, _RECORD_SUFFIX).unlink()
            await in_daemon_thread(self._sync_directory, "kubeplug-checkpoint")

    def close(self) -> None:
        self._changes.close()

    def _sync_directory(self) -> None:
        descriptor = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _path(self, uid: str, suffix: str) -> Path:
        return self.directory / (dns_label(uid) + suffix)

    def _catch_up(self) -> None:
        names, in_step, self._in_step = self._changes.take(), self._in_step, False  # A read may yet fail.
        if names is None or not in_step:
            names, self._records, self._outcomes = set(self._decoded), {}, {}
            with suppress(FileNotFoundError):
                names.update(os.listdir(self.directory))
        for stem, suffix in map(os.path.splitext, sorted(names)):
            if suffix == _RECORD_SUFFIX:
                self._records.pop(stem, None)
                # No unprepare would ever remove a copy that somebody has made under another name.
                if (record := self._read(stem + suffix, Record)) and stem == dns_label(record.claim.uid):
                    self._records[stem] = record
            elif suffix == _OUTCOME_SUFFIX:
                self._outcomes.pop(stem, None)
                if outcome := self._read(stem + suffix, Outcome):
                    self._outcomes[stem] = outcome
        self._in_step = True

    def _read(self, name: str, kind: type[T]) -> T | None:
        path = f"{self.directory}/{name}"
        known = self._decoded.pop(name, None)
        try:
            with open(path, "rb") as file:
                content = file.read()
            found: T = known[1] if known and known[0] == content else _decode(content, kind)
        except FileNotFoundError:
            return None
        except (ValueError, IsADirectoryError, RecursionError) as error:
            self._set_aside(path, error, kind)
            return None
        self._decoded[name] = content, found
        return found

    def _set_aside(self, path: str, error: Exception, kind: type[T]) -> None:
        with suppress(FileNotFoundError):
            if kind is Outcome:  # It is not synced, so a power cut can leave it empty.
                os.unlink(path)
                log.warning("%s is unreadable (%s), so its claim will be prepared afresh if asked for", path, error)
                return
            os.replace(path, f"{path}.damaged")
            log.error(
                "the checkpoint %s is unreadable (%s) and is set aside as %s.damaged. Its pod keeps its devices, but "
                "the driver's release will not run for them; reset them by hand if they need it",
                path,
                error,
                path,
            )


class _Header(msgspec.Struct):
    version: int


def _decode(content: bytes, kind: type[T]) -> T:
    try:
        if (version := msgspec.json.decode(content, type=_Header).version) > FORMAT:
            raise ValueError(f"a newer kubeplug wrote it, in format {version}")
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
