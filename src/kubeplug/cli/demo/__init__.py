"""`kubeplug demo`."""

import logging
from contextlib import suppress
from dataclasses import replace

import click

from kubeplug.config.settings import DriverEntry, Flags, Settings
from kubeplug.daemon.logs import set_up_logging
from kubeplug.daemon.signals import run_until_signalled
from kubeplug.terminal.options import config_options, log_level_option

_USUAL_HOST_DEVICES = {"fuse": "/dev/fuse", "tun": "/dev/net/tun", "kvm": "/dev/kvm"}
_SIMULATED_GPUS = "{use: simulated, options: {count: 4}}"


@click.command()
@config_options
@log_level_option("warning")
def demo(flags: Flags, log_level: str) -> None:
    """Serve the drivers to an embedded node, start pods, restart it, and show the recovery.

    It needs no cluster and no root. It runs no containers, but it does call the drivers' hooks. A driver
    that supports only DRA is served that way.

    With no config, it serves simulated GPUs and whichever of fuse, tun and kvm exist here. It then replugs
    two made-up USB sticks, and shows how a held one is kept from a second pod.
    """
    from kubeplug.cli.demo.sticks import show_sticks
    from kubeplug.cli.demo.tour import Narrator, tour
    from kubeplug.config.drivers import load_drivers
    from kubeplug.config.settings import load_settings

    set_up_logging(log_level, timestamps=False)
    if log_level == "warning":
        logging.getLogger("kubeplug.plugin.inventory.changelog").setLevel(logging.CRITICAL)  # The tour says the same.
        if not _has_config(flags):
            logging.getLogger("kubeplug.plugin.holdings").setLevel(logging.ERROR)  # So do the sticks.
    settings = load_settings(_with_defaults(flags))
    loaded = load_drivers(_with_suitable_apis(settings) if flags.api is None else settings)

    async def show() -> bool:
        narrator = Narrator()
        recovered = await tour(narrator, loaded.drivers, loaded.failures, flags.host_root)
        return recovered and (_has_config(flags) or await show_sticks(narrator))

    if (succeeded := run_until_signalled(show())) is None:
        raise click.Abort
    click.get_current_context().exit(2 if loaded.failures else 0 if succeeded else 1)


def _with_suitable_apis(settings: Settings) -> Settings:
    from kubeplug.config.drivers import LOAD_TIMEOUT, find_driver_class
    from kubeplug.driver import Api, api_problem
    from kubeplug.system.threads import call_within

    def suited(entry: DriverEntry) -> DriverEntry:
        with suppress(Exception, SystemExit):  # Loading it says what is wrong.
            cls = call_within(LOAD_TIMEOUT, lambda: find_driver_class(entry.use, entry.directory))
            if api_problem(cls.__new__(cls), Api.DEVICE_PLUGIN):  # None of its code is run for this.
                return replace(entry, api=Api.DRA)
        return entry

    return replace(settings, drivers=tuple(map(suited, settings.drivers)))


def _has_config(flags: Flags) -> bool:
    return bool(flags.config or flags.drivers or flags.devices)


def _with_defaults(flags: Flags) -> Flags:
    if _has_config(flags):
        return flags
    devices = [
        f"{{name: {name}, groups: [{{count: 10, paths: [{path}]}}]}}"
        for name, path in _USUAL_HOST_DEVICES.items()
        if (flags.host_root / path.lstrip("/")).exists()
    ]
    return replace(flags, drivers=[_SIMULATED_GPUS], devices=devices)
