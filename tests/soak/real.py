"""The lab's real Kubernetes as a target."""

import asyncio
import json
import signal
import socket
from functools import partial
from pathlib import Path

from kubeplug.model.dra_names import device_class_name
from tests.cluster import claims
from tests.cluster.harness import NODE, Cluster
from tests.cluster.network import child_of, in_network_of, node_process
from tests.soak.disk import Disk, back_door
from tests.soak.target import DRIVER, PodState, Target
from tests.support import sides
from tests.support.processes import KUBEPLUG
from tests.support.proxy import Proxy
from tests.support.waiting import until

_PODS = "/api/v1/namespaces/default/pods"
_KUBELET_ROOT, _CDI = Path("/var/lib/kubelet"), Path("/run/cdi")


class Real(Target):
    pace = 15
    pod_patience = 3.0
    probe_patience = 12.0

    def __init__(self, options, directory, cluster=None):
        """A `cluster` that others use too must not get disk faults."""
        super().__init__(options, directory)
        self._cluster = cluster
        self._leaving = set()

    async def enter(self, stack):
        cluster = self._cluster = self._cluster or stack.enter_context(Cluster.started())
        self.side, node = sides.Real(cluster), node_process(cluster)

        def outside(path):
            return node / "root" / path.relative_to("/")

        if self.options.needs_disk:
            self.disk = Disk(partial(self.side.lab, "exec"), outside)
            await self.side.stop_kubelet()
            for path in [_KUBELET_ROOT / "plugins", _CDI] if self.dra else [_KUBELET_ROOT]:
                await self.disk.add(path, stack)
            await self.side.start_kubelet()
        stack.push_async_callback(self.side.start_kubelet)
        self.root = back_door(outside(_KUBELET_ROOT), stack)
        self.cdi_directory = back_door(outside(_CDI), stack) if self.options.needs_disk and self.dra else outside(_CDI)
        (self.directory / "given").mkdir()
        if self.dra:
            self.proxy = Proxy(partial(asyncio.open_unix_connection, cluster.directory / "api.sock"))
            listener = in_network_of(cluster, lambda: socket.create_server(("127.0.0.1", 0)))
            user = json.loads((cluster.directory / "kubeconfig").read_text())["users"][0]["user"]
            await stack.enter_async_context(self.proxy.serving(listener, self.kubeconfig, user))
            self._claims = claims.claim_path(cluster)
            classes, name = claims.dra_path(cluster, "deviceclasses"), device_class_name(self.resource)
            selectors = [{"cel": {"expression": f'device.driver == "{DRIVER}"'}}]
            await self.side.api("POST", classes, {"metadata": {"name": name}, "spec": {"selectors": selectors}})
            stack.push_async_callback(self.side.api, "DELETE", f"{classes}/{name}")
            stack.push_async_callback(self.side.delete_slices, DRIVER)

    def launch(self, env):
        """Under a shell, since `nsenter` stops along with its child and does not wake with it."""
        process = self._cluster.start("sh", "-c", '"$@"; exit $?', "sh", *KUBEPLUG, *self.run_arguments(_CDI), env=env)
        process._pid = until(partial(child_of, process.pid))
        return process

    def drop_streams(self, plugin):
        if plugin.current.up:
            plugin.current.send(signal.SIGUSR2)

    async def wrong_allocatable(self, healthy):
        """The Node has only a count. The pod that then takes every free device checks the names."""
        _, count = await self.side.resource(self.resource)
        return None if count == len(healthy) else f"the node offers {count} devices, not {len(healthy)}"

    async def create_pod(self, name, count):
        script = f"trap 'rm /given/{name}; exit' TERM; echo $SOAK_DEVICES >/given/{name}; sleep 99999 & wait"
        container = {"command": ["sh", "-c", script], "volumeMounts": [{"name": "given", "mountPath": "/given"}]}
        spec = {
            "volumes": [{"name": "given", "hostPath": {"path": str(self.directory / "given")}}],
            "automountServiceAccountToken": False,
            "hostNetwork": True,
        }
        if self.dra:
            claim = self.claim_of(name)
            wanted = claims.request(self.resource, count=count)
            await asyncio.to_thread(claims.create_claim, self._cluster, claim, wanted)
            container["resources"] = {"claims": [{"name": claim}]}
            spec["resourceClaims"] = [{"name": claim, "resourceClaimName": claim}]
        else:
            spec["nodeName"] = NODE
        await asyncio.to_thread(self._cluster.create_pod, name, {self.resource: count}, container, **spec)

    async def delete_pod(self, name, force=False):
        """Never by force: the kubelet would take a minute to notice."""
        self._leaving.add(name)
        await self.side.api("DELETE", f"{_PODS}/{name}")
        if self.dra:
            await self.side.api("DELETE", f"{self._claims}/{self.claim_of(name)}")

    async def pods(self):
        found = {}
        for claim in (await self.side.api("GET", self._claims))["items"] if self.dra else ():
            found[claim["metadata"]["name"].removesuffix(self.claim_of(""))] = PodState()
        for pod in (await self.side.api("GET", _PODS))["items"]:
            name, failed = pod["metadata"]["name"], pod["status"]["phase"] == "Failed"
            found[name] = PodState(frozenset() if failed or name in self._leaving else self._given(name), failed)
        return found

    def _given(self, pod):
        try:
            return frozenset((self.directory / "given" / pod).read_text().replace(",", " ").split())
        except FileNotFoundError:
            return frozenset()

    async def changed(self):
        await asyncio.sleep(0.1)

    async def diagnosis(self):
        (self.directory / "kubelet.log").write_text(self._cluster.log("kubelet"))
        return await self.side.last_events()
