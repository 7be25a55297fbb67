"""Pods on the checker's node."""

import secrets

from kubeplug.check.harness import Harness
from kubeplug.check.scenario import some
from kubeplug.model.edits import Edits
from kubeplug.node import Phase, Pod


def new_name() -> str:
    """For an object on the API server, which may be the user's."""
    return f"kubeplug-check-{secrets.token_hex(4)}"


async def pod_problems(harness: Harness) -> list[str]:
    """Waits until the kubelet has tried each pod, and says what keeps any from running on this machine."""
    node = harness.node
    await harness.wait(
        lambda: all(pod.phase is not Phase.PENDING or pod.reason for pod in node.pods),
        harness.timeouts.start * len(node.pods),
    )
    return [f"the pod {pod.key}: {problem}" for pod in node.pods for problem in _problems(harness, pod)]


def _problems(harness: Harness, pod: Pod) -> list[str]:
    if pod.phase is not Phase.RUNNING:
        return [f"{pod.reason}: {some([pod.message])}" if pod.reason else "the plugin gave no answer"]
    return [problem for container in pod.containers for problem in _missing(harness, container.edits)]


def _missing(harness: Harness, edits: Edits) -> list[str]:
    runtime = harness.runtime
    if problems := runtime.unresolved(edits.cdi_devices):
        return problems
    of_specs = runtime.contents(Edits(cdi_devices=edits.cdi_devices)).nodes
    paths = sorted(runtime.contents(edits).nodes - of_specs)
    return [f"the device {path!r} {problem}" for path in paths if (problem := runtime.node_problem(path))]
