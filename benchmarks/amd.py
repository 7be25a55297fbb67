"""The `amd` driver beside AMD's device plugin, on a made-up machine with 8 cards of 8 partitions.

Both talk to the same neutral kubelet (tests/support/kubelet.py), which takes all the times. A restart's time runs from
the new socket to the first list. AMD's plugin exits when the kubelet goes, and is started again the moment that it is
back, which is sooner than a real kubelet would. It knows only /sys and /var/lib/kubelet, so both plugins run in a
mount namespace where those are temporary directories.

A preference is always of 8 partitions. What it costs depends on how many of each card's are free.
"""

import argparse
import asyncio
import random
import tempfile
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

from benchmarks.device_plugin import AUTHORITY, repeat, restart, time_calls, time_start
from benchmarks.nvidia import SEAL
from benchmarks.report import print_comparison
from benchmarks.usage import cost_at_rest
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from tests.drivers.amd.machines import server
from tests.support.kubelet import Kubelet
from tests.support.processes import KUBEPLUG, Process

GPU = "amd.com/gpu"
ROUNDS = 30
ARGUMENTS = "run", "--driver=amd", "--host-root={machine}"


def start(command, root, host):
    words = [str(word).replace("{machine}", str(host.root)) for word in command]
    seal = f'mount --bind "$0/machine/sys" /sys && {SEAL}'
    return Process("unshare", "--map-root-user", "--mount", "--net", "sh", "-c", seal, root, *words)


def free_partitions(host, rounds):
    """Each state of the node, with the free IDs for each call."""
    chance, ids = random.Random(0), [id for card in host.cards for id in card.ids]
    return {
        "all 64 free": [ids] * rounds,
        "any 32 free": [chance.sample(ids, 32) for _ in range(rounds)],
        "any 16 free": [chance.sample(ids, 16) for _ in range(rounds)],
        "2 of each card free": [[id for card in host.cards for id in card.ids[:2]]] * rounds,
        "1 or 2 of each card free": [[ids[1], *(card.address for card in host.cards)]] * rounds,
    }


async def time_restart(kubelet, processes, launch):
    await restart(kubelet)
    if not processes[-1].running:
        processes.append(launch())
    return (await kubelet.plugin(GPU)).listed_at[0] - kubelet.started_at


async def measure(command, *, rounds=ROUNDS, starts=10, idle_seconds=20):
    with tempfile.TemporaryDirectory(prefix="kp") as directory:
        root = Path(directory)
        host = server(root / "machine")
        launch = partial(start, command, root, host)
        async with Kubelet(root, AUTHORITY) as kubelet:
            results = {"process start to list, ms": await repeat(starts, time_start, kubelet, launch, GPU)}
            await kubelet.restart()
            with launch() as process, ExitStack() as later:
                plugin = await kubelet.plugin(GPU)
                results |= await cost_at_rest(process.pid, idle_seconds)
                for state, offers in free_partitions(host, rounds).items():
                    requests = [pb.PreferenceRequest(containers=[{"available_ids": ids, "size": 8}]) for ids in offers]
                    results[f"prefer 8, {state}, ms"] = time_calls(kubelet, plugin, "GetPreferredAllocation", requests)
                results["kubelet restart to list, ms"] = await repeat(
                    rounds, time_restart, kubelet, [process], lambda: later.enter_context(launch())
                )
            return results


def turn(revision, run):
    if not (revision.tree / "src/kubeplug/drivers/amd").exists():
        return {}
    sizes = {"rounds": 2, "starts": 1, "idle_seconds": 1} if run.quick else {"rounds": 7, "starts": 3}
    return asyncio.run(measure([*revision.kubeplug, *ARGUMENTS], **sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--amd-device-plugin", type=Path, metavar="BINARY")
    commands = {"kubeplug": [*KUBEPLUG, *ARGUMENTS]}
    if peer := parser.parse_args().amd_device_plugin:
        commands["AMD's plugin"] = [peer.absolute(), "-logtostderr", "-pulse=10"]  # Its health manifest's, and ours.
    with redirect_stdout(None):
        results = {name: asyncio.run(measure(command)) for name, command in commands.items()}
    print_comparison(results)


if __name__ == "__main__":
    main()
