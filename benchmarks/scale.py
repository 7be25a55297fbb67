"""`kubeplug run` as a device plugin at ten times the size: 10,000 devices in 100 resources, beside 1,000 in 10.

Each device is a file of its own under the host driver, and the kubelet is the neutral one. Start and restart end
when every resource has sent its list. Before the last restart, pods get a device of the last five resources. Memory is
the growth over a process with one device. The sizes take turns, so that they meet the same noise; a ratio of 10 is
linear. Hot-plug is also set beside that of a process with one device.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections import defaultdict
from contextlib import redirect_stdout

from benchmarks.device_plugin import machine, restart
from benchmarks.report import print_comparison
from benchmarks.usage import cpu_seconds, resident_mib
from tests.support.processes import KUBEPLUG, Process

SIZES = {"1,000 in 10": (10, 100), "10,000 in 100": (100, 100)}
REST = 1.5  # What a change puts off, so that the lists go first, has been done by then.
HOT_PLUG = "hot-plug to list, ms"


def write_config(root, resources, each):
    for number in range(resources):
        (root / f"dev/r{number}").mkdir()
        for index in range(each):
            (root / f"dev/r{number}/{index}").touch()
    devices = [{"name": f"r{n}", "groups": [{"paths": [f"{root}/dev/r{n}/*"]}]} for n in range(resources)]
    (config := root / "config.json").write_text(json.dumps({"domain": "example.com", "devices": devices}))
    return config


async def measure(kubeplug, resources, each):
    names = [f"example.com/r{number}" for number in range(resources)]

    async def all_listed_at(names=names):
        return max([(await kubelet.plugin(name)).listed_at[0] for name in names])

    async def time_plug(number):
        await asyncio.sleep(REST)
        plugin, started = await kubelet.plugin(names[0]), time.perf_counter()
        (kubelet.root / f"dev/r0/new{number}").touch()
        await kubelet.until(lambda: len(plugin.health) > each + number)
        return (plugin.listed_at[-1] - started) * 1000

    async with machine() as kubelet:
        flags = f"--config={write_config(kubelet.root, resources, each)}", f"--plugin-directory={kubelet.directory}"
        started = time.perf_counter()
        with Process(*kubeplug, "run", *flags) as process:
            results = {"process start to all lists, ms": (await all_listed_at() - started) * 1000}
            await asyncio.sleep(REST)
            before = cpu_seconds(process.pid)
            await restart(kubelet)
            results["kubelet restart to all lists, ms"] = (await all_listed_at() - kubelet.started_at) * 1000
            results["CPU for that restart, ms"] = (cpu_seconds(process.pid) - before) * 1000
            results[HOT_PLUG] = statistics.median([await time_plug(number) for number in range(3)])
            memory = resident_mib(process.pid)
            for name in names[-5:]:
                plugin = await kubelet.plugin(name)
                await plugin.allocate(min(plugin.health))
            await restart(kubelet)
            results["restart to the held lists, ms"] = (await all_listed_at(names[-5:]) - kubelet.started_at) * 1000
            await all_listed_at()
            return results, memory


def turn(revision, run):
    results = {}
    for name, size in list(SIZES.items())[: 1 if run.quick else None]:
        times, memory = asyncio.run(measure(revision.kubeplug, *size))
        results |= {f"{name}: {key}": [value] for key, value in (times | {"resident memory, MiB": memory}).items()}
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    results = {name: defaultdict(list) for name in SIZES}
    alone = []
    with redirect_stdout(None):
        for _ in range(rounds):
            times, smallest = asyncio.run(measure(KUBEPLUG, 1, 1))
            alone.append(times[HOT_PLUG])
            for name, size in SIZES.items():
                times, memory = asyncio.run(measure(KUBEPLUG, *size))
                for key, value in (times | {"memory beyond one device, MiB": memory - smallest}).items():
                    results[name][key].append(value)
    print_comparison(results)
    print_comparison({"one device": {HOT_PLUG: alone}, **results})


if __name__ == "__main__":
    main()
