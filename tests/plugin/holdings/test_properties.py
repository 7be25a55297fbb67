"""Generated histories of edits, hot-plug, pods and restarts, on the embedded node and a virtual clock.

The oracle knows no IDs. It sees which nodes a container gets, and knows what is plugged in behind them.
"""

import asyncio
import random
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace

import pytest

from kubeplug import Api, DeviceNode, Edits, KubeplugError
from kubeplug.node import Phase, PodError
from kubeplug.system.tasks import background
from tests.support.clock import pass_time
from tests.support.drivers import Scripted, card

SEEDS = [*range(16), 23, 27, 180]
CARDS = "ABC"
CHOICES = {
    "prefix": ["a", "b"],
    "resource": ["example.com/card", "example.com/other"],
    "replicas": [1, 2, 3],
    "parts": [("",), ("/0", "/1")],
    "driver": ["card.example.com", "new.example.com"],
    "api": list(Api),
}


@dataclass(frozen=True)
class Config:
    prefix: str = "a"
    resource: str = "example.com/card"
    replicas: int = 1
    parts: tuple[str, ...] = ("",)
    driver: str = "card.example.com"
    api: Api = Api.DEVICE_PLUGIN


def some_history(seed, length=12):
    """Returns steps, each a method of `Machine` with its arguments. Any selection of them is a history too."""
    rng = random.Random(seed)

    def edit(most=2):
        return {key: rng.choice(CHOICES[key]) for key in rng.sample(list(CHOICES), rng.randint(1, most))}

    kinds = [
        (6, lambda: ("add_pod",)),
        (2, lambda: ("end_pod", rng.randrange(6))),
        (1, lambda: ("restart_container", rng.randrange(6))),
        (4, lambda: ("reload", edit(3))),
        (3, lambda: ("restart_plugin", edit(), rng.choice([None, None, *CARDS]))),
        (3, lambda: ("plug_or_unplug", rng.choice(CARDS))),
        (1, lambda: ("swap_ports",)),
        (1, lambda: ("restart_kubelet",)),
        (1, lambda: ("reboot", edit())),
        (3, lambda: ("wait", rng.choice([0.1, 1, 3]))),
    ]
    weights, makers = zip(*kinds, strict=True)
    start = [("start", edit(6), rng.random() < 0.5), ("add_pod",)]
    return start + [make() for make in rng.choices(makers, weights, k=length)]


def overlaps(first, second):
    return first.startswith(second) or second.startswith(first)


async def finish(work):
    """Awaits `work` while the virtual clock runs."""
    task = asyncio.ensure_future(work)
    while not task.done():
        await pass_time(0.05)
    return task.result()


