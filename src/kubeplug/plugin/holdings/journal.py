"""Stores the grants of the device plugin API, a file for each resource, so that damage to one loses no other.

A file is a line of JSON with its version, and then a line for each grant. A later line replaces an earlier one with
its ID. An Allocate only appends, and nothing is synced: a power cut ends every container, and the kubelet's own
checkpoint then tells what is missing here.
"""

import errno
import fcntl
import logging
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from kubeplug.driver import Api
from kubeplug.model.dra_names import dns_label
from kubeplug.plugin.holdings.availability import Holding
from kubeplug.system.files import (
    Stamp,
    is_absent,
    list_directory,
    read_regular_file,
    stamp,
    unknown_stamp,
    write_atomically,
)
from kubeplug.system.stored import DAMAGE, Stored, format_of

log = logging.getLogger(__name__)

FORMAT = 1
_SUFFIX = ".jsonl"
_DAMAGED = ".damaged"
_LOCK_ATTEMPTS = 50
_SPARE_LINES = 16


class _Line(msgspec.Struct, omit_defaults=True):
    """Other releases read this, so fields are only ever added, and with a default."""

    resource: str
    id: str
    driver: str
    device: str
    hardware: tuple[str, ...]
    exclusive: bool
    boot_id: str
    pod: str = ""
    nodes: tuple[tuple[str, str], ...] = ()
    real_nodes: tuple[str, ...] = ()
    common_nodes: tuple[str, ...] = ()
    follows: bool = False
    links: tuple[str, ...] = ()


_decode_line = msgspec.json.Decoder(_Line).decode


def _encode(holdings: Iterable[Holding]) -> bytes:
    lines = (_Line(*(getattr(holding, name) for name in _Line.__struct_fields__)) for holding in holdings)
    return b"".join(msgspec.json.encode(line) + b"\n" for line in lines)


