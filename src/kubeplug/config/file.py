"""The config file: where it is looked for, and its top-level keys."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct

from kubeplug.config.classes import find_driver_class
from kubeplug.config.convert import Unread, convert, error_at
from kubeplug.config.document import YamlNode, read_document
from kubeplug.config.keys import fold
from kubeplug.driver import Api

HOST_DRIVER = "host"
NVIDIA_DRIVER = "nvidia"

SYSTEM_DIRECTORIES = (Path("/etc/kubeplug"), Path("/etc/generic-device-plugin"))

_NAMES = ("config.json", "config.yaml", "config.yml", "config")  # In generic-device-plugin's order.
_NVIDIA_KEYS = ("flags", "sharing", "imex", "exclude")


class DriverSection(Struct, frozen=True):
    """A driver: an installed one's name, `module:Class` or `file.py:Class`."""

    use: str
    api: Api | None = None
    options: Unread | None = None

    shorthand_key: ClassVar = "use"
    restricting_keys: ClassVar = ("api", "options")
    trims: ClassVar = True


class RunDefaults(Struct, frozen=True, kw_only=True, rename="kebab"):
    """generic-device-plugin's keys for what are otherwise flags of `kubeplug run`."""

    plugin_directory: str | None = None
    log_level: Literal["all", "debug", "info", "warn", "warning", "error", "none"] | None = None
    listen: str | None = None

    trims: ClassVar = True


class ConfigFile(RunDefaults, frozen=True, kw_only=True):
    """kubeplug's config file."""

    api: Api = Api.DEVICE_PLUGIN
    domain: Unread | None = None
    devices: Unread | None = None
    drivers: tuple[DriverSection, ...] = ()

    lenient: ClassVar = True
    restricting_keys: ClassVar = ("api",)
    aliases: ClassVar = {"device": "devices"}


def default_config(*, working_directory: bool) -> Path | None:
    if found := next((path for directory in SYSTEM_DIRECTORIES for path in _files_in(directory)), None):
        return found
    # Many programs have a config.yaml, so the one here counts only if it lists host devices.
    for path in _files_in(Path()) if working_directory else ():
        if _own_keys(read_document(path)) - {"drivers"}:
            return path
    return None


def _files_in(directory: Path) -> Iterator[Path]:
    return (directory / name for name in _NAMES if os.path.isfile(directory / name))


def _own_keys(document: YamlNode) -> set[str]:
    keys = document.value if isinstance(document.value, dict) else ()
    return {fold(key) for key in keys} & {"device", "devices", "drivers"}


def read_config(document: YamlNode) -> ConfigFile:
    entries = document.value if isinstance(document.value, dict) else {}
    marks = [key for key, item in entries.items() if key == "version" or (fold(key) in _NVIDIA_KEYS and item.value)]
    if not marks:
        return convert(document, ConfigFile, neighbour=lambda: find_driver_class(HOST_DRIVER).Options)
    if ours := _own_keys(document):
        raise error_at(
            entries[marks[0]],
            marks[0],
            f"marks NVIDIA's format, which has no `{min(ours)}`; remove it, and put any NVIDIA settings under "
            "drivers: [{use: nvidia, options: ...}]",
        )
    versioned = replace(
        document, value={"version": YamlNode("v1", document.source)} | entries
    )  # As its plugin assumes.
    return ConfigFile(drivers=(DriverSection(use=NVIDIA_DRIVER, options=Unread(versioned, "")),))


def read_run_defaults(document: YamlNode) -> RunDefaults:
    """Reads nothing else and so warns of nothing, for use before the log is set up."""
    entries = document.value if isinstance(document.value, dict) else {}
    wanted = {fold(name) for name in RunDefaults.__struct_fields__}
    return convert(
        YamlNode({key: entries[key] for key in entries if fold(key) in wanted}, document.source), RunDefaults
    )
