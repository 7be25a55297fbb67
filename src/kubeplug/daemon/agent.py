"""The whole of `kubeplug run`: serves a config's drivers, with reloads, probes, the control socket and systemd."""

import asyncio
import logging
import signal
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from kubeplug.config.drivers import LoadedDrivers
from kubeplug.config.settings import Flags, find_config
from kubeplug.daemon.control import ControlSocket, Message, control_socket
from kubeplug.daemon.last_good import Config, LastGoodConfig, load_config
from kubeplug.daemon.reload import Reloader
from kubeplug.daemon.systemd import supervise
from kubeplug.driver import Api
from kubeplug.errors import ConfigError
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.plugin.serve import serve_drivers
from kubeplug.system.tasks import background

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Agent:
    flags: Flags
    paths: KubeletPaths
    node_name: str | None
    kubeconfig: Path | None
    listen: str | None
    events: bool
    profile: str | None
    keep_last_good: bool

    def load(self) -> Config:
        """Loads the config. Raises `ConfigError`."""
        config = self._last_good().load(self.flags) if self.keep_last_good else load_config(self.flags)
        if config.problem:
            log.error("THE CONFIG IS REFUSED, so the last good one is served until it is mended: %s", config.problem)
        for failure in config.loaded.failures:
            log.error("%s", failure)
        return config

    async def run(self, config: Config) -> None:
        """Runs until it is cancelled."""
        dra_driver = next((driver.name for driver, api in config.loaded.drivers if api is Api.DRA), None)
        async with AsyncExitStack() as stack:
            listener = None
            if self.listen:
                from kubeplug.daemon.monitoring.http import bind

                listener = stack.enter_context(bind(self.listen))
            control = await stack.enter_async_context(control_socket(self.paths, self.profile, dra_driver))
            while True:
                if control.is_outranked:
                    log.warning("the profile %s matches this node too, and serves it", control.rival_profiles()[0])
                    await self._serve(replace(config, loaded=LoadedDrivers()), control, listener)
                    config = self.load()
                await self._serve(config, control, listener)

    async def _serve(self, config: Config, control: ControlSocket, listener: socket.socket | None) -> None:
        """Serves the drivers until another profile outranks ours or, with no drivers, until none does."""

        async def answer(request: Message) -> Message:
            from kubeplug.daemon.status import NodeStatus

            return await NodeStatus(serving, reloader, control).answer(request)

        def keep(applied: Config) -> None:
            if self.keep_last_good:
                self._last_good().store(applied)

        is_active = bool(config.loaded.drivers)
        async with AsyncExitStack() as stack:
            serving = await stack.enter_async_context(
                serve_drivers(config.loaded.drivers, self.paths, node_name=self.node_name, kubeconfig=self.kubeconfig)
            )
            reloader, control.answer = Reloader(self.flags, config, serving, keep), answer
            stack.callback(setattr, control, "answer", None)
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.request)
            spawn = await stack.enter_async_context(background(supervise(serving, lambda: reloader.problem)))
            if is_active:
                log.info("%s", serving.describe())
                keep(config)
                spawn(reloader.run())
            if listener:
                from kubeplug.daemon.monitoring.http import serve_http
                from kubeplug.daemon.monitoring.routes import routes

                await stack.enter_async_context(serve_http(listener, routes(serving, reloader)))
            if self.events and is_active:
                try:
                    await serving.report_events()
                except ConfigError as error:
                    log.warning("no Events will be written: %s", error)
            await control.until_outranked(is_active)

    def _last_good(self) -> LastGoodConfig:
        file = self.flags.config or find_config(self.flags)
        return LastGoodConfig(self.paths, self.profile or str(file and file.absolute()))