class Machine:
    def __init__(self, node, served):
        self.node, self.served, self.running = node, served, AsyncExitStack()
        self.config = Config()
        self.ports = {"A": 0, "B": 1}
        self.drivers = []
        """Every instance with its config. One that is retired still sees the hardware."""
        self.holders = {}
        """By pod, the thing that it has, and how many pods its config let share that."""

    def devices(self, config):
        return [
            card(
                f"{config.prefix}-{name}{part}".lower().replace("/", "-"),
                config.resource,
                replicas=config.replicas,
                hardware=[name + part],
                hotplug=self.renumbers,
                edits=Edits(
                    nodes=[DeviceNode(f"/dev/port{port}{part}", "/dev/card")], env={"SHARES": str(config.replicas)}
                ),
            )
            for name, port in sorted(self.ports.items())
            for part in config.parts
        ]

    def configured(self, edit):
        self.config = replace(self.config, **edit)
        driver = Scripted(*self.devices(self.config))
        driver.name = self.config.driver
        self.drivers.append((driver, self.config))
        return driver, self.config.api

    def thing_of(self, pod):
        (node,) = pod.edits.nodes
        port, slash, part = node.host_path.removeprefix("/dev/port").partition("/")
        return next((name + slash + part for name, at in self.ports.items() if str(at) == port), None)

    def sharers(self, thing):
        return {pod: held for pod, held in self.holders.items() if overlaps(held[0], thing)}

    def has_room(self, thing, shares):
        others = self.sharers(thing).values()
        return len(others) < shares and all(their_shares > 1 for _, their_shares in others)

    def nth_pod(self, number):
        return list(self.holders)[number % len(self.holders)] if self.holders else None

    async def delete(self, pod):
        with suppress(PodError):  # The kubelet keeps trying.
            await finish(self.node.delete(pod))
        for _ in range(150):
            if pod not in [each.key for each in self.node.pods]:
                self.holders.pop(pod, None)
                return
            await pass_time(1)
        pytest.fail(f"{self.node.pod(pod)} cannot end")

    async def delete_failed(self):
        for pod in self.node.pods:
            if pod.phase is Phase.FAILED:
                await self.delete(pod.key)

    def move(self, name):
        if self.ports.pop(name, None) is None:
            lowest_free = min({0, 1, 2} - set(self.ports.values()))
            self.ports[name] = lowest_free if self.renumbers else CARDS.index(name)

    async def rediscover(self):
        for driver, config in self.drivers:
            driver.set(*self.devices(config))
        (inventory,), devices = self.serving.inventories, self.devices(self.config)
        await finish(inventory.snapshot.until(lambda snapshot: list(snapshot.devices) == devices))
        await pass_time(0.5)

    # The steps.

    async def start(self, edit, renumbers):
        self.renumbers = renumbers
        await self.restart_plugin(edit, None)
        await pass_time(2)

    async def wait(self, seconds):
        await pass_time(seconds)

    async def add_pod(self):
        """Returns whether the pod runs."""
        try:
            key = self.node.submit({self.config.resource: 1}).key
        except KubeplugError:  # Nothing has listed the resource yet.
            return False
        await finish(self.node.wait_for_pods())
        if (pod := self.node.pod(key)).phase is not Phase.RUNNING or not (thing := self.thing_of(pod)):
            await self.delete(key)
            return False
        shares = int(pod.edits.env["SHARES"])
        assert self.has_room(thing, shares), f"{key} got {thing}, for {shares}, beside {self.sharers(thing)}"
        self.holders[key] = thing, shares
        return True

    async def end_pod(self, number):
        if pod := self.nth_pod(number):
            await self.delete(pod)

    async def restart_container(self, number):
        await pass_time(1)
        devices = self.devices(self.config)
        if pod := self.nth_pod(number):
            with suppress(KubeplugError):
                restarted = await finish(self.node.restart_container(pod))
                if any(device.edits.nodes[0].host_path == restarted.edits.nodes[0].host_path for device in devices):
                    assert self.thing_of(restarted) == self.holders[pod][0], f"{pod} got another device on offer"

    async def reload(self, edit):
        await finish(self.serving.update([self.configured(edit)]))

    async def restart_plugin(self, edit, moved_meanwhile):
        await finish(self.running.aclose())
        if moved_meanwhile:
            self.move(moved_meanwhile)
        self.serving = await self.running.enter_async_context(self.served(self.configured(edit)))

    async def plug_or_unplug(self, name):
        self.move(name)
        await self.rediscover()

    async def swap_ports(self):
        if self.renumbers:
            self.ports = {name: (port + 1) % len(CARDS) for name, port in self.ports.items()}
            await self.rediscover()

    async def restart_kubelet(self):
        await finish(self.node.restart())
        await self.delete_failed()

    async def reboot(self, edit):
        await finish(self.running.aclose())
        await finish(self.node.stop_kubelet())
        booting = asyncio.create_task(self.node.reboot(admission_delay=3))
        await self.node.wait_for(lambda: self.node.kubelet_running)
        await self.restart_plugin(edit, None)
        await finish(booting)
        await self.delete_failed()

    async def end_pods(self, pods):
        """Nothing else changes meanwhile, so what is offered again must stay on offer: a pod may be on its way."""
        account, seen = self.serving.account, []

        def look():
            withheld = {(*plugin, id) for plugin, ids in account.withheld.items() for id in ids}
            offered = {(*plugin, id) for plugin, table in account.tables.items() for id in table.offers}
            seen.append(withheld | (offered & {holding.key for holding in account.holdings()}))

        async with background(account.changed.on_change(look)):
            for pod in pods:
                await self.delete(pod)
            await pass_time(3)
        counts = [len(ids) for ids in seen]
        assert counts == sorted(counts, reverse=True), f"the end of a pod has left less to be had: {seen}"

    async def fill(self, settling_time):
        """Adds pods until one does not run. By then, nothing that is plugged in may have room for another."""
        await pass_time(settling_time)
        while await self.add_pod():
            pass
        things = [name + part for name in self.ports for part in self.config.parts]
        unused = [thing for thing in things if self.has_room(thing, self.config.replicas)]
        assert not unused, f"{unused} is not on offer, with {self.holders} under {self.config}"


async def play(node, served, history):
    machine = Machine(node, served)
    async with machine.running:
        for name, *arguments in history:
            await getattr(machine, name)(*arguments)
        old_pods = list(machine.holders)
        await machine.fill(35)
        await machine.swap_ports()
        for number in range(len(old_pods)):
            await machine.restart_container(number)
        await machine.end_pods(old_pods)
        await machine.fill(0)


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_history_gives_a_device_twice_or_keeps_a_free_one_back(node, served, seed):
    history = some_history(seed)
    print(*history, sep="\n")
    await play(node, served, history)
