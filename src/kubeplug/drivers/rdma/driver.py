"""The `rdma` driver."""

from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

from kubeplug import Api, Device, DeviceNode, Driver, Edits, Health, KubeplugError, Note, linux, name_some
from kubeplug.drivers import cdi_specs
from kubeplug.drivers.attributes import LONGEST_ATTRIBUTE
from kubeplug.drivers.polling import Poller
from kubeplug.drivers.rdma import cdi
from kubeplug.drivers.rdma.adapters import Adapter, find_adapters
from kubeplug.drivers.rdma.health import EXCLUSIVE_MODE, is_exclusive, judge_ports
from kubeplug.drivers.rdma.options import RdmaOptions, ResourceConfig
from kubeplug.linux import Sysfs

_SUBSYSTEMS = "infiniband", "infiniband_verbs", "infiniband_mad", "net"


class Rdma(Driver[RdmaOptions]):
    name = "rdma.devic.es"
    reboot_releases = True

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.rescan_interval = self.options.periodic_update_interval or None
        self._poller = Poller(self.host_root)

    @property
    def resources(self) -> list[str]:
        """Those of the config, whether or not they have devices now."""
        return [config.resource for config in self.options.config_list]

    @property
    def _uses_cdi(self) -> bool:
        return self.options.use_cdi and self.served_through is not Api.DRA  # Which has its own specs.

    def changes(self) -> AsyncIterator[None]:
        return self._poller.changes(subsystems=_SUBSYSTEMS, paths=["/dev/infiniband"])

    def discover(self) -> list[Device | Note]:
        return linux.scan(self.host_root, self._scan)

    def _scan(self, sysfs: Sysfs) -> Iterator[Device | Note]:
        seen: dict[str, str] = {}
        if exclusive := is_exclusive(sysfs, seen):
            yield Note(EXCLUSIVE_MODE)
        adapters = list(find_adapters(sysfs))
        if self._uses_cdi:
            yield from self._renew_spec(adapters)
        selected: set[str] = set()
        for config in self.options.config_list:
            matches = []
            for adapter in adapters:
                with sysfs.unreadable:
                    if any(map(adapter.meets, config.alternatives)):
                        selected.add(adapter.name)
                        if problem := adapter.problem:
                            yield _note(config, f"{adapter} is left out: {problem}")
                        else:
                            matches.append(adapter)
            if not matches:
                yield _note(config, "no RDMA device matches" if adapters else "this node has no RDMA device")
            elif not config.rdma_hca_max:
                yield _note(config, "it has no slots; set rdmaHcaMax")
            else:
                for pool in [[each] for each in matches] if config.each else [matches]:
                    with sysfs.unreadable:
                        yield self._device(config, pool, exclusive, seen)
        yield from _explain_others([adapter for adapter in adapters if adapter.name not in selected])
        if adapters:
            self._note_interfaces(sysfs, adapters, seen)
        self._poller.follow(seen if adapters or exclusive else {})

    def _device(self, config: ResourceConfig, pool: Sequence[Adapter], exclusive: bool, seen: dict[str, str]) -> Device:
        id = f"{config.resource_name}-{pool[0].name}" if config.each else config.resource_name
        # The plugin's IDs are bare numbers, but under DRA all resources draw on one set of names.
        prefix = f"{id}::" if config.each or self.served_through is Api.DRA else ""
        health, message = judge_ports(pool, config.require_active_ports, seen)
        nodes = dict.fromkeys(node for adapter in pool for node in adapter.nodes)
        function = pool[0].function if config.each else None
        return Device(
            id=id,
            resource=config.resource,
            replicas=[f"{prefix}{slot}" for slot in range(config.rdma_hca_max)],
            edits=cdi.cdi_edits(config.resource, pool)
            if self._uses_cdi
            else Edits(nodes=[DeviceNode(node, permissions="rwm") for node in nodes]),
            health=Health.UNHEALTHY if exclusive else health,
            message=EXCLUSIVE_MODE if exclusive else message,
            numa_nodes=[function.numa_node] if function and function.numa_node is not None else [],
            attributes=_attributes(config.resource, pool),
            hardware=[adapter.hardware for adapter in pool],
        )

    def _note_interfaces(self, sysfs: Sysfs, adapters: Sequence[Adapter], seen: dict[str, str]) -> None:
        """Adds the names that matter to `seen`: a pod's network namespace hears of no rename on the host."""
        selectors = [selector for config in self.options.config_list for selector in config.alternatives]
        names = {name.strip() for selector in selectors for name in selector.if_names}
        names.update(name for adapter in adapters for name in adapter.link_types)
        present = {interface.name: interface for interface in sysfs.net_interfaces()}
        for name in names:
            if name in present:
                with sysfs.unreadable:
                    seen[f"/sys/class/net/{name}/ifindex"] = present[name].read("ifindex")
            elif name.isprintable() and "/" not in name:
                seen[f"/sys/class/net/{name}/ifindex"] = ""

    def _renew_spec(self, adapters: Sequence[Adapter]) -> Iterator[Note]:
        directory = Path(self.options.cdi_directory or cdi_specs.directory(self.host_root))
        if self.state_directory:  # Or nothing is served, and looking changes nothing.
            try:
                cdi.write_spec(directory, [adapter for adapter in adapters if not adapter.problem])
            except OSError as error:
                fix = "mount the host's /run/cdi there, or set cdiDirectory"
                raise KubeplugError(f"useCdi: cannot write to {directory}: {error.strerror}; {fix}") from error
        yield from cdi.note_rivals(directory)


def _note(config: ResourceConfig, text: str) -> Note:
    return Note(f"{config.resource}: {text}", resource=config.resource)


def _explain_others(adapters: Sequence[Adapter]) -> Iterator[Note]:
    if named := [str(adapter) for adapter in adapters if adapter.link_types]:
        yield Note(f"no resource selects {name_some(named)}")
    if bare := [str(adapter) for adapter in adapters if not adapter.link_types]:
        yield Note(
            f"no resource selects {name_some(bare)}, where ifNames and linkTypes see no interface: it is in a pod, "
            "ib_ipoib is not loaded, or this is not the host's own /sys"
        )


def _attributes(resource: str, pool: Sequence[Adapter]) -> dict[str, str | int | bool]:
    """Returns what is true of every adapter in the pool."""
    first, *others = (_own_attributes(resource, adapter) for adapter in pool)
    common = {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}
    return {name: value for name, value in common.items() if _fits(value)} | {"adapters": len(pool)}


def _fits(value: str | int | bool) -> bool:
    return not isinstance(value, str) or (value.isprintable() and 0 < len(value.encode()) <= LONGEST_ATTRIBUTE)


def _own_attributes(resource: str, adapter: Adapter) -> dict[str, str | int | bool]:
    attributes: dict[str, str | int | bool] = {
        "rdmaDevice": ",".join(device.name for device in adapter.devices),
        "software": adapter.is_software,
    }
    if adapter.link_types:
        attributes["ifName"], attributes["linkType"] = next(iter(adapter.link_types.items()))
    if function := adapter.function:
        attributes |= {"vendor": function.vendor, "deviceID": function.device, "driver": function.driver}
        attributes |= function.standard_attributes
        if not adapter.is_software:
            attributes |= {"k8s.cni.cncf.io/deviceID": function.address, "k8s.cni.cncf.io/resourceName": resource}
    return attributes
