"""Applies a changed config file to what is being served, or refuses it whole."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from glob import escape

from kubeplug.config.drivers import load_drivers
from kubeplug.config.settings import Flags
from kubeplug.daemon.last_good import Config, read_settings
from kubeplug.errors import ConfigError, KubeplugError, describe
from kubeplug.plugin.serve import Serving
from kubeplug.system.tasks import background
from kubeplug.system.threads import in_daemon_thread
from kubeplug.system.watch import on_change

log = logging.getLogger(__name__)

_SETTLING_TIME = 0.1  # An editor may save in several steps.


class Reloader:
    def __init__(self, flags: Flags, config: Config, serving: Serving, on_applied: Callable[[Config], None]) -> None:
        self.counts = Counter(applied=0, refused=0)
        self.config = config
        """The one in use."""
        self.loaded_at = datetime.now(UTC)
        self._flags = replace(flags, config=config.settings.config)
        self._serving = serving
        self._on_applied = on_applied
        self._wanted = asyncio.Event()
        self._asked = False
        serving.config_problem.set(config.problem)

    @property
    def problem(self) -> str | None:
        """Why the file on disk is not the one in use."""
        return self._serving.config_problem.value

    @property
    def load_failures(self) -> Sequence[str]:
        return self.config.loaded.failures

    def request(self) -> None:
        """Asks for a reload, as on SIGHUP. Unlike a change of the file, it is logged even if nothing differs."""
        self._asked = True
        self._wanted.set()

    async def run(self) -> None:
        async with background(self._follow_file()):
            while True:
                await self._wanted.wait()
                await asyncio.sleep(_SETTLING_TIME)
                self._wanted.clear()
                asked, self._asked = self._asked, False
                await self._reload(asked)

    async def _follow_file(self) -> None:
        if self._flags.config and not self._flags.piped_config:
            await on_change(escape(os.fspath(self._flags.config)), self._wanted.set)

    async def _reload(self, asked: bool) -> None:
        """Loads the file, serves its drivers, and counts the result. Any failure leaves the old config in use."""
        try:
            config = await in_daemon_thread(lambda: self._load(asked), "kubeplug-reload")
            changed = config.loaded.drivers != self.config.loaded.drivers
            if changed:
                await self._serving.update(config.loaded.drivers)
        except Exception as error:
            problem = describe(error)
            if not isinstance(error, KubeplugError):
                log.debug("reloading failed", exc_info=error)
            if asked or problem != self.problem:
                log.error("the new config is refused, and the old one stays in use: %s", problem)
                self.counts["refused"] += 1
            self._serving.config_problem.set(problem)
            return
        if changed or asked or self.problem:
            log.info("config reloaded; %s", self._serving.describe() if changed else "nothing has changed")
            self.counts["applied"] += 1
            self.loaded_at = datetime.now(UTC)
        self.config = config
        self._serving.config_problem.set(None)
        self._on_applied(config)

    def _load(self, retry_failures: bool) -> Config:
        (settings, document), old = read_settings(self._flags), self.config.loaded
        if settings == self.config.settings and not retry_failures:
            return Config(settings, old, document)
        loaded = load_drivers(settings, reuse=old)
        # At start, a driver that fails hides no others. Now it may be a typo for one that is serving.
        if new := [failure for failure in loaded.failures if failure not in old.failures]:
            raise ConfigError("; ".join(new))
        return Config(settings, loaded, document)
