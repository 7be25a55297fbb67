"""Decides when a driver's ResourceSlices are looked at and written, and asks nothing while they are right."""

import asyncio
import logging
import random
from contextlib import aclosing, suppress
from typing import NoReturn

from kubeplug.cluster import api
from kubeplug.cluster.api import RESOURCE_SLICES, ApiError, Cluster
from kubeplug.errors import KubeplugError, describe
from kubeplug.plugin.dra.slices.layout import Pool
from kubeplug.plugin.dra.slices.writer import SliceWriter
from kubeplug.plugin.logs import DriverLog
from kubeplug.system.latest import Latest
from kubeplug.system.ratelimit import Backoff, TokenBucket
from kubeplug.system.tasks import first_of

log = logging.getLogger(__name__)

WRITE_BURST = 20
WRITE_INTERVAL = 1.0
REPAIR_BURST = 5
REPAIR_INTERVAL = 10.0
SPREAD = 10.0, 30.0
"""Every node loses an API server at the same moment. Those with nothing to write come back over this many seconds."""

_SETTLED_AFTER = 1.0
_WIPE_IS_OVER_AFTER = 0.1


class Publisher:
    """Lists, writes what differs, and watches. Any change that is not our own starts that again."""

    def __init__(
        self, cluster: Cluster, driver: str, node: str, pool: Latest[Pool], registrations: Latest[int]
    ) -> None:
        """A kubelet that registers us may just have wiped the slices."""
        self.problem: Latest[str | None] = Latest("publishing the ResourceSlices")
        self._cluster = cluster
        self._fields = api.slices_of(node, driver)
        self._pool = pool
        self._registrations = registrations
        self._log = DriverLog(log, driver)
        self._writer = SliceWriter(cluster, driver, node)
        self._writing = asyncio.Lock()
        self._published: Pool | None = None
        """What the slices say, unless there is reason to doubt that."""
        self._watch_failed = False
        self._after_error = Backoff(0.1, 10.0)
        self._after_change = Backoff(0.02, 1.0)
        self._spread = Backoff(*SPREAD)
        self._updates = TokenBucket(WRITE_BURST, WRITE_INTERVAL)
        self._repairs = TokenBucket(REPAIR_BURST, REPAIR_INTERVAL)
        self._edited = False
        """Somebody else has written a slice, and may do so again. The kubelet only deletes."""
        self._warned_of_rival = False

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._list_and_follow()
                delay = max(self._after_change.next(), self._pause_for_rival())
            except (api.Conflict, api.NotFound, api.Expired) as error:
                self._log.debug(f"{error}; listing again")
                delay = self._after_change.next()
            except api.Unavailable as error:
                self._report(str(error))
                self._writer.doubt_missing_gates()  # It may be being upgraded.
                if await self._waited_in_the_crowd():
                    continue
                delay = self._after_error.next()
            except KubeplugError as error:
                self._report(str(error))
                delay = self._after_error.next()
            except Exception as error:  # A proxy or a webhook can answer anything, and pods still need us.
                self._log.debug("publishing failed", exc_info=error)
                self._report(f"cannot publish the ResourceSlices: {describe(error)}")
                delay = self._after_error.next()
            await asyncio.sleep(delay)

    async def _waited_in_the_crowd(self) -> bool:
        """False as soon as there may be something to write."""
        if self._published is None:
            return False
        if await first_of(self._pool.changed_from(self._published), self._registered_within_spread()):
            self._published = None
        return self._published is not None

    async def _registered_within_spread(self) -> bool:
        seconds = random.uniform(0, self._spread.next())
        return await self._registrations.changed_from(self._registrations.value, seconds)

    def _pause_for_rival(self) -> float:
        pause = self._repairs.delay() if self._edited else 0.0
        if pause and not self._warned_of_rival:
            self._warned_of_rival = True
            fix = "look for another instance with this node's name, or a controller"
            self._log.warning(f"something else keeps changing our ResourceSlices; {fix}")
        return pause

    async def _list_and_follow(self) -> None:
        version = await self._writer.list()
        synced = await self._sync()
        self._edited = False
        if not self._watch_failed:
            self._report(None)
        await first_of(self._until_foreign_change(version), self._follow_pool(synced), self._settle())
        self._published = None

    async def _sync(self) -> Pool:
        self._published, done = None, False
        while not done:
            rounds = self._writer.rounds
            done = await self._writer.try_sync(pool := self._pool.value)
            if self._writer.rounds > rounds:
                (self._repairs if self._edited else self._updates).take()
        self._published = pool
        return pool

    async def _settle(self) -> None:
        await asyncio.sleep(_SETTLED_AFTER)
        self._watch_failed = False
        self._report(None)
        for backoff in self._after_error, self._after_change, self._spread:
            backoff.reset()
        await asyncio.Event().wait()

    async def _follow_pool(self, synced: Pool) -> NoReturn:
        while True:
            await self._pool.changed_from(synced)
            await asyncio.sleep(self._updates.delay())
            async with self._writing:
                synced = await self._sync()

    async def _until_foreign_change(self, version: str) -> None:
        pause, clock = Backoff(0.05, 10.0), asyncio.get_running_loop().time
        while True:
            started = clock()
            try:
                if (reached := await self._watch(version)) is None:
                    return
            except ApiError as error:
                self._watch_failed = not isinstance(error, api.Expired)
                raise
            version = reached
            if clock() - started > _SETTLED_AFTER:  # A server that shuts down ends all its watches at once.
                pause.reset()
                await self._registered_within_spread()
                self._spread.reset()
            else:
                await asyncio.sleep(pause.next())

    async def _watch(self, version: str) -> str | None:
        """The version that it ended at, or None if somebody else has changed a slice.

        A wipe deletes the slices one by one, and would take what we wrote meanwhile, so this waits for its end.
        """
        deleted: set[str] = set()
        changes = self._cluster.watch(RESOURCE_SLICES, version, fields=self._fields)
        with suppress(TimeoutError):
            async with aclosing(changes), asyncio.timeout(None) as quiet:
                async for change in changes:
                    version = change.object["metadata"]["resourceVersion"]
                    async with self._writing:  # A write's event can overtake its reply.
                        if self._writer.is_own(change):
                            continue
                    self._published, self._edited = None, change.type != "DELETED"
                    deleted.add(change.object["metadata"]["name"])
                    if self._edited or deleted >= self._writer.stored.keys():
                        break
                    quiet.reschedule(asyncio.get_running_loop().time() + _WIPE_IS_OVER_AFTER)
        return None if deleted else version

    def _report(self, problem: str | None) -> None:
        if problem and problem != self.problem.value:
            self._log.error(f"{problem}; still trying")
        self.problem.set(problem)
