"""Notices changes to files, with inotify or else by polling.

Every scan runs on a thread, and all the work is paced, so no directory can hold up the event loop.
"""

import asyncio
import errno
import logging
import os
import threading
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Mapping
from contextlib import aclosing
from itertools import islice
from pathlib import Path

from asyncinotify import Inotify, Mask

from kubeplug.system.files import Identity, identity
from kubeplug.system.hung_reads import around_hangs
from kubeplug.system.pacing import Pace, cpu_time
from kubeplug.system.threads import in_daemon_thread
from kubeplug.system.watch.plan import MOST_DIRECTORIES, WatchPlan
from kubeplug.system.watch.table import WatchTable, open_inotify

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.1

_CHANGES = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.MODIFY | Mask.ATTRIB | Mask.DELETE_SELF
_LIMITS = {
    errno.EMFILE: "the sysctl fs.inotify.max_user_instances, or the limit on open files",
    errno.ENOSPC: "the sysctl fs.inotify.max_user_watches",
}
_EVENTS_AT_ONCE = 100
_MOST_EVENTS = 2000
"""With more in the queue, it is cheaper to drop them all and look afresh."""

StrPath = str | os.PathLike[str]


async def watch(paths: StrPath | Iterable[StrPath]) -> AsyncGenerator[None, None]:
    """Yields once when it is watching, and then after changes; a burst may yield only once.

    `paths` may be globs and need not exist. A change is a match that appears, goes or is replaced, a
    write to a matching file, or an entry that comes or goes in a matching directory. Links are followed.
    """
    patterns = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    async with aclosing(changed_patterns(patterns)) as changes:
        async for _ in changes:
            yield


async def changed_patterns(patterns: Iterable[str]) -> AsyncGenerator[set[str] | None, None]:
    """As `watch`, and yields the patterns that have changed. None means any: at first, and after lost events."""
    watcher, pace, polled = _Watcher(list(patterns)), Pace(), None
    try:
        while True:
            if watcher.is_outdated:
                await pace.rest()
                try:
                    pace.charge(await in_daemon_thread(watcher.look, "kubeplug-watch"))
                except RuntimeError:  # No thread is to be had, so anything may have happened.
                    yield None
                    await asyncio.sleep(POLL_INTERVAL)
                    continue
            if (marks := watcher.fingerprints) is None:
                polled = None
                yield watcher.take_changed()
                await watcher.wait(pace)
            else:
                if polled != marks:
                    yield None if polled is None else {each for each in marks if marks[each] != polled[each]}
                polled = marks
                await asyncio.sleep(POLL_INTERVAL)
    finally:
        watcher.close()


async def on_change(paths: StrPath | Iterable[StrPath], callback: Callable[[], object]) -> None:
    """Calls `callback` for each item of `watch(paths)`, until it is cancelled."""
    async with aclosing(watch(paths)) as changes:
        async for _ in changes:
            callback()


def _warn_of_polling(patterns: list[str], error: OSError) -> None:
    limit = _LIMITS.get(error.errno or 0)
    log.warning(
        "%s (%s), so %s is polled every %g s%s",
        f"cannot watch {error.filename}" if error.filename else "inotify is not available",
        error.strerror,
        ", ".join(patterns),
        POLL_INTERVAL,
        f"; raise {limit}" if limit else "",
    )


