"""The made-up machine. It knows which hardware each node leads to, and so is the truth that grants are judged by."""

import os
import re
import stat
from dataclasses import dataclass
from itertools import count

from kubeplug.linux.sysfs import stand_in
from tests.drivers.sriov import machine as sriov

MAJOR = 60
"""Linux keeps it for local use, so no driver is behind these nodes."""


@dataclass(eq=False)
class Unit:
    """One physical thing."""

    family: object
    index: int
    name: str
    """Its serial, UUID or address."""
    number: int
    """In its nodes' names. It keeps that while it is unplugged."""
    plug: "Plug | None" = None
    is_present: bool = False
    is_healthy: bool = True

    def __repr__(self):
        return self.name


@dataclass(eq=False)
class Plug:
    """A unit from one arrival to its departure. A container that has it keeps a dead node after that."""

    unit: Unit
    paths: list[str]

    @property
    def is_live(self):
        return self.unit.is_present and self.unit.plug is self


class Machine(sriov.Machine):
    """Each node that it makes has a minor number that no other has ever had."""

    def __init__(self, root, *, has_real_nodes):
        super().__init__(root)
        self.units = []
        self.removed_minors = set()
        """Of the nodes that belonged to no unit."""
        self.on_arrival = lambda plug: None
        self._has_real_nodes = has_real_nodes
        self._minors, self._minor_at, self._plugs = count(), {}, {}

    def add_node(self, device, class_name, node, number=None):
        return super().add_node(device, class_name, node, (MAJOR, next(self._minors)))

    def write(self, host_path, text=""):
        if not host_path.startswith("/dev/"):
            return super().write(host_path, text)
        if not (path := self.path(host_path)).exists():
            minor = self._minor_at[host_path] = int(text.partition(":")[2] or next(self._minors))
            if not self._has_real_nodes:
                return super().write(host_path, stand_in("char", MAJOR, minor))
            path.parent.mkdir(parents=True, exist_ok=True)
            os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(MAJOR, minor))
        return path

    def remove_node(self, host_path):
        """Removes one that belongs to no unit."""
        self.path(host_path).unlink()
        self.removed_minors.add(self._minor_at[host_path])

    def note_arrival(self, unit, paths):
        unit.plug, unit.is_present = Plug(unit, paths), True
        self._plugs |= {self._minor_at[path]: unit.plug for path in paths}
        self.on_arrival(unit.plug)

    def minors_at(self, host_paths):
        """Follows links. A node that is missing has the number that it last had."""
        real = (os.path.realpath(f"{self.root}{path}").removeprefix(str(self.root)) for path in host_paths)
        return [self._minor_at[path] for path in real if path in self._minor_at]

    def behind(self, minors, text):
        """What a container reaches by its nodes, and by the names in its variables and mounts."""
        words = set(re.findall(r"[\w:.-]+", text))
        named = {unit.plug for unit in self.units if unit.name in words and unit.family.is_granted_by_name}
        return frozenset(named | {self._plugs[minor] for minor in minors if minor in self._plugs})
