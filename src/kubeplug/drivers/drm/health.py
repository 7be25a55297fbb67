"""The signs of a sick card that are the same for every vendor."""

import os
from collections.abc import AsyncIterator, Collection, Iterable
from pathlib import Path

from kubeplug import linux
from kubeplug.drivers.drm.temperature import Limits, Thermometer
from kubeplug.drivers.drm.wedges import Wedges

_POWER = "power/runtime_status"
_NO_ANSWER = b"\xff" * 12  # A virtual function's first four bytes are always that.


class CardWatch:
    """Keep one for the driver's life, since it remembers what it has heard."""

    def __init__(self, host_root: Path, state_directory: Path | None, limits: Limits | None = None) -> None:
        self._root = host_root
        self._wedges = Wedges(host_root, state_directory and state_directory / "wedged")
        self._thermometer = Thermometer(limits)

    def changes(
        self, *, subsystems: Collection[str] = (), paths: Collection[str] = ()
    ) -> AsyncIterator[set[linux.Change] | None]:
        """As `linux.detailed_changes`, always with `drm`."""
        subsystems = {"drm", *subsystems}
        return linux.detailed_changes(self._root, subsystems=subsystems, paths=paths, on_uevent=self._wedges.hear)

    def problem(self, card: linux.PciFunction) -> str | None:
        """Says why a card cannot be used. The text stays the same while the cause does."""
        if wedge := self._wedges.of(card.address):
            advice = "" if wedge.recovery == "unknown" else f"; it suggests {wedge.recovery.replace(',', ' or ')}"
            return f"the kernel reports that it is wedged{advice}"
        if card.read(_POWER) == "error":
            return "the kernel failed to suspend or wake it; rebind its driver, or reboot"
        if is_asleep(card):
            return None
        if linux.unless_absent(_read_header, linux.locate(f"{card.path}/config", self._root)) == _NO_ANSWER:
            return "it does not answer on the PCI bus; check its power and its slot"
        return self._thermometer.problem(card)


def cards_with_news(changes: Iterable[linux.Change], known: Collection[str]) -> set[str] | None:
    """Returns the addresses of the cards whose health may have changed. None if one may have come or gone."""
    addresses = set()
    for change in changes:
        if (change.subsystem, change.action) != ("drm", "change") or (address := change.pci_address or "") not in known:
            return None
        addresses.add(address)
    return addresses


def is_asleep(card: linux.PciFunction) -> bool:
    """Whether a question about its health would wake it."""
    return card.read(_POWER) in ("suspended", "suspending")


def _read_header(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, len(_NO_ANSWER))
    finally:
        os.close(descriptor)
