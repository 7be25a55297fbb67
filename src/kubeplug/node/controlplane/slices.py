"""The devices that DRA drivers publish for the node, as a scheduler sees them."""

import asyncio
from collections import Counter
from collections.abc import Collection, Sequence

from kubeplug.cluster.api import RESOURCE_SLICES, Cluster, Object, slices_of
from kubeplug.model.dra_names import RESOURCE_ATTRIBUTE, device_class_name, resource_attribute
from kubeplug.node.controlplane.classes import Classes
from kubeplug.node.controlplane.following import follow
from kubeplug.node.timeline import Timeline
from kubeplug.scheduling.claims import Request
from kubeplug.scheduling.devices import PublishedDevice, published_devices
from kubeplug.scheduling.taints import untolerated, with_rules


class Slices:
    def __init__(self, cluster: Cluster, node: str, timeline: Timeline) -> None:
        self._cluster, self._fields, self._timeline = cluster, slices_of(node), timeline
        self._one_at_a_time = asyncio.Lock()
        self.classes = Classes()
        self.objects: Sequence[Object] = []
        self.devices: Sequence[PublishedDevice] = []
        """Those of complete pools, with the taints of the `rules`."""
        self.rules: Sequence[Object] = []
        self.capacity: Counter[str] = Counter()
        """By `resource_of`. A name stays, with 0, when its slices are gone."""
        self.allocatable: Counter[str] = Counter()

    async def refresh(self) -> str:
        async with self._one_at_a_time:
            listing = await self._cluster.list(RESOURCE_SLICES, fields=self._fields)
            if listing.items != self.objects:
                self._show(listing.items)
            return listing.version

    async def follow(self) -> None:
        await follow(self._cluster, RESOURCE_SLICES, self.refresh, self._timeline, fields=self._fields)

    def apply_rules(self, rules: Sequence[Object]) -> None:
        if rules != self.rules:
            self.rules = rules
            self._show(self.objects)

    @property
    def complete(self) -> bool:
        """Whether every pool has all its slices, which is not so while a driver is writing one."""
        pools = Counter((each["spec"]["driver"], *sorted(each["spec"]["pool"].items())) for each in self.objects)
        return all(dict(pool[1:])["resourceSliceCount"] == count for pool, count in pools.items())

    def drivers(self, resource: str) -> set[str]:
        """The drivers that publish devices of the resource."""
        return {device.driver for device in self.devices if resource_of(device) == resource}

    def free(self, resource: str, taken: Collection[tuple[str, str, str]]) -> int:
        return sum(
            resource_of(each) == resource and not is_tainted(each) and each.key not in taken for each in self.devices
        )

    def offers(self, resource: str) -> bool:
        """Whether there are devices now for `selector` to ask for."""
        return bool(self.capacity[resource_attribute(resource)] or self.capacity[device_class_name(resource)])

    def selector(self, resource: str) -> Request | None:
        """The request for an extended resource. Without our attribute, `example.com/gpu` means `gpu.example.com`."""
        if name := self.classes.by_extended_resource.get(resource):
            return Request(device_class=name)
        if resource_attribute(resource) in self.capacity:
            return Request(resource=resource)
        return Request(driver=driver) if (driver := device_class_name(resource)) in self.capacity else None

    def class_selector(self, name: str) -> Request | None:
        """The request for a class that `kubeplug classes` would print, or that is named after its driver."""
        if declared := self.classes.selector(name):
            return declared
        if resource := next((each for each in self.capacity if "/" in each and device_class_name(each) == name), None):
            return Request(resource=resource)
        return Request(driver=name) if any(device.driver == name for device in self.devices) else None

    def _show(self, slices: Sequence[Object]) -> None:
        before = self.capacity, self.allocatable
        self.objects, self.devices = slices, [with_rules(each, self.rules) for each in published_devices(slices)]
        self.capacity = Counter(dict.fromkeys(self.capacity, 0))
        self.capacity.update(map(resource_of, self.devices))
        self.allocatable = Counter(resource_of(device) for device in self.devices if not is_tainted(device))
        for name, count in self.capacity.items():
            if (count, self.allocatable[name]) != (before[0][name], before[1][name]):
                self._timeline.note(name, f"{count} published, {self.allocatable[name]} without taints")
        self._timeline.touch()


def resource_of(device: PublishedDevice) -> str:
    """The resource that a device counts as: the attribute that kubeplug's drivers set, or else its driver's name."""
    return str(device.attribute(RESOURCE_ATTRIBUTE) or device.driver)


def is_tainted(device: PublishedDevice) -> bool:
    return bool(untolerated(device.body.get("taints", ()), ()))
