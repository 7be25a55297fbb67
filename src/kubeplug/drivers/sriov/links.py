"""Health from a PF's link. A VF's own carrier is no guide: it can stay on with the cable pulled, or be in a pod."""

import math
from dataclasses import dataclass, field, replace

from kubeplug.drivers.sriov.functions import Function
from kubeplug.linux import as_text

SETTLING = 1.0
"""Seconds for which a link may be lost unreported."""
RENEGOTIATION = 10.0
"""The same if VFs are made or removed meanwhile, for which many drivers reset the port."""
RESET_DELAY = 3.0
"""Seconds after such a change in which a loss is still put down to it."""


@dataclass(frozen=True)
class Link:
    vf_count: int
    recounted_at: float
    lost_at: float | None = None
    patience: float = 0.0
    is_reported: bool = False


@dataclass(frozen=True)
class Verdict:
    problem: str = ""
    """Why a function is unhealthy."""
    files: dict[str, str] = field(default_factory=dict)
    """Those on which this depends, with their values."""
    until: float = math.inf
    """When a loss will have lasted long enough to count."""


@dataclass
class Links:
    """One scan's readings, after those of the last."""

    before: dict[str, Link]
    now: float
    present: dict[str, Link] = field(default_factory=dict)
    """By the ID of their function."""
    _readings: dict[str, tuple[str, dict[str, str]]] = field(default_factory=dict)

    def observe(self, function: Function) -> None:
        """Also for a PF with no VF yet, so that it is known to have had a link before they were made."""
        if function.id in self._readings:
            return
        vf_count = len(function.indexes) if function.pci.read("sriov_totalvfs") else 0
        problem, _ = self._readings[function.id] = _read(function)
        link = self.before.get(function.id) or Link(vf_count, -math.inf, self.now)
        if link.vf_count != vf_count:
            link = replace(link, vf_count=vf_count, recounted_at=self.now)
        if not problem:
            link = Link(vf_count, link.recounted_at)
        elif link.lost_at is None:
            link = replace(link, lost_at=self.now, patience=SETTLING)
        if link.patience and not link.is_reported and self.now - link.recounted_at < RESET_DELAY:
            link = replace(link, patience=RENEGOTIATION)
        self.present[function.id] = link

    def judge(self, function: Function) -> Verdict:
        owner = function.parent or function
        self.observe(owner)
        problem, files = self._readings[owner.id]
        # A whole NIC is normally down until a pod has it, and then its carrier tells nothing.
        if (link := self.present[owner.id]).lost_at is None or (owner is function and not any(files.values())):
            return Verdict(files=files)
        if self.now < (until := link.lost_at + link.patience):
            return Verdict(files=files, until=until)
        self.present[owner.id] = link if link.is_reported else replace(link, is_reported=True)
        return Verdict(as_text(problem if owner is function else f"its PF {problem}"), files)


def _read(function: Function) -> tuple[str, dict[str, str]]:
    """Returns what is wrong if no port has a link, and the files that say so."""
    if function.rdma_devices and function.is_infiniband:  # InfiniBand works with its IP interface down.
        device = function.rdma_devices[0]
        if states := device.port_states:
            files = {f"{device.path}/ports/{port}/state": device.read(f"ports/{port}/state") for port in states}
            is_up = any(state.startswith("ACTIVE") for state in states.values())  # ACTIVE_DEFER carries on.
            return "" if is_up else f"{device.name} has no link: its port is {next(iter(states.values()))}", files
    files = {f"{interface.path}/carrier": interface.read("carrier") for interface in function.interfaces}
    if not files or "1" in files.values():
        return "", files
    name = function.interfaces[0].name
    if "0" in files.values():
        return f"{name} has no carrier, so its link is down; check the cable and the switch", files
    return f"{name} is set down; run `ip link set {name} up`", files
