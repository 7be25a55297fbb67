"""The embedded node as a target, with a private API server for DRA."""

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
from kubeplug.node import Node
from kubeplug.node.api_server import private_api_server
from kubeplug.node.releases import Timers
from kubeplug.system.tasks import background
from tests.soak.disk import Disk, back_door, in_own_namespace
from tests.soak.target import DRIVER, PodState, Target, unless_equal
from tests.support import sides
from tests.support.processes import KUBEPLUG, Process
from tests.support.proxy import Proxy


class Embedded(Target):
    async def enter(self, stack):
        (root := self.directory / "node").mkdir()
        if self.options.needs_disk:
            assert in_own_namespace()
            self.disk = Disk(_run, lambda path: path)
            for path in [root / "plugins", root / "cdi"] if self.dra else [root]:
                await self.disk.add(path, stack)
        cluster = await self._start_api_server(stack) if self.dra else None
        timers = Timers(
            first_backoff=0.01,
            longest_backoff=0.1,
            pod_retry=0.05,
            pod_resync=0.05,
            claim_clean_up=0.05,
            health_reopen=0.05,
            admission_delay=0.02,
        )
        node = Node(root, kubelet_version=self.options.kubelet_version, timers=timers, cluster=cluster)
        self._node = await stack.enter_async_context(node)
        self._spawn = await stack.enter_async_context(background())
        self.root = back_door(root, stack)
        self.cdi_directory = back_door(root / "cdi", stack) if self.options.needs_disk and self.dra else root / "cdi"
        self.side = sides.Embedded(node)

    async def _start_api_server(self, stack):
        kubeconfig = await stack.enter_async_context(private_api_server())
        config = json.loads(kubeconfig.read_text())
        server = config["clusters"][0]["cluster"]
        tls = ssl.create_default_context(cafile=server["certificate-authority"])
        self.proxy = Proxy(partial(asyncio.open_connection, "127.0.0.1", urlsplit(server["server"]).port, ssl=tls))
        listener = socket.create_server(("127.0.0.1", 0))
        await stack.enter_async_context(self.proxy.serving(listener, self.kubeconfig, config["users"][0]["user"]))
        return await stack.enter_async_context(connect(kubeconfig))

    def launch(self, env):
        layout = self._node.layout
        where = "--plugin-directory", layout.device_plugins, "--node-name", self._node.node_name
        return Process(*KUBEPLUG, *self.run_arguments(layout.cdi), *where, env=env)

    def drop_streams(self, _plugin):
        for endpoint in self._node.kubelet.drivers.endpoints(DRIVER) if self.dra else self._node.registrations[-3:]:
            endpoint.drop()

    async def wrong_offer(self, healthy):
        if self.dra and not any(endpoint.connected for endpoint in self._node.kubelet.drivers.endpoints(DRIVER)):
            return "the kubelet has no connection to the driver"
        return await super().wrong_offer(healthy)

    async def wrong_allocatable(self, healthy):
        devices = self._node.kubelet.devices.state.resources.get(self.resource)
        return unless_equal(set(devices.healthy if devices else ()), healthy)

    async def create_pod(self, name, count):
        self._node.submit({self.resource: count}, name)

    async def delete_pod(self, name, force=False):
        async def delete():
            with suppress(KubeplugError):  # The node keeps trying.
                await self._node.delete(name, None, force=force)

        self._spawn(delete())

    async def pods(self):
        return {
            pod.name: PodState(
                frozenset(pod.edits.env["SOAK_DEVICES"].split(",") if pod.phase == "Running" else ()),
                hopeless=pod.phase == "Failed",
            )
            for pod in self._node.pods
        }

    async def changed(self):
        changes = self._node.timeline.changes
        await changes.changed_from(changes.value, 0.003)

    async def diagnosis(self):
        return await self.side.last_events()


async def _run(*command):
    await asyncio.to_thread(subprocess.run, command, check=True)
