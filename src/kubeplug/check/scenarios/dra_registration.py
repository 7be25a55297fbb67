"""A DRA driver's registration and ResourceSlices, at its first start."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kubeplug.check.harness import Harness
from kubeplug.check.scenario import Fail, Skip, Suite, Warn, duration, is_refusal, judge, some
from kubeplug.check.scenarios.start import CLOSE_TO_LIMIT, missed_for_load, plugin_infos
from kubeplug.cluster.api import Object
from kubeplug.model.limits import LONGEST_DRIVER_NAME
from kubeplug.model.names import domain_problem
from kubeplug.model.text import counted
from kubeplug.node.kubelet.pluginmanager import PluginInfo
from kubeplug.scheduling.devices import current_pools
from kubeplug.wire import dra_methods
from kubeplug.wire.client import dial
from kubeplug.wire.rpc import RpcError, Status

SUITE = Suite[Harness]()


def _registered(harness: Harness) -> list[PluginInfo]:
    if not (plugins := harness.registered_drivers()):
        raise Skip("no driver is registered")
    return list(plugins.values())


@SUITE.add(
    "dra.get-info",
    why="The kubelet gives GetInfo one second, and tries a driver that misses it again only after a growing delay.",
    fix="Answer from memory, with the type DRAPlugin and the driver's name, and create the socket only when ready.",
    passive=True,
)
async def get_info(harness: Harness) -> str:
    calls = [call for call in plugin_infos(harness) if not (call.reply and call.reply.type == "DevicePlugin")]
    answered = {call.subject: call for call in calls if call.reply}
    missed = [call for call in calls if not call.reply]
    failures = [f"{call.subject}: {call.error}" for call in missed if call.subject not in answered]
    for call in answered.values():
        if call.reply.type != dra_methods.PLUGIN_TYPE:
            failures.append(f"the type is {call.reply.type!r}, not {dra_methods.PLUGIN_TYPE}")
        elif problem := domain_problem(call.reply.name.lower().replace("kubernetes.io", "k8s.io"), LONGEST_DRIVER_NAME):
            failures.append(f"no ResourceSlice can have this driver name: {problem}")
    judge(
        failures=failures, warnings=[f"at first, {call.error}" for call in missed if not missed_for_load(harness, call)]
    )
    slowest, limit = max(map(harness.took, calls)), harness.node.timers.get_info
    if slowest > limit * CLOSE_TO_LIMIT:
        raise Warn(f"answered in {duration(slowest)}, which is close to the limit of {limit:g} s")
    return f"answered in {duration(slowest)}"


@SUITE.add(
    "dra.endpoint",
    why="The kubelet registers a driver without reaching its endpoint, and every prepare then fails.",
    fix="Serve the DRA socket before the registration socket, and give its absolute path as the host sees it.",
    needs=["dra.get-info"],
    passive=True,
)
async def endpoint(harness: Harness) -> str:
    judge(failures=[problem for problem in harness.node.kubelet.plugins.problems.values() if "endpoint" in problem])
    _registered(harness)
    judge(failures=await harness.unreachable_drivers())
    return "the kubelet is connected"


@SUITE.add(
    "dra.versions",
    why="The kubelet calls the first advertised version that it knows, and refuses a driver that has none.",
    fix="Advertise v1.DRAPlugin and then v1beta1.DRAPlugin, and serve each one that is advertised.",
    needs=["dra.get-info", "dra.endpoint"],
    passive=True,
)
async def versions(harness: Harness) -> str:
    plugins, problems = harness.registered_drivers(), harness.node.kubelet.plugins.problems
    replies = [
        call.reply for call in plugin_infos(harness) if call.reply and call.reply.type == dra_methods.PLUGIN_TYPE
    ]
    if any(reply.name not in plugins for reply in replies):
        raise Fail(f"it was refused: {some(problems.values())}")
    warnings, served = [], []
    for plugin in _registered(harness):
        known = [version for version in plugin.versions if version in dra_methods.PREPARE]
        for version in known:
            if not await _serves(harness, plugin, version):
                raise Fail(f"{plugin.name} advertises {version}, and does not serve it")
        if known[0] != (newest := next(iter(dra_methods.PREPARE))):
            warnings.append(f"{plugin.name} lists {known[0]} first, so no kubelet uses {newest}")
        served += known
    judge(warnings=warnings)
    return f"serves {some(served)}"


async def _serves(harness: Harness, plugin: PluginInfo, version: str) -> bool:
    method = dra_methods.PREPARE[version]
    try:
        async with dial(plugin.endpoint) as connection:
            call = harness.node.timeline.call(connection, version, method, method.request())
            await harness.within(harness.timeouts.wait, method.name, call)
    except RpcError as error:
        if not is_refusal(error):
            raise
        # Some servers' refusal of an unknown method has no content type.
        return error.status is not Status.UNIMPLEMENTED and "content-type" not in str(error).lower()
    return True


def _specs(harness: Harness, driver: str) -> list[Object]:
    return [found["spec"] for found in harness.node.slices.objects if found["spec"]["driver"] == driver]


@SUITE.add(
    "dra.slices-published",
    why="The API server refuses a whole ResourceSlice for one bad name or value, and no pod gets any of its devices.",
    fix="Publish slices for {node_name} under the registered name, and check names and lengths, in bytes, first.",
    passive=True,
)
async def slices_published(harness: Harness) -> str:
    drivers = [plugin.name for plugin in _registered(harness)]

    def devices(driver: str) -> int:
        return sum(len(spec.get("devices") or ()) for spec in _specs(harness, driver))

    await harness.wait(lambda: all(map(devices, drivers)))
    if without := [driver for driver in drivers if not _specs(harness, driver)]:
        others = {found["spec"]["driver"] for found in harness.node.slices.objects} - set(drivers)
        hint = f", but has some of {some(others)}" if others else "; the driver's log may say why"
        raise Fail(f"after {harness.timeouts.wait:g} s the node has no slice of {some(without)}{hint}")
    judge(
        warnings=[f"{driver} publishes no devices; is the hardware there?" for driver in drivers if not devices(driver)]
    )
    return f"the API server accepted {counted(sum(map(devices, drivers)), 'device')}"


@SUITE.add(
    "dra.slices-complete",
    why="The scheduler ignores a pool until all its slices are there, and refuses one that repeats a device's name.",
    fix="Give all of a pool's slices one generation and the true resourceSliceCount, and each device its own name.",
    needs=["dra.slices-published"],
    passive=True,
)
async def slices_complete(harness: Harness) -> str:
    def specs() -> list[Object]:
        return [spec for plugin in _registered(harness) for spec in _specs(harness, plugin.name)]

    if not await harness.wait(specs, harness.timeouts.start):
        raise Skip("there is no slice")
    await harness.wait(lambda: not any(_pool_problems(specs())))
    judge(failures=_pool_problems(specs()))
    return f"{counted(len(specs()), 'slice')}, in complete pools"


def _pool_problems(specs: Sequence[Object]) -> Iterator[str]:
    for current in current_pools(specs):
        pool, newest = current[0]["pool"]["name"], current[0]["pool"].get("generation", 0)
        for promised in {spec["pool"]["resourceSliceCount"] for spec in current} - {len(current)}:
            yield f"the pool {pool} has {counted(len(current), 'slice')} at generation {newest}, not {promised}"
        names = Counter(device["name"] for spec in current for device in spec.get("devices") or ())
        yield from (f"the pool {pool} has {name} {count} times" for name, count in names.items() if count > 1)
