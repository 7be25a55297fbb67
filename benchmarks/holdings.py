"""What the account of held hardware costs a device plugin, with 250 pods that each hold one of 10,000 devices.

The devices are those of `scale`, in 100 resources. The neutral kubelet also serves PodResources, and writes its
checkpoint after each Allocate, as the real one does. Then an optional node changes the ID of a held port, so that the
port is withheld until its pod ends. A revision that does not withhold it has no figures for that.
"""

import argparse
import asyncio
import base64
import json
import time
from contextlib import redirect_stdout

from benchmarks.device_plugin import REST, machine, repeat, restart, time_calls
from benchmarks.report import print_comparison
from benchmarks.scale import write_config
from benchmarks.usage import cost_at_rest, cpu_seconds
from kubeplug.system.files import write_atomically
from kubeplug.wire.proto import deviceplugin_pb2 as pb
from kubeplug.wire.proto import podresources_pb2 as podresources
from tests.support.kubelet import Kubelet
from tests.support.processes import KUBEPLUG, Process

RESOURCES = [f"example.com/r{number}" for number in range(100)]
EACH, HOLDERS = 100, 250
PORT = "example.com/port"
SETTLING = 2  # Until the plugin has learned the pods of its grants.
POLL_PERIOD = 1  # kubeplug's, while something is withheld.


class BusyKubelet(Kubelet):
    """Has a pod for each device that is held."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.pods = {}
        """The resource and ID that each holds, by its name."""

    async def start(self):
        return await super().start(pod_resources=True)

    async def all_listed_at(self):
        return max([(await self.plugin(resource)).listed_at[0] for resource in (*RESOURCES, PORT)])

    async def admit(self, pod, resource, id):
        """Returns the milliseconds that Allocate took."""
        request = pb.IdsByContainer(containers=[pb.DeviceIds(ids=[id])])
        (taken,) = time_calls(self, await self.plugin(resource), "Allocate", [request])
        self.pods[pod] = resource, id
        await asyncio.to_thread(self._write_checkpoint)
        return taken

    def _write_checkpoint(self):
        reply = base64.b64encode(pb.ContainerEdits(devices=[{"host_path": "/dev/x"}]).SerializeToString()).decode()
        entries = [
            {"PodUID": pod, "ResourceName": resource, "DeviceIDs": {"-1": [id]}, "AllocResp": reply}
            for pod, (resource, id) in self.pods.items()
        ]
        registered = {plugin.resource: list(plugin.health or ()) for plugin in self.plugins}
        content = json.dumps({"Data": {"PodDeviceEntries": entries, "RegisteredDevices": registered}})
        write_atomically(self.directory / "kubelet_internal_checkpoint", content.encode(), durable=False)

    async def _list_pods(self, _):
        reply = podresources.ListResponse()
        for pod, (resource, id) in self.pods.items():
            container = reply.pods.add(name=pod, namespace="default").containers.add(name="app")
            container.devices.add(resource_name=resource, device_ids=[id])
        return reply


def start(kubeplug, root):
    config = write_config(root, len(RESOURCES), EACH)
    paths = [f"{root}/dev/tty0", {"path": f"{root}/dev/modem", "optional": True}]
    content = json.loads(config.read_text())
    content["devices"].append({"name": "port", "groups": [{"paths": paths}]})
    config.write_text(json.dumps(content))
    return Process(*kubeplug, "run", f"--config={config}", f"--plugin-directory={root}/device-plugins")


async def admit_holders(kubelet):
    ids = {resource: iter((await kubelet.plugin(resource)).health) for resource in RESOURCES}
    resources = (RESOURCES[number % len(RESOURCES)] for number in range(HOLDERS))
    return [await kubelet.admit(f"pod-{n}", resource, next(ids[resource])) for n, resource in enumerate(resources)]


async def time_hot_plug(kubelet):
    plugin = await kubelet.plugin(RESOURCES[0])
    devices, started = len(plugin.health), time.perf_counter()
    (kubelet.root / f"dev/r0/{devices}").touch()
    await kubelet.until(lambda: len(plugin.health) > devices)
    return plugin.listed_at[-1] - started


async def time_restart(kubelet):
    await restart(kubelet)
    return await kubelet.all_listed_at() - kubelet.started_at


async def orphan_the_port(kubelet):
    """Gives the port to a pod, and changes its ID. Returns whether the new ID is withheld."""
    plugin, modem = await kubelet.plugin(PORT), kubelet.root / "dev/modem"
    (old,) = await kubelet.until(lambda: len(plugin.health) == 1 and plugin.health)
    await kubelet.admit(f"serial-{len(plugin.lists)}", PORT, old)
    modem.unlink() if modem.exists() else modem.touch()
    (new,) = await kubelet.until(lambda: plugin.health.keys() - {old})
    return plugin.health[new] == "Unhealthy"


async def time_end_of_pod(kubelet):
    plugin, started = await kubelet.plugin(PORT), time.perf_counter()
    kubelet.pods.popitem()
    await kubelet.until(lambda: "Healthy" in plugin.health.values())
    return plugin.listed_at[-1] - started


async def cost_of_withholding(kubelet, pid, rounds, seconds):
    if not await orphan_the_port(kubelet):
        return {}
    await asyncio.sleep(SETTLING)
    before = cpu_seconds(pid)
    await asyncio.sleep(seconds)
    cpu, ends = (cpu_seconds(pid) - before) * 1000 / seconds, []
    for number in range(rounds):
        if number:
            await orphan_the_port(kubelet)
        await asyncio.sleep(SETTLING + POLL_PERIOD * (number + 0.5) / rounds)
        ends.append(await time_end_of_pod(kubelet) * 1000)
    return {"CPU in each second of withholding, ms": [cpu], "pod's end to offered again, ms": ends}


async def measure(kubeplug, rounds, seconds):
    async def with_cpu(name, samples):
        """The CPU time includes what the plugin does after it has answered."""
        before, samples = cpu_seconds(process.pid), await samples
        await asyncio.sleep(REST)
        cpu = [(cpu_seconds(process.pid) - before) * 1000 / len(samples)] if samples else []
        return {f"{name}, ms": samples, f"{name}, CPU for each, ms": cpu}

    async with machine(BusyKubelet) as kubelet:
        with start(kubeplug, kubelet.root) as process:
            await kubelet.all_listed_at()
            await asyncio.sleep(SETTLING)
            results = await with_cpu("Allocate", admit_holders(kubelet))
            await asyncio.sleep(SETTLING)
            results |= await cost_at_rest(process.pid, seconds)
            results |= await with_cpu("hot-plug to list", repeat(rounds, time_hot_plug, kubelet))
            results |= await with_cpu("kubelet restart to all lists", repeat(rounds, time_restart, kubelet))
            return results | await cost_of_withholding(kubelet, process.pid, rounds, seconds)


def turn(revision, run):
    return asyncio.run(measure(revision.kubeplug, *((1, 2) if run.quick else (5, 10))))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with redirect_stdout(None):
        results = asyncio.run(measure(KUBEPLUG, rounds=10, seconds=20))
    print_comparison({"kubeplug": results})


if __name__ == "__main__":
    main()
