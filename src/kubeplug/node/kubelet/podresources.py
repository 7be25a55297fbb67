"""The PodResources API, v1."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from kubeplug.node.context import Context
from kubeplug.node.kubelet.devicemanager.checkpoint import NO_NUMA_NODE
from kubeplug.node.kubelet.devicemanager.state import DeviceState
from kubeplug.node.kubelet.dramanager.checkpoint import ClaimState
from kubeplug.node.kubelet.dramanager.claims import ClaimManager
from kubeplug.node.pods import Role, pod_key
from kubeplug.node.runtime.containers import PodRecord
from kubeplug.system.ratelimit import TokenBucket
from kubeplug.wire import methods
from kubeplug.wire.proto import podresources_pb2 as pb
from kubeplug.wire.rpc import Reply, Request, RpcError, Status, Unary
from kubeplug.wire.server import Route, unary

_CALLS_A_SECOND = 100
_BURST = 10


class PodResources:
    def __init__(
        self, context: Context, state: DeviceState, claims: ClaimManager, pods: Mapping[str, PodRecord]
    ) -> None:
        self._context, self._devices, self._claims, self._pods = context, state, claims, pods
        self._rate_limit = TokenBucket(_BURST, 1 / _CALLS_A_SECOND)

    def routes(self) -> list[Route]:
        return [
            self._route(methods.LIST_POD_RESOURCES, self._list),
            self._route(methods.GET_POD_RESOURCES, self._get),
            self._route(methods.GET_ALLOCATABLE_RESOURCES, self._allocatable),
        ]

    def _list(self, _: pb.Empty) -> pb.ListResponse:
        everything = self._context.release.lists_failed_pods
        return pb.ListResponse(
            pods=[
                self._describe(pod) for pod in self._pods.values() if pod.scheduled and (everything or not pod.failed)
            ]
        )

    def _get(self, request: pb.GetRequest) -> pb.GetResponse:
        if not self._context.release.serves_pod_resources_get:
            raise RpcError(Status.UNKNOWN, "Get is behind a feature gate that is off in this release")
        if (pod := self._pods.get(pod_key(request.pod_name, request.pod_namespace))) is None or not pod.scheduled:
            raise RpcError(Status.UNKNOWN, f"there is no pod {request.pod_namespace}/{request.pod_name}")
        return pb.GetResponse(pod=self._describe(pod))

    def _allocatable(self, _: pb.Empty) -> pb.AllocatableResponse:
        return pb.AllocatableResponse(
            devices=[
                device
                for resource, devices in self._devices.resources.items()
                for device in _devices(resource, devices.by_numa_node(devices.healthy))
            ]
        )

    def _describe(self, pod: PodRecord) -> pb.Pod:
        containers = [
            pb.Container(
                name=container.name,
                devices=[
                    device
                    for resource, allocation in self._devices.held(pod.spec.uid, container.name).items()
                    for device in _devices(resource, allocation.by_numa_node)
                ],
                dynamic_resources=map(_claim, self._claims.used_by(pod.spec, container) or ())
                if self._context.release.lists_claims
                else (),
            )
            for container in pod.spec.containers
            if container.role != Role.INIT
        ]
        return pb.Pod(name=pod.spec.name, namespace=pod.spec.namespace, containers=containers)

    def _route(self, method: Unary[Request, Reply], answer: Callable[[Request], Reply]) -> Route:
        async def answer_within_limit(request: Request) -> Reply:
            with self._context.timeline.record(method.name, "pod-resources", request):
                if self._rate_limit.delay():
                    raise RpcError(Status.RESOURCE_EXHAUSTED, f"more than {_CALLS_A_SECOND} calls a second")
                self._rate_limit.take()
                return answer(request)

        return unary(method, answer_within_limit)


def _claim(claim: ClaimState) -> pb.Claim:
    described = pb.Claim(claim_name=claim.ClaimName, claim_namespace=claim.Namespace)
    for driver, state in claim.DriverState.items():
        so_far: list[pb.CdiDevice] = []  # As in the kubelet, a device also gets the names of those before it.
        for device in state.Devices or ():
            so_far += [pb.CdiDevice(name=name) for name in device.CDIDeviceIDs or ()]
            described.claim_resources.add(
                cdi_devices=so_far,
                driver_name=driver,
                pool_name=device.PoolName,
                device_name=device.DeviceName,
                share_id=device.ShareID if isinstance(device.ShareID, str) else None,
            )
    return described


def _devices(resource: str, by_numa_node: Mapping[int, Sequence[str]]) -> Iterator[pb.Devices]:
    for node, ids in by_numa_node.items():
        topology = None if node == NO_NUMA_NODE else pb.Topology(nodes=[pb.NumaNode(id=node)])
        for name in ids:
            yield pb.Devices(resource_name=resource, device_ids=[name], topology=topology)
