"""Decides what must be withheld, given what is offered and what pods hold. No I/O.

The kubelet and the scheduler count IDs, and keep two pods from one ID. So only a holding that its ID no longer stands
for needs us: an orphan.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from kubeplug.driver import Api
from kubeplug.model.grant import Claim
from kubeplug.model.text import name_some

Key = tuple[Api, str, str]
"""An API, a plugin and one of its IDs. A plugin is a resource under the device plugin API, and a driver under DRA."""

API_NAMES = {Api.DEVICE_PLUGIN: "the device plugin API", Api.DRA: "DRA"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Holding:
    """One ID that a pod has been granted."""

    api: Api
    plugin: str
    id: str
    driver: str = ""
    resource: str = ""
    device: str = ""
    replica_id: str = ""
    hardware: tuple[str, ...] = ()
    """Empty for a grant that another program made, until it is matched with a device."""
    exclusive: bool = False
    pod: str = ""
    """As `namespace/name`. An Allocate does not say, so it is learned from PodResources."""
    claim: Claim | None = None
    nodes: tuple[tuple[str, str], ...] = ()
    """The device's host paths, each with its container path."""
    real_nodes: tuple[str, ...] = ()
    """What they led to at the grant."""
    common_nodes: tuple[str, ...] = ()
    """Those of the host paths that its fellow devices had too."""
    follows: bool = False
    """Whether a restart of the container gets the device's present nodes, and not these."""
    links: tuple[str, ...] = ()
    """The names of our links for the nodes, if they were read back from the kubelet."""
    granted_with: tuple[str, ...] = ()
    """If it was read back from the kubelet, all the IDs of that reply, whose nodes it then has too."""
    boot_id: str = ""

    @property
    def key(self) -> Key:
        return self.api, self.plugin, self.id

    @property
    def outlasts_boot(self) -> bool:
        """Whether it keeps its hardware over a reboot. The kubelet replays the reply, and only nodes can be traced."""
        return self.api is Api.DEVICE_PLUGIN and not self.nodes

    @property
    def holder(self) -> str:
        if self.pod:
            return f"the pod {self.pod}"
        return f"the claim {self.claim.namespace}/{self.claim.name}" if self.claim else "a pod"


@dataclass(frozen=True, slots=True)
class Offered:
    """One device, as one API offers it."""

    api: Api
    plugin: str
    resource: str
    device: str
    ids: Mapping[str, str]
    """The replica ID of each ID that it has under this API."""
    hardware: Sequence[str]


@dataclass(frozen=True, slots=True)
class Orphan:
    holding: Holding
    hardware: tuple[str, ...]
    """What it holds that its ID does not name now."""
    offered_as: tuple[str, str] | None = None
    """The resource and the device that its ID names, if any. The ID itself accounts for it there."""


def wholes(name: str) -> Iterator[str]:
    """Yields the name, and then each thing of which it is a part."""
    name = name.rstrip("/")
    while name:
        yield name
        name = name.rpartition("/")[0]


def not_covered(hardware: Iterable[str], by: Collection[str]) -> tuple[str, ...]:
    covering = {name.rstrip("/") for name in by}
    return tuple(name for name in hardware if covering.isdisjoint(wholes(name)))


def overlap(first: Collection[str], second: Collection[str]) -> bool:
    return len(not_covered(first, second)) < len(first) or len(not_covered(second, first)) < len(second)


class Orphans:
    """Finds the orphans that overlap a device, in a time that does not grow with their number."""

    def __init__(self, orphans: Iterable[Orphan] = ()) -> None:
        self.all = list(orphans)
        self._having: defaultdict[str, list[int]] = defaultdict(list)
        self._within: defaultdict[str, list[int]] = defaultdict(list)
        for number, orphan in enumerate(self.all):
            for name in orphan.hardware:
                self._having[name.rstrip("/")].append(number)
                for whole in wholes(name):
                    self._within[whole].append(number)

    def overlapping(self, hardware: Iterable[str], device: tuple[str, str] | None = None) -> list[Orphan]:
        """`device` is the resource and the ID of the device that asks."""
        numbers: set[int] = set()
        for name in hardware:
            numbers.update(self._within.get(name.rstrip("/"), ()))
            for whole in wholes(name):
                numbers.update(self._having.get(whole, ()))
        found = (self.all[number] for number in sorted(numbers))
        return [orphan for orphan in found if not device or orphan.offered_as != device]


def withheld_ids(offered: Offered, holders: Sequence[Holding], held: Set[str]) -> list[str]:
    """Returns the IDs that a list must withhold from new pods, given the orphans that overlap the device.

    That is all of them if either side is exclusive, and else one for each orphan. Those in `held` stay as they are,
    since the kubelet fails a pod at a reboot if its own device is not healthy.
    """
    free = [id for id in reversed(list(offered.ids)) if id not in held]
    if any(holding.exclusive for holding in holders):
        return free
    same = _same_replicas(offered, holders)
    return sorted(free, key=lambda id: id not in same)[: len(holders)]


def may_grant(offered: Offered, ids: Set[str], holders: Sequence[Holding], held: Set[str]) -> bool:
    """Whether `ids` may go to a pod. It is the rule of `withheld_ids`, for a caller that may have a stale list."""
    if any(holding.exclusive for holding in holders) or ids & _same_replicas(offered, holders):
        return False
    return len(holders) + sum(id in held or id in ids for id in offered.ids) <= len(offered.ids)


def _same_replicas(offered: Offered, holders: Sequence[Holding]) -> set[str]:
    """Returns the IDs of the replicas that the orphans hold under the other API."""
    taken = {holding.replica_id for holding in holders if holding.resource == offered.resource}
    return {id for id, replica_id in offered.ids.items() if replica_id in taken}


def why_withheld(holders: Sequence[Holding]) -> str:
    """Says which pods a device waits for."""
    waits = dict.fromkeys(
        f"{holding.holder} ({holding.id or 'an unknown ID'} of {holding.plugin})" for holding in holders
    )
    return f"a pod holds it through {API_NAMES[holders[0].api]}: it waits for the end of {name_some(list(waits))}"


def overlapping_resources(devices: Iterable[tuple[str, Sequence[str]]]) -> dict[tuple[str, ...], str]:
    """Returns the groups of resources that share hardware, each with an example. It takes resources with hardware."""
    groups: dict[tuple[str, ...], str] = {}
    owners: dict[str, tuple[str, ...]] = {}  # A set for each name would take megabytes.
    for resource, hardware in devices:
        for name in hardware:
            if resource not in (resources := owners.get(name, ())):
                owners[name] = (*resources, resource)
    for name in owners:
        if len(sharing := {resource for whole in wholes(name) for resource in owners.get(whole, ())}) > 1:
            groups.setdefault(tuple(sorted(sharing)), name)
    return groups
