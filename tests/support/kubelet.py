"""The least of a kubelet that a device plugin can register with, open to sabotage at every step.

It shares no logic with `kubeplug.node`, and speaks through grpcio, which neither side of kubeplug uses. It serves any
plugin. Like the real one, it dials a plugin and asks for its options before it answers Register.
"""

import asyncio
import os
import time
from contextlib import AsyncExitStack, suppress

# Or grpcio stops and starts its threads around each fork, and says so on stderr.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

from kubeplug.system.latest import Latest
from kubeplug.system.tasks import stop
from kubeplug.wire import methods
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.proto import podresources_pb2 as podresources
from kubeplug.wire.rpc import RpcError, Status
from tests.support.waiting import eventually

TIMEOUT = 20


async def start_grpcio():
    """grpcio has a thread and some descriptors while any of its objects lives, such as the one that this returns."""
    return grpc.aio.insecure_channel("unix:never-dialled")


async def grpcio_settled():
    """grpcio's own tasks end a moment after their channel or server has closed, and it offers no way to await them."""

    def running():
        return [task for task in asyncio.all_tasks() if "/grpc/" in task.get_coro().cr_code.co_filename]

    await eventually(lambda: not running(), explain=running)


class Connection:
    """Raises `RpcError`, as kubeplug's own client does. `channel` takes bytes."""

    def __init__(self, path, authority):
        options = {"grpc.use_local_subchannel_pool": 1, "grpc.enable_retries": 0, "grpc.enable_http_proxy": 0}
        options |= {"grpc.default_authority": authority} if authority else {}
        self.channel = grpc.aio.insecure_channel(f"unix:{path}", list(options.items()))
        self._closing = None

    async def call(self, method, request, timeout=TIMEOUT):
        try:
            reply = await self.channel.unary_unary(method.route)(request.SerializeToString(), timeout=timeout)
        except grpc.RpcError as error:
            raise RpcError(Status[error.code().name], error.details()) from None
        except asyncio.CancelledError:
            if asyncio.current_task().cancelling():
                raise
            raise RpcError(Status.UNAVAILABLE, "the kubelet closed the connection") from None
        return method.reply.FromString(reply)

    def close(self):
        """Returns a task that ends when it has closed."""
        self._closing = self._closing or asyncio.create_task(self.channel.close())
        return self._closing


class Plugin:
    """One registration."""

    def __init__(self, request_bytes, connection, options):
        self.request_bytes = request_bytes
        self.request = pb.RegisterRequest.FromString(request_bytes)
        self.resource = self.request.resource_name
        self.connection = connection
        self.options = options
        self.lists = []
        self.listed_at = []
        self.streaming = True
        self.watcher = None

    @property
    def health(self):
        return {device.id: device.health for device in self.lists[-1].devices} if self.lists else None

    async def allocate(self, *ids):
        request = pb.IdsByContainer(containers=[pb.DeviceIds(ids=ids)])
        return (await self.connection.call(methods.ALLOCATE, request)).containers[0]

    async def prefer(self, available, size, required=()):
        request = pb.PreferenceRequest()
        request.containers.add(available_ids=available, must_include_ids=required, size=size)
        return list((await self.connection.call(methods.GET_PREFERRED_ALLOCATION, request)).containers[0].ids)

    async def pre_start(self, *ids, timeout=TIMEOUT):
        await self.connection.call(methods.PRE_START_CONTAINER, pb.DeviceIds(ids=ids), timeout)

    async def cancel_stream(self):
        """Leaves the connection open and every file in place."""
        await stop(self.watcher)


