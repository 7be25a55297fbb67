"""Globs as Go reads them, since the matches make the device IDs.

Unlike Python's, `*` matches a leading dot, `[^a]` negates, and a backslash escapes.
"""

import errno
import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from kubeplug import linux
from kubeplug.linux import Unreadable, unless_absent

MOST_WILDCARD_LEVELS = 10
MOST_ENTRIES = 200_000
"""Limits for one pattern: wildcards over links that lead back multiply the work at each level."""
MOST_DIRECTORIES = 20_000
"""For all the patterns of a scan."""
_FREE_DIRECTORIES = 50  # For each pattern, so that a wide one costs no ordinary one its devices.

_TOKEN = re.compile(r"\\(?P<escaped>.)|\[(?P<negated>\^?+)(?P<members>(?:\\.|[^\\\]])+)\]|(?P<other>.)", re.DOTALL)
_MEMBER = re.compile(r"\\?(.)(?:-\\?(.))?", re.DOTALL)
_MAGIC = re.compile(r"[*?[\\]")

Part = str | re.Pattern[str]


@dataclass
class Reach:
    """How many directories the patterns of one scan have entered."""

    directories: int = 0


class _TooWide(OSError):
    """Its text is the limit."""


@lru_cache(maxsize=4096)
def compile_glob(pattern: str) -> Sequence[Part]:
    """Returns one part for each component of the path. Raises `ValueError` if it is malformed."""
    parts: list[Part] = [_compile_part(part, pattern) if _MAGIC.search(part) else part for part in components(pattern)]
    if sum(not isinstance(part, str) for part in parts) > MOST_WILDCARD_LEVELS:
        raise ValueError(
            f"path {pattern!r:.200} has wildcards at more than {MOST_WILDCARD_LEVELS} levels; spell out more of it"
        )
    return parts


def components(pattern: str) -> list[str]:
    """Splits a pattern at its slashes, without `.` and `..`, which Go removes before it looks."""
    return [part for part in os.path.normpath(pattern).split("/") if part]


def _compile_part(part: str, pattern: str) -> re.Pattern[str]:
    # Atomic groups keep a pattern with many stars from backtracking for ever.
    chunks = [""]
    for token in _TOKEN.finditer(part):
        if token["members"]:
            ranges = [(low, high or low) for low, high in _MEMBER.findall(token["members"])]
            members = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in ranges if low <= high)
            if not members:
                raise ValueError(f"path {pattern!r} has a range that runs backwards; write it as [0-9]")
            chunks[-1] += f"[{token['negated']}{members}]"
        elif token["other"] in ("[", "\\"):
            raise ValueError(f"path {pattern!r} has a stray {token['other']}; close it, or put a backslash before it")
        elif token["other"] == "*":
            chunks.append("")
        else:
            chunks[-1] += "." if token["other"] == "?" else re.escape(token["escaped"] or token["other"])
    first, *rest = chunks
    middle = "".join(f"(?>.*?{chunk})" for chunk in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL)


def expand_glob(
    pattern: str, root: Path, unreadable: Unreadable | None = None, reach: Reach | None = None
) -> list[str]:
    """Returns the host paths that match, in Go's order. Some may lead to nothing."""
    try:
        return sorted(candidates(compile_glob(pattern), root, unreadable, reach), key=os.fsencode)
    except _TooWide as limit:
        raise OSError(errno.E2BIG, f"{pattern} reaches more than {limit}; spell out more of the path") from None


def candidates(
    parts: Sequence[Part], root: Path, unreadable: Unreadable | None = None, reach: Reach | None = None
) -> list[str]:
    """Returns the paths that `parts` lead to, without checking that a literal part exists.

    A directory that cannot be listed goes to `unreadable`, or else raises `OSError`, as passing a limit always does.
    """
    listed, reach = cache(lambda directory: _listing(directory, root)), reach or Reach()
    most = max(_FREE_DIRECTORIES, MOST_DIRECTORIES - reach.directories)
    paths, directories, entries = [("", "")], 0, 0  # Each also with its directories resolved, as many may be one.
    for part in parts:
        if isinstance(part, str):
            paths = [(f"{path}/{part}", f"{short}/{part}") for path, short in paths]
            continue
        if (directories := directories + len(paths)) > most:
            raise _TooWide(f"{MOST_DIRECTORIES:,} directories, with the paths before it")
        reach.directories += len(paths)
        parents, paths = paths, []
        for parent, short in parents:
            resolved, names = short, list[str]()
            with nullcontext() if unreadable is None else unreadable:
                resolved, names = listed(short)
            if (entries := entries + len(names)) > MOST_ENTRIES:
                raise _TooWide(f"{MOST_ENTRIES:,} directory entries")
            paths += [(f"{parent}/{name}", f"{resolved}/{name}") for name in names if part.fullmatch(name)]
    return [path or "/" for path, _ in paths]


def _listing(directory: str, root: Path) -> tuple[str, list[str]]:
    """Returns the directory with its links resolved, and what is in it."""

    def look(path: str) -> tuple[str, list[str]]:
        located = linux.locate(path, root)
        return located.removeprefix(os.fspath(root).rstrip("/")).rstrip("/"), os.listdir(located)

    return unless_absent(lambda _: look(directory or "/"), _as_opened(directory, root)) or (directory, [])


def exists(host_path: str, root: Path) -> bool:
    """Whether the path leads to a file. A dangling link would fail the creation of the container."""
    return unless_absent(lambda _: os.stat(linux.locate(host_path, root)), _as_opened(host_path, root)) is not None


def is_link(host_path: str, root: Path) -> bool:
    directory, name = os.path.split(host_path)
    return bool(
        unless_absent(lambda _: os.readlink(f"{linux.locate(directory, root)}/{name}"), _as_opened(host_path, root))
    )


def _as_opened(host_path: str, root: Path) -> str:
    """The name by which a read that hangs is known, also to the watch."""
    return os.fspath(root).rstrip("/") + host_path or "/"


def list_names(directory: str, root: Path) -> list[str]:
    return _listing(directory, root)[1]


def watch_pattern(pattern: str) -> str:
    """Returns a glob for `linux.changes` that matches at least what `pattern` does."""
    parts = [re.sub(r"[\[\\].*", "*", part, flags=re.DOTALL) for part in components(pattern)]
    return os.path.join("/", *parts)
