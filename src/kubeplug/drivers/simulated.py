"""The `simulated` driver: GPUs that are not there, for demos and tests."""

import os
import re
import socket
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from glob import escape
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from kubeplug import (
    Capacity,
    CounterSet,
    Device,
    Driver,
    Edits,
    Grant,
    Health,
    Note,
    Prepared,
    Update,
    Updater,
    Version,
    resource_name_problem,
    watch,
)

MEMORY_MIB = 80 * 1024
COMPUTE = 100
MODEL = "LATEST-GPU-MODEL"
DRIVER_VERSION = Version("1.0.0")
ANNOTATION_PREFIX = "health.example.com/"
MAX_OVERRIDES_BYTES = 4 * 1024 * 1024

_MEANT_AS_OVERRIDE = re.compile(r"[^#=]{0,300}gpu-?\d[\w-]{0,30}\W{1,9}((un)?healthy|unknown)", re.IGNORECASE)
_DEVICE_NAME = re.compile(r"gpu-(?P<gpu>0|[1-9][0-9]{0,8})(?P<part>-full|-partition-(?P<number>0|[1-9][0-9]?))?")
_HEALTH_BY_WORD = {health.lower(): health for health in Health}


@dataclass(frozen=True, kw_only=True)
class SimulatedOptions:
    count: Annotated[int, Meta(ge=0, le=50_000)] = 8
    replicas: Annotated[int, Meta(ge=1)] = 1
    resource: str = "example.com/gpu"
    numa_nodes: Annotated[int, Meta(ge=0, le=1024)] = 0
    """Spreads the GPUs over this many NUMA nodes; 0 reports no topology."""
    overrides: Path | None = None
    """A file with lines such as `health.example.com/gpu-0="Unhealthy"`."""
    partitions: Annotated[int, Meta(ge=0, le=32)] = 0
    """DRA: offers each GPU both whole and as this many equal parts."""
    shareable: bool = False
    """DRA: claims share a device, each taking some of its memory and compute."""

    def __post_init__(self) -> None:
        if problem := resource_name_problem(self.resource):
            raise ValueError(f"resource: {problem}")
        if self.partitions and self.replicas > 1:
            raise ValueError("partitions cannot have replicas; use 'shareable: true' to share them")

    def sizes(self) -> Iterator[tuple[str, int, int]]:
        """Yields the resource with its devices and IDs, for the limits on a whole config."""
        devices = self.count * (self.partitions + 1)
        yield self.resource, devices, devices * self.replicas


@dataclass(frozen=True)
class TimeSlicing:
    interval: Literal["Default", "Short", "Medium", "Long"] = "Default"


@dataclass(frozen=True)
class SpacePartitioning:
    partition_count: Annotated[int, Meta(ge=1)] = 1


@dataclass(frozen=True)
class Sharing:
    strategy: Literal["TimeSlicing", "SpacePartitioning"] = "TimeSlicing"
    time_slicing_config: TimeSlicing | None = None
    space_partitioning_config: SpacePartitioning | None = None

    def __post_init__(self) -> None:
        if self.strategy == "TimeSlicing" and self.space_partitioning_config:
            raise ValueError("spacePartitioningConfig needs 'strategy: SpacePartitioning'; add that, or remove it")
        if self.strategy == "SpacePartitioning" and self.time_slicing_config:
            raise ValueError("timeSlicingConfig needs 'strategy: TimeSlicing'; set that, or remove it")

    def variables(self) -> dict[str, str]:
        if self.strategy == "TimeSlicing":
            setting = {"TIMESLICE_INTERVAL": str((self.time_slicing_config or TimeSlicing()).interval)}
        else:
            setting = {"PARTITION_COUNT": str((self.space_partitioning_config or SpacePartitioning()).partition_count)}
        return {"SHARING_STRATEGY": self.strategy, **setting}


@dataclass(frozen=True)
class GpuConfig:
    """What a claim can configure. The keys are dra-example-driver's, so its claims work unchanged."""

    kind: Literal["GpuConfig"] = "GpuConfig"
    sharing: Sharing = Sharing()


