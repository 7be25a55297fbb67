"""What became of the devices of a pod that has a node. No I/O."""

import re
from collections.abc import Iterator

from kubeplug.cluster.api import Object
from kubeplug.fleet.findings import ON_THE_NODE, OUTAGE_HELP, PLUGIN_HELP, Finding
from kubeplug.fleet.objects import (
    Case,
    Fleet,
    allocated,
    container_statuses,
    extended_requests,
    in_order,
    plugin_requests,
)
from kubeplug.fleet.outages import in_no_slice
from kubeplug.fleet.stock import Stocktaker
from kubeplug.model.text import name_some

# The kubelet's and the runtimes' words.
_NO_PLUGIN_YET = re.compile("no healthy devices present|unregistered device|previously allocated devices")
_NO_DRIVER = re.compile("not registered|not found in the list of registered|connection (refused|error)")
_BAD_EDITS = re.compile("CDI|PreStartContainer|device (node|information)|generate spec.*/dev/|nvidia-container")
_NOT_STARTED = re.compile("(Container|Start|Hook).*Error|ContainerCannotRun")  # Other messages are the program's own.
_AFTER_PREPARE = re.compile("Pull|Created|Started|BackOff|Failed$|FailedCreatePodSandBox")
_UNPREPARED = "FailedPrepareDynamicResources"
_NOT_YET = ("ContainerCreating", "PodInitializing")

_REPLACE = "A rejected pod is never tried again: delete it, and create it anew if no controller does."


def explain_placed(case: Case, fleet: Fleet) -> list[Finding]:
    status, spec = case.pod.get("status", {}), case.pod["spec"]
    if not (extended_requests(spec) or spec.get("resourceClaims")):
        fix = "If it needs one, name the resource in a container's resources.limits, or give the pod a claim."
        return [Finding("not-asked", "The pod asks for no device.", fix, _troubles(case))]
    reason = status.get("reason", "")
    if reason == "UnexpectedAdmissionError" or reason.removeprefix("OutOf") in extended_requests(spec):
        return [_rejected(case, fleet)]
    if status.get("phase") in ("Succeeded", "Failed"):
        summary = f"The pod has ended ({reason or status['phase']}), and so holds no device."
        return [Finding("not-devices", summary, "See `kubectl logs`, and create it anew.", _troubles(case))]
    found = [*_unprepared(case, fleet), *_unused_claims(spec), *_sick(case, fleet)]
    if found:
        return found
    has = [f"{count} of {resource}" for resource, count in plugin_requests(case.pod).items()]
    has += ["/".join(key) for claim in case.claims.values() for key, _ in allocated(claim)]
    details = [f"It has {name_some(has, 10)}."] if has else []
    node = fleet.nodes.get(spec["nodeName"])
    if node and not node.ready:
        summary = f"The pod's node {node.name} is not ready, which is not about devices."
        return [Finding("not-devices", summary, f"See `kubectl describe node {node.name}`.", details)]
    if "deletionTimestamp" in case.pod["metadata"]:
        details += _stopped_plugins(fleet, spec["nodeName"])
        fix = (
            "If this lasts, see that its DRA driver runs, and read its log: the kubelet waits for it to release claims."
        )
        return [Finding("none", "The pod is terminating, and keeps its devices until it is gone.", fix, details)]
    if (troubles := _troubles(case)) or status.get("phase") != "Running":
        summary = "The pod is not running, and nothing says that its devices are the cause."
        return [Finding("not-devices", summary, "See `kubectl describe pod` and `kubectl logs`.", details + troubles)]
    fix = f"Nothing, if they work. After a replug a container keeps the old device node, which {ON_THE_NODE} shows."
    return [Finding("none", "The pod is running, and has its devices.", fix, details)]


def _stopped_plugins(fleet: Fleet, node: str) -> list[str]:
    return [f"{node}: {pod}" for pod in fleet.plugins.get(node, ()) if pod.trouble]


def _troubles(case: Case) -> list[str]:
    """What the kubelet says of the containers that do not run, or else its last warning about the pod."""
    status = case.pod.get("status", {})
    lines = [
        f"{container['name']}: {state['reason']}" + (f": {state['message']}" if state.get("message") else "")
        for container in container_statuses(case.pod)
        for state in container.get("state", {}).values()
        if state.get("reason") not in (None, "Completed", *_NOT_YET)
    ]
    if not lines and status.get("phase") == "Pending":
        failures = [each for each in in_order(case.events) if re.match("Failed(?!Scheduling|PrepareDyn)", each.reason)]
        lines = [f"{event.reason}: {event.message}" for event in failures[-1:]]
    return ([status["message"]] if status.get("message") else []) + lines


