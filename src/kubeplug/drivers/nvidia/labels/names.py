"""Makes the labels of NVIDIA's GPU Feature Discovery from what is known of the GPUs. No I/O."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import asdict

from kubeplug import Label
from kubeplug.drivers.nvidia.devices import GpuDevice, plan_offer
from kubeplug.drivers.nvidia.hardware import Gpu
from kubeplug.drivers.nvidia.options import NvidiaOptions

Values = Mapping[str, str | int | None]
"""By name, without the domain. None leaves a label out."""

_FAMILIES = {  # By the lowest compute capability of each.
    (1, 0): "tesla",
    (2, 0): "fermi",
    (3, 0): "kepler",
    (5, 0): "maxwell",
    (6, 0): "pascal",
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 9): "ada-lovelace",
    (9, 0): "hopper",
    (10, 0): "blackwell",
    (12, 0): "blackwell",
    (13, 0): "rubin",
}
_MODES = {"030000": "graphics", "030200": "compute"}
_LONGEST = 63


def node_labels(
    gpus: Sequence[Gpu], options: NvidiaOptions, *, machine: str, timestamp: int | None, for_claims: bool = False
) -> list[Label]:
    """Health plays no part, so a GPU that fails changes nothing. Nor does the GPUs' order."""
    offer = plan_offer(gpus, options, for_claims=for_claims)
    offered = {device.uuid: device for device in offer.devices}

    def as_offered(devices: Iterable[GpuDevice]) -> list[GpuDevice]:
        return [offered.get(device.uuid, device) for device in devices if not options.excludes(device.names)]

    if not (wholes := as_offered(GpuDevice(gpu) for gpu in gpus if gpu.product and not gpu.is_display_adapter)):
        return []
    gpus = [whole.gpu for whole in wholes]
    products = _grouped(wholes, lambda device: _spelled(device.gpu.product or "")[:_LONGEST].strip("-_."))
    migs = as_offered(GpuDevice(gpu, mig) for gpu in gpus for mig in gpu.mig_devices)
    sharing = "mps" if options.sharing.mps else "time-slicing"
    values = {
        **_of_the_node(gpus),
        **_prefixed("gpu", _of_whole_gpus(_foremost(products), sharing)),
        **_of_mig(offer.strategy, wholes, migs, sharing, is_invalid=bool(offer.conflict)),
        "gpu.machine": _spelled(machine),
        "mps.capable": sharing == "mps",
        "gfd.timestamp": timestamp,
    }
    labels = [Label(f"nvidia.com/{name}", _as_text(value)) for name, value in values.items() if value is not None]
    if len(products) > 1:
        labels += [Label(f"nvidia.kubeplug/{name}", str(len(devices))) for name, devices in products.items() if name]
    return sorted(labels, key=lambda label: label.name)


def _of_the_node(gpus: Sequence[Gpu]) -> Values:
    cliques = {gpu.clique for gpu in gpus if gpu.clique}
    modes = {_MODES.get(gpu.pci.pci_class or "", "unknown") for gpu in gpus}
    host_driver = next((gpu.pci.host_driver for gpu in gpus if gpu.pci.host_driver), None)
    values: dict[str, str | int | None] = {
        "gpu.clique": cliques.pop() if len(cliques) == 1 else None,
        "gpu.mode": modes.pop() if len(modes) == 1 else "unknown",
        "mig.capable": any(gpu.mig_capable or gpu.mig_enabled for gpu in gpus),
        "vgpu.present": bool(host_driver) or any(gpu.is_vgpu for gpu in gpus),
        "vgpu.host-driver-version": host_driver.version if host_driver else None,
        "vgpu.host-driver-branch": host_driver.branch if host_driver else None,
    }
    if driver := next((gpu.driver_version for gpu in gpus if gpu.driver_version), None):
        major, minor, revision = [*driver.split("."), "", ""][:3]
        values |= _prefixed("cuda.driver", {"major": major, "minor": minor, "rev": revision})
        values |= _prefixed("cuda.driver-version", {"major": major, "minor": minor, "revision": revision})
        values["cuda.driver-version.full"] = driver
    if cuda := next((gpu.cuda_driver_version for gpu in gpus if gpu.cuda_driver_version), None):
        for prefix in "cuda.runtime", "cuda.runtime-version":
            values |= _prefixed(prefix, {"major": cuda[0], "minor": cuda[1]})
        values["cuda.runtime-version.full"] = f"{cuda[0]}.{cuda[1]}"
    return values


