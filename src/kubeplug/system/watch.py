"""Notices changes to files, with inotify or else by polling."""

import asyncio
import errno
import logging
import os
import re
import stat
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path

from asyncinotify import Event, Inotify, Mask, Watch

from kubeplug.system.files import Identity, identity

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.1

_ENTRY_EVENTS = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB
_SELF_EVENTS = Mask.MOVE_SELF | Mask.DELETE_SELF
_LIMITS = {errno.EMFILE: "fs.inotify.max_user_instances", errno.ENOSPC: "fs.inotify.max_user_watches"}

StrPath = str | os.PathLike[str]
_CHANGES = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.MODIFY | Mask.ATTRIB | Mask.DELETE_SELF
_WILDCARD = re.compile(r"[*?[]")
_MOST_LINKS = 8  # Ends loops of symbolic links.


async def watch(paths: StrPath | Iterable[StrPath]) -> AsyncGenerator[None, None]:
    """Yields once when it is watching, and then after changes; a burst may yield only once.

    `paths` may be globs and need not exist. A change is a match that appears, goes or is replaced, a
    write to a matching file, or an entry that comes or goes in a matching directory. Links are followed.
    """
    patterns = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    notifier: _Notifier | None = None
    polled = None
    try:
        while True:
            try:
                notifier = notifier or _Notifier()
                notifier.arm(patterns)
            except OSError as error:
                if notifier:
                    notifier.close()
                notifier = None
                if polled is None:
                    _warn_of_polling(patterns, error)
                if polled != (polled := WatchPlan(patterns).fingerprint()):
                    yield
                await asyncio.sleep(POLL_INTERVAL)
            else:
                polled = None
                yield
                await notifier.wait()
    finally:
        if notifier:
            notifier.close()


async def on_change(paths: StrPath | Iterable[StrPath], callback: Callable[[], object]) -> None:
    """Calls `callback` for each item of `watch(paths)`, until it is cancelled."""
    async with aclosing(watch(paths)) as changes:
        async for _ in changes:
            callback()


