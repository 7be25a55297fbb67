"""Deletes the ResourceSlices of drivers that cannot prepare claims, so that no pod is scheduled for them."""

import asyncio

from kubeplug.cluster.api import RESOURCE_SLICES, ApiError, NotFound, NotServed, slices_of
from kubeplug.node.context import Context
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import Spawn


class Wiper:
    def __init__(self, context: Context, spawn: Spawn) -> None:
        self._context, self._spawn = context, spawn
        self._pending: dict[str, asyncio.Task[None]] = {}
        self.tried_at_start = asyncio.Event()

    def schedule(self, driver: str) -> None:
        """More bad news does not restart the timer."""
        if driver not in self._pending:
            delay = self._context.timers.wipe_delay if self._context.release.delays_wiping else 0
            self._pending[driver] = self._spawn(self.wipe(driver, delay))

    def cancel(self, driver: str) -> None:
        if task := self._pending.pop(driver, None):
            task.cancel()

    async def wipe(self, driver: str | None, delay: float) -> None:
        """Without a driver, all of the node's."""
        context = self._context
        backoff = Backoff(context.timers.first_backoff, context.timers.longest_backoff)
        while True:
            await asyncio.sleep(delay)
            try:
                await context.cluster.delete_all(RESOURCE_SLICES, fields=slices_of(context.node_name, driver))
                await context.slices.refresh()
            except (NotFound, NotServed):
                pass
            except ApiError as error:
                context.timeline.warn(driver or "kubelet", f"cannot wipe the ResourceSlices: {error}")
                delay = backoff.next()
                continue
            finally:
                self.tried_at_start.set()
            if driver:
                context.timeline.note(driver, "wiped its ResourceSlices")
            return
