"""Applies a changed config file to what is being served, or refuses it whole."""

import asyncio
import errno
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from glob import escape
from typing import TYPE_CHECKING, NoReturn

from kubeplug.config.document import parse_document
from kubeplug.config.drivers import load_drivers
from kubeplug.config.reading import RETRY_INTERVAL, StillOpenError
from kubeplug.config.settings import Flags
from kubeplug.daemon.followed_file import FollowedFile
from kubeplug.daemon.loading import Config, read_settings
from kubeplug.errors import ConfigError, KubeplugError, describe
from kubeplug.plugin.serve import Serving
from kubeplug.system.ratelimit import Backoff
from kubeplug.system.tasks import background, move_on_after
from kubeplug.system.threads import in_daemon_thread
from kubeplug.system.watch import on_change

if TYPE_CHECKING:
    from kubeplug.daemon.chosen_config import ChosenConfig

log = logging.getLogger(__name__)

_WRITER_TIMEOUT = 30.0  # After that, a file that is still open shows as a problem.
# Why the machine may refuse a sound config for a while. A driver's failure reaches us only as text.
_PASSING_CAUSES = (
    *map(os.strerror, (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EROFS)),
    "is not writable",
)


class Reloader:
    def __init__(
        self,
        flags: Flags,
        config: Config,
        serving: Serving,
        on_applied: Callable[[Config], None],
        chosen: "ChosenConfig | None" = None,
    ) -> None:
        self.counts = Counter(applied=0, refused=0)
        self.config = config
        """The one in use."""
        self.loaded_at = datetime.now(UTC)
        self._flags = replace(flags, config=config.settings.config)
        self._serving = serving
        self._chosen = chosen
        self._on_applied = on_applied
        self._wanted = asyncio.Event()
        self._asked = False
        serving.config_problem.set(config.problem)
        serving.has_unloaded.set(bool(config.loaded.failures))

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
        if self._chosen:
            with closing(self._chosen):
                async with background(self._chosen.follow(self._wanted.set)):
                    await self._keep_reloading(self._chosen)
        if not self._flags.config or self._flags.piped_config:
            await self._keep_reloading(None)
        with closing(FollowedFile(self._flags.config)) as file:
            async with background(on_change(escape(os.fspath(self._flags.config)), self._wanted.set)):
                await self._keep_reloading(file)

    async def _keep_reloading(self, file: "FollowedFile | ChosenConfig | None") -> NoReturn:
        backoff = Backoff(RETRY_INTERVAL, 10.0)
        while True:
            if any(cause in (self.problem or "") for cause in _PASSING_CAUSES):
                async with move_on_after(backoff.next()):
                    await self._wanted.wait()
            else:
                backoff.reset()
                await self._wanted.wait()
            await self._reload(file)
            await asyncio.sleep(RETRY_INTERVAL)

    async def _read_finished(self, file: "FollowedFile | ChosenConfig") -> bytes:
        """Waits for the file's writer. It polls, since the kernel reports a close before a lease can be had."""
        clock = asyncio.get_running_loop().time
        open_since = None
        while True:
            self._wanted.clear()
            try:
                if (content := await in_daemon_thread(file.read, "kubeplug-reload")) is not None:
                    return content
            except StillOpenError as error:
                if open_since is None:
                    open_since = clock()
                    log.warning("the old config stays in use for now: %s", error)
                elif clock() - open_since > _WRITER_TIMEOUT and self.problem != str(error):
                    self._serving.config_problem.set(str(error))
            await asyncio.sleep(RETRY_INTERVAL)

    async def _reload(self, file: "FollowedFile | ChosenConfig | None") -> None:
        """Loads the file, serves its drivers, and counts the result. Any failure leaves the old config in use."""
        self._wanted.clear()
        try:
            try:
                content = await self._read_finished(file) if file else None
            finally:
                asked, self._asked = self._asked, False
            config = await in_daemon_thread(lambda: self._load(content, asked), "kubeplug-reload")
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
        self._serving.has_unloaded.set(bool(config.loaded.failures))
        self._on_applied(config)

    def _load(self, content: bytes | None, retry_failures: bool) -> Config:
        flags = self._chosen.applied_to(self._flags) if self._chosen else self._flags
        if content is not None:
            flags = replace(flags, piped_config=parse_document(content, str(flags.config)))
        (settings, document), old = read_settings(flags), self.config.loaded
        if settings == self.config.settings and not retry_failures:
            return Config(settings, old, document)
        loaded = load_drivers(settings, reuse=old)
        # At start, a driver that fails hides no others. Now it may be a typo for one that is serving.
        if new := [failure for failure in loaded.failures if failure not in old.failures]:
            raise ConfigError("; ".join(new))
        return Config(settings, loaded, document)
