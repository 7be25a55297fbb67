"""The `rdma` driver."""

from collections.abc import AsyncIterator, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kubeplug import (
    Api,
    Device,
    DeviceNode,
    Driver,
    Edits,
    Health,
    KubeplugError,
    Note,
    Update,
    Updater,
    linux,
    name_some,
)
from kubeplug.drivers import cdi_specs
from kubeplug.drivers.attributes import LONGEST_ATTRIBUTE
from kubeplug.drivers.polling import Poller
from kubeplug.drivers.rdma import cdi
from kubeplug.drivers.rdma.adapters import Adapter, find_adapters, renewed
from kubeplug.drivers.rdma.health import EXCLUSIVE_MODE, Ports, is_exclusive, judge_ports
from kubeplug.drivers.rdma.options import RdmaOptions, ResourceConfig
from kubeplug.linux import Sysfs

_SUBSYSTEMS = "infiniband", "infiniband_verbs", "infiniband_mad", "net"


@dataclass
class _Known:
    """What a scan has read and made, so that the next need not for the adapters that no event has touched."""

    is_exclusive: bool = False
    adapters: Sequence[Adapter] = ()
    ports: dict[str, Ports] = field(default_factory=dict)
    devices: dict[tuple[int, tuple[str, ...]], Device] = field(default_factory=dict)
    """By the config's entry and the adapters' names."""
    mode_file: dict[str, str] = field(default_factory=dict)
    interface_files: dict[str, str] = field(default_factory=dict)

    @property
    def files(self) -> dict[str, str]:
        """Those that send no event, with their values."""
        of_ports = {path: value for ports in self.ports.values() for path, value in ports.files.items()}
        return self.mode_file | of_ports | self.interface_files

    def ports_of(self, adapter: Adapter) -> Ports:
        if adapter.name not in self.ports:
            self.ports[adapter.name] = Ports.of(adapter)
        return self.ports[adapter.name]

    def without(self, touched: Set[str], adapters: Sequence[Adapter]) -> "_Known":
        """Forgets what was read of some adapters. `adapters` has them as they are now."""
        stale = {
            _index_file(name)
            for each in (*self.adapters, *adapters)
            if each.name in touched
            for name in each.link_types
        }
        return replace(
            self,
            adapters=adapters,
            ports={name: ports for name, ports in self.ports.items() if name not in touched},
            devices={key: device for key, device in self.devices.items() if touched.isdisjoint(key[1])},
            interface_files={path: value for path, value in self.interface_files.items() if path not in stale},
        )


