"""The registered DRA drivers, and the wiping of the ResourceSlices of those that are gone."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from kubeplug.cluster.api import RESOURCE_SLICES, ApiError, NotFound, NotServed, slices_of
from kubeplug.errors import KubeplugError
from kubeplug.model.device import Health
from kubeplug.model.text import name_some
from kubeplug.node.context import Context
from kubeplug.node.kubelet.dramanager.endpoint import DraEndpoint, HealthReport
from kubeplug.node.kubelet.dramanager.health import HealthCache
from kubeplug.node.kubelet.pluginmanager import PluginInfo
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import Spawn

_NAMED_CHANGES = 4


class DraPluginManager:
    """The plugin manager's handler for the type `DRAPlugin`. It keeps each driver's endpoints and device health."""

    def __init__(self, context: Context, spawn: Spawn) -> None:
        self._context, self._release, self._spawn = context, context.release, spawn
        self._running: dict[DraEndpoint, tuple[PluginInfo, asyncio.Task[None]]] = {}
        self._health = HealthCache(context.release, context.timers.health_lease)
        self._lease_timers: dict[str, asyncio.TimerHandle] = {}
        self._stopped_at: float | None = None
        self.wiper = SliceWiper(context, spawn)
        self.on_registration: Callable[[], None] = lambda: None

    def close(self) -> None:
        self._stopped_at = time.monotonic()
        for timer in self._lease_timers.values():
            timer.cancel()
        for endpoint in self._running:
            endpoint.ended = "the kubelet has stopped"

    def endpoints(self, driver: str | None = None) -> list[DraEndpoint]:
        """The registered endpoints of one driver or of all, oldest first."""
        return [endpoint for endpoint in self._running if driver in (None, endpoint.driver)]

    def endpoint(self, driver: str) -> DraEndpoint:
        """The one that gets the driver's calls: the newest that is connected, or else the newest."""
        if not (endpoints := self.endpoints(driver)):
            raise KubeplugError(f"the driver {driver} is not registered")
        return next((endpoint for endpoint in reversed(endpoints) if endpoint.connected), endpoints[-1])

    def health(self, driver: str, pool: str, device: str) -> tuple[Health, str]:
        return self._health.read(driver, pool, device, self._stopped_at or time.monotonic())

    def unhealthy(self, driver: str) -> list[str]:
        return [key[1] for key in self._health.devices(driver) if self.health(driver, *key)[0] is Health.UNHEALTHY]

    def validate(self, plugin: PluginInfo) -> None:
        self._service(plugin)

    async def register(self, plugin: PluginInfo) -> None:
        """Connects to a driver. As in the kubelet, that succeeds whether or not the endpoint can be reached."""
        for other in self.endpoints(plugin.name):
            if not self._release.keeps_several_endpoints:
                self._end(other, "another instance has taken its place")
            elif other.path == plugin.endpoint:
                raise KubeplugError(f"{plugin.name} has already registered the endpoint {plugin.endpoint}")
        endpoint = DraEndpoint(self._context, plugin, self._service(plugin), self._health_service(plugin))
        task = self._spawn(
            endpoint.run(partial(self._update_wiping, plugin.name), partial(self._record_health, plugin.name))
        )
        self._running[endpoint] = plugin, task
        self._context.dra_registrations.append(endpoint)
        task.add_done_callback(lambda _: endpoint.tried.set())
        await endpoint.tried.wait()
        if not endpoint.connected:
            self._context.timeline.warn(plugin.name, endpoint.problem)
        self.on_registration()

    def deregister(self, plugin: PluginInfo) -> None:
        for endpoint in self.endpoints(plugin.name):
            if self._running[endpoint][0] is plugin or not self._release.keeps_several_endpoints:
                self._end(endpoint, "its registration socket is gone")
        self._update_wiping(plugin.name)

    def _end(self, endpoint: DraEndpoint, why: str) -> None:
        endpoint.ended = why
        self._running.pop(endpoint)[1].cancel()
        if endpoint.connected:  # Otherwise its stream has already ended.
            self._record_health(endpoint.driver, None)

    def _service(self, plugin: PluginInfo) -> str:
        """The first DRA version in the driver's list that this release knows."""
        known = self._release.dra_services
        if service := next((version for version in plugin.versions if version in known), None):
            return service
        raise KubeplugError(
            f"{plugin.name} supports {', '.join(plugin.versions) or 'no version'}; "
            f"as kubelet {self._release.version}, this node needs {' or '.join(known)}"
        )

    def _health_service(self, plugin: PluginInfo) -> str | None:
        """The first health version in this release's list that the driver advertises, or is assumed to have."""
        unasked = self._release.watches_health_unasked
        return next((name for name in self._release.health_services if unasked or name in plugin.versions), None)

    def _update_wiping(self, driver: str) -> None:
        if any(each.connected or not self._release.wipes_when_disconnected for each in self.endpoints(driver)):
            self.wiper.cancel(driver)
        else:
            self.wiper.schedule(driver)
        self._context.timeline.touch()

    def _record_health(self, driver: str, report: HealthReport | None) -> None:
        """Stores a report. None means that a stream has ended, which clears all of the driver's entries."""
        if report is None:
            self._health.forget(driver)
        else:
            known = set(self._health.devices(driver))
            changes = [
                (key, *self.health(driver, *key)) for key in self._health.update(driver, report.message, report.time)
            ]
            news = [
                f"{key[1]} is {health}" + (f" ({message})" if message else "")
                for key, health, message in changes
                if key in known or health is not Health.HEALTHY
            ]
            if news:
                unhealthy = any(health is not Health.HEALTHY for _, health, _ in changes)
                self._context.timeline.note(driver, name_some(news, _NAMED_CHANGES), warning=unhealthy)
        self._watch_leases(driver, report.time if report else time.monotonic())
        self._context.timeline.touch()

    def _watch_leases(self, driver: str, since: float) -> None:
        """Makes an event of a driver's silence, which nothing else would show."""
        if timer := self._lease_timers.pop(driver, None):
            timer.cancel()
        now = time.monotonic()
        if lapsed := self._health.lapsed(driver, since, now):
            names = name_some(lapsed, _NAMED_CHANGES)
            self._context.timeline.warn(driver, f"no health report in time, so Unknown: {names}")
        if (end := self._health.next_end(driver, now)) is not None:
            loop = asyncio.get_running_loop()
            self._lease_timers[driver] = loop.call_later(end - now, self._watch_leases, driver, now)


