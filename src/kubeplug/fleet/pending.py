"""Why the scheduler finds no node for a pod. No I/O."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kubeplug.cluster import api
from kubeplug.cluster.api import Kind, Object
from kubeplug.fleet import selectors
from kubeplug.fleet.findings import (
    ON_THE_NODE,
    OUTAGE_HELP,
    PLUGIN_HELP,
    SELECTOR_FAILS,
    SELECTOR_HELP,
    Finding,
    near_miss,
    some_nodes,
)
from kubeplug.fleet.objects import (
    Case,
    ClassSummary,
    DeviceSummary,
    Fleet,
    NodeSummary,
    SliceSummary,
    condition,
    extended_requests,
    in_order,
    quantities,
)
from kubeplug.fleet.placement import matches, obstacle
from kubeplug.fleet.stock import Stock, Stocktaker
from kubeplug.fleet.trial import Trials
from kubeplug.model.dra_names import CLASS_RESOURCE_PREFIX, device_class_name
from kubeplug.model.text import counted, name_some
from kubeplug.scheduling.claims import expressions
from kubeplug.scheduling.selectors import has_cel


@dataclass(frozen=True)
class _Demand:
    """Devices of one kind: an extended resource, or a claim's request."""

    name: str
    """Of the resource or the class."""
    count: int | None
    """None for all that a node has."""
    is_resource: bool = False
    selectors: tuple[str, ...] = ()
    tolerations: Sequence[Object] = ()
    capacity: Mapping[str, str] = field(default_factory=dict)
    admin_access: bool = False

    @classmethod
    def of(cls, request: Object) -> "_Demand":
        return cls(
            request["deviceClassName"],
            None if request.get("allocationMode") == "All" else request.get("count", 1),
            selectors=expressions(request),
            tolerations=request.get("tolerations", ()),
            capacity=request.get("capacity", {}).get("requests", {}),
            admin_access=request.get("adminAccess", False),
        )

    def needs(self, stock: Stock) -> int:
        return self.count or max(1, stock.total)

    def __str__(self) -> str:
        return self.name if self.is_resource else f"the class {self.name}"


def explain_pending(case: Case, fleet: Fleet) -> list[Finding]:
    return list(_Pending(case, fleet).findings())


