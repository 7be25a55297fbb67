"""The account: one for the process and for both APIs. It knows who holds which hardware, and what follows from that."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NoReturn, Protocol

from kubeplug.driver import Api
from kubeplug.errors import KubeplugError
from kubeplug.model.device import Device
from kubeplug.model.dra_names import dns_label
from kubeplug.model.edits import Edits
from kubeplug.model.grant import Claim
from kubeplug.model.text import name_some
from kubeplug.plugin.holdings import availability
from kubeplug.plugin.holdings.availability import API_NAMES, Holding, Key, Orphan, Orphans, not_covered, overlap
from kubeplug.plugin.holdings.cordons import Cordon, Cordons
from kubeplug.plugin.holdings.following import Following, followed_nodes
from kubeplug.plugin.holdings.grants import Grants
from kubeplug.plugin.holdings.links import NOWHERE, Links
from kubeplug.plugin.holdings.offers import Offer, OfferChanges, OfferIndex, OfferTable, node_paths, whole_resource
from kubeplug.plugin.holdings.podresources import Follower, PodResources
from kubeplug.plugin.inventory.snapshot import DeviceKey
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.timers import Timers
from kubeplug.system.containment import contained
from kubeplug.system.latest import Signal
from kubeplug.system.tasks import background

log = logging.getLogger(__name__)

Plugin = tuple[Api, str]
Withheld = Mapping[str, Sequence[Holding]]
"""The orphans that each ID waits for."""

_LOG_DELAY = 3.0


class Claims(Protocol):
    """A DRA driver's prepared claims, which are their own record."""

    driver: str

    def has_news(self) -> bool:
        """Catches up with the disk, and says whether another instance has changed something."""

    def holdings(self) -> Sequence[Holding]: ...


class DeviceWithheld(KubeplugError):
    def __init__(self, id: str, reason: str) -> None:
        super().__init__(f"device {id!r} is withheld, as {reason}")


