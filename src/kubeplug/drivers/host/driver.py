"""The `host` driver."""

import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from kubeplug import Device, Driver, Edits, Grant, Note, Update, Updater, linux
from kubeplug.drivers.host.events import Interests
from kubeplug.drivers.host.options import DEFAULT_DOMAIN, Group, HostOptions
from kubeplug.drivers.host.scanner import Findings, Scanner
from kubeplug.drivers.host.units import first_at_each_path, numbered_apart
from kubeplug.drivers.host.usb_names import UsbNames

log = logging.getLogger(__name__)

_PCI_RESCAN_INTERVAL = 15.0  # Where uevents do not arrive, nothing else shows that a function was rebound.


class Host(Driver):
    Options = HostOptions
    options: HostOptions

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._updater = Updater()

    @property
    def domain(self) -> str:
        return self.options.domain or DEFAULT_DOMAIN

    @property
    def name(self) -> str:  # type: ignore[override]
        """`host.<domain>`, with as much of the domain's end as a driver's name has room for."""
        return "host." + self.domain[-58:].lstrip(".-")

    @cached_property
    def rescan_interval(self) -> float | None:  # type: ignore[override]
        return _PCI_RESCAN_INTERVAL if any(group.pci for each in self.resources.values() for group in each) else None

    @cached_property
    def resources(self) -> dict[str, list[Group]]:
        """Each configured resource with its groups, whether or not it has devices now."""
        groups: defaultdict[str, list[Group]] = defaultdict(list)
        for section in self.options.devices:
            groups[f"{self.domain}/{section.name}"] += section.groups
        return dict(groups)

    @cached_property
    def _scanner(self) -> Scanner:
        return Scanner(self.resources, self.host_root, UsbNames(self.state_directory))

    @cached_property
    def _interests(self) -> Interests:
        return Interests(self.resources)

    async def __aenter__(self) -> Self:
        if self.options.domain is None:
            log.info(
                "no domain is set, so resources are named %s/...; for pods that ask for squat.ai/..., "
                "pass --domain squat.ai",
                DEFAULT_DOMAIN,
            )
        return self

    def changes(self) -> AsyncIterator[Update | None]:
        return self._updater.changes(self._rescan, self._interests.changes(self.host_root))

    def discover(self) -> Iterator[Device | Note]:
        return self._updater.discover(self._scanner.scan_all())

    def _rescan(self, changes: set[linux.Change]) -> Findings | None:
        return self._scanner.rescan(self._interests.resources(changes))

    async def prepare(self, grant: Grant) -> Edits:
        """Merges the devices' edits so that several with one `mountPath` do not fail the pod.

        USB and PCI nodes are numbered apart. Of `paths`, the first is seen, as under generic-device-plugin.
        """
        if len(grant.devices) == 1:
            return grant.devices[0].edits
        by_hardware = [device for device in grant.devices if device.id.startswith(("usb-", "pci-"))]
        by_path = [device for device in grant.devices if not device.id.startswith(("usb-", "pci-"))]
        path_nodes = [node for device in by_path for node in device.edits.nodes]
        mounts = [mount for device in by_path for mount in device.edits.mounts]
        hardware_nodes = [node for device in by_hardware for node in device.edits.nodes]
        edits = replace(
            Edits.merge(replace(device.edits, nodes=(), mounts=()) for device in grant.devices),
            nodes=numbered_apart([*first_at_each_path(path_nodes), *hardware_nodes]),
            mounts=first_at_each_path(mounts),
        )
        if hidden := _host_paths(Edits(nodes=path_nodes, mounts=mounts)) - _host_paths(edits):
            log.warning(
                "%s: one container holds several devices with the same mountPath, so it does not see %s; "
                "end mountPath with '/' to keep their names",
                grant.devices[0].resource,
                ", ".join(sorted(hidden)),
            )
        return edits


def _host_paths(edits: Edits) -> set[str]:
    return {node.host_path for node in edits.nodes} | {mount.host_path for mount in edits.mounts}
