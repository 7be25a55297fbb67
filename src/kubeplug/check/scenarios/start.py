"""The first start, which shows what kind of plugin it is and what it serves."""

import time

from kubeplug.check.harness import Harness
from kubeplug.check.scenario import Fail, Suite, duration, some
from kubeplug.node import Call
from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
from kubeplug.wire import methods
from kubeplug.wire.rpc import Status

SUITE = Suite[Harness]()

CLOSE_TO_LIMIT = 0.7

_QUIET = 0.4  # Nothing says how many resources a plugin has, so it is done when it pauses.


def plugin_infos(harness: Harness) -> list[Call]:
    return [call for call in harness.node.calls if call.method == methods.GET_INFO.name and call.seconds is not None]


def missed_for_load(harness: Harness, get_info: Call) -> bool:
    """Whether the kubelet gave up on a call only because the machine was busy. It tries again by itself."""
    timed_out = get_info.status == Status.DEADLINE_EXCEEDED.name
    return timed_out and harness.took(get_info) < harness.node.timers.get_info * CLOSE_TO_LIMIT


@SUITE.add(
    "plugin.start",
    why="A plugin that exits, or never registers, gives the node no devices.",
    fix="Keep it in the foreground, and point it at {plugin_dir} or {root}, or use --standard-paths.",
    passive=True,
)
async def starts(harness: Harness) -> str:
    await _watch_first_start(harness)
    harness.resources = {
        name: count for name, count in harness.allocatable().items() if harness.endpoint(name) is not None
    }
    harness.drivers = sorted(harness.registered_drivers())
    served = [*harness.resources, *harness.drivers]
    if harness.process.ended:
        raise Fail(f"it {harness.process.fate} {'after' if served else 'without'} registering{harness.last_words()}")
    if not served:
        raise Fail(_why_nothing(harness))
    return f"serves {some(served)} after {duration(harness.startup)}"


async def _watch_first_start(harness: Harness) -> None:
    node, timeouts, process = harness.node, harness.timeouts, await harness.launch()
    seen: set[Endpoint] = set()

    def state() -> tuple[object, ...]:
        for endpoint in set(node.registrations) - seen:
            seen.add(endpoint)
            if endpoint.path and not endpoint.path.exists():
                harness.registered_early.add(endpoint.resource)
        return len(seen), harness.allocatable(), list(harness.registered_drivers())

    def serving() -> bool:
        return bool(harness.registered_drivers()) or any(map(harness.endpoint, harness.allocatable()))

    def turned_away() -> bool:
        last_call_counts = not any(missed_for_load(harness, call) for call in plugin_infos(harness)[-1:])
        return (bool(node.kubelet.plugins.problems) and last_call_counts) or any(endpoint.ended for endpoint in seen)

    def has_devices() -> bool:
        return bool(harness.registered_drivers()) or any(harness.allocatable().values())

    def all_listed() -> bool:
        return all(endpoint.lists or endpoint.ended for endpoint in seen)

    async def stays_quiet() -> bool:
        before = state()
        return not await harness.wait(lambda: state() != before, _QUIET)

    await harness.wait(lambda: state() and (process.ended or serving() or turned_away()), timeouts.start)
    harness.startup = harness.clock.since(process.started_at)
    if seen or turned_away():  # A first refusal, or a first empty list, may not be the last word.
        await harness.wait(lambda: state() and (process.ended or has_devices()), timeouts.slow)
    began = time.monotonic()
    while serving() and not process.ended and not harness.clock.has_passed(timeouts.wait, began):
        if await stays_quiet() and all_listed():
            break


def _why_nothing(harness: Harness) -> str:
    registrations = harness.node.registrations
    reasons = [f"{one.resource}: {one.ended or 'no device list came'}" for one in registrations]
    reasons += [f"{path.name}: {problem}" for path, problem in harness.node.kubelet.plugins.problems.items()]
    if reasons:
        return f"it tried to register, and serves nothing: {some(reasons, 2, '; ')}"
    text = f"it did not register in {harness.timeouts.start:g} s"
    if harness.settings.knows_the_node:
        return text
    return f"{text}, and the command has no {{plugin_dir}} or {{root}}; if its paths are fixed, use --standard-paths"


(START,) = SUITE
