"""Finds out, ahead of any pod, which devices could not be granted, and mends what it can.

The work is off the path of a list. At rest it waits on inotify; only a fault is tried again by the clock.
"""

import asyncio
import glob
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field

from kubeplug import Health, KubeplugError, in_daemon_thread, watch
from kubeplug.drivers.nvidia import imex
from kubeplug.drivers.nvidia.cdi.specs import SUFFIXES
from kubeplug.drivers.nvidia.cdi.toolkit import ContainerToolkit
from kubeplug.drivers.nvidia.devices import GpuDevice
from kubeplug.drivers.nvidia.installation.files import TEGRA, HostFiles
from kubeplug.drivers.nvidia.installation.tools import find_tool

log = logging.getLogger(__name__)

_DELAY = 0.1  # Lets the list go out first, and a burst of changes end.
_FIRST_RETRY, _LONGEST_RETRY = 0.25, 60.0
_RUNTIME_HOOK = "nvidia-container-runtime-hook"
_MAKE_UVM = "run `nvidia-modprobe -u -c 0` on the host"


class Verdict(Struct, frozen=True):
    faults: Mapping[str, str] = field(default_factory=dict)
    """By UUID."""
    notes: Sequence[str] = ()


class Readiness:
    def __init__(
        self, host: HostFiles, toolkit: ContainerToolkit, changed: Callable[[], None], *, for_claims: bool
    ) -> None:
        """With a `toolkit` that writes, the verdict is kept up to date until `stop`."""
        self.verdict = Verdict()
        self._host, self._toolkit, self._changed = host, toolkit, changed
        plugin = host.flags.plugin
        self._uses_cdi = for_claims or plugin.uses_cdi
        self._by_index = plugin.device_id_strategy == "index" and not for_claims
        self._passes_nodes = plugin.passes_nodes and not for_claims
        self._loop = asyncio.get_running_loop()
        self._wanted = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def follow(self, sound: Sequence[GpuDevice], *, are_all_sound: bool) -> None:
        """Takes the devices whose GPUs answer. It waits for a first verdict only if that needs no `nvidia-ctk`."""
        toolkit = self._toolkit
        if (sound, are_all_sound) == (toolkit.sound, toolkit.are_all_sound):
            return
        toolkit.sound, toolkit.are_all_sound = sound, are_all_sound
        if not (self._tasks or (sound and self._may_fail())):
            return
        if not toolkit.writes:
            self.verdict = await self._judge_on_thread()
        elif not self._tasks:
            # After a reboot the spec is gone, and the kubelet would end old pods whose GPUs were not Healthy.
            self.verdict = self._judge(may_run_tool=False)
            self._tasks = [asyncio.create_task(self._keep_judging()), asyncio.create_task(self._watch())]
        self._wanted.set()

    def _may_fail(self) -> bool:
        return bool(self._uses_cdi or self._passes_nodes or self._toolkit.channels.options.channel_ids)

    def health(self, uuid: str, health: Health, message: str) -> tuple[Health, str]:
        """Adds our fault to what is known of the GPU itself."""
        if fault := self.verdict.faults.get(uuid):
            return Health.UNHEALTHY, "; ".join(filter(None, (message, fault)))
        return health, message

    @contextmanager
    def granting(self) -> Iterator[None]:
        """Looks again if a grant fails, since it may have met a change that no watch shows. For any thread."""
        try:
            yield
        except KubeplugError:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._wanted.set)
            raise

    async def stop(self) -> None:
        self._toolkit.sound = ()  # So a thread that is still at work asks for no spec.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _watch(self) -> None:
        await asyncio.sleep(_DELAY)
        nodes = glob.escape(str(self._host.dev_root().locate("dev")))
        patterns = [f"{nodes}/{imex.DIRECTORY}/*"] if self._toolkit.channels.options.channel_ids else []
        if self._uses_cdi:
            directories = (glob.escape(str(directory)) for directory in self._toolkit.directories)
            patterns += [f"{directory}/*{suffix}" for directory in directories for suffix in SUFFIXES]
            patterns += [glob.escape(str(path)) for path in [self._host.library()] if path]
        if self._uses_cdi or self._passes_nodes:
            patterns += [f"{nodes}/nvidia*", f"{nodes}/nvidia-caps/*"]
        if patterns:
            async with aclosing(watch(patterns)) as changes:
                async for _ in changes:
                    self._wanted.set()

    async def _keep_judging(self) -> None:
        retry = _FIRST_RETRY
        while True:
            await asyncio.sleep(_DELAY)
            self._wanted.clear()
            if (verdict := await self._judge_on_thread()) != self.verdict:
                self.verdict = verdict
                self._changed()
            with suppress(TimeoutError):
                async with asyncio.timeout(retry if verdict.faults else None):
                    await self._wanted.wait()
            retry = min(retry * 2, _LONGEST_RETRY) if verdict.faults else _FIRST_RETRY

    async def _judge_on_thread(self) -> Verdict:
        """On a daemon thread, since a tool that hangs must not keep the process from ending."""
        try:
            return await in_daemon_thread(lambda: self._judge(may_run_tool=True), "kubeplug-nvidia-grants")
        except Exception as error:
            log.debug("checking the grants raised", exc_info=error)
            return Verdict(notes=[f"cannot tell whether the GPUs can be granted: {error!r}"])

    def _judge(self, *, may_run_tool: bool) -> Verdict:
        devices, faults, notes = self._toolkit.sound, dict[str, str](), self._toolkit.channels.notes()
        with_cdi = self._uses_cdi and (may_run_tool or not self._toolkit.ctk())
        # The runtime's hook makes the node for a plain list. This comes first, so that a new spec has it.
        needs_uvm = with_cdi or (self._passes_nodes and may_run_tool)
        lacks_uvm = bool(needs_uvm and devices and devices[0].uuid != TEGRA and not self._ensure_uvm())
        for device in devices:
            try:
                if self._passes_nodes:
                    self._require_nodes(device)
            except KubeplugError as error:
                faults[device.uuid] = str(error)
        try:
            self._toolkit.channels.present()
            if with_cdi and devices:
                faults |= self._toolkit.gpus(self._toolkit.sound, by_index=self._by_index).faults
                self._toolkit.extras()
        except KubeplugError as error:
            faults = dict.fromkeys((device.uuid for device in devices), str(error)) | faults
        if lacks_uvm and self._grant_lacks_uvm():
            fault = f"there is no /dev/nvidia-uvm, so CUDA would fail; {_MAKE_UVM}"
            faults = dict.fromkeys((device.uuid for device in devices), fault) | faults
        elif lacks_uvm:
            notes.append(f"there is no /dev/nvidia-uvm yet, which CUDA needs; {_MAKE_UVM}")
        return Verdict(faults, notes)

    def _require_nodes(self, device: GpuDevice) -> None:
        """A runtime refuses a container with a node that the host lacks, before any hook could make it."""
        host = self._host
        nodes = [] if device.gpu.minor is None else [host.node(f"nvidia{device.gpu.minor}")]
        for node in (*nodes, *(host.mig_nodes(device.gpu, device.mig) if device.mig else ())):
            if host.status_of(node.host_path):
                continue
            if host.shows_nodes:
                raise KubeplugError(
                    f"there is no {node.host_path} for passDeviceSpecs to give; run `nvidia-smi` on the host, as root"
                )
            if host.sees(node.host_path) and host.status_of(node.container_path):
                raise KubeplugError(f"there is no {node.host_path}, but {node.container_path}; set nvidiaDevRoot to /")

    def _ensure_uvm(self) -> bool:
        """Returns False if nvidia-uvm is known to be missing, after a try to make it."""
        if self._host.has_uvm or not self._host.shows_nodes:
            return True
        if self._toolkit.writes and (ctk := self._toolkit.ctk()):
            ctk.make_control_nodes()
        return self._host.has_uvm

    def _grant_lacks_uvm(self) -> bool:
        """Whether nothing will make the missing node before a container starts, as far as that can be told."""
        if not self._toolkit.writes:  # A listing has not tried to.
            return False
        if self._uses_cdi:
            return True
        # Only where we see the toolkit can we tell that it has no hook.
        beside_ctk = [Path(self._host.flags.plugin.nvidia_ctk_path).parent]
        return bool(self._toolkit.ctk()) and not find_tool(self._host, _RUNTIME_HOOK, first=beside_ctk)
