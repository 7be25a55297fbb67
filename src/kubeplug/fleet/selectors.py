"""What a request's selectors make of the fleet's devices."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from kubeplug.fleet.findings import near_miss
from kubeplug.fleet.objects import DeviceSummary
from kubeplug.model.text import counted, name_some
from kubeplug.scheduling.selectors import CannotEvaluate, SelectorError, first_unmet

_LONE_DRIVER = re.compile(r"""\s*device\.driver\s*==\s*(?:"([^"\\]*)"|'([^'\\]*)')\s*""")


def selects(selectors: Sequence[str], device: DeviceSummary) -> bool | None:
    """None if a selector cannot be evaluated here. A device on which one fails is not selected."""
    verdict = evaluate(selectors, device)
    return None if isinstance(verdict, CannotEvaluate) else verdict is True


def evaluate(selectors: Sequence[str], device: DeviceSummary) -> bool | SelectorError:
    """Returns whether the device meets them all, or the error of the one that fails."""
    # Most classes ask only for their driver, which is not worth decoding a large fleet's devices for.
    while selectors and (lone := _LONE_DRIVER.fullmatch(selectors[0])):
        if (lone[1] or lone[2]) != device.key[0]:
            return False
        selectors = selectors[1:]
    try:
        return not selectors or first_unmet(selectors, device.published()) is None
    except SelectorError as error:
        return error


def verdicts(selectors: Sequence[str], devices: Iterable[DeviceSummary]) -> list[str]:
    """For each selector, the devices that it is the first to rule out, and those on which it fails."""
    names: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for device in devices:
        try:
            index, problem = first_unmet(selectors, device.published()), ""
        except SelectorError as error:
            index, problem = (
                None if isinstance(error, CannotEvaluate) else selectors.index(error.expression),
                str(error),
            )
        if index is not None:
            names[index, problem].append("/".join(device.key[1:]))
    return [
        f"`{selectors[index]}` {'fails on' if problem else 'rules out'} {counted(len(found), 'device')}: "
        f"{name_some(found, 3)}{problem and f' ({problem})'}."
        for (index, problem), found in sorted(names.items())[: len(selectors) + 2]
    ]


def values_named(names: Iterable[str], devices: Iterable[DeviceSummary]) -> list[str]:
    """Which values the devices have of these attributes and capacities."""
    values: defaultdict[str, set[str]] = defaultdict(set)
    for device in (each.published() for each in devices):
        for _, name, entry in device.by_domain("attributes"):
            values[name].update(str(value) for value in entry.values())
        for _, name, entry in device.by_domain("capacity"):
            values[name].add(entry["value"])
    lines = []
    for name in (each.rpartition("/")[2] for each in names):
        if name in values:
            lines.append(f"The devices have {name}: {name_some(sorted(values[name]))}.")
        else:
            near = near_miss(name, values)
            lines.append(f"No device has {name}." + (f" Did you mean {near}?" if near else ""))
    return lines


def drivers_named(selectors: Iterable[str]) -> list[str]:
    return sorted({name for text in selectors for name in re.findall(r"""device\.driver\s*==\s*["']([^"']+)""", text)})


def attributes_named(selectors: Iterable[str]) -> list[str]:
    pattern = r"device\.(?:attributes|capacity)\[[^\]]*\]\.(\w+)\b(?!\()"
    return sorted({name for text in selectors for name in re.findall(pattern, text)})
