"""Finds the interfaces that the node's default routes go through."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kubeplug import linux, read_regular_file
from kubeplug.linux import NetInterface, Sysfs, Unreadable

_TABLES = "/proc/1/net", "/proc/net"
"""Each may be a pod's own: the first without the host's /proc, and the second without the host's network."""


@dataclass(frozen=True)
class Uplink:
    interface: NetInterface
    routed: str
    """The interface that the route names: this one, or a bond, bridge or VLAN above it."""

    def __str__(self) -> str:
        above = "" if self.routed == self.interface.name else f" is under {self.routed}, which"
        return linux.as_text(f"{self.interface.name}{above} has the node's default route")


def find_uplinks(sysfs: Sysfs) -> list[Uplink] | None:
    """Returns those of IPv4 and IPv6 with all below them, or None if the host's routes cannot be seen."""
    interfaces = {interface.name: interface for interface in sysfs.net_interfaces()}
    for directory in _TABLES:
        routed = None
        with Unreadable():
            routed = _routed(sysfs, directory, interfaces)
        if routed is not None:
            return [Uplink(each, name) for name in routed for each in _with_all_below(interfaces[name], interfaces)]
    return None


def _is_virtual(interface: NetInterface) -> bool:
    return interface.path.startswith("/sys/devices/virtual/")


def _routed(sysfs: Sysfs, directory: str, interfaces: Mapping[str, NetInterface]) -> list[str] | None:
    """Returns the names with a default route, if the tables are of the network namespace that has the hardware."""

    def rows(name: str) -> list[list[str]] | None:
        content = linux.unless_absent(read_regular_file, linux.locate(f"{directory}/{name}", sysfs.root))
        return None if content is None else [os.fsdecode(line).split() for line in content.splitlines() if line.strip()]

    ipv4, ipv6 = rows("route"), rows("ipv6_route")
    routes = list(_routes(ipv4 or [], ipv6 or []))
    defaults = list(dict.fromkeys(name for name, is_default in routes if is_default))
    physical = {name for name, interface in interfaces.items() if not _is_virtual(interface)}
    if (ipv4 is None and ipv6 is None) or not physical or not interfaces.keys() >= set(defaults):
        return None
    if (counters := rows("dev")) is None:  # As in a snapshot.
        return defaults if any(name in interfaces for name, _ in routes) else None
    # A pod's eth0 may have a namesake on the host, so it takes all of them. One that has moved meanwhile is no sign.
    unlisted = physical - {row[0].partition(":")[0] for row in counters if row}
    return None if any(sysfs.entry(interfaces[name].path) for name in unlisted) else defaults


def _routes(ipv4: list[list[str]], ipv6: list[list[str]]) -> Iterator[tuple[str, bool]]:
    """Yields the interface of each route that leads out of the node, and whether it is a default route."""
    for row in ipv4:
        match row:
            case [name, destination, _, _, _, _, _, mask, *_] if name not in ("Iface", "*", "lo"):
                yield name, destination == mask == "00000000"
    for row in ipv6:
        match row:
            case [_, length, _, _, _, _, _, _, _, name] if name != "lo":
                yield name, length == "00"


def _with_all_below(top: NetInterface, interfaces: Mapping[str, NetInterface]) -> list[NetInterface]:
    found, pending = {top.name: top}, [top]
    while pending:
        upper = pending.pop()
        lower = [name.removeprefix("lower_") for name in upper.names() if name.startswith("lower_")]
        # A bridge of Open vSwitch is just one more port of `ovs-system`, and sysfs does not tell whose the others are.
        if upper.link("master") == "ovs-system" and _is_virtual(upper):
            lower.append("ovs-system")
        for name in lower:
            if name in interfaces and name not in found:
                pending.append(found.setdefault(name, interfaces[name]))
    return list(found.values())
