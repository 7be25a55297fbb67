"""Adjusts the lists to what pods hold, as the kubelet's PodResources API tells it.

A vanished device stays listed as Unhealthy while a pod holds it, or that pod's status would read Healthy.
A device that a pod holds through DRA is withheld, since neither allocator sees the other's grants.
"""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from kubeplug.model.dra_names import dra_device_name, qualified_device_name
from kubeplug.model.text import name_some
from kubeplug.plugin.deviceplugin.listing import Listing, Offer, vanished_that_fit
from kubeplug.plugin.deviceplugin.resource import Resource
from kubeplug.plugin.holdings.podresources import Holdings, read_holdings
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.ratelimit import Backoff
from kubeplug.wire.rpc import RpcError

log = logging.getLogger(__name__)

RECHECK_INTERVAL = 10.0
KUBELET_WARM_UP = 30.0
"""A kubelet that has just started answers before it knows its pods, so "not held" means nothing yet."""

_FIRST_ANSWER_PATIENCE = 0.25
_COALESCING_TIME = 0.05  # Lets the lists go first, and keeps us far below the API's rate limit.


class Holders:
    """A vanished ID is listed from the moment it goes, and dropped once the kubelet says that no pod has it.

    Where the kubelet does not answer, the IDs that this process has seen in use stand in for its answer.
    """

    def __init__(self, resources: Mapping[str, Resource], paths: KubeletPaths, on_answer: Callable[[], None]) -> None:
        self._on_answer = on_answer
        self._resources = resources
        self._paths = paths
        self._holdings = Holdings({}, {})
        self._asked_once = asyncio.Event()
        self._wanted = asyncio.Event()
        self._trusted_from = 0.0
        self._warned = False

    async def first_answer(self) -> None:
        """Lets the first lists be right, but never holds them up for long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_ANSWER_PATIENCE):
                await self._asked_once.wait()

    def in_use(self, resource: str) -> bool:
        return resource in self._holdings.replicas

    def publish(self, resource: Resource, listing: Listing) -> None:
        old = resource.listing.value
        gone = old.offers.keys() - listing.offers.keys()
        self._adjust(resource, listing, gone.union(old.vanished))
        if gone or resource.listing.value.withheld != old.withheld:
            self._wanted.set()

    def registration_changed(self, registered: bool) -> None:
        if not registered:
            self._trusted_from = math.inf
            return
        if self._trusted_from:
            self._trusted_from = asyncio.get_running_loop().time() + KUBELET_WARM_UP
        self._wanted.set()

    async def run(self) -> NoReturn:
        backoff = Backoff(0.5, 3600)
        while True:
            self._wanted.clear()
            answered = await self._check()
            self._asked_once.set()
            self._on_answer()
            if any(map(self._needs_rechecking, self._resources.values())):
                delay: float | None = RECHECK_INTERVAL
            else:  # The kubelet opens this socket a little after the one that we register on.
                delay = (
                    backoff.next() if not answered and os.path.isdir(self._paths.pod_resources_socket.parent) else None
                )
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._wanted.wait()
                    backoff.reset()
            await asyncio.sleep(_COALESCING_TIME)

    def _needs_rechecking(self, resource: Resource) -> bool:
        listing = resource.listing.value
        dra_is_serving = any(
            os.path.exists(self._paths.plugin_data(driver.name) / "publisher.lock") for driver in listing.drivers
        )
        return bool(listing.vanished or listing.withheld or dra_is_serving)

    async def _check(self) -> bool:
        # Devices that go or are handed out while we ask are not covered by the answer.
        doubtful = {name: set(resource.listing.value.vanished) for name, resource in self._resources.items()}
        try:
            answer = await read_holdings(self._paths.pod_resources_socket)
        except RpcError as error:
            answer = None
            if any(doubtful.values()) and not self._warned:
                self._warned = True
                log.warning(
                    "cannot ask which pods hold the vanished devices (%s); those that this process has "
                    "handed out stay listed as Unhealthy. Check --kubelet-root",
                    error,
                )
        trusted = answer is not None and asyncio.get_running_loop().time() >= self._trusted_from
        if answer is not None:
            self._holdings = answer if trusted else self._holdings | answer
        for name, resource in self._resources.items():
            asked = doubtful.get(name, set())
            if trusted:
                resource.granted -= asked
            listing = resource.listing.value
            self._adjust(resource, listing, set(listing.vanished) - (asked - resource.granted))
        return answer is not None

    def _is_claimed(self, offer: Offer, id: str) -> bool:
        claimed = self._holdings.claimed.get(offer.inventory.driver.name, ())
        return dra_device_name(offer.device, id) in claimed or qualified_device_name(offer.device, id) in claimed

    def _adjust(self, resource: Resource, listing: Listing, maybe_held: Set[str]) -> None:
        vanished = vanished_that_fit(maybe_held | self._holdings.replicas.get(resource.name, set()), listing)
        withheld = frozenset(
            id
            for id, offer in (listing.offers.items() if self._holdings.claimed else ())
            if self._is_claimed(offer, id)
        )
        before, extra = resource.listing.value.withheld, {"resource": resource.name}
        if newly := sorted(withheld - before):
            log.warning(
                "%s: withholding %s while pods hold them through DRA", resource.name, name_some(newly), extra=extra
            )
        if freed := sorted(before - withheld):
            log.info("%s: no longer withholding %s", resource.name, name_some(freed), extra=extra)
        resource.listing.set(replace(listing, vanished=vanished, withheld=withheld))
