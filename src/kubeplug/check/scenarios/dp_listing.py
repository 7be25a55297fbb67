"""A device plugin's registration and lists, as they were at its first start."""

from collections import Counter
from collections.abc import Sequence

from kubeplug.check.harness import Harness
from kubeplug.check.scenario import Fail, Skip, Suite, Warn, duration, judge, some
from kubeplug.model.text import counted
from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
from kubeplug.wire import methods
from kubeplug.wire.rpc import MAX_MESSAGE_BYTES, Status

SUITE = Suite[Harness]()


def _accepted(harness: Harness) -> list[Endpoint]:
    if found := [endpoint for endpoint in harness.node.registrations if endpoint.accepted]:
        return found
    raise Skip("no registration was accepted")


def _lists(harness: Harness) -> list[tuple[str, Sequence[tuple[str, str]]]]:
    """Each list that has devices, as their IDs and health."""
    found: list[tuple[str, Sequence[tuple[str, str]]]] = [
        (endpoint.resource, [(device.id, device.health) for device in received.message.devices])
        for endpoint in _accepted(harness)
        for received in endpoint.lists
        if received.message.devices
    ]
    if not found:
        raise Skip("no device was listed")
    return found


@SUITE.add(
    "dp.registration",
    why="The kubelet refuses a wrong version, resource name or endpoint, and the resource never appears.",
    fix="Register version v1beta1, a name such as example.com/gpu, and the socket's file name without its directory.",
    passive=True,
)
async def registration(harness: Harness) -> str:
    attempts = harness.node.registrations
    accepted = {one.resource for one in attempts if one.accepted}
    refused = [
        (one.resource, f"{one.resource} was refused: {one.ended or f'nothing answers on {one.path}'}")
        for one in attempts
        if not one.accepted
    ]
    if not attempts:
        raise Fail(some(harness.node.kubelet.plugins.problems.values()) or "no registration arrived")
    judge(
        failures=[text for resource, text in refused if resource not in accepted],
        warnings=[f"at first, {text}" for _, text in refused],
    )
    return f"{counted(len(accepted), 'resource')} accepted"


@SUITE.add(
    "dp.serve-before-register",
    why="The kubelet dials back during Register, and refuses a plugin whose socket is not there within 10 s.",
    fix="Listen on the socket and start serving, and only then call Register.",
    passive=True,
)
async def serves_first(harness: Harness) -> str:
    if not any(one.path for one in harness.node.registrations):
        raise Skip("no registration got as far as the kubelet's dial")
    accepted = {one.resource for one in harness.node.registrations if one.accepted}
    early = {name: f"{name} was registered before its socket existed" for name in sorted(harness.registered_early)}
    judge(failures=[text for name, text in early.items() if name not in accepted], warnings=early.values())
    return "the socket was there when Register arrived"


@SUITE.add(
    "dp.list-size",
    why="The kubelet drops a plugin whose device list is over 4 MiB, and the resource stays at zero.",
    fix="List fewer devices, with larger units or fewer replicas, or shorten their IDs.",
    passive=True,
)
async def list_size(harness: Harness) -> str:
    judge(
        failures=[
            f"{call.subject}: {call.error}"
            for call in harness.node.calls
            if call.method == methods.LIST_AND_WATCH.name and call.status == Status.RESOURCE_EXHAUSTED.name
        ]
    )
    sizes = [received.message.ByteSize() for endpoint in _accepted(harness) for received in endpoint.lists]
    if not sizes:
        raise Skip("no list came")
    text = f"the largest list has {max(sizes):,} of {MAX_MESSAGE_BYTES:,} bytes"
    if max(sizes) > MAX_MESSAGE_BYTES / 2:
        raise Warn(f"{text}, so a node with twice the devices loses them all")
    return text


@SUITE.add(
    "dp.first-list",
    why="After a reboot the kubelet fails every pod whose devices are not in the plugin's list yet.",
    fix="Discover the devices before registering, and send them all as soon as ListAndWatch is called.",
    needs=["dp.list-size"],
    passive=True,
)
async def first_list(harness: Harness) -> str:
    firsts = {one.resource: one for one in reversed(_accepted(harness)) if one.lists}
    judge(failures=[f"{one.resource} sent no list" for one in _accepted(harness) if one.resource not in firsts])
    judge(failures=[problem for one in firsts.values() if (problem := _piecemeal(one))])
    sizes = {name: [len(received.message.devices) for received in one.lists] for name, one in firsts.items()}
    judge(
        warnings=[
            f"the first list of {name} had {counts[0]:,} of its {counted(counts[-1], 'device')}"
            for name, counts in sizes.items()
            if counts[0] < counts[-1]
        ]
    )
    delays = {name: harness.clock.between(one.time, one.lists[0].time) for name, one in firsts.items()}
    judge(
        warnings=[
            f"the first list of {name} came {duration(delay)} after Register"
            for name, delay in delays.items()
            if delay > harness.timeouts.slow
        ]
    )
    if not (total := sum(counts[0] for counts in sizes.values())):
        raise Warn("it lists no devices, so nothing can be allocated; is the hardware there?")
    return f"{counted(total, 'device')} at once"


def _piecemeal(endpoint: Endpoint) -> str:
    lists = [{device.id for device in received.message.devices} for received in endpoint.lists]
    if lost := sorted(set().union(*lists) - lists[-1]):
        return f"a later list of {endpoint.resource} lacks {some(lost)}, and each list replaces the one before"
    return ""


@SUITE.add(
    "dp.stream-stays-open",
    why="When ListAndWatch ends, the kubelet marks every device unhealthy and never calls it again.",
    fix="Return from ListAndWatch only when the kubelet cancels it or the plugin stops.",
    passive=True,
)
async def stream_stays_open(harness: Harness) -> str:
    if not (listed := [one for one in _accepted(harness) if one.lists]):
        raise Skip("no list came")
    ended = [(one.resource, f"{one.resource}: {one.ended}") for one in listed if one.ended]
    judge(
        failures=[text for resource, text in ended if resource not in harness.resources],
        warnings=[f"{text}, and it registered again" for _, text in ended],
    )
    return "open after the first list"


@SUITE.add(
    "dp.health-strings",
    why="The kubelet treats every health but the exact string Healthy as unhealthy.",
    fix="Send exactly Healthy or Unhealthy.",
    passive=True,
)
async def health_strings(harness: Harness) -> str:
    odd = {
        (name, health)
        for name, devices in _lists(harness)
        for _, health in devices
        if health not in ("Healthy", "Unhealthy")
    }
    texts = [(health, f"{name} has the health {health!r}, which counts as unhealthy") for name, health in sorted(odd)]
    judge(
        failures=[text for health, text in texts if health.strip().lower() not in ("unhealthy", "unknown")],
        warnings=[text for _, text in texts],
    )
    return "all are Healthy or Unhealthy"


@SUITE.add(
    "dp.unique-ids",
    why="The kubelet keeps IDs in a set, so devices that share one count as a single device.",
    fix="Give every device and every replica an ID of its own, such as a serial number with a suffix.",
    passive=True,
)
async def unique_ids(harness: Harness) -> str:
    counts = [(name, Counter(id for id, _ in devices)) for name, devices in _lists(harness)]
    judge(
        failures=[f"{name} lists {id!r} {n} times" for name, ids in counts for id, n in ids.items() if n > 1],
        warnings=[f"{name} lists a device with an empty ID" for name, ids in counts if "" in ids],
    )
    return "no ID is repeated"
