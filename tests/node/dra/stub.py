"""A DRA driver that does what it is told, written apart from the plugin's side."""

import asyncio
import json
from contextlib import AsyncExitStack
from itertools import count

from kubeplug.system.latest import Latest
from kubeplug.wire import dra_methods, methods
from kubeplug.wire.proto import dra_pb2 as pb
from kubeplug.wire.proto import drahealth_pb2 as health_pb
from kubeplug.wire.proto import registration_pb2 as registration
from kubeplug.wire.server import serve, streaming, unary

V1, BETA = "v1.DRAPlugin", "v1beta1.DRAPlugin"
HEALTH_V1, HEALTH_ALPHA = "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"
POOL = "pool"
_numbers = count()


class DraStub:
    """It has the devices `a` and `b`. It answers each claim with `devices`, pairs of a name and requests."""

    def __init__(self, root, name="stub.example.com", versions=(V1, HEALTH_ALPHA), serves_health=True, endpoint=None):
        self.name, self.versions, self._serves_health = name, versions, serves_health
        number = next(_numbers)
        self._root, self._socket = root, root / "plugins_registry" / f"{number}.sock"
        self._endpoint = f"plugins/{endpoint or number}.sock"
        self.devices = [("a", [])]
        self.published = [{"name": "a"}, {"name": "b"}]
        self.errors = {}
        """By verb."""
        self.tamper = lambda reply: None
        self.calls = []
        """(verb, service, claims' names)."""
        self.statuses, self.streams = [], []
        self._report = Latest(None)
        self._registration, self._service = AsyncExitStack(), AsyncExitStack()

    def verbs(self):
        return [verb for verb, _, _ in self.calls]

    def cdi_id(self, device):
        return f"{self.name}/device={device}"

    def spec(self):
        devices = [
            {"name": name, "containerEdits": {"env": [f"{name.upper()}=yes", f"STUB_DEVICES={name}"]}} for name in "ab"
        ]
        return json.dumps({"cdiVersion": "0.3.0", "kind": f"{self.name}/device", "devices": devices})

    def slice(self, node):
        pool = {"name": POOL, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": self.name, "nodeName": node, "pool": pool, "devices": self.published}
        return {"metadata": {"name": self.name}, "spec": spec}

    def report(self, message="", lease=0, **health):
        """`lease` is in seconds, for all or by device."""
        devices = [
            health_pb.DeviceHealth(
                device=health_pb.DeviceName(pool_name=POOL, device_name=name),
                health=word.upper(),
                message=message,
                health_check_timeout_seconds=lease.get(name, 0) if isinstance(lease, dict) else lease,
            )
            for name, word in health.items()
        ]
        self._report.set((object(), health_pb.Report(devices=devices)))

    def end_stream(self):
        self._report.set((object(), None))

    async def start(self, serving=True):
        if serving:
            await self.connect()
        routes = [unary(methods.GET_INFO, self._info), unary(methods.NOTIFY_REGISTRATION_STATUS, self._notify)]
        await self._registration.enter_async_context(serve(self._socket, routes))

    async def connect(self):
        routes = [self._unary("prepare", dra_methods.PREPARE, service) for service in (V1, BETA)]
        routes += [self._unary("unprepare", dra_methods.UNPREPARE, service) for service in (V1, BETA)]
        routes += [self._health(service) for service in dra_methods.WATCH_HEALTH if self._serves_health]
        (self._root / "plugins").mkdir(exist_ok=True)
        await self._service.enter_async_context(serve(self._root / self._endpoint, routes))

    async def disconnect(self):
        """It stays registered."""
        await self._service.aclose()

    async def stop(self):
        await self._registration.aclose()
        await self.disconnect()

    async def _info(self, _):
        endpoint = f"/var/lib/kubelet/{self._endpoint}"
        return registration.PluginInfo(
            type="DRAPlugin", name=self.name, endpoint=endpoint, supported_versions=self.versions
        )

    async def _notify(self, status):
        self.statuses.append(status)
        return registration.Empty()

    def _unary(self, verb, by_service, service):
        async def answer(request):
            self.calls.append((verb, service, [claim.name for claim in request.claims]))
            if self.errors.get(verb) == "hang":
                await asyncio.Event().wait()
            reply = by_service[service].reply()
            for claim in request.claims:
                reply.claims[claim.uid].error = self.errors.get(verb, "")
                if verb == "prepare":
                    reply.claims[claim.uid].devices.extend(
                        pb.Device(request_names=names, pool_name=POOL, device_name=d, cdi_device_ids=[self.cdi_id(d)])
                        for d, names in self.devices
                    )
            self.tamper(reply)
            return reply

        return unary(by_service[service], answer)

    def _health(self, service):
        async def answer(_, send):
            self.streams.append(service)
            async for latest in self._report.follow():
                if latest and latest[1] is None:
                    self._report.set(None)
                    return
                if latest:
                    await send(latest[1])

        return streaming(dra_methods.WATCH_HEALTH[service], answer)
