"""Soft-RoCE under the rdma driver."""

import asyncio
from pathlib import Path

from tests.kernel.scenarios.common import (
    NEVER,
    as_in_a_pod,
    configured,
    eventually,
    health,
    messages,
    qmp,
    report,
    run,
    running_kubelet,
    serving,
    until_gone,
    until_healthy,
    with_only,
)
from tests.support.processes import Process

FIRST, SECOND, RENAMED = "rdma/first", "rdma/second", "rdma/renamed"
SLOTS = "0", "1"
ADDRESS = "192.0.2.10"
OPTIONS = {
    "periodicUpdateInterval": NEVER,
    "configList": [
        {"resourceName": "first", "rdmaHcaMax": 2, "devices": ["pf0"]},
        {"resourceName": "second", "rdmaHcaMax": 2, "selectors": {"vendors": ["8086"], "ifNames": ["pf1"]}},
        {"resourceName": "renamed", "rdmaHcaMax": 2, "devices": ["fabric"]},
    ],
}
CONFIG = {"drivers": [{"use": "rdma", "options": OPTIONS}]}


async def ping(nodes):
    """Both ends have only `nodes`. Returns what the client printed."""
    flags = "-a", ADDRESS, "-C", 1, "-v"
    with Process(*with_only(nodes, "rping", "-s", *flags)) as server:
        while server.running and "LISTEN" not in (await run("rdma", "resource", "show", "cm_id")).stdout:
            await asyncio.sleep(0.05)
        return (await run(*with_only(nodes, "rping", "-c", *flags), check=False)).stdout


async def pings(kubelet):
    nodes = (await kubelet.live(FIRST).allocate("1")).devices
    without = {name: [node for node in nodes if name not in node.host_path] for name in ("uverbs", "rdma_cm")}
    report(
        "ping",
        nodes={node.container_path: node.permissions for node in nodes},
        granted=await ping(nodes),
        **{f"without {name}": await ping(rest) for name, rest in without.items()},
    )


async def exclusive_mode(kubelet, inventory):
    """The kernel changes the mode only while there is no other network namespace."""
    for mode, ids in ("exclusive", []), ("shared", SLOTS):
        await run("rdma", "system", "set", "netns", mode)
        await until_healthy(kubelet, FIRST, ids)
        report(mode, health=health(kubelet, FIRST), messages=messages(inventory, FIRST))


async def main(root):
    async with running_kubelet(root / "host") as kubelet, serving(kubelet, *configured(root, CONFIG)) as (inventory,):
        await until_healthy(kubelet, FIRST, SLOTS)
        await exclusive_mode(kubelet, inventory)
        async with running_kubelet(root / "pod") as other:
            with as_in_a_pod(other, root / "config.json"):
                await pings(kubelet)
                await changes(inventory, kubelet, other)


async def changes(inventory, *kubelets):
    async def step(name, resource, ids):
        for kubelet in kubelets:
            await until_healthy(kubelet, resource, ids)
        report(name, lists=[health(each, resource) for each in kubelets], messages=messages(inventory, resource))

    await step("at first", FIRST, SLOTS)
    await run("rdma", "link", "add", "rxe1", "type", "rxe", "netdev", "pf1")
    await step("added", SECOND, SLOTS)
    report("own nodes", nodes=[node.host_path for node in (await kubelets[1].live(SECOND).allocate("0")).devices])

    await qmp("set_link", name="pf1", up=False)
    await step("pulled", SECOND, [])
    report("beside it", lists=[health(each, FIRST) for each in kubelets])
    await qmp("set_link", name="pf1", up=True)
    await step("plugged", SECOND, SLOTS)

    await run("ip", "link", "set", "pf1", "down")
    await step("set down", SECOND, [])
    await run("sh", "-c", "ip link set pf1 name fabric && ip link set fabric up")
    await step("renamed", RENAMED, SLOTS)
    await run("rdma", "link", "delete", "rxe1")
    for kubelet in kubelets:
        await until_gone(kubelet, RENAMED)
    await step("deleted", RENAMED, [])
    await run("sh", "-c", "ip link set fabric down && ip link set fabric name pf1 && ip link set pf1 up")
    await eventually(lambda: Path("/sys/class/net/pf1/operstate").read_text() == "up\n")
