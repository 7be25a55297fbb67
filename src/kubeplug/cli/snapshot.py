"""`kubeplug snapshot`."""

import os
from importlib.metadata import version
from pathlib import Path

import click

from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.text import printable
from kubeplug.terminal.options import PATH, host_root_option


@click.command()
@host_root_option
@click.option(
    "--unpack",
    type=(PATH, PATH),
    metavar="FILE DIR",
    help="Instead, make the snapshot in FILE a directory for --host-root. DIR is new or empty.",
)
def snapshot(host_root: Path, unpack: tuple[Path, Path] | None) -> None:
    """Print this machine's devices in /sys and /dev as JSON, for a bug report or a test.

    It only reads, needs no privileges, and replaces serials and addresses. Save it with `> machine.json`.
    """
    if unpack:
        _unpack(*unpack)
    else:
        _capture(host_root.absolute())


def _capture(root: Path) -> None:
    from kubeplug.snapshot.capture import capture
    from kubeplug.snapshot.format import encode

    if not any(os.path.isdir(root / name) for name in ("sys", "dev")):
        raise ConfigError(f"--host-root: {root} has neither sys nor dev; give the directory that has the host's")
    try:
        tree, problems = capture(root)
    except OSError as error:
        raise KubeplugError(f"cannot read {error.filename or root}: {error.strerror}") from None
    for problem in problems:
        click.echo(printable(problem), err=True)
    kernel = os.uname().release if os.path.ismount(root / "sys") else ""
    try:
        click.echo(encode(tree, kubeplug=version("kubeplug"), kernel=kernel, unreadable=problems), nl=False)
    except BrokenPipeError:
        raise  # click ends quietly.
    except OSError as error:
        raise KubeplugError(f"cannot write the snapshot: {error.strerror}") from None


def _unpack(file: Path, directory: Path) -> None:
    from kubeplug.snapshot.format import read, unpack

    tree = read(file)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        is_empty = not os.listdir(directory)
    except OSError as error:
        raise ConfigError(f"--unpack: cannot use {directory}: {error.strerror}; give a new directory") from None
    if not is_empty:
        raise ConfigError(f"--unpack: {directory} is not empty; give a new directory")
    unpack(tree, directory)
    click.echo(printable(f"Unpacked {len(tree):,} entries. Try: kubeplug devices --all --host-root {directory}"))
