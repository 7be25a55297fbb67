"""Brings a driver's ResourceSlices to what its pool says, in as few requests as it can."""

import asyncio
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from kubeplug.cluster import api
from kubeplug.cluster.api import RESOURCE_SLICES, Change, Cluster, Object
from kubeplug.model.device import Device
from kubeplug.model.text import counted
from kubeplug.plugin.dra.pool import Pool
from kubeplug.plugin.dra.slices.diff import StoredSlice, WantedSlice, plan, slice_name, taint_id
from kubeplug.plugin.dra.slices.encoding import fingerprint
from kubeplug.plugin.dra.slices.features import ServerFeatures, needs_optional_fields, probe
from kubeplug.plugin.dra.slices.layout import Slice, chunks, lay_out
from kubeplug.plugin.inventory.changelog import fresh
from kubeplug.plugin.logs import DriverLog
from kubeplug.system.ratelimit import TokenBucket

log = logging.getLogger(__name__)

_WRITES_AT_ONCE = 4
_DEVICE_FIELD = re.compile(r"spec\.devices\[(\d+)\]\.?(.*)")


class SliceWriter:
    """Writes the slices, and remembers what the server has. After any failure, `list` must come next."""

    def __init__(self, cluster: Cluster, driver: str, node: str, limiter: TokenBucket) -> None:
        """Each round of writes takes a token of `limiter`."""
        self.stored: dict[str, StoredSlice] = {}
        self._limiter = limiter
        self._cluster = cluster
        self._driver = driver
        self._node = node
        self._log = DriverLog(log, driver)
        self._wanted: dict[str, WantedSlice] = {}
        self._own_changes: set[str] = set()
        """Versions that we wrote and UIDs that we deleted, until the watch has shown them."""
        self._features: ServerFeatures | None = None
        self._refused: dict[str, tuple[Device, str]] = {}
        self._notes: Sequence[str] = ()

    async def list(self) -> str:
        """Returns the version to watch from."""
        listing = await self._cluster.list(RESOURCE_SLICES, fields=api.slices_of(self._node, self._driver))
        known, stored = {found.version: found for found in self.stored.values()}, {}
        for item in listing.items:
            stored[item["metadata"]["name"]] = known.get(item["metadata"]["resourceVersion"]) or StoredSlice.of(item)
            await asyncio.sleep(0)
        self.stored = stored
        self._own_changes.clear()
        return listing.version

    def is_news(self, change: Change) -> bool:
        """Takes in a watch's event, and says whether somebody else has changed what the slices say."""
        metadata = change.object["metadata"]
        mark = metadata["uid" if change.type == "DELETED" else "resourceVersion"]
        if change.type == "BOOKMARK" or mark in self._own_changes:
            self._own_changes.discard(mark)
            return False
        if change.type == "MODIFIED" and (old := self.stored.get(metadata["name"])):
            new = StoredSlice.of(change.object)
            if (new.fingerprint, new.generation, new.count) == (old.fingerprint, old.generation, old.count):
                self.stored[metadata["name"]] = new
                return False
        return True

    def doubt_missing_gates(self) -> None:
        """Has the next write probe again. A gate that goes off shows in what is stored; one that comes on does not."""
        if self._features != ServerFeatures():
            self._features = None

    async def try_sync(self, pool: Pool) -> bool:
        """Writes what differs. Returns False if the server has refused or dropped something, so the layout is new."""
        if self._features is None and needs_optional_fields(pool):
            self._features = await probe(self._cluster, self._driver, self._node)
        await self._lay_out(pool, self._features or ServerFeatures())
        steps = plan(self._wanted, self.stored)
        is_new = all(steps.generation > stored.generation for stored in self.stored.values())
        owner = await self._owner() if is_new else None
        unaltered = True
        # Creating comes first: if that is refused, retrying does not rewrite the others each time.
        for names in (*chunks(steps.create, _WRITES_AT_ONCE), *chunks(steps.update, _WRITES_AT_ONCE)):
            refusals = len(self._refused)
            writes = (self._write(name, steps.generation, owner) for name in names)
            for result in await asyncio.gather(*writes, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
                unaltered &= result
            if len(self._refused) > refusals:
                return False
        for name in steps.delete:
            await self._delete(name)
        self._limiter.take(bool(steps.create or steps.update or steps.delete))
        if steps.create or steps.update:
            devices = counted(sum(len(wanted.slice.entries) for wanted in self._wanted.values()), "device")
            self._log.info(f"published {devices} in {counted(len(self._wanted), 'ResourceSlice')}")
        else:
            self._log.debug("the slices are up to date")
        if not unaltered:
            self._log.warning("the API server dropped or changed fields of a slice; checking its gates again")
            self._features = None
        return unaltered

    async def _lay_out(self, pool: Pool, features: ServerFeatures) -> None:
        entries = pool.catalog.entries
        self._refused = {
            name: refusal
            for name, refusal in self._refused.items()
            if name in entries and entries[name].device == refusal[0]
        }
        stored = (self.stored.get(slice_name(index, self._driver, self._node)) for index in range(len(self.stored)))
        published = [
            each.devices for each in takewhile(lambda each: each and not each.has_counter_sets, stored) if each
        ]
        reasons = {name: reason for name, (_, reason) in self._refused.items()}
        slices, notes = lay_out(pool, features, reasons, published)
        for note in fresh(self._notes, notes):
            self._log.warning(note)
        self._notes, wanted = notes, {}
        for index, found in enumerate(slices):
            known = self._wanted.get(name := slice_name(index, self._driver, self._node))
            if known and (known.slice, known.features) == (found, features):
                wanted[name] = replace(known, slice=found)  # So that the old catalog can be freed.
            else:
                wanted[name] = WantedSlice(found, features, fingerprint(found.content(self._driver, features)))
                await asyncio.sleep(0)  # Thousands of devices must not delay GetInfo.
        self._wanted = wanted

    async def _owner(self) -> Object:
        """Refers to the Node. It is read for each generation, since one that is made again has another UID."""
        uid = (await api.get_node(self._cluster, self._node))["metadata"]["uid"]
        return {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": uid, "controller": True}

    async def _write(self, name: str, generation: int, owner: Object | None) -> bool:
        """Creates or updates a slice, and says whether the server stored it as it is."""
        old, wanted = self.stored.get(name), self._wanted[name]
        try:
            write = self._cluster.update if old else self._cluster.create
            stored = StoredSlice.of(await write(RESOURCE_SLICES, self._body(name, generation, owner)))
        except api.Invalid as error:
            if self._note_refusals(error, wanted.slice):
                return False
            self._features = None
            raise
        if not old or stored.version != old.version:
            self._own_changes.add(stored.version)
        # Taking what was stored for what we want prevents an endless loop of updates.
        self.stored[name] = replace(
            stored, fingerprint=wanted.fingerprint, has_counter_sets=bool(wanted.slice.counter_sets)
        )
        return stored.fingerprint == wanted.fingerprint

    def _body(self, name: str, generation: int, owner: Object | None) -> Object:
        old, wanted = self.stored.get(name), self._wanted[name]
        pool = {"name": self._node, "generation": generation, "resourceSliceCount": len(self._wanted)}
        spec: Object = {"driver": self._driver, "nodeName": self._node, "pool": pool}
        spec |= wanted.slice.content(self._driver, wanted.features)
        metadata = {"name": name, "ownerReferences": [owner] if owner else old.owners if old else []}
        if old:
            metadata |= {"uid": old.uid, "resourceVersion": old.version}
            for device in spec.get("devices", ()):
                for taint in device.get("taints", ()):  # Tolerations count their seconds from this time.
                    if added := old.taint_times.get(taint_id(device, taint)):
                        taint["timeAdded"] = added
        return {"metadata": metadata, "spec": spec}

    def _note_refusals(self, error: api.Invalid, sent: Slice) -> bool:
        """Notes the devices that the server names, if any, so that one which breaks a rule hides no others."""
        before = len(self._refused)
        for field, problem in error.causes:
            if (match := _DEVICE_FIELD.fullmatch(field)) and int(match[1]) < len(sent.entries):
                entry = sent.entries[int(match[1])]
                self._refused[entry.name] = entry.device, f"the API server refuses {match[2] or 'it'}: {problem}"
        return len(self._refused) > before

    async def _delete(self, name: str) -> None:
        stored = self.stored[name]
        self._own_changes.add(stored.uid)
        with suppress(api.NotFound):
            await self._cluster.delete(
                RESOURCE_SLICES, name, preconditions={"uid": stored.uid, "resourceVersion": stored.version}
            )
        del self.stored[name]
