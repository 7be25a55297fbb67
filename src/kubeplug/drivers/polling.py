"""Notices changes of a few small files in sysfs, such as a link's carrier.

sysfs tells inotify nothing, a cable sends no uevent, and netlink's link events stay in the host's network namespace.
"""

import asyncio
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from pathlib import Path

from kubeplug import linux

POLL_INTERVAL = 0.25
DUE = linux.Change(path="")


class Poller:
    """A driver calls `follow` at the end of each scan, and gives `changes()` to its `Updater` as a source."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._followed: tuple[Mapping[str, str], float] = {}, math.inf
        self._wake = threading.Event()

    def follow(self, seen: Mapping[str, str], *, until: float = math.inf) -> None:
        """Replaces what is polled: the host's paths, each with what `Entry.read` gave the scan.

        So a change just after the scan's read is not missed. At `until`, by `time.monotonic`, a scan is due anyway.
        """
        self._followed = dict(seen), until
        self._wake.set()

    async def changes(self) -> AsyncIterator[set[linux.Change]]:
        """Yields the followed files that have changed, and `DUE` at the time that was asked for."""
        loop, changed, stopped = asyncio.get_running_loop(), asyncio.Queue[set[linux.Change]](), threading.Event()

        def notify(changes: set[linux.Change]) -> None:
            with suppress(RuntimeError):  # The loop closed while a read hung.
                loop.call_soon_threadsafe(changed.put_nowait, changes)

        # The kernel takes its lock of all links to give a carrier, so a read can block for seconds.
        threading.Thread(target=self._poll, args=(notify, stopped), name="kubeplug-poll", daemon=True).start()
        try:
            while True:
                yield await changed.get()
        finally:
            stopped.set()
            self._wake.set()

    def _poll(self, notify: Callable[[set[linux.Change]], None], stopped: threading.Event) -> None:
        prefix, followed = os.fspath(self._root).rstrip("/"), None
        while True:
            self._wake.clear()
            if stopped.is_set():
                return
            if followed is not self._followed:
                values, until = followed = self._followed
            present = {path: _read(prefix + path, value) for path, value in values.items()}
            changes = {linux.Change(path=path) for path, value in values.items() if present[path] != value}
            if time.monotonic() >= until:
                until = math.inf
                changes.add(DUE)
            if changes and followed is self._followed:
                notify(changes)
            values = present
            if values:
                stopped.wait(min(POLL_INTERVAL, until - time.monotonic()))
            else:
                self._wake.wait(None if until == math.inf else until - time.monotonic())


def _read(path: str, otherwise: str) -> str:
    """What is unreadable is left for the next scan to report."""
    try:
        return linux.read_attribute(path)
    except OSError:
        return otherwise
