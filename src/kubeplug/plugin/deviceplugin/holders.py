"""Adjusts the lists to what pods hold.

A vanished device stays listed as Unhealthy while a pod holds it, or that pod's status would read Healthy.
A device that a pod holds through DRA is withheld, since neither allocator sees the other's grants.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace

from kubeplug.model.dra_names import dra_device_name, qualified_device_name
from kubeplug.model.text import name_some
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.deviceplugin.listing import Listing, Offer, vanished_that_fit
from kubeplug.plugin.deviceplugin.resource import Resource

log = logging.getLogger(__name__)


class Holders:
    """Lists a vanished ID from the moment it goes, and drops it once the kubelet says that no pod has it.

    Where the kubelet does not answer, the IDs that this process has seen in use stand in for its answer.
    """

    def __init__(self, resources: Mapping[str, Resource], context: PluginContext) -> None:
        self._resources = resources
        self._context = context
        self._pod_resources = context.pod_resources
        self._gone: dict[str, dict[str, int]] = {}
        """By resource, the IDs that pods may hold, each with the number of the last question before it went."""
        self._warned = False

    def publish(self, resource: Resource, listing: Listing) -> None:
        old, gone = resource.listing.value, self._gone.setdefault(resource.name, {})
        newly = (old.offers.keys() | gone.keys()) - listing.offers.keys()
        self._gone[resource.name] = {id: gone.get(id, self._pod_resources.questions) for id in newly}
        self._adjust(resource, listing)
        if newly - gone.keys() or resource.listing.value.withheld != old.withheld:
            self._pod_resources.prompt()

    def apply_answer(self) -> None:
        """Drops the vanished IDs that the kubelet's last answer shows to be free."""
        pod_resources = self._pod_resources
        if pod_resources.error and any(self._gone.values()) and not self._warned:
            self._warned = True
            log.warning(
                "cannot ask which pods hold the vanished devices (%s); those that this process has "
                "handed out stay listed as Unhealthy. Check --kubelet-root",
                pod_resources.error,
            )
        for name, gone in self._gone.items():
            resource = self._resources[name]
            # An ID that went while we were asking is not covered by the answer.
            covered = {id for id, question in gone.items() if question < pod_resources.answered.value}
            if pod_resources.is_complete:
                resource.granted -= covered
            for id in covered - resource.granted:
                del gone[id]
            self._adjust(resource, resource.listing.value)

    def poll_interval(self) -> float | None:
        """Polls only while a list depends on a pod's end, or a DRA driver may grant the same devices."""
        for listing in (resource.listing.value for resource in self._resources.values()):
            locks = (self._context.paths.publisher_lock(driver.name) for driver in listing.drivers)
            if listing.vanished or listing.withheld or any(map(os.path.exists, locks)):
                return self._context.timers.pod_resources_poll
        return None

    def _is_claimed(self, offer: Offer, id: str) -> bool:
        claimed = self._pod_resources.held.value.claimed.get(offer.inventory.driver.name, ())
        return dra_device_name(offer.device, id) in claimed or qualified_device_name(offer.device, id) in claimed

    def _adjust(self, resource: Resource, listing: Listing) -> None:
        held = self._pod_resources.held.value
        vanished = vanished_that_fit({*self._gone[resource.name], *held.replicas.get(resource.name, ())}, listing)
        offers = listing.offers.items() if held.claimed else ()
        withheld = frozenset(id for id, offer in offers if self._is_claimed(offer, id))
        before, extra = resource.listing.value.withheld, {"resource": resource.name}
        if newly := sorted(withheld - before):
            log.warning(
                "%s: withholding %s while pods hold them through DRA", resource.name, name_some(newly), extra=extra
            )
        if freed := sorted(before - withheld):
            log.info("%s: no longer withholding %s", resource.name, name_some(freed), extra=extra)
        resource.listing.set(replace(listing, vanished=vanished, withheld=withheld))
