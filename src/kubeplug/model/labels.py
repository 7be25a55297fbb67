"""Node labels: their rules, how those of several drivers are joined, and the text in which they are stored."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kubeplug.model.device import Label
from kubeplug.model.names import BAD_QUALIFIED_NAME, DNS_SUBDOMAIN, NO_DOMAIN, QUALIFIED_NAME
from kubeplug.model.text import counted, name_some, printable

MOST_BYTES = 65_536
"""Node Feature Discovery skips the whole of a larger file."""
MOST_LABELS = 500
"""The chart's admission policy compares each with each, within the API server's budget for one expression."""

_HEADER = "# kubeplug labels, version "
_FIRST_LINE = f"{_HEADER}1\n"
_DRIVER = "# driver "
_LONGEST_VALUE = 63
_RESERVED = re.compile(r"(.*\.)?(kubernetes|k8s)\.io")
_FOR_FEATURES = re.compile(r"(.*\.)?(feature|profile)\.node\.kubernetes\.io")

ByDriver = Mapping[str, Mapping[str, str]]


def label_problem(label: Label) -> str | None:
    if not isinstance(label.name, str):
        return f"its name is a {type(label.name).__name__}; give a str, as in 'example.com/npu.present'"
    domain, slash, name = label.name.partition("/")
    if not slash:
        return NO_DOMAIN
    if not DNS_SUBDOMAIN.fullmatch(domain):
        return "before the slash, use a DNS name in lower case, as in 'example.com'"
    if not QUALIFIED_NAME.fullmatch(name):
        return BAD_QUALIFIED_NAME
    if _RESERVED.fullmatch(domain) and not _FOR_FEATURES.fullmatch(domain):
        return f"Kubernetes reserves {domain!r}; use a domain of your own, or feature.node.kubernetes.io"
    if not isinstance(label.value, str | int):
        return f"its value is a {type(label.value).__name__}; give a str, an int or a bool"
    return None


def label_value(value: str | int) -> str:
    """Returns a valid value as it is. Of any other, `-` replaces each run of bad characters, and the ends are cut."""
    if isinstance(value, bool):
        return "true" if value else "false"
    text = str.__str__(value) if isinstance(value, str) else int.__repr__(value)
    return re.sub(r"[^-A-Za-z0-9_.]+", "-", text).lstrip("-_.")[:_LONGEST_VALUE].rstrip("-_.")


@dataclass(frozen=True)
class JoinedLabels:
    by_driver: ByDriver
    """No name is there twice."""
    notes: Sequence[str]
    """What was left out, and why."""

    @property
    def labels(self) -> dict[str, str]:
        return dict(sorted(flattened(self.by_driver).items()))


def flattened(by_driver: ByDriver) -> dict[str, str]:
    return {name: value for labels in by_driver.values() for name, value in labels.items()}


def join_labels(drivers: Iterable[tuple[str, Mapping[str, str]]]) -> JoinedLabels:
    """Takes pairs of a driver's name and its labels. The earlier wins a name, and room within the limits."""
    by_driver: dict[str, dict[str, str]] = {}
    owners: dict[str, str] = {}
    notes, room = [], MOST_BYTES - len(_FIRST_LINE)
    for driver, labels in drivers:
        too_many = []
        for name, value in labels.items():
            size = len(f"{name}={value}\n") + (0 if driver in by_driver else len(_heading(driver).encode()))
            if name in owners:
                if (first := by_driver[owners[name]][name]) != value:
                    notes.append(f"{driver}: label {name} stays {first!r}, as {owners[name]} has it, and not {value!r}")
            elif size > room or len(owners) == MOST_LABELS:
                too_many.append(name)
            else:
                by_driver.setdefault(driver, {})[name], owners[name] = value, driver
                room -= size
        if too_many:
            notes.append(
                f"{driver}: {counted(len(too_many), 'label')} left out ({name_some(too_many)}), "
                f"since a node's may be at most {MOST_LABELS}, in {MOST_BYTES:,} bytes"
            )
    return JoinedLabels(by_driver, notes)


def _heading(driver: str) -> str:
    return f"{_DRIVER}{printable(driver)}\n"


def format_labels(by_driver: ByDriver) -> str:
    """Returns a feature file, or "" for no labels. Its comments tell a later process whose each label is."""
    sections = [
        _heading(driver) + "".join(f"{name}={value}\n" for name, value in sorted(labels.items()))
        for driver, labels in sorted(by_driver.items())
        if labels
    ]
    return _FIRST_LINE + "".join(sections) if sections else ""


def is_ours(text: str) -> bool:
    return not text or text.startswith(_HEADER)


def parse_labels(text: str) -> ByDriver:
    """Undoes `format_labels`, and skips any line that it could not have written."""
    by_driver: dict[str, dict[str, str]] = {}
    labels: dict[str, str] = {}
    for line in text.splitlines():
        name, equals, value = line.partition("=")
        if line.startswith(_DRIVER):
            labels = by_driver.setdefault(line.removeprefix(_DRIVER), {})
        elif equals and not label_problem(Label(name)) and label_value(value) == value:
            labels[name] = value
    return by_driver
