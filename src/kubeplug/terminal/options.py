"""Options that several commands share."""

import functools
import math
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click

from kubeplug.config.document import BRIEF_WAIT, read_closed_document, read_document
from kubeplug.config.named import DEFAULT_LABEL, NamedConfigs
from kubeplug.config.settings import Flags, find_config, read_run_defaults
from kubeplug.daemon.logs import LEVELS
from kubeplug.driver import Api
from kubeplug.errors import ConfigError
from kubeplug.plugin.paths import DEFAULT_KUBELET_ROOT, DEFAULT_PLUGIN_DIRECTORY

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)


def option(flag: str, *names: str, also: str | None = None, **settings: Any) -> Callable[[Command], Command]:
    """An option that `KUBEPLUG_<FLAG>` can set, and after that the variable `also`."""
    variables = ["KUBEPLUG_" + flag.removeprefix("--").upper().replace("-", "_"), *([also] if also else [])]
    return click.option(flag, *names, envvar=variables, show_envvar=True, **settings)


class _Whole(click.types.StringParamType):
    """click would split a repeatable option's variable at spaces, which YAML is full of."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]


def host_root_option(command: Command) -> Command:
    text = "Where the host's /dev and /sys are seen."
    return option("--host-root", type=PATH, metavar="DIR", default="/", help=text)(command)


def config_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that choose the drivers, and passes them as the argument `flags`."""

    @option("--config", "-c", also="CONFIG_FILE", type=PATH, metavar="FILE", help="The config file, in YAML or JSON.")
    @option(
        "--driver",
        "drivers",
        multiple=True,
        type=_Whole(),
        metavar="DRIVER",
        help="An installed driver's name, module:Class, file.py:Class, or '{use: ..., options: {...}}'. Repeatable.",
    )
    @option(
        "--device",
        "devices",
        multiple=True,
        type=_Whole(),
        metavar="YAML",
        help="One entry of the config file's `devices`. Repeatable.",
    )
    @option("--domain", also="DOMAIN", help="The host devices' resources are DOMAIN/NAME.  [default: devic.es]")
    @option("--api", type=click.Choice([api.value for api in Api]), help="[default: device-plugin]")
    @host_root_option
    @click.version_option(package_name="kubeplug", message="kubeplug %(version)s", hidden=True)
    @functools.wraps(command)
    def with_flags(
        config: Path | None,
        drivers: tuple[str, ...],
        devices: tuple[str, ...],
        domain: str | None,
        api: str | None,
        host_root: Path,
        **others: Any,
    ) -> None:
        chosen_api = Api(api) if api else None
        flags = Flags(
            config=config,
            drivers=drivers,
            devices=devices,
            domain=domain,
            api=chosen_api,
            host_root=host_root,
        )
        # Only `run` takes its own flags from the file, and not from one that is yet to be chosen.
        if click.get_current_context().command.name == "run" and not others.get("config_directory"):
            signal.signal(signal.SIGHUP, lambda *_: None)  # It would end the process while that waits for the file.
            if config and not os.path.isfile(config) and os.path.exists(config) and not config.samefile(os.devnull):
                flags = replace(flags, piped_config=read_document(config))
            others |= defaults_from_file(flags, BRIEF_WAIT if others.get("keep_last_good_config") else math.inf)
        command(flags=flags, **others)

    return with_flags


def named_config_options(command: Command) -> Command:
    """Adds the options by which a label of the Node chooses the config. `named_configs` reads them."""
    options = (
        option("--config-directory", type=PATH, metavar="DIR", help="Named configs; a label of the Node chooses one."),
        option("--config-label", metavar="NAME", default=DEFAULT_LABEL, show_default=True, help="That label."),
        option("--default-config", metavar="NAME", help="The config for a Node without the label."),
        option(
            "--config-fallbacks",
            metavar="LIST",
            default="named,single",
            show_default=True,
            help="With neither, tried in order: named (the file `default`), single (the only file), empty. Or none.",
        ),
    )
    return functools.reduce(lambda inner, add: add(inner), reversed(options), command)


def named_configs(options: Mapping[str, Any]) -> NamedConfigs | None:
    """The directory beats a --config that only a variable gives, as the systemd unit does."""
    source = click.get_current_context().get_parameter_source
    if not options["config_directory"]:
        for name in "config_label", "default_config", "config_fallbacks":
            if source(name) is click.core.ParameterSource.COMMANDLINE:
                raise ConfigError(f"--{name.replace('_', '-')} has no effect without --config-directory; add that")
        return None
    if source("config") is click.core.ParameterSource.COMMANDLINE:
        raise ConfigError("--config and --config-directory each say what to serve; give only one")
    fallbacks = [word for word in options["config_fallbacks"].replace(",", " ").split() if word != "none"]
    return NamedConfigs(options["config_directory"], options["config_label"], options["default_config"], fallbacks)


def defaults_from_file(flags: Flags, patience: float = BRIEF_WAIT) -> dict[str, Any]:
    """The file's values for those of the command's options that no flag or variable has set."""
    context = click.get_current_context()
    with suppress(ConfigError):  # Loading the settings reports it, once the log has its format.
        if config := find_config(flags):
            defaults = read_run_defaults(flags.piped_config or read_closed_document(config, patience))
            return {
                name: parameter.type_cast_value(context, value)
                for parameter in context.command.params
                if (value := getattr(defaults, name := str(parameter.name), None)) is not None
                and context.get_parameter_source(name) is click.core.ParameterSource.DEFAULT
            }
    return {}


def log_level_option(default: str) -> Callable[[Command], Command]:
    return option(
        "--log-level",
        also="LOG_LEVEL",
        type=click.Choice(list(LEVELS), case_sensitive=False),
        default=default,
        show_default=True,
    )


def log_format_option(command: Command) -> Command:
    return option("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)(command)


def output_option(command: Command) -> Command:
    choice = click.Choice(["table", "json"])
    return click.option("-o", "--output", type=choice, default="table", show_default=True)(command)


def kubelet_version_option(command: Command) -> Command:
    text = "Whose behaviour to copy, from 1.32 to 1.37.  [default: newest]"
    return option("--kubelet-version", metavar="VERSION", help=text)(command)


def directory_options(command: Command) -> Command:
    """Adds the options that say where the kubelet is."""
    command = option(
        "--kubelet-root",
        type=PATH,
        metavar="DIR",
        help="The kubelet's --root-dir.  [default: the parent of a --plugin-directory that is named "
        f"device-plugins, else {DEFAULT_KUBELET_ROOT}]",
    )(command)
    return option(
        "--plugin-directory",
        also="PLUGIN_DIRECTORY",
        type=PATH,
        metavar="DIR",
        default=DEFAULT_PLUGIN_DIRECTORY,
        show_default=True,
        help="Where the kubelet keeps kubelet.sock. It does not follow the kubelet's --root-dir.",
    )(command)
