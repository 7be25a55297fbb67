"""Tells the container runtime which GPUs a container gets."""

import uuid
from collections.abc import Sequence

from kubeplug import Edits, Mount
from kubeplug.drivers.nvidia.cdi import GPU_KIND, Toolkit
from kubeplug.drivers.nvidia.devices import Unit
from kubeplug.drivers.nvidia.files import Host

_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_MOUNTED_LIST = "/var/run/nvidia-container-devices"


def own_edits(unit: Unit, host: Host) -> Edits:
    """What listings show, and what a claim with admin access gets, since it skips `prepare`."""
    return Edits(nodes=_gpu_node(unit, host).nodes, cdi_devices=[f"{GPU_KIND}={unit.uuid}"])


def for_claim(units: Sequence[Unit], host: Host, toolkit: Toolkit) -> Edits:
    """Always CDI names: they add up over a container's requests, where a variable would keep only the last."""
    return _switches(host) | Edits(cdi_devices=toolkit.names(units, by_index=False))


def for_container(units: Sequence[Unit], host: Host, toolkit: Toolkit) -> Edits:
    plugin = host.flags.plugin
    strategies, by_index = plugin.device_list_strategy, plugin.device_id_strategy == "index"
    ids = [unit.index if by_index else unit.uuid for unit in units]
    names = toolkit.names(units, by_index=by_index) if plugin.uses_cdi else []
    parts = [_switches(host)]
    if "cdi-cri" in strategies:
        parts.append(Edits(cdi_devices=names))
    if "cdi-annotations" in strategies:
        key = f"{plugin.cdi_annotation_prefix}nvidia-device-plugin_{uuid.uuid4()}"
        parts.append(Edits(annotations={key: ",".join(names)}))
    if "volume-mounts" in strategies:
        mounts = [Mount("/dev/null", f"{_MOUNTED_LIST}/{id}") for id in ids]
        parts.append(Edits(env={_VARIABLE: _MOUNTED_LIST}, mounts=mounts))
    elif "envvar" in strategies:
        parts.append(Edits(env={_VARIABLE: ",".join(ids)}))
    if plugin.pass_device_specs and {"envvar", "volume-mounts"}.intersection(strategies):
        parts.append(Edits(nodes=host.control_nodes()))
        for unit in units:
            parts += [_gpu_node(unit, host), Edits(nodes=host.mig_nodes(unit.gpu, unit.mig) if unit.mig else ())]
    return Edits.merge(parts)


def _gpu_node(unit: Unit, host: Host) -> Edits:
    return Edits(nodes=() if unit.gpu.minor is None else [host.node(f"nvidia{unit.gpu.minor}")])


def _switches(host: Host) -> Edits:
    return Edits(env={f"NVIDIA_{extra.upper()}": "enabled" for extra in host.flags.extras})
