"""Writes what happens to the node's devices, and to the config, as Kubernetes Events on the Node."""

import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any, NoReturn

from kubeplug.cluster.api import EVENTS, Cluster, Forbidden, Object
from kubeplug.errors import describe
from kubeplug.model.device import Health
from kubeplug.model.names import RESOURCES_ANNOTATION
from kubeplug.model.text import name_some, printable, truncated
from kubeplug.plugin.conditions import DeviceCondition, device_conditions
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.holdings.availability import why_withheld
from kubeplug.plugin.holdings.offers import OfferChanges
from kubeplug.plugin.inventory.snapshot import DeviceKey
from kubeplug.system.latest import Latest
from kubeplug.system.ratelimit import TokenBucket
from kubeplug.system.tasks import first_of

log = logging.getLogger(__name__)

EVENT_BURST = 5
_LONGEST_MESSAGE = 1024
_MOST_LOST = 1000
_MOST_RESOURCES = 100
_HEALTHY, _LOST = "Healthy", "gone"
_REASONS = {
    _LOST: "DeviceLost",
    "Unhealthy": "DeviceUnhealthy",
    "Unknown": "DeviceHealthUnknown",
    "cordoned": "DeviceCordoned",
    "withheld": "DeviceWithheld",
    _HEALTHY: "DeviceHealthy",
}
"""By state, the most urgent first."""

_Device = tuple[str, str, str]
"""A driver, a resource and an ID."""


def _state(condition: DeviceCondition) -> tuple[str, str]:
    if condition.health is not Health.HEALTHY:
        return condition.health, condition.message
    if condition.cordon:
        return "cordoned", condition.cordon.reason
    return ("withheld", why_withheld(condition.waits_for)) if condition.waits_for else (_HEALTHY, condition.message)


class EventReporter:
    """An Event says how things stand when it is written, so a pause for the rate limit sums changes up."""

    def __init__(
        self,
        context: PluginContext,
        cluster: Cluster,
        node: str,
        refusal: Latest[str | None],
        is_standby: Callable[[str], bool],
    ) -> None:
        """`refusal` is why the config on disk is not in use. `is_standby` is asked of a plugin's name."""
        self._account = context.account
        self._timers = context.timers
        self._cluster = cluster
        self._node = node
        self._refusal = refusal
        self._is_standby = is_standby
        self._reported: dict[_Device, str] = {}
        self._plugins: dict[_Device, str] = {}
        self._drivers: set[str] = set()
        self._offer_changes = OfferChanges(self._account.tables)
        self._unreported: list[DeviceKey] = []
        """What the last look found changed. The rate limit may have held it back."""
        self._is_independent = False
        """Whether no device was withheld or cordoned at the last look."""
        self._reported_refusal: str | None = None
        self._limiters: defaultdict[str, TokenBucket] = defaultdict(
            lambda: TokenBucket(EVENT_BURST, self._timers.event)
        )
        self._warned = False

    async def run(self) -> NoReturn:
        while True:
            sources: list[Latest[Any]] = [self._account.offered, self._account.changed, self._refusal]
            seen = [source.value for source in sources]
            pauses = [await self._report_refusal()]
            for driver, (state, changed) in self._changes().items():
                names = name_some([f"{id} ({text})" if text else id for (_, _, id), text in changed.items()])
                message, resources = f"{driver}: now {state}: {names}", {resource for _, resource, _ in changed}
                pauses.append(pause := await self._write(driver, _REASONS[state], message, resources))
                if not pause:
                    self._reported |= dict.fromkeys(changed, state)
            soonest = min((pause for pause in pauses if pause is not None), default=None)
            await first_of(*(source.changed_from(value, soonest) for source, value in zip(sources, seen, strict=True)))
            await self._account.let_lists_go_first()

    def _changes(self) -> dict[str, tuple[str, dict[_Device, str]]]:
        """Returns, by driver, the most urgent state that devices have come to, with those devices' messages."""
        states, only = {}, self._devices_to_look_at()
        for each in (each for each in device_conditions(self._account, only) if each.device):
            states[device := (each.driver, each.resource, each.id)], self._plugins[device] = _state(each), each.plugin
            # How things stand at start is no change: a rollout to thousands of nodes must not repeat old news.
            self._reported.setdefault(device, _HEALTHY if each.driver in self._drivers else states[device][0])
        self._drivers |= {driver for driver, _, _ in states}
        for device in [device for device, state in self._reported.items() if state == _LOST][:-_MOST_LOST]:
            del self._reported[device], self._plugins[device]

        by_driver: defaultdict[str, defaultdict[str, dict[_Device, str]]] = defaultdict(lambda: defaultdict(dict))
        for device, reported in self._reported.items():
            if only is not None and device[1:] not in only:
                continue
            state, text = states.get(device, (_LOST, ""))
            if state != reported and self._is_standby(self._plugins[device]):
                self._reported[device] = state
            elif state != reported:
                by_driver[device[0]][state][device] = text
                self._unreported.append(device[1:])
        return {
            driver: next((state, found[state]) for state in _REASONS if state in found)
            for driver, found in by_driver.items()
        }

    def _devices_to_look_at(self) -> Collection[DeviceKey] | None:
        """None means all, as while a device's state can change with another's."""
        changed, unreported, self._unreported = self._offer_changes.take(), self._unreported, []
        was_independent = self._is_independent
        self._is_independent = not (self._account.withheld or self._account.cordons.all)
        if changed is None or not (was_independent and self._is_independent):
            return None
        return dict.fromkeys([*unreported, *changed])

    async def _report_refusal(self) -> float | None:
        if not (refusal := self._refusal.value) or refusal == self._reported_refusal:
            self._reported_refusal = refusal
            return None
        if not (pause := await self._write("kubeplug", "ConfigRefused", f"kubeplug has refused its config: {refusal}")):
            self._reported_refusal = refusal
        return pause

    async def _write(self, component: str, reason: str, message: str, resources: Collection[str] = ()) -> float:
        """Returns 0 once that is done with, and else the seconds after which to try again."""
        if pause := self._limiters[component].delay():
            return pause
        self._limiters[component].take()
        try:
            await self._cluster.create(EVENTS, _event(component, self._node, reason, message, resources))
        except Exception as error:  # A proxy can answer anything.
            log.log(logging.DEBUG if self._warned else logging.WARNING, "%s: %s", component, describe(error))
            self._warned = True
            return 0 if isinstance(error, Forbidden) else self._timers.event / EVENT_BURST
        return 0


def _event(component: str, node: str, reason: str, message: str, resources: Collection[str]) -> Object:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "metadata": {
            "name": f"{node[:200].rstrip('.-')}.{secrets.token_hex(8)}",
            "namespace": "default",
            "annotations": {RESOURCES_ANNOTATION: " ".join(sorted(resources)[:_MOST_RESOURCES])},
        },
        # `kubectl describe node` finds a Node's Events by its name in place of its UID, as the kubelet writes them.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
        "type": "Normal" if reason in (_REASONS[_HEALTHY], _REASONS["cordoned"]) else "Warning",
        "reason": reason,
        "message": truncated(printable(message), _LONGEST_MESSAGE),
        "source": {"component": component, "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
