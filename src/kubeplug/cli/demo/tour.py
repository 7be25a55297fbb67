"""The demo's restart and reboot. Each step shows what the embedded node saw, and says whether that was right."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence, Set
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from kubeplug.driver import Api, Driver
from kubeplug.model.device import Health
from kubeplug.model.text import counted
from kubeplug.node import Node, Phase, Pod, PodError, Timers, WaitTimeout
from kubeplug.node.layout import short_temporary_directory
from kubeplug.node.readiness import has_caught_up
from kubeplug.plugin.discover_once import summarise
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import Serving, serve_drivers
from kubeplug.terminal.tables import describe_edits, health_text, make_console, plain, print_devices, table

_RECOVERY_TIMEOUT = 10.0
_REAL_ADMISSION_DELAY = 0.9
_HOST_CDI = "etc/cdi", "run/cdi"
_LONGEST_ROOT = 50  # Leaves room for the sockets' names.


class Narrator:
    """Prints numbered steps, and whether each went well."""

    def __init__(self) -> None:
        self.console = make_console()
        self._headings = 0

    def heading(self, text: str) -> None:
        self._headings += 1
        self.console.print("\n" * (self._headings > 1), plain(f"{self._headings}. {text}", "bold cyan"), sep="")

    def verdict(self, fine: bool, text: str) -> bool:
        self.console.print(plain(text, "green" if fine else "red"))
        return fine


@asynccontextmanager
async def served_to_a_node(
    drivers: Sequence[tuple[Driver, Api]], host_root: Path
) -> AsyncIterator[tuple[Node, Serving]]:
    """Enters once the drivers have discovered."""
    with short_temporary_directory("kubeplug-", _LONGEST_ROOT) as root:
        async with (
            Node(
                root, timers=Timers(admission_delay=0), cdi_directories=[host_root / path for path in _HOST_CDI]
            ) as node,
            serve_drivers(
                drivers, KubeletPaths.under(Path(root)), node_name=node.node_name, cluster=node.cluster
            ) as serving,
        ):
            await serving.discovered()
            yield node, serving


async def tour(
    narrator: Narrator, drivers: Sequence[tuple[Driver, Api]], failures: Sequence[str], host_root: Path
) -> bool:
    async with served_to_a_node(drivers, host_root) as (node, serving):
        found = summarise(serving.inventories, [plugin.inventory for plugin in serving.dra])
        narrator.heading(f"Devices, served to an embedded node (kubelet {node.kubelet_version})")
        print_devices(narrator.console, found.devices, found.notes, [*failures, *found.problems], found.labels)
        healthy: Counter[str] = Counter()
        for _, device in found.devices:
            if device.health is Health.HEALTHY and not device.taints:
                healthy[device.resource] += device.replica_count
        if not healthy:
            return narrator.verdict(False, "No device is healthy, so there is no pod to start.")
        return await _Tour(narrator, node, {api for _, api in drivers}).run(healthy) and not found.problems


class _Tour:
    def __init__(self, narrator: Narrator, node: Node, apis: Set[Api]) -> None:
        self.console, self.heading, self.verdict = narrator.console, narrator.heading, narrator.verdict
        self._node, self._apis = node, apis
        self._pod_timeout = node.timers.prepare + _RECOVERY_TIMEOUT

    async def run(self, healthy: Mapping[str, int]) -> bool:
        if await self._recovery(healthy) is None:
            return False
        self.heading("A pod for each resource, and what its container would get")
        pods = [await self._start_pod(resource) for resource in healthy]
        self.console.print(table(["POD", "ASKED FOR", "DEVICE", "HEALTH", "EDITS"], map(_pod_row, healthy, pods)))
        running = [pod for pod in pods if pod.phase is Phase.RUNNING]
        if not running:
            if Api.DRA in self._apis:
                await self._released(pods)
            return self.verdict(False, "No pod has started, so there is nothing to recover.")

        self.heading(
            "The kubelet restarts, and deletes " + self._by_api("every plugin's socket", "every ResourceSlice", " and ")
        )
        await self._node.stop_kubelet()
        await self._node.start_kubelet()
        restarted = await self._survived(healthy, running, "still running")

        late = f"pods whose devices take over {_REAL_ADMISSION_DELAY} s fail for good"
        self.heading(
            "The node reboots; " + self._by_api(late, "CDI specs are erased, so claims are prepared again", "; ")
        )
        await self._node.stop_kubelet()
        await self._node.reboot(_REAL_ADMISSION_DELAY, self._pod_timeout)
        if Api.DRA in self._apis and await self._recovery(healthy) is not None:
            await self._node.wait_for_pods(self._pod_timeout)  # They wait for a late driver.
        rebooted = self._pods_are_back(running, "running again")
        released = await self._released(pods) if Api.DRA in self._apis else True
        return len(running) == len(pods) and restarted and rebooted and released

    def _by_api(self, device_plugin: str, dra: str, joint: str) -> str:
        return joint.join(
            text for api, text in ((Api.DEVICE_PLUGIN, device_plugin), (Api.DRA, dra)) if api in self._apis
        )

    async def _released(self, pods: Sequence[Pod]) -> bool:
        """Deletes the pods, so that no real device stays prepared."""
        self.heading("The pods are deleted, and their claims are released")
        gone = 0
        for pod in pods:
            try:
                await self._node.delete(pod, self._pod_timeout)
                gone += 1
            except PodError as error:
                self.verdict(False, str(error))
        return self.verdict(gone == len(pods), f"{gone} of {counted(len(pods), 'pod')} ended.")

    async def _start_pod(self, resource: str) -> Pod:
        try:
            return await self._node.admit({resource: 1}, timeout=self._pod_timeout)
        except PodError as error:
            return error.pod

    async def _recovery(self, healthy: Mapping[str, int]) -> float | None:
        """Seconds from the kubelet's start until everything is allocatable."""
        with suppress(WaitTimeout):
            await self._node.wait_for(lambda: has_caught_up(self._node, healthy), _RECOVERY_TIMEOUT)
            return time.monotonic() - self._node.kubelet_started_at
        self.verdict(
            False, f"After {_RECOVERY_TIMEOUT:g} s, allocatable is {self._node.allocatable}, not {dict(healthy)}."
        )
        return None

    async def _survived(self, healthy: Mapping[str, int], pods: Sequence[Pod], outcome: str) -> bool:
        if (seconds := await self._recovery(healthy)) is None:
            return False
        what = f"{counted(sum(healthy.values()), 'device')} of {counted(len(healthy), 'resource')}"
        self.verdict(True, f"Recovered in {seconds * 1000:.1f} ms: {what} allocatable again.")
        await self._node.wait_for_pods()
        return self._pods_are_back(pods, outcome)

    def _pods_are_back(self, before: Sequence[Pod], outcome: str) -> bool:
        kept = 0
        for old in before:
            now = self._node.pod(old)
            if now.phase is Phase.RUNNING and now.device_ids == old.device_ids:
                kept += 1
            else:
                self.verdict(False, f"{now.name} is {now.phase}: {now.message}")
        return self.verdict(
            kept == len(before), f"{kept} of {counted(len(before), 'pod')} {outcome}, on the same devices."
        )


def _pod_row(resource: str, pod: Pod) -> Sequence[object]:
    if pod.phase is not Phase.RUNNING:
        return pod.name, resource, "-", "-", plain(f"{pod.reason}: {pod.message}", "red")
    return pod.name, resource, pod.device_ids, list(map(health_text, pod.health.values())), describe_edits(pod.edits)
