"""A summary of each object. A large cluster's objects would fill gigabytes, and these take a hundredth."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from sys import intern

import msgspec

from kubeplug.cluster.api import Kind, Object
from kubeplug.model.dra_names import CLASS_RESOURCE_PREFIX, PARENT_ATTRIBUTE
from kubeplug.model.frozen import EMPTY
from kubeplug.model.names import RESOURCES_ANNOTATION
from kubeplug.model.quantity import parse_quantity
from kubeplug.scheduling.claims import expressions, results_of
from kubeplug.scheduling.devices import DeviceKey, PublishedDevice
from kubeplug.scheduling.taints import selected_by

amount = lru_cache(4096)(parse_quantity)


@dataclass(frozen=True, slots=True)
class NodeSummary:
    name: str
    labels: Mapping[str, str]
    taints: Sequence[Object]
    ready: bool
    capacity: Mapping[str, int]
    allocatable: Mapping[str, int]

    @classmethod
    def of(cls, body: Object) -> "NodeSummary":
        spec, status = body.get("spec", {}), body.get("status", {})
        taints = spec.get("taints", [])
        if spec.get("unschedulable"):
            taints = [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}, *taints]
        return cls(
            body["metadata"]["name"],
            {intern(key): intern(value) for key, value in body["metadata"].get("labels", {}).items()},
            taints,
            condition(body, "Ready").get("status", "True") == "True",
            _extended(status.get("capacity", {})),
            _extended(status.get("allocatable", {})),
        )


@dataclass(frozen=True, slots=True)
class Holder:
    namespace: str
    name: str
    """A pod's, or `claim NAME` for a claim that no pod has reserved."""
    terminating: bool = False

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" + (" (terminating)" if self.terminating else "")


@dataclass(frozen=True, slots=True)
class PluginPod:
    """A pod that looks like a device plugin or a DRA driver, of any vendor."""

    namespace: str
    name: str
    node: str
    owner: str
    trouble: str
    """Why it is not running, or empty."""

    @classmethod
    def of(cls, body: Object) -> "PluginPod | None":
        metadata, spec = body["metadata"], body["spec"]
        owners = [owner["name"] for owner in metadata.get("ownerReferences", ()) if owner["kind"] == "DaemonSet"]
        paths = " ".join(host_paths(body))
        # CSI drivers use the registry too, but write no CDI files.
        serves = "device-plugins" in paths or ("plugins_registry" in paths and "/cdi" in paths)
        ours = metadata.get("labels", {}).get("app.kubernetes.io/name") == "kubeplug"
        is_job = spec.get("restartPolicy", "Always") != "Always"
        if is_job or not (ours or (serves and owners)):
            return None
        stopped = [
            state.get("reason") or "stopped"
            for status in body.get("status", {}).get("containerStatuses", ())
            for kind, state in status.get("state", {}).items()
            if kind != "running"
        ]
        phase = body.get("status", {}).get("phase", "Pending")
        trouble = stopped[0] if stopped else "" if phase == "Running" else phase
        owner = f"{metadata['namespace']}/{owners[0] if owners else 'kubeplug'}"
        node = spec.get("nodeName") or _pinned_node(required_nodes(spec))
        return cls(metadata["namespace"], metadata["name"], node, owner, trouble)

    def __str__(self) -> str:
        return f"the pod {self.namespace}/{self.name} " + (f"is in {self.trouble}" if self.trouble else "runs")


@dataclass(frozen=True, slots=True)
class DeviceSummary:
    """A device of a ResourceSlice."""

    key: DeviceKey
    encoded: bytes
    """All of it, as JSON, for the few that the allocator is asked about."""
    parent: object
    capacity: Mapping[str, Fraction]
    default_shares: Mapping[str, Fraction] | None
    """What a request takes of each capacity unless it says. None if the device has one holder at a time."""
    taints: Sequence[Object]
    counters: Sequence[tuple[str, Fraction]]

    @classmethod
    def of(cls, driver: str, pool: str, body: Object) -> "DeviceSummary":
        def bare(name: str) -> str:
            return intern(name.removeprefix(f"{driver}/"))

        capacity = {bare(name): entry for name, entry in body.get("capacity", {}).items()}
        shares = {
            name: amount(entry.get("requestPolicy", {}).get("default", entry["value"]))
            for name, entry in capacity.items()
        }
        return cls(
            (driver, pool, intern(body["name"])),
            msgspec.json.encode(body),
            PublishedDevice(driver, pool, body, {}).attribute(PARENT_ATTRIBUTE),
            {name: amount(entry["value"]) for name, entry in capacity.items()},
            shares if body.get("allowMultipleAllocations") else None,
            tuple(body.get("taints", ())),
            tuple(pair for use in body.get("consumesCounters", ()) for pair in _counters(use["counterSet"], use)),
        )

    def published(self, counter_sets: Mapping[str, Object] = EMPTY) -> PublishedDevice:
        return PublishedDevice(*self.key[:2], msgspec.json.decode(self.encoded), counter_sets)


