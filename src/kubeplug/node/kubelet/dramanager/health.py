"""What drivers have said of their devices. Each statement is a lease, counted from its arrival. No I/O."""

from dataclasses import dataclass

from kubeplug.model.device import Health
from kubeplug.model.limits import MOST_HEALTH_MESSAGE_BYTES
from kubeplug.node.releases import Release
from kubeplug.wire.proto import drahealth_pb2 as pb

_HEALTH = {pb.HEALTHY: Health.HEALTHY, pb.UNHEALTHY: Health.UNHEALTHY}


@dataclass(frozen=True, slots=True)
class _Lease:
    health: Health
    message: str
    ends_at: float


class HealthCache:
    def __init__(self, release: Release, default_lease: float) -> None:
        self._release, self._default_lease = release, default_lease
        self._leases: dict[str, dict[tuple[str, str], _Lease]] = {}

    def update(self, driver: str, report: pb.Report, now: float) -> list[tuple[str, str]]:
        """Returns the pool and name of each device that has changed. One that is left out keeps its lease."""
        changed = []
        for entry in report.devices:
            key = entry.device.pool_name, entry.device.device_name
            lease = _Lease(
                _HEALTH.get(entry.health, Health.UNKNOWN),
                _cut(entry.message) if self._release.shows_health_messages else "",
                now + lease_seconds(entry.health_check_timeout_seconds, self._release, self._default_lease),
            )
            if self.read(driver, *key, now) != (lease.health, lease.message):
                changed.append(key)
            self._leases.setdefault(driver, {})[key] = lease
        return changed

    def read(self, driver: str, pool: str, device: str, now: float) -> tuple[Health, str]:
        lease = self._leases.get(driver, {}).get((pool, device))
        return (lease.health, lease.message) if lease and now <= lease.ends_at else (Health.UNKNOWN, "")

    def lapsed(self, driver: str, since: float, now: float) -> list[str]:
        """The names of the devices whose leases ran out in that time."""
        return [key[1] for key, lease in self._leases.get(driver, {}).items() if since <= lease.ends_at < now]

    def next_end(self, driver: str, now: float) -> float | None:
        ends = (lease.ends_at for lease in self._leases.get(driver, {}).values())
        return min((end for end in ends if end >= now), default=None)

    def devices(self, driver: str) -> list[tuple[str, str]]:
        return list(self._leases.get(driver, ()))

    def forget(self, driver: str) -> None:
        self._leases.pop(driver, None)


def lease_seconds(asked: int, release: Release, default: float) -> float:
    """How long a device's health holds, if its report asks for `asked` seconds."""
    return asked if asked > 0 and release.reads_health_timeouts else default


def _cut(message: str) -> str:
    """Shortens a message by bytes, as the kubelet does, even inside a character."""
    if len(encoded := message.encode()) <= MOST_HEALTH_MESSAGE_BYTES:
        return message
    return encoded[: MOST_HEALTH_MESSAGE_BYTES - len("...")].decode(errors="replace") + "..."
