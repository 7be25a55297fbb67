"""`kubeplug check --deployed`."""

import functools
import json
import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.names import DNS_LABEL, DNS_SUBDOMAIN, resource_name_problem
from kubeplug.model.text import printable
from kubeplug.terminal.cluster import complete_contexts, complete_nodes

if TYPE_CHECKING:
    from kubeplug.check.deployed.settings import DeployedSettings

_IMAGE = "busybox:1.37"

_OPTIONS: dict[str, dict[str, Any]] = {
    "deployed": {"is_flag": True, "help": "Check a plugin that runs in a cluster, through the API server."},
    "context": {"metavar": "NAME", "shell_complete": complete_contexts, "help": "The kubeconfig's context. Required."},
    "node": {"metavar": "NAME", "shell_complete": complete_nodes, "help": "The node. Required."},
    "resource": {"multiple": True, "metavar": "NAME", "help": "A device plugin's resource.  [default: all]"},
    "driver": {"multiple": True, "metavar": "NAME", "help": "A DRA driver.  [default: all]"},
    "class": {"multiple": True, "metavar": "NAME", "help": "A DeviceClass that must select a device."},
    "plugin_pod": {"metavar": "NAMESPACE/NAME", "help": "The plugin's pod on the node, or its DaemonSet."},
    "disruptive": {"is_flag": True, "help": "Also run probe pods, which take devices, and restart the plugin's pod."},
    "image": {"metavar": "IMAGE", "default": _IMAGE, "show_default": True, "help": "The probe pods' image."},
    "tolerate": {"multiple": True, "metavar": "KEY", "help": "Let probe pods onto a node with this taint."},
    "dry_run": {"is_flag": True, "help": "Say what would be done, and stop."},
    "clean_up": {"is_flag": True, "help": "Remove what a killed check has left for the node, and stop."},
}
_COMMON = {"list_only", "only", "skip", "accept", "strict", "timeout", "kubeconfig", "output", "junit"}
_COMMON |= {"parameters", "shared", "exclusive"}
_FOR_PROBES = {"image", "tolerate", "parameters", "shared", "exclusive"}
_FOR_CLEAN_UP = {"deployed", "clean_up", "context", "node", "kubeconfig", "timeout"}


def or_deployed(check: Callable[..., None]) -> Callable[..., None]:
    """Adds `--deployed` and its flags, which `check` itself never sees."""

    @functools.wraps(check)
    def either(**flags: Any) -> None:
        if flags["deployed"]:
            _check_deployed(flags)
        else:
            _refuse(_OPTIONS, "needs --deployed")
            check(**{name: value for name, value in flags.items() if name not in _OPTIONS})

    command: Callable[..., None] = either
    for name, settings in reversed(_OPTIONS.items()):
        prefix = "" if name == "deployed" else "--deployed: "
        command = click.option(f"--{name.replace('_', '-')}", **settings | {"help": prefix + settings["help"]})(command)
    return command


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _refuse(names: Iterable[str], problem: str) -> None:
    context, names = click.get_current_context(), set(names)
    for parameter in context.command.params:
        if parameter.name in names and _is_given(parameter.name) and context.params[parameter.name] != ():
            raise click.UsageError(f"{'a COMMAND' if parameter.name == 'command' else parameter.opts[-1]} {problem}")


def _check_deployed(flags: dict[str, Any]) -> None:
    from kubeplug.check.catalog import Selection
    from kubeplug.check.deployed.runner import STEPS, Audience, DeployedCheck, chosen_ids, remove_leftover
    from kubeplug.check.deployed.signals import run_until_interrupted
    from kubeplug.check.reports import Report
    from kubeplug.cli.check import view
    from kubeplug.cli.check.ending import INTERRUPTED, finish, write_junit
    from kubeplug.cluster import api
    from kubeplug.cluster.contexts import find_context
    from kubeplug.cluster.http import browse

    _refuse(flags.keys() - _COMMON - _OPTIONS.keys(), "does not go with --deployed, whose plugin already runs")
    selection = Selection.parse(flags["only"], flags["skip"], flags["accept"], STEPS)
    if flags["list_only"]:
        listed = [step for step in STEPS.values() if step.id in (selection.only or STEPS.keys()) - selection.skipped]
        view.print_scenarios(listed, flags["output"])
        return
    report = Report(("--deployed", "--context", flags["context"] or "", "--node", flags["node"] or ""))
    if not (flags["dry_run"] or flags["clean_up"]):
        write_junit(flags["junit"], report)
    settings = _settings(flags)
    chosen_ids(selection, disruptive=settings.disruptive)
    context = find_context(flags["kubeconfig"], settings.context)
    is_done = False

    def announce(steps: Sequence[str]) -> None:
        place = f"the node {settings.node} of the context {settings.context} ({context.cluster.server})"
        if flags["dry_run"] and flags["output"] == "json":
            click.echo(json.dumps({"plan": steps}, indent=2))
            return
        lines = [f"On {place}, this {'would' if flags['dry_run'] else 'will'}:", *(f"  - {step}" for step in steps)]
        click.echo("\n".join(map(printable, lines)), err=not flags["dry_run"])

    def progress(doing: str) -> None:
        position = f"[{len(report.outcomes) + 1}/{report.planned}]" if doing in STEPS else " "
        _tell(f"{position} {doing}")

    async def work() -> None:
        nonlocal is_done
        async with browse(context) as cluster:
            if flags["clean_up"]:
                click.echo(await remove_leftover(cluster, settings, announce))
            else:
                check = DeployedCheck(cluster, settings, selection, report, Audience(announce, progress))
                await check.run(dry=flags["dry_run"])
        is_done = True

    def tell_of_interruption() -> None:
        if settings.disruptive:
            _tell(f"Removing what was made. If that is cut short, run: {settings.clean_up_command}")

    try:
        run_until_interrupted(work(), tell_of_interruption)
    except api.Unavailable as error:
        raise KubeplugError(f"{error}; is the cluster up, and is {context.name!r} the right context?") from error
    if flags["dry_run"] or flags["clean_up"]:
        click.get_current_context().exit(0 if is_done else INTERRUPTED)
    try:
        finish(report, selection, strict=flags["strict"], output=flags["output"], junit=flags["junit"])
    except OSError:
        if report.complete:
            raise
        os._exit(INTERRUPTED)  # The terminal has hung up, and Python would fail again as it flushes.