@dataclass(frozen=True, slots=True)
class SliceSummary:
    driver: str
    pool: str
    generation: int
    slices_in_pool: int
    node: str
    """Empty if several nodes reach the devices: those that `node_selector` matches, or without one all."""
    node_selector: Object | None
    devices: Sequence[DeviceSummary]
    counters: Sequence[tuple[str, Fraction]]

    @classmethod
    def of(cls, body: Object) -> "SliceSummary":
        spec = body["spec"]
        driver, pool = intern(spec["driver"]), spec["pool"]
        return cls(
            driver,
            pool["name"],
            pool.get("generation", 0),
            pool["resourceSliceCount"],
            spec.get("nodeName", ""),
            spec.get("nodeSelector"),
            [DeviceSummary.of(driver, pool["name"], device) for device in spec.get("devices") or ()],
            tuple(pair for found in spec.get("sharedCounters", ()) for pair in _counters(found["name"], found)),
        )


@dataclass(frozen=True, slots=True)
class ClassSummary:
    name: str
    selectors: tuple[str, ...]
    extended_resource: str

    @classmethod
    def of(cls, body: Object) -> "ClassSummary":
        spec = body.get("spec", {})
        return cls(body["metadata"]["name"], expressions(spec), spec.get("extendedResourceName", ""))


@dataclass(frozen=True, slots=True)
class Share:
    """A claim's hold on one device."""

    holders: tuple[Holder, ...]
    consumed: Mapping[str, Fraction] | None
    """None if it has the whole device."""
    node: str
    device_class: str
    """Empty if the request had alternatives."""


@dataclass(frozen=True, slots=True)
class EventSummary:
    time: str
    version: int
    reason: str
    source: str
    message: str
    resources: tuple[str, ...]
    """Those of the devices that one of kubeplug's tells of."""

    @classmethod
    def of(cls, body: Object) -> "EventSummary":
        time = body.get("series", {}).get("lastObservedTime") or body.get("lastTimestamp") or body.get("eventTime")
        source = body.get("source", {}).get("component") or body.get("reportingComponent", "")
        version = body["metadata"].get("resourceVersion", "")
        time = time or body["metadata"].get("creationTimestamp", "")
        resources = tuple(body["metadata"].get("annotations", {}).get(RESOURCES_ANNOTATION, "").split())
        number = int(version) if version.isdecimal() else 0
        return cls(time, number, body.get("reason", ""), source, body.get("message", ""), resources)


@dataclass
class Fleet:
    nodes: dict[str, NodeSummary] = field(default_factory=dict)
    requests: dict[tuple[str, str], list[tuple[Holder, int]]] = field(default_factory=dict)
    """Who has how many, by node and extended resource."""
    plugins: dict[str, list[PluginPod]] = field(default_factory=dict)
    """By node."""
    classes: dict[str, ClassSummary] = field(default_factory=dict)
    slices: list[SliceSummary] = field(default_factory=list)
    shares: dict[DeviceKey, list[Share]] = field(default_factory=dict)
    taint_rules: dict[DeviceKey, list[Object]] = field(default_factory=dict)
    """Taints by the devices that they are for. An empty part of the key stands for any."""
    events: dict[str, list[EventSummary]] = field(default_factory=dict)
    """By node."""
    unread: dict[Kind, str] = field(default_factory=dict)
    """Why a kind is missing, wholly or in part."""

    def add_node(self, body: Object) -> None:
        self.nodes[body["metadata"]["name"]] = NodeSummary.of(body)

    def add_pod(self, body: Object) -> None:
        metadata, spec = body["metadata"], body["spec"]
        if body.get("status", {}).get("phase") in ("Succeeded", "Failed"):
            return
        if plugin := PluginPod.of(body):
            self.plugins.setdefault(plugin.node, []).append(plugin)
        if node := spec.get("nodeName"):
            for resource, count in plugin_requests(body).items():
                holder = Holder(intern(metadata["namespace"]), metadata["name"], "deletionTimestamp" in metadata)
                self.requests.setdefault((node, resource), []).append((holder, count))

    def add_class(self, body: Object) -> None:
        self.classes[body["metadata"]["name"]] = ClassSummary.of(body)

    def add_slice(self, body: Object) -> None:
        self.slices.append(SliceSummary.of(body))

    def add_claim(self, body: Object) -> None:
        namespace, users = intern(body["metadata"]["namespace"]), body.get("status", {}).get("reservedFor", ())
        names = [user["name"] for user in users] or [f"claim {body['metadata']['name']}"]
        holders = tuple(Holder(namespace, name) for name in names)
        node = intern(_pinned_node(body.get("status", {}).get("allocation", {}).get("nodeSelector")))
        requests = body["spec"].get("devices", {}).get("requests", ())
        classes = {each["name"]: intern(each["exactly"]["deviceClassName"]) for each in requests if "exactly" in each}
        for key, result in allocated(body):
            if not result.get("adminAccess"):
                consumed = quantities(result.get("consumedCapacity", {}), key[0]) if "shareID" in result else None
                self.shares.setdefault(key, []).append(
                    Share(holders, consumed, node, classes.get(result.get("request"), ""))
                )

    def add_taint_rule(self, body: Object) -> None:
        if key := selected_by(body):
            self.taint_rules.setdefault(key, []).append(body["spec"]["taint"] | {"rule": body["metadata"]["name"]})

    def add_node_event(self, body: Object) -> None:
        if re.fullmatch("Device.*|ConfigRefused|Rebooted|Starting", body.get("reason", "")):
            self.events.setdefault(body["involvedObject"].get("name", ""), []).append(EventSummary.of(body))


