"""Says which changes of the host matter to a config, and to which of its resources."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path

from kubeplug import linux
from kubeplug.drivers.host.globs import watch_pattern
from kubeplug.drivers.host.options import Group
from kubeplug.drivers.host.pci import OWN_NODES
from kubeplug.drivers.host.view import NODE_KINDS


class Interests:
    def __init__(self, resources: Mapping[str, Sequence[Group]]) -> None:
        self._by_path: defaultdict[str, list[str]] = defaultdict(list)
        self._by_subsystem: defaultdict[str, list[str]] = defaultdict(list)
        for resource, groups in resources.items():
            patterns, subsystems = _interests(groups)
            for pattern in patterns:
                self._by_path[watch_pattern(pattern)].append(resource)
            for subsystem in subsystems:
                self._by_subsystem[subsystem].append(resource)

    def changes(self, root: Path) -> AsyncIterator[set[linux.Change] | None]:
        return linux.detailed_changes(root, subsystems=list(self._by_subsystem), paths=list(self._by_path))

    def resources(self, changes: Iterable[linux.Change]) -> set[str]:
        return {
            resource
            for change in changes
            for resource in (self._by_subsystem[change.subsystem] if change.subsystem else self._by_path[change.path])
        }


def _interests(groups: Sequence[Group]) -> tuple[set[str], set[str]]:
    """Returns the paths and the kernel's subsystems that matter to these groups."""
    patterns: set[str] = set()
    subsystems: set[str] = set()
    kinds: set[str] = set()
    for group in groups:
        patterns.update(selector.path for selector in group.paths)
        if group.usb:
            patterns.add("/dev/bus/usb/*")
            subsystems.add("usb")
            kinds.update(kind for selector in group.usb for kind in selector.node if kind != "usb")
        if group.pci:
            patterns.update(("/dev/vfio", "/dev/vfio/devices"))
            subsystems.update(("pci", "vfio", "vfio-dev"))
            kinds.update(OWN_NODES)
    patterns.update(NODE_KINDS[kind].directory for kind in kinds)
    subsystems.update(name for kind in kinds for name in NODE_KINDS[kind].classes)
    return patterns, subsystems
