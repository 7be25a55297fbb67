"""The labels that Intel's rules for Node Feature Discovery give a node with GPUs. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator

from kubeplug import Label

_VGA, _OTHER_DISPLAY = "0300", "0380"
# In each of these two, the last that a node has wins.
_PRODUCTS = {"0bda": "Max_1100", "0bd5": "Max_1550", "56c0": "Flex_170", "56c1": "Flex_140"}
_FAMILIES = (
    ("Max_Series", _OTHER_DISPLAY, "0bd0 0bd5 0bd6 0bd7 0bd9 0bda 0bdb"),
    ("Flex_Series", _OTHER_DISPLAY, "56c0 56c1"),
    ("A_Series", _VGA, "5690 5691 5692 5693 5694 5695 5696 5697 56a0 56a1 56a2 56a3 56a4 56a5 56a6"),
    ("A_Series", _VGA, "56b0 56b1 56b2 56b3 56ba 56bb 56bc 56bd"),
)


def gpu_labels(functions: Iterable[tuple[str, str]], *, has_module: bool) -> Iterator[Label]:
    """Takes the PCI class and the device ID of each of Intel's functions, offered or not."""
    counts = Counter((kind[:4], id) for kind, id in functions if id and kind[:4] in (_VGA, _OTHER_DISPLAY))
    if counts and has_module:
        yield Label("intel.feature.node.kubernetes.io/gpu")
    values: dict[str, str | int] = {}
    for (kind, id), count in counts.items():
        values |= {f"device-id.{kind}-{id}.present": True, f"device-id.{kind}-{id}.count": count}
    for id, product in _PRODUCTS.items():
        if count := counts[_OTHER_DISPLAY, id]:
            values |= {"product": product, "device.count": count}
    for family, kind, ids in _FAMILIES:
        if any(counts[kind, id] for id in ids.split()):
            values["family"] = family
    yield from (Label(f"gpu.intel.com/{name}", value) for name, value in values.items())
