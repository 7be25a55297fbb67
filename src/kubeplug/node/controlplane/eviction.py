"""Deletes the pods whose devices have a NoExecute taint, as the device taint eviction controller does."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NoReturn

from kubeplug.cluster.api import Object
from kubeplug.node.context import Context
from kubeplug.node.pods import Rejection
from kubeplug.node.runtime.containers import PodRecord
from kubeplug.scheduling.devices import DeviceKey, current_pools
from kubeplug.scheduling.taints import EVICTED, rule_selects, tolerated_for, untolerated

_LONGEST_WAIT = 86400.0


@dataclass(frozen=True)
class _Taint:
    body: Object
    origin: str
    """The rule or the driver, in words."""
    since: float
    """By the event loop's clock."""


class Evictor:
    def __init__(self, context: Context, pods: Mapping[str, PodRecord], delete: Callable[[PodRecord], None]) -> None:
        self._context, self._pods, self._delete = context, pods, delete
        self._read: tuple[Sequence[Object], Sequence[Object]] = (), ()
        self._of_slices: dict[DeviceKey, list[_Taint]] = {}
        self._of_rules: list[tuple[Object, _Taint]] = []
        self._since: dict[tuple[object, ...], float] = {}

    async def run(self) -> NoReturn:
        changes = self._context.timeline.changes
        while True:
            seen = changes.value
            await changes.changed_from(seen, self.evict_due())

    def evict_due(self) -> float | None:
        """Returns the seconds until the next pod's turn, if there is one."""
        self._read_taints()
        now, soonest = asyncio.get_running_loop().time(), math.inf
        for pod in list(self._pods.values()) if self._of_slices or self._of_rules else ():
            due, why = min(self._deadlines(pod), default=(math.inf, ""))
            if due <= now:
                pod.eviction = Rejection(why, EVICTED)
                self._context.timeline.warn(f"pod/{pod.spec.key}", f"evicted: {why}")
                self._delete(pod)
            else:
                soonest = min(soonest, due)
        return None if soonest == math.inf else min(soonest - now, _LONGEST_WAIT)

    def _deadlines(self, pod: PodRecord) -> Iterator[tuple[float, str]]:
        for result in () if pod.terminating else pod.results:
            device = result["driver"], result["pool"], result["device"]
            by_rules = (taint for rule, taint in self._of_rules if rule_selects(rule, device))
            for taint in (*self._of_slices.get(device, ()), *by_rules):
                tolerations = result.get("tolerations", ())
                if (seconds := tolerated_for(tolerations, taint.body)) is not None:
                    verdict = f"tolerates for {seconds:g} s"
                elif untolerated([taint.body], tolerations):
                    verdict = "does not tolerate"
                else:
                    verdict = "tolerates only for scheduling; add effect: NoExecute"
                yield (
                    taint.since + (seconds or 0) * self._context.timers.toleration_second,
                    f"{device[2]} has the taint {taint.body['key']}:NoExecute from {taint.origin}, "
                    f"which the request {result['request']} {verdict}",
                )

    def _read_taints(self) -> None:
        slices, rules = self._context.slices.objects, self._context.slices.rules
        if slices is self._read[0] and rules is self._read[1]:
            return
        self._read, earlier, self._since = (slices, rules), self._since, {}

        def tracked(taints: Sequence[Object], holder: object, origin: str) -> Iterator[_Taint]:
            for taint in taints:
                if taint["effect"] == "NoExecute":
                    key = holder, taint["key"], taint.get("value"), taint.get("timeAdded")
                    self._since[key] = earlier[key] if key in earlier else self._on_our_clock(taint)
                    yield _Taint(taint, origin, self._since[key])

        self._of_slices = {}
        for spec in (spec for pool in current_pools(each["spec"] for each in slices) for spec in pool):
            for body in spec.get("devices") or ():
                device = spec["driver"], spec["pool"]["name"], body["name"]
                if found := list(tracked(body.get("taints", ()), device, spec["driver"])):
                    self._of_slices[device] = found
        self._of_rules = [
            (rule, taint)
            for rule in rules
            for taint in tracked(
                [rule["spec"]["taint"]], rule["metadata"]["uid"], f"the rule {rule['metadata']['name']}"
            )
        ]

    def _on_our_clock(self, taint: Object) -> float:
        """Reads the wall clock once for each taint, so that a later jump of it changes nothing."""
        age = time.time() - datetime.fromisoformat(added).timestamp() if (added := taint.get("timeAdded")) else 0
        return asyncio.get_running_loop().time() - age * self._context.timers.toleration_second
