"""Whether a device plugin's answers give a container the right device, at its first start and at later ones."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from kubeplug.check.harness import Harness
from kubeplug.check.pods import pod_problems
from kubeplug.check.recovery import reboot_with_plugin, restart_plugin
from kubeplug.check.runtime import refusals
from kubeplug.check.scenario import Fail, Skip, Suite, judge, some
from kubeplug.check.scenarios.dp_allocation import SAMPLE, ContainerAnswer, allocate, judged_answers, spread
from kubeplug.check.sharing import Answers, Contents, swaps
from kubeplug.model.edits import Edits
from kubeplug.model.text import counted
from kubeplug.node import PodError

SUITE = Suite[Harness]()

NEEDS_PODS = [
    *("dp.allocate-one", "dp.allocate-repeated", "dp.preferred-allocation", "dp.pre-start"),
    *("dp.host-paths", "dp.cdi-names", "dp.container-edits"),
]

# Every container may open these, so a mount of one works.
_ALWAYS_ALLOWED = {f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "net/tun")}


@SUITE.add(
    "dp.container-edits",
    why="The kubelet passes an answer on unchecked, and the runtime then refuses the container or its device.",
    fix="Give each device the permissions rw and a container path, and each variable a name.",
    needs=["dp.allocate-one"],
)
async def container_edits(harness: Harness) -> str:
    answers = await judged_answers(harness)
    judge(
        failures=[problem for given in answers for problem in (*refusals(given.edits), *_unusable(given))],
        warnings=[problem for given in answers for problem in _mounted_devices(harness, given.edits)],
    )
    return f"a runtime accepts {counted(len(answers), 'answer')}"


def _unusable(given: ContainerAnswer) -> Iterator[str]:
    for host, container in given.nodes:
        if not container:
            yield f"the device {host} has no container path, which the kubelet does not fill in"
    for host, container in given.mounts:
        if not container:
            yield f"the mount {host} has no container path, which the kubelet does not fill in"
    for node in given.edits.nodes:
        if node.permissions and not {"r", "w"} & set(node.permissions):
            yield f"the device {node.host_path} has the permissions {node.permissions!r}, so it cannot be opened"


def _mounted_devices(harness: Harness, edits: Edits) -> Iterator[str]:
    allowed = _ALWAYS_ALLOWED | harness.runtime.contents(edits).nodes if edits.mounts else ()
    for mount in edits.mounts:
        if harness.runtime.is_device(mount.host_path) and harness.runtime.real_path(mount.host_path) not in allowed:
            yield f"the device {mount.host_path} is only mounted, so only a privileged container can open it"


async def contents_by_id(harness: Harness, resource: str, ids: Sequence[str]) -> dict[str, Contents]:
    """Specs and links are read after the last answer, which may have overwritten those of the first."""
    answers = {id: await allocate(harness, resource, [id]) for id in ids}
    return {id: harness.runtime.contents(given.edits) for id, given in answers.items()}


@SUITE.add(
    "dp.distinct-devices",
    why="The kubelet counts IDs and never looks at the answers, so pods that get one device for two IDs share it.",
    fix="Answer with the device of the very ID that is asked for. If IDs share one on purpose, use --shared.",
    needs=["dp.allocate-one", "dp.allocate-repeated"],
)
async def distinct_devices(harness: Harness) -> str:
    judged = []
    for name, healthy in harness.healthy_by_resource(2).items():
        by_id, shared = await contents_by_id(harness, name, spread(healthy, SAMPLE)), harness.settings.is_shared(name)
        for _ in range(0 if shared else 2):
            again = await contents_by_id(harness, name, healthy[:1])
            judge(failures=[f"{name}: {swap}" for swap in swaps(by_id, again)])
        try:
            together = harness.runtime.contents((await allocate(harness, name, spread(healthy, 4))).edits)
        except Fail:  # Another scenario judges that.
            together = None
        listed = harness.node.kubelet.devices.state.listed(name)
        numa_nodes = {id: frozenset(on) for id, on in listed.numa_nodes.items()}
        judged.append(Answers(name, by_id, shared, numa_nodes, together, harness.runtime.like))
    return judge_sharing(judged)


def judge_sharing(judged: Sequence[Answers]) -> str:
    if not (judged := [answers for answers in judged if any(answers.by_id.values())]):
        raise Skip("the answers give a container nothing")
    judge(
        failures=[text for answers in judged for text in answers.mistakes()],
        warnings=[text for answers in judged for text in answers.doubts()],
    )
    return some((answers.summary for answers in judged), separator="; ")


@SUITE.add(
    "dp.container-restart",
    why="The kubelet starts a container again with the answer that it has stored, and never repeats Allocate.",
    fix="Keep what an answer names across restarts, write CDI specs at every start, and let PreStartContainer rely "
    "on no earlier Allocate.",
    needs=[*NEEDS_PODS, "dp.sigkill", "dp.stable-ids"],
)
async def container_restart(harness: Harness) -> str:
    node, runtime = harness.node, harness.runtime
    for name in harness.healthy_by_resource():
        node.submit({name: 1})
    harness.needs_reset = True
    if problems := await pod_problems(harness):
        raise Skip(f"before any restart, {problems[0]}")
    mounts = [mount.host_path for pod in node.pods for mount in pod.edits.mounts if runtime.exists(mount.host_path)]
    names = [name for pod in node.pods for name in pod.edits.cdi_devices]

    async def judge_pods(occasion: str) -> None:
        await harness.wait(lambda: not runtime.unresolved(names), harness.timeouts.slow)
        gone = [f"the mount {path!r} is gone" for path in mounts if not runtime.exists(path)]
        judge(failures=[f"after {occasion}, {problem}" for problem in (*await pod_problems(harness), *gone)])

    await restart_plugin(harness)
    for pod in node.pods:
        with suppress(PodError):
            await harness.within(node.timers.pre_start, "PreStartContainer", node.restart_container(pod, timeout=None))
    await judge_pods("the plugin's restart")
    if not names:
        return "containers start again after the plugin's restart"
    await reboot_with_plugin(harness)
    await judge_pods("a reboot has erased the CDI specs")
    return "containers start again after the plugin's restart, and after a reboot"
