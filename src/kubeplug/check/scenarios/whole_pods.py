"""Whole pods, from admission to their end: the user's, or one for each resource and driver."""

from kubeplug.check.harness import Harness
from kubeplug.check.pods import new_name, pod_problems
from kubeplug.check.scenario import Skip, Suite, judge
from kubeplug.check.scenarios.dp_answers import NEEDS_PODS
from kubeplug.check.scenarios.dra_claims import NEEDS_PREPARE, usable
from kubeplug.errors import KubeplugError
from kubeplug.model.text import counted
from kubeplug.node import Request

SUITE = Suite[Harness]()


@SUITE.add(
    "plugin.pods",
    why="Calls that succeed one by one are of no use unless the pods that people write start and end.",
    fix="Mend what the pod's reason names, and put the DeviceClasses that a --manifest needs in the same file.",
)
async def pods(harness: Harness) -> str:
    node, count = harness.node, 0
    harness.needs_reset = True
    if not harness.settings.manifests:
        await _submit_own(harness)
        count = await _see_through(harness)
    for manifest in harness.settings.manifests:
        for driver in harness.drivers:
            await usable(harness, driver)
        await harness.within(
            harness.timeouts.start * len(manifest.objects.pods), manifest.name, node.apply(manifest.objects, None)
        )
        count += await _see_through(harness, f"{manifest.name}: ")
        await node.remove(manifest.objects, None)
    harness.needs_reset = False
    return f"{counted(count, 'pod')} started and ended"


async def _submit_own(harness: Harness) -> None:
    if failed := next((id for id in (*NEEDS_PODS, *NEEDS_PREPARE, "dra.cdi-names") if id in harness.failed), None):
        raise Skip(f"{failed} failed")
    for name in filter(harness.healthy, harness.resources):
        harness.node.submit({name: 1}, new_name())
    for driver in harness.drivers:
        await usable(harness, driver)
        harness.node.submit(Request(driver=driver, parameters=harness.settings.parameters), new_name())
    if not harness.node.pods:
        raise Skip("no device is healthy")


async def _see_through(harness: Harness, place: str = "") -> int:
    node = harness.node
    problems, started = await pod_problems(harness), node.pods
    for pod in started:  # Whatever the verdict, since a driver may have changed its hardware.
        try:
            await harness.within(harness.timeouts.start, f"the end of the pod {pod.key}", node.delete(pod, None))
        except KubeplugError as error:
            problems.append(str(error))
    judge(failures=[place + problem for problem in problems])
    return len(started)


(PODS,) = SUITE