class SliceWiper:
    """Deletes the ResourceSlices of drivers that cannot prepare claims, so that no pod is scheduled for them."""

    def __init__(self, context: Context, spawn: Spawn) -> None:
        self._context, self._spawn = context, spawn
        self._pending: dict[str, asyncio.Task[None]] = {}
        self.tried_at_start = asyncio.Event()

    def schedule(self, driver: str) -> None:
        """Wipes the driver's slices after the release's delay. A second call does not restart the timer."""
        if driver not in self._pending:
            delay = self._context.timers.wipe_delay if self._context.release.delays_wiping else 0
            self._pending[driver] = self._spawn(self.wipe(driver, delay))

    def cancel(self, driver: str) -> None:
        if task := self._pending.pop(driver, None):
            task.cancel()

    async def wipe(self, driver: str | None, delay: float) -> None:
        """Deletes a driver's slices, or without one all of the node's, and retries until that works."""
        context = self._context
        backoff = Backoff(context.timers.first_backoff, context.timers.longest_backoff)
        while True:
            await asyncio.sleep(delay)
            try:
                await context.cluster.delete_all(RESOURCE_SLICES, fields=slices_of(context.node_name, driver))
                await context.slices.refresh()
            except (NotFound, NotServed):
                pass
            except ApiError as error:
                context.timeline.warn(driver or "kubelet", f"cannot wipe the ResourceSlices: {error}")
                delay = backoff.next()
                continue
            finally:
                self.tried_at_start.set()
            if driver:
                context.timeline.note(driver, "wiped its ResourceSlices")
            return
