"""The life of one driver instance: set-up, discovery again and again, and clean-up."""

import asyncio
import inspect
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

from kubeplug.driver import Driver, has_hook
from kubeplug.errors import KubeplugError
from kubeplug.model.device import Update
from kubeplug.plugin.inventory.doubts import Doubts
from kubeplug.plugin.inventory.hooks import HookError, abandon, guarded, invoke
from kubeplug.plugin.inventory.snapshot import Snapshot, after_failure, from_findings
from kubeplug.plugin.inventory.updates import Updates, shares_or_excludes
from kubeplug.plugin.timers import Timers
from kubeplug.system.latest import Latest
from kubeplug.system.pacing import Pace, cpu_time
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import move_on_after
from kubeplug.system.threads import in_daemon_thread

log = logging.getLogger(__name__)

_FIRST_RETRY = 0.05
_LONGEST_RETRY = 10.0
_CHANGES_HEAD_START = 0.05
_MOST_FUTILE_RESCANS = 30
_FUTILE_RESCAN_PAUSE = 0.1
_COST_OF_A_CHANGE = 0.0001  # So an iterator that never waits is read a thousand times a second.


class Discovery:
    """Runs one instance of a driver, and hands each snapshot to `publish`.

    A failed discovery falls back on `known`. After set-up it waits for `rescan`, since a reload may yet be refused.
    """

    def __init__(
        self, driver: Driver, timers: Timers, known: Latest[Snapshot], publish: Callable[["Discovery", Snapshot], None]
    ) -> None:
        self.driver = driver
        self.is_set_up = False
        self.set_up_failure: str | None = None
        self.set_up_tried = asyncio.Event()
        self._timers = timers
        self._known = known
        self._hand_on = partial(publish, self)
        self._has_published = False
        self._unapplied, self._during_discovery, self._since_success = Updates(), Updates(), Updates()
        self._has_update = False
        """Also for an empty one, since followers look again at where links lead."""
        self._cost = 0.0
        """The CPU time of the last discovery, without what other drivers and the sockets took meanwhile."""
        self._updating: asyncio.Task[None] | None = None
        self._update_pace = Pace()
        self._wanted = asyncio.Event()
        self._failing_since: float | None = None
        self._arrivals = itertools.count()
        """Of a blocking set-up's end and our own, whichever comes second must clean up."""

    def rescan(self) -> None:
        self._wanted.set()

    async def run(self) -> NoReturn:
        try:
            backoff = Backoff(_FIRST_RETRY, _LONGEST_RETRY)
            while not await self._attempt("set-up", self._set_up(), []):
                await asyncio.sleep(self._retry_delay(backoff))
            await self._wanted.wait()
            await self._keep_discovering()
        finally:
            await self._clean_up()

    async def _set_up(self) -> None:
        def enter_on_thread() -> object:
            entered = enter()
            if not inspect.isawaitable(entered) and next(self._arrivals):  # We have been stopped meanwhile.
                self._context_method("exit")(None, None, None)
            return entered

        enter = self._context_method("enter")
        await invoke(enter if inspect.iscoroutinefunction(enter) else enter_on_thread)
        self.is_set_up, self.set_up_failure = True, None
        self.set_up_tried.set()

    def _context_method(self, step: str) -> Any:
        blocking = None if has_hook(self.driver, f"__a{step}__") else getattr(self.driver, f"__{step}__", None)
        return blocking or getattr(self.driver, f"__a{step}__")

    async def _clean_up(self) -> None:
        if next(self._arrivals) or self.is_set_up:
            cleaning = asyncio.create_task(
                guarded(self.driver, "clean-up", invoke(self._context_method("exit"), None, None, None))
            )
            try:
                await asyncio.wait([cleaning], timeout=self._timers.clean_up)
                if problem := cleaning.exception() if cleaning.done() else "clean-up did not end in time":
                    log.warning("%s: %s", self.driver.name, problem)
            finally:
                await abandon([cleaning])

    async def _keep_discovering(self) -> NoReturn:
        clock, timers = asyncio.get_running_loop().time, self._timers
        backoff, futile, pace = Backoff(_FIRST_RETRY, timers.rescan_with_changes), 0, Pace()
        watching, doubts = asyncio.Event(), Doubts(self.driver.discovery_grace, self.driver.host_root)
        following = asyncio.create_task(self._follow_changes(watching))
        try:
            async with move_on_after(_CHANGES_HEAD_START):  # A watch that starts now needs no second discovery.
                await watching.wait()
            while True:
                await pace.rest()
                self._wanted.clear()
                self._during_discovery.clear()
                if self._failing_since is None:  # What came before a failure is no sign of life during it.
                    self._since_success.clear()
                before, findings, self._cost = self._known.value, list[object](), 0.0
                has_ended = await self._attempt("discover", self._discover_into(findings), findings)
                used = cpu_time()
                if has_ended:
                    self._since_success.clear()
                    found = from_findings(findings, self._known.value)
                    self._publish(await doubts.added_to(found, findings, self._known.value, clock()))
                findings.clear()  # The snapshot has kept its own copies of the devices that did not change.
                await asyncio.sleep(0)  # What the snapshot's followers do is part of the cost.
                pace.charge(self._cost + cpu_time() - used)
                delay = self.driver.rescan_interval or (
                    timers.rescan if following.done() else timers.rescan_with_changes
                )
                if self._failing_since is not None:
                    delay = min(delay, self._retry_delay(backoff))
                elif doubts.reasons:
                    delay = min(delay, backoff.next(), _LONGEST_RETRY, doubts.next_expiry(clock()) or delay)
                elif not self._known.value.devices:  # At boot, hardware may be moments behind us.
                    delay = min(delay, backoff.next())
                else:
                    backoff.reset()
                ended = clock()
                async with move_on_after(delay):
                    await self._wanted.wait()
                at_once = self._wanted.is_set() and clock() - ended < _FUTILE_RESCAN_PAUSE / 10
                futile = futile + 1 if at_once and self._known.value is before else 0
                if futile == _MOST_FUTILE_RESCANS:
                    log.info("%s: changes() keeps firing and nothing changes; rescanning less often", self.driver.name)
                if futile >= _MOST_FUTILE_RESCANS:  # As when discover touches the files that are watched.
                    await asyncio.sleep(_FUTILE_RESCAN_PAUSE)
        finally:
            await abandon([following, *filter(None, [self._updating])])

    def _publish(self, snapshot: Snapshot) -> None:
        """Publishes a discovery's outcome. It may have read a device before an update that came while it ran."""
        self._has_published = self.is_set_up
        self._unapplied.clear()
        self._has_update = False
        self._hand_on(self._during_discovery.applied_to(snapshot))

    def _update(self, update: Update) -> None:
        self._during_discovery.add(update)
        self._since_success.add(update)
        if self._has_published:  # Until then, the snapshot is empty or a predecessor's.
            self._unapplied.add(update)
            self._has_update = True
            if not self._updating or self._updating.done():
                self._updating = asyncio.create_task(self._apply_updates())

    async def _apply_updates(self) -> None:
        while self._has_update:
            await self._update_pace.rest()
            used, snapshot = cpu_time(), self._unapplied.applied_to(self._known.value)
            self._unapplied.clear()
            self._has_update = False
            self._hand_on(snapshot)
            await asyncio.sleep(0)
            self._update_pace.charge(cpu_time() - used)

    async def _discover_into(self, findings: list[object]) -> None:
        def on_thread() -> object:
            try:
                if not isinstance(result := discover(), Iterable):
                    return result
                for finding in result:  # One by one, so that what comes before a failure is kept.
                    findings.append(finding)
                return findings
            finally:
                self._cost += cpu_time()

        discover, used = self.driver.discover, cpu_time()
        is_async = inspect.iscoroutinefunction(discover) or inspect.isasyncgenfunction(discover)
        result = await invoke(discover if is_async else on_thread, items=findings)
        self._cost += cpu_time() - used if is_async else 0
        if result is not findings:
            raise KubeplugError(f"it returned {result!r:.200}; yield the devices, or return a list of them")

    async def _attempt(self, step: str, work: Coroutine[Any, Any, None], findings: list[object]) -> bool:
        """Waits for `work` however long it takes, and says whether it succeeded. Publishes a failure or a hang."""
        started = asyncio.get_running_loop().time()
        task = asyncio.create_task(guarded(self.driver, step, work))
        try:
            await asyncio.wait([task], timeout=self._grace_left() or self.driver.discovery_grace)
            if not task.done():
                # On a first run, nothing else would ever show the devices that came before the hang.
                reached = [] if self._known.value.attempted else findings.copy()
                hang = f"{step} has not answered for {self.driver.discovery_grace:g} s"
                self._fail(reached, hang, expired=True)
                await asyncio.wait([task])
            task.result()
        except HookError as error:
            if self._failing_since is None:
                self._failing_since = started
            self._fail(findings, str(error), expired=not self._grace_left())
            return False
        finally:
            await abandon([task])
            if task.done():
                work.close()  # In case it never started.
        self._failing_since = None
        return True

    def _fail(self, findings: list[object], failure: str, *, expired: bool) -> None:
        if not self.is_set_up:
            self.set_up_failure = failure
            self.set_up_tried.set()
        # An update is news of its device, which therefore does not become Unknown.
        updated = self._since_success.applied_to(after_failure((), self._known.value, failure, expired=expired))
        self._publish(after_failure(findings, updated, failure, expired=False))

    def _retry_delay(self, backoff: Backoff) -> float:
        """Returns the wait after a failure, which ends no later than the grace does."""
        return min(backoff.next(), _LONGEST_RETRY, self._grace_left() or _LONGEST_RETRY)

    def _grace_left(self) -> float:
        if self._failing_since is None:
            return self.driver.discovery_grace
        return max(0, self._failing_since + self.driver.discovery_grace - asyncio.get_running_loop().time())

    async def _follow_changes(self, watching: asyncio.Event) -> None:
        async def relay() -> None:
            changes = await invoke(self.driver.changes) if has_hook(self.driver, "changes") else None
            watching.set()
            if changes is None:
                return
            try:
                pace = Pace()
                async for item in _read_on_threads(changes) if isinstance(changes, Iterator) else changes:
                    if isinstance(item, Update) and _is_as_discovered(item, self.driver):
                        self._update(item)
                    else:
                        self.rescan()
                    await asyncio.sleep(0)  # An iterator that never waits must not starve the sockets.
                    pace.charge(_COST_OF_A_CHANGE)
                    await pace.rest()
            finally:
                if inspect.isasyncgen(changes):
                    await changes.aclose()

        backoff = Backoff(_FIRST_RETRY, self._timers.rescan_with_changes)
        while True:
            try:
                await guarded(self.driver, "changes", relay())
                return
            except HookError as error:
                log.warning("%s: %s; starting it again", self.driver.name, error)
            await asyncio.sleep(backoff.next())
            self.rescan()


def _is_as_discovered(update: Update, driver: Driver) -> bool:
    """Whether an update has passed all that `discover` does to a device, which may be to leave it out."""
    if not update.offered:
        return not shares_or_excludes(driver.options)
    if update.source is None:
        return True
    # A driver that extends or wraps another may find less than the scans behind the updates that it passes on.
    discoveries = sum("discover" in vars(each) for each in type(driver).__mro__ if each is not Driver)
    return discoveries == 1 and any(value is update.source for value in vars(driver).values())


async def _read_on_threads(items: Iterator[object]) -> AsyncIterator[object]:
    while (item := await in_daemon_thread(lambda: next(items, items), "kubeplug-changes")) is not items:
        yield item
