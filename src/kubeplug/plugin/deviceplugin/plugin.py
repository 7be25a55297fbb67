"""Follows the inventories, and gives each resource its registration when it first appears."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from glob import escape

from kubeplug.driver import has_hook
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.deviceplugin.holders import Holders
from kubeplug.plugin.deviceplugin.listing import Listing, Offer, candidates_by_resource, select_offers
from kubeplug.plugin.deviceplugin.quirks import audit
from kubeplug.plugin.deviceplugin.registration import ResourceRegistration, check_plugin_directory
from kubeplug.plugin.deviceplugin.resource import Resource
from kubeplug.plugin.holdings.podresources import Follower
from kubeplug.plugin.inventory.changelog import fresh
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.paths import OWN_DIRECTORY
from kubeplug.system.latest import Signal
from kubeplug.system.tasks import Spawn, background
from kubeplug.system.watch import on_change

log = logging.getLogger(__name__)


class DevicePlugin:
    """Made by `serve_device_plugin`. Drivers that yield the same resource share its list."""

    def __init__(self, context: PluginContext, spawn: Spawn) -> None:
        self.registrations: dict[str, ResourceRegistration] = {}
        self._resources: dict[str, Resource] = {}
        self._followers: dict[Inventory, asyncio.Task[None]] = {}
        self._context = context
        self._directory_changes = Signal()
        self._holders = Holders(self._resources, context)
        self._candidates: dict[str, list[Offer]] = {}
        self._rejections: dict[str, list[str]] = {}
        self._spawn = spawn
        directory = escape(os.fspath(context.paths.plugin_directory))
        spawn(on_change([f"{directory}/*.sock", f"{directory}/{OWN_DIRECTORY}/*.lock"], self._directory_changes.fire))
        spawn(audit(self.registrations.values(), context, self._directory_changes))

    def serve(self, inventories: Sequence[Inventory]) -> None:
        """Replaces the set of drivers. A resource that has lost all of them stays registered, with no devices."""
        before = self._followers
        self._followers = {new: before.get(new) or self._spawn(self._follow(new)) for new in inventories}
        if removed := before.keys() - self._followers.keys():
            for inventory in removed:
                before[inventory].cancel()
            self._refresh()

    def _on_poll(self) -> None:
        self._holders.apply_answer()
        self._add_held_resources()

    async def _follow(self, inventory: Inventory) -> None:
        # The first lists should know what pods hold, but must not wait long for it.
        await self._context.pod_resources.answered.changed_from(0, self._context.timers.pod_resources_first_answer)
        await inventory.snapshot.on_change(self._refresh)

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
        """Registers resources that have no device, but a pod that must learn that its device is gone."""
        for inventory in self._followers:
            for name in inventory.snapshot.value.awaited - self._resources.keys() - self._candidates.keys():
                if name in self._context.pod_resources.held.value.replicas:
                    self._add_resource(name)
                    self._publish(self.registrations[name], {})

    def _add_resource(self, name: str) -> None:
        resource = self._resources[name] = Resource(name, self._context.timers)
        self.registrations[name] = ResourceRegistration(resource, self._context, self._directory_changes)
        self._spawn(self.registrations[name].run())

    def _publish(self, registration: ResourceRegistration, offers: dict[str, Offer]) -> None:
        old = registration.resource.listing.value
        pre_start = old.pre_start or any(has_hook(driver, "before_start") for driver in Listing(offers).drivers)
        self._holders.publish(registration.resource, Listing(offers, pre_start=pre_start))
        if pre_start and not old.pre_start:  # The kubelet reads the options only when we register.
            registration.renew("a driver with a before_start hook has joined the resource")


@asynccontextmanager
async def serve_device_plugin(context: PluginContext) -> AsyncIterator[DevicePlugin]:
    check_plugin_directory(context.paths.plugin_directory)
    async with background() as spawn:
        plugin = DevicePlugin(context, spawn)
        with context.pod_resources.followed_by(Follower(plugin._on_poll, plugin._holders.poll_interval)):
            yield plugin
