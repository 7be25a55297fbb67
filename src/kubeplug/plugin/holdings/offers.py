"""What the APIs offer now, and the hardware behind it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress
from pathlib import Path

from kubeplug import linux
from kubeplug.driver import Api
from kubeplug.model.device import Device
from kubeplug.model.dra_names import dns_label, dra_device_name, qualified_device_name
from kubeplug.model.text import as_utf8, name_some
from kubeplug.plugin.holdings.availability import Holding, Offered, Orphans, overlapping_resources, wholes
from kubeplug.plugin.holdings.cordons import Cordon
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.inventory.snapshot import DeviceKey
from kubeplug.plugin.inventory.tracked import Derived, TrackedMap

_UNIQUE_ID_LENGTH = 16  # From here on, two vendors' IDs are not alike by chance.
_label = lru_cache(maxsize=1024)(dns_label)  # Thousands of devices have the same few resources.


def whole_resource(label: str) -> str:
    """Names all of a resource's devices as hardware, for a holding of which nothing more is known."""
    return f"resource:{label}"


def _real_path(host_path: str, root: Path) -> str:
    with suppress(OSError):
        return linux.resolve(host_path, root)
    return host_path


def _resolved(host_path: str, root: Path) -> str:
    """Returns the name of what the path leads to, as it can be stored. A link's target may have any bytes."""
    return as_utf8(_real_path(host_path, root))


@dataclass(frozen=True, slots=True)
class Offer:
    device: Device
    inventory: Inventory

    @property
    def nodes(self) -> list[str]:
        """The real paths of its nodes, but for control nodes."""
        paths = (_resolved(path, self.inventory.driver.host_root) for path, _ in node_paths(self.device))
        return [path for path in paths if not linux.is_control_node(path)]

    @property
    def is_known_by_nodes(self) -> bool:
        return not self.device.hardware and bool(self.device.edits.nodes)

    @property
    def is_known_by_links(self) -> bool:
        """Whether it can become other hardware at any moment."""
        paths = node_paths(self.device) if self.is_known_by_nodes else ()
        return any(_real_path(path, self.inventory.driver.host_root) != path for path, _ in paths)

    @property
    def hardware(self) -> tuple[str, ...]:
        """What a grant of it holds."""
        return tuple(self.device.hardware) or self._own_nodes() or self._by_id()

    @property
    def reach(self) -> tuple[str, ...]:
        """What a pod could use through it: also a common node, which an earlier device may have had to itself."""
        return tuple(self.device.hardware) or tuple(dict.fromkeys((*self.hardware, *self.nodes)))

    @property
    def common_nodes(self) -> tuple[str, ...]:
        """The host paths that its fellow devices have too."""
        common = self.inventory.snapshot.value.common_nodes(self.device.resource)
        return tuple(node.host_path for node in self.device.edits.nodes if node.host_path in common)

    def _own_nodes(self) -> tuple[str, ...]:
        shared = {_resolved(path, self.inventory.driver.host_root) for path in self.common_nodes}
        return tuple(path for path in self.nodes if path not in shared)

    def _by_id(self) -> tuple[str, ...]:
        """Names it by the driver's name and by its class, either of which may change."""
        driver, id = self.inventory.driver, self.device.id.replace("/", "%2F")
        return f"{driver.name}:{id}", f"{type(driver).__name__}:{id}"

    def holding(self, api: Api, plugin: str, id: str, replica_id: str, boot_id: str) -> Holding:
        device = self.device
        return Holding(
            api=api,
            plugin=plugin,
            id=id,
            driver=self.inventory.driver.name,
            resource=device.resource,
            device=device.id,
            replica_id=replica_id,
            hardware=self.hardware,
            exclusive=is_exclusive(device),
            nodes=node_paths(device),
            real_nodes=tuple(self.nodes),
            common_nodes=self.common_nodes,
            follows=device.hotplug,
            boot_id=boot_id,
        )


def is_exclusive(device: Device) -> bool:
    return device.replica_count == 1 and not device.shareable


def node_paths(device: Device) -> tuple[tuple[str, str], ...]:
    """Returns those by which a pod holds something."""
    return () if device.watches else tuple((node.host_path, node.container_path) for node in device.edits.nodes)


