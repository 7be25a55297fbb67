"""Made-up machines with AMD's GPUs, laid out as amdgpu and KFD lay them out. AMD's own plugin runs on them too.

host = AmdMachine(machine)
host.add(RADEON)
host.partition(host.add(MI300X, numa_node=0, hive=1), "CPX", "NPS4")
"""

import shutil
from dataclasses import dataclass
from itertools import count

from kubeplug.testing import Machine

KFD = "/sys/devices/virtual/kfd/kfd"
XGMI, PCIE = 11, 2


@dataclass(frozen=True)
class Model:
    device_id: str
    gfx_target_version: int
    compute_units: int
    simd_per_cu: int
    gibibytes: int
    product_name: str | None = None
    """Only server cards have one, and a unique ID."""
    pci_class: str = "030000"
    xccs: int = 1


APU = Model("15bf", 110003, 12, 2, 2)
RADEON = Model("744c", 110000, 96, 2, 24)
MI210 = Model("740f", 90010, 104, 4, 64, "AMD Instinct MI210", "038000")
MI300X = Model("74a1", 90402, 304, 4, 192, "AMD Instinct MI300X OAM", "120000", xccs=8)


@dataclass
class Card:
    address: str
    directory: str
    model: Model
    numa_node: int
    hive: int | None
    minors: dict[str, int]
    """By ID, the number of its `card` node, and 128 less than that of its `renderD`. The card itself is first."""
    partitions: int = 1
    is_in_kfd: bool = True

    @property
    def ids(self):
        """Those that are in use."""
        return list(self.minors)[: self.partitions]

    @property
    def unique_id(self):
        return int(self.address.replace(":", "").replace(".", ""), 16) + 10**18 if self.model.product_name else 0

    def nodes(self, id=None):
        minor = self.minors[id or self.address]
        return [f"/dev/dri/card{minor}", f"/dev/dri/renderD{128 + minor}"]


