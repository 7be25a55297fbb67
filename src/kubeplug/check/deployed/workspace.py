"""The namespace that holds all that a run makes, and its removal.

Its name follows from the node's. So two runs cannot probe one node at once, and what a killed run has left is found.
A later release must find it too, so the name, the label, the annotations and `PLAIN_POD` are a stored format.
"""

import hashlib
import secrets
from contextlib import suppress
from dataclasses import dataclass

from kubeplug.check.deployed.waiting import find, poll
from kubeplug.check.scenario import Fail, Warn, some
from kubeplug.cluster import api
from kubeplug.cluster.api import Kind, Object, Operator
from kubeplug.errors import ConfigError

LABELS = {"app.kubernetes.io/managed-by": "kubeplug-check"}
PLAIN_POD = "no-device"
"""It runs for as long as the run, so its end shows that the run is over."""

_VERSION, _NODE, _RUN = "check.kubeplug/version", "check.kubeplug/node", "check.kubeplug/run"
_CURRENT = "1"
_PRIORITY = -1000  # The cluster autoscaler adds no node for a pod below -10.


def namespace_for(node: str) -> str:
    return f"kubeplug-check-{hashlib.sha256(node.encode(errors='replace')).hexdigest()[:10]}"


@dataclass(frozen=True)
class Leftover:
    """Another run's namespace."""

    body: Object
    is_over: bool

    def __str__(self) -> str:
        metadata = self.body["metadata"]
        return f"the namespace {metadata['name']}, which a check made at {metadata.get('creationTimestamp')}"


class Workspace:
    def __init__(self, cluster: Operator, node: str, timeout: float) -> None:
        self.name = namespace_for(node)
        self.is_begun = False
        self._cluster, self._node, self._timeout = cluster, node, timeout
        self._run = secrets.token_hex(8)

    async def leftover(self) -> Leftover | None:
        if not (body := await find(self._cluster, api.NAMESPACES, self.name)):
            return None
        if not _is_ours(body):
            raise ConfigError(
                f"the namespace {self.name} is not the checker's, so it is left alone; remove it yourself"
            )
        if body["metadata"]["annotations"].get(_VERSION) != _CURRENT:  # Its run may have made more than we know of.
            raise ConfigError(f"a newer kubeplug made the namespace {self.name}, so it is left alone; use that one")
        phases = [pod.get("status", {}).get("phase") for pod in await self._pods() if _name(pod) == PLAIN_POD]
        return Leftover(body, "deletionTimestamp" in body["metadata"] or phases in (["Failed"], ["Succeeded"]))

    async def create(self) -> None:
        """Also a PriorityClass, the only way to keep a pod from preempting others. It goes when the namespace does."""
        annotations = {_VERSION: _CURRENT, _NODE: self._node, _RUN: self._run}
        metadata = {"name": self.name, "labels": LABELS, "annotations": annotations}
        self.is_begun = True  # A request that gets no answer may have been carried out.
        namespace = await self._cluster.create(api.NAMESPACES, {"metadata": metadata})
        owner = {"apiVersion": "v1", "kind": "Namespace", "name": self.name, "uid": namespace["metadata"]["uid"]}
        await self._remove_priority_class()
        await self._cluster.create(
            api.PRIORITY_CLASSES,
            {
                "metadata": metadata | {"ownerReferences": [owner]},
                "value": _PRIORITY,
                "preemptionPolicy": "Never",
                "description": "Probe pods of kubeplug check, which give way to all others.",
            },
        )

    async def remove(self, leftover: Leftover | None = None) -> None:
        """This run's namespace, or else `leftover`. Raises `Fail` while pods remain, and `Warn` if only it does.

        No pod is forced out: its device would count as free while a container may still have it.
        """
        run = _run_of(leftover.body) if leftover else self._run

        async def ours() -> Object | None:
            body = await find(self._cluster, api.NAMESPACES, self.name)
            return body if body and _run_of(body) == run else None

        async def is_gone() -> bool:
            if not (body := await ours()):
                return True
            # The namespace first, as it takes the rest along even if we get no further.
            await self._delete(api.NAMESPACES, body)
            for pod in await self._pods():
                await self._delete(api.PODS, pod)
            await self._remove_priority_class()
            return False

        if await poll(is_gone, max(self._timeout, 30)) or not (body := await ours()):
            return
        if pods := await self._pods():
            raise Fail(
                f"the pods {some(map(_name, pods))} in the namespace {self.name} are deleted, but have not ended"
            )
        reasons = [each["message"] for each in body.get("status", {}).get("conditions", ()) if each["status"] == "True"]
        raise Warn(f"the pods are gone, and the namespace {self.name} is still Terminating. {some(reasons)}".strip())

    async def _remove_priority_class(self) -> None:
        if (body := await find(self._cluster, api.PRIORITY_CLASSES, self.name)) and _is_ours(body):
            await self._delete(api.PRIORITY_CLASSES, body)

    async def _delete(self, kind: Kind, body: Object) -> None:
        if "deletionTimestamp" not in (metadata := body["metadata"]):
            with suppress(api.NotFound, api.Conflict):
                await self._cluster.delete(
                    kind, metadata["name"], namespace=metadata.get("namespace"), preconditions={"uid": metadata["uid"]}
                )

    async def _pods(self) -> list[Object]:
        return [pod async for pod in self._cluster.each(api.PODS, namespace=self.name)]


def _name(body: Object) -> str:
    return str(body["metadata"]["name"])


def _run_of(body: Object) -> str:
    return str(body["metadata"].get("annotations", {}).get(_RUN, ""))


def _is_ours(body: Object) -> bool:
    return bool(LABELS.items() <= body["metadata"].get("labels", {}).items() and _run_of(body))
