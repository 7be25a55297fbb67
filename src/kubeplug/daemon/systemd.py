"""What `kubeplug run` does while it serves: under systemd, it reports readiness, liveness and a status line."""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn

from kubeplug.model.device import Health
from kubeplug.model.text import counted, name_some
from kubeplug.plugin.inventory.snapshot import Snapshot
from kubeplug.plugin.serve import Serving
from kubeplug.plugin.state import State
from kubeplug.system.systemd import ServiceManager
from kubeplug.system.tasks import background

log = logging.getLogger(__name__)

_DISCOVERY_PATIENCE = 10.0
_STATUS_INTERVAL = 2.0


async def supervise(
    serving: Serving, config_problem: Callable[[], str | None] = lambda: None, patience: float = _DISCOVERY_PATIENCE
) -> None:
    """Runs until it is cancelled. The kubelet's start waits for a first discovery for at most `patience`."""
    manager = ServiceManager.take_from(os.environ)
    if manager is None:
        await asyncio.Event().wait()
        return
    try:
        async with background(_announce_readiness(manager, serving, patience)):
            await _keep_reporting(manager, serving, config_problem)
    finally:
        await manager.notify(STOPPING=1, STATUS="stopping; running pods keep their devices")


async def _announce_readiness(manager: ServiceManager, serving: Serving, patience: float) -> None:
    # Waiting for registration instead would deadlock, since the kubelet starts after this message.
    with suppress(TimeoutError):
        async with asyncio.timeout(patience):
            await serving.discovered()
    if slow := [name for name, snapshot in _snapshots(serving) if not snapshot.attempted]:
        log.warning("%s: still discovering after %g s; letting the kubelet start", ", ".join(slow), patience)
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
