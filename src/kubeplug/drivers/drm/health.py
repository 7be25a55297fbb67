"""The signs of a sick card that are the same for every vendor."""

import os
import re
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from kubeplug import linux
from kubeplug.drivers.drm.wedges import Wedges

COOLING = 5_000
"""By how many thousandths of a degree a sensor must fall below its limit, so that health does not flap."""

_SENSOR = re.compile(r"(temp[0-9]+)_crit")
_NO_ANSWER = b"\xff" * 12  # A virtual function's first four bytes are always that.


class CardWatch:
    """Keep one for the driver's life, since it remembers what it has heard."""

    def __init__(self, host_root: Path, state_directory: Path | None) -> None:
        self._root = host_root
        self._wedges = Wedges(host_root, state_directory and state_directory / "wedged")
        self._hot: set[tuple[str, str]] = set()

    def changes(self, *, subsystems: Collection[str] = (), paths: Collection[str] = ()) -> AsyncIterator[None]:
        """As `linux.changes`, always with `drm`."""
        return linux.changes(self._root, subsystems={"drm", *subsystems}, paths=paths, on_uevent=self._wedges.hear)

    def problem(self, card: linux.PciFunction) -> str | None:
        """Says why a card cannot be used. The text stays the same while the cause does."""
        if wedge := self._wedges.of(card.address):
            advice = "" if wedge.recovery == "unknown" else f"; it suggests {wedge.recovery.replace(',', ' or ')}"
            return f"the kernel reports that it is wedged{advice}"
        power = card.read("power/runtime_status")
        if power == "error":
            return "the kernel failed to suspend or wake it; rebind its driver, or reboot"
        if power in ("suspended", "suspending"):  # Any further question would wake it.
            return None
        if linux.unless_absent(_read_header, linux.locate(f"{card.path}/config", self._root)) == _NO_ANSWER:
            return "it does not answer on the PCI bus; check its power and its slot"
        return self._overheated(card)

    def _overheated(self, card: linux.PciFunction) -> str | None:
        problem = None
        for monitor in card.names("hwmon"):
            for sensor in filter(None, map(_SENSOR.fullmatch, card.names(f"hwmon/{monitor}"))):
                stem = f"hwmon/{monitor}/{sensor[1]}"
                limit, now = _temperature(card, f"{stem}_crit"), _temperature(card, f"{stem}_input")
                key = card.address, stem
                if limit and now and now >= limit - (COOLING if key in self._hot else 0):
                    self._hot.add(key)
                    name = card.read(f"{stem}_label") or sensor[1]
                    problem = problem or f"its sensor {name} has reached the critical {limit // 1000} °C"
                else:
                    self._hot.discard(key)
        return problem


def _read_header(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, len(_NO_ANSWER))
    finally:
        os.close(descriptor)


def _temperature(card: linux.PciFunction, attribute: str) -> int | None:
    with linux.Unreadable():  # amdgpu refuses to answer during a reset.
        return int(text) if (text := card.read(attribute)).isascii() and text.isdecimal() else None
    return None
