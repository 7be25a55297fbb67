"""Counts a node's devices as the scheduler does: how many are free, who has the rest, and why any are out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from kubeplug.cluster.api import Object
from kubeplug.fleet.objects import Device, Fleet, Holder, Node, PluginPod, Slice, in_order, quantities
from kubeplug.fleet.placement import untolerated

_STATES = {
    "DeviceUnhealthy": "unhealthy",
    "DeviceHealthUnknown": "unhealthy",
    "DeviceLost": "lost",
    "DeviceWithheld": "withheld",
    "DeviceCordoned": "cordoned",
}
_TAINTS = {"health": "unhealthy", "cordoned": "cordoned"}


@dataclass(frozen=True, slots=True)
class Outage:
    state: str
    """A key of `findings.OUTAGE_HELP`. It is `unavailable` where nothing says why."""
    device: str = ""
    reason: str = ""

    def __str__(self) -> str:
        state = {"plugin-not-running": "the plugin is not running"}.get(self.state, self.state)
        return (f"{self.device} is {state}" if self.device else state) + (f": {self.reason}" if self.reason else "")


@dataclass(slots=True)
class Stock:
    """A device that is out of service and still held counts as both."""

    total: int = 0
    held: int = 0
    free: int = 0
    out: int = 0
    holders: list[tuple[Holder, int | str]] = field(default_factory=list)
    """Each with a count or, under DRA, a device's name."""
    outages: list[Outage] = field(default_factory=list)

    def __add__(self, other: "Stock") -> "Stock":
        counts = (self.total + other.total, self.held + other.held, self.free + other.free, self.out + other.out)
        return Stock(*counts, self.holders + other.holders, self.outages + other.outages)

    def holder_names(self) -> list[str]:
        counts: defaultdict[Holder, int] = defaultdict(int)
        for holder, what in self.holders:
            counts[holder] += what if isinstance(what, int) else 1
        return [f"{holder} ({count})" if count > 1 else str(holder) for holder, count in counts.items()]