def _append(path: str, content: bytes, size: int) -> None:
    """Adds all of `content` to a file of `size` bytes, or nothing."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
    try:
        if os.write(descriptor, content) != len(content):
            os.ftruncate(descriptor, size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    finally:
        os.close(descriptor)


_HEADER = msgspec.json.encode(Stored(FORMAT)) + b"\n"


@dataclass
class _File:
    stamp: Stamp | None = None
    holdings: dict[str, Holding] = field(default_factory=dict)
    unsaved: dict[str, Holding] = field(default_factory=dict)
    lines: int = 0
    needs_rewrite: bool = False
    is_writable: bool = True
    """False for a file that we cannot read, or that a later release wrote."""
    is_unread: bool = False
    """Whether the last attempt to read it failed. What was read before that stands."""


class Journal:
    """A copy in memory of the directory, which overlapping instances share. What cannot be written stays in memory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._prefix = f"{directory}/"
        self.problem: str | None = None
        """Why some grants are not on the disk."""
        self._files: dict[str, _File] = {}
        self._set_aside: set[str] = set()
        self._has_news = self._is_unlisted = False

    def __iter__(self) -> Iterator[Holding]:
        for file in self._files.values():
            yield from (file.holdings | file.unsaved).values()

    @property
    def incomplete(self) -> set[str]:
        """The labels of the resources whose files are damaged or unreadable, and so may lack grants."""
        return self._set_aside | {label for label, file in self._files.items() if not file.is_writable}

    @property
    def has_unread(self) -> bool:
        """Whether the last `read` has missed something, so that another is needed."""
        return self._is_unlisted or any(file.is_unread for file in self._files.values())

    def read(self) -> bool:
        """Catches up with the disk, and says whether anything has changed."""
        try:
            names, self._is_unlisted = list_directory(self._prefix), False
        except OSError:
            names, self._is_unlisted = [label + _SUFFIX + _DAMAGED for label in self._set_aside], True
        set_aside = {name.removesuffix(_SUFFIX + _DAMAGED) for name in names if name.endswith(_SUFFIX + _DAMAGED)}
        changed, self._set_aside = set_aside != self._set_aside, set_aside
        for label in {name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)} | self._files.keys():
            file = self._files.setdefault(label, _File())
            if stamp(self._path(label)) != file.stamp:
                with self._locked():
                    self._load(label, file)
        changed, self._has_news = changed or self._has_news, False
        return changed

    def add(self, holdings: Sequence[Holding]) -> None:
        """Stores grants of one resource."""
        file = self._files.setdefault(label := dns_label(holdings[0].plugin), _File())
        file.unsaved.update((holding.id, holding) for holding in holdings)
        self._save(label, file)

    def remove(self, holdings: Collection[Holding]) -> None:
        """Forgets grants, unless another instance has granted their IDs again."""
        for resource in {holding.plugin for holding in holdings}:
            if file := self._files.get(label := dns_label(resource)):
                self._save(label, file, ended=[holding for holding in holdings if holding.plugin == resource])

    def retry(self) -> None:
        """Writes what an earlier attempt could not."""
        for label, file in self._files.items():
            if file.unsaved or file.needs_rewrite:
                self._save(label, file)

    def _save(self, label: str, file: _File, ended: Collection[Holding] = ()) -> None:
        path = self._path(label)
        try:
            if file.stamp is None:
                self.directory.parent.mkdir(mode=0o700, exist_ok=True)
                self.directory.mkdir(mode=0o700, exist_ok=True)
            with self._locked():
                if (present := stamp(path)) != file.stamp:
                    self._load(label, file)
                    present = file.stamp
                for holding in ended:
                    for held in file.holdings, file.unsaved:
                        if held.get(holding.id) == holding:
                            del held[holding.id]
                if not file.is_writable:
                    return
                file.needs_rewrite |= bool(ended) or file.lines > 2 * len(file.holdings) + _SPARE_LINES
                file.lines += len(file.unsaved)
                if file.needs_rewrite or present is None:
                    self._rewrite(path, (kept := file.holdings | file.unsaved).values())
                    file.lines, file.needs_rewrite = len(kept), False
                else:
                    _append(path, _encode(file.unsaved.values()), size=present[1])
                file.holdings.update(file.unsaved)
                file.stamp, file.unsaved = stamp(path), {}
                if self.problem and not any(other.unsaved or other.needs_rewrite for other in self._files.values()):
                    log.info("the holdings are on the disk again")
                    self.problem = None
        except OSError as error:
            problem = f"cannot write {path}: {error.strerror}"
            if not self.problem:
                log.error(
                    "%s; its grants still count, but after a restart only as far as the kubelet recalls them", problem
                )
            self.problem = problem

    def _rewrite(self, path: str, holdings: Collection[Holding]) -> None:
        if holdings:
            write_atomically(Path(path), _HEADER + _encode(holdings), durable=False)
        else:
            Path(path).unlink(missing_ok=True)

    def _load(self, label: str, file: _File) -> None:
        path = self._path(label)
        was_unread, file.stamp = file.is_unread, stamp(path)
        try:
            content = read_regular_file(path)
        except OSError as error:
            if not is_absent(error):
                if not was_unread:
                    message = "cannot read %s: %s; what it may hold is withheld until the kubelet tells"
                    log.error(message, path, error.strerror)
                self._has_news |= not was_unread
                file.stamp, file.is_writable, file.is_unread = unknown_stamp(), False, True
                return
            content = None
        file.is_writable, file.is_unread, self._has_news = True, False, True
        if content is None:
            file.holdings = {}
            return
        header, *lines = content.splitlines() or [b""]
        version, file.holdings, file.lines, bad_lines = None, {}, len(lines), 0
        with suppress(*DAMAGE):
            version = format_of(header)
        for text in lines:
            try:
                line = _decode_line(text)
                has_nul = b"\\u0000" in text.replace(b"\\\\", b"")  # A name may have a backslash of its own.
                if has_nul or not all(re.fullmatch("[0-9a-f]+-[0-9]+", name) for name in line.links):
                    raise ValueError("it has a path that cannot be ours")
                fields = msgspec.structs.asdict(line)
                if dns_label(line.resource) != label:  # Somebody's copy, which no end of a pod would ever reach.
                    continue
                file.holdings[line.id] = Holding(
                    api=Api.DEVICE_PLUGIN, plugin=line.resource, replica_id=line.id, **fields
                )
            except DAMAGE:
                bad_lines += 1
        if version is not None and version > FORMAT:
            log.error(
                "a newer kubeplug wrote %s, in format %d; it is left alone, and its grants still count", path, version
            )
            file.is_writable = False
        elif version is None or bad_lines or not content.endswith(b"\n"):
            self._repair(label, file, content)

    def _repair(self, label: str, file: _File, content: bytes) -> None:
        path = self._path(label)
        self._set_aside.add(label)
        log.error(
            "%s is damaged, and a copy is kept as %s. Until that is deleted, the resource is withheld while a pod "
            "holds something of it that cannot be traced. Running pods keep their devices",
            path,
            path + _DAMAGED,
        )
        try:
            write_atomically(Path(path + _DAMAGED), content, durable=False)
            self._rewrite(path, file.holdings.values())
            file.stamp = stamp(path)
        except OSError:
            file.is_writable = False

    def _path(self, label: str) -> str:
        return self._prefix + label + _SUFFIX

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps other instances out for some microseconds. One that is stopped in there is not waited for."""
        try:
            descriptor = os.open(self._prefix, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            yield
            return
        try:
            for _ in range(_LOCK_ATTEMPTS):
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.001)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that a hook has forked meanwhile would keep it.
            os.close(descriptor)
