"""The first start, which shows what kind of plugin it is and what it serves."""

import time

from kubeplug.check.harness import Bench
from kubeplug.check.scenario import Fail, Suite, duration, some
from kubeplug.node import Call
from kubeplug.node.kubelet.devicemanager.endpoint import Endpoint
from kubeplug.wire import methods

SUITE = Suite()

_QUIET = 0.4  # Nothing says how many resources a plugin has, so it is done when it pauses.


def plugin_infos(bench: Bench) -> list[Call]:
    return [call for call in bench.node.calls if call.method == methods.GET_INFO.name and call.seconds is not None]


@SUITE.add(
    "plugin.start",
    why="A plugin that exits, or never registers, gives the node no devices.",
    fix="Keep it in the foreground, and point it at {plugin_dir} or {root}, or use --standard-paths.",
    passive=True,
)
async def starts(bench: Bench) -> str:
    await _watch_debut(bench)
    bench.resources = {name: count for name, count in bench.allocatable().items() if bench.endpoint(name) is not None}
    bench.drivers = sorted(bench.registered_drivers())
    served = [*bench.resources, *bench.drivers]
    if bench.process.ended:
        raise Fail(f"it {bench.process.fate} {'after' if served else 'without'} registering{_last_words(bench)}")
    if not served:
        raise Fail(_why_nothing(bench))
    return f"serves {some(served)} after {duration(bench.startup)}"


async def _watch_debut(bench: Bench) -> None:
    node, limits, process = bench.node, bench.limits, await bench.launch()
    seen: set[Endpoint] = set()

    def state() -> tuple[object, ...]:
        for endpoint in set(node.registrations) - seen:
            seen.add(endpoint)
            if endpoint.path and not endpoint.path.exists():
                bench.registered_early.add(endpoint.resource)
        return len(seen), bench.allocatable(), list(bench.registered_drivers())

    def serving() -> bool:
        return bool(bench.registered_drivers()) or any(map(bench.endpoint, bench.allocatable()))

    def turned_away() -> bool:
        return bool(node.kubelet.plugins.problems) or any(endpoint.ended for endpoint in seen)

    def has_devices() -> bool:
        return bool(bench.registered_drivers()) or any(bench.allocatable().values())

    def all_listed() -> bool:
        return all(endpoint.lists or endpoint.ended for endpoint in seen)

    async def stays_quiet() -> bool:
        before = state()
        return not await bench.wait(lambda: state() != before, _QUIET)

    await bench.wait(lambda: state() and (process.ended or serving() or turned_away()), limits.start)
    bench.startup = time.monotonic() - process.started_at
    if seen or turned_away():  # A first refusal, or a first empty list, may not be the last word.
        await bench.wait(lambda: state() and (process.ended or has_devices()), limits.slow)
    deadline = time.monotonic() + limits.wait
    while serving() and not process.ended and time.monotonic() < deadline:
        if await stays_quiet() and all_listed():
            break


def _last_words(bench: Bench) -> str:
    return "".join(f"; its last line was: {line[:300]}" for line in bench.process.output.lines(1))


def _why_nothing(bench: Bench) -> str:
    registrations = bench.node.registrations
    reasons = [f"{one.resource}: {one.ended or 'no device list came'}" for one in registrations]
    reasons += [f"{path.name}: {problem}" for path, problem in bench.node.kubelet.plugins.problems.items()]
    if reasons:
        return f"it tried to register, and serves nothing: {some(reasons, 2, '; ')}"
    text = f"it did not register in {bench.limits.start:g} s"
    if bench.settings.knows_the_node:
        return text
    return f"{text}, and the command has no {{plugin_dir}} or {{root}}; if its paths are fixed, use --standard-paths"


(START,) = SUITE
