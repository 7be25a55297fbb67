"""`kubeplug uncordon`."""

import json

import click

from kubeplug.model.text import printable
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.terminal.options import output_option
from kubeplug.terminal.running import change_cordon, complete_id, node_options


@click.command()
@click.argument("id", shell_complete=complete_id)
@click.option("--resource", metavar="NAME", help="For an ID that several resources have.")
@output_option
@node_options
def uncordon(id: str, resource: str | None, output: str, paths: KubeletPaths) -> None:
    """Put a cordoned device of this node back in service."""
    reply = change_cordon(paths, {"command": "uncordon", "id": id, "resource": resource})
    click.echo(
        json.dumps(reply, indent=2)
        if output == "json"
        else printable(f"{reply['id']} of {reply['resource']} is not cordoned")
    )
