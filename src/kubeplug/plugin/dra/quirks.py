"""The DRA manager's quirks that we work around, with the kubelet releases that have them.

Sources are under pkg/kubelet/cm/dra in kubernetes/kubernetes.

A repeated prepare (1.34 and 1.35; `prepareResources` in manager.go). Each reply's devices are added to those that
the kubelet has. With ResourceHealthStatus on, the pod's status then lists a device twice, and the API server refuses
every update of it. Repeats follow each reboot, and come from pods that start together with one claim. 1.36 merges the
entries, and 1.37 replaces its list, so it needs all of them. See `RepeatedPrepares`.

One endpoint for a driver (up to 1.32; plugin/plugins_store.go). The kubelet forgets the driver when either of two
instances ends, so there the second registers only once the first has gone. See `keeps_two_endpoints`.

Health after a hand-over (from 1.34; `HandleWatchResourcesStream` in manager.go). The end of any instance's stream
clears the driver's health, and so does dropping that instance. See `resend_health_after_hand_over`.

Slices at start (all releases; `wipeResourceSlices` in plugin/dra_plugin_manager.go). A starting kubelet deletes the
node's slices one by one. The publisher waits for the end of that, and then writes them again.

A pod that comes before its driver (all releases; `prepareResources` in manager.go). Its prepare fails if the driver
is not registered yet, and is repeated only after 60 to 90 s. So the first slices wait for the registration.

The order of a container's claims (all releases; `GetResources` in manager.go). It is that of a Go map, so any claim
may come last. Each must therefore be able to set a joined variable; see `claims.merging`.
"""

import asyncio
import math
import re
from collections.abc import Callable, Set
from contextlib import suppress
from itertools import takewhile

from kubeplug.cluster.api import Cluster, get_node
from kubeplug.errors import KubeplugError
from kubeplug.model.grant import Claim
from kubeplug.plugin.dra.claims.cdi import PreparedDevice
from kubeplug.plugin.holdings.podresources import PodResources
from kubeplug.system.ratelimit import Backoff, SingleFlight
from kubeplug.system.tasks import move_on_after
from kubeplug.wire.rpc import RpcError, Status

_LISTS_REPEATS_TWICE = (1, 34), (1, 35)
_FIRST_WITH_TWO_ENDPOINTS = 1, 33
_NODE_TIMEOUT = 1.0
_REPLY_TIMEOUT = 2.0
_REMEMBER_REPLIES_FOR = 60.0


async def _kubelet_release(cluster: Cluster, node: str) -> tuple[int, int] | None:
    """Returns the major and the minor version, or None if the Node does not say."""
    status = (await get_node(cluster, node)).get("status", {})
    match = re.match(r"v?(\d+)\.(\d+)", status.get("nodeInfo", {}).get("kubeletVersion", ""))
    return (int(match[1]), int(match[2])) if match else None


async def keeps_two_endpoints(cluster: Cluster, node: str) -> bool:
    """Whether two instances may be registered at once. It asks until the API server answers."""
    backoff = Backoff(0.5, 30.0)
    while True:
        with suppress(KubeplugError):
            return (await _kubelet_release(cluster, node) or (0, 0)) >= _FIRST_WITH_TWO_ENDPOINTS
        await asyncio.sleep(backoff.next())


async def resend_health_after_hand_over(resend: Callable[[], None]) -> None:
    """Calls `resend` a few times, since nothing tells when the kubelet has finished with the other instance."""
    for delay in 0.05, 0.25, 1.0, 1.0:
        await asyncio.sleep(delay)
        resend()


class RepeatedPrepares:
    """Tells a kubelet that would list a device twice only of those that PodResources does not yet show."""

    def __init__(self, cluster: Cluster, node: str, pod_resources: PodResources) -> None:
        self._cluster = cluster
        self._node = node
        self._pod_resources = pod_resources
        self._release: tuple[int, int] | None = None
        self._answered_at: dict[str, float] = {}
        """By claim UID, oldest first."""
        # After a reboot every claim comes at once, and the kubelet answers only 100 times a second.
        self._is_affected = SingleFlight(self._ask_if_affected)
        self._known_by_claim = SingleFlight(self._read_pod_resources)

    async def to_report(
        self, claim: Claim, devices: list[PreparedDevice], *, seen_before: bool
    ) -> list[PreparedDevice]:
        """Returns those of `devices` that the reply should have."""
        if devices and (seen_before or claim.uid in self._answered_at) and await self._is_affected():
            known = await self._known(claim, devices[0].cdi_ids[0])
            devices = [device for device in devices if not set(device.cdi_ids) <= known]
        if devices:
            now, times = asyncio.get_running_loop().time(), self._answered_at
            for uid in [claim.uid, *takewhile(lambda uid: now - times[uid] > _REMEMBER_REPLIES_FOR, times)]:
                times.pop(uid, None)
            times[claim.uid] = now
        return devices

    async def _ask_if_affected(self) -> bool:
        with suppress(KubeplugError):
            async with move_on_after(_NODE_TIMEOUT):
                self._release = await _kubelet_release(self._cluster, self._node)
        return self._release in _LISTS_REPEATS_TWICE

    async def _known(self, claim: Claim, first_id: str) -> Set[str]:
        """Returns the CDI IDs that the kubelet has for the claim, once a reply that is on its way has arrived."""
        clock, backoff = asyncio.get_running_loop().time, Backoff(0.01, 0.2)
        async with move_on_after(_REPLY_TIMEOUT):
            while True:
                try:
                    ids = (await self._known_by_claim()).get((claim.namespace, claim.name))
                except RpcError as error:
                    if error.status is not Status.RESOURCE_EXHAUSTED:
                        break
                else:
                    on_its_way = clock() - self._answered_at.get(claim.uid, -math.inf) < _REPLY_TIMEOUT
                    if ids is None or first_id in ids or not on_its_way:
                        return ids or set()
                await asyncio.sleep(backoff.next())
        return set()

    async def _read_pod_resources(self) -> dict[tuple[str, str], set[str]]:
        """Returns CDI IDs by namespace and claim. A claim that no container uses is missing, and in no pod's status."""
        pods = (await self._pod_resources.list_pods()).pods
        known: dict[tuple[str, str], set[str]] = {}
        for use in (use for pod in pods for container in pod.containers for use in container.dynamic_resources):
            ids = known.setdefault((use.claim_namespace, use.claim_name), set())
            ids.update(cdi.name for held in use.claim_resources for cdi in held.cdi_devices)
        return known
