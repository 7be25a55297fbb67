"""Keeps a repeated prepare from freezing its pod's status on Kubernetes 1.34 and 1.35.

Those kubelets add each reply's devices to the ones that they have. With ResourceHealthStatus on, the status then
lists a device twice, and the API server refuses every update of it. Repeats follow each reboot, and come from pods
that start together with one claim. So these kubelets are told only of devices that PodResources does not yet show.
"""

import asyncio
import math
from collections.abc import Set
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from kubeplug.cluster.api import Cluster
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.grant import Claim
from kubeplug.plugin.dra.claims.cdi import PreparedDevice
from kubeplug.plugin.dra.own_node import kubelet_release
from kubeplug.system.ratelimit import Backoff, SingleFlight
from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import podresources_pb2 as pb
from kubeplug.wire.rpc import RpcError, Status

_AFFECTED = (1, 34), (1, 35)  # 1.36 merges the entries. 1.37 replaces its list, so it needs all of them.
_NODE_PATIENCE = 1.0
_REPLY_PATIENCE = 2.0
_MEMORY = 60.0


class Repeats:
    def __init__(self, cluster: Cluster, node: str, pod_resources: Path) -> None:
        self._cluster = cluster
        self._node = node
        self._pod_resources = pod_resources
        self._release: tuple[int, int] | None = None
        self._answered_at: dict[str, float] = {}
        """Oldest first."""
        # After a reboot every claim comes at once, and the kubelet answers only 100 times a second.
        self._is_affected = SingleFlight(self._ask_if_affected)
        self._known_by_claim = SingleFlight(self._read_pod_resources)

    async def news(self, claim: Claim, devices: list[PreparedDevice], *, seen_before: bool) -> list[PreparedDevice]:
        """Those of `devices` that the reply should have."""
        if (seen_before or claim.uid in self._answered_at) and await self._is_affected():
            known = await self._known(claim, devices[0].cdi_ids[0])
            devices = [device for device in devices if not set(device.cdi_ids) <= known]
        if devices:
            now = asyncio.get_running_loop().time()
            for uid in [claim.uid, *takewhile(lambda uid: now - self._answered_at[uid] > _MEMORY, self._answered_at)]:
                self._answered_at.pop(uid, None)
            self._answered_at[claim.uid] = now
        return devices

    async def _ask_if_affected(self) -> bool:
        with suppress(KubeplugError, TimeoutError):
            async with asyncio.timeout(_NODE_PATIENCE):
                self._release = await kubelet_release(self._cluster, self._node)
        return self._release in _AFFECTED

    async def _known(self, claim: Claim, first_id: str) -> Set[str]:
        """The CDI IDs that the kubelet has for the claim, once a reply that is on its way has arrived."""
        clock, backoff = asyncio.get_running_loop().time, Backoff(0.01, 0.2)
        with suppress(TimeoutError, ConfigError):
            async with asyncio.timeout(_REPLY_PATIENCE):
                while True:
                    try:
                        ids = (await self._known_by_claim()).get((claim.namespace, claim.name))
                    except RpcError as error:
                        if error.status is not Status.RESOURCE_EXHAUSTED:
                            break
                    else:
                        on_its_way = clock() - self._answered_at.get(claim.uid, -math.inf) < _REPLY_PATIENCE
                        if ids is None or first_id in ids or not on_its_way:
                            return ids or set()
                    await asyncio.sleep(backoff.next())
        return set()

    async def _read_pod_resources(self) -> dict[tuple[str, str], set[str]]:
        """CDI IDs by namespace and claim. A claim that no container uses is missing, and is in no pod's status."""
        async with dial(self._pod_resources) as kubelet:
            pods = (await kubelet.call(methods.LIST_POD_RESOURCES, pb.Empty())).pods
        known: dict[tuple[str, str], set[str]] = {}
        for use in (use for pod in pods for container in pod.containers for use in container.dynamic_resources):
            ids = known.setdefault((use.claim_namespace, use.claim_name), set())
            ids.update(cdi.name for held in use.claim_resources for cdi in held.cdi_devices)
        return known
