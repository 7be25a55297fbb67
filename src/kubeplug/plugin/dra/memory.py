"""What a DRA driver keeps of its past, in `plugins/<driver>/driver.json`, for the claims that outlive a config."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from kubeplug.config.drivers import driver_from_recipe, recipe_of
from kubeplug.driver import Driver
from kubeplug.errors import KubeplugError
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.files import (
    NotRegularFile,
    read_regular_file,
    write_atomically,
)
from kubeplug.system.stored import DAMAGE

log = logging.getLogger(__name__)

FORMAT = 1


class _Stored(msgspec.Struct, frozen=True):
    version: int = FORMAT
    resources: tuple[str, ...] = ()
    recipe: Any = None


class DriverMemory:
    def __init__(self, paths: KubeletPaths, driver: str) -> None:
        self._path = paths.driver_recipe(driver)
        self._stored = _Stored()
        self._on_disk: _Stored | None = None
        """None until the file has been read. It is not written before that."""
        self._has_warned = False
        with suppress(OSError):
            self._read()

    def _read(self) -> None:
        if self._on_disk is not None:
            return
        try:
            found = msgspec.json.decode(read_regular_file(self._path), type=_Stored)
        except FileNotFoundError:
            found = _Stored()
        except (NotRegularFile, *DAMAGE) as error:
            log.warning("%s is unreadable (%s), and is made afresh", self._path, error)
            found = _Stored()
        self._stored = self._on_disk = found

    @property
    def resources(self) -> tuple[str, ...]:
        """Every resource that the driver has had, oldest first. That order decides between equal IDs."""
        return self._stored.resources

    def remember(self, driver: Driver, resources: Iterable[str]) -> None:
        """Stores the driver's config and its new resources. What cannot be stored now is, at a later call."""
        resources = [*self.resources, *resources]
        with suppress(OSError):
            self._read()
        known = tuple(dict.fromkeys([*self.resources, *resources]))
        self._stored = new = _Stored(self._stored.version, known, recipe_of(driver))
        if self._on_disk not in (None, new) and new.version == FORMAT:
            try:
                write_atomically(self._path, msgspec.json.encode(new), durable=False)
                self._on_disk, self._has_warned = new, False
            except (OSError, ValueError) as error:
                if not self._has_warned:
                    log.warning("cannot write %s: %s", self._path, getattr(error, "strerror", error))
                self._has_warned = True

    def recreate_driver(self) -> Driver:
        """Makes the driver as it was last configured. It runs the driver's code.

        Raises `KubeplugError` if that cannot be done, and `OSError` if it may yet be.
        """
        self._read()
        if self._stored.recipe is None or self._stored.version != FORMAT:
            raise KubeplugError(f"{self._path} does not say how it was configured")
        return driver_from_recipe(self._stored.recipe, str(self._path))