class Simulated(Driver):
    name = "gpu.example.com"
    Options = SimulatedOptions
    ClaimParameters = GpuConfig
    options: SimulatedOptions

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._updater = Updater()
        self._overrides: dict[str, Health] = {}
        """As of the last scan."""

    def changes(self) -> AsyncIterator[Update | None] | None:
        async def of_the_file(path: str) -> AsyncIterator[list[str]]:
            async with aclosing(watch(escape(path))) as changes:
                async for _ in changes:
                    yield [path]

        path = self.options.overrides
        return self._updater.changes(self._rescan, of_the_file(os.fspath(path))) if path else None

    def discover(self) -> Iterator[Device | CounterSet | Note]:
        return self._updater.discover(self._scan())

    def _scan(self) -> Iterator[tuple[int | None, Iterable[Device | CounterSet | Note]]]:
        """Yields the notes, and each GPU's findings by its index."""
        yield None, self._load_overrides()
        yield from ((index, self._findings(index)) for index in range(self.options.count))

    def _rescan(self, _: object) -> dict[int | None, Iterable[Device | CounterSet | Note]]:
        before, notes = self._overrides, self._load_overrides()
        indexes = {self._index_of(name) for name, _ in before.items() ^ self._overrides.items()}
        return {None: notes, **{index: self._findings(index) for index in indexes if index is not None}}

    def _load_overrides(self) -> list[Note]:
        path = self.options.overrides
        self._overrides, notes = _read_overrides(Path(path)) if path else ({}, [])
        unused = (name for name in self._overrides if self._index_of(name) is None)
        return notes + [
            Note(f"{path}: there is no device {name!r}; they are named gpu-0, gpu-1 and so on") for name in unused
        ]

    def _index_of(self, name: str) -> int | None:
        """Returns the GPU that has this name, or a part by it."""
        if not (found := _DEVICE_NAME.fullmatch(name)) or int(found["gpu"]) >= self.options.count:
            return None
        return int(found["gpu"]) if not found["part"] or int(found["number"] or 0) < self.options.partitions else None

    def _findings(self, index: int) -> list[Device | CounterSet]:
        gpu, overrides = self._gpu(index), self._overrides
        findings: list[Device | CounterSet] = []
        if self.options.partitions:
            findings.append(CounterSet(f"{gpu.id}-counters", _amounts(1)))
        for device in self._parts(gpu) if self.options.partitions else [gpu]:
            name = device.id if device.id in overrides else gpu.id  # A GPU's override covers its parts.
            findings.append(_overridden(device, name, overrides.get(name)))
        return findings

    async def prepare(self, grant: Grant) -> Edits | Prepared:
        """Tells the container, in variables, what a real driver would have set up, and the claim which GPUs it has."""
        settings = grant.parameters.sharing.variables() if grant.parameters else {}
        env: dict[str, str] = {}
        for device in grant.devices:
            consumed = {name.upper(): amount for name, amount in grant.consumed_capacity.get(device.id, {}).items()}
            env |= {f"{_variable(device.id)}_{suffix}": value for suffix, value in (settings | consumed).items()}
        edits = grant.edits | Edits(env=env)
        return Prepared(edits, status=_status(grant.devices)) if grant.claim else edits

    def _gpu(self, index: int) -> Device:
        name, options = f"gpu-{index}", self.options
        machine = os.environ.get("NODE_NAME") or socket.gethostname()
        return Device(
            id=name,
            resource=options.resource,
            edits=Edits(env={_variable(name): name}),
            replicas=options.replicas,
            numa_nodes=[index * options.numa_nodes // options.count] if options.numa_nodes else [],
            attributes={
                "index": index,
                "uuid": f"gpu-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{name}.{machine}')}",
                "model": MODEL,
                "driverVersion": DRIVER_VERSION,
            },
            capacity=self._capacity(1),
            shareable=options.shareable,
            hardware=[f"simulated/{name}"],
        )

    def _parts(self, gpu: Device) -> Iterator[Device]:
        """Yields the partitions and then the whole GPU, so a claim that takes any device leaves the most for others."""
        count = self.options.partitions
        for number in (*range(count), None):
            name, parts = (f"{gpu.id}-full", 1) if number is None else (f"{gpu.id}-partition-{number}", count)
            own: dict[str, str | int] = (
                {"type": "full", "full": True} if number is None else {"type": "partition", "partition": number}
            )
            yield replace(
                gpu,
                id=name,
                edits=Edits(env={_variable(name): name}),
                attributes={**gpu.attributes, **own, "partitionable": True},
                capacity=self._capacity(parts),
                counters={f"{gpu.id}-counters": _amounts(parts)},
            )

    def _capacity(self, parts: int) -> dict[str, int | str | Capacity]:
        """Returns the capacity of one of `parts` equal parts. A share that names no amount gets the minimum."""
        amounts = _amounts(parts)
        if not self.options.shareable:
            return {**amounts}
        memory, compute, whole_gi = amounts["memory"], amounts["compute"], MEMORY_MIB // parts // 1024
        return {
            "memory": Capacity(memory, default="1Gi", minimum="1Gi", maximum=f"{whole_gi}Gi", step="1Gi"),
            "compute": Capacity(compute, default=1, minimum=1, maximum=compute, step=1),
        }


def _amounts(parts: int) -> dict[str, int | str]:
    memory = MEMORY_MIB // parts
    return {"memory": f"{memory}Mi" if memory % 1024 else f"{memory // 1024}Gi", "compute": COMPUTE // parts}


def _status(devices: Sequence[Device]) -> dict[str, object]:
    """Returns attributes as a slice has them. A request's devices share one status, so several GPUs give a list."""
    uuids = list(dict.fromkeys(device.attributes["uuid"] for device in devices))
    return {
        "uuid": {"string": uuids[0]} if len(uuids) == 1 else {"strings": uuids},
        "model": {"string": MODEL},
        "driverVersion": {"version": str(DRIVER_VERSION)},
    }


def _variable(name: str) -> str:
    return "GPU_DEVICE_" + name.removeprefix("gpu-").replace("-", "_").upper()


def _read_overrides(path: Path) -> tuple[dict[str, Health], list[Note]]:
    """Reads each device's health from `key="value"` lines, as the downward API writes annotations."""
    if path.is_fifo():
        return {}, [Note(f"{path} is ignored, as it is a pipe; make it a file")]
    try:
        with path.open("rb") as file:
            content = file.read(MAX_OVERRIDES_BYTES + 1)
    except FileNotFoundError:
        return {}, []
    if len(content) > MAX_OVERRIDES_BYTES:
        return {}, [
            Note(f"{path} is ignored, as it is larger than the limit of 4 MiB; check that it is the right file")
        ]
    text = content.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        return {}, [Note(f"{path} is ignored, as it is in UTF-16 or is no text; save it as UTF-8")]
    overrides, notes = {}, []
    for number, line in enumerate(text.splitlines(), 1):
        key, _, value = (part.strip().strip("\"'") for part in line.partition("="))
        is_ours = key.startswith(ANNOTATION_PREFIX)
        if is_ours and (health := _HEALTH_BY_WORD.get(value.lower())):
            overrides[key.removeprefix(ANNOTATION_PREFIX)] = health
        elif is_ours or _MEANT_AS_OVERRIDE.match(line):
            fix = f"write {ANNOTATION_PREFIX}gpu-0=Healthy, Unhealthy or Unknown"
            notes.append(Note(f"{path}:{number}: {line.strip()!r:.200} is ignored; {fix}"))
    return overrides, notes


def _overridden(device: Device, name: str, health: Health | None) -> Device:
    return replace(device, health=health, message=f"set to {health} by {ANNOTATION_PREFIX}{name}") if health else device