def _tell(line: str) -> None:
    with suppress(OSError):  # After SIGHUP there is no terminal, and the clean-up must go on.
        click.echo(printable(line), err=True)


def _settings(flags: dict[str, Any]) -> "DeployedSettings":
    from kubeplug.check.deployed.settings import DeployedSettings
    from kubeplug.check.inputs import read_parameters

    if not flags["context"]:
        raise click.UsageError(
            "--deployed needs --context NAME, and never takes the current one; see `kubectl config get-contexts`"
        )
    if not flags["node"]:
        raise click.UsageError("--deployed needs --node NAME; see `kubectl get nodes`")
    if flags["clean_up"]:
        _refuse(flags.keys() - _FOR_CLEAN_UP, "does not go with --clean-up")
    if flags["dry_run"]:
        _refuse(["junit"], "does not go with --dry-run, which tries nothing")
    if not flags["disruptive"]:
        _refuse(_FOR_PROBES, "is for probe pods, which need --disruptive")
    resources, drivers, classes = (list(dict.fromkeys(flags[name])) for name in ("resource", "driver", "class"))
    for resource in resources:
        if problem := resource_name_problem(resource):
            raise ConfigError(f"--resource: {problem}. A DRA driver's name goes after --driver")
    for flag, names in ("--node", [flags["node"]]), ("--driver", map(str.lower, drivers)), ("--class", classes):
        for name in names:
            if not DNS_SUBDOMAIN.fullmatch(name):
                advice = ". A resource's name goes after --resource" if flag == "--driver" and "/" in name else ""
                raise ConfigError(
                    f"{flag}: {name[:80]!r} is not a name; use lower-case letters, digits, '-' and '.'{advice}"
                )
    if classes and resources and not drivers:
        raise click.UsageError("--class is for a DRA driver, and --resource for a device plugin; give one, or --driver")
    if flags["image"].split() != [flags["image"]]:
        raise ConfigError(f"--image: {flags['image'][:80]!r} is no image's name; write it as in {_IMAGE}")
    again = ["kubeplug", "check", "--deployed", "--clean-up", "--context", flags["context"], "--node", flags["node"]]
    return DeployedSettings(
        context=flags["context"],
        node=flags["node"],
        resources=resources,
        drivers=drivers,
        classes=classes,
        disruptive=flags["disruptive"],
        image=flags["image"],
        plugin_pod=None if flags["plugin_pod"] is None else _pod_name(flags["plugin_pod"]),
        parameters=None if flags["parameters"] is None else read_parameters(flags["parameters"]),
        shared=flags["shared"],
        exclusive=flags["exclusive"],
        tolerate=[taint.partition(":")[0].partition("=")[0] for taint in flags["tolerate"]],
        timeout=flags["timeout"] if _is_given("timeout") else DeployedSettings.timeout,
        clean_up_command=shlex.join(again + ["--kubeconfig", str(flags["kubeconfig"])] * bool(flags["kubeconfig"])),
    )


def _pod_name(text: str) -> tuple[str, str]:
    namespace, _, name = text.partition("/")
    is_kind = namespace in ("pod", "pods", "ds", "daemonset", "daemonsets")
    if is_kind or not (DNS_LABEL.fullmatch(namespace) and DNS_SUBDOMAIN.fullmatch(name)):
        raise ConfigError(f"--plugin-pod: write {text[:80]!r} as NAMESPACE/NAME, as in kube-system/kubeplug")
    return namespace, name
