"""`kubeplug check`."""

import math
from pathlib import Path

import click

from kubeplug.cli.check.deployed import or_deployed
from kubeplug.terminal.options import PATH, kubelet_version_option, output_option


def _seconds(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
    if not (math.isfinite(seconds) and 0.1 <= seconds <= 3600):
        raise click.BadParameter("use a number of seconds from 0.1 to 3600")
    return seconds


def _names(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for value in values for name in value.replace(",", " ").split() or [value])


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="-- COMMAND...", type=click.UNPROCESSED)
@click.option("--list", "list_only", is_flag=True, help="Show the scenarios, and run nothing.")
@click.option("--only", multiple=True, metavar="IDS", help="Run only these. IDS has commas and wildcards. Repeatable.")
@click.option("--skip", multiple=True, metavar="IDS", help="Leave these out.")
@click.option("--accept", multiple=True, metavar="IDS", help="Known failures: run and shown, but the exit status is 0.")
@click.option("--strict", is_flag=True, help="Warnings also make the exit status 1.")
@click.option(
    "--timeout",
    default=10.0,
    callback=_seconds,
    show_default="10; with --deployed, 120",
    metavar="SECONDS",
    help="How long to wait for each answer or recovery. A start gets twice that, and a fifth of it counts as slow.",
)
@kubelet_version_option
@click.option(
    "--standard-paths",
    is_flag=True,
    help="Run the plugin in a private mount namespace, where /var/lib/kubelet and the CDI directories are the node's.",
)
@click.option(
    "--kubeconfig",
    type=click.Path(path_type=Path, exists=True, dir_okay=False),
    metavar="FILE",
    help="DRA: an API server to use.  [default: start etcd and kube-apiserver from KUBEBUILDER_ASSETS or PATH]",
)
@click.option(
    "--host-root",
    type=click.Path(path_type=Path, exists=True, file_okay=False, resolve_path=True),
    default="/",
    metavar="DIR",
    help="Where to look for the host paths and CDI specs that the plugin names.",
)
@click.option(
    "--parameters",
    metavar="JSON|FILE",
    help="DRA: the opaque parameters of every claim that the checker makes, in braces or in a YAML or JSON file.",
)
@click.option(
    "--manifest",
    "manifests",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="Pods, with their claims and classes, that must start and end. Repeatable.",
)
@click.option(
    "--shared",
    multiple=True,
    callback=_names,
    metavar="NAME",
    help="A resource or DRA driver whose IDs stand for one device on purpose. Takes wildcards. Repeatable.",
)
@click.option(
    "--exclusive",
    multiple=True,
    callback=_names,
    metavar="NAME",
    help="One in which each ID must be a device of its own.",
)
@output_option
@click.option("--junit", type=PATH, metavar="FILE", help="Also write a JUnit XML report.")
@or_deployed
def check(
    command: tuple[str, ...],
    list_only: bool,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    accept: tuple[str, ...],
    strict: bool,
    timeout: float,
    kubelet_version: str | None,
    standard_paths: bool,
    kubeconfig: Path | None,
    host_root: Path,
    parameters: str | None,
    manifests: tuple[Path, ...],
    shared: tuple[str, ...],
    exclusive: tuple[str, ...],
    output: str,
    junit: Path | None,
) -> None:
    """Put any device plugin or DRA driver through what breaks plugins in the field.

    \b
      kubeplug check -- ./my-plugin --dir {plugin_dir}

    In COMMAND, {plugin_dir}, {root}, {cdi_dir}, {node_name} and {kubeconfig} stand for those of an embedded node.
    The plugin is started and killed many times, and touches its real hardware.
    For one that already runs in a cluster, use --deployed.
    """
    from kubeplug.check.catalog import SCENARIOS, Selection
    from kubeplug.check.inputs import read_manifest, read_parameters
    from kubeplug.check.reports import Report
    from kubeplug.check.runner import run_check
    from kubeplug.check.settings import CheckSettings, Timeouts
    from kubeplug.cli.check import view
    from kubeplug.cli.check.ending import finish, write_junit
    from kubeplug.daemon.signals import run_until_signalled
    from kubeplug.node.releases import NEWEST, find_release

    selection = Selection.parse(only, skip, accept)
    if list_only:
        chosen = [one for one in SCENARIOS if selection.lists(one, ()) and one.id not in selection.skipped]
        view.print_scenarios(chosen, output)
        return
    if not command:
        raise click.UsageError("give the plugin's command, as in: kubeplug check -- ./my-plugin --dir {plugin_dir}")
    report = Report(command)
    write_junit(junit, report)
    settings = CheckSettings(
        command=command,
        timeouts=Timeouts.of(timeout),
        kubelet_version=find_release(kubelet_version or NEWEST).version,
        standard_paths=standard_paths,
        kubeconfig=kubeconfig,
        host_root=host_root,
        parameters=None if parameters is None else read_parameters(parameters),
        manifests=list(map(read_manifest, manifests)),
        shared=shared,
        exclusive=exclusive,
    )
    settings.check()
    with view.showing_progress(report) as progress:
        run_until_signalled(run_check(settings, selection, report, progress))
    finish(report, selection, strict=strict, output=output, junit=junit)
