"""Decides under which names and resources the GPUs are offered, and with which attributes. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence

from kubeplug import Device, DeviceNode, Edits, Health, Note, Version
from kubeplug.drivers.amd import kfd
from kubeplug.drivers.amd.cards import VENDOR, Card, Gpu
from kubeplug.drivers.amd.options import RESOURCE, AmdOptions
from kubeplug.drivers.attributes import cut_to_fit

_MODEL_NUMBER = re.compile(r"(?<![a-z0-9])mi[0-9]+[a-z]*", re.IGNORECASE)


def dra_name(gpu: Gpu) -> str:
    """As AMD's DRA driver has it, so that the scheduler counts the claims which that one was given."""
    return f"gpu-{gpu.card_minor}-{gpu.render_minor}"


def names(card: Card, gpu: Gpu) -> list[str]:
    """Returns what a config may call a GPU. A partition also goes by the names of its card."""
    minors = {gpu.card_minor, card.gpus[0].card_minor}
    product = card.product_name
    return [
        *(gpu.id, dra_name(gpu), f"renderD{gpu.render_minor}", card.address),
        *(name for minor in minors for name in (f"card{minor}", str(minor))),
        *(card.device_id, f"0x{card.device_id}", f"{VENDOR}:{card.device_id}"),
        *(product, product.replace("_", " "), *_MODEL_NUMBER.findall(product), card.gfx_target),
    ]


def modes(cards: Sequence[Card]) -> list[str]:
    return sorted({card.mode for card in cards if card.mode})


def conflict(cards: Sequence[Card], options: AmdOptions) -> str | None:
    """Says why a device plugin cannot offer these cards as one resource. Claims can tell them apart."""
    if options.resource_naming_strategy != "single" or len(modes(cards)) < 2:
        return None
    examples = {card.mode: card.address for card in reversed(cards)}
    found = " and ".join(f"{examples[mode]} is {mode}" for mode in modes(cards))
    return (
        f"resourceNamingStrategy single needs cards that are partitioned alike, but {found}; "
        "make them alike, or use mixed"
    )


def offer(
    cards: Sequence[Card], kept: Sequence[Card], problems: Mapping[str, str], options: AmdOptions, *, for_claims: bool
) -> Iterator[Device | Note]:
    """`kept` are the cards that are not excluded. `problems` are by `Gpu.id`."""
    devices, known_as = [], {}
    in_use = modes(kept) if options.resource_naming_strategy == "mixed" else []
    for card in cards:
        if len(in_use) > 1 and not card.mode and not for_claims and card in kept:
            yield Note(
                f"{card.address} is left out: it has no partition mode, and resourceNamingStrategy mixed "
                "names each resource after one"
            )
            continue
        mode = in_use[0] if len(in_use) == 1 and not for_claims else card.mode if in_use else ""
        for gpu in card.gpus:
            edits = Edits(nodes=[DeviceNode(node) for node in (kfd.CONTROL_NODE, *gpu.nodes)])
            device = Device(
                id=dra_name(gpu) if for_claims else gpu.id,
                resource=f"amd.com/{mode}" if mode else RESOURCE,
                edits=options.with_access(edits) if for_claims else edits,
                health=Health.UNHEALTHY if gpu.id in problems else Health.HEALTHY,
                message=problems.get(gpu.id, ""),
                numa_nodes=() if card.numa_node is None else [card.numa_node],
                attributes=_attributes(card, gpu),
                capacity=_capacity(gpu),
                hardware=gpu.hardware,
            )
            devices.append(device)
            known_as[device.id] = card, gpu
    yield from options.offer(devices, names=lambda device: names(*known_as[device.id]))


def _attributes(card: Card, gpu: Gpu) -> dict[str, str | int]:
    """One missing attribute fails a whole claim, so what is unknown is empty."""
    first = card.gpus[0].kfd
    identity = str(first.unique_id) if first and first.unique_id else card.address  # An APU's is 0.
    # AMD's code gives a partition only these two, and its manual and examples only the other spelling.
    of_parent = {"parentPciAddr": card.address, "parentDeviceID": identity} if card.is_partitioned else {}
    numbers = [int(part) for part in re.findall("[0-9]{1,9}", card.driver_version)]
    return {
        "type": "amdgpu-partition" if card.is_partitioned else "amdgpu",
        "pciAddr": card.address,
        "deviceID": identity,
        **of_parent,
        "cardIndex": gpu.card_minor,
        "renderIndex": gpu.render_minor,
        "family": card.family,
        "productName": cut_to_fit(card.product_name),
        "driverVersion": Version(".".join(map(str, [*numbers, 0, 0, 0][:3]))),
        "driverSrcVersion": card.driver_src_version,
        "partitionProfile": card.mode,
        "pciDeviceID": f"{VENDOR}:{card.device_id}",
        "gfxTarget": card.gfx_target,
        **card.standard_attributes,
    }


def _capacity(gpu: Gpu) -> dict[str, str | int]:
    memory, compute_units, simd_units = (gpu.kfd.memory, gpu.kfd.cu_count, gpu.kfd.simd_count) if gpu.kfd else (0, 0, 0)
    return {"memory": f"{memory >> 20}Mi" if memory else 0, "computeUnits": compute_units, "simdUnits": simd_units}
