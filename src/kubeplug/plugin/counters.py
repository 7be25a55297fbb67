"""Counts what this process does. Plain numbers, so that only `--listen` pays for a metrics library."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from kubeplug.wire.rpc import Reply, Request, RpcError, Status, Unary
from kubeplug.wire.server import Route, unary

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 45.0)


@dataclass
class Durations:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


# A plugin is a resource under the device plugin API, and a driver under DRA.
REGISTRATIONS: Counter[str] = Counter()
"""By plugin."""
CALLS: Counter[tuple[str, str, str]] = Counter()
"""By plugin, method and gRPC status."""
CALL_DURATIONS: defaultdict[tuple[str, str], Durations] = defaultdict(Durations)
"""By plugin and method."""
ALLOCATIONS: Counter[str] = Counter()
"""Grants, by resource."""
CLAIM_FAILURES: Counter[tuple[str, str]] = Counter()
"""By driver and method. The call that carried them still counts as OK."""
HOOK_FAILURES: Counter[tuple[str, str]] = Counter()
"""By driver and hook."""
API_REQUESTS: Counter[tuple[str, str, str]] = Counter()
"""By verb, kind and result."""


def counted_unary(plugin: str, method: Unary[Request, Reply], answer: Callable[[Request], Awaitable[Reply]]) -> Route:
    async def timed(request: Request) -> Reply:
        started, status = time.monotonic(), Status.CANCELLED
        try:
            reply = await answer(request)
            status = Status.OK
            return reply
        except Exception as error:
            status = error.status if isinstance(error, RpcError) else Status.INTERNAL
            raise
        finally:
            CALLS[plugin, method.name, status.name] += 1
            CALL_DURATIONS[plugin, method.name].add(time.monotonic() - started)

    return unary(method, timed)
