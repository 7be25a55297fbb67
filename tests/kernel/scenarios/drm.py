"""Unbinds, removes and renumbers two DRM cards under the intel and amd drivers.

The guest has no GPU of either vendor, so each driver gets a host root in which the two virtio GPUs pass for its own.
Made up: each function's `vendor`, `device` and `driver`, of which the last stays while it is unbound; /dev/kfd and an
empty /sys/class/kfd; and the WEDGED uevent, which the kernel broadcasts for us, since no driver here sends one.
Real: /dev, the listings of PCI functions and DRM devices, each function's `drm` and `config`, and all other uevents.
"""

import os
import socket
import struct
import subprocess
from pathlib import Path

from tests.kernel.scenarios.common import (
    configured,
    eventually,
    health,
    report,
    running_kubelet,
    serving,
    until_healthy,
    write,
)

FIRST, SECOND = CARDS = "0000:00:08.0", "0000:00:09.0"
INTEL, AMD = "gpu.intel.com/i915", "amd.com/gpu"
PCI = Path("/sys/bus/pci")
DRIVER = PCI / "drivers/virtio-pci"


def passing_for(vendor, device, driver):
    """Returns the host root. It has mounts, so it is outside the directory that is deleted at the end."""
    root = Path("/run/hosts", driver)
    mounts = {"/sys": "real"} | {path: path[1:] for path in ("/dev", "/sys/class/drm", "/sys/bus/pci/devices")}
    for source, target in mounts.items():
        (root / target).mkdir(parents=True)
        subprocess.run(["mount", "--bind", source, root / target], check=True)
    for address in CARDS:
        (function := root / "sys/devices/pci0000:00" / address).mkdir(parents=True)
        (function / "vendor").write_text(f"0x{vendor}\n")
        (function / "device").write_text(f"0x{device}\n")
        (function / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
        for name in "class", "numa_node", "config", "power", "drm":
            (function / name).symlink_to(f"../../../../real/devices/pci0000:00/{address}/{name}")
    (root / "sys/class/kfd").mkdir()
    return root


def wedge(address, recovery):
    card = next((PCI / "devices" / address / "drm").glob("card*")).resolve()
    path = str(card).removeprefix("/sys")
    event = f"change@{path}\0ACTION=change\0DEVPATH={path}\0SUBSYSTEM=drm\0WEDGED={recovery}\0".encode()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 15) as uevents:
        uevents.sendto(struct.pack("IHHII", 16 + len(event), 16, 1, 0, 0) + event, (0, 0))


def behind(node):
    """Asks the kernel by the node's number, which is not the way that the drivers came."""
    number = os.stat(node).st_rdev
    return Path(f"/sys/dev/char/{os.major(number)}:{os.minor(number)}/device").resolve().name


async def main(root):
    Path("/dev/kfd").symlink_to("null")
    (intel,) = configured(root, {"drivers": ["intel"]}, host_root=passing_for("8086", "56a0", "i915"))
    (amd,) = configured(root, {"drivers": ["amd"]}, host_root=passing_for("1002", "73bf", "amdgpu"))
    async with (
        running_kubelet(root / "intel") as for_intel,
        running_kubelet(root / "amd") as for_amd,
        serving(for_intel, intel) as (intel_inventory,),
        serving(for_amd, amd) as (amd_inventory,),
    ):
        await hot_plug({INTEL: for_intel, AMD: for_amd}, {INTEL: intel_inventory, AMD: amd_inventory})


async def hot_plug(kubelets, inventories):
    def nodes_now(resource):
        devices = inventories[resource].snapshot.value.devices
        return {node.host_path for device in devices for node in device.edits.nodes} - {"/dev/kfd"}

    async def step(name, intel, amd):
        """Waits for these healthy IDs, and reports what each free one gives."""
        seen, present = {}, {str(path) for path in Path("/dev/dri").glob("*")}
        for resource, ids in (INTEL, intel), (AMD, amd):
            kubelet, inventory = kubelets[resource], inventories[resource]
            await eventually(lambda resource=resource: nodes_now(resource) == present)
            await until_healthy(kubelet, resource, ids)
            free = [id for id in ids if id not in kubelet.held.get(resource, ())]
            grants = {id: (await kubelet.live(resource).allocate(id)).devices for id in free}
            seen[resource] = {
                "list": health(kubelet, resource),
                "grants": {
                    id: {node.host_path: behind(node.host_path) for node in nodes if "/dri/" in node.host_path}
                    for id, nodes in grants.items()
                },
                "messages": [device.message for device in inventory.snapshot.value.devices if device.message],
                "notes": inventory.snapshot.value.notes,
            }
        report(name, **seen)

    both = ["card0-0", "card1-0"], CARDS
    for resource, ids in zip((INTEL, AMD), both, strict=True):
        await until_healthy(kubelets[resource], resource, ids)
        kubelets[resource].held[resource] = [ids[0]]
        await kubelets[resource].live(resource).allocate(ids[0])

    # A pod holds the first card, and the two bind again in the other order. From then on, the first is card1.
    for address in CARDS:
        await write(DRIVER / "unbind", address)
    await step("both unbound", [], [])
    for address in reversed(CARDS):
        await write(DRIVER / "bind", address)
    for resource in INTEL, AMD:
        await eventually(lambda resource=resource: len(health(kubelets[resource], resource)) == 2)
    await step("renumbered", ["card0-0"], [FIRST])
    for kubelet in kubelets.values():
        kubelet.held.clear()
    await step("pod ended", *both)

    wedge(SECOND, "rebind,bus-reset")
    await step("wedged", ["card1-0"], [FIRST])
    await write(DRIVER / "unbind", SECOND)
    await step("unbound", ["card1-0"], [FIRST])
    await write(DRIVER / "bind", SECOND)
    await step("bound", *both)

    await write(PCI / "devices" / FIRST / "remove", 1)
    await step("removed", ["card0-0"], [SECOND])
    await write(PCI / "rescan", 1)
    await step("rescanned", *both)
