"""Keeps each prepared claim's CDI spec true, so that a container which restarts gets its devices' present nodes.

The kubelet does not prepare again for a restart, but the runtime reads the spec afresh.
"""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from kubeplug.errors import KubeplugError, describe
from kubeplug.model.edits import DeviceNode, Edits
from kubeplug.plugin.dra.claims.checkpoint_format import ClaimRecord, PrepareResult, StoredEdits, recast
from kubeplug.plugin.dra.claims.preparer import Preparer
from kubeplug.plugin.dra.pool import Catalog
from kubeplug.plugin.holdings.account import Account
from kubeplug.plugin.holdings.availability import Holding, not_covered
from kubeplug.plugin.holdings.following import followed_nodes
from kubeplug.plugin.holdings.offers import Offer
from kubeplug.plugin.inventory.inventory import Inventory
from kubeplug.plugin.logs import DriverLog

log = logging.getLogger(__name__)


class SpecKeeper:
    def __init__(
        self, preparer: Preparer, inventory: Inventory, catalog: Callable[[], Catalog], account: Account
    ) -> None:
        self._preparer = preparer
        self._checkpoint = preparer.checkpoint
        self._inventory = inventory
        self._catalog = catalog
        self._account = account
        self._log = DriverLog(log, preparer.checkpoint.driver)
        self._problems: dict[str, str] = {}

    def is_broken(self, uid: str) -> bool:
        return uid in self._problems

    async def restore_missing(self) -> None:
        """Writes the specs that have been deleted. Until the first discovery, nothing more is known."""
        for record in self._checkpoint.records():
            if not self._preparer.cdi.has(record.claim.uid, self._checkpoint.result(record.claim.uid).extra_entries):
                await self._write_spec(record.claim.uid)

    async def follow(self) -> None:
        """Moves the claims to the nodes that their devices have now, and rewrites the specs that this changes."""
        for uid in [record.claim.uid for record in self._checkpoint.records()]:
            if not (record := self._checkpoint.record(uid)) or not self._checkpoint.is_prepared(uid):
                continue
            try:
                self._checkpoint.require_known_format(uid)
                new, result, taken = self._followed(record, self._checkpoint.result(uid))
                if new != record:
                    await self._preparer.update_record(record, new, result)
                if taken:
                    self._preparer.cdi.remove(uid)
                    raise KubeplugError(f"its device is gone, and {taken} is no longer its node")
            except Exception as error:
                self._report(record, error)
                continue
            has_nodes = any(edits.nodes for edits in result.edits.values())  # A link may lead elsewhere by now.
            if has_nodes or not self._preparer.cdi.has(uid, result.extra_entries):
                before, was_broken = self._preparer.cdi.nodes(uid), self.is_broken(uid)
                await self._write_spec(uid)
                if (
                    has_nodes
                    and not self.is_broken(uid)
                    and (was_broken or before not in (None, self._preparer.cdi.nodes(uid)))
                ):
                    self._log.of_claim(
                        logging.INFO, record.claim, "its nodes have changed; a container gets them when it restarts"
                    )
                    with suppress(OSError):
                        await self._preparer.update_record(new, new, replace(result, moved_at=time.time()))
        self._problems = {uid: text for uid, text in self._problems.items() if self._checkpoint.record(uid)}

    def _followed(self, record: ClaimRecord, result: PrepareResult) -> tuple[ClaimRecord, PrepareResult, str | None]:
        """Returns the two with the present nodes, and a node that the claim must no longer get, if there is one."""
        entries, devices, taken = self._catalog().entries, dict(record.devices), None
        moves: dict[tuple[str, str], DeviceNode] = {}
        for holding in self._checkpoint.holdings_of(record):
            entry, stored = entries.get(holding.id), record.devices[holding.id]
            offer = Offer(entry.device, self._inventory) if entry and entry.device.id == holding.device else None
            paths, following = [path for path, _ in holding.nodes], self._account.following
            if not (offer := following.destination(holding, offer, paths) if holding.hardware else offer):
                if not holding.hardware and self._account.is_settled() and (known := following.traced(holding)):
                    devices[holding.id] = replace(stored, hardware=list(known.hardware))
                taken = taken or next((path for path in paths if following.is_lost(holding, path)), None)
                continue
            hardware = [*stored.hardware, *not_covered(offer.hardware, stored.hardware)]
            if moved := _moves(holding, offer):
                moves |= moved
                edits = recast(
                    dataclasses.replace(stored.restored.edits, nodes=_moved(stored.restored.edits, moved)), StoredEdits
                )
                stored = replace(stored, device=replace(stored.device, edits=edits))
            devices[holding.id] = stored if hardware == stored.hardware else replace(stored, hardware=hardware)
        if moves:
            restored = result.restored.items()
            edits_by_request = {
                name: dataclasses.replace(edits, nodes=_moved(edits, moves)) for name, edits in restored
            }
            result = replace(result, edits={name: recast(each, StoredEdits) for name, each in edits_by_request.items()})
        return replace(record, devices=devices), result, taken

    async def _write_spec(self, uid: str) -> None:
        checkpoint, cdi = self._checkpoint, self._preparer.cdi
        if not (record := checkpoint.record(uid)) or not checkpoint.is_prepared(uid):
            return
        try:
            checkpoint.require_known_format(uid)
            try:
                nodes = await cdi.look_up(result := checkpoint.result(uid))
                if checkpoint.result(uid) != result:  # A call has changed the claim meanwhile, and its spec too.
                    return
                cdi.write_spec(record, result, nodes)
            except KubeplugError:
                cdi.remove(uid)  # The node that it names may go to another device.
                raise
            checkpoint.read()
            if not checkpoint.is_prepared(uid):  # Another instance has just unprepared it.
                cdi.remove(uid)
            self._problems.pop(uid, None)
        except Exception as error:
            self._report(record, error)

    def _report(self, record: ClaimRecord, error: Exception) -> None:
        if self._problems.get(record.claim.uid) != (problem := describe(error)):
            self._problems[record.claim.uid] = problem
            self._log.of_claim(logging.WARNING, record.claim, f"cannot restore its CDI spec: {problem}")
            log.debug("following a claim raised", exc_info=error)


def _moves(holding: Holding, offer: Offer) -> dict[tuple[str, str], DeviceNode]:
    """Returns the present node for each granted one, by host and container path, that is elsewhere on the host."""
    pairs = zip(holding.nodes, followed_nodes(holding.nodes, offer), strict=True)
    return {old: new for old, new in pairs if new and old[0] != new.host_path}


def _moved(edits: Edits, moves: Mapping[tuple[str, str], DeviceNode]) -> list[DeviceNode]:
    """Moves the nodes, with the access that was granted. A container path that `prepare` chose stays."""
    by_host_path = {old[0]: (old[1], new) for old, new in moves.items()}
    nodes = []
    for node in edits.nodes:
        old_path, new = by_host_path.get(node.host_path, ("", node))
        container_path = new.container_path if node.container_path == old_path else node.container_path
        nodes.append(dataclasses.replace(node, host_path=new.host_path, container_path=container_path))
    return nodes
