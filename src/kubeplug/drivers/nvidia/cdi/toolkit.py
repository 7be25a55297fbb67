"""Gives CDI names that a runtime can resolve to working devices, and renews the specs until it can."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from threading import Lock

from msgspec import Struct

from kubeplug import KubeplugError, make_directories, write_atomically
from kubeplug.drivers.nvidia import imex
from kubeplug.drivers.nvidia.cdi.ctk import Ctk
from kubeplug.drivers.nvidia.cdi.specs import Inspection, Spec, definers, parse_spec, read_specs
from kubeplug.drivers.nvidia.devices import GpuDevice
from kubeplug.drivers.nvidia.installation.files import TEGRA, HostFiles
from kubeplug.drivers.nvidia.options import NvidiaOptions

log = logging.getLogger(__name__)

GPU_KIND = "nvidia.com/gpu"

_generating = Lock()
"""For the process, since a driver that a reload has replaced may still be at work."""

_Generate = Callable[[], tuple[bytes | None, Mapping[str, str]]]
"""Gives a spec, or None if the node has no such devices; and why it has left any out."""


class Resolution(Struct, frozen=True):
    """Each wanted device has a name or a fault, by its ID. It has neither if the node lacks its whole class."""

    names: Mapping[str, str]
    faults: Mapping[str, str]

    def require(self) -> list[str]:
        if self.faults:
            raise KubeplugError(next(iter(self.faults.values())))
        return list(self.names.values())


class ContainerToolkit:
    """Its methods block, and may run `nvidia-ctk`. With `writes` off, new specs are only kept in memory."""

    def __init__(
        self, host: HostFiles, options: NvidiaOptions, environment: Mapping[str, str], *, writes: bool = True
    ) -> None:
        self.directories = options.cdi_directories or (host.locate("/etc/cdi"), host.locate("/run/cdi"))
        self.channels = imex.Channels(host, options.imex)
        self.sound: Sequence[GpuDevice] = ()
        """The devices that a new spec must have, whichever of them it is made for."""
        self.are_all_sound = True
        self.writes = writes
        self._host, self._environment = host, environment
        self._unwritten: dict[Path, Spec] = {}

    def ctk(self) -> Ctk | None:
        return Ctk.find(self._host, self._environment)

    def names(self, devices: Sequence[GpuDevice], *, by_index: bool) -> list[str]:
        """Returns the names for `devices` and for what every container gets, or raises `KubeplugError`."""
        return [*self.gpus(devices, by_index=by_index).require(), *self.extras()]

    def gpus(self, devices: Sequence[GpuDevice], *, by_index: bool) -> Resolution:
        def generate() -> tuple[bytes, Mapping[str, str]]:
            ctk = self._require_ctk("gpu")
            if devices[0].uuid == TEGRA:
                return ctk.tegra_spec(), {}
            wanted = {device.uuid: device for device in (*self.sound, *devices)}
            return ctk.gpu_spec(list(wanted.values()), are_all_sound=self.are_all_sound)

        return self._resolve("gpu", {device.uuid: device for device in devices}, generate, by_index=by_index)

    def extras(self) -> list[str]:
        """Returns the names for IMEX, `gdsEnabled` and its like, but none for what this node lacks."""
        channels = dict.fromkeys(self.channels.present())
        names = self._resolve(imex.CLASS, channels, lambda: (self.channels.cdi_spec(), {})).require()
        for mode in self._host.flags.extras:
            names += self._switch(mode).require()
        return names

    def _switch(self, mode: str) -> Resolution:
        return self._resolve(mode, {"all": None}, lambda: (self._require_ctk(mode).switch_spec(mode), {}))

    def _require_ctk(self, mode: str) -> Ctk:
        if ctk := self.ctk():
            return ctk
        choice = "" if mode == "gpu" else f" --mode={mode} --class={mode}"
        raise KubeplugError(
            "there is no nvidia-ctk to write one; install the NVIDIA Container Toolkit, and run "
            f"`nvidia-ctk cdi generate{choice} --output=/var/run/cdi/{self._own_path(mode).name}` on the host"
        )

    def _own_path(self, mode: str) -> Path:
        """The one file that we replace. The toolkit's refresh service uses that name, so the two never conflict."""
        return self.directories[-1] / ("nvidia.yaml" if mode == "gpu" else f"nvidia-{mode}.yaml")

    def _specs(self, mode: str, new: Spec | None = None) -> list[Spec]:
        instead = self._unwritten | ({new.path: new} if new else {})
        specs = [*(spec for spec in read_specs(self.directories) if spec.path not in instead), *instead.values()]
        return [spec for spec in specs if spec.kind == f"nvidia.com/{mode}"]

    def _resolve(
        self, mode: str, wanted: Mapping[str, GpuDevice | None], generate: _Generate, *, by_index: bool = False
    ) -> Resolution:
        def look(new: Spec | None = None) -> Resolution:
            return self._look(mode, self._specs(mode, new) if wanted else [], wanted, by_index=by_index)

        if not (found := look()).faults:
            return found
        with _generating:
            if not (found := look()).faults:
                return found
            try:
                self._require_no_rival(mode)
                text, refused = generate()
                if text is None:
                    return Resolution({}, {})
                new = parse_spec(self._own_path(mode), text)
                # A spec that mends nothing is not written, so a tool that goes wrong costs no working device.
                if new and (after := look(new)).faults.keys() < found.faults.keys():
                    self._keep(new, text, next(iter(found.faults.values())))
                    found = after
            except KubeplugError as error:
                return Resolution(found.names, {id: f"{fault}, and {error}" for id, fault in found.faults.items()})
            left = {id: refused.get(id) or self._why_not_mended(new, id, wanted[id]) for id in found.faults}
            return Resolution(found.names, {id: left[id] or fault for id, fault in found.faults.items()})

    def _why_not_mended(self, new: Spec | None, id: str, device: GpuDevice | None) -> str | None:
        """Returns what is wrong with the device in a spec that has just been generated."""
        if not new or (name := _name_of(device, [new], by_index=False) if device else id) not in new.devices:
            return f"nvidia-ctk left {id} out of its spec; see `nvidia-ctk cdi generate`"
        if reason := self._outdated(Inspection(self._host), new, name, device):
            return f"nvidia-ctk's new spec is of no use: {reason}; check nvidiaDriverRoot and nvidiaCTKPath"
        return None

    def _require_no_rival(self, mode: str) -> None:
        """A runtime refuses a device that two specs of one directory define."""
        own = self._own_path(mode)
        for rival in self._specs(mode):
            if rival.path.parent == own.parent and rival.path != own:
                raise KubeplugError(f"kubeplug does not replace {rival.path}; generate it again, or remove it")

    def _keep(self, spec: Spec, text: bytes, reason: str) -> None:
        if not self.writes:
            self._unwritten[spec.path] = spec
            return
        try:
            make_directories(spec.path.parent)
            write_atomically(spec.path, text, mode=0o644)
        except OSError as error:
            raise KubeplugError(f"{spec.path} cannot be written: {error.strerror}; see cdiDirectories") from error
        log.info("%s; wrote %s", reason, spec.path)

    def _look(
        self, mode: str, specs: Sequence[Spec], wanted: Mapping[str, GpuDevice | None], *, by_index: bool
    ) -> Resolution:
        names, faults, inspection = {}, {}, Inspection(self._host)
        for id, device in wanted.items():
            name = _name_of(device, specs, by_index=by_index) if device else id
            match definers(specs, name):
                case []:
                    places = " or ".join(map(str, self.directories))
                    faults[id] = f"no CDI spec in {places} defines nvidia.com/{mode}={name}"
                case [spec]:
                    if reason := self._outdated(inspection, spec, name, device):
                        faults[id] = f"{spec.path} is out of date: {reason}"
                    else:
                        names[id] = f"nvidia.com/{mode}={name}"
                case [first, second, *_]:
                    faults[id] = f"{first.path} and {second.path} both define nvidia.com/{mode}={name}"
        return Resolution(names, faults)

    def _outdated(self, inspection: Inspection, spec: Spec, name: str, device: GpuDevice | None) -> str | None:
        # The tool writes such a spec from a wrong root, with no error. Somebody else may have meant theirs so.
        if spec.path == self._own_path("gpu") and spec.has_node("/dev/nvidiactl") and not spec.common.mounts:
            return "it mounts none of the driver's libraries"
        return inspection.outdated(spec, name, device)


def _name_of(device: GpuDevice, specs: Sequence[Spec], *, by_index: bool) -> str:
    if device.uuid == TEGRA:
        return device.index
    # Indexes move, so a spec may mean another device by ours. Renewing it for that would move those that pods hold.
    has_index = any(
        spec.devices.get(device.uuid) == spec.devices[device.index] or not spec.has_uuids
        for spec in definers(specs, device.index)
    )
    return device.index if has_index and (by_index or not definers(specs, device.uuid)) else device.uuid
