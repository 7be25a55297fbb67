"""Keeps the last config that loaded, so that a bad one does not take every resource away at the next start."""

import logging
from dataclasses import replace
from typing import Any

from kubeplug.config.document import BRIEF_WAIT, from_stored, to_stored
from kubeplug.config.reading import StillOpenError
from kubeplug.config.settings import Flags
from kubeplug.daemon.loading import Config, load_config
from kubeplug.errors import ConfigError, describe
from kubeplug.model.dra_names import dns_label
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.stored import Stored, read_stored, store

log = logging.getLogger(__name__)

FORMAT = 1


class _Stored(Stored):
    document: Any = None


class LastGoodConfig:
    def __init__(self, paths: KubeletPaths, owner: str) -> None:
        """`owner` tells apart the configs of one node: a release with its profile, or else the file's path."""
        self._path = paths.own_directory / "config" / f"{dns_label(owner)}.json"

    def load(self, flags: Flags) -> Config:
        """Loads the config on disk or, if that is bad, the stored one. Raises `ConfigError` if neither loads."""
        try:
            config = load_config(flags, BRIEF_WAIT)
        except ConfigError as error:
            if stored := self._stored(flags):
                return replace(stored, problem=str(error))
            if not isinstance(error, StillOpenError):
                raise
            return load_config(flags)
        # A driver that does not load may be a typo for one that pods need.
        if failures := config.loaded.failures:
            return self.in_place_of(config, flags, "; ".join(failures)) or config
        return config

    def in_place_of(self, config: Config, flags: Flags, problem: str) -> Config | None:
        """Returns the stored config, unless it is the very one that has the problem."""
        stored = self._stored(flags)
        return replace(stored, problem=problem) if stored and stored.document != config.document else None

    def store(self, config: Config) -> None:
        if config.document is None or config.problem or config.loaded.failures:
            return
        try:
            store(self._path, _Stored(FORMAT, to_stored(config.document)))
        except OSError as error:
            log.warning("cannot keep the config in %s: %s", self._path, error.strerror)

    def _stored(self, flags: Flags) -> Config | None:
        try:
            stored = read_stored(self._path, _Stored, FORMAT)
            return load_config(replace(flags, piped_config=from_stored(stored.document, str(self._path))))
        except FileNotFoundError:
            return None
        except Exception as error:
            log.error("the last good config, %s, cannot be used: %s", self._path, describe(error))
            return None
