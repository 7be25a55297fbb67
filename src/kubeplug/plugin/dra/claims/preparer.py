"""Prepares and unprepares claims. Each step is on disk before the next, so any process can carry on."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from kubeplug.cluster import api
from kubeplug.cluster.api import Cluster, Object
from kubeplug.driver import Api, Driver, has_hook
from kubeplug.errors import KubeplugError, describe
from kubeplug.model.edits import Edits
from kubeplug.model.grant import Claim, Grant, Prepared
from kubeplug.plugin import counters
from kubeplug.plugin.context import PluginContext
from kubeplug.plugin.dra.claims import allocation, merging
from kubeplug.plugin.dra.claims.cdi import CdiDirectory, PreparedDevice
from kubeplug.plugin.dra.claims.checkpoint import Checkpoint
from kubeplug.plugin.dra.claims.checkpoint_format import (
    AllocatedRequest,
    ClaimRecord,
    PrepareResult,
    StoredEdits,
    recast,
)
from kubeplug.plugin.dra.claims.conflicts import StillHeld, refuse_double_booking
from kubeplug.plugin.dra.claims.parameters import read_parameters
from kubeplug.plugin.dra.claims.state import GrantStore
from kubeplug.plugin.dra.declared import resources_of_classes
from kubeplug.plugin.dra.pool import Catalog, PoolDevice
from kubeplug.plugin.holdings.account import DeviceWithheld
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.inventory.prepared import BadResult
from kubeplug.plugin.logs import DriverLog, claim_text
from kubeplug.system.latest import Latest
from kubeplug.system.locks import keys_locked
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import background

log = logging.getLogger(__name__)

T = TypeVar("T")
_LockKey = tuple[str, str]

_ADMIN_EDITS = Edits(env={"DRA_ADMIN_ACCESS": "true"})
_COUNTERS_KEY = "counters", ""
_MOST_PODS_TRIED = 4


@dataclass(frozen=True)
class PreparedClaim:
    claim: Claim
    body: Object
    """The ResourceClaim. It is empty while the API server is away."""
    devices: list[PreparedDevice]
    seen_before: bool

    @property
    def pods(self) -> list[Object]:
        return allocation.consumers(self.body)


class _NotPrepared(Exception):
    """The claim seemed to be prepared, so its devices were not locked."""


class _Overtaken(Exception):
    """A device became other hardware before the record was stored, so another claim may have taken what that names."""


class _AllocatedAnew(Exception):
    """The checkpoint has another allocation of this claim, whose end we have missed."""


def _lock_keys(claim: Claim, entries: Iterable[PoolDevice] = ()) -> list[_LockKey]:
    """Returns what a call for the claim must have to itself."""
    return [("claim", claim.uid), *dict.fromkeys((entry.device.resource, entry.device.id) for entry in entries)]


class Preparer:
    def __init__(
        self,
        inventory: Inventory,
        checkpoint: Checkpoint,
        catalog: Callable[[], Catalog],
        context: PluginContext,
        cluster: Cluster,
        node: str,
    ) -> None:
        name, paths = checkpoint.driver, context.paths
        self.checkpoint = checkpoint
        self.cdi = CdiDirectory(paths.cdi_directory, name, inventory.driver.host_root)
        self.is_retired = False
        """Whether the config no longer has the driver, so that it takes no new claims."""
        self.asked_for: set[str] = set()
        """The UIDs of the claims that the kubelet has yet to unprepare, even if their prepare failed."""
        self.status_due: Latest[Mapping[Claim, object]] = Latest({})
        """The claims whose status on the API server may differ from the checkpoint's."""
        self._grants = GrantStore(checkpoint, paths.claim_grants_directory(name))
        self._inventory = inventory
        self._catalog = catalog
        self._context = context
        self._cluster = cluster
        self._node = node
        self._lock_file = paths.devices_lock(name)
        self._log = DriverLog(log, name)

    @property
    def _driver(self) -> Driver:
        return self._inventory.driver  # A reload replaces it.

    async def prepare(self, claim: Claim) -> PreparedClaim:
        """Fetches the claim, checks it, records it, runs the hooks that it still needs, and writes its CDI spec."""
        checkpoint, uid = self.checkpoint, claim.uid
        self.asked_for.add(uid)

        async with background() as spawn:
            asking = spawn(self._context.pod_resources.refresh_device_plugin_grants())
            body, requests = await self._fetch(claim)
            await asking
        names = [result.name for request in requests if not request.admin_access for result in request.results]
        account = self._context.account

        async def require_free() -> None:
            if table and not self.is_retired:
                await account.require_free(table, [entry.name for entry in wanted], claim)

        async def with_its_devices_locked() -> PreparedClaim:
            # Devices that overlap in their counters have different locks, so they share one until they are recorded.
            has_counters = any(entry.device.counters for entry in wanted)
            async with keys_locked(self._lock_file, [_COUNTERS_KEY]) if has_counters else nullcontext():
                checkpoint.read()
                checkpoint.require_known_format(uid)
                if (stored := checkpoint.record(uid)) and stored.requests != requests:
                    raise _AllocatedAnew
                if not requests:
                    return PreparedClaim(claim, body, [], seen_before=False)
                if stored and checkpoint.is_prepared(uid):
                    devices = await self._write_spec(stored, checkpoint.result(uid))
                    if checkpoint.has_status(uid):  # It may have been allocated the same devices again.
                        self.check_status(claim)
                    return PreparedClaim(claim, body, devices, seen_before=True)
                if keys != all_keys:
                    raise _NotPrepared

                if self.is_retired and not stored:
                    raise KubeplugError("the config no longer serves this driver through DRA; delete the pod")
                record = allocation.make_record(claim, body, requests, catalog, self._inventory)
                if state := self._grants.state(uid):
                    record = replace(record, state=state)
                if stored is None:
                    allocation.require_asked_resources(
                        body, requests, catalog, await resources_of_classes(self._driver)
                    )
                parameters = {r.name: read_parameters(self._driver, r) for r in requests if not r.admin_access}
                self._refuse_double_booking(record)
                await require_free()
                if has_hook(self._driver, "prepare") or has_hook(self._driver, "release"):
                    self._inventory.require_set_up()
                await self._record(record, stored, require_free)

            record, result = await self._run_hooks(record, body, parameters, catalog)
            return PreparedClaim(claim, body, await self._write_spec(record, result), seen_before=stored is not None)

        async def attempt() -> PreparedClaim:
            try:
                return await with_its_devices_locked()
            finally:
                checkpoint.preparing.discard(uid)

        while True:
            catalog = self._catalog()
            wanted = [catalog.entries[name] for name in names if name in catalog.entries]
            all_keys, table = _lock_keys(claim, wanted), account.tables.get((Api.DRA, checkpoint.driver))
            keys = _lock_keys(claim) if checkpoint.is_prepared(uid) else all_keys
            try:
                if not checkpoint.record(uid) and any(map(self._inventory.calls.is_running, keys[1:])):
                    # Refuse now, rather than after the holder's hook has ended.
                    self._refuse_double_booking(allocation.make_record(claim, body, requests, catalog, self._inventory))
                return await self._exclusively("prepare", keys, attempt)
            except (_NotPrepared, _Overtaken):
                continue
            except _AllocatedAnew:
                await self.unprepare(claim)
            except StillHeld as refusal:
                if not any([await self.release_if_forgotten(holder) for holder in refusal.holders]):
                    raise

    async def _record(
        self, record: ClaimRecord, stored: ClaimRecord | None, require_free: Callable[[], Awaitable[None]]
    ) -> None:
        """Stores the claim before any hook runs, and then looks once more whether its hardware is free."""
        checkpoint, uid = self.checkpoint, record.claim.uid
        if stored is None:
            checkpoint.remove_result(uid)
            await self._grants.discard(uid)
        elif checkpoint.result(uid).edits and not allocation.grants_the_same(stored, record):
            await checkpoint.void_result(uid)  # Some requests were prepared on what their devices were then.
        if stored != record:
            # After a power cut, only a release needs the record: the kubelet prepares its pods again.
            outlasts_boot = has_hook(self._driver, "release") and not self._driver.reboot_releases
            await checkpoint.save_record(record, durable=outlasts_boot or bool(record.state))
        try:
            if not allocation.has_present_hardware(record, self._catalog(), self._inventory):
                raise _Overtaken
            checkpoint.preparing.add(uid)
            await require_free()  # Another instance may have granted the hardware in the same moment.
        except (DeviceWithheld, _Overtaken):
            if stored is None:
                await checkpoint.remove_record(uid)
            raise

    async def _run_hooks(
        self, record: ClaimRecord, body: Object, parameters: Mapping[str, object], catalog: Catalog
    ) -> tuple[ClaimRecord, PrepareResult]:
        """Prepares each request that has no stored result yet, and stores that."""
        checkpoint, claim, uid = self.checkpoint, record.claim, record.claim.uid
        result = checkpoint.result(uid)
        for request in (request for request in record.requests if request.name not in result.edits):
            grant = allocation.make_grant(
                record,
                request,
                parameters.get(request.name),
                lambda name: catalog.entries[name].device,
                self._grants.directory_maker(uid, request.name),
            )
            edits = self._metadata_edits(record, request, body)
            if request.admin_access:
                prepared = Prepared(grant.edits | _ADMIN_EDITS)
            else:
                record, prepared = await self._call_prepare(record, request, grant)
            stored_edits = recast(prepared.edits | edits if edits else prepared.edits, StoredEdits)
            result = replace(
                result,
                edits=result.edits | {request.name: stored_edits},
                status=result.status | self._checked_status(claim, request, prepared.status),
            )
            had_status = checkpoint.has_status(uid)
            await checkpoint.save_result(uid, result)
            if had_status or result.status:
                self.check_status(claim)
            counters.ALLOCATIONS.update({device.resource for device in grant.devices})
        return record, result

    async def _call_prepare(
        self, record: ClaimRecord, request: AllocatedRequest, grant: Grant
    ) -> tuple[ClaimRecord, Prepared]:
        """Runs the hook, and stores its state before anything else can fail."""
        try:
            prepared = await self._inventory.prepare(grant, Api.DRA)
        except BadResult as error:
            with suppress(OSError):
                await self._grants.save_state(record, request.name, error.state)
            raise
        return await self._grants.save_state(record, request.name, prepared.state), prepared

    def _metadata_edits(self, record: ClaimRecord, request: AllocatedRequest, body: Object) -> Edits | None:
        if not self._context.device_metadata:
            return None
        from kubeplug.plugin.dra.claims.metadata import write_metadata

        if not body:
            raise KubeplugError("it was unprepared in the meantime, and the API server is away")
        directory = self._grants.claim_directory(record.claim.uid)
        return write_metadata(directory, record, request, body, self.checkpoint.driver)

    def _checked_status(self, claim: Claim, request: AllocatedRequest, status: object) -> dict[str, Object]:
        """Returns the status under its request's name, or nothing. A bad one does not fail the pod."""
        if status is None:
            return {}
        from kubeplug.plugin.dra.claims.status import checked_status

        try:
            return {request.name: checked_status(status)}
        except KubeplugError as error:
            self._warn(claim, f"the status of its request {request.name!r} is left out: {error}")
            return {}

    def check_status(self, claim: Claim) -> None:
        """Has the claim's status brought up to date, in the background."""
        self.status_due.set({**self.status_due.value, claim: object()})

    async def merge_in_containers(
        self, prepared: PreparedClaim, batch: Mapping[Claim, PreparedClaim]
    ) -> list[PreparedDevice]:
        """Checks and joins the edits that meet the claim's in a container, once its whole `batch` is prepared."""
        claim, checkpoint, pods = prepared.claim, self.checkpoint, prepared.pods
        # The batch is one pod's, which is among those that all of its claims are reserved for.
        pods = [pod for pod in pods if all(pod in other.pods for other in batch.values())] or pods
        in_use = {
            record.claim.name: (record, result)
            for record, result in checkpoint.in_use(claim.namespace)
            if record.claim == claim or (record.claim.name != claim.name and (len(pods) == 1 or record.claim in batch))
        }
        if claim.name not in in_use or (not pods and checkpoint.result(claim.uid).joined):
            return prepared.devices
        if not (names := merging.overlapping(claim.name, {name: result for name, (_, result) in in_use.items()})):
            return prepared.devices

        def pod_claim(record: ClaimRecord, result: PrepareResult) -> merging.PodClaim:
            if (now := batch.get(record.claim)) and len(now.pods) == 1:
                return merging.PodClaim(record, result, is_open=True, is_private=allocation.is_private(now.body))
            return merging.PodClaim(record, result)

        claims = {name: pod_claim(*in_use[name]) for name in names}
        candidates = pods[:_MOST_PODS_TRIED] or [{}]
        for reference in candidates:
            pod = await self._get_pod(claim, reference["name"]) if reference else None
            merge = merging.ContainerMerge(claims, merging.uses_by_container(pod) if pod else [])
            try:
                result = merge.result_for(claim.name)
                break
            except KubeplugError as conflict:
                if reference is candidates[-1]:  # Otherwise the batch may be a sound pod's.
                    raise
                self._warn(claim, f"in the pod {reference['name']}, {conflict}")
        if unjoined := merge.unjoined(claim.name):
            fix = "where a variable grants access, do not use both in one container"
            self._warn(claim, f"its variables cannot be joined with those of the shared claim {unjoined[0]}; {fix}")
        if result.has_conflict and not pod:
            self._warn(claim, "the edits of its requests conflict, so a container that uses all of them will not start")
        if result == claims[claim.name].result:
            return prepared.devices

        async def rewrite() -> list[PreparedDevice]:
            checkpoint.read()
            if not checkpoint.is_prepared(claim.uid):
                raise KubeplugError("it was unprepared in the meantime")
            await checkpoint.save_result(claim.uid, result)
            return await self._write_spec(in_use[claim.name][0], result)

        return await self._exclusively("merge", _lock_keys(claim), rewrite)

    async def unprepare(self, claim: Claim) -> None:
        """Removes the claim's CDI spec, runs `release` for each request, and then removes its record."""
        try:
            while not await self._try_unprepare(claim):
                pass
        except OSError:
            # The disk that kept it from being prepared must not also keep its pod from ending.
            self.checkpoint.read()
            if self.checkpoint.record(claim.uid):
                raise
        await self._discard(claim.uid, is_unprepared=True)
        self.asked_for.discard(claim.uid)

    async def remove_leftovers(self) -> None:
        """Removes the directories that a crash, an older release or a failure to remove them has left."""
        for uid in self._grants.leftovers():
            await self._discard(uid)

    async def _discard(self, uid: str, *, is_unprepared: bool = False) -> None:
        """Removes a claim's directory. That may take long, so its devices are not locked meanwhile."""

        async def discard() -> None:
            self.checkpoint.read()
            await self._grants.discard(uid, is_unprepared=is_unprepared)

        if self._grants.has_directory(uid):
            with suppress(OSError):  # It is a leftover then.
                await self._exclusively("discard", [("claim", uid)], discard)

    async def update_record(self, record: ClaimRecord, new: ClaimRecord, result: PrepareResult) -> None:
        """Stores what has become of a prepared claim's devices, unless the claim has changed meanwhile."""

        async def store() -> None:
            self.checkpoint.read()
            if self.checkpoint.record(uid) == record and self.checkpoint.is_prepared(uid):
                await self.checkpoint.save_result(
                    uid, replace(self.checkpoint.result(uid), edits=result.edits, moved_at=result.moved_at)
                )
                if new != record:
                    await self.checkpoint.save_record(new, durable=has_hook(self._driver, "release"))

        uid = record.claim.uid
        await self._exclusively("follow", _lock_keys(record.claim), store)

    async def _write_spec(self, record: ClaimRecord, result: PrepareResult) -> list[PreparedDevice]:
        return self.cdi.write_spec(record, result, await self.cdi.look_up(result))

    async def _exclusively(self, verb: str, keys: Sequence[_LockKey], work: Callable[[], Awaitable[T]]) -> T:
        """Runs `work` with `keys` locked against this instance and any other. It runs on if the caller gives up.

        A caller that finds an earlier one's call running shares its failure. After its success, it runs its own.
        """
        results: list[T] = []

        async def locked() -> None:
            async with keys_locked(self._lock_file, keys):
                results.append(await work())

        while not results:
            await self._inventory.calls.run((verb, keys[0]), keys, locked)
        return results[0]

    async def _fetch(self, claim: Claim) -> tuple[Object, list[AllocatedRequest]]:
        """Returns the claim and our part of its allocation. While the server is away, the checkpoint may answer."""
        clock, backoff = asyncio.get_running_loop().time, Backoff(0.05, 1.0)
        deadline = clock() + self._context.timers.api_outage
        while True:
            try:
                body = await self._cluster.get(api.RESOURCE_CLAIMS, claim.name, namespace=claim.namespace)
                return body, allocation.read_allocation(body, claim, self.checkpoint.driver, self._node)
            except api.Unavailable:
                self.checkpoint.read()
                if (record := self.checkpoint.record(claim.uid)) and self.checkpoint.is_prepared(claim.uid):
                    return {}, record.requests
                if clock() > deadline:
                    raise
            await asyncio.sleep(backoff.next())

    def _refuse_double_booking(self, record: ClaimRecord) -> None:
        if problem := self.checkpoint.unknown_holdings:
            raise KubeplugError(problem)
        refuse_double_booking(record, self.checkpoint.records())

    async def _get_pod(self, claim: Claim, name: str) -> Object | None:
        try:
            return await self._cluster.get(api.PODS, name, namespace=claim.namespace)
        except api.Forbidden as error:
            self._warn(claim, f"a container that names several requests may see only one's variables: {error}")
        except api.NotFound:
            pass
        return None

    async def release_if_forgotten(self, claim: Claim) -> bool:
        """Releases a claim that a kubelet has forgotten, by a reset or a lost checkpoint. Says whether it is gone.

        Only a claim with no result in this boot can be in no container, whatever the API server says.
        """
        self.checkpoint.read()
        if not (record := self.checkpoint.record(claim.uid)):
            return True
        if self.checkpoint.result(claim.uid).edits or self._inventory.calls.is_running(("claim", claim.uid)):
            return False
        try:
            body = await self._cluster.get(api.RESOURCE_CLAIMS, claim.name, namespace=claim.namespace)
            if allocation.is_allocated_as(body, record, self.checkpoint.driver, self._node):
                return False
        except api.ApiError as error:
            if not isinstance(error, api.NotFound):
                return False
        self._warn(claim, "releasing it, as it is no longer allocated and the kubelet has not unprepared it")
        is_gone = await self._try_unprepare(claim, only_unused=True)
        await self._discard(claim.uid)
        return is_gone

    async def _try_unprepare(self, claim: Claim, *, only_unused: bool = False) -> bool:
        """Returns False, with nothing done, if the record turns out to have devices that were not locked."""
        checkpoint, uid = self.checkpoint, claim.uid

        def needed_keys() -> list[_LockKey]:
            return _lock_keys(claim, record.entries(admin_access=False) if (record := checkpoint.record(uid)) else ())

        keys = needed_keys()

        async def with_its_devices_locked() -> bool:
            checkpoint.read()
            checkpoint.require_known_format(uid)
            if not set(needed_keys()) <= set(keys) or (only_unused and checkpoint.result(uid).edits):
                return False
            extra_entries = checkpoint.result(uid).extra_entries.keys()
            had_status = checkpoint.has_status(uid)
            record = checkpoint.record(uid) if has_hook(self._driver, "release") else None
            takers = self._takers(record) if record else {}
            checkpoint.remove_result(uid)  # First, so that a half-released claim is never replayed.
            if record and not takers:
                await checkpoint.mark_releasing(uid)
            if had_status:
                self.check_status(claim)
            await self._remove_from_specs(claim, extra_entries - checkpoint.extra_entries())
            if record:
                await self._release(replace(record, state=self._grants.state(uid)), takers)
                checkpoint.remove_result(uid)
            await checkpoint.remove_record(uid)
            self._grants.forget_state(uid)
            return True

        return await self._exclusively("reclaim" if only_unused else "release", keys, with_its_devices_locked)

    def _takers(self, record: ClaimRecord) -> dict[str, str]:
        """Returns, by device name, who has got its hardware under another ID while the claim was not in use."""
        holdings = () if self.checkpoint.is_in_use(record) else self.checkpoint.holdings_of(record)
        return {each.id: taker.holder for each in holdings if (taker := self._context.account.taker_of(each))}

    async def _release(self, record: ClaimRecord, takers: Mapping[str, str]) -> None:
        """Calls `release` for each request, last first. Raises with all of the failures."""
        failures = []
        for request in (request for request in reversed(record.requests) if not request.admin_access):
            if taker := next((takers[result.name] for result in request.results if result.name in takers), None):
                self._warn(
                    record.claim, f"its request {request.name!r} gets no release, as {taker} now has its hardware"
                )
                continue
            try:
                parameters = read_parameters(self._driver, request)
            except KubeplugError as error:  # A newer driver must still let the pod end.
                self._warn(record.claim, f"releasing it without its parameters: {error}")
                parameters = None
            try:
                directory = self._grants.directory_maker(record.claim.uid, request.name)
                grant = allocation.make_grant(record, request, parameters, record.restored_device, directory)
                await self._inventory.call_hook("release", grant)
            except KubeplugError as error:
                failures.append(f"request {request.name!r}: {error}" if len(record.requests) > 1 else str(error))
        if failures:
            raise KubeplugError("; ".join(failures))

    async def _remove_from_specs(self, claim: Claim, extra_entries: Set[str]) -> None:
        """Removes the claim's spec, and its devices from others' variables. A failure must not keep its pod."""
        try:
            self.cdi.remove(claim.uid, extra_entries)
        except OSError as error:
            self._warn(claim, f"cannot remove its CDI spec: {describe(error)}")
        in_use = self.checkpoint.in_use(claim.namespace)
        joiners = [(record, result) for record, result in in_use if result.joined]
        granted = merging.listed_items(result for _, result in in_use) if joiners else set()
        for record, result in joiners:
            try:
                if (narrowed := merging.still_granted(result, granted)) != result:
                    self.checkpoint.require_known_format(record.claim.uid)
                    if self.checkpoint.result(record.claim.uid) == result:  # It is not locked.
                        await self.checkpoint.save_result(record.claim.uid, narrowed)
                        nodes = await self.cdi.look_up(narrowed)
                        if self.checkpoint.result(record.claim.uid) == narrowed:
                            self.cdi.write_spec(record, narrowed, nodes)
            except Exception as error:
                self._warn(
                    claim, f"cannot take its devices out of {claim_text(record.claim)}'s variables: {describe(error)}"
                )

    def _warn(self, claim: Claim, text: str) -> None:
        self._log.of_claim(logging.WARNING, claim, text)
