"""A node's state as JSON data. The keys are a contract with users' scripts."""

from typing import Any

from kubeplug.model.device import Health
from kubeplug.model.text import excerpt, printable
from kubeplug.node import Container, Node, Pod
from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
from kubeplug.node.kubelet.dramanager.endpoint import DraEndpoint
from kubeplug.terminal.edits_json import edits_as_json
from kubeplug.wire.dra_methods import PLUGIN_TYPE


def status_report(node: Node) -> dict[str, Any]:
    state, allocated = node.kubelet.devices.state, node.allocated
    return {
        "kubeletVersion": node.kubelet_version,
        "kubeletRunning": node.kubelet_running,
        "nodeName": node.node_name,
        "capacity": node.capacity,
        "allocatable": node.allocatable,
        "free": {
            name: node.slices.free(name, allocated) if node.is_dra(name) else state.free_count(name)
            for name in node.capacity
        },
        "plugins": _plugins(node),
        "pods": [pod_report(pod) for pod in node.pods],
    }


def _plugins(node: Node) -> list[dict[str, Any]]:
    """The connected ones, the last attempt for each resource that has none, and sockets that fail to register."""
    connected = list(node.kubelet.devices.connected)
    served = {endpoint.resource for endpoint in connected}
    gone = {endpoint.resource: endpoint for endpoint in node.registrations if endpoint.resource not in served}
    reports = [_device_plugin(endpoint) for endpoint in sorted([*connected, *gone.values()], key=lambda e: e.resource)]
    running = node.kubelet.drivers.endpoints()
    drivers = {endpoint.driver for endpoint in running}
    ended = {endpoint.driver: endpoint for endpoint in node.dra_registrations if endpoint.driver not in drivers}
    reports += [_dra_driver(each, node) for each in sorted([*running, *ended.values()], key=lambda e: e.driver)]
    return reports + [
        _plugin(path.name, "", path, "refused", problem)
        for path, problem in sorted(node.kubelet.plugins.problems.items())
    ]


def _device_plugin(endpoint: Endpoint) -> dict[str, Any]:
    if endpoint.ended:
        state = "disconnected" if endpoint.accepted else "refused"
    else:
        state = "connected" if endpoint.accepted else "connecting"
    listed = endpoint.lists[-1].message.devices if endpoint.lists and not endpoint.ended else ()
    message = endpoint.ended or ("" if endpoint.lists else "it has sent no list yet")
    report = _plugin(endpoint.resource, "DevicePlugin", endpoint.path or endpoint.request.endpoint, state, message)
    return report | {"unhealthy": [device.id for device in listed if device.health != Health.HEALTHY]}


def _dra_driver(endpoint: DraEndpoint, node: Node) -> dict[str, Any]:
    published = any(device.driver == endpoint.driver for device in node.published)
    message = endpoint.ended or endpoint.problem or ("" if published else "it has published no devices yet")
    state = "connected" if endpoint.connected else "disconnected"
    return _plugin(endpoint.driver, PLUGIN_TYPE, endpoint.path, state, message) | {
        "unhealthy": node.kubelet.drivers.unhealthy(endpoint.driver),
        "services": list(filter(None, [endpoint.service, endpoint.health_reports and endpoint.health_service])),
    }


def _plugin(name: str, kind: str, socket: object, state: str, message: str) -> dict[str, Any]:
    texts = {"name": name, "type": kind, "endpoint": socket, "state": state, "message": message}
    return {key: excerpt(text) for key, text in texts.items()} | {"unhealthy": []}


def pod_report(pod: Pod) -> dict[str, Any]:
    return {
        "name": pod.name,
        "namespace": pod.namespace,
        "uid": pod.uid,
        "phase": pod.phase,
        "reason": pod.reason,
        "message": printable(pod.message),
        "containers": [_container(container) for container in pod.containers],
    }


def _container(container: Container) -> dict[str, Any]:
    return {
        "name": container.name,
        "role": container.role,
        "state": container.state,
        "restarts": container.restarts,
        "devices": [
            {"resource": each.resource, "id": each.id, "health": each.health}
            | ({"message": each.message} if each.message else {})
            for each in container.devices
        ],
        "allocatedResourcesStatus": container.allocated_resources_status,
        **edits_as_json(container.edits),
    }
