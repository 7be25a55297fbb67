"""What libdrm would say of a card, without opening it."""

from pathlib import Path

from kubeplug import linux, read_regular_file

_NAME_LISTS = "/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids"

# The kernel derives both the family and KFD's `gfx_target_version` from the version of the graphics core.
_FAMILIES = {
    "KV": [70000],
    "CI": [70001],
    "CZ": [80001],
    "VI": [80002, 80003],
    "AI": [90000, 90004, 90006, 90008, 90010, *range(90400, 90600)],
    "RV": [90002, 90012],
    "NV": [*range(100100, 100200), 100300, 100301, 100302, 100304],
    "VGH": [100303],
    "YC": [100305],
    "GC_10_3_6": [100306],
    "GC_11_0_0": [110000, 110001, 110002],
    "GC_11_0_1": [110003],
    "GC_11_5_0": range(110500, 110600),
    "GC_12_0_0": range(120000, 120100),
}


def family(card: linux.PciFunction, gfx_target_version: int) -> str:
    """Returns "" for a GPU that is newer than the table."""
    name = next((name for name, versions in _FAMILIES.items() if gfx_target_version in versions), "")
    is_twin = name == "GC_10_3_6" and card.read("ip_discovery/die/0/GC/0/revision") == "7"  # They share a target.
    return "GC_10_3_7" if is_twin else name


def gfx_target(version: int) -> str:
    """Gives the name that ROCm's compiler has for it: 90010 is `gfx90a`."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else ""


class ProductNames:
    """Only server cards have their name in sysfs. libdrm has the others in a list, which the host may have too."""

    def __init__(self, host_root: Path) -> None:
        self._root = host_root
        self._listed: dict[tuple[str, str], str] = {}

    def of(self, card: linux.PciFunction) -> str:
        if name := card.read("product_name"):
            return name
        key = card.device, card.read("revision").removeprefix("0x")
        if not self._listed.get(key):
            self._listed[key] = self._look_up(*key)
        return self._listed[key]

    def _look_up(self, device: str, revision: str) -> str:
        for path in _NAME_LISTS:
            with linux.Unreadable():
                listed = linux.unless_absent(lambda path: read_regular_file(Path(linux.locate(path, self._root))), path)
                for line in (listed or b"").decode(errors="replace").splitlines():
                    if line.lower().startswith(f"{device},\t{revision},\t"):
                        return line.split("\t", 2)[2].strip()
        return ""
