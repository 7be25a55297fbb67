"""Listening sockets: takes their connections, and clears away those that killed processes leave."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from kubeplug.system.descriptors import close_on_fork
from kubeplug.system.tasks import stop

log = logging.getLogger(__name__)

_RETRY = 0.1
_CLOSING_TIME = 0.001


class Acceptor:
    """Runs `converse` for each connection, whose failure is its own. It accepts one in each pass of the loop.

    `asyncio.start_server` takes a whole backlog at once, and so would use up the descriptors before a limit applies.
    """

    def __init__(
        self,
        listener: socket.socket,
        address: str,
        converse: Callable[[socket.socket], Coroutine[Any, Any, None]],
        on_change: Callable[[], None],
        pause: float = 0,
    ) -> None:
        """`on_change` is called when a client has come or gone, and may drop others. `pause` follows each client."""
        self.accepted = 0
        self.clients: dict[socket.socket, asyncio.Task[None]] = {}
        """Oldest first."""
        self._listener = listener
        self._address = address
        self._converse = converse
        self._on_change = on_change
        self._pause = pause
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._resumption: asyncio.TimerHandle | None = None
        self._is_failing = False
        listener.setblocking(False)
        self._resume()

    def drop(self, client: socket.socket) -> None:
        self.clients.pop(client).cancel()

    def drop_oldest_over(self, most: int) -> None:
        while len(self.clients) > most:
            self.drop(next(iter(self.clients)))

    async def drop_all(self) -> None:
        await stop(*self._tasks)

    def stop_accepting(self) -> None:
        self._loop.remove_reader(self._listener)
        if self._resumption:
            self._resumption.cancel()

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _rest(self, seconds: float) -> None:
        self.stop_accepting()
        self._resumption = self._loop.call_later(seconds, self._resume)

    def _accept(self) -> None:
        if len(self._tasks) > len(self.clients):  # A client that was dropped still has its descriptor.
            self._rest(_CLOSING_TIME)
            return
        try:
            client = close_on_fork(self._listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            if not self._is_failing:
                log.warning("cannot accept a connection on %s: %s; still trying", self._address, error.strerror)
            self._is_failing = True
            self._rest(_RETRY)  # The connection stays in the backlog, so the socket stays readable.
            return

        def forget(task: asyncio.Task[None]) -> None:
            client.close()  # A task that is cancelled before it starts cannot do so.
            self.clients.pop(client, None)
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                log.error("a connection on %s has failed", self._address, exc_info=error)
            self._on_change()

        client.setblocking(False)
        self.clients[client] = task = self._loop.create_task(self._converse(client))
        task.add_done_callback(forget)
        self._tasks.add(task)
        self.accepted, self._is_failing = self.accepted + 1, False
        self._on_change()
        if self._pause:
            self._rest(self._pause)


def remove_if_dead(path: str | os.PathLike[str]) -> bool:
    """Removes a stream socket's file if no process is bound to it, and says whether there is no such process.

    The probe is a datagram socket, to which a live one answers that its type is wrong. A stream would be refused
    by one that is about to listen too, and would wake one that does.
    """
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            probe.connect(os.fspath(path))
    except ConnectionRefusedError:
        with suppress(OSError):
            os.unlink(path)
        return True
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
