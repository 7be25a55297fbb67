"""The topology of KFD, amdgpu's compute side. It has a node for each CPU, GPU and partition."""

from collections.abc import Iterator
from dataclasses import dataclass

from kubeplug import linux

CONTROL_NODE = "/dev/kfd"
TOPOLOGY = "/sys/class/kfd/kfd/topology"
GENERATION = "generation_id"
"""A file of the topology that changes with it. No uevent tells of new partitions."""


@dataclass(frozen=True, slots=True)
class KfdNode:
    number: int
    render_minor: int
    slot: str
    """Its card's PCI address without the function."""
    function: int
    """Its card's function, to which a partition adds its place."""
    unique_id: int
    gfx_target_version: int
    simd_count: int
    cu_count: int
    xcc_count: int
    """How many of its card's compute dies it has."""
    memory: int


class Topology:
    """One look at it. The kernel hides a GPU's node from a container that may not open that GPU."""

    def __init__(self, sysfs: linux.Sysfs) -> None:
        self._entry, self.generation, names = None, "", []
        self.unreadable = linux.Unreadable()
        with self.unreadable:
            if entry := sysfs.entry(TOPOLOGY):
                self._entry, self.generation, names = entry, entry.read(GENERATION), entry.names("nodes")
        self.gpus: dict[int, KfdNode] = {}
        """By render minor."""
        for name in filter(str.isdecimal, names):
            with self.unreadable:
                if node := self._gpu(int(name)):
                    self.gpus[node.render_minor] = node
        self.is_complete = not self.unreadable.errors

    def links(self, node: KfdNode) -> Iterator[tuple[int, int]]:
        """Yields the number of each node that it is linked to, with the link's type."""
        assert self._entry
        for directory in f"nodes/{node.number}/io_links", f"nodes/{node.number}/p2p_links":
            for name in self._entry.names(directory):
                link = self._properties(f"{directory}/{name}")
                if "node_to" in link and "type" in link:
                    yield link["node_to"], link["type"]

    def _gpu(self, number: int) -> KfdNode | None:
        own = self._properties(f"nodes/{number}")
        if not own.get("drm_render_minor") or "location_id" not in own:
            return None
        location, simd_count = own["location_id"], own.get("simd_count", 0)
        return KfdNode(
            number=number,
            render_minor=own["drm_render_minor"],
            slot=f"{own.get('domain', 0):04x}:{location >> 8 & 255:02x}:{location >> 3 & 31:02x}",
            function=location & 7,
            unique_id=own.get("unique_id", 0),
            gfx_target_version=own.get("gfx_target_version", 0),
            simd_count=simd_count,
            cu_count=simd_count // own["simd_per_cu"] if own.get("simd_per_cu") else 0,
            xcc_count=min(own.get("num_xcc") or 1, 64),
            memory=self._properties(f"nodes/{number}/mem_banks/0").get("size_in_bytes", 0),
        )

    def _properties(self, directory: str) -> dict[str, int]:
        assert self._entry
        lines = (line.partition(" ") for line in self._entry.read(f"{directory}/properties").splitlines())
        return {name: int(value) for name, _, value in lines if value.isdecimal()}