class Account:
    """The APIs tell it what they offer and grant, and list what it leaves available."""

    def __init__(self, paths: KubeletPaths, timers: Timers, pod_resources: PodResources) -> None:
        self.changed = Signal()
        """Fires when what is withheld or gone has changed."""
        self.wants_checkpoint = Signal()
        """Fires when a new list, which makes the kubelet write its checkpoint, would tell whether a pod has ended."""
        self.tables: dict[Plugin, OfferTable] = {}
        self.withheld: dict[Plugin, Withheld] = {}
        self.gone: dict[Plugin, dict[str, Holding]] = {}
        """The holdings whose IDs are not offered."""
        self.cordons = Cordons(paths.own_directory / "cordons.json")
        self.cordoned: dict[Plugin, dict[str, Cordon]] = {}
        """By ID. A device plugin's IDs that pods hold are left out, as from `withheld`."""
        self.offered = Signal()
        self.is_outdated = False
        """Whether the offers have changed since the last review."""
        self.is_settled: Callable[[], bool] = lambda: True
        """Whether every driver has discovered, so that an ID which is not offered is really gone."""
        self._paths = paths
        self._timers = timers
        self._pod_resources = pod_resources
        self.links = Links(paths)
        self.grants = Grants(paths, timers, pod_resources, self.links)
        self._claims: list[Claims] = []
        self._claimed: set[Key] = set()
        """What those held at the last review."""
        self._orphans = Orphans()
        self._index = OfferIndex([])
        self.following = Following(lambda: self._index, lambda: self._orphans)
        self._boot_id = paths.boot_id()
        self._said: set[str] = set()
        self._logged: Mapping[Plugin, Withheld] = {}
        self._withholding_since = math.inf
        self._granted = Signal()
        self._draining: set[Key] = set()
        """A device plugin's cordoned IDs that are still held."""
        self._is_link_waiting = False
        """Whether a link leads nowhere, perhaps only until another pod has ended."""
        pod_resources.on_answer = self._apply_answer

    @property
    def problem(self) -> str | None:
        """Why some holdings are not on the disk."""
        return self.grants.journal.problem

    @property
    def has_orphans(self) -> bool:
        return bool(self._orphans.all)

    def notes(self) -> list[str]:
        """Returns what an operator should know of overlapping resources, and of holdings that cannot be traced."""
        untraced = [orphan.holding for orphan in self._orphans.all if not orphan.hardware]
        return [*self._index.overlap_notes(), *filter(None, map(self._untraced_note, untraced))]

    def holdings(self) -> list[Holding]:
        pods, claims = self._pod_resources.pods, {each.driver: each for each in self._claims}
        found = [
            holding
            for holding in self.grants.holdings.values()
            if holding.api is Api.DEVICE_PLUGIN or holding.plugin not in claims
        ]
        for holding in (holding for each in claims.values() for holding in each.holdings()):
            # A claim outlives the pod that it was prepared for. Claims on a shared device have one key.
            is_outdated = holding.exclusive and pods.get(holding.key, holding.pod) != holding.pod
            found.append(replace(holding, pod=pods[holding.key]) if is_outdated else holding)
        return found

    def offer(
        self,
        api: Api,
        plugin: str,
        offers: Mapping[str, Offer],
        replica_ids: Mapping[str, str] | None = None,
        changed: Collection[str] | None = None,
    ) -> None:
        """Replaces what a plugin offers, which differs only in the `changed` IDs. Call `review` after the last call."""
        old, table = self.tables.get((api, plugin)), OfferTable(api, plugin, offers, replica_ids)
        if old and changed is not None:
            table.inherit(old, changed)
        self.tables[api, plugin] = table
        self._outdate()
        self.offered.fire()

    def is_offered(self, device: Device) -> bool:
        return self._has_offer((device.resource, device.id))

    def _has_offer(self, key: DeviceKey) -> bool:
        own = self.tables.get((Api.DEVICE_PLUGIN, key[0]))
        return any(key in table.devices for table in self.tables.values() if table is own or table.api is Api.DRA)

    def withdraw(self, api: Api, plugin: str) -> None:
        self.tables.pop((api, plugin), None)
        self.offered.fire()
        self._outdate()

    def doubt_links(self) -> None:
        """Forgets where the offers' links led. Call it after each discovery, even one that changes nothing."""
        for table in self.tables.values():
            table.doubt_links()
        self._outdate()

    def _outdate(self) -> None:
        """Drops what the index has worked out, and asks for a review."""
        self._index, self.is_outdated = OfferIndex(self.tables.values()), True

    async def let_lists_go_first(self) -> None:
        """Waits before a look at every device that is not urgent, so that it does not delay the kubelet's lists."""
        await asyncio.sleep(sum(len(table.offers) for table in self.tables.values()) * self._timers.listing)

    @contextmanager
    def counting(self, claims: Claims) -> Iterator[None]:
        self._claims.append(claims)
        try:
            yield
        finally:
            self._claims.remove(claims)

    async def run(self) -> NoReturn:
        """Asks PodResources after a grant, to learn its pod, and then only while something depends on a pod's end."""

        async def note_overlaps() -> None:
            changes = OfferChanges(self.tables)
            async for _ in self.offered.follow():
                if len(self.tables) > 1 or any(api is Api.DRA for api, _ in self.tables):
                    await self.let_lists_go_first()
                    changed = changes.take()
                    if changed is None or any(n and (not o or n.hardware != o.hardware) for o, n in changed.values()):
                        for note in self._index.overlap_notes():
                            self._say_once(logging.INFO, note)

        with self._pod_resources.followed_by(Follower(self._on_poll, self._poll_interval)):
            async with background(note_overlaps()):
                while True:
                    await self._granted.changed_from(self._granted.value)
                    await asyncio.sleep(self._timers.grant)
                    self._pod_resources.prompt()

    # Granting.

    async def require_free(
        self, table: OfferTable, ids: Sequence[str], claim: Claim | None = None, *, only_claims: bool = False
    ) -> None:
        """Raises `DeviceWithheld` unless `ids` may be granted. A list can be stale, so it looks at the disk afresh.

        Call it before a grant is stored, and again after. Of two instances that grant at once, one then sees the other.
        The kubelet makes one Allocate at a time, so the second look of an Allocate needs `only_claims`.
        """
        offers = {(offer.device.resource, offer.device.id): offer for offer in (table.offers[id] for id in ids)}
        if linked := [key for key, offer in offers.items() if offer.is_known_by_links]:
            table.doubt_links(linked)
            self.is_outdated = True
        is_outdated = self.is_outdated or self.tables.get((table.api, table.plugin)) is not table
        has_news = self._claims_have_news() if only_claims else self._catch_up(but=table.plugin if claim else None)
        if has_news or is_outdated:
            self.review()
        if self._obstacle(table, ids, claim):
            await self._pod_resources.refresh()  # Its pod may have ended since we last asked.
            self.review()
            if obstacle := self._obstacle(table, ids, claim):
                raise obstacle
        for device, offer in offers.items():
            if claim or offer.device.hotplug:
                self.following.remember(device, offer)
            else:
                self.following.forget(device)

    def record(self, table: OfferTable, ids: Sequence[str], edits: Edits, led_to: Mapping[str, Sequence[str]]) -> Edits:
        """Stores a device plugin's grant, and returns its edits with links for the nodes that may move.

        `led_to` has, by ID, the hardware to which its links led before the hooks, which may have granted that.
        """
        holdings = [table.offers[id].holding(table.api, table.plugin, id, id, self._boot_id) for id in ids]
        holdings = [
            replace(h, hardware=(*h.hardware, *not_covered(led_to[h.id], h.hardware))) if h.id in led_to else h
            for h in holdings
        ]
        links: dict[str, str] = {}
        for holding in {holding.device: holding for holding in holdings if holding.follows}.values():
            links |= self.links.make(holding)
        if holdings:
            self.grants.add([replace(h, follows=False) if h.follows and not links else h for h in holdings])
            self._granted.fire()
        if self._orphans.all:
            self.review()
        nodes = [replace(node, host_path=links.get(node.host_path, node.host_path)) for node in edits.nodes if links]
        return replace(edits, nodes=nodes) if links else edits

    def taker_of(self, holding: Holding) -> Holding | None:
        """Returns a holding in use that has, and does not share, hardware which this one's ID no longer names."""
        offer = self._offer_of(holding)
        left = not_covered(holding.hardware, offer.reach) if offer else holding.hardware
        others = (each for each in self.holdings() if each.claim != holding.claim) if left else ()
        in_use = (each for each in others if each.api is Api.DEVICE_PLUGIN or each.boot_id == self._boot_id)
        exclusive = (each for each in in_use if each.exclusive or holding.exclusive)
        return next((each for each in exclusive if overlap(left, each.hardware)), None)

    def _obstacle(self, table: OfferTable, ids: Sequence[str], claim: Claim | None) -> DeviceWithheld | None:
        for key, cordon in self.cordons_of(table).items() if table.api is Api.DEVICE_PLUGIN else ():
            for id in table.devices[key][1].keys() & ids:
                return DeviceWithheld(id, cordon.text)
        for id in ids if self._orphans.all else ():
            device = table.offers[id].device
            offered = table.offered[device.resource, device.id]
            orphans = self._orphans.overlapping(offered.hardware, (device.resource, device.id))
            if holders := [orphan.holding for orphan in orphans if not claim or orphan.holding.claim != claim]:
                held = {holding.id for holding in self.holdings() if holding.key[:2] == (table.api, table.plugin)}
                if not availability.may_grant(offered, offered.ids.keys() & ids, holders, held):
                    return DeviceWithheld(id, availability.why_withheld(holders))
        return None

    # Following a device.

    def _follow(self, holding: Holding, offer: Offer | None) -> None:
        """Stores the hardware that a device plugin's ID names now, and points its links there."""
        paths = self._paths_of(holding)
        destination = self.following.destination(holding, offer, paths)
        if offer and destination:
            if not holding.hardware:
                self.grants.update([replace(self._index.identified(holding), boot_id=self._boot_id)])
            elif holding.boot_id != self._boot_id and not holding.outlasts_boot:  # No container has an old node now.
                self.grants.update([replace(holding, hardware=offer.hardware, real_nodes=(), boot_id=self._boot_id)])
            elif new := not_covered(offer.hardware, holding.hardware):
                self.grants.update([replace(holding, hardware=(*holding.hardware, *new))])
        elif not holding.hardware and not offer and self.is_settled() and (known := self.following.traced(holding)):
            self.grants.update([replace(known, boot_id=self._boot_id)])
        if holding.follows:
            nodes = followed_nodes(holding.nodes, destination) if destination else [None] * len(paths)
            targets = [
                node.host_path if node else NOWHERE if self.following.is_lost(holding, old) else old
                for node, old in zip(nodes, paths, strict=True)
            ]
            self.links.point(holding, targets)
            self._is_link_waiting |= NOWHERE in targets and self.has_orphans

    # Reviewing.

    def refresh(self) -> None:
        """Reviews, after a look at what other instances and the kubelet have written."""
        self._catch_up()
        self.review()

    def review(self) -> None:
        """Works out afresh which holdings are orphans, and what they withhold."""
        self.is_outdated = self._is_link_waiting = False
        before, holdings = {orphan.holding.key for orphan in self._orphans.all}, self.holdings()
        self._note_releases(holdings)
        self.following.forget_all_but(holdings)
        offers = [self._offer_of(holding) for holding in holdings]
        orphans = [*filter(None, map(self._as_orphan, holdings, offers)), *self._untraced()]
        if orphans != self._orphans.all:
            self._orphans = Orphans(orphans)
        held: defaultdict[Plugin, set[str]] = defaultdict(set)
        gone: defaultdict[Plugin, dict[str, Holding]] = defaultdict(dict)
        for holding, offer in zip(holdings, offers, strict=True):
            held[holding.api, holding.plugin].add(holding.id)
            if offer is None:
                gone[holding.api, holding.plugin][holding.id] = holding
            if holding.api is Api.DEVICE_PLUGIN:
                with contained(f"{holding.plugin}: following {holding.id}"):
                    self._follow(holding, offer)
        tables = self.tables.items() if orphans else ()
        withheld = {plugin: ids for plugin, table in tables if (ids := self._withheld_from(table, held[plugin]))}
        cordoned = self._cordoned(held)
        if (withheld, gone, cordoned) != (self.withheld, self.gone, self.cordoned):
            self.withheld, self.gone, self.cordoned = withheld, dict(gone), cordoned
            self.changed.fire()
        self._log_withheld()
        if any(orphan.holding.key not in before for orphan in orphans):
            self._pod_resources.prompt()
        self._pod_resources.prompt_if_needed_sooner()

    def _note_releases(self, holdings: Sequence[Holding]) -> None:
        """Finds the claims whose records have gone. One whose driver we merely stopped counting is not released."""
        before, self._claimed = self._claimed, {holding.key for holding in holdings if holding.claim}
        counted = {claims.driver for claims in self._claims}
        if released := {key for key in before - self._claimed if key[1] in counted}:
            self.grants.note_released(released)

    def _log_withheld(self) -> None:
        """Logs changes. A holding that the kubelet has not shown usually turns out to have ended, so that can wait."""
        now = asyncio.get_running_loop().time()
        self._withholding_since = min(now, self._withholding_since) if self.withheld else math.inf
        holders = (each for ids in self.withheld.values() for found in ids.values() for each in found)
        is_sure = any(each.api is Api.DRA or self.grants.is_shown(each.key) for each in holders)
        if is_sure or not self.withheld or now - self._withholding_since > _LOG_DELAY:
            _log_changes(self._logged, self.withheld)
            self._logged = self.withheld

    def cordons_of(self, table: OfferTable) -> dict[tuple[str, str], Cordon]:
        """Returns the cordon of each of the table's devices that has one, by resource and ID."""
        if not self.cordons.all:
            return {}
        keys = {(cordon.resource, cordon.id) for cordon in self.cordons.all}
        return table.cordoned(self.cordons.all, {key for key in keys if self._has_offer(key)})

    def _cordoned(self, held: Mapping[Plugin, set[str]]) -> dict[Plugin, dict[str, Cordon]]:
        cordoned, self._draining = {}, set()
        for plugin, table in self.tables.items():
            ids = {id: cordon for key, cordon in self.cordons_of(table).items() for id in table.devices[key][1]}
            kept = ids.keys() & held.get(plugin, ()) if table.api is Api.DEVICE_PLUGIN else set()
            self._draining |= {(*plugin, id) for id in kept}
            if ids.keys() - kept:
                cordoned[plugin] = {id: cordon for id, cordon in ids.items() if id not in kept}
        return cordoned

    def is_stale(self, holding: Holding) -> bool:
        """Whether the container of a device plugin's holding has a node that is no longer its device's."""
        if not (offer := self._offer_of(holding)):
            lost = (path == NOWHERE or self.following.is_lost(holding, path) for path in self._paths_of(holding))
            return any(lost) or self.links.have_moved(holding)
        if holding.follows:
            return self.links.have_moved(holding)
        return bool(holding.real_nodes) and list(holding.real_nodes) != offer.nodes

    def _paths_of(self, holding: Holding) -> list[str]:
        has_links = holding.follows and holding.api is Api.DEVICE_PLUGIN
        return self.links.targets(holding) if has_links else [path for path, _ in holding.nodes]

    def _offer_of(self, holding: Holding) -> Offer | None:
        table = self.tables.get((holding.api, holding.plugin))
        return table.offers.get(holding.id) if table else None

    def _as_orphan(self, holding: Holding, offer: Offer | None) -> Orphan | None:
        if not holding.hardware:
            holding = self._index.identified(holding)
            if not offer and not self._index.is_known(holding):
                return self._unknown(holding)
        hardware = list(holding.hardware)
        if offer and holding.boot_id != self._boot_id and holding.boot_id and not holding.outlasts_boot:
            hardware = []
        if not holding.follows and (not offer or holding.nodes != node_paths(offer.device)):
            hardware += sorted(self._index.behind(holding, offer))  # A restart gets whatever is at its old paths.
        elif not offer:
            hardware += sorted(self._index.behind(holding, particular=False))
        if not offer:
            return Orphan(holding, tuple(hardware))
        # While a reload replaces a driver, another may already offer what this one is about to drop.
        left = tuple(hardware) if offer.inventory.is_being_replaced else not_covered(hardware, offer.reach)
        return Orphan(holding, left, (offer.device.resource, offer.device.id)) if left else None

    def _unknown(self, holding: Holding) -> Orphan:
        """Returns an orphan of which nothing tells what it holds."""
        if (label := dns_label(holding.plugin)) in self.grants.journal.incomplete:
            return Orphan(replace(holding, exclusive=True), (whole_resource(label),))
        if note := self._untraced_note(holding):
            self._say_once(logging.WARNING, note)
        return Orphan(holding, ())

    def _untraced_note(self, holding: Holding) -> str | None:
        is_ours = any(holding.resource == resource for table in self.tables.values() for resource, _ in table.devices)
        if not (is_ours and holding.pod and self.is_settled()) or self._index.is_known(holding):
            return None
        return (
            f"{holding.plugin}: {holding.holder} holds {holding.id!r}, which is not offered, and nothing tells which "
            "hardware that is; if it is now offered under another ID, end that pod"
        )

    def _untraced(self) -> Iterator[Orphan]:
        """Yields an orphan for each damaged file, for as long as the kubelet has not told what is held."""
        for label in () if self.grants.kubelet_has_told else self.grants.journal.incomplete:
            yield Orphan(Holding(api=Api.DEVICE_PLUGIN, plugin=label, id="", exclusive=True), (whole_resource(label),))

    def _withheld_from(self, table: OfferTable, held: set[str]) -> Withheld:
        withheld: dict[str, Sequence[Holding]] = {}
        for offered, holders in table.overlapping(self._orphans):
            withheld |= dict.fromkeys(availability.withheld_ids(offered, holders, held), holders)
        return withheld

    def _catch_up(self, but: str | None = None) -> bool:
        return any([self.grants.read(), self.cordons.read(), self._claims_have_news(but)])

    def _claims_have_news(self, but: str | None = None) -> bool:
        news = [claims.has_news() for claims in self._claims if claims.driver != but]  # Each must catch up.
        return any(news)

    def _apply_answer(self) -> None:
        def is_wanted(key: Key) -> bool:
            """Of others' DRA drivers, only ours under the other API can be matched with our devices."""
            return key[0] is Api.DEVICE_PLUGIN or key[1] in drivers

        has_claims = any(api is Api.DRA for api, _, _ in self._pod_resources.pods)
        tables = [table for table in self.tables.values() if table.api is Api.DEVICE_PLUGIN and has_claims]
        drivers = {offer.inventory.driver.name for table in tables for offer in table.offers.values()}
        orphans = {orphan.holding.key for orphan in self._orphans.all} if self.is_settled() else set()
        if any([self.grants.read(), self.grants.apply_answer(is_wanted, orphans)]):
            self.review()

    def _on_poll(self) -> None:
        with suppress(OSError):
            self._boot_id = self._paths.boot_id()
        self.refresh()
        waited_for = self.waited_for()
        if (error := self._pod_resources.error) and waited_for and not self._pod_resources.has_answered:
            self._say_once(
                logging.WARNING,
                f"cannot ask which pods hold devices ({error.status.name.lower()} at {self._pod_resources.socket}), so "
                "every grant counts as held. Check --kubelet-root, and in a pod mount that socket's directory",
            )
        elif any(
            key[0] is Api.DEVICE_PLUGIN and not self.grants.is_shown(key)
            for key in (*self._draining, *(each.key for each in waited_for))
        ):
            self.wants_checkpoint.fire()

    def waited_for(self) -> list[Holding]:
        """Returns the holdings whose end would change a list."""
        listed = (holding for plugin, gone in self.gone.items() if plugin in self.tables for holding in gone.values())
        return [*listed, *(each for ids in self.withheld.values() for holders in ids.values() for each in holders)]

    def _poll_interval(self) -> float | None:
        unsure = self._pod_resources.error is None and self.grants.has_new
        if self.withheld or self._draining or unsure:
            return self._timers.pod_resources_hurry
        is_behind = self.problem or self.cordons.problem or self.grants.journal.has_unread
        return self._timers.pod_resources_poll if is_behind or self._is_link_waiting or self.waited_for() else None

    def _say_once(self, level: int, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.log(level, "%s", text)


def _log_changes(before: Mapping[Plugin, Withheld], after: Mapping[Plugin, Withheld]) -> None:
    for api, plugin in {**before, **after}:
        old, new = before.get((api, plugin), {}), after.get((api, plugin), {})
        extra = {"driver" if api is Api.DRA else "resource": plugin}
        by_reason = defaultdict(list)
        for id, holders in new.items():
            if (names := [each.holder for each in holders]) != [each.holder for each in old.get(id, ())]:
                by_reason[holders[0].api, name_some(list(dict.fromkeys(names)))].append(id)
        for (through, waits_for), ids in by_reason.items():
            text = f"withholding {name_some(sorted(ids))} while pods hold them through {API_NAMES[through]}"
            log.warning("%s: %s; waiting for the end of %s", plugin, text, waits_for, extra=extra)
        if freed := sorted(old.keys() - new.keys()):
            log.info("%s: no longer withholding %s", plugin, name_some(freed), extra=extra)
