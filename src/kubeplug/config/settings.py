"""Finds and reads the config file, and combines it with flags and variables, which beat it."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from msgspec import Struct

from kubeplug.config.convert import Unread, convert
from kubeplug.config.document import YamlNode, parse_document, read_document
from kubeplug.config.keys import fold
from kubeplug.config.limits import check_driver_list
from kubeplug.config.reading import read_now
from kubeplug.driver import Api
from kubeplug.errors import ConfigError
from kubeplug.model.names import domain_problem
from kubeplug.model.text import name_some

log = logging.getLogger(__name__)

HOST_DRIVER = "host"
NVIDIA_DRIVER = "nvidia"

NVIDIA_KEYS = ("flags", "sharing", "imex", "exclude")
DRIVERS_BY_LIST = {"resourceList": "sriov", "configList": "rdma"}
"""The top-level key that marks the file of each of these tools."""

SYSTEM_DIRECTORIES = (Path("/etc/kubeplug"), Path("/etc/generic-device-plugin"))

_NAMES = ("config.json", "config.yaml", "config.yml", "config")  # In generic-device-plugin's order.
_DRIVERS_BY_LIST = {fold(key): driver for key, driver in DRIVERS_BY_LIST.items()}


class DriverSection(Struct, frozen=True):
    """A driver: an installed one's name, `module:Class` or `file.py:Class`."""

    use: str
    api: Api | None = None
    options: Unread | None = None


class RunDefaults(Struct, frozen=True, kw_only=True, rename="kebab"):
    """generic-device-plugin's keys for what are otherwise flags of `kubeplug run`."""

    plugin_directory: str | None = None
    log_level: Literal["all", "debug", "info", "warn", "warning", "error", "none"] | None = None
    listen: str | None = None


