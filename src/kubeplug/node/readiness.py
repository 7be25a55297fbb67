"""Tells whether a node has caught up with its plugins, after their start or the kubelet's."""

from collections.abc import Mapping

from kubeplug.model.dra_names import resource_attribute
from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
from kubeplug.node.node import Node


def has_caught_up(node: Node, healthy: Mapping[str, int]) -> bool:
    """Whether each resource has at least so many healthy devices, from a plugin that the kubelet can call."""

    def is_back(resource: str, count: int) -> bool:
        if not node.is_dra(name := resource_attribute(resource)):
            return not device_plugin_problem(node, resource, count)
        drivers = node.slices.drivers(name)
        return node.slices.allocatable[name] >= count and all(is_driver_ready(node, driver) for driver in drivers)

    return all(is_back(resource, count) for resource, count in healthy.items())


def listing_endpoint(node: Node, resource: str) -> Endpoint | None:
    """The device plugin that gets the resource's calls, if it is connected and has sent a list."""
    endpoint = node.kubelet.devices.serving.get(resource)
    return endpoint if endpoint and endpoint.connected and endpoint.lists else None


def device_plugin_problem(node: Node, resource: str, healthy: int, since: float = 0.0) -> str | None:
    """Says why the node lacks `healthy` devices from a device plugin that has registered after `since`."""
    if (now := len(node.kubelet.devices.state.listed(resource).healthy)) < healthy:
        return f"{resource} has {now:,} of {healthy:,} allocatable"
    endpoint = listing_endpoint(node, resource)
    return None if endpoint and endpoint.time >= since else f"{resource} is not registered"


def is_driver_ready(node: Node, driver: str) -> bool:
    """Whether the kubelet is connected to a DRA driver, and has its first health report if it expects one."""
    endpoints = node.kubelet.drivers.endpoints(driver)
    return any(each.connected and (each.health_reports or not each.health_service) for each in endpoints)
