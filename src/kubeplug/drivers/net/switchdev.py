"""Tells a NIC's own ports from the representors of its VFs."""

import re
from collections.abc import Sequence

from kubeplug.linux import NetInterface

_UPLINK_PORT = re.compile(r"p[0-9]+")


def without_representors(interfaces: Sequence[NetInterface]) -> list[NetInterface]:
    """Takes one function's interfaces, and returns them by name."""
    if len(interfaces) > 1:
        interfaces = [each for each in interfaces if _UPLINK_PORT.fullmatch(each.read("phys_port_name"))] or interfaces
    return sorted(interfaces, key=lambda interface: interface.name)
