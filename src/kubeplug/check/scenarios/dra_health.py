"""Whether a DRA driver's device health reaches a pod's status."""

import time
from collections import Counter
from collections.abc import Iterable

from kubeplug.check.harness import Harness
from kubeplug.check.scenario import Fail, Skip, Suite, duration, judge, some
from kubeplug.check.scenarios.dra_claims import NEEDS_DEVICES, NEEDS_PREPARE, DriverClaims, for_each_driver, published
from kubeplug.model.limits import MOST_HEALTH_MESSAGE_BYTES
from kubeplug.node.kubelet.dramanager.endpoint import DraEndpoint, HealthReport
from kubeplug.node.kubelet.dramanager.health import lease_seconds
from kubeplug.node.releases import find_release
from kubeplug.system.tasks import background
from kubeplug.wire import dra_methods
from kubeplug.wire.client import dial
from kubeplug.wire.rpc import RpcError

SUITE = Suite[Harness]()

_Key = tuple[str, str]


def _services(harness: Harness, driver: str) -> list[str]:
    """The health services that the driver advertises or has been heard on: up to 1.36 the kubelet always listens."""
    endpoint = harness.node.dra_endpoint(driver)
    advertised = endpoint.get_info.reply.supported_versions
    heard = [report.service for report in endpoint.health_reports]
    if not (services := [name for name in dra_methods.WATCH_HEALTH if name in advertised or name in heard]):
        raise Skip(f"{driver} advertises no health service")
    return services


def _keys(reports: Iterable[HealthReport]) -> set[_Key]:
    return {(one.device.pool_name, one.device.device_name) for report in reports for one in report.message.devices}


@SUITE.add(
    "dra.health-versions",
    why="Each kubelet picks one advertised health version with no fallback, and pods show Unknown if that is silent.",
    fix="Serve every advertised version, and start each stream with all devices, under their names in the slices.",
    needs=[*NEEDS_DEVICES, "dra.endpoint"],
)
@for_each_driver
async def health_versions(harness: Harness, claims: DriverClaims) -> str:
    services, warnings = _services(harness, claims.driver), []
    devices = {device.key[1:] for device in await published(harness, claims.driver)}
    for service in services:
        heard, ended = await _listen(harness, harness.node.dra_endpoint(claims.driver), service, devices)
        if not heard:
            raise Fail(f"{service}: {ended or f'no device was reported in {harness.timeouts.wait:g} s'}")
        if not heard & devices:
            raise Fail(f"{service} reports {some(map('/'.join, sorted(heard)))}, which no slice has")
        if unheard := sorted(devices - heard):
            warnings.append(f"{service} says nothing of {some(name for _, name in unheard)}")
    latest = {
        one.device.device_name: one
        for report in harness.node.dra_endpoint(claims.driver).health_reports
        for one in report.message.devices
    }
    if latest and not any(one.health for one in latest.values()):
        warnings.append("the health of every device is left at 0, which pods show as Unknown")
    if wordy := [name for name, one in latest.items() if len(one.message.encode()) > MOST_HEALTH_MESSAGE_BYTES]:
        warnings.append(
            f"the message of {some(wordy)} has over {MOST_HEALTH_MESSAGE_BYTES:,} bytes, so pods show a part"
        )
    judge(warnings=warnings)
    return f"all devices on {some(services)}"


async def _listen(harness: Harness, endpoint: DraEndpoint, service: str, devices: set[_Key]) -> tuple[set[_Key], str]:
    """The devices that are reported, and why the stream ended if it did."""
    if service == endpoint.health_service:  # No kubelet opens a second stream, so a driver need not feed two.
        await harness.wait(lambda: devices <= _keys(endpoint.health_reports) or endpoint.health_ended)
        return _keys(endpoint.health_reports), endpoint.health_ended
    reports: list[HealthReport] = []
    method, ended = dra_methods.WATCH_HEALTH[service], []

    async def follow() -> None:
        try:
            async with dial(endpoint.path) as connection:
                with harness.node.timeline.record(method.name, service, request := method.request()):
                    await connection.stream(
                        method, request, lambda message: reports.append(HealthReport(0, service, message))
                    )
            ended.append("the driver ended the stream")
        except RpcError as error:
            ended.append(some([error]))

    async with background(follow()):
        await harness.wait(lambda: devices <= _keys(reports) or ended)
    return _keys(reports), "".join(ended)


