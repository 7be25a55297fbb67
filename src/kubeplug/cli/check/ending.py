"""What follows a run: its reports, and the exit status."""

import errno
import json
import os
from pathlib import Path
from typing import NoReturn

import click

from kubeplug.check.catalog import Selection
from kubeplug.check.reports import Report, as_json, as_junit
from kubeplug.cli.check import view
from kubeplug.errors import ConfigError

INTERRUPTED = 130


def finish(report: Report, selection: Selection, *, strict: bool, output: str, junit: Path | None) -> NoReturn:
    write_junit(junit, report, strict=strict)
    if output == "json":
        click.echo(json.dumps(as_json(report), indent=2))
    else:
        view.print_report(report, selection)
    unsuccessful = report.failed(strict=strict) or bool(report.inconclusive)
    click.get_current_context().exit(int(unsuccessful) if report.complete else INTERRUPTED)


def write_junit(path: Path | None, report: Report, *, strict: bool = False) -> None:
    """Call it before the run too: that fails early, and leaves CI no older run's verdict."""
    if path is None:
        return
    try:
        os.makedirs(path.parent, exist_ok=True)
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK, 0o666)) as file:
            os.set_blocking(file.fileno(), True)  # Only the opening must not wait, for a pipe's reader.
            file.write(as_junit(report, strict=strict))
    except OSError as error:
        reason = "it is a pipe that nothing reads" if error.errno == errno.ENXIO and path.is_fifo() else error.strerror
        raise ConfigError(f"cannot write the --junit report to {path}: {reason}") from error
