"""Matches functions with a selector, and says why none matches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kubeplug import name_some
from kubeplug.drivers.sriov.functions import Function
from kubeplug.drivers.sriov.options import Selector, parse_parent


def _hex(text: str) -> str:
    return text and text.strip().lower().removeprefix("0x").zfill(4)


def _driver(text: str) -> str:
    """The module vfio_pci registers the driver vfio-pci, and people use either name."""
    return text.strip().lower().replace("_", "-")


def _address(text: str) -> str:
    return (text.strip() if text.count(":") != 1 else f"0000:{text.strip()}").lower()


def _parent_address(function: Function) -> str:
    return function.parent.id if function.parent else ""


@dataclass(frozen=True)
class _Criterion:
    key: str
    typed: Sequence[str]
    holds: Callable[[Function], bool]
    actual: Callable[[Function], str]

    def __str__(self) -> str:
        return f"{self.key} {name_some(self.typed, separator=' or ')}"


def _one_of(
    key: str, typed: Sequence[str], actual: Callable[[Function], str], plain: Callable[[str], str] = str.strip
) -> _Criterion:
    wanted = set(map(plain, typed))
    return _Criterion(key, typed, lambda function: plain(actual(function)) in wanted, actual)


class Progress(NamedTuple):
    """How far a function gets through a selector's keys."""

    passed: int
    actual: str
    """What it has at the first key that it fails."""


class Matcher:
    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self.remarks: list[str] = []
        """On what the selector says to no effect."""
        criteria = [
            _one_of("vendors", selector.vendors, lambda function: function.pci.vendor, _hex),
            _one_of("devices", selector.devices, lambda function: function.pci.device, _hex),
            _one_of("pciAddresses", selector.pci_addresses, lambda function: function.id, _address),
            self._parents("pfNames", selector.pf_names, lambda function: function.pf_name, str.lower),
            self._parents("rootDevices", selector.root_devices, _parent_address, _address),
            _one_of("acpiIndexes", selector.acpi_indexes, lambda function: function.pci.read("acpi_index")),
            _one_of("drivers", selector.drivers, lambda function: function.pci.driver, _driver),
            _one_of("linkTypes", selector.link_types, lambda function: function.link_type),
            _one_of("pKeys", selector.p_keys, lambda function: function.pkey, _hex),
            _one_of("isRdma", ["true"] * selector.is_rdma, lambda function: "true" if function.rdma else "false"),
            _one_of(
                "vdpaType",
                [selector.vdpa_type] if selector.vdpa_type else [],
                lambda function: function.vdpa.type if function.vdpa else "",
            ),
        ]
        self._criteria = [criterion for criterion in criteria if criterion.typed]

    def matches(self, function: Function) -> bool:
        return all(criterion.holds(function) for criterion in self._criteria)

    def might_match(self, function: Function) -> bool:
        """Whether it has all that can be told of a function with no driver."""
        needs_driver = "drivers", "linkTypes", "pKeys", "isRdma", "vdpaType"
        return all(criterion.holds(function) for criterion in self._criteria if criterion.key not in needs_driver)

    def progress(self, function: Function) -> Progress:
        for passed, criterion in enumerate(self._criteria):
            if not criterion.holds(function):
                return Progress(passed, criterion.actual(function))
        return Progress(len(self._criteria), "")

    def explain(self, of_functions: Sequence[Progress]) -> Iterator[str]:
        """Names the key at which the last of the functions drop out, if they all do."""
        if (most := max(each.passed for each in of_functions)) < len(self._criteria):
            actual = list(dict.fromkeys(each.actual for each in of_functions if each.passed == most and each.actual))
            among = f" with {' and '.join(map(str, self._criteria[:most]))}" if most else ""
            yield f"no function{among} has {self._criteria[most]}" + (f", only {name_some(actual)}" if actual else "")

    def _parents(
        self, key: str, typed: Sequence[str], name_of: Callable[[Function], str], plain: Callable[[str], str]
    ) -> _Criterion:
        wanted: dict[str, list[range]] = {}
        for entry in typed:
            parent, ranges = parse_parent(entry)
            if (first := wanted.setdefault(plain(parent), ranges)) and first != ranges:
                self.remarks.append(
                    f"{entry} in {key} adds nothing, since only a parent's first entry counts; "
                    f"join them, as in {parent}#0-3,8-11"
                )

        def holds(function: Function) -> bool:
            if (ranges := wanted.get(plain(name_of(function)))) is None:
                return False
            return not ranges or (function.index is not None and any(function.index in each for each in ranges))

        def actual(function: Function) -> str:
            name = name_of(function)
            return f"{name}#{function.index}" if plain(name) in wanted else name

        return _Criterion(key, typed, holds, actual)
