"""What the scheduler and the claim controller do for the node's pods. It runs on while the kubelet is stopped."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from kubeplug.cluster.api import NODES, RESOURCE_CLAIMS, ApiError, Conflict, Forbidden, Invalid, NotFound, Object
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.grant import Claim
from kubeplug.node.context import Context
from kubeplug.node.controlplane.allocation import Request, Unschedulable
from kubeplug.node.controlplane.classes import narrowed
from kubeplug.node.controlplane.podobjects import create_pod, delete_pod, generated_claim_metadata
from kubeplug.node.controlplane.scheduler import Scheduler, is_reserved_for, results_of
from kubeplug.node.pods import DEFAULT_NAMESPACE, ClaimSpec, PodClaim, PodSpec, Rejection
from kubeplug.node.runtime.containers import PodRecord
from kubeplug.system.latest import Latest
from kubeplug.system.tasks import Spawn, background, first_of

_CLEAN_UP_TIMEOUT = 3.0


class ControlPlane:
    def __init__(self, context: Context, spawn: Spawn, pods: dict[str, PodRecord]) -> None:
        self._context, self._cluster, self._spawn, self._pods = context, context.cluster, spawn, pods
        self.scheduler = Scheduler(context.cluster, context.node_name)
        self._own_claims: dict[tuple[str, str], bool] = {}
        """The claims that we created, and whether each came with a pod."""
        self._pod_objects: dict[str, Object | None] = {}
        """By the pod's key. None if the server refused it."""
        self._freed = Latest(0)
        self._one_pod_at_a_time = asyncio.Lock()

    async def create_claim(self, name: str, spec: ClaimSpec, namespace: str, pod: Object | None = None) -> Claim:
        requests = [self._with_class(each, spec.classes.get(each.name) or each.device_class) for each in spec.requests]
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
        self._freed.set(self._freed.value + 1)

    def add_pod(self, pod: PodRecord, body: Object, on_scheduled: Callable[[PodRecord], None]) -> None:
        """Creates the Pod `body` and reserves its claims. Undoes both once the kubelet has finished with the pod."""
        self._spawn(self._run_pod(pod, body, on_scheduled))

    async def _run_pod(self, pod: PodRecord, body: Object, on_scheduled: Callable[[PodRecord], None]) -> None:
        while not pod.scheduled and not pod.finished.is_set():
            seen = self._scheduling_inputs()
            try:
                async with self._one_pod_at_a_time:
                    await self._create_pod(pod, body)
                    results = await self._reserve(pod.spec)
            except KubeplugError as error:
                self._report(pod, Rejection(str(error), "Unschedulable"))
                await first_of(self._wait_for_change(seen), pod.finished.wait())
            else:
                pod.scheduled, pod.problem = True, None
                pod.allocated = [
                    (each["driver"], each["pool"], each["device"]) for each in results if not each.get("adminAccess")
                ]
                if not pod.terminating:
                    pod.syncing = True
                    on_scheduled(pod)
        await pod.finished.wait()
        while True:
            try:
                await self._free(pod.spec)
                break
            except ApiError as error:
                self._report(pod, Rejection(str(error), "FailedFreeClaims"))
                await asyncio.sleep(self._context.timers.pod_retry)
        del self._pods[pod.spec.key]
        self._freed.set(self._freed.value + 1)
        self._context.timeline.note(f"pod/{pod.spec.key}", "deleted")

    def _report(self, pod: PodRecord, problem: Rejection) -> None:
        if pod.terminating and problem.reason == "Unschedulable":
            return
        repeated, pod.problem, pod.syncing = str(pod.problem) == str(problem), problem, False
        if not repeated:
            self._context.timeline.warn(f"pod/{pod.spec.key}", f"{problem.reason}: {problem}")
        self._context.timeline.touch()

    def _scheduling_inputs(self) -> object:
        return self._freed.value, self._context.slices.objects, len(self._own_claims)

    async def _wait_for_change(self, seen: object) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._context.timers.pod_retry):
                await first_of(
                    self._context.timeline.changes.until(lambda _: self._scheduling_inputs() != seen),
                    self._freed.until(lambda _: self._scheduling_inputs() != seen),
                )
        return True

    async def _create_pod(self, pod: PodRecord, body: Object) -> None:
        """The pod takes the UID that the server gives it. A refusal only warns, as most drivers read no Pod."""
        if (key := pod.spec.key) in self._pod_objects:
            return
        try:
            self._pod_objects[key] = stored = await create_pod(self._cluster, body)
            pod.spec = replace(pod.spec, uid=stored["metadata"]["uid"])
        except (Forbidden, Invalid, Conflict) as error:
            self._pod_objects[key] = None
            self._context.timeline.warn(f"pod/{key}", f"runs without a Pod object, which a driver may miss: {error}")

    async def _reserve(self, pod: PodSpec) -> list[Object]:
        """Reserves all of its claims, or none. Returns their results."""
        for claim in pod.claims:
            if claim.spec and (pod.namespace, claim.claim_name) not in self._own_claims:
                await self.create_claim(claim.claim_name, claim.spec, pod.namespace, self._pod_objects[pod.key])
                self._own_claims[pod.namespace, claim.claim_name] = True
        names = [claim.claim_name for claim in pod.claims]
        claims = await self.scheduler.reserve_all(names, pod.name, pod.uid, namespace=pod.namespace)
        return [result for claim in claims for result in results_of(claim)]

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

    def _with_class(self, request: Request, name: str | None) -> Request:
        if not name:
            return request
        slices = self._context.slices
        if (selector := slices.class_selector(name)) is None:
            raise Unschedulable(
                f"no published device is of the class {name}; start its driver, or put the "
                f"DeviceClass in the manifest. The node has {', '.join(+slices.capacity) or 'no DRA devices'}"
            )
        return narrowed(request, name, selector)

    async def delete_own_objects(self, node: Object | None) -> None:
        """Deletes our Pods, claims and Node, since the API server may outlive us and serve another node."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_CLEAN_UP_TIMEOUT):
                for stored in filter(None, self._pod_objects.values()):
                    await delete_pod(self._cluster, stored)
                for namespace, name in list(self._own_claims):
                    await self.delete_claim(name, namespace)
                if node:
                    await self._cluster.delete(NODES, self._context.node_name)


@asynccontextmanager
async def run_control_plane(context: Context, pods: dict[str, PodRecord]) -> AsyncIterator[ControlPlane]:
    created = await _register_node(context)
    plane = None
    try:
        async with background(context.slices.follow()) as spawn:
            yield (plane := ControlPlane(context, spawn, pods))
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
