"""Notices changes of a few small files in sysfs, such as a link's carrier.

sysfs tells inotify nothing, a cable sends no uevent, and netlink's link events stay in the host's network namespace.
"""

import asyncio
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from kubeplug import linux

POLL_INTERVAL = 0.25


class Poller:
    """A driver calls `follow` at the end of each scan, and returns `changes()` from its own hook."""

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

    async def changes(
        self,
        *,
        subsystems: Collection[str] = (),
        paths: Collection[str] = (),
        on_uevent: Callable[[Mapping[str, str]], None] | None = None,
    ) -> AsyncIterator[None]:
        """Yields as `linux.changes` does, and also when a followed file changes."""
        loop, changed, stopped = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

        def notify() -> None:
            with suppress(RuntimeError):  # The loop closed while a read hung.
                loop.call_soon_threadsafe(changed.set)

        async def relay() -> None:
            async for _ in linux.changes(self._root, subsystems=subsystems, paths=paths, on_uevent=on_uevent):
                changed.set()

        # The kernel takes its lock of all links to give a carrier, so a read can block for seconds.
        threading.Thread(target=self._poll, args=(notify, stopped), name="kubeplug-poll", daemon=True).start()
        relaying = asyncio.create_task(relay())
        relaying.add_done_callback(lambda _: changed.set())
        try:
            while await changed.wait() and not relaying.done():
                changed.clear()
                yield
            relaying.result()
        finally:
            stopped.set()
            self._wake.set()
            relaying.cancel()
            await asyncio.wait([relaying])

    def _poll(self, notify: Callable[[], None], stopped: threading.Event) -> None:
        prefix, followed = os.fspath(self._root).rstrip("/"), None
        while True:
            self._wake.clear()
            if stopped.is_set():
                return
            if followed is not self._followed:
                values, until = followed = self._followed
            present = {path: _read(prefix + path, value) for path, value in values.items()}
            if is_due := time.monotonic() >= until:
                until = math.inf
            if (is_due or present != values) and followed is self._followed:
                notify()
            values = present
            if values:
                stopped.wait(min(POLL_INTERVAL, until - time.monotonic()))
            else:
                self._wake.wait(None if until == math.inf else until - time.monotonic())


def _read(path: str, otherwise: str) -> str:
    """Reads as `Entry.read` does. What is unreadable is left for the next scan to report."""

    def first_page(path: str) -> bytes:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return file.read(4096)

    try:
        return (linux.unless_absent(first_page, path) or b"").decode(errors="replace").strip()
    except OSError:
        return otherwise
