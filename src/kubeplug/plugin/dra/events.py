"""Reports changes of health as Events on the Node, slowly enough for thousands of flapping nodes."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import NoReturn

from kubeplug.cluster.api import EVENTS, ApiError, Cluster, Forbidden, Object
from kubeplug.model.device import Device, Health
from kubeplug.model.text import name_some, printable, truncated
from kubeplug.plugin.dra.logs import DriverLog
from kubeplug.plugin.dra.slices.layout import Pool
from kubeplug.system.latest import Latest
from kubeplug.system.ratelimit import TokenBucket

log = logging.getLogger(__name__)

BURST = 5
INTERVAL = 60.0

_LONGEST_MESSAGE = 1024
_REASONS = {Health.UNHEALTHY: "DeviceUnhealthy", Health.UNKNOWN: "DeviceHealthUnknown", Health.HEALTHY: "DeviceHealthy"}


async def report_events(cluster: Cluster, driver: str, node: str, pool: Latest[Pool]) -> NoReturn:
    """An Event says how things stand when it is written, so changes during a pause are summed up."""
    # How things stand at start is no change. A rollout to thousands of nodes must not repeat old news.
    reported = {_key(entry.device): entry.device.health for entry in pool.value.catalog.entries.values()}
    allowance, warned = TokenBucket(BURST, INTERVAL), False
    while True:
        seen = pool.value
        devices = {_key(entry.device): entry.device for entry in seen.catalog.entries.values()}
        reported = {key: health for key, health in reported.items() if key in devices}
        if not (changed := _first_change(devices.values(), reported)):
            await pool.changed_from(seen)
        elif pause := allowance.delay():
            await asyncio.sleep(pause)
        else:
            allowance.take()
            try:
                await cluster.create(EVENTS, _event(driver, node, changed))
            except ApiError as error:
                DriverLog(log, driver).log(logging.DEBUG if warned else logging.WARNING, error)
                warned = True
                if not isinstance(error, Forbidden):
                    await asyncio.sleep(INTERVAL / BURST)
                    continue
            reported |= {_key(device): device.health for device in changed}


def _key(device: Device) -> tuple[str, str]:
    return device.resource, device.id


def _first_change(devices: Iterable[Device], reported: Mapping[tuple[str, str], Health]) -> list[Device]:
    """The devices that have come to one health, the worst first. A new device starts out as Healthy."""
    by_health = defaultdict(list)
    for device in devices:
        if device.health is not reported.get(_key(device), Health.HEALTHY):
            by_health[device.health].append(device)
    return next((by_health[health] for health in _REASONS if health in by_health), [])


def _event(driver: str, node: str, devices: list[Device]) -> Object:
    health, now = devices[0].health, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    names = name_some([f"{device.id} ({device.message})" if device.message else device.id for device in devices])
    return {
        "metadata": {"name": f"{node[:200].rstrip('.-')}.{secrets.token_hex(8)}", "namespace": "default"},
        # `kubectl describe node` finds a Node's Events by its name in place of its UID, as the kubelet writes them.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
        "type": "Normal" if health is Health.HEALTHY else "Warning",
        "reason": _REASONS[health],
        "message": truncated(printable(f"{driver}: now {health}: {names}"), _LONGEST_MESSAGE),
        "source": {"component": driver, "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
