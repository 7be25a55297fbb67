"""Follows the inventories and the account, and gives each resource its registration when it first appears."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from glob import escape
from typing import NoReturn

from kubeplug.driver import Api, has_hook
from kubeplug.errors import ConfigError
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.deviceplugin.grant_files import GrantFiles
from kubeplug.plugin.deviceplugin.listing import Listing, candidates_by_resource, select_offers, vanished_that_fit
from kubeplug.plugin.deviceplugin.quirks import audit
from kubeplug.plugin.deviceplugin.registrar import Registrar
from kubeplug.plugin.deviceplugin.registration import ResourceFiles, ResourceRegistration, check_plugin_directory
from kubeplug.plugin.deviceplugin.resource import Resource
from kubeplug.plugin.holdings.offers import Offer
from kubeplug.plugin.inventory.changelog import fresh
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.inventory.snapshot import Snapshot
from kubeplug.plugin.paths import OWN_DIRECTORY
from kubeplug.plugin.state import Phase
from kubeplug.system.containment import contained, keep_trying
from kubeplug.system.locks import is_locked
from kubeplug.system.tasks import Spawn, background, first_of
from kubeplug.system.watch import on_change
from kubeplug.wire.rpc import RpcError

log = logging.getLogger(__name__)


class DevicePlugin:
    """Made by `serve_device_plugin`. Drivers that yield the same resource share its list."""

    def __init__(self, context: PluginContext) -> None:
        self.registrations: dict[str, ResourceRegistration] = {}
        self.rejections: dict[str, list[str]] = {}
        """By resource, why devices are left out."""
        self._context = context
        self._account = context.account
        self._spawn: Spawn
        self._followers: dict[Inventory, asyncio.Task[None]] = {}
        self._candidates: dict[str, list[Offer]] = {}
        self._listed: dict[Inventory, Snapshot] = {}
        """The snapshots from which the candidates were taken."""
        self._placeholders: dict[str, asyncio.Task[None]] = {}
        self._registrar = Registrar(context.paths.plugin_directory, self.registrations, self._held_resources)
        self._directory_changes = self._registrar.directory_changes
        self._is_watching = False
        self._files = GrantFiles(context, self._standing)
        self._lacking_cdi: set[str] = set()
        """The resources whose devices are left out until CDI specs can be written."""

    def _start(self, spawn: Spawn) -> None:
        self._spawn = spawn
        spawn(keep_trying("listing the devices", self._account.changed.on_change, self._publish))
        spawn(self._account.wants_checkpoint.on_change(self._list_again))
        spawn(keep_trying("standing in for held resources", self._keep_placeholders))
        spawn(keep_trying("keeping the grants' files", self._files.keep, self._directory_changes))

    def serve(self, inventories: Sequence[Inventory]) -> None:
        """Replaces the set of drivers. A resource that has lost all of them stays registered, with no devices."""
        before = self._followers
        self._followers = {new: before.get(new) or self._spawn(self._follow(new)) for new in inventories}
        if inventories:
            self._files.host_root = inventories[0].driver.host_root
            self._start_watching()
        if removed := before.keys() - self._followers.keys():
            for inventory in removed:
                before[inventory].cancel()
            self._refresh()
            for registration in self.registrations.values():
                if (listing := registration.resource.listing).value.pre_start and not listing.value.offers:
                    listing.set(replace(listing.value, pre_start=False))
                    registration.renew("it has lost its driver, so a start of its containers needs no hook")

    def _start_watching(self) -> None:
        if not self._is_watching:
            self._is_watching, directory = True, escape(os.fspath(self._context.paths.plugin_directory))
            patterns = [f"{directory}/*.sock", f"{directory}/{OWN_DIRECTORY}/*.lock"]
            registrations, changes = self.registrations.values(), self._directory_changes
            self._spawn(
                keep_trying("watching the plugin directory", on_change, patterns, self._registrar.note_directory_change)
            )
            self._spawn(keep_trying("checking the registrations", audit, registrations, self._context, changes))

    async def _follow(self, inventory: Inventory) -> None:
        # The first lists should know what pods hold, but must not wait long for it.
        await self._context.pod_resources.asked.changed_from(0, self._context.timers.pod_resources_first_answer)
        await keep_trying(
            f"{inventory.driver.name}: listing its devices", inventory.discovered.on_change, self._refresh
        )

    def _refresh(self) -> None:
        touched, before = self._touched_resources(), self._candidates
        self._listed = {}  # After an error, the next attempt looks at everything.
        untouched = {} if touched is None else {name: each for name, each in before.items() if name not in touched}
        self._candidates = untouched | candidates_by_resource(self._followers, touched)
        for name in before | self._candidates:
            if (candidates := self._candidates.get(name, [])) != before.get(name) or name in self._lacking_cdi:
                self._offer(name, candidates)
        self._listed = {inventory: inventory.snapshot.value for inventory in self._followers}
        self._account.doubt_links()
        self._account.refresh()
        self._publish()
        self._files.prompt()

    def _touched_resources(self) -> set[str] | None:
        """Returns the resources in which updates have changed a device since the last look, or None for any."""
        if not self._listed or list(self._listed) != list(self._followers):
            return None
        touched: set[str] = set()
        for inventory, old in self._listed.items():
            if (keys := inventory.snapshot.value.by_key.touched_since(old.by_key)) is None:
                return None
            touched.update(resource for resource, _ in keys)
        return touched

    def _offer(self, name: str, candidates: list[Offer]) -> None:
        offers: dict[str, Offer] = {}
        rejections = [f"the devices of {name} are left out after an unexpected error; see the log"]
        with contained(f"{name}: checking its devices"):
            self._lacking_cdi.discard(name)
            if cdi_problem := self._files.cdi_problem(offer.device.edits for offer in candidates):
                self._lacking_cdi.add(name)
            offers, rejections = select_offers(candidates, cdi_problem)
        for rejection in fresh(self.rejections.get(name, ()), rejections):
            log.error("%s", rejection, extra={"resource": name})
        self.rejections[name] = rejections
        if offers or name in self.registrations:
            self._account.offer(Api.DEVICE_PLUGIN, name, offers)
        if offers:
            self._register(name)

    def _publish(self) -> None:
        """Lists what is offered, less what is withheld, and with what is gone but held."""
        for name in {name for inventory in self._followers for name in inventory.snapshot.value.awaited}:
            if (Api.DEVICE_PLUGIN, name) in self._account.gone and name not in self._candidates:
                self._register(name)  # It has no device, but a pod that must learn that its device is gone.
        for name, registration in self.registrations.items():
            account, plugin, old = self._account, (Api.DEVICE_PLUGIN, name), registration.resource.listing.value
            offers, gone = account.tables[plugin].offers, set(account.gone.get(plugin, ()))
            kept_back = {*account.withheld.get(plugin, ()), *account.cordoned.get(plugin, ())}
            if offers is old.offers and (kept_back, gone) == (old.kept_back, set(old.vanished)):
                continue
            with contained(f"{name}: listing its devices"):
                new = Listing(offers, kept_back=kept_back, repeats=old.repeats)
                pre_start = old.pre_start or any(has_hook(driver, "before_start") for driver in new.drivers)
                new = replace(new, vanished=vanished_that_fit(gone, new), pre_start=pre_start)
                registration.resource.listing.set(new)
                if pre_start and not old.pre_start:  # The kubelet reads the options only when we register.
                    registration.renew("a driver with a before_start hook has joined the resource")

    def _held_resources(self) -> set[str]:
        return {name for _, name, _ in self._account.grants.holdings}

    def _standing(self, name: str) -> Phase:
        """Returns REGISTERED if no other instance can be answering the kubelet's calls for the resource."""
        phase = self.registrations[name].state.value.phase if name in self.registrations else Phase.STANDBY
        lock = ResourceFiles(self._context.paths.plugin_directory, name).lock
        return Phase.REGISTERED if phase is Phase.REGISTERED or is_locked(lock) is False else phase

    def _list_again(self) -> None:
        listings = [
            each.resource.listing for each in self.registrations.values() if each.state.value.phase is Phase.REGISTERED
        ]
        if listing := min(listings, key=lambda listing: len(listing.value.offers), default=None):
            listing.set(replace(listing.value, repeats=listing.value.repeats + 1))

    def _register(self, name: str, *, as_placeholder: bool = False) -> None:
        if name not in self.registrations:
            if (Api.DEVICE_PLUGIN, name) not in self._account.tables:
                self._account.offer(Api.DEVICE_PLUGIN, name, {})
            resource = Resource(name, self._context, self._files)
            registration = self.registrations[name] = ResourceRegistration(resource, self._context, self._registrar)
            registration.is_placeholder, task = as_placeholder, self._spawn(registration.run())
            if as_placeholder:
                self._placeholders[name] = task
        elif self._placeholders.pop(name, None):
            self.registrations[name].is_placeholder = False
            self.registrations[name].renew("it has devices again")

    async def _keep_placeholders(self) -> NoReturn:
        """Registers what pods hold and nobody serves; see "A held resource with no plugin" in `quirks`."""
        context = self._context
        while True:
            seen = self._account.changed.value, self._directory_changes.value
            wanted = self._unserved_resources()
            for name in self._placeholders.keys() - wanted:
                self._placeholders.pop(name).cancel()
                del self.registrations[name]
                self._account.withdraw(Api.DEVICE_PLUGIN, name)
            if wanted - self.registrations.keys() and self._account.is_settled():
                with suppress(RpcError, ConfigError):
                    check_plugin_directory(context.paths.plugin_directory)
                    served = await context.pod_resources.allocatable_resources()
                    for name in self._unserved_resources() - served - self.registrations.keys():
                        self._register(name, as_placeholder=True)
                    self._publish()
            pause = context.timers.pod_resources_poll if wanted - self.registrations.keys() else None
            waits = [self._account.changed.changed_from(seen[0], pause)]
            if any(api is Api.DEVICE_PLUGIN for api, _ in self._account.gone):
                waits += [
                    self._directory_changes.changed_from(seen[1]),
                    context.pod_resources.asked.changed_from(context.pod_resources.asked.value),
                ]
            await first_of(*waits)

    def _unserved_resources(self) -> set[str]:
        """Returns the held resources that kubeplug has served, or serves through DRA, and no instance has locked."""
        account, directory, found = self._account, self._context.paths.plugin_directory, set()
        for (api, name), gone in account.gone.items():
            if api is Api.DEVICE_PLUGIN and (name in self._placeholders or name not in self.registrations):
                claimed = (key[0] for table in account.tables.values() if table.api is Api.DRA for key in table.devices)
                if any(holding.driver for holding in gone.values()) or name in claimed:
                    self._start_watching()
                    if is_locked(ResourceFiles(directory, name).lock) is False:
                        found.add(name)
        return found


@asynccontextmanager
async def serve_device_plugin(context: PluginContext) -> AsyncIterator[DevicePlugin]:
    """With no driver and no held resource, it touches nothing."""
    plugin = DevicePlugin(context)
    with closing(plugin._registrar):
        async with background() as spawn:
            plugin._start(spawn)
            yield plugin
