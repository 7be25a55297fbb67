"""`kubeplug suggest`."""

from pathlib import Path

import click

from kubeplug.config.settings import require_host_root
from kubeplug.errors import KubeplugError
from kubeplug.terminal.options import host_root_option


@click.command()
@host_root_option
def suggest(host_root: Path) -> None:
    """Print a commented config for what this machine has: GPUs, NPUs, NICs, serial sticks, cameras and KVM.

    It only reads sysfs, and needs no privileges. Save it with `> config.yaml`.
    """
    from kubeplug import linux
    from kubeplug.cli.suggest.survey import survey
    from kubeplug.cli.suggest.text import render

    require_host_root(host_root)
    try:
        findings = linux.scan(host_root.absolute(), survey)
    except OSError as error:
        raise KubeplugError(f"cannot read {error.filename or host_root}: {error.strerror}") from None
    click.echo(render(findings).encode(), nl=False)
