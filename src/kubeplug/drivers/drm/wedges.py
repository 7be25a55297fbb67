"""Remembers the cards that the kernel has called wedged. It says so once, in a uevent, and sysfs shows nothing.

A wedge belongs to one binding of the kernel driver, which the inode of the card's directory tells from the next. So a
rebind ends it even if no process of ours was there to hear that.
"""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kubeplug import linux, make_directories, read_regular_file, write_atomically

log = logging.getLogger(__name__)

_CARD = re.compile(r"/devices/(?:.*/)?([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])/(?:[^/:]+/)?drm/card[0-9]+")


class Wedge(msgspec.Struct, frozen=True):
    version: Literal[1]
    boot: str
    card: Annotated[str, msgspec.Meta(pattern=r"\A/[^\x00]*\Z")]
    """The host's path of its directory."""
    inode: int
    recovery: str
    """What the kernel says would help, such as `rebind,bus-reset`."""


class Wedges:
    """Each is a file in `directory`, by PCI address, which a later process reads and an operator may delete."""

    def __init__(self, host_root: Path, directory: Path | None) -> None:
        self._root, self._directory = host_root, directory
        self._unsaved: dict[str, Wedge] = {}

    def hear(self, uevent: Mapping[str, str]) -> None:
        if not (found := _CARD.fullmatch(uevent.get("DEVPATH", ""))):
            return
        recovery = uevent.get("WEDGED")
        # `none` and i915's ERROR=0 follow a reset that worked.
        if recovery == "none" or uevent.get("ERROR") == "0" or uevent.get("ACTION") in ("add", "remove"):
            self._forget(found[1])
        elif recovery and (inode := self._inode(card := f"/sys{found[0]}")) is not None:
            self._remember(found[1], Wedge(1, linux.boot_id(), card, inode, recovery))

    def of(self, address: str) -> Wedge | None:
        wedge = self._unsaved.get(address) or self._stored(address)
        return wedge if wedge and wedge.boot == linux.boot_id() and wedge.inode == self._inode(wedge.card) else None

    def _inode(self, card: str) -> int | None:
        status = linux.unless_absent(lambda path: os.stat(linux.locate(path, self._root)), card)
        return status.st_ino if status else None

    def _stored(self, address: str) -> Wedge | None:
        if not self._directory:
            return None
        path = self._directory / f"{address}.json"
        try:
            return msgspec.json.decode(read_regular_file(path), type=Wedge)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            log.warning("%s is damaged (%s), so it is removed, and that card is not taken to be wedged", path, error)
            self._forget(address)
            return None

    def _remember(self, address: str, wedge: Wedge) -> None:
        self._unsaved[address] = wedge
        if self._directory:
            try:
                make_directories(self._directory)
                write_atomically(self._directory / f"{address}.json", msgspec.json.encode(wedge), durable=False)
            except OSError as error:
                log.warning("cannot store that %s is wedged (%s), so a restart forgets it", address, error)
            else:
                del self._unsaved[address]

    def _forget(self, address: str) -> None:
        self._unsaved.pop(address, None)
        if self._directory:
            with suppress(OSError):
                (self._directory / f"{address}.json").unlink()
