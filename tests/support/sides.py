"""The embedded node and the real kubelet behind one interface, for the parity tables and the soak."""

import asyncio
import json
import os
import time
from collections import defaultdict
from functools import partial

from kubeplug.cluster.api import PODS, RESOURCE_CLAIMS, RESOURCE_SLICES, slices_of
from kubeplug.errors import ConfigError
from kubeplug.node import Role
from kubeplug.node.layout import Layout
from kubeplug.wire import methods
from kubeplug.wire.client import dial
from kubeplug.wire.proto import podresources_pb2 as pb
from kubeplug.wire.rpc import RpcError, Status
from tests.cluster import claims
from tests.cluster.harness import IMAGE, MINOR, NODE

VARIABLES = ("A", "B", "STUB_DEVICES")
PROBED_NODE = "/dev/probed"
_KUBELET_IS_UP = "Starting Kubelet Plugin Manager"

# The two sides word a rejection differently: the cause, the kubelet's words, and ours.
CAUSES = [
    ("too few", "requested number of devices unavailable", "too few devices"),
    ("none healthy", "no healthy devices present", "no device is healthy"),
    ("held device lost", "previously allocated devices are no longer healthy", "not listed as healthy now"),
    ("empty answer", "no containers return", "has no container"),
    ("plugin error", "scripted failure", "scripted failure"),
    ("empty permissions", "field cannot be empty", "has empty permissions"),
    ("device's host path", "failed to generate spec: lstat", "has the host path"),
    ("mount's host path", 'failed to mkdir ""', "has no host path"),
    ("mount over the root", "is on the top of rootfs", "over the container's root"),
    ("empty name", "name cannot be empty", "has an empty name"),
    ("NUL", "contains nul byte", "has a NUL byte"),
    ("plugin died", "code = Unavailable", "was cut off"),
]


def verdict(phase, reason, message):
    if phase == "Running":
        return phase
    return phase, reason, next((cause for cause, *words in CAUSES if any(map(message.count, words))), message)


def manifest(name, containers):
    """`containers` are (name, limits, role). Each prints what it was given, as JSON."""
    seen = ",".join(f'\\"{name}\\":\\"${name}\\"' for name in VARIABLES)
    report = f'echo "{{{seen},\\"node\\":\\"$(stat -c %t:%T {PROBED_NODE} 2>/dev/null)\\"}}"'
    spec = {"nodeName": NODE, "terminationGracePeriodSeconds": 0, "containers": [], "initContainers": []}
    for container, limits, role in containers:
        script = report if role == Role.INIT else f"{report}; exec sleep 99999"
        spec["containers" if role == Role.APP else "initContainers"].append(
            {"name": container, "image": IMAGE, "command": ["sh", "-c", script], "resources": {"limits": limits}}
            | ({"restartPolicy": "Always"} if role == Role.SIDECAR else {})
        )
    return {"metadata": {"name": name}, "spec": spec}


class Side:
    async def until(self, probe, accept=bool):
        """The first accepted value of `await probe()`, or else the last."""
        deadline = time.monotonic() + self.patience
        while not accept(value := await probe()) and time.monotonic() < deadline:
            await asyncio.sleep(self.interval)
        return value

    async def pod_resources(self, method, request):
        while True:
            try:
                async with dial(Layout(self.root).pod_resources_socket, wait=self.patience) as connection:
                    return await connection.call(method, request)
            except RpcError as error:
                if error.status is not Status.RESOURCE_EXHAUSTED:
                    raise
            await asyncio.sleep(0.05)

    async def holdings(self, name):
        """By container, the sorted (ID, NUMA nodes) that PodResources lists for a pod."""
        held = defaultdict(list)
        for pod in (await self.pod_resources(methods.LIST_POD_RESOURCES, pb.Empty())).pods:
            for container in pod.containers if pod.name == name else ():
                held[container.name] = placed(container.devices)
        return dict(held)

    async def drivers_with_slices(self):
        return {found["spec"]["driver"] for found in await self.slices()}


def placed(devices):
    return sorted((*entry.device_ids, *(node.id for node in entry.topology.nodes)) for entry in devices)


def health_by_id(allocated_resources_status):
    return {item["resourceID"]: item["health"] for entry in allocated_resources_status for item in entry["resources"]}


