"""The `sriov` driver."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from time import monotonic
from types import MappingProxyType

from kubeplug import Api, Choice, Device, Driver, Edits, Grant, KubeplugError, Note, linux
from kubeplug.drivers.attributes import LONGEST_ATTRIBUTE
from kubeplug.drivers.polling import Poller
from kubeplug.drivers.sriov import cdi, preference
from kubeplug.drivers.sriov.device_info import write_device_info
from kubeplug.drivers.sriov.functions import View
from kubeplug.drivers.sriov.links import Link, Links
from kubeplug.drivers.sriov.memory import Memory
from kubeplug.drivers.sriov.options import Resource, SriovOptions
from kubeplug.drivers.sriov.scan import Pool, Scan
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
    _links: Mapping[str, Link] = MappingProxyType({})
    _described: frozenset[tuple[str, str]] = frozenset()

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

    @cached_property
    def _poller(self) -> Poller:
        return Poller(self.host_root)

    @property
    def _uses_cdi(self) -> bool:
        return self.options.use_cdi and self.served_through is Api.DEVICE_PLUGIN

    async def __aenter__(self) -> "Sriov":
        _ = self._poller  # Now, or the threads of `discover` and `changes` could each make their own.
        return self

    def changes(self) -> AsyncIterator[None]:
        return self._poller.changes(subsystems=_SUBSYSTEMS, paths=(*_NODES, *_LISTINGS))

    def discover(self) -> Iterator[Device | Note]:
        if not self.resources:
            yield Note("it has no resources; add a resourceList, as `kubeplug suggest` writes it")
        remembered, scans = self._memory.functions, []

        def find(sysfs: Sysfs) -> Iterator[Device | Note]:
            view = View(sysfs, remembered)
            scans.append(scan := Scan(self._pools, view, Links(dict(self._links), monotonic())))
            yield from scan.findings()
            view.forget()

        findings, scan = linux.scan(self.host_root, find), scans[-1]
        self._links = scan.links.present
        self._poller.follow(scan.links.files, until=scan.links.next_verdict)
        self._memory.replace(scan.to_remember)
        if self.served_through is Api.DRA:
            too_long = f"Multus cannot find its claims, as the name has over {LONGEST_ATTRIBUTE} characters; shorten it"
            pools = (pool for pool in self._pools if not pool.is_named_for_multus)
            findings += (Note(f"{pool.name}: {too_long}", resource=pool.name) for pool in pools)
        elif self.state_directory:
            findings += self._renew_files([each for each in findings if isinstance(each, Device)])
        yield from findings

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
