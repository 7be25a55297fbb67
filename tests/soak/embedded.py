"""The embedded node as a target, with an API server in memory or a private real one."""

import asyncio
import json
import socket
import ssl
import subprocess
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

from kubeplug.cluster.http import connect
from kubeplug.errors import KubeplugError
from kubeplug.node import Node, Request
from kubeplug.node.api_server import private_api_server
from kubeplug.node.controlplane.apiserver import MemoryCluster
from kubeplug.node.pods import ClaimSpec, ClaimUse, ContainerSpec, PodClaim, PodSpec
from kubeplug.node.releases import Timers, find_release
from kubeplug.system.tasks import background
from tests.soak.disk import Disk, back_door, in_own_namespace
from tests.soak.schedule import one_or_all
from tests.soak.target import PodState, Target
from tests.support import sides
from tests.support.processes import Process
from tests.support.proxy import Proxy
from tests.upgrade.http_cluster import served_over_http


class Embedded(Target):
    async def enter(self, stack):
        (root := self.directory / "node").mkdir()
        if self.options.needs_disk:
            assert in_own_namespace()
            self.disk = Disk(_run, lambda path: path)
            for path in [root / "plugins", root / "cdi"] if self.dra else [root]:
                await self.disk.add(path, stack)
        cluster = await self._start_api_server(stack)
        timers = Timers(
            first_backoff=0.01,
            longest_backoff=0.1,
            pod_retry=0.05,
            pod_resync=0.05,
            claim_clean_up=0.05,
            health_reopen=0.05,
            admission_delay=0.02,
            wipe_delay=1.0,
        )
        version, specs = self.options.kubelet_version, [self.machine.path("/etc/cdi")]
        node = Node(root, kubelet_version=version, timers=timers, cluster=cluster, cdi_directories=specs)
        self._node = await stack.enter_async_context(node)
        self._spawn = await stack.enter_async_context(background())
        self.root = back_door(root, stack)
        self.cdi_directory = back_door(root / "cdi", stack) if self.options.needs_disk and self.dra else root / "cdi"
        self.side, self._starts = sides.Embedded(node), {}
        self.flags = {"plugin-directory": root / "device-plugins", "cdi-dir": root / "cdi", "node-name": node.node_name}

    async def _start_api_server(self, stack):
        if self.options.real_api_server:
            kubeconfig = await stack.enter_async_context(private_api_server())
            cluster = await stack.enter_async_context(connect(kubeconfig))
        else:
            cluster = MemoryCluster(find_release(self.options.kubelet_version).api_features)
            await stack.enter_async_context(served_over_http(cluster, kubeconfig := self.directory / "upstream"))
        config = json.loads(kubeconfig.read_text())
        server = config["clusters"][0]["cluster"]
        tls = ssl.create_default_context(cafile=ca) if (ca := server.get("certificate-authority")) else None
        self.proxy = Proxy(partial(asyncio.open_connection, "127.0.0.1", urlsplit(server["server"]).port, ssl=tls))
        listener = socket.create_server(("127.0.0.1", 0))
        await stack.enter_async_context(self.proxy.serving(listener, self.kubeconfig, config["users"][0]["user"]))
        return cluster

    def launch(self, command, env):
        return Process(*command, env=env)

    def drop_streams(self, _plugin, rng):
        recent = *self._node.dra_registrations[-100:], *self._node.registrations[-100:]
        for endpoint in one_or_all([each for each in recent if each.connected], rng):
            endpoint.drop()

    async def listed(self):
        state = self._node.kubelet.devices.state
        healthy = {resource: set(state.listed(resource).healthy) for resource in state.resources}
        return {resource: (ids, ids.difference(state.free(resource))) for resource, ids in healthy.items()}

    async def allocated(self):
        return self._node.allocated

    async def published(self):
        """Only those whose driver the kubelet has a connection to."""
        drivers = self._node.kubelet.drivers
        return [each for each in self._node.published if any(end.connected for end in drivers.endpoints(each.driver))]

    async def create_pod(self, name, api, counts):
        if api == "dra":
            requests = [Request(name=f"r{i}", resource=each, count=counts[each]) for i, each in enumerate(counts)]
            claim = PodClaim("devices", self.claim_of(name), ClaimSpec(requests))
            self._node.submit(PodSpec([ContainerSpec("app", claims=[ClaimUse("devices")])], name=name, claims=[claim]))
        else:
            self._node.submit(PodSpec([ContainerSpec("app", counts)], name=name, bound=True))

    async def restart_container(self, name):
        with suppress(KubeplugError):  # It cannot start yet, or the kubelet is down.
            await self._node.restart_container(name, timeout=0)

    async def delete_pod(self, name, force=False):
        async def delete():
            with suppress(KubeplugError):  # The node keeps trying.
                await self._node.delete(name, None, force=force)

        self._spawn(delete())

    async def pods(self):
        states, before, self._starts = {}, self._starts, {}
        for pod in self._node.pods:
            container = pod.container()
            start = container.restarts + 1 if container.devices and pod.phase in ("Running", "Pending") else 0
            key = pod.name, start
            plugs, minors = self._starts[key] = before.get(key) or (
                self.behind(container.edits),
                frozenset(self.machine.minors_at(node.host_path for node in container.edits.nodes)),
            )
            api = "dra" if any(device.resource.startswith("claim:") for device in container.devices) else ""
            states[pod.name] = PodState(start, plugs, bool(pod.reason), pod.phase == "Failed", api, minors)
        return states

    async def changed(self):
        changes = self._node.timeline.changes
        await changes.changed_from(changes.value, 0.03)

    async def diagnosis(self):
        return await self.side.last_events()


async def _run(*command):
    await asyncio.to_thread(subprocess.run, command, check=True)
