"""`kubeplug status`."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import click

from kubeplug.daemon.control import SHOWN_OF_A_HASH, Answer, Message, ask_instances
from kubeplug.errors import KubeplugError
from kubeplug.plugin.paths import KubeletPaths
from kubeplug.terminal.cluster import cluster_options
from kubeplug.terminal.options import output_option
from kubeplug.terminal.running import node_options

_WIDTH = 80


@click.command()
@output_option
@node_options
@click.option("--cluster", is_flag=True, help="Show every node's devices instead, from the API server.")
@cluster_options
def status(output: str, paths: KubeletPaths, cluster: bool, **kubectl_options: Any) -> None:
    """Show this node's devices with their health and holders, from the running `kubeplug run`."""
    if cluster:
        from kubeplug.fleet.status import show_cluster_status

        show_cluster_status(output, **kubectl_options)
        return
    if given := [name for name, value in kubectl_options.items() if value is not None]:
        raise click.UsageError(f"--{given[0]} needs --cluster")
    report = _merged(ask_instances(paths, {"command": "status"}))
    if output == "json":
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _merged(answers: Sequence[Answer]) -> Message:
    """Joins the reports of the node's instances. Where two have one device, the nearer one's word counts."""
    if not (reports := [answer.reply for answer in answers if "error" not in answer.reply]):
        raise KubeplugError(answers[0].reply["error"])
    devices: dict[tuple[str, str], Message] = {}
    for device in (device for report in reports for device in report["devices"]):
        if devices.setdefault(key := (device["resource"], device["id"]), device)["state"] == "gone":
            devices[key] = device  # To each instance, what only another offers is gone.
    plugins = [plugin for report in reports for plugin in report["plugins"]]
    served = {plugin["name"] for plugin in plugins if plugin["state"] != "retired"}
    notes = [f"{len(reports)} instances run on this node; the config shown is the first's"] * (len(reports) > 1)
    return max(reports, key=lambda report: bool(report["config"]["drivers"])) | {
        "devices": list(devices.values()),
        "plugins": [plugin for plugin in plugins if plugin["state"] != "retired" or plugin["name"] not in served],
        "notes": list(dict.fromkeys([*notes, *(note for report in reports for note in report["notes"])])),
    }


def _print(report: Message) -> None:
    from kubeplug.terminal.tables import health_text, make_console, plain, table

    console = make_console()
    console.width = console.width if console.is_terminal else _WIDTH
    devices = sorted(report["devices"], key=lambda device: device["resource"])
    for resource, own in groupby(devices, key=lambda device: device["resource"]):
        listed = list(own)
        rows = [(_names(each), health_text(each["health"]), _state(each), list(_holders(each))) for each in listed]
        console.print(plain(resource, "bold"), table(["ID", "HEALTH", "STATE", "HOLDERS"], rows))
        for each in listed:
            for text in filter(None, [each["message"], each["reason"]]):
                console.print(plain(f"{_names(each)[0]}: {text}"))
        console.print()
    if not devices:
        console.print("No devices.\n")
    if any(holder["stale"] for device in devices for holder in device["holders"]):
        console.print("A stale holder has a node that is no longer its device's; restart its container.\n")
    if plugins := [(each["name"], each["api"], each["state"]) for each in report["plugins"]]:
        console.print(table(["PLUGIN", "API", "STATE"], plugins))
        for each in (each for each in report["plugins"] if each["state"] != "registered"):
            console.print(plain(f"{each['name']}: {each['detail']}"))
        console.print()
    config = report["config"]
    source = "the last good one" if config["lastGood"] else config["file"] or "flags"
    profile = f", profile {config['profile']}" if config["profile"] else ""
    console.print(plain(f"Config: {source}{profile}, loaded at {config['loadedAt']}"))
    if config["refused"]:
        console.print(plain("refused: ", "red") + plain(config["refused"]))
    for note in report["notes"]:
        console.print(plain("note: ", "yellow") + plain(note))


def _names(device: Message) -> list[str]:
    """Shortens an ID that is a hash, which `cordon` takes too, and says its node."""
    id = device["id"]
    return [id[:SHOWN_OF_A_HASH], *device["nodes"][:1]] if re.fullmatch("[0-9a-f]{40}", id) else [id]


def _state(device: Message) -> str:
    return (
        f"held {len(device['holders'])}/{device['replicas']}"
        if device["state"] == "held" and device["replicas"] > 1
        else str(device["state"])
    )


def _holders(device: Message) -> Iterator[str]:
    for holder in device["holders"]:
        name = "/".join(filter(None, [holder["namespace"], holder["pod"], holder["container"]]))
        yield (name or "a pod") + (" (stale)" if holder["stale"] else "")
