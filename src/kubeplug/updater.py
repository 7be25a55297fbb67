"""Makes a driver's `Update`s from scans of only what has changed."""

import asyncio
import inspect
import logging
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
)
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from kubeplug.model.device import CounterSet, Device, Label, Note, Update
from kubeplug.system.batches import Batches
from kubeplug.system.hung_reads import STUCK_AFTER
from kubeplug.system.pacing import Pace, cpu_time
from kubeplug.system.tasks import stop
from kubeplug.system.threads import in_daemon_thread

log = logging.getLogger(__name__)

Cue = TypeVar("Cue", bound=Hashable)
Found = TypeVar("Found", bound=Device | CounterSet | Label | Note)
_Parts = Mapping[Any, Sequence[object]]
_Key = tuple[str, str]


class Updater:
    """Keeps a driver's findings by part, such as a card or a resource, and tells how a new scan of some parts differs.

    The driver passes its `discover` and its `changes` through it. It runs one scan at a time, so they may share state.
    A device's resource and ID must not be in two parts at once.
    """

    def __init__(self) -> None:
        self._scanning = threading.Lock()
        self._is_rescanning = False
        self._parts: dict[Hashable, Sequence[object]] | None = None
        """What the snapshot has, once all that is unsent has been sent. None if only a discovery can tell."""
        self._needs_discovery = True
        self._sending = threading.Lock()
        """For the three below. It is never held during a read."""
        self._unsent: dict[_Key, Device | None] = {}
        self._unsent_notes: list[Note] | None = None
        self._wake: Callable[[], object] | None = None

    def discover(self, parts: Iterable[tuple[Hashable, Iterable[Found]]]) -> Iterator[Found]:
        """Yields the findings of all parts. `parts` is a generator that scans, of each part's name and findings."""
        found: dict[Hashable, list[Found]] = {}
        try:
            with self._scanning:
                self._record_discovery(found, parts)
        finally:  # What came before a failure counts too.
            for findings in found.values():
                yield from findings

    async def discover_on_loop(self, findings: AsyncIterable[tuple[Hashable, Found]]) -> AsyncIterator[Found]:
        """The same for a driver that reads nothing as it discovers. It takes each finding with its part's name."""
        found: dict[Hashable, list[Found]] = {}
        self._needs_discovery = True
        try:
            async for part, finding in findings:
                found.setdefault(part, []).append(finding)
                yield finding
        except BaseException:
            self._forget()
            raise
        self._record_discovery({}, found.items())

    async def changes(
        self, rescan: Callable[[set[Cue]], Any], *sources: AsyncIterator[Iterable[Cue] | None]
    ) -> AsyncGenerator[Update | None, None]:
        """Yields an `Update` for what the sources report, or None where it takes a discovery.

        A source yields cues, or None if anything may have changed, as `linux.detailed_changes` does. `rescan` gets
        the cues, and returns a mapping with the findings of each part that they touch, or None if it cannot tell. It
        runs on a thread. Beside `discover_on_loop` it is `async def`, and must not wait for anything.
        """
        loop, pace, batches = asyncio.get_running_loop(), Pace(), Batches[Cue]()
        self._wake = lambda: loop.call_soon_threadsafe(batches.add)
        try:
            async with aclosing(batches.of(*sources)) as all_cues:
                async for cues in all_cues:
                    if cues is None or (cues and self._needs_discovery and not self._scanning.locked()):
                        yield None
                    elif cues and inspect.iscoroutinefunction(rescan):
                        yield self._take() if self._record_rescan(await rescan(cues)) else None
                    elif cues:
                        async with aclosing(self._rescan_on_thread(rescan, cues, pace)) as outcomes:
                            async for is_recorded in outcomes:
                                yield self._take() if is_recorded else None
                        await pace.rest()
                    if self._unsent or self._unsent_notes is not None:
                        yield self._take()
        finally:
            self._wake = None

    async def _rescan_on_thread(
        self, rescan: Callable[[set[Cue]], _Parts | None], cues: set[Cue], pace: Pace
    ) -> AsyncGenerator[bool, None]:
        """Yields whether it has recorded an update, and before that False if the scan hangs."""

        def scan() -> tuple[bool, float]:
            with self._scanning:
                self._is_rescanning, parts = True, None
                try:
                    parts = None if self._needs_discovery else rescan(cues)
                except Exception as error:  # The discovery meets it again, and has a grace and retries.
                    log.debug("a scan of %s has failed", cues, exc_info=error)
                self._is_rescanning = False
                return self._record_rescan(parts), cpu_time()

        task = asyncio.create_task(in_daemon_thread(scan, "kubeplug-rescan"))
        try:
            while not (await asyncio.wait([task], timeout=STUCK_AFTER))[0]:
                if self._is_rescanning:
                    yield False  # The discovery waits for this scan, so its grace ends in Unknown.
                    await asyncio.wait([task])
            is_recorded, cost = task.result()
        except RuntimeError:  # No thread is to be had.
            is_recorded, cost = False, 0.0
        finally:
            await stop(task)
        pace.charge(cost)
        yield is_recorded

    def _record_discovery(
        self, found: dict[Hashable, list[Found]], parts: Iterable[tuple[Hashable, Iterable[Found]]]
    ) -> None:
        """Sends what differs as an update too: one that was made just before may be laid over this discovery."""
        try:
            for part, findings in parts:
                found.setdefault(part, []).extend(findings)
        except BaseException:
            self._forget()
            raise
        before = self._parts
        if (devices := _devices_of(found.values())) is None:
            self._forget()
            return
        self._parts, self._needs_discovery = dict(found), False
        if before is not None:
            notes = _notes_of(found.values())
            self._send(_keep_equal(found.values(), devices, before.values()), notes, _notes_of(before.values()))
            if (self._unsent or self._unsent_notes is not None) and (wake := self._wake):
                with suppress(RuntimeError):  # The loop has closed.
                    wake()

    def _record_rescan(self, parts: _Parts | None) -> bool:
        if parts is not None and self._parts is not None and not self._needs_discovery:
            new, old = {part: list(each) for part, each in parts.items()}, [self._parts.get(part, ()) for part in parts]
            devices, rest = _devices_of(new.values()), (each for part, each in self._parts.items() if part not in new)
            has_same_others = _others_of(new.values()) == _others_of(old)
            if devices is not None and has_same_others and not _has_any(rest, devices.keys() - _by_key(old).keys()):
                has_same_notes = _notes_of(new.values()) == _notes_of(old)
                before = [] if has_same_notes else _notes_of(self._parts.values())
                differing = _keep_equal(new.values(), devices, old)
                self._parts |= new
                self._send(differing, [] if has_same_notes else _notes_of(self._parts.values()), before)
                return True
        self._needs_discovery = True
        return False

    def _send(self, devices: Mapping[_Key, Device | None], notes: list[Note], notes_before: list[Note]) -> None:
        with self._sending:
            if self._wake:
                self._unsent |= devices
                self._unsent_notes = self._unsent_notes if notes == notes_before else notes
            else:
                self._unsent, self._unsent_notes = {}, None

    def _forget(self) -> None:
        """Leaves all to discoveries. The inventory repeats them, and keeps the devices that are in doubt."""
        self._parts, self._needs_discovery = None, True
        with self._sending:
            self._unsent, self._unsent_notes = {}, None

    def _take(self) -> Update:
        with self._sending:
            devices, notes, self._unsent, self._unsent_notes = self._unsent, self._unsent_notes, {}, None
        gone = [key for key, device in devices.items() if device is None]
        return Update(devices=list(filter(None, devices.values())), gone=gone, notes=notes, offered=True, source=self)


