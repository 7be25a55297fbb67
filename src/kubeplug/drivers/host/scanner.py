"""Scans all resources, or only some together with those that are tied to them.

Four things cross resources: the names of USB devices, the owners of IOMMU groups, the room for IDs, and the limit on
the directories that globs may enter.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from kubeplug import Device, Note, linux, name_some
from kubeplug.drivers.host.diagnosis import MOST_NAMED
from kubeplug.drivers.host.globs import MOST_DIRECTORIES
from kubeplug.drivers.host.options import MAX_COUNT, Group
from kubeplug.drivers.host.paths import find_path_units
from kubeplug.drivers.host.pci import find_pci_units
from kubeplug.drivers.host.units import MOST_IDS, Unit, common_paths, list_devices, without_duplicates
from kubeplug.drivers.host.usb import find_usb_units
from kubeplug.drivers.host.usb_names import UsbNames
from kubeplug.drivers.host.view import View
from kubeplug.linux import Sysfs

Findings = dict[str, list[Device | Note]]
"""By resource, or under "" for none."""


@dataclass(frozen=True, kw_only=True, slots=True)
class _Footprint:
    """What a resource's last scan had to do with the others."""

    room: int
    ids: int
    directories: int
    buses: frozenset[str]


class Scanner:
    """One scan at a time."""

    def __init__(self, resources: Mapping[str, Sequence[Group]], root: Path, usb_names: UsbNames) -> None:
        self._resources, self._root, self._usb_names = resources, root, usb_names
        groups = [group for each in resources.values() for group in each]
        self._named_vendors = {each.criteria.get("vendor") for group in groups if group.each for each in group.usb}
        self._least_ids = {name: sum(group.count or 1 for group in each) for name, each in resources.items()}
        self._selecting_pci = {name for name, each in resources.items() if any(group.pci for group in each)}
        self._footprints: dict[str, _Footprint] = {}
        self._iommu_owners: dict[int, str] = {}
        """The resource that had each IOMMU group in the last scan."""

    def scan_all(self) -> Iterator[tuple[str, list[Device | Note]]]:
        yield from self._scan(self._resources.keys(), self._usb_names).items()

    def rescan(self, touched: Set[str]) -> Findings | None:
        """Returns None if the others have more or less room now."""
        scope, on_usb = self._with_ties(touched), self._on("usb")
        if on_usb and scope.isdisjoint(on_usb):
            findings = self._scan(scope, None)
            if not scope.isdisjoint(self._on("usb")):  # A path has led to USB for the first time.
                findings = self._scan(self._with_ties(scope), self._usb_names)
        else:
            findings = self._scan(scope, self._usb_names)
        if sum(each.directories for each in self._footprints.values()) > MOST_DIRECTORIES:
            return None
        return findings if all(self._footprints[name].room == room for name, room in self._rooms()) else None

    def _on(self, bus: str) -> set[str]:
        return {name for name, footprint in self._footprints.items() if bus in footprint.buses}

    def _with_ties(self, touched: Set[str]) -> set[str]:
        scope, on_usb = set(touched), self._on("usb")
        for _ in range(2):  # One resource may be on both buses.
            scope |= set() if scope.isdisjoint(on_usb) else on_usb
            scope |= set() if scope.isdisjoint(self._selecting_pci) else self._selecting_pci | self._on("pci")
        return scope

    def _rooms(self) -> Iterator[tuple[str, int]]:
        """Yields how many IDs each resource may have, by the footprints of those before it when it is yielded.

        Each keeps room for one device of each group, however many matches the earlier ones have.
        """
        room = MOST_IDS - sum(self._least_ids.values())
        for name, least in self._least_ids.items():
            room += least
            yield name, min(room, MAX_COUNT)
            room -= self._footprints[name].ids

    def _scan(self, scope: Set[str], usb_names: UsbNames | None) -> Findings:
        """With no `usb_names` it leaves the USB bus alone, and its names for USB hardware are of no use."""
        findings: Findings = {}

        def find(sysfs: Sysfs) -> Iterable[Note]:
            view, iommu_owners = View(sysfs), dict[int, str]()
            names, vendors = (usb_names, self._named_vendors) if usb_names else (UsbNames(None), set())
            with names.observing(view, vendors):
                for name, room in self._rooms():
                    if name in scope:
                        findings[name] = self._scan_resource(name, view, names, iommu_owners, room)
            if not self._selecting_pci.isdisjoint(scope):
                self._iommu_owners = iommu_owners
            return ()

        findings[""] = [*linux.scan(self._root, find)]
        return findings

    def _scan_resource(
        self, resource: str, view: View, names: UsbNames, iommu_owners: dict[int, str], room: int
    ) -> list[Device | Note]:
        groups, entered = self._resources[resource], view.reach.directories
        view.buses = {"usb"} if any(group.usb for group in groups) else set()
        found = list(_find_units(resource, groups, view, names, iommu_owners))
        units, duplicates = without_duplicates([unit for unit in found if isinstance(unit, Unit)], groups)
        notes = [note for note in found if isinstance(note, Note)] + duplicates
        findings = [
            Note(f"{resource}: {finding.text}", resource=resource) if isinstance(finding, Note) else finding
            for finding in (*notes, *list_devices(resource, units, common_paths(units), room))
        ]
        if problems := view.unreadable.take():
            # It keeps its devices, so a later resource must not take their groups.
            iommu_owners |= {number: owner for number, owner in self._iommu_owners.items() if owner == resource}
            text = f"{resource}: {name_some(problems, MOST_NAMED, '; ')}"
            findings.append(Note(text, resource=resource, incomplete=True))
        self._footprints[resource] = _Footprint(
            room=room,
            ids=sum(each.replica_count for each in findings if isinstance(each, Device)),
            directories=view.reach.directories - entered,
            buses=frozenset(view.buses),
        )
        return findings


def _find_units(
    resource: str, groups: Sequence[Group], view: View, names: UsbNames, iommu_owners: dict[int, str]
) -> Iterator[Unit | Note]:
    if not groups:
        yield Note("it has no groups; add one, as in groups: [{paths: [/dev/fuse]}]")
    for group in groups:
        with view.unreadable:
            if group.paths:
                yield from find_path_units(group, view, names)
            elif group.usb:
                yield from find_usb_units(group, view, names)
            elif not group.pci:
                yield Note("a group selects nothing; give it paths, usb or pci")
    with view.unreadable:
        yield from find_pci_units(resource, groups, view, iommu_owners)
