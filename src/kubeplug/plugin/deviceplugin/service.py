"""The DevicePlugin gRPC service: translates between messages and a `Resource`."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kubeplug.errors import KubeplugError
from kubeplug.model.edits import Edits
from kubeplug.model.text import name_some
from kubeplug.plugin.counters import ALLOCATIONS, counted_unary
from kubeplug.plugin.deviceplugin.resource import Resource
from kubeplug.plugin.holdings.account import DeviceWithheld
from kubeplug.wire import methods
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.rpc import RpcError, Status
from kubeplug.wire.server import Route, Send, streaming

log = logging.getLogger(__name__)


class DevicePluginService:
    """Serves one socket, for one registration."""

    def __init__(self, resource: Resource) -> None:
        self.options = pb.Options(
            pre_start_required=resource.listing.value.pre_start, get_preferred_allocation_available=True
        )
        # The socket's name is new, so the first stream is the kubelet's. Later ones are someone debugging.
        self.stream_opened = asyncio.Event()
        self.stream_ended = asyncio.Event()
        self._resource = resource

    def routes(self) -> list[Route]:
        name = self._resource.name
        return [
            counted_unary(name, methods.GET_OPTIONS, self._get_options),
            streaming(methods.LIST_AND_WATCH, self._list_and_watch),
            counted_unary(name, methods.GET_PREFERRED_ALLOCATION, self._get_preferred_allocation),
            counted_unary(name, methods.ALLOCATE, self._allocate),
            counted_unary(name, methods.PRE_START_CONTAINER, self._pre_start_container),
        ]

    async def _get_options(self, _: pb.Empty) -> pb.Options:
        return self.options

    async def _list_and_watch(self, _: pb.Empty, send: Send[pb.DeviceList]) -> None:
        is_kubelet = not self.stream_opened.is_set()
        self.stream_opened.set()
        try:
            sent = None
            async for listing in self._resource.listing.follow():
                # The kubelet rewrites its checkpoint for every message, so a repeat is sent only to that end.
                if sent != (sent := (listing.message, listing.repeats)):
                    await send(listing.message)
        finally:
            if is_kubelet:
                self.stream_ended.set()

    async def _get_preferred_allocation(self, request: pb.PreferenceRequest) -> pb.IdsByContainer:
        reply = pb.IdsByContainer()
        for wish in request.containers:
            reply.containers.add(
                ids=await self._resource.prefer(list(wish.available_ids), list(wish.must_include_ids), wish.size)
            )
        return reply

    async def _allocate(self, request: pb.IdsByContainer) -> pb.AllocateResponse:
        reply = pb.AllocateResponse()
        for container in request.containers:
            ids = list(container.ids)
            with self._reporting("Allocate", ids):
                reply.containers.append(container_edits(await self._resource.allocate(ids)))
            ALLOCATIONS[self._resource.name] += 1
            log.info(
                "%s: allocated %s",
                self._resource.name,
                name_some(ids),
                extra={"resource": self._resource.name},
            )
        return reply

    async def _pre_start_container(self, request: pb.DeviceIds) -> pb.Empty:
        with self._reporting("PreStartContainer", list(request.ids)):
            await self._resource.before_start(list(request.ids))
        return pb.Empty()

    @contextmanager
    def _reporting(self, call: str, ids: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except KubeplugError as error:
            name = self._resource.name
            log.error("%s: %s of %s failed: %s", name, call, name_some(ids), error, extra={"resource": name})
            status = Status.FAILED_PRECONDITION if isinstance(error, DeviceWithheld) else Status.INTERNAL
            raise RpcError(error.status if isinstance(error, RpcError) else status, str(error)) from error


def container_edits(edits: Edits) -> pb.ContainerEdits:
    return pb.ContainerEdits(
        envs=edits.env,
        annotations=edits.annotations,
        devices=[
            pb.DeviceSpec(host_path=node.host_path, container_path=node.container_path, permissions=node.permissions)
            for node in edits.nodes
        ],
        mounts=[
            pb.Mount(host_path=mount.host_path, container_path=mount.container_path, read_only=mount.read_only)
            for mount in edits.mounts
        ],
        cdi_devices=[pb.CdiDevice(name=name) for name in edits.cdi_devices],
    )
