"""How the allocator's time grows with a node's devices, for a claim of 8 with a selector and a constraint.

Every 8 devices share a PCIe root, and one of each 8 is held but for the last, so the search must pass them all.
"""

import asyncio
import time

from benchmarks.report import number, print_table
from kubeplug.scheduling.allocator import allocate_claims_in_turns
from kubeplug.scheduling.claims import Constraint, DeviceClaim, Request, Unschedulable
from kubeplug.scheduling.devices import PublishedDevice

DRIVER, ROOT = "gpu.example.com", "resource.kubernetes.io/pcieRoot"
SIZES, REPEATS = (1_000, 10_000), 5
LARGE = f"device.capacity['{DRIVER}'].memory.compareTo(quantity('40Gi')) >= 0"


def device(index):
    attributes = {"index": {"int": index}, "driver": {"version": "1.2.3"}, ROOT: {"string": f"pci{index // 8}"}}
    body = {"name": f"gpu-{index}", "attributes": attributes, "capacity": {"memory": {"value": "80Gi"}}}
    return PublishedDevice(DRIVER, "node", body, {})


async def measure(size, fits):
    """CPU milliseconds in all, and the most for which the event loop was held."""
    devices = list(map(device, range(size)))
    taken = [{"driver": DRIVER, "pool": "node", "device": f"gpu-{n}"} for n in range(7, size - 8 * fits, 8)]
    claim = DeviceClaim([Request(count=8, selectors=[LARGE])], [Constraint(match_attribute=ROOT)])
    started, longest = time.thread_time(), 0.0
    search = asyncio.create_task(allocate_claims_in_turns([claim], devices, taken))
    while not search.done():
        before = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - before)
    if fits:
        assert search.result()[0][0]["device"] == f"gpu-{size - 8}"
    else:
        assert isinstance(search.exception(), Unschedulable)
        assert "at most 7 share a value" in str(search.exception())
    return (time.thread_time() - started) * 1000, longest * 1000


async def main():
    await measure(8, True)  # Loads CEL.
    rows = [["claim of 8", *(f"ms, {size:,} devices" for size in SIZES), "ratio (10 is linear)", "longest hold, ms"]]
    for name, fits in ("fits on the last root", True), ("fits nowhere", False):
        (few, _), (many, hold) = [min([await measure(size, fits) for _ in range(REPEATS)]) for size in SIZES]
        rows.append([name, *map(number, (few, many, many / few, hold))])
    print_table(rows)


if __name__ == "__main__":
    asyncio.run(main())
