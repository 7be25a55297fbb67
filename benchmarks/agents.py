"""The memory of one `kubeplug run` with `host`, `nvidia`, `amd` and labels, beside that of the agents that it replaces.

The machine is that of the `amd` benchmark, with the 8 GPUs of the `nvidia` one and the host's devices of
`device_plugin`. Each program runs alone, and is read 3 s after its lists or labels have come. AMD's labeller needs an
API server and is left out, in the peers' favour. GPU Feature Discovery needs NVIDIA's mock as --nvml.
"""

import argparse
import asyncio
import json
import shutil
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import amd, device_plugin, nvidia
from benchmarks.report import number, print_table
from benchmarks.usage import resident_mib
from tests.drivers.amd.machines import server
from tests.drivers.nvidia import standin
from tests.support.kubelet import Kubelet
from tests.support.processes import KUBEPLUG
from tests.support.waiting import eventually

SETTLING = 3
LISTEN = "--listen=127.0.0.1:0"
HOST = [device_plugin.SHARED, device_plugin.SERIAL]
PEERS = "generic-device-plugin", "nvidia-device-plugin", "gpu-feature-discovery", "amd-device-plugin"


async def measure(peers, nvml):
    with tempfile.TemporaryDirectory(prefix="kp") as directory:
        root = Path(directory)
        library = nvml.absolute() if nvml else standin.build(root)
        host, gpus = server(root / "machine"), nvidia.make_machine(root / "eight", library, 8)
        shutil.copytree(gpus.root, host.root, symlinks=True, dirs_exist_ok=True)
        environment = ["env", f"LD_LIBRARY_PATH={library.parent}", *map("=".join, gpus.environment.items())]

        async def memory(process, resources=(), labels=None):
            with process:
                await eventually(lambda: all(map(kubelet.live, resources)), explain=lambda: process.log)
                await eventually(lambda: not labels or labels.exists(), explain=lambda: process.log)
                await asyncio.sleep(SETTLING)
                return resident_mib(process.pid)

        def sealed(*command):
            return amd.start([*environment, *command], root, host)

        for top in root, host.root:
            (top / "dev").mkdir(exist_ok=True)
            (top / "dev/tty0").touch()
        (host.root / "dev/null").touch()
        devices = {"domain": "example.com", "devices": device_plugin.devices("")}
        (config := root / "config.json").write_text(json.dumps({**devices, "drivers": ["nvidia", "amd"]}))
        ours, theirs = root / "our-labels", root / "their-labels"
        flags = f"--config={config}", f"--host-root={host.root}", f"--label-file={ours}"
        programs = {
            "kubeplug": lambda _: memory(sealed(*KUBEPLUG, "run", *flags), [*HOST, nvidia.GPU, amd.GPU], ours),
            "generic-device-plugin": lambda path: memory(device_plugin.start([path, LISTEN], root), HOST),
            "nvidia-device-plugin": lambda path: memory(sealed(path, "--device-discovery-strategy=nvml"), [nvidia.GPU]),
            "gpu-feature-discovery": lambda path: memory(
                sealed(path, "--use-node-feature-api=false", f"--output-file={theirs}"), labels=theirs
            ),
            "amd-device-plugin": lambda path: memory(sealed(path, "-logtostderr", "-pulse=10"), [amd.GPU]),
        }
        async with Kubelet(root, device_plugin.AUTHORITY) as kubelet:
            results = {}
            for name, path in {"kubeplug": None, **peers}.items():
                await kubelet.restart()
                results[name] = await programs[name](path)
            return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option in (*PEERS, "nvml"):
        parser.add_argument(f"--{option}", dest=option, type=Path, metavar="PATH")
    options = vars(parser.parse_args())
    peers = {name: options[name].absolute() for name in PEERS if options[name]}
    with redirect_stdout(None):
        results = asyncio.run(measure(peers, options["nvml"]))
    if peers:
        results["the peers together"] = sum(results[name] for name in peers)
    rows = [[name, number(mib), number(mib / results["kubeplug"])] for name, mib in results.items()]
    print_table([["program", "resident memory, MiB", "ratio"], *rows])


if __name__ == "__main__":
    main()