def _rejected(case: Case, fleet: Fleet) -> Finding:
    pod, stocktaker = case.pod, Stocktaker(fleet)
    node, message = pod["spec"]["nodeName"], pod["status"].get("message", "")
    details = [f"The kubelet says: {message}"]
    if "rpc error" in message:
        fix = f"Mend what the message names; the plugin's log on {node} has more. {_REPLACE}"
        return Finding("prepare-failed", f"The plugin on {node} failed to prepare the device.", fix, details)
    for resource in extended_requests(pod["spec"]) if node in fleet.nodes else ():
        stock = stocktaker.of_resource(fleet.nodes[node], resource)
        now = [f"{stock.free} of {stock.total} free"]
        now += [f"held by {name_some(stock.holder_names())}"] if stock.holders else []
        now += map(str, stock.outages[:3]) if resource in fleet.nodes[node].capacity else ()
        details.append(f"Now, {resource} on {node}: {'; '.join(now)}.")
    restarted = any(
        event.reason in ("Rebooted", "Starting") and event.time > pod["metadata"].get("creationTimestamp", "")
        for event in fleet.events.get(node, ())
    )
    has_run = "previously" in message or any(event.reason == "Started" for event in case.events)
    lasting = "To survive reboots, serve the devices through DRA, or run the plugin under systemd, before the kubelet."
    if _NO_PLUGIN_YET.search(message) and (restarted or has_run):
        summary = f"After a reboot or restart, the kubelet on {node} admitted the pod before its devices were back."
        return Finding("admission-after-reboot", summary, f"{_REPLACE} {lasting}", details)
    summary = f"The kubelet on {node} rejected the pod, as it could not give it its devices."
    if _NO_PLUGIN_YET.search(message):
        summary += " No plugin offered a healthy one at the time, as is usual just after a reboot."
        return Finding("admission-failed", summary, f"{_REPLACE} {lasting}", details)
    return Finding("admission-failed", summary, f"{_REPLACE} Leave nodeName unset, so that it waits instead.", details)


def _unprepared(case: Case, fleet: Fleet) -> Iterator[Finding]:
    node, containers = case.pod["spec"]["nodeName"], container_statuses(case.pod)
    steps = [each for each in in_order(case.events) if each.reason == _UNPREPARED or _AFTER_PREPARE.match(each.reason)]
    failures = [each.message for each in steps[-1:] if each.reason == _UNPREPARED]
    # The Event outlives the failure, so it counts only while the pod has got no further. A reboot ends containers.
    states = [(kind, state.get("reason")) for each in containers for kind, state in each.get("state", {}).items()]
    if failures and all(kind == "terminated" or reason in _NOT_YET for kind, reason in states):
        details = [f"The kubelet says: {failures[-1]}"]
        if _NO_DRIVER.search(failures[-1]) and not re.search("code = (?!Unavailable)|for claim", failures[-1]):
            details += _stopped_plugins(fleet, node)
            yield Finding("plugin-not-running", f"The DRA driver is not running on {node}.", PLUGIN_HELP, details)
        else:
            fix = f"Mend what the message names; the driver's log on {node} has more. The kubelet retries within 90 s."
            yield Finding("prepare-failed", f"The driver on {node} failed to prepare the claim.", fix, details)
    stopped = [each for each in containers if "running" not in each.get("state", {})]
    ends = [state for each in stopped for key in ("state", "lastState") for state in each.get(key, {}).values()]
    refusals = [state.get("message", "") for state in ends if _NOT_STARTED.search(state.get("reason", ""))]
    if messages := list(filter(_BAD_EDITS.search, refusals)):
        fix = "Check that the device exists on the node, that the runtime has CDI on, and reads the plugin's --cdi-dir."
        summary = f"The runtime on {node} cannot put the device into the container."
        yield Finding("prepare-failed", summary, fix, [f"It says: {messages[0]}"])


def _unused_claims(spec: Object) -> Iterator[Finding]:
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    used = {claim["name"] for container in containers for claim in container.get("resources", {}).get("claims", ())}
    if unused := [entry["name"] for entry in spec.get("resourceClaims", ()) if entry["name"] not in used]:
        fix = "If a container needs its devices, name the claim in that container's resources.claims."
        yield Finding("not-asked", f"The pod has the claim {name_some(unused)}, but no container uses it.", fix)


def _sick(case: Case, fleet: Fleet) -> Iterator[Finding]:
    mine = {key: result for claim in case.claims.values() for key, result in allocated(claim)}
    stocktaker = Stocktaker(fleet)
    node, outages = case.pod["spec"]["nodeName"], []
    published = {device.key: device for pool in stocktaker.pools for each in pool for device in each.devices}
    for key, result in mine.items():
        if key in published:
            outages += stocktaker.outages_of(published[key], node, result.get("tolerations", ()))
        elif stocktaker.has_pool(*key[:2]):
            told = [outage for outage in stocktaker.reported(node, key[0]) if outage.is_named(key[2])]
            outages += told or [in_no_slice(key[2])]
    by_state = {each.state: [str(other) for other in outages if other.state == each.state] for each in outages}
    unhealthy = [
        f"{item['resourceID']} is unhealthy" + (f": {item['message']}" if item.get("message") else "")
        for container in container_statuses(case.pod)
        for entry in container.get("allocatedResourcesStatus", ())
        for item in entry.get("resources", ())
        if item.get("health") == "Unhealthy"
    ]
    if unhealthy and not by_state.keys() & {"lost", "withheld"}:  # The kubelet calls those unhealthy too.
        by_state.setdefault("unhealthy", unhealthy)
    for state, lines in by_state.items():
        if state in ("cordoned", "withheld"):
            summary = f"The pod keeps a device that is {state}. No other pod gets it."
            yield Finding(state, summary, "Nothing, for this pod. Delete it to give the device up.", lines)
            continue
        fix = f"{OUTAGE_HELP[state]} Or delete the pod, so that the next one gets another."
        yield Finding(state, f"The pod has a device that is {state}.", fix, lines)