class Kubelet:
    """Leaving its `async with` block stops it. Entering does not start it."""

    def __init__(self, root, authority=None):
        """With no `authority`, grpcio sends the percent-encoded path of the socket, which some servers refuse."""
        self.root = root
        self.directory = root / "device-plugins"
        self.plugins = []
        self.attempts = 0
        self.started_at = None
        self.before_dialling = None
        """An async function of the request, which may raise or hang."""
        self.opens_streams = True
        self.held = {}
        """For PodResources: IDs by resource."""
        self.claimed = {}
        """For PodResources: device names by DRA driver."""
        self.written_off = set()
        """For PodResources: resources to show with nothing allocatable."""
        self._authority = authority
        self._events = Latest(object())
        self._stack = AsyncExitStack()
        self._connections = AsyncExitStack()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self, *, wipe=True, pod_resources=False):
        self.directory.mkdir(parents=True, exist_ok=True)
        for socket in self.sockets() if wipe else ():
            socket.unlink(missing_ok=True)
        self._stack.push_async_callback(self._connections.aclose)
        self.started_at = time.perf_counter()
        await self._serve(self.directory / "kubelet.sock", {"v1beta1.Registration/Register": self._register})
        if pod_resources:
            (self.root / "pod-resources").mkdir(exist_ok=True)
            answers = {
                "v1.PodResourcesLister/List": self._list_pods,
                "v1.PodResourcesLister/GetAllocatableResources": self._list_allocatable,
            }
            await self._serve(self.root / "pod-resources/kubelet.sock", answers)
        return self

    async def stop(self):
        await self._stack.aclose()

    async def restart(self, **options):
        await self.stop()
        await self.start(**options)

    def sockets(self):
        return [path for path in self.directory.iterdir() if path.is_socket()]

    def live(self, resource):
        """The newest registration whose stream is open and has sent a list."""
        candidates = (plugin for plugin in reversed(self.plugins) if plugin.resource == resource)
        return next((plugin for plugin in candidates if plugin.streaming and plugin.lists), None)

    async def until(self, condition, timeout=TIMEOUT):
        """Looks again after each registration, list and end of a stream."""
        async with asyncio.timeout(timeout):
            await self._events.until(lambda _: condition())
        return condition()

    async def plugin(self, resource, *, after=None, health=None):
        """Waits for a live registration: one other than `after`, and listing `health`, if these are given."""

        def found():
            plugin = self.live(resource)
            return plugin and plugin is not after and health in (None, plugin.health) and plugin

        return await self.until(found)

    async def _serve(self, path, answers):
        """Each answer takes the request's bytes, and returns a message or raises `RpcError`."""
        running, closing = set(), asyncio.Event()

        def handler(answer):
            async def handle(request, context):
                if closing.is_set():  # grpcio may start a handler even after it has stopped.
                    await context.abort(grpc.StatusCode.UNAVAILABLE, "the kubelet has stopped")
                running.add(task := asyncio.current_task())
                task.add_done_callback(running.discard)
                try:
                    return (await answer(request)).SerializeToString()
                except RpcError as error:
                    await context.abort(grpc.StatusCode[error.status.name], str(error))

            return grpc.unary_unary_rpc_method_handler(handle)

        async def close():
            closing.set()
            await server.stop(None)
            for task in list(running):
                await stop(task)

        server = grpc.aio.server()
        for route, answer in answers.items():
            service, name = route.split("/")
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {name: handler(answer)})])
        server.add_insecure_port(f"unix:{path}")
        await server.start()
        self._stack.push_async_callback(close)

    async def _register(self, request_bytes):
        request = pb.RegisterRequest.FromString(request_bytes)
        self.attempts += 1
        self._events.set(object())
        if self.before_dialling:
            await self.before_dialling(request)
        connection = Connection(self.directory / request.endpoint, self._authority)
        self._connections.push_async_callback(connection.close)
        plugin = Plugin(request_bytes, connection, await connection.call(methods.GET_OPTIONS, pb.Empty()))
        self.plugins.append(plugin)
        if self.opens_streams:
            plugin.watcher = asyncio.create_task(self._watch(plugin))
            self._connections.push_async_callback(stop, plugin.watcher)
        self._events.set(object())
        return pb.Empty()

    async def _watch(self, plugin):
        stream = plugin.connection.channel.unary_stream(methods.LIST_AND_WATCH.route)(b"")
        try:
            with suppress(grpc.RpcError):
                async for message in stream:
                    plugin.listed_at.append(time.perf_counter())
                    plugin.lists.append(pb.DeviceList.FromString(message))
                    self._events.set(object())
        finally:
            stream.cancel()
            plugin.streaming = False
            self._events.set(object())

    async def _list_pods(self, _):
        reply = podresources.ListResponse()
        container = reply.pods.add(name="holder", namespace="default").containers.add(name="app")
        for resource, ids in self.held.items():
            container.devices.add(resource_name=resource, device_ids=ids)
        for driver, names in self.claimed.items():
            claim = container.dynamic_resources.add(claim_name="claim", claim_namespace="default")
            for name in names:
                claim.claim_resources.add(driver_name=driver, pool_name="node", device_name=name)
        return reply

    async def _list_allocatable(self, _):
        reply = podresources.AllocatableResponse()
        for resource in {plugin.resource for plugin in self.plugins} - self.written_off:
            if plugin := self.live(resource):
                healthy = [id for id, health in plugin.health.items() if health == "Healthy"]
                reply.devices.add(resource_name=resource, device_ids=healthy)
        return reply
