"""The DRA gRPC services: translates between messages and a `Preparer`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from kubeplug.errors import KubeplugError, describe
from kubeplug.model.grant import Claim
from kubeplug.model.text import name_some, printable, truncated
from kubeplug.plugin import counters
from kubeplug.plugin.dra.claims.cdi import PreparedDevice
from kubeplug.plugin.dra.claims.preparer import Preparer
from kubeplug.plugin.dra.health import report_health
from kubeplug.plugin.dra.pool import Pool
from kubeplug.plugin.dra.quirks import RepeatedPrepares
from kubeplug.plugin.logs import DriverLog, claim_text
from kubeplug.plugin.timers import Timers
from kubeplug.system.latest import Latest, Signal
from kubeplug.system.ratelimit import ConcurrencyLimiter
from kubeplug.system.tasks import background
from kubeplug.wire import dra_methods
from kubeplug.wire.proto import dra_pb2 as pb
from kubeplug.wire.proto import drahealth_pb2
from kubeplug.wire.server import Route, Send, streaming

log = logging.getLogger(__name__)

T = TypeVar("T")

_LONGEST_ERROR = 4096
CLAIMS_AT_ONCE = 8

VERSIONS = (*dra_methods.PREPARE, *dra_methods.WATCH_HEALTH)


class DraService:
    def __init__(
        self, driver: str, node: str, preparer: Preparer, repeats: RepeatedPrepares, pool: Latest[Pool], timers: Timers
    ) -> None:
        self.calls_in_flight = Latest(0)
        self.call_ended = Signal()
        self.resend_health = Signal()
        self._driver = driver
        self._node = node
        self._log = DriverLog(log, driver)
        self._preparer = preparer
        self._repeats = repeats
        self._pool = pool
        self._timers = timers
        # A queue for each step, or a claim that is ready would wait for all that came after it.
        self._preparing, self._merging, self._unpreparing = (
            ConcurrencyLimiter(CLAIMS_AT_ONCE, timers.slow_claim) for _ in range(3)
        )

    def routes(self) -> list[Route]:
        return [
            *(counters.counted_unary(self._driver, method, self._prepare) for method in dra_methods.PREPARE.values()),
            *(
                counters.counted_unary(self._driver, method, self._unprepare)
                for method in dra_methods.UNPREPARE.values()
            ),
            *(streaming(method, self._watch_health) for method in dra_methods.WATCH_HEALTH.values()),
        ]

    async def _watch_health(self, _: drahealth_pb2.Empty, send: Send[drahealth_pb2.Report]) -> None:
        await report_health(self._pool, self.resend_health, self._node, send)

    async def _prepare(self, request: pb.Claims) -> pb.PrepareResponse:
        async def finish(claim: Claim) -> list[PreparedDevice]:
            devices = await self._preparer.merge_in_containers(ready[claim], ready)
            return await self._repeats.to_report(claim, devices, seen_before=ready[claim].seen_before)

        with self._in_flight():
            ready, errors = await self._each(
                "prepare", _claims(request), self._preparer.prepare, self._preparing, self._timers.claim
            )
            finished, late_errors = await self._each("prepare", list(ready), finish, self._merging, self._timers.merge)
        reply = pb.PrepareResponse(claims={uid: pb.Prepared(error=e) for uid, e in (errors | late_errors).items()})
        for claim, devices in finished.items():
            prepared = reply.claims[claim.uid]
            for device in devices:
                prepared.devices.add(
                    request_names=[device.request],
                    pool_name=self._node,
                    device_name=device.result.name,
                    cdi_device_ids=device.cdi_ids,
                    share_id=device.result.share_id,
                )
            names = name_some(list(dict.fromkeys(device.result.name for device in devices)))
            self._log.of_claim(logging.INFO, claim, f"prepared {names or 'no further devices'}")
        return reply

    async def _unprepare(self, request: pb.Claims) -> pb.UnprepareResponse:
        claims = _claims(request)
        with self._in_flight():
            done, errors = await self._each(
                "unprepare", claims, self._preparer.unprepare, self._unpreparing, self._timers.claim
            )
        for claim in done:
            self._log.of_claim(logging.INFO, claim, "unprepared")
        return pb.UnprepareResponse(claims={c.uid: pb.Unprepared(error=errors.get(c.uid, "")) for c in claims})

    async def _each(
        self,
        verb: str,
        claims: Sequence[Claim],
        step: Callable[[Claim], Awaitable[T]],
        limiter: ConcurrencyLimiter,
        timeout: float,
    ) -> tuple[dict[Claim, T], dict[str, str]]:
        """Runs `step` for the claims side by side. Returns the results, and the errors by UID."""
        results, errors = {}, {}

        async def attempt(claim: Claim) -> None:
            try:
                async with limiter.slot(), asyncio.timeout(timeout):
                    results[claim] = await step(claim)
                    return
            except TimeoutError:
                problem = f"it is still running after {timeout:g} s; the kubelet's next attempt waits for it"
            except Exception as error:
                if not isinstance(error, KubeplugError | OSError):
                    self._log.exception(f"{verb} failed")
                problem = describe(error)
            counters.CLAIM_FAILURES[self._driver, f"Node{verb.title()}Resources"] += 1
            self._log.of_claim(logging.ERROR, claim, f"cannot {verb} it: {problem}")
            errors[claim.uid] = truncated(
                printable(f"cannot {verb} the claim {claim_text(claim)}: {problem}"), _LONGEST_ERROR
            )

        async with background() as spawn:
            if tasks := [spawn(attempt(claim)) for claim in claims]:
                await asyncio.wait(tasks)
        return results, errors

    @contextmanager
    def _in_flight(self) -> Iterator[None]:
        self.calls_in_flight.set(self.calls_in_flight.value + 1)
        try:
            yield
        finally:
            self.calls_in_flight.set(self.calls_in_flight.value - 1)
            self.call_ended.fire()


def _claims(request: pb.Claims) -> list[Claim]:
    return list({c.uid: Claim(namespace=c.namespace, name=c.name, uid=c.uid) for c in request.claims}.values())
