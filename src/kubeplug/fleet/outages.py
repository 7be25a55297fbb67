"""Why devices are out of service, as taints and kubeplug's Events tell it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kubeplug.cluster.api import Object
from kubeplug.fleet.objects import DeviceSummary, EventSummary, in_order, taint_text
from kubeplug.model.dra_names import dns_label

_STATES = {
    "DeviceUnhealthy": "unhealthy",
    "DeviceHealthUnknown": "unhealthy",
    "DeviceLost": "lost",
    "DeviceWithheld": "withheld",
    "DeviceCordoned": "cordoned",
}
_TAINTS = {"health": ("unhealthy", "lost", "withheld"), "cordoned": ("cordoned",)}
"""What each of kubeplug's taints can stand for, the usual first."""


@dataclass(frozen=True, slots=True)
class Outage:
    state: str
    """A key of `findings.OUTAGE_HELP`. It is `unavailable` where nothing says why."""
    device: str = ""
    reason: str = ""
    uncertain: bool = False
    """Whether the device may be of another resource or class than the one in question."""
    resources: tuple[str, ...] = ()
    """It is of one of these, by the Event that tells of it."""

    def is_named(self, dra_name: str) -> bool:
        """An Event has the device's ID, of which its name under DRA is made."""
        return dns_label(self.device) == dra_name

    def is_about(self, device: DeviceSummary) -> bool:
        return dns_label(self.device) in (device.key[2], device.parent)

    def __str__(self) -> str:
        state = {"plugin-not-running": "the plugin is not running"}.get(self.state, self.state)
        device = self.device + " (perhaps of another kind)" * self.uncertain
        return (f"{device} is {state}" if device else state) + (f": {self.reason}" if self.reason else "")


def reported_in(events: Iterable[EventSummary]) -> dict[str, list[Outage]]:
    """By driver, the devices that are out of service by the last Event about each. Events last an hour, by default."""
    by_driver: defaultdict[str, list[Outage]] = defaultdict(list)
    for event in in_order(events):
        if told := re.fullmatch(r"\S+: now [^:]+: (.+)", event.message, re.DOTALL):
            state, listed = _STATES.get(event.reason, ""), _listed(told[1])
            by_driver[event.source] += [Outage(state, *entry, resources=event.resources) for entry in listed]
    return {driver: _still_out(history) for driver, history in by_driver.items()}


def in_no_slice(name: str) -> Outage:
    return Outage("unavailable", name, "a claim holds it, and it has left the ResourceSlices")


def of_taint(device: DeviceSummary, taint: Object, reported: Iterable[Outage]) -> Outage:
    driver, _, name = device.key
    if "rule" in taint or not (states := _TAINTS.get(taint["key"].removeprefix(f"{driver}/"))):
        text = taint_text(taint)
        return Outage("tainted", name, text + (f", by the DeviceTaintRule {taint['rule']}" if "rule" in taint else ""))
    return next((each for each in reported if each.state in states and each.is_about(device)), Outage(states[0], name))


def _still_out(history: Iterable[Outage]) -> list[Outage]:
    """An ID that a withheld device waits for is gone too, but nobody has unplugged its hardware."""
    latest: dict[str, Outage] = {}
    successors: dict[str, str] = {}
    for news in history:
        latest[news.device] = news
        successors.pop(news.device, None)
        if news.state == "withheld":
            awaited = re.findall(r"\((\S+?)(?:::\d+)? of ", news.reason)
            lost = [id for id, old in latest.items() if old.state == "lost"]
            successors |= {id: news.device for id in lost if id in awaited or dns_label(id) in awaited}
    for id, successor in successors.items():
        state = "withheld" if latest[successor].state == "withheld" else ""
        latest[id] = replace(latest[id], state=state, reason="it is the earlier ID")
    return [outage for outage in latest.values() if outage.state]


def _listed(text: str) -> Iterator[tuple[str, str]]:
    """Reads `a (why), b and 3 more`. A reason has commas and brackets of its own, and the text may be cut short."""
    entry = ""
    for piece in re.sub(r" and [\d,]+ more$", "", text).split(", "):
        entry += (", " if entry else "") + piece
        if entry.count("(") <= entry.count(")"):
            device, _, reason = entry.partition(" (")
            yield device, reason.removesuffix(")")
            entry = ""
    if entry:
        yield entry.partition(" (")[::2]
