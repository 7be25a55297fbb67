"""One registration of a device plugin, and the connection that came of it."""

import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from kubeplug.node.timeline import Timeline
from kubeplug.wire import methods
from kubeplug.wire.client import Connection, dial
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.rpc import Reply, Request, RpcError, Status, Unary

_KEPT_LISTS = 16


@dataclass(frozen=True, slots=True)
class ReceivedList:
    time: float
    message: pb.DeviceList


class Endpoint:
    """A device plugin's registration. The devices are in `DeviceState`, so a new endpoint starts from nothing."""

    def __init__(self, request: pb.RegisterRequest, timeline: Timeline) -> None:
        self.request = request
        """As the plugin sent it, or as made from its `GetInfo` reply."""
        self.time = time.monotonic()
        self.path: Path | None = None
        self.options = pb.Options()
        self.accepted = False
        self.ended = ""
        """Why it was refused, or why its connection ended."""
        self.lists: deque[ReceivedList] = deque(maxlen=_KEPT_LISTS)
        self._timeline = timeline
        self._connection: Connection | None = None
        self._why_dropped = ""

    @property
    def resource(self) -> str:
        return self.request.resource_name

    @property
    def connected(self) -> bool:
        return self.accepted and self._connection is not None and not self._connection.closed

    async def call(self, method: Unary[Request, Reply], request: Request, timeout: float | None = None) -> Reply:
        """Any call of the device plugin API. It is in the timeline, and changes nothing on the node."""
        if self._connection is None:
            raise RpcError(Status.UNAVAILABLE, f"the plugin for {self.resource} is not connected")
        return await self._timeline.call(self._connection, self.resource, method, request, timeout)

    def drop(self, why: str = "the node dropped the connection") -> None:
        """Closes the connection, and touches no file."""
        if self._connection:
            self._why_dropped = why
            self._connection.close()

    @asynccontextmanager
    async def connect(self, wait: float) -> AsyncIterator[None]:
        assert self.path is not None
        async with dial(self.path, wait=wait) as connection:
            self._connection = connection
            try:
                self.options = await self.call(methods.GET_OPTIONS, pb.Empty())
                yield
            finally:
                self._connection = None

    async def follow(self, on_list: Callable[[pb.DeviceList], None]) -> str:
        """Reads `ListAndWatch` to its end, and says how that came."""

        def receive(message: pb.DeviceList) -> None:
            self.lists.append(ReceivedList(time.monotonic(), message))
            on_list(message)

        assert self._connection is not None
        try:
            with self._timeline.record(methods.LIST_AND_WATCH.name, self.resource, request := pb.Empty()):
                await self._connection.stream(methods.LIST_AND_WATCH, request, receive)
        except RpcError as error:
            return self._why_dropped or str(error)
        return "the plugin ended ListAndWatch"