class AmdMachine:
    """Takes a `Machine`, or a directory for one. With `links=False` it makes far fewer files."""

    def __init__(self, machine, *, links=True, first_minor=0):
        self.machine = machine if isinstance(machine, Machine) else Machine(machine)
        self.root = self.machine.root
        self.cards: list[Card] = []
        self._has_links = links
        self._minors, self._platform_devices = count(first_minor), count()
        self._buses, self._generations = count(3, 7), count(1)

    def add(self, model=RADEON, address=None, *, numa_node=-1, hive=None, mode=("SPX", "NPS1"), publish=True):
        """Cards of one `hive` have XGMI links, and others PCIe links. After `publish=False`, call `publish`."""
        machine, address = self.machine, address or f"0000:{next(self._buses):02x}:00.0"
        if not machine.path("/sys/module/amdgpu").exists():
            self._load_module()
        directory = machine.insert(
            address,
            f"1002:{model.device_id}",
            "amdgpu",
            pci_class=model.pci_class,
            numa_node=numa_node,
            revision="0xc8",
            product_name=model.product_name,
        )
        card = Card(address, directory, model, numa_node, hive, {})
        for id in address, *(f"amdgpu_xcp_{next(self._platform_devices)}" for _ in range(model.xccs - 1)):
            minor = card.minors[id] = next(self._minors)
            machine.add_drm(directory if id == address else f"/sys/devices/platform/{id}", minor, 128 + minor)
        self.cards.append(card)
        if model.xccs > 1:
            self.write(card, "available_compute_partition", "SPX, DPX, QPX, CPX")
            self.write(card, "available_memory_partition", "NPS1, NPS4")
            self.partition(card, *mode, publish=False)
        if publish:
            self.publish()
        return card

    def remove(self, card):
        self.cards.remove(card)
        self.publish()
        for id in reversed(card.minors):
            self.machine.unplug(card.directory if id == card.address else f"/sys/devices/platform/{id}")

    def partition(self, card, compute, memory="NPS1", *, publish=True):
        """As with the kernel, no node comes or goes in /dev."""
        card.partitions = {"SPX": 1, "DPX": 2, "QPX": 4, "CPX": card.model.xccs}[compute]
        self.write(card, "current_compute_partition", compute)
        self.write(card, "current_memory_partition", memory)
        if publish:
            self.publish()

    def write(self, card, attribute, value):
        self._replace(f"{card.directory}/{attribute}", f"{value}\n")

    def count_errors(self, card, uncorrectable, block="umc", correctable=0):
        self.write(card, f"ras/{block}_err_count", f"ue: {uncorrectable}\nce: {correctable}")

    def link_type(self, one, other):
        return XGMI if one is other or (one.hive is not None and one.hive == other.hive) else PCIE

    def publish(self):
        """Writes KFD's topology anew, and puts it in place at once. Node 0 is the CPU."""
        generation = next(self._generations)
        nodes = f"{KFD}/nodes-{generation}"
        gpus = [(card, id) for card in self.cards if card.is_in_kfd for id in card.ids]
        self._properties(f"{nodes}/0", cpu_cores_count=16, simd_count=0, gfx_target_version=0, drm_render_minor=0)
        for number, (card, id) in enumerate(gpus, 1):
            model, (domain, bus, slot) = card.model, card.address.split(":")
            self._properties(
                f"{nodes}/{number}",
                cpu_cores_count=0,
                simd_count=model.compute_units * model.simd_per_cu // card.partitions,
                simd_per_cu=model.simd_per_cu,
                gfx_target_version=model.gfx_target_version,
                location_id=int(bus, 16) << 8 | int(slot[:2], 16) << 3 | int(slot[3]) | card.ids.index(id),
                domain=int(domain, 16),
                drm_render_minor=128 + card.minors[id],
                unique_id=card.unique_id,
                num_xcc=model.xccs // card.partitions,
            )
            self._properties(f"{nodes}/{number}/mem_banks/0", size_in_bytes=(model.gibibytes << 30) // card.partitions)
            links = {"io_links": [(0, PCIE)], "p2p_links": []}
            for peer, (other, _) in enumerate(gpus if self._has_links else (), 1):
                if peer != number:
                    type = self.link_type(card, other)
                    links["io_links" if type == XGMI else "p2p_links"].append((peer, type))
            for kind, peers in links.items():
                for place, (peer, type) in enumerate(peers):
                    self._properties(f"{nodes}/{number}/{kind}/{place}", type=type, node_from=number, node_to=peer)
        self.machine.link(f"{KFD}/topology/new", f"../nodes-{generation}").replace(
            self.machine.path(f"{KFD}/topology/nodes")
        )
        self._replace(f"{KFD}/topology/generation_id", f"{generation}\n")
        shutil.rmtree(self.machine.path(f"{KFD}/nodes-{generation - 1}"), ignore_errors=True)

    def _load_module(self):
        machine = self.machine
        machine.write("/sys/module/amdgpu/version", "6.12.12\n")
        machine.write("/sys/module/amdgpu/srcversion", "0123456789ABCDEF0123456\n")
        machine.link("/sys/module/amdgpu/drivers/pci:amdgpu", "../../../bus/pci/drivers/amdgpu")
        machine.link("/sys/bus/pci/drivers/amdgpu/module", "../../../../module/amdgpu")
        machine.add_node("/sys/devices/virtual", "kfd", "kfd", (235, 0))

    def _replace(self, host_path, text):
        self.machine.write(f"{host_path}.new", text).replace(self.machine.path(host_path))

    def _properties(self, directory, **values):
        path = self.root / directory.lstrip("/")
        path.mkdir(parents=True, exist_ok=True)
        (path / "properties").write_text("".join(f"{name} {value}\n" for name, value in values.items()))


def server(machine, cards=8, model=MI300X, mode=("CPX", "NPS4"), *, hive_size=8, links=True):
    """Half of the cards are on each of two NUMA nodes. The defaults give 64 partitions."""
    host = AmdMachine(machine, links=links)
    for place in range(cards):
        host.add(model, numa_node=place * 2 // cards, hive=place // hive_size, mode=mode, publish=False)
    host.publish()
    return host
