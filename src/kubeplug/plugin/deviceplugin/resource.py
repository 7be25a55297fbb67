"""Answers the kubelet's calls for one resource: Allocate, PreStartContainer and GetPreferredAllocation."""

import asyncio
import heapq
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any

from kubeplug.driver import Api, has_hook
from kubeplug.errors import KubeplugError
from kubeplug.model.edits import Edits
from kubeplug.model.grant import Choice, Grant
from kubeplug.model.text import name_some
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.deviceplugin.grant_files import GrantFiles, needs_cdi
from kubeplug.plugin.deviceplugin.listing import Listing
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.system.latest import Latest
from kubeplug.wire.rpc import RpcError, Status

log = logging.getLogger(__name__)


class Resource:
    """One extended resource. It outlives its sockets, so a kubelet's restart interrupts no hook."""

    def __init__(self, name: str, context: PluginContext, files: GrantFiles) -> None:
        self.name = name
        self.listing = Latest(Listing())
        self._account = context.account
        self._files = files
        self._timers = context.timers
        self._troubled: set[str] = set()
        """Devices whose last hook failed or outlasted its caller. Picking one first would fail pod after pod."""

    async def allocate(self, ids: Sequence[str]) -> Edits:
        """Checks that the IDs are free, has each driver prepare its own, merges the edits, and records the grant."""
        grants, table = self._grants(ids, healthy_only=True), self._account.tables[Api.DEVICE_PLUGIN, self.name]
        await self._account.require_free(table, ids)
        led_to = {id: table.offers[id].hardware for id in ids if table.offers[id].is_known_by_links}
        parts = []
        self._files.note_regranted(self.name, ids)
        for inventory, grant in grants.items():
            if has_hook(inventory.driver, "prepare"):
                parts.append(
                    await self._run_hook(inventory, "prepare", grant, partial(self._prepare, inventory, grant))
                )
            else:
                if has_hook(inventory.driver, "before_start"):
                    self._files.renew_directory(self.name, grant.replica_ids, inventory.driver)
                parts.append(grant.edits)
        edits = self._account.record(table, ids, Edits.merge(parts), led_to)
        if needs_cdi(edits):
            edits = await self._files.with_spec(self.name, ids, edits, next(iter(grants)).driver.host_root)
        for grant in grants.values():
            self._files.note_answered(self.name, grant.replica_ids)
        await self._account.require_free(table, ids, only_claims=True)
        return edits

    async def _prepare(self, inventory: Inventory, grant: Grant) -> Edits:
        self._files.renew_directory(self.name, grant.replica_ids, inventory.driver)
        with self._files.preparing(self.name, grant.replica_ids):
            return (await inventory.prepare(grant, Api.DEVICE_PLUGIN)).edits

    async def _before_start(self, inventory: Inventory, grant: Grant) -> None:
        with self._files.starting(self.name, grant.replica_ids):
            await inventory.call_hook("before_start", grant)

    async def before_start(self, ids: Sequence[str]) -> None:
        # The container already owns these devices; whether a sick one is usable is the hook's decision.
        for inventory, grant in self._grants(ids, healthy_only=False).items():
            if has_hook(inventory.driver, "before_start"):
                await self._run_hook(inventory, "before_start", grant, partial(self._before_start, inventory, grant))

    async def prefer(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Picks `size` of the IDs. It never fails, since the kubelet would reject the pod for good."""
        wanted, listing = {*available, *required}, self.listing.value
        offers = {id: offer for id, offer in listing.offers.items() if id in wanted and listing.is_healthy(id)}
        sound = {id: offer for id, offer in offers.items() if offer.device.id not in self._troubled or id in required}
        if len(sound) >= size:
            offers = sound
        choice = Choice(
            resource=self.name,
            size=size,
            available={id: offer.device for id, offer in offers.items()},
            required=tuple(dict.fromkeys(required)),
        )
        inventories = {offer.inventory for offer in offers.values()}
        suggested = await self._suggestions(inventories.pop(), choice) if len(inventories) == 1 else ()
        return complete_choice(choice, suggested)

    def _grants(self, ids: Sequence[str], *, healthy_only: bool) -> dict[Inventory, Grant]:
        listing = self.listing.value
        by_inventory: defaultdict[Inventory, list[str]] = defaultdict(list)
        for id in dict.fromkeys(ids):
            if id not in listing.offers and id not in listing.vanished:
                raise RpcError(Status.NOT_FOUND, f"unknown device {id!r}: {self.name} does not list it")
            # What the list withholds is left to the account, which asks again: a refusal fails the pod for good.
            if id not in listing.offers or (healthy_only and not listing.is_sound(id)):
                reason = listing.why_unsound(id)
                raise RpcError(Status.FAILED_PRECONDITION, f"device {id!r} of {self.name} is Unhealthy: {reason}")
            by_inventory[listing.offers[id].inventory].append(id)
        return {
            inventory: Grant(
                devices=list({listing.offers[id].device.id: listing.offers[id].device for id in own}.values()),
                replica_ids=own,
                directory=self._files.directory(self.name, own),
            )
            for inventory, own in by_inventory.items()
        }

    async def _run_hook(
        self, inventory: Inventory, hook: str, grant: Grant, call: Callable[[], Coroutine[Any, Any, Any]]
    ) -> Any:
        """Runs `call` with the grant's devices to itself, and waits for it up to the driver's `hook_timeout`."""
        driver, ids = inventory.driver, [device.id for device in grant.devices]
        # The kubelet's order of IDs varies. A replugged device has new edits, and needs a new call.
        key = hook, frozenset(grant.replica_ids), frozenset(device.edits for device in grant.devices)
        self._troubled.update(ids)
        try:
            async with asyncio.timeout(driver.hook_timeout):
                result = await inventory.calls.run(key, [(self.name, id) for id in ids], call)
        except TimeoutError:
            raise RpcError(
                Status.DEADLINE_EXCEEDED,
                f"{driver.name}: a hook is still running after {driver.hook_timeout:g} s, so {hook} has no "
                "result yet; the hook runs on, and its devices stay locked",
            ) from None
        except KubeplugError as error:
            raise KubeplugError(f"{driver.name}: {error}") from error
        except asyncio.CancelledError:
            log.warning("%s: the kubelet stopped waiting for %s of %s", self.name, hook, name_some(ids))
            raise
        self._troubled.difference_update(ids)
        return result

    async def _suggestions(self, inventory: Inventory, choice: Choice) -> Sequence[object]:
        driver, slot = inventory.driver, ("prefer", self.name, None)
        # While one call hangs, more would only pile up threads.
        if not has_hook(driver, "prefer") or inventory.calls.is_running(slot):
            return ()
        ids: list[object] = []
        try:
            async with asyncio.timeout(min(self._timers.prefer, driver.hook_timeout)):
                ids = list(await inventory.calls.run(object(), [slot], partial(inventory.call_hook, "prefer", choice)))
            if not (unusable := [id for id in ids if not isinstance(id, str) or id not in choice.available]):
                return ids
            problem = f"prefer returned {unusable[0]!r:.100}, which is not an ID of choice.available"
        except TimeoutError:
            problem = "prefer did not answer in time"
        except KubeplugError as error:
            problem = str(error)
        except TypeError:
            problem = "prefer must return a list of IDs"
        log.warning("%s: %s; making up the choice ourselves", driver.name, problem, extra={"resource": self.name})
        return ids


def complete_choice(choice: Choice, suggested: Iterable[object] = ()) -> list[str]:
    """Makes a valid answer: the required IDs, then the usable suggestions, then a spread over devices.

    The spread takes the device that this container has least of, then the one with the fewest replicas
    in use, then the first discovered.
    """
    chosen = dict.fromkeys(choice.required)
    for id in suggested:
        if len(chosen) < choice.size and isinstance(id, str) and id in choice.available:
            chosen[id] = None

    taken = Counter(choice.available[id].id for id in chosen if id in choice.available)
    free: defaultdict[str, list[str]] = defaultdict(list)
    for id, device in choice.available.items():
        if id not in chosen:
            free[device.id].append(id)
    queue = [
        (taken[device_id], choice.available[ids[0]].replica_count - len(ids), order, ids[::-1])
        for order, (device_id, ids) in enumerate(free.items())
    ]
    heapq.heapify(queue)
    while queue and len(chosen) < choice.size:
        ours, in_use, order, ids = heapq.heappop(queue)
        chosen[ids.pop()] = None
        if ids:
            heapq.heappush(queue, (ours + 1, in_use + 1, order, ids))
    return list(chosen)
