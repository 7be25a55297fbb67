"""A cluster whose scheduler, kubelet and plugin act at once, and have the faults that they are told to have."""

import asyncio
import itertools

from kubeplug.cluster import api
from tests.fleet import objects
from tests.fleet.objects import GPU

PLAIN_LOG = """\
#variables
HOSTNAME={name}
{variables}
#nodes
crw-rw-rw-    1 0        0           1,   3 Jan  1 00:00 /dev/null
{nodes}
#mounts
10 9 0:{number} / / ro - overlay overlay rw
#links
/sys/class/net/eth0/ 02:00:00:00:00:{number:02}
#end
"""
SOCKETS = [{"name": "sockets", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}]


def plugin_pod(name="vendor-0"):
    status = {"conditions": [{"type": "Ready", "status": "True"}]}
    body = objects.pod(name, on="a", namespace="system", status=status, volumes=SOCKETS)
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "vendor", "uid": "uid-vendor", "controller": True}
    body["metadata"] |= {"ownerReferences": [owner], "labels": {"pod-template-generation": "1"}}
    return body


class World:
    def __init__(self):
        self.objects, self.writes, self.logs = [], [], {}
        self.faults, self.denied = set(), set()
        self.held, self.freed, self.most_held = {}, set(), 0
        self.node_of = lambda index: f"195, {index} Jan  1 00:00 /dev/gpu{index}"
        self.before_write = lambda verb, kind, name: None
        self.is_restarted = False
        self._numbers = itertools.count(1)

    def serve(self, dra=False, count=2, **node):
        self.count, self.dra = count, dra
        self.node, self.plugin = objects.node(total=None if dra else count, **node), plugin_pod()
        annotations = {"deprecated.daemonset.template.generation": "1"}
        self.daemon_set = objects.made(
            "DaemonSet", "vendor", "system", {"annotations": annotations}, spec={"template": {"spec": {}}}
        )
        self.objects += [self.node, self.plugin, self.daemon_set]
        if dra:
            self.slice = objects.devices(*(objects.device(f"gpu-{index}") for index in range(count)))
            self.objects += [self.slice, objects.device_class()]

    def all(self, kind):
        return [body for body in self.objects if body["kind"] == kind.name]

    def made_by_checker(self):
        return [body for body in self.objects if "app.kubernetes.io/managed-by" in body["metadata"].get("labels", {})]

    def _allow(self, verb, kind):
        if "away" in self.faults:
            raise api.Unavailable(f"cannot {verb} {kind}: no usable answer")
        if (verb, kind.plural) in self.denied:
            raise api.Forbidden("forbidden", "a rule", "forbidden")

    def _find(self, kind, name, namespace):
        for body in self.all(kind):
            if (body["metadata"]["name"], body["metadata"].get("namespace")) == (name, namespace):
                return body
        raise api.NotFound(name)

    async def get(self, kind, name, *, namespace=None):
        self._allow("get", kind)
        return self._find(kind, name, namespace)

    async def each(self, kind, *, namespace=None, fields=None):
        self._allow("list", kind)
        for body in self.all(kind):
            if namespace in (None, body["metadata"].get("namespace")) and _has(body, fields or {}):
                yield body

    async def log(self, pod, *, namespace, container, last_lines=None):
        self._allow("get", api.PODS)
        return self.logs.get(pod, f"the log of {pod}")

    async def create(self, kind, body):
        if kind is api.ACCESS_REVIEWS:
            asked = body["spec"]["resourceAttributes"]
            resource = "/".join(filter(None, [asked["resource"], asked["subresource"]]))
            return {"status": {"allowed": (asked["verb"], resource) not in self.denied}}
        await self._write("create", kind, name := body["metadata"]["name"])
        if kind is api.PODS and "policy" in self.faults:
            raise api.Forbidden("denied by the policy 'only-our-registry'", reason="denied")
        if kind is api.PODS and "late-account" in self.faults:
            self.faults.remove("late-account")
            raise api.Forbidden("forbidden", reason='serviceaccount "default" not found')
        if any(each["metadata"]["name"] == name for each in self.all(kind)):
            raise api.Conflict(name)
        body = body | {"kind": kind.name, "metadata": body["metadata"] | {"uid": f"uid-{next(self._numbers):04}"}}
        self.objects.append(body)
        if kind is api.PODS:
            self._start(body)
        if kind is api.NAMESPACES and "answer-lost" in self.faults:
            raise api.Unavailable("cannot create namespaces: no usable answer")
        return body

    async def delete(self, kind, name, *, namespace=None, preconditions=None):
        await self._write("delete", kind, name)
        body = self._find(kind, name, namespace)
        if preconditions and preconditions["uid"] != body["metadata"]["uid"]:
            raise api.Conflict(name)
        self._remove(body)
        if body is self.plugin:
            self._restart()

    async def _write(self, verb, kind, name):
        self.before_write(verb, kind, name)
        await asyncio.sleep(0.01)
        self._allow(verb, kind)
        self.writes.append((verb, kind.name, name))

    def _remove(self, body):
        name = body["metadata"]["name"]
        inside = [
            each for each in self.objects if body["kind"] == "Namespace" and each["metadata"].get("namespace") == name
        ]
        for each in inside:
            self._remove(each)
        forgotten = "forgets-claims" in self.faults and self.is_restarted and name == "kubeplug-probe-1"
        if (forgotten and name in self.held) or any(each in self.objects for each in inside):
            body["metadata"]["deletionTimestamp"] = "now"
            return
        self.objects.remove(body)
        if body["kind"] == "Pod" and name in self.held:
            self.freed.add(self.held.pop(name))
            if "loses-freed" in self.faults:
                self.count = 1
                self.node["status"]["allocatable"][GPU] = "1"

    def _restart(self):
        self.is_restarted, self.plugin = True, plugin_pod(f"vendor-{next(self._numbers)}")
        self.objects.append(self.plugin)
        if "crashes" in self.faults:
            self.plugin["status"] = objects.waiting("CrashLoopBackOff")
        if "comes-back-short" in self.faults:
            self.node["status"]["allocatable"][GPU] = "1"
        if "renames" in self.faults:
            self.slice["spec"]["devices"] = [objects.device(f"new-{index}") for index in range(self.count)]
        holder = self._find(api.PODS, next(iter(self.held)), self.all(api.NAMESPACES)[0]["metadata"]["name"])
        if "kills-holder" in self.faults:
            holder["status"] = {"phase": "Failed", "containerStatuses": [_container("terminated", exitCode=137)]}
        if "evicts-holder" in self.faults:
            reason = {"reason": "DeletionByDeviceTaintManager", "message": "NoExecute taint"}
            holder["status"]["conditions"] = [{"type": "DisruptionTarget", "status": "True", **reason}]
        if "preempted" in self.faults:
            self._remove(holder)

    def _start(self, pod):
        name, spec, seen = pod["metadata"]["name"], pod["spec"], {"variables": "", "nodes": ""}
        if name != "no-device":
            if not (free := sorted(set(range(self.count)) - set(self.held.values()))):
                pod["status"] = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no room"}]}
                return
            self.held[name] = index = free[0]
            self.most_held = max(self.most_held, len(self.held))
            spec["nodeName"] = "a"
            if refusal := self._refusal(pod, index):
                pod["status"] = refusal
                return
            if self.is_restarted and "unstable-ids" in self.faults:
                index = 0
            node = self.node_of(index)
            seen = {"variables": f"ID={pod['metadata']['uid']}", "nodes": node and f"crw-rw-rw- 1 0 0 {node}"}
        spec["nodeName"] = "a"
        if "no-image" in self.faults:
            pod["status"] = objects.waiting("ImagePullBackOff", "no such host")
            return
        pod["status"] = {"phase": "Running", "containerStatuses": [_container("running") | {"containerID": name}]}
        seen["variables"] *= "gives-nothing" not in self.faults
        self.logs[name] = PLAIN_LOG.format(name=name, number=next(self._numbers), **seen)
        if "no-find" in self.faults:
            self.logs[name] = self.logs[name].replace("crw", "")

    def _refusal(self, pod, index):
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        if self.dra:
            claim = self._find(api.RESOURCE_CLAIMS, name, namespace)
            claim["status"] = objects.held(f"gpu-{index}", name)["status"]
            if "needs-parameters" in self.faults and not claim["spec"]["devices"]["config"]:
                event = objects.event("FailedPrepareDynamicResources", "no mode is given", about=name, kind="Pod")
                event["metadata"]["namespace"], event["involvedObject"]["uid"] = namespace, pod["metadata"]["uid"]
                self.objects.append(event | {"type": "Warning"})
                return objects.waiting("ContainerCreating")
        is_early = self.is_restarted and {"registers-late", "never-registers"} & self.faults
        self.faults -= {"registers-late"} if is_early else set()
        if is_early or ("keeps-books" in self.faults and index in self.freed):
            return {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "Allocate failed"}
        return None


def _container(state, **details):
    return {"name": "probe", "state": {state: details}}


def _has(body, fields):
    def value(path):
        found = body
        for step in path.split("."):
            found = found.get(step) or {}
        return found or ""

    return all(value(path) == wanted for path, wanted in fields.items())
