"""The whole of `kubeplug run`: serves a config's drivers, with reloads, probes, the control socket and systemd."""

import asyncio
import logging
import signal
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kubeplug.config.drivers import LoadedDrivers
from kubeplug.config.settings import Flags, find_config
from kubeplug.daemon.control import ControlSocket, Message, control_socket
from kubeplug.daemon.last_good import LastGoodConfig
from kubeplug.daemon.loading import Config, load_config
from kubeplug.daemon.reload import Reloader
from kubeplug.daemon.systemd import supervise
from kubeplug.driver import Api
from kubeplug.errors import ConfigError
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from kubeplug.system.tasks import background, forever

if TYPE_CHECKING:
    from kubeplug.daemon.chosen_config import ChosenConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Agent:
    flags: Flags
    paths: KubeletPaths
    node_name: str | None
    kubeconfig: Path | None
    listen: str | None
    """From the flag or a variable. It beats the config file's, which beats `default_listen`."""
    default_listen: str | None
    events: bool
    profile: str | None
    keep_last_good: bool
    label_file: Path | None = None
    label_node: bool = False
    device_metadata: bool = False
    chosen: "ChosenConfig | None" = None
    """In place of the file of `flags`. It has to make its first choice before `load`."""

    def load(self) -> Config:
        """Loads the config. Raises `ConfigError`."""
        return _logged(self._last_good().load(self._flags) if self.keep_last_good else load_config(self._flags))

    @property
    def _flags(self) -> Flags:
        return self.chosen.applied_to(self.flags) if self.chosen else self.flags

    async def run(self, config: Config) -> None:
        """Runs until it is cancelled."""
        try:
            await self._run(config)
        except ConfigError as error:  # A config can load and still not start here, as DRA with no API server.
            stored = self.keep_last_good and self._last_good().in_place_of(config, self._flags, str(error))
            if not stored:
                raise
            await self._run(_logged(stored))

    async def _run(self, config: Config) -> None:
        dra_driver = next((driver.name for driver, api in config.loaded.drivers if api is Api.DRA), None)
        async with AsyncExitStack() as stack:
            listener = None
            if address := self._address(config):
                from kubeplug.daemon.monitoring.http import bind

                listener = stack.enter_context(bind(address))
            control = await stack.enter_async_context(control_socket(self.paths, self.profile, dra_driver))
            while True:
                if first := control.outranked_by():
                    log.warning("the profile %s matches this node too, and serves it", first)
                    await self._serve(replace(config, loaded=LoadedDrivers(), problem=None), control, listener)
                    config = self.load()
                await self._serve(config, control, listener)

    async def _serve(self, config: Config, control: ControlSocket, listener: socket.socket | None) -> None:
        """Serves the drivers until another profile outranks ours or, with no drivers, until none does."""

        async def answer(request: Message) -> Message:
            from kubeplug.daemon.status import NodeStatus

            return await NodeStatus(serving, reloader, control).answer(request)

        def keep(applied: Config) -> None:
            # Another address is tried only at the next start, so it is not known to be good.
            if self.keep_last_good and self._address(applied) == self._address(config):
                self._last_good().store(applied)
            if self.chosen and not applied.problem:
                self.chosen.remember(applied.settings.config)

        is_active = bool(config.loaded.drivers)
        async with AsyncExitStack() as stack:
            serving = await stack.enter_async_context(
                serve_drivers(
                    config.loaded.drivers,
                    self.paths,
                    node_name=self.node_name,
                    kubeconfig=self.kubeconfig,
                    device_metadata=self.device_metadata,
                )
            )
            reloader, control.answer = Reloader(self.flags, config, serving, keep, self.chosen), answer
            stack.callback(setattr, control, "answer", None)
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.request)
            spawn = await stack.enter_async_context(background(supervise(serving, lambda: reloader.problem)))
            if is_active:
                keep(config)
            reloading = spawn(reloader.run() if is_active else forever())
            if listener:
                from kubeplug.daemon.monitoring.http import serve_http
                from kubeplug.daemon.monitoring.routes import routes

                await stack.enter_async_context(serve_http(listener, routes(serving, reloader)))
            if self.events and is_active:
                try:
                    await serving.report_events()
                except ConfigError as error:
                    log.warning("no Events will be written: %s", error)
            async with AsyncExitStack() as labelling:  # It ends first: the labels stay, for whoever serves next.
                if is_active and (self.label_file or self.label_node):
                    release = (self.profile or "").rpartition("/")[0]
                    await labelling.enter_async_context(
                        serving.publishing_labels(file=self.label_file, on_node=self.label_node, release=release)
                    )
                if is_active:  # Only now can nothing fail the start.
                    log.info("%s", serving.describe())
                await control.until_outranked(is_active)
            reloading.cancel()
            await serving.update([])  # Merely leaving would keep the ResourceSlices, for a successor.

    def _last_good(self) -> LastGoodConfig:
        if self.chosen:
            return LastGoodConfig(self.paths, self.chosen.owner)
        file = self.flags.config or find_config(self.flags)
        return LastGoodConfig(self.paths, self.profile or str(file and file.absolute()))

    def _address(self, config: Config) -> str | None:
        """An empty one, from any source, turns the pages off."""
        return next((each for each in (self.listen, config.settings.listen) if each is not None), self.default_listen)


def _logged(config: Config) -> Config:
    if config.problem:
        log.error("THE CONFIG IS REFUSED, so the last good one is served until it is mended: %s", config.problem)
    for failure in config.loaded.failures:
        log.error("%s", failure)
    return config
