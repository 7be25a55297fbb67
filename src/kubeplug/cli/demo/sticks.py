"""The demo's replug and withheld device. The `host` driver finds two USB sticks in a made-up /sys and /dev."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from kubeplug.cli.demo.tour import Narrator, served_to_a_node
from kubeplug.config.drivers import load_drivers
from kubeplug.config.settings import HOST_DRIVER, Flags, load_settings
from kubeplug.driver import Api, Driver
from kubeplug.node import Node, Pod, PodError, WaitTimeout
from kubeplug.node.readiness import has_caught_up
from kubeplug.plugin.conditions import device_conditions
from kubeplug.plugin.serve import Serving
from kubeplug.testing.machine import Machine

_OLD_RESOURCE, _NEW_RESOURCE = "devic.es/stick", "devic.es/zigbee"
_GROUP = "{each: true, usb: [{vendor: 10c4, product: ea60, node: tty, mountPath: /dev/zigbee}]}"
_SERIALS = {"1-1": "A50285BI", "1-2": "B73110XQ"}
"""By port."""


async def show_sticks(narrator: Narrator) -> bool:
    with TemporaryDirectory(prefix="kubeplug-") as directory:
        machine = Machine(directory)
        _plug(machine, ["ttyUSB0", "ttyUSB1"])
        async with served_to_a_node(_drivers(_OLD_RESOURCE, machine.root), machine.root) as (node, serving):
            steps = _Sticks(narrator, node, serving, machine)
            try:
                return await steps.replug() and await steps.rename(_drivers(_NEW_RESOURCE, machine.root))
            except (PodError, WaitTimeout) as error:
                for line in str(error).splitlines():
                    narrator.verdict(False, line)
                return False


class _Sticks:
    def __init__(self, narrator: Narrator, node: Node, serving: Serving, machine: Machine) -> None:
        self._narrator, self._node, self._serving, self._machine = narrator, node, serving, machine

    async def replug(self) -> bool:
        self._narrator.heading("Two made-up USB sticks are replugged, and swap their numbers")
        await self._node.wait_for(lambda: has_caught_up(self._node, {_OLD_RESOURCE: 2}), what="both sticks")
        before = await self._node.admit({_OLD_RESOURCE: 1}, "pod-a")
        self._narrator.console.print(f"Before, pod-a has {_grant(before)}.")

        for port in _SERIALS:
            self._machine.unplug(port)
        await self._node.wait_for_allocatable(_OLD_RESOURCE, 0)
        _plug(self._machine, ["ttyUSB1", "ttyUSB0"])
        await self._node.wait_for_allocatable(_OLD_RESOURCE, 2)
        after = await self._node.restart_container(before)
        followed = after.device_ids == before.device_ids and _host_path(after) != _host_path(before)
        return self._narrator.verdict(followed, f"After a restart, its container has {_grant(after)}.")

    async def rename(self, drivers: Sequence[tuple[Driver, Api]]) -> bool:
        self._narrator.heading("The config renames the sticks' resource, so the held one would look free")
        held = _host_path(self._node.pod("pod-a"))
        await self._serving.update(drivers)
        self._narrator.console.print(await self._node.wait_for(self._withheld, what="a withheld stick"))
        await self._node.wait_for_allocatable(_NEW_RESOURCE, 1)
        second = await self._node.admit({_NEW_RESOURCE: 1}, "pod-b")
        kept = self._narrator.verdict(_host_path(second) != held, f"pod-b gets the other stick, {_grant(second)}.")

        await self._node.delete("pod-a")
        await self._node.wait_for_allocatable(_NEW_RESOURCE, 2)
        third = await self._node.admit({_NEW_RESOURCE: 1}, "pod-c")
        freed = self._narrator.verdict(_host_path(third) == held, f"Once pod-a has ended, pod-c gets {_grant(third)}.")
        return kept and freed

    def _withheld(self) -> str | None:
        """Names a withheld device, once the account knows its holder."""
        for each in device_conditions(self._serving.account):
            if each.waits_for and (pod := each.waits_for[0].pod):
                return f"kubeplug withholds {each.id}, since {pod} still holds it."
        return None


def _drivers(resource: str, host_root: Path) -> list[tuple[Driver, Api]]:
    domain, _, name = resource.partition("/")
    devices = [f"{{name: {name}, groups: [{_GROUP}]}}"]
    flags = Flags(drivers=[HOST_DRIVER], devices=devices, domain=domain, host_root=host_root)
    return load_drivers(load_settings(flags)).drivers


def _plug(machine: Machine, ttys: Sequence[str]) -> None:
    for (port, serial), tty in zip(_SERIALS.items(), ttys, strict=True):
        machine.plug(port, "10c4:ea60", serial, [("tty", tty)])


def _host_path(pod: Pod) -> str:
    return pod.edits.nodes[0].host_path


def _grant(pod: Pod) -> str:
    return f"{pod.device_ids[0]}: {_host_path(pod)} as {pod.edits.nodes[0].container_path}"
