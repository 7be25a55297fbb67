"""Reports the devices' health: to the kubelet, often enough that its lease never runs out, and as Events."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import NoReturn

from kubeplug.cluster.api import EVENTS, ApiError, Cluster, Forbidden, Object
from kubeplug.model.device import Device, Health
from kubeplug.model.text import name_some, printable, truncated
from kubeplug.plugin.dra.pool import Pool, PoolDevice
from kubeplug.plugin.logs import DriverLog
from kubeplug.plugin.timers import Timers
from kubeplug.system.latest import Latest, Signal
from kubeplug.system.ratelimit import TokenBucket
from kubeplug.system.tasks import first_of
from kubeplug.wire.proto import drahealth_pb2 as pb
from kubeplug.wire.server import Send

log = logging.getLogger(__name__)

EVENT_BURST = 5
_DEFAULT_LEASE = 30  # Kubernetes 1.34 knows no other, so a longer lease is renewed as often.
_REPORTS_A_LEASE = 3
_LONGEST_MESSAGE = 1024
_DEVICES_A_REPORT = 2500  # Under the kubelet's 4 MiB, even with the longest messages.
_STATUS = {Health.HEALTHY: pb.HEALTHY, Health.UNHEALTHY: pb.UNHEALTHY, Health.UNKNOWN: pb.UNKNOWN}
_REASONS = {Health.UNHEALTHY: "DeviceUnhealthy", Health.UNKNOWN: "DeviceHealthUnknown", Health.HEALTHY: "DeviceHealthy"}


async def report_health(pool: Latest[Pool], again: Signal, pool_name: str, send: Send[pb.Report]) -> NoReturn:
    """Sends the whole list at once, on each change of `pool` or `again`, and as a heartbeat."""
    while True:
        seen, asked = pool.value, again.value
        entries = list(seen.catalog.entries.values())
        for report in _reports(entries, pool_name):
            await send(report)
        lease = min([_DEFAULT_LEASE, *(_lease(entry.device) for entry in entries)])
        await first_of(_catalog_changed(pool, seen), again.changed_from(asked, lease / _REPORTS_A_LEASE))


async def _catalog_changed(pool: Latest[Pool], seen: Pool) -> bool:
    return bool(await pool.until(lambda current: current.catalog is not seen.catalog))


def _reports(entries: Sequence[PoolDevice], pool_name: str) -> Iterator[pb.Report]:
    now = int(time.time())  # For people who read the stream. The kubelet counts from when it gets a report.
    for start in range(0, len(entries) or 1, _DEVICES_A_REPORT):
        yield pb.Report(
            devices=[
                pb.DeviceHealth(
                    device=pb.DeviceName(pool_name=pool_name, device_name=entry.name),
                    health=_STATUS[entry.device.health],
                    last_updated_time=now,
                    health_check_timeout_seconds=_lease(entry.device),
                    message=truncated(entry.device.message, _LONGEST_MESSAGE),
                )
                for entry in entries[start : start + _DEVICES_A_REPORT]
            ]
        )


def _lease(device: Device) -> int:
    return int(device.health_timeout or _DEFAULT_LEASE)


async def report_events(cluster: Cluster, driver: str, node: str, pool: Latest[Pool], timers: Timers) -> NoReturn:
    """Writes Events for changes of health. Each says how things stand by then, so a pause sums changes up."""
    # How things stand at start is no change. A rollout to thousands of nodes must not repeat old news.
    reported = {_key(entry.device): entry.device.health for entry in pool.value.catalog.entries.values()}
    limiter, warned = TokenBucket(EVENT_BURST, timers.event), False
    while True:
        seen = pool.value
        devices = {_key(entry.device): entry.device for entry in seen.catalog.entries.values()}
        reported = {key: health for key, health in reported.items() if key in devices}
        if not (changed := _first_change(devices.values(), reported)):
            await pool.changed_from(seen)
        elif pause := limiter.delay():
            await asyncio.sleep(pause)
        else:
            limiter.take()
            try:
                await cluster.create(EVENTS, _event(driver, node, changed))
            except ApiError as error:
                DriverLog(log, driver).log(logging.DEBUG if warned else logging.WARNING, error)
                warned = True
                if not isinstance(error, Forbidden):
                    await asyncio.sleep(timers.event / EVENT_BURST)
                    continue
            reported |= {_key(device): device.health for device in changed}


def _key(device: Device) -> tuple[str, str]:
    return device.resource, device.id


def _first_change(devices: Iterable[Device], reported: Mapping[tuple[str, str], Health]) -> list[Device]:
    """Returns the devices that have come to one health, the worst first. A new device starts out as Healthy."""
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