class Rdma(Driver[RdmaOptions]):
    name = "rdma.devic.es"
    reboot_releases = True

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.rescan_interval = self.options.periodic_update_interval or None
        self._poller = Poller(self.host_root)
        self._updater = Updater()
        self._known = _Known()

    @property
    def resources(self) -> list[str]:
        """Those of the config, whether or not they have devices now."""
        return [config.resource for config in self.options.config_list]

    @property
    def _uses_cdi(self) -> bool:
        return self.options.use_cdi and self.served_through is not Api.DRA  # Which has its own specs.

    def changes(self) -> AsyncIterator[Update | None]:
        events = linux.detailed_changes(self.host_root, subsystems=_SUBSYSTEMS, paths=["/dev/infiniband"])
        return self._updater.changes(self._rescan, events, self._poller.changes())

    def discover(self) -> list[Device | Note]:
        return list(self._updater.discover(self._scan()))

    def _scan(self) -> Iterator[tuple[str, list[Device | Note]]]:
        notes: list[Device | Note] = []

        def find(sysfs: Sysfs) -> Iterator[Device | Note]:
            known = _Known()
            known.is_exclusive = is_exclusive(sysfs, known.mode_file)
            known.adapters = list(find_adapters(sysfs))
            notes[:] = [Note(EXCLUSIVE_MODE)] if known.is_exclusive else []
            notes.extend(self._renew_spec(known.adapters) if self._uses_cdi else ())
            return self._offer(sysfs, known)

        findings = linux.scan(self.host_root, find)
        yield from {"node": notes, "offer": findings}.items()

    def _rescan(self, changes: set[linux.Change]) -> dict[str, list[Device | Note]] | None:
        """Reads only the adapters whose ports or interfaces have changed."""

        def find(sysfs: Sysfs) -> Iterator[Device | Note]:
            adapters = [renewed(each, sysfs) if each.name in touched else each for each in self._known.adapters]
            if None in adapters:
                raise KubeplugError("an RDMA device has gone")
            return self._offer(sysfs, self._known.without(touched, list(filter(None, adapters))))

        touched: set[str] = set()
        for change in changes:
            if change.subsystem == "net":
                known = self._known.adapters
                touched |= {each.name for each in known if each.is_software or each.name == change.pci_address}
            elif owners := {name for name, ports in self._known.ports.items() if change.path in ports.files}:
                touched |= owners
            else:
                return None
        return {"offer": linux.scan(self.host_root, find)} if touched else {}

    def _offer(self, sysfs: Sysfs, known: _Known) -> Iterator[Device | Note]:
        """Reads what `known` lacks, and keeps it for the next scan."""
        adapters, earlier = known.adapters, known.devices
        known.devices = {}
        selected: set[str] = set()
        for number, config in enumerate(self.options.config_list):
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
                    key = number, tuple(adapter.name for adapter in pool)
                    with sysfs.unreadable:
                        known.devices[key] = earlier.get(key) or self._device(config, pool, known)
                        yield known.devices[key]
        yield from _explain_others([adapter for adapter in adapters if adapter.name not in selected])
        if adapters:
            known.interface_files = self._interface_files(sysfs, known)
        self._known = known
        self._poller.follow(known.files if adapters or known.is_exclusive else {})

    def _device(self, config: ResourceConfig, pool: Sequence[Adapter], known: _Known) -> Device:
        id = f"{config.resource_name}-{pool[0].name}" if config.each else config.resource_name
        # The plugin's IDs are bare numbers, but under DRA all resources draw on one set of names.
        prefix = f"{id}::" if config.each or self.served_through is Api.DRA else ""
        health, message = judge_ports([*map(known.ports_of, pool)], config.require_active_ports)
        nodes = dict.fromkeys(node for adapter in pool for node in adapter.nodes)
        function = pool[0].function if config.each else None
        return Device(
            id=id,
            resource=config.resource,
            replicas=[f"{prefix}{slot}" for slot in range(config.rdma_hca_max)],
            edits=cdi.cdi_edits(config.resource, pool)
            if self._uses_cdi
            else Edits(nodes=[DeviceNode(node, permissions="rwm") for node in nodes]),
            health=Health.UNHEALTHY if known.is_exclusive else health,
            message=EXCLUSIVE_MODE if known.is_exclusive else message,
            numa_nodes=[function.numa_node] if function and function.numa_node is not None else [],
            attributes=_attributes(config.resource, pool),
            hardware=[adapter.hardware for adapter in pool],
        )

    def _interface_files(self, sysfs: Sysfs, known: _Known) -> dict[str, str]:
        """Returns a file for each name that matters: a pod's network namespace hears of no rename on the host."""
        selectors = [selector for config in self.options.config_list for selector in config.alternatives]
        names = {name.strip() for selector in selectors for name in selector.if_names}
        names.update(name for adapter in known.adapters for name in adapter.link_types)
        present, files = {interface.name: interface for interface in sysfs.net_interfaces()}, {}
        for name in names:
            if (path := _index_file(name)) in known.interface_files:
                files[path] = known.interface_files[path]
            elif name in present:
                with sysfs.unreadable:
                    files[path] = present[name].read("ifindex")
            elif name.isprintable() and "/" not in name:
                files[path] = ""
        return files

    def _renew_spec(self, adapters: Sequence[Adapter]) -> Iterator[Note]:
        directory = Path(self.options.cdi_directory or cdi_specs.directory(self.host_root))
        if self.state_directory:  # Or nothing is served, and looking changes nothing.
            try:
                cdi.write_spec(directory, [adapter for adapter in adapters if not adapter.problem])
            except OSError as error:
                fix = "mount the host's /run/cdi there, or set cdiDirectory"
                raise KubeplugError(f"useCdi: cannot write to {directory}: {error.strerror}; {fix}") from error
        yield from cdi.note_rivals(directory)


def _index_file(interface: str) -> str:
    return f"/sys/class/net/{interface}/ifindex"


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
