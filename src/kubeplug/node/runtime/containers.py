"""What the API server and the container runtime would remember while the kubelet is down."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from kubeplug.cluster.api import Object
from kubeplug.model.device import Health
from kubeplug.model.edits import Edits
from kubeplug.node.kubelet.devicemanager.state import DeviceState
from kubeplug.node.pods import ClaimedDevice, Container, ContainerSpec, HeldDevice, Phase, Pod, PodSpec, Rejection, Role

HealthOf = Callable[[str, str, str], tuple[Health, str]]
"""From a DRA device's driver, pool and name, its health and message."""


@dataclass
class ContainerRecord:
    spec: ContainerSpec
    state: str = "waiting"
    starts: int = 0
    edits: Edits = field(default_factory=Edits)
    devices: list[tuple[str, str]] = field(default_factory=list)
    """Resource and ID. A running container keeps them even if the kubelet loses its checkpoint."""
    claimed: Sequence[ClaimedDevice] = ()


class PodRecord:
    def __init__(self, spec: PodSpec) -> None:
        self.spec = spec
        self.containers = {container.name: ContainerRecord(container) for container in spec.containers}
        self.failed = False
        self.problem: Rejection | None = None
        """Why it has failed, or why it waits."""
        self.syncing = True
        """The present kubelet has yet to finish its first try at this pod."""
        self.scheduled = not spec.claims
        self.results: Sequence[Object] = ()
        """Of its claims' allocations."""
        self.eviction: Rejection | None = None
        self.has_sandbox = False
        self.terminating = False
        self.finished = asyncio.Event()
        """Set once a terminating pod's claims are unprepared."""

    @property
    def allocated(self) -> list[tuple[str, str, str]]:
        return [(each["driver"], each["pool"], each["device"]) for each in self.results if not each.get("adminAccess")]

    @property
    def running(self) -> set[str]:
        return {name for name, container in self.containers.items() if container.state == "running"}

    def fail(self, rejection: Rejection) -> None:
        self.failed, self.problem = True, rejection
        self._end_containers()

    def terminate(self) -> None:
        self.terminating, self.syncing, self.problem = True, True, None
        self._end_containers()

    def _end_containers(self) -> None:
        for container in self.containers.values():
            container.state = "terminated" if container.starts else "waiting"
            container.devices, container.claimed = [], ()

    def lose_power(self) -> None:
        self.has_sandbox = False
        for container in () if self.failed or self.terminating else self.containers.values():
            container.state = "waiting"

    def snapshot(self, state: DeviceState, health_of: HealthOf) -> Pod:
        containers = [
            Container(
                name=name,
                role=Role(record.spec.role),
                state=record.state,
                restarts=max(record.starts - 1, 0),
                devices=[
                    *(HeldDevice(*each, state.health_in_pod(*each), status_ids=each[1:]) for each in record.devices),
                    *_held([each for each in record.claimed if each.granted], health_of),
                ],
                edits=record.edits,
                others_in_status=list(_held([each for each in record.claimed if not each.granted], health_of)),
            )
            for name, record in self.containers.items()
        ]
        waiting = any(container.state == "waiting" for container in containers)
        phase = Phase.FAILED if self.failed else Phase.PENDING if waiting else Phase.RUNNING
        problem = self.problem or self.eviction
        return Pod(
            name=self.spec.name,
            namespace=self.spec.namespace,
            uid=self.spec.uid,
            phase=Phase.TERMINATING if self.terminating else phase,
            reason=problem.reason if problem else "",
            message=str(problem or ""),
            containers=containers,
        )


def _held(entries: Sequence[ClaimedDevice], health_of: HealthOf) -> Iterator[HeldDevice]:
    """A driver may name one device in several entries."""
    by_device: dict[tuple[str, str, str, str], list[ClaimedDevice]] = {}
    for entry in entries:
        by_device.setdefault((str(entry.use), entry.driver, entry.pool, entry.name), []).append(entry)
    for (use, driver, pool, name), same in by_device.items():
        shown = tuple(dict.fromkeys(entry.status_id for entry in same if entry.in_status))
        health, message = health_of(driver, pool, name) if shown else (Health.UNKNOWN, "")
        yield HeldDevice(use, name, health, message, shown)
