"""`kubectl plug`: the commands that need only a kubeconfig. kubectl finds them as `kubectl-plug` on PATH."""

import sys
from typing import Any

import click
from click.shell_completion import ShellComplete

from kubeplug.cli.main import ReportingGroup
from kubeplug.cli.why import why
from kubeplug.terminal.cluster import cluster_options
from kubeplug.terminal.options import output_option

_NO_FILE_COMPLETION = ":4"


@click.command()
@click.option("--cluster", is_flag=True, hidden=True, expose_value=False)
@cluster_options
@output_option
def status(output: str, **options: Any) -> None:
    """Show each node's devices, who holds them, and which are out of service."""
    from kubeplug.fleet.status import show_cluster_status

    show_cluster_status(output, **options)


@click.group(cls=ReportingGroup, commands=[status, why], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kubeplug", message="kubeplug %(version)s")
def plug() -> None:
    """See a cluster's devices, and why a pod has none.

    Exit status: 0 fine, 1 failed, 2 bad usage or kubeconfig.
    """


def complete() -> None:
    """`kubectl_complete-plug`, which kubectl's own completion runs with the words so far."""
    *words, typed = sys.argv[1:] or [""]
    items = ShellComplete(plug, {}, "kubectl-plug", "").get_completions(words, typed)
    if all(item.type == "plain" for item in items):
        print(*(item.value for item in items), _NO_FILE_COMPLETION, sep="\n")
