"""The lab's real Kubernetes as a target."""

import asyncio
import json
import os
import shutil
import signal
import socket
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

from kubeplug.model.dra_names import RESOURCE_ATTRIBUTE, device_class_name
from kubeplug.plugin.paths import OWN_DIRECTORY
from kubeplug.wire import methods
from kubeplug.wire.proto import podresources_pb2 as pb
from tests.cluster import claims
from tests.cluster.harness import NODE, Cluster
from tests.cluster.network import child_of, in_network_of, node_process
from tests.soak.disk import Disk, back_door
from tests.soak.machine import MAJOR
from tests.soak.target import PodState, Target
from tests.support import sides
from tests.support.proxy import Proxy
from tests.support.waiting import until

_PODS = "/api/v1/namespaces/default/pods"
_KUBELET_ROOT, _CDI = Path("/var/lib/kubelet"), Path("/run/cdi")
_OWN_NODES = "null", "zero", "full", "random", "urandom", "tty", "kmsg", "fd", "stdin", "stdout", "stderr"
_SCRIPT = """
trap exit TERM
nodes=$(find /dev -type c ! -path '/dev/dri/by-path/*' | xargs stat -c %t:%T)
echo $nodes / $(env) $(ls /var/run/nvidia-container-devices) >>/given/$0
read _ </given/$0.crash & wait
exit 1
"""
"""Adds a line for each start, with its nodes' numbers and what may name a device."""