class Embedded(Side):
    patience, interval = 20, 0.005

    def __init__(self, node):
        self.node, self.root = node, node.root
        self.minor = int(node.kubelet_version.partition(".")[2])
        self.restart, self.reboot, self.delete = node.restart, node.reboot, node.delete
        self.start_kubelet, self.stop_kubelet = node.start_kubelet, node.stop_kubelet

    async def last_events(self):
        return "\n".join(map(str, self.node.events[-25:]))

    async def resource(self, name):
        return self.node.capacity.get(name), self.node.allocatable.get(name)

    async def submit(self, pod):
        self.node.submit(pod)

    async def verdict(self, name):
        pod = self.node.pod(name)
        return verdict(pod.phase, pod.reason, pod.message) if pod.reason or pod.phase == "Running" else None

    async def restarts(self, name):
        return self.node.pod(name).container().restarts

    async def health(self, name):
        statuses = {each.name: each.allocated_resources_status for each in self.node.pod(name).containers}
        return {container: health_by_id(status) for container, status in statuses.items() if status}

    async def inside(self, name, container):
        edits = self.node.pod(name).container(container).edits
        numbers = [os.stat(node.host_path).st_rdev for node in edits.nodes if node.container_path == PROBED_NODE]
        seen = {key: edits.env[key] for key in VARIABLES if key in edits.env}
        return seen | ({"node": f"{os.major(numbers[-1]):x}:{os.minor(numbers[-1]):x}"} if numbers else {})

    async def publish(self, stub):
        (self.root / "cdi" / f"{stub.name}.json").write_text(stub.spec())
        await self.node.cluster.create(RESOURCE_SLICES, stub.slice(self.node.node_name))

    async def slices(self):
        return self.node.slices.objects

    async def delete_slices(self, driver):
        await self.node.cluster.delete_all(RESOURCE_SLICES, fields=slices_of(self.node.node_name, driver))

    async def submit_with(self, pod, claim):
        self.node.submit([claim, pod])

    async def republish(self, stub):
        await self.node.cluster.patch(RESOURCE_SLICES, stub.name, {"spec": {"devices": stub.published}})

    async def apply(self, *documents):
        """False if one is refused."""
        try:
            await self.node.apply(documents)
        except ConfigError:
            return False
        return True

    async def remove(self, *documents):
        await self.node.remove(documents)

    async def pass_on_tolerations(self, claim, device):
        """Our scheduler does so itself."""

    async def pod_objects(self):
        return self.node.cluster.objects(PODS)

    async def claims(self):
        return self.node.cluster.objects(RESOURCE_CLAIMS)

    async def is_unschedulable(self, name):
        return self.node.pod(name).reason == "Unschedulable"

    async def end(self, name):
        if any(pod.key == name for pod in self.node.pods):
            await self.node.delete(name)

    async def status(self, name):
        return {each.name: each.allocated_resources_status for each in self.node.pod(name).containers}

    async def phase(self, name):
        return self.node.pod(name).phase


