"""Keeps a copy of one kind's objects up to date."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from kubeplug.cluster.api import ApiError, Cluster, Expired, Fields, Kind
from kubeplug.node.timeline import Timeline
from kubeplug.system.ratelimit import Backoff


async def follow(
    cluster: Cluster,
    kind: Kind,
    refresh: Callable[[], Awaitable[str]],
    timeline: Timeline,
    *,
    fields: Fields | None = None,
    until: tuple[type[ApiError], ...] = (),
) -> None:
    """Calls `refresh`, which lists and returns the version, after each change: a late event can then undo nothing."""
    backoff, problem = Backoff(0.05, 2.0), ""
    while True:
        try:
            async with aclosing(cluster.watch(kind, await refresh(), fields=fields)) as changes:
                async for _ in changes:
                    backoff.reset()
                    await refresh()
                    problem = ""
        except until:
            return
        except Expired:
            pass
        except ApiError as error:
            if problem != (problem := str(error)):
                timeline.warn("scheduler", problem)
        await asyncio.sleep(backoff.next())
