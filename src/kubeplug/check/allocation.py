"""Asking a device plugin for devices, without the node booking them."""

from collections.abc import Sequence
from dataclasses import dataclass

from kubeplug.check.harness import Bench
from kubeplug.check.outcome import Fail, some
from kubeplug.wire import methods
from kubeplug.wire.rpc import RpcError


@dataclass(frozen=True)
class Given:
    """What one container would get. Paths are pairs of host path and container path, with every repeat."""

    resource: str
    ids: Sequence[str]
    nodes: Sequence[tuple[str, str]]
    mounts: Sequence[tuple[str, str]]
    cdi_names: Sequence[str]
    variables: Sequence[str]

    @property
    def devices(self) -> frozenset[str]:
        return frozenset([*(host for host, _ in self.nodes), *self.cdi_names])

    @property
    def everything(self) -> frozenset[str]:
        return self.devices.union((host for host, _ in self.mounts), self.variables)


async def ask_for(bench: Bench, resource: str, ids: Sequence[str]) -> Given | None:
    """None for an answer with no container in it."""
    request = methods.ALLOCATE.request(containers=[{"ids": ids}])
    reply = await bench.node.endpoint(resource).call(methods.ALLOCATE, request, bench.limits.wait)
    if not reply.containers:
        return None
    edits = reply.containers[0]
    annotated = (value for key, value in edits.annotations.items() if key.startswith("cdi.k8s.io/"))
    return Given(
        resource,
        ids,
        [(node.host_path, node.container_path) for node in edits.devices],
        [(mount.host_path, mount.container_path) for mount in edits.mounts],
        [device.name for device in edits.cdi_devices] + [name for value in annotated for name in value.split(",")],
        [f"{name}={value}" for name, value in edits.envs.items()],
    )


async def allocate(bench: Bench, resource: str, ids: Sequence[str], occasion: str = "") -> Given:
    """Fails the scenario where the kubelet would reject the pod."""
    what = f"Allocate of {some(ids)} ({resource}){occasion}"
    try:
        given = await ask_for(bench, resource, ids)
    except RpcError as error:
        raise Fail(f"{what} failed: {some([error])}") from error
    if given is None:
        raise Fail(f"{what} was answered with no container response")
    return given


def spread(ids: Sequence[str], most: int) -> list[str]:
    """A sample from end to end, since neighbours are often replicas of one device."""
    if len(ids) <= most:
        return list(ids)
    return [ids[index * (len(ids) - 1) // (most - 1)] for index in range(most)]
