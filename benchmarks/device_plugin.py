"""`kubeplug run` beside generic-device-plugin: recovery, hot-plug, Allocate and cost at rest.

Both get the same flags, for 1,000 replicas of one path and a glob for hot-plug, and talk to the same neutral
kubelet (tests/support/kubelet.py), which takes all the times. A restart closes its connections, wipes the directory
and listens again; its time runs from the new socket to the first list of the 1,000 replicas. Faults are about 0.3 s
apart, so each finds the plugin at rest. For Allocate, the two run side by side and take turns.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, redirect_stdout
from functools import partial
from pathlib import Path

import grpc

from benchmarks.report import print_comparison
from benchmarks.usage import cost_at_rest, resident_mib
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from tests.support.kubelet import Kubelet
from tests.support.processes import KUBEPLUG, Process

SHARED, SERIAL = "example.com/shared", "example.com/serial"
REST = 0.3
DOWNTIME = 0.2  # A real kubelet is away for longer.
RECOVERY_TIMEOUT = 15
POLL_PERIOD = 5  # generic-device-plugin's
AUTHORITY = "localhost"  # As the real kubelet sends it.


@asynccontextmanager
async def machine(kubelet_class=Kubelet):
    with tempfile.TemporaryDirectory(prefix="kp") as directory:
        async with kubelet_class(Path(directory), AUTHORITY) as kubelet:
            (kubelet.root / "dev").mkdir()
            (kubelet.root / "dev/tty0").touch()
            yield await kubelet.start()


async def restart(kubelet):
    await kubelet.stop()
    await asyncio.sleep(DOWNTIME)
    await kubelet.start()


def devices(root):
    return [
        {"name": "shared", "groups": [{"count": 1000, "paths": [{"path": "/dev/null"}]}]},
        {"name": "serial", "groups": [{"paths": [{"path": f"{root}/dev/tty*"}]}]},
    ]


def start(command, root):
    flags = [f"--device={json.dumps(device)}" for device in devices(root)]
    return Process(*command, "--domain=example.com", f"--plugin-directory={root}/device-plugins", *flags, cwd=root)


async def time_start(kubelet, launch, resource):
    await restart(kubelet)
    started = time.perf_counter()
    with launch():
        return (await kubelet.plugin(resource)).listed_at[0] - started


async def time_restart(kubelet, resource):
    await restart(kubelet)
    return (await kubelet.plugin(resource)).listed_at[0] - kubelet.started_at


async def time_dropped_stream(kubelet):
    old, started = await kubelet.plugin(SHARED), time.perf_counter()
    await old.connection.close()
    return (await kubelet.plugin(SHARED, after=old)).listed_at[0] - started


async def time_hot_plug(kubelet):
    plugin = await kubelet.plugin(SERIAL)
    nodes, started = len(plugin.health), time.perf_counter()
    (kubelet.root / f"dev/tty{nodes}").touch()
    await kubelet.until(lambda: len(plugin.health) > nodes)
    return plugin.listed_at[-1] - started


def time_calls(kubelet, plugin, method, requests):
    """Milliseconds for each. The calls block, so that this process's event loop adds nothing to them."""
    samples, socket = [], kubelet.directory / plugin.request.endpoint
    with grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", AUTHORITY)]) as channel:
        channel.unary_unary("/v1beta1.DevicePlugin/GetDevicePluginOptions")(b"", RECOVERY_TIMEOUT)  # Connects.
        call = channel.unary_unary(f"/v1beta1.DevicePlugin/{method}")
        for request in requests:
            message, started = request.SerializeToString(), time.perf_counter()
            call(message, RECOVERY_TIMEOUT)
            samples.append((time.perf_counter() - started) * 1000)
    return samples


async def repeat(rounds, fault, *arguments, spread=0):
    """Milliseconds for each round, or none if the plugin does not recover."""
    samples, phases = [], [spread * (number + 0.5) / rounds for number in range(rounds)]
    random.Random(0).shuffle(phases)
    for phase in phases:
        await asyncio.sleep(REST + phase)
        try:
            samples.append(await asyncio.wait_for(fault(*arguments), RECOVERY_TIMEOUT) * 1000)
        except TimeoutError:
            return []
    return samples


async def measure(command, rounds, *, spread=0, starts=10, idle_seconds=20):
    """`spread` lets the faults meet a plugin that polls at every point of its period."""
    async with machine() as kubelet:
        launch = partial(start, command, kubelet.root)
        results = {"process start to list, ms": await repeat(starts, time_start, kubelet, launch, SHARED)}
        await kubelet.restart()
        with launch() as process:
            await kubelet.plugin(SHARED)
            results |= await cost_at_rest(process.pid, idle_seconds)
            results["hot-plug to list, ms"] = await repeat(rounds, time_hot_plug, kubelet, spread=spread)
            results["kubelet restart to list, ms"] = await repeat(
                rounds, time_restart, kubelet, SHARED, spread=spread / 5
            )
            results["dropped stream to list, ms"] = await repeat(rounds, time_dropped_stream, kubelet)
            results["peak resident memory, MiB"] = [resident_mib(process.pid, "VmHWM")]
    return results


async def time_allocations(commands, count=1000):
    async with AsyncExitStack() as stack:
        plugins, samples = {}, {name: [] for name in commands}
        for name, command in commands.items():
            kubelet = await stack.enter_async_context(machine())
            stack.enter_context(start(command, kubelet.root))
            plugins[name] = kubelet, await kubelet.plugin(SHARED)
        for first in range(0, count, 100):
            for name, (kubelet, plugin) in plugins.items():
                ids = list(plugin.health)[first : first + 100]
                requests = [pb.IdsByContainer(containers=[pb.DeviceIds(ids=[id])]) for id in ids]
                samples[name] += time_calls(kubelet, plugin, "Allocate", requests)
        return samples


def turn(revision, run):
    command = [*revision.kubeplug, "run"]
    sizes = {"rounds": 2, "starts": 1, "idle_seconds": 1} if run.quick else {"rounds": 7, "starts": 3}
    return asyncio.run(measure(command, **sizes)) | asyncio.run(time_allocations({"Allocate, ms": command}, 200))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--generic-device-plugin", type=Path, metavar="BINARY")
    peer = parser.parse_args().generic_device_plugin
    commands = {"kubeplug": [*KUBEPLUG, "run"]}
    with redirect_stdout(None):
        results = {"kubeplug": asyncio.run(measure(commands["kubeplug"], rounds=30))}
        if peer:
            commands["generic-device-plugin"] = command = [peer.absolute(), "--listen=127.0.0.1:0"]
            results["generic-device-plugin"] = asyncio.run(measure(command, rounds=7, spread=POLL_PERIOD))
        for name, samples in asyncio.run(time_allocations(commands)).items():
            results[name]["Allocate, ms"] = samples
    print_comparison(results)


if __name__ == "__main__":
    main()