class Real(Side):
    patience, interval = 60, 0.3
    minor = MINOR

    def __init__(self, cluster):
        self.cluster, self.root = cluster, cluster.kubelet_root
        self._kubelet_running = True

    async def lab(self, *words):
        await asyncio.to_thread(self.cluster.lab, *words)

    async def api(self, *request):
        return await asyncio.to_thread(self.cluster.api, *request)

    async def dra_api(self, method, path, body=None):
        return await self.api(method, await asyncio.to_thread(claims.dra_path, self.cluster, path), body)

    async def last_events(self):
        events = (await self.api("GET", "/api/v1/namespaces/default/events"))["items"]
        events.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
        return "\n".join(f"{event['involvedObject']['name']}: {event['message']}" for event in events[-15:])

    async def stop_kubelet(self):
        if self._kubelet_running:
            self._kubelet_running = False
            await self.lab("stop-kubelet")

    async def start_kubelet(self):
        """Waits for its sockets, so that a disk fault cannot keep it from starting."""
        if not self._kubelet_running:
            self._kubelet_running = True
            log = partial(self.cluster.log, "kubelet")
            before = len(log())
            await self.lab("start-kubelet")
            await asyncio.to_thread(self.cluster.wait, lambda: _KUBELET_IS_UP in log()[before:], lambda: log()[-3000:])

    async def restart(self):
        await asyncio.to_thread(self.cluster.restart_kubelet)

    async def reboot(self):
        await asyncio.to_thread(self.cluster.reboot)

    async def delete(self, name):
        await asyncio.to_thread(self.cluster.delete_pods, name)

    async def resource(self, name):
        return await asyncio.to_thread(self.cluster.resource, name)

    async def submit(self, pod):
        await self.api("POST", "/api/v1/namespaces/default/pods", pod)

    async def _status(self, name):
        status = (await asyncio.to_thread(self.cluster.pod, name))["status"]
        return status, status.get("containerStatuses", [])

    async def verdict(self, name):
        status, containers = await self._status(name)
        if status["phase"] == "Failed":
            return verdict("Failed", status.get("reason"), status.get("message", ""))
        for container in containers:
            ended = container["state"].get("terminated") or container["lastState"].get("terminated", {})
            if ended.get("reason") == "StartError":  # It has counted as a run, so the real phase is Running.
                return verdict("Pending", "RunContainerError", ended["message"])
            if (waiting := container["state"].get("waiting", {})).get("reason", "").endswith("Error"):
                return verdict(status["phase"], waiting["reason"], waiting["message"])
        return "Running" if containers and all("running" in each["state"] for each in containers) else None

    async def restarts(self, name):
        return (await self._status(name))[1][0]["restartCount"]

    async def health(self, name):
        status, containers = await self._status(name)
        return {
            each["name"]: health_by_id(each["allocatedResourcesStatus"])
            for each in [*status.get("initContainerStatuses", []), *containers]
            if each.get("allocatedResourcesStatus")
        }

    async def inside(self, name, container):
        async def read():
            try:
                path = f"/api/v1/namespaces/default/pods/{name}/log?container={container}"
                return await self.api("GET", path)
            except ValueError:  # It has printed nothing yet.
                return None

        return {key: value for key, value in (await self.until(read)).items() if value}

    async def publish(self, stub):
        write = f"mkdir -p /var/run/cdi && cat >/var/run/cdi/{stub.name}.json"
        await asyncio.to_thread(self.cluster.lab, "exec", "sh", "-c", write, stdin=stub.spec())
        selector = {"cel": {"expression": f'device.driver == "{stub.name}"'}}
        await self.dra_api(
            "POST", "deviceclasses", {"metadata": {"name": stub.name}, "spec": {"selectors": [selector]}}
        )
        await self.dra_api("POST", "resourceslices", stub.slice(NODE))

    async def slices(self):
        return await asyncio.to_thread(claims.slices, self.cluster)

    async def delete_slices(self, driver):
        await self.dra_api("DELETE", f"resourceslices?fieldSelector=spec.driver={driver}")

    async def submit_with(self, pod, claim):
        name = claim["metadata"]["name"]
        if not await self.dra_api("GET", f"namespaces/default/resourceclaims/{name}"):
            await self.dra_api("POST", "namespaces/default/resourceclaims", claim)
        await self.submit(pod)

    async def republish(self, stub):
        await self.dra_api("PATCH", f"resourceslices/{stub.name}", {"spec": {"devices": stub.published}})

    async def _kubectl(self, *words, documents):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": documents})
        command = "exec", "kubectl", *words, "--filename", "-"
        return await asyncio.to_thread(self.cluster.lab, *command, stdin=text, check=False)

    async def apply(self, *documents):
        result = await self._kubectl("apply", "--validate=false", documents=documents)
        assert not result.returncode or "is invalid" in result.stderr, result.stderr
        return not result.returncode

    async def remove(self, *documents):
        result = await self._kubectl("delete", "--ignore-not-found", documents=documents)
        assert not result.returncode, result.stderr

    async def pass_on_tolerations(self, claim, device):
        """Allocates the claim, since before 1.35 the scheduler leaves its tolerations out (kubernetes#134479)."""
        if self.minor >= 35:
            return
        path = f"namespaces/default/resourceclaims/{claim['metadata']['name']}"
        (request,) = (await self.dra_api("GET", path))["spec"]["devices"]["requests"]
        result = device | {"request": request["name"], "tolerations": request["exactly"].get("tolerations", [])}
        await self.dra_api("PATCH", f"{path}/status", {"status": {"allocation": {"devices": {"results": [result]}}}})

    async def pod_objects(self):
        return (await self.api("GET", "/api/v1/namespaces/default/pods"))["items"]

    async def claims(self):
        return (await self.dra_api("GET", "namespaces/default/resourceclaims"))["items"]

    async def is_unschedulable(self, name):
        return any(
            each.get("reason") == "Unschedulable" for each in (await self._status(name))[0].get("conditions", ())
        )

    async def end(self, name):
        await self.delete(name)

    async def status(self, name):
        return {each["name"]: each.get("allocatedResourcesStatus", []) for each in (await self._status(name))[1]}

    async def phase(self, name):
        return (await self._status(name))[0]["phase"]
