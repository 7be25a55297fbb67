"""What the kubelet can ask of one resource, in the model's terms."""

import asyncio
import heapq
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kubeplug.driver import has_hook
from kubeplug.errors import KubeplugError
from kubeplug.model.edits import Edits
from kubeplug.model.grant import Choice, Grant
from kubeplug.model.text import name_some
from kubeplug.model.validation import edits_problem
from kubeplug.plugin.deviceplugin.listing import Listing, uncarried_edit
from kubeplug.plugin.inventory.hooks import HookError, call_hook
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.system.latest import Latest
from kubeplug.wire.rpc import RpcError, Status

log = logging.getLogger(__name__)

_PREFER_TIMEOUT = 2.0


class Resource:
    """Outlives its sockets, so a kubelet's restart interrupts no hook and forgets nothing."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.listing = Latest(Listing())
        self.granted: set[str] = set()
        """The IDs that this process has handed out. The kubelet never says when they come back."""
        self._troubled: set[str] = set()
        """Devices whose last hook failed or outlasted its caller. Picking one first would fail pod after pod."""

    async def allocate(self, ids: Sequence[str]) -> Edits:
        parts = []
        for inventory, grant in self._grants(ids, healthy_only=True).items():
            with self._noting_trouble(grant):
                parts.append(await self._prepare(inventory, grant))
        self.granted.update(ids)
        return Edits.merge(parts)

    async def before_start(self, ids: Sequence[str]) -> None:
        # The container already owns these devices; whether a sick one is usable is the hook's decision.
        for inventory, grant in self._grants(ids, healthy_only=False).items():
            if has_hook(inventory.driver, "before_start"):
                with self._noting_trouble(grant):
                    await self._call(inventory, "before_start", grant)

    async def prefer(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Never fails, since the kubelet would reject the pod for good."""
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

    @contextmanager
    def _noting_trouble(self, grant: Grant) -> Iterator[None]:
        ids = {device.id for device in grant.devices}
        self._troubled |= ids
        yield
        self._troubled -= ids

    def _grants(self, ids: Sequence[str], *, healthy_only: bool) -> dict[Inventory, Grant]:
        listing = self.listing.value
        by_inventory: defaultdict[Inventory, list[str]] = defaultdict(list)
        for id in dict.fromkeys(ids):
            if id not in listing.offers and id not in listing.vanished:
                raise RpcError(Status.NOT_FOUND, f"unknown device {id!r}: {self.name} does not list it")
            if id not in listing.offers or (healthy_only and not listing.is_healthy(id)):
                reason = listing.why_unhealthy(id)
                raise RpcError(Status.FAILED_PRECONDITION, f"device {id!r} of {self.name} is Unhealthy: {reason}")
            by_inventory[listing.offers[id].inventory].append(id)
        return {
            inventory: Grant(
                devices=list({listing.offers[id].device.id: listing.offers[id].device for id in own}.values()),
                replica_ids=own,
            )
            for inventory, own in by_inventory.items()
        }

    async def _prepare(self, inventory: Inventory, grant: Grant) -> Edits:
        if not has_hook(inventory.driver, "prepare"):
            return grant.edits
        edits: Edits = await self._call(inventory, "prepare", grant)
        if edits is None:
            raise KubeplugError(f"{inventory.driver.name}: prepare returned None; end it with `return grant.edits`")
        if problem := edits_problem(edits) or uncarried_edit(edits):
            raise KubeplugError(f"{inventory.driver.name}: prepare returned bad edits: {problem}")
        return edits

    async def _call(self, inventory: Inventory, hook: str, grant: Grant) -> Any:
        driver = inventory.driver
        # The kubelet's order of IDs varies. A replugged device has new edits, and needs a new call.
        key = hook, frozenset(grant.replica_ids), frozenset(device.edits for device in grant.devices)
        devices = [(self.name, device.id) for device in grant.devices]
        try:
            async with asyncio.timeout(driver.hook_timeout):
                return await inventory.calls.run(
                    key, devices, lambda: call_hook(getattr(driver, hook), grant, name=hook)
                )
        except TimeoutError:
            raise RpcError(
                Status.DEADLINE_EXCEEDED,
                f"{driver.name}: a hook is still running after {driver.hook_timeout:g} s, so {hook} has no "
                "result yet; the hook runs on, and its devices stay locked",
            ) from None
        except HookError as error:
            raise KubeplugError(f"{driver.name}: {error}") from error
        except asyncio.CancelledError:
            names = name_some([device.id for device in grant.devices])
            log.warning("%s: the kubelet stopped waiting for %s of %s", self.name, hook, names)
            raise

    async def _suggestions(self, inventory: Inventory, choice: Choice) -> Sequence[object]:
        driver, slot = inventory.driver, ("prefer", self.name, None)
        # While one call hangs, more would only pile up threads.
        if not has_hook(driver, "prefer") or inventory.calls.is_running(slot):
            return ()
        ids: list[object] = []
        try:
            async with asyncio.timeout(min(_PREFER_TIMEOUT, driver.hook_timeout)):
                ids = list(
                    await inventory.calls.run(object(), [slot], lambda: call_hook(driver.prefer, choice, name="prefer"))
                )
            if not (unusable := [id for id in ids if not isinstance(id, str) or id not in choice.available]):
                return ids
            problem = f"prefer returned {unusable[0]!r:.100}, which is not an ID of choice.available"
        except TimeoutError:
            problem = "prefer did not answer in time"
        except HookError as error:
            problem = str(error)
        except TypeError:
            problem = "prefer must return a list of IDs"
        log.warning("%s: %s; making up the choice ourselves", driver.name, problem, extra={"resource": self.name})
        return ids


def complete_choice(choice: Choice, suggested: Iterable[object] = ()) -> list[str]:
    """A valid answer: the required IDs, then the usable suggestions, then a spread over devices.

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
