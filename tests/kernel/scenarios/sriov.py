"""Makes, rebinds and moves the VFs of pf1 under the sriov driver. It ends with none."""

import asyncio
import json
import os
import sys
from pathlib import Path

from kubeplug.wire.rpc import RpcError
from tests.kernel.scenarios.common import (
    as_in_a_pod,
    configured,
    eventually,
    health,
    healthy,
    messages,
    network_namespace,
    qmp,
    report,
    run,
    running_kubelet,
    serving,
    until_gone,
    until_healthy,
    with_only,
    write,
)

NET, OTHER, DPDK, WHOLE = (f"intel.com/{name}" for name in ("net", "other", "dpdk", "whole"))
RESOURCES = [
    {"resourceName": "net", "selectors": {"pfNames": ["pf1"], "drivers": ["igbvf"], "linkTypes": ["ether"]}},
    {"resourceName": "dpdk", "selectors": {"pfNames": ["pf1"], "drivers": ["vfio-pci"]}},
    {"resourceName": "other", "selectors": {"drivers": ["igbvf"]}},  # It would get a VF that `net` let go.
    {"resourceName": "whole", "selectors": {"drivers": ["igb"]}},
]
CONFIG = {"drivers": [{"use": f"{__package__}.unprompted:Sriov", "options": {"resourceList": RESOURCES}}]}
PCI = Path("/sys/bus/pci")
PF = "0000:c1:00.0"
VFS = [f"0000:c1:10.{function}" for function in (0, 2, 4)]
VF_COUNT = PCI / "devices" / PF / "sriov_numvfs"
LINK = Path("/sys/class/net/pf1")


def lists(kubelet):
    return {resource: health(kubelet, resource) for resource in (NET, OTHER, DPDK, WHOLE)}


def carrier_losses():
    return int((LINK / "carrier_down_count").read_text())


async def until_linked():
    await eventually(lambda: (LINK / "carrier").read_text() == "1\n")


async def default_routes(kubelet, inventory):
    """No event tells of a route, so here the scans are asked for."""
    for family in "-4", "-6":
        route = "default", "dev", "pf1", "metric", 500
        await run("ip", family, "route", "add", *route)
        try:
            refusal = str(await kubelet.live(WHOLE).allocate(PF))
        except RpcError as error:
            refusal = f"refused: {error}"
        inventory.rescan()
        await until_gone(kubelet, WHOLE)
        report(f"route {family}", refusal=refusal, list=health(kubelet, WHOLE), notes=inventory.snapshot.value.notes)
        await run("ip", family, "route", "delete", *route)
        inventory.rescan()
        await until_healthy(kubelet, WHOLE, [PF])


async def remake(kubelet, inventory):
    await write(VF_COUNT, 0)
    await until_gone(kubelet, NET)
    await until_linked()
    await until_healthy(kubelet, WHOLE, [PF])
    report("removed", **lists(kubelet))
    await default_routes(kubelet, inventory)

    losses = carrier_losses()
    await write(VF_COUNT, 3)
    await until_linked()
    await until_healthy(kubelet, NET, VFS)
    await until_gone(kubelet, WHOLE)
    states = {device.health for sent in kubelet.live(NET).lists for device in sent.devices}
    report("made", lists=lists(kubelet), states=sorted(states), carrier_losses=carrier_losses() - losses)


async def rebind(kubelet):
    address = VFS[2]
    await write(PCI / "devices" / address / "driver_override", "vfio-pci")
    await write(PCI / "drivers/igbvf/unbind", address)
    await write(PCI / "drivers_probe", address)
    await until_healthy(kubelet, DPDK, [address])
    await until_healthy(kubelet, NET, VFS[:2])
    reply = await kubelet.live(DPDK).allocate(address)
    program = with_only(reply.devices, sys.executable, "-IS", Path(__file__).with_name("open_vfio.py"))
    own, other = [await run(*program, each, check=False) for each in (address, "0000:41:10.4")]
    report("rebound", granted=reply.envs["PCIDEVICE_INTEL_COM_DPDK"], own=own.stdout + own.stderr, other=other.stderr)


async def pull_cable(step, kubelet, reasons):
    await qmp("set_link", name="pf1", up=False)
    for resource in NET, DPDK:
        await until_healthy(kubelet, resource, [])
    pulled, why = lists(kubelet), await eventually(reasons)
    await qmp("set_link", name="pf1", up=True)
    await until_healthy(kubelet, NET, VFS[:2])
    await until_healthy(kubelet, DPDK, VFS[2:])
    report(step, pulled=pulled, why=why, plugged=lists(kubelet))


async def move(kubelet, inventory, namespace):
    """As Multus does, it gives the granted ID to the CNI plugin."""
    reply = await kubelet.live(NET).allocate(VFS[0])
    address = reply.envs["PCIDEVICE_INTEL_COM_NET"]
    network = {"cniVersion": "0.4.0", "name": "lab", "type": "host-device", "pciBusID": address}
    variables = {"COMMAND": "ADD", "CONTAINERID": "pod", "NETNS": namespace, "IFNAME": "net1", "PATH": "/usr/lib/cni"}
    await run("/usr/lib/cni/host-device", stdin=json.dumps(network), env={f"CNI_{k}": v for k, v in variables.items()})
    (link,) = json.loads((await run("ip", "-n", "pod", "-d", "-j", "link", "show", "net1")).stdout)
    found = await asyncio.to_thread(lambda: [*inventory.driver.discover()])
    report(
        "moved",
        in_pod=link["parentdev"],
        on_host=os.listdir(PCI / "devices" / address / "net"),
        resources=[each.resource for each in found if getattr(each, "id", None) == address],
        info=json.loads(Path(f"/var/run/k8s.cni.cncf.io/devinfo/dp/intel.com-net-{address}-device.json").read_text()),
    )


async def main(root):
    async with running_kubelet(root) as kubelet:
        with network_namespace("pod") as namespace:
            async with serving(kubelet, *configured(root, CONFIG)) as (inventory,):
                await until_healthy(kubelet, NET, VFS[:2])
                await eventually(lambda: healthy(kubelet, OTHER))
                report("at first", **lists(kubelet))
                await remake(kubelet, inventory)
                await rebind(kubelet)
                await pull_cable("cable", kubelet, lambda: messages(inventory, NET))
                await move(kubelet, inventory, namespace)

            await until_gone(kubelet, NET, OTHER, DPDK)
            with as_in_a_pod(kubelet, root / "config.json") as process:
                await eventually(lambda: all(map(kubelet.live, (NET, OTHER, DPDK))), lambda: process.log)
                report("restarted", **lists(kubelet))
                await pull_cable(
                    "cable in a pod", kubelet, lambda: [line for line in process.log.splitlines() if "carrier" in line]
                )
                await write(VF_COUNT, 0)
                await until_gone(kubelet, NET, DPDK)
                await until_linked()
                await until_healthy(kubelet, WHOLE, [PF])
                report("removed in a pod", **lists(kubelet))
