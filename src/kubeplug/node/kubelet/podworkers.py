"""Takes each pod through admission, the start of its containers, and its end."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from kubeplug.model.edits import GRANT_CDI_KIND
from kubeplug.node.context import Context
from kubeplug.node.kubelet.devicemanager.allocator import Allocator
from kubeplug.node.kubelet.devicemanager.manager import DeviceManager
from kubeplug.node.kubelet.dramanager.claims import ClaimManager
from kubeplug.node.pods import Rejection, Role
from kubeplug.node.runtime.cdi import CdiError, annotated_names, resolve_cdi
from kubeplug.node.runtime.containers import ContainerRecord, PodRecord
from kubeplug.node.runtime.links import MissingNode, with_present_nodes
from kubeplug.node.runtime.refusals import require_runnable
from kubeplug.system.latest import Latest
from kubeplug.system.tasks import Spawn, stop


class PodWorkers:
    def __init__(
        self,
        context: Context,
        spawn: Spawn,
        devices: DeviceManager,
        claims: ClaimManager,
        pods: Mapping[str, PodRecord],
    ) -> None:
        self._context, self._spawn, self._claims, self._pods = context, spawn, claims, pods
        self._devices, self._allocator = devices.state, Allocator(context, devices)
        self._tasks: dict[PodRecord, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()
        self._resumed = False
        self._retry_requests = Latest(0)
        self._waiting_for_drivers: set[PodRecord] = set()

    def resume(self, delay: float) -> None:
        """Admits the node's pods again, oldest first, as a kubelet does a moment after its start."""
        for pod in self._active():
            pod.syncing = True
        # A running container passes whatever the plugins do, so there is then nothing to wait for.
        at_stake = any(
            (container.spec.limits and container.state != "running") or (pod.spec.claims and not pod.has_sandbox)
            for pod in self._active()
            for container in pod.containers.values()
        )
        if at_stake:
            self._spawn(self._resume_later(delay))
        else:
            self._resume_now()

    async def _resume_later(self, delay: float) -> None:
        await asyncio.sleep(delay)
        self._resume_now()

    def _resume_now(self) -> None:
        self._resumed = True
        self._devices.release_all_but(pod.spec.uid for pod in self._active())
        for pod in self._active():
            self.add(pod)
        for pod in self._pods.values():
            if pod.terminating and not pod.finished.is_set():
                self.terminate(pod)
        self._spawn(self._clean_up())

    def retry_now(self) -> None:
        """Tries at once whatever waits for a DRA driver, and unprepares the claims of pods that are gone."""
        for pod in self._waiting_for_drivers:
            pod.syncing = True
        self._retry_requests.set(self._retry_requests.value + 1)

    def add(self, pod: PodRecord) -> None:
        if self._resumed:
            self._tasks[pod] = self._spawn(self._run(pod))

    def restart_container(self, pod: PodRecord, name: str) -> None:
        pod.containers[name].state, pod.syncing = "waiting", True
        self._tasks[pod] = self._spawn(self._start(pod))

    async def remove(self, pod: PodRecord) -> None:
        if pod in self._tasks:
            await stop(self._tasks.pop(pod))
        self._devices.release(pod.spec.uid)

    def terminate(self, pod: PodRecord) -> None:
        """Starts to unprepare the claims of a deleted pod, which cannot end until that succeeds."""
        if self._resumed:
            if earlier := self._tasks.get(pod):
                earlier.cancel()
            self._tasks[pod] = self._spawn(self._unprepare(pod, earlier))

    async def _unprepare(self, pod: PodRecord, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await stop(earlier)
        self._devices.release(pod.spec.uid)
        while True:
            requests_seen = self._retry_requests.value
            try:
                await self._claims.unprepare(pod.spec.uid)
                break
            except Rejection as rejection:
                pod.problem = rejection
                self._report(pod, f"cannot end: {rejection}")
                await self._pause(pod, requests_seen, self._context.timers.pod_retry)
        self._tasks.pop(pod, None)
        pod.finished.set()

    async def _clean_up(self) -> NoReturn:
        """Unprepares the claims of pods that have failed or were deleted by force."""
        while True:
            requests_seen = self._retry_requests.value
            present = {pod.spec.uid for pod in self._pods.values() if pod.terminating or not pod.failed}
            for uid in sorted(self._claims.pods_other_than(present)):
                try:
                    await self._claims.unprepare(uid)
                except Rejection as rejection:
                    self._context.timeline.warn("kubelet", f"cannot clean up after the pod {uid}: {rejection}")
            await self._retry_requests.changed_from(requests_seen, self._context.timers.claim_clean_up)

    async def _pause(self, pod: PodRecord, requests_seen: int, seconds: float) -> None:
        self._waiting_for_drivers.add(pod)
        try:
            await self._retry_requests.changed_from(requests_seen, seconds)
        finally:
            self._waiting_for_drivers.discard(pod)

    def _active(self) -> list[PodRecord]:
        return [pod for pod in self._pods.values() if pod.scheduled and not (pod.failed or pod.terminating)]

    async def _run(self, pod: PodRecord) -> None:
        try:
            await self._admit_in_turn(pod)
        except Rejection as rejection:
            pod.fail(rejection)
            self._devices.release(pod.spec.uid)
            self._report(pod, f"rejected: {rejection}")
            if pod.spec.claims:
                self.retry_now()
        else:
            await self._start(pod)

    async def _admit_in_turn(self, pod: PodRecord) -> None:
        """Admits one pod at a time, except that a hung plugin does not keep other plugins' pods out."""
        async with self._turn:
            turn = 0 if self._allocator.is_held_up(pod.spec) else self._context.timers.admission_turn
            admission = asyncio.create_task(self._allocator.admit(pod.spec, pod.running))
            try:
                await asyncio.wait([admission], timeout=turn)
            except asyncio.CancelledError:
                await stop(admission)
                raise
        await admission
        for container in pod.containers.values():
            for resource, count in container.spec.limits.items() if container.state == "waiting" else ():
                if count and resource in self._context.resources and not self._devices.manages(resource):
                    raise Rejection(f"{resource} has no plugin, so its capacity is 0", f"OutOf{resource}")

    async def _start(self, pod: PodRecord) -> None:
        timers = self._context.timers
        while True:
            requests_seen = self._retry_requests.value
            try:
                started = await self._start_containers(pod)
            except Rejection as rejection:
                pod.problem = rejection
                self._report(pod, f"cannot start: {rejection}")
                if pod.spec.claims:
                    await self._pause(pod, requests_seen, timers.pod_retry if pod.has_sandbox else timers.pod_resync)
                else:
                    await asyncio.sleep(timers.pod_retry)
            else:
                pod.problem = None
                self._report(pod, "started" if started else "still running")
                return

    async def _start_containers(self, pod: PodRecord) -> bool:
        if pod.spec.claims and not pod.has_sandbox:
            await self._claims.prepare(pod.spec)
        pod.has_sandbox = True
        waiting = [container for container in pod.containers.values() if container.state == "waiting"]
        failure = None
        for container in waiting:
            try:
                await self._create(pod, container)
            except Rejection as rejection:
                if container.spec.role != Role.APP:
                    raise
                failure = failure or rejection  # App containers do not wait for each other.
                continue
            held = self._devices.held(pod.spec.uid, container.spec.name)
            container.devices = [(resource, name) for resource in sorted(held) for name in held[resource].ids]
            container.state = "terminated" if container.spec.role == Role.INIT else "running"
            container.starts += 1
        if failure:
            raise failure
        return bool(waiting)

    async def _create(self, pod: PodRecord, container: ContainerRecord) -> None:
        edits = await self._allocator.start(pod.spec, container.spec)
        claimed = self._claims.devices(pod.spec, container.spec)
        require_runnable(container.spec.name, edits)
        try:
            edits = with_present_nodes(edits, self._context.layout)
            of_plugins = [*edits.cdi_devices, *annotated_names(edits.annotations)]
            of_claims = [name for device in claimed if device.granted for name in device.cdi_ids]
            if names := [*of_plugins, *of_claims]:
                # Of a device plugin's names, only kubeplug's own need be defined here. The imagined host has the rest.
                optional = {name for name in of_plugins if not name.startswith(f"{GRANT_CDI_KIND}=")} - {*of_claims}
                injected = resolve_cdi(names, *self._context.cdi_directories, optional=optional)
                # A spec may give a node's numbers, and then needs no host path.
                require_runnable(container.spec.name, replace(injected, nodes=()))
                given = tuple(dict.fromkeys((*of_claims, *edits.cdi_devices)))
                edits = replace(edits | injected, cdi_devices=given, hooks=injected.hooks)
                edits = with_present_nodes(edits, self._context.layout)
        except (CdiError, MissingNode) as error:
            raise Rejection(f"{container.spec.name}: {error}", "CreateContainerError") from error
        container.edits, container.claimed = edits, claimed

    def _report(self, pod: PodRecord, message: str) -> None:
        pod.syncing = False
        self._context.timeline.note(f"pod/{pod.spec.key}", message, warning=pod.problem is not None)
