"""The `sriov` driver."""

import math
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from time import monotonic
from typing import Any

from kubeplug import Api, Choice, Device, Driver, Edits, Grant, KubeplugError, Note, Update, Updater, linux
from kubeplug.drivers.attributes import LONGEST_ATTRIBUTE
from kubeplug.drivers.polling import DUE, Poller
from kubeplug.drivers.sriov import cdi, preference
from kubeplug.drivers.sriov.device_info import write_device_info
from kubeplug.drivers.sriov.functions import View
from kubeplug.drivers.sriov.links import Link, Links
from kubeplug.drivers.sriov.memory import Memory
from kubeplug.drivers.sriov.options import Resource, SriovOptions
from kubeplug.drivers.sriov.scan import Placement, Pool, Scan
from kubeplug.drivers.sriov.selection import Matcher
from kubeplug.linux import Sysfs

_SUBSYSTEMS = "pci", "net", "auxiliary", "vdpa", "vhost-vdpa", "vfio", "uio", "infiniband", "infiniband_verbs"
_NODES = "/dev/vfio", "/dev/vfio/devices", "/dev/infiniband", "/dev/uio*", "/dev/vhost-*", "/dev/net/tun"
_LISTINGS = "/sys/bus/pci/devices", "/sys/bus/pci/drivers/*"
"""Only an unpacked snapshot or a made-up machine tells inotify of these, and those have no uevents."""


class Sriov(Driver[SriovOptions]):
    name = "sriov.devic.es"
    rescan_interval = 10.0  # No event tells that the default route has moved.
    reboot_releases = True

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._updater, self._poller = Updater(), Poller(self.host_root)
        self._placements: Mapping[str, Placement] = {}
        self._links: Mapping[str, Link] = {}
        self._needs: object = None
        self._described: frozenset[tuple[str, str]] = frozenset()

    @cached_property
    def resources(self) -> dict[str, Resource]:
        """Each configured resource, whether or not it has devices now."""
        return self.options.resources

    @cached_property
    def _pools(self) -> list[Pool]:
        return [Pool(name, each, [*map(Matcher, each.all_selectors)]) for name, each in self.resources.items()]

    @cached_property
    def _memory(self) -> Memory:
        return Memory(self.state_directory)

    @property
    def _uses_cdi(self) -> bool:
        return self.options.use_cdi and self.served_through is Api.DEVICE_PLUGIN

    def changes(self) -> AsyncIterator[Update | None]:
        events = linux.detailed_changes(self.host_root, subsystems=_SUBSYSTEMS, paths=(*_NODES, *_LISTINGS))
        return self._updater.changes(self._rescan, events, self._poller.changes())

    def discover(self) -> Iterator[Device | Note]:
        return self._updater.discover(self._scan_all())

    def _scan_all(self) -> Iterator[tuple[str, Sequence[Device | Note]]]:
        if not self.resources:
            yield "config", [Note("it has no resources; add a resourceList, as `kubeplug suggest` writes it")]
        yield from self._scan(None).items()

    def _rescan(self, changes: set[linux.Change]) -> dict[str, Sequence[Device | Note]] | None:
        """Places again the PFs that are touched, each with its VFs and subfunctions."""
        placements, addresses, now = self._placements, set(), monotonic()
        for change in changes - {DUE}:
            is_new_or_gone = change.subsystem in ("pci", "auxiliary") and change.action in ("add", "remove")
            # A virtual interface, such as a pod's, can matter only through the routes.
            if is_new_or_gone or not (change.pci_address or change.subsystem == "net"):
                return None
            addresses.add(change.pci_address)
        families = addresses | {
            each.family
            for each in placements.values()
            if each.link.until <= now or not addresses.isdisjoint((each.address, *each.neighbours))
        }
        needs, findings = self._needs, self._scan({id for id, each in placements.items() if each.family in families})
        return findings if self._needs == needs else None

    def _scan(self, only: set[str] | None) -> dict[str, Sequence[Device | Note]]:
        """Returns the device of each function that it has read, by its ID, and all the notes."""
        remembered, scans = self._memory.functions, []

        def find(sysfs: Sysfs) -> Iterator[Note]:
            view, links = View(sysfs, remembered), Links(dict(self._links), monotonic())
            scans.append(scan := Scan(self._pools, view, links, {} if only is None else self._placements))
            scan.place(only)
            view.forget()
            return scan.notes()

        notes, scan = linux.scan(self.host_root, find), scans[-1]
        is_complete = not any(note.incomplete for note in notes)
        placements = self._placements = scan.placements
        self._needs = scan.needs
        self._links = scan.links.present if is_complete and only is None else scan.links.before | scan.links.present
        files = {path: value for each in placements.values() for path, value in each.link.files.items()}
        self._poller.follow(files, until=min((each.link.until for each in placements.values()), default=math.inf))
        seen = {id: each.to_remember for id, each in placements.items() if each.to_remember}
        self._memory.replace(seen if is_complete else {**remembered, **seen})
        if self.served_through is Api.DRA:
            too_long = f"Multus cannot find its claims, as the name has over {LONGEST_ATTRIBUTE} characters; shorten it"
            pools = (pool for pool in self._pools if not pool.is_named_for_multus)
            notes += (Note(f"{pool.name}: {too_long}", resource=pool.name) for pool in pools)
        elif self.state_directory:
            notes += self._renew_files([each.device for each in placements.values() if each.device])
        read = {id: each.device for id, each in placements.items() if only is None or id in only}
        return {**{id: [device] if device else [] for id, device in read.items()}, "notes": notes}

    def _renew_files(self, devices: Sequence[Device]) -> Iterator[Note]:
        """After a reboot they are gone, and the kubelet starts a pod with its stored answer, without `prepare`."""
        described = {(device.resource, device.id): device for device in devices}
        for key in described.keys() - self._described:
            with suppress(KubeplugError):  # A grant says so.
                write_device_info(described[key], self.host_root)
        self._described = frozenset(described)
        if self._uses_cdi:
            yield from cdi.renew_specs(cdi.kinds_of(self.resources), devices, self.host_root)

    def prefer(self, choice: Choice) -> list[str]:
        return preference.prefer(choice, spread=self.resources[choice.resource].spread_over_pfs)

    def prepare(self, grant: Grant) -> Edits:
        view = View(Sysfs(self.host_root), {})
        for device in grant.devices:
            facts = device.attributes
            # No event tells of a route, so the last scan may be out of date.
            if facts["deviceType"] != "accelerator" and (need := view.need_of(device.id, "rootDevice" not in facts)):
                raise KubeplugError(f"{device.id} stays with the node: {need}")
            write_device_info(device, self.host_root)
        return cdi.by_names(grant.edits, cdi.kinds_of(self.resources), grant.devices) if self._uses_cdi else grant.edits
