"""A machine with a kubelet on it, as far as devices are concerned."""

import asyncio
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Self, TypeVar
from uuid import uuid4

from kubeplug.cluster.api import Cluster
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.device_class import DeviceClass
from kubeplug.model.dra_names import CLASS_RESOURCE_PREFIX
from kubeplug.model.grant import Claim
from kubeplug.model.text import name_some
from kubeplug.node.context import Context
from kubeplug.node.controlplane.apiserver import MemoryCluster
from kubeplug.node.controlplane.controller import ControlPlane, run_control_plane
from kubeplug.node.controlplane.podobjects import pod_object, with_named_claims
from kubeplug.node.controlplane.scheduler import Scheduler
from kubeplug.node.controlplane.slices import Slices
from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
from kubeplug.node.kubelet.devicemanager.state import ResourceDevices
from kubeplug.node.kubelet.devicemanager.topology import TopologyPolicy
from kubeplug.node.kubelet.dramanager.endpoint import DraEndpoint
from kubeplug.node.kubelet.kubelet import Kubelet, run_kubelet
from kubeplug.node.layout import Layout
from kubeplug.node.manifests.claims import declared_selector
from kubeplug.node.manifests.pod_like import ManifestsLike, PodLike, as_manifests, checked_claim, pod_manifests
from kubeplug.node.manifests.sections import checked_object_name
from kubeplug.node.objects import Manifests
from kubeplug.node.pods import DEFAULT_NAMESPACE, ClaimSpec, Phase, Pod, PodError, PodSpec, Rejection
from kubeplug.node.releases import NEWEST, Timers, find_release
from kubeplug.node.runtime.containers import PodRecord
from kubeplug.node.timeline import Call, Event, Timeline
from kubeplug.scheduling.claims import Constraint, Request
from kubeplug.scheduling.devices import PublishedDevice
from kubeplug.system.locks import FileLock
from kubeplug.system.sockets import remove_if_dead
from kubeplug.system.tasks import OpenBlock, hold, move_on_after

T = TypeVar("T")

NODE_NAME = "kubeplug"
TIMEOUT = 20.0
_STREAMS = "ListAndWatch", "NodeWatchResources"
_RECHECK = 0.05  # A condition may also depend on things that the node knows nothing of.
_WIPE_TIMEOUT = 2.0


class WaitTimeout(KubeplugError, TimeoutError):
    """A wait on the node took too long. Its text has the node's state and last events."""


