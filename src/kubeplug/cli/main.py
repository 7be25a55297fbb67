"""The `kubeplug` command."""

import errno
import importlib
from typing import Any

import click

from kubeplug.errors import ConfigError, KubeplugError
from kubeplug.model.text import printable

COMMANDS = (
    "run",
    "status",
    "why",
    "cordon",
    "uncordon",
    "demo",
    "devices",
    "suggest",
    "snapshot",
    "validate",
    "classes",
    "mps",
    "node",
    "check",
)

_DESCRIPTOR_LIMITS = {
    errno.EMFILE: "with LimitNOFILE= under systemd, or with 'ulimit -n'",
    errno.ENFILE: "with the sysctl fs.file-max",
}


class ReportingGroup(click.Group):
    """Shows our errors without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KubeplugError as error:
            problem, status = str(error), 2 if isinstance(error, ConfigError) else 1
        except OSError as error:
            if error.errno not in _DESCRIPTOR_LIMITS:
                raise
            problem, status = f"{error.strerror}; raise the limit {_DESCRIPTOR_LIMITS[error.errno]}", 1
        from kubeplug.daemon.logs import report_fatal

        report_fatal("\n".join(map(printable, problem.split("\n"))))
        raise click.exceptions.Exit(status)


class _Commands(ReportingGroup):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"kubeplug.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="kubeplug", message="kubeplug %(version)s")
def main() -> None:
    """Put hardware into Kubernetes pods, and keep it there through every restart.

    Exit status: 0 fine, 1 failed, 2 bad usage or config.
    """