class Stocktaker:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._servers: dict[str, set[str]] = {}
        self._owners = {pod.owner for pods in fleet.plugins.values() for pod in pods if not pod.trouble}
        pools: defaultdict[tuple[str, str], list[Slice]] = defaultdict(list)
        for found in fleet.slices:
            pools[found.driver, found.pool].append(found)
        self.pools: list[list[Slice]] = []
        """Each pool's newest slices."""
        self._drivers: defaultdict[str, set[str]] = defaultdict(set)
        for slices in pools.values():
            newest = max(found.generation for found in slices)
            self.pools.append([found for found in slices if found.generation == newest])
            self._drivers[slices[0].node].add(slices[0].driver)

    def of_resource(self, node: Node, resource: str) -> Stock:
        """Under the device plugin API, where the API server has counts and no devices."""
        total, usable = node.capacity.get(resource, 0), node.allocatable.get(resource, 0)
        holders = self._fleet.requests.get((node.name, resource), [])
        held = sum(count for _, count in holders)
        stock = Stock(total, held, max(0, usable - held), max(0, total - usable), list(holders))
        if not usable and (stopped := self.stopped_plugins(node.name, resource)):
            stock.outages = stopped
        elif stock.out:
            reported = [outage for outage in self.reported(node.name) if outage.state != "lost"]
            unexplained = "unhealthy, cordoned or withheld" + ("" if usable else ", or the plugin has just stopped")
            stock.outages = reported or self.reported(node.name) or [Outage("unavailable", reason=unexplained)]
        elif not total:  # So it is also on each node where the plugin runs and the hardware never was.
            stock.outages = [outage for outage in self.reported(node.name) if outage.state == "lost"]
        return stock

    def of_pool(
        self,
        pool: Sequence[Slice],
        devices: Iterable[Device],
        tolerations: Sequence[Object] = (),
        capacity: Mapping[str, str] | None = None,
        admin_access: bool = False,
    ) -> Stock:
        """Under DRA, for some of a pool's devices and what a request brings and wants."""
        first, stock, shares = pool[0], Stock(), self._fleet.shares
        reported = self.reported(first.node, first.driver)
        wanted = quantities(capacity or {}, first.driver)
        left: defaultdict[str, Fraction] = defaultdict(Fraction, [pair for each in pool for pair in each.counters])
        in_use = [device for each in pool for device in each.devices if device.counters and device.key in shares]
        for name, used in (pair for device in in_use for pair in device.counters):
            left[name] -= used
        for device in devices:
            name = device.key[2]
            stock.total += 1
            holders = [holder for share in shares.get(device.key, ()) for holder in share.holders]
            blocked = bool(holders) and not self._has_room(device, wanted)
            if not holders and (short := {counter for counter, used in device.counters if used > left[counter]}):
                blocked = True
                for other in in_use:
                    if any(counter in short for counter, _ in other.counters):
                        entries = [(holder, other.key[2]) for share in shares[other.key] for holder in share.holders]
                        stock.holders += [entry for entry in entries if entry not in stock.holders]
            stock.holders += [(holder, name) for holder in holders if (holder, name) not in stock.holders]
            stock.held += bool(holders) or blocked
            if taints := untolerated(device.taints, tolerations):
                stock.out += 1
                stock.outages += [outage_of(device, taint, reported) for taint in taints]
            elif admin_access or not blocked:
                stock.free += 1
        # What kubeplug withholds is in no slice, and without the taints gate neither is what is sick or cordoned.
        tainted = any(device.taints for each in pool for device in each.devices)
        published = {device.key[2] for each in pool for device in each.devices}
        absent = [
            outage
            for outage in reported
            if outage.device not in published and (outage.state in ("withheld", "lost") or not tainted)
        ]
        stock += Stock(total=len(absent), out=len(absent), outages=absent)
        if len(pool) != first.slices_in_pool:
            reason = f"the pool has {len(pool)} of its {first.slices_in_pool} ResourceSlices"
            stock.free, stock.out = 0, stock.total
            stock.outages.append(Outage("unavailable", reason=reason))
        return stock

    def reported(self, node: str, driver: str | None = None) -> list[Outage]:
        """The devices that are out of service by the last Event about each. Events last an hour, by default."""
        latest: dict[tuple[str, str], Outage | None] = {}
        for event in in_order(self._fleet.events.get(node, ())):
            is_ours = event.source == driver if driver else event.source not in self._drivers.get(node, ())
            if is_ours and (told := re.fullmatch(r"\S+: now [^:]+: (.+)", event.message, re.DOTALL)):
                state = _STATES.get(event.reason)
                for device, reason in _listed(told[1]):
                    latest[event.source, device] = Outage(state, device, reason) if state else None
        return list(filter(None, latest.values()))

    def publishes(self, node: str, driver: str) -> bool:
        return driver in self._drivers.get(node, ())

    def refused_config(self, node: str) -> str:
        refusals = [event for event in in_order(self._fleet.events.get(node, ())) if event.reason == "ConfigRefused"]
        return f"{refusals[-1].message} (at {refusals[-1].time})" if refusals else ""

    def servers(self, name: str) -> set[str]:
        """The DaemonSets that run where this resource or driver is offered. One of them is its plugin."""
        if name not in self._servers:
            self._servers[name] = {
                pod.owner
                for node, pods in self._fleet.plugins.items()
                if self.publishes(node, name)
                or (node in self._fleet.nodes and self._fleet.nodes[node].allocatable.get(name))
                for pod in pods
            }
        return self._servers[name]

    def stopped_plugins(self, node: str, name: str) -> list[Outage]:
        """Nothing says what a pod serves, so only one whose DaemonSet is seen to serve other things is ruled out."""
        return [
            Outage("plugin-not-running", reason=describe_plugin(pod))
            for pod in self._fleet.plugins.get(node, ())
            if pod.trouble and (pod.owner in self.servers(name) or pod.owner not in self._owners)
        ]

    def _has_room(self, device: Device, wanted: Mapping[str, Fraction]) -> bool:
        consumed = [share.consumed for share in self._fleet.shares[device.key]]
        if device.default_shares is None or None in consumed:
            return False
        return all(
            sum(each.get(name, 0) for each in consumed if each) + wanted.get(name, default) <= device.capacity[name]
            for name, default in device.default_shares.items()
        )


def _listed(text: str) -> Iterator[tuple[str, str]]:
    """Reads `a (why), b and 3 more`. A reason has commas and brackets of its own, and the text may be cut short."""
    entry = ""
    for piece in re.sub(r" and [\d,]+ more$", "", text).split(", "):
        entry += (", " if entry else "") + piece
        if entry.count("(") <= entry.count(")"):
            device, _, reason = entry.partition(" (")
            yield device, reason.removesuffix(")")
            entry = ""
    if entry:
        yield entry.partition(" (")[::2]


def describe_plugin(pod: PluginPod) -> str:
    return f"the pod {pod.namespace}/{pod.name} is in {pod.trouble}"


def outage_of(device: Device, taint: Object, reported: Iterable[Outage] = ()) -> Outage:
    driver, _, name = device.key
    if not (state := _TAINTS.get(taint["key"].removeprefix(f"{driver}/"))):
        return Outage("tainted", name, taint["key"] + (f"={taint['value']}" if taint.get("value") else ""))
    reasons = (outage.reason for outage in reported if (outage.state, outage.device) == (state, name))
    return Outage(state, name, next(reasons, ""))
