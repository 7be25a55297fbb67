"""What the scheduler and the claim controller do for the node's pods. It runs on while the kubelet is stopped."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from kubeplug.cluster.api import NODES, RESOURCE_CLAIMS, ApiError, Conflict, Forbidden, Invalid, NotFound, Object
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.grant import Claim
from kubeplug.node.context import Context
from kubeplug.node.controlplane.applied import AppliedObjects
from kubeplug.node.controlplane.classes import narrowed
from kubeplug.node.controlplane.eviction import Evictor
from kubeplug.node.controlplane.podobjects import create_namespace, create_pod, delete_pod, generated_claim_metadata
from kubeplug.node.controlplane.scheduler import Scheduler
from kubeplug.node.controlplane.taintrules import TaintRules
from kubeplug.node.objects import CLAIM, Manifests
from kubeplug.node.pods import DEFAULT_NAMESPACE, ClaimSpec, PodClaim, PodSpec, Rejection
from kubeplug.node.runtime.containers import PodRecord
from kubeplug.scheduling.claims import Request, Unschedulable, is_reserved_for, results_of
from kubeplug.system.latest import Signal
from kubeplug.system.tasks import Spawn, background, first_of, move_on_after

_CLEAN_UP_TIMEOUT = 3.0

Evict = Callable[[PodRecord], None]


class ControlPlane:
    def __init__(self, context: Context, spawn: Spawn, pods: dict[str, PodRecord], evict: Evict) -> None:
        self._context, self._cluster, self._spawn, self._pods = context, context.cluster, spawn, pods
        self.scheduler = Scheduler(context.cluster, context.node_name, self._with_class)
        self.applied = AppliedObjects()
        self.rules = TaintRules(context.cluster, context.slices, context.timeline)
        self.evictor = Evictor(context, pods, evict)
        self._namespaces: dict[str, Mapping[str, str]] = {}
        """Those that we have stored, with their labels."""
        self._unscheduled: dict[PodRecord, Object] = {}
        """With the Pod to be created."""
        self._own_claims: dict[tuple[str, str], bool] = {}
        """The claims that we created, and whether each came with a pod."""
        self._pod_objects: dict[str, Object | None] = {}
        """By the pod's key. None if the server refused it."""
        self._changed = Signal()
        """Something that a Pending pod may wait for, and that the slices and rules do not show."""
        self._one_pod_at_a_time = asyncio.Lock()

    def add_objects(self, manifests: Manifests) -> None:
        """Keeps all but the pods and the taint rules."""
        self.applied = self.applied.plus(manifests)
        for each in manifests.classes:
            self._context.slices.classes.add(each.name, each.selector, each.extended_resource)
        if manifests.classes or manifests.claims or manifests.groups:
            self._changed.fire()

    async def add_taint_rules(self, rules: Mapping[str, Object]) -> None:
        if not self._context.release.api_features.taints:
            raise ConfigError(f"Kubernetes {self._context.release.version} has no DeviceTaintRule; use a later release")
        for name, spec in rules.items():
            await self.rules.apply(name, spec)
        self.evictor.evict_due()

    async def remove_objects(self, manifests: Manifests) -> None:
        self.applied = self.applied.minus(manifests)
        for each in manifests.classes:
            self._context.slices.classes.remove(each.name)
        for name in manifests.taint_rules:
            await self.rules.delete(name)

    async def _store_namespace(self, name: str) -> None:
        if (labels := self.applied.namespaces.get(name)) is not None and labels != self._namespaces.get(name):
            await create_namespace(self._cluster, name, labels)
            self._namespaces[name] = labels

    async def create_claim(self, name: str, spec: ClaimSpec, namespace: str, pod: Object | None = None) -> Claim:
        requests = [replace(one, device_class=spec.classes.get(one.name, one.device_class)) for one in spec.requests]
        for request in requests:
            self._with_class(request)  # A class that is unknown is refused at once.
        await self._store_namespace(namespace)
        metadata = generated_claim_metadata(pod, name) if pod else {}
        claim = await self.scheduler.create_claim(
            name, requests, constraints=spec.constraints, config=spec.config, namespace=namespace, metadata=metadata
        )
        self._own_claims[namespace, name] = False
        self._context.timeline.touch()
        return Claim(namespace=namespace, name=name, uid=claim["metadata"]["uid"])

    async def delete_claim(self, name: str, namespace: str = DEFAULT_NAMESPACE) -> None:
        await self.scheduler.delete_claim(name, namespace=namespace)
        self._own_claims.pop((namespace, name), None)
        self._changed.fire()

    def add_pod(self, pod: PodRecord, body: Object, on_scheduled: Callable[[PodRecord], None]) -> None:
        """Creates the Pod `body` and reserves its claims. Undoes both once the kubelet has finished with the pod."""
        self._unscheduled[pod] = body
        self._spawn(self._run_pod(pod, on_scheduled))

    async def _run_pod(self, pod: PodRecord, on_scheduled: Callable[[PodRecord], None]) -> None:
        while not pod.scheduled and not pod.finished.is_set():
            seen = self._scheduling_inputs()
            try:
                async with self._one_pod_at_a_time:
                    await self._reserve_with_gang(pod)
            except KubeplugError as error:
                self._report(pod, Rejection(str(error), "Unschedulable"))
                await first_of(self._wait_for_change(seen), pod.finished.wait())
            else:
                pod.scheduled, pod.problem = True, None
                self.evictor.evict_due()  # A shared claim may have had its devices since before a taint.
                if not pod.terminating:
                    pod.syncing = True
                    on_scheduled(pod)
        del self._unscheduled[pod]
        await pod.finished.wait()
        while True:
            try:
                await self._free(pod.spec)
                break
            except ApiError as error:
                self._report(pod, Rejection(str(error), "FailedFreeClaims"))
                await asyncio.sleep(self._context.timers.pod_retry)
        del self._pods[pod.spec.key]
        self._changed.fire()
        self._context.timeline.note(f"pod/{pod.spec.key}", "deleted")

    def _report(self, pod: PodRecord, problem: Rejection) -> None:
        if pod.terminating and problem.reason == "Unschedulable":
            return
        repeated, pod.problem, pod.syncing = str(pod.problem) == str(problem), problem, False
        if not repeated:
            self._context.timeline.warn(f"pod/{pod.spec.key}", f"{problem.reason}: {problem}")
        self._context.timeline.touch()

    def _scheduling_inputs(self) -> object:
        return self._changed.value, self._context.slices.objects, self._context.slices.rules, len(self._own_claims)

    async def _wait_for_change(self, seen: object) -> bool:
        async with move_on_after(self._context.timers.pod_retry):
            await first_of(
                self._context.timeline.changes.until(lambda _: self._scheduling_inputs() != seen),
                self._changed.until(lambda _: self._scheduling_inputs() != seen),
            )
        return True

    async def _create_pod(self, pod: PodRecord) -> None:
        """The pod takes the UID that the server gives it. A refusal only warns, as most drivers read no Pod."""
        if (key := pod.spec.key) in self._pod_objects:
            return
        await self._store_namespace(pod.spec.namespace)
        try:
            self._pod_objects[key] = stored = await create_pod(self._cluster, self._unscheduled[pod])
            pod.spec = replace(pod.spec, uid=stored["metadata"]["uid"])
        except (Forbidden, Invalid, Conflict) as error:
            self._pod_objects[key] = None
            self._context.timeline.warn(f"pod/{key}", f"runs without a Pod object, which a driver may miss: {error}")

    async def _reserve_with_gang(self, pod: PodRecord) -> None:
        """Reserves the pod's claims, and those of as many others as its PodGroup must have at once, or none."""
        namespace, name = pod.spec.namespace, pod.spec.group
        group = self.applied.groups.get((namespace, name))
        members = [
            each
            for each in (self._pods.values() if group else ())
            if (each.spec.namespace, each.spec.group) == (namespace, name) and not each.terminating
        ]
        waiting = [each for each in members if each is not pod and not each.scheduled and not each.results]
        missing = (group.min_count if group else 0) - (len(members) - len(waiting))
        placed, problem = {pod: await self._reserve(pod)}, ""
        for member in waiting:
            try:
                if len(placed) <= missing and member in self._unscheduled:
                    placed[member] = await self._reserve(member)
            except KubeplugError as error:
                problem = f"; {member.spec.key} does not fit: {error}"
        if group and len(placed) <= missing:
            for member in placed:
                for claim in member.spec.claims:
                    await self._unreserve(member.spec, claim)
            raise Unschedulable(
                f"the PodGroup {name} starts with {group.min_count} pods at once, and has {len(members)}{problem}"
            )
        for member, results in placed.items():
            member.results = results
            if member is not pod:
                member.syncing = True
                self._changed.fire()

    async def _reserve(self, record: PodRecord) -> list[Object]:
        """Reserves all of its claims, or none. Returns their results."""
        await self._create_pod(record)
        pod = record.spec
        for claim in pod.claims:
            key = pod.namespace, claim.claim_name
            if key not in self._own_claims and (spec := claim.spec or self.applied.claims.get((CLAIM, *key))):
                await self.create_claim(claim.claim_name, spec, pod.namespace, self._pod_objects[pod.key])
                self._own_claims[key] = True
        names = [claim.claim_name for claim in pod.claims]
        reserved = await self.scheduler.reserve_all(names, pod.name, pod.uid, namespace=pod.namespace)
        return [result for claim in reserved for result in results_of(claim)]

    async def _free(self, pod: PodSpec) -> None:
        async with self._one_pod_at_a_time:
            if stored := self._pod_objects.get(pod.key):
                await delete_pod(self._cluster, stored)
            self._pod_objects.pop(pod.key, None)
            others = [record.spec for record in self._pods.values() if record.spec is not pod]
            wanted = {(other.namespace, claim.claim_name) for other in others for claim in other.claims}
            for claim in pod.claims:
                await self._unreserve(pod, claim)
                if self._own_claims.get(key := (pod.namespace, claim.claim_name)) and key not in wanted:
                    await self.delete_claim(claim.claim_name, pod.namespace)

    async def _unreserve(self, pod: PodSpec, claim: PodClaim) -> None:
        with suppress(NotFound):
            found = await self._cluster.get(RESOURCE_CLAIMS, claim.claim_name, namespace=pod.namespace)
            if is_reserved_for(found, pod.uid):
                await self.scheduler.unreserve(claim.claim_name, pod.uid, namespace=pod.namespace)

    def _with_class(self, request: Request) -> Request:
        if not (name := request.device_class):
            return request
        slices = self._context.slices
        if (selector := slices.class_selector(name)) is None:
            raise Unschedulable(
                f"no published device is of the class {name}; start its driver, or put the "
                f"DeviceClass in the manifest. The node has {', '.join(+slices.capacity) or 'no DRA devices'}"
            )
        return narrowed(request, name, selector)

    async def delete_own_objects(self, node: Object | None) -> None:
        """Deletes our Pods, claims, rules and Node, since the API server may outlive us and serve another node."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_CLEAN_UP_TIMEOUT):
                for stored in filter(None, self._pod_objects.values()):
                    await delete_pod(self._cluster, stored)
                for namespace, name in list(self._own_claims):
                    await self.delete_claim(name, namespace)
                for name in list(self.rules.own):
                    await self.rules.delete(name)
                if node:
                    await self._cluster.delete(NODES, self._context.node_name)


@asynccontextmanager
async def run_control_plane(context: Context, pods: dict[str, PodRecord], evict: Evict) -> AsyncIterator[ControlPlane]:
    created = await _register_node(context)
    plane = None
    try:
        async with background(context.slices.follow()) as spawn:
            plane = ControlPlane(context, spawn, pods, evict)
            spawn(plane.rules.follow())
            spawn(plane.evictor.run())
            yield plane
    finally:
        if plane:
            await plane.delete_own_objects(created)


async def _register_node(context: Context) -> Object | None:
    """Returns the Node if it is new. Drivers need it as their slices' owner, and read the kubelet's version there."""
    status = {"nodeInfo": {"kubeletVersion": f"v{context.release.version}.0"}}
    try:
        node = await context.cluster.get(NODES, context.node_name)
    except NotFound:
        body = {"metadata": {"name": context.node_name}, "spec": {"unschedulable": True}, "status": status}
        return await context.cluster.create(NODES, body)
    if node.get("status", {}).get("nodeInfo", {}).get("containerRuntimeVersion"):
        raise ConfigError(
            f"the Node {context.node_name} has a real kubelet, whose slices we would wipe; use another node name"
        )
    await context.cluster.update_status(NODES, node | {"status": status})
    return None
