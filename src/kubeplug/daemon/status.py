"""Answers `kubeplug status`, `cordon` and `uncordon`, from the live state."""

import asyncio
import difflib
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from importlib.metadata import version
from itertools import islice

from kubeplug.daemon.control import SHOWN_OF_A_HASH, ControlSocket, Message
from kubeplug.daemon.reload import Reloader
from kubeplug.driver import Api
from kubeplug.errors import KubeplugError
from kubeplug.linux.entries import natural
from kubeplug.model.text import name_some
from kubeplug.plugin.conditions import DeviceCondition, device_conditions, gone_devices
from kubeplug.plugin.holdings.availability import Holding, Key, why_withheld
from kubeplug.plugin.holdings.cordons import Cordon
from kubeplug.plugin.holdings.podresources import Container, containers_by_id
from kubeplug.plugin.serve import Serving
from kubeplug.system.tasks import to_the_end
from kubeplug.wire.rpc import RpcError

log = logging.getLogger(__name__)

_MOST_COMPARED = 2000  # Names, for a suggestion. The kubelet waits while they are compared.
_SHORTEST_PREFIX = 8
_SHORT_ID = 24  # The start of a shorter one is more likely a slip than an abbreviation.
_POD_TIMEOUT = 3.0  # For all the Pods of one answer, since the API server may be down.


