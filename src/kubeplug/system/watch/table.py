"""The inotify watches that each pattern has, so that an event costs only the patterns that it concerns."""

import os
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache

from asyncinotify import Event, Inotify, Mask, Watch

from kubeplug.system.watch.plan import WILDCARD, FileIdentity, WatchPlan

_ENTRY_EVENTS = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB
_SELF_EVENTS = Mask.MOVE_SELF | Mask.DELETE_SELF


def open_inotify(cache_size: int = 10) -> Inotify:
    """Returns one whose iteration never waits. Raises `OSError`.

    asyncinotify 4.4 opens two descriptors, and loses the first if it cannot get the second, so this tries first.
    """
    for descriptor in os.pipe():
        os.close(descriptor)
    return Inotify(cache_size=cache_size, sync_timeout=0)


@dataclass
class _Watches:
    """One pattern's."""

    directories: dict[Watch, str] = field(default_factory=dict)
    names: set[tuple[Watch, str]] = field(default_factory=set)
    """The globs that matter in those."""
    files: dict[Watch, FileIdentity] = field(default_factory=dict)


class WatchTable:
    def __init__(self) -> None:
        self.inotify = open_inotify(cache_size=16)
        self._of_pattern: dict[str, _Watches] = {}
        self.missed: set[str] = set()
        """The patterns of the last `apply` with a directory that had gone by then."""
        self._users: Counter[Watch] = Counter()
        self._by_name: defaultdict[Watch, dict[str, set[str]]] = defaultdict(dict)
        """For each directory, the patterns that wait for a name. Thousands of names then cost an event no more."""
        self._by_glob: defaultdict[Watch, dict[str, set[str]]] = defaultdict(dict)

    def apply(self, plans: Mapping[str, WatchPlan]) -> list[str]:
        """Gives each pattern the watches of its plan. Returns those whose directories were not watched so before."""
        self.missed = set()
        add = cache(self._add)  # Most patterns share their directories.
        return [pattern for pattern, plan in plans.items() if not self._apply(pattern, plan, add)]

    def _apply(self, pattern: str, plan: WatchPlan, add: Callable[..., Watch | None]) -> bool:
        old, new = self._of_pattern.get(pattern, _Watches()), _Watches()
        for path in plan.ancestors | plan.entries.keys():
            names = plan.entries.get(path, ())
            if watch := add(path, _SELF_EVENTS | _ENTRY_EVENTS if names else _SELF_EVENTS, needed=bool(names)):
                new.directories[watch] = path
                new.names.update((watch, name) for name in names)
            elif names:
                self.missed.add(pattern)
        watched = {file: watch for watch, file in old.files.items()}
        for file in plan.files:
            if watch := watched.get(file) or self._add(file.path, Mask.CLOSE_WRITE, needed=False):
                new.files[watch] = file
        self._of_pattern[pattern] = new
        for watch, name in new.names - old.names:
            self._index(name)[watch].setdefault(name, set()).add(pattern)
        for watch, name in old.names - new.names:
            (waiting := self._index(name)[watch])[name].remove(pattern)
            if not waiting[name]:
                del waiting[name]
        before, after = old.directories.keys() | old.files.keys(), new.directories.keys() | new.files.keys()
        self._users.update(after - before)
        for watch in before - after:
            self._release(watch)
        return new.directories.keys() <= old.directories.keys() and new.names <= old.names

    def concerned(self, event: Event) -> tuple[set[str], bool]:
        """Returns the patterns to which an event matters, and whether they may need other watches now."""
        if (watch := event.watch) is None or watch not in self._users:
            return set(), False
        if event.name is None:
            return set() if Mask.ATTRIB in event.mask else self._users_of(watch, Mask.IGNORED in event.mask), True
        name = event.name.name
        patterns = set(self._by_name[watch].get(name, ()))
        patterns.update(*(waiting for glob, waiting in self._by_glob[watch].items() if fnmatchcase(name, glob)))
        if not patterns or Mask.ISDIR in event.mask:
            return patterns, True
        return patterns, _needs_own_watch(self._of_pattern[next(iter(patterns))].directories[watch], name)

    def _users_of(self, watch: Watch, has_ended: bool) -> set[str]:
        users = {
            pattern: own for pattern, own in self._of_pattern.items() if watch in own.files or watch in own.directories
        }
        for own in users.values():
            if has_ended and watch in own.files:  # The next file there may have its inode's number.
                del own.files[watch]
                self._release(watch)
        return set(users)

    def _index(self, name: str) -> defaultdict[Watch, dict[str, set[str]]]:
        return self._by_glob if WILDCARD.search(name) else self._by_name

    def _add(self, path: str, mask: Mask, *, needed: bool) -> Watch | None:
        try:
            return self.inotify.add_watch(path, mask | Mask.MASK_ADD)  # Two paths can be one directory.
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            if needed:
                raise
            return None

    def _release(self, watch: Watch) -> None:
        self._users[watch] -= 1
        if not self._users[watch]:
            del self._users[watch]
            self._by_name.pop(watch, None)
            self._by_glob.pop(watch, None)
            with suppress(OSError):  # The kernel has dropped it along with its file.
                self.inotify.rm_watch(watch)


def _needs_own_watch(directory: str, name: str) -> bool:
    """Whether it is a file or a link. Sockets and device nodes, which come and go when time counts, are not."""
    try:
        mode = os.lstat(os.path.join(directory, name)).st_mode
    except OSError:
        return False
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)
