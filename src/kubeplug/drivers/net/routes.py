"""Finds the interfaces by which the node reaches other machines."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from kubeplug import linux, read_regular_file
from kubeplug.drivers.net import netlink
from kubeplug.linux import NetInterface, Sysfs, Unreadable

_TABLES = "/proc/1/net", "/proc/net"
"""Each may be a pod's own: the first without the host's /proc, and the second without the host's network."""
_OF_EVERY_LINK = "fe80", "ff"
"""IPv6 gives any interface that is up routes to these."""


@dataclass(frozen=True)
class Uplink:
    interface: NetInterface
    routed: str
    """The interface that the route names: this one, or a bond, bridge or VLAN above it."""
    is_default: bool

    def __str__(self) -> str:
        above = "" if self.routed == self.interface.name else f" is under {self.routed}, which"
        has = "the node's default route" if self.is_default else "routes, and no NIC has a default route"
        return linux.as_text(f"{self.interface.name}{above} has {has}")


@dataclass(frozen=True)
class Routes:
    """The host's, by IPv4 and IPv6."""

    interfaces: Mapping[str, NetInterface]
    defaults: list[str]
    routed: list[str]
    """The names of the interfaces that have any route."""
    is_complete: bool
    """/proc shows only IPv4's main table, and only a route's first hop. Netlink has the rest."""

    @cached_property
    def uplinks(self) -> list[Uplink]:
        """What the default routes rest on. If that is no NIC, as with a tunnel, any route may be the only way out."""
        return self._under(self.defaults) or self._under(self.routed)

    @property
    def untraced_default(self) -> str | None:
        """The interface of a default route if no route leads to a NIC, as with PPPoE."""
        return linux.as_text(self.defaults[0]) if self.defaults and not self.uplinks else None

    @cached_property
    def possible_uplinks(self) -> list[NetInterface]:
        """What a default route could rest on unseen."""
        return [] if self.is_complete else [uplink.interface for uplink in self._under(self.routed)]

    def _under(self, names: Iterable[str]) -> list[Uplink]:
        tops = (self.interfaces[name] for name in dict.fromkeys(names) if name in self.interfaces)
        pairs = ((each, top.name) for top in tops for each in _with_all_below(top, self.interfaces))
        return [Uplink(each, name, name in self.defaults) for each, name in pairs if not _is_virtual(each)]


def find_routes(sysfs: Sysfs) -> Routes | None:
    """Returns None if the host's routes cannot be seen."""
    interfaces = {interface.name: interface for interface in sysfs.net_interfaces()}
    for directory in _TABLES:
        with Unreadable():
            if routes := _read_routes(sysfs, directory, interfaces):
                return routes
    return None


def _is_virtual(interface: NetInterface) -> bool:
    return interface.path.startswith("/sys/devices/virtual/")


def _read_routes(sysfs: Sysfs, directory: str, interfaces: Mapping[str, NetInterface]) -> Routes | None:
    """Returns them if the tables are of the network namespace that has the hardware."""

    def rows(name: str) -> list[list[str]] | None:
        content = linux.unless_absent(read_regular_file, linux.locate(f"{directory}/{name}", sysfs.root))
        return None if content is None else [os.fsdecode(line).split() for line in content.splitlines() if line.strip()]

    ipv4, ipv6 = rows("route"), rows("ipv6_route")
    routes = list(_routes(ipv4 or [], ipv6 or []))
    defaults = [name for name, is_default in routes if is_default]
    physical = {name for name, interface in interfaces.items() if not _is_virtual(interface)}
    if (ipv4 is None and ipv6 is None) or not physical or not interfaces.keys() >= set(defaults):
        return None
    if (counters := rows("dev")) is None:  # As in a snapshot.
        is_the_hosts = any(name in interfaces for name, _ in routes)
    else:
        # A pod's eth0 may have a namesake on the host, so it takes all of them. One that has just moved is no sign.
        unlisted = physical - {row[0].partition(":")[0] for row in counters if row}
        is_the_hosts = not any(sysfs.entry(interfaces[name].path) for name in unlisted)
    if not is_the_hosts:
        return None
    is_complete = False
    with Unreadable():
        # Each network namespace has its own inode numbers, whichever /proc shows them.
        if os.stat(linux.locate(f"{directory}/route", sysfs.root)).st_ino == os.stat("/proc/self/net/route").st_ino:
            defaults += netlink.default_route_interfaces()
            is_complete = True
    return Routes(interfaces, defaults, [name for name, _ in routes], is_complete)


def _routes(ipv4: list[list[str]], ipv6: list[list[str]]) -> Iterator[tuple[str, bool]]:
    """Yields the interface of each route that leads out of the node, and whether it is a default route."""
    for row in ipv4:
        match row:
            case [name, destination, _, _, _, _, _, mask, *_] if name not in ("Iface", "*", "lo"):
                yield name, destination == mask == "00000000"
    for row in ipv6:
        match row:
            case [prefix, length, _, _, _, _, _, _, _, name] if name != "lo" and not prefix.startswith(_OF_EVERY_LINK):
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
