"""The sriov driver: how a scan grows with the number of VFs, and how soon a pulled cable is Unhealthy.

A scan is one `discover()` over a made-up /sys with 128 VFs on each of 1 or 10 PFs, half of them on vfio-pci. The bare
read opens, for each VF, the files and links that say what it is, and does nothing with them. All take turns, so that
they meet the same noise; a growth of 10 is linear.

For the cable, `kubeplug run` serves the 128 VFs to the minimal kubelet of the tests. The time runs from the write of
the PF's `carrier` to the arrival of the list, and includes the second for which a loss must last.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.report import number, print_table
from tests.drivers.sriov.machine import RESOURCE, Machine, Scan, resource, write_config
from tests.support.kubelet import Kubelet
from tests.support.processes import KUBEPLUG, Process

VFS_OF_A_PF = 128
SIZES = (128, 1280)
SELECTORS = {"vendors": ["8086"], "devices": ["1889"], "drivers": ["iavf", "vfio-pci"], "linkTypes": ["ether"]}


def populate(root, size):
    machine, vfs = Machine(root), []
    machine.add_uplink()
    for index in range(size // VFS_OF_A_PF):
        vfs += (made := machine.add_nic(f"{index + 1:x}1", f"pf{index}", VFS_OF_A_PF, numa_node=index % 2))
        for odd in range(1, VFS_OF_A_PF, 2):
            machine.unplug(f"pf{index}v{odd}")
            machine.bind(made[odd], "vfio-pci")
    return machine, vfs


def read_bare(machine, vfs):
    for address in vfs:
        directory = f"{machine.root}/sys/bus/pci/devices/{address}"
        for name in "vendor", "device", "class", "numa_node":
            descriptor = os.open(f"{directory}/{name}", os.O_RDONLY)
            os.read(descriptor, 4096)
            os.close(descriptor)
        for name in "", "/driver", "/physfn", "/iommu_group":
            os.readlink(directory + name)


def milliseconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - started) * 1000


def print_scans(machines, rounds):
    drivers = {size: machine.driver(resource(SELECTORS)) for size, (machine, _) in machines.items()}
    for size, driver in drivers.items():
        assert len(Scan(driver).devices) == size
    turns = [
        [ms for size in SIZES for ms in (milliseconds(Scan, drivers[size]), milliseconds(read_bare, *machines[size]))]
        for _ in range(rounds)
    ]
    small, small_bare, large, large_bare = map(statistics.median, zip(*turns, strict=True))
    print_table(
        [
            ["median ms", *(f"{size:,} VFs" for size in SIZES), "growth"],
            ["scan", *map(number, (small, large, large / small))],
            ["bare read", *map(number, (small_bare, large_bare, large_bare / small_bare))],
            ["scan / bare read", *map(number, (small / small_bare, large / large_bare)), ""],
        ]
    )


async def time_cable(root, machine, rounds):
    config = write_config(root / "config.json", resource(SELECTORS))
    flags = f"--config={config}", f"--host-root={machine.root}", f"--plugin-directory={root}/device-plugins"
    samples = {"Unhealthy": [], "Healthy": []}
    async with Kubelet(root) as kubelet:
        await kubelet.start(pod_resources=True)
        with redirect_stdout(None), Process(*KUBEPLUG, "run", *flags):
            plugin = await kubelet.plugin(RESOURCE)
            await kubelet.until(lambda: len(plugin.health) == SIZES[0])
            for _ in range(rounds):
                for health, seconds in samples.items():
                    started = time.perf_counter()
                    machine.set_carrier("pf0", health == "Healthy")
                    await kubelet.until(lambda health=health: set(plugin.health.values()) == {health})
                    seconds.append(plugin.listed_at[-1] - started)
    return samples


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args(arguments).rounds
    with tempfile.TemporaryDirectory(prefix="kp") as directory:
        machines = {size: populate(Path(directory, str(size)), size) for size in SIZES}
        print_scans(machines, rounds)
        samples = asyncio.run(time_cable(Path(directory), machines[SIZES[0]][0], max(1, rounds // 4)))
    print()
    rows = [[health, number(statistics.median(seconds)), number(max(seconds))] for health, seconds in samples.items()]
    print_table([["cable to list, s", "median", "worst"], *rows])


if __name__ == "__main__":
    main()
