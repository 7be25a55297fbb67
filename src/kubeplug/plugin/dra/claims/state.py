"""Keeps what `prepare` leaves for `release`: its state, and its directory."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kubeplug.errors import KubeplugError
from kubeplug.model.dra_names import dns_label
from kubeplug.plugin.directories import make_grant_directory, remove_tree
from kubeplug.plugin.dra.claims.checkpoint import Checkpoint
from kubeplug.plugin.dra.claims.checkpoint_format import ClaimRecord
from kubeplug.system.containment import contained
from kubeplug.system.files import list_directory


class GrantStore:
    """Call what changes a claim's state or directory with that claim locked."""

    def __init__(self, checkpoint: Checkpoint, directory: Path) -> None:
        self._checkpoint = checkpoint
        self._directory = directory
        self._unsaved: dict[str, tuple[ClaimRecord | None, dict[str, Any]]] = {}
        """By UID: state that the disk has refused, with the record that it is newer than."""

    def state(self, uid: str) -> dict[str, Any]:
        """Returns the claim's newest state, by request."""
        record = self._checkpoint.record(uid)
        if uid in self._unsaved and self._unsaved[uid][0] == record:
            return self._unsaved[uid][1]
        self.forget_state(uid)
        return record.state if record else {}

    async def save_state(self, record: ClaimRecord, request: str, state: Any) -> ClaimRecord:
        """Returns the record with the state, once that is on disk. None leaves an earlier state in place."""
        if state is None:
            return record
        uid, new = record.claim.uid, replace(record, state=record.state | {request: state})
        self._unsaved[uid] = self._checkpoint.record(uid), new.state
        await self._checkpoint.save_record(new, durable=True)
        self.forget_state(uid)
        return new

    def forget_state(self, uid: str) -> None:
        """Drops what only this process has of it."""
        self._unsaved.pop(uid, None)

    def claim_directory(self, uid: str) -> Path:
        return self._directory / dns_label(uid)

    def directory_maker(self, uid: str, request: str) -> Callable[[], Path]:
        return partial(make_grant_directory, self._directory, dns_label(uid), dns_label(request))

    def has_directory(self, uid: str) -> bool:
        return os.path.lexists(self.claim_directory(uid))

    def leftovers(self) -> list[str]:
        """Returns the UIDs of the directories that may have outlived their claims."""
        return [uid for uid in list_directory(self._directory) if not self._checkpoint.record(uid)]

    async def discard(self, uid: str, *, is_unprepared: bool = False) -> None:
        """Removes the directory of a claim that has no record. A failure is only logged, as it must not keep a pod.

        A pod may run on with a record that was damaged, so then only its unprepare counts.
        """
        if self._checkpoint.record(uid):
            return
        if self.has_directory(uid) and (is_unprepared or not self._checkpoint.has_trace_of(uid)):
            with contained(f"{self._checkpoint.driver}: removing {self.claim_directory(uid)}"):
                try:
                    await remove_tree(self.claim_directory(uid))
                except OSError as error:
                    fix = "unmount what is mounted in it; another user's files need the capability DAC_OVERRIDE"
                    raise KubeplugError(f"{error.strerror}, and we keep trying; {fix}") from error
