"""Asks i915 or xe how much memory a GPU has of its own. The kernel tells that only through the GPU's node."""

import errno
import os
import struct
from array import array
from collections.abc import Callable
from fcntl import ioctl
from functools import partial
from pathlib import Path

from kubeplug import linux

_I915_QUERY, _I915_MEMORY_REGIONS = 0xC0106479, 4
_XE_DEVICE_QUERY, _XE_MEMORY_REGIONS = 0xC0286440, 1
_ON_THE_CARD = 1
_REGION = struct.Struct("=H6xQ72x")
"""Its class and its size. Both drivers have them at these places."""


class MemorySizes:
    """Asks once for each binding of a card's driver, since a question wakes the card."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._known: dict[str, tuple[int, int]] = {}
        """By PCI address, the inode of the node that was asked, and its answer."""

    def of(self, function: linux.PciFunction, minor: str, node: str) -> int:
        """Returns bytes, which are 0 for an integrated GPU. Raises `OSError` if the node cannot be opened or asked."""
        if (text := function.read(f"drm/{minor}/lmem_total_bytes")).isascii() and text.isdecimal():
            return int(text)  # Only Intel's own build of i915 has it.
        path = linux.locate(node, self._root)
        if function.driver not in _QUERIES or not (status := linux.unless_absent(os.stat, path)):
            return 0
        if (known := self._known.get(function.address)) and known[0] == status.st_ino:
            return known[1]
        if (size := linux.unless_absent(partial(_local_memory, driver=function.driver), path)) is None:
            return 0
        self._known[function.address] = status.st_ino, size
        return size


def _local_memory(node: str, driver: str) -> int:
    ask, header_size = _QUERIES[driver]
    descriptor = os.open(node, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        answer = array("B", bytes(ask(descriptor, 0, 0)))  # With no room, it gives the size.
        ask(descriptor, *answer.buffer_info())
    finally:
        os.close(descriptor)
    count = min(int.from_bytes(answer[:4], "little"), (len(answer) - header_size) // _REGION.size)
    regions = (_REGION.unpack_from(answer, header_size + number * _REGION.size) for number in range(count))
    return sum(size for kind, size in regions if kind == _ON_THE_CARD)


def _ask_i915(descriptor: int, address: int, room: int) -> int:
    item = array("B", struct.pack("=QiIQ", _I915_MEMORY_REGIONS, room, 0, address))
    ioctl(descriptor, _I915_QUERY, bytearray(struct.pack("=IIQ", 1, 0, item.buffer_info()[0])))
    size: int = struct.unpack_from("=i", item, 8)[0]
    if size <= 0:  # An item's error stands in its length.
        raise OSError(code := -size or errno.ENODATA, os.strerror(code))
    return size


def _ask_xe(descriptor: int, address: int, room: int) -> int:
    query = bytearray(struct.pack("=QIIQ16x", 0, _XE_MEMORY_REGIONS, room, address))
    ioctl(descriptor, _XE_DEVICE_QUERY, query)
    size: int = struct.unpack_from("=I", query, 12)[0]
    return size


_QUERIES: dict[str, tuple[Callable[[int, int, int], int], int]] = {"i915": (_ask_i915, 16), "xe": (_ask_xe, 8)}
