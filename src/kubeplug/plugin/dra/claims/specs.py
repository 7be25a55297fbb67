"""Keeps the CDI specs in step with the checkpoint."""

import logging
from collections.abc import Sequence

from msgspec.structs import replace

from kubeplug.cluster import api
from kubeplug.cluster.api import Cluster, Object
from kubeplug.errors import KubeplugError, describe
from kubeplug.model.grant import Claim
from kubeplug.plugin.dra.claims import merging as variables
from kubeplug.plugin.dra.claims.cdi import CdiDirectory, PreparedDevice
from kubeplug.plugin.dra.claims.checkpoint import Checkpoint
from kubeplug.plugin.dra.claims.checkpoint_format import Outcome, Record
from kubeplug.plugin.logs import DriverLog

log = logging.getLogger(__name__)


class Specs:
    def __init__(self, driver: str, cluster: Cluster, checkpoint: Checkpoint, cdi: CdiDirectory) -> None:
        self._log = DriverLog(log, driver)
        self._cluster = cluster
        self._checkpoint = checkpoint
        self._cdi = cdi
        self._unrestored: set[str] = set()

    async def write(self, claim: Claim, pods: Sequence[Object]) -> list[PreparedDevice]:
        if prepared := self._checkpoint.prepared(claim.uid):
            joined = await self._joined_variables(*prepared, pods)
            prepared = self._checkpoint.prepared(claim.uid)
        if not prepared:
            raise KubeplugError("it was unprepared in the meantime")
        record, outcome = prepared
        if pods or not outcome.joined:
            outcome = replace(outcome, joined=joined)
        if outcome != prepared[1]:
            self._checkpoint.save_outcome(claim.uid, outcome)
        return self._cdi.write(record, outcome)

    def restore(self, records: Sequence[Record], *, only_missing: bool = False) -> None:
        """A container that restarts needs its spec, and the kubelet does not prepare again for that."""
        warned, self._unrestored = self._unrestored, set()
        for claim in (record.claim for record in records):
            try:
                if not (only_missing and self._cdi.has(claim.uid)) and (found := self._checkpoint.prepared(claim.uid)):
                    self._cdi.write(*found)
                    if not self._checkpoint.prepared(claim.uid):  # Another instance has just unprepared it.
                        self._cdi.remove(claim.uid)
            except (KubeplugError, OSError) as error:
                self._unrestored.add(claim.uid)
                if claim.uid not in warned:
                    self.warn(claim, f"cannot restore its CDI spec: {describe(error)}")

    def remove(self, claim: Claim) -> None:
        """For a claim whose outcome is gone. Nothing names its spec again, so a failure must not keep its pod."""
        try:
            self._cdi.remove(claim.uid)
        except OSError as error:
            self.warn(claim, f"cannot remove its CDI spec: {describe(error)}")
        try:
            self._unjoin(claim.namespace)
        except (KubeplugError, OSError) as error:
            self.warn(claim, f"cannot take its devices out of other claims' variables: {describe(error)}")

    def warn(self, claim: Claim, text: str) -> None:
        self._log.of_claim(logging.WARNING, claim, text)

    def _unjoin(self, namespace: str) -> None:
        """A shared claim outlives the pod whose other devices it lists, and those go to somebody else."""
        outcomes = self._checkpoint.outcomes(namespace)
        if not (joiners := [(record, outcome) for record, outcome in outcomes if outcome.joined]):
            return
        granted = variables.items_of(edits.env for _, outcome in outcomes for edits in outcome.edits.values())
        for record, outcome in joiners:
            if (joined := variables.still_granted(outcome.joined, granted)) != outcome.joined:
                narrowed = replace(outcome, joined=joined)
                self._checkpoint.save_outcome(record.claim.uid, narrowed)
                self._cdi.write(record, narrowed)

    async def _joined_variables(
        self, record: Record, outcome: Outcome, pods: Sequence[Object]
    ) -> dict[str, dict[str, str]]:
        claim = record.claim
        others = self._checkpoint.outcomes(claim.namespace) if len(pods) == 1 else ()  # A shared claim stays its own.
        names = {name for edits in outcome.edits.values() for name in edits.env}
        outcomes = {
            other.claim.name: found
            for other, found in others
            for edits in found.edits.values()
            if not names.isdisjoint(edits.env)
        } | {claim.name: outcome}
        envs = {name: {key: edits.env for key, edits in found.edits.items()} for name, found in outcomes.items()}
        if not variables.may_clash(claim.name, envs):
            return {}
        containers = []
        try:
            for pod in pods[:1]:
                body = await self._cluster.get(api.PODS, pod["name"], namespace=claim.namespace)
                containers += variables.uses_by_container(body)
        except api.NotFound:
            pass
        except api.Forbidden as error:
            self.warn(claim, f"a container that names several requests may see only one's variables: {error}")
        return variables.joined_variables(claim.name, envs, containers, only_pod=len(pods) == 1)