@SUITE.add(
    "dra.health-cdi-ids",
    why="A pod's status names a device by its first CDI ID, so devices that share that ID hide each other's health.",
    fix="Put the device's own CDI ID first, and those that are common to the claim after it.",
    needs=NEEDS_PREPARE,
)
@for_each_driver
async def health_cdi_ids(harness: Harness, claims: DriverClaims) -> str:
    _services(harness, claims.driver)
    prepared = await claims.prepare(await claims.allocated(count=2), " of two devices")
    firsts = Counter(id for id, _ in {(ids[0], name) for _, name, ids in prepared.devices if ids})
    if not firsts:
        raise Skip("the answer has no CDI ID")
    judge(failures=[f"{count} devices start with {id}" for id, count in firsts.items() if count > 1])
    return "two devices, two first IDs"


@SUITE.add(
    "dra.health-lease",
    why="A device's health is a lease of 30 s, or what the report says, after which its pod shows Unknown.",
    fix="Send the whole list again well within the lease, also when nothing has changed.",
    needs=[*NEEDS_DEVICES, "dra.endpoint", "dra.health-versions"],
)
@for_each_driver
async def health_lease(harness: Harness, claims: DriverClaims) -> str:
    services, endpoint = _services(harness, claims.driver), harness.node.dra_endpoint(claims.driver)
    if endpoint.health_service not in services or not await harness.wait(lambda: _keys(endpoint.health_reports)):
        raise Skip(f"kubelet {harness.node.kubelet_version} hears none of its health reports")
    leases = _Leases(harness)
    timeout = max(harness.node.timers.health_lease + 1, harness.timeouts.wait)
    if not await harness.wait(lambda: leases.decided(endpoint), timeout):
        raise Skip(f"its lease is longer than the {timeout:g} s that are waited; raise --timeout")
    judge(failures=leases.lapses)
    return f"renewed within {duration(leases.longest_gap)}"


class _Leases:
    def __init__(self, harness: Harness) -> None:
        self.lapses: list[str] = []
        self.longest_gap = 0.0
        self._clock = harness.clock
        self._default = harness.node.timers.health_lease
        self._release = find_release(harness.node.kubelet_version)
        self._read_until = 0.0
        self._first: dict[_Key, float] = {}
        self._last: dict[_Key, tuple[float, float]] = {}
        """When each device was last reported, and for how long."""

    def decided(self, endpoint: DraEndpoint) -> bool:
        for report in endpoint.health_reports:
            if report.time > self._read_until:
                self._read(report)
        self._expire(time.monotonic())
        if endpoint.health_ended:
            self.lapses.append(f"the stream ended, which clears all health: {endpoint.health_ended}")
        # Reports in quick succession at the start are news, and say nothing of renewal.
        return bool(self.lapses) or all(at - self._first[key] > lease / 10 for key, (at, lease) in self._last.items())

    def _read(self, report: HealthReport) -> None:
        self._read_until = report.time
        self._expire(report.time)
        for device in report.message.devices:
            key, asked = (device.device.pool_name, device.device.device_name), device.health_check_timeout_seconds
            self._first.setdefault(key, report.time)
            self.longest_gap = max(
                self.longest_gap, self._clock.between(self._last.get(key, (report.time,))[0], report.time)
            )
            self._last[key] = report.time, lease_seconds(asked, self._release, self._default)

    def _expire(self, now: float) -> None:
        self.lapses += [
            f"{name} was not reported again within its lease of {lease:g} s"
            for (_, name), (at, lease) in self._last.items()
            if now - at > lease and self._clock.between(at, now) > lease
        ]
