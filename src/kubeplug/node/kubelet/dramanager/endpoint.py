"""One registration of a DRA driver, and the connection that is kept to it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

from kubeplug.model.grant import Claim
from kubeplug.node.context import Context
from kubeplug.node.kubelet.pluginmanager import PluginInfo
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import background
from kubeplug.wire import dra_methods
from kubeplug.wire.client import Connection, dial
from kubeplug.wire.proto import dra_pb2 as pb
from kubeplug.wire.proto import drahealth_pb2 as health_pb
from kubeplug.wire.rpc import Reply, Request, RpcError, Status, Unary

_KEPT_REPORTS = 64
_REDIAL = 0.01, 1.0


@dataclass(frozen=True, slots=True)
class HealthReport:
    time: float
    service: str
    """Such as `v1alpha1.DRAResourceHealth`."""
    message: health_pb.Report


class DraEndpoint:
    """A DRA driver's registration. Its calls are in the timeline, and change nothing on the node."""

    def __init__(self, context: Context, plugin: PluginInfo, service: str, health_service: str | None) -> None:
        self.driver, self.path = plugin.name, plugin.endpoint
        self.get_info = plugin.get_info
        """The call, with the driver's `reply` and the `seconds` that it took."""
        self.time = time.monotonic()
        self.service = service
        """The version that the kubelet chose, such as `v1.DRAPlugin`."""
        self.health_service = health_service
        self.health_reports: deque[HealthReport] = deque(maxlen=_KEPT_REPORTS)
        self.health_ended = ""
        """Why the last health stream ended."""
        self.problem = ""
        """Why it is not connected."""
        self.ended = ""
        """Why it is no longer registered."""
        self.tried = asyncio.Event()
        self._timers, self._timeline = context.timers, context.timeline
        self._insists_on_health = context.release.watches_health_unasked
        self._connection: Connection | None = None

    @property
    def connected(self) -> bool:
        return self._connection is not None and not self._connection.closed

    async def call(self, method: Unary[Request, Reply], request: Request, timeout: float | None = None) -> Reply:
        await self.tried.wait()
        if self._connection is None:
            raise RpcError(Status.UNAVAILABLE, f"{self.driver} is not connected: {self.ended or self.problem}")
        return await self._timeline.call(self._connection, self.driver, method, request, timeout)

    async def prepare(self, claims: Iterable[Claim]) -> pb.PrepareResponse:
        return await self.call(dra_methods.PREPARE[self.service], claims_request(claims), self._timers.prepare)

    async def unprepare(self, claims: Iterable[Claim]) -> pb.UnprepareResponse:
        return await self.call(dra_methods.UNPREPARE[self.service], claims_request(claims), self._timers.prepare)

    def drop(self) -> None:
        """Closes the connection, which is then made again."""
        if self._connection:
            self._connection.close()

    async def run(self, on_change: Callable[[], None], on_health: Callable[[HealthReport | None], None]) -> NoReturn:
        """Stays connected and follows the health stream. `on_health` gets None when a stream has ended."""
        backoff = Backoff(*_REDIAL)
        while True:
            began = time.monotonic()
            try:
                async with dial(self.path) as connection, background(self._follow_health(connection, on_health)):
                    self._connection, self.problem = connection, ""
                    self.tried.set()
                    on_change()
                    await connection.wait_closed()
                    self.problem = "the connection was lost"
                    self._timeline.warn(self.driver, self.problem)
                    on_health(None)
            except RpcError as error:
                self.problem = str(error)
            finally:
                self._connection = None
                self.tried.set()
            on_change()
            if time.monotonic() - began > _REDIAL[1]:
                backoff.reset()
            await asyncio.sleep(backoff.next())

    async def _follow_health(self, connection: Connection, on_health: Callable[[HealthReport | None], None]) -> None:
        if (service := self.health_service) is None:
            return

        def receive(message: health_pb.Report) -> None:
            self.health_reports.append(report := HealthReport(time.monotonic(), service, message))
            on_health(report)

        method = dra_methods.WATCH_HEALTH[service]
        while True:
            ended, is_missing = "the driver ended it", False
            try:
                with self._timeline.record(method.name, self.driver, request := health_pb.Empty()):
                    await connection.stream(method, request, receive)
            except RpcError as error:
                ended, is_missing = str(error), error.status is Status.UNIMPLEMENTED
            if ended != self.health_ended and not connection.closed:
                self._timeline.note(self.driver, f"the health stream has ended: {ended}", warning=not is_missing)
            self.health_ended = ended
            on_health(None)
            if is_missing and not self._insists_on_health:
                return
            await asyncio.sleep(self._timers.health_reopen)


def claims_request(claims: Iterable[Claim]) -> pb.Claims:
    return pb.Claims(claims=[pb.Claim(namespace=claim.namespace, name=claim.name, uid=claim.uid) for claim in claims])
