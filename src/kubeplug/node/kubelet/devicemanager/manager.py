"""Accepts device plugins, follows their lists, and marks their devices unhealthy when they go."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kubeplug.errors import KubeplugError
from kubeplug.model.names import resource_name_problem
from kubeplug.model.text import printable
from kubeplug.node.context import Context
from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
from kubeplug.node.kubelet.devicemanager.state import CheckpointFile, ResourceDevices
from kubeplug.node.kubelet.pluginmanager import PluginInfo
from kubeplug.system.tasks import Spawn, stop
from kubeplug.wire import methods
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.rpc import RpcError, Status
from kubeplug.wire.server import Route, unary

_Key = tuple[str, Path | None]


class DeviceManager:
    """Serves `Register` on kubelet.sock, and is the plugin manager's handler for the type `DevicePlugin`."""

    def __init__(self, context: Context, spawn: Spawn) -> None:
        self._context, self._timeline, self._spawn = context, context.timeline, spawn
        self.checkpoint = CheckpointFile(context)
        self.state = self.checkpoint.state
        self.connected: dict[Endpoint, None] = {}
        self.serving: dict[str, Endpoint | None] = dict.fromkeys(self.state.resources)
        """Who gets each resource's calls. None for a resource that is known only from the checkpoint."""
        # The kubelet's two tables, which can disagree. Its quirks follow from keeping both as it does.
        self._on_record: dict[_Key, Endpoint] = {}
        self._believed_alive: defaultdict[str, dict[_Key, Endpoint]] = defaultdict(dict)
        self._grace: dict[str, asyncio.TimerHandle] = {}
        context.resources.update(self.serving)
        for resource in self.serving:
            self._start_grace(resource)

    def close(self) -> None:
        for timer in self._grace.values():
            timer.cancel()
        self.checkpoint.flush()

    def usable_endpoint(self, resource: str) -> Endpoint:
        if (endpoint := self.serving.get(resource)) is None or resource in self._grace:
            raise RpcError(Status.UNAVAILABLE, f"the plugin for {resource} is not connected")
        return endpoint

    def routes(self) -> list[Route]:
        return [unary(methods.REGISTER, self._answer_register)]

    async def _answer_register(self, request: pb.RegisterRequest) -> pb.Empty:
        with self._timeline.record(methods.REGISTER.name, request.resource_name, request):
            try:
                await self._accept(request, self._context.layout.device_endpoint)
            except KubeplugError as error:
                raise RpcError(Status.UNKNOWN, str(error)) from error
        return pb.Empty()

    def validate(self, plugin: PluginInfo) -> None:
        _check(plugin.name, *plugin.versions)

    async def register(self, plugin: PluginInfo) -> None:
        version, path = methods.DEVICE_PLUGIN_VERSION, printable(str(plugin.endpoint))
        request = pb.RegisterRequest(version=version, endpoint=path, resource_name=plugin.name)
        await self._accept(request, lambda _: plugin.endpoint)

    def deregister(self, plugin: PluginInfo) -> None:
        self._disconnect(self._key(plugin.name, plugin.endpoint), "its registration socket is gone")

    def _key(self, resource: str, path: Path | None) -> _Key:
        return resource, path if self._context.release.tracks_connections_by_path else None

    async def _accept(self, request: pb.RegisterRequest, locate: Callable[[str], Path]) -> None:
        self.checkpoint.flush_grants()
        self._context.registrations.append(endpoint := Endpoint(request, self._timeline))
        try:
            _check(request.resource_name, request.version)
            endpoint.path = locate(request.endpoint)
        except KubeplugError as error:
            self._refuse(endpoint, str(error))
            raise
        answered = asyncio.Event()
        conversation = self._spawn(self._run_connection(endpoint, answered))
        try:
            await answered.wait()
        except asyncio.CancelledError:
            if not answered.is_set():
                await stop(conversation)
            raise
        if not endpoint.accepted:
            raise KubeplugError(endpoint.ended)

    async def _run_connection(self, endpoint: Endpoint, answered: asyncio.Event) -> None:
        key = self._key(endpoint.resource, endpoint.path)
        self._on_record[key] = endpoint
        problem = "the registration was given up before GetDevicePluginOptions answered"
        try:
            async with endpoint.connect(self._context.timers.dial):
                self._put_in_service(key, endpoint)
                answered.set()
                endpoint.ended = await endpoint.follow(partial(self._take_list, endpoint.resource))
                self.checkpoint.flush_grants()
                self._timeline.warn(endpoint.resource, f"disconnected: {endpoint.ended}")
                self._disconnect(key, "the kubelet closed it, because another stream of this resource ended")
        except KubeplugError as error:
            problem = str(error)
        finally:
            self.connected.pop(endpoint, None)
            if endpoint.accepted:
                endpoint.ended = endpoint.ended or "the kubelet stopped"
            else:
                self._on_record.pop(key, None)  # Whoever it names: an earlier plugin's end now goes unnoticed.
                self._refuse(endpoint, problem)
            answered.set()
            self._timeline.touch()

    def _refuse(self, endpoint: Endpoint, problem: str) -> None:
        endpoint.ended = problem
        self._timeline.warn(endpoint.resource, f"registration refused: {problem}")

    def _put_in_service(self, key: _Key, endpoint: Endpoint) -> None:
        resource, path = key
        if path and key in self._believed_alive[resource]:
            raise KubeplugError(f"a plugin is already connected on {path}; use a new socket name for each registration")
        self._believed_alive[resource][key] = self.serving[resource] = endpoint
        self.connected[endpoint] = None
        endpoint.accepted = True
        if timer := self._grace.pop(resource, None):
            timer.cancel()
        self._timeline.note(resource, f"registered on {Path(endpoint.request.endpoint).name}")

    def _take_list(self, resource: str, message: pb.DeviceList) -> None:
        devices, before = ResourceDevices.from_list(message.devices), self.state.resources.get(resource)
        if devices != before:
            self._set_devices(resource, devices)
            self._timeline.note(resource, f"{len(devices.healthy):,} of {devices.capacity:,} healthy")
        self.checkpoint.changed()

    def _set_devices(self, resource: str, devices: ResourceDevices) -> None:
        self.state.resources[resource] = devices
        self._context.resources.add(resource)

    def _disconnect(self, key: _Key, why: str) -> None:
        if (endpoint := self._on_record.pop(key, None)) is None:
            return
        endpoint.drop(why)
        resource = endpoint.resource
        self._believed_alive[resource].pop(key, None)
        if survivors := list(self._believed_alive[resource].values()):
            if self.serving[resource] not in survivors:
                self.serving[resource] = survivors[-1]
        elif resource in self.serving:
            self._set_devices(resource, self.state.listed(resource).all_unhealthy())
            self._start_grace(resource)
        self._timeline.touch()

    def _start_grace(self, resource: str) -> None:
        if resource in self._grace:
            self._grace[resource].cancel()
        self._grace[resource] = asyncio.get_running_loop().call_later(
            self._context.timers.grace, self._expire, resource
        )

    def _expire(self, resource: str) -> None:
        del self._grace[resource], self.serving[resource]
        self.state.expire(resource)
        self.checkpoint.changed()
        self._timeline.warn(resource, f"no plugin for {self._context.timers.grace:g} s, so its capacity is dropped")


def _check(resource: str, *versions: str) -> None:
    if methods.DEVICE_PLUGIN_VERSION not in versions:
        raise KubeplugError(f"the API versions {list(versions)} are not supported; use {methods.DEVICE_PLUGIN_VERSION}")
    if problem := resource_name_problem(resource):
        raise KubeplugError(problem)
