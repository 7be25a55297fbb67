"""Works out which directories and files must be watched for some globs. It blocks, as any scan may."""

import fnmatch
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable
from glob import escape
from typing import NamedTuple, TypeVar

from kubeplug.system.hung_reads import unless_absent

T = TypeVar("T")

WILDCARD = re.compile(r"[*?[]")
_MOST_LINKS = 8  # Ends loops of symbolic links.
MOST_DIRECTORIES = 20_000  # Wildcards over links that lead back would otherwise multiply at each level.


class FileIdentity(NamedTuple):
    path: str
    device: int
    inode: int


class WatchPlan:
    """What must be watched to notice any change to some globs, as found by one look at the file system."""

    def __init__(self, patterns: Iterable[str], most_directories: int = MOST_DIRECTORIES) -> None:
        self.entries: defaultdict[str, set[str]] = defaultdict(set)
        """Directories, with globs of the names that matter in each."""
        self.files: set[FileIdentity] = set()
        """Regular files, whose content matters."""
        self.ancestors: set[str] = set()
        """Directories that matter only if they are moved. Watching inside them would wake us for nothing."""
        self.error: OSError | None = None
        """Why something could not be read, so that the plan may lack what is below it."""
        self._found: set[str] = set()
        self.listed = 0
        """How many directories it has listed."""
        self._most_directories = most_directories
        self._watched_inside: set[str] = set()
        self._followed: set[tuple[str, ...]] = set()
        for pattern in patterns:
            self._descend("/", _split(pattern), _MOST_LINKS)

    def covers(self, other: "WatchPlan") -> bool:
        """Whether the watches of this plan would notice all that those of `other` would."""
        has_entries = all(names <= self.entries.get(directory, set()) for directory, names in other.entries.items())
        return has_entries and other.files <= self.files and other.ancestors <= self.ancestors

    def fingerprint(self) -> frozenset[tuple[object, ...]]:
        """Differs after a change, for use where there are no events."""
        marks, files = set(), {file.path for file in self.files}
        for path in self._found:
            if not (status := self._read(os.lstat, path)):
                continue
            # A terminal's times move with its traffic, so only a plain file's count.
            written = (status.st_mtime_ns, status.st_size) if path in files else None
            marks.add((path, status.st_ino, status.st_rdev, status.st_mode, written))
        return frozenset(marks)

    def _descend(self, directory: str, parts: tuple[str, ...], links_left: int) -> None:
        part, rest = parts[0], parts[1:]
        self.ancestors.add(directory)
        paths = [f"{directory.rstrip('/')}/{name}" for name in self._matching(directory, part)]
        statuses = {path: status for path in paths if (status := self._read(os.lstat, path))}
        children = {path: stat.S_IFMT(status.st_mode) for path, status in statuses.items()}
        if not rest or WILDCARD.search(part) or stat.S_IFDIR not in children.values():
            self._watch_inside(directory, part)
        for child, kind in children.items():
            if kind == stat.S_IFLNK:
                self._follow(child, rest, links_left)
            elif kind == stat.S_IFDIR and rest:
                self._descend(child, rest, links_left)
            elif kind == stat.S_IFDIR:
                self._watch_inside(child, "*")
                self._found.update(os.path.join(child, name) for name in self._matching(child, "*"))
            elif kind == stat.S_IFREG:
                self.files.add(FileIdentity(child, statuses[child].st_dev, statuses[child].st_ino))
            if not rest:
                self._found.add(child)

    def _watch_inside(self, directory: str, pattern: str) -> None:
        if directory not in self._watched_inside:
            self._watched_inside.add(directory)
            # While a socket in it is open, a directory does not report its own deletion. Its parent does.
            parent, name = os.path.split(directory)
            if name:
                self.entries[parent].add(escape(name))
        self.entries[directory].add(pattern)

    def _follow(self, link: str, rest: tuple[str, ...], links_left: int) -> None:
        if not (written := self._read(os.readlink, link)):
            return
        target = os.path.normpath(os.path.join(os.path.dirname(link), written))
        if not links_left or (target, *rest) in self._followed:
            return
        self._followed.add((target, *rest))
        directory, name = os.path.split(target)
        if name and directory in self.ancestors:  # Hundreds of links may lead into one directory.
            self._descend(directory, (escape(name), *rest), links_left - 1)
        else:
            self._descend("/", (*_split(escape(target)), *rest) if name else rest or ("*",), links_left - 1)

    def _matching(self, directory: str, pattern: str) -> list[str]:
        if not WILDCARD.search(pattern):
            return [pattern]
        if self.listed >= self._most_directories:
            return []
        self.listed += 1
        return fnmatch.filter(self._read(os.listdir, directory) or (), pattern)

    def _read(self, function: Callable[[str], T], path: str) -> T | None:
        try:
            return unless_absent(function, path)
        except (PermissionError, ValueError):
            return None
        except OSError as error:
            self.error = error
            return None


def _split(pattern: str) -> tuple[str, ...]:
    return tuple(part for part in os.path.abspath(pattern).split("/") if part) or ("*",)