def _foremost(products: Mapping[str, Sequence[GpuDevice]]) -> Sequence[GpuDevice]:
    """Picks the product that `gpu.*` describes. As in NVIDIA's, one with a GPU outside MIG mode comes first."""

    def rank(name: str) -> tuple[bool, int, int, str]:
        gpus = [device.gpu for device in products[name]]
        return all(gpu.mig_enabled for gpu in gpus), -len(gpus), -max(gpu.memory or 0 for gpu in gpus), name

    return products[min(products, key=rank)]


def _of_whole_gpus(devices: Sequence[GpuDevice], sharing: str) -> Values:
    usable = [device for device in devices if not device.gpu.mig_enabled]
    memory = min((device.gpu.memory for device in usable or devices if device.gpu.memory), default=0)
    gpu = devices[0].gpu
    values = {
        **_of_a_resource("gpu", gpu, "", usable, sharing),
        "count": len(devices),
        "memory": memory // 2**20 or None,
    }
    if not gpu.compute_capability or not gpu.compute_capability[0]:
        return values
    major, minor = gpu.compute_capability
    families = [name for lowest, name in _FAMILIES.items() if lowest[0] == major and lowest[1] <= minor]
    return values | {
        "compute.major": major,
        "compute.minor": minor,
        "family": families.pop() if families else "undefined",
    }


def _of_a_resource(resource: str, gpu: Gpu, suffix: str, devices: Sequence[GpuDevice], sharing: str) -> Values:
    replicas = max((device.replicas for device in devices), default=0)
    is_shared = any(device.replicas > 1 and device.resource == f"nvidia.com/{resource}" for device in devices)
    return {
        "product": _product(gpu.product, f"{suffix}-SHARED" if is_shared else suffix),
        "count": len(devices),
        "replicas": replicas,
        "sharing-strategy": sharing if replicas > 1 else "none",
    }


def _of_mig(
    strategy: str, wholes: Sequence[GpuDevice], migs: Sequence[GpuDevice], sharing: str, *, is_invalid: bool
) -> Values:
    if strategy == "none":
        return {}
    values: dict[str, str | int | None] = {"mig.strategy": strategy}
    if is_invalid:
        name = min((device.gpu.product or "" for device in wholes if device.gpu.mig_enabled), default="")
        zeros = {"count": 0, "replicas": 0, "memory": 0}
        product = _product(name, "-MIG-INVALID")
        return values | _prefixed("gpu", {**zeros, "product": product, "sharing-strategy": ""})
    by_profile = _grouped(migs, lambda device: device.mig.profile.replace("+", ".") if device.mig else "")
    for profile, devices in by_profile.items():
        resource = "gpu" if strategy == "single" else f"mig-{profile}"
        values |= _prefixed(resource, _of_mig_devices(resource, profile, devices, sharing))
    return values


def _of_mig_devices(resource: str, profile: str, devices: Sequence[GpuDevice], sharing: str) -> Values:
    first = min(devices, key=lambda device: device.gpu.product or "")
    mig = first.mig
    assert mig
    return {
        **_of_a_resource(resource, first.gpu, f"-MIG-{profile}", devices, sharing),
        **_prefixed("engines", asdict(mig.engines) if mig.engines else {}),
        "memory": mig.memory // 2**20,
        "multiprocessors": mig.multiprocessors,
        "slices.gi": mig.gpu_slices,
        "slices.ci": mig.compute_slices,
    }


def _grouped(devices: Iterable[GpuDevice], key: Callable[[GpuDevice], str]) -> dict[str, list[GpuDevice]]:
    groups = defaultdict(list)
    for device in devices:
        groups[key(device)].append(device)
    return groups


def _prefixed(prefix: str, values: Values) -> dict[str, str | int | None]:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def _as_text(value: str | int) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _spelled(text: str) -> str:
    """Drops what a label cannot hold, and joins the words with dashes."""
    return "-".join(re.sub(r"[^-A-Za-z0-9_. ]", "", text).split())


def _product(name: str | None, suffix: str) -> str:
    """Shortens the name, since cutting a long value's end would lose the suffix that selectors look for."""
    return _spelled(name or "")[: _LONGEST - len(suffix)] + suffix
