"""What the registrations of all resources share, so that hundreds are quick, and fit in 1,024 descriptors."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Callable, Set, Sized
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from kubeplug.system.descriptors import descriptor_limit
from kubeplug.system.files import PinnedFile
from kubeplug.system.latest import Signal
from kubeplug.system.ratelimit import ConcurrencyLimiter
from kubeplug.wire.client import Connection, dial
from kubeplug.wire.methods import KUBELET_SOCKET

log = logging.getLogger(__name__)

DESCRIPTORS_A_RESOURCE = 3
"""Its lock, its socket, and the kubelet's connection."""

_MOST_CALLS = 8
_SLOW_CALL = 0.25
_LONGEST_GC_PAUSE = 1.0


def most_resources(limit: int) -> int:
    """Returns how many resources that many descriptors can serve. The rest are for discovery, files and clients."""
    return max(1, (limit - 24 - limit // 12) // DESCRIPTORS_A_RESOURCE)


class Registrar:
    def __init__(self, directory: Path, resources: Sized, held: Callable[[], Set[str]]) -> None:
        """`held` returns the resources that pods hold."""
        self.kubelet_socket = directory / KUBELET_SOCKET
        self.directory_changes = Signal()
        self._held = held
        self._calls = ConcurrencyLimiter(_MOST_CALLS, _SLOW_CALL)
        self._callers = 0
        self._connection: tuple[int, Connection] | None = None
        """With the number of its kubelet. It lasts while there are callers."""
        self._dialled = AsyncExitStack()
        self._dialling = asyncio.Lock()
        self._late_change: asyncio.TimerHandle | None = None
        self._gc_resumption: asyncio.TimerHandle | None = None
        self._resources = resources
        self._admitted: set[object] = set()
        self._refused_at: int | None = None
        self._kubelet: PinnedFile | None = None
        self._kubelets = 0

    def kubelet(self) -> int:
        """Returns the number of the last socket that was seen at `kubelet_socket`. Raises `OSError`."""
        if self._kubelet is None or not self._kubelet.in_place:
            self._unpin()
            if self.kubelet_socket.exists():
                self._kubelet = PinnedFile(self.kubelet_socket)
                self._kubelets += 1
        return self._kubelets

    def note_directory_change(self) -> None:
        """Wakes the registrations. While many queue, the changes are their own new sockets, so that can wait."""
        if self._callers <= _MOST_CALLS or not (self._kubelet and self._kubelet.in_place):
            self._tell_of_change()
        elif not self._late_change:
            self._late_change = asyncio.get_running_loop().call_later(_SLOW_CALL, self._tell_of_change)

    def _tell_of_change(self) -> None:
        if self._late_change:
            self._late_change.cancel()
        self._late_change = None
        self.directory_changes.fire()

    @asynccontextmanager
    async def turn(self, resource: str) -> AsyncIterator[None]:
        """Waits for the resource's turn to call Register. Those that pods hold go first.

        After a reboot the kubelet fails, for good, each pod whose resource is not listed within about a second.
        """
        self._callers += 1
        try:
            if self._callers > _MOST_CALLS:
                self._pause_gc()
            async with self._calls.slot(first=resource in self._held()):
                yield
        finally:
            self._callers -= 1
            if not self._callers:
                await self._hang_up()

    async def connection(self, kubelet: int) -> Connection:
        """Returns one that all callers share, since making it costs as much as a call. Ask during a `turn`."""
        async with self._dialling:
            if not self._connection or self._connection[0] != kubelet or self._connection[1].closed:
                await self._hang_up()
                self._connection = kubelet, await self._dialled.enter_async_context(dial(self.kubelet_socket))
            return self._connection[1]

    async def _hang_up(self) -> None:
        self._connection = None
        await self._dialled.pop_all().aclose()

    def _pause_gc(self) -> None:
        """The collector would take a quarter of the time, as the new connections have it go over every device."""
        if gc.isenabled():
            gc.disable()
            self._gc_resumption = asyncio.get_running_loop().call_later(_LONGEST_GC_PAUSE, self._resume_gc)

    def _resume_gc(self) -> None:
        if self._gc_resumption:
            self._gc_resumption.cancel()
            self._gc_resumption = None
            gc.enable()

    def admit(self, registration: object) -> bool:
        """Sets descriptors aside for it, and says whether there were enough. Without them, none would be served."""
        if len(self._admitted) < (most := most_resources(limit := descriptor_limit())):
            self._admitted.add(registration)
        elif registration not in self._admitted and self._refused_at != limit:
            self._refused_at = limit
            log.error(
                "the limit of %d open files is enough for %d resources, so the other %d wait; raise it to %d, "
                "with LimitNOFILE= under systemd, or with 'ulimit -n'",
                limit,
                most,
                len(self._resources) - len(self._admitted),
                max(1024, 2 * DESCRIPTORS_A_RESOURCE * len(self._resources)),
            )
        return registration in self._admitted

    def dismiss(self, registration: object) -> None:
        self._admitted.discard(registration)

    def close(self) -> None:
        if self._late_change:
            self._late_change.cancel()
        self._resume_gc()
        self._unpin()

    def _unpin(self) -> None:
        if self._kubelet:
            self._kubelet.close()
        self._kubelet = None
