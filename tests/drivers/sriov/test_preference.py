import pytest

from kubeplug import Choice, Device
from kubeplug.drivers.sriov.preference import prefer

NUMA_NODES = {"a": 0, "b": 0, "c": 1, "d": 1}


@pytest.mark.parametrize(
    ("free", "size", "required", "spread", "expected"),
    [
        ("a0 c0 c1", 2, "", False, "c0 c1"),
        ("a0 a1 a2 c0 c1", 2, "", False, "c0 c1"),
        ("a0 b0 b1 c0", 2, "", False, "b0 b1"),
        ("a0 a1 c0 d0 d1", 2, "c0", False, "c0 d0"),
        ("a0 c0 c1 d0", 4, "", False, "c0 c1 d0 a0"),
        ("a0 a1 c0 c1 d0", 2, "", True, "c0 d0"),
        ("a0 a1 c0 c1", 2, "", True, "a0 c0"),
        ("a0 a1 b0 b1 c0", 4, "", True, "a0 b0 a1 b1"),
        ("a0 a1 b0 c0 d0", 2, "a1", True, "a1 b0"),
        ("a0 a1 c0 d0", 2, "a0", True, "a0 c0"),
        ("a0 a1", 2, "", True, "a0 a1"),
    ],
)
def test_one_numa_node_and_one_pf_or_several(free, size, required, spread, expected):
    available = {
        id: Device(id=id, resource="x.io/vf", numa_nodes=[NUMA_NODES[id[0]]], attributes={"rootDevice": id[0]})
        for id in free.split()
    }
    choice = Choice(resource="x.io/vf", size=size, available=available, required=required.split())
    assert prefer(choice, spread=spread) == expected.split()
