"""Knows which devices pods hold through the device plugin API, whose grants the scheduler cannot see."""

import asyncio
import logging
import os
from collections.abc import Iterable, Mapping, Set
from functools import partial

from kubeplug.plugin.dra.pool import Entry
from kubeplug.plugin.holdings.podresources import Holdings, read_holdings
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.latest import Latest
from kubeplug.system.ratelimit import SingleFlight
from kubeplug.wire.methods import KUBELET_SOCKET
from kubeplug.wire.rpc import RpcError, Status

log = logging.getLogger(__name__)

_SETTLING = 30.0
_KUBELET_CHECKPOINT = "kubelet_internal_checkpoint"


class OtherApi:
    def __init__(self, paths: KubeletPaths) -> None:
        self.held: Latest[Mapping[str, Set[str]]] = Latest({})
        """Replica IDs by resource. While the kubelet is away, its last answer stands."""
        self.kubelet_lost = False
        """It has answered before, and does not now."""
        self._socket = paths.pod_resources_socket
        self._directory = paths.plugin_directory
        self._no_grants_yet = False
        self._answered = False
        self._warned = False
        self._settled_at = 0.0
        self._refresh_for_all = SingleFlight(partial(self.refresh, kubelet_is_up=True))

    def among(self, entries: Iterable[Entry]) -> list[Entry]:
        held = self.held.value
        return [entry for entry in entries if entry.replica_id in held.get(entry.device.resource, ())] if held else []

    def kubelet_restarted(self) -> None:
        """It answers before it has read its pods, so for a while nothing counts as given back."""
        self._settled_at = asyncio.get_running_loop().time() + _SETTLING

    async def refresh_for_prepare(self) -> None:
        """Asking costs milliseconds, which a node that has never had a device plugin is spared."""
        if not (self._no_grants_yet and self._never_granted()):
            await self._refresh_for_all()

    def _never_granted(self) -> bool:
        """The kubelet checkpoints every grant beside its socket. False if we cannot see that directory."""
        try:
            names = os.listdir(self._directory)
        except OSError:
            return False
        return KUBELET_SOCKET in names and _KUBELET_CHECKPOINT not in names

    async def refresh(self, *, kubelet_is_up: bool = False) -> None:
        try:
            holdings = await read_holdings(self._socket)
        except RpcError as error:
            self.kubelet_lost = self._answered and error.status is Status.UNAVAILABLE
            if kubelet_is_up and not self._answered and not self._warned:
                self._warned = True
                log.warning(
                    "cannot tell which devices pods hold through a device plugin (%s); make %s visible to kubeplug",
                    error,
                    self._socket.parent,
                )
        else:
            if self.kubelet_lost:
                self.kubelet_restarted()
            if asyncio.get_running_loop().time() < self._settled_at:
                holdings |= Holdings(self.held.value, {})
            self.held.set(holdings.replicas)
            self._answered, self.kubelet_lost = True, False
            self._no_grants_yet = not self.held.value
