"""The driver's part of MPS: whether a device can be used now, and what its container gets."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from glob import escape
from pathlib import Path

from kubeplug import ConfigError, Edits, KubeplugError, Mount, watch
from kubeplug.drivers.nvidia.devices import GpuDevice
from kubeplug.drivers.nvidia.installation.files import TEGRA, HostFiles
from kubeplug.drivers.nvidia.mps.control import ControlDaemon
from kubeplug.drivers.nvidia.mps.planned import PlannedRoots, is_clear
from kubeplug.drivers.nvidia.mps.root import Limits, MpsRoot, Plan, State
from kubeplug.drivers.nvidia.options import DEFAULT_MPS_ROOT, NvidiaOptions

log = logging.getLogger(__name__)

_IN_CONTAINER = MpsRoot(Path("/mps"))
_FIRST_ANSWER_TIMEOUT = 2.0
_RETRY_INTERVAL = 1.0
_OLDER_GPUS, _THEIR_MOST_CLIENTS = (7, 5), 16
_NOT_ON_TEGRA = "`daemon: kubeplug` cannot run MPS on a Tegra; use timeSlicing"


class MpsReplicas:
    """Without `sharing.mps` it does nothing, unless the keeper has been on this node and may still have a GPU."""

    def __init__(self, host: HostFiles, options: NvidiaOptions) -> None:
        self._host, self._health, self._mps = host, options.health, options.sharing.mps
        root = options.flags.mps_root or DEFAULT_MPS_ROOT
        self._on_host = MpsRoot(Path(root if root.startswith("/") else DEFAULT_MPS_ROOT))
        self._root = MpsRoot(host.locate(self._on_host.path))
        self._threads: dict[str, int] = {}
        """By resource. A daemon has one figure for all of its GPUs."""
        self._answers: dict[str, str | None] = {}
        """By resource, what is wrong with its daemon."""
        self._plan: Plan | None = None
        self._plan_problem: str | None = None
        self._state: State | str = State()
        self._has_keeper = self._is_serving = False
        self._tasks: list[asyncio.Task[None]] = []
        self._answered = asyncio.Event()
        if not self._mps:
            return
        if not root.startswith("/"):
            raise ConfigError(f"flags.mpsRoot: {root!r} is not an absolute path; start it, or MPS_ROOT, with '/'")
        if self._wants_keeper and options.flags.device_discovery_strategy == "tegra":
            raise ConfigError(f"sharing.mps: {_NOT_ON_TEGRA}")
        if options.flags.mig_strategy == "mixed":
            raise ConfigError("sharing.mps: MPS cannot be used with migStrategy mixed; use none, or timeSlicing")
        if options.sharing.time_slicing:
            log.warning("sharing.timeSlicing: ignored beside sharing.mps, as by NVIDIA's plugin; remove one of them")
        for entry in sorted(self._mps.resources, key=lambda entry: entry.replicas):
            if entry.replicas > 1:
                self._threads[self._mps.resource_of(entry, entry.name)] = 100 // entry.replicas

    @property
    def _wants_keeper(self) -> bool:
        return bool(self._mps and self._mps.daemon == "kubeplug")

    def start(self, on_change: Callable[[], None], state_directory: Path | None) -> None:
        """With no `state_directory`, as in `kubeplug devices`, it asks nothing of the keeper."""
        self._on_change, self._is_serving = on_change, state_directory is not None
        self._planned_roots = PlannedRoots(self._host, state_directory, self._on_host.path)
        self._has_keeper = self._wants_keeper or os.path.isdir(self._root.own_directory)
        work = [self._probe(resource) for resource in self._threads]
        followed = [*self._planned_roots.former.values(), *([self._root] if self._has_keeper else [])]
        if followed:
            self._read_state()
            work += [*map(self._follow_state, followed), self._keep_plan()]
        self._tasks = [asyncio.create_task(each) for each in work]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def offer(self, devices: Sequence[GpuDevice]) -> None:
        """Tells the keeper of the devices. The first call waits briefly for the daemons, so the first list is true."""
        if self._has_keeper or self._planned_roots.former:
            ours = [each for each in devices if self._wants_keeper and self._shares(each) and not self._unfit(each)]
            if (plan := Plan({device.uuid: self._limits(device) for device in ours})) != self._plan:
                self._plan = plan
                self._write_plan()
        if self._threads and not self._answered.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_ANSWER_TIMEOUT):
                    await self._answered.wait()
            self._answered.set()

    def problem(self, device: GpuDevice) -> str | None:
        """Why a container could not use the device as the config has it."""
        problem = self._unfit(device) if self._shares(device) else None
        problem = problem or self._planned_roots.problem(device.gpu.uuid) or self._keepers_problem(device)
        if not problem and self._shares(device):
            problem = self._answers.get(device.resource, "the MPS control daemon does not answer")
        return f"GPU {device.index}: {problem}" if problem else None

    def edits(self, devices: Sequence[GpuDevice]) -> Edits:
        if not any(map(self._shares, devices)):
            return Edits()
        if len({device.resource for device in devices}) > 1 or not all(map(self._shares, devices)):
            raise KubeplugError("a client of MPS sees only one daemon's GPUs; request 1, or give each a `rename`")
        resource = devices[0].resource
        pipe = _IN_CONTAINER.pipe(resource)
        mounts = [Mount(self._on_host.pipe(resource), pipe), Mount(self._on_host.shm, "/dev/shm")]
        return Edits(env={"CUDA_MPS_PIPE_DIRECTORY": str(pipe)}, mounts=mounts)

    def _shares(self, device: GpuDevice) -> bool:
        return device.replicas > 1 and device.resource in self._threads

    def _unfit(self, device: GpuDevice) -> str | None:
        if self._wants_keeper and device.uuid == TEGRA:
            return _NOT_ON_TEGRA
        if device.gpu.mig_enabled:
            return "MPS cannot share a GPU in MIG mode; turn MIG off, or use timeSlicing"
        if (device.gpu.compute_capability or _OLDER_GPUS) < _OLDER_GPUS and device.replicas > _THEIR_MOST_CLIENTS:
            return f"MPS serves at most {_THEIR_MOST_CLIENTS} replicas below compute capability 7.5; ask for fewer"
        return None

    def _limits(self, device: GpuDevice) -> Limits:
        memory = (device.gpu.memory or 0) // device.replicas // 2**20
        return Limits(device.resource, self._threads[device.resource], memory or None)

    def _keepers_problem(self, device: GpuDevice) -> str | None:
        state, uuid = self._state, device.gpu.uuid
        if isinstance(state, str):
            return state
        if self._wants_keeper and self._shares(device):
            if uuid in state.ready and state.daemons.get(uuid) == self._limits(device):
                return None
            return self._plan_problem or state.problems.get(uuid) or "not yet under MPS; is `kubeplug mps` running?"
        if uuid in state.gpus:
            return self._plan_problem or state.problems.get(uuid) or "still under MPS; is `kubeplug mps` running?"
        return None

    async def _probe(self, resource: str) -> None:
        daemon = ControlDaemon(self._host, self._root, resource, self._health.probe_timeout)
        wanted = self._threads[resource]
        while True:
            try:
                threads, problem = await daemon.threads(), None
                if threads != wanted:  # It has not finished starting, or was started for another config.
                    problem = f"the MPS control daemon gives a client {threads:g}% of the threads, and not {wanted}%"
            except (KubeplugError, OSError) as error:
                problem = f"the MPS control daemon does not answer in {self._on_host.pipe(resource)} ({error})"
            if self._answers.get(resource, "") != problem:
                self._answers[resource] = problem
                self._on_change()
            if len(self._answers) == len(self._threads):
                self._answered.set()
            interval = self._health.probe_interval
            await asyncio.sleep(min(interval, _RETRY_INTERVAL) if problem else interval)

    def _read_state(self) -> None:
        self._planned_roots.read_states()
        if self._has_keeper:
            self._state = self._root.state_or_problem()

    async def _follow_state(self, root: MpsRoot) -> None:
        async with aclosing(watch(escape(str(root.file(State))))) as changes:
            async for _ in changes:
                self._read_state()
                self._on_change()

    def _write_plan(self) -> None:
        if not (self._plan and self._is_serving):
            return
        self._planned_roots.hand_back(uses_current=bool(self._plan.gpus) or not is_clear(self._state))
        try:
            if self._has_keeper:
                self._root.write(self._plan)
            self._plan_problem = None
        except KubeplugError as error:
            self._plan_problem = str(error)

    async def _keep_plan(self) -> None:
        """Mends a plan that is lost, or that the instance before a reload wrote last."""
        while True:
            await asyncio.sleep(self._health.probe_interval)
            before = self._plan_problem, self._state, self._planned_roots.states
            self._write_plan()
            self._read_state()
            if before != (self._plan_problem, self._state, self._planned_roots.states):
                self._on_change()
