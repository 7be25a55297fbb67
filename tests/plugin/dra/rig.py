"""The least of a kubelet and a control plane that a DRA driver needs. It shares no logic with the embedded node."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

from kubeplug import Api
from kubeplug.cluster.api import RESOURCE_CLAIMS, RESOURCE_SLICES
from kubeplug.node.controlplane.apiserver import MemoryCluster
from kubeplug.node.controlplane.scheduler import Scheduler
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from kubeplug.plugin.timers import Timers
from kubeplug.scheduling.claims import Request
from kubeplug.scheduling.devices import published_devices
from kubeplug.system.tasks import background
from kubeplug.wire import dra_methods, methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import dra_pb2, drahealth_pb2, registration_pb2
from tests.support.drivers import Scripted
from tests.support.waiting import TIMEOUT, eventually

NODE = "node-1"
DRIVER = Scripted.name


class Hooked(Scripted):
    """Records its hooks. `prepare` waits for a device's gate, and both raise for what is in `failing`."""

    def __init__(self, *findings):
        super().__init__(*findings)
        self.calls, self.grants, self.gates, self.failing = [], [], {}, set()

    async def prepare(self, grant):
        self._record("prepare", grant)
        for device in grant.devices:
            if device.id in self.gates:
                await self.gates[device.id].wait()
        return grant.edits

    async def release(self, grant):
        self._record("release", grant)

    def _record(self, hook, grant):
        call = " ".join([hook, *(device.id for device in grant.devices)])
        self.calls.append(call)
        self.grants.append(grant)
        if call in self.failing:
            raise OSError("the bus is stuck")


class Peer:
    """A connection to one instance."""

    def __init__(self, connection, path, serving):
        self.connection, self.path, self.serving = connection, path, serving

    @property
    def state(self):
        (state,) = self.serving.states().values()
        return state

    async def info(self):
        return await self.connection.call(methods.GET_INFO, registration_pb2.Empty(), TIMEOUT)

    async def notify(self, error=""):
        status = registration_pb2.RegistrationStatus(plugin_registered=not error, error=error)
        await self.connection.call(methods.NOTIFY_REGISTRATION_STATUS, status, TIMEOUT)

    async def prepare_all(self, *claims, methods=dra_methods.PREPARE, timeout=TIMEOUT):
        reply = await self.connection.call(methods["v1.DRAPlugin"], dra_pb2.Claims(claims=claims), timeout)
        assert set(reply.claims) == {claim.uid for claim in claims}
        return [reply.claims[claim.uid] for claim in claims]

    async def prepare(self, claim, **options):
        return (await self.prepare_all(claim, **options))[0]

    async def unprepare(self, claim):
        return (await self.prepare(claim, methods=dra_methods.UNPREPARE)).error

    @asynccontextmanager
    async def health(self):
        """A list that grows by each report, as a mapping from names to entries."""
        reports = []

        def keep(report):
            reports.append({entry.device.device_name: entry for entry in report.devices})

        method = dra_methods.WATCH_HEALTH["v1.DRAResourceHealth"]
        async with background(self.connection.stream(method, drahealth_pb2.Empty(), keep)):
            await eventually(lambda: reports)
            yield reports


class Rig:
    def __init__(self, root, cluster=None):
        self.root = root
        self.paths = KubeletPaths.under(root)
        self.cluster = cluster or MemoryCluster()
        self.scheduler = Scheduler(self.cluster, NODE)
        self.checkpoints = self.paths.plugin_data(DRIVER) / "claims"
        self.timers = Timers(reconnect_spread=0.1)
        self.device_metadata = False

    def set_timers(self, **seconds):
        self.timers = replace(self.timers, **seconds)

    def serving(self, driver):
        return serve_drivers(
            [(driver, Api.DRA)],
            self.paths,
            node_name=NODE,
            cluster=self.cluster,
            timers=self.timers,
            device_metadata=self.device_metadata,
        )

    def sockets(self):
        return set(self.paths.registry.glob("*.sock"))

    @asynccontextmanager
    async def run(self, driver):
        others = self.sockets()
        async with self.serving(driver) as serving:
            (path,) = await eventually(lambda: self.sockets() - others)
            async with dial(path) as connection:
                peer = Peer(connection, path, serving)
                await peer.notify()
                yield peer

    def slices(self):
        return self.cluster.objects(RESOURCE_SLICES)

    def published(self):
        return {device.body["name"]: device.body for device in published_devices(self.slices())}

    async def until_published(self, *names):
        await eventually(lambda: self.slices() and list(self.published()) == list(names), explain=self.published)
        return self.published()

    async def idle(self):
        """Returns once the publisher is watching, and has had every chance to act."""
        await eventually(lambda: self.cluster.requests["watch", RESOURCE_SLICES])
        for _ in range(200):
            await asyncio.sleep(0)

    async def claim(self, name, *results, config=(), pod=None, pods=(), owned=False):
        """An allocated claim, whatever is published. A result is a device's name, or its fields."""
        claim = await self.scheduler.create_claim(name, [Request()])
        if owned:
            claim["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": pod}]
            claim = await self.cluster.update(RESOURCE_CLAIMS, claim)
        defaults = {"request": "main", "driver": DRIVER, "pool": NODE}
        results = [defaults | ({"device": result} if isinstance(result, str) else result) for result in results]
        claim["status"] = {
            "allocation": {"devices": {"results": results, "config": list(config)}},
            "reservedFor": [{"resource": "pods", "name": each, "uid": each} for each in (pod, *pods) if each],
        }
        await self.cluster.update_status(RESOURCE_CLAIMS, claim)
        return dra_pb2.Claim(namespace="default", name=name, uid=claim["metadata"]["uid"])

    def specs(self):
        return [json.loads(path.read_text()) for path in self.paths.cdi_directory.glob("*.json")]

    def edits(self, device):
        """What the device's own CDI ID stands for."""
        known = {f"{s['kind']}={d['name']}": d["containerEdits"] for s in self.specs() for d in s["devices"]}
        return known[device.cdi_device_ids[0]]
