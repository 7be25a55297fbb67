"""What a DRA driver keeps of its past, in `plugins/<driver>/driver.json`, for the claims that outlive a config."""

import logging
from collections.abc import Iterable
from typing import Any

import msgspec

from kubeplug.config.drivers import driver_from_recipe, recipe_of
from kubeplug.driver import Driver
from kubeplug.errors import KubeplugError
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.system.files import write_atomically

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
        try:
            self._stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
            log.warning("%s is unreadable (%s), and is made afresh", self._path, error)

    @property
    def resources(self) -> tuple[str, ...]:
        """Every resource that the driver has had, oldest first. That order decides between equal IDs."""
        return self._stored.resources

    def remember(self, driver: Driver, resources: Iterable[str]) -> None:
        new = _Stored(self._stored.version, tuple(dict.fromkeys([*self.resources, *resources])), recipe_of(driver))
        if new != self._stored:
            self._stored = new
            try:
                if new.version == FORMAT:
                    write_atomically(self._path, msgspec.json.encode(new), durable=False)
            except OSError as error:
                log.warning("cannot write %s: %s", self._path, error.strerror)

    def recreate_driver(self) -> Driver:
        """Makes the driver as it was last configured. It runs the driver's code, and raises `KubeplugError`."""
        if self._stored.recipe is None or self._stored.version != FORMAT:
            raise KubeplugError(f"{self._path} does not say how it was configured")
        return driver_from_recipe(self._stored.recipe, str(self._path))
