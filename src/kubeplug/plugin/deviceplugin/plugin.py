"""Follows the inventories, and gives each resource its registration when it first appears."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from glob import escape

from kubeplug.driver import has_hook
from kubeplug.plugin.deviceplugin.holders import Holders
from kubeplug.plugin.deviceplugin.listing import Listing, Offer, candidates_by_resource, select_offers
from kubeplug.plugin.deviceplugin.quirks import audit
from kubeplug.plugin.deviceplugin.registration import LOCK_DIRECTORY, Registration, check_plugin_directory
from kubeplug.plugin.deviceplugin.resource import Resource
from kubeplug.plugin.inventory.changelog import fresh
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.latest import Latest
from kubeplug.system.tasks import Spawn, background
from kubeplug.system.watch import watch

log = logging.getLogger(__name__)


class DevicePlugin:
    """Made by `serve_device_plugin`. Drivers that yield the same resource share its list."""

    def __init__(self, inventories: Sequence[Inventory], paths: KubeletPaths, spawn: Spawn) -> None:
        self.registrations: dict[str, Registration] = {}
        self._resources: dict[str, Resource] = {}
        self._followers: dict[Inventory, asyncio.Task[None]] = {}
        self._directory = paths.plugin_directory
        self._directory_changes: Latest[object] = Latest(object())
        self._holders = Holders(self._resources, paths, self._add_held_resources)
        self._candidates: dict[str, list[Offer]] = {}
        self._rejections: dict[str, list[str]] = {}
        self._spawn = spawn
        spawn(self._watch_directory())
        spawn(self._holders.run())
        spawn(audit(self.registrations.values(), paths, self._directory_changes))
        self.serve(inventories)

    def serve(self, inventories: Sequence[Inventory]) -> None:
        """Replaces the set of drivers. A resource that has lost all of them stays registered, with no devices."""
        before = self._followers
        self._followers = {new: before.get(new) or self._spawn(self._follow(new)) for new in inventories}
        if removed := before.keys() - self._followers.keys():
            for inventory in removed:
                before[inventory].cancel()
            self._refresh()

    async def _watch_directory(self) -> None:
        directory = escape(os.fspath(self._directory))
        async with aclosing(watch([f"{directory}/*.sock", f"{directory}/{LOCK_DIRECTORY}/*"])) as changes:
            async for _ in changes:
                self._directory_changes.set(object())

    async def _follow(self, inventory: Inventory) -> None:
        await self._holders.first_answer()
        async for _ in inventory.snapshot.follow():
            self._refresh()

    def _refresh(self) -> None:
        before, self._candidates = self._candidates, candidates_by_resource(self._followers)
        for name in before | self._candidates:
            if (candidates := self._candidates.get(name, [])) == before.get(name):
                continue
            offers, rejections = select_offers(candidates)
            for rejection in fresh(self._rejections.get(name, ()), rejections):
                log.error("%s", rejection, extra={"resource": name})
            self._rejections[name] = rejections
            if offers and name not in self._resources:
                self._add_resource(name)
            if name in self._resources:
                self._publish(self.registrations[name], offers)
        self._add_held_resources()

    def _add_held_resources(self) -> None:
        """A resource with no device is worth registering only to tell a pod that its device is gone."""
        for inventory in self._followers:
            for name in inventory.snapshot.value.awaited - self._resources.keys() - self._candidates.keys():
                if self._holders.in_use(name):
                    self._add_resource(name)
                    self._publish(self.registrations[name], {})

    def _add_resource(self, name: str) -> None:
        resource = self._resources[name] = Resource(name)
        self.registrations[name] = Registration(
            resource, self._directory, self._directory_changes, self._holders.registration_changed
        )
        self._spawn(self.registrations[name].run())

    def _publish(self, registration: Registration, offers: dict[str, Offer]) -> None:
        old = registration.resource.listing.value
        pre_start = old.pre_start or any(has_hook(driver, "before_start") for driver in Listing(offers).drivers)
        self._holders.publish(registration.resource, Listing(offers, pre_start=pre_start))
        if pre_start and not old.pre_start:  # The kubelet reads the options only when we register.
            registration.renew("a driver with a before_start hook has joined the resource")


@asynccontextmanager
async def serve_device_plugin(inventories: Sequence[Inventory], paths: KubeletPaths) -> AsyncIterator[DevicePlugin]:
    check_plugin_directory(paths.plugin_directory)
    async with background() as spawn:
        yield DevicePlugin(inventories, paths, spawn)
