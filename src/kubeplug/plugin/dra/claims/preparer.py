"""Prepares and unprepares claims. Each step is on disk before the next, so any process can carry on."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from kubeplug.cluster import api
from kubeplug.cluster.api import Cluster, Object
from kubeplug.driver import Driver, has_hook
from kubeplug.errors import KubeplugError
from kubeplug.model.edits import Edits
from kubeplug.model.grant import Claim, Grant
from kubeplug.model.validation import edits_problem
from kubeplug.plugin import counters
from kubeplug.plugin.dra.claims import allocation as claims
from kubeplug.plugin.dra.claims.cdi import PreparedDevice
from kubeplug.plugin.dra.claims.checkpoint import Checkpoint
from kubeplug.plugin.dra.claims.checkpoint_format import Record, Request
from kubeplug.plugin.dra.claims.parameters import read_parameters
from kubeplug.plugin.dra.claims.specs import Specs
from kubeplug.plugin.dra.other_api import OtherApi
from kubeplug.plugin.dra.pool import Catalog
from kubeplug.plugin.dra.quirks import Repeats
from kubeplug.plugin.dra.validation import uncarried_edit
from kubeplug.plugin.inventory.hooks import call_hook
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.system.locks import keys_locked
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import background

# The kubelet repeats a failed prepare only after a minute, so a short outage is worth waiting out.
API_PATIENCE = 15.0

_ADMIN_EDITS = Edits(env={"DRA_ADMIN_ACCESS": "true"})
_COUNTERS_KEY = "counters", ""


@dataclass(frozen=True)
class Ready:
    """A claim whose hooks have succeeded."""

    pods: Sequence[Object]
    seen_before: bool


class Preparer:
    def __init__(
        self,
        *,
        inventory: Inventory,
        catalog: Callable[[], Catalog],
        cluster: Cluster,
        node: str,
        checkpoint: Checkpoint,
        specs: Specs,
        other_api: OtherApi,
        repeats: Repeats,
        lock_file: Path,
    ) -> None:
        self._inventory = inventory
        self._calls = inventory.calls
        self._catalog = catalog
        self._cluster = cluster
        self._node = node
        self._checkpoint = checkpoint
        self._specs = specs
        self._other_api = other_api
        self._repeats = repeats
        self._lock_file = lock_file

    @property
    def _driver(self) -> Driver:
        return self._inventory.driver  # A reload replaces it.

    async def prepare(self, claim: Claim) -> Ready | None:
        """Runs the hooks that have not yet succeeded in this boot. None if the claim has no device of ours."""
        async with background() as spawn:
            asking = spawn(self._other_api.refresh_for_prepare())
            body = await self._fetch(claim)
            await asking
        if body is None:
            return Ready((), seen_before=True)
        requests = claims.read_allocation(body, claim, self._driver.name, self._node)
        if (stored := self._checkpoint.record(claim.uid)) and stored.requests != requests:
            await self.unprepare(claim)  # It was allocated anew, and we missed the end of the old allocation.
        while requests and not self._checkpoint.prepared(claim.uid):
            try:
                record = self._record_for(claim, requests)
                keys = claims.lock_keys(claim.uid, record)
                await self._calls.run(("prepare", claim.uid), keys, partial(self._run_prepare, record))
            except claims.StillHeld as refusal:
                if not any([await self._release_if_forgotten(holder) for holder in refusal.holders]):
                    raise
        return Ready(claims.consumers(body), seen_before=stored is not None) if requests else None

    async def deliver(self, claim: Claim, ready: Ready | None) -> list[PreparedDevice]:
        """Writes the CDI spec. It is a step of its own, after all of a pod's claims have been prepared."""
        if ready is None:
            return []
        return await self._repeats.news(
            claim, await self._specs.write(claim, ready.pods), seen_before=ready.seen_before
        )

    async def unprepare(self, claim: Claim) -> None:
        done = False
        while not done:
            keys = claims.lock_keys(claim.uid, record := self._checkpoint.record(claim.uid))
            try:
                done = await self._calls.run(("release", claim.uid), keys, partial(self._run_release, claim, keys))
            except OSError:
                if record or self._checkpoint.record(claim.uid):
                    raise
                done = True  # The disk that kept it from being prepared must not also keep its pod from ending.

    async def _release_if_forgotten(self, claim: Claim) -> bool:
        """A kubelet that was reset, or lost its checkpoint, never unprepares what it had.

        Only a claim with no outcome in this boot can be in no container, whatever the API server says.
        """
        if not (record := self._checkpoint.record(claim.uid)):
            return True
        if self._checkpoint.outcome(claim.uid).edits or self._calls.is_running(("claim", claim.uid)):
            return False
        try:
            body = await self._cluster.get(api.RESOURCE_CLAIMS, claim.name, namespace=claim.namespace)
            if claims.is_allocated_as(body, record, self._driver.name, self._node):
                return False
        except api.ApiError as error:
            if not isinstance(error, api.NotFound):
                return False
        self._specs.warn(claim, "releasing it, as it is no longer allocated and the kubelet has not unprepared it")
        keys = claims.lock_keys(claim.uid, record)
        release = partial(self._run_release, claim, keys, only_unused=True)
        return bool(await self._calls.run(("reclaim", claim.uid), keys, release))

    async def _fetch(self, claim: Claim) -> Object | None:
        """None if the server is away and the checkpoint can answer."""
        clock, backoff = asyncio.get_running_loop().time, Backoff(0.05, 1.0)
        deadline = clock() + API_PATIENCE
        while True:
            try:
                return await self._cluster.get(api.RESOURCE_CLAIMS, claim.name, namespace=claim.namespace)
            except api.Unavailable:
                if self._checkpoint.prepared(claim.uid):
                    return None
                if clock() > deadline:
                    raise
            await asyncio.sleep(backoff.next())

    def _record_for(self, claim: Claim, requests: list[Request]) -> Record:
        if self._calls.is_running(("claim", claim.uid)) and (stored := self._checkpoint.record(claim.uid)):
            return stored  # A device can be off the bus while its hook is still flashing it.
        record = claims.make_record(claim, requests, self._catalog())
        if taken := self._other_api.among(record.entries(admin_access=False)):
            raise KubeplugError(
                f"a pod holds device {taken[0].name!r} through the device plugin API, as {taken[0].device.resource}; "
                "delete this pod, so that its claim gets another device, or end that one"
            )
        if any(map(self._calls.is_running, claims.lock_keys(claim.uid, record))):
            self._refuse_double_booking(record)  # Rather than wait for the holder's hook to end, and refuse then.
        return record

    def _refuse_double_booking(self, record: Record) -> None:
        claims.refuse_double_booking(record, self._checkpoint.records())

    def _require_set_up(self) -> None:
        """A hook of a driver that is not set up could seem to succeed, and leave a device unwiped."""
        if not self._inventory.is_set_up and any(has_hook(self._driver, hook) for hook in ("prepare", "release")):
            raise KubeplugError(self._inventory.snapshot.value.failure or "the driver is not set up yet")

    async def _run_prepare(self, record: Record) -> None:
        uid = record.claim.uid
        parameters = {r.name: read_parameters(self._driver, r) for r in record.requests if not r.admin_access}
        async with keys_locked(self._lock_file, claims.lock_keys(uid, record)):
            if self._checkpoint.prepared(uid):
                return
            self._require_set_up()
            async with AsyncExitStack() as stack:
                if record.counter_sets:  # Overlapping devices have different locks.
                    await stack.enter_async_context(keys_locked(self._lock_file, [_COUNTERS_KEY]))
                self._refuse_double_booking(record)
                if (stored := self._checkpoint.record(uid)) is None:
                    self._checkpoint.remove_outcome(uid)
                if stored != record:
                    # After a power cut, only a release needs the record: the kubelet prepares its pods again.
                    await self._checkpoint.save_record(record, durable=has_hook(self._driver, "release"))
            outcome = self._checkpoint.outcome(uid)
            for request in record.requests:
                if request.name not in outcome.edits:
                    grant = claims.make_grant(record, request, parameters.get(request.name))
                    edits = await self._edits(request, grant)
                    outcome = replace(outcome, edits=outcome.edits | {request.name: edits})
                    self._checkpoint.save_outcome(uid, outcome)
                    counters.ALLOCATIONS.update({device.resource for device in grant.devices})

    async def _edits(self, request: Request, grant: Grant) -> Edits:
        if request.admin_access:
            return grant.edits | _ADMIN_EDITS
        if not has_hook(self._driver, "prepare"):
            return grant.edits
        self._require_set_up()
        edits: Edits = await call_hook(self._driver.prepare, grant, name="prepare")
        if problem := edits_problem(edits) or uncarried_edit(edits):
            raise KubeplugError(f"prepare returned something unusable: {problem}")
        return edits

    async def _run_release(self, claim: Claim, keys: Sequence[tuple[str, str]], *, only_unused: bool = False) -> bool:
        """False if a prepare has come between the choice of `keys` and now."""
        uid = claim.uid
        async with keys_locked(self._lock_file, keys):
            record = self._checkpoint.record(uid)
            if not set(claims.lock_keys(uid, record)) <= set(keys):
                return False
            if only_unused and self._checkpoint.outcome(uid).edits:
                return False
            self._checkpoint.remove_outcome(uid)  # First, so that a half-released claim is never replayed.
            self._specs.remove(claim)
            if record and has_hook(self._driver, "release"):
                await self._release(record)
            await self._checkpoint.remove_record(uid)
        return True

    async def _release(self, record: Record) -> None:
        failures = []
        for request in reversed(record.requests):
            if not request.admin_access:
                self._require_set_up()
                try:
                    parameters = read_parameters(self._driver, request)
                except KubeplugError as error:  # A newer driver must still let the pod end.
                    self._specs.warn(record.claim, f"releasing it without its parameters: {error}")
                    parameters = None
                try:
                    await call_hook(
                        self._driver.release, claims.make_grant(record, request, parameters), name="release"
                    )
                except KubeplugError as error:
                    failures.append(error)
        if failures:
            raise failures[0]
