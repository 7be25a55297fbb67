"""Asks the kernel for the IPv4 default routes of this process's network namespace, in all tables and with all hops."""

import os
import socket
import struct
from collections.abc import Iterator

_MESSAGE = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, port
_ROUTE = struct.Struct("=BB10x")  # rtmsg: family, length of the destination's prefix
_ATTRIBUTE = struct.Struct("=HH")  # rtattr: length, type
_HOP = struct.Struct("=H2xi")  # rtnexthop: length, interface
_INTEGER = struct.Struct("=i")

_NLMSG_ERROR, _NLMSG_DONE, _RTM_GETROUTE = 2, 3, 26
_NLM_F_REQUEST, _NLM_F_DUMP = 0x1, 0x300
_RTA_OIF, _RTA_MULTIPATH = 4, 9


def default_route_interfaces() -> list[str]:
    indexes: list[int] = []
    for route in _routes():
        if _ROUTE.unpack_from(route)[1] == 0:
            for kind, value in _records(_ATTRIBUTE, route[_ROUTE.size :]):
                if kind == _RTA_OIF:
                    indexes += _INTEGER.unpack(value)
                elif kind == _RTA_MULTIPATH:
                    indexes += (index for index, _ in _records(_HOP, value))
    return [name for index, name in socket.if_nameindex() if index in indexes and name != "lo"]


def _routes() -> Iterator[bytes]:
    header = _MESSAGE.pack(_MESSAGE.size + _ROUTE.size, _RTM_GETROUTE, _NLM_F_REQUEST | _NLM_F_DUMP, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(header + _ROUTE.pack(socket.AF_INET, 0))
        while True:
            for kind, body in _records(_MESSAGE, kernel.recv(65536)):
                if kind in (_NLMSG_ERROR, _NLMSG_DONE):
                    if number := -_INTEGER.unpack_from(body)[0]:
                        raise OSError(number, os.strerror(number))
                    return
                yield body


def _records(header: struct.Struct, data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the second field and the body of each record. Its first field is its length, before padding."""
    offset = 0
    while offset < len(data):
        length, second, *_ = header.unpack_from(data, offset)
        yield second, data[offset + header.size : offset + length]
        offset += (length + 3) & ~3
