"""`kubeplug devices`."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kubeplug.config.settings import Flags, Settings, load_settings, require_host_root
from kubeplug.daemon.logs import set_up_logging
from kubeplug.daemon.signals import run_until_signalled
from kubeplug.driver import Driver
from kubeplug.model.device import Device
from kubeplug.terminal.edits_json import edits_as_json
from kubeplug.terminal.options import config_options, log_level_option, output_option

if TYPE_CHECKING:
    from rich.console import Console

    from kubeplug.drivers.host.catalog import Entry
    from kubeplug.plugin.discover_once import Findings


@click.command()
@config_options
@click.option("--all", "everything", is_flag=True, help="List this machine's USB and PCI devices, with selectors.")
@output_option
@log_level_option("warning")
def devices(flags: Flags, everything: bool, output: str, log_level: str) -> None:
    """List what the config finds on this machine, and why a selector found nothing.

    The exit status is 1 if a discovery failed or a device was left out, and 2 if a driver did not load.
    """
    from kubeplug.drivers.host.catalog import list_hardware
    from kubeplug.plugin.discover_once import Findings

    set_up_logging(log_level, timestamps=False)
    logging.getLogger("kubeplug.plugin.inventory.changelog").setLevel(logging.CRITICAL)  # The listing says the same.
    configured = not everything or bool(flags.config or flags.drivers or flags.devices)
    if configured:
        found, failures = _survey(load_settings(flags))
    else:
        require_host_root(flags.host_root)
        found, failures = Findings([], [], []), []
    problems = [*failures, *found.problems]
    hardware = list(list_hardware(flags.host_root.absolute())) if everything else []
    if output == "json":
        listing = {
            "devices": [_as_json(*pair) for pair in found.devices],
            "labels": found.labels,
            "notes": [*found.notes, *problems],
        }
        click.echo(json.dumps(listing | ({"hardware": list(map(asdict, hardware))} if everything else {}), indent=2))
    else:
        from kubeplug.terminal.tables import make_console, print_devices

        console = make_console()
        if configured:
            print_devices(console, found.devices, found.notes, problems, found.labels)
        if configured and everything:
            console.print()
        if everything:
            _print_hardware(console, hardware)
    click.get_current_context().exit(2 if failures else 1 if problems else 0)


def _survey(settings: Settings) -> tuple["Findings", list[str]]:
    """What the drivers find, and why any did not load."""
    from kubeplug.config.drivers import load_drivers
    from kubeplug.plugin.discover_once import discover_once

    loaded = load_drivers(settings)
    if (found := run_until_signalled(discover_once(loaded.drivers))) is None:
        raise click.Abort
    return found, loaded.failures


def _print_hardware(console: "Console", hardware: Sequence["Entry"]) -> None:
    """Prints lines and no table: a selector that was folded into a column could not be pasted."""
    from kubeplug.terminal.tables import plain

    console.print("Paste a line that starts with '-' under `groups:`." if hardware else "No USB or PCI devices found.")
    for entry in hardware:
        heading = f"# {entry.bus} {entry.location}: {entry.description or 'no name'}"
        console.print()
        console.print(plain(heading, "bold") + plain(f" ({', '.join(entry.nodes) or 'no nodes'})"), soft_wrap=True)
        console.print(plain(f"- {entry.selector}"), soft_wrap=True)


def _as_json(driver: Driver, device: Device) -> dict[str, object]:
    edits = edits_as_json(device.edits)
    return {
        "driver": driver.name,
        "resource": device.resource,
        "id": device.id,
        "health": device.health,
        "message": device.message,
        "replicas": device.replica_count,
        "attributes": device.attributes,
        **{key: edits[key] for key in ("nodes", "mounts", "groups", "hooks")},
    }
