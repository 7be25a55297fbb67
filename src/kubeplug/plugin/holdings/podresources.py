"""Asks the kubelet which devices its pods hold, and which it would hand out."""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path

from kubeplug.errors import ConfigError
from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import podresources_pb2 as pb
from kubeplug.wire.rpc import Reply, RpcError, Status, Unary

_TIMEOUT = 2.0


@dataclass(frozen=True)
class Holdings:
    replicas: Mapping[str, Set[str]]
    """Held through device plugins: IDs by resource."""
    claimed: Mapping[str, Set[str]]
    """Held through DRA: device names by driver."""

    def __or__(self, other: "Holdings") -> "Holdings":
        return Holdings(_union(self.replicas, other.replicas), _union(self.claimed, other.claimed))


def _union(first: Mapping[str, Set[str]], second: Mapping[str, Set[str]]) -> dict[str, Set[str]]:
    return {key: {*first.get(key, ()), *second.get(key, ())} for key in {*first, *second}}


async def read_holdings(socket: Path) -> Holdings:
    """Raises `RpcError` if the kubelet does not answer."""
    replicas: defaultdict[str, set[str]] = defaultdict(set)
    claimed: defaultdict[str, set[str]] = defaultdict(set)
    for pod in (await _ask(socket, methods.LIST_POD_RESOURCES)).pods:
        for container in pod.containers:
            for devices in container.devices:
                replicas[devices.resource_name].update(devices.device_ids)
            for claim in container.dynamic_resources:
                for device in claim.claim_resources:
                    claimed[device.driver_name].add(device.device_name)
    return Holdings(dict(replicas), dict(claimed))


async def read_allocatable_resources(socket: Path) -> Set[str]:
    """The resources of which the kubelet counts at least one device as healthy."""
    reply = await _ask(socket, methods.GET_ALLOCATABLE_RESOURCES)
    return {devices.resource_name for devices in reply.devices if devices.device_ids}


async def _ask(socket: Path, method: Unary[pb.Empty, Reply]) -> Reply:
    try:
        async with dial(socket) as kubelet:
            return await kubelet.call(method, pb.Empty(), _TIMEOUT)
    except ConfigError as error:
        raise RpcError(Status.UNAVAILABLE, str(error)) from error
