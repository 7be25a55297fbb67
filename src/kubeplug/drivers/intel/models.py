"""The names that claims written for Intel's DRA driver compare with, by PCI device ID."""

from typing import NamedTuple


class Model(NamedTuple):
    name: str
    family: str

    @property
    def aliases(self) -> list[str]:
        """What a config may call it: `A770` or `Arc A770`, `Flex 170` or `Flex_170`, or its family."""
        names = self.name.split("/")
        if self.family.startswith("Arc"):
            names += [f"{self.family.rpartition(' ')[0]} {name}" for name in names]
        return [spelling for name in (*names, self.name, self.family) for spelling in (name, name.replace(" ", "_"))]


UNKNOWN = Model("Unknown", "Unknown")

_FAMILIES = {
    "Arc A-Series": {"A310": "56a6", "A380": "56a5", "A580": "56a2", "A750": "56a1", "A770": "56a0"},
    "Arc B-Series": {"B370": "b081 b083 b085 b087", "B390": "b080 b082 b084 b086", "B570": "e20c", "B580": "e20b"},
    "Arc Pro A-Series": {"A30M": "56b0", "A40/A50": "56b1", "A60": "56b3", "A60M": "56b2"},
    "Arc Pro B-Series": {"B50": "e212", "B60": "e211", "B65": "e222", "B70": "e223"},
    "Data Center Flex": {"Flex 140": "56c1", "Flex 170": "56c0"},
    "Data Center Max": {"Max 1100": "0bd9 0bda 0bdb", "Max 1450": "0bd6", "Max 1550": "0b69 0bd0 0bd5"},
    "Intel Graphics": {"Arrow Lake-S": "7d67"},
    "Iris Xe": {"Alder Lake-P": "4626", "Raptor Lake-P": "a7a0"},
}
MODELS = {
    id: Model(name, family)
    for family, models in _FAMILIES.items()
    for name, ids in models.items()
    for id in ids.split()
}
