"""`kubeplug why`."""

from pathlib import Path

import click

from kubeplug.terminal.cluster import cluster_options, complete_pods
from kubeplug.terminal.options import output_option


@click.command()
@click.argument("pod", shell_complete=complete_pods)
@cluster_options
@output_option
def why(pod: str, output: str, kubeconfig: Path | None, context: str | None, namespace: str | None) -> None:
    """Say why a pod has no device, and what would help.

    POD is NAME or NAMESPACE/NAME. This only reads from the API server, and works with any vendor's plugin or driver.
    """
    from kubeplug.fleet.why import show_why

    prefix, slash, name = pod.rpartition("/")
    if not name or "/" in prefix or (slash and not prefix):
        raise click.BadParameter(f"{pod!r} is neither NAME nor NAMESPACE/NAME", param_hint="POD")
    if prefix not in ("", "pod", "pods"):  # `kubectl get -o name` prints pod/NAME.
        if namespace not in (None, prefix):
            raise click.UsageError(f"{pod!r} is not in the namespace {namespace!r}; leave out -n")
        namespace = prefix
    show_why(name, output, kubeconfig, context, namespace)