class ConfigFile(RunDefaults, frozen=True, kw_only=True):
    """kubeplug's config file."""

    api: Api = Api.DEVICE_PLUGIN
    domain: Unread | None = None
    devices: Unread | None = None
    drivers: tuple[DriverSection, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Flags:
    """What the command line or the environment says. None and empty mean "not given"."""

    config: Path | None = None
    drivers: Sequence[str] = ()
    devices: Sequence[str] = ()
    domain: str | None = None
    api: Api | None = None
    host_root: Path = Path("/")
    piped_config: YamlNode | None = None
    """What `config` held, if it has been read already, as a pipe must be."""


@dataclass(frozen=True, kw_only=True)
class DriverEntry:
    """A driver that is to be loaded. Two are equal if they say the same, wherever they stand in the file."""

    use: str
    api: Api
    options: YamlNode
    options_path: str = field(default="", compare=False)
    directory: Path = field(default_factory=Path)
    """Where a relative `file.py:Class` starts."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    drivers: Sequence[DriverEntry]
    host_root: Path
    config: Path | None = None
    """The file that was read, which may have been found in a default place."""
    listen: str | None = None
    """The file's own value. A flag or a variable beats it."""


def find_config(flags: Flags) -> Path | None:
    """Picks the file to read. Naming a driver rules out the default ones, and naming a device ./config.yaml."""
    if flags.config or flags.drivers:
        return flags.config
    for path in (directory / name for directory in SYSTEM_DIRECTORIES for name in _NAMES):
        if os.path.isfile(path):
            return path
    # Many programs have a config.yaml, so the one here counts only if it lists host devices.
    for path in map(Path, () if flags.devices else _NAMES):
        if os.path.isfile(path) and _own_keys(parse_document(read_now(path).data, str(path))) - {"drivers"}:
            return path
    return None


def require_host_root(root: Path) -> None:
    if not os.path.isdir(root):
        raise ConfigError(f"--host-root: {root} is not a directory; mount the host's files there")


def load_settings(flags: Flags) -> Settings:
    require_host_root(flags.host_root)
    if (config := find_config(flags)) != flags.config:
        log.info("no --config is given, so %s is used", config)
        flags = replace(flags, config=config)
    file = read_config(flags.piped_config or read_document(config)) if config else ConfigFile()
    api = flags.api or file.api
    host, others = _host_entries(flags, file, api), _driver_entries(flags, file, api)
    if host and (bare := [entry for entry in others if entry.use == HOST_DRIVER and not entry.options.value]):
        # Naming the host driver beside `devices` means those devices, and may give them an API of their own.
        host = [replace(host[0], api=bare[0].api)]
        others = [entry for entry in others if entry not in bare]
    if config and file == ConfigFile():  # The GPU Operator links the file to /dev/null to mean NVIDIA's defaults.
        others = [_with_nvidia_defaults(entry) for entry in others]
    domain = _domain(flags, file)
    return Settings(
        drivers=tuple(_with_domain(entry, domain) for entry in (*host, *others)),
        host_root=flags.host_root.absolute(),
        config=config,
        listen=file.listen,
    )


def _own_keys(document: YamlNode) -> set[str]:
    return {fold(key) for key in document.entries} & {"device", "devices", "drivers"}


def read_config(document: YamlNode) -> ConfigFile:
    """Reads our own format, or another tool's, which goes whole to the driver that replaces it."""
    entries = document.entries
    if lists := [key for key in entries if fold(key) in _DRIVERS_BY_LIST]:
        use = _DRIVERS_BY_LIST[fold(lists[0])]
        foreign = {*_own_keys(document), "api", *_DRIVERS_BY_LIST} - {fold(lists[0])}
        if other := next((key for key in entries if fold(key) in foreign), None):
            raise entries[lists[0]].error(
                lists[0],
                f"marks a file that goes whole to the {use} driver, so it has no `{other}`; to have both, put it "
                f"under drivers: [{{use: {use}, options: {{{lists[0]}: ...}}}}]",
            )
        return ConfigFile(drivers=(DriverSection(use=use, options=Unread(document, "")),))
    marks = [key for key, item in entries.items() if key == "version" or (fold(key) in NVIDIA_KEYS and item.value)]
    if not marks:
        check_driver_list(document)
        return convert(document, ConfigFile)
    if ours := _own_keys(document):
        raise entries[marks[0]].error(
            marks[0],
            f"marks NVIDIA's format, which has no `{min(ours)}`; remove it, and put any NVIDIA settings under "
            "drivers: [{use: nvidia, options: ...}]",
        )
    return ConfigFile(drivers=(DriverSection(use=NVIDIA_DRIVER, options=Unread(_versioned(document), "")),))


def _versioned(options: YamlNode) -> YamlNode:
    """NVIDIA's plugin takes a file with no version as v1."""
    return replace(options, value={"version": YamlNode("v1", options.source)} | options.entries)


def read_run_defaults(document: YamlNode) -> RunDefaults:
    """Reads only the keys that stand for flags, and so warns of nothing before the log is set up."""
    wanted = {fold(name) for name in RunDefaults.__struct_fields__}
    entries = {key: item for key, item in document.entries.items() if fold(key) in wanted}
    return convert(YamlNode(entries, document.source), RunDefaults)


def _parse_flag(name: str, values: Sequence[str]) -> list[YamlNode]:
    labels = [name] if len(values) == 1 else [f"{name} #{number + 1}" for number in range(len(values))]
    return [parse_document(os.fsencode(text), label) for text, label in zip(values, labels, strict=True)]


def _domain(flags: Flags, file: ConfigFile) -> YamlNode | None:
    node = YamlNode(flags.domain, "--domain") if flags.domain else file.domain.node if file.domain else None
    if node and (problem := domain_problem(convert(node, str, "domain"))):
        raise node.error("domain", problem)
    return node


def _host_entries(flags: Flags, file: ConfigFile, api: Api) -> list[DriverEntry]:
    if flags.devices:
        if file.devices:
            log.warning("--device replaces the devices of %s", flags.config)
        parsed = _parse_flag("--device", flags.devices)
        if blank := next((node for node in parsed if node.value is None), None):
            raise blank.error("", "is empty; give it a device, as in '{name: fuse, groups: [{paths: [/dev/fuse]}]}'")
        devices = YamlNode([item for node in parsed for item in node.as_list], "--device")
    elif file.devices and file.devices.node.value:
        devices = file.devices.node
    else:
        return []
    return [DriverEntry(use=HOST_DRIVER, api=api, options=replace(devices, value={"devices": devices}))]


def _driver_entries(flags: Flags, file: ConfigFile, api: Api) -> list[DriverEntry]:
    def entry(section: DriverSection, source: str, directory: Path) -> DriverEntry:
        options = section.options or Unread(YamlNode(None, source), "options")
        return DriverEntry(
            use=section.use,
            api=section.api or api,
            options=options.node,
            options_path=options.path,
            directory=directory,
        )

    from_file = [entry(section, str(flags.config), Path(flags.config or "").parent) for section in file.drivers]
    if not flags.drivers:
        return from_file
    chosen = []
    for text, node in zip(flags.drivers, _parse_flag("--driver", _quote_plain(flags.drivers)), strict=True):
        same_in_file = [known for known in from_file if known.use == text]
        chosen += same_in_file or [entry(convert(node, DriverSection), node.source, Path())]
    if dropped := [known.use for known in from_file if known not in chosen]:
        log.warning("--driver replaces the drivers of %s, so %s will not run", flags.config, name_some(dropped))
    return chosen


def _quote_plain(values: Sequence[str]) -> list[str]:
    """Quotes names and paths, so that they are taken as typed and only a mapping is YAML."""
    return [text if text.lstrip().startswith(("{", "use:")) else "'" + text.replace("'", "''") + "'" for text in values]


def _with_nvidia_defaults(entry: DriverEntry) -> DriverEntry:
    if entry.use != NVIDIA_DRIVER or not isinstance(entry.options.value, dict | None):
        return entry
    return replace(entry, options=_versioned(entry.options))


def _with_domain(entry: DriverEntry, domain: YamlNode | None) -> DriverEntry:
    """The SR-IOV operator's files leave their prefix to a flag, which for us is --domain."""
    is_sriov_file = entry.use == "sriov" and not entry.options_path
    key = "domain" if entry.use == HOST_DRIVER else "resourcePrefix" if is_sriov_file else None
    if not (key and domain and isinstance(entry.options.value, dict)):
        return entry
    options = entry.options.value
    given = [name for name in options if fold(name) == fold(key)]
    if given and (not is_sriov_file or any(options[name].value for name in given)):
        return entry
    return replace(entry, options=replace(entry.options, value=options | dict.fromkeys(given or [key], domain)))
