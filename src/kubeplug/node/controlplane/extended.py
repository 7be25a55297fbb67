"""Turns the limits that DRA serves into the requests of one claim, as the scheduler does. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from kubeplug.node.pods import ContainerSpec, Role


@dataclass(eq=False)
class LimitRequest:
    """One request, and the containers that get its devices."""

    resource: str
    count: int
    containers: list[str]


def limit_requests(containers: Sequence[ContainerSpec], resource: str, *, reuse: bool) -> list[LimitRequest]:
    """With `reuse`, an init container borrows whole requests from the containers that start after it.

    What init containers need beyond that is one more request, which they all use.
    """
    asking = [(container, count) for container in containers if (count := container.limits.get(resource))]
    own = {
        container.name: LimitRequest(resource, count, [container.name])
        for container, count in asking
        if container.role != Role.INIT or not reuse
    }
    extra = LimitRequest(resource, 0, [])
    for index, (container, count) in enumerate(asking):
        if container.name in own:
            continue
        missing = count
        for later, _ in asking[index + 1 :]:
            if missing > 0 and (request := own.get(later.name)):
                request.containers.append(container.name)
                missing -= request.count
        if missing > 0:
            extra.count = max(extra.count, missing)
            extra.containers.append(container.name)
    return [request for request in (extra, *own.values()) if request.count]
