"""Reports the readiness, the liveness and a status line of `kubeplug run` to systemd."""

import asyncio
import logging
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import NoReturn

from kubeplug.model.device import Health
from kubeplug.model.text import counted, name_some, printable
from kubeplug.plugin.inventory.snapshot import Snapshot
from kubeplug.plugin.serve import Serving
from kubeplug.plugin.state import State
from kubeplug.system.tasks import background, forever, move_on_after

log = logging.getLogger(__name__)

_DISCOVERY_TIMEOUT = 10.0
_STATUS_INTERVAL = 2.0
_LONGEST_VALUE = 900  # systemd drops a whole message of over 4,096 bytes, and a character takes up to 4.
_SEND_TIMEOUT = 1.0


@dataclass
class ServiceManager:
    address: str
    watchdog: float | None
    """Seconds of silence after which systemd kills this process."""
    _is_failing: bool = False

    @classmethod
    def take_from(cls, environment: MutableMapping[str, str]) -> "ServiceManager | None":
        """None outside a `Type=notify` service. Removes the variables, so that no child process speaks for us."""
        address = environment.pop("NOTIFY_SOCKET", "")
        microseconds = environment.pop("WATCHDOG_USEC", "")
        is_ours = environment.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        if not address:
            return None
        watchdog = int(microseconds) / 1e6 if is_ours and microseconds.isdecimal() else None
        return cls("\0" + address[1:] if address.startswith("@") else address, watchdog or None)

    async def notify(self, **fields: object) -> bool:
        """Says whether it was sent. It never raises, since the devices must be served either way."""
        message = "\n".join(f"{key}={printable(str(value))[:_LONGEST_VALUE]}" for key, value in fields.items())
        try:
            # A socket for each message, because systemd makes its own anew when it is upgraded.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.setblocking(False)
                channel.connect(self.address)
                async with asyncio.timeout(_SEND_TIMEOUT):
                    await asyncio.get_running_loop().sock_sendall(channel, message.encode())
        except OSError as error:
            if not self._is_failing:
                log.warning("cannot notify systemd at NOTIFY_SOCKET=%s: %s", self.address, str(error) or "it is busy")
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing


async def supervise(
    serving: Serving, config_problem: Callable[[], str | None] = lambda: None, timeout: float = _DISCOVERY_TIMEOUT
) -> None:
    """Runs until it is cancelled. The kubelet's start waits for a first discovery for at most `timeout`."""
    manager = ServiceManager.take_from(os.environ)
    if manager is None:
        await forever()
    try:
        async with background(_announce_readiness(manager, serving, timeout)):
            await _keep_reporting(manager, serving, config_problem)
    finally:
        await manager.notify(STOPPING=1, STATUS="stopping; running pods keep their devices")


async def _announce_readiness(manager: ServiceManager, serving: Serving, timeout: float) -> None:
    # Waiting for registration instead would deadlock, since the kubelet starts after this message.
    async with move_on_after(timeout):
        await serving.discovered()
    if slow := [name for name, snapshot in _snapshots(serving) if not snapshot.attempted]:
        log.warning("%s: still discovering after %g s; letting the kubelet start", ", ".join(slow), timeout)
    while not await manager.notify(READY=1, STATUS=status_line(_snapshots(serving), serving.states())):
        await asyncio.sleep(_STATUS_INTERVAL)


async def _keep_reporting(
    manager: ServiceManager, serving: Serving, config_problem: Callable[[], str | None]
) -> NoReturn:
    """Feeds the watchdog from the event loop, so it bites only when no socket is being served."""
    interval = min(_STATUS_INTERVAL, manager.watchdog / 3) if manager.watchdog else _STATUS_INTERVAL
    while True:
        pulse = {"WATCHDOG": 1} if manager.watchdog else {}
        refusal = f"; the changed config is refused: {problem}" if (problem := config_problem()) else ""
        await manager.notify(**pulse, STATUS=status_line(_snapshots(serving), serving.states()) + refusal)
        await asyncio.sleep(interval)


def _snapshots(serving: Serving) -> list[tuple[str, Snapshot]]:
    return [(inventory.driver.name, inventory.snapshot.value) for inventory in serving.inventories]


def status_line(snapshots: list[tuple[str, Snapshot]], states: Mapping[str, State]) -> str:
    """What `systemctl status` shows."""
    devices = [device for _, snapshot in snapshots for device in snapshot.devices]
    unwell = sum(device.health is not Health.HEALTHY for device in devices)
    parts = [counted(len(devices), "device") + (f", {unwell:,} not healthy" if unwell else "")]
    alike = defaultdict(list)
    for name, state in states.items():
        alike[state.phase if state.ready else state.detail].append(name)
    parts += [f"{name_some(names)}: {standing}" for standing, names in alike.items()]
    for driver, snapshot in snapshots:
        if snapshot.failure or not snapshot.attempted:
            parts.append(f"{driver}: {snapshot.failure or 'discovering'}")
    return "; ".join(parts)