class WatchPlan:
    """What must be watched to notice any change to some globs, as found by one look at the file system."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.entries: defaultdict[str, set[str]] = defaultdict(set)
        """Directories, with globs of the names that matter in each."""
        self.files: set[str] = set()
        """Regular files, whose content matters."""
        self.ancestors: set[str] = set()
        """Directories that matter only if they are moved. Watching inside them would wake us for nothing."""
        self._found: set[str] = set()
        self._followed: set[tuple[str, ...]] = set()
        for pattern in patterns:
            self._descend("/", _split(pattern), _MOST_LINKS)

    def fingerprint(self) -> frozenset[tuple[object, ...]]:
        """Differs after a change, for use where there are no events."""
        marks = set()
        for path in self._found:
            try:
                status = os.lstat(path)
            except OSError:
                continue
            # A terminal's times move with its traffic, so only a plain file's count.
            written = (status.st_mtime_ns, status.st_size) if path in self.files else None
            marks.add((path, status.st_ino, status.st_rdev, status.st_mode, written))
        return frozenset(marks)

    def _descend(self, directory: str, parts: tuple[str, ...], links_left: int) -> None:
        part, rest = parts[0], parts[1:]
        self.ancestors.add(directory)
        children = [os.path.join(directory, name) for name in _matching(directory, part)]
        if not rest or _WILDCARD.search(part) or not any(map(os.path.isdir, children)):
            self._watch_inside(directory, part)
        for child in children:
            if os.path.islink(child):
                self._watch_inside(directory, part)
                self._follow(child, rest, links_left)
            elif rest and os.path.isdir(child):
                self._descend(child, rest, links_left)
            elif os.path.isdir(child):
                self._watch_inside(child, "*")
                self._found.update(os.path.join(child, name) for name in _matching(child, "*"))
            elif os.path.isfile(child):
                self.files.add(child)
            if not rest:
                self._found.add(child)

    def _watch_inside(self, directory: str, pattern: str) -> None:
        self.entries[directory].add(pattern)
        # While a socket in it is open, a directory does not report its own deletion. Its parent does.
        parent, name = os.path.split(directory)
        if name:
            self.entries[parent].add(escape(name))

    def _follow(self, link: str, rest: tuple[str, ...], links_left: int) -> None:
        try:
            target = os.path.join(os.path.dirname(link), os.readlink(link))
        except OSError:
            return
        parts = _split(escape(os.path.normpath(target)))
        parts = (*parts, *rest) if parts != ("*",) else rest or parts
        if links_left and parts not in self._followed:
            self._followed.add(parts)
            self._descend("/", parts, links_left - 1)


def _split(pattern: str) -> tuple[str, ...]:
    return tuple(part for part in os.path.abspath(pattern).split("/") if part) or ("*",)


def _matching(directory: str, pattern: str) -> list[str]:
    if not _WILDCARD.search(pattern):
        return [pattern] if os.path.lexists(os.path.join(directory, pattern)) else []
    try:
        return [name for name in os.listdir(directory) if fnmatchcase(name, pattern)]
    except OSError:
        return []


def _warn_of_polling(patterns: list[str], error: OSError) -> None:
    limit = _LIMITS.get(error.errno or 0)
    log.warning(
        "%s (%s), so %s is polled every %g s%s",
        f"cannot watch {error.filename}" if isinstance(error, PermissionError) else "inotify is not available",
        error.strerror,
        ", ".join(patterns),
        POLL_INTERVAL,
        f"; raise the sysctl {limit}" if limit else "",
    )


def _needs_own_watch(directory: str, name: StrPath) -> bool:
    """Whether it is a file or a link. Sockets and device nodes, which come and go when time counts, are not."""
    try:
        mode = os.lstat(os.path.join(directory, name)).st_mode
    except OSError:
        return False
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)


class _Notifier:
    def __init__(self) -> None:
        self._inotify = Inotify(cache_size=256, sync_timeout=0)
        self._names: dict[Watch, set[str]] = {}
        self._paths: dict[Watch, str] = {}
        self._outdated = True

    def arm(self, patterns: list[str]) -> None:
        """Watches what the patterns need now. Repeats until a second look agrees, so nothing slips by."""
        if not self._outdated:
            return
        self._outdated = False
        plan, armed = WatchPlan(patterns), None
        while armed != (armed := (plan.entries, plan.files, plan.ancestors)):
            self._apply(plan)
            plan = WatchPlan(patterns)

    def _apply(self, plan: WatchPlan) -> None:
        masks = dict.fromkeys(plan.ancestors, _SELF_EVENTS)
        masks |= dict.fromkeys(plan.entries, _SELF_EVENTS | _ENTRY_EVENTS)
        masks |= dict.fromkeys(plan.files, Mask.CLOSE_WRITE)
        names: defaultdict[Watch, set[str]] = defaultdict(set)
        self._paths.clear()
        for path, mask in masks.items():
            try:
                # Two paths can be one directory, so masks add up.
                added = self._inotify.add_watch(path, mask | Mask.MASK_ADD)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                if path in plan.entries:
                    raise
            else:
                self._paths[added] = path
                names[added].update(plan.entries.get(path, ()))
        for stale in self._names.keys() - names.keys():
            with suppress(OSError):  # The kernel has dropped it along with its file.
                self._inotify.rm_watch(stale)
        self._names = names

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(self._inotify.fd, readable.set)
        try:
            while not sum(map(self._matters, self._inotify)):  # Not any(): every queued event is consumed.
                readable.clear()
                await readable.wait()
        finally:
            loop.remove_reader(self._inotify.fd)

    def _matters(self, event: Event) -> bool:
        if event.watch is None or event.watch not in self._names:
            matters = reshapes = Mask.Q_OVERFLOW in event.mask
        elif event.name is None:
            matters = reshapes = Mask.ATTRIB not in event.mask
        else:
            matters = any(fnmatchcase(event.name.name, pattern) for pattern in self._names[event.watch])
            reshapes = matters and (Mask.ISDIR in event.mask or _needs_own_watch(self._paths[event.watch], event.name))
        self._outdated |= reshapes
        return matters

    def close(self) -> None:
        self._inotify.close()


class ChangedFiles:
    """Tells which files of a directory have changed, so that a reader need not look at them all.

    The kernel queues an event before the writer's call returns, so no answer is out of date.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._inotify: Inotify | None = None
        self._watched: Identity | None = None

    def take(self) -> set[str] | None:
        """The names since the last call. None if any may have changed, as always where inotify is used up."""
        present = identity(self._directory)
        if self._inotify and present == self._watched:
            names = {event.name for event in self._inotify}
            if None not in names:  # An overflow, or something about the directory itself.
                return set(map(str, names))
        self.close()
        try:
            self._inotify, self._watched = Inotify(sync_timeout=0), present
            self._inotify.add_watch(self._directory, _CHANGES)
        except OSError:
            self.close()
        return None

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify = None
