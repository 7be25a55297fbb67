"""What the commands that talk to a running `kubeplug run` share."""

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from kubeplug.config.settings import Flags
from kubeplug.daemon.control import Message, ask_instances
from kubeplug.errors import KubeplugError
from kubeplug.plugin.paths import DEFAULT_PLUGIN_DIRECTORY, KubeletPaths
from kubeplug.terminal.options import PATH, defaults_from_file, directory_options, option


def node_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds those of `run`'s options that lead to its socket, and passes them as the argument `paths`."""

    @option(
        "--config", "-c", also="CONFIG_FILE", type=PATH, metavar="FILE", help="`run`'s file, for its plugin-directory."
    )
    @directory_options
    @functools.wraps(command)
    def with_paths(config: Path | None, plugin_directory: Path, kubelet_root: Path | None, **others: Any) -> None:
        directory = defaults_from_file(Flags(config=config)).get("plugin_directory", plugin_directory)
        command(paths=KubeletPaths.inferred(directory, kubelet_root), **others)

    return with_paths


def change_cordon(paths: KubeletPaths, request: Message) -> Message:
    """Has the instances that know the device store the change, and then every instance read it."""
    replies = [answer.reply for answer in ask_instances(paths, request)]
    if not (done := [reply for reply in replies if "error" not in reply]):
        raise KubeplugError(replies[0]["error"])
    ask_instances(paths, {"command": "refresh"})
    return done[0]


def complete_id(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    paths = KubeletPaths.inferred(
        context.params.get("plugin_directory") or DEFAULT_PLUGIN_DIRECTORY, context.params.get("kubelet_root")
    )
    with suppress(KubeplugError):
        ids = {
            each["id"]
            for answer in ask_instances(paths, {"command": "status"})
            for each in answer.reply.get("devices", ())
        }
        return sorted(id for id in ids if id.startswith(start))
    return []