class OfferTable:
    """One plugin's offers, by the IDs that its API knows."""

    def __init__(
        self, api: Api, plugin: str, offers: Mapping[str, Offer], replica_ids: Mapping[str, str] | None
    ) -> None:
        """`replica_ids` is for an API whose IDs are not those."""
        self.api, self.plugin, self.offers = api, plugin, offers
        self._replica_ids = replica_ids or {}
        self._offered: Derived[DeviceKey, tuple[Offer, dict[str, str]], Offered] = Derived()
        self._overlapping: Derived[DeviceKey, Offered, tuple[Offered, list[Holding]]] = Derived()
        self._cordoned: Derived[DeviceKey, Offered, Cordon] = Derived()
        self._doubted: Iterable[DeviceKey] | None = ()
        """The devices whose nodes the next look resolves again. None means all."""

    def distinct_offers(self) -> Collection[Offer]:
        """Returns each device's offer once, however many IDs it has."""
        return {(offer.device.resource, offer.device.id): offer for offer in self.offers.values()}.values()

    def overlapping(self, orphans: Orphans) -> Collection[tuple[Offered, list[Holding]]]:
        """Returns the devices that overlap orphans, with those. The last result is kept, since each poll asks."""

        def match(key: DeviceKey, offered: Offered) -> tuple[Offered, list[Holding]] | None:
            holders = [orphan.holding for orphan in orphans.overlapping(offered.hardware, key)]
            return (offered, holders) if holders else None

        self._overlapping = self._overlapping.renewed(self.offered, match, given=orphans)
        return self._overlapping.results.values()

    def cordoned(self, cordons: Sequence[Cordon], present: Set[DeviceKey]) -> dict[DeviceKey, Cordon]:
        """Returns the cordon of each device that has one. The last result is kept, since each grant asks."""

        def match(_: DeviceKey, offered: Offered) -> Cordon | None:
            return next((cordon for cordon in reversed(cordons) if cordon.covers(offered, present)), None)

        self._cordoned = self._cordoned.renewed(self.offered, match, given=(cordons, present))
        return self._cordoned.results

    def doubt_links(self, keys: Iterable[DeviceKey] | None = None) -> None:
        """Has the next look resolve these devices' nodes again, or all. A link can move while no device changes."""
        self._doubted = None if keys is None or self._doubted is None else {*self._doubted, *keys}

    def replica_id(self, id: str) -> str:
        return self._replica_ids.get(id, id)

    @cached_property
    def devices(self) -> TrackedMap[DeviceKey, tuple[Offer, dict[str, str]]]:
        """By resource and device ID, each offer with the replica IDs of its IDs."""
        return TrackedMap(self._by_device(self.offers))

    def inherit(self, old: "OfferTable", changed: Collection[str]) -> None:
        """Takes over what `old` has worked out of the devices that have none of the `changed` IDs."""
        if "devices" in vars(old):
            self.devices = old.devices.updated(dict.fromkeys(old._by_device(changed)) | self._by_device(changed))
            self._offered, self._overlapping, self._cordoned = old._offered, old._overlapping, old._cordoned
            self._doubted = old._doubted

    def _by_device(self, ids: Iterable[str]) -> dict[DeviceKey, tuple[Offer, dict[str, str]]]:
        devices: dict[DeviceKey, tuple[Offer, dict[str, str]]] = {}
        for id in ids:
            if offer := self.offers.get(id):
                devices.setdefault((offer.device.resource, offer.device.id), (offer, {}))[1][id] = self.replica_id(id)
        return devices

    @cached_property
    def by_replica(self) -> dict[tuple[str, str], Offer]:
        return {(offer.device.resource, self.replica_id(id)): offer for id, offer in self.offers.items()}

    @property
    def offered(self) -> TrackedMap[DeviceKey, Offered]:
        def describe(key: DeviceKey, device: tuple[Offer, dict[str, str]]) -> Offered:
            offer, ids = device
            return Offered(self.api, self.plugin, *key, ids, (*offer.reach, whole_resource(_label(key[0]))))

        if (doubted := self._doubted) is None:
            doubted = (key for key, (offer, _) in self.devices.items() if offer.is_known_by_nodes)
        self._offered, self._doubted = self._offered.renewed(self.devices, describe, doubted=doubted), ()
        return self._offered.results


