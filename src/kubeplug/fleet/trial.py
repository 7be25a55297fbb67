"""Tries a pod's claims on nodes with the allocator, for what counting devices cannot show. No I/O."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kubeplug.cluster.api import Object
from kubeplug.fleet import selectors
from kubeplug.fleet.findings import SELECTOR_FAILS, SELECTOR_HELP, Finding, some_nodes
from kubeplug.fleet.objects import Fleet, NodeSummary, SliceSummary
from kubeplug.fleet.placement import matches
from kubeplug.fleet.stock import Stocktaker
from kubeplug.model.quantity import format_quantity
from kubeplug.model.text import counted
from kubeplug.scheduling.allocator import ConstraintUnmet, SelectorFailed, Undecided, allocate_claims
from kubeplug.scheduling.claims import Unschedulable, stored_claim
from kubeplug.scheduling.devices import PublishedDevice
from kubeplug.scheduling.taints import with_taints

_ENOUGH_FITTING = 4
_MOST_SECONDS = 10


@dataclass
class Trial:
    fitting: list[str] = field(default_factory=list)
    refusals: dict[str, Unschedulable] = field(default_factory=dict)
    undecided: dict[str, Undecided] = field(default_factory=dict)


class Trials:
    def __init__(self, fleet: Fleet, stocktaker: Stocktaker) -> None:
        self._fleet, self._stocktaker = fleet, stocktaker
        self._pools: defaultdict[str, list[list[SliceSummary]]] = defaultdict(list)
        for pool in stocktaker.pools:
            if len(pool) == pool[0].slices_in_pool:
                self._pools[pool[0].node].append(pool)

    def run(self, specs: Mapping[str, Object], nodes: Iterable[NodeSummary]) -> Trial:
        """`specs` has those of the pod's claims that wait, by name. It ends early once the answer is plain."""
        classes = {
            name: {"selectors": [{"cel": {"expression": text}} for text in each.selectors]}
            for name, each in self._fleet.classes.items()
        }
        trial, until = Trial(), time.process_time() + _MOST_SECONDS
        for node in nodes:
            if time.process_time() >= until:
                problem = f"`why` did not try this node and those after it, as it had spent {_MOST_SECONDS} s on others"
                trial.undecided[node.name] = Undecided(problem)
                break
            devices = list(self._devices(node))
            try:
                claims = [stored_claim(name, spec, classes) for name, spec in specs.items()]
                allocate_claims(claims, devices, self._taken(devices))
                trial.fitting.append(node.name)
            except Undecided as error:
                trial.undecided[node.name] = error
            except Unschedulable as error:
                trial.refusals[node.name] = error.with_traceback(None)
            if len(trial.fitting) >= _ENOUGH_FITTING:
                break
        return trial

    def findings(self, trial: Trial) -> Iterator[Finding]:
        """A selector that fails on one node stops the pod everywhere. Anything else matters only if no node fits."""
        failures = {node: error for node, error in trial.refusals.items() if isinstance(error, SelectorFailed)}
        if failures:
            yield Finding("no-match", SELECTOR_FAILS, SELECTOR_HELP, _lines(failures))
            return
        if trial.fitting or trial.undecided:
            return
        unmet = {node: error for node, error in trial.refusals.items() if isinstance(error, ConstraintUnmet)}
        if unmet:
            constraints = list(dict.fromkeys(error.constraint.attribute for error in unmet.values()))
            named = " or ".join(dict.fromkeys(str(error.constraint) for error in unmet.values()))
            summary = (
                f"Enough devices are free on {counted(len(unmet), 'node')}, but the constraint {named} cannot be met."
            )
            pools = [pool for node in (*unmet, "") for pool in self._pools.get(node, ())]
            values = selectors.values_named(constraints, (d for pool in pools for each in pool for d in each.devices))
            fix = "Wait for devices that meet it to come free, or change the constraint and create the claim anew."
            yield Finding("constraint", summary, fix, [*_lines(unmet), *values])
        elif trial.refusals:
            summary = "Each request finds free devices, but no node has them for all requests at once."
            fix = (
                "Ask for less, or wait for a holder to end. Devices that share counters or capacity exclude each other."
            )
            yield Finding("not-together", summary, fix, _lines(trial.refusals))

    def _devices(self, node: NodeSummary) -> Iterator[PublishedDevice]:
        shared = [pool for pool in self._pools.get("", ()) if matches(pool[0].node_selector, node)]
        for pool in (*self._pools.get(node.name, ()), *shared):
            counter_sets: defaultdict[str, Object] = defaultdict(dict)
            for name, amount in (pair for each in pool for pair in each.counters):
                counter_set, _, counter = name.partition("/")
                counter_sets[counter_set][counter] = {"value": format_quantity(amount)}
            for device in (device for each in pool for device in each.devices):
                yield with_taints(device.published(counter_sets), self._stocktaker.ruled_taints(device))

    def _taken(self, devices: Sequence[PublishedDevice]) -> Iterator[Object]:
        for device in devices:
            for share in self._fleet.shares.get(device.key, ()):
                result: Object = dict(zip(("driver", "pool", "device"), device.key, strict=True))
                if share.consumed is not None:
                    names = {name.removeprefix(f"{device.driver}/"): name for name in device.body.get("capacity", {})}
                    amounts = {names.get(name, name): format_quantity(size) for name, size in share.consumed.items()}
                    result |= {"shareID": "", "consumedCapacity": amounts}
                yield result


def _lines(errors: Mapping[str, Unschedulable]) -> list[str]:
    return some_nodes([f"{node}: {str(error).removeprefix('cannot allocate ')}" for node, error in errors.items()])