class _Watcher:
    def __init__(self, patterns: list[str]) -> None:
        self.fingerprints: Mapping[str, frozenset[object]] | None = None
        """The state of each pattern's files at the last look, while inotify cannot be used."""
        self._patterns = patterns
        self._table: WatchTable | None = None
        self._outdated: set[str] = set()
        self._changed: set[str] | None = None
        self._listed: dict[str, int] = {}
        """How many directories each pattern's last plan has listed. They share one limit."""
        self._is_flooded = self._is_closed = False
        self._looking = threading.Lock()

    @property
    def is_outdated(self) -> bool:
        """Whether `look` must run before `wait` can be trusted."""
        return bool(self._outdated) or self._is_flooded or self._table is None

    def take_changed(self) -> set[str] | None:
        changed, self._changed = self._changed, set(self._outdated)  # What slips by until the next look counts then.
        return changed

    def look(self) -> float:
        """Watches what the outdated patterns need now, or else takes fingerprints. Blocks, and returns its CPU time."""
        started = cpu_time()
        with self._looking:
            if self._is_flooded:
                self._drop_watches()
            plans = self._plan(self._outdated if self._table else self._patterns)
            try:
                self._arm(plans)
                self.fingerprints = None
            except OSError as error:
                self._drop_watches()
                if self.fingerprints is None:
                    _warn_of_polling(self._patterns, error)
                plans |= self._plan([each for each in self._patterns if each not in plans])
                self.fingerprints = around_hangs(lambda: {each: plan.fingerprint() for each, plan in plans.items()})
        if self._is_closed:
            self.close()
        return cpu_time() - started

    def _plan(self, patterns: Collection[str]) -> dict[str, WatchPlan]:
        """Makes plans that leave out, as their `error`, a path that does not answer."""

        def make() -> dict[str, WatchPlan]:
            plans, left = {}, MOST_DIRECTORIES - sum(self._listed.values())
            left += sum(self._listed.get(pattern, 0) for pattern in set(patterns))
            for pattern in sorted(set(patterns)):
                plan = plans[pattern] = WatchPlan([pattern], left)
                left -= plan.listed
            return plans

        plans = around_hangs(make) if patterns else {}
        self._listed |= {pattern: plan.listed for pattern, plan in plans.items()}
        return plans

    def _arm(self, plans: dict[str, WatchPlan]) -> None:
        """Applies the plans. One with new directories stays outdated unless a second agrees, so nothing slips by."""
        _raise_first_error(plans.values())
        self._table = self._table or WatchTable()
        second = self._plan(self._table.apply(plans))
        _raise_first_error(second.values())
        self._outdated = {pattern for pattern, plan in second.items() if not plans[pattern].covers(plan)}
        self._outdated |= self._table.missed

    async def wait(self, pace: Pace) -> None:
        """Consumes the events until one matters. It does not wait for any while the watches are outdated."""
        assert self._table
        while True:
            if not self.is_outdated:
                await _readable(self._table.inotify.fd)
            await pace.rest()
            await self._drain(self._table, pace)
            if self._changed != set() or self.is_outdated:
                return

    async def _drain(self, table: WatchTable, pace: Pace) -> None:
        for _ in range(_MOST_EVENTS // _EVENTS_AT_ONCE):
            started = cpu_time()
            events = list(islice(table.inotify, _EVENTS_AT_ONCE))
            for event in events:
                self._is_flooded |= Mask.Q_OVERFLOW in event.mask
                patterns, reshapes = table.concerned(event)
                if self._changed is not None:
                    self._changed |= patterns
                if reshapes:
                    self._outdated |= patterns
            pace.charge(cpu_time() - started)
            if len(events) < _EVENTS_AT_ONCE:
                return
            await asyncio.sleep(0)
        self._is_flooded = True

    def _drop_watches(self) -> None:
        if self._table:
            self._table.inotify.close()
        self._table, self._changed, self._is_flooded = None, None, False

    def close(self) -> None:
        """Leaves it to a look that is still running."""
        self._is_closed = True
        if self._looking.acquire(blocking=False):
            self._drop_watches()
            self._looking.release()


def _raise_first_error(plans: Iterable[WatchPlan]) -> None:
    for plan in plans:
        if plan.error:
            raise plan.error


async def _readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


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
            self._inotify, self._watched = open_inotify(), present
            self._inotify.add_watch(self._directory, _CHANGES)
        except OSError:
            self.close()
        return None

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify = None
