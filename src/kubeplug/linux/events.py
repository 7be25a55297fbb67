"""Says when to scan again: inotify on /dev, and the kernel's uevents for what /dev does not show.

Neither is enough. Binding one member of an IOMMU group touches no file, and a network namespace that
belongs to a user namespace gets no uevents.
"""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, aclosing, contextmanager
from glob import escape
from pathlib import Path

from kubeplug.system.watch import watch

log = logging.getLogger(__name__)

_NETLINK_KOBJECT_UEVENT = 15
_FROM_THE_KERNEL = 1  # udev repeats the events in group 2.
# With these, a flood takes a few hundredths of the CPU.
_MOST_AT_ONCE = 200
_PAUSE = 0.01

Listener = Callable[[Mapping[str, str]], None]


async def changes(
    root: Path, *, subsystems: Collection[str] = (), paths: Collection[str] = (), on_uevent: Listener | None = None
) -> AsyncGenerator[None, None]:
    """Yields once when it is listening, and then after changes; a burst may yield only once.

    `subsystems` are the kernel's, such as `pci` and `drm`. `paths` are the host's, as `kubeplug.watch` takes them.
    `on_uevent` gets each uevent's keys first, on the event loop, for the little that sysfs does not show afterwards.
    """
    if isinstance(subsystems, str) or isinstance(paths, str):
        raise TypeError("subsystems and paths are lists, as in subsystems=['pci']")
    patterns = {os.path.join(escape(os.fspath(root)), path.lstrip("/")) for path in paths}
    changed = asyncio.Event()

    async def relay() -> None:
        async with aclosing(watch(patterns)) as files:
            async for _ in files:
                changed.set()
                await asyncio.sleep(0)

    with ExitStack() as stack:
        if subsystems:
            try:
                listener = stack.enter_context(open_uevents())
                stack.enter_context(on_uevents(listener, subsystems, changed.set, on_uevent))
            except OSError as error:
                log.warning("cannot hear the kernel's uevents (%s), so some changes wait for a scan", error)
        watching = asyncio.create_task(relay())
        watching.add_done_callback(lambda _: changed.set())
        try:
            while await changed.wait() and not watching.done():
                changed.clear()
                yield
            watching.result()
        finally:
            watching.cancel()
            await asyncio.wait([watching])


@contextmanager
def open_uevents() -> Iterator[socket.socket]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_KOBJECT_UEVENT) as listener:
        listener.bind((0, _FROM_THE_KERNEL))
        yield listener


@contextmanager
def on_uevents(
    listener: socket.socket, subsystems: Collection[str], notify: Callable[[], None], on_uevent: Listener | None = None
) -> Iterator[None]:
    """Calls `notify` on each uevent of `subsystems`, and when some were lost."""
    wanted = {f"SUBSYSTEM={name}".encode() for name in subsystems}
    loop = asyncio.get_running_loop()
    resuming: asyncio.Handle

    def drain() -> None:
        nonlocal resuming
        loop.remove_reader(listener)
        resuming = loop.call_later(_PAUSE, loop.add_reader, listener, drain)
        for _ in range(_MOST_AT_ONCE):
            try:
                lines = listener.recv(8192).split(b"\0")
            except BlockingIOError:
                return
            except OSError:  # The queue overflowed, so anything may have happened.
                notify()
                return
            if not wanted.isdisjoint(lines):
                notify()
                if on_uevent:
                    pairs = (os.fsdecode(line).partition("=") for line in lines[1:] if line)
                    on_uevent({key: value for key, _, value in pairs})

    listener.setblocking(False)
    resuming = loop.call_soon(loop.add_reader, listener, drain)
    try:
        yield
    finally:
        resuming.cancel()
        loop.remove_reader(listener)
