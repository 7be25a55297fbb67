"""`kubeplug run` as a device plugin at ten times the size: 10,000 devices in 100 resources, beside 1,000 in 10.

Each device is a file of its own under the host driver, and the kubelet is the neutral one. Start and restart end
when every resource has sent its list. Memory is the growth over a process with one device. The sizes take turns,
so that they meet the same noise; a ratio of 10 is linear.
"""

import argparse
import asyncio
import json
import time
from collections import defaultdict
from contextlib import redirect_stdout

from benchmarks.device_plugin import REST, machine, restart
from benchmarks.report import print_comparison
from benchmarks.usage import cpu_seconds, resident_mib
from tests.support.processes import KUBEPLUG, Process

SIZES = {"1,000 in 10": (10, 100), "10,000 in 100": (100, 100)}


def write_config(root, resources, each):
    for number in range(resources):
        (root / f"dev/r{number}").mkdir()
        for index in range(each):
            (root / f"dev/r{number}/{index}").touch()
    devices = [{"name": f"r{n}", "groups": [{"paths": [f"{root}/dev/r{n}/*"]}]} for n in range(resources)]
    (config := root / "config.json").write_text(json.dumps({"domain": "example.com", "devices": devices}))
    return config


async def measure(kubeplug, resources, each):
    async def all_listed_at():
        return max([(await kubelet.plugin(f"example.com/r{number}")).listed_at[0] for number in range(resources)])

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
            await asyncio.sleep(REST)
            plugin, started = await kubelet.plugin("example.com/r0"), time.perf_counter()
            (kubelet.root / "dev/r0/new").touch()
            await kubelet.until(lambda: len(plugin.health) > each)
            results["hot-plug to list, ms"] = (plugin.listed_at[-1] - started) * 1000
            return results, resident_mib(process.pid)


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
    with redirect_stdout(None):
        _, smallest = asyncio.run(measure(KUBEPLUG, 1, 1))
        for _ in range(rounds):
            for name, size in SIZES.items():
                times, memory = asyncio.run(measure(KUBEPLUG, *size))
                for key, value in (times | {"memory beyond one device, MiB": memory - smallest}).items():
                    results[name][key].append(value)
    print_comparison(results)


if __name__ == "__main__":
    main()
