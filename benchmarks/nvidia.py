"""The `nvidia` driver beside NVIDIA's device plugin, on one NVML library with 8 GPUs.

Both talk to the same neutral kubelet (tests/support/kubelet.py), which takes all the
times. A restart's time runs from the new socket to the first list. An Xid's runs from the write that the library turns
into an event to the list that shows it; each process gets one Xid for each GPU. Faults are 0.3 s apart.

The library is the tests' stand-in, or the one that --nvml names, such as NVIDIA's mock, which takes its own
settings from the environment and gets no Xids. NVIDIA's plugin knows only /var/lib/kubelet, so both plugins run in
a mount namespace where that is a temporary directory.
"""

import argparse
import asyncio
import random
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from benchmarks.device_plugin import AUTHORITY, repeat, time_calls, time_restart, time_start
from benchmarks.report import print_comparison
from benchmarks.usage import cost_at_rest
from kubeplug.drivers.nvidia.hardware import Gpu
from kubeplug.drivers.nvidia.preference import best_connected, link_scores
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from tests.drivers.nvidia import standin
from tests.support.kubelet import Kubelet
from tests.support.processes import KUBEPLUG, Process

GPU = "nvidia.com/gpu"
ROUNDS = 30
SEAL = """
    mount -t tmpfs tmpfs /var/lib && mount -t tmpfs tmpfs /run &&
    mkdir /var/lib/kubelet && mount --bind "$0" /var/lib/kubelet && exec "$@"
"""


def make_machine(root, library, count):
    """Islands of four GPUs, each with NVLinks inside and a CPU of its own."""
    machine = standin.Machine(root, library)
    for gpu in range(count):
        peers = [peer for peer in range(count) if peer // 4 == gpu // 4 and peer != gpu]
        machine.add_gpu(
            **{f"ancestor{peer}": 10 if peer in peers else 50 for peer in range(count)},
            **{f"link{link}": f"00000000:{0xA0 + peer:02X}:00.0" for link, peer in enumerate(peers)},
        )
    return machine


def start(command, root, library, machine):
    environment = machine.environment | {"LD_LIBRARY_PATH": str(library.parent)}
    return Process("unshare", "--map-root-user", "--mount", "--net", "sh", "-c", SEAL, root, *command, env=environment)


async def time_xid(kubelet, machine, gpus):
    plugin, gpu, started = await kubelet.plugin(GPU), next(gpus), time.perf_counter()
    machine.xid(gpu, 79)
    await kubelet.until(lambda: plugin.health[machine.uuids[gpu]] == "Unhealthy")
    return plugin.listed_at[-1] - started


async def time_preferences(kubelet, size):
    plugin, request = await kubelet.plugin(GPU), pb.PreferenceRequest()
    request.containers.add(available_ids=sorted(plugin.health), size=size)
    return time_calls(kubelet, plugin, "GetPreferredAllocation", [request] * ROUNDS)


async def measure(command, nvml=None, *, restarts=ROUNDS, starts=10, xids=24, idle_seconds=20):
    with tempfile.TemporaryDirectory(prefix="kp") as directory:
        root = Path(directory)
        library = nvml.absolute() if nvml else standin.build(root)
        machine = make_machine(root / "eight", library, 8)
        launch = partial(start, command, root, library, machine)
        async with Kubelet(root, AUTHORITY) as kubelet:
            results = {"process start to list, ms": await repeat(starts, time_start, kubelet, launch, GPU)}
            await kubelet.restart()
            with launch() as process:
                await kubelet.plugin(GPU)
                results |= await cost_at_rest(process.pid, idle_seconds)
                results["kubelet restart to list, ms"] = await repeat(restarts, time_restart, kubelet, GPU)
                results["prefer 4 of 8, ms"] = await time_preferences(kubelet, 4)
            if nvml:
                return results
            results["Xid to Unhealthy list, ms"] = samples = []
            for sent in range(0, xids, 8):
                await kubelet.restart()
                with launch():
                    await kubelet.plugin(GPU)
                    samples += await repeat(min(8, xids - sent), time_xid, kubelet, machine, iter(range(8)))
            await kubelet.restart()
            with start(command, root, library, make_machine(root / "sixteen", library, 16)):
                return results | {"prefer 8 of 16, ms": await time_preferences(kubelet, 8)}


def turn(revision, run):
    quick = {"restarts": 2, "starts": 1, "xids": 2, "idle_seconds": 1}
    sizes = quick if run.quick else {"restarts": 7, "starts": 3, "xids": 8}
    results = asyncio.run(measure([*revision.kubeplug, "run", "--driver=nvidia"], **sizes))
    if not run.quick:
        results["slowest choice among 16, ms"] = [run.evaluate(revision, "nvidia", "slowest_choice_among_16()")]
    return results


def slowest_choice_among_16():
    """The worst size's median, on random links, with no RPC."""
    chance, gpus = random.Random(0), [Gpu(uuid=str(index), index=index) for index in range(16)]
    levels = {frozenset((a.uuid, b.uuid)): chance.randrange(0, 60, 10) for a in gpus for b in gpus}

    def median(size):
        samples = []
        for _ in range(11):
            started = time.perf_counter()
            best_connected(link_scores(gpus, levels), [], size)
            samples.append((time.perf_counter() - started) * 1000)
        return sorted(samples)[5]

    return max(map(median, range(1, 17)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nvidia-device-plugin", type=Path, metavar="BINARY")
    parser.add_argument("--nvml", type=Path, help="a libnvidia-ml.so.1 to use instead of the stand-in")
    options = parser.parse_args()
    commands = {"kubeplug": [*KUBEPLUG, "run", "--driver=nvidia"]}
    if options.nvidia_device_plugin:
        commands["NVIDIA's plugin"] = [options.nvidia_device_plugin.absolute(), "--device-discovery-strategy=nvml"]
    with redirect_stdout(None):
        results = {name: asyncio.run(measure(command, options.nvml)) for name, command in commands.items()}
    print_comparison(results)
    print(f"kubeplug's slowest choice among 16 GPUs, of any size, with no RPC: {slowest_choice_among_16():.1f} ms")


if __name__ == "__main__":
    main()
