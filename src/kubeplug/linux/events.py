"""Says when to scan again: inotify on /dev, and the kernel's uevents for what /dev does not show.

Neither is enough. Binding one member of an IOMMU group touches no file, and a network namespace that
belongs to a user namespace gets no uevents.
"""

import asyncio
import logging
import os
import re
import socket
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import dataclass
from glob import escape
from pathlib import Path

from kubeplug.linux.sysfs import PCI_ADDRESS
from kubeplug.system.batches import Batches
from kubeplug.system.watch import changed_patterns

log = logging.getLogger(__name__)

_NETLINK_KOBJECT_UEVENT = 15
_FROM_THE_KERNEL = 1  # udev repeats the events in group 2.
# With these, a flood takes a few hundredths of the CPU.
_MOST_AT_ONCE = 200
_PAUSE = 0.01
_UNDER_PCI = re.compile(rf"/sys/devices/(?:.*/)?({PCI_ADDRESS.pattern})/", re.DOTALL)

Listener = Callable[[Mapping[str, str]], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """Where to look again."""

    path: str
    """One of the watched `paths`, as it was given, or a uevent's device, such as `/sys/devices/virtual/net/br0`."""
    subsystem: str = ""
    """Of a uevent."""
    action: str = ""
    """Of a uevent: `add`, `remove`, `bind`, `change` and so on."""

    @property
    def pci_address(self) -> str | None:
        """The nearest PCI function that `path` is, or is under."""
        found = _UNDER_PCI.match(f"{self.path}/")
        return found[1] if found else None


async def changes(
    root: Path, *, subsystems: Collection[str] = (), paths: Collection[str] = (), on_uevent: Listener | None = None
) -> AsyncGenerator[None, None]:
    """Yields once when it is listening, and then after changes; a burst may yield only once.

    `subsystems` are the kernel's, such as `pci` and `drm`. `paths` are the host's, as `kubeplug.watch` takes them.
    `on_uevent` gets each uevent's keys first, on the event loop, for the little that sysfs does not show afterwards.
    """
    async with aclosing(detailed_changes(root, subsystems=subsystems, paths=paths, on_uevent=on_uevent)) as batches:
        async for _ in batches:
            yield


async def detailed_changes(
    root: Path, *, subsystems: Collection[str] = (), paths: Collection[str] = (), on_uevent: Listener | None = None
) -> AsyncGenerator[set[Change] | None, None]:
    """As `changes`, and yields what has changed. None means anything: at first, and after lost events."""
    if isinstance(subsystems, str) or isinstance(paths, str):
        raise TypeError("subsystems and paths are lists, as in subsystems=['pci']")
    by_pattern, batches = defaultdict(list), Batches[Change]()
    for path in paths:
        by_pattern[os.path.join(escape(os.fspath(root)), path.lstrip("/"))].append(Change(path=path))

    async def of_files() -> AsyncGenerator[list[Change] | None, None]:
        async with aclosing(changed_patterns(by_pattern)) as files:
            async for patterns in files:
                yield None if patterns is None else [change for each in patterns for change in by_pattern[each]]

    def hear(uevent: Mapping[str, str]) -> None:
        device, subsystem, action = (uevent.get(key, "") for key in ("DEVPATH", "SUBSYSTEM", "ACTION"))
        batches.add([Change(path=f"/sys{device}", subsystem=subsystem, action=action)] if device else None)
        if on_uevent:
            on_uevent(uevent)

    with ExitStack() as stack:
        if subsystems:
            try:
                listener = stack.enter_context(open_uevents())
                stack.enter_context(on_uevents(listener, subsystems, batches.add, hear, lambda: batches.add(None)))
            except OSError as error:
                log.warning("cannot hear the kernel's uevents (%s), so some changes wait for a scan", error)
        async with aclosing(batches.of(of_files())) as all_batches:
            async for batch in all_batches:
                yield batch


@contextmanager
def open_uevents() -> Iterator[socket.socket]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_KOBJECT_UEVENT) as listener:
        listener.bind((0, _FROM_THE_KERNEL))
        yield listener


@contextmanager
def on_uevents(
    listener: socket.socket,
    subsystems: Collection[str],
    notify: Callable[[], None],
    on_uevent: Listener | None = None,
    on_loss: Callable[[], None] | None = None,
) -> Iterator[None]:
    """Calls `notify` on each uevent of `subsystems`, and when some were lost, unless there is `on_loss` for that."""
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
                (on_loss or notify)()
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
