"""The life of one driver instance: set-up, discovery again and again, and clean-up."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from kubeplug.driver import Driver, has_hook
from kubeplug.errors import KubeplugError
from kubeplug.plugin.inventory.hooks import HookError, abandon, guarded, invoke, is_async
from kubeplug.plugin.inventory.snapshot import Snapshot, after_failure, from_findings
from kubeplug.system.latest import Latest
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.threads import in_daemon_thread

log = logging.getLogger(__name__)

_RESCAN_INTERVAL = 10.0
_RESCAN_INTERVAL_WITH_CHANGES = 60.0
_FIRST_RETRY = 0.05
_LONGEST_RETRY = 10.0
_CLEAN_UP_PATIENCE = 5.0
_MOST_FUTILE_RESCANS = 30
_FUTILE_RESCAN_PAUSE = 0.1


class Discovery:
    def __init__(
        self, driver: Driver, known: Latest[Snapshot], publish: Callable[["Discovery", Snapshot], None]
    ) -> None:
        """`known` is what a failed discovery falls back on."""
        self.driver = driver
        self._known = known
        self._publish = partial(publish, self)
        self._wanted = asyncio.Event()
        self.is_set_up = False
        self._failing_since: float | None = None

    def rescan(self) -> None:
        self._wanted.set()

    async def run(self) -> NoReturn:
        try:
            await self._set_up_and_discover()
        finally:
            await self._clean_up()

    async def _set_up_and_discover(self) -> NoReturn:
        backoff = Backoff(_FIRST_RETRY, _LONGEST_RETRY)
        while not await self._attempt("set-up", self._set_up(), []):
            await asyncio.sleep(backoff.next())
        self._failing_since = None
        following = asyncio.create_task(self._follow_changes())
        try:
            await asyncio.sleep(0)  # A watch that starts now needs no second discovery.
            await self._keep_discovering(following)
        finally:
            await abandon([following])

    async def _set_up(self) -> None:
        await invoke(self._context_method("enter"))
        self.is_set_up = True

    def _context_method(self, step: str) -> Any:
        blocking = None if has_hook(self.driver, f"__a{step}__") else getattr(self.driver, f"__{step}__", None)
        return blocking or getattr(self.driver, f"__a{step}__")

    async def _clean_up(self) -> None:
        if self.is_set_up:
            cleaning = asyncio.create_task(
                guarded(self.driver, "clean-up", invoke(self._context_method("exit"), None, None, None))
            )
            try:
                await asyncio.wait([cleaning], timeout=_CLEAN_UP_PATIENCE)
                if problem := cleaning.exception() if cleaning.done() else "clean-up did not end in time":
                    log.warning("%s: %s", self.driver.name, problem)
            finally:
                await abandon([cleaning])

    async def _keep_discovering(self, following: asyncio.Task[None]) -> NoReturn:
        clock = asyncio.get_running_loop().time
        backoff, futile = Backoff(_FIRST_RETRY, _RESCAN_INTERVAL_WITH_CHANGES), 0
        while True:
            self._wanted.clear()
            before = self._known.value
            await self._discover_once()
            delay = self.driver.rescan_interval or (
                _RESCAN_INTERVAL if following.done() else _RESCAN_INTERVAL_WITH_CHANGES
            )
            if self._failing_since is not None:
                delay = min(delay, backoff.next(), _LONGEST_RETRY, self._grace_left() or _LONGEST_RETRY)
            elif not self._known.value.devices:  # At boot, the hardware may be moments behind us.
                delay = min(delay, backoff.next())
            else:
                backoff.reset()
            ended = clock()
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._wanted.wait()
            at_once = self._wanted.is_set() and clock() - ended < _FUTILE_RESCAN_PAUSE / 10
            futile = futile + 1 if at_once and self._known.value is before else 0
            if futile == _MOST_FUTILE_RESCANS:
                log.info("%s: changes() keeps firing and nothing changes; rescanning less often", self.driver.name)
            if futile >= _MOST_FUTILE_RESCANS:  # As when discover touches the files that are watched.
                await asyncio.sleep(_FUTILE_RESCAN_PAUSE)

    async def _discover_once(self) -> None:
        findings: list[object] = []
        if await self._attempt("discover", self._discover_into(findings), findings):
            self._failing_since = None
            self._publish(from_findings(findings, self._known.value))

    async def _discover_into(self, findings: list[object]) -> None:
        """Collects as it goes, so that what came before an exception or a hang is not lost."""

        def collect(result: Any) -> Any:
            if not isinstance(result, Iterable):
                return result
            for finding in result:
                findings.append(finding)
            return ()

        discover = self.driver.discover
        if is_async(discover):
            result: Any = discover()
        else:
            result = await in_daemon_thread(lambda: collect(discover()), "kubeplug-discover")
        if inspect.isawaitable(result):
            result = collect(await result)
        if isinstance(result, AsyncIterable):
            async for finding in result:
                findings.append(finding)
        elif result != ():
            raise KubeplugError(f"it returned {result!r:.200}; yield the devices, or return a list of them")

    async def _attempt(self, step: str, work: Coroutine[Any, Any, None], findings: list[object]) -> bool:
        """Waits for `work` however long it takes, and publishes its failure or its being stuck."""
        started = asyncio.get_running_loop().time()
        task = asyncio.create_task(guarded(self.driver, step, work))
        try:
            await asyncio.wait([task], timeout=self._grace_left() or self.driver.discovery_grace)
            if not task.done():
                stuck = f"{step} has not answered for {self.driver.discovery_grace:g} s"
                # On a first run, nothing else would ever show the devices that came before the hang.
                reached = [] if self._known.value.attempted else findings.copy()
                self._publish(after_failure(reached, self._known.value, stuck, expired=True))
                await asyncio.wait([task])
            task.result()
        except HookError as error:
            if self._failing_since is None:
                self._failing_since = started
            self._publish(after_failure(findings, self._known.value, str(error), expired=not self._grace_left()))
            return False
        finally:
            await abandon([task])
            if task.done():
                work.close()  # In case it never started.
        return True

    def _grace_left(self) -> float:
        if self._failing_since is None:
            return self.driver.discovery_grace
        return max(0, self._failing_since + self.driver.discovery_grace - asyncio.get_running_loop().time())

    async def _follow_changes(self) -> None:
        backoff = Backoff(_FIRST_RETRY, _RESCAN_INTERVAL_WITH_CHANGES)

        async def relay() -> None:
            changes: Any = self.driver.changes()
            if inspect.isawaitable(changes):
                changes = await changes
            if changes is None:
                return
            try:
                async for _ in _read_on_threads(changes) if isinstance(changes, Iterator) else changes:
                    self.rescan()
                    await asyncio.sleep(0)  # An iterator that never waits must not starve the sockets.
            finally:
                if inspect.isasyncgen(changes):
                    await changes.aclose()

        while True:
            try:
                await guarded(self.driver, "changes", relay())
                return
            except HookError as error:
                log.warning("%s: %s; starting it again", self.driver.name, error)
            await asyncio.sleep(backoff.next())
            self.rescan()


async def _read_on_threads(items: Iterator[object]) -> AsyncIterator[None]:
    while await in_daemon_thread(lambda: next(items, items), "kubeplug-changes") is not items:
        yield
