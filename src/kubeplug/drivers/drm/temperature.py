"""Compares a card's sensors in hwmon with the kernel's limits and the config's."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kubeplug import linux

COOLING = 5_000
"""By how many thousandths of a degree a sensor must fall below its limit, so that health does not flap."""

_SENSOR = re.compile(r"(temp[0-9]+)_input")


class Limit(NamedTuple):
    reached_at: int
    """In thousandths of a degree."""
    verdict: str
    """What is said of a sensor that has reached it."""


Limits = Callable[[str], Iterable[Limit]]
"""Takes a sensor's label, which is "" if it has none."""


def sensors(card: linux.PciFunction) -> list[str]:
    """Returns the stem of each temperature's files. Listing them does not wake the card."""
    return [
        f"hwmon/{monitor}/{found[1]}"
        for monitor in card.names("hwmon")
        for found in filter(None, map(_SENSOR.fullmatch, card.names(f"hwmon/{monitor}")))
    ]


class Thermometer:
    """Remembers which limits each card has reached, until it has cooled."""

    def __init__(self, limits: Limits | None) -> None:
        self._limits = limits
        self._reached: dict[str, list[tuple[str, Limit]]] = {}

    def problem(self, card: linux.PciFunction) -> str | None:
        before, reached = self._reached.get(card.address, []), []
        for stem in sensors(card):
            with linux.Unreadable():  # A sensor that fails is no fault, and amdgpu's do during a reset.
                limits = list(self._limits_of(card, stem))
                if limits and (now := _temperature(card, f"{stem}_input")):
                    reached += [
                        (stem, limit)
                        for limit in limits
                        if now >= limit.reached_at - (COOLING if (stem, limit) in before else 0)
                    ]
        self._reached[card.address] = reached
        return reached[0][1].verdict if reached else None

    def _limits_of(self, card: linux.PciFunction, stem: str) -> Iterator[Limit]:
        label = card.read(f"{stem}_label")
        if critical := _temperature(card, f"{stem}_crit"):
            name = label or stem.rpartition("/")[2]
            yield Limit(critical, f"its sensor {name} has reached the critical {critical // 1000} °C")
        yield from self._limits(label) if self._limits else ()


def _temperature(card: linux.PciFunction, attribute: str) -> int | None:
    return int(text) if (text := card.read(attribute)).isascii() and text.isdecimal() else None
