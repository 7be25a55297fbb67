"""Keeps the claims' records on disk, a file each, so that damage to one loses no other."""

import logging
import os
from contextlib import nullcontext, suppress
from pathlib import Path

import msgspec

from kubeplug.driver import Api
from kubeplug.errors import KubeplugError
from kubeplug.model.dra_names import dns_label
from kubeplug.plugin.dra.claims.checkpoint_format import FORMAT, ClaimRecord, PrepareResult
from kubeplug.plugin.holdings.availability import Holding
from kubeplug.plugin.holdings.offers import is_exclusive, node_paths
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.files import (
    NotRegularFile,
    make_directories,
    read_regular_file,
    stamp,
    sync_directory,
    write_atomically,
)
from kubeplug.system.stored import DAMAGE, format_of
from kubeplug.system.threads import in_daemon_thread
from kubeplug.system.watch import ChangedFiles

log = logging.getLogger(__name__)

_RECORD = ".json"
_RESULT = ".outcome"


class Checkpoint:
    """A copy in memory of the checkpoint's directory. Two instances share that during an update.

    Only `read` looks at the disk. Writes go to both.
    """

    def __init__(self, paths: KubeletPaths, driver: str) -> None:
        self.driver = driver
        self.directory = directory = paths.claims_directory(driver)
        self.preparing: set[str] = set()
        """The UIDs of the claims for which this process is running `prepare`."""
        self._paths = paths
        self._has_news = False
        self._holdings: dict[str, tuple[ClaimRecord, bool, list[Holding]]] = {}
        self._boot_id = ""
        self._changes = ChangedFiles(directory)
        self._in_step = False
        self._contents: dict[str, bytes] = {}
        """By file name, to spare decoding what has not changed."""
        self._records: dict[str, ClaimRecord] = {}
        self._results: dict[str, PrepareResult] = {}
        self._newer: dict[str, int] = {}
        """The formats of the files that a later release wrote, by file name."""
        self._unread: dict[str, str] = {}
        """Why files could not be read, by name. What was last read of them stands, and each `read` tries again."""

    def read(self) -> None:
        """Catches up with the files that have changed. Raises `OSError` if it cannot tell which there are."""
        names, in_step, self._in_step = self._changes.take(), self._in_step, False  # A read may yet fail.
        if names is None or not in_step:
            names = set(self._contents)
            with suppress(FileNotFoundError):
                names.update(os.listdir(self.directory))
        unread, self._unread = self._unread, {}
        for name in sorted(names | unread.keys()):
            try:
                if name.endswith((_RECORD, _RESULT)):
                    self._read_file(name)
            except OSError as error:
                self._unread[name] = f"cannot read the checkpoint {self.directory / name}: {error.strerror}"
                if name not in unread:
                    log.error("%s; its claim keeps its devices, and we keep trying", self._unread[name])
        self._boot_id = self._paths.boot_id()
        self._in_step = True

    def has_news(self) -> bool:
        """Reads, and says whether another instance has changed something since the last call."""
        with suppress(OSError):
            self.read()
        news, self._has_news = self._has_news, False
        return news

    def holdings(self) -> list[Holding]:
        """Returns the records as the account counts them."""
        known, self._holdings = self._holdings, {}
        for stem, record in self._records.items():
            in_use = self._is_in_use(stem, record)
            if not ((entry := known.get(stem)) and entry[0] is record and entry[1] == in_use):
                entry = record, in_use, self.holdings_of(record, in_use)
            self._holdings[stem] = entry
        return [holding for _, _, holdings in self._holdings.values() for holding in holdings]

    def is_in_use(self, record: ClaimRecord) -> bool:
        """Whether a container or a hook may be at its hardware: it is prepared, being prepared or being released.

        One whose prepare has failed is not. Two such, whose devices then swap, would wait for each other.
        """
        return self._is_in_use(dns_label(record.claim.uid), record)

    def _is_in_use(self, stem: str, record: ClaimRecord) -> bool:
        if record.claim.uid in self.preparing:
            return True
        if (result := self._results.get(stem)) is None or result.boot_id != self._boot_id:
            return False
        return not result.edits or all(request.name in result.edits for request in record.requests)

    def holdings_of(self, record: ClaimRecord, in_use: bool = True) -> list[Holding]:
        return [
            Holding(
                api=Api.DRA,
                plugin=self.driver,
                id=entry.name,
                driver=self.driver,
                resource=entry.device.resource,
                device=entry.device.id,
                replica_id=entry.replica_id,
                hardware=tuple(record.devices[entry.name].hardware),
                exclusive=is_exclusive(entry.device),
                pod=record.pod and f"{record.claim.namespace}/{record.pod}",
                claim=record.claim,
                nodes=node_paths(entry.device),
                common_nodes=tuple(record.devices[entry.name].common_nodes),
                follows=bool(record.devices[entry.name].hardware),
                boot_id=self._boot_id if in_use else "an earlier boot, or none",
            )
            for entry in record.entries(admin_access=False)
        ]

    @property
    def is_empty(self) -> bool:
        """Whether it is sure that no claim has a record."""
        return self._in_step and not self._records and not self._unread

    def records(self) -> list[ClaimRecord]:
        return list(self._records.values())

    def record(self, uid: str) -> ClaimRecord | None:
        return self._records.get(dns_label(uid))

    def result(self, uid: str) -> PrepareResult:
        """Returns what the hooks have given. That is nothing after a reboot, which has undone their work."""
        result = self._results.get(dns_label(uid))
        if result and result.boot_id == self._boot_id:
            return result
        # The kubelet may still name the extra entries. Their values are stale, so they start out blank.
        extra: dict[str, dict[str, str]] = {name: {} for name in result.extra_entries} if result else {}
        return PrepareResult(FORMAT, self._boot_id, {}, extra_entries=extra)

    def has_status(self, uid: str) -> bool:
        """Whether a hook has given the claim a status, in any boot."""
        return (result := self._results.get(dns_label(uid))) is not None and bool(result.status)

    def has_trace_of(self, uid: str) -> bool:
        """Whether the claim has a record on disk, even one that is unread, too new or set aside."""
        path = self.directory / (dns_label(uid) + _RECORD)
        return any(stamp(file) is not None for file in (path, f"{path}.damaged"))

    def extra_entries(self) -> set[str]:
        """Returns the extra CDI entries that any claim may name."""
        return {name for result in self._results.values() for name in result.extra_entries}

    def is_prepared(self, uid: str) -> bool:
        """Whether every request has been prepared in this boot."""
        record, edits = self.record(uid), self.result(uid).edits
        return record is not None and all(request.name in edits for request in record.requests)

    def in_use(self, namespace: str) -> list[tuple[ClaimRecord, PrepareResult]]:
        """Returns the namespace's claims whose hooks have given something in this boot."""
        found = ((self._records.get(stem), result) for stem, result in self._results.items())
        return [
            (r, result)
            for r, result in found
            if r and r.claim.namespace == namespace and result.boot_id == self._boot_id and result.edits
        ]

    def require_known_format(self, uid: str) -> None:
        """Raises if the claim's files are unread, or a later release's. What they have may be needed to release it."""
        for name in (dns_label(uid) + _RECORD, dns_label(uid) + _RESULT) if self._newer or self._unread else ():
            if name in self._unread:
                raise KubeplugError(self._unread[name])
            if name in self._newer:
                raise KubeplugError(self._newer_problem(name))

    @property
    def unknown_holdings(self) -> str | None:
        """Why no device can be granted: a claim is stored whose devices we cannot tell."""
        for name in *self._newer, *self._unread:
            if name.endswith(_RECORD) and name.removesuffix(_RECORD) not in self._records:
                return f"cannot tell which devices are free: {self._unread.get(name) or self._newer_problem(name)}"
        return None

    async def save_record(self, record: ClaimRecord, *, durable: bool) -> None:
        """One with state is always durable."""
        stem, content = dns_label(record.claim.uid), msgspec.json.encode(record)
        make_directories(self.directory, 0o700)
        await self._write(stem + _RECORD, content, durable=durable or bool(record.state))
        self._records[stem] = record

    async def save_result(self, uid: str, result: PrepareResult) -> None:
        stem = dns_label(uid)
        await self._write(stem + _RESULT, msgspec.json.encode(result), durable=bool(result.extra_entries))
        self._results[stem] = result

    async def void_result(self, uid: str) -> None:
        """Has the hooks run again, as after a reboot."""
        await self.save_result(uid, msgspec.structs.replace(self.result(uid), boot_id="none"))

    async def mark_releasing(self, uid: str) -> None:
        """Stores an empty result, so that every process counts the claim as in use until that is removed."""
        with suppress(OSError):  # A full disk must not keep a pod from ending.
            await self.save_result(uid, PrepareResult(FORMAT, self._boot_id, {}))

    async def _write(self, name: str, content: bytes, *, durable: bool) -> None:
        if durable:
            await in_daemon_thread(lambda: write_atomically(self.directory / name, content), "kubeplug-checkpoint")
        else:
            write_atomically(self.directory / name, content, durable=False)
        self._contents[name] = content

    def remove_result(self, uid: str) -> None:
        if (name := dns_label(uid) + _RESULT) in self._contents:
            (self.directory / name).unlink(missing_ok=True)
            self._forget(name)

    async def remove_record(self, uid: str) -> None:
        """Removes it durably. The kubelet will not ask again, so one that came back would hold its devices for ever."""
        with suppress(FileNotFoundError):
            (self.directory / (name := dns_label(uid) + _RECORD)).unlink()
            self._forget(name)
            await in_daemon_thread(lambda: sync_directory(self.directory), "kubeplug-checkpoint")

    def close(self) -> None:
        self._changes.close()

    def _read_file(self, name: str) -> None:
        try:
            content = read_regular_file(self.directory / name)
            if content != self._contents.get(name):
                self._has_news = True
                self._forget(name)
                self._decode(name, content)
                self._contents[name] = content
        except FileNotFoundError:
            self._has_news |= name in self._contents
            self._forget(name)
        except (NotRegularFile, *DAMAGE) as error:
            self._forget(name)
            self._set_aside(self.directory / name, error)

    def _decode(self, name: str, content: bytes) -> None:
        stem, suffix = os.path.splitext(name)
        if (version := format_of(content)) > FORMAT:
            self._newer[name] = version
            log.error("%s. Until then its claim keeps its devices", self._newer_problem(name))
        with suppress(msgspec.ValidationError) if version > FORMAT else nullcontext():
            if suffix == _RESULT:
                self._results[stem] = msgspec.json.decode(content, type=PrepareResult)
            # No unprepare would ever remove a copy that somebody has made under another name.
            elif stem == dns_label((record := msgspec.json.decode(content, type=ClaimRecord)).claim.uid):
                self._records[stem] = record

    def _forget(self, name: str) -> None:
        stem, suffix = os.path.splitext(name)
        (self._records if suffix == _RECORD else self._results).pop(stem, None)
        self._contents.pop(name, None)
        self._newer.pop(name, None)

    def _newer_problem(self, name: str) -> str:
        return (
            f"a newer kubeplug wrote {self.directory / name}, in format {self._newer[name]}; run that release again, "
            "or end the claim's pods, reset its devices by hand and delete the file"
        )

    def _set_aside(self, path: Path, error: Exception) -> None:
        with suppress(FileNotFoundError):
            if path.suffix == _RESULT and not path.is_dir():  # It is not synced, so a power cut can leave it empty.
                path.unlink()
                log.warning("%s is unreadable (%s), so its claim will be prepared afresh if asked for", path, error)
                return
            path.replace(f"{path}.damaged")
            log.error(
                "the checkpoint %s is unreadable (%s) and is set aside as %s.damaged. Its pod keeps its devices, but "
                "the driver's release will not run for them; reset them by hand if they need it",
                path,
                error,
                path,
            )
