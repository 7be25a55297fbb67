"""One look at a node: its resources, the slices that reach it, the classes, and who holds what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from kubeplug.check.deployed.rights import Right
from kubeplug.cluster import api
from kubeplug.cluster.api import Browser, Fields, Kind, Object
from kubeplug.errors import ConfigError
from kubeplug.fleet.objects import DeviceSummary, Fleet, NodeSummary, SliceSummary
from kubeplug.fleet.placement import matches
from kubeplug.fleet.selectors import selects
from kubeplug.fleet.stock import Stock, Stocktaker


@dataclass(frozen=True)
class ProbeTarget:
    """What probe pods ask for: an extended resource or, with a class, a DRA driver's devices."""

    name: str
    device_class: str = ""

    @property
    def is_dra(self) -> bool:
        return bool(self.device_class)

    def __str__(self) -> str:
        return f"the class {self.device_class} of the DRA driver {self.name}" if self.is_dra else self.name


@dataclass
class NodeSurvey:
    node: NodeSummary
    body: Object
    """The Node's."""
    fleet: Fleet = field(default_factory=Fleet)
    pods: list[Object] = field(default_factory=list)

    @property
    def drivers(self) -> list[str]:
        return sorted({found.driver for found in self.fleet.slices})

    def pools(self, driver: str) -> list[list[SliceSummary]]:
        """The newest slices of each."""
        return [pool for pool in Stocktaker(self.fleet).pools if pool[0].driver == driver]

    def devices(self, driver: str) -> list[DeviceSummary]:
        return [device for pool in self.pools(driver) for found in pool for device in found.devices]

    def may_select(self, device_class: str, devices: Sequence[DeviceSummary]) -> list[DeviceSummary]:
        """With those for which a selector cannot be read."""
        found = self.fleet.classes.get(device_class)
        return [each for each in devices if selects(found.selectors, each) is not False] if found else []

    def stock(self, target: ProbeTarget) -> Stock:
        taker = Stocktaker(self.fleet)
        if not target.is_dra:
            return taker.of_resource(self.node, target.name)
        stock = Stock()
        for pool in self.pools(target.name):
            devices = [device for found in pool for device in found.devices]
            stock += taker.of_pool(pool, self.may_select(target.device_class, devices))
        return stock


async def take_survey(browser: Browser, node: str, *, dra: bool = True, claims: bool = False) -> NodeSurvey:
    """What the user may not list is in `fleet.unread`. Claims are the only kind that is read for all nodes."""
    body = await _get_node(browser, node)
    survey = NodeSurvey(NodeSummary.of(body), body)
    fleet = survey.fleet
    fleet.add_node(body)

    async def read(kind: Kind, keep: Callable[[Object], None], fields: Fields | None = None) -> None:
        try:
            async for found in browser.each(kind, fields=fields):
                keep(found)
        except api.NotServed:
            pass
        except api.Forbidden as error:
            if not error.reason:
                raise
            fleet.unread[kind] = f"you may not {Right('list', kind)}" if error.rule else str(error)

    await read(api.PODS, survey.pods.append, {"spec.nodeName": node})
    for pod in survey.pods:
        fleet.add_pod(pod)
    if dra:
        own: list[Object] = []
        common: list[Object] = []
        await read(api.RESOURCE_SLICES, own.append, api.slices_of(node))
        await read(api.RESOURCE_SLICES, common.append, api.slices_of(""))
        own += _reaching(survey.node, common)
        fleet.slices = list(map(SliceSummary.of, own))
        await read(api.DEVICE_CLASSES, fleet.add_class)
    if fleet.slices:
        await read(api.DEVICE_TAINT_RULES, fleet.add_taint_rule)
    if claims:
        await read(api.RESOURCE_CLAIMS, fleet.add_claim)
    return survey


async def _get_node(browser: Browser, name: str) -> Object:
    try:
        return await browser.get(api.NODES, name)
    except api.NotServed:
        raise ConfigError("the server has no nodes, so it is no API server; check its URL") from None
    except api.Forbidden as error:
        if not error.rule:
            raise
        raise ConfigError("you may not get nodes; ask for that right, or use another --context") from None
    except api.NotFound:
        try:
            names = [found["metadata"]["name"] async for found in browser.each(api.NODES)]
        except api.ApiError:
            names = []
        near = get_close_matches(name, names, 1)
        fix = f"did you mean {near[0]}?" if near else "check --node and --context"
        raise ConfigError(f"there is no node {name!r}; {fix}") from None


def _reaching(node: NodeSummary, bodies: Sequence[Object]) -> list[Object]:
    """Of slices that are no one node's, the pools that this node reaches. Each keeps all its slices, to be counted."""

    def reaches(place: Object) -> bool:
        return place.get("nodeName", node.name) == node.name and matches(place.get("nodeSelector"), node)

    def pool_of(body: Object) -> tuple[str, str]:
        return body["spec"]["driver"], body["spec"]["pool"]["name"]

    slices = []
    for body in bodies:
        spec = body["spec"]
        devices = [device for device in spec.get("devices") or () if reaches(spec) and reaches(device)]
        slices.append(body | {"spec": spec | {"devices": devices}})
    reached = {pool_of(body) for body in slices if body["spec"]["devices"]}
    return [body for body in slices if pool_of(body) in reached]
