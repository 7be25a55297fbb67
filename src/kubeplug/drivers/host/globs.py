"""Globs as Go reads them, since the matches make the device IDs.

Unlike Python's, `*` matches a leading dot, `[^a]` negates, and a backslash escapes.
"""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from glob import escape
from pathlib import Path

from kubeplug import linux

_TOKEN = re.compile(r"\\(?P<escaped>.)|\[(?P<negated>\^?+)(?P<members>(?:\\.|[^\\\]])+)\]|(?P<other>.)", re.DOTALL)
_MEMBER = re.compile(r"\\?(.)(?:-\\?(.))?", re.DOTALL)
_MAGIC = re.compile(r"[*?[\\]")

Part = str | re.Pattern[str]


@lru_cache(maxsize=4096)
def compile_glob(pattern: str) -> Sequence[Part]:
    """Returns one part for each component of the path. Raises `ValueError` if it is malformed."""
    return [_compile_part(part, pattern) if _MAGIC.search(part) else part for part in components(pattern)]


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


def expand_glob(pattern: str, root: Path) -> list[str]:
    """Returns the host paths that match, in Go's order. Some may lead to nothing."""
    return sorted(candidates(compile_glob(pattern), root), key=os.fsencode)


def candidates(parts: Sequence[Part], root: Path) -> list[str]:
    """Returns the paths that `parts` lead to, without checking that a literal part exists."""
    paths = [""]
    for part in parts:
        if isinstance(part, str):
            paths = [f"{path}/{part}" for path in paths]
        else:
            paths = [f"{path}/{name}" for path in paths for name in list_names(path, root) if part.fullmatch(name)]
    return [path or "/" for path in paths]


def exists(host_path: str, root: Path) -> bool:
    """Whether the path leads to a file. A dangling link would fail the creation of the container."""
    return os.access(locate(host_path, root), os.F_OK)


def list_names(directory: str, root: Path) -> list[str]:
    try:
        return os.listdir(locate(directory or "/", root))
    except OSError:
        return []


def locate(host_path: str, root: Path) -> str:
    """Returns the path by which this process opens `host_path`. A loop of links gives "", which opens nothing."""
    try:
        return linux.locate(host_path, root)
    except OSError:
        return ""


def watch_pattern(pattern: str, root: Path) -> str:
    """Returns a glob for `kubeplug.watch` that matches at least what `pattern` does."""
    parts = [re.sub(r"[\[\\].*", "*", part, flags=re.DOTALL) for part in components(pattern)]
    return os.path.join(escape(os.fspath(root)), *parts)
