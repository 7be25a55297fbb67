"""Reports the devices' health to the kubelet, often enough that its lease never runs out."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn

from kubeplug.model.device import Device, Health
from kubeplug.model.limits import MOST_HEALTH_MESSAGE_BYTES
from kubeplug.model.text import truncated
from kubeplug.plugin.dra.pool import Pool, PoolDevice
from kubeplug.system.latest import Latest, Signal
from kubeplug.system.tasks import first_of
from kubeplug.wire.proto import drahealth_pb2 as pb
from kubeplug.wire.server import Send

_DEFAULT_LEASE = 30  # Kubernetes 1.34 knows no other, so a longer lease is renewed as often.
_REPORTS_A_LEASE = 3
_MOST_SENT_WHOLE = 64  # That costs no more, and is easier on whoever reads the stream.
_DEVICES_A_REPORT = 2500  # Under the kubelet's 4 MiB, even with the longest messages.
_STATUS = {Health.HEALTHY: pb.HEALTHY, Health.UNHEALTHY: pb.UNHEALTHY, Health.UNKNOWN: pb.UNKNOWN}


async def report_health(pool: Latest[Pool], again: Signal, pool_name: str, send: Send[pb.Report]) -> NoReturn:
    """Sends the whole list at once, when `again` fires, and as a heartbeat. Of a large pool, a change is sent alone.

    The kubelet keeps what a report leaves out until that device's lease ends.
    """
    clock, reported, asked, due = asyncio.get_running_loop().time, pool.value.catalog.entries, None, 0.0
    while True:
        seen, now = pool.value, clock()
        entries = seen.catalog.entries
        if is_whole := asked != again.value or now >= due or len(entries) <= _MOST_SENT_WHOLE:
            asked, due = again.value, now + _DEFAULT_LEASE / _REPORTS_A_LEASE
        news = [entries[name] for name in (entries if is_whole else entries.changed_since(reported)) if name in entries]
        for report in _reports(news, pool_name) if news or is_whole else ():
            await send(report)
        reported, due = entries, min([due, *(now + _lease(entry.device) / _REPORTS_A_LEASE for entry in news)])
        await first_of(_catalog_changed(pool, seen), again.changed_from(asked, due - clock()))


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
                    message=truncated(entry.device.message, MOST_HEALTH_MESSAGE_BYTES),
                )
                for entry in entries[start : start + _DEVICES_A_REPORT]
            ]
        )


def _lease(device: Device) -> int:
    return int(device.health_timeout or _DEFAULT_LEASE)
