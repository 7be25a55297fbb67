"""The plugin's pod: which it is, and whether it would come back as it was."""

import re
from collections.abc import Sequence

from kubeplug.check.deployed.survey import NodeSurvey
from kubeplug.check.deployed.waiting import find
from kubeplug.check.scenario import some
from kubeplug.cluster import api
from kubeplug.cluster.api import Browser, Object
from kubeplug.errors import ConfigError
from kubeplug.fleet.objects import PluginPod, condition, container_statuses, host_paths
from kubeplug.fleet.placement import obstacle

_KUBELETS = re.compile(r".*/(device-plugins|plugins_registry)(/.*)?|.*/kubelet/?")


def name_of(pod: Object) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def controller_of(pod: Object) -> Object:
    return next((owner for owner in pod["metadata"].get("ownerReferences", ()) if owner.get("controller")), {})


def is_ready(pod: Object) -> bool:
    return condition(pod, "Ready").get("status") == "True" and "deletionTimestamp" not in pod["metadata"]


def trouble_of(pod: Object) -> str:
    """Why it is not ready, in the kubelet's words."""
    status = pod.get("status", {})
    if "deletionTimestamp" in pod["metadata"]:
        return "terminating"
    for container in container_statuses(pod):
        for kind, state in container.get("state", {}).items():
            if kind == "waiting" or state.get("exitCode"):
                return ": ".join(filter(None, [state.get("reason") or kind, state.get("message")]))
    return "not ready" if status.get("phase") == "Running" else str(status.get("phase", "Pending"))


def pods_named(survey: NodeSurvey, namespace: str, name: str) -> list[Object]:
    """The node's pods that have this name, or whose DaemonSet has."""
    return [
        pod
        for pod in survey.pods
        if pod["metadata"]["namespace"] == namespace
        and (pod["metadata"]["name"] == name or _daemon_set_of(pod) == name)
    ]


def advice(survey: NodeSurvey) -> str:
    likely = [found.owner for pod in survey.pods if _daemon_set_of(pod) and (found := PluginPod.of(pod))]
    return f"these look like plugins there: {some(likely, 5)}" if likely else "no pod there looks like a plugin"


async def restartable(browser: Browser, survey: NodeSurvey, named: tuple[str, str] | None) -> Object:
    """The pod that the user has named. Raises `ConfigError` unless it is safe to delete.

    Nothing in the API says which pod serves a device, so it is never guessed: the only one that looks like a plugin
    may be another's, while this one runs under systemd.
    """
    without = "or leave the restart out with --skip 'deployed.restart*'"
    if not named:
        raise ConfigError(
            f"name the pod to restart on {survey.node.name} with --plugin-pod NAMESPACE/DAEMONSET ({advice(survey)}), "
            + without
        )
    if not (pods := pods_named(survey, *named)):
        raise ConfigError(
            f"--plugin-pod: {survey.node.name} has no pod that is, or belongs to, {'/'.join(named)}; {advice(survey)}"
        )
    owner = _daemon_set_of(pods[0])
    daemon_set = await find(browser, api.DAEMON_SETS, owner, named[0]) if owner else None
    if problem := _danger(pods, daemon_set, survey):
        raise ConfigError(f"the pod {name_of(pods[0])} is not restarted, since {problem}; see to that, {without}")
    return pods[0]


def _daemon_set_of(pod: Object) -> str:
    owner = controller_of(pod)
    return str(owner["name"]) if (owner.get("apiVersion"), owner.get("kind")) == ("apps/v1", "DaemonSet") else ""


def _danger(pods: Sequence[Object], daemon_set: Object | None, survey: NodeSurvey) -> str:
    pod, owner = pods[0], controller_of(pods[0])
    if not any(map(_KUBELETS.fullmatch, host_paths(pod))):
        return "it mounts none of the kubelet's directories, and so is no plugin"
    if not owner:
        return "nothing would make it again"
    if owner["kind"] == "Node":
        return "it is a static pod, which the API server cannot restart"
    if not _daemon_set_of(pod):
        return f"it belongs to a {owner['kind']}, and only a DaemonSet is sure to make it again on this node"
    if not daemon_set or daemon_set["metadata"]["uid"] != owner["uid"] or "deletionTimestamp" in daemon_set["metadata"]:
        return "its DaemonSet is gone, and nothing would make it again"
    if len(pods) > 1 or sum(controller_of(other).get("uid") == owner["uid"] for other in survey.pods) > 1:
        return "several pods on the node answer to that name or DaemonSet, as during an update"
    if not is_ready(pod):
        return f"it is not ready now ({trouble_of(pod)})"
    if not _is_current(pod, daemon_set):
        return "its DaemonSet has changed, so a restart would be an update"
    # The pod has the tolerations that the controller adds. Its affinity is only the node's name.
    template = daemon_set["spec"]["template"]["spec"] | {"tolerations": pod["spec"].get("tolerations", [])}
    if found := obstacle(template, survey.node):
        return f"a new one would not be put on the node: {found[0]}"
    return ""


def _is_current(pod: Object, daemon_set: Object) -> bool:
    metadata, status = daemon_set["metadata"], daemon_set.get("status", {})
    generation = metadata.get("annotations", {}).get("deprecated.daemonset.template.generation")
    if generation and generation == pod["metadata"].get("labels", {}).get("pod-template-generation"):
        return True
    # A rollback counts the generation up, and keeps the pods.
    all_updated = status.get("updatedNumberScheduled", 0) == status.get("desiredNumberScheduled")
    return bool(all_updated and status.get("observedGeneration") == metadata.get("generation"))