class NodeStatus:
    def __init__(self, serving: Serving, reloader: Reloader, control: ControlSocket) -> None:
        self._serving = serving
        self._account = serving.account
        self._reloader = reloader
        self._control = control
        self._patience = _POD_TIMEOUT

    async def answer(self, request: Message) -> Message:
        self._account.refresh()
        if request["command"] == "status":
            return await self._status()
        # Even if the client is dropped, or the file would have a cordon that no list has.
        if request["command"] == "cordon":
            return await to_the_end(self._cordon(request["id"], request.get("resource"), request.get("reason") or ""))
        if request["command"] == "uncordon":
            return await to_the_end(self._uncordon(request["id"], request.get("resource")))
        return {}

    async def _status(self) -> Message:
        notes, containers = list(self._notes()), {}
        try:
            containers = containers_by_id(await self._serving.pod_resources.list_pods())
        except RpcError as error:
            notes.append(
                f"the holders are as last known, since the kubelet's PodResources API does not answer: {error}"
            )
        holdings = defaultdict(list)
        for holding in self._account.holdings():
            holdings[holding.key].append(holding)
        former = [plugin for plugin, gone in self._account.gone.items() if any(each.driver for each in gone.values())]
        conditions = [*device_conditions(self._account)]
        conditions += [
            each
            for plugin in former
            if plugin not in self._account.tables
            for each in gone_devices(self._account, plugin)
        ]
        conditions.sort(key=lambda each: (each.resource, natural(each.id)))  # A replug must not move a row.
        devices = [await self._device(each, holdings, containers) for each in conditions]
        listed = {(each.resource, each.id) for each in conditions}
        cordons = {each.cordon for each in conditions}
        notes += [
            f"{cordon.id} of {cordon.resource} is not here now, and {cordon.text}"
            for cordon in self._account.cordons.all
            if cordon not in cordons and (cordon.resource, cordon.id) not in listed
        ]
        config = self._reloader.config
        return {
            "version": version("kubeplug"),
            "devices": devices,
            "plugins": list(self._plugins()),
            "config": {
                "file": config.settings.config and str(config.settings.config),
                "profile": self._control.profile or None,
                "drivers": [{"name": driver.name, "api": api} for driver, api in config.loaded.drivers],
                "loadedAt": self._reloader.loaded_at.isoformat(timespec="seconds"),
                "refused": self._reloader.problem,
                "lastGood": config.problem is not None,
            },
            "notes": notes,
        }

    async def _device(
        self,
        condition: DeviceCondition,
        holdings: Mapping[Key, Sequence[Holding]],
        containers: Mapping[Key, Sequence[Container]],
    ) -> Message:
        holders = {}
        for key in ((condition.api, condition.plugin, id) for id in condition.ids if holdings or containers):
            known = holdings.get(key, ())
            recalled = [Container(*holding.pod.partition("/")[::2], "") for holding in known]
            for container in containers.get(key) or recalled:
                holders[container] = bool(known) and await self._is_stale(known[0], container, condition)
        state, reason = "held" if holders else "free", ""
        if condition.waits_for:
            is_whole = condition.withheld_count + len(holders) >= len(condition.ids)
            state, reason = "withheld" if is_whole else state, why_withheld(condition.waits_for)
        if condition.cordon:
            state, reason = "cordoned", condition.cordon.reason
        return {
            "driver": condition.driver,
            "resource": condition.resource,
            "id": condition.id,
            "api": condition.api,
            "nodes": [node.host_path for node in condition.device.edits.nodes] if condition.device else [],
            "hardware": list(condition.device.hardware) if condition.device else [],
            "health": condition.health,
            "message": condition.message,
            "state": state if condition.device else "gone",
            "reason": reason,
            "replicas": len(condition.ids),
            "holders": [{**container._asdict(), "stale": stale} for container, stale in holders.items()],
        }

    async def _is_stale(self, holding: Holding, container: Container, condition: DeviceCondition) -> bool:
        plugin = next((plugin for plugin in self._serving.dra if plugin.name == holding.plugin), None)
        if holding.api is Api.DEVICE_PLUGIN or not condition.device or not plugin or not holding.claim:
            return self._account.is_stale(holding)
        moved_at = plugin.moved_at(holding.claim)
        return bool(moved_at) and not await self._started_after(container, moved_at)

    async def _started_after(self, container: Container, moment: float) -> bool:
        """Whether the API server says so. It tells the time in whole seconds."""
        from kubeplug.cluster.api import PODS

        if not self._serving.cluster or not math.isfinite(moment) or self._patience <= 0:
            return False
        clock = asyncio.get_running_loop().time
        asked_at = clock()
        try:
            async with asyncio.timeout(self._patience):
                status = (await self._serving.cluster.get(PODS, container.pod, namespace=container.namespace))["status"]
            statuses = [*status.get("initContainerStatuses", ()), *status["containerStatuses"]]
            (found,) = (each for each in statuses if each["name"] == container.container)
            started = datetime.fromisoformat(found["state"]["running"]["startedAt"]).timestamp()
            return started > moment or (started == int(moment) and bool(found["restartCount"]))
        except (KubeplugError, LookupError, ValueError, TimeoutError):
            return False
        finally:
            self._patience -= clock() - asked_at

    def _plugins(self) -> Iterator[Message]:
        drivers = {plugin.name for plugin in self._serving.dra}
        for name, state in self._serving.states().items():
            api = Api.DRA if name in drivers else Api.DEVICE_PLUGIN
            yield {"name": name, "api": api, "state": state.phase, "detail": state.detail}
        for name in self._serving.retired:
            if (Api.DRA, name) in self._account.gone:
                yield {"name": name, "api": Api.DRA, "state": "retired", "detail": "not in this config, and has claims"}

    def _notes(self) -> Iterator[str]:
        if rivals := self._control.rival_profiles():
            profiles = sorted([*rivals, self._control.profile])
            yield (
                f"the profiles {name_some(profiles)} all match this node, and only {profiles[0]} is served; "
                "make their node selectors exclusive"
            )
        yield from self._reloader.load_failures
        yield from filter(None, [self._account.problem, self._account.cordons.problem])
        for inventory in self._serving.inventories:
            snapshot = inventory.snapshot.value
            texts = [snapshot.failure, *snapshot.rejections, *snapshot.notes]
            yield from (f"{inventory.driver.name}: {text}" for text in texts if text)
        yield from self._serving.rejections()
        yield from self._serving.label_notes()
        yield from self._account.notes()

    async def _cordon(self, id: str, resource: str | None, reason: str) -> Message:
        found = self._find(id, resource, list(device_conditions(self._account)))
        offer = self._account.tables[found.api, found.plugin].devices.get((found.resource, found.id))
        holding = None if offer else self._account.gone[found.api, found.plugin][next(iter(found.ids))]
        hardware = offer[0].hardware if offer else holding.hardware if holding else ()
        await self._account.cordons.change(add=[Cordon(found.resource, found.id, hardware, reason)])
        log.warning("%s: %s is cordoned%s", found.resource, found.id, f": {reason}" if reason else "")
        return self._outcome(found.resource, found.id, cordoned=True)

    async def _uncordon(self, id: str, resource: str | None) -> Message:
        conditions, cordons = list(device_conditions(self._account)), self._account.cordons
        listed = {(each.resource, each.id) for each in conditions}
        absent = [
            DeviceCondition(api=Api.DRA, plugin="", driver="", resource=each.resource, id=each.id, ids=(), cordon=each)
            for each in cordons.all
            if (each.resource, each.id) not in listed
        ]
        found = self._find(id, resource, [*conditions, *absent])
        key = found.resource, found.id
        # Several cordons may cover it, under its present ID and under earlier ones.
        while lifted := [each for each in cordons.all if (each.resource, each.id) == key] or [
            each.cordon for each in device_conditions(self._account) if each.cordon and (each.resource, each.id) == key
        ]:
            await cordons.change(remove=lifted)
            log.info("%s: %s is uncordoned", *key)
        return self._outcome(*key, cordoned=False)

    def _outcome(self, resource: str, id: str, *, cordoned: bool) -> Message:
        self._account.review()
        self._account.changed.fire()  # For the Event: while pods hold all of a device's IDs, no list changes.
        holdings = (each for each in self._account.holdings() if (each.resource, each.device) == (resource, id))
        return {
            "resource": resource,
            "id": id,
            "cordoned": cordoned,
            "holders": sorted({each.holder for each in holdings}),
        }

    def _find(self, text: str, resource: str | None, conditions: Sequence[DeviceCondition]) -> DeviceCondition:
        """Finds a device by its ID, a replica's, its node, or the start of its ID."""

        def names(each: DeviceCondition) -> list[str]:
            nodes = [node.host_path for node in each.device.edits.nodes] if each.device else []
            return [each.id, *each.ids, *nodes]

        resources = {each.resource for each in conditions}
        if resource is not None and resource not in resources:
            raise KubeplugError(f"this node has no resource {resource!r}; {_advice(resource, resources)}")
        conditions = [each for each in conditions if resource in (None, each.resource)]
        found = (
            [each for each in conditions if text == each.id]
            or [each for each in conditions if text in names(each)]
            or [
                each
                for each in conditions
                if len(text) >= _SHORTEST_PREFIX and len(each.id) > _SHORT_ID and each.id.startswith(text)
            ]
        )
        # After a change of API, a held device is gone under the one and offered under the other.
        found = list({(e.resource, e.id): e for e in sorted(found, key=lambda each: bool(each.device))}.values())
        if len(found) > 1:
            choices = name_some([f"{each.id} of {each.resource}" for each in found])
            raise KubeplugError(f"{text!r} can be {choices}; give the whole ID, and --resource")
        if not found:
            if text in resources:
                ids = name_some([each.id for each in conditions if each.resource == text])
                raise KubeplugError(f"{text} is a resource; name one of its devices: {ids}")
            advice = _advice(text, (name for each in conditions for name in names(each)))
            raise KubeplugError(f"this node has no device {text!r}{f' of {resource}' if resource else ''}; {advice}")
        return found[0]


def _advice(text: str, names: Iterable[str]) -> str:
    """Suggests the nearest name. People type a path or a resource by its last part, and a long ID by its start."""
    known: dict[str, str] = {}
    for name in islice(names, _MOST_COMPARED):
        start = name[:SHOWN_OF_A_HASH] if len(name) > _SHORT_ID else name
        known |= dict.fromkeys(map(str.lower, [name, start, name.rpartition("/")[2]]), name)
    near = difflib.get_close_matches(text.lower()[:256], list(known), n=1)
    return f"did you mean {known[near[0]]!r}?" if near else "'kubeplug status' lists them"
