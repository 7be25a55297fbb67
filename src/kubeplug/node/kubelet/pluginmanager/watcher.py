"""Finds the sockets under a directory, and tells each from an earlier one at the same path."""

import os
import stat
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from glob import escape
from pathlib import Path
from typing import NoReturn
from uuid import UUID, uuid4

from kubeplug.system.files import PinnedFile
from kubeplug.system.watch import watch

Desired = Mapping[Path, UUID]


async def watch_sockets(top: Path, on_change: Callable[[Desired], None]) -> NoReturn:
    """Each socket is held open while it is known, so a successor cannot pass for it. No clock is involved."""
    known: dict[Path, tuple[PinnedFile, UUID]] = {}
    # The kubelet's first walk enters dot-directories, and it skips those that come later.
    directories, _ = _walk(top, lambda _: True)
    original = frozenset(directories)
    try:
        while True:
            watched = directories
            async with aclosing(watch([escape(str(path)) for path in watched])) as changes:
                async for _ in changes:
                    directories, sockets = _walk(top, original.__contains__)
                    _update(known, sockets)
                    on_change({path: token for path, (_, token) in known.items()})
                    if directories != watched:
                        break
    finally:
        for file, _token in known.values():
            file.close()


def _update(known: dict[Path, tuple[PinnedFile, UUID]], sockets: set[Path]) -> None:
    for path, (file, _) in list(known.items()):
        if path not in sockets or not file.in_place:
            file.close()
            del known[path]
    for path in sorted(sockets - known.keys()):
        with suppress(OSError):
            known[path] = PinnedFile(path), uuid4()


def _walk(top: Path, enters_hidden: Callable[[Path], bool]) -> tuple[set[Path], set[Path]]:
    directories, sockets, pending = {top}, set(), [top]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                path, hidden = Path(entry.path), entry.name.startswith(".")
                with suppress(OSError):
                    mode = entry.stat(follow_symlinks=False).st_mode
                    if stat.S_ISDIR(mode) and (not hidden or enters_hidden(path)):
                        directories.add(path)
                        pending.append(path)
                    elif stat.S_ISSOCK(mode) and not hidden:
                        sockets.add(path)
    return directories, sockets