@dataclass
class Case:
    """The pod in question, whole, with what it refers to."""

    pod: Object
    events: list[EventSummary] = field(default_factory=list)
    claims: dict[str, Object] = field(default_factory=dict)
    """Those of its namespace that it names."""
    templates: dict[str, Object] = field(default_factory=dict)
    names: dict[Kind, list[str]] = field(default_factory=dict)
    """Of all claims and templates of its namespace."""

    def claim_names(self) -> dict[str, str | None]:
        """For each of the pod's own names for a claim, the ResourceClaim's, or None until a template has made it."""
        status = self.pod.get("status", {})
        made = {entry["name"]: entry.get("resourceClaimName") for entry in status.get("resourceClaimStatuses", ())}
        return {
            entry["name"]: entry.get("resourceClaimName") or made.get(entry["name"])
            for entry in self.pod["spec"].get("resourceClaims", ())
        }


def extended_requests(spec: Object) -> Counter[str]:
    """As the scheduler counts: an init container's devices are used again after it, and a sidecar's are not."""
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers", ()):
        if wanted := _container_requests(container):
            if container.get("restartPolicy") == "Always":
                running.update(wanted)
            else:
                peak |= running + Counter(wanted)
    for container in spec.get("containers", ()):
        running.update(_container_requests(container))
    return running | peak


def plugin_requests(pod: Object) -> dict[str, int]:
    """The extended resources for which the scheduler has not made a claim."""
    mappings = pod.get("status", {}).get("extendedResourceClaimStatus", {}).get("requestMappings", ())
    claimed = {mapping["resourceName"] for mapping in mappings}
    return {name: count for name, count in extended_requests(pod["spec"]).items() if name not in claimed}


def allocated(claim: Object) -> Iterator[tuple[DeviceKey, Object]]:
    for result in results_of(claim):
        yield (intern(result["driver"]), result["pool"], intern(result["device"])), result


def condition(body: Object, kind: str) -> Object:
    return next((entry for entry in body.get("status", {}).get("conditions") or () if entry["type"] == kind), {})


def quantities(texts: Mapping[str, str], driver: str) -> dict[str, Fraction]:
    return {name.removeprefix(f"{driver}/"): amount(text) for name, text in texts.items()}


def in_order(events: Iterable[EventSummary]) -> list[EventSummary]:
    """Oldest first. Times are in whole seconds, so within one the order of writing decides."""
    return sorted(events, key=lambda event: (event.time[:19], event.version))


def _container_requests(container: Object) -> dict[str, int]:
    resources = container.get("resources", {})
    return _extended(resources.get("limits", {}) | resources.get("requests", {}))


def _extended(resources: Mapping[str, str]) -> dict[str, int]:
    return {
        intern(name): int(amount(count))
        for name, count in resources.items()
        if "/" in name and ("kubernetes.io/" not in name or name.startswith(CLASS_RESOURCE_PREFIX))
    }


def _counters(counter_set: str, body: Object) -> Iterator[tuple[str, Fraction]]:
    for name, entry in body.get("counters", {}).items():
        yield intern(f"{counter_set}/{name}"), amount(entry["value"])


def required_nodes(spec: Object) -> Object | None:
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    selector: Object | None = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    return selector


def _pinned_node(selector: Object | None) -> str:
    """The node that a DaemonSet has named for its pod, or the scheduler for a claim."""
    terms = (selector or {}).get("nodeSelectorTerms", ())
    return next((name for term in terms for rule in term.get("matchFields", ()) for name in rule["values"]), "")


def container_statuses(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def host_paths(pod: Object) -> list[str]:
    return [volume["hostPath"]["path"] for volume in pod["spec"].get("volumes", ()) if "hostPath" in volume]


def taint_text(taint: Object) -> str:
    """Returns `KEY` or `KEY=VALUE`."""
    return f"{taint['key']}={taint['value']}" if taint.get("value") else str(taint["key"])
