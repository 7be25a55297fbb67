"""`kubeplug check`."""

from kubeplug.cli.check.command import check

__all__ = ["check"]
