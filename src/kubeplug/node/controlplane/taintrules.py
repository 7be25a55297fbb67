"""The cluster's DeviceTaintRules, whether a manifest or kubectl has made them."""

import asyncio
from contextlib import suppress

from kubeplug.cluster.api import DEVICE_TAINT_RULES, Cluster, Forbidden, NotFound, NotServed, Object
from kubeplug.node.controlplane.following import follow
from kubeplug.node.controlplane.slices import Slices
from kubeplug.node.timeline import Timeline


class TaintRules:
    def __init__(self, cluster: Cluster, slices: Slices, timeline: Timeline) -> None:
        self._cluster, self._slices, self._timeline = cluster, slices, timeline
        self._one_at_a_time = asyncio.Lock()
        self.own: dict[str, Object] = {}
        """By name, the `spec` of each that this node has made."""

    async def refresh(self) -> str:
        async with self._one_at_a_time:
            listing = await self._cluster.list(DEVICE_TAINT_RULES)
            self._slices.apply_rules(listing.items)
            return listing.version

    async def follow(self) -> None:
        """Ends at once on a server that has no rules for us."""
        await follow(self._cluster, DEVICE_TAINT_RULES, self.refresh, self._timeline, until=(NotServed, Forbidden))

    async def apply(self, name: str, spec: Object) -> None:
        """The same rule again changes nothing, so the time that its taint is tolerated keeps running."""
        if self.own.get(name) == spec and any(rule["metadata"]["name"] == name for rule in self._slices.rules):
            return
        if name in self.own:
            await self.delete(name)
        await self._cluster.create(DEVICE_TAINT_RULES, {"metadata": {"name": name}, "spec": spec})
        self.own[name] = spec
        self._timeline.note(f"devicetaintrule/{name}", f"taints with {spec['taint']['key']}:{spec['taint']['effect']}")
        await self.refresh()

    async def delete(self, name: str) -> None:
        with suppress(NotFound):
            await self._cluster.delete(DEVICE_TAINT_RULES, name)
            self._timeline.note(f"devicetaintrule/{name}", "deleted")
        self.own.pop(name, None)
        await self.refresh()
