"""Loads the config that `kubeplug run` is to serve."""

import math
from dataclasses import dataclass, replace

from kubeplug.config.document import YamlNode, read_closed_document
from kubeplug.config.drivers import LoadedDrivers, load_drivers
from kubeplug.config.settings import Flags, Settings, find_config, load_settings
from kubeplug.plugin.serve import check_drivers


@dataclass(frozen=True)
class Config:
    settings: Settings
    loaded: LoadedDrivers
    document: YamlNode | None
    """The file, as it was read."""
    problem: str | None = None
    """Why the file on disk was refused, if this is the last good one in its place."""


def read_settings(flags: Flags, patience: float = math.inf) -> tuple[Settings, YamlNode | None]:
    """Returns the settings with the very document that they came from, once the file's writer has closed it."""
    document = flags.piped_config or (read_closed_document(file, patience) if (file := find_config(flags)) else None)
    return load_settings(replace(flags, piped_config=document)), document


def load_config(flags: Flags, patience: float = math.inf) -> Config:
    settings, document = read_settings(flags, patience)
    check_drivers((loaded := load_drivers(settings)).drivers)
    return Config(settings, loaded, document)