class OfferChanges:
    """Tells a follower of the tables which devices it must look at again."""

    def __init__(self, tables: Mapping[tuple[Api, str], OfferTable]) -> None:
        self._tables = tables
        self._seen: dict[tuple[Api, str], OfferTable] = {}

    def take(self) -> dict[DeviceKey, tuple[Device | None, Device | None]] | None:
        """Returns each device that has changed since the last call, as it was and is. None means any."""
        before, self._seen = self._seen, dict(self._tables)
        if not before or before.keys() != self._seen.keys():
            return None
        changes = {}
        for plugin, table in self._seen.items():
            if table is not before[plugin]:
                old, new = before[plugin].devices, table.devices
                for key in new.changed_since(old):
                    was, now = old.get(key), new.get(key)
                    changes[key] = was[0].device if was else None, now[0].device if now else None
        return changes


class OfferIndex:
    """Matches a holding with the devices on offer, by whatever it says of itself."""

    def __init__(self, tables: Iterable[OfferTable]) -> None:
        self._tables = list(tables)
        self._paths_by_reply: dict[tuple[str, tuple[str, ...]], set[str]] = {}

    def identified(self, holding: Holding) -> Holding:
        """Returns another program's grant with the hardware, and the sharing, of the devices that it matches."""
        if match := self._by_name(holding):
            offer, replica_id = match
            holding = self._without_fellows(holding, offer)
            known = offer.holding(*holding.key, replica_id, holding.boot_id)
            hardware = {*offer.hardware, *self.behind(holding, offer)}
            return replace(
                known,
                hardware=tuple(sorted(hardware)),
                pod=holding.pod,
                claim=holding.claim,
                nodes=() if offer.device.watches else holding.nodes,
                follows=holding.follows,
                links=holding.links,
            )

        # Its ID is gone, so the sharing has changed, or the resource's name, or the hardware.
        device, is_replica, _ = (holding.device or holding.id).partition("::")
        domain = (holding.resource or holding.plugin).partition("/")[0]
        is_unique = len(device) >= _UNIQUE_ID_LENGTH
        alike = [o for o in self._by_device.get(device, ()) if is_unique or o.device.resource.startswith(f"{domain}/")]
        if alike and all(offer.device.watches for offer in alike):
            holding = replace(holding, nodes=())
        hardware = {name for offer in alike for name in offer.hardware} or {
            *self.behind(holding),
            *[device] * is_unique,
        }
        exclusive = (
            holding.exclusive
            if holding.device
            else bool(alike) and not is_replica and isinstance(alike[0].device.replicas, int)
        )
        return replace(holding, hardware=tuple(sorted(hardware)), exclusive=exclusive)

    def _without_fellows(self, holding: Holding, own: Offer) -> Holding:
        """Drops the nodes that the reply's other IDs have, since those have their own holdings.

        They may also have ended: a kubelet that cannot write its checkpoint leaves an earlier pod's reply there.
        """
        theirs = self._paths_of_reply(holding) - {path for path, _ in node_paths(own.device)}
        is_kept = [path not in theirs for path, _ in holding.nodes]
        return replace(
            holding, nodes=tuple(compress(holding.nodes, is_kept)), links=tuple(compress(holding.links, is_kept))
        )

    def _paths_of_reply(self, holding: Holding) -> set[str]:
        """Returns the host paths of the devices that the reply's IDs name now. Each of those IDs' holdings asks."""
        if (reply := (holding.plugin, holding.granted_with)) not in self._paths_by_reply:
            fellows = filter(None, (self._by_name(replace(holding, id=id, replica_id=id)) for id in reply[1]))
            self._paths_by_reply[reply] = {path for offer, _ in fellows for path, _ in node_paths(offer.device)}
        return self._paths_by_reply[reply]

    def is_known(self, holding: Holding) -> bool:
        """Whether another program's grant tells anything of what it holds."""
        device = (holding.device or holding.id).partition("::")[0]
        return bool(holding.nodes or holding.hardware not in ((), (device,)) or device in self._by_whole)

    def behind(
        self, holding: Holding, own: Offer | None = None, *, shared: bool = True, particular: bool = True
    ) -> set[str]:
        """Returns the hardware to which the holding's nodes lead now, but for the nodes that `own` has.

        That is what is `particular` to one of the nodes, or else that of the devices which have them all `shared`.
        """
        if own and own.device.watches:
            return set()
        roots = self._roots if holding.nodes else ()
        granted = [path for path, _ in holding.nodes if path not in holding.common_nodes]
        paths = {_resolved(path, root) for path in granted for root in roots} - set(own.nodes if own else ())
        if not holding.hardware:  # Another program may have granted a directory, which gives each node in it.
            paths = {node for path in paths for node in self._nodes_at(path)}
        owners = [self._by_node[path] for path in paths if path in self._by_node]
        # A node that different devices have is a control node, unless the holding has no other.
        found = {name for each in owners for name in set.intersection(*each)}
        if found or own or len(owners) < len(paths):
            return found if particular else set()
        return {name for each in owners for hardware in each for name in hardware} if shared else set()

    def is_one_device(self, hardware: Iterable[str]) -> bool:
        return frozenset(hardware) in self._by_hardware

    def with_hardware(self, holding: Holding) -> Offer | None:
        """Returns the device that has just the holding's hardware and nodes of the same kinds, under any ID."""

        def kinds(paths: Iterable[tuple[str, str]]) -> list[str]:
            return [re.sub("[0-9]+", "", host_path) for host_path, _ in paths]

        alike = self._by_hardware.get(frozenset(holding.hardware), ()) if holding.nodes else ()
        found = {
            node_paths(offer.device): offer
            for offer in alike
            if kinds(node_paths(offer.device)) == kinds(holding.nodes)
        }
        same = [
            offer
            for paths, offer in found.items()
            if [path[1] for path in paths] == [path[1] for path in holding.nodes]
        ]
        return next(iter(same), None) or (found.popitem()[1] if len(found) == 1 else None)

    def locate(self, host_path: str) -> str:
        """Returns our own path to a host's file, or "" while no driver tells where the host's files are."""
        return next((f"{root}{_real_path(host_path, root)}" for root in self._roots), "")

    def overlap_notes(self) -> list[str]:
        return overlap_notes(offer.device for offer in self._offers)

    def _nodes_at(self, path: str) -> list[str]:
        return [path] if path in self._by_node else self._by_directory.get(path, [path])

    @cached_property
    def _by_directory(self) -> dict[str, list[str]]:
        """Without /dev itself, which a plugin mounts for a look, and not to hand out all devices."""
        nodes = defaultdict(list)
        for path in self._by_node:
            for directory in list(wholes(path))[1:-1]:
                nodes[directory].append(path)
        return nodes

    @cached_property
    def _roots(self) -> set[Path]:
        firsts = (next(iter(table.offers.values())) for table in self._tables if table.offers)
        return {offer.inventory.driver.host_root for offer in firsts}

    @cached_property
    def _by_hardware(self) -> dict[frozenset[str], list[Offer]]:
        offers = defaultdict(list)
        for offer in self._offers:
            offers[frozenset(offer.hardware)].append(offer)
        return offers

    @cached_property
    def _offers(self) -> list[Offer]:
        return [offer for table in self._tables for offer in table.distinct_offers()]

    def _by_name(self, holding: Holding) -> tuple[Offer, str] | None:
        """Returns the offer and the replica ID that have the holding's ID, or would have it under its API."""
        if holding.api is Api.DRA and not holding.device:
            return self._by_dra_name.get((holding.plugin, holding.id))
        resource, replica_id = holding.resource or holding.plugin, holding.replica_id or holding.id
        for table in self._tables:
            offer = (
                table.offers.get(replica_id)
                if table.api is Api.DEVICE_PLUGIN
                else table.by_replica.get((resource, replica_id))
            )
            if offer and offer.device.resource == resource:
                return offer, replica_id
        return None

    @cached_property
    def _by_dra_name(self) -> dict[tuple[str, str], tuple[Offer, str]]:
        return {
            (offer.inventory.driver.name, name(offer.device, id)): (offer, id)
            for offer in self._offers
            for id in offer.device.replica_ids
            for name in (dra_device_name, qualified_device_name)
        }

    @cached_property
    def _by_device(self) -> dict[str, list[Offer]]:
        offers = defaultdict(list)
        for offer in self._offers:
            offers[offer.device.id].append(offer)
        return offers

    @cached_property
    def _by_whole(self) -> set[str]:
        return {name.partition("/")[0] for offer in self._offers for name in offer.device.hardware}

    @cached_property
    def _by_node(self) -> dict[str, list[set[str]]]:
        hardware = defaultdict(list)
        for offer in self._offers:
            for path in offer.nodes:
                hardware[path].append(set(offer.hardware))
        return hardware


def overlap_notes(devices: Iterable[Device]) -> list[str]:
    """Tells the operator of resources that the config puts on the same hardware."""
    notes = []
    for group, name in sorted(overlapping_resources((each.resource, each.hardware) for each in devices).items()):
        who = f"{' and '.join(group)} both" if len(group) == 2 else f"{name_some(group)} all"
        notes.append(f"{who} offer {name}, so a pod of each can use it at once; keep one if that is not meant")
    return notes
