"""`kubeplug validate`."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from kubeplug.cli.run import run
from kubeplug.config.document import MAX_BYTES, YamlNode, parse_document, read_document
from kubeplug.config.settings import Flags, find_config, load_settings
from kubeplug.daemon.logs import LEVELS, set_up_logging
from kubeplug.driver import Api, Driver
from kubeplug.errors import ConfigError
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.terminal.options import config_options, defaults_from_file, named_configs, output_option

_STANDARD_INPUT = Path("<stdin>")
_MOST_RESOURCES_SHOWN = 20


@dataclass
class _DriverSummary:
    name: str
    api: Api
    resources: list[str]


@dataclass
class _Report:
    file: str | None
    drivers: list[_DriverSummary] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...", type=click.Path(readable=False, allow_dash=True))
@config_options
@output_option
@click.option("--strict", is_flag=True, help="Take warnings for errors.")
def validate(flags: Flags, files: Sequence[str], output: str, strict: bool, **run_options: Any) -> None:
    """Check configs as `run` does at its start, with no hardware and no cluster.

    Each FILE is checked alone, under the flags and variables of `run`. With no FILE, it checks what `run` would
    read. '-' is standard input. The exit status is 0 if all are valid, and otherwise 2.
    """
    context = click.get_current_context()
    if LEVELS[run_options["log_level"]] == logging.DEBUG:
        set_up_logging("debug", timestamps=False)
    configs: list[Path | None] = [_STANDARD_INPUT if file == "-" else Path(file) for file in files]
    if not configs and (named := named_configs(run_options)):
        if named.default or not named.names():
            named.choose("")  # Raises if the default is missing, or every config.
        configs = [named.directory / name for name in named.names()]
    if not configs or context.get_parameter_source("config") is click.core.ParameterSource.COMMANDLINE:
        configs.insert(0, flags.config)
    with redirect_stdout(sys.stderr):  # A driver's module may print.
        reports = [_report(replace(flags, config=config), run_options) for config in dict.fromkeys(configs)]
    if strict:
        reports = [replace(report, warnings=[], errors=report.warnings + report.errors) for report in reports]
    is_valid = not any(report.errors for report in reports)
    if output == "json":
        results = [{"valid": not report.errors, **asdict(report)} for report in reports]
        click.echo(json.dumps({"valid": is_valid, "configs": results}, indent=2))
    else:
        _print(reports)
    context.exit(0 if is_valid else 2)


# Any command line of `run` can be checked by changing that one word.
validate.params += [option for option in run.params if option.name not in {own.name for own in validate.params}]


def _report(flags: Flags, run_options: Mapping[str, Any]) -> _Report:
    report = _Report(str(flags.config) if flags.config else None)
    with _collecting_warnings(report.warnings):
        try:
            if config := find_config(flags):
                report.file = str(config)
                flags = replace(flags, config=config, piped_config=_read(config))
            _check(flags, {**run_options, **defaults_from_file(flags)}, report)
        except ConfigError as error:
            report.errors += str(error).split("\n")
    return report


def _read(config: Path) -> YamlNode:
    if config is _STANDARD_INPUT:
        return parse_document(sys.stdin.buffer.read(MAX_BYTES + 1), str(config))
    return read_document(config)


def _check(flags: Flags, options: Mapping[str, Any], report: _Report) -> None:
    """Takes those steps of `run`'s start whose result is the same on every machine."""
    from kubeplug.config.drivers import load_drivers
    from kubeplug.daemon.monitoring.http import parse_address
    from kubeplug.plugin.serve import check_servable

    settings = load_settings(replace(flags, host_root=Path("/")))  # The node's own need not be here.
    loaded = load_drivers(replace(settings, host_root=flags.host_root.absolute()), hardware_libraries=False)
    report.errors += loaded.failures
    for driver, api in loaded.drivers:
        report.drivers.append(_DriverSummary(driver.name, api, _named_resources(driver)))
        report.errors += dict.fromkeys(_always_left_out(driver, api))
    if options["listen"]:
        parse_address(options["listen"])
    paths = KubeletPaths.inferred(options["plugin_directory"], options["kubelet_root"])
    check_servable(loaded.drivers, paths, options["node_name"])


def _named_resources(driver: Driver) -> list[str]:
    """Returns the resources that a built-in driver's options decide. Others are known only from the hardware."""
    from kubeplug.config.drivers import named_resources
    from kubeplug.drivers.nvidia import Nvidia
    from kubeplug.drivers.simulated import Simulated

    if (named := named_resources(driver)) is not None:
        return named
    if isinstance(driver, Simulated):
        return [driver.options.resource]
    if not isinstance(driver, Nvidia):
        return []
    names = {"nvidia.com/gpu"}
    if sharing := driver.options.sharing.in_use:
        names -= {entry.name for entry in sharing.resources if entry.devices == "all"}
        names |= {sharing.resource_of(entry, entry.name) for entry in sharing.resources}
    return sorted(names)


def _always_left_out(driver: Driver, api: Api) -> Iterator[str]:
    """Yields why `api` would serve none of some devices, whatever the node has."""
    from kubeplug.drivers.simulated import Simulated

    if isinstance(driver, Simulated) and driver.options.partitions and api is Api.DEVICE_PLUGIN:
        yield f"{driver.name}: every device would be left out: only DRA enforces partitions; use --api dra"


class _Collector(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())


@contextmanager
def _collecting_warnings(messages: list[str]) -> Iterator[None]:
    logging.root.addHandler(collector := _Collector(messages))
    try:
        yield
    finally:
        logging.root.removeHandler(collector)


def _print(reports: Sequence[_Report]) -> None:
    from kubeplug.terminal.tables import make_console, plain, table

    console = make_console()
    for report in reports:
        if report is not reports[0]:
            console.print()
        verdict = plain("not valid", "red") if report.errors else plain("valid", "green")
        console.print(plain(f"{report.file or 'flags and variables'}: ", "bold") + verdict)
        if not report.errors:
            rows = [(driver.name, driver.api, _resource_lines(driver.resources)) for driver in report.drivers]
            console.print(table(["DRIVER", "API", "RESOURCES"], rows))
        for warning in report.warnings:
            console.print(plain("warning: ", "yellow") + plain(warning))
        for error in report.errors:
            console.print(plain("error: ", "red") + plain(error))


def _resource_lines(resources: Sequence[str]) -> list[str]:
    more = len(resources) - _MOST_RESOURCES_SHOWN
    return [*resources[:_MOST_RESOURCES_SHOWN], *([f"and {more:,} more"] if more > 0 else [])] or ["as discovered"]
