"""The labels of AMD's node labeller. No I/O."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from kubeplug import Label, Note
from kubeplug.drivers.amd.cards import Card
from kubeplug.drivers.amd.devices import modes
from kubeplug.drivers.amd.options import AmdOptions

_LONGEST_NAME = 63


def labels(cards: Sequence[Card], options: AmdOptions) -> Iterator[Label | Note]:
    """As there, what KFD or libdrm tells is counted by partition, and what the PCI function tells by card."""
    if not cards:
        return
    nodes = [gpu.kfd for card in cards for gpu in card.gpus if gpu.kfd]
    counted = {
        "vram": (f"{((node.memory >> 20) + 512) >> 10}G" for node in nodes if node.memory),
        "cu-count": (str(node.cu_count) for node in nodes if node.cu_count),
        "simd-count": (str(node.simd_count) for node in nodes if node.simd_count),
        "device-id": (card.device_id for card in cards),
        "family": (card.family for card in cards for _ in card.gpus),
        "product-name": (card.product_name for card in cards),
    }
    plain: dict[str, str | bool | None] = {
        "driver-version": cards[0].driver_version,
        "driver-src-version": cards[0].driver_src_version,
        "compute-memory-partition": in_use[0] if len(in_use := modes(cards)) == 1 else None,
        "compute-partitioning-supported": any(card.can_partition_compute for card in cards),
        "memory-partitioning-supported": any(card.can_partition_memory for card in cards),
    }
    for kind, values in counted.items():
        if getattr(options, kind.replace("-", "_")):
            yield from _counted(kind, values)
    for kind, value in plain.items():
        if value is not None and getattr(options, kind.replace("-", "_")):
            yield Label(f"amd.com/gpu.{kind}", value)
    if options.firmware:
        versions = Counter(each for card in cards for each in card.firmware.items() for _ in card.gpus)
        for (name, version), count in versions.items():
            yield Label(f"beta.amd.com/gpu.firmware.{name}.fw.{version}", count)
        yield Note("firmware: the labels beta.amd.com/gpu.firmware.*.feat.* need libdrm, and are left out")


def _counted(kind: str, values: Iterable[str]) -> Iterator[Label]:
    """A value that is unknown gets no label, but keeps the others from passing for the whole node's."""
    distinct = Counter(values)
    is_uniform = len(distinct) == 1 and "" not in distinct
    del distinct[""]
    names: Counter[str] = Counter()
    for value, count in distinct.items():
        names[re.sub(r"[^-A-Za-z0-9_.]+", "-", f"gpu.{kind}.{value}")[:_LONGEST_NAME].rstrip("-_.")] += count
    yield from (Label(f"beta.amd.com/{name}", count) for name, count in names.items())
    if is_uniform:
        yield from (Label(f"{domain}/gpu.{kind}", *distinct) for domain in ("amd.com", "beta.amd.com"))
    else:
        yield from (Label(f"amd.com/{name}", count) for name, count in names.items())
