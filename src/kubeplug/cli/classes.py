"""`kubeplug classes`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kubeplug.config.settings import Flags
from kubeplug.daemon.logs import set_up_logging
from kubeplug.daemon.signals import run_until_signalled
from kubeplug.driver import Api, Driver
from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.names import resource_name_problem
from kubeplug.model.text import name_some
from kubeplug.terminal.options import PATH, config_options, log_level_option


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
@click.option(
    "--check",
    type=PATH,
    metavar="FILE",
    help="Print nothing, and fail unless this earlier output has the classes that the drivers declare now.",
)
@click.option("-o", "--output", type=click.Choice(["yaml", "json"]), default="yaml", show_default=True)
@log_level_option("warning")
def classes(
    flags: Flags,
    resources: tuple[str, ...],
    api_version: str,
    extended_resources: bool | None,
    check: Path | None,
    output: str,
    log_level: str,
) -> None:
    """Print the config's DeviceClasses, for `kubectl apply -f -` or the chart's dra.classes.

    They are those that a driver declares, or else one for each of its resources.
    """
    import yaml

    from kubeplug.config.drivers import load_drivers
    from kubeplug.config.settings import load_settings
    from kubeplug.plugin.dra.classes import device_classes, require_distinct

    set_up_logging(log_level, timestamps=False)
    for problem in filter(None, map(resource_name_problem, resources)):
        raise ConfigError(f"--resource: {problem}")
    settings = load_settings(flags)
    # In a config that mixes the APIs, a class would take a device plugin's resource name for itself.
    entries = [entry for entry in settings.drivers if entry.api is Api.DRA] or settings.drivers
    loaded = load_drivers(replace(settings, drivers=[replace(entry, api=Api.DRA) for entry in entries]))
    if loaded.failures:
        raise ConfigError("\n".join(loaded.failures))
    extended = api_version == "v1" if extended_resources is None else extended_resources
    if (
        found := run_until_signalled(_declared([driver for driver, _ in loaded.drivers], api_version, extended))
    ) is None:
        raise click.Abort
    items, undeclared = found
    if check:
        _require_current(check, items)
        return
    keeping = [driver for driver, _ in loaded.drivers if driver.keeps_resource_classes and driver not in undeclared]
    if resources and not (undeclared or keeping):
        raise ConfigError("--resource: every driver here declares its own classes; leave it out")
    derived = device_classes(
        _served([*undeclared, *keeping], resources), version=api_version, extended_resources=extended
    )
    if keeping:  # A resource's own class may also have another driver's devices.
        names = {each["metadata"]["name"] for each in derived}
        items = [*derived, *(each for each in items if each["metadata"]["name"] not in names)]
    else:
        items += derived
    require_distinct(items)
    if output == "json":
        click.echo(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=2, ensure_ascii=False))
    else:
        click.echo(yaml.safe_dump_all(items, sort_keys=False, width=1000), nl=False)


async def _declared(
    drivers: Sequence[Driver], version: str, extended: bool
) -> tuple[list[dict[str, Any]], list[Driver]]:
    """Returns the classes that drivers declare, and the drivers that leave theirs to us."""
    from kubeplug.plugin.dra.claims.checkpoint_format import AllocatedRequest
    from kubeplug.plugin.dra.claims.parameters import read_parameters
    from kubeplug.plugin.dra.classes import declared_class
    from kubeplug.plugin.dra.declared import declared_classes

    items, undeclared = [], []
    for driver in drivers:
        try:
            if (declared := await declared_classes(driver)) is None:
                undeclared.append(driver)
            for each in declared or ():
                items.append(item := declared_class(driver.name, each, version=version, extended_resources=extended))
                for config in item["spec"].get("config", ()):  # Or the class's claims would fail only on their nodes.
                    request = AllocatedRequest("any", [], False, config["opaque"]["parameters"], f"class {each.name}")
                    read_parameters(driver, request)
        except KubeplugError as error:
            raise KubeplugError(f"{driver.name}: {error}") from error
    return items, undeclared


def _served(drivers: Sequence[Driver], resources: Sequence[str]) -> set[tuple[str, str]]:
    """Returns pairs of a driver's name and a resource."""
    from kubeplug.config.drivers import named_resources
    from kubeplug.plugin.discover_once import discover_once

    # Classes are for the whole cluster, so what a config names counts whether or not this machine has it.
    served = {(driver.name, name) for driver in drivers for name in named_resources(driver) or ()}
    others = [driver for driver in drivers if named_resources(driver) is None or driver.keeps_resource_classes]
    if (found := run_until_signalled(discover_once((driver, Api.DRA) for driver in others))) is None:
        raise click.Abort
    served |= {(driver.name, device.resource) for driver, device in found.devices}
    served |= {(driver.name, resource) for driver in others or drivers for resource in resources}
    if empty := sorted(
        {driver.name for driver in drivers if not driver.keeps_resource_classes} - {name for name, _ in served}
    ):
        raise KubeplugError(f"{', '.join(empty)} found no devices on this machine; name its resources with --resource")
    return served


def _require_current(file: Path, declared: Sequence[dict[str, Any]]) -> None:
    import yaml

    try:
        documents = filter(None, yaml.safe_load_all(file.read_bytes()))
        specs = {item["metadata"]["name"]: item["spec"] for each in documents for item in each.get("items", [each])}
    except OSError as error:
        raise ConfigError(f"--check: cannot read {file}: {error.strerror}") from error
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ConfigError(f"--check: {file} is not what 'kubeplug classes' prints") from error
    if stale := [name for each in declared if specs.get(name := each["metadata"]["name"]) != each["spec"]]:
        raise KubeplugError(
            f"{file} lacks, or has another version of, what the drivers declare as {name_some(stale)}; "
            "print the classes again with 'kubeplug classes', and give the chart those as dra.classes"
        )
