"""Counts a node's devices as the scheduler does: how many are free, who has the rest, and why any are out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import product

from kubeplug.cluster.api import PODS, RESOURCE_SLICES, Object
from kubeplug.fleet.objects import DeviceSummary, Fleet, Holder, NodeSummary, SliceSummary, in_order, quantities
from kubeplug.fleet.outages import Outage, in_no_slice, of_taint, reported_in
from kubeplug.model.text import name_some
from kubeplug.scheduling.taints import untolerated


@dataclass(slots=True)
class Stock:
    """Counts of one node's devices of one kind. One that is out of service and still held counts as both."""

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
        self._reported = {node: reported_in(events) for node, events in fleet.events.items()}
        self._held: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for driver, pool, name in fleet.shares:
            self._held[driver, pool].append(name)
        pools: defaultdict[tuple[str, str], list[SliceSummary]] = defaultdict(list)
        for found in fleet.slices:
            pools[found.driver, found.pool].append(found)
        self._published = set(pools)
        self.pools: list[list[SliceSummary]] = []
        """Each pool's newest slices."""
        self._drivers: defaultdict[str, set[str]] = defaultdict(set)
        for slices in pools.values():
            newest = max(found.generation for found in slices)
            self.pools.append([found for found in slices if found.generation == newest])
            self._drivers[slices[0].node].add(slices[0].driver)

    def of_resource(self, node: NodeSummary, resource: str) -> Stock:
        """Under the device plugin API, where the API server has counts and no devices."""
        total, usable = node.capacity.get(resource, 0), node.allocatable.get(resource, 0)
        holders = self._fleet.requests.get((node.name, resource), [])
        held = sum(count for _, count in holders)
        stock = Stock(total, held, max(0, usable - held), max(0, total - usable), list(holders))
        told = self._reported_of(node, resource)
        stock.outages = [outage for outage in told if stock.out or outage.state == "lost"]
        stopped = [] if usable else self.stopped_plugins(node.name, resource)
        has_plugin = any(not pod.trouble for pod in self._fleet.plugins.get(node.name, ()))
        # The kubelet keeps a stopped plugin's capacity for five minutes. One with no pod may run under systemd.
        may_have_stopped = stock.out > len(told) and not usable and not has_plugin
        if stopped and not has_plugin:
            stock.outages = stopped
        elif may_have_stopped and (missing := self.missing_plugin(node.name, resource)):
            stock.outages = [Outage("plugin-not-running", reason=missing)]
        elif stock.out and not told:
            reason = "unhealthy, cordoned or withheld" + ", or the plugin has stopped" * may_have_stopped
            stock.outages = [*stopped, Outage("unavailable", reason=reason)]
        elif may_have_stopped:
            reasons = told[-1].reason, "the rest are replicas, or the plugin has stopped"
            stock.outages[-1] = replace(told[-1], reason="; ".join(filter(None, reasons)))
        else:
            stock.outages += stopped
        return stock

    def _reported_of(self, node: NodeSummary, resource: str) -> list[Outage]:
        """An Event about devices of several resources does not say which is whose."""
        return [
            replace(outage, uncertain=len(outage.resources) > 1)
            for driver, outages in self._reported.get(node.name, {}).items()
            if not self.publishes(node.name, driver)
            for outage in outages
            if resource in outage.resources
        ]

    def of_pool(
        self,
        pool: Sequence[SliceSummary],
        devices: Iterable[DeviceSummary],
        tolerations: Sequence[Object] = (),
        capacity: Mapping[str, str] | None = None,
        admin_access: bool = False,
    ) -> Stock:
        """Under DRA, for some of a pool's devices and what a request brings and wants."""
        first, stock, shares = pool[0], Stock(), self._fleet.shares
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
            if outages := self.outages_of(device, first.node, tolerations):
                stock.out += 1
                stock.outages += outages
            elif admin_access or not blocked:
                stock.free += 1
        if len(pool) != first.slices_in_pool:
            reason = f"the pool has {len(pool)} of its {first.slices_in_pool} ResourceSlices"
            stock.free, stock.out = 0, stock.total
            stock.outages.append(Outage("unavailable", reason=reason))
        return stock

    def withdrawn(self, pool: Sequence[SliceSummary], classes: Set[str] | None = None) -> Stock:
        """What is in no slice: what kubeplug withholds, and without the taints gate what is sick or cordoned.

        Events tell of these, and so do claims: all, or those that asked for one of `classes`.
        """
        first, stock = pool[0], Stock()
        told, held = self.reported(first.node, first.driver), self._held.get((first.driver, first.pool), ())
        devices = {device.key[2]: device for each in pool for device in each.devices}
        stock.outages = [each for each in told if not any(each.is_about(device) for device in devices.values())]
        for name in (name for name in held if name not in devices):
            shares = self._fleet.shares[first.driver, first.pool, name]
            if classes is None or any(share.device_class in classes for share in shares):
                stock.holders += [(holder, name) for share in shares for holder in share.holders]
                stock.held += 1
                if not any(each.is_named(name) for each in stock.outages):
                    stock.outages.append(in_no_slice(name))
        stock.total = stock.out = max(stock.held, sum(each.state != "lost" for each in stock.outages))
        return stock

    def of_missing_pools(self) -> Iterator[tuple[str, str, Stock]]:
        """The driver, the node and what claims hold, where the kubelet has removed a stopped driver's slices."""
        for (driver, pool), names in self._held.items() if RESOURCE_SLICES not in self._fleet.unread else ():
            if not self.has_pool(driver, pool):
                shares = [(share, name) for name in names for share in self._fleet.shares[driver, pool, name]]
                stock = Stock(total=len(names), held=len(names), out=len(names))
                stock.holders = [(holder, name) for share, name in shares for holder in share.holders]
                stock.outages = [Outage("plugin-not-running", reason="it has no ResourceSlice")]
                yield driver, shares[0][0].node, stock

    def outages_of(self, device: DeviceSummary, node: str, tolerations: Sequence[Object]) -> list[Outage]:
        """By the taints that its driver and DeviceTaintRules give it."""
        taints = [*device.taints, *self.ruled_taints(device)]
        told = self.reported(node, device.key[0])
        return [of_taint(device, taint, told) for taint in untolerated(taints, tolerations)]

    def ruled_taints(self, device: DeviceSummary) -> list[Object]:
        rules = self._fleet.taint_rules
        keys = product(*((part, "") for part in device.key)) if rules else ()
        return [taint for a, b, c in keys for taint in rules.get((a, b, c), ())]

    def reported(self, node: str, driver: str) -> Sequence[Outage]:
        return self._reported.get(node, {}).get(driver, ())

    def has_pool(self, driver: str, pool: str) -> bool:
        return (driver, pool) in self._published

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
        pods = self._fleet.plugins.get(node, ())
        replaced = {pod.owner for pod in pods if not pod.trouble}  # As in a surge update.
        return [
            Outage("plugin-not-running", reason=str(pod))
            for pod in pods
            if pod.owner not in replaced and (pod.owner in self.servers(name) or pod.owner not in self._owners)
        ]

    def missing_plugin(self, node: str, name: str) -> str:
        """Says so if the node has a pod of none of the DaemonSets that may serve this elsewhere."""
        servers, present = self.servers(name), {pod.owner for pod in self._fleet.plugins.get(node, ())}
        if not servers or servers & present or PODS in self._fleet.unread:
            return ""
        return f"no pod of the DaemonSet {name_some(sorted(servers), separator=' or ')}"

    def _has_room(self, device: DeviceSummary, wanted: Mapping[str, Fraction]) -> bool:
        consumed = [share.consumed for share in self._fleet.shares[device.key]]
        if device.default_shares is None or None in consumed:
            return False
        return all(
            sum(each.get(name, 0) for each in consumed if each) + wanted.get(name, default) <= device.capacity[name]
            for name, default in device.default_shares.items()
        )
