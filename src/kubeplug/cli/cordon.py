"""`kubeplug cordon`."""

import json

import click

from kubeplug.model.text import name_some, printable
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.terminal.options import output_option
from kubeplug.terminal.running import change_cordon, complete_id, node_options

_LONGEST_REASON = 1000


@click.command()
@click.argument("id", shell_complete=complete_id)
@click.option("--reason", default="", metavar="TEXT", help="Shown by `status`, and in the Event.")
@click.option("--resource", metavar="NAME", help="For an ID that several resources have.")
@output_option
@node_options
def cordon(id: str, reason: str, resource: str | None, output: str, paths: KubeletPaths) -> None:
    """Take a device of this node out of service. The pods that hold it keep it.

    ID is a device's, as `kubeplug status` shows it, or one of its nodes.
    """
    if len(reason) > _LONGEST_REASON:
        raise click.BadParameter(
            f"it has {len(reason):,} characters; use at most {_LONGEST_REASON:,}", param_hint="--reason"
        )
    request = {"command": "cordon", "id": id, "resource": resource, "reason": printable(reason)}
    reply = change_cordon(paths, request)
    kept = f"; {name_some(reply['holders'])} can go on using it" if reply["holders"] else ""
    click.echo(
        json.dumps(reply, indent=2)
        if output == "json"
        else printable(f"{reply['id']} of {reply['resource']} is cordoned{kept}")
    )