class Real(Target):
    pace = 15
    pod_patience = 3.0
    probe_patience = 30.0
    has_real_nodes = True

    def __init__(self, options, directory, cluster=None):
        """A `cluster` that others use too must not get disk faults."""
        super().__init__(options, directory)
        self._cluster = cluster
        self._leaving, self._classes = set(), set()
        self.flags = {"cdi-dir": _CDI}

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
        self.root = self.side.root = back_door(outside(_KUBELET_ROOT), stack)
        self.cdi_directory = back_door(outside(_CDI), stack) if self.options.needs_disk and self.dra else outside(_CDI)
        (self.directory / "given").mkdir()
        stack.callback(self._remove_state, set(self.root.glob("plugins/*")))
        self.restore_toolkit_spec()
        stack.callback((self.cdi_directory / "nvidia.json").unlink, missing_ok=True)
        await self._replace_dev(stack)
        self.proxy = Proxy(partial(asyncio.open_unix_connection, cluster.directory / "api.sock"))
        listener = in_network_of(cluster, lambda: socket.create_server(("127.0.0.1", 0)))
        user = json.loads((cluster.directory / "kubeconfig").read_text())["users"][0]["user"]
        await stack.enter_async_context(self.proxy.serving(listener, self.kubeconfig, user))
        self._api = claims.dra_path(cluster, "")
        self._claims = f"{self._api}namespaces/default/resourceclaims"
        for kind in "deviceclasses", "resourceslices":
            stack.push_async_callback(self.side.api, "DELETE", f"{self._api}{kind}")

    def _remove_state(self, earlier):
        """Cordons and holdings would reach the next user of the cluster."""
        for directory in self.root / "device-plugins" / OWN_DIRECTORY, *set(self.root.glob("plugins/*")) - earlier:
            shutil.rmtree(directory, ignore_errors=True)

    async def _replace_dev(self, stack):
        """The runtime looks for nodes in /dev, so in the lab's mount namespace the machine's takes its place."""
        dev = self.machine.path("/dev")
        await self.side.lab("exec", "cp", "-a", *(f"/dev/{name}" for name in _OWN_NODES), dev)
        await self.side.lab("exec", "mount", "--bind", "--make-private", dev, "/dev")
        stack.push_async_callback(self.side.lab, "exec", "umount", "--lazy", "/dev")

    def restore_toolkit_spec(self):
        with suppress(OSError):  # The disk is full, and so the next look at the offers tries again.
            self.cdi_directory.mkdir(exist_ok=True)
            shutil.copy(self.machine.path("/etc/cdi/nvidia.json"), self.cdi_directory / "nvidia.new")
            (self.cdi_directory / "nvidia.new").replace(self.cdi_directory / "nvidia.json")

    def launch(self, command, env):
        """Under a shell, since `nsenter` stops along with its child and does not wake with it."""
        process = self._cluster.start("sh", "-c", '"$@"; exit $?', "sh", *command, env=env)
        process._pid = until(partial(child_of, process.pid))
        return process

    def drop_streams(self, plugin, _rng):
        if plugin.current.up:
            plugin.current.send(signal.SIGUSR2)

    async def listed(self):
        if not (self.cdi_directory / "nvidia.json").exists():
            self.restore_toolkit_spec()
        found = defaultdict(lambda: (set(), set()))
        for devices in (await self.side.pod_resources(methods.GET_ALLOCATABLE_RESOURCES, pb.Empty())).devices:
            found[devices.resource_name][0].update(devices.device_ids)
        for pod in (await self.side.pod_resources(methods.LIST_POD_RESOURCES, pb.Empty())).pods:
            for devices in (devices for container in pod.containers for devices in container.devices):
                found[devices.resource_name][1].update(devices.device_ids)
        return found

    async def allocated(self):
        allocations = (
            claim["status"].get("allocation") for claim in (await self.side.api("GET", self._claims))["items"]
        )
        results = (result for each in allocations if each for result in each["devices"]["results"])
        return {(result["driver"], result["pool"], result["device"]) for result in results}

    async def create_pod(self, name, api, counts):
        os.mkfifo(self.directory / "given" / f"{name}.crash")
        mounts = [{"name": "given", "mountPath": "/given"}]
        container = {"command": ["sh", "-c", _SCRIPT, name], "volumeMounts": mounts}
        spec = {
            "volumes": [{"name": "given", "hostPath": {"path": str(self.directory / "given")}}],
            "automountServiceAccountToken": False,
            "hostNetwork": True,
        }
        if api == "dra":
            claim = self.claim_of(name)
            for resource in counts.keys() - self._classes:
                await self._create_class(resource)
            wanted = [claims.request(each, f"r{i}", count=counts[each]) for i, each in enumerate(counts)]
            await asyncio.to_thread(claims.create_claim, self._cluster, claim, *wanted)
            container["resources"] = {"claims": [{"name": claim}]}
            spec["resourceClaims"] = [{"name": claim, "resourceClaimName": claim}]
        else:
            spec["nodeName"] = NODE
        await asyncio.to_thread(self._cluster.create_pod, name, counts, container, **spec)

    async def _create_class(self, resource):
        self._classes.add(resource)
        selector = {"cel": {"expression": f'device.attributes[device.driver].{RESOURCE_ATTRIBUTE} == "{resource}"'}}
        body = {"metadata": {"name": device_class_name(resource)}, "spec": {"selectors": [selector]}}
        await self.side.api("POST", f"{self._api}deviceclasses", body)

    async def restart_container(self, name):
        with suppress(OSError):  # It has crashed already.
            os.close(os.open(self.directory / "given" / f"{name}.crash", os.O_WRONLY | os.O_NONBLOCK))

    async def delete_pod(self, name, force=False):
        """Never by force: the kubelet would take a minute to notice."""
        self._leaving.add(name)
        await self.side.api("DELETE", f"{_PODS}/{name}")
        await self.side.api("DELETE", f"{self._claims}/{self.claim_of(name)}")

    async def pods(self):
        found = {}
        for claim in (await self.side.api("GET", self._claims))["items"]:
            found[claim["metadata"]["name"].removesuffix(self.claim_of(""))] = PodState()
        for pod in (await self.side.api("GET", _PODS))["items"]:
            name, failed = pod["metadata"]["name"], pod["status"]["phase"] == "Failed"
            found[name] = (
                PodState(0, frozenset(), failed, failed) if failed or name in self._leaving else self._given(name)
            )
        return found

    def _given(self, pod):
        path = self.directory / "given" / pod
        if not (starts := path.read_text().split("\n")[:-1] if path.exists() else []):
            return PodState()
        numbers, _, text = starts[-1].partition("/")
        minors = [int(each.partition(":")[2], 16) for each in numbers.split() if each.startswith(f"{MAJOR:x}:")]
        return PodState(len(starts), self.machine.behind(minors, text), minors=frozenset(minors))

    async def changed(self):
        await asyncio.sleep(0.1)

    async def diagnosis(self):
        (self.directory / "kubelet.log").write_text(self._cluster.log("kubelet"))
        return await self.side.last_events()
