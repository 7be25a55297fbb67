"""What has happened on a node. Times are those of `time.monotonic`."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kubeplug.errors import describe
from kubeplug.model.text import excerpt
from kubeplug.system.latest import Signal
from kubeplug.wire.client import Connection
from kubeplug.wire.rpc import Reply, Request, RpcError, Unary

KEPT = 2000


@dataclass(frozen=True, slots=True)
class Event:
    number: int
    time: float
    subject: str
    """A resource, a socket, `pod/NAME` or `kubelet`."""
    message: str
    warning: bool

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}"


@dataclass(slots=True, eq=False)
class Call:
    """One gRPC call, in either direction, with its protobuf messages as they were on the wire."""

    time: float
    method: str
    subject: str
    request: Any
    reply: Any = None
    seconds: float | None = None
    """None while it is in flight."""
    status: str = ""
    """gRPC's name for the outcome, such as `OK` or `DEADLINE_EXCEEDED`."""
    error: str = ""


class Timeline:
    """Keeps the last `KEPT` events and calls, and wakes those who wait for a change."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=KEPT)
        self.calls: deque[Call] = deque(maxlen=KEPT)
        self.changes = Signal()

    def touch(self) -> None:
        self.changes.fire()

    def note(self, subject: str, message: str, *, warning: bool = False) -> None:
        number = self.events[-1].number + 1 if self.events else 1
        self.events.append(Event(number, time.monotonic(), excerpt(subject), excerpt(message), warning))
        self.touch()

    def warn(self, subject: str, message: str) -> None:
        self.note(subject, message, warning=True)

    @contextmanager
    def record(self, method: str, subject: str, request: object) -> Iterator[Call]:
        self.calls.append(call := Call(time.monotonic(), method, subject, request))
        self.touch()
        try:
            yield call
            call.status = "OK"
        except asyncio.CancelledError:
            call.status = "CANCELLED"
            raise
        except Exception as error:
            call.status = error.status.name if isinstance(error, RpcError) else "UNKNOWN"
            call.error = describe(error)
            raise
        finally:
            call.seconds = time.monotonic() - call.time
            self.touch()

    async def call(
        self,
        connection: Connection,
        subject: str,
        method: Unary[Request, Reply],
        request: Request,
        timeout: float | None = None,
    ) -> Reply:
        with self.record(method.name, subject, request) as call:
            call.reply = reply = await connection.call(method, request, timeout)
            return reply
