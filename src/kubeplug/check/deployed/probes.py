"""Probe pods: each asks for one device or none, prints what it sees, and stays until it is deleted."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from kubeplug.check.deployed.plan import ProbePlan
from kubeplug.check.deployed.plugin_pod import trouble_of
from kubeplug.check.deployed.settings import DeployedSettings
from kubeplug.check.deployed.view import SCRIPT, ContainerView
from kubeplug.check.deployed.waiting import find, poll
from kubeplug.check.deployed.workspace import LABELS, PLAIN_POD
from kubeplug.check.scenario import Fail, Skip, duration
from kubeplug.cluster import api
from kubeplug.cluster.api import Object, Operator
from kubeplug.fleet.objects import EventSummary, allocated, condition, in_order
from kubeplug.scheduling.devices import DeviceKey
from kubeplug.scheduling.taints import EVICTED

_CONTAINER = "probe"
_NO_IMAGE = ("ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName")
_NOBODY = 65534


class NotScheduled(Skip):
    """The scheduler finds no room for a probe."""


class Refused(Fail):
    """The kubelet does not start a probe."""


class NoImage(Refused):
    pass


@dataclass
class Probe:
    name: str
    has_claim: bool
    container: str = ""
    """Its ID."""
    view: ContainerView = ContainerView({}, {}, {}, {})  # noqa: RUF009
    """For one with a device, only what came with it."""
    device: DeviceKey | None = None
    is_share: bool = False
    """Whether the scheduler gave it a part of a device that allows several allocations."""

    def has_device_of(self, other: "Probe") -> bool:
        return self.device == other.device if self.device else self.view.is_same_device(other.view)


class Probes:
    def __init__(
        self,
        cluster: Operator,
        settings: DeployedSettings,
        plan: ProbePlan,
        namespace: str,
        note: Callable[[str], None],
    ) -> None:
        self._cluster, self._settings, self._plan, self._namespace, self._note = (
            cluster,
            settings,
            plan,
            namespace,
            note,
        )
        self._plain = ContainerView({}, {}, {}, {})
        self._count = 0
        self.asking: list[Probe] = []
        """Those that may hold a device: from before they are made until they are seen to be gone."""

    async def start_plain(self) -> ContainerView:
        """One with no device, which shows that pods can run at all, and what they have anyway."""
        probe = Probe(PLAIN_POD, has_claim=False)

        async def admitted() -> Object | None:
            try:
                return await self._cluster.create(api.PODS, self._pod(probe.name, {}))
            except api.Forbidden as error:
                # A new namespace's service account, and a new class, take a moment to be known.
                if "serviceaccount" in error.reason.lower() or "no PriorityClass" in error.reason:
                    return None
                raise

        if not await poll(admitted, self._settings.timeout):
            await self._cluster.create(api.PODS, self._pod(probe.name, {}))
        await self._see_running(probe, patient=True)
        self._plain = probe.view
        return probe.view

    async def start(self, *, patient: bool = True) -> Probe:
        """One with a device. Unless `patient`, it does not wait for the kubelet to try a failed prepare again."""
        if len(self.asking) >= self._plan.devices:
            raise Skip("an earlier probe may still hold its device, and no more are taken than was said")
        self._count += 1
        probe = Probe(f"kubeplug-probe-{self._count}", self._plan.target.is_dra)
        self.asking.append(probe)
        if probe.has_claim:
            await self._cluster.create(api.RESOURCE_CLAIMS, self._claim(probe.name))
        await self._cluster.create(api.PODS, self._pod(probe.name, {self._plan.target.name: "1"}))
        self._note(f"{probe.name}: asks for a device")
        await self._see_running(probe, patient=patient)
        probe.view = probe.view.beyond(self._plain)
        self._note(f"{probe.name}: runs, with {probe.view or 'nothing'}")
        if not probe.view:
            raise Fail(f"{probe.name} runs, but has no device node, mount, variable or interface that other pods lack")
        return probe

    async def end(self, probe: Probe) -> None:
        """Returns once its device is free. A pod goes only when the kubelet has had its claim unprepared."""
        self._note(f"{probe.name}: deleted")
        for kind in [api.PODS, *[api.RESOURCE_CLAIMS] * probe.has_claim]:

            async def is_gone(kind: api.Kind = kind) -> bool:
                if (body := await self._find(kind, probe)) and "deletionTimestamp" not in body["metadata"]:
                    with suppress(api.NotFound):
                        await self._cluster.delete(kind, probe.name, namespace=self._namespace)
                return not body

            if not await poll(is_gone, self._settings.timeout):
                late = (
                    f"the {kind.name} {probe.name} is still there {duration(self._settings.timeout)} after its deletion"
                )
                if kind is api.PODS and probe.has_claim:
                    raise Fail(f"{late}, as when NodeUnprepareResources fails")
                raise Skip(f"{late}, which is not up to the plugin")
        self.asking.remove(probe)
        self._note(f"{probe.name}: gone")

    async def confirm_running(self, probe: Probe) -> None:
        pod = await self._present(probe)
        if _running_container(pod) != probe.container:
            raise Fail(f"{probe.name}, which held a device, has stopped: {_ending(pod)}")

    async def _see_running(self, probe: Probe, *, patient: bool) -> None:
        clock = asyncio.get_running_loop().time
        began, seconds, told = clock(), self._settings.timeout, ""

        async def running() -> Object | None:
            nonlocal told
            pod = await self._present(probe)
            if _running_container(pod):
                return pod
            if pod.get("status", {}).get("phase") in ("Failed", "Succeeded"):
                if pod["status"].get("reason", "").startswith("OutOf") and "/" not in pod["status"]["reason"]:
                    raise Skip(f"the node is full: {_ending(pod)}")
                raise Refused(f"{probe.name} has failed: {_ending(pod)}")
            if not pod["spec"].get("nodeName"):
                scheduled = condition(pod, "PodScheduled")
                # The scheduler may not yet know of a device that has just come free, so it gets a while.
                if clock() - began >= (seconds / 4 if scheduled else seconds):
                    reason = scheduled.get("message", "the scheduler has not looked at it")
                    raise NotScheduled(f"{probe.name} is not scheduled: {reason}")
                return None
            if (trouble := trouble_of(pod)).startswith(_NO_IMAGE):
                raise NoImage(f"{probe.name} does not start: {trouble}")
            warning, times = await self._last_warning(pod)
            if (latest := f"{warning.reason}: {warning.message}" if warning else trouble) != told:
                told = latest
                self._note(f"{probe.name}: {told}")
            if warning and warning.reason == "FailedPrepareDynamicResources" and times > patient:
                raise Refused(f"{probe.name} does not start: {told}")
            return None

        if not (pod := await poll(running, seconds)):
            raise Refused(f"{probe.name} has not started in {duration(seconds)}: {told}")
        probe.container = _running_container(pod)
        own_names = [pod["metadata"]["uid"], probe.name]
        if probe.has_claim:
            claim = await self._cluster.get(api.RESOURCE_CLAIMS, probe.name, namespace=self._namespace)
            own_names.append(claim["metadata"]["uid"])
            for probe.device, result in allocated(claim):
                probe.is_share = "shareID" in result

        async def printed() -> list[ContainerView]:
            log = await self._cluster.log(probe.name, namespace=self._namespace, container=_CONTAINER)
            return [] if (view := ContainerView.parse(log, own_names)) is None else [view]

        if not (views := await poll(printed, self._settings.timeout)):
            raise Skip(f"{probe.name} runs, but its log does not say what it sees")
        probe.view = views[0]

    async def _present(self, probe: Probe) -> Object:
        pod = await self._find(api.PODS, probe)
        if pod and (disruption := condition(pod, "DisruptionTarget")).get("status") == "True":
            text = f"{probe.name} was evicted: {disruption.get('message') or disruption.get('reason')}"
            raise Fail(text) if disruption.get("reason") == EVICTED else Skip(text)
        if not pod or "deletionTimestamp" in pod["metadata"]:
            async for event in self._cluster.each(api.EVENTS, namespace=self._namespace):
                if (event["involvedObject"].get("name"), event.get("reason")) == (
                    probe.name,
                    "DeviceTaintManagerEviction",
                ):
                    raise Fail(f"{probe.name} was evicted, for a NoExecute taint on its device")
            raise Skip(f"{probe.name} was deleted by somebody else, or gave way to another pod")
        if pod.get("status", {}).get("reason") == "DeadlineExceeded":
            raise Skip(f"{probe.name} has reached the end of its lifetime")
        return pod

    async def _last_warning(self, pod: Object) -> tuple[EventSummary | None, int]:
        """Returns the pod's last warning, and how often the kubelet has given its reason."""
        about = {"involvedObject.uid": pod["metadata"]["uid"], "type": "Warning"}
        bodies = [body async for body in self._cluster.each(api.EVENTS, namespace=self._namespace, fields=about)]
        if not (
            events := [each for each in in_order(map(EventSummary.of, bodies)) if each.reason != "FailedScheduling"]
        ):
            return None, 0
        return events[-1], sum(body.get("count") or 1 for body in bodies if body.get("reason") == events[-1].reason)

    async def _find(self, kind: api.Kind, probe: Probe) -> Object | None:
        return await find(self._cluster, kind, probe.name, self._namespace)

    def _metadata(self, name: str) -> Object:
        return {"name": name, "namespace": self._namespace, "labels": LABELS}

    def _pod(self, name: str, devices: dict[str, str]) -> Object:
        """It meets Pod Security's `restricted`. The scheduler places it, since only that knows what is free."""
        settings, claims = self._settings, bool(devices) and self._plan.target.is_dra
        resources: Object = {
            "requests": {"cpu": "10m", "memory": "16Mi"},
            "limits": {"cpu": "500m", "memory": "128Mi"} | ({} if claims else devices),
        }
        on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [settings.node]}]}
        container = {
            "name": _CONTAINER,
            "image": settings.image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["sh", "-c", SCRIPT, "sh", str(2 * settings.lifetime)],
            "resources": resources | ({"claims": [{"name": "device"}]} if claims else {}),
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": True,
            },
        }
        spec = {
            "containers": [container],
            "resourceClaims": [{"name": "device", "resourceClaimName": name}] if claims else [],
            "affinity": {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}}
            },
            "tolerations": list(self._plan.tolerations),
            "priorityClassName": self._namespace,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": settings.lifetime,
            "terminationGracePeriodSeconds": 2,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "dnsPolicy": "Default",
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _NOBODY,
                "runAsGroup": _NOBODY,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        return {"metadata": self._metadata(name), "spec": spec}

    def _claim(self, name: str) -> Object:
        target, parameters = self._plan.target, self._settings.parameters
        selector = {"cel": {"expression": f'device.driver == "{target.name}"'}}
        request = {"name": "device", "exactly": {"deviceClassName": target.device_class, "selectors": [selector]}}
        config = [] if parameters is None else [{"opaque": {"driver": target.name, "parameters": parameters}}]
        return {"metadata": self._metadata(name), "spec": {"devices": {"requests": [request], "config": config}}}


def _container_status(pod: Object) -> Object:
    return next((each for each in pod.get("status", {}).get("containerStatuses", ()) if each["name"] == _CONTAINER), {})


def _running_container(pod: Object) -> str:
    status = _container_status(pod)
    return str(status.get("containerID", "")) if "running" in status.get("state", {}) else ""


def _ending(pod: Object) -> str:
    status = pod.get("status", {})
    source = status if status.get("reason") else _container_status(pod).get("state", {}).get("terminated", {})
    code = f"exit code {source['exitCode']}" if "exitCode" in source else ""
    return ": ".join(filter(None, [source.get("reason"), source.get("message") or code])) or trouble_of(pod)