class _Pending:
    def __init__(self, case: Case, fleet: Fleet) -> None:
        self._case, self._fleet, self._spec = case, fleet, case.pod["spec"]
        self._stocktaker = Stocktaker(fleet)
        self._missing_pools = {(driver, node) for driver, node, _ in self._stocktaker.of_missing_pools()}
        self._class_counts = Counter(
            driver for each in fleet.classes.values() for driver in selectors.drivers_named(each.selectors)
        )
        self._unsure = False
        self._undecided: list[str] = []
        self._nodes = fleet.nodes
        if api.NODES in fleet.unread:
            self._nodes = {
                each.node: NodeSummary(each.node, {}, (), True, {}, {}) for each in fleet.slices if each.node
            }
        self._obstacles = {name: found for name, node in fleet.nodes.items() if (found := self._obstacle(node))}

    def findings(self) -> Iterator[Finding]:
        if gates := [gate["name"] for gate in self._spec.get("schedulingGates", ())]:
            summary = f"The pod is held back by the scheduling gate {name_some(gates)}, which is not about devices."
            yield Finding("not-devices", summary, "Ask whatever set the gate, such as a queue, why it is still there.")
            return
        found = list(self._missing_claims())
        choices = self._choices()
        open_nodes = self._nodes.keys() - self._obstacles.keys()
        for alternatives in choices:
            if not all(map(self._can_judge, alternatives)):
                self._unsure = True
                continue
            stocks = [(demand, self._stocks(demand)) for demand in alternatives]
            fitting = {node for each, by in stocks for node, stock in by.items() if stock.free >= each.needs(stock)}
            open_nodes &= fitting
            if not fitting - self._obstacles.keys():
                found += [finding for demand, by_node in stocks for finding in self._shortage(demand, by_node)]
        if not found and not open_nodes and self._nodes:
            if self._nodes.keys() <= self._obstacles.keys():
                found += self._kept_away("No node will take the pod", list(self._nodes))
            elif len(choices) > 1:
                names = " and ".join(str(alternatives[0]) for alternatives in choices)
                summary = f"The pod needs {names} on one node, and each is free only on different nodes."
                fix = "Free them on one node, or split the pod. `kubeplug status --cluster` shows who holds what."
                found.append(Finding("not-on-one-node", summary, fix))
        if not found and all(self._can_judge(demand) for alternatives in choices for demand in alternatives):
            found += self._try_on(open_nodes)
        yield from found or [self._leave_to_scheduler(choices, sorted(open_nodes))]

    def _try_on(self, open_nodes: set[str]) -> list[Finding]:
        """Leaves in `open_nodes` those on which the allocator may find devices."""
        if not (specs := self._waiting_claims()) or api.RESOURCE_CLAIMS in self._fleet.unread:
            return []
        trials = Trials(self._fleet, self._stocktaker)
        trial = trials.run(specs, (self._nodes[name] for name in sorted(open_nodes)))
        open_nodes.difference_update(trial.refusals)
        self._undecided = [f"{node}: {error}" for node, error in trial.undecided.items()][:1]
        return list(trials.findings(trial))

    def _waiting_claims(self) -> dict[str, Object]:
        """The specs of the pod's claims that have no devices yet."""
        names = self._case.claim_names()
        waiting = {
            name: claim["spec"]
            for name in names.values()
            if name and (claim := self._case.claims.get(name)) and not claim.get("status", {}).get("allocation")
        }
        for entry in self._spec.get("resourceClaims", ()):
            template = self._case.templates.get(entry.get("resourceClaimTemplateName"))
            if template and not names[entry["name"]]:
                waiting[f"{entry['name']} of the pod"] = template["spec"]["spec"]
        return waiting

    def _obstacle(self, node: NodeSummary) -> tuple[str, str] | None:
        for name, claim in self._case.claims.items():
            if not matches(claim.get("status", {}).get("allocation", {}).get("nodeSelector"), node):
                fix = "End the claim's other pods, or give this pod a claim of its own."
                return f"the claim {name} already has its devices on another node", fix
        return obstacle(self._spec, node)

    def _missing_claims(self) -> Iterator[Finding]:
        case, names = self._case, self._case.claim_names()
        for entry in self._spec.get("resourceClaims", ()):
            name, template = names[entry["name"]], entry.get("resourceClaimTemplateName")
            if name and name not in case.claims:
                yield from self._missing(api.RESOURCE_CLAIMS, name)
            elif not name and template not in case.templates:
                yield from self._missing(api.RESOURCE_CLAIM_TEMPLATES, template)
            elif not name:
                failures = [each.message for each in in_order(case.events) if "ResourceClaim" in each.reason]
                summary = f"No claim has been made from the template {template} yet."
                fix = "If this lasts, check the namespace's quota and the log of kube-controller-manager."
                yield Finding("no-claim", summary, fix, failures[-1:])
            elif "deletionTimestamp" in case.claims[name]["metadata"]:
                yield Finding("no-claim", f"The claim {name} is being deleted.", "Create it again once it is gone.")

    def _missing(self, kind: Kind, name: str) -> Iterator[Finding]:
        known = self._case.names.get(kind, [])
        summary = f"There is no {kind.name} {name} in the namespace {self._case.pod['metadata']['namespace']}."
        if kind in self._fleet.unread and not known:
            self._unsure = True
        elif near := near_miss(name, known):
            yield Finding("misspelt", f"{summary} Did you mean {near}?", f"Name {near} in the pod's resourceClaims.")
        else:
            yield Finding("no-claim", summary, "Create it in the pod's own namespace.")

    def _choices(self) -> list[list[_Demand]]:
        """All that the pod still needs, each as its alternatives. Requests for the same thing are added up."""
        choices = [[_Demand(name, count, is_resource=True)] for name, count in extended_requests(self._spec).items()]
        waiting = self._waiting_claims().values()
        for request in (request for spec in waiting for request in spec.get("devices", {}).get("requests", ())):
            # A v1beta1 template has no `exactly`.
            demands = list(map(_Demand.of, request.get("firstAvailable") or [request.get("exactly", request)]))
            new = demands[0]
            same = [each for each in choices if [replace(old, count=new.count) for old in each] == demands == [new]]
            if same and new.count and same[0][0].count and not new.capacity:
                same[0][0] = replace(new, count=same[0][0].count + new.count)
            else:
                choices.append(demands)
        return choices

    def _class_of(self, demand: _Demand) -> ClassSummary | None:
        classes = self._fleet.classes
        if demand.is_resource and not demand.name.startswith(CLASS_RESOURCE_PREFIX):
            return next((each for each in classes.values() if each.extended_resource == demand.name), None)
        return classes.get(demand.name.removeprefix(CLASS_RESOURCE_PREFIX))

    def _can_judge(self, demand: _Demand) -> bool:
        needed = {api.NODES} if demand.is_resource else {api.DEVICE_CLASSES}
        return not (needed | ({api.RESOURCE_SLICES} if self._class_of(demand) else set())) & self._fleet.unread.keys()

    def _selects(self, demand: _Demand, texts: Sequence[str], device: DeviceSummary) -> bool:
        if (selected := selectors.selects(texts, device)) is None:
            self._unsure = True
        wanted = quantities(demand.capacity, device.key[0]) if demand.capacity else {}
        return selected is not False and all(device.capacity.get(name, -1) >= size for name, size in wanted.items())

    def _stocks(self, demand: _Demand) -> dict[str, Stock]:
        """For each node that has such devices, or had."""
        stocks: defaultdict[str, Stock] = defaultdict(Stock)
        if device_class := self._class_of(demand):
            texts = device_class.selectors + demand.selectors
            drivers = selectors.drivers_named(device_class.selectors)
            for pool in self._stocktaker.pools:
                devices = [device for each in pool for device in each.devices if self._selects(demand, texts, device)]
                if not devices and pool[0].driver not in drivers:
                    continue
                stock = self._stocktaker.of_pool(
                    pool, devices, demand.tolerations, demand.capacity, demand.admin_access
                )
                stock += self._withdrawn(demand, device_class, pool)
                node, reach = pool[0].node, pool[0].node_selector
                nodes = [node] if node else [name for name, each in self._nodes.items() if matches(reach, each)]
                for name in nodes if stock.total or stock.outages else ():
                    stocks[name] += stock
        for name, each in self._nodes.items() if demand.is_resource else ():
            if each.allocatable.get(demand.name) or (demand.name in each.capacity and name not in stocks):
                stock = self._stocktaker.of_resource(each, demand.name)
                if stock.total or stock.outages:
                    stocks[name] = stock
        return {name: stocks[name] for name in sorted(stocks) if name in self._nodes}

    def _withdrawn(self, demand: _Demand, device_class: ClassSummary, pool: Sequence[SliceSummary]) -> Stock:
        """Nothing shows their attributes, so the request may not select them."""
        is_narrower = bool(demand.selectors or demand.capacity)
        stock = self._stocktaker.withdrawn(pool, set() if is_narrower else {device_class.name})
        has_other_classes = self._class_counts[pool[0].driver] > 1
        for index, outage in enumerate(stock.outages):
            is_of_class = not has_other_classes or any(outage.is_named(str(name)) for _, name in stock.holders)
            stock.outages[index] = replace(outage, uncertain=is_narrower or not is_of_class)
        return stock

    def _shortage(self, demand: _Demand, stocks: Mapping[str, Stock]) -> Iterator[Finding]:
        within_reach = {node: stock for node, stock in stocks.items() if node not in self._obstacles}
        absent = list(self._absent_plugins(demand, stocks))
        if not stocks:
            yield from self._nowhere(demand, absent)
            return
        held, outages = [], defaultdict[str, list[str]](list)
        large_enough = {
            node: stock
            for node, stock in within_reach.items()
            if stock.total + sum(each.state == "lost" for each in stock.outages) >= demand.needs(stock)
            or not stock.total
        }
        for node, stock in large_enough.items():
            if stock.held and stock.total:
                held.append(f"{node}: {stock.held} of {stock.total} held by {name_some(stock.holder_names())}")
            for state in dict.fromkeys(outage.state for outage in stock.outages):
                told = [str(outage) for outage in stock.outages if outage.state == state]
                share = f"{stock.out} of {stock.total} out: " if stock.out else ""
                outages[state].append(f"{node}: {share}{name_some(told, separator='; ')}")
        for state, lines in outages.items():
            summary = f"Devices of {demand} are {state} on {counted(len(lines), 'node')}."
            if state == "plugin-not-running":
                summary = f"The plugin for {demand} is not running on {counted(len(lines), 'node')}."
            yield Finding(state, summary, OUTAGE_HELP[state], some_nodes(lines))
        if held:
            most = max(stock.free for stock in large_enough.values())
            summary = f"The pod needs {demand.count or 'all'} of {demand}, and other pods hold them"
            summary += f": at most {most} free on one node." if most else ": none is free."
            fix = "Wait for a holder to end, delete one, or add devices."
            yield Finding("all-held", summary, fix, some_nodes(held) + self._ruled_out(demand))
        if within_reach and not large_enough:
            most = max(stock.total for stock in within_reach.values())
            summary = f"The pod needs {demand.count} of {demand}, and no node that it may use has more than {most}."
            fix = f"Ask for at most {most}, or add devices to one node. A pod's containers and requests add up."
            yield Finding("too-few", summary, fix, self._ruled_out(demand))
        yield from absent
        barred = [node for node in stocks if node in self._obstacles]
        if free := [node for node in barred if stocks[node].free >= demand.needs(stocks[node])]:
            yield from self._kept_away(f"Enough of {demand} is free on {counted(len(free), 'node')}", free)
        elif not within_reach:
            yield from self._kept_away(f"The pod may use none of the nodes that have {demand}", barred)

    def _in_class(self, device_class: ClassSummary) -> list[DeviceSummary]:
        devices = (device for pool in self._stocktaker.pools for each in pool for device in each.devices)
        return [each for each in devices if selectors.selects(device_class.selectors, each) is not False]

    def _ruled_out(self, demand: _Demand) -> list[str]:
        device_class = self._class_of(demand) if demand.selectors else None
        return selectors.verdicts(demand.selectors, self._in_class(device_class)) if device_class else []

    def _kept_away(self, lead: str, nodes: Sequence[str]) -> Iterator[Finding]:
        groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for node in nodes:
            groups[self._obstacles[node]].append(node)
        largest = sorted(groups.items(), key=lambda group: -len(group[1]))[:5]
        details = [f"{name_some(names, 3)}: {what}" for (what, _), names in largest]
        fixes = {fix: fix.replace("NODE", names[0]) for (_, fix), names in largest}
        yield Finding(
            "not-devices", f"{lead}. What keeps it away is not about devices.", " ".join(fixes.values()), details
        )

    def _absent_plugins(self, demand: _Demand, stocks: Mapping[str, Stock]) -> Iterator[Finding]:
        """For the nodes that the pod may use, and that offer nothing."""
        device_class = self._class_of(demand)
        names = (device_class and selectors.drivers_named(device_class.selectors)) or [demand.name]
        none_in_reach = stocks.keys() <= self._obstacles.keys()
        stocktaker, lines = self._stocktaker, []
        for node in sorted(self._nodes.keys() - self._obstacles.keys() - stocks.keys()):
            if any(stocktaker.publishes(node, name) for name in names):
                continue
            reasons = [outage.reason for name in names for outage in stocktaker.stopped_plugins(node, name)]
            reasons += filter(None, (stocktaker.missing_plugin(node, name) for name in names if none_in_reach))
            reasons += ["claims hold its devices, and it has no ResourceSlice"] * any(
                (name, node) in self._missing_pools for name in names
            )
            lines += [f"{node}: {reason}" for reason in reasons[:1]]
        if lines:
            summary = f"A plugin that may serve {demand} is not running on {counted(len(lines), 'node')}."
            yield Finding("plugin-not-running", summary, PLUGIN_HELP, some_nodes(lines))

    def _nowhere(self, demand: _Demand, absent: Sequence[Finding]) -> Iterator[Finding]:
        fleet, device_class = self._fleet, self._class_of(demand)
        refusals = [f"{node}: {text}" for node in fleet.events if (text := self._stocktaker.refused_config(node))]
        look = (
            f"On a node with the hardware, see whether the plugin runs, and what it finds: its log, or {ON_THE_NODE}."
        )
        if device_class:
            in_class = self._in_class(device_class)
            drivers = selectors.drivers_named(device_class.selectors)
            if in_class and (demand.selectors or demand.capacity):
                yield _no_match(demand, in_class)
            elif drivers and not absent and not any(each.driver in drivers for each in fleet.slices):
                summary = f"No node has a ResourceSlice of the driver {name_some(drivers)}, which serves {demand}."
                details = ["It is not running, or has found no device.", *some_nodes(refusals)]
                yield Finding("plugin-not-running", summary, PLUGIN_HELP, details)
            elif not absent:
                details = [f"The class selects: {text}" for text in device_class.selectors]
                yield Finding(
                    "no-node-has-it", f"No node has a device of {demand}.", look, details + some_nodes(refusals)
                )
            yield from absent
            return
        yield from self._unknown_name(demand, absent, look, refusals)

    def _unknown_name(
        self, demand: _Demand, absent: Sequence[Finding], look: str, refusals: Sequence[str]
    ) -> Iterator[Finding]:
        """For a class that does not exist, and a resource that no class and no device plugin offers."""
        fleet = self._fleet
        resources = {name for node in fleet.nodes.values() for name, count in node.capacity.items() if count}
        resources |= {each.extended_resource for each in fleet.classes.values()} - {""}
        known = sorted(resources if demand.is_resource else fleet.classes)
        if demand.name.startswith(CLASS_RESOURCE_PREFIX):
            known = [CLASS_RESOURCE_PREFIX + name for name in sorted(fleet.classes)]
        summary = f"No node has {demand}." if demand.is_resource else f"There is no DeviceClass {demand.name}."
        details = [f"The cluster has {name_some(known, 10)}."] if known else []
        twin, near = device_class_name(demand.name), near_miss(demand.name, known)
        emptied = [name for name, node in fleet.nodes.items() if demand.name in node.capacity]
        if demand.is_resource and twin in fleet.classes:
            fix = f"Ask through a claim for the class {twin}, or set its extendedResourceName (DRAExtendedResource)."
            yield Finding("no-node-has-it", f"{summary} Such devices are served through DRA.", fix)
        elif emptied:  # The kubelet never forgets a resource.
            pods = [f"{node}: {pod}" for node in emptied for pod in fleet.plugins.get(node, ())]
            details = [f"Its capacity is 0 on {name_some(emptied, 3)}.", *details, *pods[:3], *some_nodes(refusals)]
            summary += " Its plugin has stopped, finds no device, or now offers another name"
            summary += f", such as {near}." if near else "."
            yield Finding("no-node-has-it" if pods else "plugin-not-running", summary, look, details)
        elif near:
            where = "the pod's resources" if demand.is_resource else "the claim or its template, and create that anew"
            fix = f"Ask for {near} in {where}. If the name is right, install its plugin or driver."
            yield Finding("misspelt", f"{summary} Did you mean {near}?", fix)
            yield from absent if demand.is_resource else ()
        elif not demand.is_resource:
            fix = "Install the driver's classes (`kubeplug classes` prints kubeplug's), or name one that exists."
            yield Finding("no-class", summary, fix, details)
        elif api.DEVICE_CLASSES in fleet.unread:
            yield Finding("no-node-has-it", f"{summary} A DeviceClass may stand behind it.", look, details)
        else:
            yield from absent or [Finding("no-node-has-it", summary, look, details + some_nodes(refusals))]

    def _leave_to_scheduler(self, choices: Sequence[Sequence[_Demand]], open_nodes: Sequence[str]) -> Finding:
        said = scheduler_message(self._case)
        if not said:
            name = self._spec.get("schedulerName", "default-scheduler")
            summary = "No scheduler has looked at the pod yet, which is not about devices."
            return Finding("not-devices", summary, f"If this lasts, check that the scheduler {name} is running.")
        if "CEL runtime error" in said:
            return Finding("no-match", SELECTOR_FAILS, SELECTOR_HELP)
        names = [re.escape(f"Insufficient {each[0].name}") for each in choices]
        about_devices = re.search("|".join([*names, "(?i:resourceclaim|allocate all claims|device ?class|CEL )"]), said)
        blind = self._fleet.unread.keys() - {api.EVENTS, api.DEVICE_TAINT_RULES}
        other = re.search(
            r"Insufficient (cpu|memory|ephemeral|hugepages)|Too many pods|(?i:volume)|ports|pod a|spread", said
        )
        if not about_devices or (other and not blind and not self._unsure):
            has = (
                f"Its devices are free on {name_some(open_nodes, 3)}. " if choices and open_nodes and not blind else ""
            )
            lead = has if choices or self._spec.get("resourceClaims") else "The pod asks for no device. "
            fix = "Mend what the scheduler names, such as CPU, memory or a volume."
            return Finding("not-devices", f"{lead}What keeps it waiting is not about devices.", fix)
        if blind:
            summary = "The scheduler finds too few devices, and your rights do not show why. Others may hold them."
            return Finding("unknown", summary, "Ask again with the rights that the notes name.")
        summary = f"Enough devices look free on {name_some(open_nodes, 3)}, but the scheduler has not taken them."
        details = ["A selector uses CEL that `why` cannot evaluate, so it counted as a match."] * self._unsure
        details += (
            ["Install kubeplug[cel], with which it evaluates all of CEL."]
            if self._unsure and not has_cel()
            else self._undecided
        )
        fix = (
            "If they have only just come free, wait. Otherwise check the claim's selectors and constraints against "
            "`kubectl get resourceslices -o yaml`, and pods of higher priority that wait too."
        )
        return Finding("unknown", summary, fix, details)


def scheduler_message(case: Case) -> str:
    failures = [event.message for event in in_order(case.events) if event.reason == "FailedScheduling"]
    message: str = condition(case.pod, "PodScheduled").get("message") or "".join(failures[-1:])
    return re.split(" (?:preemption:|still not schedulable|no new claims to deallocate)", message)[0]


def _no_match(demand: _Demand, devices: Sequence[DeviceSummary]) -> Finding:
    details = selectors.verdicts(demand.selectors, devices)
    details += [f"The request wants {size} of {name}." for name, size in demand.capacity.items()]
    details += selectors.values_named([*selectors.attributes_named(demand.selectors), *demand.capacity], devices)
    summary = f"The cluster has {counted(len(devices), 'device')} of {demand}, and the request selects none."
    return Finding("no-match", summary, "Change the request, and create the claim anew.", details)
