"""Tells the container runtime which GPUs a container gets."""

import uuid
from collections.abc import Sequence

from kubeplug import Edits, Mount
from kubeplug.drivers.nvidia.cdi.toolkit import GPU_KIND, ContainerToolkit
from kubeplug.drivers.nvidia.devices import GpuDevice
from kubeplug.drivers.nvidia.installation.files import TEGRA, HostFiles

_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_MOUNTED_LIST = "/var/run/nvidia-container-devices"


def listed_edits(device: GpuDevice, host: HostFiles) -> Edits:
    """Returns what a claim with admin access gets, since it skips `prepare`. The holdings know the GPU's node by it."""
    name = device.index if device.uuid == TEGRA else device.uuid
    return Edits(nodes=_gpu_node(device, host).nodes, cdi_devices=[f"{GPU_KIND}={name}"])


def for_claim(devices: Sequence[GpuDevice], host: HostFiles, toolkit: ContainerToolkit) -> Edits:
    """Returns a DRA request's edits. They are CDI names, which add up over a container's requests."""
    return _feature_variables(host) | Edits(cdi_devices=toolkit.names(devices, by_index=False))


def for_container(devices: Sequence[GpuDevice], host: HostFiles, toolkit: ContainerToolkit) -> Edits:
    plugin = host.flags.plugin
    strategies, by_index = plugin.device_list_strategy, plugin.device_id_strategy == "index"
    ids = [device.index if by_index else device.uuid for device in devices]
    names = toolkit.names(devices, by_index=by_index) if plugin.uses_cdi else []
    channels = toolkit.channels.present()
    parts = [_feature_variables(host)]
    if "cdi-cri" in strategies:
        parts.append(Edits(cdi_devices=names))
    if "cdi-annotations" in strategies:
        key = f"{plugin.cdi_annotation_prefix}nvidia-device-plugin_{uuid.uuid4()}"
        parts.append(Edits(annotations={key: ",".join(names)}))
    if "volume-mounts" in strategies:
        mounts = [Mount("/dev/null", f"{_MOUNTED_LIST}/{id}") for id in (*ids, *(f"imex/{id}" for id in channels))]
        parts.append(Edits(env={_VARIABLE: _MOUNTED_LIST}, mounts=mounts))
    elif "envvar" in strategies:
        parts.append(Edits(env={_VARIABLE: ",".join(ids)}))
    if "envvar" in strategies and channels:
        parts.append(Edits(env={"NVIDIA_IMEX_CHANNELS": ",".join(channels)}))
    if plugin.passes_nodes:
        parts.append(Edits(nodes=() if devices[0].uuid == TEGRA else host.control_nodes()))
        for device in devices:
            parts.append(_gpu_node(device, host))
            if device.mig:
                parts.append(Edits(nodes=host.mig_nodes(device.gpu, device.mig)))
        parts.append(Edits(nodes=list(channels.values())))
    return Edits.merge(parts)


def _gpu_node(device: GpuDevice, host: HostFiles) -> Edits:
    return Edits(nodes=() if device.gpu.minor is None else [host.node(f"nvidia{device.gpu.minor}")])


def _feature_variables(host: HostFiles) -> Edits:
    return Edits(env={f"NVIDIA_{extra.upper()}": "enabled" for extra in host.flags.extras})