def _key(device: Device) -> _Key:
    return str(device.resource), str(device.id)


def _devices_of(parts: Iterable[Sequence[object]]) -> dict[_Key, Device] | None:
    """Returns None if they are more than updates can follow: something was unreadable, or an ID is repeated."""
    devices: dict[_Key, Device] = {}
    for findings in parts:
        for each in findings:
            if isinstance(each, Device):
                if (key := _key(each)) in devices:
                    return None
                devices[key] = each
            elif isinstance(each, Note) and each.incomplete:
                return None
    return devices


def _by_key(parts: Iterable[Sequence[object]]) -> dict[_Key, Device]:
    return {_key(each): each for findings in parts for each in findings if isinstance(each, Device)}


def _has_any(parts: Iterable[Sequence[object]], keys: Set[_Key]) -> bool:
    """Whether the parts still have a device that has come to another, so that their next scan would call it gone."""
    ids = {id for _, id in keys}  # Comparing only these is quick enough for each hot-plug.
    findings = (each for findings in parts for each in findings) if keys else ()
    return any(isinstance(each, Device) and str(each.id) in ids and _key(each) in keys for each in findings)


def _notes_of(parts: Iterable[Sequence[object]]) -> list[Note]:
    return [each for findings in parts for each in findings if isinstance(each, Note)]


def _others_of(parts: Iterable[Sequence[object]]) -> list[object]:
    """Returns what no update can carry: labels and counter sets."""
    return [each for findings in parts for each in findings if not isinstance(each, Device | Note)]


def _keep_equal(
    parts: Iterable[list[Any]], devices: dict[_Key, Device], before: Iterable[Sequence[object]]
) -> dict[_Key, Device | None]:
    """Returns the devices that differ, and puts the old objects in place of the others, as the snapshot has those."""
    old = _by_key(before)
    differing: dict[_Key, Device | None] = {key: None for key in old if key not in devices}
    for findings in parts:
        for place, each in enumerate(findings):
            if isinstance(each, Device):
                if (known := old.get(key := _key(each))) is each or known == each:
                    findings[place] = known
                else:
                    differing[key] = each
    return differing
