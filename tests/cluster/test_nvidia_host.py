"""The specs that the `nvidia` driver writes and renews, as containerd reads them."""

import json
import shutil

from tests.cluster.test_device_plugin import allocatable_now
from tests.drivers.nvidia import standin
from tests.drivers.nvidia.installed import character_device, install

GPU = "nvidia.com/gpu"
CHANNEL = "/dev/nvidia-caps-imex-channels/channel0"


def test_a_pod_gets_a_late_uvm_and_the_imex_channel_that_its_gpu_waited_for(cluster, root):
    machine = install(standin.Machine(root / "host", standin.build(root)).add_gpus(1))
    shutil.rmtree(machine.root / "dev")
    for name in "nvidia0", "nvidiactl":
        character_device(machine.root, f"dev/{name}")
    flags = {
        "nvidiaDriverRoot": str(machine.root),
        "plugin": {"deviceListStrategy": "cdi-cri", "nvidiaCTKPath": "/bin/true"},
    }
    health, imex = {"stateDirectory": str(root / "faults")}, {"channelIDs": [0], "required": True}
    (config := root / "config.json").write_text(json.dumps({"flags": flags, "imex": imex, "health": health}))
    try:
        with cluster.kubeplug("run", "--config", config, env=machine.environment) as process:
            # The Node's status lags, and may still be that of another test's plugin.
            process.wait_for_log("with 0 of 1 healthy")
            cluster.wait_for_resource(GPU, 1, allocatable=0)
            character_device(machine.root, CHANNEL)
            process.wait_for_log("wrote /run/cdi/nvidia-imex-channel.yaml")
            character_device(machine.root, "dev/nvidia-uvm")
            process.wait_for_log("before /dev/nvidia-uvm existed")
            cluster.wait(lambda: allocatable_now(cluster, GPU), lambda: process.log)
            cluster.wait_for_resource(GPU, 1)
            cluster.run_pod("cuda", {GPU: 1})
            wanted = ["/dev/nvidia0", "/dev/nvidia-uvm", CHANNEL, "/usr/lib64/libcuda.so.550.163.01"]
            assert sorted(cluster.in_pod("cuda", f"ls {' '.join(wanted)}").stdout.split()) == sorted(wanted)
    finally:
        cluster.lab("exec", "rm", "-f", "/run/cdi/nvidia.yaml", "/run/cdi/nvidia-imex-channel.yaml")