class Node:
    """An embedded node, for an `async with` block. It runs no containers: it records what each would get."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        kubelet_version: str = NEWEST,
        timers: Timers | None = None,
        topology_policy: str = TopologyPolicy.NONE,
        cluster: Cluster | None = None,
        node_name: str = NODE_NAME,
        cdi_directories: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        """Without a `cluster`, it has one in memory, which only drivers in this process can reach.

        `cdi_directories` hold specs that the drivers refer to and do not write. They are only read.
        """
        if topology_policy not in tuple(TopologyPolicy):
            raise ConfigError(
                f"the topology policy {topology_policy!r} is unknown; use one of {', '.join(TopologyPolicy)}"
            )
        self.root = Path(root).absolute()
        self.layout = Layout(self.root)
        self.timers = timers or Timers()
        self.timeline = Timeline()
        release = find_release(kubelet_version)
        self.cluster: Cluster = cluster or MemoryCluster(release.api_features)
        self.node_name = checked_object_name(node_name, "the node")
        self.slices = Slices(self.cluster, self.node_name, self.timeline)
        self._context = Context(
            layout=self.layout,
            release=release,
            timers=self.timers,
            topology_policy=TopologyPolicy(topology_policy),
            timeline=self.timeline,
            cluster=self.cluster,
            node_name=self.node_name,
            slices=self.slices,
            cdi_directories=[*map(Path, cdi_directories), self.layout.static_cdi, self.layout.cdi],
        )
        self.kubelet_version = release.version
        self.kubelet_started_at = 0.0
        self.kubelet_running = False
        self._kubelet: OpenBlock[Kubelet] | None = None
        self._control: OpenBlock[ControlPlane] | None = None
        self._pods: dict[str, PodRecord] = {}
        self._pod_numbers = count(1)
        self._lock = FileLock(self.layout.lock)
        self._switching = asyncio.Lock()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.callback(self._lock.release)
            self._claim_root()
            self._control = await hold(run_control_plane(self._context, self._pods, self._start_deleting))
            stack.push_async_callback(self._control.release)
            stack.push_async_callback(self._shut_down)
            await self.start_kubelet()
            self._running = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._running.aclose()

    async def _shut_down(self) -> None:
        try:
            await self.stop_kubelet()
        finally:
            if self._kubelet:
                remove_if_dead(self.layout.kubelet_socket)

    def _claim_root(self) -> None:
        with self._starting():
            self.layout.check_unused()
            self.layout.check_not_foreign()
            self.root.mkdir(parents=True, exist_ok=True)
            if not self._lock.try_acquire():
                raise KubeplugError(f"another node is using {self.root}; use another root directory, or stop it first")

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Puts a failure among the events, where it explains why nothing happens afterwards."""
        try:
            try:
                yield
            except OSError as error:
                place = error.filename or self.root
                raise ConfigError(f"cannot use {place}: {error.strerror}; use a directory of your own") from error
        except KubeplugError as error:
            self.timeline.warn("kubelet", f"cannot start: {error}")
            raise

    # Claims.

    @property
    def scheduler(self) -> Scheduler:
        return self._control_plane.scheduler

    async def create_claim(
        self,
        name: str,
        *requests: Request,
        constraints: Sequence[Constraint] = (),
        namespace: str = DEFAULT_NAMESPACE,
        allocate: bool = False,
    ) -> Claim:
        """Creates a ResourceClaim. It is allocated with its first pod, or now with `allocate` (or `Unschedulable`)."""
        checked_object_name(name, "the claim")
        spec = checked_claim(ClaimSpec(requests or [Request()], constraints=constraints))
        claim = await self._control_plane.create_claim(name, spec, namespace)
        try:
            if allocate:
                await self.scheduler.allocate(name, namespace=namespace)
        except KubeplugError:
            await self.delete_claim(claim)
            raise
        return claim

    def add_classes(self, driver: str, classes: Sequence[DeviceClass]) -> None:
        """Lets claims and limits ask for the classes that a driver declares."""
        for each in classes:
            self.slices.classes.add(each.name, declared_selector(driver, each), each.extended_resource)

    async def delete_claim(self, claim: Claim) -> None:
        await self._control_plane.delete_claim(claim.name, claim.namespace)

    @property
    def _control_plane(self) -> ControlPlane:
        return _started(self._control)

    # Pods.

    def submit(self, pod: PodLike, name: str | None = None) -> Pod:
        """Puts a pod on the node without waiting for it. Of manifests with several Pods, it returns the first."""
        if (manifests := _with_pods(pod, name)).taint_rules:
            raise ConfigError("submit cannot wait for a DeviceTaintRule to be stored; use apply or admit")
        return self._snapshot(self._submit(self._prepare(manifests))[0])

    async def admit(self, pod: PodLike, name: str | None = None, timeout: float | None = TIMEOUT) -> Pod:
        """Submits a pod, and returns it once it runs. Raises `PodError` if it is rejected or cannot start.

        Of manifests with several Pods, all must run, and it returns the first.
        """
        records = await self._apply(_with_pods(pod, name))
        await self._tried(records, timeout)
        first, *_ = map(self._running_pod, records)
        return first

    async def apply(self, manifests: ManifestsLike, timeout: float | None = TIMEOUT) -> list[Pod]:
        """As `kubectl apply`. Returns the Pods once each has been tried, whether or not they run.

        The other objects stay for later pods.
        """
        records = await self._apply(as_manifests(manifests))
        await self._tried(records, timeout)
        return list(map(self._snapshot, records))

    async def remove(self, manifests: ManifestsLike, timeout: float | None = TIMEOUT, *, force: bool = False) -> None:
        """As `kubectl delete --ignore-not-found`. A Namespace takes its pods along."""
        gone = as_manifests(manifests)
        await self._control_plane.remove_objects(gone)
        keys = {pod.key for pod in gone.pods}
        doomed = [key for key, pod in self._pods.items() if key in keys or pod.spec.namespace in gone.namespaces]
        stuck = []
        for key in doomed:
            try:
                if key in self._pods:
                    await self.delete(key, timeout, force=force)
            except PodError as error:
                stuck.append(error)
        if stuck:
            raise stuck[0]

    async def _apply(self, manifests: Manifests) -> list[PodRecord]:
        pods = self._prepare(manifests)
        if manifests.taint_rules:
            await self._control_plane.add_taint_rules(manifests.taint_rules)
        return self._submit(pods)

    def _prepare(self, manifests: Manifests) -> list[PodSpec]:
        """Keeps the objects that pods may name, unless a pod is refused. Returns the pods, complete and with names."""
        applied = self._control_plane.applied.plus(manifests)
        taken = {*self._pods, *(pod.key for pod in manifests.pods)}
        unused = (f"pod-{number}" for number in self._pod_numbers if f"pod-{number}" not in taken)
        pods = [
            applied.resolve(replace(pod, name=pod.name or next(unused), uid=pod.uid or str(uuid4())))
            for pod in manifests.pods
        ]
        self._check_unique(pods)
        of_classes = {each.extended_resource for each in manifests.classes}
        for pod in pods:
            self._check_resources(pod, of_classes)
        self._control_plane.add_objects(manifests)
        return pods

    def _submit(self, pods: Sequence[PodSpec]) -> list[PodRecord]:
        self._check_unique(pods)  # Others may have come while a rule was stored.
        reuse = self._context.release.reuses_devices_for_init_containers
        for submitted in pods:
            spec = with_named_claims(submitted, self._dra_selector, reuse=reuse)
            self._pods[spec.key] = record = PodRecord(spec)
            if spec.claims:
                self._control_plane.add_pod(record, pod_object(submitted, spec, self.node_name), self._bind)
            else:
                self._bind(record)
        return [self._pods[pod.key] for pod in pods]

    def _dra_selector(self, resource: str) -> Request | None:
        if resource.startswith(CLASS_RESOURCE_PREFIX):
            if self._context.release.serves_limits_by_class:
                return Request(device_class=resource.removeprefix(CLASS_RESOURCE_PREFIX))
            self.timeline.warn(resource, f"gives no device on Kubernetes {self.kubelet_version}; use a claim")
            return None
        is_offered = self.slices.offers(resource) or resource in self.slices.classes.by_extended_resource
        if resource in self._context.resources and (self._listed(resource).healthy or not is_offered):
            return None
        return self.slices.selector(resource)

    def _bind(self, record: PodRecord) -> None:
        if self.kubelet_running:
            self.kubelet.workers.add(record)
        self.timeline.touch()

    def _check_unique(self, pods: Sequence[PodSpec]) -> None:
        others = [record.spec for record in self._pods.values()]
        for spec in pods:
            if twin := next((other for other in others if other.uid == spec.uid or other.key == spec.key), None):
                raise KubeplugError(f"the pod {twin.key} has the same name or UID; delete it first")
            ours = {claim.claim_name: claim.spec for claim in spec.claims if claim.spec and claim.claim_name}
            for other in others if ours else ():
                for claim in other.claims if other.namespace == spec.namespace else ():
                    if claim.spec and ours.get(claim.claim_name) not in (None, claim.spec):
                        raise KubeplugError(f"the pod {other.key} has another claim {claim.claim_name}; rename one")
            others.append(spec)

    def _check_resources(self, spec: PodSpec, of_classes: Collection[str | None]) -> None:
        for container in () if spec.bound else spec.containers:
            for resource, number in container.limits.items():
                is_known = resource in self._context.resources or resource in self.slices.capacity
                if number and not (
                    is_known
                    or resource in of_classes
                    or resource.startswith(CLASS_RESOURCE_PREFIX)
                    or self._dra_selector(resource)
                ):
                    raise KubeplugError(
                        f"no plugin has listed {resource}, so no scheduler would send the pod here; "
                        f"the node has {', '.join(self._resources()) or 'no resources yet'}"
                    )

    async def restart_container(
        self, pod: Pod | str, container: str | None = None, timeout: float | None = TIMEOUT
    ) -> Pod:
        """Starts a container again as after a crash, by default the first app container."""
        now, record = self.pod(pod), self._record(pod)
        chosen = now.container(container)
        if now.phase is not Phase.RUNNING or chosen.state != "running" or record.syncing or not self.kubelet_running:
            raise KubeplugError(f"cannot restart {chosen.name}: it, the pod {now.key} and the kubelet must be running")
        self.kubelet.workers.restart_container(record, chosen.name)
        await self._tried([record], timeout)
        return self._running_pod(record)

    async def _tried(self, records: Sequence[PodRecord], timeout: float | None) -> None:
        def done() -> bool:
            return all(not each.syncing or self._pods.get(each.spec.key) is not each for each in records)

        names = name_some([each.spec.key for each in records])
        await self.wait_for(done, timeout, f"the pod {names}" if len(records) == 1 else f"the pods {names}")

    def _running_pod(self, record: PodRecord) -> Pod:
        key = record.spec.key
        if (self._pods.get(key) is not record or record.terminating) and not record.eviction:
            raise KubeplugError(f"the pod {key} was deleted before it started")
        if (pod := self._snapshot(record)).phase is not Phase.RUNNING:
            raise PodError(pod)
        return pod

    async def delete(self, pod: Pod | str, timeout: float | None = TIMEOUT, *, force: bool = False) -> None:
        """Deletes a pod, which frees its devices. A device plugin is not told.

        If its claims cannot be unprepared, it raises `PodError` and keeps trying. `force` does not wait for that.
        """
        record = self._record(pod)
        key = record.spec.key
        if not record.spec.claims:
            await self.kubelet.workers.remove(self._pods.pop(key))
            self.timeline.note(f"pod/{key}", "deleted")
            return
        if force or not record.scheduled:
            record.terminate()
            await self.kubelet.workers.remove(record)
            record.syncing = True
            record.finished.set()
        else:
            self._start_deleting(record)
        await self.wait_for(lambda: not record.syncing or self._pods.get(key) is not record, timeout, f"{key} to end")
        if self._pods.get(key) is record:
            raise PodError(self.pod(key))
        if force:
            self.kubelet.workers.retry_now()

    def _start_deleting(self, record: PodRecord) -> None:
        record.terminate()
        if self.kubelet_running:
            self.kubelet.workers.terminate(record)
        else:
            record.syncing, record.problem = False, Rejection("the kubelet is stopped", "KubeletStopped")

    # The kubelet and the machine.

    async def start_kubelet(self, admission_delay: float | None = None) -> None:
        """Starts the kubelet, and returns once plugins can register. It admits its pods again in the background."""
        async with self._switching:
            await self._start(admission_delay)

    async def stop_kubelet(self) -> None:
        """Stops the kubelet. Containers keep running."""
        async with self._switching:
            await self._stop()

    async def restart(self, timeout: float | None = TIMEOUT) -> None:
        """Restarts the kubelet, and waits for its verdict on every pod. It does not wait for plugins."""
        async with self._switching:
            await self._stop()
            await self._start(None)
        await self.wait_for_pods(timeout)

    async def reboot(self, admission_delay: float | None = None, timeout: float | None = TIMEOUT) -> None:
        """Reboots the node: as in `restart`, but containers end and CDI specs are erased. Plugins are left running.

        A pod fails for good unless its devices are listed as healthy within the admission delay. One with
        only claims waits for its driver.
        """
        async with self._switching:
            await self._stop()
            for record in self._pods.values():
                record.lose_power()
            with self._starting():
                self.layout.reboot()
            self.timeline.note("kubelet", "the machine has rebooted")
            await self._start(admission_delay)
        await self.wait_for_pods(timeout)

    async def wait_for_pods(self, timeout: float | None = TIMEOUT) -> None:
        """Waits until the kubelet has tried every pod once."""
        await self.wait_for(lambda: not any(pod.syncing for pod in self._pods.values()), timeout, "the pods' admission")

    async def _start(self, admission_delay: float | None) -> None:
        if self.kubelet_running:
            return
        delay = self.timers.admission_delay if admission_delay is None else admission_delay
        self.kubelet_started_at = time.monotonic()
        with self._starting():
            self._kubelet = await hold(run_kubelet(self._context, self._pods))
        self.kubelet_running = True
        self.kubelet.workers.resume(delay)
        self.timeline.touch()
        async with move_on_after(_WIPE_TIMEOUT):  # So that the caller does not take the old slices for new ones.
            await self.kubelet.drivers.wiper.tried_at_start.wait()

    async def _stop(self) -> None:
        if self._kubelet and self.kubelet_running:
            self.kubelet_running = False
            await self._kubelet.release()
            self.timeline.note("kubelet", "stopped")

    # What there is. While the kubelet is stopped, these stay as it last reported them.

    @property
    def kubelet(self) -> Kubelet:
        """The parts of the present kubelet, for kubeplug's own tools."""
        return _started(self._kubelet)

    @property
    def capacity(self) -> dict[str, int]:
        """The number of devices by resource. As in Kubernetes, a resource that was once here stays, with 0."""
        return {
            name: self.slices.capacity[name] if self.is_dra(name) else self._listed(name).capacity
            for name in self._resources()
        }

    @property
    def allocatable(self) -> dict[str, int]:
        """The healthy devices, held or not. Under DRA, those that are published with no taint."""
        return {
            name: self.slices.allocatable[name] if self.is_dra(name) else len(self._listed(name).healthy)
            for name in self._resources()
        }

    def is_dra(self, resource: str) -> bool:
        """Whether DRA provides it. As for the scheduler, a device plugin with healthy devices comes first."""
        return bool(self.slices.capacity[resource]) and not self._listed(resource).healthy

    def _listed(self, resource: str) -> ResourceDevices:
        return self.kubelet.devices.state.listed(resource)

    def _resources(self) -> list[str]:
        return sorted({*self._context.resources, *self.slices.capacity})

    @property
    def pods(self) -> list[Pod]:
        return [self.pod(key) for key in self._pods]

    def pod(self, pod: Pod | str) -> Pod:
        """The pod as it is now. Outside the default namespace, its name is `NAMESPACE/NAME`."""
        return self._snapshot(self._record(pod))

    def _snapshot(self, record: PodRecord) -> Pod:
        return record.snapshot(self.kubelet.devices.state, self.kubelet.drivers.health)

    def _record(self, pod: Pod | str) -> PodRecord:
        key = pod.key if isinstance(pod, Pod) else pod.removeprefix(f"{DEFAULT_NAMESPACE}/")
        if key not in self._pods:
            raise KubeplugError(f"there is no pod {key!r}; the node has {', '.join(self._pods) or 'none'}")
        return self._pods[key]

    @property
    def events(self) -> Sequence[Event]:
        return list(self.timeline.events)

    @property
    def calls(self) -> Sequence[Call]:
        return list(self.timeline.calls)

    @property
    def registrations(self) -> Sequence[Endpoint]:
        """Every device plugin's attempt, refused ones too, oldest first and across restarts."""
        return list(self._context.registrations)

    def endpoint(self, resource: str) -> Endpoint:
        """The connection that gets this resource's calls."""
        return self.kubelet.devices.usable_endpoint(resource)

    # DRA.

    @property
    def dra_registrations(self) -> Sequence[DraEndpoint]:
        """Every accepted DRA driver's registration, oldest first and across restarts."""
        return list(self._context.dra_registrations)

    def dra_endpoint(self, driver: str) -> DraEndpoint:
        """The connection that gets this driver's calls."""
        return self.kubelet.drivers.endpoint(driver)

    @property
    def published(self) -> Sequence[PublishedDevice]:
        return self.slices.devices

    @property
    def allocated(self) -> set[tuple[str, str, str]]:
        """The driver, pool and name of each device that is reserved for one of the node's pods."""
        return {device for record in self._pods.values() for device in record.allocated}

    # Waiting.

    async def wait_for(self, condition: Callable[[], T], timeout: float | None = TIMEOUT, what: str = "") -> T:
        """Returns the first true value of `condition()`, which is tried after every change."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (result := condition()):
            for held in self._kubelet, self._control:
                if held and held.task.done():
                    held.task.result()  # A crash of ours must not look like a slow plugin.
            if deadline is not None and time.monotonic() >= deadline:
                raise WaitTimeout(f"waited {timeout:g} s for {what or 'a condition'}\n{self._diagnosis()}")
            await self.timeline.changes.changed_from(self.timeline.changes.value, _RECHECK)
        return result

    async def wait_for_allocatable(
        self, resource: str, count: int | None = None, timeout: float | None = TIMEOUT
    ) -> None:
        """Waits for exactly `count` healthy devices, or by default for at least one, and for their DRA drivers."""

        def reached() -> bool:
            now, drivers = self.allocatable.get(resource, 0), self.slices.drivers(resource)
            return (now > 0 if count is None else now == count) and all(map(self.kubelet.drivers.endpoints, drivers))

        await self.wait_for(reached, timeout, f"{'any' if count is None else count} of {resource} to be allocatable")

    def _diagnosis(self) -> str:
        now = time.monotonic()
        hanging = [call for call in self.calls if call.seconds is None and call.method not in _STREAMS]
        return "\n".join(
            [
                *(() if self.kubelet_running else ["the kubelet is stopped"]),
                f"capacity {self.capacity}, allocatable {self.allocatable}",
                *(f"{call.subject}: {call.method} has had no answer for {now - call.time:.1f} s" for call in hanging),
                "last events:",
                *(f"  {now - event.time:6.2f} s ago  {event}" for event in self.events[-10:]),
            ]
        )


def _with_pods(pod: PodLike, name: str | None) -> Manifests:
    if not (manifests := pod_manifests(pod, name)).pods:
        raise ConfigError("there are 0 Pods; add one, or use apply for other objects alone")
    return manifests


def _started(part: OpenBlock[T] | None) -> T:
    if part is None:
        raise KubeplugError("the node has not started; use it in an `async with` block")
    return part.value
