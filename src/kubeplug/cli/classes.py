"""`kubeplug classes`."""

import json
from dataclasses import replace

import click

from kubeplug.config.settings import Flags
from kubeplug.daemon.logs import set_up_logging
from kubeplug.daemon.signals import run_until_signalled
from kubeplug.driver import Api
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.names import resource_name_problem
from kubeplug.terminal.options import config_options, log_level_option


@click.command()
@config_options
@click.option(
    "--resource",
    "resources",
    multiple=True,
    metavar="NAME",
    help="A resource to include although this machine has none, such as nvidia.com/gpu. Repeatable.",
)
@click.option(
    "--api-version",
    type=click.Choice(["v1", "v1beta2", "v1beta1"]),
    default="v1",
    show_default=True,
    help="Of resource.k8s.io. Kubernetes 1.33 needs v1beta2, and 1.32 needs v1beta1.",
)
@click.option(
    "--extended-resources/--no-extended-resources",
    default=None,
    help="Let pods ask for a class through resources.limits.  [default: on with v1, which 1.34 brought]",
)
@click.option("-o", "--output", type=click.Choice(["yaml", "json"]), default="yaml", show_default=True)
@log_level_option("warning")
def classes(
    flags: Flags,
    resources: tuple[str, ...],
    api_version: str,
    extended_resources: bool | None,
    output: str,
    log_level: str,
) -> None:
    """Print a DeviceClass for each resource of the config, for `kubectl apply -f -`."""
    import yaml

    from kubeplug.config.drivers import load_drivers
    from kubeplug.config.settings import load_settings
    from kubeplug.drivers.host import Host
    from kubeplug.plugin.discover_once import discover_once
    from kubeplug.plugin.dra.classes import device_classes

    set_up_logging(log_level, timestamps=False)
    for problem in filter(None, map(resource_name_problem, resources)):
        raise ConfigError(f"--resource: {problem}")
    settings = load_settings(flags)
    # In a config that mixes the APIs, a class would take a device plugin's resource name for itself.
    entries = [entry for entry in settings.drivers if entry.api is Api.DRA] or settings.drivers
    loaded = load_drivers(replace(settings, drivers=[replace(entry, api=Api.DRA) for entry in entries]))
    if loaded.failures:
        raise ConfigError("\n".join(loaded.failures))
    # Classes are for the whole cluster, so what a config names counts whether or not this machine has it.
    served = {(d.name, resource) for d, _ in loaded.drivers if isinstance(d, Host) for resource in d.resources}
    others = [(driver, api) for driver, api in loaded.drivers if not isinstance(driver, Host)]
    if (found := run_until_signalled(discover_once(others))) is None:
        raise click.Abort
    served |= {(driver.name, device.resource) for driver, device in found.devices}
    served |= {(driver.name, resource) for driver, _ in others or loaded.drivers for resource in resources}
    if empty := sorted({driver.name for driver, _ in loaded.drivers} - {name for name, _ in served}):
        raise KubeplugError(f"{', '.join(empty)} found no devices on this machine; name its resources with --resource")
    extended = api_version == "v1" if extended_resources is None else extended_resources
    items = device_classes(served, version=api_version, extended_resources=extended)
    if output == "json":
        click.echo(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=2))
    else:
        click.echo(yaml.safe_dump_all(items, sort_keys=False, width=1000), nl=False)
