"""What one driver has found, and how each discovery changes that. No I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kubeplug.errors import describe
from kubeplug.model.device import CounterSet, Device, Health, Label, Note
from kubeplug.model.frozen import EMPTY, FrozenMap
from kubeplug.model.labels import label_problem, label_value
from kubeplug.model.names import resource_name_problem
from kubeplug.model.text import as_utf8, is_utf8
from kubeplug.model.validation import counter_set_problem, device_problem
from kubeplug.plugin.inventory.tracked import TrackedMap

DeviceKey = tuple[str, str]
"""A resource and an ID."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    devices: Sequence[Device] = ()
    """Valid, and unique by resource and ID."""
    counter_sets: Sequence[CounterSet] = ()
    labels: Mapping[str, str] = EMPTY
    """Valid, in the order in which they were yielded."""
    notes: Sequence[str] = ()
    """The driver's own."""
    rejections: Sequence[str] = ()
    """What was left out, and why."""
    invalid: Mapping[DeviceKey, str] = EMPTY
    """Those of the rejections that end when an update replaces or removes their device."""
    awaited: frozenset[str] = frozenset()
    """Resources that the notes name: the driver's, though it may have no device of them now."""
    failure: str | None = None
    """Why set-up or discovery is not working."""
    attempted: bool = False
    """False until the first discovery has ended, one way or another."""
    complete: bool = False
    """Whether the last discovery ran to its end, so that a device which is absent is really gone."""

    @cached_property
    def by_key(self) -> TrackedMap[DeviceKey, Device]:
        return TrackedMap(((device.resource, device.id), device) for device in self.devices)

    def updated(self, changes: Mapping[DeviceKey, Device | None], **fields: Any) -> "Snapshot":
        """Returns a successor whose `by_key` tells what has changed. None removes a device."""
        by_key = self.by_key.updated(changes)
        successor = replace(self, devices=tuple(by_key.values()), **fields)
        vars(successor)["by_key"] = by_key
        return successor

    def common_nodes(self, resource: str) -> Set[str]:
        """Returns the host paths that every one of several devices has, of the resource or of the whole driver."""
        if resource not in self._common_nodes:
            own = (device for device in self.devices if device.resource == resource)
            self._common_nodes[resource] = _common_nodes(own) | _common_nodes(iter(self.devices))
        return self._common_nodes[resource]

    @cached_property
    def _common_nodes(self) -> dict[str, Set[str]]:
        return {}


def _common_nodes(devices: Iterator[Device]) -> set[str]:
    paths = ({node.host_path for node in device.edits.nodes} for device in devices)
    common = next(paths, set()) & next(paths, set())
    while common and (more := next(paths, None)) is not None:
        common &= more
    return common


def from_findings(findings: Iterable[object], previous: Snapshot) -> Snapshot:
    """Checks and sorts what a discovery has yielded."""
    devices: dict[DeviceKey, Device] = {}
    counter_sets: dict[str, CounterSet] = {}
    labels: dict[str, str] = {}
    invalid: dict[DeviceKey, str] = {}
    notes, rejections, awaited = [], [], set()

    def add(finding: object) -> None:
        if isinstance(finding, Device) and type(finding) is not Device:
            rejections.append(f"discover yielded a {type(finding).__name__}; build plain Device objects in a function")
        elif isinstance(finding, Device):
            if isinstance(finding.message, str) and not is_utf8(finding.message):
                finding = replace(finding, message=as_utf8(finding.message))
            # Most rescans change nothing. Keeping the old object saves checking it and comparing it later.
            is_named = isinstance(finding.resource, str) and isinstance(finding.id, str)
            same = previous.by_key.get((finding.resource, finding.id)) if is_named else None
            device = same if same is not None and same == finding else finding
            problem = own_problem = None if device is same else device_problem(device)
            if not problem and (device.resource, device.id) in devices:
                problem = f"its ID is repeated in {device.resource}; give each device its own"
            if problem:
                rejections.append(f"device {device.id!r} is left out: {problem}")
                if own_problem and is_named:
                    invalid[device.resource, device.id] = as_utf8(rejections[-1])
            else:
                devices[device.resource, device.id] = device
        elif isinstance(finding, CounterSet):
            problem = counter_set_problem(finding)
            if problem or counter_sets.setdefault(finding.name, finding) != finding:
                rejections.append(f"counter set {finding.name!r} is left out: {problem or 'its name is repeated'}")
        elif isinstance(finding, Label):
            name, value = finding.name, finding.value
            if type(name) is type(value) is str and name not in labels and previous.labels.get(name) == value:
                labels[name] = value  # Checking it again would hold up a change of health.
            elif problem := label_problem(finding) or _add_label(finding, labels):
                rejections.append(f"label {finding.name!r:.200} is left out: {problem}")
        elif isinstance(finding, Note):
            notes.append(str(finding.text))
            if isinstance(finding.resource, str) and not resource_name_problem(finding.resource):
                awaited.add(finding.resource)
        else:
            rejections.append(f"discover yielded {finding!r:.200}; yield Device, CounterSet, Label or Note objects")

    for finding in findings:
        try:
            add(finding)
        except Exception as error:  # A driver's own objects can raise when they are compared or printed.
            rejections.append(f"a {type(finding).__name__} is left out, as checking it raised {describe(error)}")
    return Snapshot(
        devices=tuple(devices.values()),
        counter_sets=tuple(counter_sets.values()),
        labels=FrozenMap(labels),
        notes=tuple(dict.fromkeys(map(as_utf8, notes))),
        rejections=tuple(dict.fromkeys(map(as_utf8, rejections))),
        invalid=FrozenMap(invalid),
        awaited=frozenset(awaited),
        attempted=True,
        complete=True,
    )


def _add_label(label: Label, labels: dict[str, str]) -> str | None:
    value = label_value(label.value)
    if (first := labels.setdefault(str.__str__(label.name), value)) != value:
        return f"it is {first!r} already, and cannot also be {value!r}; yield one value"
    return None


def after_failure(findings: Iterable[object], previous: Snapshot, failure: str, *, expired: bool) -> Snapshot:
    """Lays what a broken discovery did reach over the previous snapshot, whose rest is Unknown once `expired`."""
    reached = from_findings(findings, previous)
    devices = {key: as_unknown(device, failure) if expired else device for key, device in previous.by_key.items()}
    devices |= reached.by_key
    counter_sets = {found.name: found for found in (*previous.counter_sets, *reached.counter_sets)}
    return replace(
        reached,
        devices=tuple(devices.values()),
        counter_sets=tuple(counter_sets.values()),
        labels=FrozenMap({**previous.labels, **reached.labels}),
        failure=failure,
        complete=False,
    )


def as_unknown(device: Device, failure: str) -> Device:
    if device.health is Health.UNHEALTHY:
        return device
    return replace(device, health=Health.UNKNOWN, message=failure)
