"""A device plugin that does what a test tells it to, right or wrong."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from kubeplug.model.device import Health
from kubeplug.model.edits import Edits
from kubeplug.node.layout import Layout
from kubeplug.plugin.deviceplugin.service import container_edits
from kubeplug.system.files import PinnedFile
from kubeplug.system.latest import Latest, Signal
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import first_of, stop
from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.proto import registration_pb2 as registration
from kubeplug.wire.rpc import Reply, Request, RpcError, Status, Unary, check_socket_path
from kubeplug.wire.server import Route, Send, Server, serve, streaming, unary

_TIMEOUT = 20.0


@dataclass(frozen=True)
class StubDevice:
    """Nothing here is checked, so a test can list what a sound plugin never would."""

    id: str
    health: str = Health.HEALTHY
    numa_nodes: Sequence[int] = ()


Devices = int | Mapping[str, str] | Iterable[str | StubDevice]
"""A count of `dev-0`, `dev-1` and so on; health by ID; or IDs and `StubDevice`s."""


class StubPlugin:
    """Use it in an `async with` block, or call `start` and `stop`. Faults are set by gRPC method name."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        resource: str = "example.com/stub",
        devices: Devices = 2,
        *,
        respond: Callable[[list[str]], Edits | None] = lambda ids: Edits(env={"STUB_DEVICES": ",".join(sorted(ids))}),
        prefer: Callable[[list[str], list[str], int], Iterable[str]] | None = None,
        pre_start: bool = False,
        socket: str | None = None,
        registry: bool = False,
        plugin_type: str = "DevicePlugin",
        version: str = methods.DEVICE_PLUGIN_VERSION,
        endpoint: str | None = None,
        reconnect: bool = False,
    ) -> None:
        """`respond` makes the edits for a list of IDs, or None for an answer with no container.

        `prefer` answers GetPreferredAllocation from the available IDs, the required IDs and the size.
        `pre_start` asks for PreStartContainer, and `registry` registers through the plugin manager.
        `socket` fixes the socket's name, which is otherwise new at each start.
        `plugin_type`, `version` and `endpoint` are what it claims when it registers.
        `reconnect` registers again whenever its connection ends, as a sound plugin does.
        """
        self.resource, self.respond, self.prefer, self.pre_start = resource, respond, prefer, pre_start
        self.plugin_type, self.version, self.endpoint = plugin_type, version, endpoint
        self.socket: Path | None = None
        self._layout = Layout(Path(root))
        self._socket_name, self._registry, self._reconnect = socket, registry, reconnect
        self._devices: Latest[tuple[StubDevice, ...]] = Latest(())
        self._hanging: Latest[frozenset[str]] = Latest(frozenset())
        self._failing: dict[str, str] = {}
        self._stream_generation = Signal()
        self._requests: list[tuple[str, Any]] = []
        self._routes = self._make_routes()
        self._listening = AsyncExitStack()
        self._server: Server | None = None
        self._file: PinnedFile | None = None
        self._keeper: asyncio.Task[None] | None = None
        self.set_devices(devices)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    # The script.

    def set_devices(self, devices: Devices) -> None:
        if isinstance(devices, int):
            devices = [f"dev-{number}" for number in range(devices)]
        elif isinstance(devices, str):
            devices = [devices]
        elif isinstance(devices, Mapping):
            devices = [StubDevice(id, health) for id, health in devices.items()]
        self._devices.set(tuple(StubDevice(device) if isinstance(device, str) else device for device in devices))

    def set_health(self, id: str, health: str) -> None:
        if all(device.id != id for device in self._devices.value):
            raise ValueError(f"the stub has no device {id!r}")
        self.set_devices([replace(each, health=health) if each.id == id else each for each in self._devices.value])

    def hang(self, method: str) -> None:
        """Calls of `method` get no answer until `heal`."""
        self._hanging.set(self._hanging.value | {self._known(method)})

    def fail(self, method: str, message: str = "scripted failure") -> None:
        self._failing[self._known(method)] = message

    def heal(self, method: str) -> None:
        self._failing.pop(self._known(method), None)
        self._hanging.set(self._hanging.value - {method})

    def end_streams(self) -> None:
        """Ends `ListAndWatch` cleanly, and keeps serving."""
        self._stream_generation.fire()

    def requests(self, method: str) -> list[Any]:
        """The protobuf requests that `method` has received, oldest first."""
        wanted = self._known(method)
        return [request for name, request in self._requests if name == wanted]

    def _known(self, method: str) -> str:
        if method not in (names := [route.path.rpartition("/")[2] for route in self._routes]):
            raise ValueError(f"there is no method {method!r}; use one of {', '.join(names)}")
        return method

    # The lifetime.

    @property
    def connections(self) -> int:
        return self._server.connections.value if self._server else 0

    async def start(self, *, register: bool = True) -> None:
        """Accepts calls once this returns. A stub that is running stops first, as in a restart."""
        await self.stop()
        try:
            await self._listen()
            if register and not self._registry:
                await self.register()
        except BaseException:
            await self.stop()
            raise
        if self._reconnect and not self._registry:
            self._keeper = asyncio.create_task(self._keep_registered())

    async def register(self) -> None:
        """Raises `RpcError` if the kubelet refuses."""
        assert self.socket is not None, "start the stub first"
        endpoint = self.socket.name if self.endpoint is None else self.endpoint
        request = pb.RegisterRequest(version=self.version, endpoint=endpoint, resource_name=self.resource)
        async with dial(self._layout.kubelet_socket) as kubelet:
            await kubelet.call(methods.REGISTER, request, _TIMEOUT)

    async def vanish(self) -> None:
        """Ends as with `kill -9`: calls in flight are cut off, and the socket file stays."""
        if self._keeper:
            await stop(self._keeper)
        await self._listening.aclose()
        self._keeper = self._server = None

    async def stop(self) -> None:
        """Stops serving, and leaves no task, connection or file."""
        await self.vanish()
        self._remove_socket()

    async def _listen(self) -> None:
        directory = self._layout.plugins_registry if self._registry else self._layout.device_plugins
        self.socket = directory / (self._socket_name or f"stub-{os.urandom(4).hex()}.sock")
        check_socket_path(self.socket)
        self.socket.parent.mkdir(parents=True, exist_ok=True)
        # Moving it into place makes the file ours and not the server's, so that `vanish` can leave it.
        hidden = self.socket.with_name(f".{os.urandom(3).hex()}")
        self._server = await self._listening.enter_async_context(serve(hidden, self._routes))
        self._file = PinnedFile(hidden.rename(self.socket))

    def _remove_socket(self) -> None:
        if self._file:
            if self._file.in_place:
                self._file.path.unlink(missing_ok=True)
            self._file.close()
            self._file = None

    async def _keep_registered(self) -> None:
        backoff = Backoff(0.001, 0.05)
        while True:
            assert self._server is not None
            await self._server.connections.until(lambda count: count == 0)
            await asyncio.sleep(backoff.next())
            await self._listening.aclose()
            self._remove_socket()
            with suppress(RpcError, FileNotFoundError):
                await self._listen()
                await self.register()
                backoff.reset()

    # The service.

    def _make_routes(self) -> list[Route]:
        return [
            self._scripted(methods.GET_OPTIONS, self._options),
            streaming(methods.LIST_AND_WATCH, self._list_and_watch),
            self._scripted(methods.GET_PREFERRED_ALLOCATION, self._preference),
            self._scripted(methods.ALLOCATE, self._allocate),
            self._scripted(methods.PRE_START_CONTAINER, lambda _: pb.Empty()),
            self._scripted(methods.GET_INFO, self._info),
            self._scripted(methods.NOTIFY_REGISTRATION_STATUS, lambda _: registration.Empty()),
        ]

    def _scripted(self, method: Unary[Request, Reply], answer: Callable[[Request], Reply]) -> Route:
        async def answer_as_scripted(request: Request) -> Reply:
            await self._misbehave(method.name, request)
            return answer(request)

        return unary(method, answer_as_scripted)

    async def _misbehave(self, method: str, request: object) -> None:
        self._requests.append((method, request))
        await self._hanging.until(lambda hanging: method not in hanging)
        if method in self._failing:
            raise RpcError(Status.INTERNAL, self._failing[method])

    def _options(self, _: pb.Empty) -> pb.Options:
        return pb.Options(pre_start_required=self.pre_start, get_preferred_allocation_available=bool(self.prefer))

    def _info(self, _: registration.Empty) -> registration.PluginInfo:
        return registration.PluginInfo(
            type=self.plugin_type, name=self.resource, endpoint=self.endpoint, supported_versions=[self.version]
        )

    async def _list_and_watch(self, request: pb.Empty, send: Send[pb.DeviceList]) -> None:
        async def send_lists() -> object:
            async for devices in self._devices.follow():
                await send(pb.DeviceList(devices=map(_listed, devices)))
            return None

        generation = self._stream_generation.value
        await self._misbehave(methods.LIST_AND_WATCH.name, request)
        await first_of(send_lists(), self._stream_generation.until(lambda now: now != generation))

    def _preference(self, request: pb.PreferenceRequest) -> pb.IdsByContainer:
        prefer = self.prefer or (lambda *_: ())
        answers = (prefer(list(one.available_ids), list(one.must_include_ids), one.size) for one in request.containers)
        return pb.IdsByContainer(containers=[pb.DeviceIds(ids=ids) for ids in answers])

    def _allocate(self, request: pb.IdsByContainer) -> pb.AllocateResponse:
        answers = (self.respond(list(container.ids)) for container in request.containers)
        return pb.AllocateResponse(containers=[container_edits(edits) for edits in answers if edits is not None])


def _listed(device: StubDevice) -> pb.Device:
    topology = pb.Topology(nodes=[pb.NumaNode(id=node) for node in device.numa_nodes]) if device.numa_nodes else None
    return pb.Device(id=device.id, health=device.health, topology=topology)
