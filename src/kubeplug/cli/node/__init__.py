"""`kubeplug node`, and the subcommands that act on a running one."""

import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.terminal.options import PATH, Command, kubelet_version_option, option, output_option

if TYPE_CHECKING:
    from kubeplug.cluster.api import Cluster
    from kubeplug.node.objects import Manifests


def _root_option(command: Command) -> Command:
    def not_empty(_context: click.Context, _option: click.Parameter, text: str | None) -> Path | None:
        if text == "":  # As from an unset variable. It would mean the working directory.
            raise click.BadParameter("it is empty; give the node's directory")
        return None if text is None else Path(text)

    directory = click.Path(readable=False)
    return option("--root", type=directory, callback=not_empty, metavar="DIR", help="The node's directory.")(command)


def _timeout_option(command: Command) -> Command:
    def finite(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
        if not (math.isfinite(seconds) and 0 < seconds <= 86400):
            raise click.BadParameter("use a number of seconds above 0, and at most 86400")
        return seconds

    decorate: Callable[[Command], Command] = click.option(
        "--timeout", default=60.0, callback=finite, show_default=True, metavar="SECONDS", help="How long to wait."
    )
    return decorate(command)


def _chosen_root(own: Path | None) -> Path:
    """`--root` may come before the subcommand or after it, and either beats the variable."""
    context = click.get_current_context()
    if context.parent and context.get_parameter_source("root") is not click.core.ParameterSource.COMMANDLINE:
        own = context.parent.params.get("root") or own
    if own is None:
        raise click.UsageError("give the node's directory with --root DIR, or in KUBEPLUG_ROOT")
    return own


@click.group(invoke_without_command=True)
@_root_option
@kubelet_version_option
@option(
    "--topology-policy",
    type=click.Choice(["none", "best-effort", "restricted", "single-numa-node"]),
    default="none",
    show_default=True,
    help="As the kubelet's --topology-manager-policy.",
)
@option("--time-scale", default=1.0, metavar="FACTOR", help="Scales pauses: with 0.01, five minutes of grace are 3 s.")
@option(
    "--api",
    type=click.Choice(["device-plugin", "dra"]),
    default="device-plugin",
    show_default=True,
    help="dra also starts the etcd and kube-apiserver in KUBEBUILDER_ASSETS or on PATH, and writes DIR/kubeconfig.",
)
@click.option(
    "--kubeconfig",
    type=PATH,
    metavar="FILE",
    help="Use this API server for DRA. KUBECONFIG is never read.",
)
@click.option("--node-name", default="kubeplug", show_default=True, metavar="NAME", help="The name of its Node.")
def node(
    root: Path | None,
    kubelet_version: str | None,
    topology_policy: str,
    time_scale: float,
    api: str,
    kubeconfig: Path | None,
    node_name: str,
) -> None:
    """Run the kubelet's device machinery, for any plugin, with no cluster and no root.

    It runs no containers: it shows what each would get. Point a plugin at DIR/device-plugins, and use the
    commands below from another terminal.
    """
    if (context := click.get_current_context()).invoked_subcommand:
        for name in context.params.keys() - {"root"}:
            if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
                flag = "--" + name.replace("_", "-")
                raise click.UsageError(f"{flag} cannot change a running node; start the node with it")
        return
    from kubeplug.cli.node.control import serve_control
    from kubeplug.cli.node.startup import running_node
    from kubeplug.cli.node.view import show
    from kubeplug.daemon.signals import run_until_signalled
    from kubeplug.node import Node, Timers
    from kubeplug.node.releases import NEWEST

    directory, timers = _chosen_root(root), Timers().scaled(time_scale)

    def make(cluster: "Cluster | None") -> Node:
        return Node(
            directory,
            kubelet_version=kubelet_version or NEWEST,
            timers=timers,
            topology_policy=topology_policy,
            cluster=cluster,
            node_name=node_name,
        )

    async def serve() -> None:
        async with (
            running_node(make, kubeconfig, private=api == "dra", say=click.echo) as (embedded, for_drivers),
            serve_control(embedded),
        ):
            await show(embedded, for_drivers)

    run_until_signalled(serve())


@node.command()
@_root_option
@output_option
def status(root: Path | None, output: str) -> None:
    """Show capacity, plugins and pods."""
    from kubeplug.cli.node.control import GetStatus, ask
    from kubeplug.cli.node.view import print_status

    _print(ask(_chosen_root(root), GetStatus()), output, print_status)


@node.command()
@click.argument("pod", nargs=-1, required=True, metavar="MANIFEST | RESOURCE=N...")
@_root_option
@click.option("--name", help="The pod's name.  [default: the manifest's, or pod-N]")
@_timeout_option
@output_option
def admit(pod: tuple[str, ...], root: Path | None, name: str | None, timeout: float, output: str) -> None:
    """Admit pods, and show what their containers would get.

    MANIFEST is a file of Pods in YAML or JSON; - reads it from stdin. It may have their claims, templates, classes
    and Namespaces, and DeviceTaintRules. Those stay for later pods.
    """
    from kubeplug.cli.node.control import Admit, ask
    from kubeplug.cli.node.view import print_admitted
    from kubeplug.node.manifests.pod_like import pod_manifests
    from kubeplug.node.pods import pod_key

    manifests = pod_manifests(_read_pods(pod), name)
    pods = ask(_chosen_root(root), Admit(manifests=manifests, timeout=timeout))["pods"]
    _print(pods[0] if len(pods) == 1 else {"pods": pods}, output, print_admitted)
    problems = [
        f"the pod{'' if len(pods) == 1 else ' ' + pod_key(each['name'], each['namespace'])} "
        f"is {each['phase']} ({each['reason']}): {each['message']}"
        for each in pods
        if each["phase"] != "Running"
    ]
    if problems:
        raise KubeplugError("\n".join(problems))


def _read_manifests(word: str, other_fix: str = "") -> "Manifests":
    """`other_fix` is for a word that is no file, and does not look like one."""
    from kubeplug.config.reading import MAX_BYTES, read_now
    from kubeplug.model.text import printable
    from kubeplug.node.manifests.files import parse_manifests

    if word == "-":
        return parse_manifests(sys.stdin.buffer.read(MAX_BYTES + 1), "stdin")
    path = Path(word)
    try:
        content = read_now(path, pipes=True).data
    except ConfigError as error:
        is_file = path.suffix.lower() in (".yaml", ".yml", ".json") or os.path.exists(path)
        raise ConfigError(printable(f"{error}{'' if is_file else other_fix}")) from error
    return parse_manifests(content, str(path))


def _read_pods(words: tuple[str, ...]) -> "Manifests | dict[str, str]":
    if len(words) == 1 and ("=" not in words[0] or os.path.exists(words[0])):
        return _read_manifests(words[0], f", or write {words[0]}=1 if it is a resource")
    counts: dict[str, str] = {}
    for word in words:
        resource, equals, count = word.partition("=")
        if not equals or resource in counts:
            raise ConfigError(f"{word!r}: give one manifest, or RESOURCE=N once for each resource")
        counts[resource] = count
    return counts


@node.command()
@click.argument("pods", nargs=-1, metavar="POD...")
@_root_option
@click.option("-f", "--filename", metavar="MANIFEST", help="Delete all that this file has; - is stdin.")
@click.option("--force", is_flag=True, help="Do not wait for claims to be unprepared.")
@_timeout_option
def delete(pods: tuple[str, ...], root: Path | None, filename: str | None, force: bool, timeout: float) -> None:
    """Delete pods, which frees their devices, or the objects of a file."""
    from kubeplug.cli.node.control import Delete, Remove, ask

    if bool(pods) == (filename is not None):
        raise click.UsageError("give either the pods' names or --filename")
    if filename is not None:
        ask(_chosen_root(root), Remove(manifests=_read_manifests(filename), force=force, timeout=timeout))
        click.echo("deleted the file's objects")
    for name in pods:
        ask(_chosen_root(root), Delete(pod=name, force=force, timeout=timeout))
        click.echo(f"deleted {name}")


@node.command()
@_root_option
@_timeout_option
@output_option
def restart(root: Path | None, timeout: float, output: str) -> None:
    """Restart the kubelet. Containers keep running."""
    from kubeplug.cli.node.control import Restart, ask
    from kubeplug.cli.node.view import print_status

    _print(ask(_chosen_root(root), Restart(timeout=timeout)), output, print_status)


@node.command()
@_root_option
@_timeout_option
@output_option
def reboot(root: Path | None, timeout: float, output: str) -> None:
    """Reboot the node. A pod fails if its device plugin is not back in 0.9 s."""
    from kubeplug.cli.node.control import Reboot, ask
    from kubeplug.cli.node.view import print_status

    _print(ask(_chosen_root(root), Reboot(timeout=timeout)), output, print_status)


def _print(answer: dict[str, Any], output: str, for_people: Callable[[dict[str, Any]], None]) -> None:
    if output == "json":
        click.echo(json.dumps(answer, indent=2))
    else:
        for_people(answer)
